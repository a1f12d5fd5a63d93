"""From a path as the user gave it to the place that it means."""

import os
from pathlib import Path

from . import _native
from ._errors import UsageError
from ._options import PathLike


def checked_path(path: object) -> PathLike:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"the path is a {type(path).__name__}; a checkpoint is a named directory")
    return path


def locate(path: object) -> Path:
    """The absolute path, by the library's rules: `~` is the home folder, and a URL is refused."""
    return _native.locate_file(checked_path(path))


def locate_place(path: object) -> Path | str:
    """The same for a checkpoint or a run. A URL that is served stays text."""
    return _native.locate(checked_path(path))
