"""The loading half of dscheckpoint.dcp."""

import dataclasses
import io
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._traverse import traverse_state_dict
from torch.distributed.checkpoint.metadata import StorageMeta
from torch.distributed.checkpoint.planner import LoadItemType

from .._arrays.sharded import PerRank, Sharded
from .._errors import Error, IncompleteError, UsageError
from .._loading.reader import Reader
from .._options import IoOptions, PathLike
from .._ranks.group import Group
from .._results import StoredTensor
from .._state.fill import children
from ._save import Value, is_served, located

# Tensors that cannot be filled in place pass through copies of about this much in all.
_STAGING_BYTES = 256 << 20
_MOST_NAMED = 8  # values in one error message


class LoadPlanner(dcp.DefaultLoadPlanner):  # type: ignore[misc]
    """DefaultLoadPlanner without pickle. It also restores values under keys that are not strings,
    as in an optimizer's own state_dict()."""

    def load_bytes(self, read_item: Any, value: io.BytesIO) -> None:
        if not isinstance(value, Value):
            raise UsageError("this planner needs dscheckpoint.dcp.StorageReader")
        name = read_item.dest_index.fqn
        if not self.flatten_state_dict:
            self.original_state_dict[name] = value.value
            return
        node = self.original_state_dict
        for part in self.mappings[name]:
            if isinstance(node, Mapping) and part not in node:
                part = next(key for key in node if str(key) == part)
            container, node = node, node[part]
        container[part] = value.value


def _is_tensor(value: Any) -> bool:
    return isinstance(value, StoredTensor) and not value.is_array


def _is_whole(value: Any) -> bool:
    """Whether an outline's value is the value itself."""
    if isinstance(value, StoredTensor | PerRank):
        return False
    return all(_is_whole(child) for _, child in children(value))


def _optimizer_states(node: Any, prefix: str = "") -> Iterator[str]:
    """The starts of the dotted names of each optimizer's moments below `node`."""
    if isinstance(node, Mapping) and "state" in node and "param_groups" in node:
        yield f"{prefix}state."
    elif isinstance(node, Mapping | list):
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from _optimizer_states(child, f"{prefix}{key}.")


def _empty_dictionaries(node: Any, prefix: str = "") -> Iterator[str]:
    """The dotted names of those below `node`."""
    for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
        if isinstance(child, Mapping) and not child:
            yield f"{prefix}{key}"
        elif isinstance(child, Mapping | list):
            yield from _empty_dictionaries(child, f"{prefix}{key}.")


