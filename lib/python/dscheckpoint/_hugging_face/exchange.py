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

from .._errors import Error, IncompleteError
from .._group import Group

_Result = TypeVar("_Result")


class Exchange:
    """Every rank makes the same calls. Without a group there is only this one."""

    def __init__(self, group: Group | None, advice: str) -> None:
        self._group, self._advice = group, advice
        self._round = 0
        if group:
            store = distributed.distributed_c10d._get_default_store()
            self._store = distributed.PrefixStore(f"dscheckpoint/{group._job}", store)

    def _wait(self, group: Group, absent: Callable[[], list[int]]) -> None:
        start, beats = time.monotonic(), None
        while ranks := absent():
            waited = time.monotonic() - start
            if waited > group.timeout / 2 and group.rank != 0:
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
        self._round += 1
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

    def gather(self, work: Callable[[], _Result]) -> list[_Result]:
        """The results of all ranks. If `work` raises on any, this does on all."""
        if self._group is None:
            return [work()]
        outcome: tuple[Any, Any]
        try:
            outcome = work(), None
        except (Error, OSError, ValueError) as error:
            outcome = None, error
        outcomes = self._share(self._group, outcome)
        for _, failure in (outcome, *outcomes):
            if failure is not None:
                raise failure
        return [result for result, _ in outcomes]

    @contextlib.contextmanager
    def _beating(self, group: Group) -> Iterator[None]:
        """Signs of life, which start the other ranks' timeout anew."""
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

    def decide(self, work: Callable[[], _Result]) -> _Result:
        """Rank 0 does it for all, however long it takes."""
        group = self._group
        if group is None:
            return work()

        def lead() -> _Result:
            with self._beating(group):
                return work()

        results: list[Any] = self.gather(lead if group.rank == 0 else lambda: None)
        decision: _Result = results[0]
        return decision
