"""A Lightning run that can be killed at any moment, and resumes from its last whole epoch.

Usage: python train_lightning.py RUN_FOLDER [EPOCHS]
"""

import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from dscheckpoint.lightning import CheckpointIO


class Regressor(lightning.LightningModule):
    def __init__(self, width=64, rate=1e-2):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(32, width), nn.ReLU(), nn.Linear(width, 1))

    def training_step(self, inputs):
        return nn.functional.mse_loss(self.layers(inputs), inputs.sin().sum(1, keepdim=True))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.rate)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.9)]


def train(folder, epochs=20):
    torch.manual_seed(0)
    batches = torch.utils.data.DataLoader(torch.randn(256, 32), batch_size=64)
    trainer = lightning.Trainer(
        max_epochs=epochs,
        plugins=[CheckpointIO(background=True)],
        callbacks=[ModelCheckpoint(folder, save_last=True, enable_version_counter=False)],
        devices=1,
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(Regressor(), batches, ckpt_path="last")  # it starts afresh if there is none


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    train(sys.argv[1], *map(int, sys.argv[2:]))
