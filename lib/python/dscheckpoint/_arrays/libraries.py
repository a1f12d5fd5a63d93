"""The array libraries, and which of them a value belongs to. Only NumPy is always imported."""

from typing import Any

import numpy as np

from .._errors import UsageError
from .adapter import ArrayAdapter
from .numpy import NumpyAdapter
from .tensors import is_torch_tensor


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


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_torch_tensor(value)


def can_save(value: object) -> bool:
    """A subclass of NumPy's array may mean more than its elements, as a masked one does."""
    return type(value) is np.ndarray or type(value) is np.memmap or is_torch_tensor(value)


class Adapters:
    """Those of one save or load, each made when it is first needed."""

    def __init__(self, map_location: Any = None) -> None:
        self._map_location = map_location
        self._by_library: dict[str, ArrayAdapter] = {"numpy": NumpyAdapter()}

    def of_library(self, library: str) -> ArrayAdapter:
        if library not in self._by_library:
            self._by_library[library] = torch_support().TorchAdapter(self._map_location)
        return self._by_library[library]

    def of_tag(self, tag: str) -> ArrayAdapter:
        return self.of_library("torch" if tag == "tensor" else "numpy")

    def of_dtype(self, dtype: Any) -> ArrayAdapter:
        return self.of_library("torch" if type(dtype).__module__ == "torch" else "numpy")

    def of_array(self, array: object) -> ArrayAdapter:
        return self.of_library("torch" if is_torch_tensor(array) else "numpy")
