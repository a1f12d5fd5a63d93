"""Retention, resuming, and the list, latest and gc commands."""

import fcntl
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import dscheckpoint
from dscheckpoint import CheckpointWarning, DamagedError, Manager, UsageError

from ..support import (
    MIB,
    assert_same,
    damage,
    has_shard,
    kill_during_save,
    measured,
    names_in,
    noise,
    steps_in,
    wait_until,
)

pytestmark = pytest.mark.filterwarnings("error::dscheckpoint.CheckpointWarning")


def state_at(step):
    return {"w": noise(8192, step), "step": step}


def run_with(*steps, **options):
    run = Manager("run", **options)
    for step in steps:
        run.save(step, state_at(step))
    return run


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_a_run_that_never_saved_restores_none_and_creates_nothing():
    with Manager("run") as run:
        assert run.restore_latest() is None
        assert run.steps() == []
    assert names_in(".") == []


LOSSES = [float("nan"), 5, 1, 9, 2, None, 7, 6]


@pytest.mark.parametrize(
    ("rules", "kept"),
    [
        ({}, [1, 2, 3, 4, 5, 6, 7, 8]),
        ({"keep_last": 3}, [6, 7, 8]),
        ({"keep_last": 1, "keep_every": 3}, [3, 6, 8]),
        ({"keep_last": 1, "keep_best": 2}, [3, 5, 8]),
        ({"keep_last": 1, "keep_best": 1, "best": "max"}, [4, 8]),
    ],
)
def test_retention_holds_across_restarts(rules, kept):
    for steps in (range(1, 5), range(5, 9)):
        with Manager("run", **rules) as run:
            for step in steps:
                save = run.save if step % 3 else run.save_async
                save(step, state_at(step), metric=LOSSES[step - 1])
    assert steps_in("run") == kept
    for step in kept:
        assert_same(dscheckpoint.load(f"run/step-{step:08}"), state_at(step))


def test_a_step_and_a_metric_may_be_tensors():
    run = Manager("run")
    run.save(np.int64(3), 0, metric=torch.tensor(0.5), metadata={"note": "a"})
    assert [(info.step, info.metric) for info in run.steps()] == [(3, 0.5)]
    assert dscheckpoint.metadata(run.path_of(torch.tensor(3))) == {"note": "a"}


def test_with_keep_one_the_old_step_stays_while_the_next_runs_and_when_it_fails():
    run = run_with(1, keep_last=1)
    weight = torch.nn.Parameter(torch.ones(MIB))
    run.save_async(2, weight, overlap=torch.optim.SGD([weight]))
    wait_until(lambda: has_shard(run.path_of(2)))
    assert dscheckpoint.verify(run.path_of(1)).ok
    torch.nn.init.zeros_(weight)
    with pytest.raises(UsageError, match="was changed"):
        run.wait()
    assert steps_in("run") == [1]
    assert_same(run.restore_latest(), (1, state_at(1)))


def test_the_step_just_saved_is_the_latest_whatever_its_number_and_the_file_times():
    run = run_with(600, 700, keep_last=2)
    for path in Path("run").rglob("*"):
        os.utime(path, (0, 4e9 if "600" in str(path) else 1))
    with pytest.warns(CheckpointWarning, match="2 higher steps, up to step 700"):
        run.save(100, state_at(100))
    assert steps_in("run") == [100, 700]
    with pytest.warns(CheckpointWarning, match="passing over step 700"):
        assert_same(Manager("run").restore_latest(), (100, state_at(100)))


def test_saving_a_step_again_replaces_it():
    run = run_with(1, 2)
    run.save(1, "again")
    with pytest.warns(CheckpointWarning, match="passing over step 2"):
        assert run.restore_latest() == (1, "again")


@pytest.mark.parametrize("call", ["close", "wait", "save", "save_async", "restore_latest"])
def test_the_next_call_raises_the_failure_of_a_dropped_handle(call):
    run = run_with(1, keep_last=1)
    run.path_of(2).write_text("in the way")
    wait_until(run.save_async(2, 0).done)
    with pytest.raises(dscheckpoint.Error, match="earlier background save failed"):
        getattr(run, call)(*((3, 0) if call.startswith("save") else ()))
    run.close()
    assert Manager("run").restore_latest()[0] == 1


