"""Mistakes that must not cost a run: forgotten resumes, two jobs at once, shared mirrors, edits."""

import json
import os
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import dscheckpoint
from dscheckpoint import CheckpointWarning, ExistsError, IncompleteError, Manager, UsageError

from ..support import ROOT, damage, names_in, noise, steps_in

pytestmark = pytest.mark.filterwarnings("ignore::dscheckpoint.CheckpointWarning")


def launch(steps, job, root="run", resume=False, **settings):
    with Manager(root, **settings) as run:
        if resume:
            run.restore_latest()
        for step in steps:
            run.save(step, {"job": job})
            run.wait_for_mirror()


def latest(root="run", **settings):
    with Manager(root, **settings) as run:
        step, state = run.restore_latest()
    return step, state["job"]


def superseded(root="run"):
    return [each.step for each in Manager(root).steps() if each.superseded]


@pytest.mark.parametrize("place", ["run", "mirror"])
def test_a_launch_that_forgets_to_resume_deletes_and_replaces_nothing(cli, place):
    settings = {"keep_last": 2, "mirror": "mirror"}
    launch([9000, 10000], "first", **settings)
    launch([1, 2, 9000, 10001, 10002], "forgetful", **settings)
    assert steps_in(place) == [10000, 10001, 10002]
    assert dscheckpoint.load(f"{place}/_superseded-1-step-00009000") == {"job": "first"}
    assert superseded(place) == [9000, 10000]
    assert [each["superseded"] for each in cli("list", place)["steps"]] == [True] * 2 + [False] * 2
    cli("gc", place)
    assert superseded(place) == [9000, 10000]
    cli("gc", place, "--superseded")
    assert names_in(place) == ["step-00010001", "step-00010002"]


def test_going_back_to_the_superseded_steps_takes_one_call():
    launch([9000, 10000], "first", keep_last=2)
    launch([1, 2], "forgetful", keep_last=2)
    with Manager("run", keep_last=2) as run:
        assert run.restore(10000) == (10000, {"job": "first"})
        run.save(11000, {"job": "first"})
    assert (steps_in("run"), superseded()) == ([1, 2, 10000, 11000], [1, 2])


def test_a_launch_whose_first_step_is_the_highest_continues_the_run_unless_that_is_in_doubt():
    launch([1, 2], "first", keep_last=2)
    launch([3, 10], "by path", keep_last=2)
    assert steps_in("run") == [3, 10]
    launch([4], "forgetful", keep_last=1)
    launch([11, 12], "from 4 or from 10", keep_last=1)
    assert steps_in("run") == [3, 4, 10, 12]


def test_a_step_does_not_inherit_the_metric_of_one_that_it_supersedes():
    Manager("run").save(1, {"job": "trained"}, metric=0.1)
    run = Manager("run", keep_last=1, keep_best=1)
    run.save(1, {"job": "untrained"})
    assert [each.metric for each in run.steps()] == [0.1, None]
    with pytest.raises(IncompleteError, match="no step with a metric"):
        run.restore("best")


def test_of_two_live_managers_the_earlier_gets_an_error_and_a_reader_takes_nothing_over():
    first, second = Manager("run", keep_last=1), Manager("run", keep_last=1)
    first.save(1, {"job": "first"})
    second.restore_latest()
    first.save(2, {"job": "first"})
    second.save(2, {"job": "second"})
    with pytest.raises(ExistsError, match="another launch has taken this run over"):
        first.save(3, {"job": "first"})
    assert latest() == (2, "second")
    assert dscheckpoint.load("run/_superseded-1-step-00000002") == {"job": "first"}


def test_a_job_that_goes_on_after_its_mirror_was_taken_over_is_stopped_and_has_forked():
    old = Manager("run", mirror="mirror", keep_last=1)
    old.save(1, {"job": "old"})
    old.wait_for_mirror()
    launch([2], "new", "other disk", resume=True, mirror="mirror", keep_last=1)
    old.save(3, {"job": "old"})
    with pytest.raises(ExistsError, match="taken this run over"):
        old.wait_for_mirror()
    with pytest.raises(ExistsError, match="taken this run over"):
        old.save(4, {"job": "old"})
    with pytest.raises(ExistsError):
        old.close()
    assert steps_in("mirror") == [2]
    with pytest.raises(ExistsError, match="forked: .*run/step-00000003 and .*mirror/step-00000002"):
        latest(mirror="mirror")
    with Manager("run", mirror="mirror", keep_last=1) as run:
        run.restore(3)
        run.save(4, {"job": "old"})
    assert latest(mirror="mirror") == (4, "old") and superseded("mirror") == [2]


