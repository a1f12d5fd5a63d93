"""Checksummed, atomic tensor checkpoints. A save that returns is whole and durable, and a load
that returns holds no wrong byte."""

from . import _native, _shutdown
from ._api import load, metadata, repair, save, save_async, set_staging_limit, verify, wait
from ._arrays.sharded import PerRank, Sharded
from ._background import PendingSave
from ._errors import (
    CheckpointWarning,
    DamagedError,
    Error,
    ExistsError,
    Fault,
    IncompleteError,
    StorageError,
    UsageError,
)
from ._group import Group
from ._manager import Manager
from ._options import IoOptions
from ._reader import Reader
from ._results import RepairReport, SaveResult, Statistics, StepInfo, StoredTensor, VerifyReport
from ._state.registry import register

__version__ = _native.version()
_shutdown.install()

__all__ = [
    "CheckpointWarning",
    "DamagedError",
    "Error",
    "ExistsError",
    "Fault",
    "Group",
    "IncompleteError",
    "IoOptions",
    "Manager",
    "PendingSave",
    "PerRank",
    "Reader",
    "RepairReport",
    "SaveResult",
    "Sharded",
    "Statistics",
    "StepInfo",
    "StorageError",
    "StoredTensor",
    "UsageError",
    "VerifyReport",
    "load",
    "metadata",
    "register",
    "repair",
    "save",
    "save_async",
    "set_staging_limit",
    "verify",
    "wait",
]
