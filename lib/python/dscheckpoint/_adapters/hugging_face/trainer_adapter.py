"""What one installation in a Trainer remembers, and how it starts, saves and ends a run."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from ... import _native
from ..._errors import UsageError, warn
from ..._runs.schedule import Preemption, Schedule
from ..._saving import savers
from ..._saving.completion import OnDone
from . import folders, tensor_parallel, trainer_survey
from .edits import Watch
from .patches import SORT_CHECKPOINTS
from .run import Run
from .saver import Saver
from .serving import serving
from .trainer_resume import Chooser
from .trainer_survey import PREFIX, STATE_NAME
from .user_code import overriders


class TrainerAdapter(TrainerCallback):  # type: ignore[misc]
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
        self._run: Run | None = None  # that of the last call of train()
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
            options, group = self.saver.options, self.saver.group
            self._run = Run(root, PREFIX, options, limit, mirror, self._pruning, group)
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
            run=self._run_in(run_as_given),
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
