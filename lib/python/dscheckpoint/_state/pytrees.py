"""The classes that JAX knows as containers, such as Flax's. Such a node is saved as a dictionary of
its children. A dataclass's static numbers and strings are saved beside them. What else JAX holds to
be static, such as a function, comes from the template of a load."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .._errors import UsageError, full_name
from . import registry

_KEY_FIELDS = ("key", "name", "idx")  # of JAX's kinds of key


class Opened(NamedTuple):
    children: dict[Any, Any]
    make: Callable[[list[Any]], Any]

    def rebuilt(self, values: Mapping[Any, Any]) -> Any:
        """The children that `values` lacks stay as they are."""
        return self.make([values.get(key, child) for key, child in self.children.items()])


def _static_names(value: Any) -> list[str]:
    pytree = opened(value) if dataclasses.is_dataclass(value) else None
    if pytree is None:
        return []
    return [each.name for each in dataclasses.fields(value) if each.name not in pytree.children]


def static_fields(value: Any) -> dict[str, Any]:
    """Those that may count something, such as an epoch or a phase of training."""
    values = {name: getattr(value, name, None) for name in _static_names(value)}
    return {name: each for name, each in values.items() if type(each) in (bool, int, float, str)}


def with_static_fields(value: Any, saved: Mapping[str, Any]) -> Any:
    names = [name for name in _static_names(value) if name in saved] if saved else []
    if names:
        value = copy.copy(value)  # unflatten may hand out an instance that it keeps
    for name in names:
        object.__setattr__(value, name, saved[name])
    return value


def is_named_tuple(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def opened_tuple(value: Any) -> Opened:
    children = dict(zip(value._fields, value, strict=True))
    return Opened(children, lambda parts: tuple.__new__(type(value), parts))


def _plain_key(key: Any) -> Any:
    return next((getattr(key, name) for name in _KEY_FIELDS if hasattr(key, name)), str(key))


def opened(value: Any) -> Opened | None:
    """None for a leaf, and for what is saved as itself: Python's containers, registered classes."""
    trees = sys.modules.get("jax.tree_util")
    if (
        trees is None
        or type(value).__module__ in ("builtins", "collections")
        or is_named_tuple(value)
        or trees.all_leaves([value])
        or registry.is_registered(type(value))
    ):
        return None
    pairs, structure = trees.tree_flatten_with_path(value, lambda each: each is not value)
    children = {_plain_key(path[0]): child for path, child in pairs}
    if len(children) < len(pairs):
        raise UsageError(f"two children of a {full_name(type(value))} have the same key")
    return Opened(children, structure.unflatten)