def _describe(stored: Any) -> Any:
    """As one chunk: the reader finds the pieces under any box."""
    size = torch.Size(stored.shape)
    if stored.dtype == "F4":  # torch counts pairs of these
        size = torch.Size((*size[:-1], size[-1] // 2))
    chunk = dcp.ChunkStorageMetadata(torch.Size([0] * len(size)), size)
    properties = dcp.metadata.TensorProperties(dtype=stored.torch_dtype)
    return dcp.TensorStorageMetadata(properties, size, [chunk])


def _resolves_in_place(planner: Any) -> bool:
    if hasattr(planner, "supports_batched_resolve"):
        return bool(planner.supports_batched_resolve)
    default = dcp.DefaultLoadPlanner
    names = ("resolve_tensor", "commit_tensor")
    return all(getattr(type(planner), name) is getattr(default, name) for name in names)


class StorageReader(dcp.StorageReader):  # type: ignore[misc]
    """For `load`, from any checkpoint whose state is a dictionary. Each rank reads and checks only
    the blocks that it needs."""

    def __init__(self, path: PathLike | None = None, *, io: IoOptions | None = None) -> None:
        self.checkpoint_id = path
        self._io = io
        self._reader: Any = None
        self._failure: Error | None = None  # of the last read_metadata()
        self._leaves: dict[str, tuple[tuple[Any, ...], Any]] = {}  # by name: place, outline

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: PathLike) -> bool:
        return is_served(checkpoint_id)

    def reset(self, checkpoint_id: PathLike | None = None) -> None:
        if checkpoint_id is not None:
            self.checkpoint_id = checkpoint_id

    def _open(self) -> Reader:
        return Reader(located(self.checkpoint_id), io=self._io)

    def read_metadata(self, **kwargs: Any) -> Any:
        # torch's load() swallows a failure here, and asks again with a rank. Only if that gives an
        # answer does it go on to a call whose failure reaches the caller.
        if "rank" in kwargs and self._failure is not None:
            return dcp.Metadata({}, planner_data={})
        self._failure = None
        try:
            self._reader = self._open()
            self._leaves = self._flatten(self._reader.outline())
        except Error as error:
            self._failure = error
            raise
        described = {
            name: _describe(value) if _is_tensor(value) else dcp.BytesStorageMetadata()
            for name, (_, value) in self._leaves.items()
        }
        places = {name: place for name, (place, _) in self._leaves.items()}
        origin = StorageMeta(checkpoint_id=self.checkpoint_id, save_id=self._reader.id)
        return dcp.Metadata(described, planner_data=places, storage_meta=origin)

    def set_up_storage_reader(self, metadata: Any, is_coordinator: bool) -> None:
        if self._failure is not None:
            raise self._failure

    def prepare_local_plan(self, plan: Any) -> Any:
        return dataclasses.replace(plan, storage_data=self._reader.id)

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        for rank, plan in enumerate(plans):
            if plan.storage_data != plans[0].storage_data:
                raise IncompleteError(
                    f"ranks 0 and {rank} opened different checkpoints at {self.checkpoint_id}; "
                    "all must see the same files"
                )
        size = len(plans)
        wanted = {item.storage_index.fqn for plan in plans for item in plan.items}
        unread = [
            name
            for name, (_, value) in self._leaves.items()
            if name not in wanted and not (_is_tensor(value) and 0 in value.shape)
        ]
        return [
            dataclasses.replace(plan, storage_data=(rank, size, unread))
            for rank, plan in enumerate(plans)
        ]

    def read_data(self, plan: Any, planner: Any) -> Any:
        rank, size, unread = plan.storage_data
        self._refuse_dropping(unread, plan, planner)
        values = [item for item in plan.items if item.type == LoadItemType.BYTE_IO]
        tensors = [item for item in plan.items if item.type != LoadItemType.BYTE_IO]
        loaded = self._read_values(values, Group(rank=rank, size=size, job="reading"))
        for batch in self._batches(self._read_in_place(tensors, planner)):
            self._read_through_copies(batch, planner)
        wrap = Value if isinstance(planner, LoadPlanner) else _pickled
        for item, value in zip(values, loaded, strict=True):
            planner.load_bytes(item, wrap(value))
        done = torch.futures.Future()
        done.set_result(None)
        return done

    def _refuse_dropping(self, unread: list[str], plan: Any, planner: Any) -> None:
        """torch fills only what the target state has, so an optimizer that has not stepped yet
        would lose its moments. `unread` names the saved values that no rank is going to read."""
        state = getattr(planner, "original_state_dict", None)
        if not isinstance(state, Mapping):
            places = (self._leaves[item.storage_index.fqn][0] for item in plan.items)
            state = dict.fromkeys(place[0] for place in places)
        if getattr(planner, "allow_partial_load", False) or getattr(planner, "keys", None):
            # The caller has chosen a part, but an empty dictionary still asks for its contents.
            loaded = tuple(f"{name}." for name in _empty_dictionaries(state))
            # So does an optimizer whose moments are all under other keys than the saved ones.
            read = self._leaves.keys() - set(unread)
            loaded += tuple(
                moments
                for moments in _optimizer_states(state)
                if not any(name.startswith(moments) for name in read)
            )
        else:
            loaded = tuple(f"{key}." for key in state)
        if dropped := [name for name in unread if name.startswith(loaded)]:
            more = f" and {len(dropped) - _MOST_NAMED} more" if dropped[_MOST_NAMED:] else ""
            raise UsageError(
                f"{self.checkpoint_id} holds {', '.join(map(repr, dropped[:_MOST_NAMED]))}{more}, "
                "for which the state that is being loaded has no place. An optimizer has no "
                "moments before its first step, and torch.distributed.checkpoint.state_dict."
                "get_state_dict(model, optimizer) creates them. Then load into the form that was "
                "saved: that call's result, or optimizer.state_dict(). To load only a part of what "
                "a key holds, leave the rest out of the state and give the planner "
                "allow_partial_load=True"
            )

    def _flatten(self, state: Any) -> dict[str, tuple[tuple[Any, ...], Any]]:
        if not isinstance(state, Mapping):
            raise UsageError(f"the state at {self.checkpoint_id} is not a dictionary")
        leaves: dict[str, tuple[tuple[Any, ...], Any]] = {}

        def visit(place: tuple[Any, ...], value: Any) -> None:
            name = ".".join(map(str, place))
            if leaves.setdefault(name, (place, value))[0] is not place:
                raise UsageError(f"two values are named {name!r}; use dscheckpoint.load()")

        traverse_state_dict(state, visit, _is_tensor)
        return leaves

    def _read_values(self, items: list[Any], group: Group) -> list[Any]:
        names = [item.storage_index.fqn for item in items]
        values = {name: self._leaves[name][1] for name in names}
        unread = [name for name, value in values.items() if not _is_whole(value)]
        if unread:
            state = self._reader.load(only=unread, map_location="cpu", group=group)
            by_text: dict[int, dict[str, Any]] = {}  # each container's values, by its id
            for name in unread:
                node = state
                for part in self._leaves[name][0]:
                    if id(node) not in by_text:
                        by_text[id(node)] = {str(key): value for key, value in children(node)}
                    node = by_text[id(node)][str(part)]
                values[name] = node
        return [values[name] for name in names]

    def _stored(self, item: Any) -> Any:
        return self._leaves[item.storage_index.fqn][1]

    def _fill(self, pairs: list[tuple[Any, Any]]) -> None:
        pieces = defaultdict(list)
        for item, target in pairs:
            pieces[self._stored(item)].append((tuple(item.storage_offsets), target))
        self._reader.read(
            {stored.name: Sharded(_describe(stored).size, own) for stored, own in pieces.items()}
        )

    def _read_in_place(self, items: list[Any], planner: Any) -> list[Any]:
        """Returns the items that are left."""
        if not _resolves_in_place(planner):
            return items
        pairs, left, taken = [], [], set()
        for item in items:
            target = planner.resolve_tensor(item).detach()
            memory = (target.device, target.data_ptr())
            fits = target.dtype == self._stored(item).torch_dtype and target.shape == item.lengths
            if fits and type(target) is torch.Tensor and memory not in taken:
                taken.add(memory)  # a tied tensor is filled again afterwards, as torch would
                pairs.append((item, target))
            else:
                left.append(item)
        self._fill(pairs)
        for item, target in pairs:
            planner.commit_tensor(item, target)
        return left

    def _batches(self, items: list[Any]) -> Iterator[list[Any]]:
        batch: list[Any] = []
        size = 0
        for item in items:
            batch.append(item)
            size += item.lengths.numel() * self._stored(item).torch_dtype.itemsize
            if size >= _STAGING_BYTES or item is items[-1]:
                yield batch
                batch, size = [], 0

    def _read_through_copies(self, items: list[Any], planner: Any) -> None:
        pairs = [
            (item, torch.empty(item.lengths, dtype=self._stored(item).torch_dtype, device="cpu"))
            for item in items
        ]
        self._fill(pairs)
        for item, copy in pairs:
            target = planner.resolve_tensor(item).detach()
            if target.shape != copy.shape:
                raise UsageError(
                    f"{item.storage_index.fqn!r} has a part of {list(copy.shape)}, but the planner "
                    f"gave a target of {list(target.shape)}"
                )
            target.copy_(copy)
            planner.commit_tensor(item, target)


class _OwnPartReader(StorageReader):
    def __init__(self, reader: Reader) -> None:
        super().__init__(reader._path)
        self._given = reader

    def _open(self) -> Reader:
        return self._given

    def _refuse_dropping(self, unread: list[str], plan: Any, planner: Any) -> None:
        """What this rank does not read may be another's."""


def load_own_part(state: dict[str, Any], reader: Reader) -> None:
    """Does torch's load() for this rank alone, with no collective. A failure is raised as it is."""
    try:
        with warnings.catch_warnings():  # torch takes no_dist for a missing process group
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            own = _OwnPartReader(reader)
            dcp.load(state, storage_reader=own, planner=LoadPlanner(), no_dist=True)
    except dcp.CheckpointException as wrapper:
        ((error, _),) = wrapper.failures.values()
        raise error from None


def _pickled(value: Any) -> io.BytesIO:
    """What other planners expect. It is made here from checked values, and comes from no file."""
    stream = io.BytesIO()
    torch.save(value, stream)
    stream.seek(0)
    return stream
