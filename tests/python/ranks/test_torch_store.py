"""Ranks that talk through torch.distributed's TCPStore, which rank 0 holds."""

import glob
import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import dscheckpoint
from dscheckpoint import Group, IncompleteError, PerRank

from ..launch import free_address, results_of, run_ranks
from ..support import matches, names_in, wait_until


@pytest.fixture
def join():
    address = free_address()

    def join(**settings):
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        dist.init_process_group("gloo", address, rank=rank, world_size=size)
        return Group(**settings)

    return join


def store():
    return dist.distributed_c10d._get_default_store()


def test_saves_leave_no_key_and_no_meeting_folder(join):
    def work(rank):
        group = join()
        dist.barrier()
        before, seen = store().num_keys(), set()
        with dscheckpoint.Manager("run", keep_last=1, group=group) as run:
            for step in range(5):
                pending = run.save_async(step, PerRank(torch.full((9,), rank + step)))
                while not pending.done():
                    seen.update(glob.glob("run/*/*.meeting"))
            step, state = run.restore_latest()
        dist.barrier()
        return step, int(state.value[0]), seen, rank or store().num_keys() - before <= 0

    assert results_of(work, 3, gloo=False) == [(4, 4 + r, set(), r or True) for r in range(3)]


def test_a_report_longer_than_the_store_takes_at_once(join):
    def work(rank):
        dscheckpoint.save(PerRank(str(rank) * 9_000_000), "ckpt", group=join())

    results_of(work, 2, gloo=False)
    assert dscheckpoint.load("ckpt").by_rank[1] == "1" * 9_000_000


def test_a_background_save_goes_on_while_the_job_waits_in_the_store(join):
    def work(rank):
        pending = dscheckpoint.save_async(PerRank(rank), "ckpt", group=join())
        if rank == 0:
            pending.wait()
            store().set("saved", "yes")
        store().wait(["saved"])
        pending.wait()
        dist.barrier()

    results_of(work, 2, gloo=False)


def test_a_group_outlasts_its_process_group_and_frees_the_port(join):
    def work(rank):
        group = join()
        pending = dscheckpoint.save_async(PerRank(rank), "during", group=group)
        dist.destroy_process_group()
        pending.wait()
        dscheckpoint.save(PerRank(rank), "after", group=group)
        time.sleep(0.5 * rank)  # until the first server has gone
        dscheckpoint.save(PerRank(rank), "again", group=join())

    results_of(work, 2, gloo=False)
    assert all(dscheckpoint.load(name).by_rank == {0: 0, 1: 1} for name in names_in("."))
    assert names_in(".") == ["after", "again", "during"]


def test_ranks_may_know_one_folder_by_different_paths(join):
    Path("disk").mkdir()
    for rank in range(2):
        Path(f"mount{rank}").symlink_to("disk")
    results_of(lambda r: dscheckpoint.save(PerRank(r), f"mount{r}/c", group=join()), 2, gloo=False)
    assert dscheckpoint.load("disk/c").by_rank == {0: 0, 1: 1}


def test_ranks_that_share_no_folder_are_told_so(join):
    def work(rank):
        group = join(timeout=2)
        with pytest.raises(IncompleteError, match="this rank does not find it there"):
            dscheckpoint.save(PerRank(torch.ones(9)), f"machine{rank}/ckpt", group=group)

    results_of(work, 2, gloo=False)
    assert names_in(".") == []


@pytest.mark.parametrize(
    ("victim", "sent", "words"),
    [
        (0, signal.SIGKILL, "key-value store is gone"),
        (0, signal.SIGSTOP, "it does not answer"),
        (1, signal.SIGKILL, "rank 1 stopped giving signs of life"),
    ],
)
def test_a_rank_that_dies_fails_the_other(join, victim, sent, words):
    def work(rank):
        weight = torch.nn.Parameter(torch.zeros(9))
        Path(f"{rank}.pid").write_text(str(os.getpid()))
        pending = dscheckpoint.save_async(
            PerRank(weight), "ckpt", True, group=join(timeout=2), overlap=torch.optim.SGD([weight])
        )
        if rank == victim:  # before its fence, and so before the commit
            wait_until(lambda: len(matches("ckpt/*.shard")) > 1)
            os.kill(os.getpid(), sent)
            threading.Event().wait()
        try:
            pending.wait()
        finally:
            if sent == signal.SIGSTOP:
                os.kill(int(Path("0.pid").read_text()), signal.SIGKILL)

    torch.optim.SGD([torch.zeros(1)])  # its slow imports
    dscheckpoint.save(torch.ones(1), "ckpt")
    error = run_ranks(work, 2, gloo=False)[1 - victim].error
    assert isinstance(error, IncompleteError) and words in str(error), error
    assert dscheckpoint.load("ckpt") == 1
