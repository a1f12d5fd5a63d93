"""The nodes of a parsed state tree, which docs/state.md defines.

A node is what json.loads would give, or a PlainNode of native/tree_parsing.cpp if it holds only
scalars, bytes and built-in containers.
"""

from typing import Any

from .._native import PlainNode


def opened(node: Any) -> Any:
    """The node as a list, a dict or a scalar. Its children may still be PlainNodes."""
    return node.open() if type(node) is PlainNode else node


def tag_of(node: Any) -> str:
    """The kind of an opened node; empty for a list or a scalar."""
    return next(iter(node)) if type(node) is dict else ""


def items_of(content: Any) -> list[Any]:
    """A mapping's keys and values, in turn."""
    if type(content) is dict:
        return [part for pair in content["union"].items() for part in pair]
    if type(content) is not list or len(content) % 2:
        raise ValueError("a mapping needs a value for each key")
    return content
