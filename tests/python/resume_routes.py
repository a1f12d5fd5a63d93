"""Each framework's own save and resume, for test_resumes.py.

A route trains a case, saves it under `folder`, calls `between()`, and resumes in new objects. It
returns their outcome. Frameworks are imported late, as each takes seconds.
"""

import functools
import importlib
from unittest import mock

import torch

import dscheckpoint

from .trainings import STEPS, Model, Training, make_optimizer, outcome


def _by_hand(case, between, save, load):
    save(Training(case).advance().state_dict())
    between()
    training = Training(case, start=1)
    training.load_state_dict(load())
    return outcome(training.advance().model, training.optimizer)


def load(case, folder, between):
    save = functools.partial(dscheckpoint.save, path=folder)
    return _by_hand(case, between, save, lambda: dscheckpoint.load(folder))


def manager(case, folder, between):
    with dscheckpoint.Manager(folder) as run:
        save = functools.partial(run.save, 1)
        return _by_hand(case, between, save, lambda: run.restore_latest()[1])


def stand_in(case, folder, between):
    save = functools.partial(dscheckpoint.torch.save, f=folder)
    return _by_hand(case, between, save, lambda: dscheckpoint.torch.load(folder))


def dcp(case, folder, between):
    from torch.distributed import checkpoint

    from dscheckpoint.dcp import LoadPlanner, SavePlanner, StorageReader, StorageWriter

    state = {"training": Training(case).advance()}
    checkpoint.save(state, storage_writer=StorageWriter(folder), planner=SavePlanner())
    between()
    training = Training(case, start=1).advance(1)  # DCP fills only the moments that exist
    state = {"training": training}
    checkpoint.load(state, storage_reader=StorageReader(folder), planner=LoadPlanner())
    return outcome(training.advance().model, training.optimizer)


def lightning(case, folder, between):
    from lightning import LightningModule, Trainer

    from dscheckpoint.lightning import CheckpointIO

    class Module(LightningModule):
        def __init__(self, start):
            super().__init__()
            self.model = Model(case, start)

        def training_step(self, batch):
            return self.model()

        def configure_optimizers(self):
            return make_optimizer(case, self.model)

    def fit(epochs, resume):
        quiet = ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing")
        plugin = CheckpointIO(background=case.seed % 2 == 0)
        settings = {"accelerator": "cpu", "max_epochs": epochs} | dict.fromkeys(quiet, False)
        trainer, module = Trainer(plugins=[plugin], **settings), Module(epochs - 1)
        callbacks = list(trainer.callbacks)
        trainer.fit(module, [0] * STEPS, ckpt_path=resume)
        assert trainer.callbacks == callbacks
        return trainer, module

    first, _ = fit(1, None)
    first.save_checkpoint(folder)
    first.strategy.checkpoint_io.teardown()
    between()
    trainer, module = fit(2, folder)
    return outcome(module.model, trainer.optimizers[0])


def _advance(model, optimizer, backward):
    for _ in range(STEPS):
        optimizer.zero_grad()
        backward(model())
        optimizer.step()


def fabric(case, folder, between):
    from lightning import Fabric

    from dscheckpoint.lightning import CheckpointIO

    driver = Fabric(accelerator="cpu", plugins=[CheckpointIO()])
    first, second = Training(case), Training(case, start=1)
    model, optimizer = driver.setup(first.model, first.optimizer)
    _advance(model, optimizer, driver.backward)
    driver.save(folder, {"model": model, "optimizer": optimizer})
    between()
    model, optimizer = driver.setup(second.model, second.optimizer)
    if case.seed % 2:
        driver.load(folder, {"model": model, "optimizer": optimizer})
    else:
        state = driver.load(folder)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
    assert not second.optimizer._optimizer_load_state_dict_post_hooks
    _advance(model, optimizer, driver.backward)
    return outcome(second.model, second.optimizer)


def accelerate(case, folder, between):
    jobs = importlib.import_module(".trainer_jobs", __package__)

    def run(training, act):
        jobs.describe_launch()
        accelerator = jobs.Accelerator(cpu=True)
        model, optimizer = accelerator.prepare(training.model, training.optimizer)
        dscheckpoint.accelerate.install(accelerator)
        act(accelerator, lambda: _advance(model, optimizer, accelerator.backward))
        accelerator.end_training()
        return outcome(training.model, training.optimizer)

    run(Training(case), lambda accelerator, advance: (advance(), accelerator.save_state(folder)))
    between()
    training = Training(case, start=1)
    return run(training, lambda accelerator, advance: (accelerator.load_state(folder), advance()))


def trainer(case, folder, between):
    jobs = importlib.import_module(".trainer_jobs", __package__)

    class Trainer(jobs.Trainer):
        def compute_loss(self, model, *_, **__):
            return model()

    def train(steps, resume):
        training = Training(case, start=bool(resume))
        settings = jobs.settings(folder, steps, save_steps=STEPS, max_grad_norm=0)
        constant = torch.optim.lr_scheduler.LambdaLR(training.optimizer, lambda _: 1)
        driver = Trainer(
            training.model,
            jobs.TrainingArguments(**settings),
            train_dataset=[{"inputs": 0}] * 8,
            optimizers=(training.optimizer, constant),
        )
        dscheckpoint.transformers.install(driver)
        driver.train(resume_from_checkpoint=resume)
        return outcome(training.model, training.optimizer)

    train(STEPS, None)
    between()
    return train(2 * STEPS, f"{folder}/checkpoint-{STEPS}")


def deepspeed(case, folder, between, stage=0, install=True):
    """It needs a process group."""
    jobs = importlib.import_module(".deepspeed_jobs", __package__)
    precision = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}[case.dtype]
    config = jobs.PRECISIONS[precision] | {
        "train_micro_batch_size_per_gpu": 1,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000},
    }

    def engine_of(training):
        jobs.deepspeed.init_distributed("gloo")
        parts = {"model": training.model, "optimizer": training.optimizer}
        if stage == 3:  # which cannot partition a strided parameter
            for each in training.model.parameters():
                each.data = each.data.clone(memory_format=torch.contiguous_format)
        # DeepSpeed cannot broadcast a transposed parameter, and one rank has no need to.
        with mock.patch.object(jobs.deepspeed.DeepSpeedEngine, "_broadcast_model"):
            engine, *_ = jobs.deepspeed.initialize(**parts, config=config)
        if install:
            jobs.adapter.install(engine)
        return engine

    def advance(engine):
        for _ in range(STEPS):
            engine.backward(engine())
            engine.step()

    advance(engine := engine_of(Training(case)))
    engine.save_checkpoint(folder)
    between()
    engine = engine_of(training := Training(case, start=1))
    engine.load_checkpoint(folder)
    advance(engine)
    with jobs.deepspeed.zero.GatheredParameters(list(training.model.parameters())):
        return outcome(training.model, training.optimizer)