def test_closing_frees_the_staging_memory_also_after_a_failure():
    held = measured("""
        state = np.ones(64 << 20, np.uint8)
        open("file", "w").close()
        dscheckpoint.save(state, "warm")
        before = memory("VmRSS")
        for root in ("run", "file/run"):
            try:
                with dscheckpoint.Manager(root) as run:
                    run.save_async(1, state)
            except dscheckpoint.ExistsError:
                pass
            print(memory("VmRSS") - before)
    """)
    assert len(held) == 2 and max(held) < 32 * MIB


def test_200_cycles_keep_descriptors_and_memory_flat():
    numbers = measured("""
        import os
        state = {str(index): np.ones(1024) for index in range(64)}
        with dscheckpoint.Manager("run", keep_last=2) as run:
            for step in range(1, 221):
                run.save_async(step, state)
                if step in (20, 220):
                    run.restore_latest(into=state)
                    print(len(os.listdir("/proc/self/fd")), memory("VmRSS"))
    """)
    assert numbers[2] == numbers[0]
    assert numbers[3] - numbers[1] < 4 * MIB
    assert steps_in("run") == [219, 220]


def test_files_and_checkpoints_that_the_run_did_not_write_are_never_deleted(cli):
    run = run_with(1, keep_last=1)
    shutil.copytree(run.path_of(1), "run/best")
    shutil.copytree(run.path_of(1), run.path_of(50))
    dscheckpoint.save("by hand", run.path_of(60))
    Manager("other").save(70, "another run's")
    shutil.copytree("other/step-00000070", run.path_of(70))
    own = files_in(run.path_of(1))
    run.path_of(80).mkdir()
    for folder in (run.root, run.path_of(1), run.path_of(80)):
        (folder / "notes.txt").write_text("mine")
    foreign = {path: data for path, data in files_in(run.root).items() if path not in own}
    run.save(2, 0)
    run.save(3, 0)
    cli("gc", "run")
    with pytest.raises(dscheckpoint.ExistsError):
        run.save(60, 0)
    assert foreign.items() <= files_in(run.root).items()
    assert names_in(run.path_of(1)) == ["notes.txt"]
    assert not run.path_of(2).exists()


def test_after_a_kill_it_resumes_from_the_last_whole_step_and_clears_the_remains():
    run = run_with(1)
    kill_during_save("run", 2)
    with pytest.warns(CheckpointWarning, match="passing over step 2") as caught:
        assert_same(run.restore_latest(), (1, state_at(1)))
    assert caught[0].filename == __file__
    run.save(3, 0)
    assert steps_in("run") == [1, 3]


def test_a_kill_during_the_first_save_restores_none():
    kill_during_save("run", 1)
    with pytest.warns(CheckpointWarning):
        assert Manager("run").restore_latest() is None


