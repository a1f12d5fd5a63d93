"""Filling tensors by their dotted names, for a load that renames them or is not strict."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from .. import _native
from .._arrays.adapter import Later
from .._arrays.sharded import PerRank
from .._arrays.tensors import is_jax_template
from .._errors import UsageError
from . import pytrees
from .fill import children, holds_tensor, is_tensor
from .text import child_name

# Replacements for parts of a saved name, or a function from that name to one of `into`.
Rename = Mapping[str, str] | Callable[[str], str]

_WRAPPERS = {"_orig_mod.": "torch.compile", "module.": "DistributedDataParallel"}


def _replace_part(name: str, old: str, new: str) -> str:
    """Its first occurrence at the start, or after a dot."""
    return re.sub(rf"(?<![^.]){re.escape(old)}", lambda _: new, name, count=1)


def _renamer(rename: Rename | None) -> Callable[[str], str]:
    if callable(rename):
        return rename
    rules = {} if rename is None else rename
    if not isinstance(rules, Mapping) or not all(
        isinstance(each, str) for rule in rules.items() for each in rule
    ):
        raise UsageError("rename must be a function, or map parts of names to their replacements")

    def apply(name: str) -> str:
        for old, new in rules.items():
            name = _replace_part(name, old, new)
        return name

    return apply


def wrapper_hint(missing: Iterable[object], unexpected: Iterable[object]) -> str:
    """For names of `into` and saved names with no partner; empty if no wrapper explains that."""
    wanted, saved = set(map(str, missing)), set(map(str, unexpected))
    for prefix, wrapper in _WRAPPERS.items():
        if any(_replace_part(name, prefix, "") in wanted for name in saved):
            return f". The saved names have the prefix of {wrapper}: give rename={ {prefix: ''} }"
        if any(_replace_part(name, prefix, "") in saved for name in wanted):
            return f". The names in into have the prefix of {wrapper}: use the model inside it"
    return ""


def _brief(names: list[str]) -> str:
    return ", ".join(map(repr, names[:3])) + (f" and {len(names) - 3} more" if names[3:] else "")


def _holds_template(value: object) -> bool:
    if _native.is_plain(value):
        return False
    return is_jax_template(value) or any(_holds_template(child) for _, child in children(value))


class Matcher:
    def __init__(self, into: Any, rename: Rename | None) -> None:
        self._rename = _renamer(rename)
        # Then nothing is filled in place, so the result must have the form of `into`.
        self.has_templates = _holds_template(into)
        self.values: dict[str, Any] = {}  # of the saved tensors, by their saved names
        self._stems: set[str] = set()  # of the containers in `into` that have tensors
        self._targets = dict(self._flatten(into, "", ""))
        self._filled: dict[str, str] = {}  # the saved name for each target
        self.missing: list[str] = []
        self.unexpected: list[str] = []

    def _children(self, value: Any) -> Iterable[tuple[Any, Any]]:
        if self.has_templates and pytrees.is_named_tuple(value):
            return pytrees.opened_tuple(value).children.items()
        return children(value)

    def filled(self, into: Any, name: str = "") -> Any:
        """`into` with the loaded values in place of its tensors."""
        if is_tensor(into):
            value = self.values[self._filled[name]] if name in self._filled else into
            return value.build() if type(value) is Later else value
        if type(into) is PerRank:
            return PerRank(self.filled(into.value, name)) if into.has_value else into
        if not holds_tensor(into):
            return into
        parts = {
            key: self.filled(each, child_name(name, key)) for key, each in self._children(into)
        }
        pytree = (
            pytrees.opened_tuple(into) if pytrees.is_named_tuple(into) else pytrees.opened(into)
        )
        if pytree is not None:
            return pytree.rebuilt(parts)
        return parts if isinstance(into, Mapping) else type(into)(parts.values())

    def _flatten(self, value: Any, name: str, container: str) -> Iterator[tuple[str, Any]]:
        if is_tensor(value):
            self._stems.add(f"{container}." if container else "")
            yield name, value
        elif hasattr(value, "state_dict") and not isinstance(value, type):
            raise UsageError(
                f"into has a {type(value).__name__} at {name!r}; give its state_dict()"
            )
        elif _native.is_plain(value):
            return
        for key, child in self._children(value):
            inner = (name, container) if type(value) is PerRank else (child_name(name, key), name)
            yield from self._flatten(child, *inner)

    def take(self, name: str) -> Any:
        """The target of a saved tensor, or None."""
        try:
            wanted = self._rename(name)
        except Exception as error:  # it must not pass for a malformed checkpoint
            raise UsageError(f"rename raised {error!r}") from error
        if not isinstance(wanted, str):
            raise UsageError(f"rename gave {wanted!r} for it, and must give a name")
        if wanted in self._filled:
            raise UsageError(f"it would fill {wanted!r}, and so would {self._filled[wanted]!r}")
        if wanted in self._targets:
            self._filled[wanted] = name
        elif wanted.startswith(tuple(self._stems)):
            self.unexpected.append(name)
        return self._targets.get(wanted)

    def conclude(self, is_chosen: Callable[[str], bool], strict: bool) -> str | None:
        """Refuses a mismatch, or returns what to warn of."""
        self.missing = [
            name for name in self._targets if name not in self._filled and is_chosen(name)
        ]
        findings = [f"the checkpoint lacks {_brief(self.missing)}"] if self.missing else []
        findings += [f"into lacks {_brief(self.unexpected)}"] if self.unexpected else []
        if not findings:
            return None
        message = "; ".join(findings) + wrapper_hint(self.missing, self.unexpected)
        if not self._filled:
            raise UsageError(f"no tensor of into would be filled: {message}")
        if strict:
            raise UsageError(message)
        return message
