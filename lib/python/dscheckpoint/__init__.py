"""Checksummed, atomic tensor checkpoints. A save that returns is whole and durable, and a load
that returns holds no wrong byte."""

import importlib
from types import ModuleType

from . import _credentials, _gateway, _native, _shutdown
from ._api import copy, load, metadata, repair, save, save_async, set_staging_limit, verify, wait
from ._arrays.sharded import PerRank, Sharded
from ._background import PendingSave
from ._errors import (
    CheckpointWarning,
    DamagedError,
    Error,
    ExistsError,
    Fault,
    IncompleteError,
    NotFoundError,
    Preempted,
    StorageError,
    UsageError,
)
from ._group import Group
from ._manager import Manager
from ._options import IoOptions
from ._progress import set_progress
from ._reader import Reader
from ._results import (
    CopyResult,
    LoadResult,
    RepairReport,
    SaveResult,
    Statistics,
    StepInfo,
    StoredFile,
    StoredTensor,
    VerifyReport,
)
from ._state import standard as _standard
from ._state.check import check
from ._state.classes import Record
from ._state.registry import register

__version__ = _native.version()
_shutdown.install()
_native.set_last_credential_process(_credentials.command())
if _gateway.is_available():
    _native.serve_through_gateway(_gateway.command())
_standard.register_all()


def __getattr__(name: str) -> ModuleType:
    """These modules import their frameworks, and so are imported only when they are used."""
    if name not in ("accelerate", "torch", "transformers"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f".{name}", __name__)


__all__ = [
    "CheckpointWarning",
    "CopyResult",
    "DamagedError",
    "Error",
    "ExistsError",
    "Fault",
    "Group",
    "IncompleteError",
    "IoOptions",
    "LoadResult",
    "Manager",
    "NotFoundError",
    "PendingSave",
    "PerRank",
    "Preempted",
    "Reader",
    "Record",
    "RepairReport",
    "SaveResult",
    "Sharded",
    "Statistics",
    "StepInfo",
    "StorageError",
    "StoredFile",
    "StoredTensor",
    "UsageError",
    "VerifyReport",
    "check",
    "copy",
    "load",
    "metadata",
    "register",
    "repair",
    "save",
    "save_async",
    "set_progress",
    "set_staging_limit",
    "verify",
    "wait",
]
