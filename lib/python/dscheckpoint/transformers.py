"""transformers.Trainer's checkpoints: atomic, checksummed and written in the background."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import transformers
from transformers import Trainer

from . import _native
from ._adapters.hugging_face import fsdp, model_folder, tensor_parallel, trainer_survey
from ._adapters.hugging_face.saver import Saver, require_methods
from ._adapters.hugging_face.serving import serving_placeholders
from ._adapters.hugging_face.trainer_adapter import TrainerAdapter
from ._errors import Preempted, UsageError, warn
from ._loading.moments import match_parameter_layouts
from ._options import Compress, IoOptions, PathLike, SaveOptions, Share, Size, globs, pruning
from ._paths import locate_place
from ._runs.schedule import Preemption
from ._saving.completion import OnDone

__all__ = ["install"]

_RELIED_ON = {
    "train": ("resume_from_checkpoint", "trial", "ignore_keys_for_eval"),
    "save_model": ("output_dir", "_internal_call"),
    "_save": ("output_dir", "state_dict"),
    "_save_checkpoint": ("model", "trial"),
    "_save_optimizer_and_scheduler": ("output_dir",),
    "_load_optimizer_and_scheduler": ("checkpoint",),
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


class _Below(Trainer):  # type: ignore[misc]
    """Comes just before Trainer, so that a subclass's own code runs around it as usual."""

    _dscheckpoint: TrainerAdapter

    def train(self, resume_from_checkpoint: Any = None, *positional: Any, **named: Any) -> Any:
        adapter = self._dscheckpoint
        with adapter.training(resume_from_checkpoint) as chosen:
            result = super().train(chosen, *positional, **named)
            adapter.await_mirror()
            return result

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self._dscheckpoint.save(lambda: Trainer._save_checkpoint(self, model, trial), trial)

    def save_model(self, output_dir: Any = None, _internal_call: bool = False) -> None:
        if self._dscheckpoint.scratch is None or not self._dscheckpoint.spares_gather:
            super().save_model(output_dir, _internal_call)
            return
        adapter_weights = fsdp.gathered_adapter(self.model)
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        if self.args.should_save and hasattr(model, "save_pretrained"):
            with tensor_parallel.without_collectives(model):
                self._save(output_dir, adapter_weights)  # with the config and the tokenizer

    def _save(self, output_dir: Any = None, state_dict: Any = None) -> None:
        adapter = self._dscheckpoint
        is_collective = getattr(self, "is_distributed_loading_by_transformers", False)
        if adapter.scratch is not None or not (self.args.should_save or is_collective):
            super()._save(output_dir, state_dict)
            return
        adapter.model_files = model_folder.write_atomically(
            Path(os.path.abspath(output_dir or self.args.output_dir)),
            lambda draft: Trainer._save(self, os.fspath(draft), state_dict),
            self.args.should_save,
        )
        if is_collective:  # Trainer lets no rank return before the files are there
            self.accelerator.wait_for_everyone()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        with self._dscheckpoint.as_fsdp(self._dscheckpoint.scratch is not None):
            super()._save_optimizer_and_scheduler(output_dir)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        with self._dscheckpoint.as_fsdp(tensor_parallel.holds_pieces(resume_from_checkpoint)):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        with self._dscheckpoint.as_fsdp(tensor_parallel.holds_pieces(checkpoint)):
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_best_model(self) -> None:
        best = self.state.best_model_checkpoint
        with self._dscheckpoint.as_fsdp(tensor_parallel.holds_pieces(best)):
            super()._load_best_model()

    def _maybe_log_save_evaluate(self, *positional: Any, **named: Any) -> None:
        super()._maybe_log_save_evaluate(*positional, **named)
        if self._dscheckpoint.signal:
            self._dscheckpoint.settle()
            self._dscheckpoint.await_mirror()
            raise Preempted(self.state.global_step, self._dscheckpoint.signal)

    def _finalize_training(self, *positional: Any, **named: Any) -> Any:
        with self._dscheckpoint.finalizing():
            return super()._finalize_training(*positional, **named)


