"""The storage and planners for torch.distributed.checkpoint."""

import copy
import io
import os
import pickle
import resource
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import dscheckpoint
from dscheckpoint import PerRank
from dscheckpoint.dcp import LoadPlanner, SavePlanner, StorageReader, StorageWriter

from ..launch import results_of, run_ranks
from ..support import assert_same, damage, matches, noise, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def save(state, path="ckpt", planner=SavePlanner, **options):
    dcp.save(state, storage_writer=StorageWriter(path, **options), planner=planner())


def load(state, path="ckpt", planner=LoadPlanner):
    dcp.load(state, storage_reader=StorageReader(path), planner=planner())
    return state


def succeed(function, size, *arguments):
    results_of(lambda rank: function(*arguments), size, preload=["torch._dynamo"])


def causes(raised):
    return [error for error, _ in raised.value.failures.values()]


def whole(value):
    if isinstance(value, dict):
        return {key: whole(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return [whole(each) for each in value]
    return value.full_tensor() if isinstance(value, DTensor) else value


class Training:
    """An FSDP2 model whose first weight has five rows, and its optimizer."""

    def __init__(self, seed, columns=False):
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(24, 5), nn.Tanh(), nn.Linear(5, 24, bias=False))
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))

        def placement(weight):  # FSDP2 cuts columns only where they divide evenly
            return Shard(1) if columns and weight.shape == (5, 24) else None

        fully_shard(self.model, mesh=mesh, shard_placement_fn=placement)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.1 / (1 + seed))

    def step(self):
        self.model(torch.randn(3, 24)).square().sum().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def state_dict(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer}

    def load_state_dict(self, state):
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self.model, self.optimizer, **parts)


def table():
    return torch.arange(35.0).view(5, 7).bfloat16()


def save_in_each_way():
    expected = {}
    line, square = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    layouts = {
        "rows": (line, [Shard(0)]),
        "columns": (line, [Shard(1)]),
        "grid": (square, [Shard(0), Shard(1)]),
        "hybrid": (square, [Replicate(), Shard(0)]),
    }
    tables = {name: distribute_tensor(table(), *layout) for name, layout in layouts.items()}
    for name in ("rows", "columns", "async", "native"):
        training = Training(len(expected), columns=name != "rows")  # each differs from the last
        training.step()
        expected[name] = copy.deepcopy(whole(training.state_dict()))
        state = {"training": training, "tables": tables}
        if name == "native":
            state["training"] = training.state_dict()
            dscheckpoint.save(state, name, group=dscheckpoint.Group())
        elif name == "async":
            writer, own = StorageWriter(), dist.new_group(backend="gloo")
            future = dcp.async_save(
                state,
                checkpoint_id=name,
                storage_writer=writer,
                planner=SavePlanner(),
                process_group=own,
            )
            training.step()
            future.result()
            assert writer.result.content_bytes > 0
        else:
            save(state, name)
    if dist.get_rank() == 0:
        torch.save(expected, "expected.pt")


def load_in_each_way():
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for columns in (False, True):
        training = Training(9, columns)
        for name, expected in torch.load("expected.pt").items():
            tables = {
                name: distribute_tensor(torch.zeros_like(table()), mesh, [Shard(int(columns))])
                for name in ("rows", "columns", "grid", "hybrid")
            }
            load({"training": training, "tables": tables}, name)
            assert_same(whole(training.state_dict()), expected)
            assert_same(whole(tables), dict.fromkeys(sorted(tables), table()))


def test_fsdp2_saved_on_four_ranks_loads_exactly_on_one_two_three_and_eight(cli):
    succeed(save_in_each_way, 4)
    for size in (1, 2, 3, 8):
        succeed(load_in_each_way, size)

    expected = torch.load("expected.pt")
    for name in ("rows", "async"):
        assert_same(whole(dscheckpoint.load(name)["training"]), expected[name])
    assert cli("verify", "columns")["ok"]
    prefix = "training.model."
    cli("load", "columns", "out.safetensors", "--only", prefix + "*", "--strip-prefix", prefix)
    assert_same(whole(safetensors.torch.load_file("out.safetensors")), expected["columns"]["model"])


