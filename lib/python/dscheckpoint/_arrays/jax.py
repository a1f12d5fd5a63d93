"""JAX arrays, which pass through NumPy's. Importing this module imports JAX."""

import functools
import math
from typing import Any

import jax
import numpy as np
from jax.extend.core.primitives import convert_element_type_p

from .._errors import UsageError, warn
from . import numpy as _numpy
from .adapter import Allocation, ArrayAdapter, Later, Node, Replica
from .sharded import Box, Sharded
from .strides import Strides
from .tensors import Shape, View, fresh_memory

_ALIGNMENT_BYTES = 64  # from which JAX uses host memory as it is, on a CPU


def _is_key(array: Any) -> bool:
    return bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))


def _is_representable(dtype: Any) -> bool:
    """Without jax_enable_x64, JAX would narrow 64-bit values in silence."""
    return bool(jax.dtypes.canonicalize_dtype(dtype) == dtype)


def _stored_dtype(dtype: Any) -> str:
    stored = _numpy.stored_dtype(dtype)
    if stored is None:
        raise UsageError(f"arrays of {dtype} are not supported; convert it to a wider dtype")
    return stored


def _data_of(array: Any) -> Any:
    if isinstance(array, jax.core.Tracer):
        raise UsageError("it is being traced; save outside of jax.jit")
    if array.is_deleted():
        raise UsageError("it has been deleted, or donated to a computation")
    data = jax.random.key_data(array) if _is_key(array) else array
    _stored_dtype(data.dtype)
    return data


def _box_of(index: tuple[slice, ...], shape: Shape) -> Box:
    """The data of a key has more dimensions than its index."""
    index += (slice(None),) * (len(shape) - len(index))
    ranges = [range(*part.indices(length)) for part, length in zip(index, shape, strict=True)]
    return tuple(each.start for each in ranges), tuple(map(len, ranges))


def _empty(shape: Shape, dtype: Any) -> Any:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT_BYTES, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT_BYTES)


def _with_traits(array: Any, node: Node) -> Any:
    if "key" in node:
        return jax.random.wrap_key_data(array, impl=node["key"])
    if "weak_type" in node:
        return convert_element_type_p.bind(
            array, new_dtype=array.dtype, weak_type=True, sharding=None
        )
    return array


def _sharding_of(template: Any) -> Any:
    """None if it is bound to no device."""
    sharding: Any = template.sharding if getattr(template, "committed", True) else None
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):  # from eval_shape
        mesh = jax.sharding.get_mesh()
        if mesh.empty and any(sharding.spec):
            raise UsageError("its target's mesh has no devices; load under jax.set_mesh()")
        return None if mesh.empty else sharding.update(mesh=mesh)
    return sharding


class Template:
    """An array or a ShapeDtypeStruct in `into`. Its values come to `host` first: each part that a
    device of this process needs, once."""

    def __init__(self, template: Any, node: Node) -> None:
        self._node, self._key_dtype = node, template.dtype if _is_key(template) else None
        self._sharding = _sharding_of(template)
        data = (
            template if self._key_dtype is None else jax.eval_shape(jax.random.key_data, template)
        )
        self._shape, self._dtype = tuple(data.shape), data.dtype
        _stored_dtype(self._dtype)
        if not _is_representable(self._dtype):
            raise UsageError(f"its target is {self._dtype}, which needs jax_enable_x64")
        if self._key_dtype is not None and "key" in node:
            saved = jax.random.key_dtype(node["key"])
            if saved != self._key_dtype:
                raise UsageError(f"it is a {saved}, but its target is a {self._key_dtype}")
        indexes = [()]
        if self._sharding is not None:
            try:
                indexes = self._sharding.addressable_devices_indices_map(template.shape).values()
            except ValueError as error:
                raise UsageError(f"its target's sharding does not fit it: {error}") from None
        boxes = {_box_of(index, self._shape) for index in indexes}
        self._parts = {box: _empty(box[1], self._dtype) for box in boxes}
        self.host = self._parts.get(_box_of((), self._shape))
        if self.host is None:
            pieces = [(start, part) for (start, _), part in self._parts.items()]
            self.host = Sharded(self._shape, pieces, dtype=self._dtype)

    def set_scalar(self, value: object) -> None:
        """A step count is a Python number until the first compiled step makes it an array."""
        if self._shape or type(value) not in (bool, int, float):
            raise UsageError("into has a tensor there, and the checkpoint has none to fill it with")
        with np.errstate(all="ignore"):
            converted = np.array(value).astype(self._dtype)
        if converted.item() != value and not jax.dtypes.issubdtype(self._dtype, np.floating):
            raise UsageError(f"it is {value}, which its target of {self._dtype} cannot hold")
        for part in self._parts.values():
            part[...] = converted

    def place(self) -> Any:
        if self._sharding is None:
            array = jax.device_put(self.host)
        else:
            array = jax.make_array_from_callback(
                self._shape,
                self._sharding,
                lambda index: self._parts[_box_of(index, self._shape)],
                self._dtype,
            )
        if self._key_dtype is not None:
            return jax.random.wrap_key_data(array, dtype=self._key_dtype)
        return array if "key" in self._node else _with_traits(array, self._node)


