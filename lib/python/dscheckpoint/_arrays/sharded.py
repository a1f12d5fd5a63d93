"""Values of a state that are not the same on every rank."""

import operator
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, SupportsIndex

from .._errors import UsageError
from .tensors import Shape, View, is_torch_tensor

Box = tuple[Shape, Shape]  # start, shape


def _wholes(name: str, values: Sequence[SupportsIndex]) -> Shape:
    try:
        numbers = tuple(operator.index(each) for each in values)
    except TypeError:
        raise UsageError(f"{name} must be whole numbers, not {values!r}") from None
    if not all(0 <= each < 2**63 for each in numbers):
        raise UsageError(f"{name} must be from 0 to 2**63 - 1, not {list(numbers)}")
    return numbers


class Sharded:
    """This rank's pieces of a tensor of `shape`, as (offsets, torch tensor or NumPy array).

    To save it, the pieces of all ranks must tile it. With `replica=(index, holders)`, that many
    ranks give these same pieces, and this is one of them. A rank that has no piece gives `dtype`.
    In a load's `into`, the pieces are any boxes, and are filled.
    """

    def __init__(
        self,
        shape: Sequence[SupportsIndex],
        pieces: Iterable[tuple[Sequence[SupportsIndex], Any]],
        *,
        replica: tuple[int, int] | None = None,
        dtype: Any = None,
    ) -> None:
        self.shape = _wholes("the shape", shape)
        self.pieces = [(_wholes("offsets", offsets), local) for offsets, local in pieces]
        self.replica: Any = None if replica is None else _wholes("replica", replica)
        if self.replica is not None and not (
            len(self.replica) == 2 and self.replica[0] < self.replica[1] < 2**32
        ):
            raise UsageError(f"replica is {replica!r}, and must be an index and a larger count")
        for offsets, local in self.pieces:
            if not is_torch_tensor(local) and not hasattr(local, "__array_interface__"):
                raise UsageError(f"a piece is a {type(local).__name__}, and must be a tensor")
            dtype = local.dtype if dtype is None else dtype
            if type(local.dtype) is not type(dtype) or local.dtype != dtype:
                raise UsageError(f"a piece of a tensor of {dtype} has the dtype {local.dtype}")
            lengths = tuple(local.shape)
            if not len(offsets) == len(lengths) == len(self.shape) or any(
                start + length > end
                for start, length, end in zip(offsets, lengths, self.shape, strict=True)
            ):
                raise UsageError(
                    f"the piece {list(lengths)} at {list(offsets)} is not inside {list(self.shape)}"
                )
        self.dtype = dtype

    def __repr__(self) -> str:
        return f"Sharded({list(self.shape)}, {len(self.pieces)} pieces, dtype={self.dtype})"


def stored_shape(dtype: str, shape: Shape) -> Shape:
    """torch counts F4 elements in pairs, where the format counts each."""
    return (*shape[:-1], shape[-1] * 2) if dtype == "F4" and shape else shape


def box_of(offsets: Shape, view: View) -> Box:
    return stored_shape(view.dtype, offsets), tuple(view.shape)


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


class Held(NamedTuple):
    """Any value that only some ranks give, with `replica` as in Sharded. It loads as the value."""

    value: Any
    replica: tuple[int, int] | None


class PerRank:
    """A value that each rank has for itself, such as a random state. All of them are kept.

    A load gives back a PerRank. With a group of the size that saved it, `value` is this rank's.
    With a group of another size there is none, and `has_value` is False. Then, and with no group,
    `by_rank` maps every rank to its value. `size` is that of the group that saved it.
    """

    def __init__(self, value: Any) -> None:
        self.by_rank: dict[int, Any] = {}
        self.size: int | None = None
        self._own = [value]

    @classmethod
    def _loaded(cls, by_rank: dict[int, Any], size: int, rank: int | None) -> "PerRank":
        loaded = cls(None)
        loaded.by_rank, loaded.size = by_rank, size
        loaded._own = [by_rank[rank]] if rank is not None and rank in by_rank else []
        return loaded

    @property
    def has_value(self) -> bool:
        return bool(self._own)

    @property
    def value(self) -> Any:
        if not self._own:
            raise UsageError(
                f"it has no value for this rank: a group of {self.size} saved it. Load with a "
                "group of that size, or ask has_value first, or use by_rank"
            )
        return self._own[0]

    def __repr__(self) -> str:
        return f"PerRank({self.value!r})" if self._own else f"PerRank(by_rank={self.by_rank!r})"
