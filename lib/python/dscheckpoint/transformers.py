"""transformers.Trainer's checkpoints: atomic, checksummed and written in the background."""

import contextlib
import inspect
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import transformers
from transformers import Trainer, TrainerCallback

from . import _native
from ._completion import OnDone
from ._errors import Error, Preempted, UsageError, full_name, warn
from ._hugging_face import folders
from ._hugging_face.interception import serving
from ._hugging_face.mirror import Mirror
from ._hugging_face.saver import Saver, require_methods
from ._options import Compress, IoOptions, PathLike, SaveOptions, Share, Size
from ._paths import locate_place
from ._schedule import Preemption, Schedule

__all__ = ["install"]

_PREFIX = "checkpoint-"
_STATE_NAME = "trainer_state.json"
_RELIED_ON = {
    "train": ("resume_from_checkpoint", "trial", "ignore_keys_for_eval"),
    "save_model": ("output_dir", "_internal_call"),
    "_save_checkpoint": ("model", "trial"),
    "_get_output_dir": ("trial",),
    "_push_from_checkpoint": ("checkpoint_folder",),
    "_load_from_checkpoint": ("resume_from_checkpoint", "model"),
    "_prepare_for_training": ("max_steps", "train_dataloader", "resume_from_checkpoint"),
    "_load_rng_state": ("checkpoint",),
    "_load_best_model": (),
    "_finalize_training": ("trial", "num_train_samples", "start_time"),
    "_maybe_log_save_evaluate": (
        "tr_loss",
        "grad_norm",
        "model",
        "trial",
        "epoch",
        "ignore_keys_for_eval",
        "start_time",
        "learning_rate",
    ),
}
# An override of one of these may change tensors that it has just saved, as to swap in an average.
_WRITERS = ("save_model", "_save", "_save_optimizer_and_scheduler")


def _overriders(cls: type, method: str) -> list[type]:
    return [each for each in cls.__mro__[: cls.__mro__.index(Trainer)] if method in vars(each)]


def _refuse_unserved(trainer: Any) -> None:
    arguments = trainer.args
    plugin = trainer.accelerator.state.deepspeed_plugin if trainer.is_deepspeed_enabled else None
    unserved = {
        "FSDP is not served": trainer.is_fsdp_enabled or trainer.is_fsdp_xla_enabled,
        "SageMaker's model parallelism is not served": transformers.utils.is_sagemaker_mp_enabled(),
        "save_on_each_node is not served: all ranks must share one folder": (
            arguments.save_on_each_node and arguments.world_size > 1
        ),
        "enable_jit_checkpoint is not served on several ranks; give install() preemption=True": (
            getattr(arguments, "enable_jit_checkpoint", False) and arguments.world_size > 1
        ),
        "ZeRO-3 is served only with stage3_gather_16bit_weights_on_model_save": (
            plugin and plugin.zero_stage == 3 and not plugin.zero3_save_16bit_model
        ),
    }
    for message, applies in unserved.items():
        if applies:
            raise UsageError(message)
    for cls in _overriders(type(trainer), "_save_checkpoint"):
        code = getattr(inspect.unwrap(vars(cls)["_save_checkpoint"]), "__code__", None)
        if code is None or not {"super", "_save_checkpoint"} <= set(code.co_names):
            raise UsageError(
                f"{full_name(cls)} is not served: its _save_checkpoint must call that of super()"
            )


def _acts_on_save(callback: Any) -> bool:
    if type(callback).on_save is TrainerCallback.on_save:
        return False
    # The trackers that come with transformers upload a checkpoint only if they are told to.
    if type(callback).__module__.startswith("transformers.integrations"):
        for setting in ("_log_model", "_log_artifacts"):
            if hasattr(callback, setting):
                value = getattr(callback, setting)
                return bool(getattr(value, "is_enabled", value))
    return True


