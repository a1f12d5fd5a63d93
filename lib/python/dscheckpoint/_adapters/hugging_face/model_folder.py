"""Makes a framework's save_model() atomic, and gives the weights that it writes checksums.

The folder stays an ordinary one, since it is often the root of a run as well. Each file of weights
gets a seal of its own. The config and the tokenizer get none, because scripts go on to edit them.
"""

import contextlib
import os
import re
import stat
import tempfile
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from ... import _audit, _native
from ..._options import SaveOptions
from ..._saving import savers
from ..publish import is_folder, remove
from .folders import Workspace, entries, is_ours

_SEAL_SUFFIX = ".dscheckpoint-seal"
# The first group names the set of files that hold one model.
_WEIGHTS = re.compile(r"(.+?)(?:-\d{5}-of-\d{5})?\.(safetensors|bin)(\.index\.json)?")


def remove_seals(folder: Path, names: Iterable[str]) -> None:
    """Call it before those files are replaced, or their seals would report them as damaged."""
    seals = [seal for name in names if is_folder(seal := folder / f"{name}{_SEAL_SUFFIX}")]
    if seals:
        with contextlib.closing(Workspace(folder)) as workspace:
            for number, seal in enumerate(seals):
                os.rename(seal, workspace.path / str(number))
                _native.sync_path(seal.parent)


def write_atomically(folder: Path, write: Callable[[Path], object], is_writer: bool) -> list[str]:
    """Gives `write` a hidden folder, and moves what it has written to `folder`. Returns the paths
    of those files. Ranks that do not write call it too, if `write` has collectives."""
    savers.settle(folder)
    # A checkpoint takes the files in as edits, and the framework itself refuses a file.
    if (os.path.lexists(folder) and not folder.is_dir()) or is_ours(folder):
        write(folder)
        return []
    if not is_writer:
        with tempfile.TemporaryDirectory() as unused:  # the framework would create `folder`
            write(Path(unused))
        return []
    home = folder if folder.is_dir() else folder.parent
    home.mkdir(parents=True, exist_ok=True)
    with contextlib.closing(Workspace(home)) as workspace:
        draft = workspace.path / folder.name
        draft.mkdir()
        write(draft)
        names = list(entries(draft))
        for path in (*entries(draft, with_folders=True).values(), draft):
            if not path.is_symlink() and os.access(path, os.W_OK):
                _native.sync_path(path)
        if folder.is_dir():
            _replace_files(draft, folder, names)
        else:
            _native.rename_durably(draft, folder)
    return names


def _set_of(name: str) -> tuple[str, str] | None:
    found = _WEIGHTS.fullmatch(name)
    return (found[1], found[2]) if found else None


def _replace_files(draft: Path, folder: Path, names: Collection[str]) -> None:
    """The old index goes first and the new one comes last, so that no index names a mix. Old files
    of the same model go too, as a loader would prefer a single file to the new index."""
    sets = set(filter(None, map(_set_of, names)))
    old = [each.name for each in folder.iterdir() if _set_of(each.name) in sets]
    outdated = [name for name in old if name not in names]
    remove_seals(folder, (*names, *outdated))
    if any(name in names and "-of-" in name for name in old):
        for name in old:
            if name.endswith(".index.json"):
                (folder / name).unlink()
        _native.sync_path(folder)
    for name in sorted(names, key=lambda each: each.endswith(".index.json")):
        new, place = draft / name, folder / name
        place.parent.mkdir(parents=True, exist_ok=True)
        if place.is_file() and not new.is_symlink():
            mode = stat.S_IMODE(new.stat().st_mode)
            with contextlib.suppress(PermissionError):  # as on a file system without modes
                new.chmod(mode & (place.stat().st_mode | stat.S_IRWXU))
        _native.rename_durably(new, place)
    for name in outdated:
        remove(folder / name)
    _native.sync_path(folder)


def seal_weights(folder: Path, names: Iterable[str], options: SaveOptions) -> None:
    for name in names:
        is_weights = name.endswith(".safetensors") or Path(name).match("*model*.bin")
        if is_weights and (folder / name).is_file():
            _audit.seal(folder / name, parity=options.parity, io=options.io)
