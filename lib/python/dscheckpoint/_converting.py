"""Getting weights and states out: convert, average and prune."""

import contextlib
import os
from collections.abc import Iterable, Mapping, Set
from typing import Any, Literal, SupportsFloat, SupportsIndex

from . import _native
from ._audit import with_statistics
from ._errors import UsageError
from ._options import IoOptions, PathLike, Size, globs, io_options, size_bytes, whole
from ._paths import checked_path
from ._progress import showing
from ._results import ConvertResult, PruneResult
from ._saving.savers import settle
from ._state.text import is_text

Step = SupportsIndex | Literal["latest", "best"]


def _options(
    overwrite: bool,
    *,
    step: Step | None = None,
    only: str | Iterable[str] | None = None,
    strip_prefix: str = "",
    dtype: Any = None,
    native: bool = False,
    pretrained: bool = False,
    config_from: PathLike | None = None,
    max_file_size: Size | None = None,
    skip_unknown: bool = False,
    io: IoOptions | None = None,
) -> _native.ConvertOptions:
    if not is_text(strip_prefix):
        raise UsageError(f"strip_prefix is {strip_prefix!r}, and must be text")
    is_pretrained = bool(pretrained) or config_from is not None
    if native and is_pretrained:
        raise UsageError("native and pretrained are different outputs; choose one")
    if step is not None and step not in ("latest", "best"):
        step = whole("step", step)
    return _native.ConvertOptions(
        io_options(io),
        bool(overwrite),
        globs("only", only),
        strip_prefix,
        0 if max_file_size is None else size_bytes("max_file_size", max_file_size),
        bool(skip_unknown),
        "" if step is None else str(step),
        None if dtype is None else str(getattr(dtype, "__name__", dtype)),
        bool(native),
        is_pretrained,
        None if config_from is None else checked_path(config_from),
    )


def _numbers(weights: Any) -> list[float]:
    with contextlib.suppress(TypeError, ValueError):
        if not isinstance(weights, str | bytes | Mapping | Set) and (
            numbers := list(map(float, weights))
        ):
            return numbers
    raise UsageError(f"weights is {weights!r}, and must be a list with a number for each source")


def convert(
    source: PathLike,
    destination: PathLike,
    overwrite: bool = False,
    *,
    step: Step | None = None,
    only: str | Iterable[str] | None = None,
    strip_prefix: str = "",
    dtype: Any = None,
    native: bool = False,
    pretrained: bool = False,
    config_from: PathLike | None = None,
    max_file_size: Size | None = None,
    skip_unknown: bool = False,
    io: IoOptions | None = None,
) -> ConvertResult:
    """Streams any checkpoint, a `step` of a run or a DeepSpeed folder to another format.

    A .safetensors or .npz `destination` gets the tensors. A .pt, .pth or .bin one becomes a torch
    file with the whole state, and any other a checkpoint. `dtype`, such as "bf16" or torch.float16,
    casts the floating-point tensors.

    With `native`, it writes what the framework would have written without its adapter. With
    `pretrained`, it writes a folder for from_pretrained, which takes the config and the tokenizer
    from the folder `config_from` if that is given.
    """
    options = _options(
        overwrite,
        step=step,
        only=only,
        strip_prefix=strip_prefix,
        dtype=dtype,
        native=native,
        pretrained=pretrained,
        config_from=config_from,
        max_file_size=max_file_size,
        skip_unknown=skip_unknown,
        io=io,
    )
    settle(checked_path(source))
    settle(checked_path(destination))
    with showing():
        return ConvertResult(**with_statistics(_native.convert(source, destination, options)))


def average(
    sources: PathLike | Iterable[PathLike],
    destination: PathLike,
    overwrite: bool = False,
    *,
    weights: Iterable[SupportsFloat] | None = None,
    last: int | None = None,
    **options: Any,
) -> ConvertResult:
    """As convert() of the last source, but each floating-point tensor is the mean over all of them.

    With `last`, the one source is a run, and so many of its steps are averaged. `weights` has one
    for each source or step, the oldest first. `options` are those of convert().
    """
    if isinstance(overwrite, str | os.PathLike):
        raise UsageError("give the sources as one list, and then the destination")
    is_one = isinstance(sources, str | os.PathLike) or not isinstance(sources, Iterable)
    paths = [checked_path(each) for each in ([sources] if is_one else sources)]  # type: ignore[union-attr]
    numbers = [] if weights is None else _numbers(weights)
    count = 0 if last is None else whole("last", last, least=1)
    settings = _options(overwrite, **options)
    for path in (*paths, checked_path(destination)):
        settle(path)
    with showing():
        fields = _native.average(paths, destination, settings, numbers, count)
    return ConvertResult(**with_statistics(fields))


def prune(
    run: PathLike,
    drop: str | Iterable[str],
    keep_whole: int = 2,
    *,
    dry_run: bool = False,
    io: IoOptions | None = None,
) -> PruneResult:
    """Saves all but the latest `keep_whole` steps again, without what the globs in `drop` match.

    Each step is replaced atomically. It can then be loaded and converted, but not resumed. If a
    step is damaged, the others are pruned, and then the call raises.
    """
    patterns, count = globs("drop", drop), whole("keep_whole", keep_whole, least=1)
    settle(checked_path(run))
    with showing():
        fields = _native.prune(run, patterns, count, bool(dry_run), io_options(io))
    return PruneResult(**with_statistics(fields))
