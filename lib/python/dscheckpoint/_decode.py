"""From a checkpoint's tree back to a state.

The tree is walked once, placing each tensor. What needs the tensors' values (bytes, registered
classes, and the tuples around them) is built after the read.
"""

import base64
import importlib.util
import json
import operator
import struct
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from . import _native, _numpy, _registry
from ._encode import PlacedError, child_name, is_text
from ._errors import DamagedError, UsageError
from ._fill import Filler, Slices, children, holds_tensor, is_tensor
from ._group import Group, checked_group
from ._sharded import PerRank

_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
_TENSOR_TAGS = ("tensor", "array")
_LEFT_OUT = object()
_MALFORMED = (
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    StopIteration,
    RecursionError,
    struct.error,
)
_ATOMS: dict[str, Callable[[Any], Any]] = {
    "int": lambda digits: int(digits, 16),
    "float": lambda digits: struct.unpack(">d", bytes.fromhex(digits))[0],
    "str": lambda digits: bytes.fromhex(digits).decode("utf-8", "surrogatepass"),
    "bytes": base64.b64decode,
}


class _Later:
    def __init__(self, build: Callable[[], Any]) -> None:
        self.build = build


def _now(value: Any) -> Any:
    return value.build() if type(value) is _Later else value


def _assemble(make: Callable[[list[Any]], Any], parts: list[Any]) -> Any:
    if any(type(part) is _Later for part in parts):
        return _Later(lambda: make([_now(part) for part in parts]))
    return make(parts)


def _tag(node: Any) -> str:
    return next(iter(node)) if type(node) is dict else ""


class _Decoder:
    def __init__(
        self, filler: Filler, only: list[str] | None, group: Group | None, outline: bool
    ) -> None:
        self._filler = filler
        self._group = group
        self._outline = outline
        self._only = only
        self.unmatched = set(only or ())

    def _selects(self, name: str) -> bool:
        matching = [each for each in self._only or () if _native.matches(each, name)]
        self.unmatched.difference_update(matching)
        return bool(matching)

    def root(self, node: Any, into: Any) -> Any:
        try:
            value = self._value(node, "", into, self._only is None)
        except UsageError as error:
            raise PlacedError(str(error)) from None
        return None if value is _LEFT_OUT else value

    def _at(self, key: object, node: Any, name: str, into: Any, chosen: bool) -> Any:
        if self._only is not None:
            name = child_name(name, key)
            chosen = self._selects(name) or chosen
        try:
            try:
                return self._value(node, name, into, chosen)
            except UsageError as error:
                raise PlacedError(str(error)) from None
        except PlacedError as error:
            error.keys.append(key)
            raise

    def _plain(self, node: Any) -> Any:
        """A value that holds no tensor, such as a key."""
        return _now(self._value(node, "", None, True)) if type(node) in (dict, list) else node

    def _value(self, node: Any, name: str, into: Any, chosen: bool) -> Any:
        tag = _tag(node)
        if tag == "per_rank":
            return self._per_rank(node, name, into, chosen)
        if type(into) is PerRank and chosen:
            raise UsageError("into has a PerRank there, but it was not saved as one")
        if tag in _MAPPINGS:
            return self._mapping(node, tag, name, into, chosen)
        if type(node) is list or tag == "tuple":
            return self._sequence(
                node[tag] if tag else node, tuple if tag else list, name, into, chosen
            )
        if not chosen:
            return _LEFT_OUT
        if tag in _TENSOR_TAGS:
            return self._tensor(node, tag, into)
        if tag == "object":
            registration = _registry.for_name(node["class"])
            outline, self._outline = self._outline, False
            plain = self._value(node[tag], name, None, True)
            self._outline = outline
            value = _Later(lambda: registration.rebuild(_now(plain)))
        else:
            value = self._leaf(node, tag) if tag else node
        if into is not None and holds_tensor(into):
            raise UsageError("into has a tensor there, and the checkpoint has none to fill it with")
        return value

    def _per_rank(self, node: dict[str, Any], name: str, into: Any, chosen: bool) -> Any:
        if type(into) is not PerRank and holds_tensor(into):
            raise UsageError("it was saved for each rank; wrap its target in a PerRank")
        size, group = operator.index(node["size"]), self._group
        nodes = {int(rank): each for rank, each in node["per_rank"]["union"].items()}
        own = 0 if size == 1 else None
        if group is not None:
            own = group.rank if group.size == size else None
            nodes = {rank: each for rank, each in nodes.items() if rank == own}
        target = into.value if type(into) is PerRank and into.has_value else None
        values = {
            rank: self._value(each, name, target if rank == own else None, chosen)
            for rank, each in nodes.items()
        }
        ranks = [rank for rank, value in values.items() if value is not _LEFT_OUT]
        if not chosen and not ranks:
            return _LEFT_OUT
        return _assemble(
            lambda parts: PerRank._loaded(dict(zip(ranks, parts, strict=True)), size, own),
            [values[rank] for rank in ranks],
        )

    def _tensor(self, node: dict[str, Any], tag: str, into: Any) -> Any:
        if self._outline:
            return self._filler.describe(node[tag], tag == "array")
        dtype = _numpy.restore_dtype(self._plain(node["dtype"])) if "dtype" in node else None
        if into is None:
            if tag == "tensor":
                return self._filler.new_tensor(node)
            return self._filler.new_array(node[tag], dtype)
        if not is_tensor(into):
            raise UsageError(f"it is a tensor, but into has a {type(into).__name__} there")
        return self._filler.fill(node[tag], into, dtype)

    def _leaf(self, node: dict[str, Any], tag: str) -> Any:
        content = node[tag]
        if tag in _ATOMS:
            return _ATOMS[tag](content)
        if tag in ("set", "frozenset"):
            return (set if tag == "set" else frozenset)(self._plain(item) for item in content)
        if tag == "blob":
            return _Later(self._filler.new_array(content).tobytes)
        if tag == "numpy_dtype":
            return _numpy.restore_dtype(self._plain(content))
        if tag == "numpy_scalar":
            dtype = _numpy.restore_dtype(self._plain(node["dtype"]))
            raw = bytearray.fromhex(content)
            return np.frombuffer(raw, dtype)[0] if raw else dtype.type()
        raise UsageError(f"this release does not know values of the kind {tag!r}; upgrade it")

    def _children(
        self, keys: list[Any], nodes: list[Any], name: str, into: Any, chosen: bool
    ) -> list[Any]:
        if into is None:
            return [self._at(k, n, name, None, chosen) for k, n in zip(keys, nodes, strict=True)]
        if is_tensor(into):
            raise UsageError("into has a tensor there, and the checkpoint has a container")
        if hasattr(into, "state_dict"):
            raise UsageError(f"into has a {type(into).__name__} there; give its state_dict()")
        targets = dict(children(into))
        stored = set(keys)
        for key, target in targets.items():
            if key not in stored and holds_tensor(target) and self._wanted(name, key, chosen):
                raise UsageError(f"into has {key!r}, which the checkpoint lacks")
        # A container that gives some of its tensors must give all, as in a strict load_state_dict.
        if any(is_tensor(target) for target in targets.values()):
            for key, node in zip(keys, nodes, strict=True):
                missing = _tag(node) in _TENSOR_TAGS and key not in targets
                if missing and self._wanted(name, key, chosen):
                    raise UsageError(f"into lacks the tensor {key!r}; leave it out with only=")
        pairs = zip(keys, nodes, strict=True)
        return [self._at(key, node, name, targets.get(key), chosen) for key, node in pairs]

    def _wanted(self, name: str, key: object, chosen: bool) -> bool:
        return chosen or self._selects(child_name(name, key))

    def _sequence(self, nodes: list[Any], make: Any, name: str, into: Any, chosen: bool) -> Any:
        values = self._children(list(range(len(nodes))), nodes, name, into, chosen)
        if not chosen and all(value is _LEFT_OUT for value in values):
            return _LEFT_OUT
        return _assemble(make, [None if value is _LEFT_OUT else value for value in values])

    def _mapping(self, node: dict[str, Any], tag: str, name: str, into: Any, chosen: bool) -> Any:
        items = node[tag]
        if type(items) is dict:
            keys, nodes = list(items["union"]), list(items["union"].values())
        else:
            keys = [key if type(key) is str else self._plain(key) for key in items[::2]]
            nodes = items[1::2]
        values = self._children(keys, nodes, name, into, chosen)
        if not chosen:
            keys = [key for key, value in zip(keys, values, strict=True) if value is not _LEFT_OUT]
            values = [value for value in values if value is not _LEFT_OUT]
            if not keys:
                return _LEFT_OUT
        if "metadata" in node:
            values.append(self._value(node["metadata"], name, None, True))

        def make(parts: list[Any]) -> Any:
            mapping = _MAPPINGS[tag](dict(zip(keys, parts, strict=False)))
            if "metadata" in node:
                mapping._metadata = parts[-1]
            return mapping

        return _assemble(make, values)


