"""gs:// and az://: the Python half of the Bucket driver for obstore.

The library's threads call request(). The other half, native/obstore.cpp, repeats and cancels the
requests, so the commit protocol is the same as for S3.
"""

import functools
import importlib.util
import os
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any
from urllib.parse import quote, unquote

# The count, and in seconds the first pause, the longest pause and the time limit.
_Retries = tuple[int, float, float, float]

_PARTS_IN_FLIGHT = 6
_user_process: int | None = None  # the process in which obstore's threads were started


def is_available() -> bool:
    return importlib.util.find_spec("obstore") is not None


def _age_of(meta: Mapping[str, Any]) -> int:
    return int(time.time() - meta["last_modified"].timestamp())


class _Bucket:
    """One bucket of Google Cloud Storage, or one container of Azure."""

    def __init__(self, scheme: str, name: str, retries: _Retries, variables: Any) -> None:
        """`variables` only keeps a cached bucket from outlasting the settings that it has read."""
        stores = importlib.import_module("obstore.store")
        self._has_generations = scheme == "gs"
        prefix, kind = (
            ("GOOGLE", stores.GCSStore) if scheme == "gs" else ("AZURE", stores.AzureStore)
        )
        # obstore allows a whole request 30 s. It takes `config` on top of the user's variables,
        # where `client_options` would replace them.
        timeout = {} if f"{prefix}_TIMEOUT" in os.environ else {"timeout": "300s"}
        first, longest, limit = (timedelta(seconds=each) for each in retries[1:])
        # A pause is drawn at random, up to `base` times the one before. With 2 they stay short.
        backoff = {"init_backoff": first, "max_backoff": longest, "base": 8}
        policy = {"max_retries": retries[0], "backoff": backoff, "retry_timeout": limit}
        self._store = kind(name, config=timeout, retry_config=policy)

    def _etag_of(self, meta: Mapping[str, Any]) -> str:
        """Google's conditional write goes by the generation, so that travels in the ETag."""
        generation = meta["version"] if self._has_generations else ""
        return f'"{quote(meta["e_tag"])};{quote(generation)}"'

    @staticmethod
    def _version_in(etag: str) -> dict[str, str]:
        own, _, generation = etag.strip('"').partition(";")
        return {"e_tag": unquote(own), "version": unquote(generation) or "1"}

    def head(self, key: str, most_bytes: int) -> tuple[int, str, int, bytes]:
        try:
            result = self._store.get(key, options={"range": (0, most_bytes)})
            meta, start = result.meta, bytes(result.bytes())
        except _exceptions().GenericError:
            meta, start = self._store.head(key), b""  # an empty object has no range
            if meta["size"]:
                raise
        return meta["size"], self._etag_of(meta), _age_of(meta), start

    def read(self, key: str, etag: str, start: int, end: int) -> bytes:
        options = {"range": (start, end), "if_match": self._version_in(etag)["e_tag"]}
        return bytes(self._store.get(key, options=options).bytes())

    def list(self, prefix: str, is_deep: bool, wants_all: bool) -> list[tuple[str, bool, int, int]]:
        objects: Any
        folders = []
        if is_deep:
            stream = self._store.list(prefix, chunk_size=1000 if wants_all else 1)
            objects = stream.collect() if wants_all else next(iter(stream), [])
        else:
            listing = self._store.list_with_delimiter(prefix)
            objects, folders = listing["objects"], listing["common_prefixes"]
        return [
            *(
                (each["path"][len(prefix) :], False, each["size"], _age_of(each))
                for each in objects
            ),
            *((each[len(prefix) :], True, 0, 0) for each in folders),
        ]

    def put(self, key: str, content: bytes, condition: str | None) -> tuple[str, str]:
        """Returns the ETag that conditions take, and the server's own, which may be an MD5."""
        mode: Any = "overwrite" if condition is None else "create"
        if condition:
            mode = self._version_in(condition)
        meta = self._store.put(key, content, mode=mode, use_multipart=False)
        return self._etag_of(meta), meta["e_tag"]

    def upload(self, key: str, next_part: Callable[[], bytes], part_bytes: int) -> None:
        """obstore aborts the upload if `next_part` raises."""
        parts = (part for part in iter(next_part, b""))
        self._store.put(key, parts, chunk_size=part_bytes, max_concurrency=_PARTS_IN_FLIGHT)

    def remove(self, key: str) -> None:
        self._store.delete(key)


_open_bucket = functools.lru_cache(16)(_Bucket)


def _exceptions() -> Any:
    return importlib.import_module("obstore.exceptions")


def _outcome_of(error: BaseException) -> str:
    errors = _exceptions()
    outcomes = {
        FileNotFoundError: "missing",
        errors.AlreadyExistsError: "unmet",
        errors.PreconditionError: "unmet",
        errors.PermissionDeniedError: "denied",
        errors.UnauthenticatedError: "denied",
        errors.GenericError: "unknown",
    }
    return outcomes.get(type(error), "hopeless")


def request(
    scheme: str, name: str, retries: _Retries, method: str, *arguments: Any
) -> tuple[str, Any]:
    """Calls a method of _Bucket. Returns "ok" and its result, or a failure's kind and words."""
    global _user_process
    if _user_process not in (None, os.getpid()):
        return "forked", "obstore's threads did not survive the fork that made this process"
    _user_process = os.getpid()
    variables = frozenset(
        each for each in os.environ.copy().items() if each[0].startswith(("GOOGLE_", "AZURE_"))
    )
    try:
        bucket = _open_bucket(scheme, name, retries, variables)
    except Exception as error:
        return "hopeless", _words_of(error)
    try:
        return "ok", getattr(bucket, method)(*arguments)
    except BaseException as error:  # a panic in obstore is no Exception
        return _outcome_of(error), _words_of(error)


def _words_of(error: BaseException) -> str:
    """Leaves out obstore's dump of its Rust error, and the body of the server's reply, which may
    repeat a signature."""
    return " ".join(str(error).partition("\n\n")[0].partition("<")[0].split()).rstrip(":")
