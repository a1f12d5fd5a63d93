"""DTensor and FSDP2 state, saved by four gloo ranks and loaded in other layouts."""

import functools
import itertools
import runpy

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import dscheckpoint
from dscheckpoint import Group, PerRank

from .. import launch
from ..support import ROOT, assert_same, described, manifest, names_in

results_of = functools.partial(launch.results_of, preload=["torch._dynamo"])


def build(seed, dimension):
    """Rows of 5 and of 3 leave some ranks with nothing. Columns must divide evenly, so 24."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(24, 24), nn.Linear(24, 24), nn.Linear(24, 5), nn.Tanh())
    model[1].weight = model[0].weight
    model.register_buffer("scale", torch.rand(3))
    fully_shard(
        model,
        mesh=init_device_mesh("cpu", (dist.get_world_size(),)),
        shard_placement_fn=lambda weight: Shard(min(dimension, weight.ndim - 1)),
    )
    return model, torch.optim.AdamW(model.parameters(), lr=0.1 + seed)


def train(model, optimizer):
    model(torch.randn(4, 24)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def gathered(value):
    """By torch's own collectives."""
    if isinstance(value, dict):
        return {key: gathered(value[key]) for key in sorted(value)}
    if isinstance(value, torch.Tensor):
        return (value.full_tensor() if isinstance(value, DTensor) else value).detach().clone()
    return value


def save_both_layouts(rank):
    group = Group()
    wholes = []
    for dimension in (0, 1):
        model, optimizer = build(dimension, dimension)
        train(model, optimizer)
        state = state_of(model, optimizer)
        wholes.append(gathered(state))
        if dimension == 0:
            dscheckpoint.save(state, "saved-0", group=group)
            continue
        pending = dscheckpoint.save_async(state, "saved-1", group=group, overlap=optimizer)
        train(model, optimizer)
        pending.wait()
    return wholes


def load_every_way(rank):
    loaded = {}
    for dimension in (0, 1):
        model, optimizer = build(7, dimension)
        for saved in (0, 1):
            state = dscheckpoint.load(f"saved-{saved}", into=state_of(model, optimizer))
            set_state_dict(
                model,
                optimizer,
                model_state_dict=state["model"],
                optim_state_dict=state["optimizer"],
            )
            loaded[saved, dimension] = gathered(state_of(model, optimizer))
    return loaded


def test_a_model_and_optimizer_saved_on_four_ranks_load_on_one_two_three_and_eight(cli):
    wholes = results_of(save_both_layouts, 4)[0]
    assert described(wholes[0]) != described(wholes[1])
    for size in (1, 2, 3, 8):
        for loaded in results_of(load_every_way, size):
            assert len(loaded) == 4
            for (saved, _), state in loaded.items():
                assert_same(state, wholes[saved])

    for saved, whole in enumerate(wholes):
        path = f"saved-{saved}"
        assert_same(gathered(dscheckpoint.load(path)), whole)
        tensors = {each["name"]: each for each in manifest(path)["tensors"]}
        assert "alias_of" in tensors["model.1.weight"]
        shapes = [piece["shape"] for piece in tensors["model.2.weight"]["pieces"]]
        assert shapes == ([[5, 6]] * 4 if saved else [[2, 24], [2, 24], [1, 24]])
        shards = [each["name"] for each in manifest(path)["shards"]]
        assert names_in(path) == sorted([*shards, "manifest.json"])
        assert cli("verify", path)["ok"]
        cli("load", path, f"{path}.safetensors", "--only", "model.*", "--strip-prefix", "model.")
        exported = load_file(f"{path}.safetensors")
        assert {"0.bias", "2.weight", "scale"} <= set(exported)
        for name, tensor in exported.items():
            assert_same(tensor, whole["model"][name])


PLACEMENTS = [
    (Shard(0), Shard(1)),
    (Shard(1), Shard(1)),
    (Replicate(), Shard(0)),  # HSDP
    (Replicate(), Replicate()),
    (_StridedShard(0, split_factor=2), Shard(0)),  # FSDP2 over tensor parallelism
    (_StridedShard(0, split_factor=3), Replicate()),  # several boxes on each rank
]


