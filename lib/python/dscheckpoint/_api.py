"""save, load, verify, repair, copy and save_async."""

import contextlib
import os
import time
from collections import deque
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from . import _native
from ._arrays.libraries import Framework
from ._errors import warn
from ._options import (
    Compress,
    IoOptions,
    PathLike,
    SaveOptions,
    Share,
    Size,
    io_options,
    size_bytes,
)
from ._paths import checked_path, locate_place
from ._progress import showing
from ._ranks.group import Group, Ranks, ranks_of
from ._results import CopyResult, SaveResult, Statistics
from ._saving.background import PendingSave, Queue, fence_all
from ._saving.completion import OnDone, Stopwatch, in_callback, logger
from ._state.decode import read_state
from ._state.encode import Encoded
from ._state.files import Files, list_files
from ._state.fill import Slices
from ._state.matching import Rename


def _identity(path: PathLike) -> Path:
    """Only for comparing places."""
    place = locate_place(path)
    return Path(place if isinstance(place, str) else os.path.realpath(place))


class Saver:
    """A queue of background saves with its staging memory. A forked child gets new ones."""

    def __init__(self, staging_bytes: int) -> None:
        self.staging_bytes = staging_bytes
        self.native = _native.BackgroundSaver(staging_bytes)
        self.queue = Queue(self.native)
        self.paths: deque[Path] = deque(maxlen=2)  # at most two saves are unfinished

    def wait(self) -> None:
        self.queue.check_caller()
        with self.queue.lock:
            self.queue.wait()
            if not self.queue.is_busy():  # a signal handler may have started another save
                self.paths.clear()

    def writes_to(self, path: PathLike) -> bool:
        return bool(self.paths) and any(map(_identity(path).is_relative_to, list(self.paths)))

    def start(
        self,
        encoded: Encoded,
        path: Path | str,
        options: _native.SaveOptions,
        ranks: Ranks,
        stopwatch: Stopwatch,
        overlap: Any,
        on_done: OnDone | None,
    ) -> PendingSave:
        _wait_for_saves_to(path, other_than=self)
        destination = _identity(path)

        def submit(late: list[str]) -> _native.PendingSave:
            pending = self.native.save(encoded.contents, path, options, late)
            self.paths.append(destination)
            return pending

        return self.queue.start(encoded, overlap, submit, ranks, stopwatch, on_done)


_saver = Saver(0)  # the one behind save_async()
_borrowed_savers: list[Saver] = []
_spare_savers: list[Saver] = []


def borrow_saver() -> Saver:
    """A saver for one adapter's save, so that no unrelated call raises that save's failure."""
    try:
        saver = _spare_savers.pop()
    except IndexError:
        saver = Saver(_saver.staging_bytes)
    _borrowed_savers.append(saver)
    return saver


def return_saver(saver: Saver) -> None:
    """Lets the next borrower reuse the staging memory. Call it once, when the save has succeeded
    or its failure has been raised."""
    with contextlib.suppress(ValueError):  # set_staging_limit() has dropped this saver
        _borrowed_savers.remove(saver)
        saver.paths.clear()
        _spare_savers.append(saver)


def _wait_for_saves_to(path: PathLike, other_than: Saver | None = None) -> None:
    for saver in (_saver, *_borrowed_savers):
        if saver is not other_than and saver.writes_to(path):
            saver.wait()


def _replace_saver(staging_bytes: int) -> None:
    global _saver
    _saver = Saver(staging_bytes)
    _borrowed_savers.clear()
    _spare_savers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _replace_saver(_saver.staging_bytes))


def save(
    state: object,
    path: PathLike,
    overwrite: bool = False,
    compress: Compress = "auto",
    *,
    verify: bool = False,
    metadata: Mapping[str, str] | None = None,
    files: Files | None = None,
    sealed: Files | None = None,
    base: PathLike | None = None,
    shard_size: Size = "4G",
    parity: Share = 0,
    group: Group | None = None,
    io: IoOptions | None = None,
) -> SaveResult:
    """Writes `state` as a checkpoint in the directory `path`, and returns when it is durable.

    After an exception, a kill or a power cut, `path` holds its previous checkpoint or the new one.
    `verify` reads everything back before the commit. `base` is an earlier checkpoint whose
    unchanged shards are linked instead of written. `parity` is the share of the size to
    spend on repairing damage.

    `files` are stored inside the checkpoint, and `sealed` ones in its folder as ordinary files.
    Both map a path to bytes, text, a Path to copy, or the tensors of a .safetensors file.

    With `group`, every rank calls it and they write one checkpoint. Without, this process saves
    alone, even in a distributed job.
    """
    stopwatch = Stopwatch(checked_path(path))
    ranks = ranks_of(group)
    with ranks._calling(path):
        options = SaveOptions(overwrite, compress, verify, shard_size, parity, base, io)
        native = options.native(ranks._native)
        encoded = Encoded(state, metadata, ranks, list_files(files, sealed, ranks.rank))
        _wait_for_saves_to(path, other_than=_saver)
        return ranks._after(
            _saver.wait, lambda: stopwatch.run(lambda: _native.save(encoded.contents, path, native))
        )