class _Above:
    """Comes before every subclass, whose own reads and writes it has to take in."""

    _dscheckpoint: TrainerAdapter
    args: Any
    control: Any
    optimizer: Any
    state: Any

    def _original(self, method: str) -> Any:
        return getattr(super(), method)

    def _get_output_dir(self, trial: Any) -> Any:
        scratch = self._dscheckpoint.scratch
        return os.fspath(scratch) if scratch else self._original("_get_output_dir")(trial)

    def _maybe_log_save_evaluate(self, *positional: Any, **named: Any) -> None:
        adapter = self._dscheckpoint
        with contextlib.ExitStack() as stack:
            may_save = self.control.should_save or self.control.should_evaluate
            if may_save and trainer_survey.user_of_folder(self):
                stack.enter_context(serving_placeholders(adapter.saver.options.io))
            self._original("_maybe_log_save_evaluate")(*positional, **named)
        adapter.accept_edits()

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self._dscheckpoint.scratch is None:
            if self.args.should_save:  # Trainer copies these files to its output folder
                model_folder.remove_seals(Path(self.args.output_dir), os.listdir(checkpoint_folder))
            self._original("_push_from_checkpoint")(checkpoint_folder)

    def save_model(self, output_dir: Any = None, *positional: Any, **named: Any) -> None:
        adapter, folder = self._dscheckpoint, Path(output_dir or self.args.output_dir)
        adapter.model_files = []
        with adapter.editing(folder):
            self._original("save_model")(output_dir, *positional, **named)
        is_internal = named.get("_internal_call") or any(positional[:1])
        is_by_user = adapter.scratch is None and self.args.should_save and not is_internal
        if is_by_user and not adapter.model_files and trainer_survey.has_sharded_state(self):
            warn(
                f"save_model() has written no model to {folder}, as Trainer gathers none under "
                "SHARDED_STATE_DICT. First call trainer.accelerator.state.fsdp_plugin."
                'set_state_dict_type("FULL_STATE_DICT") on every rank, or run `dscheckpoint '
                "convert --pretrained` on a checkpoint"
            )
        if adapter.scratch is None and self.args.should_save and folder.is_dir():
            # Only now are the weights as a subclass wants them. A seal must not reach the Hub,
            # where it would outlast the weights that it describes.
            if not self.args.push_to_hub and not is_internal:
                model_folder.seal_weights(folder, adapter.model_files, adapter.saver.options)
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
            prepared = self._original("_prepare_for_training")(
                max_steps, train_dataloader, resume_from_checkpoint
            )
        if resume_from_checkpoint is not None:
            match_parameter_layouts(self.optimizer)
        return prepared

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
    drop: str | Iterable[str] | None = None,
    keep_whole: int | None = None,
) -> None:
    """Makes a Trainer save and resume through dscheckpoint. Every rank calls it, before train().

    By default a save is in the background unless a callback or a subclass may use its folder at
    once. `overlap` copies the state during the next step. With `preemption`, SIGTERM or SIGUSR1
    makes all ranks save the same step and exit. `mirror` is a URL or a folder that gets a copy of
    each checkpoint in the background, and serves a resume. `drop` and `keep_whole` are those of a
    Manager, as in drop="optimizer.pt". `timeout` is that of a Group, and the rest are as for
    save_async().

    train(resume_from_checkpoint="auto") then resumes from the folder or the mirror, and starts
    afresh only if neither holds a checkpoint.
    """
    if not isinstance(trainer, Trainer):
        raise UsageError(f"install() needs a Trainer, not a {type(trainer).__name__}")
    if isinstance(trainer, _Above):
        raise UsageError("dscheckpoint is installed in this Trainer already")
    require_methods(Trainer, transformers, _RELIED_ON)
    trainer_survey.refuse_unserved(trainer)
    patterns = globs("drop", drop)
    trainer_survey.refuse_dropped_weights(trainer, patterns)
    rule = pruning(patterns or None, keep_whole)
    options = SaveOptions(True, compress, verify, shard_size, parity, io=io)
    place = None if mirror is None else locate_place(mirror)
    saver = Saver(trainer.accelerator, options, timeout)
    adapter = TrainerAdapter(trainer, saver, background, overlap, preemption, on_done, place, rule)
    cls = type(trainer)
    bases = (_Above, _Below) if cls is Trainer else (_Above, cls, _Below)
    trainer._dscheckpoint = adapter
    members = {"__module__": cls.__module__, "__doc__": cls.__doc__}
    trainer.__class__ = type(cls.__name__, bases, members)
    trainer.add_callback(adapter)
