"""Dataclasses, named tuples and enums, taken apart and put together again with the same values.

A constructor may change what it is given, so an instance that was saved whole is rebuilt without
one. Otherwise the constructor supplies what is missing, and the saved values replace its own.
"""

import contextlib
import copy
import dataclasses
import enum
import functools
import operator
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._arrays.libraries import is_array
from .._errors import UsageError, warn

_UNSET = object()


class Attributes(NamedTuple):
    """What an instance held besides its fields or items."""

    values: Mapping[str, Any]
    complete: bool  # False if any was left out, or if the checkpoint does not record them


NOT_RECORDED = Attributes({}, False)


def _slots(cls: type) -> dict[str, Any]:
    return {
        name: member
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }


def is_same(one: Any, other: Any) -> bool:
    """Whether a value still equals its copy. False where that cannot be told."""
    if type(one) is not type(other):
        return False
    if isinstance(one, dict):
        return is_same(list(one.items()), list(other.items()))
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(is_same, one, other))
    try:
        if is_array(one):
            return bool(one.shape == other.shape and (one == other).all())
        return one is other or bool(one == other)
    except Exception:
        return False


def _copy(value: Any) -> Any:
    try:
        return copy.deepcopy(value)
    except Exception:  # a class with its own encode need not be copyable
        return value


class _Record:
    def __init__(self, cls: Any, field_names: list[str]) -> None:
        self._cls = cls
        self._field_names = field_names
        self._slots = _slots(cls)

    def attributes(self, instance: Any) -> dict[str, Any]:
        held = dict(getattr(instance, "__dict__", ()))
        for name, slot in self._slots.items():
            with contextlib.suppress(AttributeError):
                held[name] = slot.__get__(instance)
        held.pop("__orig_class__", None)  # typing's note of the subscript in Box[int](...)
        return {name: value for name, value in held.items() if name not in self._field_names}

    def _set_attributes(self, instance: Any, attributes: Attributes) -> None:
        for name, value in attributes.values.items():
            if name in self._slots:
                self._slots[name].__set__(instance, value)
            else:
                vars(instance)[name] = value

    def _check_known(self, fields: Mapping[str, Any]) -> None:
        for name in fields:
            if name not in self._field_names:
                raise TypeError(f"it has no field {name!r} any more")

    def _warn_of_failure(self, error: Exception) -> None:
        warn(
            f"a {self._cls.__qualname__} has its saved values, but may lack attributes: its "
            f"constructor raised {error!r}"
        )

    def _warn_of_stale(self, instance: Any, changed: list[str], attributes: Attributes) -> None:
        made = [name for name in self.attributes(instance) if name not in attributes.values]
        if changed and made:
            warn(
                f"the checkpoint lacks the attributes {made} of a {self._cls.__qualname__}, so its "
                f"constructor made them; they may not fit the fields {changed}, which it changes"
            )


