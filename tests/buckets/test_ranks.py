"""Ranks that share nothing but a bucket."""

import os
import signal
import time
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import dscheckpoint
from dscheckpoint.dcp import LoadPlanner, SavePlanner, StorageReader, StorageWriter
from python.launch import results_of, run_ranks
from python.support import described, manifest, names_in, wait_until

from .support import generation, litter, number_at, on_each_server


def model(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(37, 50), torch.nn.Linear(50, 3))


def sharded_state(seed):
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    return fully_shard(model(seed), mesh=mesh).state_dict()


@on_each_server
@pytest.mark.parametrize("through_dcp", [False, True])
def test_four_ranks_save_an_fsdp2_state_and_two_load_it(server, url, through_dcp):
    def save(_):
        if through_dcp:
            dcp.save(sharded_state(1), storage_writer=StorageWriter(url), planner=SavePlanner())
        else:
            dscheckpoint.save(sharded_state(1), url, group=dscheckpoint.Group())

    def load(_):
        state = sharded_state(2)
        if through_dcp:
            dcp.load(state, storage_reader=StorageReader(url), planner=LoadPlanner())
        else:
            dscheckpoint.load(url, into=state, group=dscheckpoint.Group())
        return described({name: each.full_tensor() for name, each in state.items()})

    results_of(save, 4)
    assert results_of(load, 2) == 2 * [described(dict(model(1).state_dict()))]
    assert litter(server, url) == [] and names_in(".") == []


def group_of(rank, job, **more):
    return dscheckpoint.Group(rank=rank, size=3, job=job, **more)


def test_ranks_rotate_and_resume_a_run(server, url):
    def train(rank):
        with dscheckpoint.Manager(url, keep_last=1, group=group_of(rank, "a")) as run:
            for step in (1, 2):
                run.save_async(step, dscheckpoint.PerRank(generation(rank + step)))
            step, state = run.restore_latest()
        return step, state.value["number"]

    assert results_of(train, 3, gloo=False) == [(2, 2), (2, 3), (2, 4)]
    assert len(server.names(url)) == 5


@pytest.mark.parametrize("meeting", ["store", "bucket"])
def test_a_signal_to_one_rank_saves_all_to_the_bucket(server, url, meeting):
    def train(rank):
        named = {} if meeting == "store" else {"rank": rank, "size": 2, "job": "job"}
        with dscheckpoint.Manager(url, preemption=True, group=dscheckpoint.Group(**named)) as run:
            for step in range(1, 100_000):
                if (rank, step) == (1, 5):
                    signal.raise_signal(signal.SIGTERM)
                torch.distributed.barrier()
                run.maybe_save(step, {"step": step})

    first, second = (each.error for each in run_ranks(train, 2))
    assert isinstance(first, dscheckpoint.Preempted) and first.step == second.step
    assert dscheckpoint.Manager(url).restore_latest() == (first.step, {"step": first.step})


@pytest.mark.parametrize("victim", [0, 2])
def test_a_killed_rank_fails_the_others_and_is_cleared_away(server, url, monkeypatch, victim):
    monkeypatch.setenv("DSCHECKPOINT_S3_LEASE", "1")
    dscheckpoint.save(generation(1), url)

    def save(rank):
        weight = torch.nn.Parameter(torch.zeros(9))
        pending = dscheckpoint.save_async(
            dscheckpoint.PerRank(weight),
            url,
            overwrite=True,
            group=group_of(rank, "a", timeout=2),
            overlap=torch.optim.SGD([weight]),
        )
        if rank == victim:  # before its fence, and so before the commit
            server.client = server.client_of(
                "s3"
            )  # the parent's connections are not this process's
            wait_until(lambda: any(name.endswith(".shard") for name in litter(server, url)))
            os.kill(os.getpid(), signal.SIGKILL)
        pending.wait()

    torch.optim.SGD([torch.zeros(1)])  # its slow imports
    outcomes = run_ranks(save, 3, gloo=False)
    assert outcomes.pop(victim).exit_code == -signal.SIGKILL
    assert all(f"rank {victim} " in str(each.error) for each in outcomes), outcomes
    assert number_at(url) == 1
    time.sleep(2.1)
    dscheckpoint.save(generation(2), url, overwrite=True)
    assert litter(server, url) == []


@on_each_server
def test_ranks_mirror_an_indexed_step_together_and_another_number_resumes_it(server, url):
    whole = torch.randn(66_000, 160, generator=torch.Generator().manual_seed(0))  # 42 MB

    def rows_of(tensor, rank, size):
        pieces = [((row, 0), tensor[row : row + 1]) for row in range(rank, len(tensor), size)]
        return {"w": dscheckpoint.Sharded(tensor.shape, pieces)}

    def train(rank):
        warnings.simplefilter("error")  # rank 0 warns if it has to send another rank's shards
        with dscheckpoint.Manager("run", mirror=url, group=dscheckpoint.Group()) as run:
            run.save_async(1, rows_of(whole, rank, 3))

    def resume(rank):
        found = torch.zeros_like(whole)
        with dscheckpoint.Manager("empty", mirror=url, group=dscheckpoint.Group()) as run:
            step, _ = run.restore_latest(into=rows_of(found, rank, 2))
        return step, torch.equal(found[rank::2], whole[rank::2]), found[1 - rank :: 2].any().item()

    results_of(train, 3)
    assert manifest("run/step-00000001")["index"]["tilings"] == [
        [[0, [0, 0], [1, 160], [0, 3, 1], [0, 22_000, 0]]]
    ]
    assert results_of(resume, 2) == 2 * [(1, True, False)]
    assert litter(server, f"{url}/step-00000001") == []
