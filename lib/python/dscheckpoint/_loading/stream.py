"""Reader.stream(): one new tensor after another, with bounded memory."""

import contextlib
from collections import deque
from collections.abc import Generator, Iterable
from typing import Any

from .. import _native
from .._arrays.adapter import Later
from .._arrays.libraries import checked_framework, usual_framework
from .._errors import UsageError
from .._state.batches import read_in_batches
from .._state.fill import Filler, Slices
from .._state.selection import Selection, patterns_of

Stream = Generator[tuple[str, Any], None, None]


def stream_tensors(
    reader: _native.Reader,
    only: str | Iterable[str] | None,
    slices: Slices | None,
    map_location: Any,
    framework: str | None,
) -> Stream:
    """Checks its arguments at once, and reads nothing until the first tensor is asked for."""
    framework = checked_framework(framework) or usual_framework()
    names = reader.names()
    if (patterns := patterns_of(only)) is not None:
        selection = Selection(patterns)
        names = list(filter(selection.covers, names))
        selection.check_all_matched()
    boxes = dict(slices or {})
    sizes = Filler(reader, boxes, None, framework).sizes_of(names)

    def allocate(first: int, end: int) -> tuple[tuple[Filler, deque[Any]], list[Any]]:
        own = {name: boxes[name] for name in names[first:end] if name in boxes}
        filler = Filler(reader, own, map_location, framework)
        tensors: deque[Any] = deque()
        for name in names[first:end]:
            try:
                tensors.append((name, filler.new("tensor", {"tensor": name})))
            except UsageError as error:
                raise UsageError(f"cannot load {name!r}: {error}") from None
            filler.untie()  # or sharing would depend on where the batches end
        return (filler, tensors), filler.hand_over()

    def generate() -> Stream:
        with contextlib.closing(read_in_batches(reader, sizes, allocate)) as batches:
            for filler, tensors in batches:
                filler.finish()
                del filler  # so that a tensor is freed as soon as the caller drops it
                while tensors:
                    yield _built(*tensors.popleft())

    return generate()


def _built(name: str, tensor: Any) -> tuple[str, Any]:
    return name, tensor.build() if type(tensor) is Later else tensor
