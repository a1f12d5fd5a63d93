"""Accelerate's save_state and load_state: atomic, checksummed, and in the background if asked."""

import contextlib
import functools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import accelerate
from accelerate import Accelerator

from . import _audit, _native
from ._adapters.hugging_face import folders, model_folder, tensor_parallel
from ._adapters.hugging_face.fsdp import Slot
from ._adapters.hugging_face.overlap import late_optimizers
from ._adapters.hugging_face.parts import Part
from ._adapters.hugging_face.run import Run
from ._adapters.hugging_face.saver import Exposure, Saver, require_methods
from ._adapters.hugging_face.serving import serving
from ._adapters.hugging_face.user_code import overriders
from ._errors import Error, ExistsError, NotFoundError, Preempted, UsageError
from ._loading.moments import match_parameter_layouts
from ._options import Compress, IoOptions, PathLike, SaveOptions, Share, Size, pruning
from ._paths import locate, locate_place
from ._runs.schedule import Preemption, Schedule
from ._saving.completion import OnDone

__all__ = ["Installation", "install"]

_PREFIX = "checkpoint_"
_RELIED_ON = {
    "save_state": ("output_dir", "safe_serialization", "save_model_func_kwargs"),
    "load_state": ("input_dir", "load_kwargs", "load_model_func_kwargs"),
    "save_model": ("model", "save_directory", "max_shard_size", "safe_serialization"),
    "end_training": (),
}


