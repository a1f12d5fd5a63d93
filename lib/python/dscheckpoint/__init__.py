"""Checksummed, atomic tensor checkpoints. A save that returns is whole and durable, and a load
that returns holds no wrong byte."""

import importlib
from types import ModuleType

from . import _credentials, _native, _obstore, _shutdown
from ._api import copy, load, metadata, save, save_async, set_staging_limit, wait
from ._arrays.sharded import PerRank, Sharded
from ._audit import diff, inspect, repair, seal, verify
from ._converting import average, convert, prune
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
from ._loading import pickled as _pickled
from ._loading.reader import Reader
from ._options import IoOptions
from ._progress import set_progress
from ._ranks.group import Group
from ._results import (
    ConvertResult,
    CopyResult,
    DiffResult,
    Inspection,
    LoadResult,
    Opaque,
    PruneResult,
    RepairReport,
    SaveResult,
    SealResult,
    Statistics,
    StepInfo,
    StoredFile,
    StoredTensor,
    TensorDifference,
    VerifyReport,
)
from ._runs.manager import Manager
from ._saving.background import PendingSave
from ._state import standard as _standard
from ._state.check import check
from ._state.registry import register
from ._state.stand_ins import Record

__version__ = _native.version()
_shutdown.install()
_native.set_last_credential_process(_credentials.command())
if _obstore.is_available():
    _native.serve_through_obstore()
_standard.register_all()
_pickled.register_all()


def __getattr__(name: str) -> ModuleType:
    """These modules import their frameworks, and so are imported only when they are used."""
    if name not in ("accelerate", "torch", "transformers"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f".{name}", __name__)


__all__ = [
    "CheckpointWarning",
    "ConvertResult",
    "CopyResult",
    "DamagedError",
    "DiffResult",
    "Error",
    "ExistsError",
    "Fault",
    "Group",
    "IncompleteError",
    "Inspection",
    "IoOptions",
    "LoadResult",
    "Manager",
    "NotFoundError",
    "Opaque",
    "PendingSave",
    "PerRank",
    "Preempted",
    "PruneResult",
    "Reader",
    "Record",
    "RepairReport",
    "SaveResult",
    "SealResult",
    "Sharded",
    "Statistics",
    "StepInfo",
    "StorageError",
    "StoredFile",
    "StoredTensor",
    "TensorDifference",
    "UsageError",
    "VerifyReport",
    "average",
    "check",
    "convert",
    "copy",
    "diff",
    "inspect",
    "load",
    "metadata",
    "prune",
    "register",
    "repair",
    "save",
    "save_async",
    "seal",
    "set_progress",
    "set_staging_limit",
    "verify",
    "wait",
]
