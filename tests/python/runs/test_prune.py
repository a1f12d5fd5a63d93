"""Older steps lose their optimizer state, and are never resumed as if they were whole."""

import contextlib
import shutil
import subprocess
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import dscheckpoint
from dscheckpoint import CheckpointWarning, DamagedError, IncompleteError, Manager, UsageError

from ..support import MIB, ROOT, assert_same, damage, manifest, noise, seeded_random


def state_of(step):
    weights = torch.from_numpy(noise(MIB, step))
    return {
        "model": {"w": weights},
        "optimizer": {"m": noise(MIB, -step % 99), "lr": 0.1},
        "step": step,
    }


def pruned_state(step):
    return {key: value for key, value in state_of(step).items() if key != "optimizer"}


def save_steps(steps=(1, 2, 3, 4), root="run", **options):
    with Manager(root, **options) as run:
        run.restore_latest()
        for step in steps:
            run.save(step, state_of(step), metric=step, sealed={"notes.txt": f"step {step}"})
        run.wait_for_mirror()


def pruned_steps(root="run"):
    return [each.step for each in Manager(root).steps() if each.pruned]


def test_a_pruned_step_keeps_its_place_its_metric_its_files_and_its_parity(cli):
    save_steps(parity="5%")
    before = cli("list", "run")["steps"]
    planned = dscheckpoint.prune("run", "optimizer", 2, dry_run=True)
    assert planned.dropped_bytes == {1: MIB, 2: MIB} and cli("list", "run")["steps"] == before
    report = cli("prune", "run", "--drop", "optimizer", "--keep-whole", "2")
    assert [(each["step"], each["dropped_bytes"]) for each in report["steps"]] == [
        (1, MIB),
        (2, MIB),
    ]
    for old, new in zip(before, cli("list", "run")["steps"], strict=True):
        is_pruned = new["step"] <= 2
        assert new.pop("pruned") == ["optimizer"] * is_pruned and old.pop("pruned") == []
        assert (old.pop("stored_bytes") - new.pop("stored_bytes") >= MIB) == is_pruned
        assert new == old
    with pytest.warns(CheckpointWarning, match="pruned of 'optimizer'"):
        assert_same(dscheckpoint.load("run/step-00000001"), pruned_state(1))
    assert Path("run/step-00000001/notes.txt").read_text() == "step 1"
    assert (
        manifest("run/step-00000001")["spare"]
        and "pruned" in manifest("run/step-00000001")["requires"]
    )
    assert dscheckpoint.verify("run", recursive=True)
    assert dscheckpoint.prune("run", "optimizer", 2).dropped_bytes == {}
    save_steps([5], keep_last=1, keep_best=1)
    assert [each.step for each in Manager("run").steps()] == [1, 5]


def test_no_resume_takes_a_pruned_step_unless_it_asks_for_a_part():
    save_steps()
    dscheckpoint.prune("run", "optimizer", 1)
    run = Manager("run")
    for wanted in (2, "best"):
        with pytest.raises(IncompleteError, match="pruned of 'optimizer'"):
            run.restore(wanted)
    assert_same(run.restore("best", only="model"), (1, {"model": state_of(1)["model"]}))
    damage("run/step-00000004", state_of(4)["optimizer"]["m"])
    with pytest.raises(DamagedError, match="damaged or pruned"), pytest.warns(CheckpointWarning):
        run.restore_latest()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("optimiser", 1), "'optimiser' matches nothing"),
        (("optimizer", 0), "keep_whole"),
        (([], 1), "drop"),
    ],
)
def test_a_mistake_changes_nothing(arguments, cause):
    save_steps()
    with pytest.raises(UsageError, match=cause):
        dscheckpoint.prune("run", *arguments)
    assert pruned_steps() == []


def test_nothing_is_pruned_in_favour_of_a_damaged_step_and_damage_is_not_sealed_in():
    save_steps()
    shutil.copytree("run", "other")
    damage("run/step-00000004", state_of(4)["optimizer"]["m"])
    with pytest.raises(DamagedError, match="No step was pruned"):
        dscheckpoint.prune("run", "optimizer", 1)
    damage("other/step-00000002", state_of(2)["model"]["w"].numpy())
    with pytest.raises(DamagedError, match="step-00000002"):
        dscheckpoint.prune("other", "optimizer", 1)
    assert (pruned_steps("run"), pruned_steps("other")) == ([], [1, 3])


def test_a_manager_prunes_steps_as_they_age_and_its_mirror_keeps_them_whole():
    save_steps(drop=["optimizer", "notes.txt"], keep_whole=2, mirror="mirror", incremental=True)
    assert (pruned_steps(), pruned_steps("mirror")) == ([1, 2], [])
    assert not Path("run/step-00000001/notes.txt").exists()
    with pytest.warns(CheckpointWarning, match="pruned"):
        assert_same(Manager("run", mirror="mirror").restore(1), (1, state_of(1)))
    assert dscheckpoint.copy("run", "mirror").present_count == 4
    assert pruned_steps("mirror") == []


