"""Turning what a framework writes for one checkpoint into one background save of all ranks."""

import contextlib
import dataclasses
import importlib
import inspect
import os
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from ... import _api, _native
from ..._arrays.placeholders import WithPlaceholders
from ..._arrays.sharded import Held, PerRank
from ..._errors import UsageError
from ..._options import SaveOptions
from ..._ranks.group import Group, ranks_of
from ..._results import SaveResult
from ..._saving import savers
from ..._saving.completion import OnDone
from .capture import Capture
from .edits import Watch
from .folders import PLACEHOLDER, entries
from .model_folder import remove_seals
from .parts import Part, refuse_shadowed, refuse_unusable
from .run import Run
from .scratch import Scratch, real_files

_UNUSABLE_SCRIPT = "zero_to_fp32.py"  # DeepSpeed's; it calls torch.load


def require_methods(owner: type, library: Any, parameters: Mapping[str, tuple[str, ...]]) -> None:
    """Refuses a release in which a method that the adapter relies on is gone or has changed."""
    for name, wanted in parameters.items():
        method = getattr(owner, name, None)
        found = tuple(inspect.signature(method).parameters)[1:] if callable(method) else None
        if found != wanted:
            change = "has no such method" if found is None else f"takes ({', '.join(found)})"
            raise UsageError(
                f"{library.__name__} {library.__version__} is not served: the adapter needs "
                f"{owner.__name__}.{name}({', '.join(wanted)}), and this release {change}"
            )


@dataclasses.dataclass(frozen=True)
class Exposure:
    """How far user code takes part in writing a checkpoint."""

    sees_folder: bool  # it is given the path of the scratch folder
    follows_framework: bool  # it may then look for files that the framework has written before


class _Running:
    """One background save, on a queue that nobody else uses until its outcome is known."""

    def __init__(
        self,
        objects: dict[str, Any],
        sealed: dict[str, Any],
        place: Path,
        options: SaveOptions,
        group: Group | None,
        record: _native.RunRecord | None,
        overlap: Any = None,
        on_done: OnDone | None = None,
    ) -> None:
        def finish(result: SaveResult) -> None:
            if on_done:
                on_done(result)
            savers.give_back(self)

        try:
            self.pending = savers.borrow(self).save(
                objects,
                place,
                overlap=overlap,
                on_done=finish,
                sealed=sealed,
                group=group,
                record=record,
                **options.arguments(),
            )
        except Exception:
            savers.give_back(self)
            raise

    def wait(self) -> None:
        try:
            self.pending.wait()
        except Exception:
            savers.give_back(self)
            raise


