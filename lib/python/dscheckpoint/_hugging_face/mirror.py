"""The mirror of a framework's numbered folders, as rank 0 keeps it."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from .. import _api, _native
from .._errors import DamagedError, Error, IncompleteError, UsageError, warn
from .._options import SaveOptions
from . import folders


class Mirror:
    def __init__(
        self, run: Path, place: Path | str, prefix: str, limit: int | None, options: SaveOptions
    ) -> None:
        if place == run:
            raise UsageError(f"{run} cannot be its own mirror")
        self._run, self._place, self._prefix, self._io = run, place, prefix, options.io
        self._native = _native.NumberedMirror(
            run, place, prefix, max(limit or 0, 0), options.native(None)
        )
        self._held: list[int] = []  # by the mirror, when the run resumed
        self._has_sent = False

    def _number(self, folder: Path | None) -> int | None:
        if folder is None or folder.parent != self._run:
            return None
        digits = folder.name.removeprefix(self._prefix)
        return int(digits) if digits != folder.name and digits.isdecimal() else None

    def send(self, latest: Path, best: Path | None, *, is_new: bool) -> None:
        """The first call also sends the earlier ones, which may not have arrived."""
        number = self._number(latest)
        if number is None or not folders.is_ours(latest):
            return
        found = {} if self._has_sent else folders.numbered(self._run, self._prefix)
        earlier = [n for each, n in found.items() if n < number and folders.is_ours(each)]
        self._has_sent = True
        self._native.add([*earlier, number], self._number(best), is_new)

    def release(self, folder: Path) -> bool:
        """Whether it may be deleted now."""
        number = self._number(folder)
        return number is None or self._native.release(number)

    def tell(self) -> None:
        for message in self._native.take_warnings():
            warn(message)

    def finish(self) -> None:
        try:
            self._native.wait()
        finally:
            self._native.stop()
        self.tell()

    def newest_whole(
        self, local: Iterable[Path], lacks: folders.Lacks
    ) -> tuple[Path | None, list[Path]]:
        """As folders.newest_whole(), of both places."""
        failure = None
        try:
            self._held = self._native.committed()
        except Error as error:
            failure = error
            warn(f"resuming without the mirror, which may have a later checkpoint: {error}")
        both = {*local, *(self._run / f"{self._prefix}{number}" for number in self._held)}
        ordered = sorted(both, key=lambda each: self._number(each) or 0)
        found = folders.newest_whole(ordered, lambda each: self._vet(each, lacks))
        if found[0] is None and failure:  # to start afresh might lose all progress
            raise failure
        return found

    def vet(self, folder: Path, lacks: folders.Lacks) -> None:
        """As folders.vet(), but a folder that is missing or damaged comes from the mirror."""
        if os.path.isdir(folder):
            try:
                return folders.vet(folder, lacks, self._io)
            except (DamagedError, IncompleteError):
                pass
        self._held = self._native.committed()
        self._vet(folder, lacks)

    def _vet(self, folder: Path, lacks: folders.Lacks) -> None:
        if self._number(folder) not in self._held:
            return folders.vet(folder, lacks, self._io)
        if os.path.lexists(folder):
            try:
                return folders.vet(folder, lacks, self._io)
            except (DamagedError, IncompleteError) as error:
                warn(f"the mirror's copy of {folder.name} is tried in place of this one: {error}")
        with contextlib.closing(folders.Workspace(self._run)) as workspace:
            fetched = workspace.path / "fetched"
            _api.copy(f"{self._place}/{folder.name}", fetched, io=self._io)
            if os.path.lexists(folder):
                folders.set_aside(folder)
            _native.rename_durably(fetched, folder)
