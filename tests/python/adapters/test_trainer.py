"""Trainer and Accelerate: killed, damaged and pre-empted runs, and Trainer's options."""

import importlib
import json
import os
import pickle
import signal
import zipfile
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch

import dscheckpoint
from dscheckpoint import DamagedError, Preempted, UsageError

from .. import readme
from ..launch import results_of, run_ranks
from ..support import assert_same, names_in, seeded_random

pytestmark = pytest.mark.xdist_group("trainer")
STEPS = 30


def run(function, ranks, folder, steps=STEPS, **job):
    return results_of(function, ranks, folder, steps, job, gloo=ranks > 1)[0]


def outcomes(function, ranks, folder, steps=STEPS, **job):
    return run_ranks(function, ranks, folder, steps, job, gloo=ranks > 1)


def alone(function):
    """In a fork, as Accelerate's state belongs to the whole process."""
    return results_of(lambda _: function(), 1, gloo=False)[0]


def flip(path):
    content = bytearray(Path(path).read_bytes())
    content[len(content) // 2] ^= 1
    Path(path).write_bytes(content)


def state_shard(folder):
    return max(Path(folder).glob("*.shard"), key=os.path.getsize)


def newest(folder):
    found = Path(folder).rglob("checkpoint[-_]*")
    return max(found, key=lambda each: int(each.name[len("checkpoint-") :]))


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("kind", ["full", "lora", "accelerate"])
def test_a_run_with_kills_and_flipped_bits_ends_as_a_stock_one_that_had_none(
    jobs, cli, kind, ranks
):
    function = jobs.accelerate_loop if kind == "accelerate" else jobs.train
    job = {} if kind == "accelerate" else {"lora": kind == "lora", "save_total_limit": 3}
    steps, generator = 80, seeded_random()
    wanted, _, _ = run(function, ranks, "stock", steps, install=None, **job)
    run(function, ranks, "run", 6 if kind == "accelerate" else steps, until=6, **job)
    weights = "adapter_model.safetensors" if kind == "lora" else "model.safetensors"
    for turn in range(4):
        if turn < 2:
            damaged = newest("run")
            while not (damaged / weights).exists():  # Accelerate's is there before its commit
                damaged = damaged.with_name(f"checkpoint_{int(damaged.name[11:]) - 1}")
            flip(state_shard(damaged) if turn else damaged / weights)
            until = 8 + 12 * turn
            _, first, warned = run(
                function,
                ranks,
                "run",
                until if kind == "accelerate" else steps,
                until=until,
                resume=True,
                **job,
            )
            assert first == until - 3 - 10 * turn
            assert warned[0].startswith(f"passing over step {damaged.name[11:]}:")
            assert all("superseded-1" in each for each in warned[1:])
        else:
            ended = outcomes(
                function,
                ranks,
                "run",
                steps,
                resume=True,
                kill_after=generator.uniform(0, 0.05),
                **job,
            )
            assert ended[0].exit_code == -signal.SIGKILL, ended[0].trace
    found, first, _ = run(function, ranks, "run", steps, resume=True, **job)
    assert first > 20 and found == wanted
    root = "run/checkpoints" if kind == "accelerate" else "run"
    assert len(cli("gc", root, "--superseded")["files"]) == 2  # the damaged ones
    kept = names_in(root)
    assert kept == names_in("stock/checkpoints" if kind == "accelerate" else "stock")


@pytest.mark.parametrize("kind", ["trainer", "accelerate"])
def test_a_preempted_run_of_two_ranks_loses_no_step(jobs, kind):
    function, job = (
        (jobs.train, {"save_steps": 1000}) if kind == "trainer" else (jobs.accelerate_loop, {})
    )
    wanted, _, _ = run(function, 2, "stock", install=None, **job)
    ended = outcomes(
        function, 2, "run", install={"preemption": True}, preempt_rank=1, until=5, **job
    )
    assert all(isinstance(each.error, Preempted) for each in ended), [each.trace for each in ended]
    step = ended[0].error.step
    assert ended[1].error.step == step and step in (5, 6)
    assert run(function, 2, "run", resume=True, **job) == (wanted, step + 1, [])


@pytest.mark.parametrize("kind", ["trainer", "accelerate"])
def test_stock_checkpoints_resume_and_a_torn_one_is_passed_over(jobs, kind):
    function = jobs.train if kind == "trainer" else jobs.accelerate_loop
    wanted, _, _ = run(function, 1, "stock", 8, install=None)
    run(function, 1, "run", 8 if kind == "trainer" else 6, install=None, until=6)
    torn = newest("run")
    (torn / ("optimizer.pt" if kind == "trainer" else "random_states_0.pkl")).unlink()
    found, first, (warned, *_) = run(function, 1, "run", 8, resume=True)
    assert (found, first) == (wanted, 5) and warned.startswith(
        f"passing over step {torn.name[11:]}"
    )
    assert (torn.with_name(f"_superseded-1-{torn.name}") / "model.safetensors").exists()
    assert dscheckpoint.verify(torn).format == "dscheckpoint"


@pytest.mark.parametrize("lora", [False, True])
def test_other_programs_open_the_folder_and_it_has_no_pickled_state(jobs, lora):
    run(jobs.train, 1, "run", 2, lora=lora, install={"overlap": True})
    run(jobs.train, 1, "stock", 2, lora=lora, install=None)
    folder, stock = Path("run/checkpoint-2"), Path("stock/checkpoint-2")
    assert set(dscheckpoint.Reader(folder).files) == set(names_in(stock))
    assert [each.name for each in folder.iterdir() if zipfile.is_zipfile(each)] == [
        "training_args.bin"
    ]
    assert_same(dscheckpoint.load(folder)["optimizer.pt"], torch.load(stock / "optimizer.pt"))

    def opened(path):
        if lora:
            return jobs.peft.PeftModel.from_pretrained(jobs.language_model(), path).state_dict()
        return jobs.GPT2LMHeadModel.from_pretrained(path).state_dict()

    assert alone(lambda: assert_same(opened(folder), opened(stock))) is None
    (failure,) = outcomes(jobs.train, 1, "run", 4, lora=lora, install=None, resume=True)
    assert isinstance(failure.error, pickle.UnpicklingError)  # not a resume with a new optimizer


def test_damage_never_lets_training_start(jobs):
    run(jobs.train, 1, "run", 4)
    for step in (2, 4):
        flip(state_shard(f"run/checkpoint-{step}"))
    for resume in (True, "run/checkpoint-4"):
        (ended,) = outcomes(jobs.train, 1, "run", 6, resume=resume)
        assert isinstance(ended.error, DamagedError), ended.trace
    with mock.patch("dscheckpoint._adapters.hugging_face.folders.vet"):  # as if it came after that
        flip("run/checkpoint-4/model.safetensors")
        for resume in ("run/checkpoint-2", "run/checkpoint-4"):
            (ended,) = outcomes(jobs.train, 1, "run", 6, resume=resume)
            assert isinstance(ended.error, DamagedError), ended.trace
    (ended,) = outcomes(jobs.train, 1, "empty", 6, resume=True)
    assert isinstance(ended.error, ValueError) and "No valid checkpoint" in str(ended.error)


def test_parity_mends_the_newest_checkpoint_at_a_resume(jobs):
    run(jobs.train, 1, "run", 4, install={"parity": "5%"})
    flip("run/checkpoint-4/model.safetensors")
    _, first, (warned,) = run(jobs.train, 1, "run", 6, resume=True)
    assert first == 5 and "repaired model.safetensors" in warned


@pytest.mark.parametrize("limit", [1, 2])
@pytest.mark.parametrize("only_model", [False, True])
def test_the_best_model_and_the_limit_mean_what_they_do_in_stock(jobs, limit, only_model):
    job = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    job |= {"save_total_limit": limit, "save_only_model": only_model, "learning_rate": 0.3}
    assert (
        run(jobs.train, 1, "run", 12, **job)[0]
        == run(jobs.train, 1, "stock", 12, install=None, **job)[0]
    )
    assert names_in("run") == names_in("stock") and names_in("run") != ["checkpoint-12"]
    for name in names_in("run"):
        assert set(dscheckpoint.Reader(f"run/{name}").files) == set(names_in(f"stock/{name}"))
        best = [
            json.loads(Path(each, name, "trainer_state.json").read_text())["best_model_checkpoint"]
            for each in ("run", "stock")
        ]
        assert best[0] == best[1].replace("stock", "run")


def test_a_failed_save_deletes_nothing_and_ends_the_run(jobs):
    def train():
        import resource

        def fill_disk(_):
            dscheckpoint.wait()
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, resource.RLIM_INFINITY))

        trainer = jobs.make_trainer(
            "run", 8, callbacks=[jobs.AtStep(3, fill_disk)], save_total_limit=1
        )
        dscheckpoint.transformers.install(trainer)
        with pytest.raises(dscheckpoint.StorageError):
            trainer.train()

    alone(train)
    assert names_in("run") == ["checkpoint-2"] and dscheckpoint.verify("run/checkpoint-2")


