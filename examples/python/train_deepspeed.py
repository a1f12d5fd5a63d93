"""A DeepSpeed ZeRO run that can be killed at any moment, and resumes exactly where it last saved.

Usage: torchrun --nproc-per-node 2 train_deepspeed.py RUN_FOLDER [STEPS [ZERO_STAGE]]
On CPUs, DeepSpeed first compiles an op of its own, which takes minutes.
"""

import sys

import deepspeed
import torch
from torch import nn

import dscheckpoint
import dscheckpoint.deepspeed


def train(folder, steps=100, stage=3):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 1))
    config = {
        "train_micro_batch_size_per_gpu": 32,
        "bf16": {"enabled": True},
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 100_000,
            "allgather_bucket_size": 100_000,
        },
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-2, "torch_adam": True}},
        "aio": {"block_size": 1 << 20, "queue_depth": 16, "intra_op_parallelism": 2},
    }
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=config
    )
    dscheckpoint.deepspeed.install(engine)

    first = engine.global_rank == 0
    path, _ = engine.load_checkpoint(folder)
    if path and first:
        print(f"resumed after step {engine.global_steps}")

    while engine.global_steps < steps:
        seed = engine.global_steps * engine.world_size + engine.global_rank
        inputs = torch.randn(32, 32, generator=torch.Generator().manual_seed(seed))
        inputs = inputs.to(engine.device, torch.bfloat16)
        loss = nn.functional.mse_loss(engine(inputs), inputs.sin().sum(1, keepdim=True))
        engine.backward(loss)
        engine.step()
        if engine.global_steps % 5 == 0 or engine.global_steps == steps:
            engine.save_checkpoint(folder, tag="last")  # the old one stays until this is whole
            if first:
                print(f"step {engine.global_steps}: loss {loss.item():.4f}")

    if first:
        weights = dscheckpoint.deepspeed.fp32_state_dict(folder)
        dscheckpoint.save(weights, f"{folder}/fp32", overwrite=True)


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3, 4):
        sys.exit(__doc__)
    train(sys.argv[1], *map(int, sys.argv[2:]))
