"""A run with a folder for its mirror. tests/buckets has those in a bucket."""

import os
import shutil
import signal
import warnings
from pathlib import Path

import pytest

import dscheckpoint
from dscheckpoint import CheckpointWarning, Manager, PerRank, StorageError, UsageError

from ..launch import results_of
from ..support import assert_same, damage, noise, run_script, steps_in, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:the mirror .* is behind")


def state_of(step):
    return {"w": noise(20000, step)}


def train(steps, root="run", mirror="mirror", **settings):
    with Manager(root, mirror=mirror, **settings) as run:
        for step in steps:
            run.save_async(step, state_of(step), metric=abs(step - 2))


def resumed(root="run", mirror="mirror", then=(), **settings):
    """The step, and the warnings."""
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        with Manager(root, mirror=mirror, **settings) as run:
            step, state = run.restore_latest()
            for later in then:
                run.save(later, state_of(later))
    assert_same(state, state_of(step))
    return step, " ".join(str(each.message) for each in seen)


def test_both_sides_keep_what_retention_says():
    with Manager("run", mirror="mirror", keep_last=1, keep_best=1, mirror_keep_last=3) as run:
        assert run.restore_latest() is None and run.mirrored_step() is None
        for step in range(1, 8):
            run.save_async(step, state_of(step), metric=abs(step - 2))
            run.wait_for_mirror()
            assert run.mirrored_step() == step
    assert (steps_in("run"), steps_in("mirror")) == ([2, 7], [2, 5, 6, 7])
    assert resumed("mirror", None) == (7, "")


def test_a_run_whose_folder_is_lost_goes_on_from_its_mirror():
    train([1, 2, 3], keep_last=2)
    shutil.rmtree("run")
    assert resumed(then=[4], keep_last=2) == (3, "")
    assert (steps_in("run"), steps_in("mirror")) == ([4], [3, 4])
    assert resumed() == (4, "")


def test_the_latest_save_counts_in_whichever_place_it_is():
    train([1])
    shutil.copytree("run", "old disk")
    train([2])
    assert resumed("old disk") == (2, "")
    train([3], mirror=None)
    assert resumed() == (3, "")
    assert steps_in("mirror") == [1, 2, 3]  # the resume has sent it


@pytest.mark.parametrize("harm", ["bit", "shard", "manifest"])
def test_a_step_that_is_damaged_here_comes_from_the_mirror(harm):
    train([1, 2])
    shard = damage("run/step-00000002", state_of(2)["w"])
    if harm != "bit":
        (shard if harm == "shard" else shard.with_name("manifest.json")).write_text("torn")
    step, warned = resumed()
    assert step == 2 and "passing over step 2" in warned
    damage("mirror/step-00000002", state_of(2)["w"])
    assert resumed()[0] == 1


def test_damage_is_not_copied_and_costs_the_mirror_nothing():
    train([1], keep_last=1)
    Path("mirror").rename("away")
    Path("mirror").touch()
    run = Manager("run", mirror="mirror", keep_last=1)
    run.save(2, state_of(2))
    damage("run/step-00000002", state_of(2)["w"])
    with pytest.raises(dscheckpoint.Error, match="lacks 1 saved step"):
        run.wait_for_mirror()
    Path("mirror").unlink()
    Path("away").rename("mirror")
    with pytest.raises(dscheckpoint.DamagedError, match="step 2 could not be mirrored"):
        run.close()
    assert resumed("mirror", None) == (1, "")


def test_a_mirror_that_fails_is_reported_and_catches_up_by_itself():
    Path("mount").touch()
    with Manager("run", mirror="mount/mirror", keep_last=2) as run:
        run.save(1, state_of(1))
        with pytest.warns(CheckpointWarning, match="has failed, and is tried again") as seen:
            wait_until(lambda: run.mirrored_step() or len(seen))
        with pytest.raises(dscheckpoint.ExistsError, match="lacks 1 saved step"):
            run.wait_for_mirror()
        Path("mount").unlink()
        wait_until(lambda: run.mirrored_step() == 1)
    assert resumed("mount/mirror", None) == (1, "")


def test_a_mirror_that_cannot_be_read_is_never_taken_for_an_empty_one():
    os.symlink("loop", "loop")
    with pytest.raises(StorageError, match="the mirror cannot be read"):
        Manager("run", mirror="loop").restore_latest()
    train([1], mirror=None)
    run = Manager("run", mirror="loop")
    with pytest.warns(CheckpointWarning, match="resuming without the mirror"):
        assert run.restore_latest()[0] == 1
    with pytest.raises(StorageError, match="lacks 1 saved step"):
        run.close()


@pytest.mark.filterwarnings("ignore:an upload to the mirror")
def test_another_runs_mirror_is_left_alone():
    train([1, 2], "theirs")
    with pytest.raises(dscheckpoint.ExistsError, match="holds another run"):
        train([1, 3], keep_last=1)
    assert steps_in("mirror") == [1, 2]


@pytest.mark.parametrize(("mirror", "code"), [("mirror", 0), ("/dev/null/mirror", 1)])
def test_the_exit_waits_for_the_mirror_and_fails_with_it(mirror, code):
    result = run_script(f"""
        import os
        run = dscheckpoint.Manager("run", mirror="{mirror}")
        run.save(1, np.arange(1 << 22))
        if os.fork() == 0:
            raise SystemExit
        assert os.wait()[1] == 0
        del run
    """)
    assert result.returncode == code, result.stderr
    assert "lacks 1 saved step" in result.stderr if code else steps_in(mirror) == [1]


def test_a_preempted_step_is_in_the_mirror_before_the_exit():
    with Manager("run", mirror="mirror", preemption=True) as run:
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(dscheckpoint.Preempted):
            run.maybe_save(5, state_of(5))
        assert resumed("mirror", None) == (5, "")


def test_all_ranks_wait_for_the_mirror_and_resume_from_it():
    def work(rank):
        group = dscheckpoint.Group()
        with Manager("run", mirror="mirror", group=group) as run:
            run.save_async(1, PerRank(state_of(rank)))
        assert dscheckpoint.verify("mirror/step-00000001")
        with Manager("new disk", mirror="mirror", group=group) as run:
            step, state = run.restore_latest()
        assert_same(state.value, state_of(rank))
        run = Manager("run", mirror="/dev/null/mirror", group=group)
        run.save(2, {})
        with pytest.raises(dscheckpoint.Error, match="the mirror /dev/null/mirror lacks"):
            run.close()
        return step

    assert results_of(work, 3) == [1, 1, 1]


@pytest.mark.parametrize(
    ("words", "settings"),
    [
        ("its own mirror", {"mirror": "./run/"}),
        ("mirror is empty", {"mirror": ""}),
        ("needs a mirror", {"mirror_keep_last": 2}),
        ("is not served", {"mirror": "ftp://host/run"}),
    ],
)
def test_bad_settings_are_refused(words, settings):
    with pytest.raises(UsageError, match=words):
        Manager("run", **settings)