def test_a_save_is_in_the_background_unless_a_callback_may_use_its_folder(jobs):
    class Upload(jobs.TrainerCallback):
        def on_save(self, args, state, control, **_):
            assert dscheckpoint.verify(f"{args.output_dir}/checkpoint-{state.global_step}")

    def train():
        seen = []
        # An overlapped save cannot commit before the next step.
        watcher = jobs.AtStep(3, lambda _: seen.append(Path("a/checkpoint-2").exists()))
        trainer = jobs.make_trainer("a", 4, callbacks=[watcher])
        dscheckpoint.transformers.install(
            trainer, overlap=True, on_done=lambda _: seen.append("done")
        )
        trainer.train()
        trainer.save_model("final")
        assert seen == [False, "done", "done"] and "manifest.json" not in names_in("final")
        assert_same(
            jobs.GPT2LMHeadModel.from_pretrained("final").state_dict(), trainer.model.state_dict()
        )

        trainer = jobs.make_trainer("b", 4, callbacks=[Upload()])
        dscheckpoint.transformers.install(trainer)
        with pytest.warns(
            dscheckpoint.CheckpointWarning, match="Upload.on_save may use its folder"
        ):
            trainer.train()

    alone(train)


def test_a_subclass_saves_what_it_swaps_in_and_keeps_its_own_files(jobs):
    class Averaging(jobs.Trainer):
        def save_model(self, output_dir=None, _internal_call=False):
            bias = self.model.transformer.ln_f.bias.data
            original = bias.clone()
            bias.fill_(7)
            super().save_model(output_dir, _internal_call)
            bias.copy_(original)

        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            Path(self.args.output_dir, f"checkpoint-{self.state.global_step}", "mine").touch()

    run(jobs.train, 1, "run", 2, cls=Averaging)
    weights = dscheckpoint.load("run/checkpoint-2/model.safetensors")
    assert set(weights["transformer.ln_f.bias"].tolist()) == {7}
    assert Path("run/checkpoint-2/mine").exists()


