"""Where each loaded tensor goes: a new tensor, or one of the caller's. Nothing is read until every
tensor has been placed and checked."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from .. import _native
from .._arrays import numpy as _numpy
from .._arrays.dtensor import as_sharded
from .._arrays.placeholders import Placeholders
from .._arrays.sharded import Box, PerRank, Sharded, box_of, is_dtensor, stored_shape
from .._arrays.tensors import Shape, View, is_torch_tensor, torch_support
from .._errors import Error, UsageError
from .._results import StoredTensor

Slices = Mapping[str, slice | tuple[slice, ...]]


def is_tensor(value: object) -> bool:
    return isinstance(value, np.ndarray | Sharded) or is_torch_tensor(value)


def children(container: object) -> Iterator[tuple[Any, Any]]:
    if isinstance(container, Mapping):
        yield from container.items()
    elif isinstance(container, list | tuple):
        yield from enumerate(container)
    elif isinstance(container, PerRank) and container.has_value:
        yield None, container.value


def holds_tensor(value: object) -> bool:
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


def _check_match(dtype: str, shape: Shape, given_dtype: str, given_shape: Shape) -> None:
    if (given_dtype, given_shape) != (dtype, shape):
        raise UsageError(
            f"it is {dtype} {list(shape)}, but its target is {given_dtype} {list(given_shape)}"
        )


class Filler:
    def __init__(
        self,
        reader: _native.Reader,
        slices: Slices | None,
        map_location: Any,
        framework: str | None,
    ) -> None:
        self._reader = reader
        self._slices = dict(slices or {})
        self._map_location = map_location
        self._framework = framework
        self._requests: list[Any] = []
        self._finishers: list[Callable[[], object]] = []
        self._made: dict[object, Any] = {}
        self._filled: dict[object, tuple[str, Box | None]] = {}
        self._devices: dict[str, Any] = {}
        self._marks: dict[Any, Any] = {}
        self._owners: list[object] = []
        self._torch: Any = None
        self._placeholders = Placeholders()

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

    def new_array(self, name: str, saved_dtype: Any = None) -> Any:
        dtype, shape, holder, box = self._locate(name)
        key = (holder, box, saved_dtype)
        if key not in self._made:
            self._made[key] = _numpy.allocate(dtype, shape, saved_dtype)
            self._request(name, _numpy.target(self._made[key]), box)
        return self._made[key]

    def new_tensor(self, node: dict[str, Any]) -> Any:
        name = node["tensor"]
        if self._framework == "numpy":
            return self.new_array(name)
        torch = self._torch = self._torch or torch_support()
        dtype, shape, holder, box = self._locate(name)
        key = (holder, box)
        tensor = self._made.get(key)
        if tensor is None:
            saved_on = node.get("device", "cpu")
            if saved_on not in self._devices:
                self._devices[saved_on] = torch.choose_device(saved_on, self._map_location)
            tensor, memory, size = torch.allocate(
                dtype, shape, self._devices[saved_on], self._marks
            )
            self._made[key] = tensor
            if memory is not None:
                self._requests.append((name, memory, size, box))
        if len(node) == 1:
            return tensor
        needs_grad, is_parameter = "requires_grad" in node, "parameter" in node
        if is_parameter:
            tensor = torch.Parameter(tensor, needs_grad)
        elif needs_grad or "instance" in node:
            tensor = tensor.detach().requires_grad_(needs_grad)
        traits = (needs_grad, is_parameter, node.get("instance"))
        return self._made.setdefault((holder, box, *traits), tensor)

    def describe(self, name: str, is_array: bool) -> StoredTensor:
        return StoredTensor(name, *self._stored(name)[:2], is_array)

    def fill(self, name: str, target: Any, saved_dtype: Any = None) -> Any:
        dtype, shape, holder, box = self._locate(name)
        if type(target) is not Sharded and not is_dtensor(target):
            view = self._view(target, dtype, saved_dtype)
            _check_match(dtype, shape, view.dtype, tuple(view.shape))
            self._fill_box(name, holder, view, box)
            return target
        if box is not None:
            raise UsageError("slices cannot name a tensor whose target is in pieces")
        sharded = target if type(target) is Sharded else as_sharded(target)
        whole = stored_shape(dtype, sharded.shape)
        # A rank with no piece must refuse what the others do.
        is_torch = type(sharded.dtype).__module__ == "torch"
        given = torch_support().stored_dtype(sharded.dtype) if is_torch else dtype
        _check_match(dtype, shape, given, whole)
        for offsets, local in sharded.pieces:
            view = self._view(local, dtype, None)
            _check_match(dtype, shape, view.dtype, whole)
            self._fill_box(name, holder, view, box_of(offsets, view))
        if sharded is not target:
            self._finishers.append(lambda: torch_support().count_change(target))
        return target

    def _view(self, target: Any, dtype: str, saved_dtype: Any) -> View:
        if not isinstance(target, np.ndarray):
            view: View = torch_support().target(target, self._marks)
            if not view.size_bytes:
                self._placeholders.check(target)
            return view
        view = _numpy.target(target)
        as_bytes = _numpy.stored_dtype(target.dtype) is None
        if as_bytes and (saved_dtype is None or target.dtype != saved_dtype):
            raise UsageError(f"it was saved as {saved_dtype or dtype}, not as {target.dtype}")
        return view

    def _fill_box(self, name: str, holder: str, view: View, box: Box | None) -> None:
        earlier = self._filled.get(view.identity)
        if earlier is None or view.identity is None:
            self._filled[view.identity] = (holder, box)
            self._request(name, view, box)
        elif earlier != (holder, box):
            raise UsageError(f"its target is tied to that of {earlier[0]!r}, but it was not")

    def read(self) -> None:
        if self._slices:
            raise UsageError(f"slices names {next(iter(self._slices))!r}, which is not loaded")
        try:
            self._reader.read(self._requests)
        except UsageError:
            self._finishers.clear()  # it was refused before any target was touched
            raise
        except Error as error:
            if not self._filled:
                raise
            raise type(error)(f"{error}. The target is partly filled", error.faults) from None
        finally:
            for finish in self._finishers:
                finish()