def keep_or_refuse_what_differs():
    rank = dist.get_rank()
    for value in (torch.full((3,), rank), rank):
        with pytest.raises(dcp.CheckpointException) as raised:
            save({"seed": value})
        assert all(type(each) is dscheckpoint.UsageError for each in causes(raised))
        assert "seed" in str(causes(raised)[0])
    assert not os.path.exists("ckpt/manifest.json")

    def state(number):
        own = {f"stage{rank}": {"w": torch.full((2,), number), "data": bytes([number]) * 20_000}}
        own[f"stage{rank}"]["order"] = np.full(3, number)
        tied = dict.fromkeys("abc", torch.full((4,), number // 2))
        return {
            "tied": tied,
            "mean": torch.full((3,), number),
            "rng": PerRank([torch.tensor(number)]),
            **own,
        }

    writer = StorageWriter("ckpt", compare_replicas=False)
    dcp.async_save(state(rank), storage_writer=writer, planner=SavePlanner()).result()
    loaded = load(state(9))
    assert_same(loaded["rng"].value, [torch.tensor(rank)])
    assert_same(loaded[f"stage{rank}"], state(rank)[f"stage{rank}"])
    assert loaded["tied"]["b"].tolist() == [0] * 4
    assert loaded["mean"].tolist() in ([0] * 3, [1] * 3)


def fail_on_one_rank():
    mesh = init_device_mesh("cpu", (2,))
    weights = torch.from_numpy(noise(4 << 20))
    state = {"w": distribute_tensor(weights, mesh, [Shard(0)])}
    save(state)
    before = set(Path("ckpt").glob("*.shard"))
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    for failing in (0, 1):
        mine = dist.get_rank() == failing
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limit[1]) if mine else limit)
        with pytest.raises(dcp.CheckpointException, match="too large"):
            save(state, overwrite=True)
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
        with pytest.raises(dcp.CheckpointException, match="odd"):
            save(state | ({"odd": object()} if mine else {}), overwrite=True)
        planner = SavePlanner()
        if mine:
            planner.resolve_data = mock.Mock(side_effect=MemoryError("no room"))
        with pytest.raises(dcp.CheckpointException, match="no room"):
            save(state, planner=lambda: planner, overwrite=True)  # noqa: B023
    with pytest.raises(dcp.CheckpointException) as raised:
        save(state)
    assert {type(each) for each in causes(raised)} == {dscheckpoint.ExistsError}
    assert set(Path("ckpt").glob("*.shard")) == before

    save(state, "other")
    with pytest.raises(dcp.CheckpointException, match="different checkpoints"):
        load(state, ("ckpt", "other")[dist.get_rank()])
    if dist.get_rank() == 0:
        damage("ckpt", weights[3 << 20 :].numpy())
    dist.barrier()
    with pytest.raises(dcp.CheckpointException) as raised:
        load(state)
    assert list(raised.value.failures) == [1]  # the other never read that block
    assert type(causes(raised)[0]) is dscheckpoint.DamagedError


def test_values_that_differ_between_ranks_are_refused_or_kept_for_each():
    succeed(keep_or_refuse_what_differs, 2)


def test_a_failure_on_one_rank_raises_on_all_and_leaves_the_earlier_checkpoint():
    succeed(fail_on_one_rank, 2)


def save_with_no_meeting_folder(rank):
    planner, seen = SavePlanner(), []
    resolve = planner.resolve_data

    def late(item):  # rank 0 has begun the save, and waits
        if rank == 1:
            wait_until(lambda: matches("ckpt/*.pending"))
            seen.extend(matches("ckpt/*.meeting"))
        return resolve(item)

    planner.resolve_data = late
    save({"w": torch.ones(9)}, planner=lambda: planner)
    return seen


def test_the_ranks_meet_in_the_key_value_store():
    assert results_of(save_with_no_meeting_folder, 2) == [[], []]


def lose_a_rank(rank, victim):
    planner = SavePlanner()
    if rank == victim:
        planner.finish_plan = lambda plan: os.kill(os.getpid(), signal.SIGKILL)
    save({"w": torch.ones(9)}, planner=lambda: planner, overwrite=True, timeout=0.5)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_rank_fails_the_other_and_leaves_the_earlier_checkpoint(victim):
    save({"w": torch.zeros(9)})
    outcomes = run_ranks(lose_a_rank, 2, victim)
    assert outcomes[victim].exit_code == -signal.SIGKILL
    assert outcomes[1 - victim].error is not None
    assert_same(dscheckpoint.load("ckpt"), {"w": torch.zeros(9)})


