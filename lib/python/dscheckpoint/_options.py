"""Settings, checked and turned into the library's."""

import operator
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, SupportsIndex

from . import _native, _progress
from ._errors import UsageError
from ._state.text import is_text

PathLike = str | os.PathLike[str]
Size = int | str  # bytes, or a spelling such as "4M" or "1GiB"
Share = float | str  # 0.02, or "2%"
Compress = Literal["auto", "none", "zstd"]


@dataclass(frozen=True)
class IoOptions:
    """Settings of the I/O engine. A depth or thread count of 0 lets it choose."""

    backend: Literal["auto", "uring", "threads", "iocp"] = "auto"
    block_size: Size = "1M"
    queue_depth: int = 0
    threads: int = 0
    direct_io: bool = True
    lock_memory: bool = False
    batch_submit: bool = True  # False: one system call per transfer
    overlap: bool = True  # False: a full queue empties completely before it is refilled
    # What is written is readable by no more people than each of these files and folders.
    private_as: tuple[PathLike, ...] = ()


def whole(name: str, value: SupportsIndex, least: int = 0, bits: int = 64) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise UsageError(f"{name} must be a whole number, not {value!r}") from None
    if not least <= number < 2**bits:
        raise UsageError(f"{name} must be from {least} to 2**{bits} - 1, not {number}")
    return number


def size_bytes(name: str, size: Size) -> int:
    return whole(name, _native.parse_size(size) if isinstance(size, str) else size, least=1)


def share(name: str, value: Share) -> float:
    try:
        if isinstance(value, str) and value.endswith("%"):
            return float(value[:-1]) / 100
        if not isinstance(value, bool):
            return float(value)
    except (TypeError, ValueError):
        pass
    raise UsageError(f"{name} is {value!r}, and must be a share such as 0.02 or '2%'")


def globs(name: str, given: str | Iterable[str] | None) -> list[str]:
    if given is None:
        return []
    found = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not found or not all(map(is_text, found)):
        raise UsageError(f"{name} is {given!r}, and must be a glob or several")
    return found


def pruning(drop: str | Iterable[str] | None, keep_whole: int | None) -> _native.Pruning:
    if drop is None and keep_whole is not None:
        raise UsageError("keep_whole needs drop, which names what the older steps lose")
    count = 2 if keep_whole is None else whole("keep_whole", keep_whole, least=1)
    return _native.Pruning(globs("drop", drop), count)


def io_options(io: IoOptions | None) -> _native.IoOptions:
    io = io or IoOptions()
    options = _native.IoOptions(
        io.backend,
        size_bytes("block_size", io.block_size),
        whole("queue_depth", io.queue_depth, bits=32),
        whole("threads", io.threads, bits=32),
        bool(io.direct_io),
        bool(io.lock_memory),
        bool(io.batch_submit),
        bool(io.overlap),
    )
    if io.private_as:
        if isinstance(io.private_as, str | os.PathLike):
            raise UsageError("private_as takes a tuple of paths, not one path")
        options.private_as = [_native.locate_file(each) for each in io.private_as]
    if _progress.is_enabled():
        options.show_progress()
    return options


@dataclass(frozen=True)
class SaveOptions:
    """The arguments of save() that say how to write. Making one refuses bad values."""

    overwrite: bool = False
    compress: Compress = "auto"
    verify: bool = False
    shard_size: Size = "4G"
    parity: Share = 0
    base: PathLike | None = None
    io: IoOptions | None = None

    def __post_init__(self) -> None:
        self.native()

    def native(self, group: _native.Group | None = None) -> _native.SaveOptions:
        shard_bytes = size_bytes("shard_size", self.shard_size)
        return _native.SaveOptions(
            io_options(self.io),
            bool(self.overwrite),
            str(self.compress),
            bool(self.verify),
            shard_bytes,
            self.base,
            share("parity", self.parity),
            group,
        )

    def arguments(self) -> dict[str, Any]:
        return dict(vars(self))