def test_trls_sft_trainer_resumes_exactly(jobs):
    import datasets
    import tokenizers
    from trl import SFTConfig, SFTTrainer

    def train(folder, resume=None, until=None):
        words = tokenizers.models.WordLevel({str(n): n for n in range(64)}, "0")
        tokenizer = jobs.transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer(words), eos_token="0"
        )
        data = datasets.Dataset.from_dict(
            {"input_ids": [each["input_ids"].tolist() for each in jobs.samples()]}
        )
        arguments = SFTConfig(**jobs.settings(folder, 8, bf16=False))
        trainer = SFTTrainer(
            jobs.language_model(),
            arguments,
            train_dataset=data,
            processing_class=tokenizer,
            callbacks=[jobs.AtStep(until, jobs.stop)],
        )
        dscheckpoint.transformers.install(trainer)
        trainer.train(resume_from_checkpoint=resume)
        return jobs.fingerprint(trainer.model, trainer.optimizer)

    alone(lambda: train("run", until=4))
    assert alone(lambda: train("run", resume=True)) == alone(lambda: train("straight"))
    assert dscheckpoint.Reader("run/checkpoint-8").files["tokenizer.json"].sealed
    assert Path("run/README.md").exists()


@pytest.mark.parametrize("stage", [2, 3])
def test_trainer_with_deepspeed_resumes_exactly(jobs, stage, monkeypatch):
    importlib.import_module("python.deepspeed_jobs")
    zero = {"stage": stage, "stage3_gather_16bit_weights_on_model_save": True}
    config = {"zero_optimization": zero, "train_micro_batch_size_per_gpu": "auto"}
    job = {"deepspeed": config, "use_cpu": False, "optim": "adamw_torch"}
    refused, _ = outcomes(jobs.train, 2, "run", 8, **job)
    assert "Accelerate counts 1" in str(refused.error), refused.trace
    # Accelerate finds its ranks only if it knows a backend for their device.
    backend = "gloo", importlib.import_module("accelerate").DistributedType.MULTI_CPU
    monkeypatch.setattr("accelerate.PartialState._prepare_backend", lambda *_: backend)
    wanted, _, _ = run(jobs.train, 2, "stock", 8, install=None, **job)
    run(jobs.train, 2, "run", 8, until=6, **job)
    flip(state_shard("run/checkpoint-6"))
    assert run(jobs.train, 2, "run", 8, resume=True, **job)[:2] == (wanted, 5)
    assert not any(zipfile.is_zipfile(each) for each in Path("run").rglob("*.pt"))


