"""Checksummed, atomic tensor checkpoints. A save that returns is whole and durable, and a load
that returns holds no wrong byte."""

from . import _native
from ._api import load, metadata, save, save_async, set_staging_limit, verify, wait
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
from ._manager import Manager
from ._options import IoOptions
from ._registry import register
from ._results import SaveResult, Statistics, StepInfo, VerifyReport

__version__ = _native.version()

__all__ = [
    "CheckpointWarning",
    "DamagedError",
    "Error",
    "ExistsError",
    "Fault",
    "IncompleteError",
    "IoOptions",
    "Manager",
    "PendingSave",
    "SaveResult",
    "Statistics",
    "StepInfo",
    "StorageError",
    "UsageError",
    "VerifyReport",
    "load",
    "metadata",
    "register",
    "save",
    "save_async",
    "set_staging_limit",
    "verify",
    "wait",
]
