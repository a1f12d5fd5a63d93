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
from .._options import PathLike
from .._ranks.group import Ranks
from .._ranks.jax_store import jax_client
from .._results import SaveResult
from .._state.encode import Encoded
from .completion import (
    Action,
    OnDone,
    OnFailure,
    Stopwatch,
    in_callback,
    logger,
    report_outcome,
    with_warnings_shown,
)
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
        self._action: Action | None = None  # the one that runs `on_done`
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
        return self._native.done() and (self._action is None or self._action.ended)

    def wait(self) -> SaveResult:
        """Returns when the checkpoint is durable and `on_done` has run, or raises why not."""
        result = self._outcome()
        if self._action and not in_callback():
            self._action.join()
            self._action.raise_failure()
        return result

    def _outcome(self) -> SaveResult:
        if self._result is None:
            self.fence()
            self._result = with_warnings_shown(self._stopwatch.result(self._native.wait()))
        return self._result


class Queue:
    """The background saves of one native saver or manager, and the actions that follow them in
    order. A queue that has either cannot be collected, and the process waits for it at exit."""

    def __init__(self, native: _native.BackgroundSaver | _native.Manager) -> None:
        self.lock = threading.RLock()
        self._native = native
        self._process = os.getpid()
        self._pending: dict[PendingSave, None] = {}  # in the order of their calls
        self._actions: dict[Action, None] = {}  # those whose failure has not been looked for
        self._last_action: Action | None = None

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
        return bool(self._pending or self._actions)

    def places(self) -> list[PathLike]:
        """Returns the paths that saves and actions may still change, or have failed to."""
        saves = [pending._stopwatch.path for pending in list(self._pending)]
        return saves + [action.place for action in list(self._actions)]

    def then(self, place: PathLike, work: Callable[[], object]) -> None:
        """Queues `work`, which changes `place`, behind the callbacks of all earlier saves. It is
        left out if the last of those saves, or its callback, has failed."""

        def unless_failed(follows_success: bool) -> bool:
            if follows_success:
                work()
            return follows_success

        with self.lock:
            self._add_action(place, unless_failed)
        if _exiting:
            _finish_interpreter()

    def forget_failure(self) -> None:
        """Lets later actions run although the last save has failed. The queue must be idle."""
        self._last_action = None

    def _add_action(self, place: PathLike, work: Callable[[bool], bool]) -> Action:
        action = self._last_action = Action(work, place, self._last_action)
        self._actions[action] = None
        _watch(self)
        return action

    def start(
        self,
        encoded: Encoded,
        optimizers: Any,
        submit: Callable[[list[str]], _native.PendingSave],
        ranks: Ranks,
        stopwatch: Stopwatch,
        on_done: OnDone | None,
        on_failure: OnFailure | None = None,
    ) -> PendingSave:
        """`submit` gives the save to the library, with the names of the tensors to capture late."""
        self.check_caller()
        if on_done is not None and not callable(on_done):
            raise UsageError(f"on_done is a {type(on_done).__name__}, and must be a function")
        with self.lock:
            return ranks._after(
                self.check,
                lambda: self._start(encoded, optimizers, submit, stopwatch, on_done, on_failure),
            )

    def _start(
        self,
        encoded: Encoded,
        optimizers: Any,
        submit: Callable[[list[str]], _native.PendingSave],
        stopwatch: Stopwatch,
        on_done: OnDone | None,
        on_failure: OnFailure | None,
    ) -> PendingSave:
        overlap = None if optimizers is None else Overlap(encoded, optimizers)
        _watch(self)
        try:
            stopwatch.hand_over()
            native = submit(overlap.names if overlap else [])
            stopwatch.release_caller()
            pending = PendingSave(native, encoded, overlap, stopwatch)
            if on_done is not None or logger.isEnabledFor(logging.INFO):
                pending._action = self._add_action(
                    stopwatch.path, lambda _: report_outcome(native, stopwatch, on_done, on_failure)
                )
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
        """Waits for all work, when the queue's owner is closed or the process exits."""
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
            ended = [action for action in list(self._actions) if wait or action.ended]
            try:
                self._native.wait() if wait else self._native.check()
            except Error:
                self._forget(finished, ended, wait)
                raise
            self._forget(finished, ended, wait)

    def _forget(self, finished: list[PendingSave], ended: list[Action], idle: bool) -> None:
        for action in ended:  # first, so that the exit still waits if Ctrl-C ends this wait
            action.join()
        for action in ended:
            self._actions.pop(action, None)
        finished = [pending for pending in finished if self._pending.pop(pending, False) is None]
        if idle:
            _active.discard(self)
            if self._has_work():
                _active.add(self)
        for pending in finished:
            with contextlib.suppress(Error):  # it has been raised already
                pending._outcome()  # shows its warnings
        with contextlib.ExitStack() as failures:  # each one is raised, or is another's context
            for action in ended:
                failures.callback(action.raise_failure)


class MirroredQueue(Queue):
    """The queue of a manager with a mirror, whose uploads outlast its saves."""

    def __init__(self, native: _native.Manager) -> None:
        super().__init__(native)
        self._manager = native
        self._may_upload = False

    @contextlib.contextmanager
    def uploading(self) -> Iterator[None]:
        """Wraps a call that may start an upload, so that the exit waits for that upload."""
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
            if not self.is_busy():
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
