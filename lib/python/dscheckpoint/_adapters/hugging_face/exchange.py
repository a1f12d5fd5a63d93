"""Small messages between the ranks, through torch.distributed's store.

A collective would pair up with whatever another rank is doing, if that one never makes the call.
"""

import contextlib
import pickle
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch.distributed as distributed

from ..._errors import Error, IncompleteError, StorageError
from ..._ranks.group import Group

_Result = TypeVar("_Result")
_PARTING_SECONDS = 5.0


class Exchange:
    """Every rank makes the same calls. Without a group there is only this one."""

    def __init__(self, group: Group | None, advice: str) -> None:
        self._group, self._advice = group, advice
        self._round = 0
        if group:
            store = distributed.distributed_c10d._get_default_store()
            self._store = distributed.PrefixStore(f"dscheckpoint/{group._job}", store)

    def _wait(self, group: Group, absent: Callable[[], list[int]]) -> None:
        """Raises the failure of any other rank. The heartbeats of one that is still at work start
        the timeout anew."""
        start, beats = time.monotonic(), None
        while ranks := absent():
            if self._store.check([key := f"{self._round}/failure"]):
                failure = pickle.loads(self._store.get(key))
                self._store.add(f"{self._round}/informed", 1)
                raise failure
            waited = time.monotonic() - start
            if waited > group.timeout / 2:
                earlier, beats = beats, self._store.add("beats", 0)
                if earlier is not None and earlier != beats:
                    start = time.monotonic()
                    continue
            if waited > group.timeout:
                raise IncompleteError(
                    f"timed out after {group.timeout:g} s: rank {ranks[0]} did not come. "
                    f"{self._advice}"
                )
            time.sleep(min(0.0005 + waited / 8, 0.2))

    def _share(self, group: Group, value: Any) -> list[Any]:
        """Rank 0 collects the values and hands them out. It goes last, as it may hold the store."""
        store, result = self._store, f"{self._round}/all"
        keys = {rank: f"{self._round}/{rank}" for rank in range(1, group.size)}
        if group.rank != 0:
            store.set(keys[group.rank], pickle.dumps(value))
            self._wait(group, lambda: [] if store.check([result]) else [0])
            values: list[Any] = pickle.loads(store.get(result))
            store.delete_key(keys[group.rank])
            return values
        self._wait(group, lambda: [rank for rank, key in keys.items() if not store.check([key])])
        values = [value, *(pickle.loads(store.get(key)) for key in keys.values())]
        store.set(result, pickle.dumps(values))
        self._wait(group, lambda: [rank for rank, key in keys.items() if store.check([key])])
        store.delete_key(result)
        return values

    def _announce(self, group: Group, error: BaseException) -> None:
        """The failed rank waits only briefly, since the others may be blocked in a collective."""
        if not isinstance(error, Error):
            words = f"on rank {group.rank}: {error!r}"
            error = StorageError(words) if isinstance(error, OSError) else Error(words)
        with contextlib.suppress(RuntimeError):  # the store has gone, and the others see that
            self._store.set(f"{self._round}/failure", pickle.dumps(error))
            informed, deadline = f"{self._round}/informed", time.monotonic() + _PARTING_SECONDS
            self._store.add(informed, 1)
            while self._store.add(informed, 0) < group.size and time.monotonic() < deadline:
                time.sleep(0.005)

    @contextlib.contextmanager
    def _beating(self, group: Group) -> Iterator[None]:
        ended = threading.Event()

        def beat() -> None:
            while not ended.wait(min(group.timeout / 8, 5)):
                self._store.add("beats", 1)

        thread = threading.Thread(target=beat, name="dscheckpoint-beats", daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()

    def gather(self, work: Callable[[], _Result]) -> list[_Result]:
        """The results of all ranks, however long they take. If `work` raises on any rank, this
        does on all."""
        group = self._group
        if group is None:
            return [work()]
        self._round += 1
        try:
            with self._beating(group):
                result = work()
        except BaseException as error:
            self._announce(group, error)
            raise
        return self._share(group, result)

    def decide(self, work: Callable[[], _Result]) -> _Result:
        """Rank 0 does the work, and every rank gets its result."""
        is_leader = self._group is None or self._group.rank == 0
        results: list[Any] = self.gather(work if is_leader else lambda: None)
        decision: _Result = results[0]
        return decision
