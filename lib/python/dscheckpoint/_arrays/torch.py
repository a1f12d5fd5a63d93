"""torch tensors. Importing this module imports torch."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from .._errors import UsageError, full_name
from . import cuda
from .adapter import Allocation, ArrayAdapter, Extent, Node, Replica
from .composite import Sparse, composite_codec, sparse_from_parts, sparse_parts
from .device import DeviceSink, DeviceSource, span_bytes, synchronize
from .device import is_single_threaded as is_single_threaded
from .dtensor import as_sharded
from .placeholders import Placeholders
from .sharded import Sharded, is_dtensor
from .strides import Strides, to_record
from .strides import is_dense as is_dense_layout
from .tensors import Shape, View, fresh_memory, repeated

__all__ = ["composite_codec"]

_NAMES = {
    "BOOL": "bool",
    "F4": "float4_e2m1fn_x2",
    "U8": "uint8",
    "I8": "int8",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "I16": "int16",
    "U16": "uint16",
    "F16": "float16",
    "BF16": "bfloat16",
    "I32": "int32",
    "U32": "uint32",
    "F32": "float32",
    "I64": "int64",
    "U64": "uint64",
    "F64": "float64",
    "C32": "complex32",
    "C64": "complex64",
    "C128": "complex128",
}
_DTYPES = {stored: getattr(torch, name) for stored, name in _NAMES.items() if hasattr(torch, name)}
_STORED = {dtype: stored for stored, dtype in _DTYPES.items()}
_ALL_DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}

Tensor = torch.Tensor
Parameter = torch.nn.Parameter


def stored_dtype(dtype: Any) -> str:
    if dtype not in _STORED:
        raise UsageError(f"tensors of {dtype} are not supported; view it as uint8")
    return _STORED[dtype]


def torch_dtype(stored: str) -> Any:
    if stored not in _DTYPES:
        raise UsageError(f"this torch has no dtype for {stored}")
    return _DTYPES[stored]


def _describe(tensor: Any) -> tuple[str, Shape]:
    if type(tensor) is not Tensor and type(tensor) is not Parameter:
        is_lazy = torch.nn.parameter.is_lazy(tensor)
        advice = "run the lazy module once first" if is_lazy else "convert or register that class"
        raise UsageError(f"it is a {full_name(type(tensor))}; {advice}")
    dtype = _STORED.get(tensor.dtype) or stored_dtype(tensor.dtype)
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise UsageError("it is sparse or nested, and only a dense tensor will do here")
    shape = tensor.shape
    if dtype != "F4":
        return dtype, shape
    # torch counts pairs of these elements, where the format counts each.
    if not shape:
        raise UsageError(f"a scalar of {tensor.dtype} is not supported; give it a dimension")
    return dtype, (*shape[:-1], shape[-1] * 2)


def is_dense(value: Any) -> bool:
    plain = type(value) is Tensor or type(value) is Parameter
    return plain and value.layout is torch.strided and not value.is_nested


def _checked_storage(tensor: Any, address: int, reach_bytes: int) -> Any:
    # Sharded training frees and shrinks the storage under its tensors.
    storage = tensor.untyped_storage()
    if not address or address + reach_bytes > storage.data_ptr() + storage.nbytes():
        raise UsageError("its storage has been freed or shrunk")
    return storage


def _addressed_view(tensor: Any, dtype: str, shape: Shape) -> View:
    address = tensor.data_ptr()
    size = tensor.nbytes
    if not size:
        return View(dtype, shape, 0, 0, tensor, None)
    if tensor.is_contiguous():
        storage = _checked_storage(tensor, address, size)
        identity: Any = (address, dtype, shape, None)
        return View(dtype, shape, size, address, storage, identity, None, None, storage._cdata)
    width, span = tensor.element_size(), span_bytes(tensor)
    strides = tuple(step * width for step in tensor.stride())
    memory = (address, width, tensor.shape, strides)
    storage = _checked_storage(tensor, address, span)
    identity = (address, dtype, shape, strides)
    repeats = repeated(size, span)
    return View(dtype, shape, size, memory, storage, identity, None, repeats, storage._cdata)


def _device_view(tensor: Any, dtype: str, shape: Shape, memory: Any) -> View:
    if tensor.is_meta:
        raise UsageError("it is on the meta device, and has no data")
    repeats = shared = None
    if tensor.nbytes:
        span = span_bytes(tensor)
        storage = _checked_storage(tensor, tensor.data_ptr(), span)
        shared = None if _is_lazy(tensor) else storage._cdata
        repeats = repeated(tensor.nbytes, span)
    place = (tensor.device, tensor.data_ptr(), tensor.stride(), tensor.is_conj(), tensor.is_neg())
    identity = (place, dtype, shape) if tensor.nbytes else None
    return View(dtype, shape, tensor.nbytes, memory, memory, identity, None, repeats, shared)


def _is_lazy(tensor: Any) -> bool:
    """Whether its values are not those in its memory."""
    return bool(tensor.is_conj() or tensor.is_neg())


class _Devices:
    """Makes the views of one save or load, and orders their copies after the caller's work."""

    def __init__(self) -> None:
        self._gpus = cuda.Gpus()
        self._others: set[Any] = set()

    def _on_gpu(self, gpu: int, tensor: Any, dtype: str, shape: Shape) -> View:
        view = _addressed_view(tensor, dtype, shape)
        return view._replace(memory=(self._gpus.transfers(gpu), view.memory))

    def _by_callback(self, tensor: Any, dtype: str, shape: Shape, memory: Any) -> View:
        view = _device_view(tensor, dtype, shape, memory)
        self._others.add(tensor.device)
        return view

    def source(self, tensor: Any) -> View:
        dtype, shape = _describe(tensor)
        gpu = cuda.gpu_of(tensor)
        if gpu is None and not tensor.is_cpu:
            return self._by_callback(tensor, dtype, shape, DeviceSource(tensor))
        if _is_lazy(tensor):
            _addressed_view(tensor, dtype, shape)  # torch would read freed storage, or terabytes
            tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
        elif gpu is not None:
            return self._on_gpu(gpu, tensor, dtype, shape)
        return _addressed_view(tensor, dtype, shape)

    def target(self, tensor: Any) -> View:
        dtype, shape = _describe(tensor)
        if tensor.numel() and any(
            step == 0 and n > 1 for step, n in zip(tensor.stride(), tensor.shape, strict=True)
        ):
            raise UsageError("the target is broadcast, so its elements share memory")
        gpu = cuda.gpu_of(tensor)
        if gpu is not None and _is_lazy(tensor):
            return _through_host(tensor, _device_view(tensor, dtype, shape, None))
        if gpu is not None:
            view = self._on_gpu(gpu, tensor, dtype, shape)
        elif tensor.is_cpu and not _is_lazy(tensor):
            view = _addressed_view(tensor, dtype, shape)
        else:
            view = self._by_callback(tensor, dtype, shape, DeviceSink(tensor))
        return view._replace(finish=lambda: count_change(tensor))

    def follow_caller(self) -> None:
        self._gpus.follow_caller()
        for device in self._others:
            synchronize(device)