class Saver:
    """At most one of its saves is unfinished. Every rank makes the same calls."""

    def __init__(
        self,
        accelerator: Any,
        options: SaveOptions,
        timeout: float,
        *,
        alone: bool = False,
        advice: str = "",
    ) -> None:
        kind = accelerator.distributed_type.value
        if kind == "FSDP" and not accelerator.is_fsdp2:
            raise UsageError("only version 2 of FSDP is served")
        if kind == "FSDP" and alone:
            raise UsageError("under FSDP every rank has a part of the state, so every rank saves")
        if kind not in ("NO", "DEEPSPEED", "FSDP") and not kind.startswith("MULTI_"):
            raise UsageError(f"the distributed type {kind} is not served")
        layout = getattr(accelerator, "parallelism_config", None)
        self._uses_deepspeed = kind == "DEEPSPEED"
        if layout is not None and layout.non_data_parallel_size > layout.tp_size:
            raise UsageError("context and sequence parallelism are not served")
        if layout is not None and layout.tp_enabled and (alone or self._uses_deepspeed):
            raise UsageError(
                "tensor parallelism is served only if every rank saves, without DeepSpeed"
            )
        if self._uses_deepspeed:
            importlib.import_module("...deepspeed", __package__)  # registers its classes
            size = int(os.environ.get("WORLD_SIZE", 1))
            if size != accelerator.num_processes:
                raise UsageError(
                    f"DeepSpeed on {size} ranks is not served where Accelerate counts "
                    f"{accelerator.num_processes}, as it does on CPUs"
                )
        self.options = options
        self.group = Group(timeout=timeout) if accelerator.num_processes > 1 and not alone else None
        self.rank = self.group.rank if self.group else 0
        self._advice = advice
        self._shared_failure: int | None = None  # the ID of an exception that all ranks have raised
        self._meeting_place = Path(os.path.abspath(accelerator.project_dir or "."))
        self._running: _Running | None = None
        self._places: tuple[Path, ...] = ()  # the next save's target, scratch folder and draft
        self._scratch: Scratch | None = None  # on rank 0
        self._earlier_scratches: deque[Scratch] = deque(maxlen=64)  # whose paths user code knows
        self._watch: Watch | None = None  # on rank 0, over the last checkpoint

    def gather(self, work: Callable[[], Any], combine: Callable[[list[Any]], Any] = list) -> Any:
        """As Group._gather(), so the results must be values that JSON can hold."""
        ranks = ranks_of(self.group)
        try:
            return ranks._gather(self._meeting_place, work, combine, advice=self._advice)
        except BaseException as error:
            self._shared_failure = id(error)
            raise

    @contextlib.contextmanager
    def telling_others(self) -> Iterator[None]:
        """An exception that ends the block on this rank alone fails the others' next gather."""
        self._shared_failure = None
        try:
            yield
        except BaseException as error:
            if self.group and id(error) != self._shared_failure:
                self.group._withdraw_from_gather(self._meeting_place, error)
            raise

    def decide(self, work: Callable[[], Any]) -> Any:
        """Rank 0 does the work once all ranks have come, and every rank returns its result."""
        return self.gather(lambda: None, lambda _: work())

    def fence(self) -> None:
        """Returns when an overlapped save has copied all its tensors."""
        if self._running:
            self._running.pending.fence()

    def wait_here(self) -> None:
        """After Ctrl-C the save is still running, and the next call waits for it again."""
        try:
            if self._running:
                self._running.wait()
        except Exception:
            self._running = None
            self._close_scratch()
            raise
        self._running = None

    def wait(self) -> None:
        """Until rank 0 has also named the folder and deleted old ones."""
        self.gather(self.wait_here)

    def settle_here(self, parts: Collection[Part]) -> bool:
        """Waits for the last save, and ends the time in which user code may still write to it.
        Returns whether that code has changed the checkpoint, which has then been saved again."""
        self.wait_here()
        self._close_scratch()
        self._deliver_stragglers()
        watch, self._watch = self._watch, None
        return watch is not None and self.accept_edits(watch, parts)

    def accept_edits(self, watch: Watch, parts: Collection[Part] | None) -> bool:
        """As Watch.accept(). Only rank 0 calls it."""

        def save_again(folder: Path, objects: dict[str, Any], files: dict[str, Any]) -> None:
            record = _api.open_reader(folder, self.options.io).run()
            _Running(self._state_of(objects), files, folder, self.options, None, record).wait()

        is_saved_again = watch.accept(parts, self.options.io, save_again)
        if self._watch and self._watch.folder == watch.folder:
            self._watch = Watch(watch.folder)
        return is_saved_again

    def _close_scratch(self) -> None:
        scratch, self._scratch = self._scratch, None
        if scratch:
            scratch.close()

    def _deliver_stragglers(self) -> None:
        for scratch in self._earlier_scratches:
            if scratch is not self._scratch:
                scratch.deliver_stragglers()

    def begin(
        self, target: Path, work: Callable[[], Any], combine: Callable[[list[Any]], Any]
    ) -> Any:
        """Does gather(), and has rank 0 make the scratch folder for a save of `target` in the same
        round of messages. Every rank must have called settle_here() by the end of `work`."""

        def prepare(results: list[Any]) -> tuple[Any, str, str]:
            outcome = combine(results)
            self._scratch = Scratch(target)
            return outcome, os.fspath(self._scratch.root), os.fspath(self._scratch.draft)

        outcome, root, draft = self.gather(work, prepare)
        self._meeting_place = target.parent
        self._places = target, Path(root, target.name), Path(draft)
        return outcome

    def save(
        self,
        write: Callable[[Path], None],
        *,
        run: Run | None,
        record: _native.RunRecord | None,
        step: int | None,
        hidden: bool,
        exposure: Exposure,
        parts: Collection[Part],
        overlap: Any,
        after: Callable[[], None],
        on_done: OnDone | None,
    ) -> None:
        """Starts the save that begin() has prepared.

        `write` gets a scratch folder that has the target's name. With `hidden`, the target appears
        only when it is whole. Rank 0 calls `after` once it is, and only its `record` counts.
        If user code has left out one of `parts`, nothing is saved.
        """
        # All ranks write into one scratch folder, as the framework expects.
        target, written, draft = self._places
        place = draft if hidden else target
        scratch, capture = self._scratch, Capture(written)
        files: dict[str, Any] = {}

        def write_here() -> None:
            capture.run(lambda: write(written), wants_real_files=exposure.follows_framework)

        def collect() -> list[str]:
            (written / _UNUSABLE_SCRIPT).unlink(missing_ok=True)
            files.update(
                dict.fromkeys(capture.objects | capture.shares, PLACEHOLDER) | capture.tensor_files
            )
            files.update(real_files(written, may_be_open=exposure.sees_folder))
            return list(files)

        def finish(result: SaveResult) -> None:
            if run:
                run.note_saved(result)
            if scratch:
                try:
                    scratch.publish(is_draft=hidden, forward=exposure.sees_folder)
                finally:
                    scratch.linger() if exposure.sees_folder else scratch.close()
                if exposure.sees_folder:
                    self._earlier_scratches.append(scratch)
                    self._deliver_stragglers()  # before a new workspace clears them away
                if exposure.sees_folder or not hidden:
                    self._watch = Watch(target)
                after()
            if on_done:
                on_done(dataclasses.replace(result, path=target, step=step))

        def prepare(names_by_rank: list[list[str]]) -> list[list[str]]:
            names = [name for theirs in names_by_rank for name in theirs]
            if scratch:
                scratch.note_sealed(names)
                if exposure.sees_folder:
                    refuse_unusable(target, dict.fromkeys(names) | entries(written), parts)
                if not hidden:
                    refuse_shadowed(target, names, self.options.io)
                    target.mkdir(exist_ok=True)
                    remove_seals(target, names)
            return names_by_rank

        def start(taken: set[str]) -> None:
            own = {name: each for name, each in files.items() if name not in taken}
            objects = {
                name: each for name, each in capture.objects.items() if own.get(name) is PLACEHOLDER
            }
            sealed = {name: PerRank(each) for name, each in own.items()}
            self._running = _Running(
                self._state_of(objects) | capture.shares,
                sealed,
                place,
                self.options,
                self.group,
                record,
                overlap,
                finish,
            )

        try:
            self.gather(write_here)
            names = self.gather(collect, prepare)
            # A file that several ranks have found is the first one's to save.
            self.gather(lambda: start({name for theirs in names[: self.rank] for name in theirs}))
        except BaseException:
            if self._running is None:
                self._close_scratch()
            raise

    def _state_of(self, objects: dict[str, Any]) -> dict[str, Any]:
        return {
            name: Held(WithPlaceholders(value) if self._uses_deepspeed else value, None)
            for name, value in objects.items()
        }
