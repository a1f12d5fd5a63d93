"""Where the state tree keeps the layout of each array: its strides, and what it is a view of.

The layout is normally part of the array's node. The nodes that the ranks of a group share must be
equal, but their layouts need not be. So each rank lists those layouts in a table beside the tree,
by the arrays' names, and ranks whose tables are equal share one.
"""

import hashlib
import json
from typing import Any

from .._ranks.group import Group, Ranks

Layout = dict[str, Any]  # members of a node


def digest_of(entry: object) -> str:
    """A key under which the equal entries of several ranks become one."""
    return hashlib.blake2b(json.dumps(entry).encode(), digest_size=16).hexdigest()


def table_entry(layouts: dict[str, Layout], ranks: Ranks) -> Any:
    """This rank's value of the state's member "layouts"."""
    tables = {}
    if layouts:
        tables[digest_of(layouts)] = {
            "ranks": {"union": {str(ranks.rank): True}},
            "arrays": layouts,
        }
    return {"union": tables, "size": ranks.size}


def for_rank(entry: Any, group: Group | None) -> dict[str, Layout]:
    """This rank's own layouts if the group has the size that saved them. Otherwise each array has
    the layout of the lowest rank that recorded one."""
    if entry is None:
        return {}
    tables = sorted(entry["union"].values(), key=lambda each: min(map(int, each["ranks"]["union"])))
    if group is not None and group.size == entry["size"]:
        tables = [each for each in tables if str(group.rank) in each["ranks"]["union"]]
    layouts: dict[str, Layout] = {}
    for table in reversed(tables):
        layouts.update(table["arrays"])
    return layouts