def test_a_folder_that_was_killed_before_an_upload_and_fell_behind_takes_the_mirrors_steps():
    with Manager("run", mirror="mirror") as run:
        run.save(1, {"job": "old"})
        run.wait_for_mirror()
        shutil.copytree("mirror", "as it was")
        run.save(2, {"job": "old"})
    launch([2, 3], "new", "other disk", resume=True, mirror="as it was")
    assert latest(mirror="as it was") == (3, "new")


def test_a_fresh_start_is_refused_by_a_full_mirror_and_can_then_resume():
    launch([5], "first", "lost disk", mirror="mirror")
    with pytest.raises(ExistsError, match="the mirror holds another run"):
        launch([1], "forgetful", mirror="mirror")
    assert steps_in("run") == []
    with Manager("run", mirror="mirror") as run:
        assert run.restore_latest()[0] == run.mirrored_step() == 5
        run.save(6, {"job": "first"})
    assert latest("lost disk", mirror="mirror") == (6, "first") and superseded("mirror") == []


def test_a_resume_is_refused_if_the_mirror_is_another_runs():
    launch([5], "theirs", "their disk", mirror="mirror")
    launch([1], "ours")
    with pytest.raises(ExistsError, match="the mirror holds another run"):
        latest(mirror="mirror")


def test_the_runs_own_folder_under_another_name_is_no_mirror():
    os.mkdir("run")
    os.symlink("run", "mirror")
    with pytest.raises(UsageError, match="is the same folder"):
        launch([1], "first", mirror="mirror")


def test_a_mirror_that_a_killed_job_has_only_marked_is_free():
    launch([1], "killed", "lost disk", mirror="mirror")
    shutil.rmtree("mirror/step-00000001")
    launch([1, 2], "again", resume=True, mirror="mirror")
    assert latest("mirror") == (2, "again") and len(list(Path("mirror").glob("run-*"))) == 1


def test_a_resume_that_finds_nothing_says_if_the_mirrors_volume_is_missing():
    with pytest.warns(CheckpointWarning, match="parent folder of the mirror .*volume/run"):
        assert Manager("run", mirror="volume/run").restore_latest() is None


def test_one_step_or_the_best_is_restored_with_the_options_of_load():
    run = Manager("run", best="max")
    for step, metric in [(1, 0.5), (2, 0.9), (3, 0.7)]:
        result = run.save(step, {"w": torch.full([2], step / 2)}, metric=metric)
        assert (result.step, result.path) == (step, run.path_of(step))
    into = {"v": torch.zeros(2, dtype=torch.bfloat16)}
    for restore, value in [(run.restore_latest, 1.5), (lambda **k: run.restore("best", **k), 1)]:
        restore(into=into, cast=True, rename=lambda name: "v")
        assert into["v"].tolist() == [value] * 2
    with pytest.raises(IncompleteError, match="the run has no step 4"):
        run.restore(4)


def test_a_named_step_that_is_damaged_is_an_error_and_no_other_is_taken():
    run = Manager("run")
    for step in (1, 2):
        run.save(step, noise(20000, step))
    damage("run/step-00000002", noise(20000, 2))
    with pytest.raises(dscheckpoint.DamagedError):
        run.restore(2)


def test_a_reader_is_not_warned_of_a_save_that_is_running():
    weight = torch.nn.Parameter(torch.zeros(1 << 20))
    run = Manager("run")
    run.save(1, {"job": "first"})
    pending = run.save_async(2, {"w": weight}, overlap=torch.optim.SGD([weight]))
    while [each.status for each in run.steps()] != ["complete", "in_progress"]:
        pass
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert latest() == (1, "first")
    pending.wait()


