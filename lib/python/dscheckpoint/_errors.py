"""The exceptions, which mirror the C++ library's kinds and fields."""

import errno
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

from . import _native


@dataclass(frozen=True)
class Fault:
    """One thing that went wrong. Fields that do not apply are empty, None or 0."""

    kind: str
    message: str
    cause: str = ""
    operation: str = ""
    path: str = ""
    offset: int | None = None
    bytes_expected: int | None = None
    bytes_done: int | None = None
    os_code: int = 0
    tensors: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    advice: str = ""

    def __str__(self) -> str:
        return self.message


class Error(Exception):
    """The base of all our exceptions. It has the fields of the first of its `faults`."""

    kind = "interrupted"

    def __init__(self, message: str, faults: Sequence[Fault] = ()) -> None:
        message = _native.hide_secrets(str(message))
        super().__init__(message)
        self.faults = tuple(faults) or (Fault(self.kind, message, cause=message),)
        first = self.faults[0]
        self.cause = first.cause
        self.operation = first.operation
        self.path = first.path
        self.offset = first.offset
        self.bytes_expected = first.bytes_expected
        self.bytes_done = first.bytes_done
        self.os_code = first.os_code
        self.tensors = first.tensors
        self.files = first.files
        self.advice = first.advice

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.faults), self.__dict__


class DamagedError(Error):
    """A checksum mismatch, a truncated or missing shard, or a malformed file."""

    kind = "damaged"


class UsageError(Error, ValueError):
    """A wrong argument, a value that cannot be saved, or something over a limit."""

    kind = "usage"


class ExistsError(UsageError):
    """The destination is taken, and overwriting was not asked for."""

    kind = "exists"


class IncompleteError(Error):
    """No committed checkpoint is there, or it was replaced while being read."""

    kind = "incomplete"


class StorageError(Error, OSError):
    """The operating system failed: no space, an I/O error, no permission, no such path."""

    kind = "io"

    def __init__(self, message: str, faults: Sequence[Fault] = ()) -> None:
        super().__init__(message, faults)
        self.errno = self.os_code or None
        if sys.platform == "win32" and self.os_code:
            self.winerror = self.os_code
            self.errno = OSError(0, "", None, self.os_code).errno


class NotFoundError(StorageError, FileNotFoundError):
    """There is no such path."""


class Preempted(SystemExit):
    """A signal has asked the job to stop, and `step` has been saved. Unless it is caught, the
    process exits with 128 plus the signal's number."""

    def __init__(self, step: int, signal: int) -> None:
        super().__init__(128 + signal)
        self.step = step
        self.signal = signal

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.step, self.signal)


class CheckpointWarning(UserWarning):
    """A checkpoint was passed over, or an old file could not be removed."""


_CLASSES = {
    cls.kind: cls for cls in (DamagedError, UsageError, ExistsError, IncompleteError, StorageError)
}


def from_native(message: str, faults: list[dict[str, Any]]) -> Error:
    return from_faults([Fault(**each) for each in faults], message)


def from_faults(faults: Sequence[Fault], message: str | None = None) -> Error:
    error = _CLASSES.get(faults[0].kind, Error)(message or faults[0].message, faults)
    is_missing = isinstance(error, StorageError) and error.errno == errno.ENOENT
    return NotFoundError(str(error), faults) if is_missing else error


def full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def is_ours(frame: FrameType) -> bool:
    """Whether the frame runs code of this package."""
    return str(frame.f_globals.get("__package__")).partition(".")[0] == __package__


def warn(message: str) -> None:
    """Warns at the line that called into this package."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and is_ours(frame):
        frame = frame.f_back
        level += 1
    warnings.warn(_native.hide_secrets(message), CheckpointWarning, stacklevel=level)
