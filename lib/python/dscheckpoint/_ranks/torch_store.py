"""torch.distributed's key-value store, through which the ranks of a process group talk."""

import contextlib
import secrets
import sys
import time
from collections.abc import Callable
from typing import Any

from .._errors import IncompleteError, UsageError

_MISSING = b"\xff no such key"
_CHUNK_BYTES = 4 << 20  # TCPStore takes no more than 8 MiB at a time


def has_process_group() -> bool:
    module = sys.modules.get("torch.distributed")
    return bool(module and module.is_available() and module.is_initialized())


def find_process_group(given: Any) -> Any:
    try:
        import torch.distributed as distributed
    except ModuleNotFoundError:
        raise UsageError(
            "call jax.distributed.initialize() first, or give the Group its rank, size and job"
        ) from None
    if not distributed.is_available() or not distributed.is_initialized():
        raise UsageError(
            "call init_process_group() first, or jax.distributed.initialize(), or give the Group "
            "rank, size and job"
        )
    chosen = distributed.group.WORLD if given is None else given
    if not isinstance(chosen, distributed.ProcessGroup):
        raise UsageError(f"{given!r} is not a process group that this rank belongs to")
    return chosen


def is_destroyed(process_group: Any) -> bool:
    import torch.distributed as distributed

    return process_group not in distributed.distributed_c10d._world.pg_map


class TorchStore:
    """The C++ library's KeyValueStore. Its methods raise RuntimeError, as torch's do."""

    def __init__(self, process_group: Any) -> None:
        import torch.distributed as distributed

        self._original = distributed.distributed_c10d._get_process_group_store(process_group)
        own = self._original  # which may be the server, and so has to last
        # A connection of our own does not wait while the job is blocked in the store.
        with contextlib.suppress(AttributeError, RuntimeError):
            own = own.clone()
        self._store = distributed.PrefixStore("dscheckpoint", own)

    def agree_on_job(self, rank: int, size: int, timeout: float) -> str:
        handshake = _Handshake(self._store, size, timeout)
        try:
            return handshake.lead() if rank == 0 else handshake.follow(rank)
        except RuntimeError as error:
            raise IncompleteError(f"the ranks could not meet in torch's store: {error}") from error

    def set(self, key: str, value: bytes) -> None:
        """A long value appears in parts, which is safe as it is announced afterwards."""
        self._store.set(key, value[:_CHUNK_BYTES])
        for start in range(_CHUNK_BYTES, len(value), _CHUNK_BYTES):
            self.append(key, value[start : start + _CHUNK_BYTES])

    def append(self, key: str, value: bytes) -> None:
        self._store.append(key, value)

    def get(self, key: str) -> bytes | None:
        """torch's get() would wait for a key that is removed just after a check()."""
        value: bytes = self._store.compare_set(key, _MISSING, _MISSING)
        return None if value == _MISSING else value

    def remove(self, key: str) -> None:
        self._store.delete_key(key)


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
