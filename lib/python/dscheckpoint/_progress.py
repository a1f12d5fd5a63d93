"""A progress bar on the terminal, for calls that block for long."""

import contextlib
import shutil
import sys
import threading
import time
from collections.abc import Iterator

from ._results import size_text

_QUIET_SECONDS = 2.0
_WIDTH = 24

_setting: bool | None = None
_of_thread = threading.local()


def set_progress(enabled: bool | None) -> None:
    """Whether a call that blocks for over two seconds draws a bar on stderr. None, the default,
    draws one if that is a terminal. A Manager or a Reader keeps the setting that it began with."""
    global _setting
    _setting = enabled


def is_enabled() -> bool:
    if _setting is not None:
        return _setting
    try:
        return bool(sys.stderr.isatty())
    except (AttributeError, ValueError):  # it is missing or closed
        return False


class _Bar:
    def __init__(self) -> None:
        self._start = time.monotonic()
        self._drawn = 0  # characters

    def draw(self, phase: str, done_bytes: int, total_bytes: int) -> None:
        if not total_bytes or time.monotonic() - self._start < _QUIET_SECONDS:
            return
        share = min(1.0, done_bytes / total_bytes)
        bar = "#" * round(share * _WIDTH)
        self._write(f"{phase} [{bar:<{_WIDTH}}] {share:4.0%} of {size_text(total_bytes)}")

    def erase(self) -> None:
        if self._drawn:
            self._write("")

    def _write(self, line: str) -> None:
        line = line[: shutil.get_terminal_size().columns - 1]
        # A closed terminal must not fail a save, nor must a signal handler's write inside ours.
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            print(f"\r{line:<{self._drawn}}\r", end="", file=sys.stderr, flush=True)
        self._drawn = len(line)


@contextlib.contextmanager
def showing() -> Iterator[None]:
    outer, _of_thread.bar = getattr(_of_thread, "bar", None), _Bar()
    try:
        yield
    finally:
        _of_thread.bar.erase()
        _of_thread.bar = outer


def report(phase: str, done_bytes: int, total_bytes: int) -> None:
    """The library calls this about twenty times a second."""
    if bar := getattr(_of_thread, "bar", None):
        bar.draw(phase, done_bytes, total_bytes)
