"""From a state to its tensors and its tree. docs/python.md defines the tree."""

import base64
import json
import math
import re
import struct
from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np

from . import _native, _numpy, _registry
from ._errors import UsageError
from ._tensors import View, is_torch_tensor, torch_support

MAX_DEPTH = 64
_LARGEST_EXACT = 2**53  # above it, other JSON readers round
_MOST_INLINE_BYTES = 16384
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_MAPPING_TAGS: dict[type, str] = {dict: "dict", OrderedDict: "ordered_dict", Counter: "counter"}
_COLLECTION_TAGS: dict[type, str] = {tuple: "tuple", set: "set", frozenset: "frozenset"}


class PlacedError(Exception):
    """Carries a refusal up the tree, gathering the keys that lead to it."""

    def __init__(self, cause: str) -> None:
        self.cause = cause
        self.keys: list[object] = []

    def usage_error(self, verb: str) -> UsageError:
        place = "".join(f"[{key!r}]" for key in reversed(self.keys))
        return UsageError(f"cannot {verb} state{place}: {self.cause}")


def is_text(value: object) -> bool:
    """Whether it is a string that UTF-8 can hold."""
    return isinstance(value, str) and (value.isascii() or not _SURROGATE.search(value))


def child_name(name: str, key: object) -> str:
    """The dotted name of a value, which is also the name of a tensor there."""
    part = key if type(key) is str else str(key)
    if not part.isascii():
        part = part.encode("utf-8", "backslashreplace").decode()
    return f"{name}.{part}" if name else part


class Encoded:
    """A state, ready for the library. It must outlive the use of `contents`."""

    def __init__(self, state: object, metadata: Mapping[str, str] | None) -> None:
        self.torch_tensors: list[tuple[str, Any]] = []  # those that hold bytes, by name
        self._tensors: list[Any] = []
        self._aliases: list[tuple[str, str]] = []
        self._owners: list[object] = []
        self._names: set[str] = set()
        self._holders: dict[object, str] = {}
        self._marks: dict[Any, Any] = {}
        self._torch: Any = None
        self._key_depth = 0
        labels = dict(metadata or {})
        if not all(is_text(each) for pair in labels.items() for each in pair):
            raise UsageError("metadata must map strings to strings")
        try:
            tree = self._child(state, "", 0)
        except PlacedError as error:
            raise error.usage_error("save") from None
        text = json.dumps({"python": tree}, separators=(",", ":"), check_circular=False)
        self.contents = _native.Contents(self._tensors, self._aliases, text, labels)

    def _child(self, value: Any, name: str, depth: int) -> Any:
        try:
            return self._value(value, name, depth)
        except UsageError as error:
            raise PlacedError(str(error)) from None

    def _at(self, key: object, value: Any, name: str, depth: int) -> Any:
        try:
            return self._child(value, child_name(name, key), depth + 1)
        except PlacedError as error:
            error.keys.append(key)
            raise

    def _value(self, value: Any, name: str, depth: int) -> Any:
        kind = type(value)
        if self._torch is not None and kind is self._torch.Tensor:
            return self._torch_tensor(value, name)
        if kind is np.ndarray or kind is np.memmap:
            return self._array(value, name)
        if value is None or kind in (bool, int, float, str):
            return _scalar(value)
        if depth > MAX_DEPTH:
            raise UsageError(f"it contains itself, or is nested more than {MAX_DEPTH} deep")
        if kind in _MAPPING_TAGS:
            return self._mapping(value, name, depth)
        if kind is list or kind is tuple:
            items = [self._at(index, item, name, depth) for index, item in enumerate(value)]
            return items if kind is list else {"tuple": items}
        if kind in _COLLECTION_TAGS:
            return {_COLLECTION_TAGS[kind]: [self._key(item, depth) for item in value]}
        if kind is bytes:
            return self._bytes(value, name)
        return self._other(value, name, depth)

    def _other(self, value: Any, name: str, depth: int) -> Any:
        registration = _registry.for_class(type(value))
        if registration is not None:
            plain = self._value(registration.encode(value), name, depth + 1)
            return {"object": plain, "class": registration.name}
        if is_torch_tensor(value):
            self._torch = torch_support()
            return self._torch_tensor(value, name)
        if isinstance(value, np.dtype):
            return {"numpy_dtype": self._dtype(value)}
        if isinstance(value, np.generic):
            raw = value.tobytes()[: value.dtype.itemsize]
            return {"numpy_scalar": raw.hex(), "dtype": self._dtype(value.dtype)}
        hint = "its state_dict()" if hasattr(value, "state_dict") else "plain values"
        raise UsageError(
            f"it is a {_registry.full_name(type(value))}; save {hint}, or call "
            "dscheckpoint.register() for that class"
        )

    def _key(self, key: object, depth: int) -> Any:
        self._key_depth += 1
        encoded = self._child(key, "", depth + 1)
        self._key_depth -= 1
        return encoded

    def _mapping(self, mapping: Any, name: str, depth: int) -> Any:
        items = []
        for key, value in mapping.items():
            items.append(key if type(key) is str and key.isascii() else self._key(key, depth))
            items.append(self._at(key, value, name, depth))
        node = {_MAPPING_TAGS[type(mapping)]: items}
        if hasattr(mapping, "_metadata"):
            node["metadata"] = self._at("_metadata", mapping._metadata, name, depth)
        return node

    def _bytes(self, value: bytes, name: str) -> Any:
        if len(value) <= _MOST_INLINE_BYTES or self._key_depth:
            return {"bytes": base64.b64encode(value).decode()}
        return {"blob": self._store(_numpy.source(np.frombuffer(value, np.uint8)), name)}

    def _dtype(self, dtype: Any) -> Any:
        return self._value(_numpy.describe_dtype(dtype), "", 0)

    def _array(self, array: Any, name: str) -> Any:
        node = {}
        if not array.dtype.isnative or _numpy.stored_dtype(array.dtype) is None:
            node["dtype"] = self._dtype(array.dtype)
        return {"array": self._store(_numpy.source(array), name), **node}

    def _torch_tensor(self, tensor: Any, name: str) -> Any:
        count = len(self._tensors)
        name = self._store(self._torch.source(tensor, self._marks), name)
        if len(self._tensors) > count:
            self.torch_tensors.append((name, tensor))
        node: dict[str, Any] = {"tensor": name}
        if not tensor.is_cpu:
            node["device"] = str(tensor.device)
        if tensor.requires_grad:
            node["requires_grad"] = True
        if type(tensor) is not self._torch.Tensor:
            node["parameter"] = True
        return node

    def _store(self, view: View, wanted: str) -> str:
        if self._key_depth:
            raise UsageError("a tensor cannot be a key or a member of a set")
        name = wanted or "value"
        copies = 1
        while name in self._names:  # as for the keys 1 and "1"
            copies += 1
            name = f"{wanted}#{copies}"
        self._names.add(name)
        holder = name if view.identity is None else self._holders.setdefault(view.identity, name)
        if holder is name:
            self._tensors.append((name, view.dtype, view.shape, view.memory))
            self._owners.append(view.owner)
        else:
            self._aliases.append((name, holder))
        return name


def _scalar(value: Any) -> Any:
    kind = type(value)
    if kind is int and abs(value) > _LARGEST_EXACT:
        return {"int": hex(value)}
    if kind is float and not math.isfinite(value):
        return {"float": struct.pack(">d", value).hex()}
    if kind is str and not is_text(value):
        return {"str": value.encode("utf-8", "surrogatepass").hex()}
    return value
