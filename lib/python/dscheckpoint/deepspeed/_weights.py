"""Whole fp32 weights from a DeepSpeed checkpoint."""

from pathlib import Path
from typing import Any

from .. import _native
from .._errors import IncompleteError
from .._options import PathLike, io_options
from .._state.decode import read_state


def latest_tag(root: Path, file_name: str = "latest") -> str | None:
    latest = root / file_name
    return latest.read_text().strip() if latest.is_file() else None


def fp32_state_dict(
    folder: PathLike, tag: str | None = None, exclude_frozen_parameters: bool = False
) -> Any:
    """The whole model's state_dict, with the optimizer's fp32 weights, as zero_to_fp32.py gives it.

    It needs one process and no engine. `tag` defaults to the one that `latest` names.
    """
    name = latest_tag(Path(folder)) if tag is None else str(tag)
    if name is None:
        raise IncompleteError(f"{folder} has no file named latest; give the tag")
    reader = _native.open_consolidated(
        Path(folder, name), io_options(None), bool(exclude_frozen_parameters)
    )
    return read_state(reader, None, None, "cpu", None, None)
