"""Errors that name the place in a state at which they arose."""

import reprlib
from collections.abc import Iterable

from .._errors import UsageError


class PlacedError(Exception):
    """Carries a refusal up the tree, gathering the keys that lead to it."""

    def __init__(self, cause: str, is_vital: bool = False) -> None:
        self.cause = cause
        self.is_vital = is_vital  # the value cannot be left out, even as an attribute
        self.keys: list[object] = []

    def usage_error(self, verb: str) -> UsageError:
        return UsageError(f"cannot {verb} {place_text(self.keys[::-1])}: {self.cause}")


def place_text(keys: Iterable[object]) -> str:
    return "state" + "".join(f"[{brief_key(key)}]" for key in keys)


def brief_key(key: object) -> str:
    """A key for a message. One may be megabytes long."""
    printer = reprlib.Repr()
    printer.maxstring = printer.maxother = printer.maxlong = 300
    try:
        return printer.repr(key)
    except ValueError:  # an integer with more digits than Python prints
        return "..."
