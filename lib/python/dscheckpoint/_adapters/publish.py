"""How an adapter makes a file or a checkpoint appear whole, under a name that may be taken.

Each writer fills a hidden draft that has a name of its own, and then renames it. Any number of
processes may do so for one name at once: all succeed, and the name holds the work of one of them.
"""

import contextlib
import dataclasses
import hashlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .. import _native
from .._errors import Error, StorageError, warn
from .._options import IoOptions, io_options

# A process holds a name's lock for a few renames and syncs.
_LOCK_TIMEOUT_SECONDS = 600
# A process searches a folder of more entries than this only once for the drafts of killed saves.
# Otherwise a program that saves a million files into one folder would list it a million times.
_CROWDED_ENTRIES = 1000

_crowded_folders: set[Path] = set()
_held_locks: set[tuple[int, int, Path]] = set()  # process, thread, name


def is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


@contextlib.contextmanager
def destination(path: Path, options: dict[str, Any]) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yields the folder and the options for a save whose checkpoint is at `path` after the block.

    An existing folder is yielded itself, as a save replaces the checkpoint in it atomically.
    """
    _recover(path)
    if is_folder(path):
        yield path, options
        return
    _native.check_no_rival_weights(path.parent, [path.name], [])
    io = options.get("io")
    io_options(io)  # refuses a wrong value before it is used
    if (old := surviving(path)).exists():
        io = io or IoOptions()
        io = dataclasses.replace(io, private_as=(*io.private_as, old))
    with _draft_folder(path.parent, old) as draft:
        yield draft, options | {"io": io}
        if not _rename_folder(draft, path):
            # Other saves may be writing into the folder that has appeared, so it must stay.
            copied = _native.copy(draft, path, io_options(io), True, bool(options.get("verify")))
            _warn_of(copied["statistics"]["warnings"])


def publish_file(path: Path, write: Callable[[Path], object]) -> None:
    """Replaces `path` atomically and durably. `write` fills an empty file, which is no more
    readable than the old one."""
    _clear_abandoned_drafts(path.parent)
    with _draft_folder(path.parent) as folder:
        draft = folder / "draft"
        _native.write_new_file(draft, "", replaces=path)
        write(draft)
        _native.sync_path(draft)
        _native.rename_durably(draft, path)


def surviving(path: Path) -> Path:
    """`path`, or where its checkpoint is if a save was killed between its two renames."""
    aside = _set_aside(path)
    return aside if not os.path.lexists(path) and os.path.lexists(aside) else path


def remove(path: Path) -> None:
    """Removes a file, a link or a checkpoint. Only space depends on that, so a failure warns."""
    try:
        if is_folder(path):
            _warn_of(_native.remove_checkpoint(path))
        else:
            path.unlink(missing_ok=True)
    except (Error, OSError) as error:
        warn(f"{path} was not removed: {error}")


def _warn_of(messages: list[str]) -> None:
    for message in messages:
        warn(message)


def _set_aside(path: Path) -> Path:
    # Lightning looks for "last*.ckpt", and so still finds this name.
    return path.with_name(f"{path.stem}-replaced-by-dscheckpoint{path.suffix}")


def _lock_file(path: Path) -> Path:
    # Lightning searches for parts of names, so this name holds no part of `path`.
    return path.with_name(f".naming-{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]}.lock")


@contextlib.contextmanager
def _draft_folder(home: Path, replaces: Path | None = None) -> Iterator[Path]:
    """Yields a new hidden folder in `home`, and then removes whatever still has that name."""
    folder, process = _native.DraftFolder(home, replaces), os.getpid()
    try:
        yield folder.path()
    finally:
        if os.getpid() == process:
            _warn_of(folder.close())


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Keeps other saves from changing what `path` names."""
    holder = os.getpid(), threading.get_ident(), path
    if holder in _held_locks:  # a signal handler has interrupted the holder
        yield
        return
    lock, deadline = _native.NameLock(_lock_file(path)), time.monotonic() + _LOCK_TIMEOUT_SECONDS
    try:
        _held_locks.add(holder)
        while not lock.try_acquire():
            if time.monotonic() > deadline:
                raise StorageError(
                    f"another save to {path} has held {_lock_file(path)} for "
                    f"{_LOCK_TIMEOUT_SECONDS} s; resume or end that process"
                )
            time.sleep(0.002)
        yield
    finally:
        lock.release()
        _held_locks.discard(holder)


def _rename_folder(draft: Path, path: Path) -> bool:
    """Puts the folder `draft` in the place of a file, a link or nothing. Returns False, having
    changed nothing, if `path` is a folder. After a kill, surviving() finds the old or the new."""
    with _locked(path):
        if is_folder(path):
            return False
        if not os.path.lexists(path):
            try:
                _native.rename_durably(draft, path)
            except Error:
                if draft.exists() and is_folder(path):
                    return False  # its maker, such as a plain save(), took no lock
                raise
        elif _native.exchange_durably(draft, path):
            remove(draft)
        else:
            os.replace(path, _set_aside(path))
            try:
                _native.rename_durably(draft, path)
            finally:
                _settle_set_aside(path)
    return True


def _settle_set_aside(path: Path) -> None:
    """Puts back the file that a save had moved away, or removes it if it has been replaced."""
    if os.path.lexists(old := _set_aside(path)):
        remove(old) if os.path.lexists(path) else _native.rename_durably(old, path)


def _clear_abandoned_drafts(folder: Path) -> None:
    if folder in _crowded_folders:
        return
    try:
        names = os.listdir(folder)
    except OSError:
        return  # a folder that is missing or cannot be listed has no drafts to find
    if len(names) > _CROWDED_ENTRIES:
        _crowded_folders.add(folder)
    if os.access(folder, os.W_OK):
        _warn_of(_native.clear_abandoned_drafts(folder))


def _recover(path: Path) -> None:
    """Clears what killed saves have left beside `path`, and touches nothing of a running save."""
    _clear_abandoned_drafts(path.parent)
    if os.path.lexists(_set_aside(path)) or os.path.lexists(_lock_file(path)):
        with _locked(path):
            _settle_set_aside(path)
