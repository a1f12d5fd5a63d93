"""A CheckpointIO plugin for Lightning's Trainer and Fabric."""

import argparse
import contextlib
import errno
import importlib.util
import inspect
import io
import os
import sys
import uuid
from pathlib import Path
from typing import Any

import torch

from . import _api, _native
from ._adapters import lightning_callers
from ._adapters.checked_torch import check_file
from ._adapters.publish import destination, remove, surviving
from ._errors import NotFoundError, UsageError, warn
from ._loading import moments
from ._options import Compress, IoOptions, PathLike, SaveOptions, Share, Size
from ._paths import locate_place
from ._results import SaveResult
from ._saving import savers
from ._state import registry as _registry

if importlib.util.find_spec("lightning") or not importlib.util.find_spec("lightning_fabric"):
    from lightning.fabric import plugins as _plugins
else:
    from lightning_fabric import plugins as _plugins

__all__ = ["CheckpointIO", "load_from_checkpoint"]

# Lightning is published under two names, each with its own copy of every class.
_PACKAGES = ("lightning.fabric", "lightning_fabric")
# A spawned rank hands its weights to the main process under this name, just before it ends.
_HANDOVER_NAME = ".temp.ckpt"


def _register_classes() -> None:
    for package in _PACKAGES:
        if package in sys.modules:
            cls = importlib.import_module(f"{package}.utilities.data").AttributeDict
            _registry.register(cls, encode=dict, decode=cls)


def _place(path: PathLike) -> Path | str:
    """Text for a URL."""
    return locate_place(os.fspath(path).removeprefix("file://"))


def _remove(place: Path | str) -> None:
    if isinstance(place, Path):
        return remove(place)
    with contextlib.suppress(NotFoundError):
        for message in _native.remove_checkpoint(place):
            warn(message)


def _must_block(path: Path) -> bool:
    # save_last="link" points its link at the new name as soon as the save returns. A kill before
    # the commit would leave it dangling, and the run would start afresh.
    siblings = path.parent.iterdir() if path.parent.is_dir() else ()
    linked = any(each.suffix == path.suffix and each.is_symlink() for each in siblings)
    return linked or path.name == _HANDOVER_NAME


