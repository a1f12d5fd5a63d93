"""The classes of Python and NumPy that a state may hold without a call of register()."""

import argparse
import collections
import datetime
import decimal
import io
import pathlib
import random
import types
import uuid
import zoneinfo
from collections.abc import Callable
from typing import Any

import numpy as np

from .._errors import UsageError
from .._results import Opaque
from .records import Attributes
from .registry import Registration, add, register

_Convert = Callable[[Any], Any]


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


def _moment_parts(value: Any) -> Any:
    """Of a time, or of a date with one."""
    return value.replace(tzinfo=None).isoformat(), value.tzinfo, value.fold


def _zone_key(zone: zoneinfo.ZoneInfo) -> str:
    if zone.key is None:
        raise UsageError("it is a time zone that was read from a file, and has no key")
    return zone.key


def _register_everyday_values() -> None:
    """Under names that a program's own registration of these classes does not take."""

    def by_moment(cls: Any) -> None:
        def decode(parts: Any) -> Any:
            return cls.fromisoformat(parts[0]).replace(tzinfo=parts[1], fold=parts[2])

        everyday(cls, _moment_parts, decode)

    def everyday(cls: type, encode: _Convert, decode: _Convert) -> None:
        register(cls, f"python.{cls.__name__}", encode=encode, decode=decode)

    by_moment(datetime.datetime)
    by_moment(datetime.time)
    everyday(datetime.date, datetime.date.isoformat, datetime.date.fromisoformat)
    everyday(
        datetime.timedelta,
        lambda value: (value.days, value.seconds, value.microseconds),
        lambda parts: datetime.timedelta(*parts),
    )
    everyday(
        datetime.timezone,
        lambda zone: zone.__getinitargs__(),
        lambda parts: datetime.timezone(*parts),
    )
    everyday(zoneinfo.ZoneInfo, _zone_key, zoneinfo.ZoneInfo)
    everyday(uuid.UUID, str, uuid.UUID)
    everyday(decimal.Decimal, str, decimal.Decimal)
    everyday(types.SimpleNamespace, vars, lambda values: types.SimpleNamespace(**values))


def register_all() -> None:
    _register_everyday_values()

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
    register(
        Opaque,
        "dscheckpoint.Opaque",
        encode=lambda value: (value.name, value.tensors),
        decode=lambda parts: Opaque(*parts),
    )
    register(argparse.Namespace, encode=vars, decode=_namespace)
    add(io.BytesIO, Registration("io.BytesIO", _stream_bytes, _stream, _stream_attributes))
    add(
        random.Random,
        Registration(
            "random.Random", random.Random.getstate, _python_generator, _python_generator_attributes
        ),
    )
    add(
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
