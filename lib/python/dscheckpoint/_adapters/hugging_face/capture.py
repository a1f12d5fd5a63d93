"""Takes over a framework's own calls of torch.save and safetensors' save_file.

Neither Trainer nor Accelerate has a storage plug-in. So their code still decides what a checkpoint
holds, and writes it to a scratch folder. A call is taken over only if no user code has led to it,
since that code may use the file as soon as the call returns. Such a call keeps its value in memory
and creates no file. Every other call writes a real file.
"""

import fnmatch
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

from ..._state.files import Safetensors
from . import fsdp
from .folders import name_in
from .patches import SAVE_FILE, TORCH_SAVE
from .user_code import has_user_frame

_Result = TypeVar("_Result")

# Other programs open these with torch.load.
_LEFT_AS_PICKLES = ("training_args.bin", "pytorch_model*.bin", "adapter_model.bin")


class Capture:
    """The values that this rank's framework has saved below `folder`, by their paths from there."""

    def __init__(self, folder: Path) -> None:
        self.objects: dict[str, Any] = {}
        self.shares: dict[str, Any] = {}  # of the values in which every rank has a part
        self.tensor_files: dict[str, Safetensors] = {}
        self._folder = folder
        self._caller: FrameType | None = None

    def run(self, write: Callable[[], _Result], *, wants_real_files: bool) -> _Result:
        self._caller = None if wants_real_files else sys._getframe()
        try:
            with (
                TORCH_SAVE.handled_by(self._save),
                SAVE_FILE.handled_by(self._save_file),
                fsdp.capturing(self._name_to_take, self.shares),
            ):
                return write()
        finally:
            self._caller = None

    def _name_to_take(self, file: object, must_take: bool = False) -> str | None:
        """None if the call must write a real file. That includes a call for a name that a hook has
        taken already, as with a link."""
        name = name_in(self._folder, file)
        is_users = self._caller is None or has_user_frame(sys._getframe(), self._caller)
        if name is None or (is_users and not must_take):
            return None
        if os.path.lexists(self._folder / name):
            return None
        (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
        return name

    def _save(self, original: Any, obj: Any, f: Any, *positional: Any, **named: Any) -> None:
        name = self._name_to_take(f)
        if name is None or any(fnmatch.fnmatch(Path(name).name, each) for each in _LEFT_AS_PICKLES):
            original(obj, f, *positional, **named)
        else:
            self.objects[name] = obj

    def _save_file(
        self, original: Any, tensors: Any, filename: Any, metadata: Any = None, **named: Any
    ) -> None:
        name = self._name_to_take(filename)
        if name is None or named or not name.endswith(".safetensors"):
            original(tensors, filename, metadata, **named)
        else:
            detached = {key: each.detach() for key, each in tensors.items()}
            self.tensor_files[name] = Safetensors(detached, dict(metadata or {}))
