"""Trainer and Accelerate under FSDP2, on gloo ranks."""

import shutil
import signal
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.distributed.tensor import DTensor

import dscheckpoint
from dscheckpoint import Preempted

from ..launch import results_of
from ..support import assert_same, seeded_random
from .test_trainer import flip, newest, outcomes, run, state_shard

pytestmark = pytest.mark.xdist_group("trainer")
KINDS = [
    ("trainer", "SHARDED"),
    ("trainer", "FULL"),
    ("lora", "SHARDED"),
    ("lora", "FULL"),
    ("accelerate", "SHARDED"),
    ("accelerate", "FULL"),
]


def job_of(jobs, kind, sharding):
    if kind == "accelerate":
        return jobs.accelerate_loop, {"sharding": sharding}
    return jobs.train, {"sharding": sharding, "lora": kind == "lora", "save_total_limit": 3}


def run_until(function, folder, step, steps, ranks=2, **job):
    """Trainer's schedule depends on the total number of steps, and Accelerate's loop does not."""
    is_trainers = function.__name__ == "train"
    return run(function, ranks, folder, steps if is_trainers else step, until=step, **job)


@pytest.mark.parametrize(("kind", "sharding"), [KINDS[0], KINDS[3], KINDS[5]])
def test_a_run_with_a_flipped_bit_and_a_kill_ends_as_a_stock_one(jobs, kind, sharding):
    function, job = job_of(jobs, kind, sharding)
    wanted, _, _ = run(function, 2, "stock", 20, install=None, **job)
    run_until(function, "run", 6, 20, **job)
    flip(state_shard(newest("run")))
    _, first, warned = run_until(function, "run", 8, 20, resume=True, **job)
    assert first == 5 and warned[0].startswith("passing over")
    delay = seeded_random().uniform(0, 0.05)
    ended = outcomes(function, 2, "run", 20, resume=True, kill_after=delay, **job)
    assert ended[0].exit_code == -signal.SIGKILL, ended[0].trace
    found, first, _ = run(function, 2, "run", 20, resume=True, **job)
    assert first > 8 and found == wanted


@pytest.mark.parametrize(("kind", "sharding"), KINDS)
def test_a_run_goes_from_stock_files_to_the_adapter_and_back(jobs, cli, kind, sharding):
    function, job = job_of(jobs, kind, sharding)
    wanted, _, _ = run(function, 2, "run", 6, install=None, **job)
    shutil.rmtree(last := newest("run"))
    if kind != "accelerate":
        shutil.rmtree(newest("run"))
    step = 6 if kind == "accelerate" else 4
    _, first, warned = run_until(function, "run", step, 6, resume=True, **job)
    assert (first, warned) == (step - 1, [])
    assert cli("verify", last.parent)["ok"]
    ours = newest("run")
    dscheckpoint.convert(ours, left := Path("left", *ours.parts[1:]), native=True)
    assert cli("verify", left, "--recursive")["ok"]
    assert run(function, 2, "left", 6, resume=True, install=None, **job)[:2] == (wanted, step + 1)


def test_four_ranks_resume_on_two_and_under_the_other_kind_of_state(jobs):
    saved, _, _ = run(jobs.train, 4, "run", 4, sharding="SHARDED")

    def resume(_rank):
        trainer = jobs.make_trainer("run", 6, sharding="FULL")
        found = []
        record = jobs.AtStep(
            5, lambda _: found.append(jobs.fingerprint(trainer.model, trainer.optimizer))
        )
        trainer.add_callback(record)
        dscheckpoint.transformers.install(trainer)
        trainer.train(resume_from_checkpoint="auto")
        return found

    assert results_of(resume, 2) == [[saved]] * 2


@pytest.mark.parametrize(("kind", "sharding"), KINDS[:4])
def test_no_weights_are_gathered_and_from_pretrained_gives_the_same_logits(jobs, kind, sharding):
    tokens = jobs.samples(1)[0]["input_ids"][None]

    def work(_rank):
        trainer = jobs.make_trainer("run", 2, lora=kind == "lora", sharding=sharding)
        dscheckpoint.transformers.install(trainer)
        gathered, redistribute = set(), DTensor.redistribute

        def counting(tensor, *positional, **named):
            gathered.add(tensor.shape)
            return redistribute(tensor, *positional, **named)

        with mock.patch.object(DTensor, "redistribute", counting):
            trainer.train()
        adapters = {each.shape for name, each in trainer.model.named_parameters() if "lora" in name}
        assert gathered - {()} == adapters  # the norm of the gradients has no dimensions
        with torch.no_grad():
            return trainer.model.eval()(tokens).logits

    expected, _ = results_of(work, 2)
    dscheckpoint.convert("run", "release", pretrained=True)
    base = jobs.language_model()
    if kind == "lora":
        opened = jobs.peft.PeftModel.from_pretrained(base, "release")
    else:
        opened = type(base).from_pretrained("release")
    with torch.no_grad():
        assert_same(opened.eval()(tokens).logits, expected)


