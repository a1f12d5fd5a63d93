"""How the ranks of a group agree on a step to save, with no collective and no wait in each step.

Each rank counts the steps that it has passed. One that wants a save casts its count as a vote. A
thread on every other rank sees that, holds its own count still and casts it too, even while
training is blocked in a collective. All then save at one more than the highest count.
"""

import abc
import contextlib
import hashlib
import os
import re
import time
from pathlib import Path

from .._errors import IncompleteError, UsageError
from .group import Group

_PREFIX = ".dscheckpoint-votes-"
_ENTRY = re.compile(r"(\d+)\.(?:left|(\d+)-(\d+)-(\d+))")  # rank; round, count, reason


class Votes(abc.ABC):
    place: object  # for messages

    def __init__(self, group: Group) -> None:
        self._group = group
        job = hashlib.sha256(ascii(group._job).encode()).hexdigest()[:16]
        group._schedule_count += 1
        self._name = f"{_PREFIX}{job}-{group._schedule_count}"
        self._round = 0
        self.poll_seconds = max(0.1, group.size / 2000)

    @abc.abstractmethod
    def _entries(self) -> list[str]: ...

    @abc.abstractmethod
    def _add(self, entry: str) -> None: ...

    @abc.abstractmethod
    def _forget(self, round_: int) -> None: ...

    def _read(self) -> tuple[dict[int, tuple[int, int]], set[int]]:
        """This round's counts and reasons by rank, and the ranks that have left."""
        found = [match for entry in self._entries() if (match := _ENTRY.fullmatch(entry))]
        cast = {
            int(each[1]): (int(each[3]), int(each[4]))
            for each in found
            if each[2] == str(self._round)
        }
        return cast, {int(each[1]) for each in found if each[2] is None}

    def are_asked(self) -> bool:
        """Also when a rank has left: a vote then finds that the voting is over."""
        return any(self._read())

    def vote(self, count: int, reason: int) -> tuple[int, int] | None:
        """The agreed count and the highest reason. None if a rank has ended its training."""
        self._add(f"{self._group.rank}.{self._round}-{count}-{reason}")
        deadline = time.monotonic() + self._group.timeout
        gone: set[int] = set()
        while True:
            cast, left = self._read()
            absent = [rank for rank in range(self._group.size) if rank not in cast]
            if not absent:
                break
            # A listing may show that a rank has left and miss the vote before that; the next won't.
            if gone.intersection(absent):
                return None
            gone = left
            if time.monotonic() > deadline:
                raise IncompleteError(
                    f"timed out after {self._group.timeout:g} s: rank {absent[0]} did not answer "
                    f"in {self.place}, where the ranks agree on a step to save"
                )
            time.sleep(max(0.005, self._group.size / 2000))
        if self._round:  # every rank has voted again, and so has read it
            self._forget(self._round - 1)
        self._round += 1
        counts, reasons = zip(*cast.values(), strict=True)
        return max(counts) + 1, max(reasons)

    def leave(self) -> None:
        self._add(f"{self._group.rank}.left")


def _remove_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # another rank may be removing it too
        for path in folder.iterdir():
            if _ENTRY.fullmatch(path.name) and not path.stat().st_size:
                path.unlink(missing_ok=True)
        folder.rmdir()


class _FolderVotes(Votes):
    """An entry is the name of an empty file, so it appears whole."""

    def __init__(self, group: Group, root: Path) -> None:
        super().__init__(group)
        self.place = self._folder = root / self._name
        if group.rank == 0:
            for folder in root.glob(f"{_PREFIX}*"):
                if not folder.name.startswith(self._name.rpartition("-")[0]):
                    _remove_folder(folder)  # of a job that was killed

    def _entries(self) -> list[str]:
        try:
            return os.listdir(self._folder)
        except FileNotFoundError:
            return []

    def _add(self, entry: str) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / entry).touch()

    def _forget(self, round_: int) -> None:
        for path in self._folder.glob(f"{self._group.rank}.{round_}-*"):
            path.unlink(missing_ok=True)

    def leave(self) -> None:
        with contextlib.suppress(OSError):  # the others then time out, if they ever ask
            super().leave()
            if len(self._read()[1]) == self._group.size:
                _remove_folder(self._folder)


class _StoreVotes(Votes):
    """Each round is a key, and an entry a line in it. A store that has gone ended with the job."""

    place = "the group's store"

    def _ask(self, method: str, round_: int, *value: bytes) -> bytes | None:
        with contextlib.suppress(RuntimeError):
            if store := self._group._current_store():
                answer: bytes | None = getattr(store, method)(f"{self._name}/{round_}", *value)
                return answer or b""
        return None

    def _entries(self) -> list[str]:
        lines = self._ask("get", self._round)
        if lines is None:
            return [f"{rank}.left" for rank in range(self._group.size)]
        return lines.decode().split()

    def _add(self, entry: str) -> None:
        self._ask("append", self._round, f"{entry}\n".encode())

    def _forget(self, round_: int) -> None:
        if self._group.rank == 0:
            self._ask("remove", round_)


def votes_of(group: Group, root: Path | str) -> Votes:
    if group._current_store():
        return _StoreVotes(group)
    if isinstance(root, str):
        raise UsageError(
            "in a bucket, a group that is not torch's or JAX's can save by every_steps only"
        )
    return _FolderVotes(group, root)
