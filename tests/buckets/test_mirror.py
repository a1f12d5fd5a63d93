"""Runs whose mirror is a bucket."""

import importlib
import shutil
import threading

import pytest

import dscheckpoint
from python.support import names_in, steps_in, wait_until
from python.test_trainer import flip, run, state_shard

from .support import generation, number_at, on_each_server


@on_each_server
def test_a_run_goes_on_from_its_bucket(server, url):
    for step in (1, 2, 3):
        with dscheckpoint.Manager("run", mirror=url, keep_last=2) as manager:
            assert (manager.restore_latest() or [0])[0] == step - 1
            manager.save_async(step, generation(step))
        shutil.rmtree("run")
    assert [each.step for each in dscheckpoint.Manager(url).steps()] == [2, 3]
    assert number_at(f"{url}/step-00000003") == 3


@pytest.mark.filterwarnings("ignore::dscheckpoint.CheckpointWarning")
def test_a_server_that_hangs_or_refuses_blocks_no_save_and_loses_no_step(url, proxy):
    answers = threading.Event()
    manager = dscheckpoint.Manager("run", mirror=url, keep_last=1)
    manager.save(1, generation(1))
    manager.wait_for_mirror()
    before = len(proxy.seen)
    proxy.decide = lambda _: answers.wait(60) and "denied"
    manager.save(2, generation(2))
    wait_until(lambda: len(proxy.seen) > before)
    with pytest.warns(dscheckpoint.CheckpointWarning, match="is behind.*step 1 was the last"):
        for step in (3, 4, 5):
            manager.save(step, generation(step))
    assert steps_in("run") == [2, 5]
    answers.set()
    with pytest.raises(dscheckpoint.StorageError, match="lacks .* HTTP 403"):
        manager.close()
    proxy.decide = lambda _: None
    assert dscheckpoint.Manager("new", mirror=url).restore_latest()[0] == 1


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_trainer_whose_folder_is_deleted_resumes_exactly_from_its_mirror(server, url, ranks):
    train = importlib.import_module("python.trainer_jobs").train
    job = {"install": {"mirror": url}, "save_total_limit": 2}
    wanted, _, _ = run(train, ranks, "stock", 14, install=None)
    run(train, ranks, "run", 14, until=6, **job)
    shutil.rmtree("run")
    assert run(train, ranks, "run", 14, until=10, resume=True, **job)[1] == 7
    flip(state_shard("run/checkpoint-10"))
    found, first, warned = run(train, ranks, "run", 14, resume=True, **job)
    assert (found, first) == (wanted, 11) and "the mirror's copy of checkpoint-10" in warned[0]
    kept = ["checkpoint-12", "checkpoint-14"]
    assert names_in("run") == [*kept, "damaged-checkpoint-10"]
    assert sorted({name.split("/")[0] for name in server.names(url)}) == kept
