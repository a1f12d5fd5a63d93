"""A framework's numbered checkpoints as a run. The library's Run decides what is resumed, replaced,
deleted and mirrored; this module tells it which folders the framework could resume from."""

import os
from collections.abc import Callable
from pathlib import Path

from ... import _native
from ..._callbacks import Callbacks
from ..._errors import DamagedError, Error, IncompleteError
from ..._options import SaveOptions
from ..._ranks.group import Group
from ..._results import SaveResult
from ..._saving.background import unfinished_uploads

# Reads a checkpoint's folder, and raises unless it is whole.
Check = Callable[[Path], None]


class Run:
    """One launch. Ranks other than 0 may call only note_saved() and finish_mirror()."""

    def __init__(
        self,
        root: Path,
        prefix: str,
        options: SaveOptions,
        keep_last: int,
        mirror: Path | str | None,
        pruning: _native.Pruning,
        group: Group | None = None,
    ) -> None:
        self.root, self.mirror, self._prefix = root, mirror, prefix
        self.native = _native.FrameworkRun(
            root,
            prefix,
            options.native(group._native if group else None),
            keep_last,
            mirror,
            pruning,
        )

    def path_of(self, step: int) -> Path:
        return self.root / f"{self._prefix}{step}"

    def step_at(self, folder: Path) -> int | None:
        """The number of a folder that has the place and the name of one of the run's steps."""
        is_inside = os.path.realpath(folder.parent) == os.path.realpath(self.root)
        return self.native.step_named(folder.name) if is_inside else None

    def resume(
        self, check: Check, step: int | None = None, *, from_mirror: bool = False
    ) -> Path | None:
        """The folder of `step`, or of the latest step that is whole. None if there is no such step.
        The saves that follow descend from it."""
        self._await_at_exit()
        damage = (DamagedError, IncompleteError)
        with Callbacks(*damage) as callbacks:
            try:
                return self.native.resume(callbacks.checking(check), step, from_mirror)
            except damage:
                if step is None or callbacks.failure is None:
                    raise
                raise callbacks.failure from None  # the library has had no other step to try

    def check_or_fetch(self, folder: Path, check: Check) -> None:
        """Makes sure that `folder` holds this launch's own ancestor, whole. That step may have been
        set aside for another launch's, or be left only in the mirror."""
        step = self.step_at(folder)
        try:
            if step is not None and self.native.is_superseded(step):
                raise IncompleteError(
                    f"{folder} now holds another launch's step {step}, and the one that this "
                    "launch descends from is gone"
                )
            check(folder)
        except Error:
            if step is None or not self.native.fetch(step):
                raise
            check(folder)

    def _await_at_exit(self) -> None:
        if self.mirror is not None:
            unfinished_uploads.add(self.finish_mirror)

    def note_saved(self, result: SaveResult) -> None:
        """Every rank calls it before send_to_mirror(), and then uploads its own shards."""
        self._await_at_exit()
        self.native.note_saved(result.id, result.stored_bytes)

    def send_to_mirror(self, step: int) -> None:
        self._await_at_exit()
        self.native.send_to_mirror(step)

    def finish_mirror(self) -> None:
        """Waits for the uploads. If one fails, it stops them and raises, once."""
        if self.finish_mirror in unfinished_uploads:
            unfinished_uploads.discard(self.finish_mirror)
            self.native.finish_mirror()
