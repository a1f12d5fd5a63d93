"""A checkpoint manager for torchtitan, whose steps are a run of a dscheckpoint Manager."""

import dataclasses
import sys
from typing import Any, Literal

import torch
from torchtitan.components.checkpointer import dcp as stock
from torchtitan.tools import filesystem

from . import _native
from ._adapters.owners import written_once
from ._converting import convert
from ._errors import IncompleteError, UsageError, warn
from ._loading.reader import Reader
from ._options import Compress, IoOptions, Share, Size
from ._ranks.group import Group, ranks_of
from ._ranks.torch_store import has_process_group
from ._runs.manager import Manager
from ._saving.background import PendingSave
from ._saving.completion import logger
from .dcp._load import load_own_part

__all__ = ["CheckpointManager"]

# This key of a step's metadata says what the step holds. `convert --native` looks for it too.
_CONTENT = "torchtitan"
_MODEL_ONLY, _TRAINING_STATE = "model", "training"
_ALL = 2**31


class CheckpointManager(stock.CheckpointManager):  # type: ignore[misc]
    """Select it with `config.checkpointer = CheckpointManager.Config(...)`."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(stock.CheckpointManager.Config):  # type: ignore[misc]
        """torchtitan's own options, and those of a dscheckpoint Manager and Group."""

        async_mode: Literal["disabled", "async", "async_with_pinned_mem"] = "async"
        mirror: str | None = None
        mirror_keep_last: int | None = None
        preemption: bool = False
        drop: str | list[str] | None = None
        keep_whole: int | None = None
        compress: Compress = "auto"
        verify: bool = False
        shard_size: Size = "4G"
        parity: Share = 0
        io: IoOptions | None = None
        timeout: float = 600.0

    def __init__(self, config: Config, **parts: Any) -> None:
        self._run: Manager | None = None
        self._pending: PendingSave | None = None
        self._config = config
        # With these two settings, torchtitan makes no process group and no thread that deletes.
        idle: dict[str, Any] = {"async_mode": "disabled", "keep_latest_k": 0}
        super().__init__(dataclasses.replace(config, **idle), **parts)
        group = Group(timeout=config.timeout) if has_process_group() else None
        self._ranks = ranks_of(group)
        self._run = Manager(
            self.folder,
            config.keep_latest_k or None,
            keep_best=_ALL if config.keep_latest_k and self.purge_exempt else 0,
            preemption=config.preemption and not config.load_only,
            compress=config.compress,
            verify=config.verify,
            shard_size=config.shard_size,
            parity=config.parity,
            group=group,
            io=config.io,
            mirror=config.mirror,
            mirror_keep_last=config.mirror_keep_last,
            drop=config.drop,
            keep_whole=config.keep_whole,
        )

    @property
    def run(self) -> Manager:
        """For `steps()`, `path_of()`, `wait()` and `mirrored_step()`."""
        if self._run is None:
            raise UsageError("the checkpoint manager is closed")
        return self._run

    def _decide(self, work: Any) -> Any:
        return self._ranks._gather(self.run.root, lambda: None, lambda _: work())

    def load(self, step: int = -1) -> bool:
        """Resumes from the run. If that has no such step, torchtitan's own rules choose among the
        DCP folders and the initial checkpoint."""
        attempts = 0

        def load_step(native: _native.Reader) -> None:
            nonlocal attempts
            attempts += 1
            self._load_step(Reader._of(native), has_failed_before=attempts > 1)

        try:
            found = self.run._resume(None if step == -1 else step, load_step)
        except IncompleteError as error:
            lacks_step = not attempts and step != -1 and error.faults[0].operation == "resume"
            if not lacks_step:
                raise
            found = None
        if found is None:
            return bool(super().load(step))
        if step == -1 and not filesystem.is_remote(self.folder):
            theirs = self._find_load_step() if self._ranks.rank == 0 else -1
            if theirs > found:
                warn(
                    f"resumed step {found}, although torchtitan's own manager has saved step "
                    f"{theirs} in {self.folder}; to resume that one, set load_step={theirs}"
                )
        return True

    def _load_step(self, reader: Reader, has_failed_before: bool) -> None:
        has_only_model = reader.metadata.get(_CONTENT) == _MODEL_ONLY
        states = self._states_to_load(False)
        if has_only_model and len(states) > 1:
            if reader.metadata["step"] != "0":
                raise UsageError(
                    f"step {reader.metadata['step']} of {self.folder} holds only the model, as "
                    "last_save_model_only was set. To train on, name an earlier step in load_step, "
                    "or give this one as the initial_load_path of another folder"
                )
            if has_failed_before:
                raise UsageError(
                    f"only the seed checkpoint of {self.folder} is intact, and a damaged step has "
                    "filled the optimizer's state in part. To start over, set load_step=0"
                )
            states = self._states_to_load(True)
        self._fill(states, reader)
        if stock.EMA in self.states and stock.EMA not in states:
            self.states[stock.EMA].load_state_dict({})  # which starts it from the weights

    def _fill(self, states: dict[str, Any], reader: Reader) -> None:
        with torch.no_grad():
            state = self._flattened_model_states_sd(states)
            load_own_part(state, reader)
            states[stock.MODEL].load_state_dict(state)

    def _load_checkpoint(
        self, states: dict[str, Any], checkpoint_id: str, *, from_hf: bool, from_quantized: bool
    ) -> None:
        if from_hf:
            super()._load_checkpoint(
                states, checkpoint_id, from_hf=True, from_quantized=from_quantized
            )
        else:  # unlike torch, the Reader checks the CRCs in a DCP folder
            self._ranks._gather(
                self.run.root, lambda: self._fill(states, Reader(checkpoint_id, self._config.io))
            )

    def _state(self, only_model: bool = False) -> dict[str, Any]:
        """It has the layout of torchtitan's own checkpoints, with the weights at the top."""

        def collect() -> dict[str, Any]:
            if not only_model:
                return {name: _state_of(each) for name, each in self.states.items()}
            weights = {
                name: each.to(self.export_dtype) if _is_floating(each) else each
                for name, each in self.states[stock.MODEL].state_dict().items()
            }
            return {
                stock.MODEL: self.sd_adapter.to_hf(weights) if self.last_save_in_hf else weights
            }

        state = written_once(collect, self._ranks, self.run.root)
        return dict(state.pop(stock.MODEL)) | state

    def _save(self, curr_step: int, last_step: bool = False) -> bool:
        only_model = last_step and self.last_save_model_only
        options: dict[str, Any] = {
            "metric": curr_step if self._is_purge_exempt(curr_step) else None,
            "metadata": {
                _CONTENT: _MODEL_ONLY if only_model else _TRAINING_STATE,
                "step": str(curr_step),
            },
        }
        if self._config.preemption and not self.load_only and not last_step:
            self.run.maybe_save(curr_step, self._state, **options)
        if not self._should_save(curr_step, last_step):
            return False
        logger.info("saving step %d in %s", curr_step, self.folder)
        state = self._state(only_model)
        if last_step or self._config.async_mode == "disabled":
            self.run.save(curr_step, state, **options)
        else:
            overlaps = self._config.async_mode == "async_with_pinned_mem"
            optimizers = list(self.states[stock.OPTIMIZER]) if overlaps else None
            self._pending = self.run.save_async(curr_step, state, overlap=optimizers, **options)
        if only_model and self.last_save_in_hf:
            self._decide(lambda: self._export(curr_step))
        return True

    def _export(self, step: int) -> None:
        weights = filesystem.join(self._create_checkpoint_id(step), "model.safetensors")
        convert(self.run.path_of(step), weights, True, max_file_size="5G", io=self._config.io)

    def _maybe_wait_for_staging(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.fence()

    def maybe_wait_for_saving(self) -> None:
        if self._run:
            self._run.wait()

    def close(self) -> None:
        """torchtitan also calls this while it handles an exception, which then reaches the other
        ranks at once."""
        run, self._run, self._pending = self._run, None, None
        if run:
            run._close(sys.exc_info()[1])

    def __del__(self) -> None:
        """torchtitan's would close the manager, and so wait for other ranks inside the garbage
        collector. The interpreter waits for background saves at its exit."""


def _is_floating(value: Any) -> bool:
    return torch.is_tensor(value) and bool(value.is_floating_point())


def _state_of(value: Any) -> Any:
    return value.state_dict() if hasattr(value, "state_dict") else value
