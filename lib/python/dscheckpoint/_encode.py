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
from ._dtensor import as_sharded
from ._errors import UsageError
from ._group import Group
from ._sharded import Held, PerRank, Sharded, box_of, is_dtensor, stored_shape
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

    def __init__(
        self, state: object, metadata: Mapping[str, str] | None, group: Group | None = None
    ) -> None:
        self.torch_tensors: list[tuple[str, Any]] = []  # those that hold bytes, by name
        self._tensors: list[Any] = []
        self._aliases: list[tuple[str, str]] = []
        self._owners: list[object] = []
        self._names: set[str] = set()
        self._holders: dict[object, str] = {}
        self._marks: dict[Any, Any] = {}
        self._torch: Any = None
        self._key_depth = 0
        self._rank, self._size = (0, 1) if group is None else (group.rank, group.size)
        self._in_per_rank = False
        # Who holds a plain tensor at this place in the tree. None: only this rank gives it.
        self._replica = (self._rank, self._size) if self._size > 1 else None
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
            members = [self._key(item, depth) for item in value]
            # The order of a set differs from process to process.
            return {_COLLECTION_TAGS[kind]: sorted(members, key=repr) if self._replica else members}
        if kind is bytes:
            return self._bytes(value, name)
        return self._other(value, name, depth)

    def _other(self, value: Any, name: str, depth: int) -> Any:
        registration = _registry.for_class(type(value))
        if registration is not None:
            plain = self._value(registration.encode(value), name, depth + 1)
            return {"object": plain, "class": registration.name}
        if type(value) is Held:
            outside, self._replica = self._replica, self._replica and value.replica
            node = self._value(value.value, name, depth)
            self._replica = outside
            return node
        if type(value) is PerRank:
            return self._per_rank(value, name, depth)
        if type(value) is Sharded:
            return self._sharded(value, name)
        if is_dtensor(value):
            return self._dtensor(value, name)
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
        node: dict[str, Any] = {_MAPPING_TAGS[type(mapping)]: items}
        if self._replica and all(type(key) is str for key in items[::2]):
            merged = dict(zip(items[::2], items[1::2], strict=True))
            node[_MAPPING_TAGS[type(mapping)]] = {"union": merged}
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
        node = {"tensor": name}
        is_plain = type(tensor) is self._torch.Tensor and tensor.is_cpu and not tensor.requires_grad
        return node if is_plain else self._with_traits(node, tensor)

    def _with_traits(self, node: dict[str, Any], tensor: Any) -> Any:
        if not tensor.is_cpu:
            # Each rank has a device of its own.
            node["device"] = tensor.device.type if self._replica else str(tensor.device)
        if tensor.requires_grad:
            node["requires_grad"] = True
        if isinstance(tensor, self._torch.Parameter):
            node["parameter"] = True
        return node

    def _per_rank(self, value: PerRank, name: str, depth: int) -> Any:
        if self._in_per_rank or self._key_depth:
            raise UsageError("a PerRank cannot be a key, or lie inside another")
        outside, self._replica, self._in_per_rank = self._replica, None, True
        node = self._value(value.value, child_name(name, f"rank{self._rank}"), depth + 1)
        self._replica, self._in_per_rank = outside, False
        return {"per_rank": {"union": {str(self._rank): node}}, "size": self._size}

    def _dtensor(self, tensor: Any, name: str) -> Any:
        sharded = as_sharded(tensor)
        if self._replica is None:
            if sum(local.numel() for _, local in sharded.pieces) != tensor.numel():
                raise UsageError(
                    "this rank holds only a part of that DTensor; save on every rank with "
                    "group=dscheckpoint.Group(), and outside any PerRank"
                )
            sharded.replica = None
        elif sharded.replica == (0, 1) and tensor.device_mesh.size() >= self._size:
            sharded.replica = None  # ranks outside a smaller mesh may hold the same pieces
        return self._with_traits(self._sharded(sharded, name), tensor)

    def _sharded(self, sharded: Sharded, wanted: str) -> Any:
        if sharded.dtype is None:
            raise UsageError("a Sharded with no piece needs its dtype")
        is_torch = type(sharded.dtype).__module__ == "torch"
        if is_torch:
            self._torch = torch_support()
            dtype = self._torch.stored_dtype(sharded.dtype)
            views = [self._torch.source(local, self._marks) for _, local in sharded.pieces]
        else:
            dtype = _numpy.stored_dtype(np.dtype(sharded.dtype))
            if dtype is None:
                raise UsageError(f"an array of {sharded.dtype} cannot be saved in pieces")
            views = [_numpy.source(local) for _, local in sharded.pieces]
        shape = stored_shape(dtype, sharded.shape)
        placed = zip(sharded.pieces, views, strict=True)
        pieces = [(box_of(start, view), view) for (start, _), view in placed if view.size_bytes]
        identity = (shape, sharded.replica, *((box, view.identity) for box, view in pieces))
        name, is_holder = self._name(wanted, identity if pieces else None)
        if is_holder:
            self._owners.extend(view.owner for view in views)
            for box, view in pieces:
                self._tensors.append((name, dtype, shape, view.memory, box, sharded.replica))
            if not pieces:
                nothing = (0,) * max(len(shape), 1)
                self._tensors.append((name, dtype, shape, 0, (nothing, nothing), None))
            if is_torch and len(sharded.pieces) == 1 and pieces:
                self.torch_tensors.append((name, sharded.pieces[0][1]))
        return {"tensor" if is_torch else "array": name}

    def _store(self, view: View, wanted: str) -> str:
        name, is_holder = self._name(wanted, view.identity)
        if is_holder:
            self._tensors.append((name, view.dtype, view.shape, view.memory, None, self._replica))
            self._owners.append(view.owner)
        return name

    def _name(self, wanted: str, identity: object) -> tuple[str, bool]:
        """A free name, and whether it holds the bytes. If not, it has been made an alias."""
        if self._key_depth:
            raise UsageError("a tensor cannot be a key or a member of a set")
        name = wanted or "value"
        copies = 1
        while name in self._names:  # as for the keys 1 and "1"
            copies += 1
            name = f"{wanted}#{copies}"
        self._names.add(name)
        if self._in_per_rank and identity is not None:
            identity = ("of this rank", identity)  # the others must not be tied to it
        holder = name if identity is None else self._holders.setdefault(identity, name)
        if holder is not name:
            self._aliases.append((name, holder))
        return name, holder is name


def _scalar(value: Any) -> Any:
    kind = type(value)
    if kind is int and abs(value) > _LARGEST_EXACT:
        return {"int": hex(value)}
    if kind is float and not math.isfinite(value):
        return {"float": struct.pack(">d", value).hex()}
    if kind is str and not is_text(value):
        return {"str": value.encode("utf-8", "surrogatepass").hex()}
    return value
