"""Leaving Trainer and Accelerate: their own files, folders for from_pretrained, and pruning."""

import json
import shutil
import warnings
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import dscheckpoint
from dscheckpoint import IncompleteError, UsageError

from ..launch import results_of
from ..support import ROOT, assert_same, names_in
from .test_trainer import alone, run

pytestmark = pytest.mark.xdist_group("trainer")
TOKENS = torch.arange(12)[None]


def logits(model):
    return model.eval()(TOKENS).logits.detach()


def assert_opens_as(folder, model):
    opened, report = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert opened.lm_head.weight is opened.transformer.wte.weight
    assert_same(logits(opened), logits(model))


@pytest.mark.parametrize(("kind", "ranks"), [("full", 1), ("full", 2), ("lora", 1)])
def test_a_trainer_that_leaves_half_way_ends_as_one_that_never_came(jobs, cli, kind, ranks):
    job = {"lora": kind == "lora"}
    expected = run(jobs.train, ranks, "stock", 8, install=None, **job)[0]
    run(jobs.train, ranks, "ours", 8, until=4, **job)
    assert "convert --native" in Path("ours/checkpoint-4/optimizer.pt").read_text()
    cli("convert", "ours", "left/checkpoint-4", "--native")
    assert names_in("left/checkpoint-4") == names_in("stock/checkpoint-4")
    assert run(jobs.train, ranks, "left", 8, install=None, resume=True, **job)[:2] == (expected, 5)


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_accelerate_loop_that_leaves_half_way_ends_as_one_that_never_came(jobs, ranks):
    expected = run(jobs.accelerate_loop, ranks, "stock", 5, install=None)[0]
    run(jobs.accelerate_loop, ranks, "ours", 4)
    dscheckpoint.convert("ours/checkpoints", "left/checkpoints/checkpoint_1", native=True)
    assert run(jobs.accelerate_loop, ranks, "left", 5, install=None, resume=True)[:2] == (
        expected,
        5,
    )


def test_a_released_adapters_run_can_be_left_and_pruned():
    shutil.copytree(ROOT / "tests/fixtures/format-1-adapter-runs/trainer", "out")
    dscheckpoint.convert("out", "stock", native=True)
    whole = dscheckpoint.load("out/checkpoint-2")
    assert_same(torch.load("stock/optimizer.pt"), whole["optimizer.pt"])
    shutil.copytree("out/checkpoint-2", "out/checkpoint-1")
    assert list(dscheckpoint.prune("out", "optimizer.pt", 1).dropped_bytes) == [1]
    assert [(each.owned, each.pruned) for each in dscheckpoint.Manager("out").steps()] == [
        (True, ("optimizer.pt",)),
        (True, ()),
    ]


def test_a_trainers_checkpoint_gives_its_weights_to_a_load_and_to_from_pretrained(jobs, cli):
    run(jobs.train, 1, "out", 6)
    steps = [
        safetensors.torch.load_file(f"out/checkpoint-{step}/model.safetensors") for step in (4, 6)
    ]
    assert_same(
        sorted(dscheckpoint.load("out/checkpoint-6")["model.safetensors"].items()),
        sorted(steps[1].items()),
    )
    cli(
        "convert",
        "out",
        "w.pt",
        "--only",
        "model.safetensors",
        "--strip-prefix",
        "model.safetensors.",
    )
    assert_same(sorted(torch.load("w.pt").items()), sorted(steps[1].items()))

    model = type(jobs.language_model()).from_pretrained("out/checkpoint-6")
    cli("convert", "out", "split", "--pretrained", "--max-file-size", "40K")
    assert "model.safetensors.index.json" in names_in("split") and "optimizer.pt" not in names_in(
        "split"
    )
    assert_opens_as("split", model)
    cli("convert", "out/checkpoint-6", "small", "--pretrained", "--dtype", "bf16")
    assert_opens_as("small", model.bfloat16())
    cli("average", "out", "mean", "--last", "2", "--pretrained")
    for name, mean in safetensors.torch.load_file("mean/model.safetensors").items():
        assert_same(mean, (steps[0][name] + steps[1][name]) / 2)


def test_an_adapter_is_exported_as_an_adapter(jobs):
    run(jobs.train, 1, "out", 2, lora=True)
    dscheckpoint.convert("out", "adapter", pretrained=True)
    assert names_in("adapter") == ["adapter_config.json", "adapter_model.safetensors"]
    exported, saved = (
        jobs.peft.PeftModel.from_pretrained(jobs.language_model(), each)
        for each in ("adapter", "out/checkpoint-2")
    )
    assert_same(logits(exported), logits(saved))


def save_sharded(_rank, jobs):
    model = fully_shard(jobs.language_model(), mesh=init_device_mesh("cpu", (2,)))
    state = {"model": model.state_dict(), "step": 3, "other": torch.ones(2)}
    dscheckpoint.save(state, "fsdp", group=dscheckpoint.Group())
    dcp.save({"app": state}, checkpoint_id="dcp")


