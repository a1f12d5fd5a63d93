"""Serves a model whose parameters are DTensors although the framework does not run FSDP.

Tensor parallelism gives such a model, and so does from_pretrained() with a distributed_config. The
frameworks would save only rank 0's pieces of it. So for the length of a save or a load they are
told that they run FSDP, and fsdp.py then answers the calls that they make.
"""

import contextlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from accelerate.utils import DistributedType

from ..._arrays.sharded import is_dtensor
from ..._errors import UsageError
from .folders import is_ours, is_placeholder
from .fsdp import STAND_IN_PLUGIN, Slot


def refuse_unserved_sharding(model: Any) -> None:
    """Under these, the ranks may hold different plain tensors, of which only rank 0's are saved."""
    sharding = getattr(getattr(model, "config", None), "distributed_config", None)
    if any((getattr(sharding, size, None) or 1) > 1 for size in ("pp_size", "ep_size")):
        raise UsageError("pipeline and expert parallelism are not served")


def is_used(accelerator: Any, models: Collection[Any]) -> bool:
    for model in models:
        refuse_unserved_sharding(model)
    if accelerator.is_fsdp2 or accelerator.distributed_type == DistributedType.DEEPSPEED:
        return False
    if any(is_dtensor(each) for model in models for each in model.parameters()):
        return True
    layout = accelerator.parallelism_config
    if models and layout is not None and layout.tp_enabled:
        raise UsageError("tensor parallelism is served only if the model's parameters are DTensors")
    return False


def holds_pieces(folder: Any) -> bool:
    """Whether an adapter has saved a sharded model there."""
    if folder is None or not is_ours(Path(folder)):
        return False
    return any(is_placeholder(Path(folder, name)) for name in Slot.of_model(0).names)


@contextlib.contextmanager
def _having(members: dict[str, Any], **values: Any) -> Iterator[None]:
    before = {name: members[name] for name in values if name in members}
    members.update(values)
    try:
        yield
    finally:
        for name in values:
            del members[name]
        members.update(before)


def accelerator_as_fsdp(accelerator: Any) -> contextlib.AbstractContextManager[None]:
    state = vars(accelerator.state)
    return _having(state, distributed_type=DistributedType.FSDP, fsdp_plugin=STAND_IN_PLUGIN)


@contextlib.contextmanager
def trainer_as_fsdp(trainer: Any) -> Iterator[None]:
    with (
        _having(vars(trainer), is_fsdp_enabled=True),
        _having(vars(trainer.accelerator.state), fsdp_plugin=STAND_IN_PLUGIN),
    ):
        yield


def without_collectives(model: Any) -> contextlib.AbstractContextManager[None]:
    """Lets rank 0 alone call save_pretrained(), for the config."""
    return _having(
        vars(model),
        gather_sharded_state_dict_for_save=lambda _model, state, *_, **__: state,
        barrier_after_gathered_checkpoint_save=lambda *_: None,
    )
