"""check(): a dry run of the encoding, which goes on after each value that it refuses."""

from typing import Any

from .._errors import UsageError
from .._ranks.group import Group, ranks_of
from .encode import Encoded
from .limits import Meter
from .places import PlacedError, place_text


class _LenientMeter(Meter):
    def _describe(self, value: Any) -> tuple[int, object] | None:
        try:
            return super()._describe(value)
        except UsageError:
            return 0, None  # the walk meets it again


class _Checker(Encoded):
    _meter_class = _LenientMeter

    def __init__(self, state: object, group: Group | None, problems: list[str]) -> None:
        self._problems = problems
        self._keys: list[object] = []
        super().__init__(state, None, ranks_of(group))

    def _at(self, key: object, value: Any, name: str, depth: int) -> Any:
        self._keys.append(key)
        try:
            return super()._at(key, value, name, depth)
        finally:
            self._keys.pop()

    def _child(self, value: Any, name: str, depth: int) -> Any:
        if self._in_attribute:  # which is left out with a warning, or is its owner's problem
            return super()._child(value, name, depth)
        undo = self._mark()
        try:
            return super()._child(value, name, depth)
        except PlacedError as error:
            undo()
            what = "a key or member of " if self._key_depth else ""
            self._problems.append(f"{what}{place_text(self._keys)}: {error.cause}")
            return None


def check(state: object, *, group: Group | None = None) -> list[str]:
    """The place and the cause of each value that a save would refuse; empty if there is none.

    It reads no tensor, writes nothing and talks to no other rank.
    """
    problems: list[str] = []
    try:
        _Checker(state, group, problems)
    except UsageError as error:  # over a limit, which ends the walk
        problems.append(str(error).removeprefix("cannot save "))
    return problems
