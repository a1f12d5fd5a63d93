"""torch tensors. Importing this module imports torch, and registers torch's own classes."""

from collections.abc import Mapping
from typing import Any

import torch

from .._errors import UsageError
from .._state.registry import full_name, register
from .device import DeviceSink, DeviceSource, StreamMarks, span_bytes
from .tensors import Shape, View, repeated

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
_LARGE_BYTES = 64 << 10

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
        raise UsageError("sparse and nested tensors are not supported; save their parts")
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


def _host_view(tensor: Any, dtype: str, shape: Shape) -> View:
    address = tensor.data_ptr()
    size = tensor.nbytes
    if not size:
        return View(dtype, shape, 0, 0, tensor, None)
    if tensor.is_contiguous():
        storage = _checked_storage(tensor, address, size)
        return View(dtype, shape, size, address, storage, (address, dtype, shape, None))
    width, span = tensor.element_size(), span_bytes(tensor)
    strides = tuple(step * width for step in tensor.stride())
    memory = (address, width, tensor.shape, strides)
    storage = _checked_storage(tensor, address, span)
    identity = (address, dtype, shape, strides)
    return View(dtype, shape, size, memory, storage, identity, None, repeated(size, span))


def _device_view(tensor: Any, dtype: str, shape: Shape, memory: Any) -> View:
    if tensor.is_meta:
        raise UsageError("it is on the meta device, and has no data")
    repeats = None
    if tensor.nbytes:
        span = span_bytes(tensor)
        _checked_storage(tensor, tensor.data_ptr(), span)
        repeats = repeated(tensor.nbytes, span)
    place = (tensor.device, tensor.data_ptr(), tensor.stride(), tensor.is_conj(), tensor.is_neg())
    identity = (place, dtype, shape) if tensor.nbytes else None
    return View(dtype, shape, tensor.nbytes, memory, memory, identity, None, repeats)


def source(tensor: Any, marks: StreamMarks) -> View:
    dtype, shape = _describe(tensor)
    if not tensor.is_cpu:
        return _device_view(tensor, dtype, shape, DeviceSource(tensor, marks))
    if tensor.is_conj() or tensor.is_neg():
        _host_view(tensor, dtype, shape)  # torch would read freed storage, or copy terabytes
        tensor = tensor.detach().resolve_conj().resolve_neg()
    return _host_view(tensor, dtype, shape)


def target(tensor: Any, marks: StreamMarks) -> View:
    """For a tensor that the caller gave."""
    dtype, shape = _describe(tensor)
    if tensor.numel() and any(
        step == 0 and n > 1 for step, n in zip(tensor.stride(), tensor.shape, strict=True)
    ):
        raise UsageError("the target is broadcast, so its elements share memory")
    if tensor.is_cpu and not tensor.is_conj() and not tensor.is_neg():
        view = _host_view(tensor, dtype, shape)
    else:
        view = _device_view(tensor, dtype, shape, DeviceSink(tensor, marks))
    return view._replace(finish=lambda: count_change(tensor))


def count_change(tensor: Any) -> None:
    """Autograd must learn of it, as it would from copy_()."""
    if not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)


def allocate(stored: str, shape: Shape, device: Any, marks: StreamMarks) -> tuple[Any, Any, int]:
    """Returns a new tensor, its memory as the library takes it, and its size."""
    dtype = torch_dtype(stored)
    if stored == "F4":
        if shape[-1] % 2:
            raise UsageError("torch holds F4 in pairs, so the last dimension must be even")
        shape = (*shape[:-1], shape[-1] // 2)
    tensor = torch.empty(shape, dtype=dtype, device=device)
    size = tensor.nbytes
    if not tensor.is_cpu:
        marks.pop(tensor.device, None)  # the allocator may hand out memory that is still in use
        return tensor, None if tensor.is_meta else DeviceSink(tensor, marks), size
    return tensor, [tensor.data_ptr()] if size >= _LARGE_BYTES else tensor.data_ptr(), size


def choose_device(saved: str, map_location: Any) -> Any:
    if isinstance(map_location, Mapping):
        map_location = {str(key): value for key, value in map_location.items()}.get(saved)
    try:
        device = torch.device(saved if map_location is None else map_location)
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise UsageError(
            f"it was saved on {saved}, and cannot be placed ({error}); try map_location='cpu'"
        ) from None
    return device


def _generator(parts: Any) -> Any:
    generator = torch.Generator(parts[0])
    generator.set_state(torch.frombuffer(bytearray(parts[1]), dtype=torch.uint8))
    return generator


register(torch.dtype, "torch.dtype", encode=str, decode=_ALL_DTYPES.__getitem__)
register(torch.device, "torch.device", encode=str, decode=torch.device)
register(torch.Size, "torch.Size", encode=list, decode=torch.Size)
register(
    torch.Generator,
    "torch.Generator",
    encode=lambda value: (str(value.device), bytes(value.get_state().tolist())),
    decode=_generator,
)
register(
    torch.torch_version.TorchVersion,
    "torch.version",
    encode=str,
    decode=torch.torch_version.TorchVersion,
)
