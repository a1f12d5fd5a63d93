"""Which class a saved object comes back as: a registered one, one that the caller has given or
torch has been told is safe, or else a stand-in. Nothing is imported for it.

An enum, and a class that is itself the value, are also looked for in the modules that are already
imported. Any other class is not, because a file could then choose whose constructor runs.
"""

import dataclasses
import functools
import os
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

from .._errors import UsageError, full_name, warn
from . import pytrees, registry, stand_ins
from .records import Attributes
from .registry import Registration

_MOST_DOTS = 32  # bounds the search for a name that a file has made up
_MAIN_NAMES = ("__main__", "__mp_main__")  # multiprocessing runs the script under the second
# A program may call a class that it has loaded, with arguments from the same file. So of the
# standard library, which has classes such as subprocess.Popen, a file can name only plain values.
_MODULES_OF_VALUES = {
    "argparse",
    "builtins",
    "collections",
    "datetime",
    "decimal",
    "fractions",
    "pathlib",
    "types",
    "uuid",
}


def _namespace(owner: object) -> Mapping[str, Any]:
    """Reads the names of a module or a class without running its __getattr__, which may import."""
    for kind in (type, types.ModuleType):
        if issubclass(type(owner), kind):
            return vars(kind)["__dict__"].__get__(owner)  # type: ignore[no-any-return]
    return {}


def _modules_named(name: str) -> Iterator[object]:
    """The running script counts under the name that it would be imported by, too."""
    yield sys.modules.get(name)
    main = sys.modules.get("__main__")
    script = _namespace(main)
    stem = os.path.splitext(os.path.basename(script.get("__file__") or ""))[0]
    if name in (*_MAIN_NAMES, stem, getattr(script.get("__spec__"), "name", None)):
        yield main


def imported_class(name: str) -> type | None:
    """The class with that full name, if its module has been imported."""
    parts = name.split(".", _MOST_DOTS)
    for cut in range(len(parts) - 1, 0, -1):
        for found in _modules_named(".".join(parts[:cut])):
            for part in parts[cut:]:
                found = _namespace(found).get(part)
            if not issubclass(type(found), type):
                continue
            cls: Any = found
            # A module also holds the classes that it has imported, which have other names.
            if full_name(cls) == name or (
                cls.__module__ in _MAIN_NAMES and cls.__qualname__ == ".".join(parts[cut:])
            ):
                return cls  # type: ignore[no-any-return]
    return None


def _with_member_name(registration: Registration, node: Mapping[str, Any]) -> Registration:
    if registration.kind != "enum" or type(node.get("member")) is not str:
        return registration
    named = Attributes({"name": node["member"]}, True)
    return registration._replace(decode=lambda value, _: registration.decode(value, named))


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
    def _given(self) -> list[type]:
        return list(dict.fromkeys(_classes_in(self._into, {})))

    @functools.cached_property
    def _safe(self) -> list[type]:
        torch = sys.modules.get("torch")
        entries = torch.serialization.get_safe_globals() if torch else []
        values = (each[0] if type(each) is tuple else each for each in entries)
        return [each for each in values if isinstance(each, type)]

    @functools.cached_property
    def _offered(self) -> dict[str, type]:
        """By full name. Those of `into` also go by their last names, as a script's module is
        __main__ only while it is the one that runs."""
        given = [cls for cls in self._given if registry.describes_itself(cls)]
        safe = [cls for cls in self._safe if registry.describes_itself(cls)]
        return {cls.__name__: cls for cls in given} | {full_name(cls): cls for cls in safe + given}

    def registration(self, node: Mapping[str, Any]) -> Registration:
        name, kind = node["class"], node.get("kind")
        if name == registry.CLASS_VALUE.name:
            return registry.CLASS_VALUE._replace(decode=lambda saved, _: self._class_value(saved))
        if (found := registry.for_name(name) or self._implied(name, kind)) is not None:
            return _with_member_name(found, node)
        if name in stand_ins.OWN_REGISTRATIONS:
            return stand_ins.OWN_REGISTRATIONS[name]
        if name in registry.OMEGACONF_NAMES:
            self._warn(f"a {name}", "plain dictionaries and lists; import omegaconf first")
            return Registration(name, vars, lambda plain, _: stand_ins.plain_config(plain))
        if kind in ("dataclass", "namedtuple", "enum"):
            remedy = "import its module first" if kind == "enum" else "give an instance in `into`"
            self._warn(f"a {name}", f"a plain record; {remedy}, or call register(CLASS, {name!r})")
            return stand_ins.record_registration(node)
        library = "import its library, or " if kind == "tensor" else ""
        raise UsageError(
            f"it is a {name}: {library}call dscheckpoint.register() for that class first"
        )

    def _offered_class(self, name: str) -> type | None:
        return self._offered.get(name) or self._offered.get(name.rpartition(".")[2])

    def _implied(self, name: str, kind: str | None) -> Registration | None:
        candidates = [self._offered_class(name)]
        if kind == "enum":
            candidates.append(imported_class(name))
        for cls in candidates:
            implied = None if cls is None else registry.implied_registration(cls)
            if implied and kind in (None, implied.kind):
                return implied
        return None

    def _class_value(self, name: str) -> object:
        known = (*self._given, *self._safe, *registry.registered_classes(), type(None))
        cls = next((each for each in known if full_name(each) == name), None)
        package = name.partition(".")[0]
        if cls is None and (
            package in _MODULES_OF_VALUES or package not in sys.stdlib_module_names
        ):
            cls = imported_class(name)
        if cls is None and (cls := self._offered_class(name)) is None:
            self._warn(f"the class {name}", "a stand-in; import its module first")
            return stand_ins.UnknownClass(name)
        return cls

    def _warn(self, what: str, outcome: str) -> None:
        if what not in self._warned:
            self._warned.add(what)
            warn(f"{what} comes back as {outcome}")