DAMAGE = {
    "bit": lambda folder, step: damage(folder, state_at(step)["w"]),
    "no_shard": lambda folder, _: next(folder.glob("*.shard")).unlink(),
    "short_shard": lambda folder, _: os.truncate(next(folder.glob("*.shard")), 4096),
    "empty_manifest": lambda folder, _: os.truncate(folder / "manifest.json", 0),
    "no_manifest": lambda folder, _: (folder / "manifest.json").unlink(),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_step_is_passed_over_until_all_are(kind):
    run = run_with(1, 2)
    DAMAGE[kind](run.path_of(2), 2)
    into = {"w": np.zeros(8192, np.uint8)}
    with pytest.warns(CheckpointWarning, match="passing over step 2"):
        assert_same(run.restore_latest(into), (1, state_at(1)))
    assert_same(into["w"], state_at(1)["w"])
    DAMAGE[kind](run.path_of(1), 1)
    with pytest.warns(CheckpointWarning), pytest.raises(DamagedError, match="every checkpoint"):
        run.restore_latest()


def test_damage_is_passed_over_under_a_path_that_is_not_utf8():
    run = Manager(os.fsdecode(b"run\xff"))
    for step in (1, 2):
        run.save(step, state_at(step))
    DAMAGE["bit"](run.path_of(2), 2)
    with pytest.warns(CheckpointWarning):
        assert run.restore_latest()[0] == 1


def test_a_step_found_damaged_takes_no_sound_ones_place():
    run = run_with(1, 2, keep_last=2)
    DAMAGE["bit"](run.path_of(2), 2)
    with pytest.warns(CheckpointWarning):
        run.restore_latest()
    run.save(3, 0)
    assert dscheckpoint.verify(run.path_of(1)).ok


@pytest.mark.parametrize("arguments", [{"into": {"w": np.zeros(3)}}, {"only": [1]}])
def test_the_callers_mistake_does_not_fall_back_to_an_older_step(arguments):
    with pytest.raises(UsageError):
        run_with(1, 2).restore_latest(**arguments)


@pytest.mark.parametrize(
    "options",
    [{"keep_last": 0}, {"keep_best": 1}, {"keep_every": -1}, {"best": "low"}, {"staging_limit": 1}],
    ids=str,
)
def test_senseless_rules_are_refused(options):
    with pytest.raises(UsageError):
        Manager("run", **options)


def test_a_bad_step_and_a_closed_manager_are_refused():
    with Manager("run") as run:
        for step in (-1, 1.5, "3"):
            with pytest.raises(UsageError, match="step"):
                run.save(step, 0)
    with pytest.raises(UsageError, match="closed"):
        run.save(1, 0)


def test_list_tells_the_four_states_apart_and_gc_removes_only_the_abandoned(cli):
    run = run_with(1, 2)
    DAMAGE["no_shard"](run.path_of(2), 2)
    kill_during_save("run", 3)
    os.rename(run.path_of(3), "aside")  # the next save would clear it away
    run = Manager("run")  # the killed job has taken the run over
    weight = torch.nn.Parameter(torch.ones(MIB))
    pending = run.save_async(4, weight, overlap=torch.optim.SGD([weight]))
    wait_until(lambda: has_shard(run.path_of(4)))
    os.rename("aside", run.path_of(3))

    expected = {1: "complete", 2: "damaged", 3: "abandoned", 4: "in_progress"}
    assert {each["step"]: each["status"] for each in cli("list", "run")["steps"]} == expected
    assert {info.step: info.status for info in run.steps()} == expected

    remains = files_in("run/step-00000003")
    planned = cli("gc", "run", "--dry-run")
    assert set(map(Path, planned["files"])) == set(remains)
    assert planned["size_bytes"] == sum(map(len, remains.values()))
    assert files_in("run/step-00000003") == remains
    assert cli("gc", "run")["files"] == planned["files"]
    pending.wait()
    assert steps_in("run") == [1, 2, 4]
    assert_same(dscheckpoint.load(run.path_of(4)), weight)


def test_latest_finds_a_flipped_bit_only_with_verify(cli):
    os.mkdir("run")
    cli("latest", "run", exit_code=3)
    run = run_with(9, 2)
    DAMAGE["bit"](run.path_of(2), 2)
    assert cli("latest", "run")["path"] == "run/step-00000002"
    assert cli("latest", "run", "--verify")["step"] == 9
    DAMAGE["bit"](run.path_of(9), 9)
    cli("latest", "run", "--verify", exit_code=1)


def test_an_incremental_run_links_what_is_frozen_and_outlives_its_bases():
    state = {"frozen": noise(8 * MIB), "trained": noise(4096)}
    with Manager("run", keep_last=1, incremental=True, shard_size="2M") as run:
        for step in (1, 2, 3):
            state["trained"][:] = step
            result = run.save_async(step, state).wait()
        assert result.reused_bytes >= 6 * MIB
        assert steps_in("run") == [3]
        assert_same(run.restore_latest(), (3, state))


def test_another_readers_test_of_a_lock_does_not_make_a_killed_save_look_alive():
    run = dscheckpoint.Manager("run")
    real_id = run.save(1, {}).id
    run.path_of(2).mkdir()
    marker = run.path_of(2) / f"{real_id}.pending"
    marker.touch()
    with marker.open("r+b") as held:
        for mode, status in ((fcntl.LOCK_SH, "abandoned"), (fcntl.LOCK_EX, "in_progress")):
            fcntl.flock(held, mode)
            assert run.steps()[-1].status == status
