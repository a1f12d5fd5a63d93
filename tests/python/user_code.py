"""Trainers and Accelerators that run a hook, a callback or a subclass during a save."""

import warnings
from pathlib import Path

import torch
from safetensors.torch import load_file

import dscheckpoint

TENSORS = {"average": torch.arange(6.0)}


def weights_in(folder):
    return sorted(load_file(folder / "model.safetensors").items())


def installed(jobs, hook=None, **options):
    """An Accelerator whose optimizer has moments, its model, and what install() returns."""
    accelerator, model, optimizer, *_ = jobs.prepared("project")
    tokens = torch.randint(64, (2, 16))
    accelerator.backward(model(tokens, labels=tokens).loss)
    optimizer.step()
    if hook:
        accelerator.register_save_state_pre_hook(lambda _, __, folder: hook(Path(folder)))
    return (
        accelerator,
        model,
        dscheckpoint.accelerate.install(accelerator, **{"background": True} | options),
    )


def train(jobs, folder, steps=2, resume=None, install=None, **settings):
    trainer = jobs.make_trainer(folder, steps, lr_scheduler_type="constant", **settings)
    if install is not False:
        dscheckpoint.transformers.install(trainer, **(install or {}))
    with warnings.catch_warnings():
        warnings.simplefilter("error", dscheckpoint.CheckpointWarning)
        warnings.filterwarnings("ignore", "training waits")
        trainer.train(resume_from_checkpoint=resume)
    return jobs.fingerprint(trainer.model, trainer.optimizer)


def acting(jobs, where, act):
    """Settings for a Trainer that calls act(folder) in on_save, or after a method of super()."""

    def folder_of(arguments, state):
        return Path(arguments.output_dir, f"checkpoint-{state.global_step}")

    class Callback(jobs.TrainerCallback):
        def on_save(self, args, state, control, **_):
            act(folder_of(args, state))

    def override(self, *positional, **named):
        getattr(super(cls, self), where)(*positional, **named)
        act(Path(positional[0]))

    class Checkpointing(jobs.Trainer):
        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            act(folder_of(self.args, self.state))

    if where == "on_save":
        return {"callbacks": [Callback()]}
    cls = type("Own", (jobs.Trainer,), {where: override})
    return {"cls": Checkpointing if where == "_save_checkpoint" else cls}