class Dataclass(_Record):
    def __init__(self, cls: Any) -> None:
        self._fields = dataclasses.fields(cls)
        super().__init__(cls, [field.name for field in self._fields])

    def encode(self, instance: Any) -> dict[str, Any]:
        values = {}
        for field in self._fields:
            value = getattr(instance, field.name, _UNSET)
            if value is not _UNSET:
                values[field.name] = value
            elif field.init:
                raise UsageError(f"its field {field.name!r} is not set")
        return values

    def decode(self, fields: dict[str, Any], attributes: Attributes) -> Any:
        self._check_known(fields)
        try:
            blank = object.__new__(self._cls)
        except TypeError:  # it derives from a type such as dict, which only its constructor fills
            blank = None
        if blank is not None and attributes.complete and len(fields) == len(self._fields):
            return self._fill(blank, fields, attributes)
        # __post_init__ may also change a value in place.
        saved = fields
        if hasattr(self._cls, "__post_init__"):
            saved = {name: _copy(value) for name, value in fields.items()}
        arguments = {f.name: fields[f.name] for f in self._fields if f.init and f.name in fields}
        try:
            instance = self._cls(**arguments)
        except Exception as error:  # it needs an InitVar, or refuses values that it has changed
            defaults = self._defaults(fields)
            if blank is None or defaults is None:
                raise
            if not attributes.complete:
                self._warn_of_failure(error)
            return self._fill(blank, defaults | saved, attributes)
        kept, changed = {}, []
        for name, value in saved.items():
            # The original is preferred to its copy: it may be tied to other tensors.
            intact = value is fields[name] or is_same(fields[name], value)
            kept[name] = fields[name] if intact else value
            made = getattr(instance, name, _UNSET)
            if name in arguments and made is not kept[name] and not is_same(made, kept[name]):
                changed.append(name)
        self._warn_of_stale(instance, changed, attributes)
        return self._fill(instance, kept, attributes)

    def _defaults(self, fields: Mapping[str, Any]) -> dict[str, Any] | None:
        """For the fields that were not saved. None if the constructor needs one that has none."""
        defaults = {}
        for field in self._fields:
            if field.name in fields:
                continue
            if field.default is not dataclasses.MISSING:
                defaults[field.name] = field.default
            elif field.default_factory is not dataclasses.MISSING:
                defaults[field.name] = field.default_factory()
            elif field.init:
                return None
        return defaults

    def _fill(self, instance: Any, fields: Mapping[str, Any], attributes: Attributes) -> Any:
        # A field may be a descriptor that keeps its value in an attribute. Its setter may read
        # attributes, and may change the value on the way, so they are set before and after it.
        self._set_attributes(instance, attributes)
        for name, value in fields.items():
            is_property = isinstance(getattr(self._cls, name, None), property)
            if not (is_property and is_same(getattr(instance, name, _UNSET), value)):
                object.__setattr__(instance, name, value)
        self._set_attributes(instance, attributes)
        return instance


class TupleWithFields(_Record):
    def __init__(self, cls: Any) -> None:
        super().__init__(cls, list(cls._fields))
        self.has_attributes = cls.__dictoffset__ != 0

    def encode(self, instance: Any) -> dict[str, Any]:
        return dict(zip(self._field_names, tuple.__iter__(instance), strict=True))

    def decode(self, fields: dict[str, Any], attributes: Attributes) -> Any:
        names = self._field_names
        if fields.keys() == set(names) and (attributes.complete or not self.has_attributes):
            instance = tuple.__new__(self._cls, [fields[name] for name in names])
        else:
            instance = self._construct(fields, attributes)
        self._set_attributes(instance, attributes)
        return instance

    def _construct(self, fields: dict[str, Any], attributes: Attributes) -> Any:
        try:
            made = self._cls(**fields)
        except Exception as error:  # its own __new__ may take other arguments
            known = getattr(self._cls, "_field_defaults", {}) | fields
            if known.keys() != set(self._field_names):
                raise
            if self.has_attributes and not attributes.complete:
                self._warn_of_failure(error)
            return tuple.__new__(self._cls, [known[name] for name in self._field_names])
        own = self.encode(made)
        changed = [name for name in own if name in fields and not is_same(own[name], fields[name])]
        self._warn_of_stale(made, changed, attributes)
        instance = tuple.__new__(self._cls, [fields.get(name, own[name]) for name in own])
        self._set_attributes(instance, Attributes(self.attributes(made), False))
        return instance


def enum_member(cls: Any, value: Any, attributes: Attributes) -> Any:
    """The member with the saved name, since auto() gives new values when a member is inserted.
    A member that has been renamed is found by its value."""
    name, members = attributes.values.get("name", ""), cls.__members__
    if name in members:
        return members[name]
    if issubclass(cls, enum.Flag) and members.keys() >= set(name.split("|")):
        return functools.reduce(operator.or_, (members[each] for each in name.split("|")))
    try:
        member = cls(value)
    except ValueError:
        member = None
    # _missing_ may answer with another member, and a flag may drop the bits that it does not know.
    if type(member) is not cls or not (is_same(member.value, value) or member.value == value):
        raise LookupError(
            f"it has no member {name or value} with the value {value!r} any more; add that name to "
            "the enum, as an alias of the member to use"
        )
    return member