def mixed_state(number):
    tensor = torch.full((2, 3), number)
    return {
        "plain": {"step": number, "names": [str(number), None], "pair": (number, tensor + 1)},
        "list": [tensor + 2, {"rate": number / 2}, [number]],
        "shapes": [torch.tensor(number), torch.zeros(0), torch.zeros(2, 0), (tensor + 3).t()],
        "arrays": {"state": np.full(3, number), "blob": bytes([number]) * 20_000},
        "numbered": {0: {"mean": tensor + 4, "count": number}},
        "empty": {},
    }


def test_a_state_round_trips_with_no_pickle_and_is_the_same_for_both_interfaces():
    def refuse(*_, **__):
        raise AssertionError("pickle was used")

    with (
        mock.patch.multiple(torch, save=refuse, load=refuse),
        mock.patch.multiple(pickle, dumps=refuse, loads=refuse, dump=refuse, load=refuse),
    ):
        save(mixed_state(1))
        dscheckpoint.save(mixed_state(1), "native")
        for path in ("ckpt", "native"):
            assert_same(load(mixed_state(2), path), mixed_state(1))
    assert_same(dscheckpoint.load("ckpt"), mixed_state(1))


def test_torchs_own_planners_work_and_leave_no_pickle_in_the_checkpoint():
    def state(number):
        return {key: mixed_state(number)[key] for key in ("plain", "list", "shapes", "arrays")}

    stream = {"stream": io.BytesIO(b"abc")}
    save(state(1) | stream, planner=dcp.DefaultSavePlanner)
    native = dscheckpoint.load("ckpt")
    assert native.pop("stream").getvalue() == b"abc"
    assert_same(native, state(1))
    assert_same(load(state(2), planner=dcp.DefaultLoadPlanner), state(1))
    found = dcp.state_dict_loader._load_state_dict_from_keys(
        "list", storage_reader=StorageReader("ckpt")
    )
    assert_same(found, {"list": state(1)["list"]})


def test_a_flat_checkpoint_from_the_command_line_loads(cli):
    safetensors.torch.save_file({"layer.weight": table()}, "in.safetensors")
    cli("save", "in.safetensors", "ckpt")
    loaded = load({"layer": {"weight": torch.zeros_like(table())}})
    assert_same(loaded, {"layer": {"weight": table()}})


def test_other_dtypes_tied_targets_and_planners_with_one_buffer_load_as_in_torch():
    class OneBuffer(LoadPlanner):
        buffer = torch.zeros_like(table())

        def resolve_tensor(self, item):
            return self.buffer

        def commit_tensor(self, item, tensor):
            self.state_dict[item.dest_index.fqn].copy_(-tensor)

    save({"a": table(), "b": table() + 1})
    assert_same(load({"a": torch.zeros(5, 7)}), {"a": table().float()})
    tied = torch.zeros_like(table())
    assert_same(load({"a": tied, "b": tied})["a"], table() + 1)
    loaded = load({name: torch.zeros_like(table()) for name in "ab"}, planner=OneBuffer)
    assert_same(loaded, {"a": -table(), "b": -(table() + 1)})


def test_what_cannot_be_done_is_refused_by_name():
    state = {"w": torch.ones(2)}
    with pytest.raises(dscheckpoint.UsageError, match="use_collectives"):
        dcp.save(state, storage_writer=StorageWriter("ckpt"), use_collectives=False)
    with pytest.raises(dcp.CheckpointException, match="enable_plan_caching"):
        save(state, planner=lambda: dcp.DefaultSavePlanner(enable_plan_caching=True))
    for path, cause in ((None, "no path"), ("memory://folder/ckpt", "URL")):
        with pytest.raises(dcp.CheckpointException, match=cause):
            save(state, path)
    assert not os.path.exists("ckpt")

    Path("ckpt").mkdir()
    with pytest.raises(dscheckpoint.IncompleteError):
        StorageReader("ckpt").read_metadata()
    dscheckpoint.save({"a": {1: 1, "1": 2}}, "ckpt")
    with pytest.raises(dcp.CheckpointException, match="two values are named 'a.1'"):
        load({"a": {1: 0}})


