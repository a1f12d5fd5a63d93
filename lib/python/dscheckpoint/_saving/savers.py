"""The process's background savers: the one behind save_async(), and those that adapters borrow."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .. import _native
from .._options import PathLike, SaveOptions
from .._paths import checked_path, locate_place
from .._ranks.group import Group, ranks_of
from .._state.encode import Encoded
from .._state.files import Files, list_files
from .background import PendingSave, Queue
from .completion import OnDone, OnFailure, Stopwatch, in_callback


def _identity(path: PathLike) -> Path:
    """Returns a path that is the same for all spellings of one place."""
    place = locate_place(path)
    return Path(place if isinstance(place, str) else os.path.realpath(place))


class Saver:
    """A queue of background saves with its staging memory. A forked child gets new savers."""

    def __init__(self, staging_bytes: int) -> None:
        self.staging_bytes = staging_bytes
        self.native = _native.BackgroundSaver(staging_bytes)
        self.queue = Queue(self.native)

    def writes_to(self, path: PathLike) -> bool:
        places = self.queue.places()
        return bool(places) and any(map(_identity(path).is_relative_to, map(_identity, places)))

    def save(
        self,
        state: object,
        path: PathLike,
        *,
        overlap: Any = None,
        on_done: OnDone | None = None,
        on_failure: OnFailure | None = None,
        metadata: Mapping[str, str] | None = None,
        files: Files | None = None,
        sealed: Files | None = None,
        group: Group | None = None,
        record: _native.RunRecord | None = None,
        final_path: PathLike | None = None,
        **options: Any,
    ) -> PendingSave:
        """Does save_async(). `options` are the fields of SaveOptions. If `on_done` renames the
        checkpoint, `final_path` is its new path, and a call for that path waits for the save."""
        place, ranks = locate_place(path), ranks_of(group)
        stopwatch = Stopwatch(final_path or place)
        with ranks._calling(place):
            native = SaveOptions(**options).native(ranks._native)
            native.run = record
            encoded = Encoded(state, metadata, ranks, list_files(files, sealed, ranks.rank))
            wait_for_saves_to(place, other_than=self)
            return self.queue.start(
                encoded,
                overlap,
                lambda late: self.native.save(encoded.contents, place, native, late),
                ranks,
                stopwatch,
                on_done,
                on_failure,
            )


default = Saver(0)
_borrowed: dict[object, Saver] = {}  # by borrower
_spare: list[Saver] = []


def borrow(borrower: object) -> Saver:
    """Returns the borrower's own saver, so that no unrelated call raises its saves' failures."""
    if borrower not in _borrowed:
        try:
            _borrowed[borrower] = _spare.pop()
        except IndexError:
            _borrowed[borrower] = Saver(default.staging_bytes)
    return _borrowed[borrower]


def give_back(borrower: object) -> None:
    """Lets the next borrower reuse the staging memory. Call it when the borrower's saves have
    succeeded or their failures have been raised."""
    if saver := _borrowed.pop(borrower, None):
        saver.queue.forget_failure()
        _spare.append(saver)


def wait_for_saves_to(path: PathLike, other_than: Saver | None = None) -> None:
    for saver in (default, *_borrowed.values()):
        if saver is not other_than and saver.writes_to(path):
            saver.queue.wait()


def wait_for_all() -> None:
    with contextlib.ExitStack() as waits:  # each failure is raised, or is another's context
        for saver in (*_spare, *_borrowed.values(), default):
            waits.callback(saver.queue.wait)


def settle(path: PathLike) -> None:
    """Call it before a read. Waits for a background save to `path`, and raises any failure of
    save_async() that nobody has seen."""
    path = checked_path(path)
    if not in_callback():  # the callback's own save has ended, and others cannot be waited for
        wait_for_saves_to(path)
        default.queue.check()


def start_afresh(staging_bytes: int) -> None:
    global default
    default = Saver(staging_bytes)
    _borrowed.clear()
    _spare.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: start_afresh(default.staging_bytes))
