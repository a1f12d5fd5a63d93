"""Python functions that the library calls, and their exceptions, which must not pass through it."""

import errno
from collections.abc import Callable
from typing import Any, TypeVar

from ._errors import Error

_Result = TypeVar("_Result")
Failure = tuple[str, str, int]  # an error's kind, its words and its OS code


def fault_of(error: BaseException) -> Failure:
    """Describes an exception for the library, which passes it on to the other ranks."""
    if isinstance(error, Error):
        kind, words = error.kind, str(error)
    else:
        kind, words = "io" if isinstance(error, OSError) else "interrupted", repr(error)
    # The other ranks raise NotFoundError for this code. Any other code is in the words already.
    code = errno.ENOENT if isinstance(error, FileNotFoundError) else 0
    return kind, words.encode(errors="backslashreplace").decode(), code


class Callbacks:
    """Wraps a call of the library. If the last callback has failed, the block ends with that
    exception, which says more than the library's copy of it. The library's own outcome stands
    if the exception is one of the `handled` classes."""

    def __init__(self, *handled: type[Error]) -> None:
        self._handled = handled
        self.failure: BaseException | None = None

    def run(self, work: Callable[[], _Result]) -> _Result | Failure:
        self.failure = None
        try:
            return work()
        except BaseException as error:
            self.failure = error
            return fault_of(error)

    def checking(self, check: Callable[[Any], object]) -> Callable[[Any], Failure | None]:
        """Returns a callback that runs `check`, and returns None unless that fails."""

        def call(argument: Any) -> None:
            check(argument)

        return lambda argument: self.run(lambda: call(argument))

    def __enter__(self) -> "Callbacks":
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        failure, self.failure = self.failure, None
        try:
            is_unhandled = not isinstance(failure, self._handled)
            if failure is not None and is_unhandled and isinstance(error, Error | None):
                raise failure from failure.__cause__
        finally:
            del failure  # its traceback holds this frame, and the cycle would keep tensors alive
