"""transformers.Trainer's checkpoints: atomic, checksummed and written in the background."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import transformers
from transformers import Trainer, TrainerCallback

from . import _native
from ._adapters.hugging_face import folders, fsdp, model_folder, tensor_parallel, trainer_survey
from ._adapters.hugging_face.edits import Watch
from ._adapters.hugging_face.patches import SORT_CHECKPOINTS
from ._adapters.hugging_face.run import Run
from ._adapters.hugging_face.saver import Saver, require_methods
from ._adapters.hugging_face.serving import serving, serving_placeholders
from ._adapters.hugging_face.trainer_resume import Chooser
from ._adapters.hugging_face.trainer_survey import PREFIX, STATE_NAME
from ._adapters.hugging_face.user_code import overriders
from ._errors import Preempted, UsageError, warn
from ._loading.moments import match_parameter_layouts
from ._options import Compress, IoOptions, PathLike, SaveOptions, Share, Size, globs, pruning
from ._paths import locate_place
from ._runs.schedule import Preemption, Schedule
from ._saving import savers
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
        rule: _native.Pruning,
    ) -> None:
        self.saver = saver
        self.scratch: Path | None = None  # while Trainer's own code writes a checkpoint
        self.spares_gather = False  # for that checkpoint
        self.model_files: list[str] = []  # what save_model() has just written outside a checkpoint
        self.signal = 0
        self._trainer = trainer
        self._background, self._overlap = background, overlap
        self._preemption, self._on_done = preemption, on_done
        self._schedule: Schedule | None = None
        self._told_why = False
        self._mirror, self._pruning = mirror, rule
        self._run: Run | None = None  # on rank 0; that of the last call of train()
        self._send: Callable[[], None] = lambda: None  # gives the mirror the last checkpoint
        self._watches: list[Watch] | None = None  # while callbacks run; empty but on rank 0

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._run:
            self._run.native.tell_of_mirror()
        if self._schedule and (due := self._schedule.due(state.global_step)):
            self.signal, control.should_save = due.signal, True

    def serving(self, folder: Any) -> contextlib.AbstractContextManager[None]:
        return serving(folder, self.saver.options.io)

    def is_tensor_parallel(self) -> bool:
        return tensor_parallel.is_used(self._trainer.accelerator, [self._trainer.model])

    def as_fsdp(self, applies: bool) -> contextlib.AbstractContextManager[None]:
        if applies and self.is_tensor_parallel():
            return tensor_parallel.trainer_as_fsdp(self._trainer)
        return contextlib.nullcontext()

    def _run_in(self, folder: Any) -> Run:
        """A search for hyperparameters gives each trial a folder, which is not mirrored."""
        root, args = Path(os.path.abspath(folder)), self._trainer.args
        if self._run is None or self._run.root != root:
            self._finish_mirror()
            mirror = self._mirror if root == Path(os.path.abspath(args.output_dir)) else None
            limit = max(args.save_total_limit or 0, 0)
            self._run = Run(root, PREFIX, self.saver.options, limit, mirror, self._pruning)
        return self._run

    def _chooser(self) -> Chooser:
        run = self._run or self._run_in(self._trainer.args.output_dir)
        return Chooser(self._trainer, run, self.saver.options.io)

    def _launch(self, wanted: Any, cleanup: contextlib.ExitStack) -> str | None:
        """Returns the checkpoint to resume from, which has been read whole."""
        self._finish_mirror()
        self._run, chosen = None, None
        output_dir = self._trainer.args.output_dir
        run = self._run_in(output_dir)
        if wanted is True or wanted == "auto":
            if found := self._chooser().latest():
                chosen = os.path.join(output_dir, found.name)
            elif wanted is True:  # in Trainer's own words, which scripts look for
                raise UsageError(f"No valid checkpoint found in output directory ({run.root})")
        elif wanted:
            chosen = self._chooser().named(wanted, cleanup)
        run.native.start(chosen is None)
        return chosen

    @contextlib.contextmanager
    def training(self, wanted: Any) -> Iterator[str | None]:
        """Around train(). It gives the folder that `resume_from_checkpoint` stands for."""
        run = Path(os.path.abspath(self._trainer.args.output_dir))
        self.settle()
        self._schedule = Schedule(run, self.saver.group, preemption=self._preemption)
        with contextlib.ExitStack() as stack:
            stack.callback(self._end_schedule)
            stack.callback(self._finish_mirror)
            stack.callback(self._settle_here)  # after a failure the other ranks may never come
            if self._overlap:
                stack.enter_context(self._fencing_callbacks())
            stack.enter_context(self.saver.telling_others())
            yield self.saver.decide(lambda: self._launch(wanted, stack))

    @contextlib.contextmanager
    def _fencing_callbacks(self) -> Iterator[None]:
        """A user's callback may change any tensor, so an overlapped copy must end before it."""
        handler = self._trainer.callback_handler
        call_event, own = handler.call_event, vars(handler).get("call_event")

        def fenced(event: str, *positional: Any, **named: Any) -> Any:
            if any(overriders(callback, event) for callback in handler.callbacks):
                self.saver.fence()
            return call_event(event, *positional, **named)

        handler.call_event = fenced
        try:
            yield
        finally:
            del handler.call_event
            if own:
                handler.call_event = own

    def _end_schedule(self) -> None:
        if self._schedule:
            self._schedule.close()
        self._schedule, self.signal = None, 0

    def _finish_mirror(self) -> None:
        if self._run:
            self._run.finish_mirror()

    def await_mirror(self) -> None:
        """On every rank, so that none exits and has its launcher end rank 0."""
        if self._mirror:
            self.saver.decide(self._finish_mirror)

    def _settle_here(self) -> None:
        self._accept_edits_here()
        if self.saver.settle_here(trainer_survey.required_parts(self._trainer)):
            self._send()

    def settle(self) -> None:
        """Waits for the last save, and takes in what user code has done to its folder since."""
        self.accept_edits()
        self.saver.gather(self.saver.wait_here, lambda _: self._settle_here())

    def _accept_edits_here(self) -> None:
        watches, self._watches = self._watches, None
        if watches:
            newest, *earlier = watches
            self.saver.accept_edits(newest, trainer_survey.required_parts(self._trainer))
            for watch in earlier:
                self.saver.accept_edits(watch, None)
            self._send()

    def accept_edits(self) -> None:
        """After the code that may use a new checkpoint's folder has run on this rank."""
        if self._watches is not None:
            self.saver.decide(self._accept_edits_here)
            self._watches = None

    @contextlib.contextmanager
    def editing(self, folder: Path) -> Iterator[None]:
        """Around a write to `folder` outside a save. If that is a checkpoint, the write is saved
        into it, as a callback's would be."""
        watch = None
        if self.scratch is None and self._watches is None and self.saver.rank == 0:
            savers.settle(folder)
            watch = Watch(folder.absolute(), is_brief=True) if folders.is_ours(folder) else None
        yield
        if watch:
            self.saver.accept_edits(watch, trainer_survey.required_parts(self._trainer))

    def _watch(self, target: Path) -> None:
        others = sorted(set(target.parent.glob(f"{PREFIX}*")) - {target})
        earlier = filter(folders.is_ours, others)
        self._watches = [Watch(target, is_brief=True), *map(Watch, earlier)]

    def _must_wait(self, users: list[str]) -> bool:
        if self._background is not None:
            return not self._background or bool(self._trainer.args.push_to_hub)
        if users and not self._told_why:
            self._told_why = True
            warn(
                f"training waits for each checkpoint, as {users[0]} may use its folder. If it "
                "does not, give install() background=True"
            )
        return bool(users)

    def _write(self, write_checkpoint: Callable[[], None], scratch: Path, run: str | None) -> None:
        """`run` is the folder in which to look for the best checkpoint, if that is to be done."""
        state = self._trainer.state
        self.scratch, best = scratch.parent, state.best_model_checkpoint
        try:
            write_checkpoint()
        finally:
            self.scratch, state.best_model_checkpoint = None, best
        # Trainer has looked for the best checkpoint in the scratch folder.
        if state.best_global_step and run is not None:
            best = os.path.join(run, f"{PREFIX}{state.best_global_step}")
            if state.best_global_step == state.global_step or os.path.exists(best):
                state.best_model_checkpoint = best
        if self._trainer.args.should_save:
            state.save_to_json(os.fspath(scratch / STATE_NAME))

    def save(self, write_checkpoint: Callable[[], None], trial: Any) -> None:
        trainer, state = self._trainer, self._trainer.state
        run_as_given = trainer._get_output_dir(trial=trial)
        name = f"{PREFIX}{state.global_step}"
        target = Path(os.path.abspath(run_as_given), name)
        self.settle()
        step = state.global_step
        run: Run | None = None  # on rank 0, as are the next two
        record = best = None

        def make_way(users: list[str | None]) -> tuple[list[str], bool, bool]:
            """Returns the user code that may use the folder; whether the save finds a folder there,
            and so commits in place; and whether the best step's folder is another launch's."""
            nonlocal record, run
            run = self._run_in(run_as_given)
            record = run.native.prepare(step)
            best_step = state.best_global_step
            lacks_best = bool(best_step) and run.native.is_superseded(best_step)
            return list(filter(None, users)), os.path.lexists(target), lacks_best

        users, is_taken, lacks_best = self.saver.begin(
            target, lambda: trainer_survey.user_of_folder(trainer), make_way
        )
        waits = self._must_wait(users) or is_taken or bool(self.signal)
        is_watched = waits and bool(users)
        exposure = trainer_survey.exposure(trainer)
        # The pieces of sharded weights are enough, unless user code may look for their file.
        needs_file = users or exposure.sees_folder or trainer.args.save_only_model
        is_sharded = trainer.is_fsdp_enabled or self.is_tensor_parallel()
        self.spares_gather = is_sharded and not needs_file

        def write(scratch: Path) -> None:
            nonlocal best
            self._write(write_checkpoint, scratch, None if lacks_best else run_as_given)
            if run and state.best_model_checkpoint:
                best = run.step_at(Path(os.path.abspath(state.best_model_checkpoint)))

        def after() -> None:
            assert run
            run.native.note_committed(best)
            self._send = functools.partial(run.send_to_mirror, step)
            if not is_watched:  # else the upload waits for the callbacks' edits
                self._send()
            run.native.delete_surplus()

        self.saver.save(
            write,
            record=record,
            step=step,
            hidden=not is_taken,
            exposure=exposure,
            parts=trainer_survey.required_parts(trainer),
            overlap=trainer_survey.overlap(trainer) if self._overlap and not users else None,
            after=after,
            on_done=self._on_done,
        )
        if waits:
            self.saver.wait()
        if is_watched:
            self._watches = []
            self.saver.decide(lambda: self._watch(target))
        if trainer.args.push_to_hub:
            trainer._push_from_checkpoint(os.path.join(run_as_given, name))

    def vet_best(self) -> None:
        best = Path(self._trainer.state.best_model_checkpoint)
        self.saver.decide(lambda: self._chooser().check_best(best))

    @contextlib.contextmanager
    def finalizing(self) -> Iterator[None]:
        """With save_total_limit=1, Trainer ends by deleting all that it lists but the best. It is
        shown only the steps that this launch descends from, once the mirror has them."""
        self.settle()
        if self._trainer.args.save_total_limit == 1:
            self.await_mirror()

        def list_ancestors(original: Any, *positional: Any, **named: Any) -> list[str]:
            run = self._run
            ours = set(run.native.ancestors()) if run else set()
            found = original(*positional, **named)
            return [each for each in found if run and run.step_at(Path(each).absolute()) in ours]

        with SORT_CHECKPOINTS.handled_by(list_ancestors):
            yield


class _Below(Trainer):  # type: ignore[misc]
    """Comes just before Trainer, so that a subclass's own code runs around it as usual."""

    _dscheckpoint: _Adapter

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

    _dscheckpoint: _Adapter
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
        if adapter.scratch is None and self.args.should_save and folder.is_dir():
            # Only now are the weights as a subclass wants them. A seal must not reach the Hub,
            # where it would outlast the weights that it describes.
            is_internal = named.get("_internal_call") or any(positional[:1])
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
    adapter = _Adapter(trainer, saver, background, overlap, preemption, on_done, place, rule)
    cls = type(trainer)
    bases = (_Above, _Below) if cls is Trainer else (_Above, cls, _Below)
    trainer._dscheckpoint = adapter
    members = {"__module__": cls.__module__, "__doc__": cls.__doc__}
    trainer.__class__ = type(cls.__name__, bases, members)
    trainer.add_callback(adapter)