def _through_host(tensor: Any, view: View) -> View:
    """The copy starts with the tensor's values, as a load that fails fills only a part of it."""
    host = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return view._replace(memory=host.data_ptr(), owner=host, finish=lambda: _assign(tensor, host))


def _assign(tensor: Any, values: Any) -> None:
    with torch.no_grad():
        tensor.copy_(values)


def count_change(tensor: Any) -> None:
    """Autograd must learn of it, as it would from copy_()."""
    if not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)


def choose_device(saved: str, map_location: Any) -> Any:
    if isinstance(map_location, Mapping):
        map_location = {str(key): value for key, value in map_location.items()}.get(saved)
    elif callable(map_location):  # as torch.load takes; only the device of its answer counts
        map_location = getattr(map_location(torch.UntypedStorage(0), saved), "device", None)
    try:
        device = torch.device(saved if map_location is None else map_location)
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise UsageError(
            f"it was saved on {saved}, and cannot be placed ({error}); try map_location='cpu'"
        ) from None
    return device


class TorchAdapter(ArrayAdapter):
    tag = "tensor"
    can_overlap = True

    def __init__(self, map_location: Any = None) -> None:
        self._map_location = map_location
        self._views = _Devices()
        self._placeholders = Placeholders()
        self._devices: dict[str, Any] = {}
        self._variants: dict[object, Any] = {}

    def source(self, array: Any) -> View:
        return self._views.source(array)

    def stored_dtype(self, dtype: Any) -> str:
        return stored_dtype(dtype)

    def composite(self, array: Any) -> Any:
        return None if array.layout is torch.strided else Sparse.of(array)

    def pieces(self, array: Any) -> Sharded | None:
        return as_sharded(array) if type(array) is not Tensor and is_dtensor(array) else None

    def holders(self, array: Any, pieces: Sharded, replica: Replica, size: int) -> Replica:
        if replica is not None:
            # Ranks outside a smaller mesh may hold the same pieces.
            is_alone = pieces.replica == (0, 1) and array.device_mesh.size() >= size
            return None if is_alone else pieces.replica
        if sum(local.numel() for _, local in pieces.pieces) != array.numel():
            raise UsageError(
                "this rank holds only a part of that DTensor; save on every rank with "
                "group=dscheckpoint.Group(), and outside any PerRank"
            )
        return None

    def strides(self, array: Any) -> Strides | None:
        return to_record(array.shape, array.stride())

    def extent(self, array: Any) -> Extent:
        start, strides = array.data_ptr(), array.stride()
        dense = is_dense_layout(array.shape, strides)
        return Extent(start, start + span_bytes(array), strides, dense)

    def attributes(self, array: Any) -> dict[str, Any]:
        own = array.__dict__
        # Those of a ZeRO-3 parameter tie it to this process's DeepSpeed engine.
        return dict(own) if own and not hasattr(array, "ds_id") else {}

    def traits(self, array: Any, shared: bool) -> dict[str, Any]:
        traits: dict[str, Any] = {}
        if not array.is_cpu:
            # Each rank has a device of its own.
            traits["device"] = array.device.type if shared else str(array.device)
        if array.requires_grad:
            traits["requires_grad"] = True
        if type(array) is not Tensor and isinstance(array, Parameter):
            traits["parameter"] = True
        return traits

    def check_empty(self, array: Any) -> bool:
        self._placeholders.check(array)
        return self._placeholders.may_be_copy(array)

    def array_shape(self, stored: str, shape: Shape, recorded: Any) -> Shape:
        if stored != "F4":
            return shape
        if shape[-1] % 2:
            raise UsageError("torch holds F4 in pairs, so the last dimension must be even")
        return (*shape[:-1], shape[-1] // 2)

    def allocate(
        self, stored: str, shape: Shape, node: Node, recorded: Any, strides: Strides | None = None
    ) -> Allocation:
        saved_on = node.get("device", "cpu")
        if saved_on not in self._devices:
            self._devices[saved_on] = choose_device(saved_on, self._map_location)
        dtype, device = torch_dtype(stored), self._devices[saved_on]
        own_shape = self.array_shape(stored, shape, recorded)
        if strides is None:
            tensor = torch.empty(own_shape, dtype=dtype, device=device)
        else:
            tensor = torch.empty_strided(own_shape, strides, dtype=dtype, device=device)
        size = tensor.nbytes
        if not tensor.is_cpu:
            memory = None if tensor.is_meta else self._views.target(tensor).memory
            return Allocation(tensor, memory, size)
        memory = (
            tensor.data_ptr() if strides is None else _addressed_view(tensor, stored, shape).memory
        )
        return Allocation(tensor, fresh_memory(memory, size), size)

    def restrided(self, array: Any, strides: Strides) -> Any:
        return array.as_strided(array.shape, strides)

    def view_of(
        self, base: Any, offset_bytes: int, stored: str, shape: Shape, strides: Strides
    ) -> Any:
        view = torch.empty(0, dtype=torch_dtype(stored), device=base.device)
        start, rest = divmod(offset_bytes, view.element_size())
        reach = sum(step * (n - 1) for step, n in zip(strides, shape, strict=True)) + 1
        if rest or 0 in shape or (start + reach) * view.element_size() > base.nbytes:
            raise ValueError("a view reaches outside the tensor that it is a view of")
        return view.set_(base.untyped_storage(), start, shape, strides)

    def finish(self, array: Any, node: Node) -> Any:
        if len(node) == 1:
            return array
        needs_grad, is_parameter = "requires_grad" in node, "parameter" in node
        key = (id(array), needs_grad, is_parameter, node.get("instance"))
        if is_parameter:
            array = Parameter(array, needs_grad)
        elif needs_grad or "instance" in node:
            array = array.detach().requires_grad_(needs_grad)
        return self._variants.setdefault(key, array)

    def target(self, array: Any, stored: str, recorded: Any) -> View:
        view = self._views.target(array)
        if not view.size_bytes:
            self._placeholders.check(array)
        return view

    def target_dtype(self, dtype: Any, stored: str) -> str:
        return stored_dtype(dtype)

    def assign(self, array: Any, values: Any) -> None:
        _assign(array, values)

    def follow_caller(self) -> None:
        self._views.follow_caller()

    def note_filled(self, array: Any) -> None:
        count_change(array)


def _generator(parts: Any) -> Any:
    generator = torch.Generator(parts[0])
    generator.set_state(torch.frombuffer(bytearray(parts[1]), dtype=torch.uint8))
    return generator


def _generator_parts(generator: Any) -> Any:
    return str(generator.device), bytes(generator.get_state().tolist())


# torch's own classes, by their registered names, each with its encode and decode.
CLASSES: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "torch.dtype": (torch.dtype, str, _ALL_DTYPES.__getitem__),
    "torch.device": (torch.device, str, torch.device),
    "torch.Size": (torch.Size, list, torch.Size),
    "torch.Generator": (torch.Generator, _generator_parts, _generator),
    "torch.sparse": (Sparse, sparse_parts, sparse_from_parts),
    "torch.version": (torch.torch_version.TorchVersion, str, torch.torch_version.TorchVersion),
}
