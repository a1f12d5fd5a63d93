"""What all stand-ins share. A load gives a stand-in for a value whose class it does not know.

A stand-in never compares unequal merely because it is a stand-in, since the program would then take
the wrong branch. It answers as the real value would, or raises an error that names the remedy.
"""

from typing import Any, NoReturn

from ._errors import UsageError


class StandIn:
    __slots__ = ()

    def _explanation(self) -> str:
        """Says what this stands for, and how to get the real value."""
        raise NotImplementedError

    def _equals(self, other: Any) -> bool | None:
        """Whether the real value equals `other`, or None if only its class could tell."""
        return None

    def _refuse(self, *_: object) -> NoReturn:
        raise UsageError(f"this value cannot be compared, hashed or tested: {self._explanation()}")

    def __eq__(self, other: object) -> bool:
        if other is self or other is None:
            return other is self
        answer = self._equals(other)
        return self._refuse() if answer is None else answer

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        self._refuse()

    __lt__: Any = _refuse
    __le__: Any = _refuse
    __gt__: Any = _refuse
    __ge__: Any = _refuse
    __contains__: Any = _refuse
