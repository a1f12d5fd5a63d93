"""How an adapter makes a file or a checkpoint appear whole, under a name that may be taken."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from . import _native
from ._errors import Error, warn


def hidden(path: Path, purpose: str) -> Path:
    # Lightning searches for parts of names, so this holds none of them.
    return path.with_name(f".{purpose}-{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]}")


def _set_aside(path: Path) -> Path:
    # Lightning looks for "last*.ckpt", and so still finds this one.
    return path.with_name(f"{path.stem}-replaced-by-dscheckpoint{path.suffix}")


def is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


@contextlib.contextmanager
def draft_name(path: Path) -> Iterator[Path]:
    """Where a new checkpoint is written. The name is the same each time, so that the next save
    clears what a killed one left, unless a signal handler saves in the middle of a save."""
    name = hidden(path, "unfinished")
    while name in _being_written:
        name = name.with_name(f"{name.name}+")
    _being_written.add(name)
    try:
        if os.path.lexists(name) and not is_folder(name):
            remove(name)  # the file or link that a killed publish() had swapped out
        yield name
    finally:
        _being_written.discard(name)


_being_written: set[Path] = set()


def publish_text(text: str, path: Path) -> None:
    draft = path.with_name(f"{path.name}.unfinished")
    draft.unlink(missing_ok=True)
    _native.write_new_file(draft, text)
    publish(draft, path)


def publish(written: Path, path: Path) -> None:
    """Renames `written` to `path`, and removes what was there. After a kill, `path` is the old or
    the new one; where the file system cannot swap two names, surviving() finds it."""
    if not os.path.lexists(path) or not is_folder(written):
        _native.rename_durably(written, path)
    elif _native.exchange_durably(written, path):
        remove(written)
    else:
        os.replace(path, _set_aside(path))
        try:
            _native.rename_durably(written, path)
        finally:
            recover(path)


def _left_aside(path: Path) -> list[Path]:
    names = _set_aside(path), hidden(path, "replaced")  # the second is from release 0.1.0
    return [each for each in names if os.path.lexists(each)]


def surviving(path: Path) -> Path:
    """`path`, or where its checkpoint is if a publish() was cut short."""
    return path if os.path.lexists(path) else next(iter(_left_aside(path)), path)


def recover(path: Path) -> None:
    """Puts back what a publish() had moved away, or removes it if it has been replaced."""
    for old in _left_aside(path):
        remove(old) if os.path.lexists(path) else _native.rename_durably(old, path)


def remove(path: Path) -> None:
    """Nothing depends on it but space, so a failure is a warning."""
    try:
        if is_folder(path):
            for message in _native.remove_checkpoint(path):
                warn(message)
        else:
            path.unlink(missing_ok=True)
    except (Error, OSError) as error:
        warn(f"{path} was not removed: {error}")
