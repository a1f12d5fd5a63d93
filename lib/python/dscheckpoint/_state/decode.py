"""From a checkpoint's tree back to a state.

The tree is walked once, placing each tensor. What needs the tensors' values (bytes, registered
classes, and the tuples around them) is built after the read. native/tree_parsing.cpp builds the
plain values, unless `into`, `only` or sharing makes the walk look inside them.
"""

import dataclasses
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from .. import _native
from .._arrays import numpy as _numpy
from .._arrays.adapter import Later
from .._arrays.libraries import Adapters, checked_framework, jax_support, usual_framework
from .._arrays.sharded import PerRank
from .._arrays.tensors import is_jax_template, is_torch_tensor
from .._errors import DamagedError, UsageError, warn
from .._loading import moments
from .._ranks.group import Group, checked_group
from .._results import LoadResult
from . import layouts, pytrees
from .classes import Classes
from .collector import collector_paused
from .fill import Filler, Slices, children, holds_tensor, is_tensor
from .matching import Matcher, Rename, wrapper_hint
from .nodes import items_of, opened, tag_of
from .places import PlacedError
from .records import NOT_RECORDED, Attributes
from .selection import KeyIndex, Leads, Selection, patterns_of
from .sharing import SharedValues
from .stand_ins import MAPPINGS, mapping_of, set_of
from .text import child_name
from .tree import Tree

__all__ = ["Tree", "patterns_of", "read_state"]

_TENSOR_TAGS = ("tensor", "array")
_LEFT_OUT = object()
_WRITER_WITHOUT_STRIDES = "dscheckpoint 0.1.0"
_MALFORMED = (
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    StopIteration,
    RecursionError,
)
_ATOM_TAGS = ("int", "float", "str", "bytes")


def _now(value: Any) -> Any:
    return value.build() if type(value) is Later else value


def _assemble(make: Callable[[list[Any]], Any], parts: list[Any]) -> Any:
    waiting = _native.positions_of_type(parts, Later)
    if not waiting:
        return make(parts)

    def build() -> Any:
        built = parts.copy()
        for position in waiting:
            built[position] = parts[position].build()
        return make(built)

    return Later(build)


def _has(into: Any, key: Any) -> bool:
    if isinstance(into, list | tuple):
        return isinstance(key, int) and 0 <= key < len(into)
    return isinstance(into, Mapping) and key in into


def _is_plain_named_tuple(node: Any, tag: str) -> bool:
    return tag == "object" and node.get("kind") == "namedtuple" and "attributes" not in node


def _is_composite(node: Any) -> bool:
    """For an object's node: whether it is a tensor that is made of others."""
    return bool(node.get("kind") == "tensor" or node["class"] == "torch.sparse")


def _template_of(node: Any, tag: str, into: Any) -> pytrees.Opened | None:
    """`into`, if it is a container of its own class that the node's children are to go into."""
    if tag not in MAPPINGS and not _is_plain_named_tuple(node, tag):
        return None
    if pytrees.is_named_tuple(into) and holds_tensor(into):
        return pytrees.opened_tuple(into)
    return pytrees.opened(into)


def _with_attributes(value: Any, attributes: Attributes) -> Any:
    vars(value).update(attributes.values)
    return value


def _assigned(target: Any, value: Later, parts: Any) -> Later:
    """A tensor that is made of others is built anew, and then copied into its target."""
    if not is_torch_tensor(target):
        raise UsageError(f"it is a tensor, but into has a {type(target).__name__} there")
    items = items_of(opened(parts)["dict"])
    shape = opened(items[items.index("shape") + 1])
    if list(target.shape) != shape:
        raise UsageError(f"it is {shape}, but its target is {list(target.shape)}")

    def assign() -> Any:
        built = _now(value)
        kinds = [
            f"{type(each.detach()).__name__} of {each.dtype} and {each.layout}"
            for each in (built, target)
        ]
        if kinds[0] != kinds[1]:
            raise UsageError(f"a {kinds[0]} cannot fill a {kinds[1]}")
        Adapters().of_array(target).assign(target, built)
        return target

    return Later(assign)


