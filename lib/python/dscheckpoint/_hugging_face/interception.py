"""Standing in for torch.save, torch.load and safetensors while a framework's own code runs.

Neither Trainer nor Accelerate has a storage plug-in. So their code still decides what a checkpoint
holds, and only its calls for paths in one folder are taken over.
"""

import contextlib
import copy
import fnmatch
import glob
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch  # noqa: F401 (so that there is something to replace)
import torch

from .._errors import Error
from .._opening import has_sealed_files
from .._options import IoOptions
from .._reader import Reader
from .._state.files import Safetensors

# The frameworks look for their files by name, and pass over a missing one in silence. With this in
# its place, a program that lacks the adapter fails to resume instead.
STAND_IN = b"This file's contents are in the dscheckpoint checkpoint around it.\n"
_TICKET_BYTES = len(STAND_IN) + 16
# Other programs open these with torch.load.
_LEFT_AS_PICKLES = ("training_args.bin", "pytorch_model*.bin", "adapter_model.bin")
# The modules that import a function of safetensors under a name of their own.
_SAVERS = {
    "safetensors.torch": "save_file",
    "transformers.modeling_utils": "safe_save_file",
    "peft.peft_model": "safe_save_file",
    "accelerate.utils.other": "safe_save_file",
}
_LOADERS = {
    "safetensors.torch": "load_file",
    "transformers.trainer_utils": "safe_load_file",
    "peft.utils.save_and_load": "safe_load_file",
}


def _name_in(folder: Path, file: object) -> str | None:
    if not isinstance(file, str | os.PathLike):
        return None
    path = Path(os.path.abspath(file))
    return path.relative_to(folder).as_posix() if path.is_relative_to(folder) else None


@contextlib.contextmanager
def _replacing(places: dict[str, str], replacement: Callable[..., Any]) -> Iterator[None]:
    """`replacement` gets the original function before its arguments."""

    def bound(original: Any) -> Callable[..., Any]:
        return lambda *positional, **named: replacement(original, *positional, **named)

    with contextlib.ExitStack() as undo:
        for module_name, name in places.items():
            module = sys.modules.get(module_name)
            if (original := getattr(module, name, None)) is not None:
                undo.callback(setattr, module, name, original)
                setattr(module, name, bound(original))
        yield


class Capture:
    """What a framework writes below `folder`. Each call leaves a ticket in place of its file, so
    a file that is renamed afterwards is still known."""

    def __init__(self, folder: Path, copying: bool) -> None:
        self._folder = folder
        self._copying = copying  # the tensors may change before the framework's code returns
        self._held: dict[bytes, Any] = {}

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with _replacing({"torch": "save"}, self._save), _replacing(_SAVERS, self._save_file):
            yield

    def _hold(self, name: str, value: Any) -> None:
        path = self._folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        ticket = STAND_IN + os.urandom(_TICKET_BYTES - len(STAND_IN))
        path.write_bytes(ticket)
        self._held[ticket] = copy.deepcopy(value) if self._copying else value

    def _save(self, original: Any, obj: Any, f: Any, *positional: Any, **named: Any) -> None:
        name = _name_in(self._folder, f)
        if name is None or any(fnmatch.fnmatch(Path(name).name, each) for each in _LEFT_AS_PICKLES):
            original(obj, f, *positional, **named)
        else:
            self._hold(name, obj)

    def _save_file(
        self, original: Any, tensors: Any, filename: Any, metadata: Any = None, **named: Any
    ) -> None:
        name = _name_in(self._folder, filename)
        if name is None or named or not name.endswith(".safetensors"):
            original(tensors, filename, metadata, **named)
        else:
            self._hold(
                name,
                Safetensors(
                    {key: each.detach() for key, each in tensors.items()}, dict(metadata or {})
                ),
            )

    def collect(self, below: Path) -> tuple[dict[str, Any], dict[str, Any]]:
        """The saved objects and the files to seal, by their paths from `below`. The tickets of
        other ranks are left to them."""
        objects: dict[str, Any] = {}
        files: dict[str, Any] = {}
        for path in sorted(each for each in below.rglob("*") if each.is_file()):
            name = path.relative_to(below).as_posix()
            ticket = path.read_bytes() if path.stat().st_size == _TICKET_BYTES else b""
            if not ticket.startswith(STAND_IN):
                files[name] = path
            elif type(self._held.get(ticket)) is Safetensors:
                files[name] = self._held[ticket]
            elif ticket in self._held:
                objects[name], files[name] = self._held[ticket], STAND_IN
        return objects, files


class _Serving:
    def __init__(self, folder: Path, io: IoOptions | None) -> None:
        self._folder = folder
        self._reader = Reader(folder, io)
        self._io = io
        self.failures: list[Error] = []

    @contextlib.contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self.failures.append(error)
            raise

    def load(
        self, original: Any, f: Any, map_location: Any = None, *positional: Any, **named: Any
    ) -> Any:
        file = self._reader.files.get(_name_in(self._folder, f) or "")
        with self._noting():
            if file is None or file.size_bytes != len(STAND_IN):
                return original(f, map_location, *positional, **named)
            state = self._reader.load(only=glob.escape(file.path), map_location=map_location)
        return state[file.path]

    def load_file(self, original: Any, filename: Any, device: Any = "cpu", **named: Any) -> Any:
        file = self._reader.files.get(_name_in(self._folder, filename) or "")
        if file is None or not file.tensors:
            return original(filename, device, **named)
        with self._noting():
            return Reader(self._folder / file.path, self._io).load(
                map_location=torch.device(device), framework="torch"
            )


@contextlib.contextmanager
def serving(folder: str | os.PathLike[str] | None, io: IoOptions | None) -> Iterator[None]:
    """Checks what a framework reads from `folder`, if that is one of our checkpoints."""
    path = None if folder is None else Path(os.path.abspath(folder))
    if path is None or not has_sealed_files(path):
        yield
        return
    server = _Serving(path, io)
    with _replacing({"torch": "load"}, server.load), _replacing(_LOADERS, server.load_file):
        yield
    if server.failures:  # Accelerate goes on without random states that it could not read
        raise server.failures[0]