class Installation:
    """What install() returns. A script that only saves and loads has no need of it."""

    def __init__(
        self,
        accelerator: Any,
        saver: Saver,
        writer: Saver,
        background: bool | None,
        overlap: bool,
        preemption: Preemption,
        on_done: OnDone | None,
        mirror: Path | str | None,
        rule: _native.Pruning,
    ) -> None:
        self._accelerator, self._saver = accelerator, saver
        self._writer = writer  # the same, unless only the main process saves
        self._background, self._overlap, self._on_done = background, overlap, on_done
        self._mirror, self._pruning = mirror, rule
        self._run: Run | None = None  # with automatic naming
        self._record: _native.RunRecord | None = None  # there too, for the next save
        self._has_resumed_latest = False
        self._is_saving = False  # while Accelerate's own save_state() runs
        if mirror is not None and self._automatic_folder() is None:
            raise UsageError("a mirror needs automatic_checkpoint_naming, which numbers the steps")
        self._schedule = Schedule(
            locate(accelerator.project_dir or "."), saver.group, preemption=preemption
        )
        self._is_overridden = bool(overriders(accelerator, "save_state"))
        self._last_parts: list[Part] = []
        self._originals = {name: getattr(accelerator, name) for name in _RELIED_ON}
        for name, original in self._originals.items():
            ours = functools.partial(getattr(self, f"_{name}"))
            setattr(accelerator, name, functools.update_wrapper(ours, original))
        if mirror is not None and (root := self._automatic_folder()):
            self._claim_mirror_at_first_backward(root)

    def _claim_mirror_at_first_backward(self, root: Path) -> None:
        """A script may call load_state() at any time before it trains. So its first backward() is
        the first sign of a fresh start, which a mirror that holds another run must refuse."""
        backward, is_claimed = self._accelerator.backward, False

        @functools.wraps(backward)
        def claiming(*positional: Any, **named: Any) -> Any:
            nonlocal is_claimed
            if not is_claimed:
                self._saver.decide(lambda: self._run_in(root).native.claim())
                is_claimed = True
            return backward(*positional, **named)

        self._accelerator.backward = claiming

    def wait(self) -> None:
        """Returns when the last save is durable, or raises why it is not. Every rank calls it."""
        self._saver.gather(self._settle_here)

    def wait_for_mirror(self) -> None:
        """Does wait(), and returns when the mirror has caught up, or raises why it cannot. Every
        rank calls it, as end_training() does."""
        self.wait()
        if self._mirror is not None:
            self._saver.decide(lambda: self._run.finish_mirror() if self._run else None)

    def fence(self) -> None:
        """With `overlap`, call it before changing an optimizer's state outside its step."""
        self._writer.fence()

    def _settle_here(self) -> None:
        self._writer.settle_here(self._last_parts)

    def _is_tensor_parallel(self) -> bool:
        return tensor_parallel.is_used(self._accelerator, self._accelerator._models)

    def _as_fsdp(self, applies: bool) -> contextlib.AbstractContextManager[None]:
        if applies and self._is_tensor_parallel():
            return tensor_parallel.accelerator_as_fsdp(self._accelerator)
        return contextlib.nullcontext()

    def _parts(self) -> list[Part]:
        """What load_state() will look for. A hook may store the weights in its own way."""
        accelerator = self._accelerator
        if accelerator.distributed_type.value == "DEEPSPEED":
            return [Part("the random state", ("random_states_0.pkl",))]

        def each(objects: list[Any], description: str, *names: str) -> list[Part]:
            endings = [f"_{index}." if index else "." for index in range(len(objects))]
            return [
                Part(description, tuple(name.replace(".", ending) for name in names))
                for ending in endings
            ]

        models = [] if accelerator._save_model_state_pre_hook else accelerator._models
        weights = each(models, "a model's weights", "model.safetensors", "pytorch_model.bin")
        moments = each(accelerator._optimizers, "an optimizer's state", "optimizer.bin")
        if accelerator.is_fsdp2 or self._is_tensor_parallel():
            weights = [
                Part(own.description, Slot.of_model(i).names) for i, own in enumerate(weights)
            ]
            moments = [
                Part(own.description, Slot.of_optimizer(i).names) for i, own in enumerate(moments)
            ]
        return [
            *weights,
            *moments,
            *each(accelerator._schedulers, "a scheduler's state", "scheduler.bin"),
            Part("the random state", ("random_states_0.pkl",)),
            *(
                Part("a registered object", (f"custom_checkpoint_{index}.pkl",))
                for index in range(len(accelerator._custom_objects))
            ),
        ]

    def _exposure(self) -> Exposure:
        has_hooks = bool(self._accelerator._save_model_state_pre_hook)
        # DeepSpeed writes before the hooks run. Accelerate itself writes after them.
        is_deepspeed = self._accelerator.distributed_type.value == "DEEPSPEED"
        return Exposure(has_hooks or self._is_overridden, has_hooks and is_deepspeed)

    def save_if_preempted(self, step: int, output_dir: PathLike | None = None) -> None:
        """Call it after every step, on every rank. After a pre-emption signal, all ranks save the
        same step as save_state(output_dir) does, wait for that, and raise Preempted."""
        if self._schedule.is_empty:
            raise UsageError("give install() preemption=True")
        if due := self._schedule.due(step):
            if self._writer is self._saver or self._accelerator.is_main_process:
                self._accelerator.save_state(output_dir)
            self.wait_for_mirror()
            raise Preempted(step, due.signal)

    def _automatic_folder(self) -> Path | None:
        is_automatic = self._accelerator.project_configuration.automatic_checkpoint_naming
        return locate(self._accelerator.project_dir) / "checkpoints" if is_automatic else None

    def _run_in(self, root: Path) -> Run:
        if self._run is None or self._run.root != root:
            limit = self._accelerator.project_configuration.total_limit
            keep_last = 0 if limit is None else max(limit, 1)
            options, group = self._saver.options, self._writer.group
            self._run = Run(root, _PREFIX, options, keep_last, self._mirror, self._pruning, group)
        return self._run

    def _prepare(self, root: Path, step: int) -> None:
        """As Accelerate does, it refuses a taken name, unless a resume has passed over it."""
        run = self._run_in(root)
        if (run.path_of(step) / "random_states_0.pkl").exists() and not self._has_resumed_latest:
            steps = map(run.step_at, root.iterdir())
            highest = max(each for each in steps if each is not None)
            # After a save of this launch, load_state() without a folder would take that save.
            named = repr(os.fspath(run.path_of(highest))) if self._record else ""
            raise ExistsError(
                f"{run.path_of(step)} already exists. To go on with that run, call "
                f"load_state({named}) first{' and' if named else ', or'} set the iteration of the "
                f"project_configuration to {highest + 1}"
            )
        self._record = run.native.prepare(step)

    def _save_state(
        self, output_dir: PathLike | None = None, *positional: Any, **named: Any
    ) -> Path:
        accelerator, run = self._accelerator, self._automatic_folder()
        settings = accelerator.project_configuration
        if self._writer is not self._saver and not accelerator.is_main_process:
            raise UsageError("with main_process_only, no other rank may call save_state()")
        step = accelerator.save_iteration
        target = locate(output_dir) if run is None else run / f"{_PREFIX}{step}"
        self._writer.begin(
            target, self._settle_here, lambda _: self._prepare(run, step) if run else None
        )

        def write(scratch: Path) -> None:
            settings.automatic_checkpoint_naming = False  # it would delete before it has saved
            self._is_saving = True
            try:
                with self._as_fsdp(True):
                    self._originals["save_state"](os.fspath(scratch), *positional, **named)
            finally:
                self._is_saving = False
                settings.iteration = step  # until the save has started on every rank
                settings.automatic_checkpoint_naming = run is not None

        def after() -> None:
            if run and self._run:
                self._run.native.note_committed(None)
                self._run.send_to_mirror(step)
                self._run.native.delete_surplus()

        # The script may change the parameters as soon as this returns, as to swap an average out.
        optimizers = accelerator._optimizers if self._overlap else []
        self._last_parts = self._parts()
        # Scripts put files of their own into the folder when this returns, so it is there at once.
        self._writer.save(
            write,
            run=self._run_in(run) if run else None,
            record=self._record if run else None,
            step=step if run else None,
            hidden=False,
            exposure=self._exposure(),
            parts=self._last_parts,
            overlap=late_optimizers(optimizers, with_parameters=False),
            after=after,
            on_done=self._on_done,
        )
        settings.iteration = step + 1
        # A script that names the folder may copy, rename or fill it as soon as this returns.
        may_return = run is not None or self._overlap
        if not (may_return if self._background is None else self._background):
            self._writer.wait()
        return target

    def _save_model(
        self, model: Any, save_directory: PathLike, *positional: Any, **named: Any
    ) -> None:
        def write(place: Path) -> None:
            self._originals["save_model"](model, os.fspath(place), *positional, **named)

        folder = Path(os.path.abspath(save_directory))
        if self._is_saving:  # a hook is writing to the scratch folder
            return write(folder)
        names = model_folder.write_atomically(folder, write, self._accelerator.is_main_process)
        return model_folder.seal_weights(folder, names, self._saver.options)

    def _lacks(self, folder: Path) -> str | None:
        """Accelerate writes these last, and goes on without a random state that it cannot read."""
        count = len(self._accelerator._custom_objects)
        last = [f"custom_checkpoint_{count - 1}.pkl"] if count else []
        for name in ("random_states_0.pkl", *last):
            if not (folder / name).is_file() or not _audit.verify(folder / name):
                return f"a whole {name}"
        return None

    def _check(self, folder: Path) -> None:
        folders.vet(folder, self._lacks, self._saver.options.io)
        folders.refuse_pruned(folder, self._saver.options.io)

    def _choose_named(self, folder: Path) -> Path:
        root = self._automatic_folder()
        run = self._run_in(root) if root else None
        step = run.step_at(folder) if run else None
        chosen = run.resume(self._check, step) if run and step is not None else None
        if chosen is None and folder.is_dir():  # else Accelerate says that it is missing
            if run:
                run.native.mark_if_aside(folder)
            self._check(folder)
        return chosen or folder

    def _choose(self, input_dir: PathLike | None) -> Path:
        if input_dir is not None:
            folder = locate(input_dir)
            return Path(self._saver.decide(lambda: os.fspath(self._choose_named(folder))))
        root = self._automatic_folder()
        if root is None:
            raise UsageError("load_state() needs a folder, as automatic checkpoint naming is off")
        found = self._saver.decide(lambda: os.fspath(self._run_in(root).resume(self._check) or ""))
        if not found:
            raise NotFoundError(f"there is no checkpoint in {root}")
        chosen = Path(found)
        self._has_resumed_latest = True
        settings = self._accelerator.project_configuration
        settings.iteration = max(settings.iteration, int(chosen.name.rpartition(_PREFIX)[2]) + 1)
        return chosen

    def _settle_before_load(self) -> None:
        self._writer.wait_here()
        with contextlib.suppress(Error):  # a checkpoint that an edit has broken counts as damaged
            self._settle_here()

    def _load_state(
        self, input_dir: PathLike | None = None, *positional: Any, **named: Any
    ) -> None:
        self._saver.gather(self._settle_before_load)
        folder = self._choose(input_dir)
        has_pieces = tensor_parallel.holds_pieces(folder)
        with serving(folder, self._saver.options.io), self._as_fsdp(has_pieces):
            self._originals["load_state"](os.fspath(folder), *positional, **named)
        for optimizer in self._accelerator._optimizers:
            match_parameter_layouts(optimizer)

    def _end_training(self) -> None:
        self.wait_for_mirror()
        self._schedule.close()
        self._originals["end_training"]()


