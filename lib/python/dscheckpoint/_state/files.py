"""The files that a save attaches or seals, besides its state."""

import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._arrays.sharded import PerRank
from .._errors import UsageError
from .._paths import locate
from .text import is_text

# By the path in the checkpoint: bytes, text, a file or folder to copy, or a mapping of tensors.
Files = Mapping[str, Any]


class Safetensors(NamedTuple):
    """A mapping of tensors, for a file that needs other metadata than {"format": "pt"}."""

    tensors: Mapping[str, Any]
    metadata: Mapping[str, str]


class File(NamedTuple):
    path: str
    sealed: bool
    content: Any


def list_files(attached: Files | None, sealed: Files | None, rank: int) -> Iterator[File]:
    """Those that this rank writes, with each folder taken apart."""
    for argument, files in (("sealed", sealed), ("files", attached)):
        if files is not None and not isinstance(files, Mapping):
            raise UsageError(f"{argument} must map paths in the checkpoint to their contents")
        for path, content in (files or {}).items():
            if not isinstance(path, str) or not is_text(path):
                raise UsageError(f"{argument} has the key {path!r}, which is no path as text")
            if type(content) is PerRank:
                yield from _expand(path, argument == "sealed", content.value)
            elif rank == 0:
                yield from _expand(path, argument == "sealed", content)


def _expand(path: str, sealed: bool, content: Any) -> Iterator[File]:
    if not isinstance(content, os.PathLike):
        yield File(path, sealed, content)
    elif not (original := locate(content)).is_dir():
        yield File(path, sealed, original)
    else:
        for each in sorted(original.iterdir()):
            if not is_text(each.name):
                raise UsageError(f"the name of {os.fspath(each)!r} is not UTF-8; rename it")
            if each.is_symlink() and each.is_dir():
                raise UsageError(f"{each} is a link to a folder; give that folder by itself")
            yield from _expand(f"{path}/{each.name}", sealed, each)


def describe(
    file: File, owners: list[object], add_tensors: Callable[[str, Mapping[Any, Any]], int]
) -> tuple[Any, ...]:
    """The file as native/contents.cpp takes it. `add_tensors` returns the index of the first."""
    path, sealed, content = file
    if isinstance(content, Path):
        return path, sealed, "original", content
    if isinstance(content, Mapping):
        content = Safetensors(content, {"format": "pt"})  # transformers refuses a file without it
    if type(content) is Safetensors:
        if not path.endswith(".safetensors"):
            raise UsageError("a file of tensors needs a name that ends in .safetensors")
        first = add_tensors(path, content.tensors)
        return path, sealed, "tensors", first, len(content.tensors), dict(content.metadata)
    if isinstance(content, str):
        if not is_text(content):
            raise UsageError("its text cannot be written as UTF-8")
        content = content.encode()
    if not isinstance(content, bytes | bytearray):
        raise UsageError(
            f"it is a {type(content).__name__}; give bytes, text, a Path or a mapping of tensors"
        )
    owners.append(memory := np.frombuffer(content, np.uint8))
    return path, sealed, "memory", memory.ctypes.data, memory.size
