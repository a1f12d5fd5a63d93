"""A training loop that can be killed at any moment, and resumes exactly where it last saved.

Usage: python train.py RUN_FOLDER [STEPS]
"""

import sys

import torch
from torch import nn

import dscheckpoint


def train(folder, steps=200):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(32, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, 1)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, step_size=7, gamma=0.9)
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule}

    with dscheckpoint.Manager(folder, keep_last=2) as run:
        done = 0
        if found := run.restore_latest():
            done, state = found
            for name, part in parts.items():
                part.load_state_dict(state[name])
            torch.set_rng_state(state["rng"])
            print(f"resumed after step {done}")

        for step in range(done + 1, steps + 1):
            inputs = torch.randn(64, 32)
            loss = nn.functional.mse_loss(model(inputs), inputs.sin().sum(1, keepdim=True))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()

            if step % 2 == 0 or step == steps:
                state = {name: part.state_dict() for name, part in parts.items()}
                state["rng"] = torch.get_rng_state()
                # The parameters and the optimizer's state are copied during the next step.
                run.save_async(step, state, overlap=optimizer)
                print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    train(sys.argv[1], *map(int, sys.argv[2:]))
