"""Stopping daemon threads at a safe place before the interpreter ends them.

Python ends a daemon thread wherever it next asks for the GIL, and inside torch that aborts the
process. A load calls torch for every tensor, so at exit a daemon thread in this package may go on
until its next call of the native library, which then never returns.
"""

import atexit
import sys
import threading
import time
import traceback

from . import _native
from ._errors import is_ours

_LONGEST_WAIT_SECONDS = 1.0


def _threads_in_our_code() -> int:
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return sum(
        any(is_ours(each) for each, _ in traceback.walk_stack(top)) for top in frames.values()
    )


class _AfterExitHandlers:
    """atexit lets go of its handlers' arguments once all handlers have run. Until then, one of
    them may still be waiting for a thread that uses this package."""

    def __init__(self) -> None:
        self.exiting = False

    def note_exit(self) -> None:
        self.exiting = True

    def __del__(self) -> None:
        if not self.exiting:  # a forked child has only dropped its parent's handlers
            return
        _native.hold_other_threads()
        deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
        while _threads_in_our_code() > _native.released_count() and time.monotonic() < deadline:
            time.sleep(0.002)


def install() -> None:
    atexit.register(_AfterExitHandlers.note_exit, _AfterExitHandlers())
