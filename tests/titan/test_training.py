"""dscheckpoint.torchtitan in the real trainer."""

import os
import shutil
import signal
import threading
from pathlib import Path

import pytest
import torch

import dscheckpoint
from dscheckpoint import DamagedError, Preempted, UsageError
from python.adapters.test_trainer import flip, state_shard
from python.support import assert_same, names_in, seeded_random

from .job import Stock, hash_of, outcomes, run, write_assets

LAYOUTS = {
    "fsdp": {},
    "replicated": {"data_parallel_replicate_degree": 2},
    "tensor": {"tensor_parallel_degree": 2},
    "pipeline": {"pipeline_parallel_degree": 2},
}


@pytest.fixture(autouse=True)
def assets(work):
    write_assets()


def step(number, out="out"):
    return Path(out, "checkpoint", f"step-{number:08}").absolute()


def kept(out="out"):
    return [each.step for each in dscheckpoint.Manager(Path(out, "checkpoint")).steps()]


def errors(ended, kind):
    assert all(isinstance(each.error, kind) for each in ended), [each.trace for each in ended]
    return [str(each.error) for each in ended]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_run_with_a_flipped_bit_and_kills_ends_as_a_stock_one(cli, layout):
    job = {"layout": LAYOUTS[layout], "ema": layout == "fsdp"}
    wanted = run("stock", 12, manager=Stock, interval=100, **job)
    run("out", 12, until=4, **job)
    flip(state_shard(step(4)))
    resumed = run("out", 12, until=4, **job)
    assert resumed.first == 3 and resumed.warned[0].startswith("passing over")
    generator = seeded_random()
    for last in (6, 8):
        delay = generator.uniform(0, 0.2)

        def kill_soon(_rank, engine, last=last, delay=delay):
            if engine.num_completed_steps == last:
                threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
            elif engine.num_completed_steps == last + 3:
                threading.Event().wait()

        assert outcomes("out", 12, at_step=kill_soon, **job)[0].exit_code == -signal.SIGKILL
    found = run("out", 12, async_mode="async_with_pinned_mem", **job)
    assert found.first >= 7 and found.state == wanted.state
    assert cli("verify", step(12))["ok"]


@pytest.mark.parametrize("layout", ["fsdp", "pipeline"])
def test_a_run_goes_from_the_stock_manager_to_ours_and_back(layout):
    job = {"layout": LAYOUTS[layout]}
    wanted = run("stock", 6, manager=Stock, interval=100, **job)
    run("out", 6, manager=Stock, until=2, **job)
    assert run("out", 6, until=4, **job).first == 3
    dscheckpoint.convert("out/checkpoint", "left/checkpoint/step-4", native=True)
    found = run("left", 6, manager=Stock, **job)
    assert (found.first, found.state) == (5, wanted.state)

    shutil.copytree("left/checkpoint/step-6", "out/checkpoint/step-6")
    resumed = run("out", 6, load_only=True, **job)
    assert resumed.first == 5 and "load_step=6" in resumed.warned[0]
    named = run("out", 6, load_step=6, **job)
    assert (named.first, named.state) == (None, wanted.state)


def test_a_flipped_bit_in_a_stock_checkpoint_stops_every_rank():
    run("out", 2, manager=Stock)
    flip("out/checkpoint/step-2/__1_0.distcp")
    assert all("__1_0.distcp" in each for each in errors(outcomes("out", 4), DamagedError))


def test_four_ranks_resume_on_two():
    saved = run("out", 2, ranks=4)
    found = run("out", 2, layout=LAYOUTS["tensor"], exclude_from_loading=["dataloader"])
    assert not any("single process" in each for each in found.others_warned)
    assert found.first is None and found.state[0] == saved.state[0]


def test_retention_spares_the_exempt_steps():
    from torchtitan.config import Function

    exempt = Function.Config(fn=lambda number: number == 2)
    run("out", 5, interval=1, keep_latest_k=2, purge_exempt=exempt, async_mode="disabled")
    assert kept() == [2, 4, 5]


def test_a_model_only_step_starts_another_run_and_resumes_none():
    trained = run("out", 3, last_save_model_only=True, export_dtype="bfloat16")
    halves = {name: each.bfloat16() for name, each in trained.weights.items()}
    assert_same(dict(sorted(dscheckpoint.load(step(3)).items())), halves)
    assert all("holds only the model" in each for each in errors(outcomes("out", 6), UsageError))
    assert run("out", 3, load_step=2).state == trained.state
    started = run("next", 0, initial_load_path=str(step(3).with_name("step-00000002")))
    weights = {name: dscheckpoint.load(step(2))[name] for name in halves}
    assert hash_of(started.weights) == hash_of(weights)


def test_a_seed_checkpoint_gives_the_weights_alone():
    seed = run("out", 4, ranks=1, seed_only=True, last_save_model_only=True)
    assert hash_of(run("out", 0).weights) == hash_of(seed.weights)
    assert run("out", 2).first == 1
    flip(state_shard(step(2)))
    assert all("load_step=0" in each for each in errors(outcomes("out", 4), UsageError))


def test_the_export_for_hugging_face_equals_the_stock_one_and_loads_again():
    options = {"last_save_model_only": True, "last_save_in_hf": True}
    trained = run("out", 2, **options)
    run("stock", 2, manager=Stock, **options)
    (theirs,) = Path("stock/checkpoint/step-2").glob("*.safetensors")
    (ours,) = Path("out/checkpoint/step-2").glob("*.safetensors")
    assert_same(*(dict(sorted(dscheckpoint.load(each).items())) for each in (ours, theirs)))
    again = run("next", 0, initial_load_in_hf=True, initial_load_path=str(ours.parent.absolute()))
    assert hash_of(again.weights) == hash_of(trained.weights)


def test_a_preempted_run_goes_on_from_its_mirror(url):
    def signal_one_rank(rank, engine):
        if (rank, engine.num_completed_steps) == (1, 3):
            signal.raise_signal(signal.SIGTERM)

    job = {"interval": 100, "preemption": True, "mirror": url}
    wanted = run("stock", 12, manager=Stock, interval=100)
    ended = outcomes("out", 12, at_step=signal_one_rank, **job)
    errors(ended, Preempted)
    shutil.rmtree("out")
    found = run("out", 12, **job)
    assert (found.first, found.state) == (ended[0].error.step + 1, wanted.state)


def test_the_folder_may_be_a_bucket(url):
    wanted = run("stock", 4, manager=Stock, interval=100)
    run("out", 4, until=2, folder=url)
    found = run("out", 4, folder=url)
    assert (found.first, found.state) == (3, wanted.state)
    assert not Path("out/checkpoint").exists()


def test_a_failure_on_one_rank_ends_the_others_save_at_once():
    def fail(rank, engine):
        if rank == 1 and engine.num_completed_steps == 2:
            engine.checkpointer.states["dataloader"].state_dict = lambda: {"broken": 1 / 0}

    first, second = outcomes("out", 4, at_step=fail)
    assert isinstance(second.error, ZeroDivisionError) and "rank 1" in str(first.error)
    assert not Path("out/checkpoint").exists() or names_in("out/checkpoint") == []


def test_old_steps_are_pruned():
    run("out", 3, interval=1, drop="optimizer", keep_whole=1)
    with pytest.warns(dscheckpoint.CheckpointWarning, match="pruned"):
        old = dscheckpoint.load(step(1))
    assert "optimizer" not in old and any(map(torch.is_tensor, old.values()))
    assert "optimizer" in dscheckpoint.load(step(3))
