"""The runs of Trainer and Accelerate: restarts, shared mirrors, edits, and the run commands."""

import json
import os
import re
import shutil
import time
from pathlib import Path

import pytest

import dscheckpoint
from dscheckpoint import ExistsError, UsageError

from ..launch import results_of, run_ranks
from ..support import names_in, write_manifest
from .test_trainer import alone, outcomes, run

pytestmark = pytest.mark.xdist_group("trainer")
MIRRORED = {"install": {"mirror": "mirror"}, "save_total_limit": 2}


def failure_of(jobs, ranks, folder, steps, **job):
    found = [each.error for each in outcomes(jobs.train, ranks, folder, steps, **job)]
    assert all(isinstance(each, dscheckpoint.Error) for each in found), found
    return found[0]


def names_of(*steps):
    return sorted(f"checkpoint-{step}" for step in steps)


@pytest.mark.parametrize("first", [{}, None])
def test_a_trainer_that_forgets_to_resume_keeps_the_earlier_checkpoints(jobs, cli, first):
    run(jobs.train, 1, "run", 8, save_total_limit=2, install=first)
    weights = Path("run/checkpoint-6/model.safetensors").read_bytes()
    best = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2}
    _, _, warned = run(jobs.train, 1, "run", 6, save_total_limit=1, **best)
    assert "up to step 8" in warned[0]
    assert Path("run/_superseded-1-checkpoint-6/model.safetensors").read_bytes() == weights
    assert len(names_in("run")) == 3 and "checkpoint-8" in names_in("run")
    cli("gc", "run", "--superseded")
    assert len(names_in("run")) == 1


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_full_mirror_refuses_a_fresh_start_and_auto_resumes_from_it(jobs, ranks):
    wanted, _, _ = run(jobs.train, ranks, "stock", 10, install=None)
    assert run(jobs.train, ranks, "run", 10, until=6, resume="auto", **MIRRORED)[1] == 1
    failure = failure_of(jobs, ranks, "new disk", 10, **MIRRORED)
    assert isinstance(failure, ExistsError) and "holds another run" in str(failure)
    assert names_in("new disk") == [] and names_in("mirror") == names_of(4, 6)
    assert run(jobs.train, ranks, "new disk", 10, resume="auto", **MIRRORED)[:2] == (wanted, 7)
    assert names_in("mirror") == names_in("new disk") == names_of(8, 10)


def test_a_trainer_does_not_resume_with_the_weights_in_another_jobs_mirror(jobs):
    run(jobs.train, 1, "theirs", 6, **MIRRORED)
    run(jobs.train, 1, "ours", 2)
    assert "holds another run" in str(failure_of(jobs, 1, "ours", 8, resume=True, **MIRRORED))


def test_checkpoints_without_a_run_record_resume_and_rotate_by_their_numbers(jobs):
    """Release 0.1 wrote no record and no marks, in the folder or in the mirror."""
    wanted, _, _ = run(jobs.train, 1, "stock", 14, install=None)
    run(jobs.train, 1, "run", 14, until=10, **MIRRORED)
    for path in [*Path("run").iterdir(), *Path("mirror").iterdir()]:
        if path.is_dir():
            body = (path / "manifest.json").read_bytes().split(b",", 1)[1]
            write_manifest(path, re.sub(rb'\n"run":.*', b"", body))
        else:
            path.unlink()
    shutil.rmtree("run/checkpoint-10")
    assert "holds another run" in str(failure_of(jobs, 1, "new disk", 14, **MIRRORED))
    assert run(jobs.train, 1, "run", 14, resume=True, **MIRRORED)[:2] == (wanted, 11)
    assert names_in("mirror") == names_in("run") == names_of(12, 14)


def test_resuming_a_named_step_supersedes_the_later_ones(jobs):
    run(jobs.train, 1, "run", 8, save_steps=2)
    job = {"save_steps": 3, "save_total_limit": 1, "resume": "run/checkpoint-4"}
    run(jobs.train, 1, "run", 5, **job)
    assert names_in("run") == names_of(5, 6, 8)
    assert run(jobs.train, 1, "run", 9, resume=True)[1] == 6


def test_a_named_run_is_resumed_by_the_usual_rules(jobs):
    wanted, _, _ = run(jobs.train, 1, "stock", 6, install=None)
    run(jobs.train, 1, "run", 6, until=4)
    config = Path("run/checkpoint-4/config.json")
    saved = config.read_text()
    config.write_text(json.dumps(json.loads(saved) | {"note": "mine"}))
    assert "dscheckpoint seal --force" in str(failure_of(jobs, 1, "other", 6, resume="run"))
    config.write_text(saved)
    with open("run/checkpoint-4/model.safetensors", "r+b") as weights:
        weights.seek(-9, 2)
        weights.write(b"damage")
    found, first_step, warned = run(jobs.train, 1, "other", 6, resume="run")
    assert (found, first_step) == (wanted, 3) and "passing over step 4" in warned[0]