def test_a_preempted_run_goes_on_from_its_mirror_and_takes_its_pruned_best_step(jobs):
    job = {
        "sharding": "SHARDED",
        "cls": jobs.WithEpochMetric,
        "eval_strategy": "steps",
        "eval_steps": 2,
    }
    job |= {
        "load_best_model_at_end": True,
        "metric_for_best_model": "epoch",
        "greater_is_better": False,
    }
    wanted, _, _ = run(jobs.train, 2, "stock", 12, install=None, **job)
    options = {"preemption": True, "mirror": "mirror", "overlap": True, "drop": "optimizer*"}
    ended = outcomes(jobs.train, 2, "run", 12, install=options, preempt_rank=1, until=5, **job)
    assert all(isinstance(each.error, Preempted) for each in ended), [each.trace for each in ended]
    shutil.rmtree("run")
    found = run(jobs.train, 2, "run", 12, install=options, resume="auto", **job)
    assert found == (wanted, ended[0].error.step + 1, [])
    assert dscheckpoint.Manager("run").steps()[0].pruned


def test_save_model_says_when_a_sharded_state_gives_no_model_and_its_advice_works(jobs):
    def save(rank):
        trainer = jobs.make_trainer("run", 1, sharding="SHARDED")
        dscheckpoint.transformers.install(trainer)
        trainer.train()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer.save_model("nothing")
            trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
            trainer.save_model("model")
        return jobs.our_warnings(caught)

    (warning,), others = results_of(save, 2)
    assert "no model to nothing" in warning and others == []
    assert dscheckpoint.load("model/model.safetensors")


def test_every_rank_is_asked_to_upload_and_rank_0_stands_in_for_one_that_cannot(jobs):
    def train(rank, folder, steps, job):
        small_blocks = dscheckpoint.IoOptions(block_size="4K")  # a tiny step is left to rank 0
        options = {"mirror": f"mirror-{rank}", "io": small_blocks}
        return jobs.train(rank, folder, steps, job | {"install": options})

    (warning,) = run(train, 2, "run", 2, sharding="SHARDED")[2]
    assert "rank 0 sends the shards of rank 1" in warning
    assert dscheckpoint.verify("mirror-0/checkpoint-2").ok


@pytest.mark.parametrize("sharding", ["SHARDED", "FULL"])
def test_a_subclass_that_looks_at_the_files_finds_real_ones(jobs, sharding):
    class Looking(jobs.Trainer):
        def _save_optimizer_and_scheduler(self, folder):
            super()._save_optimizer_and_scheduler(folder)
            self.accelerator.wait_for_everyone()
            assert dscheckpoint.load(
                Path(folder, "model.safetensors" if sharding == "FULL" else "optimizer_0")
            )

    job = {"sharding": sharding, "cls": Looking}
    wanted, _, _ = run(jobs.train, 2, "run", 4, **job)
    shutil.rmtree("run/checkpoint-4")
    assert run(jobs.train, 2, "run", 4, resume=True, **job) == (wanted, 3, [])


def test_another_model_is_refused_by_name(jobs):
    run(jobs.train, 2, "run", 2, sharding="SHARDED", lora=True)
    for each in outcomes(jobs.train, 2, "run", 4, sharding="SHARDED", resume=True):
        assert isinstance(each.error, dscheckpoint.UsageError) and "lora_A" in str(each.error)


def test_an_adapters_file_has_the_frozen_weights_that_peft_saves(jobs):
    jobs.language_model().save_pretrained("base")

    def work(_rank, folder, installed):
        jobs.transformers.set_seed(0)
        base = jobs.GPT2LMHeadModel.from_pretrained("base")
        base.resize_token_embeddings(base.config.vocab_size + 8, mean_resizing=False)
        model = jobs.peft.get_peft_model(base, jobs.peft.LoraConfig(fan_in_fan_out=True))
        arguments = jobs.TrainingArguments(
            **jobs.settings(folder, 2, **jobs.fsdp_arguments("FULL"))
        )
        trainer = jobs.Trainer(model, arguments, train_dataset=jobs.samples())
        if installed:
            dscheckpoint.transformers.install(trainer)
        trainer.train()

    found = {}
    for folder in ("stock", "run"):
        results_of(work, 2, folder, folder == "run")
        weights = dscheckpoint.load(Path(folder, "checkpoint-2/adapter_model.safetensors"))
        found[folder] = dict(sorted(weights.items()))
    assert any("wte" in name for name in found["stock"])
    assert_same(found["run"], found["stock"])
