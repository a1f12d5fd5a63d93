"""The Manager: a run folder with retention and resume."""

import atexit
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, SupportsFloat, SupportsIndex

from .. import _native
from .._arrays.libraries import Framework
from .._callbacks import Callbacks, fault_of
from .._errors import DamagedError, Error, IncompleteError, Preempted, UsageError
from .._options import (
    Compress,
    IoOptions,
    PathLike,
    SaveOptions,
    Share,
    Size,
    pruning,
    size_bytes,
    whole,
)
from .._paths import locate_place
from .._ranks.group import Group, ranks_of
from .._results import SaveResult, StepInfo
from .._saving.background import MirroredQueue, PendingSave, Queue, fence_all
from .._saving.completion import OnDone, Stopwatch, logger
from .._state.decode import patterns_of, read_state
from .._state.encode import Encoded
from .._state.files import Files, list_files
from .._state.fill import Slices
from .._state.matching import Rename
from .schedule import Preemption, Schedule


def _metric(value: SupportsFloat | None) -> float | None:
    return None if value is None else float(value)


class Manager:
    """Saves step N as `root`/step-0000000N, and deletes old steps after each commit.

    It keeps the last `keep_last` saves (None: all), every step that is a multiple of `keep_every`,
    and the `keep_best` with the lowest or highest metric. It deletes only the steps that the new
    one descends from, and its first save takes the run over from any earlier Manager.
    With `incremental`, each save links the unchanged shards of the one before.
    With `drop`, all but the latest `keep_whole` steps, by default 2, lose what those globs match.

    maybe_save() saves each step that is a multiple of `every_steps`, and when `every_seconds` have
    passed since the last save. With `preemption`, it also saves and exits after SIGTERM or SIGUSR1,
    or after the signals given.

    With `mirror`, a URL or a folder, each step is also copied there in the background. The mirror
    has the same retention, or `mirror_keep_last` in place of `keep_last`.

    With `group`, every rank has a Manager for the same folder and makes the same calls. Rank 0's
    retention and metric count.
    """

    def __init__(
        self,
        root: PathLike,
        keep_last: int | None = None,
        *,
        keep_every: int | None = None,
        keep_best: int = 0,
        best: Literal["min", "max"] = "min",
        every_steps: int | None = None,
        every_seconds: float | None = None,
        preemption: Preemption = False,
        compress: Compress = "auto",
        incremental: bool = False,
        verify: bool = False,
        staging_limit: Size | None = None,
        shard_size: Size = "4G",
        parity: Share = 0,
        group: Group | None = None,
        io: IoOptions | None = None,
        mirror: PathLike | None = None,
        mirror_keep_last: int | None = None,
        drop: str | Iterable[str] | None = None,
        keep_whole: int | None = None,
    ) -> None:
        if best not in ("min", "max"):
            raise UsageError(f"best is {best!r}, and must be 'min' or 'max'")
        self._group, self._ranks = group, ranks_of(group)
        self.root: Any = locate_place(root)
        if mirror == "":
            raise UsageError("mirror is empty; give a URL, a folder or None")
        self.mirror: Any = None if mirror is None else locate_place(mirror)
        native = _native.Manager(
            self.root,
            SaveOptions(False, compress, verify, shard_size, parity, io=io).native(
                self._ranks._native
            ),
            0 if keep_last is None else whole("keep_last", keep_last, least=1),
            0 if keep_every is None else whole("keep_every", keep_every, least=1),
            whole("keep_best", keep_best),
            best == "max",
            bool(incremental),
            0 if staging_limit is None else size_bytes("staging_limit", staging_limit),
            self.mirror,
            0 if mirror_keep_last is None else whole("mirror_keep_last", mirror_keep_last, least=1),
            pruning(drop, keep_whole),
        )
        queue = Queue(native) if mirror is None else MirroredQueue(native)
        self._process = os.getpid()
        self._must_claim_mirror = mirror is not None  # until the first save or resume
        self._open: tuple[_native.Manager, Queue] | None = (native, queue)
        self._schedule = Schedule(self.root, group, every_steps, every_seconds, preemption)
        if self._ranks.size > 1:
            _open_in_groups.add(self)

    def __repr__(self) -> str:
        return f"<Manager of {os.fspath(self.root)!r}{'' if self._open else ': closed'}>"

    def _parts(self) -> tuple[_native.Manager, Queue]:
        if self._open is None:
            raise UsageError("the Manager is closed")
        self._open[1].check_process()
        return self._open

    def _encode(
        self,
        state: object,
        metadata: Mapping[str, str] | None,
        files: Files | None,
        sealed: Files | None,
    ) -> Encoded:
        self._schedule.note_save()
        self._must_claim_mirror = False
        return Encoded(state, metadata, self._ranks, list_files(files, sealed, self._ranks.rank))

    def save(
        self,
        step: SupportsIndex,
        state: object,
        *,
        metric: SupportsFloat | None = None,
        metadata: Mapping[str, str] | None = None,
        files: Files | None = None,
        sealed: Files | None = None,
    ) -> SaveResult:
        """Returns when the step is durable. It becomes the latest, whatever its number.

        A step that this launch saves again without a `metric` keeps the one that it has.
        """
        native, queue = self._parts()
        queue.check_caller()
        number = whole("step", step)
        stopwatch = Stopwatch(native.path_of(number), number)
        with self._ranks._calling(stopwatch.path), queue.lock, queue.uploading():
            score, encoded = _metric(metric), self._encode(state, metadata, files, sealed)
            return self._ranks._after(
                queue.wait,
                lambda: stopwatch.run(lambda: native.save(number, encoded.contents, score)),
            )

    def save_async(
        self,
        step: SupportsIndex,
        state: object,
        *,
        metric: SupportsFloat | None = None,
        metadata: Mapping[str, str] | None = None,
        files: Files | None = None,
        sealed: Files | None = None,
        overlap: Any = None,
        on_done: OnDone | None = None,
    ) -> PendingSave:
        """Like save(), in the background; see dscheckpoint.save_async()."""
        native, queue = self._parts()
        queue.check_caller()
        number = whole("step", step)
        stopwatch = Stopwatch(native.path_of(number), number)
        with self._ranks._calling(stopwatch.path), queue.uploading():
            score, encoded = _metric(metric), self._encode(state, metadata, files, sealed)
            return queue.start(
                encoded,
                overlap,
                lambda late: native.save_async(number, encoded.contents, score, late),
                self._ranks,
                stopwatch,
                on_done,
            )

    def maybe_save(
        self, step: SupportsIndex, state: object, **arguments: Any
    ) -> PendingSave | None:
        """Call it after every step, on every rank. It does save_async() if a save is due.

        `state` may be a function, which is then called only for a save. After a pre-emption signal
        all ranks save the same step, wait until it is durable and mirrored, and raise Preempted.
        If the launch has not resumed and the mirror holds another run, the first call raises
        ExistsError, even if no save is due.
        """
        self.mirrored_step()  # for its warnings
        if self._schedule.is_empty:
            raise UsageError("give the Manager every_steps, every_seconds or preemption")
        number = whole("step", step)
        if self._must_claim_mirror:
            with self._ranks._calling(self.root):
                self._parts()[0].claim_mirror()
            self._must_claim_mirror = False
        due = self._schedule.due(number)
        if due is None:
            return None
        with self._ranks._calling(self.path_of(number)):
            pending = self.save_async(
                number,
                state() if callable(state) and not hasattr(state, "state_dict") else state,
                **arguments,
            )
        if due.signal:
            self.wait_for_mirror()
            raise Preempted(number, due.signal)
        return pending

    def restore_latest(
        self,
        into: Any = None,
        only: str | Iterable[str] | None = None,
        map_location: Any = None,
        **options: Any,
    ) -> tuple[int, Any] | None:
        """Returns (step, state) of the latest save that loads, or None if there never was one.

        It warns of each incomplete, damaged or higher step that it passes over, and raises
        DamagedError if no committed one is left. The arguments are those of dscheckpoint.load(),
        but the `group` and the `io` are the Manager's.
        With a mirror it takes the latest save of either place, and the local copy if that loads.
        In a group all ranks return the same step, even if only one of them meets damage.
        """
        return self._restore(None, into, only, map_location, **options)

    def restore(
        self,
        step: SupportsIndex | Literal["best"],
        into: Any = None,
        only: str | Iterable[str] | None = None,
        map_location: Any = None,
        **options: Any,
    ) -> tuple[int, Any]:
        """As restore_latest(), for one step or for the one with the best metric. It raises if that
        step is missing or damaged, or is pruned and `only` is not given. The next save supersedes
        the steps that came after it."""
        wanted = step if step == "best" else whole("step", step)
        found = self._restore(wanted, into, only, map_location, **options)
        assert found is not None
        return found

    def _restore(
        self,
        wanted: Any,
        into: Any,
        only: str | Iterable[str] | None,
        map_location: Any,
        *,
        strict: bool = True,
        cast: bool = False,
        rename: Rename | None = None,
        slices: Slices | None = None,
        framework: Framework | None = None,
        opaque: bool = True,  # it concerns only other programs' files
    ) -> tuple[int, Any] | None:
        state = None
        with self._ranks._calling(self.root):
            patterns = patterns_of(only)

        def load(reader: _native.Reader) -> None:
            nonlocal state
            state = read_state(
                reader,
                into,
                patterns,
                map_location,
                slices,
                framework,
                self._group,
                strict=strict,
                cast=cast,
                rename=rename,
            )

        step = self._resume(wanted, load, fills=into is not None, is_partial=patterns is not None)
        return None if step is None else (step, state)

    def _resume(
        self,
        wanted: Any,
        load: Callable[[_native.Reader], None],
        *,
        fills: bool = True,
        is_partial: bool = False,
    ) -> int | None:
        """Calls `load` for one step after another, until no rank meets damage. `fills` says that it
        writes to existing tensors, and `is_partial` that a pruned step will do."""
        native, queue = self._parts()
        queue.check_caller()
        with self._ranks._calling(self.root), queue.lock, queue.uploading():
            if fills:
                fence_all()
            queue.wait()
            with Callbacks(DamagedError, IncompleteError) as callbacks:
                step = native.restore(
                    callbacks.checking(load),
                    None if wanted == "best" else wanted,
                    wanted == "best",
                    is_partial,
                )
        self._must_claim_mirror = False
        if step is not None:
            logger.info("restored step %d from %s", step, self.root)
        return step

    def steps(self) -> list[StepInfo]:
        """What the folder holds now, from the oldest save to the latest."""
        if isinstance(self.root, Path) and not self.root.exists():
            return []
        return [StepInfo(**fields) for fields in _native.list_run(self.root)]

    def path_of(self, step: SupportsIndex) -> Any:
        """A Path, or in a bucket the URL as text."""
        return self._parts()[0].path_of(whole("step", step))

    def wait(self) -> None:
        """Waits for every background save, and raises the failures not raised yet."""
        self._parts()[1].wait()

    def mirrored_step(self) -> int | None:
        """The latest step of this launch, or of those it descends from, that is known to be in the
        mirror. Only rank 0 knows it."""
        return self._parts()[0].mirrored_step()

    def wait_for_mirror(self) -> None:
        """Does wait(), and returns when the mirror has caught up, or raises why it cannot. In a
        group every rank calls it."""
        self._ranks._current_store()
        self._parts()[1].wait_for_mirror(True)

    def close(self) -> None:
        """Does wait_for_mirror(), and frees the staging memory. In a forked child it does
        nothing."""
        self._close(None)

    def _close(self, error: BaseException | None) -> None:
        """`error` is the exception that ends this rank's training, if any."""
        parts, self._open = self._open, None
        _open_in_groups.discard(self)
        if parts is not None and self._process == os.getpid():
            try:
                self._ranks._current_store()
                if error is not None and not isinstance(error, Preempted):  # which all ranks raise
                    fence_all()
                    parts[0].withdraw(fault_of(error))
                parts[1].finish(with_group=error is None)
            finally:
                self._schedule.close()  # only now may a second signal end the process

    def __enter__(self) -> "Manager":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._close(error)


_open_in_groups: weakref.WeakSet[Manager] = weakref.WeakSet()


@atexit.register
def _withdraw_at_exit() -> None:
    """Tells the other ranks that this one's script has ended without closing its Managers."""
    crash = getattr(sys, "last_value", None)
    for manager in list(_open_in_groups):
        if manager._open is None or manager._process != os.getpid():
            continue
        # Python does not show whether sys.exit() was called, so a script's ordinary end counts
        # too. Without a store, that would write to the run's folder, which may be gone by now.
        if manager._ranks._current_store() or crash:
            fence_all()
            manager._open[0].withdraw(fault_of(crash or Error("its script has ended")))
