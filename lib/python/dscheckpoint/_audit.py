"""Judging, sealing, mending and comparing checkpoints, ours and other programs'."""

import contextlib
import os
from collections.abc import Iterable
from typing import Any

from . import _native
from ._errors import Error, warn
from ._options import IoOptions, PathLike, globs, io_options, share
from ._paths import checked_path, locate_place
from ._progress import showing
from ._results import (
    DiffResult,
    Inspection,
    RepairReport,
    SealResult,
    Statistics,
    StoredTensor,
    TensorDifference,
    VerifyReport,
    repair_report,
)
from ._saving.savers import settle
from ._verifying import verify_found


def with_statistics(fields: dict[str, Any]) -> dict[str, Any]:
    statistics = Statistics(**fields["statistics"])
    for message in statistics.warnings:
        warn(message)
    return fields | {"statistics": statistics}


def verify(
    path: PathLike,
    *,
    recursive: bool = False,
    nonfinite: bool = False,
    strict: bool = False,
    io: IoOptions | None = None,
) -> VerifyReport:
    """Checks every byte, past the page cache. Damage is reported, not raised.

    It takes what the command takes, and the same three options. The report's `checkpoints` has one
    for each thing that a search has found. For a checkpoint's sealed file it checks all of it.
    """
    settle(path)
    with contextlib.suppress(Error):  # a bad path is reported too
        path = locate_place(path)
    return verify_found(path, io_options(io), bool(recursive), bool(nonfinite), bool(strict))


def repair(
    path: PathLike,
    copies: PathLike | Iterable[PathLike] = (),
    *,
    force: bool = False,
    io: IoOptions | None = None,
) -> RepairReport:
    """Gives damaged files their bytes back, from the checkpoint's parity and from `copies` of it.

    What is beyond repair is reported, not raised. A sealed file that looks edited is reported and
    left, unless `force` is set. Each sealed file that is replaced is kept aside, as `kept` says.
    """
    settle(path)
    others = [copies] if isinstance(copies, str | os.PathLike) else list(map(checked_path, copies))
    with showing():
        return repair_report(_native.repair(path, others, io_options(io), bool(force)))


def seal(
    path: PathLike,
    *,
    parity: float | str | None = None,
    force: bool = False,
    io: IoOptions | None = None,
) -> SealResult:
    """Gives a folder or a file block checksums for verify() and repair(), and changes none of it.

    Without `force` it raises if anything differs from an earlier seal, or fails its own check.
    """
    amount = None if parity is None else share("parity", parity)
    with showing():
        fields = _native.seal(checked_path(path), io_options(io), amount, bool(force))
    return SealResult(**with_statistics(fields))


def inspect(path: PathLike, *, digest: bool = False, io: IoOptions | None = None) -> Inspection:
    """Describes a checkpoint in any format. It reads the tensors only for the `digest`."""
    settle(path)
    with showing():
        fields = with_statistics(_native.inspect(path, io_options(io), bool(digest)))
    tensors = {name: StoredTensor(name, *kind) for name, kind in fields.pop("tensors")}
    digests = dict(zip(tensors, fields.pop("tensor_digests"), strict=False))
    values = dict(fields.pop("values"))
    return Inspection(tensors=tensors, values=values, tensor_digests=digests, **fields)


def diff(
    before: PathLike,
    after: PathLike,
    only: str | Iterable[str] | None = None,
    *,
    values: bool = False,
    io: IoOptions | None = None,
) -> DiffResult:
    """Compares the tensors of two checkpoints in any formats, and with `values` their states."""
    settle(before)
    settle(after)
    with showing():
        fields = _native.diff(before, after, io_options(io), globs("only", only), bool(values))
    tensors = {each["name"]: TensorDifference(**each) for each in fields.pop("tensors")}
    return DiffResult(tensors, dict(fields.pop("values")), **with_statistics(fields))
