"""The jobs that wrote the fixture `format-1-adapter-runs`. Their model has three parameters."""

import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from transformers import Trainer, TrainingArguments

import dscheckpoint.accelerate
import dscheckpoint.transformers

ROWS = [{"x": torch.tensor([each / 4, 1 - each / 8])} for each in range(8)]


class Line(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(3))

    def forward(self, x):
        return {"loss": (x @ self.weight[:2] + self.weight[2]).square().mean()}


def train(folder, steps, resume=None, mirror=None):
    """Returns the weights, and the number of steps that this call has trained."""
    model, calls = Line(), []
    model.register_forward_hook(lambda *_: calls.append(1))
    arguments = TrainingArguments(
        folder,
        max_steps=steps,
        save_steps=2,
        save_total_limit=1,
        use_cpu=True,
        per_device_train_batch_size=1,
        learning_rate=0.1,
        lr_scheduler_type="constant",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = Trainer(model, arguments, train_dataset=ROWS)
    dscheckpoint.transformers.install(trainer, mirror=mirror)
    trainer.train(resume_from_checkpoint=resume)
    return model.weight.tolist(), len(calls)


def loop(folder, rows, resume=False, **installing):
    """Trains one step on each of `rows`, saves, and returns the weights."""
    project = ProjectConfiguration(folder, automatic_checkpoint_naming=True, total_limit=1)
    accelerator, model = Accelerator(cpu=True, project_config=project), Line()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.1))
    dscheckpoint.accelerate.install(accelerator, **installing)
    if resume:
        accelerator.load_state()
    for row in rows:
        accelerator.backward(model(**row)["loss"])
        optimizer.step()
        optimizer.zero_grad()
    accelerator.save_state()
    accelerator.end_training()
    return model.weight.tolist()
