"""What the rest of the package needs to know of a tensor, whichever framework it is from."""

import sys
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from ._errors import UsageError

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


def torch_support() -> Any:
    try:
        from . import _torch
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise UsageError(
            "it needs torch, which is not installed; install it, or load just the tensors with "
            "framework='numpy'"
        ) from None
    return _torch


def is_torch_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)