class _Decoder:
    def __init__(
        self,
        tree: Tree,
        filler: Filler,
        only: Selection | None,
        group: Group | None,
        outline: bool,
        classes: Classes,
        matcher: Matcher | None,
    ) -> None:
        self._classes = classes
        self._matcher = matcher  # with one, the walk carries no `into`
        self._tree = tree
        self._filler = filler
        self._group = group
        self._outline = outline
        self._only = only
        self._layouts = layouts.for_rank(tree.layouts, group)
        self._shared = SharedValues({} if filler.has_slices else tree.shared, filler.stored_as)
        # Whether a node that only names a tensor says all that there is to do with it.
        self._has_plain_tensors = not (
            outline or matcher or self._layouts or self._shared.sets or filler.has_slices
        )

    def root(self, into: Any) -> Any:
        try:
            value = self._value(self._tree.root, "", into, self._only is None)
        except UsageError as error:
            raise PlacedError(str(error)) from None
        self._filler.place_views()
        return None if value is _LEFT_OUT else value

    def _at(self, key: object, node: Any, name: str, into: Any, chosen: bool) -> Any:
        if self._only is not None or self._matcher is not None:
            name = child_name(name, key)
        if self._only is not None:
            chosen = self._only.match(name) or chosen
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
        only, self._only = self._only, None  # its parts have no names for a pattern to match
        value = _now(self._value(node, "", None, True))
        self._only = only
        return value

    def _plain_values(self, nodes: list[Any]) -> list[Any]:
        values, pending = _native.plain_values(nodes, None)
        for position in pending:
            values[position] = self._plain(nodes[position])
        return values

    def _takes_all(self, name: str, chosen: bool) -> bool:
        """Whether the values inside `name` are loaded without a look at their names."""
        return chosen and (self._only is None or not self._only.may_match_anew(name))

    def _value(self, node: Any, name: str, into: Any, chosen: bool) -> Any:
        value = self._own_value(node, name, into, chosen)
        if id(node) not in self._shared.sets or not chosen or self._outline:
            return value
        # A matcher may give each occurrence of a tensor another target.
        if self._matcher is not None and (tag_of(node) != "object" or _is_composite(node)):
            return value
        is_target = holds_tensor(into) or pytrees.opened(into) is not None
        return self._shared.share(node, value, into if is_target else None)

    def _own_value(self, node: Any, name: str, into: Any, chosen: bool) -> Any:
        if type(node) is _native.PlainNode:
            # An open node may hold a shared one.
            if not node.is_open and self._takes_all(name, chosen) and _native.is_plain(into):
                return node.value()
            node = node.open()
        tag = tag_of(node)
        if tag == "per_rank":
            return self._per_rank(node, name, into, chosen)
        if type(into) is PerRank and chosen:
            raise UsageError("into has a PerRank there, but it was not saved as one")
        if into is not None and (pytree := _template_of(node, tag, into)) is not None:
            return self._pytree(
                opened(node[tag]) if tag == "object" else node, name, pytree, chosen
            )
        if tag in MAPPINGS:
            return self._mapping(node, tag, name, into, chosen)
        if type(node) is list or tag == "tuple":
            return self._sequence(
                node[tag] if tag else node, tuple if tag else list, name, into, chosen
            )
        if not chosen:
            return _LEFT_OUT
        is_composite = tag == "object" and _is_composite(node)
        if self._matcher is not None and (tag in _TENSOR_TAGS or is_composite):
            into = self._matcher.take(name)
        if tag in _TENSOR_TAGS:
            value = self._tensor(node, tag, name, into)
            if self._matcher is not None:
                self._matcher.values[name] = value
            return value
        if self._matcher and self._matcher.has_templates and _is_plain_named_tuple(node, tag):
            return self._value(node[tag], name, None, True)
        if tag == "object":
            registration = self._classes.registration(node)
            plain, attributes = self._whole(node[tag], name), self._attributes(node, name)
            value = Later(lambda: registration.rebuild(_now(plain), _now(attributes)))
            if is_composite and into is not None:
                return _assigned(into, value, node[tag])
        else:
            value = self._leaf(node, tag) if tag else node
        if is_jax_template(into):
            template = jax_support().Template(into, {})
            template.set_scalar(value)
            return Later(template.place)
        if into is not None and holds_tensor(into):
            raise UsageError("into has a tensor there, and the checkpoint has none to fill it with")
        return value

    def _pytree(self, node: Any, name: str, pytree: pytrees.Opened, chosen: bool) -> Any:
        for key in self._plain_values(items_of(node[tag_of(node)])[::2]):
            if key not in pytree.children and self._wanted(name, key, chosen):
                raise UsageError(f"into lacks {key!r}; leave it out with only=")
        values = self._own_value(node, name, pytree.children, chosen)
        if values is _LEFT_OUT:
            return values
        static = self._plain(node["static"]) if chosen and "static" in node else {}
        return _assemble(
            lambda parts: pytrees.with_static_fields(pytree.rebuilt(parts[0]), static), [values]
        )

    def _whole(self, node: Any, name: str) -> Any:
        """A part of another value. It is read even for an outline, and never filled in place."""
        outline, self._outline = self._outline, False
        value = self._unmatched(node, name, True)
        self._outline = outline
        return value

    def _unmatched(self, node: Any, name: str, chosen: bool) -> Any:
        matcher, self._matcher = self._matcher, None
        value = self._value(node, name, None, chosen)
        self._matcher = matcher
        return value

    def _attributes(self, owner: dict[str, Any], name: str) -> Any:
        if "attributes" not in owner:
            return NOT_RECORDED
        node = owner["attributes"]
        if tag_of(node) == "per_rank":
            nodes, group = node["per_rank"]["union"], self._group
            if group is not None and group.size == node["size"]:
                node = nodes.get(str(group.rank))
            else:
                node = nodes[min(nodes, key=int)] if nodes else None
            if node is None:
                return Attributes({}, True)
            node = opened(node)
        complete = "partial" not in node
        return _assemble(lambda parts: Attributes(parts[0], complete), [self._whole(node, name)])

    def _per_rank(self, node: dict[str, Any], name: str, into: Any, chosen: bool) -> Any:
        if type(into) is not PerRank and holds_tensor(into):
            raise UsageError("it was saved for each rank; wrap its target in a PerRank")
        size, group = operator.index(node["size"]), self._group
        union = node["per_rank"]["union"]
        if group is not None and group.size == size:
            own: int | None = group.rank
            nodes = {group.rank: union[str(own)]} if str(own) in union else {}
        else:
            own = 0 if group is None and size == 1 else None
            nodes = {int(rank): each for rank, each in union.items()}
        target = into.value if type(into) is PerRank and into.has_value else None
        values = {
            rank: self._value(each, name, target, chosen)
            if rank == own
            else self._unmatched(each, name, chosen)
            for rank, each in nodes.items()
        }
        ranks = [rank for rank, value in values.items() if value is not _LEFT_OUT]
        if not chosen and not ranks:
            return _LEFT_OUT
        return _assemble(
            lambda parts: PerRank._loaded(dict(zip(ranks, parts, strict=True)), size, own),
            [values[rank] for rank in ranks],
        )

    def _tensor(self, node: dict[str, Any], tag: str, name: str, into: Any) -> Any:
        if self._outline:
            return self._filler.describe(node[tag], tag == "array")
        dtype = _numpy.restore_dtype(self._plain(node["dtype"])) if "dtype" in node else None
        if is_jax_template(into):
            return self._filler.make_like(node[tag], into, node)
        # A template's step count is a Python number until a compiled step makes it an array.
        if into is None or ("jax" in node and type(into) in (bool, int, float)):
            if node[tag] in self._layouts:
                node = self._layouts[node[tag]] | node
            tensor = self._filler.new(tag, node, dtype)
            if "attributes" not in node or not self._filler.makes_torch(tag):
                return tensor
            attributes = self._attributes(node, name)
            return Later(lambda: _with_attributes(_now(tensor), _now(attributes)))
        if not is_tensor(into):
            raise UsageError(f"it is a tensor, but into has a {type(into).__name__} there")
        return self._filler.fill(node[tag], into, dtype)

    def _leaf(self, node: dict[str, Any], tag: str) -> Any:
        content = node[tag]
        if tag in _ATOM_TAGS:
            return _native.atom_value(tag, content)
        if tag in ("set", "frozenset"):
            return set_of(tag, self._plain_values(list(content)))
        if tag == "blob":
            return Later(self._filler.new(tag, node).tobytes)
        if tag == "numpy_dtype":
            return _numpy.restore_dtype(self._plain(content))
        if tag == "numpy_scalar":
            dtype = _numpy.restore_dtype(self._plain(node["dtype"]))
            return _numpy.restore_scalar(bytes.fromhex(content), dtype)
        raise UsageError(f"this release does not know values of the kind {tag!r}; upgrade it")

    def _leads(self, name: str, chosen: bool) -> Leads | None:
        """Narrows the walk of a container. None: all its children have to be visited."""
        return None if chosen or self._only is None else self._only.leads(name)

    def _children(
        self,
        keys: Sequence[Any],
        nodes: list[Any],
        name: str,
        into: Any,
        chosen: bool,
        leads: Leads | None,
    ) -> list[Any]:
        targets = None if into is None else self._targets(keys, nodes, name, into, chosen, leads)
        pending: Iterable[int] = range(len(nodes))
        if self._takes_all(name, chosen):
            values, pending = _native.plain_values(nodes, targets)
            if targets is None and self._has_plain_tensors:
                pending = self._filler.new_plain(nodes, pending, values)
        else:
            values = [None] * len(nodes)
        for at in pending:
            target = targets[at] if targets else None
            values[at] = self._at(keys[at], nodes[at], name, target, chosen)
        return values

    def _targets(
        self,
        keys: Sequence[Any],
        nodes: list[Any],
        name: str,
        into: Any,
        chosen: bool,
        leads: Leads | None,
    ) -> list[Any]:
        """The child of `into`, or None, for each key. Refuses an `into` that does not fit."""
        if is_tensor(into):
            raise UsageError("into has a tensor there, and the checkpoint has a container")
        if hasattr(into, "state_dict"):
            raise UsageError(f"into has a {type(into).__name__} there; give its state_dict()")
        if leads is None or leads.key_starts:
            targets = dict(children(into))
        else:
            sought = (*keys, *leads.keys, *leads.indexes())
            targets = {key: into[key] for key in sought if _has(into, key)}
        stored = set(keys)
        for key, target in targets.items():
            if key not in stored and holds_tensor(target) and self._wanted(name, key, chosen):
                hint = wrapper_hint([key], keys)
                raise UsageError(f"into has {key!r}, which the checkpoint lacks{hint}")
        # A container that gives some of its tensors must give all, as in a strict load_state_dict.
        lacking = [
            key
            for key, node in zip(keys, nodes, strict=True)
            if key not in targets
            and tag_of(node) in _TENSOR_TAGS
            and self._wanted(name, key, chosen)
        ]
        if lacking and any(is_tensor(target) for _, target in children(into)):
            raise UsageError(f"into lacks the tensor {lacking[0]!r}; leave it out with only=")
        return list(map(targets.get, keys))

    def _wanted(self, name: str, key: object, chosen: bool) -> bool:
        return chosen or self._only is None or self._only.match(child_name(name, key))

    def _sequence(self, nodes: list[Any], make: Any, name: str, into: Any, chosen: bool) -> Any:
        if type(nodes) is not list:
            raise TypeError("a tuple needs a list of items")
        length, leads = len(nodes), self._leads(name, chosen)
        indexes: Sequence[int] = range(length)
        if leads is not None and not leads.key_starts:
            indexes = sorted(index for index in leads.indexes() if index < length)
            nodes = [nodes[index] for index in indexes]
        values = self._children(indexes, nodes, name, into, chosen, leads)
        if chosen:
            return _assemble(make, values)
        found = {
            i: value for i, value in zip(indexes, values, strict=True) if value is not _LEFT_OUT
        }
        if not found:
            return _LEFT_OUT

        def spread(parts: list[Any]) -> Any:
            items = [None] * length
            for index, part in zip(found, parts, strict=True):
                items[index] = part
            return items if make is list else make(items)

        return _assemble(spread, list(found.values()))

    def _search(self, content: Any, leads: Leads) -> list[Any]:
        """As items_of(), but only those under which a match may lie."""
        if not leads.keys and not leads.key_starts:
            return []
        if id(content) not in self._tree.searched:
            items = items_of(content)
            index = KeyIndex([child_name("", key) for key in self._plain_values(items[::2])])
            self._tree.searched[id(content)] = items, index
        items, index = self._tree.searched[id(content)]
        return [part for at in index.positions(leads) for part in items[2 * at : 2 * at + 2]]

    def _mapping(self, node: dict[str, Any], tag: str, name: str, into: Any, chosen: bool) -> Any:
        leads = self._leads(name, chosen)
        items = items_of(node[tag]) if leads is None else self._search(node[tag], leads)
        keys = self._plain_values(items[::2])
        values = self._children(keys, items[1::2], name, into, chosen, leads)
        if not chosen:
            keys = [key for key, value in zip(keys, values, strict=True) if value is not _LEFT_OUT]
            values = [value for value in values if value is not _LEFT_OUT]
            if not keys:
                return _LEFT_OUT
        if "metadata" in node:
            values.append(self._value(node["metadata"], name, None, True))

        def make(parts: list[Any]) -> Any:
            mapping = mapping_of(tag, keys, parts[: len(keys)])
            if "metadata" in node:
                mapping._metadata = parts[-1]
            return mapping

        mapping = _assemble(make, values)
        if "attributes" not in node or not chosen:
            return mapping
        attributes = self._attributes(node, name)
        return _assemble(lambda parts: _with_attributes(*parts), [mapping, attributes])


