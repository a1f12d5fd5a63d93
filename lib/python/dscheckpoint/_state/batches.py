"""Reading tensors into new arrays in the background, a bounded way ahead of their use."""

import contextlib
from collections import deque
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from .. import _native

_Batch = TypeVar("_Batch")


def read_in_batches(
    reader: _native.Reader,
    sizes_bytes: list[int],
    allocate: Callable[[int, int], tuple[_Batch, list[Any]]],
) -> Generator[_Batch, None, None]:
    """Yields each batch once it has been read and checked.

    `allocate(first, end)` makes the arrays for the tensors at those positions. It returns a batch,
    which must keep the arrays alive, and the requests that fill them.
    """
    started: deque[_Batch] = deque()

    def start(first: int, end: int) -> list[Any]:
        batch, requests = allocate(first, end)
        started.append(batch)
        return requests

    with contextlib.closing(_native.Batches(reader, sizes_bytes)) as batches:
        while batches.next(start):
            yield started.popleft()
