"""What the calls return."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ._arrays.libraries import torch_support
from ._errors import Fault
from ._stand_in import StandIn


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
    path: Any = field(default=None, compare=False)  # a Path, or in a bucket the URL as text
    step: int | None = field(default=None, compare=False)  # None outside a run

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
    path: str = ""  # of what a search has found
    unchecked: str = ""  # why it could not be checked at all
    checkpoints: tuple["VerifyReport", ...] = ()  # each that a search has found
    edited: tuple[str, ...] = ()  # sealed files that repair() leaves unless it is forced

    @property
    def ok(self) -> bool:
        return not self.faults and not self.unchecked

    def __repr__(self) -> str:
        if self.unchecked:
            return f"<VerifyReport: {self.format}, not checked: {self.unchecked}>"
        depth = f"{size_text(self.bytes_checked)} checked" if self.checksummed else "no checksums"
        what = f"{self.format}, {self.tensor_count} tensors, {depth}"
        return f"<VerifyReport: {what}: {self._verdict()}>"


@dataclass(frozen=True)
class RepairReport(_Report):
    """Its faults are the damage that is beyond repair, and the edited files that were left."""

    repaired: tuple[str, ...]  # the names of the files that were replaced
    bytes_from_parity: int
    bytes_from_copies: int
    statistics: Statistics
    edited: tuple[str, ...]  # the sealed files that look edited, and were left
    kept: dict[str, str]  # for each replaced sealed file, the path that has its former content

    def __repr__(self) -> str:
        kept = f", kept {list(self.kept.values())}" if self.kept else ""
        return f"<RepairReport: repaired {list(self.repaired)}{kept}: {self._verdict()}>"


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
class SealResult:
    renewed: bool  # false if such a seal was there, and matches
    file_count: int
    tensor_count: int
    content_bytes: int
    seal_bytes: int
    statistics: Statistics = field(repr=False)


@dataclass(frozen=True)
class ConvertResult:
    tensor_count: int
    size_bytes: int
    statistics: Statistics = field(repr=False)
    sources: tuple[Any, ...] = ()  # what was read, as Paths or URLs; for a run, its steps


@dataclass(frozen=True)
class PruneResult:
    dropped_bytes: dict[int, int]  # by step, before compression
    statistics: Statistics = field(repr=False)


@dataclass(frozen=True)
class Inspection:
    format: str
    content_bytes: int
    tensors: dict[str, StoredTensor]
    values: dict[str, str]  # the plain values of the state by their dotted names, as text
    metadata: dict[str, str]
    digest: str  # empty unless it was asked for
    tensor_digests: dict[str, str]
    statistics: Statistics

    def __repr__(self) -> str:
        counts = f"{len(self.tensors)} tensors, {len(self.values)} values"
        return f"<Inspection: {self.format}, {counts}, {size_text(self.content_bytes)}>"


@dataclass(frozen=True)
class TensorDifference:
    name: str
    before: tuple[str, tuple[int, ...]] | None  # the dtype and the shape; None if it was added
    after: tuple[str, tuple[int, ...]] | None
    # The rest is None unless both sides have the same shape.
    changed_count: int | None = None
    nonfinite_count: int | None = None
    largest: float | None = None
    largest_at: tuple[int, ...] | None = None


@dataclass(frozen=True)
class DiffResult:
    """It is true if there is a difference, so `if diff(a, b):` means what it says."""

    tensors: dict[str, TensorDifference]
    values: dict[str, tuple[str | None, str | None]]  # before and after, as text
    identical_count: int
    statistics: Statistics

    @property
    def identical(self) -> bool:
        return not self.tensors and not self.values

    def __bool__(self) -> bool:
        return not self.identical

    def __repr__(self) -> str:
        counts = f"{len(self.tensors)} tensors and {len(self.values)} values differ"
        return f"<DiffResult: {counts}, {self.identical_count} tensors are identical>"


@dataclass(frozen=True, eq=False)
class Opaque(StandIn):
    """Stands for a pickled value of a class that is not known. None of its code has run."""

    name: str  # of the class
    tensors: dict[str, Any] = field(repr=False)  # that were inside it, by their dotted names

    def _explanation(self) -> str:
        return (
            f"it stands for a pickled {self.name}, whose code is never run; read the file with "
            "torch.load if you trust it"
        )

    def __bool__(self) -> bool:
        self._refuse()


@dataclass(frozen=True)
class StepInfo:
    step: int
    path: Any  # a Path, or in a bucket the URL as text
    status: str  # "complete", "in_progress", "abandoned", "damaged" or "unreadable"
    owned: bool
    metric: float | None
    superseded: bool = False  # the latest step does not descend from it
    pruned: tuple[str, ...] = ()  # the globs of what it has lost


def verify_report(fields: dict[str, Any]) -> VerifyReport:
    faults = tuple(Fault(**each) for each in fields.pop("faults"))
    return VerifyReport(faults, statistics=Statistics(**fields.pop("statistics")), **fields)


def repair_report(fields: dict[str, Any]) -> RepairReport:
    faults = tuple(Fault(**each) for each in fields.pop("faults"))
    return RepairReport(faults, statistics=Statistics(**fields.pop("statistics")), **fields)
