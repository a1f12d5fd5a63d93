"""Turning what a framework writes for one checkpoint into one background save of all ranks."""

import importlib
import inspect
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from .. import _api, _native
from .._arrays.placeholders import WithPlaceholders
from .._arrays.sharded import Held, PerRank
from .._background import PendingSave
from .._completion import OnDone
from .._errors import UsageError
from .._group import Group
from .._options import SaveOptions
from .._results import SaveResult
from .exchange import Exchange
from .folders import clear
from .interception import Capture

_UNFINISHED = ".dscheckpoint-unfinished"
_SCRATCH = ".dscheckpoint-scratch"
_UNUSABLE_SCRIPT = "zero_to_fp32.py"  # DeepSpeed's; it calls torch.load


def require_methods(owner: type, library: Any, parameters: Mapping[str, tuple[str, ...]]) -> None:
    """Refuses a release in which a method that the adapter relies on is gone or has changed."""
    for name, wanted in parameters.items():
        method = getattr(owner, name, None)
        found = tuple(inspect.signature(method).parameters)[1:] if callable(method) else None
        if found != wanted:
            change = "has no such method" if found is None else f"takes ({', '.join(found)})"
            raise UsageError(
                f"{library.__name__} {library.__version__} is not served: the adapter needs "
                f"{owner.__name__}.{name}({', '.join(wanted)}), and this release {change}"
            )


class Saver:
    """At most one of its saves is unfinished. Every rank makes the same calls."""

    def __init__(
        self,
        accelerator: Any,
        options: SaveOptions,
        timeout: float,
        *,
        alone: bool = False,
        advice: str = "",
    ) -> None:
        kind = accelerator.distributed_type.value
        if kind not in ("NO", "DEEPSPEED") and not kind.startswith("MULTI_"):
            raise UsageError(f"the distributed type {kind} is not served")
        layout = getattr(accelerator, "parallelism_config", None)
        if layout is not None and layout.non_data_parallel_size > 1:
            raise UsageError("tensor, context and sequence parallelism are not served")
        self._uses_deepspeed = kind == "DEEPSPEED"
        if self._uses_deepspeed:
            importlib.import_module("..deepspeed", __package__)  # registers its classes
            size = int(os.environ.get("WORLD_SIZE", 1))
            if size != accelerator.num_processes:
                raise UsageError(
                    f"DeepSpeed on {size} ranks is not served where Accelerate counts "
                    f"{accelerator.num_processes}, as it does on CPUs"
                )
        self.options = options
        self.group = Group(timeout=timeout) if accelerator.num_processes > 1 and not alone else None
        self.rank = self.group.rank if self.group else 0
        exchange = Exchange(self.group, f"Every rank must make the same calls{advice}")
        self.gather, self.decide = exchange.gather, exchange.decide
        self._pending: PendingSave | None = None

    def wait_here(self) -> SaveResult | None:
        pending, self._pending = self._pending, None
        return pending.wait() if pending else None

    def wait(self) -> None:
        """Until rank 0 has also named the folder and deleted old ones."""
        self.gather(self.wait_here)

    def save(
        self,
        target: Path,
        write: Callable[[Path], Path],
        *,
        hidden: bool,
        copying: bool,
        overlap: Any,
        after: Callable[[], None],
        on_done: OnDone | None,
    ) -> None:
        """`write` gets a scratch folder, and returns the one in it that is to become `target`. With
        `hidden`, `target` appears only when it is whole. Rank 0 calls `after` once it is."""
        scratch = target.with_name(_SCRATCH)  # one for all ranks, as the framework expects
        place = target.with_name(_UNFINISHED) if hidden else target
        capture = Capture(scratch, copying)

        def make_scratch() -> None:
            clear(scratch)
            scratch.mkdir(parents=True)

        def make_place() -> None:
            if self.rank == 0:
                clear(place) if hidden else place.mkdir(exist_ok=True)

        def finish(result: SaveResult) -> None:
            if self.rank == 0:
                if hidden:
                    _native.rename_durably(place, target)
                after()
            if on_done:
                on_done(result)

        def start() -> None:
            self._pending = _api.save_async(
                state,
                place,
                overlap=overlap,
                on_done=finish,
                sealed=sealed,
                group=self.group,
                **self.options.arguments(),
            )

        self.decide(make_scratch)
        try:
            with capture.active():
                written = write(scratch)
            self.gather(make_place)  # every rank has written
            objects, files = capture.collect(written)
            files.pop(_UNUSABLE_SCRIPT, None)
            names = self.gather(lambda: list(files))
            state, sealed = self._own_share(objects, files, names)
            self.gather(start)  # every rank has copied
        finally:
            if self.rank == 0:
                clear(scratch)

    def _own_share(
        self, objects: dict[str, Any], files: dict[str, Any], names: list[list[str]]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """A file that several ranks have found is the first one's to save."""
        taken = {name for theirs in names[: self.rank] for name in theirs}
        state = {
            name: Held(WithPlaceholders(value) if self._uses_deepspeed else value, None)
            for name, value in objects.items()
            if name not in taken
        }
        return state, {name: PerRank(each) for name, each in files.items() if name not in taken}