def test_a_manager_warns_of_a_pattern_that_matches_nothing_and_leaves_superseded_steps():
    with pytest.warns(CheckpointWarning, match="nothing in .* matches") as caught:
        save_steps(drop="optimiser")
    assert len(caught) == 1
    with pytest.warns(CheckpointWarning), Manager("run", drop="optimizer", keep_whole=1) as run:
        run.restore(2)
        run.save(5, state_of(5))
    assert pruned_steps() == [1, 2]
    assert dscheckpoint.prune("run", "optimizer", 1).dropped_bytes == {}


def test_a_killed_prune_leaves_each_step_whole_or_pruned(cli_binary):
    save_steps(range(1, 7))
    chance = seeded_random()
    command = [
        cli_binary,
        "prune",
        "run",
        "--drop=optimizer",
        "--keep-whole=1",
        "--block-size=4K",
        "--queue-depth=1",
    ]
    for _ in range(8):
        with subprocess.Popen(command) as process:
            time.sleep(chance.uniform(0.02, 0.15))
            process.kill()
        for step in Manager("run").steps():
            assert step.status == "complete"
            with pytest.warns(CheckpointWarning) if step.pruned else contextlib.nullcontext():
                assert_same(
                    dscheckpoint.load(step.path),
                    (pruned_state if step.pruned else state_of)(step.step),
                )
    dscheckpoint.prune("run", "optimizer", 1)
    assert pruned_steps() == [1, 2, 3, 4, 5] and dscheckpoint.verify("run", recursive=True)


def test_the_stored_run_keeps_its_pruned_best_step_and_resumes_the_whole_one():
    shutil.copytree(ROOT / "tests/fixtures/format-1-pruned", "run")
    with pytest.warns(CheckpointWarning, match="pruned of 'optimizer'"):
        dscheckpoint.convert("run", "best", step="best")
    assert {key: list(each) for key, each in dscheckpoint.load("best").items()} == {
        "model": [0, 1, 2, 3]
    }
    step, state = Manager("run").restore_latest()
    assert (step, list(state["optimizer"]["m"])) == (2, [2] * 4)


def test_a_missing_shard_stops_it_in_the_latest_step_and_is_reported_in_an_older_one():
    for root, step, expected in (("latest", 4, []), ("older", 1, [2])):
        save_steps(root=root)
        next(Path(root, f"step-{step:08}").glob("*.shard")).unlink()
        with pytest.raises(DamagedError, match=f"step-{step:08}"):
            dscheckpoint.prune(root, "optimizer")
        assert pruned_steps(root) == expected


@pytest.mark.parametrize("drop", [None, "optimizer"])
def test_unchanged_weights_of_an_incremental_run_are_not_multiplied(drop):
    with Manager("run", incremental=True, drop=drop) as run:
        for step in range(8):
            run.save(step, {"model": noise(4 * MIB, 0), "optimizer": noise(MIB // 8, step + 1)})
    dscheckpoint.prune("run", "optimizer")
    assert pruned_steps() == list(range(6))
    files = {each.stat().st_ino: each.stat().st_size for each in Path("run").rglob("*.shard")}
    assert sum(files.values()) < 9 * MIB
    assert dscheckpoint.verify("run")


def test_it_passes_over_steps_that_a_running_job_deletes():
    save_steps()
    is_done = threading.Event()

    def train():
        with Manager("run", keep_last=3) as run:
            step, _ = run.restore_latest()
            while not is_done.is_set():
                run.save(step := step + 1, state_of(0))

    with ThreadPoolExecutor() as pool, warnings.catch_warnings():
        warnings.simplefilter("ignore", CheckpointWarning)
        job = pool.submit(train)
        try:
            for _ in range(40):
                dscheckpoint.prune("run", "optimizer", 1)
        finally:
            is_done.set()
        job.result()
    assert dscheckpoint.verify("run")
    assert "optimizer" in Manager("run").restore_latest()[1]


def test_a_copy_never_trades_a_whole_step_for_a_pruned_one():
    save_steps()
    dscheckpoint.copy("run", "backup")
    dscheckpoint.prune("run", "optimizer")
    with pytest.warns(CheckpointWarning, match="ask to overwrite"):
        dscheckpoint.copy("backup", "run")
    damage("backup/step-00000001", state_of(1)["model"]["w"].numpy())
    with pytest.raises(DamagedError, match="source is pruned"):
        dscheckpoint.copy("run", "backup")
    assert (pruned_steps("run"), pruned_steps("backup")) == ([1, 2], [])