def cross_layouts(rank):
    group = Group()
    mesh = init_device_mesh("cpu", (2, 2))
    whole = torch.arange(13 * 7, dtype=torch.float32).view(13, 7)

    def spread(values, placements, on=mesh):
        return distribute_tensor(values.clone(), on, placements, src_data_rank=None)

    state = [spread(whole, placements) for placements in PLACEMENTS]
    result = dscheckpoint.save(state, "ckpt", group=group)
    assert result.content_bytes == len(PLACEMENTS) * whole.nbytes
    assert_same(dscheckpoint.load("ckpt"), [whole] * len(PLACEMENTS))
    for wanted in PLACEMENTS:
        targets = [spread(torch.zeros_like(whole), wanted) for _ in PLACEMENTS]
        versions = [each._version for each in targets]
        dscheckpoint.load("ckpt", into=targets)
        for target, version in zip(targets, versions, strict=True):
            assert_same(target.to_local(), spread(whole, wanted).to_local())
            assert target._version > version

    # Two pairs of ranks that know nothing of each other, as under DDP, and pipeline stages.
    pairs = [DeviceMesh("cpu", ranks) for ranks in ([0, 1], [2, 3])]
    own = pairs[rank // 2]
    state = {"both": spread(whole, [Shard(0)], own)}
    state[f"stage{rank // 2}"] = spread(whole + rank // 2, [Shard(1)], own)
    dscheckpoint.save(state, "pairs", group=group)
    assert_same(dscheckpoint.load("pairs"), {"both": whole, "stage0": whole, "stage1": whole + 1})
    with pytest.raises(dscheckpoint.UsageError, match="'both'.* differ between rank 0 and rank 2"):
        dscheckpoint.save({"both": state[f"stage{rank // 2}"]}, "bad", group=group)

    rows = spread(whole, PLACEMENTS[0])
    with pytest.raises(dscheckpoint.UsageError, match=r"state\['w'\].*only a part.*group="):
        dscheckpoint.save({"w": rows}, "bad")
    with pytest.raises(dscheckpoint.UsageError, match="redistribute"):
        dscheckpoint.save(DTensor.from_local(whole, mesh, [Partial()] * 2), "bad", group=group)
    uneven = DTensor.from_local(whole, mesh, PLACEMENTS[0], shape=(20, 14), stride=(14, 1))
    with pytest.raises(dscheckpoint.UsageError, match=r"placements give this rank \[10, 7\]"):
        dscheckpoint.save(uneven, "bad", group=group)
    with pytest.raises(dscheckpoint.UsageError, match=r"F32 \[13, 7\], but its target is F64"):
        dscheckpoint.load("pairs", into={"both": rows.double()}, only="both")

    if rank == 0:  # the habit of torch.save
        dscheckpoint.save({"w": whole, "rng": PerRank(3)}, "alone")
        assert dscheckpoint.load("alone")["rng"].value == 3

    weight = nn.Parameter(rows)
    pending = dscheckpoint.save_async(
        {"w": weight.detach()}, "torn", group=group, overlap=torch.optim.SGD([weight])
    )
    if rank == 2:
        with torch.no_grad():
            weight.add_(1)
    with pytest.raises(dscheckpoint.UsageError, match="'w' was changed before"):
        pending.wait()

    dist.barrier()
    if rank != 2:
        with pytest.raises(dscheckpoint.IncompleteError, match="rank 2 did not come"):
            Group(timeout=0.5)
    dist.barrier()
    again = Group()  # what the failed one left in the store does not count
    dscheckpoint.save({"w": rows}, "ckpt", overwrite=True, group=again)
    dist.barrier()


def test_any_placement_loads_any_other_and_what_cannot_be_saved_is_refused_on_all_ranks():
    results_of(cross_layouts, 4)
    assert names_in(".") == ["alone", "ckpt", "pairs"]


def test_the_boxes_of_a_placement_are_those_that_torch_cuts():
    from dscheckpoint._arrays.dtensor import _layout

    for length, factor, count in itertools.product(range(1, 14), (1, 2, 3), (1, 2, 3, 5)):
        rows = torch.arange(length)
        placement = Shard(0) if factor == 1 else _StridedShard(0, split_factor=factor)
        for index, local in enumerate(placement._split_tensor(rows, count, with_padding=False)[0]):
            shape, boxes = _layout((length,), ((0, factor, count, index),))
            assert shape == local.shape
            assert sum(len(local[part]) for _, part in boxes) == len(local)
            for (start,), part in boxes:
                assert local[part].tolist() == list(range(start, start + len(local[part])))


def run_example(rank, folder, steps):
    runpy.run_path(str(ROOT / "examples" / "python" / "train_fsdp.py"))["train"](folder, steps)
    dist.barrier()


def test_the_example_resumes_exactly_and_goes_on_with_another_number_of_ranks():
    results_of(run_example, 2, "straight", 6)
    results_of(run_example, 2, "resumed", 3)
    results_of(run_example, 2, "resumed", 6)
    (step, resumed), (_, straight) = (
        dscheckpoint.Manager(folder).restore_latest() for folder in ("resumed", "straight")
    )
    assert step == 6
    assert_same(resumed.pop("rng").by_rank, straight.pop("rng").by_rank)
    assert_same(resumed, straight)
    results_of(run_example, 3, "resumed", 7)
    step, state = dscheckpoint.Manager("resumed").restore_latest()
    assert (step, state["rng"].size) == (7, 3)
    for name, moments in state["optimizer"]["state"].items():
        assert moments["step"] == straight["optimizer"]["state"][name]["step"] + 1
