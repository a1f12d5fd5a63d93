"""What follows a save: its times, its line in the log, and the caller's callback."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from .. import _native, _progress
from .._errors import Error, warn
from .._options import PathLike
from .._results import SaveResult, Statistics

OnDone = Callable[[SaveResult], object]
OnFailure = Callable[[Error], object]

logger = logging.getLogger("dscheckpoint")
logger.addHandler(logging.NullHandler())


class Stopwatch:
    """Times one save, from the call on."""

    def __init__(self, path: PathLike, step: int | None = None) -> None:
        self.path, self._step = path, step
        self._start = time.perf_counter()
        self._lead_seconds = 0.0  # before the library had the save
        self._stall_seconds = 0.0

    def hand_over(self) -> None:
        self._lead_seconds = time.perf_counter() - self._start

    def release_caller(self) -> None:
        self._stall_seconds += time.perf_counter() - self._start

    @contextlib.contextmanager
    def stalling(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self._stall_seconds += time.perf_counter() - start

    def result(self, fields: dict[str, Any]) -> SaveResult:
        fields["statistics"] = Statistics(**fields["statistics"])
        fields["seconds"] += self._lead_seconds
        return SaveResult(
            **fields, stall_seconds=self._stall_seconds, path=self.path, step=self._step
        )

    def log(self, result: SaveResult) -> None:
        logger.info("saved %s: %s", self.path, result)

    def run(self, save: Callable[[], dict[str, Any]]) -> SaveResult:
        """A blocking save."""
        self.hand_over()
        with _progress.showing():
            fields = save()
        self.release_caller()
        result = self.result(fields)
        self.log(result)
        return with_warnings_shown(result)


def with_warnings_shown(result: SaveResult) -> SaveResult:
    for message in result.statistics.warnings:
        warn(message)
    return result


_of_thread = threading.local()


def in_callback() -> bool:
    return getattr(_of_thread, "in_callback", False)


class Action:
    """Work that follows a background save, on a thread of its own.

    The actions of a queue form a chain, in which each starts when the `earlier` one has ended.
    `work` is told whether the last save before it succeeded, and returns the same for the next.
    """

    def __init__(
        self, work: Callable[[bool], bool], place: PathLike, earlier: "Action | None"
    ) -> None:
        self.place = place
        self.ended = False
        self._work: Callable[[bool], bool] | None = work
        self._earlier = earlier
        self._follows_success = False
        self._failures: list[BaseException] = []
        self._running = threading.Lock()
        self._running.acquire()
        self._unstarted = [self._run]
        # Once the interpreter is exiting there may be no new threads, and join() does the work.
        with contextlib.suppress(RuntimeError):
            threading.Thread(target=self._run, name="dscheckpoint-done", daemon=True).start()
            self._unstarted.clear()

    def _run(self) -> None:
        earlier, work, self._earlier, self._work = self._earlier, self._work, None, None
        try:
            if earlier:
                earlier.join()
            _of_thread.in_callback = True
            assert work
            self._follows_success = work(earlier is None or earlier._follows_success)
        except BaseException as error:
            logger.error("the callback for %s raised %r", self.place, error)
            self._failures.append(error)
        finally:
            _of_thread.in_callback = False
            self.ended = True
            self._running.release()

    def join(self) -> None:
        if self._unstarted:
            self._unstarted.pop()()
        # A signal handler that joins while this holds the lock finds `ended` set, and takes none.
        while not self.ended:
            if self._running.acquire(timeout=0.05):
                self._running.release()

    def raise_failure(self) -> None:
        """Raises what the work raised, once."""
        if self._failures:
            raise self._failures.pop()


def report_outcome(
    native: _native.PendingSave,
    stopwatch: Stopwatch,
    on_done: OnDone | None,
    on_failure: OnFailure | None,
) -> bool:
    """Waits for a background save, logs it and runs its callback. Returns whether it succeeded."""
    try:
        result = stopwatch.result(native.watch())
    except Error as error:  # a wait, or the next call, raises it
        logger.error("%s was not saved: %s", stopwatch.path, error)
        if on_failure:
            on_failure(error)
        return False
    stopwatch.log(result)
    if on_done:
        on_done(result)
    return True