def save_async(
    state: object,
    path: PathLike,
    overwrite: bool = False,
    compress: Compress = "auto",
    *,
    overlap: Any = None,
    on_done: OnDone | None = None,
    verify: bool = False,
    metadata: Mapping[str, str] | None = None,
    files: Files | None = None,
    sealed: Files | None = None,
    base: PathLike | None = None,
    shard_size: Size = "4G",
    parity: Share = 0,
    group: Group | None = None,
    io: IoOptions | None = None,
) -> PendingSave:
    """Like save(), but returns as soon as `state` has been copied and may change.

    With `overlap`, an optimizer or several, their parameters and state are copied later, and their
    next step waits for that. A failure is raised by wait() or by the next call, or printed at exit.
    `on_done` gets the result as soon as the checkpoint is durable, on another thread.
    """
    path = locate_place(path)
    stopwatch = Stopwatch(path)
    ranks = ranks_of(group)
    with ranks._calling(path):
        options = SaveOptions(overwrite, compress, verify, shard_size, parity, base, io)
        native = options.native(ranks._native)
        encoded = Encoded(state, metadata, ranks, list_files(files, sealed, ranks.rank))
        return _saver.start(encoded, path, native, ranks, stopwatch, overlap, on_done)


def wait() -> None:
    """Waits for every save_async() and every save of the Trainer and Accelerate adapters, and
    raises the failures that have not been raised yet."""
    with contextlib.ExitStack() as waits:  # each failure is raised, or is another's context
        for saver in (*_spare_savers, *_borrowed_savers, _saver):
            waits.callback(saver.wait)


def set_staging_limit(limit: Size | None) -> None:
    """Caps the memory of save_async(), and frees what it holds. None restores the default."""
    staging_bytes = 0 if limit is None else size_bytes("the limit", limit)
    wait()
    _replace_saver(staging_bytes)


def settle(path: PathLike) -> None:
    """Before a read: waits for a background save to `path`, and raises any failure of
    save_async() that nobody has seen."""
    path = checked_path(path)
    if not in_callback():  # the save that it is for has ended, and others cannot be waited for
        _wait_for_saves_to(path)
        _saver.queue.check()


def open_reader(
    path: PathLike, io: IoOptions | None, group: Group | None = None, opaque: bool = True
) -> _native.Reader:
    settle(path)
    options = io_options(io)
    options.shared_reads = ranks_of(group).size > 1
    reader = _native.Reader(locate_place(path), options, opaque)
    for message in reader.statistics()["warnings"]:
        warn(message)
    return reader


def load(
    path: PathLike,
    into: Any = None,
    only: str | Iterable[str] | None = None,
    map_location: Any = None,
    *,
    strict: bool = True,
    cast: bool = False,
    rename: Rename | None = None,
    slices: Slices | None = None,
    framework: Framework | None = None,
    group: Group | None = None,
    io: IoOptions | None = None,
    opaque: bool = True,
) -> Any:
    """Returns the state that was saved, having checked every block of it.

    `path` may also be a torch, NumPy or safetensors file, or a model's folder. No pickle is run:
    a class that is not known comes as an Opaque, with a warning, or with `opaque=False` is refused.

    `into` is a tree of existing tensors, which are filled and take their places in the result.
    A JAX pytree there stays as it is, and the result has its classes and shardings.
    `only` holds globs over dotted names, and `slices` maps a tensor's name to a part of it; both
    read just the blocks they need. `map_location` is a device, or maps saved devices to others.
    `group` says which of a PerRank's values is this rank's, and lets the ranks on one machine share
    their reads through the page cache. A load talks to no other rank.

    `cast` lets a target have another floating-point dtype, and `rename` changes saved names to
    those of `into`. With `strict=False` names may lack a partner, and the result is a LoadResult.
    """
    start = time.perf_counter()
    reader = open_reader(path, io, group, bool(opaque))
    if into is not None:
        fence_all()
    state = read_state(
        reader,
        into,
        only,
        map_location,
        slices,
        framework,
        group,
        strict=strict,
        cast=cast,
        rename=rename,
    )
    logger.info("loaded %s in %.3g s", path, time.perf_counter() - start)
    return state


def metadata(path: PathLike) -> dict[str, str]:
    """The strings that were saved as the checkpoint's metadata. It reads no tensor."""
    return open_reader(path, None).metadata()


def copy(
    source: PathLike,
    destination: PathLike,
    overwrite: bool = False,
    *,
    verify: bool = False,
    io: IoOptions | None = None,
) -> CopyResult:
    """Copies a checkpoint, or a run's missing steps, between folders and buckets.

    Every block is checked on the way, and each checkpoint is committed as by save(). After an
    interruption, the same call goes on from the shards that were finished.
    """
    for path in (source, destination):
        settle(path)
    with showing():
        fields = _native.copy(source, destination, io_options(io), bool(overwrite), bool(verify))
    result = CopyResult(statistics=Statistics(**fields.pop("statistics")), **fields)
    for message in result.statistics.warnings:
        warn(message)
    return result
