"""What the rest of the package needs to know of a tensor, whichever framework it is from."""

import sys
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from .. import _native

Shape = tuple[int, ...]


class View(NamedTuple):
    """A tensor as the library sees it."""

    dtype: str
    shape: Shape
    size_bytes: int
    memory: Any  # as native/binding.hpp describes
    owner: Any  # keeps the memory alive
    identity: Hashable  # equal for tied tensors; None if it has no bytes to share
    finish: Callable[[], object] | None = None  # for a target: to call once it has been filled
    # For a source whose elements share memory, as after expand(): the size of that memory.
    repeats_bytes: int | None = None
    storage: int | None = None  # equal for torch tensors that may be views of each other


def check_expansion(size_bytes: int, held_bytes: int) -> None:
    """Refuses views that would write out the same memory too many times."""
    most = _native.MAX_TOTAL_BYTES  # the library takes 64-bit numbers
    _native.check_expansion(min(size_bytes, most), min(held_bytes, most))


def repeated(size_bytes: int, span_bytes: int) -> int | None:
    """A View's `repeats_bytes`, from the size of the memory between its extreme elements."""
    if size_bytes <= span_bytes:
        return None
    check_expansion(size_bytes, span_bytes)
    return span_bytes


def fresh_memory(memory: Any, size_bytes: int) -> Any:
    """Marks a View's `memory` as that of a new, dense array. A large one gets huge pages."""
    return [memory] if size_bytes >= 16 << 10 else memory


def is_torch_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_jax_array(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


def is_jax_template(value: object) -> bool:
    """JAX's arrays cannot change, so in `into` they only say what to make."""
    if value is None:  # a load asks this for each tensor that has no target
        return False
    abstract = getattr(sys.modules.get("jax"), "ShapeDtypeStruct", ())
    return is_jax_array(value) or isinstance(value, abstract)
