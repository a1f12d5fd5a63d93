"""Tensors that only torch can copy, such as those of XPU, MPS and ROCm devices. The library calls
these objects from its workers.

Nothing is allocated on the device. A tensor that is not contiguous has the span of memory under it
copied to the host, for as long as it is being moved.
"""

import contextlib
import ctypes
import threading
from typing import Any

import torch

# torch's MPS backend has one command buffer for all threads, and can abort if two use it at once.
_SINGLE_THREADED = {"mps"}
_turn = threading.Lock()


def is_single_threaded(device: Any) -> bool:
    """Whether only one thread at a time may call torch for this device."""
    return device.type in _SINGLE_THREADED


def _turn_on(device: Any) -> contextlib.AbstractContextManager[object]:
    return _turn if is_single_threaded(device) else contextlib.nullcontext()


def span_bytes(tensor: Any) -> int:
    """The size of the memory from a tensor's first element to its last."""
    last = sum(step * (n - 1) for step, n in zip(tensor.stride(), tensor.shape, strict=True))
    return int((last + 1) * tensor.element_size())


def synchronize(device: Any) -> None:
    """The workers' copies do not run on the caller's stream."""
    if device.type != "cpu":
        with _turn_on(device):
            torch.accelerator.synchronize(device)


def _tensor_at(address: int, size: int) -> Any:
    return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)


class _DeviceMemory:
    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor.detach()
        self._plain = tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
        self._lock = threading.Lock()
        self._host: Any = None
        self._moved_bytes = 0

    def _span(self) -> Any:
        """The bytes from the tensor's first element to its last, still on the device."""
        tensor = self._tensor
        span = torch.empty(0, dtype=torch.uint8, device=tensor.device)
        start = tensor.storage_offset() * tensor.element_size()
        return span.set_(tensor.untyped_storage(), start, (span_bytes(tensor),), (1,))

    def _laid_over(self, host_span: Any) -> Any:
        """A view of a host copy of the span that reads as the tensor does."""
        tensor = self._tensor
        view = host_span.view(tensor.dtype).as_strided(tensor.shape, tensor.stride())
        view = torch._neg_view(view) if tensor.is_neg() else view
        return view.conj() if tensor.is_conj() else view

    def _count_moved(self, size: int) -> bool:
        self._moved_bytes += size
        return bool(self._moved_bytes % self._tensor.nbytes == 0)


class DeviceSource(_DeviceMemory):
    def __call__(self, offset: int, address: int, size: int) -> None:
        with _turn_on(self._tensor.device), torch.inference_mode():
            if self._plain:
                _tensor_at(address, size).copy_(self._span()[offset : offset + size])
                return
            with self._lock:
                if self._host is None:
                    view = self._laid_over(self._span().cpu())
                    self._host = view.resolve_conj().resolve_neg().contiguous()
                ctypes.memmove(address, self._host.data_ptr() + offset, size)
                if self._count_moved(size):
                    self._host = None


class DeviceSink(_DeviceMemory):
    # Views may interleave in one span, which is read, changed and written back.
    _span_lock = threading.Lock()

    def __call__(self, offset: int, address: int, size: int) -> None:
        with _turn_on(self._tensor.device), torch.inference_mode():
            if self._plain:
                with self._span_lock:
                    self._span()[offset : offset + size].copy_(_tensor_at(address, size))
                return
            with self._lock:
                if self._host is None:
                    tensor = self._tensor
                    self._host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
                ctypes.memmove(self._host.data_ptr() + offset, address, size)
                if self._count_moved(size):
                    self._write_back()

    def _write_back(self) -> None:
        with self._span_lock:
            span = self._span()
            host_span = span.cpu()
            self._laid_over(host_span).copy_(self._host)
            span.copy_(host_span)
        self._host = None
