"""How the ranks of a group agree on a step to save, with no collective and no wait in each step.

Each rank counts the steps that it has passed. One that wants a save writes its count into a shared
folder. A thread on every other rank sees that, holds its own count still and writes it too, even
while training is blocked in a collective. All then save at one more than the highest count.
"""

import contextlib
import hashlib
import os
import re
import time
from pathlib import Path

from ._errors import IncompleteError
from ._group import Group

_PREFIX = ".dscheckpoint-votes-"
_NAME = re.compile(r"(\d+)\.(?:left|(\d+)-(\d+)-(\d+))")  # rank; round, count, reason


def _remove_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # another rank may be removing it too
        for path in folder.iterdir():
            if _NAME.fullmatch(path.name) and not path.stat().st_size:
                path.unlink(missing_ok=True)
        folder.rmdir()


class Votes:
    """A vote is the name of an empty file, so it appears whole."""

    def __init__(self, root: Path, group: Group) -> None:
        self._group = group
        job = hashlib.sha256(ascii(group._job).encode()).hexdigest()[:16]
        group._schedule_count += 1
        self._folder = root / f"{_PREFIX}{job}-{group._schedule_count}"
        self._round = 0
        self._last: Path | None = None
        if group.rank == 0:
            for folder in root.glob(f"{_PREFIX}*"):
                if not folder.name.startswith(f"{_PREFIX}{job}"):
                    _remove_folder(folder)  # of a job that was killed

    def _read(self) -> tuple[dict[int, tuple[int, int]], set[int]]:
        """This round's counts and reasons by rank, and the ranks that have left."""
        try:
            found = [match for name in os.listdir(self._folder) if (match := _NAME.fullmatch(name))]
        except FileNotFoundError:
            return {}, set()
        cast = {
            int(each[1]): (int(each[3]), int(each[4]))
            for each in found
            if each[2] == str(self._round)
        }
        return cast, {int(each[1]) for each in found if each[2] is None}

    def _write(self, name: str) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        path = self._folder / f"{self._group.rank}.{name}"
        path.touch()
        return path

    def are_asked(self) -> bool:
        return bool(self._read()[0])

    def vote(self, count: int, reason: int) -> tuple[int, int] | None:
        """The agreed count and the highest reason. None if a rank has ended its training."""
        own = self._write(f"{self._round}-{count}-{reason}")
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
                    f"in {self._folder}, where the ranks agree on a step to save"
                )
            time.sleep(0.005)
        if self._last:  # every rank has voted again, and so has read it
            self._last.unlink(missing_ok=True)
        self._round, self._last = self._round + 1, own
        counts, reasons = zip(*cast.values(), strict=True)
        return max(counts) + 1, max(reasons)

    def leave(self) -> None:
        with contextlib.suppress(OSError):  # the others then time out, if they ever ask
            self._write("left")
            if len(self._read()[1]) == self._group.size:
                _remove_folder(self._folder)