def install(
    accelerator: Any,
    *,
    main_process_only: bool = False,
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
) -> Installation:
    """Makes `save_state` and `load_state` of an Accelerator use dscheckpoint.

    Every rank calls it, and then those two. With `main_process_only`, only the main process calls
    `save_state`. By default a save is in the background only with `overlap` or with automatic
    checkpoint naming, since a script may use a folder that it has named as soon as the call
    returns. The other arguments are those of dscheckpoint.transformers.install().
    """
    if not isinstance(accelerator, Accelerator):
        raise UsageError(f"install() needs an Accelerator, not a {type(accelerator).__name__}")
    if "save_state" in vars(accelerator):
        raise UsageError("the save_state of this Accelerator has been replaced already")
    require_methods(Accelerator, accelerate, _RELIED_ON)
    if accelerator.project_configuration.save_on_each_node and accelerator.num_processes > 1:
        raise UsageError("save_on_each_node is not served: all ranks must share one folder")
    if drop is not None and not accelerator.project_configuration.automatic_checkpoint_naming:
        raise UsageError("drop needs automatic_checkpoint_naming, which numbers the steps")
    rule = pruning(drop, keep_whole)
    options = SaveOptions(True, compress, verify, shard_size, parity, io=io)
    advice = "; if only the main process calls save_state(), give install() main_process_only=True"
    saver = Saver(accelerator, options, timeout, advice=advice)
    writer = Saver(accelerator, options, timeout, alone=True) if main_process_only else saver
    place = None if mirror is None else locate_place(mirror)
    return Installation(
        accelerator, saver, writer, background, overlap, preemption, on_done, place, rule
    )
