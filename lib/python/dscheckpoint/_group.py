"""Groups of ranks that save together."""

import contextlib
import datetime
import math
import secrets
import time
from collections.abc import Callable, Iterator
from typing import Any, SupportsIndex, TypeVar

from . import _native
from ._errors import Error, IncompleteError, UsageError
from ._options import PathLike, whole

_Result = TypeVar("_Result")


class Ranks:
    """The processes that make a call together. This base is one process: a group of one."""

    rank = 0
    size = 1
    _native: Any = None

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
    must make it. The ranks meet once in the group's store, and never run a collective.

    Without torch, give `rank`, `size` and `job`: a text that is the same on all ranks and that no
    other group or earlier launch has used. Nothing is then exchanged.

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
        if rank is None and size is None and job is None:
            rank, size, job = _from_torch(process_group, self.timeout)
        elif rank is None or size is None or not isinstance(job, str) or process_group is not None:
            raise UsageError("give a Group either a process group, or all of rank, size and job")
        self.rank = whole("rank", rank, bits=32)
        self.size = whole("size", size, least=1, bits=32)
        self._job = job
        self._schedule_count = 0
        self._native = _native.Group(
            self.rank, self.size, ascii(job)[1:-1], math.ceil(self.timeout * 1e3)
        )

    def __repr__(self) -> str:
        return f"Group(rank={self.rank}, size={self.size})"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Group belongs to one process, and cannot be copied or pickled")

    def withdraw(self, path: PathLike, error: BaseException) -> None:
        """Stands in for a save that this rank cannot make, so that the others raise at once."""
        self._native.withdraw(path, *fault_of(error))

    @contextlib.contextmanager
    def _calling(self, path: PathLike) -> Iterator[None]:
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


def _from_torch(process_group: Any, timeout: float) -> tuple[int, int, str]:
    try:
        import torch.distributed as distributed
    except ModuleNotFoundError:
        raise UsageError("torch is not installed; give the Group its rank, size and job") from None
    if not distributed.is_available() or not distributed.is_initialized():
        raise UsageError("call init_process_group() first, or give the Group rank, size and job")
    chosen = distributed.group.WORLD if process_group is None else process_group
    if not isinstance(chosen, distributed.ProcessGroup):
        raise UsageError(f"{process_group!r} is not a process group that this rank belongs to")
    rank, size = distributed.get_rank(chosen), distributed.get_world_size(chosen)
    store = distributed.distributed_c10d._get_process_group_store(chosen)
    handshake = _Handshake(distributed.PrefixStore("dscheckpoint", store), size, timeout)
    try:
        return rank, size, handshake.lead() if rank == 0 else handshake.follow(rank)
    except RuntimeError as error:
        raise IncompleteError(f"the ranks could not meet in torch's store: {error}") from error


class _Handshake:
    """Agrees on a new job name. A store may outlive a restart of the job, so each side accepts
    only an answer that repeats a random number of its own."""

    def __init__(self, store: Any, size: int, timeout: float) -> None:
        self._store = store
        self._size = size
        self._timeout = timeout

    def lead(self) -> str:
        job = secrets.token_hex(16)
        self._store.set("job", job)
        keys = [f"{job}/{rank}" for rank in range(1, self._size)]
        self._wait(lambda: self._store.check(keys) if keys else True, lambda: self._absent(job))
        self._store.set("job", "none")
        for key in keys:
            self._store.set(self._store.get(key).decode(), job)
            self._store.delete_key(key)
        return job

    def follow(self, rank: int) -> str:
        own = secrets.token_hex(16)
        answered = "none"

        def is_answered() -> bool:
            nonlocal answered
            job = self._store.get("job").decode() if self._store.check(["job"]) else "none"
            if job not in (answered, "none"):
                self._store.set(f"{job}/{rank}", own)
                answered = job
            return bool(self._store.check([own]))

        self._wait(is_answered, lambda: [0] if answered == "none" else self._absent(answered))
        job: str = self._store.get(own).decode()
        self._store.delete_key(own)
        return job

    def _absent(self, job: str) -> list[int]:
        others = range(1, self._size)
        return [rank for rank in others if not self._store.check([f"{job}/{rank}"])] or [0]

    def _wait(self, done: Callable[[], bool], absent: Callable[[], list[int]]) -> None:
        start = time.monotonic()
        while not done():
            waited = time.monotonic() - start
            if waited > self._timeout:
                ranks = absent()
                names = ", ".join(map(str, ranks[:16])) + (" and more" if ranks[16:] else "")
                raise IncompleteError(
                    f"timed out after {self._timeout:g} s: rank{'s' if ranks[1:] else ''} {names} "
                    "did not come. Every rank must make the Group"
                )
            time.sleep(min(0.001 + waited / 8, 0.5))