def test_why_a_checkpoint_cannot_be_opened_reaches_the_caller():
    state = {"w": torch.ones(2)}
    save(state, "damaged")
    os.truncate("damaged/manifest.json", 100)
    os.mkdir("empty")
    for path, kind in (
        ("damaged", dscheckpoint.DamagedError),
        ("empty", dscheckpoint.IncompleteError),
        ("absent", dscheckpoint.NotFoundError),
        ("xyz://bucket/x", dscheckpoint.UsageError),
    ):
        with pytest.raises(dcp.CheckpointException) as raised:
            load(state, path)
        assert [type(each) for each in causes(raised)] == [kind]


def test_a_writer_keeps_its_place_when_the_working_directory_changes(monkeypatch):
    writer = StorageWriter("ckpt")
    os.mkdir("elsewhere")
    monkeypatch.chdir("elsewhere")
    dcp.async_save({"w": torch.ones(2)}, storage_writer=writer, planner=SavePlanner()).result()
    assert dscheckpoint.verify("../ckpt").ok


def stepped_optimizer():
    model = nn.Linear(3, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(3)).sum().backward()
    optimizer.step()
    return model, optimizer


@pytest.mark.parametrize("partial", [False, True])
@pytest.mark.parametrize("planner", [LoadPlanner, dcp.DefaultLoadPlanner])
@pytest.mark.parametrize(
    "form",
    [
        lambda optimizer: {"optimizer": optimizer},
        lambda optimizer: {"all": [{"optimizer": optimizer.state_dict()}]},
        lambda optimizer: optimizer.state_dict(),
    ],
    ids=["stateful", "nested", "bare"],
)
def test_moments_that_a_new_optimizer_has_no_place_for_are_named(form, planner, partial):
    save(form(stepped_optimizer()[1]))
    fresh = torch.optim.Adam(nn.Linear(3, 2).parameters(), lr=0.5)
    with pytest.raises(dcp.CheckpointException, match=r"state\.0\.exp_avg") as raised:
        load(form(fresh), planner=lambda: planner(allow_partial_load=partial))
    assert type(causes(raised)[0]) is dscheckpoint.UsageError
    assert fresh.param_groups[0]["lr"] == 0.5


def test_get_state_dict_gives_a_new_optimizer_its_moments_as_the_error_advises():
    model, optimizer = stepped_optimizer()
    save({"optimizer": get_state_dict(model, optimizer)[1]})
    fresh = torch.optim.Adam((other := nn.Linear(3, 2)).parameters())
    state = load({"optimizer": get_state_dict(other, fresh)[1]})["optimizer"]
    set_state_dict(other, fresh, model_state_dict={}, optim_state_dict=state)
    assert_same(fresh.state[other.weight]["exp_avg"], optimizer.state[model.weight]["exp_avg"])


def test_whole_keys_may_be_left_out_and_a_part_of_one_only_on_request():
    save({"model": {"a": torch.ones(2), "b": 2}, "model_ema": {"a": torch.ones(2)}, "step": 3})
    assert load({"model": {"a": torch.zeros(2), "b": 0}})["model"]["b"] == 2
    with pytest.raises(dcp.CheckpointException, match="holds 'model.b', for which"):
        load({"model": {"a": torch.zeros(2)}})
    part = load({"model": {"b": 0}}, planner=lambda: LoadPlanner(allow_partial_load=True))
    assert part == {"model": {"b": 2}}


def load_a_stage_each():
    own = f"layer{dist.get_rank()}"
    save({"model": {own: torch.ones(2)}})
    assert_same(load({"model": {own: torch.zeros(2)}}), {"model": {own: torch.ones(2)}})


def test_ranks_may_share_the_values_of_one_key_between_them():
    succeed(load_a_stage_each, 2)


def test_a_plain_state_dict_gets_its_moments_as_the_error_advises_and_never_zeros():
    model, optimizer = stepped_optimizer()
    save({"optimizer": optimizer.state_dict()})
    fresh = torch.optim.Adam((other := nn.Linear(3, 2)).parameters())
    by_name = {"optimizer": get_state_dict(other, fresh)[1]}
    with pytest.raises(dcp.CheckpointException, match=r"state\.0\.exp_avg"):
        load(by_name, planner=lambda: LoadPlanner(allow_partial_load=True))
    fresh.load_state_dict(load({"optimizer": fresh.state_dict()})["optimizer"])
    assert_same(fresh.state[other.weight]["exp_avg"], optimizer.state[model.weight]["exp_avg"])