def read_state(
    reader: _native.Reader,
    into: Any,
    only: str | Iterable[str] | None,
    map_location: Any,
    slices: Slices | None,
    framework: str | None,
    group: Group | None = None,
    outline: bool = False,
    tree: Tree | None = None,
    *,
    strict: bool = True,
    cast: bool = False,
    rename: Rename | None = None,
) -> Any:
    checked_framework(framework)
    if (
        into is not None
        and not isinstance(into, Mapping | list | tuple | PerRank)
        and not is_tensor(into)
        and not dataclasses.is_dataclass(into)
        and pytrees.opened(into) is None
    ):
        raise UsageError(f"into is a {type(into).__name__}; give tensors, as from state_dict()")
    if into is None and (cast or rename is not None or not strict):
        raise UsageError("strict, cast and rename say how to fill `into`, and need it")
    tree = tree or Tree(reader)
    if framework is None and not tree.from_python:
        framework = usual_framework()
    filler = Filler(reader, slices, map_location, framework, cast)
    patterns = patterns_of(only)
    selection = None if patterns is None else Selection(patterns)
    matcher = None if strict and rename is None else Matcher(into, rename)
    group = checked_group(group)
    try:
        with collector_paused():
            decoder = _Decoder(tree, filler, selection, group, outline, Classes(into), matcher)
            state = decoder.root(None if matcher else into)
    except PlacedError as error:
        raise error.usage_error("load") from None
    except _MALFORMED as error:
        raise DamagedError(f"the checkpoint's state tree is malformed: {error!r}") from error
    if selection is not None:
        selection.check_all_matched()
    if matcher and (mismatch := matcher.conclude(selection.covers if selection else bool, strict)):
        warn(mismatch)
    filler.read()
    state = matcher.filled(into) if matcher and matcher.has_templates else _now(state)
    if reader.writer() == _WRITER_WITHOUT_STRIDES and not outline:
        moments.match_fused_at_next_load(state)
    if matcher is None or strict:
        return state
    return LoadResult(state, matcher.missing, matcher.unexpected)
