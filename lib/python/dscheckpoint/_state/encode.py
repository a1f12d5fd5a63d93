"""From a state to its tensors and its tree. docs/state.md defines the tree.

native/tree_encoding.cpp walks the built-in containers, and calls `_at` and `_key` for each value in
them that is not plain.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from .. import _native
from .._arrays import numpy as _numpy
from .._arrays.adapter import ArrayAdapter
from .._arrays.libraries import Adapters, can_save
from .._arrays.placeholders import ADVICE, WithPlaceholders
from .._arrays.sharded import Held, PerRank, Sharded, box_of, stored_shape
from .._arrays.strides import Strides, effective, in_order_of, to_record
from .._arrays.tensors import View
from .._errors import UsageError, full_name, warn
from .._ranks.group import ALONE, Ranks
from . import layouts as _layouts
from . import pytrees as _pytrees
from . import registry as _registry
from .collector import collector_paused
from .files import File, describe
from .limits import Meter
from .places import PlacedError, brief_key
from .sharing import can_change, note_shared_memory, shared_entry
from .text import child_name, is_text

_SCALARS = frozenset((type(None), bool, int, float, str))
_MAPPING_TAGS: dict[type, str] = {dict: "dict", OrderedDict: "ordered_dict", Counter: "counter"}
_CONTAINERS = frozenset((list, tuple, dict, set, frozenset))


class Encoded:
    """A state, ready for the library. It must outlive the use of `contents`."""

    _meter_class = Meter

    def __init__(
        self,
        state: object,
        metadata: Mapping[str, str] | None,
        ranks: Ranks = ALONE,
        files: Iterable[File] = (),
    ) -> None:
        self.torch_tensors: list[tuple[str, Any]] = []  # those that hold bytes, by name
        self._tensors: list[Any] = []
        self._aliases: list[tuple[str, str]] = []
        self._owners: list[object] = []
        self._names: dict[str, None] = {}  # in order, so that the last ones can be taken back
        self._holders: dict[object, str] = {}
        self._adapters = Adapters()
        self._adapter_of: dict[type, ArrayAdapter] = {}  # the classes of the arrays met so far
        self._key_depth = 0
        self._rank, self._size = ranks.rank, ranks.size
        self._in_per_rank = False
        # Who holds a plain tensor at this place in the tree. None: only this rank gives it.
        self._replica = (self._rank, self._size) if self._size > 1 else None
        self._allows_placeholders = False
        self._open: set[int] = set()  # the ids of the objects that the walk is inside
        self._in_attribute = False
        self._takes_records = True
        self._left_out_count = 0
        self._instances: dict[int, tuple[Any, str]] = {}  # tensors with attributes, by id
        self._layouts: dict[str, _layouts.Layout] = {}  # of the arrays that ranks share
        self._arrays: list[Any] = []  # those that may be views of each other, and their storages
        self._storages: list[int] = []
        self._nodes = _native.NodeMaker(self._size == 1)
        self._warnings: dict[object, str] = {}
        labels = dict(metadata or {})
        self._meter = self._meter_class(labels)
        if not all(is_text(each) for pair in labels.items() for each in pair):
            raise UsageError("metadata must map strings to strings")
        try:
            described = [self._file(each) for each in files]
            self._measure(state, 0)
            with collector_paused():
                text = _native.tree_text(self._root(self._child(state, "", 0), ranks))
                self._nodes.clear()  # or the collector would walk them all
        except PlacedError as error:
            raise error.usage_error("save") from None
        finally:
            # A background save must not keep the state alive.
            del self._meter, self._instances, self._arrays, self._nodes
        for message in self._warnings.values():
            warn(message)
        self._adapters.follow_caller()
        self.contents = _native.Contents(self._tensors, self._aliases, text, labels, described)

    def _root(self, tree: Any, ranks: Ranks) -> dict[str, Any]:
        """The ranks of a group must all give the same members."""
        note_shared_memory(self._arrays, self._storages, self._layout)
        root = {"python": tree}
        if self._size > 1:
            root["layouts"] = _layouts.table_entry(self._layouts, ranks)
        if self._size > 1 or self._nodes.repeats:
            root["shared"] = shared_entry(self._nodes.repeats, tree)
        return root

    def _file(self, file: File) -> tuple[Any, ...]:
        try:
            return describe(file, self._owners, self._tensors_of_file)
        except UsageError as error:
            raise UsageError(f"cannot save the file {file.path!r}: {error}") from None

    def _tensors_of_file(self, path: str, tensors: Mapping[Any, Any]) -> int:
        first = len(self._tensors)
        for key, array in tensors.items():
            if not is_text(key) or not can_save(array):
                raise UsageError(f"{brief_key(key)} is not a string with a tensor for its value")
            name, adapter = f"{path}:{key}", self._adapters.of_array(array)
            if adapter.pieces(array) is not None:
                raise UsageError(f"{key!r} is spread over ranks; gather it first")
            view = adapter.source(array)
            if len(view.shape) != array.ndim:
                raise UsageError(f"safetensors has no dtype for {key!r}, of {array.dtype}")
            if not view.size_bytes:
                self._check_empty(adapter, array, name)
            self._meter.add_repeats(view)
            self._names[name] = None
            self._tensors.append((name, view.dtype, view.shape, view.memory, None, None))
            self._owners.append(view.owner)
            if adapter.can_overlap:
                self.torch_tensors.append((name, array))
            # The state can then refer to it. In a group the other ranks would not.
            if self._size == 1 and view.identity is not None:
                self._holders.setdefault(view.identity, name)
        return first

    def _measure(self, value: Any, depth: int) -> None:
        keys: list[object] = []
        try:
            self._meter.add(value, depth, keys)
        except UsageError as error:
            placed = PlacedError(str(error), isinstance(error, _registry.UnsavedStateError))
            placed.keys = keys[::-1]
            raise placed from None
        except Exception as error:  # from a registered class's own encode
            if not self._in_attribute:
                raise
            raise PlacedError(repr(error)) from None

    def _child(self, value: Any, name: str, depth: int) -> Any:
        try:
            return self._value(value, name, depth)
        except UsageError as error:
            raise PlacedError(str(error), isinstance(error, _registry.UnsavedStateError)) from None

    def _at(self, key: object, value: Any, name: str, depth: int) -> Any:
        # No tensor may have a longer name, and copying one for each child would be slow.
        name = child_name(name, key)[: _native.MAX_NAME_BYTES + 1]
        try:
            return self._child(value, name, depth + 1)
        except PlacedError as error:
            error.keys.append(key)
            raise

    def _value(self, value: Any, name: str, depth: int) -> Any:
        kind = type(value)
        if kind in self._adapter_of:
            return self._array(self._adapter_of[kind], value, name, depth)
        if kind in _SCALARS:
            return self._nodes.scalar(value)
        if depth > _native.MAX_DEPTH and not can_save(value):
            raise UsageError(f"it contains itself, or is nested more than {_native.MAX_DEPTH} deep")
        if kind in _CONTAINERS:
            return self._nodes.container(value, self, name, depth, bool(self._replica))
        if kind in _MAPPING_TAGS:
            repeats = len(self._nodes.repeats)
            return self._nodes.note(value, self._mapping(value, name, depth), repeats)
        if kind is bytes:
            return self._bytes(value, name)
        return self._other(value, name, depth)

    def _other(self, value: Any, name: str, depth: int) -> Any:
        if (pytree := _pytrees.opened(value)) is not None:
            node = self._mapping(pytree.children, name, depth)
            if static := _pytrees.static_fields(value):
                node["static"] = self._mapping(static, name, depth)
            return node
        is_numpy_array = type(value) is np.ndarray or type(value) is np.memmap
        registration = None if is_numpy_array else _registry.for_class(type(value))
        if registration is not None and (
            self._takes_records or not registration.is_implied or registration.kind == "enum"
        ):
            repeats = len(self._nodes.repeats)
            node = self._object(registration, value, name, depth)
            return self._nodes.note(value, node, repeats) if can_change(value) else node
        if type(value) is Held:
            outside, self._replica = self._replica, self._replica and value.replica
            node = self._value(value.value, name, depth)
            self._replica = outside
            return node
        if type(value) is WithPlaceholders:
            allowed, self._allows_placeholders = self._allows_placeholders, True
            node = self._value(value.value, name, depth)
            self._allows_placeholders = allowed
            return node
        if type(value) is PerRank:
            return self._per_rank(value, name, depth)
        if type(value) is Sharded:
            return self._sharded(value, name, self._strides_of_whole(value))
        if can_save(value):
            adapter = self._adapter_of[type(value)] = self._adapters.of_array(value)
            return self._array(adapter, value, name, depth)
        if isinstance(value, np.dtype):
            return {"numpy_dtype": self._dtype(value)}
        if isinstance(value, np.generic):
            raw = value.tobytes()[: value.dtype.itemsize]
            return {"numpy_scalar": raw.hex(), "dtype": self._dtype(value.dtype)}
        raise _registry.unknown_class(value)

    def _enter(self, value: object) -> None:
        if id(value) in self._open:
            raise UsageError("it contains itself")
        self._open.add(id(value))

    def _object(
        self, registration: _registry.Registration, value: Any, name: str, depth: int
    ) -> Any:
        self._enter(value)
        left_out_count = self._left_out_count
        plain = self._value(self._meter.encoded(registration, value), name, depth + 1)
        node = {"object": plain, "class": registration.name}
        if registration.kind:
            node["kind"] = registration.kind
        if registration.kind == "enum":
            node["member"] = self._nodes.scalar(value.name)
        if registration.attributes is not None:
            values = registration.attributes(value)
            attributes = self._attributes(value, values, name, depth, registration.is_implied)
            # Its constructor may be what sets the attributes of the objects inside it, too.
            if self._left_out_count > left_out_count:
                attributes["partial"] = True
            node["attributes"] = self._of_this_rank(attributes)
        self._open.remove(id(value))
        return node

    def _attributes(
        self, owner: object, values: dict[str, Any], name: str, depth: int, of_record: bool = False
    ) -> Any:
        """The node of those that can be saved. The others, such as a logger, get a warning."""
        items: list[Any] = []
        outside = self._replica, self._in_per_rank, self._in_attribute, self._takes_records
        # Where the owner comes back as its class, its constructor does better than a plain record.
        self._takes_records = self._takes_records and of_record
        name = child_name(name, "__dict__")
        if self._replica:  # ranks need not agree on attributes, so each saves its own
            name = child_name(name, f"rank{self._rank}")
            self._replica, self._in_per_rank = None, True
        is_nested, self._in_attribute = self._in_attribute, True
        for key, value in values.items():
            undo = self._mark()
            try:
                self._measure(value, depth + 2)
                items += [self._key(key, depth + 1), self._at(key, value, name, depth + 1)]
            except PlacedError as error:
                # The outermost attribute is left out whole. Otherwise objects that refer to each
                # other would be saved once for every path between them.
                if error.is_vital:
                    error.cause = f"its attribute {key!r} would be lost: {error.cause}"
                    error.keys.clear()
                if is_nested or error.is_vital:
                    raise
                undo()
                self._leave_out(owner, key, error.cause)
        self._replica, self._in_per_rank, self._in_attribute, self._takes_records = outside
        return {"dict": items}

    def _leave_out(self, owner: object, attribute: str, cause: str) -> None:
        self._left_out_count += 1
        self._warnings[type(owner), attribute] = (
            f"the attribute {attribute!r} of a {full_name(type(owner))} is not saved: {cause}"
        )

    def _mark(self) -> Callable[[], None]:
        """Returns a function that takes the walk back to where it is now."""
        lists: list[Any] = [self._tensors, self._aliases, self._owners, self.torch_tensors]
        lists += [self._arrays, self._storages]
        dictionaries: list[Any] = [self._names, self._holders, self._instances, self._layouts]
        lengths = [len(each) for each in (*lists, *dictionaries)]
        place = self._key_depth, self._replica, self._in_per_rank, set(self._open)
        takes_records, in_attribute = self._takes_records, self._in_attribute
        totals = self._meter.totals

        def undo() -> None:
            for each, length in zip((*lists, *dictionaries), lengths, strict=True):
                remove_last = each.pop if type(each) is list else each.popitem
                while len(each) > length:
                    remove_last()
            self._key_depth, self._replica, self._in_per_rank, self._open = place
            self._meter.totals, self._takes_records = totals, takes_records
            self._in_attribute = in_attribute

        return undo

    def _of_this_rank(self, attributes: Any) -> Any:
        if not self._replica:
            return attributes
        own = {} if attributes == {"dict": []} else {str(self._rank): attributes}
        return {"per_rank": {"union": own}, "size": self._size}

    def _key(self, key: object, depth: int) -> Any:
        self._key_depth += 1
        encoded = self._child(key, "", depth + 1)
        self._key_depth -= 1
        return encoded

    def _mapping(self, mapping: Any, name: str, depth: int) -> Any:
        entries = self._nodes.entries(mapping, self, name, depth, bool(self._replica))
        node: dict[str, Any] = {_MAPPING_TAGS[type(mapping)]: entries}
        if hasattr(mapping, "_metadata"):
            node["metadata"] = self._at("_metadata", mapping._metadata, name, depth)
        if type(mapping) is not dict:
            others = {key: value for key, value in vars(mapping).items() if key != "_metadata"}
            if others or self._replica:  # the trees of all ranks must have the same members
                self._enter(mapping)
                attributes = self._attributes(mapping, others, name, depth)
                node["attributes"] = self._of_this_rank(attributes)
                self._open.remove(id(mapping))
        return node

    def _bytes(self, value: bytes, name: str) -> Any:
        if len(value) <= _native.MOST_INLINE_BYTES or self._key_depth:
            return self._nodes.scalar(value)
        return {"blob": self._store(_numpy.source(np.frombuffer(value, np.uint8)), name)}

    def _dtype(self, dtype: Any) -> Any:
        _numpy.check_metadata(dtype)
        return self._value(_numpy.describe_dtype(dtype), "", 0)

    def _array(self, adapter: ArrayAdapter, array: Any, name: str, depth: int) -> Any:
        if (composite := adapter.composite(array)) is not None:
            return self._other(composite, name, depth)
        shared = self._replica is not None
        if (pieces := adapter.pieces(array)) is not None:
            pieces.replica = adapter.holders(array, pieces, self._replica, self._size)
            return self._sharded(pieces, name, adapter.strides(array)) | adapter.traits(
                array, shared
            )
        recorded = adapter.recorded_dtype(array)
        dtype = None if recorded is None else self._dtype(recorded)
        count = len(self._tensors)
        view = adapter.source(array)
        if not view.size_bytes:
            self._check_empty(adapter, array, name)
        name = self._store(view, name)
        if adapter.can_overlap and len(self._tensors) > count:
            self.torch_tensors.append((name, array))
        node = {adapter.tag: name} if dtype is None else {adapter.tag: name, "dtype": dtype}
        self._add_strides(node, name, adapter.strides(array))
        if view.storage is not None:
            self._arrays.append((adapter, array, view.identity, node, name, self._in_per_rank))
            self._storages.append(view.storage)
        if attributes := adapter.attributes(array):
            self._add_attributes(node, array, attributes, name, depth)
        node.update(adapter.traits(array, shared))
        return node

    def _layout(self, node: _layouts.Layout, name: str, in_per_rank: bool) -> _layouts.Layout:
        """Where those members of an array's node go on which ranks need not agree."""
        return node if self._size == 1 or in_per_rank else self._layouts.setdefault(name, {})

    def _add_strides(self, node: Any, name: str, strides: Strides | None) -> None:
        if strides is not None:
            self._layout(node, name, self._in_per_rank)["strides"] = strides

    def _check_empty(self, adapter: ArrayAdapter, array: Any, name: str) -> None:
        if not self._allows_placeholders and adapter.check_empty(array):
            self._warnings.setdefault(
                WithPlaceholders,
                f"the tensor {name!r} has no elements, and this process holds DeepSpeed ZeRO-3 "
                f"parameters. If it is a copy of one, its values are not saved: {ADVICE}",
            )

    def _add_attributes(
        self, node: Any, array: Any, attributes: dict[str, Any], name: str, depth: int
    ) -> None:
        node = self._layout(node, name, self._in_per_rank)
        self._enter(array)
        # Tensors that share memory may still have attributes of their own.
        node["instance"] = self._instances.setdefault(id(array), (array, name))[1]
        node["attributes"] = self._attributes(array, attributes, name, depth)
        self._open.remove(id(array))

    def _per_rank(self, value: PerRank, name: str, depth: int) -> Any:
        if self._in_per_rank or self._key_depth:
            raise UsageError("a PerRank cannot be a key, or lie inside another")
        outside, self._replica, self._in_per_rank = self._replica, None, True
        node = self._value(value.value, child_name(name, f"rank{self._rank}"), depth + 1)
        self._replica, self._in_per_rank = outside, False
        return {"per_rank": {"union": {str(self._rank): node}}, "size": self._size}

    def _strides_of_whole(self, sharded: Sharded) -> Strides | None:
        """A tensor that is loaded whole has its dimensions in the order of its pieces."""
        for _, local in sharded.pieces:
            strides = self._adapters.of_array(local).strides(local)
            if strides is not None and effective(local.shape, strides) is not None:
                return to_record(sharded.shape, in_order_of(sharded.shape, strides))
        return None

    def _sharded(self, sharded: Sharded, wanted: str, strides: Strides | None) -> Any:
        if sharded.dtype is None:
            raise UsageError("a Sharded with no piece needs its dtype")
        adapter = self._adapters.of_dtype(sharded.dtype)
        dtype = adapter.stored_dtype(sharded.dtype)
        views = [adapter.source(local) for _, local in sharded.pieces]
        if sharded.shape == (0,):
            for _, local in sharded.pieces:
                self._check_empty(adapter, local, wanted)
        shape = stored_shape(dtype, sharded.shape)
        placed = zip(sharded.pieces, views, strict=True)
        pieces = [(box_of(start, view), view) for (start, _), view in placed if view.size_bytes]
        identity = (shape, sharded.replica, *((box, view.identity) for box, view in pieces))
        name, is_holder = self._name(wanted, identity if pieces else None)
        if is_holder:
            self._owners.extend(view.owner for view in views)
            for box, view in pieces:
                self._meter.add_repeats(view)
                self._tensors.append((name, dtype, shape, view.memory, box, sharded.replica))
            if not pieces:
                nothing = (0,) * max(len(shape), 1)
                self._tensors.append((name, dtype, shape, 0, (nothing, nothing), None))
            if adapter.can_overlap and len(sharded.pieces) == 1 and pieces:
                self.torch_tensors.append((name, sharded.pieces[0][1]))
        node = {adapter.tag: name}
        self._add_strides(node, name, strides)
        return node

    def _store(self, view: View, wanted: str) -> str:
        name, is_holder = self._name(wanted, view.identity)
        if is_holder:
            if view.repeats_bytes is not None:
                self._meter.add_repeats(view)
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
        self._names[name] = None
        if len(name) > _native.MAX_NAME_BYTES:
            raise UsageError(f"its name is over the limit of {_native.MAX_NAME_BYTES} bytes")
        if self._in_per_rank and identity is not None:
            identity = ("of this rank", identity)  # the others must not be tied to it
        holder = name if identity is None else self._holders.setdefault(identity, name)
        if holder is not name:
            self._aliases.append((name, holder))
        return name, holder is name
