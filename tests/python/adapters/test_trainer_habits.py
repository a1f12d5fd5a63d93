"""What ordinary scripts do with a checkpoint's folder, outside any hook of the framework."""

import json
import shutil
from pathlib import Path

import pytest

import dscheckpoint

from ..user_code import acting, train
from .test_trainer import alone, run

pytestmark = pytest.mark.xdist_group("trainer")


def test_a_folder_that_the_script_named_is_whole_when_save_state_returns(jobs):
    def check():
        accelerator, *_, counter = jobs.prepared("project")
        dscheckpoint.accelerate.install(accelerator)
        for counter.step in range(3):
            accelerator.save_state("last")
            shutil.copytree("last", f"best-{counter.step}")
        for step in range(3):
            accelerator.load_state(f"best-{step}")
            assert counter.step == step

    alone(check)


def test_save_model_into_a_checkpoint_leaves_one_that_resumes(jobs):
    def check():
        trainer = jobs.make_trainer("run", 2, lr_scheduler_type="constant")
        dscheckpoint.transformers.install(trainer)
        trainer.train()
        trainer.save_model("run/checkpoint-2")
        assert dscheckpoint.verify("run/checkpoint-2").ok
        assert train(jobs, "run", 4, resume=True) == train(jobs, "stock", 4, install=False)

    alone(check)


def test_an_adapter_is_not_saved_beside_an_older_whole_model(jobs):
    run(jobs.train, 1, "run", 2, install=None)
    run(jobs.train, 1, "run", 2, lora=True)
    assert not Path("run/checkpoint-2/model.safetensors").exists()
    assert Path("run/_superseded-1-checkpoint-2/model.safetensors").exists()


def test_a_key_that_trainer_would_refuse_in_its_state_fails_the_save(jobs):
    def add_key(folder):
        path = Path(folder, "trainer_state.json")
        path.write_text(json.dumps(json.loads(path.read_text()) | {"mine": 1}))

    def check():
        with pytest.raises(dscheckpoint.UsageError, match="trainer_state.json.*mine"):
            train(jobs, "run", **acting(jobs, "on_save", add_key))

    alone(check)
