"""What the Lightning plugin needs from the objects that call it.

Lightning tells a CheckpointIO nothing about its strategy, its Trainer or a plugin that wraps it, so
this module finds them on the call stack. They are known by the names of their classes, because
Lightning is published under two names, each with its own copy of every class.
"""

import importlib
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from .._errors import UsageError
from .._loading.moments import match_parameter_layouts

# These strategies write or read some checkpoints by themselves, and fail on a folder of ours.
_BYPASSING = ("FSDPStrategy", "XLAFSDPStrategy", "ModelParallelStrategy", "DeepSpeedStrategy")
_PACKAGES = ("lightning.", "lightning_fabric.", "pytorch_lightning.")


def _lightning_classes(value: object) -> dict[str, type]:
    """The ancestors of the value's class that belong to Lightning, by name."""
    return {
        cls.__name__: cls for cls in type(value).__mro__ if cls.__module__.startswith(_PACKAGES)
    }


def _find_caller(class_name: str) -> Any:
    """The nearest object of that class that has a method running on this thread, or None."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        is_lightnings = str(frame.f_globals.get("__name__")).startswith(_PACKAGES)
        if is_lightnings and class_name in _lightning_classes(owner := frame.f_locals.get("self")):
            return owner
        frame = frame.f_back
    return None


def find_strategy() -> Any:
    """The calling strategy, or None. Refuses one that could not resume from what it saves."""
    strategy = _find_caller("Strategy")
    for name in _BYPASSING:
        if name in _lightning_classes(strategy):
            raise UsageError(
                f"{name} reads and writes checkpoints without its CheckpointIO, so it could not "
                "resume from this plugin's; remove dscheckpoint's CheckpointIO from the plugins"
            )
    return strategy


def trainer_of(strategy: Any) -> Any:
    """The Trainer that `strategy` belongs to. None for Fabric's strategies, and for None."""
    return getattr(getattr(strategy, "lightning_module", None), "_trainer", None)


def match_layouts_when_training_starts(trainer: Any) -> None:
    """A Trainer reads its checkpoint before it has any optimizer, so a callback does this later."""
    if trainer.state.fn != "fit":
        return
    package = _lightning_classes(trainer)["Trainer"].__module__.partition(".trainer")[0]
    base: Any = importlib.import_module(package).Callback

    class MatchLayouts(base):  # type: ignore[misc]
        def on_train_start(self, trainer: Any, *_: Any) -> None:
            for optimizer in trainer.optimizers:
                match_parameter_layouts(optimizer)
            self.leave(trainer)

        def leave(self, trainer: Any, *_: Any) -> None:
            # The Trainer is iterating over the old list.
            trainer.callbacks = [each for each in trainer.callbacks if each is not self]

        on_fit_end = on_exception = leave

    trainer.callbacks = [MatchLayouts(), *trainer.callbacks]


def after_queued_saves(removal: Callable[[], None], must_block: bool) -> None:
    """Runs `removal` now or, under an AsyncCheckpointIO, once its queued saves have succeeded.

    That wrapper would otherwise remove the old checkpoint before the new one is written.
    """
    wrapper = _find_caller("AsyncCheckpointIO")
    executor = getattr(wrapper, "_executor", None)
    if executor is None:
        return removal()

    def remove_unless_failed() -> None:
        try:
            if wrapper._error is None:
                removal()
        except BaseException as error:
            wrapper._error = error  # which the wrapper raises at its next save, or at the end

    queued = executor.submit(remove_unless_failed)
    if must_block:
        queued.result()