class JaxAdapter(ArrayAdapter):
    tag = "array"  # so that a process without JAX gets NumPy's

    def __init__(self) -> None:
        self._placed: dict[object, Later] = {}

    def source(self, array: Any) -> View:
        # On a CPU this is no copy, and JAX donates no buffer that NumPy refers to.
        return _numpy.source(np.asarray(_data_of(array).addressable_data(0)))

    def stored_dtype(self, dtype: Any) -> str:
        return _stored_dtype(dtype)

    def pieces(self, array: Any) -> Sharded | None:
        data = _data_of(array)
        if data.is_fully_replicated:
            processes = {device.process_index for device in data.sharding.device_set}
            is_local = data.is_fully_addressable and not hasattr(data.sharding, "mesh")
            if is_local or len(processes) == jax.process_count():
                return None
        shards = [shard for shard in data.addressable_shards if shard.replica_id == 0]
        for shard in shards:
            shard.data.copy_to_host_async()
        pieces = [(_box_of(each.index, data.shape)[0], np.asarray(each.data)) for each in shards]
        return Sharded(data.shape, pieces, dtype=data.dtype)

    def holders(self, array: Any, pieces: Sharded, replica: Replica, size: int) -> Replica:
        if replica is None and not array.is_fully_addressable:
            raise UsageError(
                "this process holds only a part of that array; save in every process with "
                "group=dscheckpoint.Group(), and outside any PerRank"
            )
        return replica if jax.process_count() == 1 else None

    def traits(self, array: Any, shared: bool) -> dict[str, Any]:
        if not _is_key(array):
            return {"jax": True, "weak_type": True} if array.weak_type else {"jax": True}
        name = jax.random.key_impl(array)
        if not isinstance(name, str):
            raise UsageError("its PRNG is not one of JAX's own; save jax.random.key_data() of it")
        return {"jax": True, "key": name}

    def allocate(
        self, stored: str, shape: Shape, node: Node, recorded: Any, strides: Strides | None = None
    ) -> Allocation:
        array = _empty(shape, _numpy.numpy_dtype(stored))
        return Allocation(array, fresh_memory(array.ctypes.data, array.nbytes), array.nbytes)

    def finish(self, array: Any, node: Node) -> Any:
        if not _is_representable(array.dtype):
            warn(f"arrays of {array.dtype} come back as NumPy's, as jax_enable_x64 is not set")
            return array
        place = functools.cache(lambda: _with_traits(jax.device_put(array), node))
        key = id(array), node.get("key"), "weak_type" in node
        return self._placed.setdefault(key, Later(place))

    def target(self, array: Any, stored: str, recorded: Any) -> View:
        raise UsageError("a JAX array cannot be filled in place; give it to load() in `into`")

    def assign(self, array: Any, values: Any) -> None:
        self.target(array, "", None)
