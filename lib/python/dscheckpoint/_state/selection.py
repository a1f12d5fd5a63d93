"""Which values of a tree `only` chooses, at a cost that does not depend on the other values."""

import bisect
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from .. import _native
from .._errors import UsageError
from .text import is_text

_WILDCARD = re.compile(r"[*?[]")
_PLAIN_SET = re.compile(r"\[(\w+)\]")
_MOST_SPELLINGS = 256
_INDEX = re.compile(r"0|[1-9][0-9]{0,17}")


def patterns_of(only: str | Iterable[str] | None) -> list[str] | None:
    if only is None:
        return None
    patterns = list(only) if isinstance(only, Iterable) and not isinstance(only, str) else [only]
    if not patterns or not all(is_text(each) for each in patterns):
        raise UsageError(f"only is {only!r}, and must be a glob or several")
    return patterns


def _starting_with(ordered: list[str], start: str) -> range:
    first = bisect.bisect_left(ordered, start)
    return range(first, bisect.bisect(ordered, start, first, key=lambda text: text[: len(start)]))


def _spell_out(glob: str) -> tuple[list[str], bool]:
    """Texts with one of which each match starts, and whether they are whole names. Plain sets are
    spelled out, because a name such as `layers[12].weight` is a glob too."""
    starts, at = [""], 0
    while wildcard := _WILDCARD.search(glob, at):
        starts = [start + glob[at : wildcard.start()] for start in starts]
        choice = _PLAIN_SET.match(glob, wildcard.start())
        if choice is None or len(starts) * len(set(choice[1])) > _MOST_SPELLINGS:
            return starts, False
        starts, at = [start + letter for start in starts for letter in set(choice[1])], choice.end()
    return [start + glob[at:] for start in starts], True


class Leads(NamedTuple):
    """The keys of one container, as they appear in names, under which a match may lie."""

    keys: set[str]
    key_starts: list[str]

    def indexes(self) -> Iterator[int]:
        """Those of `keys` that are spelled like a position in a list."""
        return (int(key) for key in self.keys if _INDEX.fullmatch(key))


class KeyIndex:
    """The positions of a mapping's keys, by the way that they appear in names."""

    def __init__(self, keys: list[str]) -> None:
        self._last = dict(zip(keys, range(len(keys)), strict=True))
        self._earlier = defaultdict(list)  # for keys that read the same, as 1 and "1" do
        if len(self._last) < len(keys):
            for position, key in enumerate(keys):
                if position != self._last[key]:
                    self._earlier[key].append(position)

    @cached_property
    def _ordered(self) -> list[str]:
        return sorted(self._last)

    def positions(self, leads: Leads) -> list[int]:
        keys = {key for key in leads.keys if key in self._last}
        for start in leads.key_starts:
            keys.update(self._ordered[at] for at in _starting_with(self._ordered, start))
        return sorted(at for key in keys for at in (*self._earlier.get(key, ()), self._last[key]))


class Selection:
    def __init__(self, patterns: list[str]) -> None:
        self._patterns = _native.PatternSet(patterns)
        self.match = self._patterns.match
        names = set(patterns)
        starts: set[str] = set()
        for glob in filter(_WILDCARD.search, patterns):
            spellings, are_names = _spell_out(glob)
            (names if are_names else starts).update(spellings)
        self._names = sorted(names)
        self._starts: list[str] = []  # none of them starts with another
        for start in sorted(starts):
            if not self._starts or not start.startswith(self._starts[-1]):
                self._starts.append(start)

    def leads(self, name: str) -> Leads | None:
        """For the container of that name. None if a match may lie under any of its keys."""
        stem = f"{name}." if name else ""
        before = bisect.bisect(self._starts, stem)
        if before and stem.startswith(self._starts[before - 1]):
            return None
        names = [self._names[at][len(stem) :] for at in _starting_with(self._names, stem)]
        starts = [self._starts[at][len(stem) :] for at in _starting_with(self._starts, stem)]
        keys = set(names) if name else {"", *names}  # an empty key at the root adds no dot
        for rest in (*names, *starts):
            # A key may hold dots, so each dot may be the one that ends it.
            dot = rest.find(".")
            while dot >= 0:
                keys.add(rest[:dot])
                dot = rest.find(".", dot + 1)
        return Leads(keys, starts)

    def covers(self, name: str) -> bool:
        """Whether it chooses that name, or a container around it."""
        ends = [*(dot.start() for dot in re.finditer(r"\.", name)), len(name)]
        return any(self.match(name[:end]) for end in ends)

    def may_match_anew(self, name: str) -> bool:
        """Whether a pattern that has matched nothing yet may match inside the container `name`."""
        leads = self.leads(name)
        if leads is not None and not leads.keys and not leads.key_starts:
            return False
        return self._patterns.first_unmatched() is not None

    def check_all_matched(self) -> None:
        if (pattern := self._patterns.first_unmatched()) is not None:
            raise UsageError(f"the pattern {pattern!r} matches nothing")
