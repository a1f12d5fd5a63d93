"""Stand-ins for torch.save and torch.load, with their arguments and their habits."""

import os
import stat
from pathlib import Path
from typing import Any

from . import _api, _moments, _publish
from ._errors import UsageError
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
    place = locate_place(f)
    # torch writes through a link.
    return place if isinstance(place, str) else Path(os.path.realpath(place))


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
    source = path if isinstance(path, str) else _publish.surviving(path)
    state = _api.load(source, map_location=map_location, **{"opaque": False, **options})
    if any(group.get("fused") for group in _moments.saved_groups(state)):
        _moments.match_at_next_load()
    return state
