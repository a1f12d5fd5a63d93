"""torch.distributed's key-value store, through which the ranks of a process group talk."""

import contextlib
import sys
from typing import Any

from .._errors import UsageError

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
