"""Which part of a DTensor this rank holds. It follows from the placements, with no collective."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

from .._errors import UsageError
from .sharded import Sharded
from .tensors import Shape

# The global indices that a local tensor holds along one dimension, in its order.
_Runs = list[range]
_Cut = tuple[int, int, int, int]  # dimension, stride factor, chunk count, this rank's chunk


def _chunk(whole: range, count: int, index: int) -> range:
    """As torch.chunk cuts, so the last chunks may be short or empty."""
    step = -(-len(whole) // count)
    return whole[index * step : (index + 1) * step]


def _pick(runs: _Runs, places: range) -> Iterator[range]:
    start = 0
    for run in runs:
        yield run[max(places.start - start, 0) : max(places.stop - start, 0)]
        start += len(run)


def _cut(runs: _Runs, factor: int, count: int, index: int) -> _Runs:
    """A strided shard takes its chunk of each of `factor` chunks. A plain one has just one."""
    places = range(sum(map(len, runs)))
    kept: _Runs = []
    for outer in range(factor):
        for run in filter(None, _pick(runs, _chunk(_chunk(places, factor, outer), count, index))):
            if kept and kept[-1].stop == run.start:
                run = range(kept.pop().start, run.stop)
            kept.append(run)
    return kept


@functools.lru_cache(maxsize=4096)
def _layout(shape: Shape, cuts: tuple[_Cut, ...]) -> tuple[Shape, list[tuple[Shape, Any]]]:
    """The local shape, and for each box its global offsets and its slices of the local tensor."""
    held = [[range(length)] for length in shape]
    for dimension, factor, count, index in cuts:
        held[dimension] = _cut(held[dimension], factor, count, index)
    choices = [
        [
            (run.start, slice(end - len(run), end))
            for run, end in zip(runs, itertools.accumulate(map(len, runs)), strict=True)
        ]
        for runs in held
    ]
    boxes = [
        (tuple(start for start, _ in box), tuple(part for _, part in box))
        for box in itertools.product(*choices)
    ]
    return tuple(sum(map(len, runs)) for runs in held), boxes


def local_of(tensor: Any) -> Any:
    local = tensor._local_tensor
    return local.wait() if type(local).__name__ == "AsyncCollectiveTensor" else local


def as_sharded(tensor: Any) -> Sharded:
    mesh, shape = tensor.device_mesh, tuple(tensor.shape)
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return Sharded(shape, [], dtype=tensor.dtype)
    cuts: list[_Cut] = []
    index, holders = 0, 1
    for placement, count, place in zip(tensor.placements, mesh.shape, coordinate, strict=True):
        kind = type(placement).__name__
        if kind == "Replicate":
            index, holders = index * count + place, holders * count
        elif kind in ("Shard", "_StridedShard"):
            factor = int(getattr(placement, "split_factor", 1))
            cuts.append((placement.dim % len(shape), factor, count, place))
        else:
            raise UsageError(f"it has the placement {placement}; redistribute it first")
    local = local_of(tensor)
    local_shape, boxes = _layout(shape, tuple(cuts))
    if tuple(local.shape) != local_shape:
        raise UsageError(
            f"its local tensor is {list(local.shape)}, but its placements give this rank "
            f"{list(local_shape)}; describe uneven pieces with dscheckpoint.Sharded"
        )
    pieces = [(start, local if len(boxes) == 1 else local.detach()[part]) for start, part in boxes]
    return Sharded(shape, pieces, replica=(index, holders), dtype=tensor.dtype)
