"""The stand-ins for saved values whose classes this process does not know.

Saving one writes the node that it came from, so a program that passes a state on loses nothing.
"""

import collections
import dataclasses
import enum
import functools
import types
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any

from .._errors import UsageError
from .._stand_in import StandIn
from .records import Attributes, is_same
from .registry import CLASS_VALUE, Registration


def _last_name(name: str) -> str:
    return name.rpartition(".")[2]


class Record(StandIn, types.SimpleNamespace):  # type: ignore[misc]  # its __hash__ raises
    """Stands for a dataclass that this process does not know, with its fields as attributes."""

    def _explanation(self) -> str:
        name = getattr(type(self), "_saved_as", None)
        return (
            f"it stands for a {name.name if name else 'dataclass'}; give the load an instance of "
            "that class in `into`, or register() the class"
        )

    def _equals(self, other: Any) -> bool | None:
        own = vars(self)
        if isinstance(other, types.SimpleNamespace) and type(other) is not type(self):
            return own == vars(other) or None
        if type(other).__name__ != type(self).__name__:
            return None
        if not dataclasses.is_dataclass(other):
            return own == vars(other) if type(other) is type(self) else None
        names = [field.name for field in dataclasses.fields(other) if field.compare]
        if not own.keys() >= set(names):
            return None
        return [own[name] for name in names] == [getattr(other, name) for name in names]


class _Member(StandIn):
    """With a named tuple, stands for a member of an enum. The enum may derive from a type such as
    int, so the stand-in cannot tell how its member compares with plain values, or how it hashes."""

    __slots__ = ()
    name: Any
    value: Any
    _saved_as: Registration

    def _explanation(self) -> str:
        return (
            f"it stands for {self._saved_as.name}.{self.name}; import the module of that enum "
            "before the load, or register() the enum"
        )

    def _equals(self, other: Any) -> bool | None:
        if type(other) is tuple:
            return (self.name, self.value) == other or None
        if isinstance(other, enum.Enum | _Member) and type(other).__name__ == type(self).__name__:
            same = {self.name == other.name, is_same(self.value, other.value)}
            return same.pop() if len(same) == 1 else None  # else the enum has changed
        return None

    def __bool__(self) -> bool:
        is_zero = isinstance(self.value, int | float | str | bytes) and not self.value
        return self._refuse() if is_zero else True

    # A tuple would repeat or join itself where an IntEnum computes.
    __add__ = __radd__ = __mul__ = __rmul__ = StandIn._refuse


@functools.lru_cache(maxsize=1024)
def _record_class(name: str, kind: str, fields: tuple[str, ...]) -> Any:
    def encode(record: Any) -> Any:
        if kind == "enum":
            return record.value
        return (
            dict(zip(fields, record, strict=True)) if kind == "namedtuple" else dict(vars(record))
        )

    def decode(plain: Any, attributes: Attributes) -> Any:
        return cls(**plain, **attributes.values) if kind == "dataclass" else cls(*plain.values())

    # A named tuple compares and hashes as any tuple does, so its stand-in needs nothing more.
    bases: tuple[type, ...] = (Record,)
    if kind != "dataclass":
        named = collections.namedtuple("Record", fields, rename=True)  # type: ignore[misc]
        bases = (_Member, named) if kind == "enum" else (named,)
    saved_as = Registration(name, encode, decode, kind=kind, is_implied=True)
    cls = type(_last_name(name), bases, {"__slots__": (), "_saved_as": saved_as})
    return cls


def record_registration(node: Mapping[str, Any]) -> Registration:
    """For the node of a dataclass, a named tuple or an enum."""
    name, kind = node["class"], node["kind"]

    def decode(plain: Any, attributes: Attributes) -> Any:
        if kind == "enum":
            plain = {"name": node.get("member"), "value": plain}
        fields = () if kind == "dataclass" else tuple(plain)
        return _record_class(name, kind, fields)._saved_as.decode(plain, attributes)

    return Registration(name, vars, decode)


