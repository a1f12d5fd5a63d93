"""What the calls return."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ._arrays.libraries import torch_support
from ._errors import Fault


def size_text(size_bytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size_bytes < 999.5:
            return f"{size_bytes:.3g} {unit}"
        size_bytes /= 1000
    return f"{size_bytes:.3g} TB"


@dataclass(frozen=True)
class Statistics:
    backend: str
    direct_io: bool
    memory_locked: bool
    bytes_read: int
    bytes_written: int
    transfers: int
    short_transfers: int
    retries: int
    fallbacks: tuple[str, ...]
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class SaveResult:
    id: str
    tensor_count: int
    shard_count: int
    content_bytes: int
    stored_bytes: int
    reused_bytes: int
    statistics: Statistics
    seconds: float = field(default=0.0, compare=False)  # from the call until it was durable
    stall_seconds: float = field(default=0.0, compare=False)  # for which it held the caller up

    @property
    def bytes_per_second(self) -> float:
        """Of the content, before compression."""
        return self.content_bytes / self.seconds if self.seconds else 0.0

    def __str__(self) -> str:
        return (
            f"{self.tensor_count} tensors, {size_text(self.content_bytes)} stored as "
            f"{size_text(self.stored_bytes)}, in {self.seconds:.3g} s "
            f"({size_text(self.bytes_per_second)}/s), with a stall of {self.stall_seconds:.3g} s"
        )

    def __repr__(self) -> str:
        return f"<SaveResult: {self}>"


@dataclass(frozen=True)
class CopyResult:
    copied_count: int  # checkpoints
    present_count: int  # a run's steps that were there already
    stored_bytes: int
    reused_bytes: int  # the part that was found there, as after an interrupted copy
    statistics: Statistics = field(repr=False)


class LoadResult(NamedTuple):
    """What a load with strict=False gives. The names are dotted."""

    state: Any
    missing: list[str]  # tensors of `into` that the checkpoint lacks, and that are unchanged
    unexpected: list[str]  # tensors of the checkpoint that `into` has no place for

    def __repr__(self) -> str:
        return f"<LoadResult: missing={self.missing}, unexpected={self.unexpected}>"


@dataclass(frozen=True)
class _Report:
    """It is true only if the checkpoint is sound, so `if verify(path):` means what it says."""

    faults: tuple[Fault, ...]

    @property
    def ok(self) -> bool:
        return not self.faults

    def __bool__(self) -> bool:
        return self.ok

    def _verdict(self) -> str:
        more = f" (and {len(self.faults) - 1} more)" if self.faults[1:] else ""
        return "ok" if self.ok else f"{self.faults[0]}{more}"


@dataclass(frozen=True)
class VerifyReport(_Report):
    tensor_count: int
    shard_count: int
    blocks_checked: int
    bytes_checked: int
    repairable: bool  # there are faults, and repair() needs no other copy to mend them all
    statistics: Statistics
    format: str = "dscheckpoint"  # or another program's, such as "torch"; "folder" for several
    checksummed: bool = True  # else `ok` vouches for the structure only

    def __repr__(self) -> str:
        depth = f"{size_text(self.bytes_checked)} checked" if self.checksummed else "no checksums"
        what = f"{self.format}, {self.tensor_count} tensors, {depth}"
        return f"<VerifyReport: {what}: {self._verdict()}>"


@dataclass(frozen=True)
class RepairReport(_Report):
    """Its faults are the damage that is beyond repair."""

    repaired: tuple[str, ...]  # the names of the files that were replaced
    bytes_from_parity: int
    bytes_from_copies: int
    statistics: Statistics

    def __repr__(self) -> str:
        return f"<RepairReport: repaired {list(self.repaired)}: {self._verdict()}>"


@dataclass(frozen=True)
class StoredFile:
    """A file of a checkpoint that has not been read."""

    path: str
    size_bytes: int
    sealed: bool  # it lies in the checkpoint's folder as an ordinary file
    tensors: tuple[str, ...]  # the names of those in it


@dataclass(frozen=True)
class StoredTensor:
    """A tensor of a checkpoint that has not been read."""

    name: str
    dtype: str  # the format's name, such as "BF16"
    shape: tuple[int, ...]
    is_array: bool = False  # saved from NumPy; only an outline can tell

    @property
    def torch_dtype(self) -> Any:
        return torch_support().torch_dtype(self.dtype)


@dataclass(frozen=True)
class StepInfo:
    step: int
    path: Any  # a Path, or in a bucket the URL as text
    status: str  # "complete", "in_progress", "abandoned", "damaged" or "unreadable"
    owned: bool
    metric: float | None


def verify_report(fields: dict[str, Any]) -> VerifyReport:
    faults = tuple(Fault(**each) for each in fields.pop("faults"))
    return VerifyReport(faults, statistics=Statistics(**fields.pop("statistics")), **fields)


def repair_report(fields: dict[str, Any]) -> RepairReport:
    faults = tuple(Fault(**each) for each in fields.pop("faults"))
    return RepairReport(faults, statistics=Statistics(**fields.pop("statistics")), **fields)
