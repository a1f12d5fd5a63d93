"""The state that Trainer and Accelerate save while training goes on, and what a resume loads."""

from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import dscheckpoint
from dscheckpoint import DamagedError

from ..support import assert_same
from ..user_code import installed, train, weights_in
from .test_trainer import alone, flip

pytestmark = pytest.mark.xdist_group("trainer")


def in_place_changes(jobs):
    """Settings of Trainers that change tensors between a save and the next step."""

    def halve(tensors):
        for each in tensors:
            each.data.mul_(0.5)  # which torch's version counters do not see
            with torch.no_grad():
                each.add_(0.01)

    class Pruning(jobs.TrainerCallback):
        def on_step_begin(self, args, state, control, model, optimizer, **_):
            halve([*model.parameters(), *(each["exp_avg"] for each in optimizer.state.values())])

    class Clamping(jobs.Trainer):
        def compute_loss(self, model, *positional, **named):
            halve(model.parameters())
            return super().compute_loss(model, *positional, **named)

    evaluating = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    return {
        "schedule-free": {"optim": "schedule_free_adamw"} | evaluating,
        "callback": {"callbacks": [Pruning()]},
        "subclass": {"cls": Clamping},
        "best model": evaluating,
    }


@pytest.mark.parametrize("kind", ["schedule-free", "callback", "subclass", "best model"])
def test_an_overlapped_save_holds_the_state_of_its_step_whatever_changes_next(jobs, kind):
    def check():
        settings = in_place_changes(jobs)[kind]
        wanted = train(jobs, "stock", 4, install=False, **settings)
        assert train(jobs, "run", 4, install={"overlap": True}, **settings) == wanted

    alone(check)
    for step in ("checkpoint-2", "checkpoint-4"):
        ours, stock = Path("run", step), Path("stock", step)
        assert_same(dscheckpoint.load(ours)["optimizer.pt"], torch.load(stock / "optimizer.pt"))
        assert_same(weights_in(ours), weights_in(stock))


def test_a_script_may_swap_weights_around_an_overlapped_save_state(jobs):
    def check():
        accelerator, model, handle = installed(jobs, overlap=True)
        bias = model.transformer.ln_f.bias
        with torch.no_grad():
            bias.fill_(7)
            accelerator.save_state("state")
            bias.fill_(0)
        assert not Path("state/manifest.json").exists()  # the moments wait for the fence
        accelerator._optimizers[0].step()
        handle.wait()

    alone(check)
    assert set(load_file("state/model.safetensors")["transformer.ln_f.bias"].tolist()) == {7}
    assert dscheckpoint.load("state")["optimizer.bin"]["state"][0]["step"] == 1


def test_a_resume_gives_stored_moments_their_parameters_layout(jobs):
    def check():
        jobs.describe_launch()
        accelerator = jobs.Accelerator(cpu=True)
        model = torch.nn.Conv2d(3, 4, 3)
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        model(torch.ones(1, 3, 5, 5)).sum().backward()
        optimizer.step()
        dscheckpoint.accelerate.install(accelerator)
        accelerator.save_state("state", safe_serialization=False)
        wanted = optimizer.state[model.weight]["exp_avg"].clone()
        model.to(memory_format=torch.channels_last)
        accelerator.load_state("state")
        moment = optimizer.state[model.weight]["exp_avg"]
        assert moment.stride() == model.weight.stride() != wanted.stride() and moment.equal(wanted)

    alone(check)


def test_a_real_pickle_is_checked_as_it_is_loaded(jobs):
    def check():
        accelerator, *_ = installed(jobs)
        accelerator.save_state("state", safe_serialization=False)
        accelerator.load_state("state")
        flip("state/pytorch_model.bin")
        with (
            mock.patch("dscheckpoint._adapters.hugging_face.folders.vet"),
            pytest.raises(DamagedError),
        ):
            accelerator.load_state("state")

    alone(check)
