"""Gives an optimizer's moments the memory layout of their parameters after a load.

A fused optimizer walks a parameter and its moments in memory order, so it pairs the wrong elements
when their strides differ, and `Optimizer.load_state_dict` keeps whatever strides it is given. The
strides differ when a checkpoint records none, or when the model's layout has since been changed.
"""

import gc
import sys
import weakref
from collections.abc import Iterator
from typing import Any

Layouts = dict[tuple[int, str], Any]  # meta tensors, by the parameter's id and the moment's name

_waiting: weakref.WeakSet[Any] = weakref.WeakSet()  # the optimizers that have our hook


def match_parameter_layouts(optimizer: Any, earlier: Layouts | None = None) -> None:
    """Replaces each tensor in `optimizer.state` that has its parameter's shape, but other strides.

    Call it after `load_state_dict`. A moment that is in `earlier`, a result of layouts_of() from
    before the load, gets that layout instead: DeepSpeed gives SGD row-major momentum of its own.
    """
    for parameter, state in _states(optimizer):
        for name, value in state.items():
            like = (earlier or {}).get((id(parameter), name), _local_part(parameter))
            state[name] = _in_layout_of(like, value, parameter)


def layouts_of(optimizer: Any) -> Layouts:
    import torch

    return {
        (id(parameter), name): torch.empty_like(local, device="meta")
        for parameter, state in _states(optimizer)
        for name, value in state.items()
        if (local := _local_part(value)) is not None
    }


def _states(optimizer: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Each parameter with its state. It looks through wrappers that keep the real optimizer in an
    attribute named `optimizer`, as those of Accelerate, Lightning and DeepSpeed do."""
    seen: set[int] = set()
    while optimizer is not None and id(optimizer) not in seen:
        seen.add(id(optimizer))
        states = getattr(optimizer, "state", None)
        if isinstance(states, dict):
            yield from ((key, each) for key, each in states.items() if isinstance(each, dict))
        optimizer = getattr(optimizer, "optimizer", None)


def saved_groups(state: Any, depth: int = 4) -> Iterator[dict[str, Any]]:
    """The parameter groups of each optimizer's state_dict() within `depth` levels of `state`."""
    if isinstance(state, dict) and "state" in state and type(state.get("param_groups")) is list:
        yield from (group for group in state["param_groups"] if isinstance(group, dict))
    elif depth and isinstance(state, dict | list | tuple):
        for each in state.values() if isinstance(state, dict) else state:
            if isinstance(each, dict | list | tuple):
                yield from saved_groups(each, depth - 1)


def match_at_next_load() -> None:
    """For a load that returns a state and never sees the optimizer: the next `load_state_dict` of
    each existing optimizer that has a strided parameter ends with match_parameter_layouts()."""
    if (module := sys.modules.get("torch.optim")) is None:
        return
    classes = set(map(id, _with_subclasses(module.Optimizer)))
    # torch keeps no list of its optimizers.
    for optimizer in [each for each in gc.get_objects() if id(type(each)) in classes]:
        groups = vars(optimizer).get("param_groups", ())  # a wrapper has none of its own
        is_strided = any(not each.is_contiguous() for group in groups for each in _dense(group))
        if is_strided and optimizer not in _waiting:
            _hook_once(optimizer)


def match_fused_at_next_load(state: Any) -> None:
    """Does match_at_next_load() if `state` holds that of a fused optimizer."""
    if any(group.get("fused") for group in saved_groups(state)):
        match_at_next_load()


def _with_subclasses(cls: type) -> set[type]:
    return {cls}.union(*map(_with_subclasses, cls.__subclasses__()))


def _dense(group: dict[str, Any]) -> Iterator[Any]:
    return (local for local in map(_local_part, group["params"]) if local is not None)


def _hook_once(optimizer: Any) -> None:
    def hook(loaded: Any) -> None:
        match_parameter_layouts(loaded)
        # torch is iterating over its hooks, which survives only the removal of the last one.
        if next(reversed(handle.hooks_dict_ref())) == handle.id:
            handle.remove()
            _waiting.discard(loaded)

    handle = optimizer.register_load_state_dict_post_hook(hook)
    _waiting.add(optimizer)


def _in_layout_of(like: Any, value: Any, parameter: Any) -> Any:
    import torch

    ours = _local_part(value)
    if ours is None or like is None or ours.shape != like.shape:
        return value
    # Optimizers make their moments with zeros_like(), which also closes a parameter's gaps.
    if ours.stride() == torch.empty_like(like, device="meta").stride():
        return value
    moved = torch.empty_like(like, dtype=ours.dtype, device=ours.device).copy_(ours.detach())
    if ours is value:
        return moved
    return type(value).from_local(
        moved, value.device_mesh, value.placements, shape=value.shape, stride=parameter.stride()
    )


def _local_part(value: Any) -> Any:
    """The ordinary dense tensor that `value` is, or that a DTensor holds. Otherwise None."""
    import torch

    local = getattr(value, "_local_tensor", value)
    ordinary = type(local) is torch.Tensor or isinstance(local, torch.nn.Parameter)
    return local if ordinary and local.layout == torch.strided else None
