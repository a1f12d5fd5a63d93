"""Trainer and Accelerate with a model that from_pretrained() has sharded, on gloo ranks."""

import signal
from pathlib import Path
from unittest import mock

import pytest
import torch

import dscheckpoint
from dscheckpoint import UsageError

from ..launch import results_of
from ..support import assert_same, seeded_random
from .test_fsdp import run_until
from .test_trainer import flip, newest, outcomes, run, state_shard

pytestmark = pytest.mark.xdist_group("trainer")
TENSORS = {"tp_size": 2}


@pytest.mark.parametrize("kind", ["trainer", "lora", "accelerate"])
def test_a_run_with_a_flipped_bit_and_a_kill_ends_as_an_uninterrupted_one(jobs, kind):
    function, job = jobs.train, {"mesh": TENSORS, "lora": kind == "lora"}
    if kind == "accelerate":
        function = jobs.accelerate_loop
    wanted, _, _ = run(function, 2, "straight", 14, **job)
    run_until(function, "run", 6, 14, **job)
    flip(state_shard(newest("run")))
    _, first, warned = run_until(function, "run", 8, 14, resume=True, **job)
    assert first == 5 and warned[0].startswith("passing over")
    delay = seeded_random().uniform(0, 0.05)
    ended = outcomes(function, 2, "run", 14, resume=True, kill_after=delay, **job)
    assert ended[0].exit_code == -signal.SIGKILL, ended[0].trace
    found, first, _ = run(function, 2, "run", 14, resume=True, **job)
    assert first > 8 and found == wanted


def test_four_ranks_in_two_dimensions_resume_on_two(jobs):
    saved, _, _ = run(jobs.train, 4, "run", 2, mesh={"tp_size": 2, "fsdp_size": 2})

    def resume(_rank):
        trainer, found = jobs.make_trainer("run", 4, mesh={"fsdp_size": 2}), []
        trainer.add_callback(
            jobs.AtStep(
                3, lambda _: found.append(jobs.fingerprint(trainer.model, trainer.optimizer))
            )
        )
        dscheckpoint.transformers.install(trainer)
        trainer.train(resume_from_checkpoint="auto")
        return found

    assert results_of(resume, 2) == [[saved]] * 2


def test_the_best_step_its_export_and_save_model_give_the_same_weights(jobs):
    class Looking(jobs.WithEpochMetric):
        def _save_rng_state(self, folder):  # this makes all other files real ones
            super()._save_rng_state(folder)

    def work(_rank, folder, cls):
        best = {"load_best_model_at_end": True, "metric_for_best_model": "epoch"}
        best |= {"greater_is_better": False, "eval_strategy": "steps", "eval_steps": 2}
        trainer = jobs.make_trainer(folder, 4, cls=cls, mesh=TENSORS, **best)
        dscheckpoint.transformers.install(trainer)
        trainer.train()
        trainer.save_model(f"{folder}-final")
        return dscheckpoint.load(f"{folder}-final")

    for folder, cls in (("plain", jobs.WithEpochMetric), ("looking", Looking)):
        final, others = results_of(work, 2, folder, cls)
        assert_same(final, others)
        assert Path(folder, "checkpoint-2/model.safetensors").exists() == (cls is Looking)
        dscheckpoint.convert(folder, f"{folder}-release", step="best", pretrained=True)
        opened = jobs.transformers.AutoModelForCausalLM.from_pretrained(f"{folder}-release")
        assert all(torch.equal(opened.state_dict()[name], each) for name, each in final.items())


def test_layouts_whose_ranks_hold_different_plain_tensors_are_refused(jobs):
    def work(_rank):
        trainer = jobs.make_trainer("run", 2)
        trainer.model.config.distributed_config = jobs.DistributedConfig(pp_size=2)
        with pytest.raises(UsageError, match="pipeline and expert parallelism"):
            dscheckpoint.transformers.install(trainer)
        accelerator, *_ = jobs.prepared("state")
        layout = jobs.ParallelismConfig(tp_size=2)
        with mock.patch.object(jobs.Accelerator, "parallelism_config", layout):
            dscheckpoint.accelerate.install(accelerator)
            with pytest.raises(UsageError, match="parameters are DTensors"):
                accelerator.save_state("state")

    results_of(work, 2)
