"""A checkpoint engine for DeepSpeed. All ranks' files of a tag become one checkpoint."""

import contextlib
import functools
import inspect
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from deepspeed import DeepSpeedEngine
from deepspeed.runtime.checkpoint_engine.checkpoint_engine import CheckpointEngine
from deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine import TorchCheckpointEngine

from .. import _api
from .._adapters.checked_torch import check_file
from .._adapters.publish import publish_file
from .._errors import IncompleteError, UsageError
from .._loading.moments import layouts_of, match_parameter_layouts
from .._options import Compress, IoOptions, PathLike, SaveOptions, Share, Size
from .._paths import locate
from .._ranks.group import Group
from ..aio import _engine_settings
from . import _tag as tags
from ._weights import fp32_state_dict, latest_tag

__all__ = ["fp32_state_dict", "install"]

_AIO_KEYS = ("block_size", "queue_depth", "single_submit", "overlap_events", "intra_op_parallelism")


def _first_to_differ(values: list[Any]) -> int | None:
    return next((rank for rank, value in enumerate(values) if value != values[0]), None)


def _spelled_as_given(path: PathLike) -> PathLike:
    """DeepSpeed returns the path that it loaded, so a plain relative one stays as it is."""
    located = locate(path)
    return path if located == Path(path).absolute() else os.fspath(located)


