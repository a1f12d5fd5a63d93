"""Python's verify(): one report for a path, whatever it holds."""

import dataclasses
import os
from typing import Any

from . import _native
from ._options import PathLike
from ._progress import showing
from ._results import VerifyReport, verify_report


def verify_source(path: PathLike, options: _native.IoOptions) -> VerifyReport:
    with showing():
        own = verify_report(_native.verify(path, options))
    if isinstance(path, str):  # a URL, or what could not be located
        return own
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
