"""Trains a small GPT-2, whose output layer is tied to its embedding, and resumes it in place.

Usage: python train_transformers.py RUN_FOLDER [STEPS]

RUN_FOLDER/model then opens with from_pretrained() after:
  dscheckpoint load "$(dscheckpoint latest RUN_FOLDER)" RUN_FOLDER/model/model.safetensors \\
      --only 'model.*' --strip-prefix model.
"""

import sys
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import dscheckpoint


def train(folder, steps=100):
    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=256, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = GPT2LMHeadModel(config).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    with dscheckpoint.Manager(folder, keep_last=2, keep_best=1) as run:
        done = 0
        # The weights go straight into the model, with no second copy.
        if found := run.restore_latest(into={"model": model.state_dict()}):
            done, state = found
            optimizer.load_state_dict(state["optimizer"])
            torch.set_rng_state(state["rng"])
            print(f"resumed after step {done}")

        for step in range(done + 1, steps + 1):
            tokens = (torch.randint(256, (4, 1)) + torch.arange(16)) % 256
            loss = model(tokens, labels=tokens).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

            state = {
                "model": model.state_dict(),
                "optimizer": optimizer.state_dict(),
                "rng": torch.get_rng_state(),
            }
            run.save_async(step, state, metric=loss.item(), overlap=optimizer)
            print(f"step {step}: loss {loss.item():.4f}")
    config.save_pretrained(Path(folder, "model"))


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    train(sys.argv[1], *map(int, sys.argv[2:]))
