"""A checkpoint's state tree, parsed. docs/state.md defines its nodes."""

import functools
from typing import Any

from .. import _native
from .collector import collector_paused
from .selection import KeyIndex
from .sharing import shared_nodes


class Tree:
    """A checkpoint's parsed tree, or a flat one if Python did not write it. Loads may share it:
    they never change its nodes, and never hand one out."""

    def __init__(self, reader: _native.Reader) -> None:
        state = reader.state()
        with collector_paused():
            root = _native.parse_tree(state) if state else None
        self.from_python = isinstance(root, dict) and "python" in root
        self.root: Any
        self._shared = root.get("shared") if root and self.from_python else None
        self.layouts = root.get("layouts") if root and self.from_python else None
        if root is not None and self.from_python:
            self.root = root["python"]
        else:
            self.root = {"dict": [x for name in reader.names() for x in (name, {"tensor": name})]}
        # For the mappings that `only` has searched, by the id of their nodes: their keys and values
        # in turn, and an index of the keys.
        self.searched: dict[int, tuple[list[Any], KeyIndex]] = {}

    @functools.cached_property
    def shared(self) -> dict[int, int]:
        return shared_nodes(self._shared, self.root)
