"""Where each loaded tensor goes: a new tensor, or one of the caller's. Nothing is read until every
tensor has been placed and checked."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from .. import _native
from .._arrays import strides as _strides
from .._arrays.adapter import ArrayAdapter, Later, Node
from .._arrays.libraries import Adapters, is_array, jax_support
from .._arrays.sharded import Box, PerRank, Sharded, box_of, stored_shape
from .._arrays.tensors import Shape, View, is_jax_template
from .._errors import Error, UsageError
from .._progress import showing
from .._results import StoredTensor
from . import pytrees
from .batches import read_in_batches

Slices = Mapping[str, slice | tuple[slice, ...]]

_FLOATS = {"F16", "BF16", "F32", "F64", "F8_E5M2", "F8_E4M3", "F8_E4M3FNUZ", "F8_E5M2FNUZ"}
_FIT_I64 = {"U8", "I8", "U16", "I16", "U32", "I32"}


def is_tensor(value: object) -> bool:
    return isinstance(value, Sharded) or is_array(value)


def children(container: object) -> Iterable[tuple[Any, Any]]:
    if (pytree := pytrees.opened(container)) is not None:
        return pytree.children.items()
    if isinstance(container, Mapping):
        return container.items()
    if isinstance(container, list | tuple):
        return enumerate(container)
    if isinstance(container, PerRank) and container.has_value:
        return [(None, container.value)]
    return ()


def holds_tensor(value: object) -> bool:
    if _native.is_plain(value):
        return False
    return is_tensor(value) or any(holds_tensor(child) for _, child in children(value))


def _is_range(part: object) -> bool:
    try:
        return isinstance(part, slice) and part.indices(0)[2] == 1
    except (TypeError, ValueError):
        return False


def _box(index: slice | tuple[slice, ...], shape: Shape) -> Box:
    parts = index if isinstance(index, tuple) else (index,)
    if len(parts) > len(shape) or not all(_is_range(part) for part in parts):
        raise UsageError(f"it takes at most {len(shape)} slices of whole numbers, with a step of 1")
    parts += (slice(None),) * (len(shape) - len(parts))
    ranges = [range(*part.indices(length)) for part, length in zip(parts, shape, strict=True)]
    return tuple(each.start for each in ranges), tuple(len(each) for each in ranges)


def _can_cast(dtype: str, given_dtype: str) -> bool:
    return {dtype, given_dtype} <= _FLOATS or (dtype in _FIT_I64 and given_dtype == "I64")


class _Wanted(NamedTuple):
    """A stored tensor, or a box of it, and the array that it is for."""

    name: str
    dtype: str
    box: Box | None
    adapter: ArrayAdapter
    target: Any


class Filler:
    def __init__(
        self,
        reader: _native.Reader,
        slices: Slices | None,
        map_location: Any,
        framework: str | None,
        cast: bool = False,
    ) -> None:
        self._may_cast = cast
        self._casts: list[_Wanted] = []
        self._reader = reader
        self._slices = dict(slices or {})
        self.has_slices = bool(slices)
        self._adapters = Adapters(map_location)
        self._framework = framework
        self._requests: list[Any] = []
        self._finishers: list[Callable[[], object]] = []
        # The new arrays. Those in one entry share their memory, and are listed by their strides.
        self._made: dict[object, dict[_strides.Strides | None, Any]] = {}
        self._views: dict[object, Any] = {}
        self._unplaced: list[Callable[[], object]] = []
        self._filled: dict[object, tuple[str, Box | None]] = {}
        self._owners: list[object] = []
        self._changes_targets = False  # of the caller's

    def _stored(self, name: str) -> tuple[str, Shape, str]:
        found = self._reader.find(name)
        if found is None:
            raise KeyError(name)  # the tree is malformed
        return found

    def _locate(self, name: str) -> tuple[str, Shape, str, Box | None]:
        dtype, shape, holder = self._stored(name)
        if name not in self._slices:
            return dtype, shape, holder, None
        box = _box(self._slices.pop(name), shape)
        return dtype, box[1], holder, box

    def _request(self, name: str, view: View, box: Box | None) -> None:
        self._requests.append((name, view.memory, view.size_bytes, box))
        self._owners.append(view.owner)
        if view.finish is not None:
            self._finishers.append(view.finish)

    def new(self, tag: str, node: Node, recorded_dtype: Any = None) -> Any:
        """A new array, or a Later, for a node that holds the tensor's name under `tag`."""
        adapter = self._adapters.of_node(tag, node, self._framework)
        if "view" not in node or node[tag] in self._slices:
            return self._allocated(adapter, node[tag], node, recorded_dtype)
        # Whether its base is loaded too is known only when the whole tree has been walked.
        place = functools.cache(
            lambda: self._view_or_allocated(adapter, node[tag], node, recorded_dtype)
        )
        self._unplaced.append(place)
        return Later(lambda: made.build() if type(made := place()) is Later else made)

    def new_plain(self, nodes: list[Any], positions: Iterable[int], values: list[Any]) -> list[int]:
        """As new(), for those of the nodes that only name a tensor, which most do. It puts the
        arrays in `values`, and returns the positions that are left. The load has no slices."""
        left, adapter = [], None
        for at in positions:
            node = nodes[at]
            if type(node) is not dict or len(node) != 1 or "tensor" not in node:
                left.append(at)
                continue
            try:
                adapter = adapter or self._adapters.of_node("tensor", node, self._framework)
                values[at] = self._allocated(adapter, node["tensor"], node, None)
            except UsageError:
                left.append(at)  # new() fails too, and its caller says where
        return left

    def _view_or_allocated(
        self, adapter: ArrayAdapter, name: str, node: Node, recorded_dtype: Any
    ) -> Any:
        view = node["view"]
        dtype, shape, holder = self._stored(view["of"])
        shape = adapter.array_shape(dtype, shape, None)
        order = _strides.effective(shape, _strides.from_record(view["of_strides"], shape, shape))
        if (bases := self._made.get((holder, None, adapter, None, order))) is not None:
            base = next(iter(bases.values()))
            dtype, shape, holder = self._stored(name)
            shape = adapter.array_shape(dtype, shape, None)
            strides = _strides.whole_numbers(view["strides"], len(shape))
            (offset,) = _strides.whole_numbers([view["offset"]], 1)
            array = adapter.view_of(base, offset, dtype, shape, strides)
            if array is not None:
                return adapter.finish(self._views.setdefault((holder, strides), array), node)
        return self._allocated(adapter, name, node, recorded_dtype)

    def makes_torch(self, tag: str) -> bool:
        return tag == "tensor" and self._framework in (None, "torch")

    def place_views(self) -> None:
        """After the walk, and before read()."""
        for place in self._unplaced:
            place()

    def stored_as(self, name: str) -> object:
        """Equal for tensors that are tied, or that are empty and alike."""
        found = self._reader.find(name)
        if found is None:
            return name
        return found[:2] if 0 in found[1] else found

    def _allocated(self, adapter: ArrayAdapter, name: str, node: Node, recorded_dtype: Any) -> Any:
        dtype, shape, holder, box = self._locate(name)
        strides = order = None
        if "strides" in node:
            whole, part = (
                adapter.array_shape(dtype, each, recorded_dtype)
                for each in (self._stored(name)[1], shape)
            )
            strides = _strides.from_record(node["strides"], whole, part)
            order = _strides.effective(part, strides)
        key = (holder, box, adapter, recorded_dtype, order)
        tied = self._made.get(key)
        if tied is None:
            array, memory, size, finish = adapter.allocate(
                dtype, shape, node, recorded_dtype, strides
            )
            tied = self._made[key] = {strides: array}
            if memory is not None:
                self._requests.append((name, memory, size, box))
            if finish is not None:
                self._finishers.append(finish)
        elif strides not in tied:  # they differ only for dimensions of length 1
            first = next(iter(tied.values()))
            tied[strides] = adapter.restrided(first, strides or _strides.row_major(first.shape))
        return adapter.finish(tied[strides], node)

    def describe(self, name: str, is_numpy: bool) -> StoredTensor:
        return StoredTensor(name, *self._stored(name)[:2], is_numpy)

    def _check_match(self, dtype: str, shape: Shape, given_dtype: str, given_shape: Shape) -> None:
        could_cast = given_shape == shape and _can_cast(dtype, given_dtype)
        if (given_dtype, given_shape) != (dtype, shape) and not (could_cast and self._may_cast):
            raise UsageError(
                f"it is {dtype} {list(shape)}, but its target is {given_dtype} {list(given_shape)}"
                + ("; cast=True converts it" if could_cast else "")
            )

    def make_like(self, name: str, template: Any, node: Node) -> Later:
        """A new JAX array with the template's dtype and sharding."""
        staged = jax_support().Template(template, node)
        self._fill(name, staged.host, None)
        return Later(functools.cache(staged.place))

    def fill(self, name: str, target: Any, recorded_dtype: Any = None) -> Any:
        if is_jax_template(target):
            self._adapters.of_array(target).target(target, "", None)  # which refuses
        self._changes_targets = True
        return self._fill(name, target, recorded_dtype)

    def _fill(self, name: str, target: Any, recorded_dtype: Any) -> Any:
        dtype, shape, holder, box = self._locate(name)
        if type(target) is Sharded:
            adapter, sharded = self._adapters.of_dtype(target.dtype), target
        else:
            adapter = self._adapters.of_array(target)
            pieces = adapter.pieces(target)
            if pieces is None:
                view = adapter.target(target, dtype, recorded_dtype)
                self._check_match(dtype, shape, view.dtype, tuple(view.shape))
                self._fill_box(_Wanted(name, dtype, box, adapter, target), holder, view)
                return target
            sharded = pieces
        if box is not None:
            raise UsageError("slices cannot name a tensor whose target is in pieces")
        whole = stored_shape(dtype, sharded.shape)
        # A rank with no piece must refuse what the others do.
        self._check_match(dtype, shape, adapter.target_dtype(sharded.dtype, dtype), whole)
        for offsets, local in sharded.pieces:
            view = adapter.target(local, dtype, None)
            self._check_match(dtype, shape, view.dtype, whole)
            self._fill_box(
                _Wanted(name, dtype, box_of(offsets, view), adapter, local), holder, view
            )
        if sharded is not target:
            self._finishers.append(lambda: adapter.note_filled(target))
        return target

    def _fill_box(self, wanted: _Wanted, holder: str, view: View) -> None:
        box = wanted.box
        earlier = self._filled.get(view.identity)
        if earlier is None or view.identity is None:
            self._filled[view.identity] = (holder, box)
            if view.dtype == wanted.dtype:
                self._request(wanted.name, view, box)
            elif (wanted.dtype, view.dtype) == ("BF16", "F32") and type(view.memory) is int:
                narrow = view._replace(
                    memory={"widen": view.memory}, size_bytes=view.size_bytes // 2
                )
                self._request(wanted.name, narrow, box)
            else:
                self._casts.append(wanted)
        elif earlier != (holder, box):
            raise UsageError(f"its target is tied to that of {earlier[0]!r}, but it was not")

    def _read_casts(self) -> None:
        """Through temporary arrays, of which the next few are read while one is converted."""
        hosts = Adapters()

        def allocate(first: int, end: int) -> tuple[list[tuple[_Wanted, Any]], list[Any]]:
            batch, requests = [], []
            for each in self._casts[first:end]:
                host, shape = hosts.of_tag(each.adapter.tag), tuple(each.target.shape)
                array, memory, size, _ = host.allocate(each.dtype, shape, {}, None)
                batch.append((each, array))
                requests.append((each.name, memory, size, each.box))
            return batch, requests

        sizes = [_native.byte_size(each.dtype, tuple(each.target.shape)) for each in self._casts]
        with contextlib.closing(read_in_batches(self._reader, sizes, allocate)) as batches:
            for batch in batches:
                for wanted, values in batch:
                    wanted.adapter.assign(wanted.target, values)

    def sizes_of(self, names: list[str]) -> list[int]:
        """The sizes of these tensors or of their slices. It refuses a slice of any other."""
        located = [self._locate(name) for name in names]
        self._check_slices_used()
        return [_native.byte_size(dtype, shape) for dtype, shape, _, _ in located]

    def untie(self) -> None:
        """Gives later tensors memory of their own, even if they are tied to earlier ones."""
        self._owners.append(self._made)
        self._made = {}

    def hand_over(self) -> list[Any]:
        """In place of read(): returns the requests, for a caller that has them read. That caller
        must then call finish()."""
        self._adapters.follow_caller()
        return self._requests

    def finish(self) -> None:
        for finish in self._finishers:
            finish()

    def _check_slices_used(self) -> None:
        if self._slices:
            raise UsageError(f"slices names {next(iter(self._slices))!r}, which is not loaded")

    def read(self) -> None:
        self._check_slices_used()
        self._adapters.follow_caller()
        try:
            with showing():
                self._reader.read(self._requests, self._changes_targets)
                if self._casts:
                    self._read_casts()
        except UsageError:
            self._finishers.clear()  # it was refused before any target was touched
            raise
        except Error as error:
            if not self._changes_targets:
                raise
            raise type(error)(f"{error}. The target is partly filled", error.faults) from None
        finally:
            self.finish()
