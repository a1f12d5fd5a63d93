"""Groups of ranks that save together."""

import contextlib
import datetime
import math
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, SupportsIndex, TypeVar

from .. import _native
from .._errors import Error, UsageError
from .._options import PathLike, whole
from .jax_store import JaxStore, jax_client
from .torch_store import TorchStore, find_process_group, has_process_group, is_destroyed

_Result = TypeVar("_Result")


class Ranks:
    """The processes that make a call together. This base is one process: a group of one."""

    rank = 0
    size = 1
    _native: Any = None

    def _current_store(self) -> TorchStore | JaxStore | None:
        """Where the next call meets; None for the checkpoint's folder. Ask before each call."""
        return None

    @contextlib.contextmanager
    def _calling(self, path: PathLike) -> Iterator[None]:
        """Around a call for `path`. If it fails before the library has it, the others are told."""
        yield

    def _after(self, settle: Callable[[], None], save: Callable[[], _Result]) -> _Result:
        """`settle` raises an earlier save's failure. With other ranks this save is made all the
        same: they notice a failure at different calls, and would go on failing each other's."""
        try:
            settle()
        except Error:
            if self.size > 1:
                save()
            raise
        return save()


ALONE = Ranks()


class Group(Ranks):
    """This process's place among the ranks that save one checkpoint together.

    `Group()` stands for torch.distributed's default process group, or for the one given. Every rank
    must make it. The ranks talk through that group's key-value store, and never run a collective.
    Without a process group it stands for the processes of jax.distributed, in the same way.

    With neither, give `rank`, `size` and `job`: a text that is the same on all ranks and that no
    other group or earlier launch has used. They then talk through the checkpoint's folder.

    A rank that has not come, or has given no sign of life, for `timeout` seconds is named in an
    IncompleteError. One that is only slow gives signs of life.
    """

    def __init__(
        self,
        process_group: Any = None,
        *,
        timeout: float | datetime.timedelta = 600.0,
        rank: SupportsIndex | None = None,
        size: SupportsIndex | None = None,
        job: str | None = None,
    ) -> None:
        self.timeout = _seconds(timeout)
        self._store: TorchStore | JaxStore | None = None
        is_found = rank is None and size is None and job is None
        if is_found and process_group is None and jax_client() and not has_process_group():
            rank, size = sys.modules["jax"].process_index(), sys.modules["jax"].process_count()
            self._store = JaxStore()
            job = self._store.agree_on_job(rank, self.timeout)
        elif is_found:
            process_group = find_process_group(process_group)
            rank, size = process_group.rank(), process_group.size()
            self._store = TorchStore(process_group)
            job = self._store.agree_on_job(rank, size, self.timeout)
        elif rank is None or size is None or not isinstance(job, str) or process_group is not None:
            raise UsageError("give a Group either a process group, or all of rank, size and job")
        self.rank = whole("rank", rank, bits=32)
        self.size = whole("size", size, least=1, bits=32)
        self._job = job
        self._schedule_count = 0
        self._native = _native.Group(
            self.rank, self.size, ascii(job)[1:-1], math.ceil(self.timeout * 1e3)
        )
        if self._store:
            self._native.set_store(self._store)
        if isinstance(self._store, TorchStore):
            # Holding the store would keep its server's port from the next process group.
            own = weakref.ref(self)

            def on_destroyed(_: object) -> None:
                if group := own():
                    group._drop_store()

            self._process_group = weakref.ref(process_group, on_destroyed)

    def _drop_store(self) -> None:
        self._store = None
        self._native.set_store(None)

    def _current_store(self) -> TorchStore | JaxStore | None:
        store = self._store
        if store and (
            store.is_gone() if isinstance(store, JaxStore) else is_destroyed(self._process_group())
        ):
            self._drop_store()
        return self._store

    def __repr__(self) -> str:
        return f"Group(rank={self.rank}, size={self.size})"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Group belongs to one process, and cannot be copied or pickled")

    def withdraw(self, path: PathLike, error: BaseException) -> None:
        """Stands in for a save that this rank cannot make, so that the others raise at once."""
        self._current_store()
        self._native.withdraw(path, *fault_of(error))

    @contextlib.contextmanager
    def _calling(self, path: PathLike) -> Iterator[None]:
        self._current_store()
        count = self._native.call_count(path)
        try:
            yield
        except BaseException as error:
            if self._native.call_count(path) == count:
                self.withdraw(path, error)
            raise


def fault_of(error: BaseException) -> tuple[str, str]:
    """The kind and the words that the other ranks are given."""
    kind, words = (error.kind, str(error)) if isinstance(error, Error) else ("", repr(error))
    return kind or "interrupted", words.encode(errors="backslashreplace").decode()


def checked_group(group: Group | None) -> Group | None:
    if group is not None and not isinstance(group, Group):
        raise UsageError(f"group is a {type(group).__name__}; give dscheckpoint.Group(that)")
    return group


def ranks_of(group: Group | None) -> Ranks:
    return checked_group(group) or ALONE


def _seconds(timeout: float | datetime.timedelta) -> float:
    seconds = timeout.total_seconds() if isinstance(timeout, datetime.timedelta) else timeout
    if not isinstance(seconds, int | float) or not 0 < seconds <= 365 * 24 * 3600:
        raise UsageError(f"timeout is {timeout!r}, and must be seconds, up to a year's")
    return float(seconds)