def test_what_is_not_served_is_refused_at_install(jobs):
    from accelerate import ParallelismConfig

    class Own(jobs.Trainer):
        def _save_checkpoint(self, model, trial):
            self.save_model()

    def refusals():
        install, trainer = dscheckpoint.transformers.install, jobs.make_trainer("run", 2)
        with pytest.raises(UsageError, match="Own is not served"):
            install(jobs.make_trainer("run", 2, cls=Own))
        with (
            mock.patch.object(jobs.Trainer, "_load_rng_state", lambda self, folder, more: None),
            pytest.raises(UsageError, match=r"transformers \S+ is not served.*_load_rng_state"),
        ):
            install(trainer)
        with (
            mock.patch.object(trainer, "is_fsdp_xla_enabled", True),
            pytest.raises(UsageError, match="FSDP"),
        ):
            install(trainer)
        with (
            mock.patch.object(jobs.Accelerator, "parallelism_config", ParallelismConfig(cp_size=2)),
            pytest.raises(UsageError, match="context and sequence parallelism"),
        ):
            install(trainer)
        install(trainer)
        with pytest.raises(UsageError, match="already"):
            install(trainer)

    alone(refusals)


def test_accelerate_saves_to_a_named_folder_and_checks_it(jobs):
    def hook(models, weights, folder):
        Path(folder, "hook.txt").write_text("hook")
        torch.save({"decay": 0.5}, Path(folder, "draft"))
        Path(folder, "draft").rename(Path(folder, "average.pt"))

    def save_and_load():
        accelerator, model, _, _, counter = jobs.prepared("project")
        handle = dscheckpoint.accelerate.install(accelerator)
        accelerator.register_save_state_pre_hook(hook)
        counter.step = 3
        assert accelerator.save_state("state") == Path("state").absolute()
        Path("state/mine.txt").touch()
        counter.step = 0
        accelerator.load_state("state")
        assert counter.step == 3 and dscheckpoint.Reader("state").read_file("hook.txt") == b"hook"
        assert torch.load("state/average.pt") == {"decay": 0.5}
        accelerator.save_state("state")
        handle.wait()
        flip("state/model.safetensors")
        with pytest.raises(DamagedError):
            accelerator.load_state("state")

    alone(save_and_load)
    assert Path("state/mine.txt").exists()


