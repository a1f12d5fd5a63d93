"""Stand-ins for torch.save and torch.load, with their arguments and their habits."""

import os
import stat
from pathlib import Path
from typing import Any

from . import _api
from ._adapters import publish as _publish
from ._errors import UsageError
from ._loading import moments as _moments
from ._options import PathLike
from ._paths import locate_place
from ._results import SaveResult

__all__ = ["load", "save"]

_TAKEN_BY_PICKLE = ("encoding", "errors", "fix_imports")


def _target(f: object) -> Path | str:
    if hasattr(f, "write") or hasattr(f, "read"):
        raise UsageError(
            f"f is a {type(f).__name__}, but a checkpoint is a folder and cannot go through a file "
            "object; give a path"
        )
    return locate_place(f)


def _behind_links(path: Path) -> Path:
    """torch writes through a link, and so does save()."""
    return Path(os.path.realpath(path))


def _is_special_file(path: Path) -> bool:
    try:
        mode = path.stat().st_mode  # once, as another save may replace the name at any moment
    except OSError:
        return False
    return not stat.S_ISREG(mode) and not stat.S_ISDIR(mode)


def save(
    obj: object,
    f: PathLike,
    pickle_module: Any = None,
    pickle_protocol: int | None = None,
    _use_new_zipfile_serialization: bool = True,
    _disable_byteorder_record: bool = False,
    **options: Any,
) -> SaveResult:
    """Saves a checkpoint at `f`, and replaces what is there: an earlier one, or a file.

    Whenever `f` exists, it is the whole old or the whole new state. torch's other arguments concern
    pickles and have no effect. `options` are those of dscheckpoint.save().
    """
    path = _target(f)
    if options.get("group") is not None:
        raise UsageError("ranks save together with dscheckpoint.save(), which takes a group")
    _api.wait()  # a background save to this path must not end after this one
    options["overwrite"] = True
    if isinstance(path, str):
        return _api.save(obj, path, **options)
    path = _behind_links(path)
    if _is_special_file(path):
        raise UsageError(f"{path} is neither a file nor a folder, and is not replaced")
    with _publish.destination(path, options) as (folder, options):
        return _api.save(obj, folder, **options)


def load(
    f: PathLike,
    map_location: Any = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    **options: Any,
) -> Any:
    """Loads a checkpoint, or a file that torch.save wrote.

    No pickle is ever run, whatever `weights_only` and `pickle_module` say. Every tensor is read and
    checked, also with `mmap`. `options` are those of dscheckpoint.load().
    """
    for name in _TAKEN_BY_PICKLE:
        options.pop(name, None)
    path = _target(f)
    # A seal may cover a link and not its target, so a path that exists is opened as it was given.
    if isinstance(path, Path) and not path.exists():
        path = _publish.surviving(_behind_links(path))
    state = _api.load(path, map_location=map_location, **{"opaque": False, **options})
    _moments.match_fused_at_next_load(state)
    return state
