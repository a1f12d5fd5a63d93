"""The strides that an array comes back with. All strides here count elements.

A checkpoint stores every array in row-major order, and its state tree records any other layout.
The layout matters: a fused optimizer pairs a parameter with its moments by their places in memory.
A layout is dense if its elements fill one range of memory, with no gap and no overlap.
"""

import functools
from collections.abc import Iterable, Sequence

from .tensors import Shape

Strides = tuple[int, ...]

# Times the widest number, this still fits the library's 64-bit strides.
_STRIDE_LIMIT = 2**58


def _packed(shape: Shape, innermost_first: Iterable[int]) -> Strides:
    strides, step = [0] * len(shape), 1
    for axis in innermost_first:
        strides[axis] = step
        step *= shape[axis] or 1
    return tuple(strides)


def row_major(shape: Shape) -> Strides:
    return _packed(shape, range(len(shape) - 1, -1, -1))


def is_dense(shape: Shape, strides: Sequence[int]) -> bool:
    """The stride of a dimension of length 1 is never used, so it need only be 0 or more."""
    if not all(0 <= stride < _STRIDE_LIMIT for stride in strides):
        return False
    if 0 in shape:
        return True
    step = 1
    for stride, length in sorted(zip(strides, shape, strict=True)):
        if length > 1 and stride != step:
            return False
        step *= length
    return True


def in_order_of(shape: Shape, strides: Sequence[int]) -> Strides:
    """Dense strides for `shape` whose dimensions are ordered as `strides` orders them.

    This is the rule of torch.preserve_format, under which a broadcast dimension keeps its place.
    """
    order = list(range(len(shape) - 1, -1, -1))
    for start in range(1, len(order)):
        moving = start
        for earlier in range(start - 1, -1, -1):
            inner, outer = order[earlier], order[moving]
            if not strides[inner] or not strides[outer]:
                continue
            if abs(strides[inner]) < abs(strides[outer]):
                break
            if (abs(strides[inner]), shape[inner]) > (abs(strides[outer]), shape[outer]):
                order[earlier], order[moving], moving = outer, inner, earlier
    return _packed(shape, order)


@functools.lru_cache(maxsize=4096)  # a model has many tensors, and few shapes
def to_record(shape: Shape, strides: Strides) -> Strides | None:
    """What the state tree records for an array with these strides. None stands for row-major."""
    plain = row_major(shape)
    if strides != plain and not is_dense(shape, strides):
        strides = in_order_of(shape, strides)
    return None if strides == plain else strides


def whole_numbers(recorded: object, count: int) -> Strides:
    """Raises ValueError unless the state tree holds a list of `count` strides here."""
    if type(recorded) is not list or len(recorded) != count:
        raise ValueError(f"an array of {count} dimensions needs as many strides")
    if not all(type(each) is int and 0 <= each < _STRIDE_LIMIT for each in recorded):
        raise ValueError("strides must be whole numbers")
    return tuple(recorded)


def from_record(recorded: object, whole: Shape, part: Shape) -> Strides:
    """The strides for `part` of a stored array. Raises ValueError if the record is not dense."""
    strides = whole_numbers(recorded, len(whole))
    if not is_dense(whole, strides):
        raise ValueError(f"the strides {recorded} are no dense layout of {list(whole)}")
    return strides if part == whole else in_order_of(part, strides)


def effective(shape: Shape, strides: Strides | None) -> Strides | None:
    """Equal for the layouts that put each element in the same place. None for row-major ones."""
    if strides is None or 0 in shape:
        return None
    used = [
        tuple(stride for stride, length in zip(each, shape, strict=True) if length > 1)
        for each in (strides, row_major(shape))
    ]
    return None if used[0] == used[1] else used[0]