class _Adapter(TrainerCallback):  # type: ignore[misc]
    """The state of one installation. As a callback, it asks for the save before a pre-emption."""

    def __init__(
        self,
        trainer: Any,
        saver: Saver,
        background: bool | None,
        overlap: bool,
        preemption: Preemption,
        on_done: OnDone | None,
        mirror: Path | str | None,
    ) -> None:
        self.saver = saver
        self.scratch: Path | None = None  # while Trainer's own code writes a checkpoint
        self.signal = 0
        self._trainer, self._own_class = trainer, type(trainer)
        self._background, self._overlap = background, overlap
        self._preemption, self._on_done = preemption, on_done
        self._schedule: Schedule | None = None
        self._passed_over: set[Path] = set()
        self._told_why = False
        self._mirror_place = mirror
        self._mirror: Mirror | None = None  # on rank 0, during train()
        self._rotate: Callable[[], None] = lambda: None  # as after the last save

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._mirror:
            self._mirror.tell()
        if self._schedule and (due := self._schedule.due(state.global_step)):
            self.signal, control.should_save = due.signal, True

    def serving(self, folder: Any) -> contextlib.AbstractContextManager[None]:
        return serving(folder, self.saver.options.io)

    def _lacks(self, folder: Path) -> str | None:
        try:
            json.loads((folder / _STATE_NAME).read_bytes())
        except (FileNotFoundError, ValueError):
            return f"a whole {_STATE_NAME}"
        if (folder / "checkpoint-is-incomplete.txt").exists():
            return "the end of its just-in-time save"
        weights = "*.safetensors", "*model*.bin", "*/adapter_model.*", "global_step*"
        needed: dict[str, tuple[str, ...]] = {"weights": weights}
        if not self._trainer.args.save_only_model:
            needed["the optimizer's state"] = ("optimizer.*", "global_step*")
            needed["the scheduler's state"] = ("scheduler.pt", "global_step*")
            needed["a random state"] = ("rng_state*.pth",)
        for what, patterns in needed.items():
            if not any(any(folder.glob(pattern)) for pattern in patterns):
                return what
        return None

    def _vet(self, folder: Path, lacks: folders.Lacks) -> None:
        if self._mirror:
            self._mirror.vet(Path(os.path.abspath(folder)), lacks)
        else:
            folders.vet(folder, lacks, self.saver.options.io)

    def _newest_whole(self, run: Path) -> tuple[Path | None, list[Path]]:
        found = folders.numbered(run, _PREFIX)
        if self._mirror is None:
            return folders.newest_whole(found, lambda each: self._vet(each, self._lacks))
        chosen, passed_over = self._mirror.newest_whole(found, self._lacks)
        if chosen:
            best = json.loads((chosen / _STATE_NAME).read_bytes()).get("best_global_step")
            if best and not (run / f"{_PREFIX}{best}").exists():
                try:
                    self._vet(run / f"{_PREFIX}{best}", self._lacks)
                except Error as error:
                    warn(f"the best checkpoint could not be fetched from the mirror: {error}")
            self._mirror.send(chosen, None, is_new=False)
        return chosen, passed_over

    def choose(self, wanted: Any) -> str:
        """The checkpoint to resume from, which has been read whole."""
        run = Path(os.path.abspath(self._trainer.args.output_dir))
        if wanted is not True:
            # Without a mirror, Trainer says that it is missing.
            if self._mirror_place or os.path.isdir(wanted):
                self.saver.decide(lambda: self._vet(Path(wanted), self._warn_of_lack))
            return os.fsdecode(wanted)
        chosen, passed_over = self.saver.decide(lambda: self._newest_whole(run))
        self._passed_over.update(passed_over)
        if chosen is None:  # in Trainer's own words, which scripts look for
            raise UsageError(f"No valid checkpoint found in output directory ({run})")
        return os.path.join(self._trainer.args.output_dir, chosen.name)

    def _warn_of_lack(self, folder: Path) -> None:
        """A folder that the user has named may be meant for its weights alone."""
        if (lacking := self._lacks(folder)) is not None:
            warn(f"{folder} lacks {lacking}")

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        run = Path(os.path.abspath(self._trainer.args.output_dir))
        self._schedule = Schedule(run, self.saver.group, preemption=self._preemption)
        with contextlib.ExitStack() as stack:
            stack.callback(self._end_schedule)
            if self._mirror_place and self.saver.rank == 0:
                limit = self._trainer.args.save_total_limit
                self._mirror = Mirror(run, self._mirror_place, _PREFIX, limit, self.saver.options)
                stack.callback(self._finish_mirror)
            stack.callback(self.saver.wait_here)  # after a failure the other ranks may never come
            yield

    def _end_schedule(self) -> None:
        if self._schedule:
            self._schedule.close()
        self._schedule, self.signal = None, 0

    def _finish_mirror(self) -> None:
        mirror, self._mirror = self._mirror, None
        if mirror:
            mirror.finish()
            self._rotate()  # for the folder that its upload has held back

    def await_mirror(self) -> None:
        """On every rank, so that none exits and has its launcher end rank 0."""
        if self._mirror_place:
            self.saver.decide(self._finish_mirror)

    def _reason_to_wait(self) -> str | None:
        """Something that may use the folder as soon as the save returns."""
        if self._trainer.args.push_to_hub:
            return "push_to_hub"
        for callback in filter(_acts_on_save, self._trainer.callback_handler.callbacks):
            return f"{type(callback).__name__}.on_save"
        for cls in _overriders(self._own_class, "_save_checkpoint"):
            if not cls.__module__.startswith("trl.trainer."):  # those only write a model card first
                return f"{cls.__name__}._save_checkpoint"
        return None

    def _must_wait(self) -> bool:
        if self._background is not None:
            return not self._background or bool(self._trainer.args.push_to_hub)
        reasons = [each for each in self.saver.gather(self._reason_to_wait) if each]
        if reasons and not self._told_why:
            self._told_why = True
            warn(
                f"training waits for each checkpoint, as {reasons[0]} may use its folder. If it "
                "does not, give install() background=True"
            )
        return bool(reasons)

    def save(self, write_checkpoint: Any, trial: Any) -> None:
        trainer, state = self._trainer, self._trainer.state
        run_as_given = trainer._get_output_dir(trial=trial)
        name = f"{_PREFIX}{state.global_step}"
        target = Path(os.path.abspath(run_as_given), name)
        self.saver.wait()
        is_taken = self.saver.decide(lambda: os.path.lexists(target))
        protected = {target}
        mirror = self._mirror

        def write(scratch: Path) -> Path:
            self.scratch = scratch
            best = state.best_model_checkpoint
            try:
                write_checkpoint()
            finally:
                self.scratch, state.best_model_checkpoint = None, best
            # Trainer has looked for the best checkpoint in the scratch folder.
            if state.best_global_step:
                best = os.path.join(run_as_given, f"{_PREFIX}{state.best_global_step}")
                if state.best_global_step == state.global_step or os.path.exists(best):
                    state.best_model_checkpoint = best
            if state.best_model_checkpoint:
                protected.add(Path(os.path.abspath(state.best_model_checkpoint)))
            if trainer.args.should_save:
                state.save_to_json(os.fspath(scratch / name / _STATE_NAME))
            return scratch / name

        def rotate() -> None:
            self._passed_over.discard(target)
            found = [
                each
                for each in folders.numbered(target.parent, _PREFIX)
                if each not in self._passed_over
            ]
            found.sort(key=os.path.getmtime)  # as Trainer does, for a new run among old folders
            limit = trainer.args.save_total_limit
            folders.rotate(found, limit, protected, lambda each: not mirror or mirror.release(each))

        def after() -> None:
            if mirror:
                mirror.send(target, min(protected - {target}, default=target), is_new=True)
                self._rotate = rotate
            rotate()

        self.saver.save(
            target,
            write,
            hidden=not is_taken,
            copying=any(_overriders(self._own_class, method) for method in _WRITERS),
            overlap=trainer.optimizer if self._overlap else None,
            after=after,
            on_done=self._on_done,
        )
        if self._must_wait() or is_taken or self.signal:
            self.saver.wait()
        if trainer.args.push_to_hub:
            trainer._push_from_checkpoint(os.path.join(run_as_given, name))

    def vet_best(self) -> None:
        best = Path(self._trainer.state.best_model_checkpoint)
        self.saver.decide(lambda: self._vet(best, lambda _: None))


