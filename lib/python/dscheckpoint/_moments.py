"""Gives an optimizer's moments the memory layout of their parameters after a load.

A fused optimizer walks a parameter and its moments in memory order, so it pairs the wrong elements
when their strides differ, and `Optimizer.load_state_dict` keeps whatever strides it is given. The
strides differ when a checkpoint records none, or when the model's layout has changed since the save.
"""

from typing import Any

import torch


def match_parameter_layouts(optimizer: Any) -> None:
    """Replaces each tensor in `optimizer.state` that has its parameter's shape, but other strides.

    Call it after `load_state_dict`. It looks through wrappers that keep the real optimizer in an
    attribute named `optimizer`, as those of Accelerate, Lightning and DeepSpeed do.
    """
    seen: set[int] = set()
    while optimizer is not None and id(optimizer) not in seen:
        seen.add(id(optimizer))
        states = getattr(optimizer, "state", None)
        for parameter, state in states.items() if isinstance(states, dict) else ():
            if isinstance(parameter, torch.Tensor) and isinstance(state, dict):
                for name, value in state.items():
                    state[name] = _in_layout_of(parameter, value)
        optimizer = getattr(optimizer, "optimizer", None)


def _in_layout_of(parameter: Any, value: Any) -> Any:
    ours, theirs = _local_part(value), _local_part(parameter)
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return value
    # Optimizers make their moments with zeros_like(), which also closes a parameter's gaps.
    if ours.stride() == torch.empty_like(theirs, device="meta").stride():
        return value
    moved = torch.empty_like(theirs, dtype=ours.dtype, device=ours.device).copy_(ours.detach())
    if ours is value:
        return moved
    return type(value).from_local(
        moved, value.device_mesh, value.placements, shape=value.shape, stride=parameter.stride()
    )


def _local_part(value: Any) -> Any:
    """The ordinary dense tensor that `value` is, or that a DTensor holds. Otherwise None."""
    local = getattr(value, "_local_tensor", value)
    ordinary = type(local) is torch.Tensor or isinstance(local, torch.nn.Parameter)
    return local if ordinary and local.layout == torch.strided else None
