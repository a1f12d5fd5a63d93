"""A DeepSpeed tag's folder: one checkpoint that holds the state of every .pt file, and a small
placeholder under each of those names, because DeepSpeed looks for them."""

import contextlib
import re
from pathlib import Path
from typing import Any

import torch
from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler, LossScaler
from deepspeed.runtime.zero.config import ZeroStageEnum
from deepspeed.utils.tensor_fragment import fragment_address

from .. import _native
from .._arrays.placeholders import WithPlaceholders
from .._arrays.sharded import PerRank
from .._errors import DamagedError, ExistsError, IncompleteError, UsageError
from .._loading.reader import Reader
from .._options import IoOptions
from .._ranks.group import Group
from .._state.registry import register

_WRITERS = "writers"
_PLACEHOLDER = _native.PLACEHOLDERS[0]


def _register_classes() -> list[type]:
    def by_attributes(cls: type) -> None:
        def rebuild(attributes: dict[str, Any]) -> Any:
            instance: Any = object.__new__(cls)
            vars(instance).update(attributes)
            return instance

        register(cls, f"deepspeed.{cls.__name__}", encode=vars, decode=rebuild)

    classes = [LossScaler, DynamicLossScaler, fragment_address]
    with contextlib.suppress(ImportError):
        from deepspeed.checkpoint.universal_checkpoint import SubparamShape

        classes.append(SubparamShape)
    for cls in classes:
        by_attributes(cls)
    return [*classes, register(ZeroStageEnum, "deepspeed.ZeroStageEnum")]


_CLASSES = _register_classes()


def is_placeholder(path: Path) -> bool:
    with open(path, "rb") as file:
        start = file.read(len(_PLACEHOLDER) + 1)
    return _PLACEHOLDER.encode().startswith(start)  # a kill may have cut it


def is_foreign(folder: Path) -> bool:
    """Whether DeepSpeed's own engine saved this tag last. Every save writes one of these files."""
    firsts = [folder / f"{stage}mp_rank_00_model_states.pt" for stage in ("", "zero_pp_rank_0_")]
    return any(path.is_file() and not is_placeholder(path) for path in firsts)


def load_torch_file(path: Path) -> Any:
    """Loads a file of torch.save's, which may hold DeepSpeed's classes and runs no other code."""
    with torch.serialization.safe_globals(_CLASSES):
        return torch.load(path, map_location="cpu", weights_only=True)


def prepare(folder: Path, files: dict[str, Any], rank: int) -> dict[str, Any]:
    """Makes this rank's placeholders durable, and returns its part of the checkpoint's state."""
    if is_foreign(folder):  # a kill would leave half a checkpoint of each kind
        raise ExistsError(f"{folder} was saved without dscheckpoint; use another tag")
    folder.mkdir(parents=True, exist_ok=True)
    for name in files:
        with contextlib.suppress(ExistsError):
            _native.write_new_file(folder / name, _PLACEHOLDER)
        if not is_placeholder(folder / name):
            raise ExistsError(f"{folder / name} was saved without dscheckpoint; use another tag")
    _native.sync_path(folder)
    # Under ZeRO-3 a model's file holds placeholders, and the optimizer's files hold the weights.
    state: dict[str, Any] = {name: PerRank(WithPlaceholders(each)) for name, each in files.items()}
    return state | {_WRITERS: {str(rank): list(files)}}


def _is_offloaded_by(rank: int, name: str) -> bool:
    return re.match(f"offloaded_tensors/rank0*{rank}/", name) is not None


def offloaded_files(folder: Path, rank: int) -> dict[str, Any]:
    """This rank's NVMe state, which DeepSpeed has copied into `folder`, as files to seal."""
    paths = {
        path.relative_to(folder).as_posix(): path
        for path in sorted(folder.glob("offloaded_tensors/rank*/**/*"))
    }
    return {
        name: PerRank(path)
        for name, path in paths.items()
        if _is_offloaded_by(rank, name) and path.is_file()
    }


class Tag:
    """One generation of a tag, open for reading."""

    def __init__(self, folder: Path, io: IoOptions | None = None) -> None:
        if is_foreign(folder):
            raise UsageError(f"{folder} was saved without dscheckpoint; use DeepSpeed's own tools")
        self.folder = folder
        self.reader = Reader(folder, io=io)
        try:
            writers = self.reader.load(only=_WRITERS)[_WRITERS]
        except UsageError:
            raise UsageError(f"{folder} was not saved by DeepSpeed") from None
        self.files_by_rank: dict[int, list[str]] = {int(r): names for r, names in writers.items()}
        self._writer = {name: r for r, names in self.files_by_rank.items() for name in names}

    def check_placeholders(self, rank: int) -> None:
        for name in self.files_by_rank.get(rank, ()):
            if not (self.folder / name).is_file():
                raise DamagedError(
                    f"{self.folder / name} is missing; an empty file of that name will do"
                )

    def check_offloaded(self, rank: int) -> None:
        """DeepSpeed copies these files back by itself, so their checksums are compared first."""
        for name in self.reader.files:
            if _is_offloaded_by(rank, name):
                self.reader.read_file(name)

    def remove_old_placeholders(self) -> None:
        for path in self.folder.glob("*_states.pt"):
            if path.name not in self._writer and is_placeholder(path):
                path.unlink()

    def load(self, name: str) -> Any:
        if name not in self._writer:
            raise IncompleteError(f"{self.folder / name} is left from a save that did not commit")
        return self.load_from(self._writer[name], [name])[name]

    def load_from(self, rank: int, names: list[str]) -> dict[str, Any]:
        """The states of files that one rank saved, in one pass."""
        group = Group(rank=rank, size=len(self.files_by_rank), job="reading")
        loaded = self.reader.load(only=names, map_location="cpu", group=group)
        return {name: loaded[name].value for name in names}