class _Below(Trainer):  # type: ignore[misc]
    """Comes just before Trainer, so that a subclass's own code runs around it as usual."""

    _dscheckpoint: _Adapter

    def train(self, resume_from_checkpoint: Any = None, *positional: Any, **named: Any) -> Any:
        adapter = self._dscheckpoint
        with adapter.training():
            chosen = adapter.choose(resume_from_checkpoint) if resume_from_checkpoint else None
            result = super().train(chosen, *positional, **named)
            adapter.await_mirror()
            return result

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self._dscheckpoint.save(lambda: Trainer._save_checkpoint(self, model, trial), trial)

    def _maybe_log_save_evaluate(self, *positional: Any, **named: Any) -> None:
        super()._maybe_log_save_evaluate(*positional, **named)
        if self._dscheckpoint.signal:
            self._dscheckpoint.await_mirror()
            raise Preempted(self.state.global_step, self._dscheckpoint.signal)

    def _finalize_training(self, *positional: Any, **named: Any) -> Any:
        self._dscheckpoint.saver.wait()
        return super()._finalize_training(*positional, **named)


class _Above:
    """Comes before every subclass, whose own reads and writes it has to take in."""

    _dscheckpoint: _Adapter
    args: Any
    state: Any

    def _original(self, method: str) -> Any:
        return getattr(super(), method)

    def _get_output_dir(self, trial: Any) -> Any:
        scratch = self._dscheckpoint.scratch
        return os.fspath(scratch) if scratch else self._original("_get_output_dir")(trial)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self._dscheckpoint.scratch is None:
            self._original("_push_from_checkpoint")(checkpoint_folder)

    def save_model(self, output_dir: Any = None, *positional: Any, **named: Any) -> None:
        self._original("save_model")(output_dir, *positional, **named)
        folder = Path(output_dir or self.args.output_dir)
        if self._dscheckpoint.scratch is None and self.args.should_save and folder.is_dir():
            writable = (
                each for each in folder.iterdir() if each.is_file() and os.access(each, os.W_OK)
            )
            for path in (*writable, folder, folder.absolute().parent):
                _native.sync_path(path)

    def _load_from_checkpoint(
        self, resume_from_checkpoint: Any, *positional: Any, **named: Any
    ) -> Any:
        with self._dscheckpoint.serving(resume_from_checkpoint):
            return self._original("_load_from_checkpoint")(
                resume_from_checkpoint, *positional, **named
            )

    def _prepare_for_training(
        self, max_steps: Any, train_dataloader: Any, resume_from_checkpoint: Any
    ) -> Any:
        with self._dscheckpoint.serving(resume_from_checkpoint):
            return self._original("_prepare_for_training")(
                max_steps, train_dataloader, resume_from_checkpoint
            )

    def _load_rng_state(self, checkpoint: Any) -> None:
        with self._dscheckpoint.serving(checkpoint):
            self._original("_load_rng_state")(checkpoint)

    def _load_best_model(self) -> None:
        self._dscheckpoint.vet_best()
        with self._dscheckpoint.serving(self.state.best_model_checkpoint):
            self._original("_load_best_model")()


