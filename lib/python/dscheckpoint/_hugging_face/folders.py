"""A framework's numbered checkpoint folders: which are whole, and which are deleted."""

import os
import re
import shutil
from collections.abc import Callable, Collection
from pathlib import Path

from .. import _audit, _native
from .._errors import DamagedError, Fault, IncompleteError, from_faults, warn
from .._opening import has_sealed_files
from .._options import IoOptions

# What a checkpoint that the framework wrote by itself lacks; None if it lacks nothing.
Lacks = Callable[[Path], str | None]

_DELETED = ".dscheckpoint-deleted"


def numbered(parent: Path, prefix: str) -> dict[Path, int]:
    """In the order of their numbers."""
    pattern = re.compile(rf"{prefix}([0-9]+)")
    found = {
        each: pattern.fullmatch(each.name) for each in parent.glob(f"{prefix}*") if each.is_dir()
    }
    numbers = {folder: int(match[1]) for folder, match in found.items() if match}
    return dict(sorted(numbers.items(), key=lambda item: item[1]))


def is_uncommitted(folder: Path) -> bool:
    """Whether it holds nothing but what a save that was cut short has left."""
    names = os.listdir(folder)
    has_marker = any(name.endswith((".tmp", ".pending", ".dead", ".meeting")) for name in names)
    return not names or (has_marker and all(re.match(r"[0-9a-f]{32}[.-]", name) for name in names))


def vet(folder: Path, lacks: Lacks, io: IoOptions | None) -> None:
    """Reads all of a checkpoint, ours or the framework's own, and raises unless it is whole."""
    report = _audit.verify(folder, io=io)
    if report.format != "dscheckpoint":
        # A limit of ours says nothing against a file that the framework will read.
        if faults := [fault for fault in report.faults if fault.kind != "usage"]:
            raise from_faults(faults)
        if (lacking := lacks(folder)) is not None:
            message = f"{folder} lacks {lacking}, so its save did not end"
            raise IncompleteError(message, [Fault("incomplete", message, path=str(folder))])
        return
    if report.repairable and (mended := _audit.repair(folder, io=io)):
        warn(f"{folder} was damaged, and its parity has repaired {', '.join(mended.repaired)}")
    elif not report:
        raise from_faults(report.faults)
    elif has_sealed_files(folder) and any(folder.glob("*.sealed")):  # a kill came after the commit
        _audit.repair(folder, io=io)


def newest_whole(
    folders: Collection[Path], check: Callable[[Path], None]
) -> tuple[Path | None, list[Path]]:
    """That of the last `folders` which is whole, if any was ever saved, and those passed over."""
    passed_over: list[Path] = []
    faults: list[Fault] = []
    for folder in reversed(list(folders)):
        try:
            check(folder)
        except (DamagedError, IncompleteError) as error:
            warn(f"passing over {folder.name}: {error}")
            passed_over.append(folder)
            faults += [] if folder.exists() and is_uncommitted(folder) else error.faults
        else:
            return folder, passed_over
    if faults:
        raise DamagedError(
            f"no checkpoint in {passed_over[0].parent} is whole. Bring back a good copy, or move "
            "them away to start afresh",
            faults,
        )
    return None, passed_over


def clear(folder: Path) -> None:
    """Removes a folder that is the adapter's own."""
    if os.path.lexists(folder):
        shutil.rmtree(folder)


def rotate(
    oldest_first: list[Path],
    limit: int | None,
    protected: Collection[Path],
    release: Callable[[Path], bool] = lambda _: True,
) -> None:
    """As the frameworks do, it deletes whole folders, whoever wrote them, but follows no link."""
    if limit is None or limit <= 0:
        return
    surplus = [folder for folder in oldest_first if folder not in protected]
    for folder in surplus[: max(0, len(oldest_first) - limit)]:
        if folder.is_symlink() or not release(folder):
            continue
        try:
            clear(folder.with_name(_DELETED))
            _native.rename_durably(folder, folder.with_name(_DELETED))  # so it is never half there
            clear(folder.with_name(_DELETED))
        except OSError as error:
            warn(f"{folder} was not removed: {error}")
