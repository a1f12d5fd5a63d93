"""jax.distributed's key-value store, through which the processes of a JAX job talk."""

import itertools
import secrets
import sys
import time
from typing import Any
from urllib.parse import quote

from .._errors import IncompleteError

_group_numbers = itertools.count()


def jax_client() -> Any:
    """None unless jax.distributed is running. JAX has no public name for it."""
    module = sys.modules.get("jax._src.distributed")
    return module and module.global_state.client


class JaxStore:
    """The C++ library's KeyValueStore. JAX's cannot append, so a value is a folder of numbered
    parts. Its methods raise RuntimeError, as JAX's do."""

    def __init__(self) -> None:
        self._client = jax_client()

    def is_gone(self) -> bool:
        return jax_client() is not self._client

    def agree_on_job(self, rank: int, timeout: float) -> str:
        """The store ends with the job, and all processes make their Groups in the same order."""
        key = f"job-{next(_group_numbers)}"
        deadline = time.monotonic() + timeout
        try:
            if rank == 0:
                self.set(key, secrets.token_hex(16).encode())
            while (job := self.get(key)) is None:
                if time.monotonic() > deadline:
                    raise IncompleteError(
                        f"timed out after {timeout:g} s: rank 0 did not come. Every process must "
                        "make the Group"
                    )
                time.sleep(0.02)
        except RuntimeError as error:
            raise IncompleteError(f"the ranks could not meet in JAX's store: {error}") from error
        return job.decode()

    @staticmethod
    def _folder(key: str) -> str:
        return f"dscheckpoint/{quote(key, safe='')}/"

    def _parts(self, key: str) -> dict[int, bytes]:
        found = self._client.key_value_dir_get_bytes(self._folder(key))
        return {int(name.rpartition("/")[2]): part for name, part in found}

    def set(self, key: str, value: bytes) -> None:
        self._client.key_value_set_bytes(f"{self._folder(key)}0", value, True)

    def append(self, key: str, value: bytes) -> None:
        while True:
            number = max(self._parts(key), default=-1) + 1
            try:
                self._client.key_value_set_bytes(f"{self._folder(key)}{number}", value, False)
                return
            except RuntimeError as error:
                if "ALREADY_EXISTS" not in str(error):  # else another process took that number
                    raise

    def get(self, key: str) -> bytes | None:
        parts = self._parts(key)
        return b"".join(parts[number] for number in sorted(parts)) if parts else None

    def remove(self, key: str) -> None:
        self._client.key_value_delete(self._folder(key))
