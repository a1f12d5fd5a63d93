"""Classes that are saved as plain values and rebuilt by code that this process chose.

A checkpoint names a class only by its registered name. Loading never imports or calls anything
that the file picks.
"""

import argparse
import collections
import dataclasses
import enum
import pathlib
import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ._errors import UsageError

_Class = TypeVar("_Class", bound=type)
_Convert = Callable[[Any], Any]


class Registration(NamedTuple):
    name: str
    encode: _Convert
    decode: _Convert

    def rebuild(self, plain: Any) -> Any:
        try:
            return self.decode(plain)
        except Exception as error:  # the class has changed, which is no damage to pass over
            raise UsageError(f"cannot rebuild a {self.name}: {error!r}") from error


_by_class: dict[type, Registration] = {}
_by_name: dict[str, tuple[type, Registration]] = {}


def full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def register(
    cls: _Class,
    name: str | None = None,
    *,
    encode: _Convert | None = None,
    decode: _Convert | None = None,
) -> _Class:
    """Lets instances of exactly `cls` be saved and loaded. It also works as a decorator.

    `encode` turns one into anything that can be saved, and `decode` turns that back. A dataclass,
    a named tuple or an enum needs neither. `name` goes into the checkpoint, so give one if the
    class may move or be renamed.
    """
    if encode is None and decode is None:
        encode, decode = _default_conversions(cls)
    if encode is None or decode is None:
        raise UsageError("register() needs both encode and decode, or neither")
    registration = Registration(name or full_name(cls), encode, decode)
    holder, _ = _by_name.get(registration.name, (cls, None))
    # A notebook cell that is run again defines its class again.
    if full_name(holder) != full_name(cls):
        raise UsageError(f"the name {registration.name!r} is taken by {full_name(holder)}")
    _by_class[cls] = registration
    _by_name[registration.name] = (cls, registration)
    return cls


def _default_conversions(cls: Any) -> tuple[_Convert, _Convert]:
    if issubclass(cls, enum.Enum):
        return lambda member: member.value, cls
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return lambda value: value._asdict(), lambda fields: cls(**fields)
    if not dataclasses.is_dataclass(cls):
        raise UsageError(f"register() needs encode and decode for {full_name(cls)}")
    known = dataclasses.fields(cls)

    def rebuild(values: dict[str, Any]) -> Any:
        computed = {each.name: values.pop(each.name) for each in known if not each.init}
        instance = cls(**values)  # type: ignore[operator]
        for field_name, value in computed.items():
            object.__setattr__(instance, field_name, value)
        return instance

    return lambda value: {each.name: getattr(value, each.name) for each in known}, rebuild


def for_class(cls: type) -> Registration | None:
    if cls not in _by_class and sys.modules.get("torch") is not None:
        from . import _torch  # noqa: F401  (it registers torch's own classes)
    return _by_class.get(cls)


def for_name(name: str) -> Registration:
    if name not in _by_name and name.startswith("torch."):
        from ._tensors import torch_support

        torch_support()
    if name not in _by_name:
        raise UsageError(f"it is a {name}: call dscheckpoint.register() for that class first")
    return _by_name[name][1]


def _python_generator(state: Any) -> random.Random:
    generator = random.Random()
    generator.setstate(state)
    return generator


_BIT_GENERATORS = {
    name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}


def _bit_generator_state(state: Any) -> Any:
    if state["bit_generator"] not in _BIT_GENERATORS:
        raise UsageError(f"the bit generator {state['bit_generator']} is not one of NumPy's")
    return state


def _bit_generator(state: Any) -> Any:
    generator = _BIT_GENERATORS[state["bit_generator"]]()
    generator.state = state
    return generator


def _legacy_generator(state: Any) -> np.random.RandomState:
    generator = np.random.RandomState(_BIT_GENERATORS[state["bit_generator"]]())
    generator.set_state(state)
    return generator


_FACTORIES = {str(each): each for each in (None, bool, dict, float, int, list, set, str, tuple)}


def _defaultdict_parts(value: Any) -> Any:
    if str(value.default_factory) not in _FACTORIES:
        raise UsageError("a defaultdict's factory must be a built-in type, such as list or int")
    return str(value.default_factory), dict(value)


def _register_standard_classes() -> None:
    def by_arguments(cls: type, arguments: _Convert, name: str | None = None) -> None:
        register(cls, name, encode=arguments, decode=lambda values: cls(*values))

    by_arguments(complex, lambda value: (value.real, value.imag))
    by_arguments(bytearray, lambda value: (bytes(value),))
    by_arguments(range, lambda value: (value.start, value.stop, value.step))
    by_arguments(slice, lambda value: (value.start, value.stop, value.step))
    by_arguments(collections.deque, lambda value: (list(value), value.maxlen))
    register(type(pathlib.Path()), "pathlib.Path", encode=str, decode=pathlib.Path)
    register(
        collections.defaultdict,
        encode=_defaultdict_parts,
        decode=lambda parts: collections.defaultdict(_FACTORIES[parts[0]], parts[1]),
    )
    register(argparse.Namespace, encode=vars, decode=lambda values: argparse.Namespace(**values))
    register(random.Random, encode=random.Random.getstate, decode=_python_generator)
    register(
        np.random.Generator,
        "numpy.random.Generator",
        encode=lambda value: _bit_generator_state(value.bit_generator.state),
        decode=lambda state: np.random.Generator(_bit_generator(state)),
    )
    register(
        np.random.RandomState,
        "numpy.random.RandomState",
        encode=lambda value: _bit_generator_state(value.get_state(legacy=False)),
        decode=_legacy_generator,
    )


_register_standard_classes()
