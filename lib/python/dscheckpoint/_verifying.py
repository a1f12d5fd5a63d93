"""Python's verify(): one report for a path, whatever it holds."""

import dataclasses
import os
from typing import Any

from . import _native
from ._options import PathLike
from ._progress import showing
from ._results import VerifyReport, verify_report


def verify_found(
    path: PathLike, options: _native.IoOptions, recursive: bool, nonfinite: bool, strict: bool
) -> VerifyReport:
    """One report for all that a search of `path` finds."""
    with showing():
        found = _native.verify_files(path, options, recursive, nonfinite, strict)
    enclosed = [each.pop("enclosed") for each in found]
    reports = tuple(map(verify_report, found))
    # The report of a folder already has the faults of those that it encloses.
    outermost = [each for each, is_inner in zip(reports, enclosed, strict=True) if not is_inner]
    edited = tuple(name for report in reports for name in report.edited)
    if len(outermost) == 1:
        return dataclasses.replace(outermost[0], checkpoints=reports, edited=edited)
    counts = ("tensor_count", "shard_count", "blocks_checked", "bytes_checked")
    totals: dict[str, Any] = {name: sum(getattr(each, name) for each in reports) for name in counts}
    faulty = [report for report in outermost if report.faults]
    return dataclasses.replace(
        reports[0],
        faults=tuple(fault for report in outermost for fault in report.faults),
        format="folder",
        checksummed=all(report.checksummed for report in outermost),
        repairable=bool(faulty) and all(report.repairable for report in faulty),
        path=os.fspath(path),
        unchecked="",
        edited=edited,
        checkpoints=reports,
        **totals,
    )
