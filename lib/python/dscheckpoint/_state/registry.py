"""Classes that are saved as plain values and rebuilt by code that this process chose.

A checkpoint names a class only by its registered name. Loading never imports or calls anything
that the file picks.
"""

import argparse
import collections
import dataclasses
import enum
import functools
import io
import pathlib
import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .._arrays.libraries import torch_support
from .._errors import UsageError, full_name
from . import records as _records
from .records import Attributes

_Class = TypeVar("_Class", bound=type)
_Convert = Callable[[Any], Any]


class Registration(NamedTuple):
    name: str
    encode: _Convert
    decode: Callable[[Any, Attributes], Any]
    # What an instance holds besides what `encode` gives, by name. It is saved where it can be.
    attributes: Callable[[Any], dict[str, Any]] | None = None

    def rebuild(self, plain: Any, attributes: Attributes) -> Any:
        try:
            return self.decode(plain, attributes)
        except Exception as error:  # the class has changed, which is no damage to pass over
            raise UsageError(f"cannot rebuild a {self.name}: {error!r}") from error


_by_class: dict[type, Registration] = {}
_by_name: dict[str, tuple[type, Registration]] = {}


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
    name = name or full_name(cls)
    if encode is None and decode is None:
        _add(cls, _default_registration(cls, name))
    elif encode is None or decode is None:
        raise UsageError("register() needs both encode and decode, or neither")
    else:
        _add(cls, Registration(name, encode, _without_attributes(decode)))
    return cls


def _without_attributes(decode: _Convert) -> Callable[[Any, Attributes], Any]:
    return lambda plain, _: decode(plain)


def _add(cls: type, registration: Registration) -> None:
    holder, _ = _by_name.get(registration.name, (cls, None))
    # A notebook cell that is run again defines its class again.
    if full_name(holder) != full_name(cls):
        raise UsageError(f"the name {registration.name!r} is taken by {full_name(holder)}")
    _by_class[cls] = registration
    _by_name[registration.name] = (cls, registration)


def _default_registration(cls: Any, name: str) -> Registration:
    if issubclass(cls, enum.Enum):
        decode = _without_attributes(functools.partial(_records.enum_member, cls))
        return Registration(name, lambda member: member.value, decode)
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        named = _records.TupleWithFields(cls)
        attributes = named.attributes if named.has_attributes else None
        return Registration(name, named.encode, named.decode, attributes)
    if not dataclasses.is_dataclass(cls):
        raise UsageError(f"register() needs encode and decode for {full_name(cls)}")
    record = _records.Dataclass(cls)
    return Registration(name, record.encode, record.decode, record.attributes)


@functools.cache
def _add_torch_classes() -> None:
    for name, (cls, encode, decode) in torch_support().CLASSES.items():
        registration = Registration(name, encode, _without_attributes(decode))
        _by_class.setdefault(cls, registration)
        _by_name.setdefault(name, (cls, registration))


def for_class(cls: type) -> Registration | None:
    if cls not in _by_class and sys.modules.get("torch") is not None:
        _add_torch_classes()
    return _by_class.get(cls)


def unknown_class(value: object) -> UsageError:
    hint = "its state_dict()" if hasattr(value, "state_dict") else "plain values"
    return UsageError(
        f"it is a {full_name(type(value))}; save {hint}, or call dscheckpoint.register() for that "
        "class"
    )


def for_name(name: str) -> Registration:
    if name not in _by_name and name.startswith("torch."):
        _add_torch_classes()
    if name not in _by_name:
        raise UsageError(f"it is a {name}: call dscheckpoint.register() for that class first")
    return _by_name[name][1]


def _namespace(values: Any) -> argparse.Namespace:
    namespace = argparse.Namespace()
    vars(namespace).update(values)
    return namespace


def _stream_bytes(stream: io.BytesIO) -> bytes:
    if stream.closed:
        raise UsageError("it is a closed io.BytesIO")
    return stream.getvalue()


def _stream_attributes(stream: io.BytesIO) -> dict[str, Any]:
    # No attribute of the user's can be meant by the name of a method.
    return vars(stream) | ({"tell": stream.tell()} if stream.tell() else {})


def _stream(content: bytes, attributes: Attributes) -> io.BytesIO:
    stream = io.BytesIO(content)
    vars(stream).update(attributes.values)
    stream.seek(vars(stream).pop("tell", 0))
    return stream


def _python_generator_attributes(generator: random.Random) -> dict[str, Any]:
    return {name: value for name, value in vars(generator).items() if name != "gauss_next"}


def _python_generator(state: Any, attributes: Attributes) -> random.Random:
    generator = random.Random()
    generator.setstate(state)
    vars(generator).update(attributes.values)
    return generator


_BIT_GENERATORS = {
    name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}


def _bit_generator_state(state: Any) -> Any:
    if state["bit_generator"] not in _BIT_GENERATORS:
        raise UsageError(f"the bit generator {state['bit_generator']} is not one of NumPy's")
    return state


def _seed_sequence(generator: Any) -> dict[str, Any]:
    """spawn() draws on this, and not on the state. NumPy before 1.25 has neither."""
    sequence = getattr(generator.bit_generator, "seed_seq", None)
    if type(sequence) is np.random.SeedSequence:
        return {"seed_seq": sequence.state}
    return {} if sequence is None else {"seed_seq": sequence}  # left out, unless it is registered


def _numpy_generator(state: Any, attributes: Attributes) -> np.random.Generator:
    sequence = attributes.values.get("seed_seq")
    if type(sequence) is dict:
        sequence = np.random.SeedSequence(**sequence)
    bits = _BIT_GENERATORS[state["bit_generator"]](sequence)
    bits.state = state
    return np.random.Generator(bits)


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
    register(argparse.Namespace, encode=vars, decode=_namespace)
    _add(io.BytesIO, Registration("io.BytesIO", _stream_bytes, _stream, _stream_attributes))
    _add(
        random.Random,
        Registration(
            "random.Random", random.Random.getstate, _python_generator, _python_generator_attributes
        ),
    )
    _add(
        np.random.Generator,
        Registration(
            "numpy.random.Generator",
            lambda value: _bit_generator_state(value.bit_generator.state),
            _numpy_generator,
            _seed_sequence,
        ),
    )
    register(
        np.random.RandomState,
        "numpy.random.RandomState",
        encode=lambda value: _bit_generator_state(value.get_state(legacy=False)),
        decode=_legacy_generator,
    )


_register_standard_classes()
