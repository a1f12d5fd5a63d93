"""Groups of ranks that save together."""

import contextlib
import datetime
import itertools
import json
import math
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, SupportsIndex, TypeVar

from .. import _native
from .._callbacks import Callbacks, fault_of
from .._errors import Error, UsageError
from .._options import PathLike, whole
from .jax_store import JaxStore, jax_client
from .torch_store import TorchStore, find_process_group, has_process_group, is_destroyed

_Result = TypeVar("_Result")

# The library's checkpoint::Topic. Each topic's calls are counted apart from the others'.
_SAVES, _EXCHANGES, _FIRST_FREE_TOPIC = 0, 1, 3


class Ranks:
    """The processes that make a call together. This base is one process: a group of one."""

    rank = 0
    size = 1
    _native: Any = None

    def _current_store(self) -> TorchStore | JaxStore | None:
        """Returns the store in which the next call meets, or None for the checkpoint's folder.
        Call it before each call, since it also drops the store of a destroyed process group."""
        return None

    @contextlib.contextmanager
    def _calling(self, path: PathLike) -> Iterator[None]:
        """Wraps a call for `path`. If the block fails before the library has counted that call,
        this rank withdraws from it, so that the other ranks raise at once."""
        yield

    def _gather(
        self,
        place: PathLike,
        work: Callable[[], Any],
        combine: Callable[[list[Any]], Any] = list,
        *,
        topic: int = _EXCHANGES,
        advice: str = "",
    ) -> Any:
        """Runs `work` on every rank, and then `combine` on rank 0 with the results in rank order.
        Every rank returns what `combine` returned, or raises if either function did on any rank.

        The results travel as JSON, and never by a collective, which would pair up with whatever
        else another rank is doing. A group without a key-value store meets in `place`.
        """
        return combine([work()])

    def _after(self, settle: Callable[[], None], save: Callable[[], _Result]) -> _Result:
        """Calls `settle`, which raises an earlier save's failure, and then `save`. A group saves
        even if `settle` raises: its ranks notice a failure at different calls, and would otherwise
        keep failing each other's saves."""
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
        if rank is None and size is None and job is None:
            if process_group is None and jax_client() and not has_process_group():
                rank, size = sys.modules["jax"].process_index(), sys.modules["jax"].process_count()
                self._store = JaxStore()
            else:
                process_group = find_process_group(process_group)
                rank, size = process_group.rank(), process_group.size()
                self._store = TorchStore(process_group)
        elif rank is None or size is None or not isinstance(job, str) or process_group is not None:
            raise UsageError("give a Group either a process group, or all of rank, size and job")
        self.rank = whole("rank", rank, bits=32)
        self.size = whole("size", size, least=1, bits=32)
        self._free_topics = itertools.count(_FIRST_FREE_TOPIC)
        self._native = _native.Group(
            self.rank, self.size, self._store or ascii(job)[1:-1], math.ceil(self.timeout * 1e3)
        )
        if isinstance(self._store, TorchStore):
            # Holding the store would keep its server's port from the next process group.
            own = weakref.ref(self)

            def on_destroyed(_: object) -> None:
                if group := own():
                    group._drop_store()

            self._process_group = weakref.ref(process_group, on_destroyed)

    def _borrow_default_store(self) -> None:
        """Makes a group with a job name talk through the default process group's store, for the
        length of one save."""
        self._native.set_store(TorchStore(find_process_group(None)))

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
        self._withdraw(path, _SAVES, error)

    def _withdraw_from_gather(self, place: PathLike, error: BaseException) -> None:
        self._withdraw(place, _EXCHANGES, error)

    def _withdraw(self, place: PathLike, topic: int, error: BaseException) -> None:
        self._current_store()
        self._native.withdraw(place, topic, fault_of(error))

    def _gather(
        self,
        place: PathLike,
        work: Callable[[], Any],
        combine: Callable[[list[Any]], Any] = list,
        *,
        topic: int = _EXCHANGES,
        advice: str = "",
    ) -> Any:
        self._current_store()
        with Callbacks() as callbacks:
            outcome = self._native.exchange(
                place,
                topic,
                lambda: callbacks.run(lambda: json.dumps(work())),
                lambda all_: callbacks.run(lambda: json.dumps(combine([*map(json.loads, all_)]))),
                f"Every rank must make the same calls{advice}",
            )
        return json.loads(outcome)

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