def _tree(state: str, names: Iterable[str]) -> tuple[Any, bool]:
    """The saved tree; or a flat one, and False, for a checkpoint that Python did not write."""
    root = json.loads(state) if state else None
    if isinstance(root, dict) and "python" in root:
        return root["python"], True
    return {"dict": [part for name in names for part in (name, {"tensor": name})]}, False


def patterns_of(only: str | Iterable[str] | None) -> list[str] | None:
    if only is None:
        return None
    patterns = list(only) if isinstance(only, Iterable) and not isinstance(only, str) else [only]
    if not patterns or not all(is_text(each) for each in patterns):
        raise UsageError(f"only is {only!r}, and must be a glob or several")
    return patterns


def read_state(
    reader: _native.Reader,
    into: Any,
    only: str | Iterable[str] | None,
    map_location: Any,
    slices: Slices | None,
    framework: str | None,
    group: Group | None = None,
    outline: bool = False,
) -> Any:
    if framework not in (None, "torch", "numpy"):
        raise UsageError(f"framework is {framework!r}, and must be 'torch' or 'numpy'")
    if (
        into is not None
        and not isinstance(into, Mapping | list | tuple | PerRank)
        and not is_tensor(into)
    ):
        raise UsageError(f"into is a {type(into).__name__}; give tensors, as from state_dict()")
    stored = reader.tensors()
    tree, from_python = _tree(reader.state(), stored)
    if framework is None and not from_python:
        has_torch = sys.modules.get("torch") or importlib.util.find_spec("torch")
        framework = "torch" if has_torch else "numpy"
    filler = Filler(reader, stored, slices, map_location, framework)
    decoder = _Decoder(filler, patterns_of(only), checked_group(group), outline)
    try:
        state = decoder.root(tree, into)
    except PlacedError as error:
        raise error.usage_error("load") from None
    except _MALFORMED as error:
        raise DamagedError(f"the checkpoint's state tree is malformed: {error!r}") from error
    if decoder.unmatched:
        raise UsageError(f"the pattern {min(decoder.unmatched)!r} matches nothing")
    filler.read()
    return _now(state)
