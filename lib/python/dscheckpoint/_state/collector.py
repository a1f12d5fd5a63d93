"""Keeps Python's cycle collector out of a walk over a state."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A walk makes a few containers for each tensor and frees none. The full collections that they
    would trigger take more than half of the walk's time for a state of 100,000 tensors."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
