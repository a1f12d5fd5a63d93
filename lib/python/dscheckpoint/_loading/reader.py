"""An open checkpoint, for code that first looks at what it holds and then reads parts of it."""

import os
import weakref
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from .. import _native
from .._api import open_reader
from .._arrays.libraries import Framework
from .._errors import UsageError
from .._options import IoOptions, PathLike
from .._ranks.group import Group
from .._results import Statistics, StoredFile, StoredTensor
from .._saving.background import fence_all
from .._state.decode import Tree, read_state
from .._state.fill import Filler, Slices, is_tensor
from .._state.matching import Rename
from .._state.text import is_text
from .stream import Stream, stream_tensors


class Reader:
    """Reads the manifest once. If the checkpoint is replaced, a read gives the old values or
    raises IncompleteError.

    It takes what load() takes. Another program's file has no `id` and no `files`. When it is asked
    for one whole tensor after another, in the order of `tensors` or of their names, it reads ahead.
    """

    def __init__(self, path: PathLike, io: IoOptions | None = None) -> None:
        self._adopt(open_reader(path, io, read_ahead=True), os.fspath(path))
        weakref.finalize(self, self._native.release)

    @classmethod
    def _of(cls, native: _native.Reader) -> "Reader":
        """For the length of a resume's callback, which is lent `native`."""
        reader = cls.__new__(cls)
        reader._adopt(native, "a step of the run")
        return reader

    def _adopt(self, native: _native.Reader, path: str) -> None:
        self._native, self._path = native, path
        self.id = native.id()
        self.metadata = native.metadata()

    def __repr__(self) -> str:
        return f"<Reader of {self._path!r}: {len(self._native.names())} tensors>"

    @cached_property
    def files(self) -> dict[str, StoredFile]:
        """The attached and the sealed ones, by path."""
        return {
            path: StoredFile(path, size, sealed, tuple(names))
            for path, size, sealed, names, _ in self._native.files()
        }

    def read_file(self, path: str) -> bytes:
        if path not in self.files:
            raise UsageError(f"the checkpoint holds no file {path!r}")
        content = np.empty(self.files[path].size_bytes, np.uint8)
        self._native.read_file(path, content.ctypes.data, content.size)
        return content.tobytes()

    @cached_property
    def _tree(self) -> Tree:
        return Tree(self._native)

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        describe = Filler(self._native, None, None, None).describe
        return {name: describe(name, False) for name in self._native.names()}

    @property
    def statistics(self) -> Statistics:
        """Of all reads so far."""
        return Statistics(**self._native.statistics())

    def outline(
        self, only: str | Iterable[str] | None = None, *, group: Group | None = None
    ) -> Any:
        """The state, with a StoredTensor for each tensor. Long bytes and registered classes are
        read whole."""
        return read_state(
            self._native, None, only, None, None, None, group, outline=True, tree=self._tree
        )

    def read(self, targets: Mapping[str, Any]) -> None:
        """Fills a tensor, a DTensor or a Sharded for each name, in one pass over their blocks."""
        fence_all()
        filler = Filler(self._native, None, None, None)
        for name, target in targets.items():
            if not is_text(name) or self._native.find(name) is None:
                raise UsageError(f"the checkpoint holds no tensor {name!r}")
            if not is_tensor(target):
                raise UsageError(f"the target of {name!r} is a {type(target).__name__}")
            try:
                filler.fill(name, target)
            except UsageError as error:
                raise UsageError(f"cannot load {name!r}: {error}") from None
        filler.read()

    def stream(
        self,
        only: str | Iterable[str] | None = None,
        slices: Slices | None = None,
        *,
        map_location: Any = None,
        framework: Framework | None = None,
    ) -> Stream:
        """Yields (name, tensor) in the order of `tensors`, while the next ones are being read.

        Each tensor is new, row-major and checked, and shares no memory, even if it was tied. It is
        on the CPU unless `map_location` names a device. `only` and `slices` are those of load().
        """
        return stream_tensors(self._native, only, slices, map_location, framework)

    def load(
        self,
        into: Any = None,
        only: str | Iterable[str] | None = None,
        map_location: Any = None,
        *,
        strict: bool = True,
        cast: bool = False,
        rename: Rename | None = None,
        slices: Slices | None = None,
        framework: Framework | None = None,
        group: Group | None = None,
    ) -> Any:
        """As dscheckpoint.load()."""
        if into is not None:
            fence_all()
        return read_state(
            self._native,
            into,
            only,
            map_location,
            slices,
            framework,
            group,
            tree=self._tree,
            strict=strict,
            cast=cast,
            rename=rename,
        )
