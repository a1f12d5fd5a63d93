"""What the values of a state share: memory between tensors, and one object in several places.

Training may rely on either, as when one generator serves two samplers, or an optimizer updates a
flat buffer through its views. Each occurrence is still saved in full, so any part can be loaded by
itself. The tree only notes what is to be shared again.
"""

import collections
import enum
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .. import _native
from .._arrays.adapter import ArrayAdapter, Later
from .layouts import Layout, digest_of
from .nodes import opened

_NAMING_TAGS = ("tensor", "array", "blob")


class SavedArray(NamedTuple):
    adapter: ArrayAdapter
    array: Any
    identity: object  # as in a View
    node: Layout
    name: str
    in_per_rank: bool


_LayoutOf = Callable[[Layout, str, bool], Layout]  # from the last three fields of a SavedArray


def note_shared_memory(saved: list[Any], storages: list[int], layout_of: _LayoutOf) -> None:
    """`saved` holds the fields of a SavedArray for each of the `storages`."""
    counts = collections.Counter(storages)
    neighbours = collections.defaultdict(list)
    for fields, storage in zip(saved, storages, strict=True):
        if counts[storage] > 1:
            each = SavedArray(*fields)
            neighbours[storage, each.in_per_rank].append(each)
    for arrays in neighbours.values():
        for each, members in (*_views(arrays), *_leaves(arrays)):
            layout = layout_of(each.node, each.name, each.in_per_rank)
            layout.update(members | layout)


def _views(arrays: list[SavedArray]) -> Iterator[tuple[SavedArray, Layout]]:
    """Each array that lies inside a dense one is a view of it."""
    placed = [(each.adapter.extent(each.array), each) for each in arrays]
    placed.sort(key=lambda pair: (pair[0].start, -pair[0].end, not pair[0].is_dense))
    outer = base = None
    for extent, each in placed:
        if outer is None or base is None or extent.end > outer.end:
            if extent.is_dense:
                outer, base = extent, each
        elif each.identity != base.identity:
            view = {
                "of": base.name,
                "of_strides": outer.strides,
                "offset": extent.start - outer.start,
                "strides": extent.strides,
            }
            yield each, {"view": view}


def _leaves(arrays: list[SavedArray]) -> Iterator[tuple[SavedArray, Layout]]:
    """Tied tensors come back as one object, unless each collects a gradient of its own."""
    tied = collections.defaultdict(list)
    for each in arrays:
        if each.array.requires_grad:
            tied[each.identity].append(each)
    for leaves in tied.values():
        names = {id(each.array): each.name for each in reversed(leaves)}
        for each in leaves if len(names) > 1 else ():
            yield each, {"instance": names[id(each.array)]}


def can_change(value: Any) -> bool:
    """For an object of a registered class: whether sharing it can matter."""
    cls: Any = type(value)
    if isinstance(value, type | enum.Enum) or (cls.__module__, cls.__name__) == ("torch", "dtype"):
        return False
    return cls.__hash__ is None or cls.__eq__ is object.__eq__ or hasattr(value, "__dict__")


def shared_entry(repeats: list[tuple[Any, Any]], tree: Any) -> dict[str, Any]:
    """The state's member "shared". Each repeat is the first node of a value and a later one."""
    sets = {id(node): id(pair[0]) for pair in repeats for node in pair}
    paths = collections.defaultdict(list)
    for node, path in _native.find_paths(tree, list(sets)) if sets else ():
        paths[sets[id(node)]].append(path)
    return {"union": {digest_of(each): each for each in paths.values() if len(each) > 1}}


def shared_nodes(entry: Any, tree: Any) -> dict[int, int]:
    """Maps the id of each node that the member "shared" lists to the number of its set."""
    numbers = {}
    for number, paths in enumerate(entry["union"].values() if entry else ()):
        for path in paths:
            node = functools.reduce(lambda node, step: opened(node)[step], path, tree)
            if type(node) is _native.PlainNode:
                node.is_shared = True
            numbers[id(node)] = number
    return numbers


class SharedValues:
    """The values that one load has made for nodes that are shared."""

    def __init__(self, sets: dict[int, int], stored_as: Callable[[str], object]) -> None:
        self.sets = sets
        self._stored_as = stored_as  # equal for the names of tied tensors
        self._made: dict[object, tuple[Any, Any, object]] = {}  # holds the targets, by id

    def share(self, node: Any, value: Any, target: object) -> Any:
        """Returns the value of an earlier node of the same set, with the same target, if any."""
        if type(value) is Later:
            value = Later(functools.cache(value.build))
        key = self.sets[id(node)], id(target)
        first, made, _ = self._made.setdefault(key, (node, value, target))
        # Other ranks may have added different keys to two dictionaries that one rank shares.
        return made if first is node or self._are_alike(first, node) else value

    def _are_alike(self, one: Any, other: Any, key: object = None) -> bool:
        if type(one) is type(other) is _native.PlainNode and one.is_spelled_as(other):
            return True
        one, other = opened(one), opened(other)
        if type(one) is not type(other):
            return False
        if type(one) is list:
            return len(one) == len(other) and all(map(self._are_alike, one, other))
        if type(one) is dict:
            return list(one) == list(other) and all(
                map(self._are_alike, one.values(), other.values(), one)
            )
        if one != other and key in _NAMING_TAGS and type(one) is str:
            return self._stored_as(one) == self._stored_as(other)
        return bool(one == other)
