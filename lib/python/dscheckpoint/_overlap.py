"""Overlapped capture: which tensors may be copied late, and the check that they held still."""

from collections.abc import Callable, Iterable
from typing import Any

from ._dtensor import local_of
from ._encode import Encoded
from ._errors import UsageError
from ._sharded import is_dtensor
from ._tensors import torch_support


def _stepped_tensors(optimizers: list[Any]) -> dict[int, tuple[Any, Any]]:
    """The tensors that change only in a step, parameters and optimizer state, by address.
    Each comes with the DTensor around it, which counts the changes, or else with itself."""
    found = []
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            found.extend(group["params"])
        for state in optimizer.state.values():
            found.extend(state.values() if isinstance(state, dict) else (state,))
    is_dense = torch_support().is_dense
    stepped = {}
    for each in found:
        if is_dense(each):
            stepped[each.data_ptr()] = each, each
        elif is_dtensor(each) and is_dense(local := local_of(each)):
            stepped[local.data_ptr()] = local, each
    return stepped


class Overlap:
    def __init__(self, encoded: Encoded, optimizers: Any) -> None:
        self._optimizers = list(optimizers) if isinstance(optimizers, Iterable) else [optimizers]
        if not all(hasattr(each, "register_step_pre_hook") for each in self._optimizers):
            raise UsageError("overlap takes a torch optimizer, or several")
        stepped = _stepped_tensors(self._optimizers)
        self.names: list[str] = []
        self._watched: list[tuple[str, Any, int]] = []
        self._hooks: list[Any] = []
        for name, tensor in encoded.torch_tensors:
            live, outer = stepped.get(tensor.data_ptr(), (None, None))
            # A larger tensor that starts there may also hold what the forward pass changes.
            if live is None or (live is not tensor and live.nbytes != tensor.nbytes):
                continue
            # One that came from `.data` has a count of its own.
            counters = (tensor,) if tensor is outer else (tensor, live, outer)
            try:
                self._watched += [(name, each, each._version) for each in counters]
            except RuntimeError:
                continue  # an inference tensor does not count its changes
            self.names.append(name)

    def guard(self, fence: Callable[[], None]) -> None:
        for optimizer in self._optimizers:
            self._hooks.append(optimizer.register_step_pre_hook(lambda *_: fence()))

    def changed(self) -> str | None:
        return next((name for name, t, version in self._watched if t._version != version), None)

    def release(self) -> None:
        """It must not be called from a hook: torch is then iterating over them."""
        for hook in self._hooks:
            hook.remove()
