"""jax.distributed's key-value store, through which the processes of a JAX job talk."""

import sys
from typing import Any
from urllib.parse import quote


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
