"""The hidden folder in which a framework writes one checkpoint, and what user code leaves there."""

import atexit
import contextlib
import errno
import os
import shutil
import stat
import threading
from collections.abc import Mapping
from pathlib import Path

import psutil  # type: ignore[import-untyped]

from ... import _native
from ..._errors import UsageError
from ..publish import is_folder
from .folders import Signature, Workspace, entries, free_name, signature
from .model_folder import remove_seals


def real_files(folder: Path, *, may_be_open: bool) -> dict[str, Path]:
    """The files to seal, by their paths from `folder`. A link to a file counts as that file. With
    `may_be_open`, those that this process is still writing are left out."""
    unfinished = set()
    if may_be_open:
        opened = psutil.Process().open_files()
        unfinished = {each.path for each in opened if getattr(each, "mode", "w") != "r"}
    return {
        name: path
        for name, path in entries(folder).items()
        if path.is_file() and os.path.realpath(path) not in unfinished
    }


class Scratch:
    """Rank 0's workspace for one save, beside `target`.

    `root` stands for the parent of `target`, and the framework writes to the folder in it that has
    the target's name. Whatever is found under `root` and is not sealed is moved to the real place.
    """

    def __init__(self, target: Path) -> None:
        self._target = target
        self._workspace = Workspace(target.parent)
        self.root = self._workspace.path / "run"
        self.draft = self._workspace.path / "unfinished"
        self._written = self.root / target.name
        self._sealed: dict[str, Signature | None] = {}
        try:
            self._written.mkdir(parents=True)
        except BaseException:
            self._workspace.close()
            raise

    def note_sealed(self, names: list[str]) -> None:
        """Call it before the files are copied, so that a later change to one is noticed."""
        self._sealed = {name: signature(self._written / name) for name in names}

    def publish(self, *, is_draft: bool, forward: bool) -> None:
        """Gives the committed checkpoint its name, and the files that are not sealed their places.

        With `forward`, the scratch path becomes a link to the checkpoint until close(), for code
        that has remembered that path.
        """
        rejected = self._rename_draft() if is_draft else []
        rest = self._workspace.path / "rest"
        os.rename(self._written, rest)
        if forward:
            with contextlib.suppress(OSError):  # a late write then fails in the code that makes it
                self._written.symlink_to(self._target, target_is_directory=True)
        rejected += self._move(rest, self._target, self._sealed)
        self._deliver_neighbours()
        if forward:
            for link in filter(Path.is_symlink, self._target.parent.iterdir()):
                self._redirect(link)
        self._refuse(rejected)

    def deliver_stragglers(self) -> None:
        """After close(), code that remembers the path may create it anew and write there."""
        if self.root.is_dir():
            sealed = dict.fromkeys(f"{self._target.name}/{name}" for name in self._sealed)
            rejected = self._move(self.root, self._target.parent, sealed)
            with contextlib.suppress(OSError):  # more has been written meanwhile
                self.root.rmdir()
                self.root.parent.rmdir()
            self._refuse(rejected)

    def _refuse(self, rejected: list[Path]) -> None:
        if rejected:
            raise UsageError(
                f"{self._target} was saved without a change that was made to one of its files "
                f"too late. The changed file is {rejected[0]}. Finish writing it before the "
                "hook or method returns, or give it a name of its own"
            )

    def linger(self) -> None:
        """Keeps the forwarding link until close(), or until the interpreter exits."""
        _lingering[self] = os.getpid()
        if _exiting.is_set():
            self.close()

    def close(self) -> None:
        try:
            if _lingering.pop(self, None):
                self._deliver_neighbours()
        finally:
            self._workspace.close()

    def _rename_draft(self) -> list[Path]:
        """A callback may have created the target since the save began. Its files move in."""
        rejected = []
        if is_folder(self._target):
            self.draft.chmod(stat.S_IMODE(self.draft.stat().st_mode & self._target.stat().st_mode))
            remove_seals(self._target, self._sealed)
            moved = self._move(self._target, self.draft, dict.fromkeys(self._sealed))
            rejected = [self._target / each.relative_to(self.draft) for each in moved]
            self._target.rmdir()
        _native.rename_durably(self.draft, self._target)
        return rejected

    def _deliver_neighbours(self) -> None:
        forwarding = {self._target.name: signature(self._written)}
        self._move(self.root, self._target.parent, forwarding if self._written.is_symlink() else {})

    def _move(
        self, source: Path, destination: Path, sealed: Mapping[str, Signature | None]
    ) -> list[Path]:
        """Moves all entries but the `sealed` ones that are unchanged. A changed one must not
        replace the checkpoint's file, so it gets another name, and those names are returned."""
        rejected = []
        for name, path in entries(source, with_folders=True).items():
            place = destination / name
            if is_folder(path):
                place.mkdir(stat.S_IMODE(path.stat().st_mode) | stat.S_IRWXU, exist_ok=True)
                continue
            if name in sealed:
                if sealed[name] is not None and signature(path) in (sealed[name], None):
                    continue
                rejected.append(place := free_name(place.with_name(f"{place.name}.late")))
            _replace(path, place)
            if place.is_symlink():
                self._redirect(place)
        for path in reversed(entries(source, with_folders=True).values()):
            if is_folder(path) and not any(path.iterdir()):
                path.rmdir()
        return rejected

    def _redirect(self, link: Path) -> None:
        """Points a link into the scratch folder at the real place."""
        text = link.readlink()
        aim = Path(os.path.abspath(link.parent / text))
        if aim.is_relative_to(self.root):
            real = self._target.parent / aim.relative_to(self.root)
            link.unlink()
            link.symlink_to(real if text.is_absolute() else os.path.relpath(real, link.parent))


def _replace(source: Path, destination: Path) -> None:
    try:
        os.replace(source, destination)
    except OSError as error:
        if error.errno != errno.EXDEV:  # the target is a mount point, or a link to another disk
            raise
        destination.unlink(missing_ok=True)
        shutil.move(source, destination)


_lingering: dict[Scratch, int] = {}  # with the ID of the process that owns each
_exiting = threading.Event()


@atexit.register
def _close_lingering() -> None:
    """Runs before the exit handler that waits for background saves."""
    _exiting.set()
    for scratch, process in list(_lingering.items()):
        if process == os.getpid():
            scratch.close()
