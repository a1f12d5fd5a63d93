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
    pairs = [(local_of(each) if is_dtensor(each) else each, each) for each in found]
    return {local.data_ptr(): (local, outer) for local, outer in pairs if is_dense(local)}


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
            if live is None or live.nbytes != tensor.nbytes:
                continue
            if tensor.is_inference() or live.is_inference():
                continue  # it does not count its changes
            self.names.append(name)
            # One that came from `.data` has a count of its own.
            self._watched += [(name, each, each._version) for each in (tensor, live, outer)]

    def guard(self, fence: Callable[[], None]) -> None:
        for optimizer in self._optimizers:
            self._hooks.append(optimizer.register_step_pre_hook(lambda *_: fence()))

    def changed(self) -> str | None:
        return next((name for name, t, version in self._watched if t._version != version), None)

    def release(self) -> None:
        """It must not be called from a hook: torch is then iterating over them."""
        for hook in self._hooks:
            hook.remove()
