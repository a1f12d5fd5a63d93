"""Runs whose mirror is a bucket."""

import importlib
import os
import shutil
import threading
from functools import partial

import numpy as np
import pytest

import dscheckpoint
from python.adapters.test_trainer import flip, run, state_shard
from python.support import names_in, steps_in, wait_until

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
    assert (found, first) == (wanted, 11) and "passing over step 10" in warned[0]
    kept = ["checkpoint-12", "checkpoint-14"]
    assert names_in("run") == ["_superseded-1-checkpoint-10", *kept]
    assert sorted({name.split("/")[0] for name in server.names(url) if "/" in name}) == kept


def test_a_trainer_resumes_from_a_url_that_it_names(server, url):
    train = importlib.import_module("python.trainer_jobs").train
    wanted, _, _ = run(train, 1, "stock", 8, install=None)
    run(train, 1, "run", 8, until=6, install={"mirror": url})
    assert run(train, 1, "one", 8, resume=url)[:2] == (wanted, 7)
    assert names_in("one") == ["checkpoint-8"]
    job = {"resume": f"{url}/checkpoint-4", "install": {"mirror": url}}
    assert run(train, 1, "two", 8, **job)[:2] == (wanted, 5)
    steps = dscheckpoint.Manager(url).steps()
    assert [each.step for each in steps if each.superseded] == [6]


@pytest.mark.filterwarnings("ignore::dscheckpoint.CheckpointWarning")
@pytest.mark.parametrize("kept", [20, int(os.environ.get("DSCHECKPOINT_KEPT_STEPS", 100))])
def test_a_resume_and_a_mirrored_save_take_few_requests_however_many_steps_are_kept(
    url, proxy, kept
):
    def launch(folder):
        return dscheckpoint.Manager(folder, mirror=url, keep_last=kept, keep_best=2)

    def requests_of(work):
        before = len(proxy.seen)
        work()
        manager.wait_for_mirror()
        return [each for each in proxy.seen[before:] if ".shard" not in each.target]

    with launch("run") as manager:
        for step in range(kept):
            manager.save(step, generation(step), metric=-step)
    for step, folder in enumerate(["run", "new disk"], kept):
        with launch(folder) as manager:
            assert len(requests_of(manager.restore_latest)) <= 40
            assert len(requests_of(partial(manager.save, step, generation(step)))) <= 40
    assert [each.step for each in dscheckpoint.Manager(url).steps()] == list(range(2, kept + 2))


def test_a_resume_checks_many_shards_by_a_listing_and_still_misses_none(server, url, proxy):
    state = {str(number): np.full(4096, number, np.uint8) for number in range(200)}
    with dscheckpoint.Manager(url, shard_size=4096) as manager:
        for step in (1, 2):
            assert manager.save(step, state).shard_count == len(state)
    before = len(proxy.seen)
    assert dscheckpoint.Manager(url).restore_latest(only="7")[0] == 2
    assert len(proxy.seen) - before <= 40
    last = max(name for name in server.names(f"{url}/step-00000002") if name.endswith(".shard"))
    server.put(f"{url}/step-00000002/{last}", b"cut short")
    with pytest.warns(dscheckpoint.CheckpointWarning, match="passing over step 2.*wrong size"):
        assert dscheckpoint.Manager(url).restore_latest(only="7")[0] == 1


@pytest.mark.filterwarnings("ignore::dscheckpoint.CheckpointWarning")
def test_the_index_never_hides_a_step_that_was_saved_again(url):
    def latest():
        step, state = dscheckpoint.Manager(url).restore_latest()
        return step, state["job"]

    manager = dscheckpoint.Manager(url)
    for step in range(8):
        manager.save(step, {"job": "first"})
    dscheckpoint.Manager(url).save(2, {"job": "second"})
    assert latest() == (2, "second")
    assert dscheckpoint.load(f"{url}/_superseded-1-step-00000002") == {"job": "first"}
    assert dscheckpoint.Manager(url).restore(5) == (5, {"job": "first"})


@pytest.mark.filterwarnings("ignore::dscheckpoint.CheckpointWarning")
@pytest.mark.parametrize("victim", [".shard", "manifest.json"])
def test_a_damaged_step_in_a_bucket_is_set_aside_with_all_its_bytes(server, url, cli, victim):
    def contents(step):
        place = f"{url}/{step}"
        return {name: server.get(f"{place}/{name}") for name in server.names(place)}

    with dscheckpoint.Manager(url) as manager:
        for step in (1, 2):
            manager.save(step, generation(step))
    name, content = next(e for e in contents("step-00000002").items() if e[0].endswith(victim))
    at = len(content) // 2
    server.put(f"{url}/step-00000002/{name}", content[:at] + b"damage" + content[at + 6 :])
    damaged = contents("step-00000002")
    with dscheckpoint.Manager(url) as manager:
        assert manager.restore_latest()[0] == 1
        manager.save(2, generation(3))
    assert contents("_superseded-1-step-00000002") == damaged
    assert number_at(f"{url}/step-00000002") == 3
    assert len(contents("step-00000002")) == len(damaged)
    cli("gc", url, "--superseded")
    assert contents("_superseded-1-step-00000002") == {}
