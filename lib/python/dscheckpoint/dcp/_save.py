"""The saving half of dscheckpoint.dcp."""

import dataclasses
import io
import uuid
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._traverse import set_element
from torch.distributed.checkpoint.storage import WriteResult

from .. import _api
from .._arrays.sharded import Held, Sharded
from .._errors import UsageError
from .._options import Compress, IoOptions, PathLike, SaveOptions, Share, Size
from .._paths import locate_place
from .._ranks.group import Group
from .._ranks.torch_store import has_process_group
from .._results import SaveResult

Replica = tuple[int, int]  # index, count
_ALONE = (0, 1)
_ABSENT = object()


class Value(io.BytesIO):
    """Carries a value between a planner and storage, where their interface asks for bytes."""

    def __init__(self, value: Any) -> None:
        super().__init__()
        self.value = value


class SavePlanner(dcp.DefaultSavePlanner):  # type: ignore[misc]
    """DefaultSavePlanner without pickle. The checkpoint also keeps the state's own nesting, with
    keys that are not strings and empty dictionaries. Plans are never cached."""

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._enable_plan_caching = False

    def set_up_planner(
        self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False
    ) -> None:
        self.original_state_dict = state_dict
        super().set_up_planner(state_dict, storage_meta, is_coordinator)

    def transform_object(self, write_item: Any, object: Any) -> Any:
        return Value(object) if write_item.tensor_data is None else object


class _Ticket(NamedTuple):
    """What the coordinator tells one rank."""

    job: str
    rank: int
    size: int
    items: list[tuple[Any, Replica | None]]  # None: other ranks write that piece


def _identity(item: Any) -> tuple[Any, ...]:
    chunk = item.tensor_data and item.tensor_data.chunk
    return (item.index.fqn, *((tuple(chunk.offsets), tuple(chunk.sizes)) if chunk else ()))


def _deal_out(plans: list[Any], compare: bool) -> list[list[tuple[Any, Replica | None]]]:
    """The planner gave each item to one rank. This gives it back to all that hold it, so that the
    save can compare their copies, and every rank describes the same tree."""
    holders = defaultdict(list)
    in_many_pieces: set[str] = set()
    for rank, plan in enumerate(plans):
        for identity in plan.storage_data or ():
            holders[identity].append(rank)
        counts = Counter(identity[0] for identity in plan.storage_data or ())
        in_many_pieces.update(name for name, count in counts.items() if count > 1)
    dealt: list[list[tuple[Any, Replica | None]]] = [[] for _ in plans]
    for writer, plan in enumerate(plans):
        for item in plan.items:
            ranks = holders.get(_identity(item), [])
            ranks = ranks if writer in ranks else [writer]
            for index, rank in enumerate(ranks):
                if item.tensor_data is None or (compare and item.index.fqn not in in_many_pieces):
                    dealt[rank].append((item, (index, len(ranks))))
                else:
                    dealt[rank].append((item, _ALONE if rank == writer else None))
    return dealt


def _plain_value(name: str, data: Any) -> Any:
    if isinstance(data, Value):
        return data.value
    try:
        # Another planner pickled it a moment ago, in this process. The pickle goes no further.
        return torch.load(io.BytesIO(data.getvalue()), weights_only=False)
    except Exception as error:
        raise UsageError(
            f"the planner gave bytes for {name!r} that are not from torch.save; derive it from "
            "dscheckpoint.dcp.SavePlanner"
        ) from error


def _leaves(ticket: _Ticket, planner: Any) -> dict[str, Any]:
    leaves: dict[str, Any] = {}
    by_tensor = defaultdict(list)
    for item, replica in ticket.items:
        if item.tensor_data is None:
            value = _plain_value(item.index.fqn, planner.resolve_data(item))
            leaves[item.index.fqn] = Held(value, replica or _ALONE)
        else:
            by_tensor[item.index.fqn].append((item, replica))
    for name, entries in by_tensor.items():
        first, replica = entries[0]
        pieces = [
            (tuple(item.tensor_data.chunk.offsets), planner.resolve_data(item).detach())
            for item, mine in entries
            if mine is not None
        ]
        # A planner may change the dtype as it resolves the data.
        dtype = pieces[0][1].dtype if pieces else first.tensor_data.properties.dtype
        shape = tuple(first.tensor_data.size)
        leaves[name] = Sharded(
            shape, pieces, dtype=dtype, replica=None if replica == _ALONE else replica
        )
    return leaves


