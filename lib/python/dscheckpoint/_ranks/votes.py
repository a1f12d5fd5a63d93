"""How the ranks of a group agree on a step to save, with no collective and no wait in each step.

Each rank counts the steps that it has passed. A rank that wants a save starts a gather of those
counts. A thread on every other rank notices that, holds its own count still and joins the gather,
even while training is blocked in a collective. All then save at one more than the highest count.
"""

from pathlib import Path

from .._errors import Error, IncompleteError
from .group import Group


class Votes:
    """Every rank makes its Votes in the same order. One thread at a time may vote or leave."""

    def __init__(self, group: Group, root: Path | str) -> None:
        self._group, self._root = group, root
        self._topic = next(group._free_topics)
        self._uses_store = group._current_store() is not None
        # Each look into a bucket is a request that is paid for.
        least = 2.0 if isinstance(root, str) and not self._uses_store else 0.1
        self.poll_seconds = max(least, group.size / 1000)

    def _is_awaited(self) -> bool | None:
        """None if the key-value store has gone, which it does when its job ends."""
        if self._uses_store and self._group._current_store() is None:
            return None
        try:
            return bool(self._group._native.is_awaited(self._root, self._topic))
        except IncompleteError:
            if self._uses_store:
                return None
            raise

    def are_asked(self) -> bool:
        """Whether this rank should vote now, if only to find that the voting is over."""
        return self._is_awaited() is not False

    def vote(self, count: int, reason: int) -> tuple[int, int] | None:
        """Returns the agreed count and the highest reason. Returns None if a rank has ended its
        training; this rank then need not leave()."""
        if self._is_awaited() is None:
            return None
        try:
            highest = self._group._gather(
                self._root,
                lambda: (count, reason),
                lambda votes: [max(column) for column in zip(*votes, strict=True)],
                topic=self._topic,
                advice=", and agree on the step to save",
            )
        except Error as error:
            if error.kind == "interrupted" or self._is_awaited() is None:
                return None
            raise
        return highest[0] + 1, highest[1]

    def leave(self) -> None:
        """Withdraws from the next vote, so that no other rank waits for this one."""
        if not self._uses_store or self._group._current_store():
            self._group._withdraw(self._root, self._topic, Error("its training has ended"))
