"""A multipart upload. Its parts come in any order, and obstore takes them as one stream."""

import threading
from collections.abc import Callable, Iterator
from typing import Any

import obstore

from .refusal import Refusal, refusal_of

_PARTS_IN_FLIGHT = 6


class Upload:
    """Each call may be repeated. One that has to wait calls `waiting` every second."""

    def __init__(self, store: Any, key: str) -> None:
        self._store, self._key = store, key
        self._changed = threading.Condition()
        self._parts: dict[int, bytes] = {}
        self._taken_count = 0
        self._is_started = self._is_complete = self._is_aborted = self._has_ended = False
        self._failure: Refusal | None = None

    def _stream(self) -> Iterator[bytes]:
        while True:
            with self._changed:
                number = self._taken_count + 1
                while not (number in self._parts or self._is_complete or self._is_aborted):
                    self._changed.wait()
                if self._is_aborted:
                    raise InterruptedError("the upload was aborted")
                if number not in self._parts:
                    return
                self._taken_count, part = number, self._parts.pop(number)
                self._changed.notify_all()
            yield part

    def _send(self, part_bytes: int) -> None:
        try:
            obstore.put(
                self._store,
                self._key,
                self._stream(),
                chunk_size=max(part_bytes, 5 << 20),
                max_concurrency=_PARTS_IN_FLIGHT,
            )
        except BaseException as error:  # a panic in obstore is no Exception
            self._failure = refusal_of(error)
            if self._failure.status not in (401, 403):
                self._failure.status = 424  # obstore has retried, and the stream cannot go back
        with self._changed:
            self._has_ended = True
            self._parts.clear()
            self._changed.notify_all()

    def _wait(self, done: Callable[[], bool], waiting: Callable[[], None]) -> None:
        self._changed.notify_all()
        while not self._changed.wait_for(lambda: done() or self._has_ended, 1):
            waiting()
        if self._failure:
            raise self._failure

    def add(self, number: int, part: bytes, waiting: Callable[[], None]) -> None:
        """Returns when obstore has taken the part, which bounds the memory."""
        with self._changed:
            if number > self._taken_count and not self._has_ended:
                self._parts[number] = part
            if number == 1 and not self._is_started:
                self._is_started = True
                threading.Thread(target=self._send, args=(len(part),), daemon=True).start()
            self._wait(lambda: self._taken_count >= number, waiting)

    def complete(self, part_count: int, waiting: Callable[[], None]) -> None:
        with self._changed:
            if part_count != self._taken_count or not part_count:
                raise Refusal(400, "InvalidPart", "a part of the upload has not come")
            self._is_complete = True
            self._wait(lambda: False, waiting)

    def abort(self) -> None:
        with self._changed:
            self._is_aborted = True
            self._changed.notify_all()
            if self._is_started:
                self._changed.wait_for(lambda: self._has_ended, 5)
            self._failure = Refusal(404, "NoSuchUpload")
            self._has_ended = True
            self._changed.notify_all()
