"""The array libraries, and which of them a value belongs to. Only NumPy is always imported."""

import functools
import importlib.util
import sys
from typing import Any, Literal

import numpy as np

from .._errors import UsageError
from .adapter import ArrayAdapter, Node
from .numpy import NumpyAdapter
from .tensors import is_jax_array, is_jax_template, is_torch_tensor

Framework = Literal["torch", "jax", "numpy"]


def checked_framework(framework: str | None) -> str | None:
    if framework not in (None, "torch", "jax", "numpy"):
        raise UsageError(f"framework is {framework!r}, and must be 'torch', 'jax' or 'numpy'")
    return framework


def usual_framework() -> str:
    """For tensors that do not say whose they are."""
    return "torch" if sys.modules.get("torch") or importlib.util.find_spec("torch") else "numpy"


def torch_support() -> Any:
    try:
        from . import torch as _torch
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise UsageError(
            "it needs torch, which is not installed; install it, or load just the tensors with "
            "framework='numpy'"
        ) from None
    return _torch


def jax_support() -> Any:
    if importlib.util.find_spec("jax") is None:
        raise UsageError("it needs JAX, which is not installed")
    from . import jax as _jax

    return _jax


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_torch_tensor(value) or is_jax_template(value)


def can_save(value: object) -> bool:
    """A subclass of NumPy's array may mean more than its elements, as a masked one does."""
    return type(value) in (np.ndarray, np.memmap) or is_torch_tensor(value) or is_jax_array(value)


class Adapters:
    """Those of one save or load, each made when it is first needed."""

    def __init__(self, map_location: Any = None) -> None:
        self._map_location = map_location
        self._by_library: dict[str, ArrayAdapter] = {"numpy": NumpyAdapter()}

    def of_library(self, library: str) -> ArrayAdapter:
        if library not in self._by_library:
            self._by_library[library] = (
                jax_support().JaxAdapter()
                if library == "jax"
                else torch_support().TorchAdapter(self._map_location)
            )
        return self._by_library[library]

    def follow_caller(self) -> None:
        for adapter in self._by_library.values():
            adapter.follow_caller()

    def of_tag(self, tag: str) -> ArrayAdapter:
        return self.of_library("torch" if tag == "tensor" else "numpy")

    @functools.cached_property
    def _has_jax(self) -> bool:
        return importlib.util.find_spec("jax") is not None

    def of_node(self, tag: str, node: Node, framework: str | None) -> ArrayAdapter:
        """What NumPy saved comes back as NumPy's, whatever the framework."""
        if tag != "tensor" and "jax" not in node:
            return self.of_library("numpy")
        saved_by = "torch" if tag == "tensor" else "jax" if self._has_jax else "numpy"
        return self.of_library(framework or saved_by)

    def of_dtype(self, dtype: Any) -> ArrayAdapter:
        return self.of_library("torch" if type(dtype).__module__ == "torch" else "numpy")

    def of_array(self, array: object) -> ArrayAdapter:
        if is_jax_template(array):
            return self.of_library("jax")
        return self.of_library("torch" if is_torch_tensor(array) else "numpy")
