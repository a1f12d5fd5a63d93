"""A CheckpointIO plugin for Lightning's Trainer and Fabric."""

import argparse
import atexit
import contextlib
import errno
import hashlib
import importlib.util
import inspect
import io
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from . import _api, _native, _registry
from ._errors import Error, UsageError, warn
from ._options import Compress, IoOptions, PathLike, Share, Size, save_options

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
    if _registry.for_class(argparse.Namespace) is None:
        _registry.register(argparse.Namespace, encode=vars, decode=_namespace)
    for package in _PACKAGES:
        if package in sys.modules:
            cls = importlib.import_module(f"{package}.utilities.data").AttributeDict
            _registry.register(cls, encode=dict, decode=cls)


def _namespace(values: dict[str, Any]) -> argparse.Namespace:
    return argparse.Namespace(**values)


def _local(path: PathLike) -> Path:
    name = os.fspath(path).removeprefix("file://")
    if "://" in name:
        raise UsageError(f"{name} is a URL; checkpoints need a mounted file system")
    return Path(name).absolute()


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _must_block(path: Path) -> bool:
    # save_last="link" points its link at the new name as soon as the save returns. A kill before
    # the commit would leave it dangling, and the run would start afresh.
    siblings = path.parent.iterdir() if path.parent.is_dir() else ()
    linked = any(each.suffix == path.suffix and each.is_symlink() for each in siblings)
    return linked or path.name == _HANDOVER_NAME


def _hidden(path: Path, purpose: str) -> Path:
    # Lightning searches for parts of names, so this holds none of them.
    return path.with_name(f".{purpose}-{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]}")


def _publish(written: Path, path: Path) -> None:
    if written == path:
        return
    if not os.path.lexists(path):
        _native.rename_durably(written, path)
        return
    # A folder cannot be renamed over a link, or over a file that torch.save wrote.
    replaced = _hidden(path, "replaced")
    os.replace(path, replaced)
    try:
        _native.rename_durably(written, path)
    except BaseException:
        if not os.path.lexists(path):
            os.replace(replaced, path)
        raise
    _remove(replaced)


def _remove(path: Path) -> None:
    """Nothing depends on it but space, so a failure is a warning."""
    try:
        if _is_folder(path):
            for message in _native.remove_checkpoint(path):
                warn(message)
        else:
            path.unlink(missing_ok=True)
    except (Error, OSError) as error:
        warn(f"{path} was not removed: {error}")


class _FollowUps:
    """What comes after background saves, in order. Nothing is removed after a failed save."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "dscheckpoint")
        self._steps: list[tuple[Path, Future[None]]] = []
        self._failed = False

    def add(self, path: Path, step: Callable[[], None], is_save: bool) -> None:
        def run() -> None:
            if is_save:
                self._failed = True
            if is_save or not self._failed:
                step()
                self._failed = False

        self._steps.append((path, self._executor.submit(run)))

    def wait(self, only: Path | None = None) -> None:
        """Waits for all steps, or for those on one path. Each failure is raised once."""
        while self._steps:
            _, oldest = self._steps[0]
            if only and not oldest.done() and all(path != only for path, _ in self._steps):
                return
            error = oldest.exception()
            del self._steps[0]
            if error is not None:
                raise error


_follow_ups = _FollowUps()


def _forget_parent() -> None:
    global _follow_ups
    _follow_ups = _FollowUps()


def _finish_interpreter() -> None:
    try:
        _follow_ups.wait()
    except Exception as error:
        _native.fail_at_exit()
        with contextlib.suppress(Exception):
            print(f"dscheckpoint: {error}", file=sys.stderr)


atexit.register(_finish_interpreter)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)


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
        save_options(True, compress, verify, shard_size, None, io, parity)  # refused early
        self._background = background
        self._options: dict[str, Any] = {
            "compress": compress,
            "verify": verify,
            "shard_size": shard_size,
            "parity": parity,
            "io": io,
        }
        for package in _PACKAGES:
            if package in sys.modules:
                importlib.import_module(f"{package}.plugins").CheckpointIO.register(CheckpointIO)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None
    ) -> None:
        """`storage_options` holds arguments of save() for this call, such as `metadata`."""
        options = {**self._options, **(storage_options or {}), "overwrite": True}
        target = _local(path)
        _register_classes()
        blocking = not self._background or _must_block(target)
        _follow_ups.wait(only=None if blocking else target)
        # Lightning takes any name that exists for a checkpoint, so a new one appears whole.
        written = target if _is_folder(target) else _hidden(target, "unfinished")
        if blocking:
            _api.save(checkpoint, written, **options)
            _publish(written, target)
            return
        pending = _api.save_async(checkpoint, written, **options)

        def finish() -> None:
            pending.wait()
            _publish(written, target)

        _follow_ups.add(target, finish, is_save=True)

    def load_checkpoint(
        self, path: PathLike, map_location: Any = None, weights_only: bool | None = None
    ) -> Any:
        """Tensors come to the CPU, unless `map_location` is a device or a mapping of devices.
        A plain file is left to torch.load, and only there does `weights_only` matter."""
        source = _local(path)
        _register_classes()
        _follow_ups.wait()
        if not source.exists():
            raise FileNotFoundError(errno.ENOENT, "there is no such checkpoint", os.fspath(path))
        if source.is_file():
            return torch.load(source, map_location or "cpu", weights_only=weights_only is not False)
        if map_location is None or callable(map_location):
            map_location = "cpu"
        return _api.load(source, map_location=map_location, io=self._options["io"])

    def remove_checkpoint(self, path: PathLike) -> None:
        """Removes a link and not its target. Other files in a checkpoint's folder stay."""
        target = _local(path)
        if self._background and target.name != _HANDOVER_NAME:
            _follow_ups.add(target, lambda: _remove(target), is_save=False)
        else:
            _remove(target)

    def teardown(self) -> None:
        """Waits for background saves, and raises their failure."""
        _follow_ups.wait()


def load_from_checkpoint(cls: Any, path: PathLike, map_location: Any = None, **kwargs: Any) -> Any:
    """`cls.load_from_checkpoint(path, ...)`, which would bypass the plugin and call torch.load.

    `cls` is a LightningModule or a LightningDataModule. The weights are copied twice in memory.
    """
    checkpoint = CheckpointIO().load_checkpoint(path)
    checkpoint.pop("optimizer_states", None)
    stream = io.BytesIO()
    torch.save(checkpoint, stream)
    del checkpoint
    stream.seek(0)
    # The stream was made here from checked values, so no file chooses what it runs.
    if "weights_only" in inspect.signature(cls.load_from_checkpoint).parameters:
        kwargs["weights_only"] = False
    return cls.load_from_checkpoint(stream, map_location=map_location, **kwargs)