class _Engine(CheckpointEngine):  # type: ignore[misc]
    """save() only takes note of a state. commit() writes them all, and raises on every rank or on
    none, so that no rank is left waiting in one of DeepSpeed's collectives."""

    def __init__(self, group: Group, options: SaveOptions, replaced: Any) -> None:
        super().__init__()
        self.name = "dscheckpoint"
        self.replaced = replaced  # DeepSpeed's own checkpoint engine
        self._group = group
        self._options = options
        self._folder: Path | None = None  # from create() to commit()
        self._files: dict[str, Any] = {}
        self._root: Path | None = None  # the `save_dir` of a running save_checkpoint()
        self._name = ""  # the tag, from create() on
        self._save_latest = False
        self._master_shapes: Any = None
        self._tag: tags.Tag | None = None  # during load_checkpoint()
        self._loaded: dict[str, Any] = {}
        self._checked: set[Path] = set()  # the torch files that some rank has checked for this load

    def preserves_storage_sharing(self) -> bool:
        return False  # a view is stored by value, so DeepSpeed need not clone it

    def makedirs(self, path: PathLike, exist_ok: bool = False) -> None:
        with contextlib.suppress(OSError):  # commit() meets it again, and tells the others
            os.makedirs(path, exist_ok=exist_ok)

    def create(self, info: Any) -> None:
        """DeepSpeed gives a CheckpointCommitInfo, or before its release 0.17.1 only the tag."""
        name, root = getattr(info, "tag", info), getattr(info, "save_dir", self._root)
        if root is None:
            raise UsageError(f"the tag {name!r} is not that of a running save_checkpoint()")
        names = self._group._gather(root, lambda: name)
        if (rank := _first_to_differ(names)) is not None:
            raise UsageError(f"the tag is {names[0]!r} on rank 0, but {names[rank]!r} on {rank}")
        self._root, self._name = Path(root), name
        self._folder, self._files = Path(root, name), {}

    def save(self, state_dict: Any, path: PathLike) -> None:
        if Path(path).parent != self._folder or not Path(path).name.endswith("_states.pt"):
            # The file is a subclass's own, which may go on to read or copy it.
            return publish_file(locate(path), lambda draft: torch.save(state_dict, draft))
        if self._master_shapes and state_dict.get("param_shapes", ()) is None:
            state_dict = state_dict | {"param_shapes": self._master_shapes}
        self._files[Path(path).name] = state_dict

    def commit(self, info: Any) -> bool:
        """`info` differs between DeepSpeed's releases, and says nothing that create() has not."""
        root, name, folder, rank = self._root, self._name, self._folder, self._group.rank
        if root is None or folder is None:
            raise UsageError("commit() was called outside a save_checkpoint()")
        try:
            state = tags.prepare(folder, self._files, rank)
            sealed = tags.offloaded_files(folder, rank)
        except BaseException as error:
            self._withdraw(error)
            raise
        self._folder, self._files = None, {}
        _api.save(state, folder, sealed=sealed, group=self._group, **self._options.arguments())

        def publish(_: object) -> None:
            tags.Tag(folder).remove_old_placeholders()  # DeepSpeed would count them
            if self._save_latest:
                publish_file(root / "latest", lambda draft: draft.write_text(name))

        self._group._gather(root, lambda: None, publish)
        return True

    def load(self, path: PathLike, map_location: Any = None) -> Any:
        """DeepSpeed always asks for the CPU."""
        file = Path(path)
        if not tags.is_placeholder(file):
            if file not in self._checked:
                check_file(file, self._options.io)
            return tags.load_torch_file(file)
        if self._tag is None or self._tag.folder != file.parent:
            return tags.Tag(file.parent, self._options.io).load(file.name)
        if file.name not in self._loaded:  # DeepSpeed asks twice for most files
            self._loaded[file.name] = self._tag.load(file.name)
        return self._loaded[file.name]

    def _withdraw(self, error: BaseException) -> None:
        folder, self._folder, self._files = self._folder, None, {}
        if folder is not None:
            self._group.withdraw(folder, error)

    @contextlib.contextmanager
    def saving(self, engine: Any, root: Path, save_latest: bool) -> Iterator[None]:
        # A signal handler may save in the middle of a save, which then goes on with its own files.
        outer = self._root, self._name, self._folder, self._files, self._save_latest
        self._root, self._folder, self._files = root, None, {}
        self._save_latest, self._master_shapes = save_latest, _master_shapes(engine)
        try:
            yield
        except BaseException as error:
            before_commit = self._folder is not None
            self._withdraw(error)
            if before_commit and isinstance(error, Exception):
                # ZeRO 3 gathers weights here, and the others cannot reach the commit without us.
                with contextlib.suppress(Exception):
                    engine.optimizer.checkpoint_event_epilogue()
            raise
        finally:
            self._root, self._name, self._folder, self._files, self._save_latest = outer

    def _check_stock_tag(self, folder: Path, with_optimizer: bool) -> None:
        """The ranks share the checking of a tag that DeepSpeed's own engine has saved."""
        files = sorted([*folder.rglob("*.pt"), *folder.glob("offloaded_tensors/**/*.swp")])
        files = [each for each in files if with_optimizer or each.name.endswith("model_states.pt")]
        for file in files[self._group.rank :: self._group.size]:
            check_file(file, self._options.io)
        self._checked = set(files)

    @contextlib.contextmanager
    def loading(
        self, root: Path, tag: Any, with_optimizer: bool, is_universal: bool
    ) -> Iterator[None]:
        """Each rank first reads the files that it saved, so that all learn of any damage before
        the model is touched."""

        def read_own_files() -> tuple[str | None, str | None]:
            latest = "latest_universal" if is_universal else "latest"
            name = latest_tag(root, latest) if tag is None else str(tag)
            if name is None or not (root / name).is_dir():
                return name, None
            if is_universal or tags.is_foreign(root / name):
                self._check_stock_tag(root / name, with_optimizer or is_universal)
                return name, None
            self._tag = tags.Tag(root / name, self._options.io)
            self._tag.check_placeholders(self._group.rank)
            self._tag.check_offloaded(self._group.rank)
            own = self._tag.files_by_rank.get(self._group.rank, [])
            own = [each for each in own if with_optimizer or not each.endswith("_optim_states.pt")]
            self._loaded = self._tag.load_from(self._group.rank, own) if own else {}
            return name, self._tag.reader.id

        try:
            found = list(map(tuple, self._group._gather(root, read_own_files)))
            if (rank := _first_to_differ(found)) is not None:
                raise IncompleteError(
                    f"rank 0 found {found[0]} in {root}, but rank {rank} found {found[rank]}; "
                    "all must see the same files"
                )
            yield
        finally:
            self._tag, self._loaded, self._checked = None, {}, set()


def _master_shapes(engine: Any) -> Any:
    """Without ZeRO, DeepSpeed saves the fp32 copies of 16-bit weights but not their names."""
    if engine.zero_optimization() or not hasattr(engine.optimizer, "fp16_groups"):
        return None
    groups = engine.optimizer.fp16_groups
    return [{engine.param_names[each]: each.shape for each in group} for group in groups]


