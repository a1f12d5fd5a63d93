"""What happens between a launch's start and its first commit: gc, other jobs, and full mirrors."""

import multiprocessing
import os
import signal
from pathlib import Path

import pytest
import torch

import dscheckpoint
from dscheckpoint import ExistsError, Manager

from ..adapters.test_trainer import alone
from ..launch import run_ranks
from ..support import CRAWL, MIB, exit_code, matches, names_in, noise, started, steps_in, wait_until
from .test_run_history import latest, launch, superseded

pytestmark = pytest.mark.filterwarnings("ignore::dscheckpoint.CheckpointWarning")


@pytest.mark.parametrize("place", ["run", "mirror"])
def test_gc_keeps_a_superseded_step_that_a_launch_has_resumed_and_its_ancestors(cli, place):
    launch([9000, 10000, 11000], "first", mirror="mirror")
    launch([1], "forgetful", mirror="mirror")
    with Manager("run", mirror="mirror") as run:
        run.restore(10000)
        assert "has resumed step-00010000" in str(cli("gc", place, "--superseded", exit_code=4))
        assert steps_in(place) == [1, 9000, 10000]
        run.save(10500, {"job": "first"})
    cli("gc", place, "--superseded")
    assert steps_in(place) == [9000, 10000, 10500]
    assert not list(Path(place).glob(".dscheckpoint-resumed*"))


def test_gc_frees_a_resumed_step_once_the_file_that_it_names_is_deleted(cli):
    launch([100], "first")
    forgetful = Manager("run")
    forgetful.save(1, {"job": "forgetful"})
    Manager("run").restore(100)
    forgetful.save(2, {"job": "forgetful"})
    (mark,) = Path("run").glob(".dscheckpoint-resumed*")
    assert mark.name in str(cli("gc", "run", "--superseded", exit_code=4))
    mark.unlink()
    cli("gc", "run", "--superseded")
    assert steps_in("run") == [1, 2]


def test_gc_keeps_the_steps_of_a_run_until_a_fresh_launch_has_committed(cli):
    launch([1, 2], "first")
    weight = torch.nn.Parameter(torch.zeros(1 << 20))
    run = Manager("run")
    pending = run.save_async(2, {"w": weight}, overlap=torch.optim.SGD([weight]))
    while "in_progress" not in [each.status for each in run.steps()]:
        pass
    cli("gc", "run", "--superseded")
    assert {"step-00000001", "_superseded-1-step-00000002"} <= set(names_in("run"))
    pending.wait()


@pytest.mark.parametrize("new_step", [2, 3])
def test_a_save_that_is_in_flight_at_a_takeover_does_not_commit(new_step):
    weight = torch.nn.Parameter(torch.zeros(1 << 20))
    old = Manager("run", keep_last=1)
    old.save(1, {"job": "old"})
    pending = old.save_async(2, {"job": "old", "w": weight}, overlap=torch.optim.SGD([weight]))
    while "in_progress" not in [each.status for each in old.steps()]:
        pass
    launch([new_step], "new", resume=True)
    with pytest.raises(ExistsError, match="taken this run over"):
        pending.wait()
    assert (latest(), steps_in("run"), superseded()) == ((new_step, "new"), [1, new_step], [])


@pytest.mark.xdist_group("trainer")
@pytest.mark.parametrize("kind", ["trainer", "accelerate"])
def test_an_adapters_save_that_is_overtaken_leaves_the_new_launchs_step_alone(jobs, kind):
    step = Path("run/checkpoint-2" if kind == "trainer" else "run/checkpoints/checkpoint_0")
    is_overtaken = multiprocessing.Event()

    def job(pause):
        if kind == "trainer":

            class Pausing(jobs.Trainer):
                def _save_rng_state(self, output_dir):
                    pause()
                    super()._save_rng_state(output_dir)

            return jobs.train(0, "run", 2, {"cls": Pausing})
        accelerator, *_ = jobs.prepared("run", automatic_checkpoint_naming=True)
        accelerator.register_save_state_pre_hook(lambda *_: pause())
        dscheckpoint.accelerate.install(accelerator, background=False)
        return accelerator.save_state()

    def old():
        with pytest.raises(ExistsError, match="taken this run over"):
            job(lambda: (is_paused.set(), is_overtaken.wait(60)))

    is_paused = multiprocessing.Event()
    child = started(old)
    assert is_paused.wait(60)
    alone(lambda: job(lambda: None))
    manifest = (step / "manifest.json").read_bytes()
    is_overtaken.set()
    assert exit_code(child) == 0
    assert (step / "manifest.json").read_bytes() == manifest and dscheckpoint.verify(step)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_full_mirror_refuses_a_fresh_manager_at_its_first_maybe_save(ranks):
    launch([5], "first", "lost disk", mirror="mirror")

    def job(_):
        group = dscheckpoint.Group() if ranks > 1 else None
        run = Manager("run", mirror="mirror", every_steps=1000, group=group)
        with pytest.raises(ExistsError, match="the mirror holds another run"):
            run.maybe_save(1, {})
        assert run.restore_latest()[0] == 5 and run.maybe_save(6, {}) is None

    assert [each.error for each in run_ranks(job, ranks, gloo=ranks > 1)] == [None] * ranks


def test_a_folder_with_steps_is_refused_at_its_first_save_if_the_mirror_is_another_runs():
    launch([5], "theirs", "their disk", mirror="mirror")
    launch([1], "ours")
    with pytest.raises(ExistsError, match="the mirror holds another run"):
        Manager("run", mirror="mirror").save(2, {})
    assert steps_in("run") == [1]


@pytest.mark.xdist_group("trainer")
def test_a_full_mirror_refuses_a_fresh_accelerator_at_its_first_backward(jobs):
    alone(lambda: jobs.accelerate_loop(0, "lost disk", 2, {"install": {"mirror": "mirror"}}))

    def fresh():
        with pytest.raises(ExistsError, match="the mirror holds another run"):
            jobs.accelerate_loop(0, "run", 1, {"install": {"mirror": "mirror"}})

    alone(fresh)


@pytest.mark.xdist_group("trainer")
def test_gc_keeps_a_step_that_was_set_aside_while_a_trainer_goes_on_from_it(jobs, cli):
    for _ in range(2):
        alone(lambda: jobs.train(0, "run", 2, {}))
    aside = "run/_superseded-1-checkpoint-2"
    alone(lambda: jobs.train(0, "run", 3, {"resume": aside, "save_strategy": "no"}))
    cli("gc", "run", "--superseded", exit_code=4)
    assert dscheckpoint.verify(aside)


def test_a_copy_of_a_step_that_another_process_has_just_made_counts_as_its_own():
    with Manager("run") as run:
        run.save(1, noise(4 * MIB))
    slow = started(lambda: dscheckpoint.copy("run", "copy", io=CRAWL))
    try:
        wait_until(lambda: matches("copy/*/*.pending") or matches("copy/*/manifest.json"))
        os.kill(slow.pid, signal.SIGSTOP)
        dscheckpoint.copy("run", "copy")
    finally:
        os.kill(slow.pid, signal.SIGCONT)
    assert exit_code(slow) == 0 and dscheckpoint.verify("copy/step-00000001")
