"""Checks a file before an adapter leaves it to torch.load, which ignores CRCs and seals."""

from pathlib import Path

from .._audit import verify
from .._errors import from_faults
from .._options import IoOptions


def check_file(path: Path, io: IoOptions | None = None) -> None:
    """Raises if `path` cannot be read, or contradicts its own checksums or a seal that covers it.

    A file that has neither, or whose format is not known, passes.
    """
    if faults := [fault for fault in verify(path, io=io).faults if fault.kind != "usage"]:
        raise from_faults(faults)
