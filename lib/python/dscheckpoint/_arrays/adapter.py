"""What the state's encoder and decoder need from an array library."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .sharded import Sharded
from .strides import Strides
from .tensors import Shape, View

Node = Mapping[str, Any]
Replica = tuple[int, int] | None  # as in Sharded


class Later:
    """A value that can be built only when its tensors have been read."""

    def __init__(self, build: Callable[[], Any]) -> None:
        self.build = build


class Allocation(NamedTuple):
    """A new array, still to be filled."""

    array: Any
    memory: Any  # as in a View; None if there is nothing to fill
    size_bytes: int
    finish: Callable[[], object] | None = None


class Extent(NamedTuple):
    """The addresses from an array's first byte to the end of its last element."""

    start: int
    end: int
    strides: Strides
    is_dense: bool


class ArrayAdapter(abc.ABC):
    """One library's arrays, during one save or load. libraries.py says which adapter serves what.

    A stored dtype is one of the format's names, such as "BF16". A recorded dtype is one that the
    state tree holds too, because the stored one does not imply it.
    """

    tag: str  # of its nodes in the state tree
    can_overlap = False  # whether an optimizer may own its arrays; see _saving/overlap.py

    def follow_caller(self) -> None:
        """Just before the copies begin: makes them wait for the work queued on devices so far.
        That includes work on memory that an allocator has since handed out again."""
        return None

    # To save.

    @abc.abstractmethod
    def source(self, array: Any) -> View:
        """Where its bytes are."""

    @abc.abstractmethod
    def stored_dtype(self, dtype: Any) -> str:
        """That of a tensor in pieces. It refuses a dtype that the format lacks."""

    def composite(self, array: Any) -> Any:
        """For an array made of others: an object of a registered class to save instead."""
        return None

    def pieces(self, array: Any) -> Sharded | None:
        """This rank's part of an array that is spread over ranks; None for any other."""
        return None

    def holders(self, array: Any, pieces: Sharded, replica: Replica, size: int) -> Replica:
        """Which of the `size` ranks give those pieces. `replica` is that of a plain value there."""
        return replica

    def recorded_dtype(self, array: Any) -> Any:
        return None

    def strides(self, array: Any) -> Strides | None:
        """The dense strides that the array is to come back with. None stands for row-major."""
        return None

    def extent(self, array: Any) -> Extent:
        """For an array whose View has a `storage`."""
        raise NotImplementedError

    def attributes(self, array: Any) -> dict[str, Any]:
        """What the user has set on it."""
        return {}

    def traits(self, array: Any, shared: bool) -> dict[str, Any]:
        """More members for its node. If ranks share the array, they must be the same on all."""
        return {}

    def check_empty(self, array: Any) -> bool:
        """Refuses an empty array that stands in for one with values. Returns whether it might."""
        return False

    # To load.

    def array_shape(self, stored: str, shape: Shape, recorded: Any) -> Shape:
        """The shape of the array that holds a stored tensor of `shape`."""
        return shape

    @abc.abstractmethod
    def allocate(
        self, stored: str, shape: Shape, node: Node, recorded: Any, strides: Strides | None = None
    ) -> Allocation:
        """`shape` is the stored one. `strides` are dense, and are those of the array_shape()."""

    def restrided(self, array: Any, strides: Strides) -> Any:
        """A view of a new array with other strides, which put each element in the same place."""
        return array

    def view_of(
        self, base: Any, offset_bytes: int, stored: str, shape: Shape, strides: Strides
    ) -> Any:
        """A view that lies inside a new array, or None if this library makes no such views."""
        return None

    def finish(self, array: Any, node: Node) -> Any:
        """The value of a node, or a Later. Tied nodes come with the same allocated array."""
        return array

    @abc.abstractmethod
    def target(self, array: Any, stored: str, recorded: Any) -> View:
        """Where the bytes go, in an array that the caller gave."""

    def target_dtype(self, dtype: Any, stored: str) -> str:
        """What a target in pieces expects, even on a rank that has no piece."""
        return stored

    @abc.abstractmethod
    def assign(self, array: Any, values: Any) -> None:
        """Copies into an array that the caller gave, converting the dtype."""

    def note_filled(self, array: Any) -> None:
        """After its pieces() have been filled."""
        return None
