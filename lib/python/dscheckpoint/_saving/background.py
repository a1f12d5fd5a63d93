"""The Python side of background saves: keeping tensors alive, fences, forks and exit.

A signal handler may call in between any two lines here, and during any call that waits.
"""

import atexit
import contextlib
import functools
import logging
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from .. import _native
from .._errors import Error, UsageError
from .._ranks.group import Ranks
from .._ranks.jax_store import jax_client
from .._results import SaveResult
from .._state.encode import Encoded
from .completion import OnDone, Stopwatch, Watcher, in_callback, logger, with_warnings_shown
from .overlap import Overlap


class PendingSave:
    """A save that runs in the background. Dropping it hides no failure."""

    def __init__(
        self,
        native: _native.PendingSave,
        encoded: Encoded,
        overlap: Overlap | None,
        stopwatch: Stopwatch,
    ):
        self._native = native
        self._stopwatch = stopwatch
        self._watcher: Watcher | None = None
        self._process = os.getpid()
        self._overlap = overlap
        self._encoded = encoded if overlap else None  # its memory is in use until the fence
        self._result: SaveResult | None = None
        if overlap:
            overlap.guard(self.fence)

    def __repr__(self) -> str:
        ended = self._process == os.getpid() and self._native.done()
        status = self._result or ("ended" if ended else "running")
        return f"<PendingSave of {os.fspath(self._stopwatch.path)!r}: {status}>"

    def fence(self) -> None:
        """Returns when the tensors may change. Only an overlapped save needs it, and the
        optimizer's next step calls it. A tensor that has changed already fails the save."""
        overlap = self._overlap
        if overlap is None or self._process != os.getpid():
            return
        changed = overlap.changed()
        if changed is None:
            with self._stopwatch.stalling():
                self._native.fence()
        else:
            self._native.cancel(
                f"tensor {changed!r} was changed before the overlapped capture's fence; call "
                "fence() before such a change, or save without overlap"
            )
        overlap.release()
        self._encoded = self._overlap = None

    def done(self) -> bool:
        """Whether wait() would return or raise at once."""
        if self._native.captured():
            self.fence()
        return self._native.done() and (self._watcher is None or self._watcher.ended)

    def wait(self) -> SaveResult:
        """Returns when the checkpoint is durable and `on_done` has run, or raises why not."""
        result = self._outcome()
        self._end_callback()
        return result

    def _outcome(self) -> SaveResult:
        if self._result is None:
            self.fence()
            self._result = with_warnings_shown(self._stopwatch.result(self._native.wait()))
        return self._result

    def _end_callback(self) -> None:
        if self._watcher and not in_callback():
            self._watcher.join()
            self._watcher.raise_failure()


