"""Empty tensors that stand for weights which DeepSpeed ZeRO-3 keeps elsewhere."""

import gc
import sys
from functools import cached_property
from typing import Any, NamedTuple

from .._errors import UsageError

ADVICE = (
    "call dscheckpoint.deepspeed.install(engine) and use the engine's own checkpoint methods, or "
    "gather the parameters first with deepspeed.zero.GatheredParameters"
)


class WithPlaceholders(NamedTuple):
    """A value whose placeholders are meant to be saved. It loads as the value."""

    value: Any


def _is_partitioned(tensor: Any) -> bool:
    return hasattr(tensor, "ds_id") and not tensor.numel() and getattr(tensor, "ds_numel", 1) != 0


class Placeholders:
    """Recognises them during one save or load."""

    @cached_property
    def _storages(self) -> dict[int, Any]:
        """Those of all partitioned parameters. state_dict() detaches a parameter, which drops
        DeepSpeed's attributes but keeps its storage, and DeepSpeed has no list of them."""
        if "deepspeed" not in sys.modules:
            return {}
        parameter = sys.modules["torch"].nn.Parameter
        found = (each for each in gc.get_objects() if issubclass(type(each), parameter))
        storages = (each.untyped_storage() for each in found if _is_partitioned(each))
        return {storage._cdata: storage for storage in storages}

    def check(self, tensor: Any) -> None:
        """Refuses a placeholder. `tensor` is a torch tensor with no elements."""
        if _is_partitioned(tensor) or (
            tensor.dim() == 1 and tensor.untyped_storage()._cdata in self._storages
        ):
            raise UsageError(
                f"it is the empty placeholder of a DeepSpeed ZeRO-3 parameter; {ADVICE}"
            )

    def may_be_copy(self, tensor: Any) -> bool:
        """A copy of one, as from .cpu() or .clone(), cannot be told from any other empty tensor."""
        return bool(tensor.dim() == 1 and tensor.is_floating_point() and self._storages)
