"""Makes a committed checkpoint whole again after user code has changed its files.

A callback may rewrite or delete a sealed file, which would otherwise count as damage at the next
resume. The checkpoint is then saved again in place, with the files as they are now.
"""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from ... import _native
from ..._errors import DamagedError, UsageError
from ..._loading.reader import Reader
from ..._options import IoOptions
from .folders import (
    PLACEHOLDER,
    Workspace,
    entries,
    is_ours,
    is_own_name,
    is_placeholder,
    signature,
    verify_own_files,
)
from .parts import Part, refuse_unusable
from .serving import load_object

# Saves objects and sealed files to a folder, and returns when they are durable.
SaveAgain = Callable[[Path, dict[str, Any], dict[str, Any]], None]

_STATE_SUFFIXES = (
    ".safetensors",
    ".index.json",
    "adapter_config.json",
    ".bin",
    ".pt",
    ".pth",
    ".pkl",
)
_LARGEST_HASHED_BYTES = 1 << 20


def _digest(path: Path) -> bytes | None:
    """Of a small file, which can be rewritten within one tick of the file system's clock."""
    is_small = path.is_file() and path.stat().st_size <= _LARGEST_HASHED_BYTES
    return hashlib.sha256(path.read_bytes()).digest() if is_small else None


class Watch:
    """Remembers a checkpoint's files, to find those that are changed from now on.

    With `is_brief`, only callbacks run until accept(), so every change is their edit. Otherwise
    other bytes in the same file of the same size may as well be damage, and are never accepted.
    """

    def __init__(self, folder: Path, *, is_brief: bool = False) -> None:
        self.folder = folder
        self._is_brief = is_brief
        found = entries(folder)
        self._signatures = {name: signature(path) for name, path in found.items()}
        self._digests = {name: _digest(path) for name, path in found.items() if is_brief}

    def _has_changed(self, name: str) -> bool:
        path = self.folder / name
        if signature(path) != self._signatures[name]:
            return True
        return self._is_brief and _digest(path) != self._digests[name]

    def _is_edit(self, name: str) -> bool:
        before, now = self._signatures[name], signature(self.folder / name)
        if self._is_brief or before is None or now is None:
            return True
        return (before.inode, before.size_bytes) != (now.inode, now.size_bytes)

    def _is_state(self, name: str) -> bool:
        """Whether a new file holds weights or state that no inner checkpoint protects."""
        inner = (self.folder / parent for parent in Path(name).parents if parent.name)
        return name.endswith(_STATE_SUFFIXES) and not any(map(is_ours, inner))

    def accept(
        self, parts: Collection[Part] | None, options: IoOptions | None, save: SaveAgain
    ) -> bool:
        """Saves the checkpoint again if its files have changed, and returns whether it did.

        Raises if it would then lack one of `parts`. With None, as for an earlier step whose
        optimizer state a callback clears away, any file may be deleted and none rewritten.
        """
        found = entries(self.folder)
        changed = set(filter(self._has_changed, self._signatures))
        if not is_ours(self.folder):
            if parts is not None and any(map(is_placeholder, found.values())):
                raise DamagedError(
                    f"{self.folder} would not resume: its manifest.json was removed or changed "
                    "after the save. Leave that file and the shards as they are"
                )
            return False
        added = {name: path for name, path in found.items() if name not in self._signatures}
        refuse_unusable(self.folder, added if self._is_brief else {}, ())
        # A resume would read these, so they need checksums.
        loaded = [name for name in added if any(part.is_among([name]) for part in parts or ())]
        if not changed and not loaded:
            return False
        report = verify_own_files(self.folder, options)
        if report:  # only other files have changed, or the same bytes were written again
            changed.clear()
        reader = Reader(self.folder, options)
        edited = set(filter(self._is_edit, changed & reader.files.keys()))
        if parts is None:
            edited -= found.keys()
        if any(map(is_own_name, changed)) or not changed & reader.files.keys() <= edited:
            raise DamagedError(
                f"{self.folder} was changed after its save, and would not resume. Write to another "
                f"folder, or under another name: {report.faults[0]}",
                report.faults,
            )
        if not edited and not loaded:
            return False
        self._save_again(reader, edited, parts or (), save)
        return True

    def _save_again(
        self, reader: Reader, edited: set[str], parts: Collection[Part], save: SaveAgain
    ) -> None:
        """The files that nobody has edited are checked as they are copied."""
        stored = {name for name, file in reader.files.items() if not file.tensors}
        held = reader.outline().keys() & stored
        # A new file of weights or state may replace a sealed one, so it is sealed too. Other new
        # files, such as logs, may go on changing.
        files: dict[str, Any] = {
            name: PLACEHOLDER if name in stored and is_placeholder(path) else path
            for name, path in entries(self.folder).items()
            if path.is_file() and (name in reader.files or self._is_state(name))
        }
        try:
            refuse_unusable(self.folder, files, parts)
        except UsageError:
            for name in held - files.keys():  # their data is still there, so nothing is lost
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                _native.write_new_file(self.folder / name, PLACEHOLDER.decode())
            raise
        kept = [name for name, content in files.items() if content is PLACEHOLDER]
        objects = {name: load_object(reader, name, "cpu") for name in kept if name in held}
        with contextlib.closing(Workspace(self.folder.parent)) as workspace:
            # In the checkpoint's folder, an edited file would be refused as damaged.
            for name in edited & files.keys() - {*kept}:
                files[name] = _link_or_copy(files[name], workspace.path / name)
            save(self.folder, objects, files)


def _link_or_copy(source: Path, destination: Path) -> Path:
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source.resolve(), destination)
    except OSError:  # the file system has no hard links
        shutil.copy(source, destination)
    return destination