def test_from_pretrained_opens_an_export_of_a_sharded_or_wrapped_state(jobs):
    model = jobs.language_model()
    model.config.save_pretrained("base")
    Path("base/tokenizer.json").write_text("{}")
    Path("base/notes.txt").touch()
    results_of(save_sharded, 2, jobs)
    torch.save(
        {f"module._orig_mod.{name}": each for name, each in model.state_dict().items()}, "ddp.pt"
    )
    for source in ("fsdp", "dcp", "ddp.pt"):
        with pytest.raises(UsageError, match="no config.json"):
            dscheckpoint.convert(source, "release", pretrained=True)
        dscheckpoint.convert(source, "release", config_from="base")
        assert names_in("release") == ["config.json", "model.safetensors", "tokenizer.json"]
        assert_opens_as("release", model)
        assert ("lm_head.weight" in dscheckpoint.Reader("release").tensors) == (source == "dcp")
        shutil.rmtree("release")

    dscheckpoint.save({"student": model.state_dict(), "ema": model.state_dict()}, "two")
    with pytest.raises(UsageError, match="not clear .* 'ema', 'student'"):
        dscheckpoint.convert("two", "release", config_from="base")
    dscheckpoint.convert("two", "release", config_from="base", strip_prefix="ema.")
    assert_opens_as("release", model)


@pytest.mark.parametrize("dtype", [None, "f32"])
def test_a_config_that_notepad_saved_gives_the_same_export(jobs, dtype):
    model = jobs.language_model()
    model.config.save_pretrained("base")
    config = Path("base/config.json")
    clean = config.read_bytes().replace(b"\n", b"\r\n")
    config.write_bytes(b"\xef\xbb\xbf" + clean)
    dscheckpoint.save(model.state_dict(), "weights")
    dscheckpoint.convert("weights", "release", config_from="base", dtype=dtype)
    assert Path("release/config.json").read_bytes() == clean
    assert_opens_as("release", model)


def test_a_trainer_prunes_as_it_goes_keeps_its_best_model_and_resumes_only_whole_steps(jobs):
    job = {
        "cls": jobs.WithEpochMetric,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "load_best_model_at_end": True,
        "metric_for_best_model": "epoch",
        "greater_is_better": False,
    }
    expected = run(jobs.train, 1, "stock", 8, install=None, **job)[0]
    pruning = {"drop": "optimizer.pt", "keep_whole": 1}
    run(jobs.train, 1, "out", 8, until=4, install=pruning, **job)
    assert run(jobs.train, 1, "out", 8, resume="auto", install=pruning, **job) == (expected, 5, [])
    assert [each.step for each in dscheckpoint.Manager("out").steps() if each.pruned] == [2, 4, 6]
    assert (
        json.loads(Path("out/checkpoint-8/trainer_state.json").read_text())["best_global_step"] == 2
    )
    with pytest.warns(dscheckpoint.CheckpointWarning, match="pruned"):
        assert (
            dscheckpoint.convert("out", "best", step="best", pretrained=True).sources[0].name
            == "checkpoint-2"
        )
    with pytest.raises(IncompleteError, match="pruned"):
        dscheckpoint.convert("out", "left", step=2, native=True)
    shutil.copytree("out/checkpoint-2", "elsewhere")

    def resume_each():
        for path in ("out/checkpoint-2", "elsewhere"):
            trainer = jobs.make_trainer("out", 8)
            dscheckpoint.transformers.install(trainer)
            with pytest.raises(IncompleteError, match="pruned"), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                trainer.train(path)
        with pytest.raises(Exception, match="weights_only|nvalid load key"):
            jobs.make_trainer("other", 8).train("elsewhere")

    alone(resume_each)


def test_accelerate_prunes_as_it_goes_and_refuses_a_pruned_step(jobs):
    run(jobs.accelerate_loop, 1, "out", 4, install={"drop": "optimizer.bin.state", "keep_whole": 1})

    def load_first():
        accelerator, *_ = jobs.prepared("other")
        dscheckpoint.accelerate.install(accelerator)
        with pytest.raises(IncompleteError, match="pruned"):
            accelerator.load_state("out/checkpoints/checkpoint_0")
        accelerator.load_state("out/checkpoints/checkpoint_1")

    alone(load_first)


def test_a_trainers_folder_with_a_final_model_and_added_files_verifies_and_converts(jobs, cli):
    run(jobs.train, 1, "out", 4, install={})
    assert cli("verify", "out")["ok"]
    shutil.copy("out/checkpoint-2/model.safetensors", "out")
    Path("out/checkpoint-4/notes.txt").write_text("mine")
    dscheckpoint.convert("out", "left", native=True)
    assert Path("left/notes.txt").read_text() == "mine"
    assert json.loads(Path("left/trainer_state.json").read_text())["global_step"] == 4


def test_the_best_model_is_never_dropped_in_silence(jobs):
    job = {"cls": jobs.WithEpochMetric, "eval_strategy": "steps", "eval_steps": 2}
    job |= {"load_best_model_at_end": True, "metric_for_best_model": "epoch"}

    def work():
        trainer = jobs.make_trainer("out", 6, greater_is_better=False, **job)
        with pytest.raises(dscheckpoint.UsageError, match="load_best_model_at_end"):
            dscheckpoint.transformers.install(trainer, drop="*.safetensors")
        dscheckpoint.transformers.install(trainer)
        trainer.train()
        dscheckpoint.prune("out", "model.safetensors")
        with pytest.raises(IncompleteError, match="pruned"):
            trainer._load_best_model()

    alone(work)