class UnknownClass(StandIn):
    """Stands for a class that was saved as a value."""

    _saved_as = CLASS_VALUE._replace(encode=lambda stand_in: stand_in.name)

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return f"<unknown class {self.name!r}>"

    def _explanation(self) -> str:
        return (
            f"it stands for the class {self.name}; import its module before the load, or give the "
            "load that class in `into`"
        )

    def _equals(self, other: Any) -> bool | None:
        if type(other) is UnknownClass:
            return self.name == other.name
        # Any other class may be this one, after a move or a renaming.
        return True if isinstance(other, type) and self.name == CLASS_VALUE.encode(other) else None

    __call__ = StandIn._refuse


class Interpolation(StandIn, str):
    """The text of an OmegaConf interpolation, such as "${rate}", which nothing has resolved."""

    __slots__ = ()
    _saved_as = Registration(
        "omegaconf.interpolation", str.__str__, lambda text, _: Interpolation(text)
    )

    def _explanation(self) -> str:
        return f"it stands for the interpolation {self!r}; import omegaconf before the load"

    def _equals(self, other: Any) -> bool | None:
        return str.__eq__(self, other) is True or None

    __bool__ = __mul__ = __rmul__ = StandIn._refuse


def plain_config(value: Any) -> Any:
    """An OmegaConf configuration as dictionaries and lists, with its interpolations marked."""
    if type(value) is dict:
        return {key: plain_config(each) for key, each in value.items()}
    if type(value) is list:
        return [plain_config(each) for each in value]
    return Interpolation(value) if type(value) is str and "${" in value else value


class _Unhashed:
    """A container whose keys include stand-ins, which have no hash. It searches by comparing."""

    def __init__(self, keys: Iterable[Any]) -> None:
        self._keys = list(keys)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def _position(self, wanted: object) -> int | None:
        """A key is reported missing only if every stand-in could tell that it differs."""
        doubt = None
        for position, key in enumerate(self._keys):
            try:
                if key is wanted or key == wanted:
                    return position
            except UsageError as error:
                doubt = error
        if doubt is not None:
            raise doubt
        return None

    def __contains__(self, wanted: object) -> bool:
        return self._position(wanted) is not None


class UnhashedSet(_Unhashed, Set[Any]):
    _saved_as = Registration(
        "dscheckpoint.set",
        lambda members: (members.kind, list(members)),
        lambda parts, _: set_of(*parts),
    )

    def __init__(self, members: Iterable[Any], kind: str = "set") -> None:
        super().__init__(members)
        self.kind = kind

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Set) and len(other) == len(self) and self >= other

    def __repr__(self) -> str:
        return f"{{{repr(self._keys)[1:-1]}}}"


class UnhashedMapping(_Unhashed, Mapping[Any, Any]):
    _saved_as = Registration(
        "dscheckpoint.mapping",
        lambda mapping: (mapping.kind, list(mapping), list(mapping.values())),
        lambda parts, _: mapping_of(*parts),
    )

    def __init__(self, kind: str, keys: list[Any], values: list[Any]) -> None:
        super().__init__(keys)
        self.kind, self._values = kind, values

    def __getitem__(self, key: object) -> Any:
        if (position := self._position(key)) is None:
            raise KeyError(key)
        return self._values[position]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mapping) or len(other) != len(self):
            return False
        return all(item in self.items() for item in other.items())

    def __repr__(self) -> str:
        return "{" + ", ".join(f"{key!r}: {value!r}" for key, value in self.items()) + "}"


MAPPINGS: dict[str, Any] = {
    "dict": dict,
    "ordered_dict": collections.OrderedDict,
    "counter": collections.Counter,
}
OWN_REGISTRATIONS = {
    cls._saved_as.name: cls._saved_as for cls in (Interpolation, UnhashedSet, UnhashedMapping)
}


def set_of(kind: str, members: list[Any]) -> Any:
    try:
        return (set if kind == "set" else frozenset)(members)
    except UsageError:
        return UnhashedSet(members, kind)


def mapping_of(kind: str, keys: list[Any], values: list[Any]) -> Any:
    try:
        plain = dict(zip(keys, values, strict=True))
    except UsageError:
        return UnhashedMapping(kind, keys, values)
    return plain if kind == "dict" else MAPPINGS[kind](plain)
