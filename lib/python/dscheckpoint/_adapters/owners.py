"""Chooses one writer for each value that is not sharded, as torch.distributed.checkpoint does.

A framework's ranks hold such values without saying which of them do: pipeline stages have different
keys, and a count of tokens differs from rank to rank. The lowest rank that has a key writes it.
"""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

from torch.utils._pytree import tree_leaves

from .._arrays.sharded import Held, is_dtensor
from .._options import PathLike
from .._ranks.group import Ranks


def _is_sharded(value: Any) -> bool:
    return is_dtensor(value) or any(map(is_dtensor, tree_leaves(value)))


def _has_named_entries(value: Any) -> bool:
    return isinstance(value, Mapping) and all(isinstance(key, str) for key in value)


def written_once(
    collect: Callable[[], dict[str, Any]], ranks: Ranks, place: PathLike
) -> dict[str, Any]:
    """This rank's share of the state that `collect` returns. Every rank calls it.

    The entries of each top-level dictionary are dealt out one by one. Most ranks have the same keys
    there, so they first compare digests, and only the lowest rank with each digest sends its keys.
    """
    state: dict[str, Any] = {}
    keys: dict[str, list[str]] = {}

    def digests() -> dict[str, str]:
        state.update(collect())
        for name, part in state.items():
            entries = part if _has_named_entries(part) else {"": part}
            keys[name] = [key for key, value in entries.items() if not _is_sharded(value)]
        return {name: hashlib.sha256(repr(own).encode()).hexdigest() for name, own in keys.items()}

    def choose_senders(by_rank: list[dict[str, str]]) -> dict[str, list[int]]:
        firsts: dict[str, dict[str, int]] = {}
        for rank, theirs in enumerate(by_rank):
            for name, digest in theirs.items():
                firsts.setdefault(name, {}).setdefault(digest, rank)
        return {name: list(each.values()) for name, each in firsts.items()}

    def choose_owners(by_rank: list[dict[str, list[str]]]) -> dict[str, dict[str, int]]:
        owners: dict[str, dict[str, int]] = {}
        for rank, theirs in enumerate(by_rank):
            for name, sent in theirs.items():
                found = owners.setdefault(name, {})
                found.update({key: rank for key in sent if key not in found})
        return owners

    senders = ranks._gather(place, digests, choose_senders)
    owners = ranks._gather(
        place,
        lambda: {name: own for name, own in keys.items() if ranks.rank in senders[name]},
        choose_owners,
    )

    def share(name: str, entries: Mapping[str, Any]) -> dict[str, Any]:
        plain = set(keys[name])
        return {
            key: Held(value, None) if key in plain else value
            for key, value in entries.items()
            if key not in plain or owners[name][key] == ranks.rank
        }

    shares: dict[str, Any] = {}
    for name, part in state.items():
        if _has_named_entries(part):
            shares[name] = share(name, part)
        else:
            shares.update((name, value) for value in share(name, {"": part}).values())
    return shares
