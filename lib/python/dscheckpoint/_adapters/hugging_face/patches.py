"""Replaces other packages' functions for one thread, during one call of a framework.

A module attribute is visible to every thread, and a module that is imported meanwhile may keep the
replacement for good. So a replacement holds no state: it asks the calling thread for a handler, and
without one it is the original function.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import safetensors.torch  # noqa: F401 (so that there is something to replace)

# A handler gets the original function, and then the arguments of the call.
Handler = Callable[..., Any]


class Patch:
    """One function, under the name that each of the modules in `places` has for it."""

    def __init__(self, places: Mapping[str, str]) -> None:
        self._places = places
        self._of_thread = threading.local()
        self._lock = threading.RLock()
        self._user_count = 0
        self._originals: dict[int, tuple[Any, Any]] = {}  # with its replacement, by that one's id
        self._earlier_modules: set[str] = set()

    @contextlib.contextmanager
    def handled_by(self, handler: Handler) -> Iterator[None]:
        outer = getattr(self._of_thread, "handler", None)
        with self._lock:
            self._user_count += 1
        try:
            with self._lock:
                self._install()
            self._of_thread.handler = handler
            yield
        finally:
            self._of_thread.handler = outer
            with self._lock:
                self._user_count -= 1
                if self._user_count == 0:
                    self._uninstall()

    def _replacement_for(self, original: Any) -> Any:
        @functools.wraps(original)
        def replacement(*positional: Any, **named: Any) -> Any:
            handler = getattr(self._of_thread, "handler", None)
            if handler is None:
                return original(*positional, **named)
            return handler(original, *positional, **named)

        return replacement

    def _install(self) -> None:
        if not self._originals:
            self._earlier_modules = set(sys.modules)
        for module_name, name in self._places.items():
            module = sys.modules.get(module_name)
            found = getattr(module, name, None)
            if found is not None and id(found) not in self._originals:
                replacement = self._replacement_for(found)
                self._originals[id(replacement)] = found, replacement
                setattr(module, name, replacement)

    def _uninstall(self) -> None:
        """Also gives the original to modules that have imported the replacement."""
        for module_name in {*self._places, *(set(sys.modules) - self._earlier_modules)}:
            members = getattr(sys.modules.get(module_name), "__dict__", {})
            for name, value in list(members.items()):
                if id(value) in self._originals:
                    members[name] = self._originals[id(value)][0]
        self._originals.clear()


TORCH_SAVE = Patch({"torch": "save"})
TORCH_LOAD = Patch({"torch": "load"})
SAVE_FILE = Patch(
    {
        "safetensors.torch": "save_file",
        "transformers.modeling_utils": "safe_save_file",
        "peft.peft_model": "safe_save_file",
        "accelerate.utils.other": "safe_save_file",
    }
)
LOAD_FILE = Patch(
    {
        "safetensors.torch": "load_file",
        "transformers.trainer_utils": "safe_load_file",
        "peft.utils.save_and_load": "safe_load_file",
    }
)
SORT_CHECKPOINTS = Patch({"transformers.trainer": "sort_checkpoints"})
SAVE_FSDP_MODEL, SAVE_FSDP_OPTIMIZER, LOAD_FSDP_MODEL, LOAD_FSDP_OPTIMIZER = (
    Patch(dict.fromkeys(("transformers.trainer", "accelerate.accelerator"), f"{verb}_fsdp_{what}"))
    for verb in ("save", "load")
    for what in ("model", "optimizer")
)
