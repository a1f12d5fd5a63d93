"""Names and texts that the format can hold."""

import re

_SURROGATE = re.compile(r"[\ud800-\udfff]")


def is_text(value: object) -> bool:
    """Whether it is a string that UTF-8 can hold."""
    return isinstance(value, str) and (value.isascii() or not _SURROGATE.search(value))


def child_name(name: str, key: object) -> str:
    """The dotted name of a value, which is also the name of a tensor there."""
    try:
        part = key if type(key) is str else str(key)
    except ValueError:  # an integer with more digits than Python prints
        part = type(key).__name__
    if not part.isascii():
        part = part.encode("utf-8", "backslashreplace").decode()
    return f"{name}.{part}" if name else part
