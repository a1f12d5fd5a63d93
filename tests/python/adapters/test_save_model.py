"""save_model() under the Trainer and Accelerate adapters."""

import os
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch

import dscheckpoint
from dscheckpoint import DamagedError, _native

from ..launch import run_ranks
from ..support import assert_same
from .test_trainer import alone, flip

pytestmark = pytest.mark.xdist_group("trainer")
SEAL = "model.safetensors.dscheckpoint-seal"


def installed(jobs, **options):
    trainer = jobs.make_trainer("run", 2)
    dscheckpoint.transformers.install(trainer, **options)
    return trainer


def test_the_weights_get_checksums_and_the_folder_stays_a_run(jobs):
    def check():
        trainer = installed(jobs, parity="10%")
        trainer.train()
        for _ in range(2):
            trainer.model.transformer.ln_f.bias.data += 1
            trainer.save_model()
        Path("run/config.json").write_text(Path("run/config.json").read_text() + "\n")
        assert dscheckpoint.verify("run", recursive=True)
        opened = jobs.GPT2LMHeadModel.from_pretrained("run")
        assert_same(opened.state_dict(), trainer.model.state_dict())

    alone(check)
    weights = dscheckpoint.load("run")
    with pytest.warns(dscheckpoint.CheckpointWarning, match="weights of its own"):
        dscheckpoint.convert("run", "release", pretrained=True)
    dscheckpoint.copy("run", "copy")
    assert Path("copy/checkpoint-2").is_dir() and not Path("release", SEAL).exists()
    flip("run/model.safetensors")
    assert not dscheckpoint.verify("run")
    with pytest.raises(DamagedError):
        dscheckpoint.load("run")
    assert dscheckpoint.repair("run/model.safetensors")
    assert_same(dscheckpoint.load("run"), weights)


@pytest.mark.parametrize("exists", [False, True])
def test_a_kill_before_any_rename_leaves_the_old_weights_or_the_new(jobs, exists):
    def save(_rank, bias, kill_at=None):
        trainer, rename, renamed = installed(jobs), _native.rename_durably, []
        trainer.model.transformer.ln_f.bias.data.fill_(bias)

        def dying(*paths):
            if len(renamed) == kill_at:
                signal.raise_signal(signal.SIGKILL)
            renamed.append(rename(*paths))

        with mock.patch.object(_native, "rename_durably", dying):
            trainer.save_model("final")
        return len(renamed)

    count = [run_ranks(save, 1, 1)[0].value for _ in range(1 + exists)][-1]
    os.rename("final", "old")
    for kill_at in range(count):
        if exists:
            shutil.copytree("old", "final")
        assert run_ranks(save, 1, 2, kill_at)[0].exit_code == -signal.SIGKILL
        assert Path("final").exists() == exists
        if exists:
            assert set(dscheckpoint.load("final")["transformer.ln_f.bias"].tolist()) in ({1}, {2})
            shutil.rmtree("final")
    assert count == (4 if exists else 1)


def test_a_failed_write_leaves_the_old_model_as_it_was(jobs):
    def check():
        trainer = installed(jobs)
        trainer.save_model("final")
        before = {each: each.read_bytes() for each in Path("final").rglob("*") if each.is_file()}
        trainer.model.config.use_cache = not trainer.model.config.use_cache
        trainer.model.transformer.ln_f.bias.data += 1
        with mock.patch("torch.save", side_effect=OSError("full")), pytest.raises(OSError):
            trainer.save_model("final")
        after = {each: each.read_bytes() for each in Path("final").rglob("*") if each.is_file()}
        assert after == before

    alone(check)


def test_accelerate_replaces_a_model_whatever_its_files_and_then_saves_a_state_there(jobs):
    def check():
        accelerator, model, *_ = jobs.prepared("project")
        dscheckpoint.accelerate.install(accelerator)
        for bias, size in enumerate(["1GB", "20KB", "20KB", "50KB", "1GB"]):
            model.transformer.ln_f.bias.data.fill_(bias)
            accelerator.save_model(model, "final", max_shard_size=size)
            files = [each.name for each in Path("final").glob("*.safetensors")]
            assert (len(files) == 1) == (size == "1GB")
            seals = {each.stem for each in Path("final").glob("*.dscheckpoint-seal")}
            assert seals == set(files) and dscheckpoint.verify("final")
            found = dscheckpoint.load("final")["transformer.ln_f.bias"]
            assert torch.equal(found, model.transformer.ln_f.bias.data)
        model.transformer.ln_f.bias.data.fill_(9)
        accelerator.save_state("final")
        accelerator.load_state("final")
        assert dscheckpoint.verify("final") and not Path("final", SEAL).exists()

    alone(check)