@pytest.mark.parametrize("parity", [0, "5%"])
def test_an_edit_stops_a_resume_until_it_is_accepted(cli, parity):
    state = {"w": noise(300_000), "tied": torch.ones(2, 3).T, "empty": np.zeros(0)}
    with Manager("run", parity=parity, mirror="mirror") as run:
        for step in (1, 2):
            run.save(step, state, sealed={"config.json": b'{"a": 1}', "notes": b"x"}, metric=step)
    config = Path("run/step-00000002/config.json")
    config.write_text('{"a": 1, "b": 2}')
    with pytest.raises(UsageError, match="dscheckpoint seal --force .*step-00000002"):
        Manager("run", mirror="mirror").restore_latest()
    cli("seal", "--force", config.parent)
    assert dscheckpoint.verify(config.parent)
    with Manager("run", mirror="mirror") as run:
        step, found = run.restore_latest()
    assert step == 2 and bytes(found["w"]) == bytes(state["w"]) and run.steps()[-1].metric == 2
    assert found["tied"].stride() == state["tied"].stride()
    assert json.loads(Path("mirror/step-00000002/config.json").read_text()) == {"a": 1, "b": 2}
    assert any(config.parent.glob("*.parity")) == bool(parity)


def test_a_torn_file_is_damage_and_force_accepts_no_damage_to_tensors(cli):
    run = Manager("run")
    for step in (1, 2):
        run.save(step, noise(20000, step), sealed={"config.json": b'{"a": 1}'})
    Path("run/step-00000002/config.json").write_text('{"a"')
    assert run.restore_latest()[0] == 1
    damage("run/step-00000002", noise(20000, 2))
    assert "accepts only changes" in str(cli("seal", "--force", "run/step-00000002", exit_code=1))


def test_a_copy_of_a_run_replaces_no_superseded_step():
    launch([1, 2], "first")
    dscheckpoint.copy("run", "backup")
    launch([1], "forgetful")
    dscheckpoint.copy("run", "backup")
    assert latest("backup") == (1, "forgetful") and superseded("backup") == [1, 2]


def test_the_run_and_the_mirror_of_release_0_1_resume_and_rotate_as_one_lineage():
    shutil.copytree(ROOT / "tests/fixtures/format-1-mirrored-run", ".", dirs_exist_ok=True)
    assert latest(mirror="mirror") == latest("new disk", mirror="mirror") == (2, "0.1.0")
    launch([4, 5], "now", resume=True, mirror="mirror", keep_last=2)
    assert steps_in("run") == steps_in("mirror") == [4, 5]


def test_gc_keeps_the_superseded_steps_while_the_latest_is_damaged(cli):
    launch([100], "first")
    Manager("run").save(1, noise(20000))
    damage("run/step-00000001", noise(20000))
    cli("gc", "run", "--superseded", exit_code=1)
    assert latest() == (100, "first")


def test_a_save_warns_of_the_lower_steps_that_it_supersedes():
    launch([1, 2], "first")
    run = Manager("run", keep_last=1)
    run.restore(1)
    with pytest.warns(CheckpointWarning, match="1 other step, up to step 2"):
        run.save(3, {})


def test_a_best_step_that_was_set_aside_counts_again_once_the_run_goes_back_to_it(cli):
    run = Manager("run")
    for step in (1, 2):
        run.save(step, {"job": "first"}, metric=step)
    launch([1], "forgetful")
    run.restore(2)
    run.save(3, {"job": "first"}, metric=3)
    cli("gc", "run", "--superseded")
    assert run.restore("best") == (1, {"job": "first"})


@pytest.mark.parametrize("harm", ["cut", "flip"])
def test_damage_sends_a_resume_to_the_steps_ancestor_and_not_to_a_superseded_step(harm):
    launch([1, 2, 3, 4], "first")
    weights = noise(5000)
    with Manager("run") as run:
        run.restore(1)
        run.save(2, {"job": "second", "w": weights})
    if harm == "cut":
        os.truncate(next(Path("run/step-00000002").glob("*.shard")), 10)
    else:
        damage("run/step-00000002", weights)
    assert latest() == (1, "first")


def test_a_step_that_was_renamed_is_restored_by_its_number():
    launch([10, 20, 30], "first")
    launch([10, 20, 30, 35], "forgetful", keep_last=1)
    with Manager("run") as run:
        assert run.restore(30) == (30, {"job": "first"})
        run.save(31, {"job": "first"})
    assert latest() == (31, "first") and superseded() == [35]
