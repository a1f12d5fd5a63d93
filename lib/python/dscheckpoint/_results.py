"""What the calls return."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ._arrays.libraries import torch_support
from ._errors import Fault, warn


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


@dataclass(frozen=True)
class _Report:
    """It is true only if the checkpoint is sound, so `if verify(path):` means what it says."""

    faults: tuple[Fault, ...]

    @property
    def ok(self) -> bool:
        return not self.faults

    def __bool__(self) -> bool:
        return self.ok


@dataclass(frozen=True)
class VerifyReport(_Report):
    tensor_count: int
    shard_count: int
    blocks_checked: int
    bytes_checked: int
    repairable: bool  # there are faults, and repair() needs no other copy to mend them all
    statistics: Statistics


@dataclass(frozen=True)
class RepairReport(_Report):
    """Its faults are the damage that is beyond repair."""

    repaired: tuple[str, ...]  # the names of the files that were replaced
    bytes_from_parity: int
    bytes_from_copies: int
    statistics: Statistics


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
    path: Path
    status: str  # "complete", "in_progress", "abandoned", "damaged" or "unreadable"
    owned: bool
    metric: float | None


def save_result(fields: dict[str, Any]) -> SaveResult:
    statistics = Statistics(**fields.pop("statistics"))
    for message in statistics.warnings:
        warn(message)
    return SaveResult(statistics=statistics, **fields)


def verify_report(fields: dict[str, Any]) -> VerifyReport:
    faults = tuple(Fault(**each) for each in fields.pop("faults"))
    return VerifyReport(faults, statistics=Statistics(**fields.pop("statistics")), **fields)


def repair_report(fields: dict[str, Any]) -> RepairReport:
    faults = tuple(Fault(**each) for each in fields.pop("faults"))
    return RepairReport(faults, statistics=Statistics(**fields.pop("statistics")), **fields)
