"""Opening whatever a path holds: a checkpoint, one of its sealed files, or another program's."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from . import _native
from ._errors import DamagedError, Error, IncompleteError, UsageError, warn
from ._options import PathLike
from ._progress import showing
from ._results import VerifyReport, verify_report

_DEEPEST_SEALED_FILE = 4  # folders below its checkpoint's


class SealedTensors:
    """A sealed safetensors file, read through its checkpoint so that every block is checked."""

    def __init__(self, reader: _native.Reader, path: str, names: list[str], labels: dict[str, str]):
        self._reader = reader
        self._names = {name.removeprefix(f"{path}:"): name for name in names}
        self._labels = labels
        self.id, self.statistics = reader.id, reader.statistics

    def names(self) -> list[str]:
        return list(self._names)

    def find(self, name: str) -> tuple[str, tuple[int, ...], str] | None:
        return self._reader.find(self._names[name]) if name in self._names else None

    def state(self) -> str:
        return ""

    def metadata(self) -> dict[str, str]:
        return dict(self._labels)

    def read(self, requests: list[Any]) -> None:
        self._reader.read([(self._names[name], *rest) for name, *rest in requests])


Source = _native.Reader | _native.ForeignReader | SealedTensors


def has_sealed_files(folder: Path) -> bool:
    try:
        with open(folder / "manifest.json", "rb") as manifest:
            start = manifest.read(256)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError):
        return False
    return start.startswith(b'{"checksum":') and b'"sealed-files"' in start


def _find_seal(path: Path, options: _native.IoOptions) -> tuple[Path, _native.Reader, Any] | None:
    """The checkpoint that seals this file, and the file's entry in it."""
    if os.path.isdir(path):
        return None
    for folder in filter(has_sealed_files, path.parents[: _DEEPEST_SEALED_FILE + 1]):
        reader, wanted = _native.Reader(folder, options), path.relative_to(folder).as_posix()
        for entry in reader.files():
            if entry[0] == wanted and entry[2]:
                return folder, reader, entry
    return None


def open_source(path: Path | str, options: _native.IoOptions, opaque: bool) -> Source:
    if isinstance(path, str):  # a URL
        return _native.Reader(path, options)
    if seal := _find_seal(path, options):
        _, reader, (name, _, _, tensors, labels) = seal
        if tensors:
            return SealedTensors(reader, name, tensors, labels)
    try:
        return _native.Reader(path, options)
    except (UsageError, IncompleteError, DamagedError):
        foreign = _native.open_foreign(path, options, opaque)
        if foreign is None:
            raise
    for message in foreign.statistics()["warnings"]:
        warn(message)
    return foreign


def verify_source(path: PathLike, options: _native.IoOptions) -> VerifyReport:
    with showing():
        if isinstance(path, str):  # a URL, or what could not be located
            return verify_report(_native.verify(path, options))
        try:
            seal = _find_seal(Path(path), options)
        except Error as error:
            return dataclasses.replace(
                verify_report(_native.verify(path, options)), faults=error.faults
            )
        own = verify_report(_native.verify(seal[0] if seal else path, options))
    if own.ok or own.shard_count or (own.faults[0].kind == "io" and os.path.exists(path)):
        return own
    found = verify_found(path, options, False, False, False)
    is_nothing_more = found.format in ("", own.format) and found.path == os.fspath(path)
    return own if is_nothing_more else found


def verify_found(
    path: PathLike, options: _native.IoOptions, recursive: bool, nonfinite: bool, strict: bool
) -> VerifyReport:
    """One report for all that a search of `path` finds."""
    with showing():
        found = _native.verify_files(path, options, recursive, nonfinite, strict)
    reports = tuple(map(verify_report, found))
    if len(reports) == 1:
        return dataclasses.replace(reports[0], checkpoints=reports)
    counts = ("tensor_count", "shard_count", "blocks_checked", "bytes_checked")
    totals: dict[str, Any] = {name: sum(getattr(each, name) for each in reports) for name in counts}
    faulty = [report for report in reports if report.faults]
    return dataclasses.replace(
        reports[0],
        faults=tuple(fault for report in reports for fault in report.faults),
        format="folder",
        checksummed=all(report.checksummed for report in reports),
        repairable=bool(faulty) and all(report.repairable for report in faulty),
        path=os.fspath(path),
        unchecked="",
        checkpoints=reports,
        **totals,
    )