class Queue:
    """The saves of one native saver or manager. While it has any, it cannot be collected."""

    def __init__(self, native: _native.BackgroundSaver | _native.Manager) -> None:
        self.lock = threading.RLock()
        self._native = native
        self._process = os.getpid()
        self._pending: dict[PendingSave, None] = {}  # in the order of their calls
        self._last_watcher: Watcher | None = None

    def check_process(self) -> None:
        if self._process != os.getpid():
            raise UsageError("this belongs to the parent process; make a new one after a fork")

    def check_caller(self) -> None:
        self.check_process()
        if in_callback():  # another thread may hold the lock, and be waiting for it
            raise UsageError("an on_done callback can neither save nor wait for saves")

    def uploading(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def wait_for_mirror(self, with_group: bool) -> None:
        self.wait()

    def is_busy(self) -> bool:
        return bool(self._pending)

    def start(
        self,
        encoded: Encoded,
        optimizers: Any,
        submit: Callable[[list[str]], _native.PendingSave],
        ranks: Ranks,
        stopwatch: Stopwatch,
        on_done: OnDone | None,
    ) -> PendingSave:
        self.check_caller()
        if on_done is not None and not callable(on_done):
            raise UsageError(f"on_done is a {type(on_done).__name__}, and must be a function")
        with self.lock:
            return ranks._after(
                self.check, lambda: self._start(encoded, optimizers, submit, stopwatch, on_done)
            )

    def _start(
        self,
        encoded: Encoded,
        optimizers: Any,
        submit: Callable[[list[str]], _native.PendingSave],
        stopwatch: Stopwatch,
        on_done: OnDone | None,
    ) -> PendingSave:
        overlap = None if optimizers is None else Overlap(encoded, optimizers)
        _watch(self)
        try:
            stopwatch.hand_over()
            native = submit(overlap.names if overlap else [])
            stopwatch.release_caller()
            pending = PendingSave(native, encoded, overlap, stopwatch)
            if on_done is not None or logger.isEnabledFor(logging.INFO):
                pending._watcher = Watcher(native, stopwatch, on_done, self._last_watcher)
                self._last_watcher = pending._watcher
            self._pending[pending] = None
            _watch(self)  # again, in case a signal handler has waited meanwhile
        except BaseException as error:
            # Ctrl-C may come after the library has taken the save, which then has no fence.
            if overlap and not isinstance(error, Error):
                self.wait()
            raise
        if _exiting:
            _finish_interpreter()
        return pending

    def check(self) -> None:
        """Fences every save, and raises the failures that nobody has seen."""
        self._settle(wait=False)

    def wait(self) -> None:
        self._settle(wait=True)

    def finish(self, with_group: bool = False) -> None:
        """At the owner's end, or the process's."""
        self.wait()

    def _has_work(self) -> bool:
        return self.is_busy()

    def _settle(self, wait: bool) -> None:
        self.check_caller()
        with self.lock:
            known = list(self._pending)
            for pending in known:
                pending.fence()
            # A save that ends after the check may have a failure that it has not reported.
            finished = [pending for pending in known if wait or pending.done()]
            try:
                self._native.wait() if wait else self._native.check()
            except Error:
                self._forget(finished, wait)
                raise
            self._forget(finished, wait)

    def _forget(self, finished: list[PendingSave], idle: bool) -> None:
        for pending in finished:  # first, so that the exit still waits if Ctrl-C ends this wait
            if pending._watcher:
                pending._watcher.join()
        finished = [pending for pending in finished if self._pending.pop(pending, False) is None]
        if idle:
            _active.discard(self)
            if self._has_work():
                _active.add(self)
        for pending in finished:
            with contextlib.suppress(Error):  # it has been raised already
                pending._outcome()  # shows its warnings
        with contextlib.ExitStack() as callbacks:  # each failure is raised, or is another's context
            for pending in finished:
                callbacks.callback(pending._end_callback)


class MirroredQueue(Queue):
    """That of a manager with a mirror, whose uploads outlast its saves."""

    def __init__(self, native: _native.Manager) -> None:
        super().__init__(native)
        self._manager = native
        self._may_upload = False

    @contextlib.contextmanager
    def uploading(self) -> Iterator[None]:
        """Around a call that may start an upload."""
        self._may_upload = True
        _watch(self)
        yield
        if _exiting:
            _finish_interpreter()

    def _has_work(self) -> bool:
        return self._may_upload or super()._has_work()

    def wait_for_mirror(self, with_group: bool) -> None:
        with self.lock:
            try:
                self.wait()
            except Error:
                self._manager.wait_for_mirror(with_group)  # for the steps that were saved
                raise
            self._manager.wait_for_mirror(with_group)

    def finish(self, with_group: bool = False) -> None:
        try:
            self.wait_for_mirror(with_group)
        finally:
            self._manager.stop_mirror()
            self._may_upload = False
            if not self._pending:
                _active.discard(self)


_active: set[Queue] = set()
# The exit calls these once the queues are empty, as a save that ends there may start an upload.
unfinished_uploads: set[Callable[[], None]] = set()
_exit_hooked = False
_exiting = False  # an exit handler that runs after ours may still start a save


def fence_all() -> None:
    for queue in list(_active):
        for pending in list(queue._pending):
            pending.fence()


@functools.cache
def _finish_before_jax() -> None:
    """JAX closes its store at exit, and the handler that was registered last runs first."""
    atexit.register(_finish_interpreter)


def _watch(queue: Queue) -> None:
    global _exit_hooked
    _active.add(queue)
    if jax_client():
        _finish_before_jax()
    if not _exit_hooked and multiprocessing.parent_process() is not None:
        # A multiprocessing worker may end without running atexit handlers. This goes after its
        # own finalizers, which flush its queues.
        multiprocessing.util.Finalize(None, _finish_worker, exitpriority=-1000)
    _exit_hooked = True


def _finish_all() -> bool:
    succeeded = True
    waited: set[Callable[[], None]] = set()
    # A signal handler may add a queue.
    while left := {each.finish for each in _active.copy()} - waited or unfinished_uploads - waited:
        waited.add(finish := left.pop())
        try:
            finish()
        except BaseException as error:  # Ctrl-C too: the save is then not known to be durable
            succeeded = False
            with contextlib.suppress(Exception):
                print(f"dscheckpoint: {str(error) or 'a save was interrupted'}", file=sys.stderr)
    return succeeded


def _finish_worker() -> None:
    if not _finish_all():
        if isinstance(sys.exc_info()[1], Exception):
            traceback.print_exc()  # the worker's own, which it will not live to print
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        os._exit(1)


def _finish_interpreter() -> None:
    global _exiting
    _exiting = True
    if not _finish_all():
        _native.fail_at_exit()


def _forget_parent() -> None:
    global _exit_hooked
    _active.clear()
    unfinished_uploads.clear()
    _exit_hooked = False


atexit.register(_finish_interpreter)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
