"""Two ranks, each on a client of its own."""

import itertools
import os
import signal
import threading
import time

import pytest

import dscheckpoint

from .support import PATIENCE_SECONDS, SAVING, assert_no_litter, forking, load, number_of, weight_of


class LocalStore:
    """A key-value store in a folder that is not on the network. It stands in for torch's, as torch
    takes too long to import in the guest."""

    def __init__(self, folder):
        self.folder = folder

    def path_of(self, key):
        return self.folder / key.replace("/", "_")

    def set(self, key, value):
        draft = self.path_of(f"{key}.{os.getpid()}.{threading.get_ident()}")
        draft.write_bytes(value)
        draft.replace(self.path_of(key))

    def append(self, key, value):
        with self.path_of(key).open("ab", buffering=0) as file:
            file.write(value)

    def get(self, key):
        try:
            return self.path_of(key).read_bytes()
        except FileNotFoundError:
            return None

    def remove(self, key):
        self.path_of(key).unlink(missing_ok=True)


@pytest.fixture(params=["folder", "key-value store"])
def launch(request, views, start, tmp_path):
    """Starts `work(group, folder)` on both clients."""

    def run(work, rank, timeout):
        group = dscheckpoint.Group(rank=rank, size=2, job="test", timeout=timeout)
        if request.param != "folder":
            group._native.set_store(LocalStore(tmp_path))
        return work(group, views[rank])

    def launch(work, timeout=100, **options):
        return [start(run, work, rank, timeout, **options) for rank in (0, 1)]

    return launch


def share_of(number, rank):
    weight = weight_of(number)
    half = len(weight) // 2
    piece = ((rank * half,), weight[rank * half :][:half])
    return {"number": number, "weight": dscheckpoint.Sharded(weight.shape, [piece])}


def test_ranks_that_are_late_in_turn_save_and_overwrite(views, launch):
    def work(group, folder):
        for number in range(4):
            time.sleep(0.1 * (number % 2 == group.rank))
            path = folder / f"ckpt-{number // 2}"
            state = share_of(number, group.rank)
            result = dscheckpoint.save(state, path, overwrite=True, group=group, **SAVING)
            assert result.statistics.warnings == ()

    for rank in launch(work):
        rank.result()
    for index in range(2):
        assert load(views.b / f"ckpt-{index}") == 2 * index + 1
        assert_no_litter(views.server / f"ckpt-{index}")


def test_ranks_rotate_steps_and_resume_together(views, launch):
    def work(group, folder):
        with dscheckpoint.Manager(folder / "run", keep_last=1, group=group, **SAVING) as run:
            assert run.restore_latest() is None
            for step in (1, 2):
                run.save_async(step, share_of(step, group.rank)).wait()
                assert number_of(run.restore_latest()[1]) == step

    for rank in launch(work):
        rank.result()
    assert [each.parent.name for each in views.server.glob("run/*/*.json")] == ["step-00000002"]


def test_ranks_agree_to_save_on_time_and_on_a_signal_to_one(views, launch):
    barrier = forking.Barrier(2)  # as a collective in each step of training

    def work(group, folder):
        saved = []
        options = {"every_seconds": 1, "preemption": True, "group": group, **SAVING}
        with pytest.raises(SystemExit), dscheckpoint.Manager(folder / "run", **options) as run:
            for step in itertools.count(1):
                barrier.wait(PATIENCE_SECONDS)
                time.sleep(0.05)
                if run.maybe_save(step, share_of(step, group.rank)):
                    saved.append(step)
                    if len(saved) == 1 and group.rank == 1:
                        signal.raise_signal(signal.SIGTERM)
        return saved, step

    first, second = (rank.result() for rank in launch(work, forked=True))
    assert first == second
    assert load(views.b / f"run/step-{first[1]:08}") == first[1]


def test_a_ranks_failure_reaches_the_other_and_the_next_save_works(views, launch):
    def work(group, folder):
        state = share_of(1, group.rank) | ({"bad": object()} if group.rank == 1 else {})
        with pytest.raises(dscheckpoint.UsageError, match="bad"):
            dscheckpoint.save(state, folder / "ckpt", group=group, **SAVING)
        dscheckpoint.save(share_of(2, group.rank), folder / "ckpt", group=group, **SAVING)

    for rank in launch(work):
        rank.result()
    assert load(views.b / "ckpt") == 2


@pytest.mark.parametrize("absent", [0, 1])
def test_a_rank_that_never_comes_is_named_after_the_timeout(launch, absent):
    def work(group, folder):
        if group.rank != absent:
            with pytest.raises(dscheckpoint.IncompleteError, match=f"rank {absent} did not come"):
                dscheckpoint.save(share_of(1, group.rank), folder / "ckpt", group=group, **SAVING)

    for rank in launch(work, timeout=0.5):
        rank.result()


@pytest.mark.parametrize("launch", ["folder"], indirect=True)
def test_a_rank_that_is_slower_than_the_timeout_is_waited_for(launch):
    def work(group, folder):
        return group._gather(folder, lambda: time.sleep(10 * group.rank) or group.rank, list)

    assert [rank.result() for rank in launch(work, timeout=8)] == [[0, 1], [0, 1]]
