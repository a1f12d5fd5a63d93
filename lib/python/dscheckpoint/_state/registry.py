"""Classes that are saved as plain values and rebuilt by code that this process chose.

A checkpoint names a class only by its registered name. Loading never imports or calls anything
that the file picks.
"""

import dataclasses
import enum
import functools
import io
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .._arrays.libraries import torch_support
from .._errors import UsageError, full_name
from . import records as _records
from .records import Attributes

_Class = TypeVar("_Class", bound=type)
_Convert = Callable[[Any], Any]
OMEGACONF_NAMES = ("omegaconf.DictConfig", "omegaconf.ListConfig")


class Registration(NamedTuple):
    name: str
    encode: _Convert
    decode: Callable[[Any, Attributes], Any]
    # What an instance holds besides what `encode` gives, by name. It is saved where it can be.
    attributes: Callable[[Any], dict[str, Any]] | None = None
    # "dataclass", "namedtuple" or "enum" if a process that lacks the class can make a record of it,
    # and "tensor" for a subclass of torch's.
    kind: str | None = None
    is_implied: bool = False  # nobody has registered the class

    def rebuild(self, plain: Any, attributes: Attributes) -> Any:
        try:
            return self.decode(plain, attributes)
        except Exception as error:  # the class has changed, which is no damage to pass over
            raise UsageError(f"cannot rebuild a {self.name}: {error!r}") from error


# A class that is itself a value is saved as its full name. classes.py finds it again.
CLASS_VALUE = Registration("python.type", full_name, lambda name, _: name)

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
    a named tuple, an enum or a tensor subclass that torch can flatten needs neither. `name` goes
    into the checkpoint, so give one if the class may move or be renamed.
    """
    name = name or full_name(cls)
    if encode is None and decode is None:
        add(cls, default_registration(cls, name))
    elif encode is None or decode is None:
        raise UsageError("register() needs both encode and decode, or neither")
    else:
        add(cls, Registration(name, encode, _without_attributes(decode)))
    return cls


def _without_attributes(decode: _Convert) -> Callable[[Any, Attributes], Any]:
    return lambda plain, _: decode(plain)


def add(cls: type, registration: Registration) -> None:
    holder, _ = _by_name.get(registration.name, (cls, None))
    # A notebook cell that is run again defines its class again.
    if full_name(holder) != full_name(cls):
        raise UsageError(f"the name {registration.name!r} is taken by {full_name(holder)}")
    _by_class[cls] = registration
    _by_name[registration.name] = (cls, registration)


def _is_composite_tensor(cls: type) -> bool:
    torch = sys.modules.get("torch")
    if torch is None or not issubclass(cls, torch.Tensor):
        return False
    spread = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    return hasattr(cls, "__tensor_unflatten__") and not issubclass(cls, spread)


def default_registration(cls: Any, name: str) -> Registration:
    if issubclass(cls, enum.Enum):
        find = functools.partial(_records.enum_member, cls)
        return Registration(name, lambda member: member.value, find, kind="enum")
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        named = _records.TupleWithFields(cls)
        attributes = named.attributes if named.has_attributes else None
        return Registration(name, named.encode, named.decode, attributes, "namedtuple")
    if _is_composite_tensor(cls):
        encode, decode = torch_support().composite_codec(cls)
        return Registration(name, encode, _without_attributes(decode), kind="tensor")
    if not dataclasses.is_dataclass(cls):
        raise UsageError(f"register() needs encode and decode for {full_name(cls)}")
    record = _records.Dataclass(cls)
    return Registration(name, record.encode, record.decode, record.attributes, "dataclass")


def _add_unless_taken(classes: Mapping[str, tuple[type, _Convert, _Convert]]) -> None:
    for name, (cls, encode, decode) in classes.items():
        registration = Registration(name, encode, _without_attributes(decode))
        _by_class.setdefault(cls, registration)
        _by_name.setdefault(name, (cls, registration))


@functools.cache
def _add_torch_classes() -> None:
    _add_unless_taken(torch_support().CLASSES)


@functools.cache
def _add_omegaconf_classes() -> None:
    library = sys.modules["omegaconf"]

    def resolved(node: Any) -> Any:
        """An interpolation that cannot be resolved, as of an unset variable, stays as it is."""
        try:
            if isinstance(node, library.Container):
                return library.OmegaConf.to_container(node, resolve=True)
            target = node._dereference_node()
            return resolved(target) if isinstance(target, library.Container) else target._value()
        except library.errors.InterpolationResolutionError:
            if node._is_interpolation():
                return node._value()
        if isinstance(node, library.ListConfig):
            return [resolved(node._get_node(index)) for index in range(len(node))]
        return {key: resolved(node._get_node(key)) for key in node}

    def encode(config: Any) -> Any:
        # A part of a configuration may refer to the rest, which is not saved with it.
        is_part = config._get_parent() is not None
        return resolved(config) if is_part else library.OmegaConf.to_container(config)

    def decode(plain: Any) -> Any:
        return library.OmegaConf.create(plain, flags={"allow_objects": True})

    _add_unless_taken(
        {
            name: (getattr(library, name.partition(".")[2]), encode, decode)
            for name in OMEGACONF_NAMES
        }
    )


def _add_library_classes() -> None:
    if sys.modules.get("torch") is not None:
        _add_torch_classes()
    if hasattr(sys.modules.get("omegaconf"), "OmegaConf"):
        _add_omegaconf_classes()


def describes_itself(cls: type) -> bool:
    """Whether it needs no `encode`. Our own markers, such as a StoredTensor, are no values."""
    if cls.__module__.startswith("dscheckpoint.") or issubclass(cls, np.ndarray):
        return False
    if (torch := sys.modules.get("torch")) and issubclass(cls, torch.Tensor):
        return _is_composite_tensor(cls)
    is_named_tuple = issubclass(cls, tuple) and hasattr(cls, "_fields")
    return is_named_tuple or issubclass(cls, enum.Enum) or dataclasses.is_dataclass(cls)


@functools.lru_cache(maxsize=1024)
def implied_registration(cls: type) -> Registration | None:
    if not describes_itself(cls):
        return None
    return default_registration(cls, full_name(cls))._replace(is_implied=True)


def is_registered(cls: type) -> bool:
    return cls in _by_class


def registered_classes() -> Iterable[type]:
    return reversed(_by_class)  # a class that was defined again comes first


def for_class(cls: type) -> Registration | None:
    if issubclass(cls, type) and cls not in _by_class:
        return CLASS_VALUE
    if cls not in _by_class:
        _add_library_classes()
    return _by_class.get(cls) or getattr(cls, "_saved_as", None) or implied_registration(cls)


class UnsavedStateError(UsageError):
    """Refuses a value that changes as training goes on, so that no constructor can remake it."""


def _holds_training_state(value: object) -> bool:
    is_iterator = isinstance(value, Iterator) and not isinstance(value, io.IOBase)
    return is_iterator or any(hasattr(type(value), name) for name in ("state_dict", "getstate"))


def unknown_class(value: object) -> UsageError:
    hint = "its state_dict()" if hasattr(value, "state_dict") else "plain values"
    return (UnsavedStateError if _holds_training_state(value) else UsageError)(
        f"it is a {full_name(type(value))}; save {hint}, or call dscheckpoint.register() for that "
        "class"
    )


def for_name(name: str) -> Registration | None:
    if name not in _by_name:
        _add_torch_classes() if name.startswith("torch.") else _add_library_classes()
    return _by_name[name][1] if name in _by_name else None
