"""Which class a saved object comes back as: a registered one, one that the caller has given or
torch has been told is safe, or else a plain record. Nothing is imported for it."""

import collections
import dataclasses
import functools
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

from .._errors import UsageError, full_name, warn
from . import pytrees, registry
from .records import Attributes
from .registry import Registration


class Record(types.SimpleNamespace):
    """Stands for a dataclass that this process does not know, with its fields as attributes."""


@functools.lru_cache(maxsize=1024)
def _record_class(name: str, kind: str, fields: tuple[str, ...]) -> Any:
    """Saving one of its instances gives the same node again, so the real class is not lost."""

    def encode(record: Any) -> Any:
        if kind == "enum":
            return record.value
        return (
            dict(zip(fields, record, strict=True)) if kind == "namedtuple" else dict(vars(record))
        )

    def decode(plain: Any, attributes: Attributes) -> Any:
        return cls(**plain, **attributes.values) if kind == "dataclass" else cls(*plain.values())

    base = Record if kind == "dataclass" else collections.namedtuple("Record", fields, rename=True)
    saved_as = Registration(name, encode, decode, kind=kind, is_implied=True)
    cls = type(name.rpartition(".")[2], (base,), {"__slots__": (), "_saved_as": saved_as})
    return cls


def _record_registration(node: Mapping[str, Any]) -> Registration:
    name, kind = node["class"], node["kind"]

    def decode(plain: Any, attributes: Attributes) -> Any:
        if kind == "enum":
            plain = {"name": node.get("member"), "value": plain}
        fields = () if kind == "dataclass" else tuple(plain)
        return _record_class(name, kind, fields)._saved_as.decode(plain, attributes)

    return Registration(name, vars, decode)


def _classes_in(value: Any, seen: dict[int, object]) -> Iterator[type]:
    if id(value) in seen:
        return
    seen[id(value)] = value  # a pytree may make its children anew, and their ids would recur
    yield value if isinstance(value, type) else type(value)
    parts: Any = ()
    if (pytree := pytrees.opened(value)) is not None:
        parts = pytree.children.values()
    elif isinstance(value, Mapping):
        parts = (*value, *value.values())
    elif isinstance(value, list | tuple | set | frozenset):
        parts = value
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    for part in parts:
        yield from _classes_in(part, seen)


class Classes:
    """Those of one load."""

    def __init__(self, into: Any) -> None:
        self._into = into
        self._warned: set[str] = set()

    @functools.cached_property
    def _offered(self) -> dict[str, type]:
        """By full name. Those of `into` also go by their last names, as a script's module is
        __main__ only while it is the one that runs."""
        given = [cls for cls in _classes_in(self._into, {}) if registry.describes_itself(cls)]
        safe = []
        if (torch := sys.modules.get("torch")) is not None:
            safe = [
                each[0] if type(each) is tuple else each
                for each in torch.serialization.get_safe_globals()
            ]
        safe = [cls for cls in safe if isinstance(cls, type) and registry.describes_itself(cls)]
        return {cls.__name__: cls for cls in given} | {full_name(cls): cls for cls in safe + given}

    def registration(self, node: Mapping[str, Any]) -> Registration:
        name, kind = node["class"], node.get("kind")
        if (found := registry.for_name(name)) is not None:
            return found
        cls = self._offered.get(name) or self._offered.get(name.rpartition(".")[2])
        implied = cls and registry.implied_registration(cls)
        if implied and kind in (None, implied.kind):
            return implied
        if name in registry.OMEGACONF_NAMES:
            self._warn(name, "plain dictionaries and lists; import omegaconf first")
            return Registration(name, vars, lambda plain, _: plain)
        if kind in ("dataclass", "namedtuple", "enum"):
            self._warn(name, "a plain record; give an instance in `into`, or register() its class")
            return _record_registration(node)
        library = "import its library, or " if kind == "tensor" else ""
        raise UsageError(
            f"it is a {name}: {library}call dscheckpoint.register() for that class first"
        )

    def _warn(self, name: str, outcome: str) -> None:
        if name not in self._warned:
            self._warned.add(name)
            warn(f"a {name} comes back as {outcome}")
