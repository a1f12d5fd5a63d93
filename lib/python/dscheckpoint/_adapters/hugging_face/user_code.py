"""Tells the frameworks' own code, whose behaviour the adapters know, from a user's code."""

from types import FrameType
from typing import Any

_KNOWN_PACKAGES = frozenset(
    {"accelerate", "deepspeed", "huggingface_hub", "peft", "safetensors", "torch", "transformers"}
    | {"contextlib", "functools", __name__.partition(".")[0]}
)


def is_known_module(name: object) -> bool:
    return str(name).partition(".")[0] in _KNOWN_PACKAGES


def is_user_function(function: Any) -> bool:
    """Judges by where the code is defined, since functools.wraps() copies `__module__`. A
    decorator and the function inside it both count."""
    function = getattr(function, "__func__", function)
    if not is_known_module(getattr(function, "__globals__", {}).get("__name__")):
        return True
    return hasattr(function, "__wrapped__") and is_user_function(function.__wrapped__)


def overriders(instance: Any, method: str) -> list[type]:
    """The classes that give `instance` a user's version of the method. A version that was set on
    the instance itself counts for its class."""
    owners = [(type(instance), getattr(instance, "__dict__", {}))]
    owners += [(cls, vars(cls)) for cls in type(instance).__mro__]
    return [
        cls for cls, members in owners if method in members and is_user_function(members[method])
    ]


def has_user_frame(innermost: FrameType | None, outermost: FrameType) -> bool:
    """Whether a user's code lies between two frames of the call stack."""
    frame = innermost
    while frame is not None and frame is not outermost:
        if not is_known_module(frame.f_globals.get("__name__")):
            return True
        frame = frame.f_back
    return False