def save_on_main_process(rank, jobs, installing):
    accelerator, *_, counter = jobs.prepared("project")
    dscheckpoint.accelerate.install(accelerator, **installing)
    counter.step = 5
    if rank == 0:
        accelerator.save_state("state")
    counter.step = 0
    if installing.get("main_process_only"):
        accelerator.load_state("state")
    return counter.step


def test_a_script_in_which_only_the_main_process_saves_is_told_how(jobs):
    first, _ = run_ranks(save_on_main_process, 2, jobs, {"timeout": 3})
    assert "main_process_only=True" in str(first.error)
    assert results_of(save_on_main_process, 2, jobs, {"main_process_only": True}) == [5, 5]


def names_of_the_manual(jobs):
    accelerator, model, *_ = jobs.prepared("project")
    layer = model.transformer.h[0].ln_1
    torch.save(layer.state_dict(), "weights.pt")
    values = {"state": {"epoch": 1, "model": layer.state_dict()}, "model": layer, "step": 7}
    modules = {"dscheckpoint": dscheckpoint, "torch": torch} | vars(safetensors.torch)
    return modules | values | {"trainer": jobs.make_trainer("t", 2), "accelerator": accelerator}


def checkpoints_after(jobs, snippets):
    names = names_of_the_manual(jobs)
    for snippet in snippets:
        exec(snippet, names)
    dscheckpoint.wait()
    found = sorted(each.parent.as_posix() for each in Path().rglob("manifest.json"))
    assert all(map(dscheckpoint.verify, found))
    return found


def test_both_sides_of_the_migration_table_run(jobs):
    old, new = zip(*readme.migrations(), strict=True)
    Path("out").mkdir()
    assert alone(lambda: checkpoints_after(jobs, old)) == []
    Path("out/model.safetensors").unlink()  # the rest is there to be replaced
    wanted = ["last.pt", "out", "run/step-00000007", "state", "t/checkpoint-2"]
    assert alone(lambda: checkpoints_after(jobs, new)) == wanted


def test_the_snippets_of_the_adapters_page_run(jobs):
    snippets = [code for _, code in readme.code_blocks("docs/hugging-face.md")]
    assert alone(lambda: checkpoints_after(jobs, snippets)) == ["state", "t/checkpoint-2"]


@pytest.mark.parametrize("only_model", [False, True])
def test_an_audit_knows_whether_a_stock_checkpoint_is_complete(jobs, only_model):
    def train():
        trainer = jobs.make_trainer("run", 2, save_only_model=only_model)
        trainer.train()
        trainer.save_model()
        trainer.save_state()

    def status():
        found = dscheckpoint.verify("run", recursive=True).checkpoints
        (folder,) = (each for each in found if each.format == "trainer")
        return folder.faults[0].kind if folder.faults else "complete"

    alone(train)
    folder, state = Path("run/checkpoint-2"), Path("run/checkpoint-2/trainer_state.json")
    state.write_text(json.dumps(json.loads(state.read_text()) | {"best_metric": float("nan")}))
    assert status() == "complete"
    for path in [*folder.glob("*.pt*"), folder / "model.safetensors", state]:
        path.rename("away")
        assert status() == "incomplete", path
        Path("away").rename(path)
    for path in folder.glob("*.pt*"):
        path.unlink()
    assert status() == ("complete" if only_model else "incomplete")
    state.write_text("")
    assert status() == "incomplete"
