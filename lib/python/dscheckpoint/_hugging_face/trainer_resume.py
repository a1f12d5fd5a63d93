"""Which of a Trainer's checkpoints a resume takes. Only rank 0 looks."""

import json
import os
from pathlib import Path
from typing import Any

from .._errors import Error, warn
from .._options import IoOptions
from . import folders
from .mirror import Mirror
from .trainer_survey import PREFIX, STATE_NAME, parts
from .user_code import overriders


class Chooser:
    def __init__(self, trainer: Any, mirror: Mirror | None, io: IoOptions | None) -> None:
        self._trainer, self._mirror, self._io = trainer, mirror, io

    def _lacks(self, folder: Path) -> str | None:
        try:
            json.loads((folder / STATE_NAME).read_bytes())
        except (FileNotFoundError, ValueError):
            return f"a whole {STATE_NAME}"
        if (folder / "checkpoint-is-incomplete.txt").exists():
            return "the end of its just-in-time save"
        names = folders.entries(folder)
        # A subclass that loads a part may store it under any name.
        for loader, loaded in parts(self._trainer).items():
            for part in loaded:
                if not part.is_among(names) and not self._is_own_part(loader, folder):
                    return part.description
        return None

    def _is_own_part(self, loader: str, folder: Path) -> bool:
        """In a folder without a manifest, a missing optimizer state may be the only sign that the
        save was cut short, so it always counts."""
        may_be_absent = loader == "_load_from_checkpoint" or folders.is_ours(folder)
        return may_be_absent and bool(overriders(self._trainer, loader))

    def _warn_of_lack(self, folder: Path) -> None:
        if (lacking := self._lacks(folder)) is not None:
            warn(f"{folder} lacks {lacking}")

    def vet(self, folder: Path, lacks: folders.Lacks) -> None:
        if self._mirror:
            self._mirror.vet(Path(os.path.abspath(folder)), lacks)
        else:
            folders.vet(folder, lacks, self._io)

    def vet_named(self, folder: Path) -> None:
        """A folder that the user has named may be meant for its weights alone."""
        self.vet(folder, lambda _: None)
        self._warn_of_lack(folder)

    def newest_whole(self, run: Path) -> tuple[Path | None, list[Path]]:
        """As folders.newest_whole(), with the mirror's checkpoints among them."""
        found = folders.numbered(run, PREFIX)
        if self._mirror is None:
            chosen, passed_over = folders.newest_whole(
                found, lambda each: self.vet(each, self._lacks)
            )
        else:
            chosen, passed_over = self._mirror.newest_whole(found, self._lacks)
        if chosen:
            self._warn_of_lack(chosen)  # one of ours is whole without it, as with save_only_model
            if self._mirror:
                self._fetch_best(chosen)
                self._mirror.send(chosen, None, is_new=False)
        return chosen, passed_over

    def _fetch_best(self, chosen: Path) -> None:
        step = json.loads((chosen / STATE_NAME).read_bytes()).get("best_global_step")
        best = chosen.with_name(f"{PREFIX}{step}")
        if step and not best.exists():
            try:
                self.vet(best, self._lacks)
            except Error as error:
                warn(f"the best checkpoint could not be fetched from the mirror: {error}")
