"""Which of a Trainer's checkpoints a resume takes. Only rank 0 looks."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from transformers.trainer import FSDP_MODEL_NAME, TRAINING_ARGS_NAME

from ... import _api, _audit, _native
from ..._callbacks import Callbacks
from ..._errors import DamagedError, Error, IncompleteError, NotFoundError, from_faults, warn
from ..._options import IoOptions
from ..._paths import locate_place
from . import folders
from .run import Run
from .trainer_survey import STATE_NAME, parts
from .user_code import overriders


class Chooser:
    def __init__(self, trainer: Any, run: Run, io: IoOptions | None) -> None:
        self._trainer, self._run, self._io = trainer, run, io

    def _lacks(self, folder: Path, *, only_model: bool | None = None) -> str | None:
        """What Trainer would look for in `folder` and not find. Transformers has no function that
        tells this: its get_last_checkpoint() takes any folder with a checkpoint's name."""
        try:
            json.loads((folder / STATE_NAME).read_bytes())
        except (FileNotFoundError, ValueError):
            return f"a whole {STATE_NAME}"
        if (folder / "checkpoint-is-incomplete.txt").exists():
            return "the end of its just-in-time save"
        names = folders.entries(folder)
        if not self._trainer.is_fsdp_enabled and any(
            name.startswith(FSDP_MODEL_NAME) for name in names
        ):
            return None  # it may be whole, and Trainer refuses it with the reason
        # A subclass that loads a part may store it under any name.
        for loader, loaded in parts(self._trainer, only_model=only_model).items():
            for part in loaded:
                if not part.is_among(names) and not self._is_own_part(loader, folder):
                    return part.description
        return None

    def _shows_torn_save(self, folder: Path) -> str | None:
        """Whether a checkpoint should have an optimizer's state depends on the arguments that it
        was saved with. If it holds those, verify() has judged it by them."""
        has_arguments = (folder / TRAINING_ARGS_NAME).exists()
        return self._lacks(folder, only_model=True if has_arguments else None)

    def _is_own_part(self, loader: str, folder: Path) -> bool:
        """In a folder without a manifest, a missing optimizer state may be the only sign that the
        save was cut short, so it always counts."""
        may_be_absent = loader == "_load_from_checkpoint" or folders.is_ours(folder)
        return may_be_absent and bool(overriders(self._trainer, loader))

    def _warn_of_lack(self, folder: Path) -> None:
        if (lacking := self._lacks(folder)) is not None:
            warn(f"{folder} lacks {lacking}")

    def _check_weights(self, folder: Path) -> None:
        """A folder that the user has named may be meant for its weights alone."""
        has_weights = self._lacks(folder, only_model=True) is None
        folders.vet(folder, lambda _: None, self._io, may_lack_files=has_weights)

    def _check_named(self, folder: Path) -> None:
        self._check_weights(folder)
        folders.refuse_pruned(folder, self._io)

    def _check_whole(self, folder: Path) -> None:
        folders.vet(folder, self._shows_torn_save, self._io)
        folders.refuse_pruned(folder, self._io)

    def check_best(self, folder: Path) -> None:
        self._run.check_or_fetch(Path(os.path.abspath(folder)), self._check_best)

    def _check_best(self, folder: Path) -> None:
        """Trainer would only log that it finds no weights, and go on with the last ones."""
        self._check_weights(folder)
        if self._lacks(folder, only_model=True) is not None:
            folders.refuse_pruned(folder, self._io)

    def latest(self) -> Path | None:
        chosen = self._run.resume(self._check_whole)
        if chosen:
            self._follow_up(chosen)
        return chosen

    def _latest_in(self, root: Path | str) -> Path | str:
        """Chooses a step of a run that the user has named, by the rules of any other resume."""

        def check(step: Path | str) -> None:
            if isinstance(step, Path):
                self._check_whole(step)
            elif not (report := _audit.verify(step, io=self._io)):
                raise from_faults(report.faults)

        with Callbacks(DamagedError, IncompleteError) as callbacks:
            found = _native.find_latest(root, callbacks.checking(check))
        if found is None:
            raise NotFoundError(f"there is no whole checkpoint in {root}")
        return found

    def named(self, wanted: Any, cleanup: contextlib.ExitStack) -> str:
        """The folder to give Trainer for a path or a URL. A download lasts until `cleanup` ends."""
        place = locate_place(wanted)
        if (isinstance(place, str) or place.is_dir()) and _native.list_run(place):
            wanted = place = self._latest_in(place)
        parent, name = os.path.split(os.fspath(place).rstrip("/"))
        from_mirror = self._run.mirror is not None and parent == os.fspath(self._run.mirror)
        if from_mirror or isinstance(place, Path):
            step = self._run.step_at(self._run.root / name if from_mirror else Path(place))
            if step is not None and (
                chosen := self._run.resume(self._check_named, step, from_mirror=from_mirror)
            ):
                self._follow_up(chosen)
                return os.fsdecode(wanted if chosen == place else chosen)
        if isinstance(place, str):
            workspace = cleanup.enter_context(contextlib.closing(folders.Workspace(self._run.root)))
            wanted = workspace.path / "download"
            _api.copy(place, wanted, io=self._io)
        if os.path.isdir(wanted):  # else Trainer says that it is missing
            self._run.native.mark_if_aside(os.path.abspath(wanted))
            self._check_named(Path(wanted))
            self._warn_of_lack(Path(wanted))
        return os.fsdecode(wanted)

    def _follow_up(self, chosen: Path) -> None:
        self._warn_of_lack(chosen)  # one of ours is whole without it, as with save_only_model
        if not (chosen / STATE_NAME).exists():
            return
        step = json.loads((chosen / STATE_NAME).read_bytes()).get("best_global_step")
        if not step:
            return
        is_missing = self._run.mirror is not None and not self._run.path_of(step).exists()
        if is_missing or self._run.native.is_superseded(step):
            try:
                self.check_best(self._run.path_of(step))
            except Error as error:
                warn(f"the best checkpoint could not be brought back: {error}")
