"""One bucket of Google Cloud Storage, or one container of Azure, in the terms of S3."""

import os
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote, unquote

import obstore
from obstore.store import AzureStore, GCSStore

from .refusal import Refusal, refusal_of
from .upload import Upload

_PART_BYTES = 8 << 20


class Bucket:
    def __init__(self, scheme: str, name: str) -> None:
        self._has_generations = scheme == "gs"
        kind: Any = GCSStore if scheme == "gs" else AzureStore
        # obstore allows a whole request 30 s. client_options would replace the user's variables.
        os.environ.setdefault("GOOGLE_TIMEOUT" if scheme == "gs" else "AZURE_TIMEOUT", "300s")
        try:
            # The library repeats a request itself, and knows when that is safe.
            self._store = kind(name, retry_config={"max_retries": 0})
            self._retrying_store = kind(name)
        except Exception as error:
            raise Refusal(400, "InvalidSettings", refusal_of(error).message) from None

    def _etag_of(self, meta: Mapping[str, Any]) -> str:
        """Google's conditional write goes by the generation, so that travels in the ETag."""
        generation = meta["version"] if self._has_generations else ""
        return f'"{quote(meta["e_tag"])};{quote(generation)}"'

    @staticmethod
    def _version_in(etag: str) -> dict[str, str]:
        own, _, generation = etag.strip('"').partition(";")
        return {"e_tag": unquote(own), "version": unquote(generation) or "1"}

    def list(self, prefix: str, deep: bool, first_only: bool) -> list[tuple[str, Any]]:
        """Sorted keys with their facts, which are None for a folder."""
        objects: Any
        folders: list[str] = []
        if deep:
            stream = obstore.list(self._store, prefix, chunk_size=1 if first_only else 1000)
            objects = next(iter(stream), []) if first_only else stream.collect()
        else:
            listing = obstore.list_with_delimiter(self._store, prefix)
            objects, folders = listing["objects"], list(listing["common_prefixes"])
        # obstore drops the final slash of what a console makes for a new folder.
        found = {each["path"] if each["path"] + "/" != prefix else prefix: each for each in objects}
        return sorted({**found, **{f"{each}/": None for each in folders}}.items())

    def get(self, key: str, span: tuple[int, int] | None, etag: str | None) -> tuple[Any, str, Any]:
        """The object's facts, its ETag and the bytes."""
        options: Any = {"range": span} if span else {}
        if etag:
            options["if_match"] = self._version_in(etag)["e_tag"]
        result = obstore.get(self._store, key, options=options)
        meta = result.meta
        return meta, self._etag_of(meta), memoryview(result.bytes())

    def put(self, key: str, content: bytes, *, is_new: bool, etag: str | None) -> str:
        mode: Any = "create" if is_new else self._version_in(etag) if etag else "overwrite"
        return self._etag_of(obstore.put(self._store, key, content, mode=mode, use_multipart=False))

    def delete(self, key: str) -> None:
        obstore.delete(self._store, key)

    def begin_upload(self, key: str) -> Upload:
        return Upload(self._retrying_store, key)

    def copy(self, original: str, key: str, waiting: Callable[[], None]) -> None:
        """Through this process: Azure's own copy may still be running when it answers."""
        meta = obstore.head(self._store, original)
        starts = range(0, meta["size"], _PART_BYTES)
        if not starts:
            self.put(key, b"", is_new=False, etag=None)
            return
        upload = self.begin_upload(key)
        try:
            for number, start in enumerate(starts, 1):
                part = self.get(original, (start, start + _PART_BYTES), self._etag_of(meta))[2]
                upload.add(number, bytes(part), waiting)
                waiting()
            upload.complete(len(starts), waiting)
        finally:
            upload.abort()
