"""Chooses what an overlapped save may copy late, where the user cannot place a fence."""

from collections.abc import Iterable
from typing import Any

import torch

from .user_code import is_known_module


class _MomentsOf(torch.optim.Optimizer):  # type: ignore[misc]
    """An optimizer's state without its parameters. The step of the real optimizer is still the
    fence, as it is that of any optimizer whose tensors are being copied."""

    def __init__(self, optimizer: Any) -> None:
        super().__init__([{"params": []}], {})
        self.state = optimizer.state


def _has_modes(optimizer: Any) -> bool:
    """Whether it has train() and eval(), which change tensors outside a step, as those of a
    schedule-free optimizer do. Accelerate's wrapper always has both, and only passes them on."""
    seen = set()
    while optimizer is not None and id(optimizer) not in seen:
        seen.add(id(optimizer))
        is_wrapper = type(optimizer).__module__.startswith("accelerate.")
        if not is_wrapper and any(hasattr(optimizer, method) for method in ("train", "eval")):
            return True
        optimizer = getattr(optimizer, "optimizer", None)
    return False


def may_change_its_weights(model: Any) -> bool:
    """Whether a forward pass may write to parameters, as custom modules and hooks sometimes do."""
    for module in model.modules():
        hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
        if (
            not is_known_module(type(module).__module__)
            or getattr(module, "max_norm", None) is not None  # Embedding renormalizes in place
            or hooks
        ):
            return True
    return False


def late_optimizers(optimizers: Iterable[Any], *, with_parameters: bool) -> list[Any] | None:
    """The `overlap` argument for a save."""
    steady = [each for each in optimizers if not _has_modes(each)]
    return (steady if with_parameters else list(map(_MomentsOf, steady))) or None