def test_an_edited_config_stops_the_resume_until_it_is_accepted(jobs, cli):
    wanted, _, _ = run(jobs.train, 1, "stock", 6, install=None)
    run(jobs.train, 1, "run", 6, until=4, install={"parity": "2%"})
    config = Path("run/checkpoint-4/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"note": "mine"}))
    failure = failure_of(jobs, 1, "run", 6, resume=True)
    assert isinstance(failure, UsageError) and "dscheckpoint seal --force" in str(failure)
    cli("seal", "--force", config.parent)
    assert run(jobs.train, 1, "run", 6, resume=True) == (wanted, 5, [])
    assert "mine" in config.read_text()


def test_the_commands_and_a_manager_work_on_a_trainers_folder_whatever_its_file_times(jobs, cli):
    run(jobs.train, 1, "run", 8, until=2, install=None)
    run(jobs.train, 1, "run", 8, until=6, resume=True)
    os.utime("run/checkpoint-6", (0, 0))
    assert [each["step"] for each in cli("list", "run")["steps"]] == [2, 4, 6]
    assert cli("latest", "run", "--verify")["path"].endswith("checkpoint-6")
    step, state = dscheckpoint.Manager("run").restore_latest()
    assert step == 6 and "optimizer.pt" in state
    assert "checkpoint-2 has no manifest" in str(cli("copy", "run", "backup", exit_code=2))
    assert run(jobs.train, 1, "backup", 8, resume=True)[1] == 7
    run(jobs.train, 1, "run", 8, resume=True, save_total_limit=2)
    assert names_in("run") == names_of(6, 8)


@pytest.mark.parametrize("ranks", [1, 2])
def test_accelerate_goes_on_from_its_mirror(jobs, ranks):
    mirrored = {"install": {"mirror": "mirror"}}
    wanted, _, _ = run(jobs.accelerate_loop, ranks, "stock", 10, install=None)
    run(jobs.accelerate_loop, ranks, "run", 6, **mirrored)
    shutil.rmtree("run")
    assert run(jobs.accelerate_loop, ranks, "run", 10, resume=True, **mirrored)[:2] == (wanted, 7)
    assert names_in("mirror") == names_in("run/checkpoints") == ["checkpoint_3", "checkpoint_4"]


def test_a_slow_on_done_is_not_taken_for_a_missing_rank(jobs):
    def on_done(result):
        assert (result.path.name, result.step) == ("checkpoint-2", 2)
        time.sleep(4 if os.environ["RANK"] == "0" else 0)

    run(jobs.train, 2, "run", 2, install={"timeout": 2, "on_done": on_done})
    assert dscheckpoint.verify("run/checkpoint-2")


@pytest.mark.parametrize("failing", [0, 1])
def test_any_failure_in_the_frameworks_own_write_reaches_the_other_rank_at_once(jobs, failing):
    class Failing(jobs.Trainer):
        def _save_rng_state(self, output_dir):
            if self.args.process_index == failing:
                raise RuntimeError("out of memory")
            super()._save_rng_state(output_dir)

    ended = outcomes(jobs.train, 2, "run", 2, cls=Failing)
    assert all("out of memory" in str(each.error) for each in ended), ended
    assert type(ended[failing].error) is RuntimeError and names_in("run") == []


@pytest.mark.parametrize("best_is_kept", [True, False])
def test_the_best_model_is_never_another_launchs_step_of_that_number(jobs, best_is_kept):
    job = {
        "load_best_model_at_end": True,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "metric_for_best_model": "epoch",
        "greater_is_better": False,
        "cls": jobs.WithEpochMetric,
    }
    wanted = run(jobs.train, 1, "stock", 8, install=None, **job)[0]
    run(jobs.train, 1, "run", 8, until=6, **job)
    run(jobs.train, 1, "run", 2, learning_rate=0.5)
    job["resume"] = "run/checkpoint-6"
    if best_is_kept:
        assert run(jobs.train, 1, "run", 8, **job)[0] == wanted
    else:
        shutil.rmtree("run/_superseded-1-checkpoint-2")
        assert "holds another launch's step 2" in str(failure_of(jobs, 1, "run", 8, **job))


def test_a_trainer_resumes_the_latest_step_of_a_run_that_it_names(jobs):
    run(jobs.train, 1, "theirs", 4)
    run(jobs.train, 1, "ours", 2)
    assert run(jobs.train, 1, "ours", 6, resume="theirs", save_total_limit=1)[1] == 5
    assert names_in("ours") == names_of(2, 6)  # it does not descend from the first


def test_an_exception_in_one_ranks_callback_ends_the_other_ranks_wait(jobs):
    class Failing(jobs.TrainerCallback):
        def on_save(self, args, state, control, **_):
            if args.process_index == 1:
                raise RuntimeError("no luck")

    def train(_):
        trainer = jobs.make_trainer("run", 4, callbacks=[Failing()])
        dscheckpoint.transformers.install(trainer)
        trainer.train()

    assert all("no luck" in str(each.error) for each in run_ranks(train, 2))


def test_accelerates_ranks_keep_one_numbering_after_a_failed_save(jobs):
    def work(rank):
        accelerator, *_ = jobs.prepared("run", automatic_checkpoint_naming=True)
        handle = dscheckpoint.accelerate.install(accelerator)
        hook = accelerator.register_save_state_pre_hook(lambda *_: 1 / rank)
        with pytest.raises((ZeroDivisionError, dscheckpoint.Error)):
            accelerator.save_state()
        hook.remove()
        names = [accelerator.save_state().name for _ in range(2)]
        handle.wait()
        return names

    assert results_of(work, 2) == 2 * [["checkpoint_0", "checkpoint_1"]]


def test_accelerates_advice_after_a_forgotten_resume_leads_back_to_the_earlier_run(jobs):
    run(jobs.accelerate_loop, 1, "run", 6)
    advice = str(outcomes(jobs.accelerate_loop, 1, "run", 6)[0].error)
    folder, iteration = re.search(r"load_state\('(.*)'\).* to (\d+)", advice).groups()

    def follow():
        accelerator, *_, counter = jobs.prepared(
            "run", automatic_checkpoint_naming=True, iteration=int(iteration)
        )
        handle = dscheckpoint.accelerate.install(accelerator)
        accelerator.load_state(folder)
        saved = accelerator.save_state()
        handle.wait()
        return counter.step, saved.name

    assert alone(follow) == (6, "checkpoint_3")
