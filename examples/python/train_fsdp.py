"""An FSDP2 loop that resumes where it last saved, on any number of ranks.

Usage: torchrun --nproc-per-node 4 train_fsdp.py RUN_FOLDER [STEPS]
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import dscheckpoint


def train(folder, steps=100):
    group = dscheckpoint.Group()  # once, on every rank
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, 1))
    fully_shard(model, mesh=init_device_mesh("cpu", (group.size,)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    torch.manual_seed(1 + group.rank)  # each rank draws its own batches

    def current_state():
        # This also creates the optimizer's state if it has none yet, so there is one to load into.
        weights, moments = get_state_dict(model, optimizer)
        rng = dscheckpoint.PerRank(torch.get_rng_state())
        return {"model": weights, "optimizer": moments, "rng": rng}

    with dscheckpoint.Manager(folder, keep_last=2, group=group) as run:
        done = 0
        if found := run.restore_latest(into=current_state()):
            done, state = found
            set_state_dict(
                model,
                optimizer,
                model_state_dict=state["model"],
                optim_state_dict=state["optimizer"],
            )
            if state["rng"].has_value:
                torch.set_rng_state(state["rng"].value)
            else:  # another number of ranks saved it
                torch.manual_seed(1 + done * group.size + group.rank)

        for step in range(done + 1, steps + 1):
            inputs = torch.randn(64, 32)
            loss = nn.functional.mse_loss(model(inputs), inputs.sin().sum(1, keepdim=True))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

            if step % 10 == 0 or step == steps:
                run.save_async(step, current_state(), overlap=optimizer)
                if group.rank == 0:
                    print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    dist.init_process_group("gloo")
    train(sys.argv[1], *map(int, sys.argv[2:]))
    dist.destroy_process_group()
