"""A framework's checkpoint folders: what lies in them, and which are whole."""

import contextlib
import itertools
import os
import re
import stat
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ... import _api, _audit, _native
from ..._errors import Fault, IncompleteError, from_faults, warn
from ..._options import IoOptions, io_options
from ..._progress import showing
from ..._results import VerifyReport, verify_report
from ..._saving import savers
from ..publish import is_folder

# What a checkpoint that the framework wrote by itself lacks; None if it lacks nothing.
Lacks = Callable[[Path], str | None]

# The content of a file such as optimizer.pt, whose value is stored in the shards. The frameworks
# pass over a missing file in silence. With this in its place, a program that lacks the adapter
# fails to resume instead.
PLACEHOLDER = _native.PLACEHOLDERS[0].encode()
PLACEHOLDER_SIZES = tuple(map(len, _native.PLACEHOLDERS))


class Signature(NamedTuple):
    """What changes when a file is written or replaced."""

    inode: int
    size_bytes: int
    modified_ns: int


def signature(path: Path) -> Signature | None:
    try:
        found = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return Signature(found.st_ino, found.st_size, found.st_mtime_ns)


def is_placeholder(path: Path) -> bool:
    has_its_size = path.is_file() and path.stat().st_size in PLACEHOLDER_SIZES
    return has_its_size and PLACEHOLDER.startswith(path.read_bytes())


def is_own_name(name: str) -> bool:
    """Whether it is that of a checkpoint's manifest, or of one of its shards or markers."""
    return name == "manifest.json" or re.match(r"[0-9a-f]{32}[.-]", name) is not None


def is_ours(folder: Path) -> bool:
    """Whether an adapter has written the checkpoint, and not the framework by itself. Only the
    start of the manifest is read, so it may still be damaged."""
    return _native.has_sealed_files(folder)


def name_in(folder: Path, file: object) -> str | None:
    """The path from `folder` of a file below it, also if links lead to either folder."""
    if not isinstance(file, str | os.PathLike):
        return None
    given = Path(os.fsdecode(file))
    path, folder = Path(os.path.realpath(given.parent), given.name), folder.resolve()
    return path.relative_to(folder).as_posix() if path.is_relative_to(folder) else None


def entries(folder: Path, *, with_folders: bool = False) -> dict[str, Path]:
    """Everything below `folder` by its path from there, each folder before its contents. Links
    are listed and not followed."""
    found = {}
    for path in sorted(folder.iterdir()) if folder.is_dir() else ():
        if with_folders or not is_folder(path):
            found[path.name] = path
        if is_folder(path):
            below = entries(path, with_folders=with_folders)
            found |= {f"{path.name}/{name}": each for name, each in below.items()}
    return found


def free_name(path: Path) -> Path:
    """`path`, or if that is taken the first of `path`.2, `path`.3 and so on that is not."""
    numbered_names = (path.with_name(f"{path.name}.{number}") for number in itertools.count(2))
    return next(itertools.filterfalse(os.path.lexists, itertools.chain([path], numbered_names)))


class Workspace:
    """A hidden, private folder in `home` with a name of its own. A lock shows that it is in use,
    and making one clears away those of jobs that were killed."""

    def __init__(self, home: Path) -> None:
        self._native: _native.DraftFolder | None = _native.DraftFolder(home)
        self.path = Path(self._native.path())
        # A checkpoint that passes through here may be more private than `home`.
        with contextlib.suppress(PermissionError):  # as on a file system without modes
            self.path.chmod(stat.S_IMODE(self.path.stat().st_mode) & ~0o077)
        self._warnings = _native.clear_abandoned_drafts(home)

    def close(self) -> None:
        """Removes it with all that is in it. A failure is a warning."""
        native, self._native = self._native, None
        for message in (*self._warnings, *native.close()) if native else ():
            warn(message)


def verify_own_files(folder: Path, io: IoOptions | None) -> VerifyReport:
    """Checks one of our checkpoints, and none of the files that a user has put beside its own."""
    savers.settle(folder)
    with showing():
        return verify_report(_native.verify(folder, io_options(io)))


def refuse_pruned(folder: Path, io: IoOptions | None) -> None:
    """Call it after vet(), unless only the weights are wanted."""
    if is_ours(folder) and (pruned := _api.open_reader(folder, io).pruned()):
        message = (
            f"{folder} has been pruned of {', '.join(map(repr, pruned))}, and cannot be resumed"
        )
        raise IncompleteError(message, [Fault("incomplete", message, path=str(folder))])


def vet(folder: Path, lacks: Lacks, io: IoOptions | None, *, may_lack_files: bool = False) -> None:
    """Reads all of a checkpoint, ours or the framework's own, and raises unless it is whole. With
    `may_lack_files`, one of the framework's own passes if the files that it has are sound."""
    report = verify_own_files(folder, io) if is_ours(folder) else _audit.verify(folder, io=io)
    if report.format != "dscheckpoint":
        # A limit of ours says nothing against a file that the framework will read.
        faults = [fault for fault in report.faults if fault.kind != "usage"]
        if may_lack_files:  # verify() reports those as a fault of the folder itself
            of_folder = ("incomplete", os.path.abspath(folder))
            faults = [f for f in faults if (f.kind, os.path.abspath(f.path or "")) != of_folder]
        if faults:
            raise from_faults(faults)
        if (lacking := lacks(folder)) is not None:
            message = f"{folder} lacks {lacking}, so its save did not end"
            raise IncompleteError(message, [Fault("incomplete", message, path=str(folder))])
        return
    if report.repairable and (mended := _audit.repair(folder, io=io)):
        warn(f"{folder} was damaged, and its parity has repaired {', '.join(mended.repaired)}")
    elif not report:
        raise from_faults(report.faults)
    elif is_ours(folder) and any(folder.glob("*.sealed")):  # a kill came after the commit
        _audit.repair(folder, io=io)
