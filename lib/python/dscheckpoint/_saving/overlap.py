"""Overlapped capture: which tensors may be copied late, and the check that they held still."""

import functools
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from .._arrays.dtensor import local_of
from .._arrays.libraries import torch_support
from .._arrays.sharded import is_dtensor
from .._errors import UsageError
from .._state.encode import Encoded

_STEP_WRAPPER = ("torch.optim.optimizer", "wrapper")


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


def _storage_of(tensor: Any) -> int:
    return int(tensor.untyped_storage().data_ptr())


def _unwrapped(optimizer: Any) -> Any:
    """Accelerate and Lightning wrap an optimizer in one that has torch's methods for hooks, but
    never runs any itself."""
    if not hasattr(optimizer, "register_step_pre_hook"):
        raise UsageError("overlap takes a torch optimizer, or several")
    seen = set()
    while id(optimizer) not in seen and optimizer is not None:
        if "_optimizer_step_pre_hooks" in getattr(optimizer, "__dict__", ()):
            return optimizer
        seen.add(id(optimizer))
        optimizer = getattr(optimizer, "optimizer", None)
    raise UsageError("overlap was given an optimizer that runs no hooks; give the one inside it")


def _changes_tensors_outside_step(optimizer: Any) -> bool:
    """Whether it has methods of its own, which no hook announces. Schedule-free optimizers move the
    parameters in eval() and train(), and others swap in averaged weights through `.data`."""
    base = sys.modules["torch.optim.optimizer"].Optimizer
    return any(
        callable(member) and not name.startswith("_") and not hasattr(base, name)
        for cls in type(optimizer).__mro__
        for name, member in vars(cls).items()
    )


def _inside_step() -> bool:
    """Whether this call has interrupted an optimizer's step, as a signal handler can."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == _STEP_WRAPPER:
            return True
        frame = frame.f_back
    return False


_guarding: dict["Overlap", Callable[[], None]] = {}  # each with its fence


def _before_step(optimizer: Any, *_: object) -> None:
    for overlap, fence in list(_guarding.items()):
        if overlap.is_changed_by(optimizer):
            fence()


@functools.cache
def _add_hook() -> None:
    """One hook for all optimizers, which stays: each change of the hooks recompiles a compiled
    step. It also sees an optimizer that was not named, whose fused kernel counts no change."""
    register = sys.modules["torch.optim.optimizer"].register_optimizer_step_pre_hook
    register(sys.modules["torch"].compiler.disable(_before_step))


class Overlap:
    def __init__(self, encoded: Encoded, optimizers: Any) -> None:
        given = list(optimizers) if isinstance(optimizers, Iterable) else [optimizers]
        unwrapped = [_unwrapped(each) for each in given]
        # Where the hook cannot guard the tensors, everything is copied at once. In the middle of a
        # step, it may have run already.
        is_safe = not _inside_step() and not any(map(_changes_tensors_outside_step, unwrapped))
        self._optimizers = unwrapped if is_safe else []
        stepped = _stepped_tensors(self._optimizers)
        self.names: list[str] = []
        self._watched: list[tuple[str, Any, int]] = []
        self._storages: set[int] = set()
        for name, tensor in encoded.torch_tensors:
            live, outer = stepped.get(tensor.data_ptr(), (None, None))
            # A larger tensor that starts there may also hold what the forward pass changes.
            if live is None or (live is not tensor and live.nbytes != tensor.nbytes):
                continue
            if torch_support().is_single_threaded(tensor.device):
                continue  # a late copy would run beside the caller's own work on that device
            # One that came from `.data` has a count of its own.
            counters = (tensor,) if tensor is outer else (tensor, live, outer)
            try:
                self._watched += [(name, each, each._version) for each in counters]
            except RuntimeError:
                continue  # an inference tensor does not count its changes
            self.names.append(name)
            self._storages.add(_storage_of(tensor))

    def guard(self, fence: Callable[[], None]) -> None:
        if self._optimizers:
            _add_hook()
            _guarding[self] = fence

    def is_changed_by(self, optimizer: Any) -> bool:
        return any(optimizer is each for each in self._optimizers) or any(
            _storage_of(tensor) in self._storages
            for tensor, _ in _stepped_tensors([optimizer]).values()
        )

    def changed(self) -> str | None:
        return next((name for name, t, version in self._watched if t._version != version), None)

    def release(self) -> None:
        _guarding.pop(self, None)