def _graft(node: Any, name: str, leaves: dict[str, Any]) -> Any:
    """`node`, with each value taken out of `leaves`."""
    if name in leaves:
        return leaves.pop(name)
    prefix = f"{name}." if name else ""
    if isinstance(node, Mapping):
        pairs = ((key, _graft(value, f"{prefix}{key}", leaves)) for key, value in node.items())
        return {key: value for key, value in pairs if value is not _ABSENT}
    if isinstance(node, list):
        items = [_graft(value, f"{prefix}{index}", leaves) for index, value in enumerate(node)]
        return [None if item is _ABSENT else item for item in items]
    return _ABSENT


def _nested(leaves: dict[str, Any], planner: Any) -> Any:
    state = _graft(getattr(planner, "original_state_dict", {}), "", leaves)
    places = getattr(planner, "mappings", {})
    order = {name: position for position, name in enumerate(places)}
    for name in sorted(leaves, key=lambda name: (order.get(name, len(order)), name)):
        set_element(state, places.get(name, (name,)), leaves[name])
    return state


def is_served(checkpoint_id: PathLike) -> bool:
    try:
        locate_place(checkpoint_id)
    except UsageError:
        return False
    return True


def located(path: PathLike | None) -> Path | str:
    if path is None:
        raise UsageError("there is no path; give one here, or as checkpoint_id")
    return locate_place(path)


def pinned(path: PathLike | None) -> PathLike | None:
    """A background save must not follow a later change of the working directory. A bad path is
    left for the save or load to refuse, where all ranks hear of it."""
    return locate_place(path) if path is not None and is_served(path) else path


class StorageWriter(dcp.StorageWriter):  # type: ignore[misc]
    """For `save` and `async_save`. It serves one save at a time, and keeps its `result`.

    Copies of a tensor on several ranks must be equal. Without `compare_replicas`, one of them is
    kept unchecked. `timeout` is that of a Group, and the rest are as for dscheckpoint.save().
    """

    def __init__(
        self,
        path: PathLike | None = None,
        overwrite: bool = False,
        compress: Compress = "auto",
        *,
        compare_replicas: bool = True,
        verify: bool = False,
        metadata: Mapping[str, str] | None = None,
        base: PathLike | None = None,
        shard_size: Size = "4G",
        parity: Share = 0,
        io: IoOptions | None = None,
        timeout: float = 600.0,
    ) -> None:
        self._options = SaveOptions(
            overwrite, compress, verify, shard_size, parity, pinned(base), io
        )
        self.checkpoint_id = path
        self.result: SaveResult | None = None
        self._compare = compare_replicas
        self._timeout = timeout
        self._metadata = metadata

    @property
    def checkpoint_id(self) -> PathLike | None:
        return self._checkpoint_id

    @checkpoint_id.setter
    def checkpoint_id(self, path: PathLike | None) -> None:
        self._checkpoint_id, self._path = path, pinned(path)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: PathLike) -> bool:
        return is_served(checkpoint_id)

    def reset(self, checkpoint_id: PathLike | None = None) -> None:
        if checkpoint_id is not None:
            self.checkpoint_id = checkpoint_id

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self.result = None
        located(self._path)
        if not kwargs.get("use_collectives", True):
            raise UsageError(
                "use_collectives=False would leave each rank a checkpoint of its own; for a save "
                "without collectives, call dscheckpoint.save() with a Group"
            )

    def prepare_local_plan(self, plan: Any) -> Any:
        return dataclasses.replace(plan, storage_data=[_identity(item) for item in plan.items])

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        job = uuid.uuid4().hex
        return [
            dataclasses.replace(plans[rank], storage_data=_Ticket(job, rank, len(plans), items))
            for rank, items in enumerate(_deal_out(plans, self._compare))
        ]

    def write_data(self, plan: Any, planner: Any) -> Any:
        """Returns on any rank only once the whole checkpoint is committed."""
        path, ticket = located(self._path), plan.storage_data
        if getattr(planner, "_enable_plan_caching", False):
            raise UsageError("a cached plan cannot name a new save; turn enable_plan_caching off")
        group = Group(rank=ticket.rank, size=ticket.size, job=ticket.job, timeout=self._timeout)
        if ticket.size > 1 and has_process_group():
            group._borrow_default_store()
        try:
            state = _nested(_leaves(ticket, planner), planner)
        except BaseException as error:
            group.withdraw(path, error)
            raise
        self.result = _api.save(
            state, path, metadata=self._metadata, group=group, **self._options.arguments()
        )
        done = torch.futures.Future()
        done.set_result([WriteResult(item.index, _size_bytes(item), None) for item in plan.items])
        return done

    def finish(self, metadata: Any, results: Any) -> None:
        """The manifest, which write_data() has committed, holds all that a load needs."""


def _size_bytes(item: Any) -> int:
    data = item.tensor_data
    return 0 if data is None else int(data.chunk.sizes.numel() * data.properties.dtype.itemsize)
