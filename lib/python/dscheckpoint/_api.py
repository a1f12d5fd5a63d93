"""save, load, verify, repair, copy and save_async."""

import os
import time
from collections.abc import Iterable, Mapping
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
from ._ranks.group import Group, ranks_of
from ._results import CopyResult, SaveResult, Statistics
from ._saving import savers
from ._saving.background import PendingSave, fence_all
from ._saving.completion import OnDone, Stopwatch, logger
from ._saving.savers import settle
from ._state.decode import read_state
from ._state.encode import Encoded
from ._state.files import Files, list_files
from ._state.fill import Slices
from ._state.matching import Rename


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
        savers.wait_for_saves_to(path, other_than=savers.default)
        return ranks._after(
            savers.default.queue.wait,
            lambda: stopwatch.run(lambda: _native.save(encoded.contents, path, native)),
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
    return savers.default.save(
        state,
        path,
        overlap=overlap,
        on_done=on_done,
        metadata=metadata,
        files=files,
        sealed=sealed,
        group=group,
        overwrite=overwrite,
        compress=compress,
        verify=verify,
        shard_size=shard_size,
        parity=parity,
        base=base,
        io=io,
    )


def wait() -> None:
    """Waits for every save_async() and every background save of an adapter, and
    raises the failures that have not been raised yet."""
    savers.wait_for_all()


def set_staging_limit(limit: Size | None) -> None:
    """Caps the memory of save_async(), and frees what it holds. None restores the default."""
    staging_bytes = 0 if limit is None else size_bytes("the limit", limit)
    wait()
    savers.start_afresh(staging_bytes)


def open_reader(
    path: PathLike,
    io: IoOptions | None,
    group: Group | None = None,
    opaque: bool = True,
    *,
    read_ahead: bool = False,
) -> _native.Reader:
    """With `read_ahead`, the caller must call release() before it lets go of the reader, whose
    threads may need the GIL."""
    settle(path)
    options = io_options(io)
    options.shared_reads = ranks_of(group).size > 1
    options.read_ahead = read_ahead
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
    if only is None and (pruned := reader.pruned()):
        warn(f"{os.fspath(path)} has been pruned of {', '.join(map(repr, pruned))}")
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