class CheckpointIO(_plugins.CheckpointIO):  # type: ignore[misc]
    """Use it as `Trainer(plugins=[CheckpointIO()])`. The other arguments are those of save().

    With `background`, a save returns once the state is copied. The checkpoint that it replaces is
    removed only after its commit, and a failure is raised by the next save or load, or at the end.
    """

    def __init__(
        self,
        *,
        background: bool = False,
        compress: Compress = "auto",
        verify: bool = False,
        shard_size: Size = "4G",
        parity: Share = 0,
        io: IoOptions | None = None,
    ) -> None:
        super().__init__()
        self._options = SaveOptions(True, compress, verify, shard_size, parity, io=io)
        self._background = background
        self._id = uuid.uuid4().hex
        for package in _PACKAGES:
            if package in sys.modules:
                importlib.import_module(f"{package}.plugins").CheckpointIO.register(CheckpointIO)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None
    ) -> None:
        """`storage_options` holds arguments of save() for this call, such as `metadata`."""
        lightning_callers.find_strategy()
        options = {**self._options.arguments(), **(storage_options or {}), "overwrite": True}
        target = _place(path)
        _register_classes()
        blocks = not self._background or (isinstance(target, Path) and _must_block(target))
        if blocks:
            self.teardown()
        savers.wait_for_saves_to(target)
        with contextlib.ExitStack() as stack:
            folder = target
            if isinstance(target, Path):
                # Lightning takes any name that exists for a checkpoint, so a new one appears whole.
                folder, options = stack.enter_context(destination(target, options))
            if blocks:
                _api.save(checkpoint, folder, **options)
            else:
                self._start_save(checkpoint, folder, target, options, stack.pop_all())

    def _start_save(
        self,
        checkpoint: dict[str, Any],
        folder: PathLike,
        target: PathLike,
        options: dict[str, Any],
        naming: contextlib.ExitStack,
    ) -> None:
        """Saves to `folder`. Closing `naming` then gives that folder the name `target`."""
        saver, on_done = savers.borrow(self._id), options.pop("on_done", None)

        def publish(result: SaveResult) -> None:
            naming.close()
            if on_done:
                on_done(result)

        def discard(error: BaseException) -> None:
            naming.__exit__(type(error), error, None)

        try:
            saver.save(
                checkpoint,
                folder,
                on_done=publish,
                on_failure=discard,
                final_path=target,
                **options,
            )
        except BaseException as error:
            discard(error)
            raise

    def load_checkpoint(
        self, path: PathLike, map_location: Any = None, weights_only: bool | None = None
    ) -> Any:
        """Tensors come to the CPU, unless `map_location` says otherwise.
        A plain file is checked and then left to torch.load, where `weights_only` applies."""
        strategy = lightning_callers.find_strategy()
        checkpoint = self._read(path, map_location or "cpu", weights_only is not False)
        if (trainer := lightning_callers.trainer_of(strategy)) is not None:
            lightning_callers.match_layouts_when_training_starts(trainer)
        elif any(moments.saved_groups(checkpoint)):
            moments.match_at_next_load()
        return checkpoint

    def _read(self, path: PathLike, map_location: Any, weights_only: bool) -> Any:
        source = _place(path)
        _register_classes()
        if importlib.util.find_spec("omegaconf"):  # a load rebuilds only classes that are imported
            importlib.import_module("omegaconf")
        self.teardown()
        savers.settle(source)
        if isinstance(source, Path):
            source = surviving(source)
            if not source.exists():
                raise FileNotFoundError(
                    errno.ENOENT, "there is no such checkpoint", os.fspath(path)
                )
            if source.is_file():
                check_file(source, self._options.io)
                return torch.load(source, map_location, weights_only=weights_only)
        return _api.load(source, map_location=map_location, io=self._options.io, opaque=False)

    def remove_checkpoint(self, path: PathLike) -> None:
        """Removes a link and not its target. Other files in a checkpoint's folder stay."""
        lightning_callers.find_strategy()
        target = _place(path)
        must_block = isinstance(target, Path) and _must_block(target)
        lightning_callers.after_queued_saves(lambda: self._remove(target), must_block)

    def _remove(self, target: Path | str) -> None:
        if self._background and Path(target).name != _HANDOVER_NAME:
            saver = savers.borrow(self._id)
            savers.wait_for_saves_to(target, other_than=saver)
            saver.queue.then(target, lambda: _remove(target))
        else:
            _remove(target)

    def teardown(self) -> None:
        """Waits for background saves, and raises their failure."""
        if self._background:
            savers.borrow(self._id).queue.wait()
            savers.give_back(self._id)


def _saved_device_or_cpu(storage: Any, device: str) -> Any:
    """Lightning's own default, as a `map_location`."""
    backend = getattr(torch, device.partition(":")[0], None)
    return None if backend is not None and backend.is_available() else storage


def _check_hyperparameter_types(checkpoint: dict[str, Any], path: PathLike) -> None:
    """Lightning calls these classes, so a checkpoint must not be able to name any that it likes."""
    containers = dict, argparse.Namespace, getattr(sys.modules.get("omegaconf"), "Container", dict)
    for key in ("hparams_type", "datamodule_hparams_type"):
        cls = checkpoint.get(key)
        if callable(cls) and not (isinstance(cls, type) and issubclass(cls, containers)):
            raise UsageError(
                f"the {key} of {path} is {cls!r}, which is neither a dictionary's class nor one of "
                "an installed omegaconf, and is not called"
            )


def load_from_checkpoint(cls: Any, path: PathLike, map_location: Any = None, **kwargs: Any) -> Any:
    """`cls.load_from_checkpoint(path, ...)`, which would bypass the plugin and call torch.load.

    `cls` is a LightningModule or a LightningDataModule. The weights are copied twice in memory.
    """
    checkpoint = CheckpointIO()._read(
        path, map_location or _saved_device_or_cpu, kwargs.pop("weights_only", None) is not False
    )
    _check_hyperparameter_types(checkpoint, path)
    checkpoint.pop("optimizer_states", None)
    stream = io.BytesIO()
    torch.save(checkpoint, stream)
    del checkpoint
    stream.seek(0)
    # The stream was made here from checked values, so no file chooses what it runs.
    if "weights_only" in inspect.signature(cls.load_from_checkpoint).parameters:
        kwargs["weights_only"] = False
    return cls.load_from_checkpoint(stream, **kwargs)
