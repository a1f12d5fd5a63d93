"""DeepSpeed's aio_handle on our engine, for any size and alignment. Every failure raises.

These are plain files with no checksums. The module stands in for `AsyncIOBuilder().load()`, needs
no compiler, and imports neither DeepSpeed nor torch.
"""

import ctypes
import os
import sys
import threading
import weakref
from collections import deque
from typing import Any

from . import _buffers, _native
from ._arrays.tensors import is_torch_tensor
from ._errors import Error, UsageError
from ._options import IoOptions, PathLike, io_options, whole
from ._results import Statistics

__all__ = ["aio_handle", "aio_read", "aio_write", "deepspeed_memcpy"]

_PAGE_BYTES = 4096
_MOST_BLOCK_BYTES = 64 << 20
_MOST_IN_FLIGHT = 4096
_MOST_OPEN = 64  # operations; each has two file descriptors


def _engine_settings(
    block_size: int | None = None,
    queue_depth: int | None = None,
    single_submit: bool = False,
    overlap_events: bool = True,
    intra_op_parallelism: int | None = None,
) -> IoOptions:
    """DeepSpeed's settings as ours. Those left out are the engine's to choose."""
    block = 1 << 20 if block_size is None else whole("block_size", block_size, least=1)
    threads = depth = 0
    if intra_op_parallelism is not None:
        threads = whole("intra_op_parallelism", intra_op_parallelism, least=1)
    if queue_depth is not None:  # DeepSpeed's is for each thread, and ours for all
        depth = whole("queue_depth", queue_depth, least=1) * max(threads, 1)
    return IoOptions(
        block_size=min(-(-block // _PAGE_BYTES) * _PAGE_BYTES, _MOST_BLOCK_BYTES),
        queue_depth=min(depth, _MOST_IN_FLIGHT),
        threads=threads,
        batch_submit=not single_submit,
        overlap=overlap_events,
    )


def _path_of_descriptor(descriptor: int) -> str:
    if sys.platform != "linux":
        raise UsageError("writing to a file descriptor needs Linux; give the file's name")
    import fcntl

    try:
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    except (OSError, ValueError, OverflowError):
        raise UsageError(f"the file descriptor {descriptor} is not open") from None
    if flags & os.O_ACCMODE == os.O_RDONLY:
        raise UsageError(f"the file descriptor {descriptor} is not open for writing")
    return f"/proc/self/fd/{descriptor}"


class _Operation:
    def __init__(
        self, engine: _native.Engine, buffer: Any, path: Any, offset: int, writing: bool
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise UsageError(f"the file name is a {type(path).__name__}")
        offset = whole("file_offset", offset)
        host = _buffers.host_bytes(buffer, writable=not writing)
        self._after = None if writing else host.finish
        self._transfer = _native.Transfer(
            engine, path, writing, offset, host.address, host.size_bytes, host.locked_buffer(), host
        )

    def finish(self, durable: bool, validate: bool) -> None:
        self._transfer.finish(durable, validate)
        if self._after is not None:
            self._after()


class _Backlog:
    """The operations that no wait() has reported yet."""

    def __init__(self, durable: bool) -> None:
        self.durable = durable
        self.process = os.getpid()
        self._running: deque[tuple[_Operation, bool]] = deque()
        self._finished = 0
        self._failures: list[Error] = []

    def add(self, operation: _Operation, validate: bool) -> None:
        self._running.append((operation, validate))

    def shrink_to(self, count: int) -> None:
        while len(running := self._running.copy()) > count:
            oldest = running[0]  # it stays there if Ctrl-C comes
            failures = []
            try:
                oldest[0].finish(self.durable, validate=oldest[1])
            except Error as error:
                failures.append(error)
            try:
                self._running.remove(oldest)
            except ValueError:
                continue  # a signal handler has waited meanwhile, and was told
            self._failures += failures
            self._finished += 1

    def report(self) -> int:
        self.shrink_to(0)
        count, failures = self._finished, self._failures
        self._finished, self._failures = 0, []
        if len(failures) > 1:
            message = f"{len(failures)} of {count} operations failed. The first: {failures[0]}"
            raise type(failures[0])(message, [each for error in failures for each in error.faults])
        if failures:
            raise failures[0]
        return count

    def abandon(self) -> None:
        if self.process != os.getpid():
            return
        try:
            self.report()
        except Error as error:
            _native.fail_at_exit()
            print(f"dscheckpoint: nobody waited for this failure: {error}", file=sys.stderr)


class aio_handle:
    """Reads and writes whole buffers: torch tensors, NumPy arrays, or anything with bytes.

    A write creates its file and never truncates it. It is synced before it counts as done, unless
    `durable` is false, as suits scratch files. `validate` reads the bytes again and compares them.
    Threads may share a handle; a forked child needs its own.
    """

    def __init__(
        self,
        block_size: int = 1 << 20,
        queue_depth: int = 128,
        single_submit: bool = False,
        overlap_events: bool = False,
        intra_op_parallelism: int = 1,
        *,
        durable: bool = True,
    ) -> None:
        self._block_size = block_size
        self._queue_depth = queue_depth
        self._single_submit = bool(single_submit)
        self._overlap_events = bool(overlap_events)
        self._threads = intra_op_parallelism
        settings = _engine_settings(
            block_size, queue_depth, single_submit, overlap_events, intra_op_parallelism
        )
        self._engine = _native.Engine(io_options(settings))
        self._lock = threading.RLock()
        self._backlog = _Backlog(bool(durable))
        weakref.finalize(self, self._backlog.abandon)  # also at exit

    def get_block_size(self) -> int:
        return self._block_size

    def get_queue_depth(self) -> int:
        return self._queue_depth

    def get_single_submit(self) -> bool:
        return self._single_submit

    def get_overlap_events(self) -> bool:
        return self._overlap_events

    def get_intra_op_parallelism(self) -> int:
        return self._threads

    def get_alignment(self) -> int:
        """What DeepSpeed's handle returns, for callers that pad by it. None is needed here."""
        return 512 * self._threads

    def statistics(self) -> Statistics:
        """Of all operations so far, with the backend that runs them and any fallbacks."""
        return Statistics(**self._engine.statistics())

    def read(self, buffer: Any, filename: PathLike, validate: bool, file_offset: int = 0) -> int:
        """Fills `buffer` and returns 0. Asynchronous operations go on meanwhile."""
        return self._alone(buffer, filename, validate, file_offset, writing=False)

    def write(self, buffer: Any, filename: PathLike, validate: bool, file_offset: int = 0) -> int:
        """Writes `buffer` and returns 0. Asynchronous operations go on meanwhile."""
        return self._alone(buffer, filename, validate, file_offset, writing=True)

    def pread(
        self, buffer: Any, filename: PathLike, validate: bool, async_: bool, file_offset: int = 0
    ) -> int:
        """Starts a read. Returns 0 if `async_`, and otherwise the result of wait()."""
        return self._queue(buffer, filename, validate, async_, file_offset, writing=False)

    def pwrite(
        self, buffer: Any, filename: PathLike, validate: bool, async_: bool, file_offset: int = 0
    ) -> int:
        """Starts a write. Returns 0 if `async_`, and otherwise the result of wait()."""
        return self._queue(buffer, filename, validate, async_, file_offset, writing=True)

    def sync_pread(self, buffer: Any, filename: PathLike, file_offset: int = 0) -> int:
        return self.pread(buffer, filename, False, False, file_offset)

    def sync_pwrite(self, buffer: Any, filename: PathLike, file_offset: int = 0) -> int:
        return self.pwrite(buffer, filename, False, False, file_offset)

    def async_pread(self, buffer: Any, filename: PathLike, file_offset: int = 0) -> int:
        return self.pread(buffer, filename, False, True, file_offset)

    def async_pwrite(
        self,
        buffer: Any,
        filename: PathLike | int | None = None,
        file_offset: int = 0,
        *,
        fd: int | None = None,
    ) -> int:
        """The file is a name, or a descriptor that is open for writing."""
        if (filename is None) == (fd is None):
            raise UsageError("async_pwrite() needs either a file name or a file descriptor")
        file: Any = filename if fd is None else fd
        path = _path_of_descriptor(file) if isinstance(file, int) else file
        return self.pwrite(buffer, path, False, True, file_offset)

    def wait(self) -> int:
        """Finishes every operation and returns their count, or raises with the faults of all that
        failed. Either way the handle is then idle, and can be used again."""
        self._check_process()
        with self._lock:
            return self._backlog.report()

    def new_cpu_locked_tensor(self, num_elem: int, example_tensor: Any) -> Any:
        """Zeros of the example's dtype, as a tensor or an array like it. They are kept out of swap
        where the OS allows, and moved with no copy. A forked child must not touch them."""
        return _buffers.new_locked(num_elem, example_tensor)

    def free_cpu_locked_tensor(self, tensor: Any) -> bool:
        """Returns whether it was a locked tensor. Its memory goes with the last view of it."""
        return _buffers.free_locked(tensor)

    def is_pinned(self, buffer: Any) -> bool:
        """Whether it lies in a locked tensor, or torch has pinned it."""
        return _buffers.is_locked(buffer) or (is_torch_tensor(buffer) and bool(buffer.is_pinned()))

    def _check_process(self) -> None:
        if self._backlog.process != os.getpid():
            raise UsageError("this belongs to the parent process; make a new one after a fork")

    def _alone(self, buffer: Any, path: Any, validate: bool, offset: int, writing: bool) -> int:
        self._check_process()
        operation = _Operation(self._engine, buffer, path, offset, writing)
        operation.finish(self._backlog.durable, bool(validate))
        return 0

    def _queue(
        self, buffer: Any, path: Any, validate: bool, later: bool, offset: int, writing: bool
    ) -> int:
        self._check_process()
        with self._lock:
            self._backlog.shrink_to(_MOST_OPEN - 1)
            operation = _Operation(self._engine, buffer, path, offset, writing)
            self._backlog.add(operation, bool(validate))
            return 0 if later else self._backlog.report()


def aio_read(
    buffer: Any,
    filename: PathLike,
    block_size: int,
    queue_depth: int,
    single_submit: bool,
    overlap_events: bool,
    validate: bool,
) -> int:
    """One read with a handle of its own."""
    handle = aio_handle(block_size, queue_depth, single_submit, overlap_events)
    return handle.read(buffer, filename, validate)


def aio_write(
    buffer: Any,
    filename: PathLike,
    block_size: int,
    queue_depth: int,
    single_submit: bool,
    overlap_events: bool,
    validate: bool,
) -> int:
    """One write with a handle of its own."""
    handle = aio_handle(block_size, queue_depth, single_submit, overlap_events)
    return handle.write(buffer, filename, validate)


def deepspeed_memcpy(dest: Any, src: Any) -> int:
    """Copies the bytes of one buffer into another of the same size, as DeepSpeed 0.19's op does."""
    target, source = _buffers.host_bytes(dest, True), _buffers.host_bytes(src, False)
    if target.size_bytes != source.size_bytes:
        raise UsageError(f"dest has {target.size_bytes} bytes, but src has {source.size_bytes}")
    ctypes.memmove(target.address, source.address, source.size_bytes)
    if target.finish is not None:
        target.finish()
    return 0
