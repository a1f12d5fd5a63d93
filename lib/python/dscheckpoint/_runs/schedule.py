"""When to save: every so many steps or seconds, and when a signal announces pre-emption."""

import atexit
import math
import os
import signal
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from .._errors import UsageError
from .._options import whole
from .._ranks.group import Group
from .._ranks.votes import Votes
from .._saving.completion import logger

Preemption = bool | Iterable[int]  # True stands for _USUAL_SIGNALS

# Slurm's jobs usually ask for SIGUSR1. On Windows no other process can send SIGTERM, and asks for a
# stop with CTRL_BREAK_EVENT, which arrives as SIGBREAK.
_USUAL_SIGNALS = ("SIGTERM", "SIGUSR1", "SIGBREAK")

_TIME = 0  # as a reason to save; any other is a signal's number


class Due(NamedTuple):
    signal: int  # the one that asks the job to stop after this save; 0 if there is none


def _signals_of(preemption: Preemption) -> list[int]:
    if isinstance(preemption, bool):
        usual = [getattr(signal, name) for name in _USUAL_SIGNALS if hasattr(signal, name)]
        return usual if preemption else []
    numbers = list(preemption) if isinstance(preemption, Iterable) else [None]
    if not all(isinstance(each, int) and each in signal.valid_signals() for each in numbers):
        raise UsageError(f"preemption is {preemption!r}, and must be True, False or some signals")
    return [each for each in numbers if each is not None]


class Schedule:
    """In a group, every rank asks due() once for each step, and all get the same answers."""

    def __init__(
        self,
        root: Path | str,
        group: Group | None,
        every_steps: int | None = None,
        every_seconds: float | None = None,
        preemption: Preemption = False,
    ) -> None:
        self._every_steps = None if every_steps is None else whole("every_steps", every_steps, 1)
        if every_seconds is not None and not (
            isinstance(every_seconds, int | float) and 0 < every_seconds < math.inf
        ):
            raise UsageError(f"every_seconds is {every_seconds!r}, and must be a positive number")
        signals = _signals_of(preemption)
        self.is_empty = every_steps is None and every_seconds is None and not signals
        self._every_seconds = every_seconds if group is None or group.rank == 0 else None
        self._last_save = time.monotonic()
        self._process = os.getpid()
        self._signal = 0
        self._lock = threading.RLock()  # while it is held, the count stands still
        self._count = 0
        self._agreed: dict[int, int] = {}  # the reason, by count
        self._failure: Exception | None = None
        self._is_voting = True
        voters = group if group and group.size > 1 and (signals or every_seconds) else None
        self._votes = Votes(voters, root) if voters else None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._answer, name="dscheckpoint-votes", daemon=True)
        try:
            self._handlers = {each: signal.signal(each, self._on_signal) for each in signals}
        except (ValueError, OSError) as error:
            raise UsageError(f"cannot guard against pre-emption: {error}") from None
        if voters:
            self._thread.start()
            atexit.register(self.close)

    def _on_signal(self, number: int, _frame: FrameType | None) -> None:
        if os.getpid() == self._process:
            self._signal = number
        else:  # a forked child, such as a data loader, has nothing to save
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def _wish(self) -> int | None:
        """A reason to save that no agreement covers yet."""
        if self._signal and not any(self._agreed.values()):
            return self._signal
        is_late = self._every_seconds and time.monotonic() - self._last_save >= self._every_seconds
        return _TIME if is_late and not self._agreed else None

    def _agree(self, reason: int) -> None:
        agreed = self._votes.vote(self._count, reason) if self._votes else (self._count + 1, reason)
        if agreed is None:
            self._is_voting = False
        else:
            self._agreed[agreed[0]] = max(agreed[1], self._agreed.get(agreed[0], _TIME))

    def _answer(self) -> None:
        try:
            while self._is_voting and (votes := self._votes):
                if self._closed.wait(votes.poll_seconds):
                    return
                if self._wish() is None and not votes.are_asked():
                    continue
                with self._lock:  # the main thread may have voted meanwhile
                    wish = self._wish()
                    if self._is_voting and (wish is not None or votes.are_asked()):
                        self._agree(wish or _TIME)
        except Exception as error:
            self._failure = error

    def due(self, step: int) -> Due | None:
        with self._lock:
            if self._failure:
                raise self._failure
            if self._is_voting and (wish := self._wish()) is not None:
                self._agree(wish)
            self._count += 1
            reason = self._agreed.pop(self._count, None)
            if reason is None and not (self._every_steps and step % self._every_steps == 0):
                return None
            self.note_save()
            if reason:
                self._signal = 0
                logger.warning("signal %d asks the job to stop; saving step %d first", reason, step)
            return Due(reason or 0)

    def note_save(self) -> None:
        self._last_save = time.monotonic()

    def close(self) -> None:
        if self._process != os.getpid():
            return
        atexit.unregister(self.close)
        with self._lock:
            was_voting, votes = self._is_voting, self._votes
            self._is_voting, self._votes = False, None
        if votes:
            self._closed.set()
            self._thread.join(2)  # torch aborts the process if Python ends during a call of its own
            if was_voting:
                votes.leave()
        if threading.current_thread() is threading.main_thread():
            while self._handlers:
                number, earlier = self._handlers.popitem()
                if signal.getsignal(number) == self._on_signal:
                    signal.signal(number, signal.SIG_DFL if earlier is None else earlier)
