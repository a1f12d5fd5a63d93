"""Checks a state against the library's limits before the work of encoding it is done."""

from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import _native
from .._arrays.libraries import can_save
from .._arrays.placeholders import WithPlaceholders
from .._arrays.sharded import Held, PerRank, Sharded
from .._arrays.tensors import View, check_expansion
from . import pytrees as _pytrees
from . import registry as _registry


class Meter:
    """The totals of one save. native/state_meter.cpp walks the built-in types."""

    def __init__(self, metadata: Mapping[str, object]) -> None:
        texts = (each for pair in metadata.items() for each in pair if isinstance(each, str))
        metadata_bytes = sum(len(text) + len('"",') for text in texts)
        self._native = _native.StateMeter(metadata_bytes)
        self._encoded: dict[int, tuple[object, Any]] = {}
        # Of the views whose elements share memory: their size, and that of the memory.
        self._expanded_bytes = self._held_bytes = 0

    def add(self, value: object, depth: int, keys: list[object]) -> None:
        """If it refuses the value, `keys` gets those that lead to the place."""
        self._native.add(value, depth, self._describe, keys)

    def add_repeats(self, view: View) -> None:
        if view.repeats_bytes is not None:
            self._expanded_bytes += view.size_bytes
            self._held_bytes += view.repeats_bytes
            check_expansion(self._expanded_bytes, self._held_bytes)

    @property
    def totals(self) -> tuple[int, int, int, int]:
        native = self._native
        return native.tree_bytes, native.tensor_count, self._expanded_bytes, self._held_bytes

    @totals.setter
    def totals(self, totals: tuple[int, int, int, int]) -> None:
        native = self._native
        native.tree_bytes, native.tensor_count, self._expanded_bytes, self._held_bytes = totals

    def encoded(self, registration: _registry.Registration, value: object) -> Any:
        """What the class's `encode` gives. It is called once for an object, to measure and save."""
        if id(value) not in self._encoded:
            self._encoded[id(value)] = value, registration.encode(value)
        return self._encoded[id(value)][1]

    def _describe(self, value: Any) -> tuple[int, object] | None:
        kind = type(value)
        if kind is np.ndarray or kind is np.memmap or kind is Sharded:
            return None
        if kind is OrderedDict or kind is Counter:
            has_metadata = hasattr(value, "_metadata")
            return 0, {**value, "_metadata": value._metadata} if has_metadata else dict(value)
        if (pytree := _pytrees.opened(value)) is not None:
            return 0, pytree.children
        if (registration := _registry.for_class(kind)) is not None:
            own_bytes = len('{"object":,"class":""}') + len(registration.name)
            return own_bytes, self.encoded(registration, value)
        if kind is Held or kind is WithPlaceholders:
            return 0, value.value
        if kind is PerRank:
            return len('{"per_rank":{"union":{"0":}},"size":1}'), value.value
        if can_save(value):
            return None
        if isinstance(value, np.generic):
            return len('{"numpy_scalar":"","dtype":}') + 2 * value.dtype.itemsize, 0
        if isinstance(value, np.dtype):
            return len('{"numpy_dtype":}'), 0
        raise _registry.unknown_class(value)
