"""The memory of dscheckpoint.aio: locked tensors, and any tensor as one range of host bytes."""

import ctypes
import os
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from . import _native
from ._arrays import numpy as _numpy
from ._arrays.libraries import torch_support
from ._arrays.tensors import is_torch_tensor
from ._errors import UsageError, warn
from ._options import whole

# By address, for all handles: DeepSpeed gives one handle's tensors to another. Each tensor and view
# keeps its buffer alive, so none can outlast its memory.
_locked: "weakref.WeakValueDictionary[int, _native.Buffer]" = weakref.WeakValueDictionary()


class HostBytes(NamedTuple):
    address: int
    size_bytes: int
    owner: Any
    finish: Callable[[], object] | None  # to call after a read

    def locked_buffer(self) -> _native.Buffer | None:
        """The buffer that starts with these bytes, which the engine then need not copy."""
        return _locked.get(self.address)


def _of_tensor(tensor: Any, writable: bool) -> HostBytes:
    adapter = torch_support().TorchAdapter()
    view = adapter.target(tensor, "", None) if writable else adapter.source(tensor)
    if isinstance(view.memory, int):
        return HostBytes(view.memory, view.size_bytes, view.owner, view.finish)
    plain = tensor.detach()
    staged = plain.new_empty(plain.shape, device="cpu")
    if not writable:
        staged.copy_(plain)
    return HostBytes(staged.data_ptr(), staged.nbytes, staged, lambda: plain.copy_(staged))


def _of_array(array: Any, writable: bool) -> HostBytes:
    if array.dtype.hasobject:
        raise UsageError("the buffer holds Python objects")
    if writable:
        _numpy.target(array)  # refuses what cannot be filled
    if array.flags.c_contiguous:
        return HostBytes(array.ctypes.data, array.nbytes, array, None)
    staged = np.empty(array.shape, array.dtype) if writable else array.copy(order="C")
    return HostBytes(staged.ctypes.data, staged.nbytes, staged, lambda: np.copyto(array, staged))


def host_bytes(buffer: Any, writable: bool) -> HostBytes:
    """Strided and device tensors pass through a contiguous copy."""
    if is_torch_tensor(buffer):
        return _of_tensor(buffer, writable)
    if not isinstance(buffer, np.ndarray):
        try:
            buffer = np.asarray(memoryview(buffer))
        except TypeError:
            kind = type(buffer).__name__
            raise UsageError(f"the buffer is a {kind}; give a tensor, an array or bytes") from None
    return _of_array(buffer, writable)


def new_locked(count: int, example: Any) -> Any:
    count = whole("num_elem", count, bits=48)
    is_torch = is_torch_tensor(example)
    if not is_torch and (not isinstance(example, np.ndarray) or example.dtype.hasobject):
        raise UsageError("the example must be a tensor or an array of plain values")
    width = example.element_size() if is_torch else example.itemsize
    size = max(count, 1) * width
    buffer = _native.Buffer(size)
    if code := buffer.lock():
        reason = os.strerror(code) if os.name == "posix" else f"error {code}"
        warn(f"memory cannot be locked ({reason}), so it may be swapped out; raise the limit")
    memory: Any = (ctypes.c_ubyte * size).from_address(buffer.address())
    memory.owner = _locked[buffer.address()] = buffer
    if is_torch:
        import torch

        return torch.frombuffer(memory, dtype=example.dtype)[:count]
    return np.frombuffer(memory, example.dtype)[:count]


def _start_of_storage(buffer: Any) -> int:
    if is_torch_tensor(buffer):
        return int(buffer.untyped_storage().data_ptr()) if buffer.is_cpu else 0
    while isinstance(getattr(buffer, "base", None), np.ndarray):
        buffer = buffer.base
    if not isinstance(buffer, np.ndarray):
        return 0
    return _start_of_storage(buffer.base) if is_torch_tensor(buffer.base) else buffer.ctypes.data


def is_locked(buffer: Any) -> bool:
    return _start_of_storage(buffer) in _locked


def free_locked(buffer: Any) -> bool:
    return _locked.pop(_start_of_storage(buffer), None) is not None