def _arguments(method: str, *positional: Any, **named: Any) -> dict[str, Any]:
    """All the arguments of a call of one of DeepSpeedEngine's methods, by name."""
    bound = inspect.signature(getattr(DeepSpeedEngine, method)).bind(None, *positional, **named)
    bound.apply_defaults()
    return dict(list(bound.arguments.items())[1:])


class _Checkpointing(DeepSpeedEngine):  # type: ignore[misc]
    """install() puts this class directly above DeepSpeedEngine in an engine's ancestry. So a
    subclass's methods may have any signature, and their call of super() ends with a whole tag."""

    checkpoint_engine: Any

    def save_checkpoint(self, *positional: Any, **named: Any) -> Any:
        arguments = _arguments("save_checkpoint", *positional, **named)
        # DeepSpeed's own write of `latest` is not durable, and only rank 0 would see it fail.
        save_latest, arguments["save_latest"] = arguments["save_latest"], False
        root = locate(arguments["save_dir"])
        with self.checkpoint_engine.saving(self, root, save_latest):
            return super().save_checkpoint(**arguments | {"save_dir": os.fspath(root)})

    def load_checkpoint(self, *positional: Any, **named: Any) -> Any:
        arguments = _arguments("load_checkpoint", *positional, **named)
        arguments["load_dir"] = _spelled_as_given(arguments["load_dir"])
        root, tag = Path(arguments["load_dir"]), arguments["tag"]
        everything = not arguments["load_module_only"] or self.zero_optimization_stage() == 3
        is_universal, layouts = self.load_universal_checkpoint(), layouts_of(self.optimizer)
        with self.checkpoint_engine.loading(root, tag, everything, is_universal):
            loaded = super().load_checkpoint(**arguments)
        match_parameter_layouts(self.optimizer, layouts)
        return loaded

    def save_16bit_model(self, *positional: Any, **named: Any) -> Any:
        arguments = _arguments("save_16bit_model", *positional, **named)
        arguments["save_dir"] = _spelled_as_given(arguments["save_dir"])
        ours = self.checkpoint_engine
        self.checkpoint_engine = ours.replaced  # its file is for programs that call torch.load
        try:
            return super().save_16bit_model(**arguments)
        finally:
            self.checkpoint_engine = ours

    def _copy_recovery_script(self, folder: Any) -> None:
        """Leaves zero_to_fp32.py out, as it cannot read these checkpoints."""


@functools.cache
def _with_checkpointing(cls: type) -> type:
    bases = (_Checkpointing,) if cls is DeepSpeedEngine else (cls, _Checkpointing)
    return type(cls.__name__, bases, {"__module__": cls.__module__})


def install(
    engine: Any,
    *,
    compress: Compress = "auto",
    verify: bool = False,
    shard_size: Size = "4G",
    parity: Share = 0,
    io: IoOptions | None = None,
    timeout: float = 600.0,
) -> None:
    """Makes `save_checkpoint` and `load_checkpoint` of a DeepSpeed engine use dscheckpoint.

    Every rank calls it, after `deepspeed.initialize`. `io` defaults to the "aio" section of the
    engine's config, `timeout` is that of a Group, and the rest are as for save().
    """
    current = getattr(engine, "checkpoint_engine", None)
    if isinstance(current, _Engine):
        raise UsageError("dscheckpoint is installed in this engine already")
    if type(current) is not TorchCheckpointEngine or not isinstance(engine, DeepSpeedEngine):
        raise UsageError(
            "install() needs an engine from deepspeed.initialize() whose config chooses no other "
            "checkpoint writer"
        )
    if engine.use_node_local_storage():
        raise UsageError("use_node_local_storage is set, but all ranks must share one folder")
    if patched := [name for name in ("save_checkpoint", "load_checkpoint") if name in vars(engine)]:
        raise UsageError(
            f"this engine's {patched[0]} has been replaced; call install() before that"
        )
    if io is None:
        section = engine._config._param_dict.get("aio") or {}
        io = _engine_settings(**{key: section[key] for key in _AIO_KEYS if key in section})
    options = SaveOptions(True, compress, verify, shard_size, parity, io=io)
    engine.checkpoint_engine = _Engine(Group(timeout=timeout), options, current)
    engine.__class__ = _with_checkpointing(engine.__class__)
