"""Answers torch.load and safetensors' load_file from a checkpoint, with every block checked."""

import contextlib
import glob
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from ..._errors import Error
from ..._loading.reader import Reader
from ..._options import IoOptions
from . import fsdp
from .folders import PLACEHOLDER_SIZES, is_ours, is_placeholder, name_in
from .patches import LOAD_FILE, TORCH_LOAD


def load_object(reader: Reader, name: str, map_location: Any) -> Any:
    """The value for which the placeholder file `name` stands."""
    return reader.load(only=glob.escape(name), map_location=map_location)[name]


class _Server:
    def __init__(self, folder: Path, reader: Reader, options: IoOptions | None) -> None:
        self._folder = folder
        self._reader = reader
        self._options = options
        self.failures: list[Error] = []

    @contextlib.contextmanager
    def _noting_failures(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self.failures.append(error)
            raise

    def load(
        self, original: Any, f: Any, map_location: Any = None, *positional: Any, **named: Any
    ) -> Any:
        file = self._reader.files.get(name_in(self._folder, f) or "")
        if file is None:
            return original(f, map_location, *positional, **named)
        with self._noting_failures():
            if file.size_bytes in PLACEHOLDER_SIZES:
                return load_object(self._reader, file.path, map_location)
            if file.tensors:  # torch.load also opens safetensors files
                return Reader(f, self._options).load(map_location=map_location, framework="torch")
            content = io.BytesIO(self._reader.read_file(file.path))
        return original(content, map_location, *positional, **named | {"mmap": False})

    def load_file(self, original: Any, filename: Any, device: Any = "cpu", **named: Any) -> Any:
        file = self._reader.files.get(name_in(self._folder, filename) or "")
        if file is None:
            return original(filename, device, **named)
        with self._noting_failures():
            if file.tensors:
                reader = Reader(self._folder / file.path, self._options)
                return reader.load(map_location=torch.device(device), framework="torch")
            tensors = safetensors.torch.load(self._reader.read_file(file.path))
        return {name: each.to(device) for name, each in tensors.items()}


@contextlib.contextmanager
def serving(folder: str | os.PathLike[str] | None, options: IoOptions | None) -> Iterator[None]:
    """Checks what this thread loads from `folder`, if that is one of our checkpoints."""
    if folder is None or not is_ours(Path(folder)):
        yield
        return
    folder = Path(os.path.abspath(folder))
    reader = Reader(folder, options)
    server = _Server(folder, reader, options)
    with (
        TORCH_LOAD.handled_by(server.load),
        LOAD_FILE.handled_by(server.load_file),
        fsdp.serving(folder, reader),
    ):
        yield
    if server.failures:  # Accelerate goes on without random states that it could not read
        raise server.failures[0]


def serving_placeholders(options: IoOptions | None) -> contextlib.AbstractContextManager[None]:
    """Lets this thread give torch.load a placeholder file of any checkpoint."""

    def load(
        original: Any, f: Any, map_location: Any = None, *positional: Any, **named: Any
    ) -> Any:
        if isinstance(f, str | os.PathLike) and is_placeholder(path := Path(f).resolve()):
            for folder in filter(is_ours, path.parents):
                name = path.relative_to(folder).as_posix()
                return load_object(Reader(folder, options), name, map_location)
        return original(f, map_location, *positional, **named)

    return TORCH_LOAD.handled_by(load)
