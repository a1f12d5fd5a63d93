"""Moving tensors between a device and the library's buffers, which calls this from its workers.

A contiguous tensor passes through one small pinned buffer per worker, on a side stream that waits
for what the caller's stream had queued. Nothing is allocated on the device. A tensor that is not
contiguous has the span of memory under it copied to the host, for as long as it is being moved.
"""

import contextlib
import ctypes
import queue
import threading
from collections.abc import Iterator
from typing import Any

import torch

_STAGE_BYTES = 1 << 20

# For each CUDA device that one call touches: a stream ordered after the caller's.
StreamMarks = dict[Any, Any]

_idle_stages: dict[bool, "queue.SimpleQueue[Any]"] = {
    pinned: queue.SimpleQueue() for pinned in (False, True)
}


def span_bytes(tensor: Any) -> int:
    """The size of the memory from a tensor's first element to its last."""
    last = sum(step * (n - 1) for step, n in zip(tensor.stride(), tensor.shape, strict=True))
    return int((last + 1) * tensor.element_size())


def _side_stream(tensor: Any, marks: StreamMarks) -> Any:
    if not tensor.is_cuda:
        return None
    if tensor.device not in marks:
        marks[tensor.device] = torch.cuda.Stream(tensor.device)
        marks[tensor.device].wait_stream(torch.cuda.current_stream(tensor.device))
    return marks[tensor.device]


class _DeviceMemory:
    def __init__(self, tensor: Any, marks: StreamMarks) -> None:
        self._tensor = tensor.detach()
        self._stream = _side_stream(tensor, marks)
        self._plain = tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
        self._lock = threading.Lock()
        self._host: Any = None
        self._moved_bytes = 0

    @contextlib.contextmanager
    def _on_stream(self) -> Iterator[None]:
        stream = torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext()
        with stream, torch.inference_mode():
            yield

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

    def _stages(self, offset: int, address: int, size: int) -> Iterator[tuple[Any, Any, int]]:
        """Yields (a part of the tensor's bytes, a staging buffer of that size, its address)."""
        idle = _idle_stages[self._tensor.is_cuda]
        try:
            stage = idle.get_nowait()
        except queue.Empty:
            stage = torch.empty(
                _STAGE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=self._tensor.is_cuda
            )
        span = self._span()
        for done in range(0, size, _STAGE_BYTES):
            count = min(_STAGE_BYTES, size - done)
            yield span[offset + done : offset + done + count], stage[:count], address + done
        idle.put(stage)

    def _count_moved(self, size: int) -> bool:
        self._moved_bytes += size
        return bool(self._moved_bytes % self._tensor.nbytes == 0)


class DeviceSource(_DeviceMemory):
    def __call__(self, offset: int, address: int, size: int) -> None:
        with self._on_stream():
            if self._plain:
                for part, stage, place in self._stages(offset, address, size):
                    stage.copy_(part)  # it returns when the bytes have arrived
                    ctypes.memmove(place, stage.data_ptr(), stage.numel())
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
        with self._on_stream():
            if self._plain:
                for part, stage, place in self._stages(offset, address, size):
                    ctypes.memmove(stage.data_ptr(), place, stage.numel())
                    with self._span_lock:
                        part.copy_(stage)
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