def install(
    trainer: Any,
    *,
    background: bool | None = None,
    overlap: bool = False,
    preemption: Preemption = False,
    on_done: OnDone | None = None,
    compress: Compress = "auto",
    verify: bool = False,
    shard_size: Size = "4G",
    parity: Share = 0,
    io: IoOptions | None = None,
    timeout: float = 600.0,
    mirror: PathLike | None = None,
) -> None:
    """Makes a Trainer save and resume through dscheckpoint. Every rank calls it, before train().

    By default a save is in the background unless a callback or a subclass may use its folder at
    once. `overlap` copies the state during the next step. With `preemption`, SIGTERM or SIGUSR1
    makes all ranks save the same step and exit. `mirror` is a URL or a folder that gets a copy of
    each checkpoint in the background, and serves a resume. `timeout` is that of a Group, and the
    rest are as for save_async().
    """
    if not isinstance(trainer, Trainer):
        raise UsageError(f"install() needs a Trainer, not a {type(trainer).__name__}")
    if isinstance(trainer, _Above):
        raise UsageError("dscheckpoint is installed in this Trainer already")
    require_methods(Trainer, transformers, _RELIED_ON)
    _refuse_unserved(trainer)
    options = SaveOptions(True, compress, verify, shard_size, parity, io=io)
    place = None if mirror is None else locate_place(mirror)
    saver = Saver(trainer.accelerator, options, timeout)
    adapter = _Adapter(trainer, saver, background, overlap, preemption, on_done, place)
    cls = type(trainer)
    bases = (_Above, _Below) if cls is Trainer else (_Above, cls, _Below)
    trainer._dscheckpoint = adapter
    members = {"__module__": cls.__module__, "__doc__": cls.__doc__}
    trainer.__class__ = type(cls.__name__, bases, members)
    trainer.add_callback(adapter)
