"""inspect, diff and seal, as people and Python programs meet them."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import dscheckpoint
from cli.program import Program


def training_state(epoch=3, rate=1e-3):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 30, torch.nn.LayerNorm(8)).bfloat16()
    optimizer = torch.optim.Adam(model.parameters(), rate)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    best = np.float64(0.25)
    return {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "epoch": epoch,
        "best": best,
    }


@pytest.fixture
def shown(cli_binary):
    return lambda *arguments: Program(cli_binary).run(*arguments).stdout.decode()


def test_thirty_layers_with_adam_fit_a_screen(shown):
    dscheckpoint.save(training_state(), "ckpt")
    summary = shown("inspect", "ckpt")
    assert len(summary.splitlines()) <= 45
    for row in (
        r"x360 +layers\.\[0-29\]",
        r"x1086 .*optimizer\.state\.\[0-361\]\.\{step, exp_avg, exp_avg_sq\}",
        r"x362 +F32 +in all: 362 elements",
        r"epoch = 3\n +best = 0\.25",
        r"optimizer\.param_groups\.0\.lr = 0\.001",
    ):
        assert re.search(row, summary), (row, summary)
    assert shown("inspect", "ckpt", "--all").count("exp_avg_sq") == 362
    chosen = shown("inspect", "ckpt", "--only", "model.layers.7.*", "--only", "epoch")
    assert "12 tensors" in chosen and "1 value" in chosen and "optimizer" not in chosen


def test_inspect_and_diff_see_one_state_in_two_formats(shown):
    dscheckpoint.save(training_state(), "ckpt")
    torch.save(training_state(), "same.pt")
    ours, theirs = (dscheckpoint.inspect(name, digest=True) for name in ("ckpt", "same.pt"))
    assert (ours.digest, ours.values, ours.tensors) == (
        theirs.digest,
        theirs.values,
        theirs.tensors,
    )
    assert ours.tensors["model.norm.bias"].shape == (8,) and ours.values["epoch"] == "3"
    assert not dscheckpoint.diff("ckpt", "same.pt", values=True)

    later = training_state(4, 1e-5) | {"note": "x"}
    torch.save(later, "later.pt")
    assert not dscheckpoint.diff("ckpt", "later.pt")
    assert dscheckpoint.diff("ckpt", "later.pt", values=True).values == {
        "epoch": ("3", "4"),
        "note": (None, "'x'"),
        "optimizer.param_groups.0.lr": ("0.001", "1e-05"),
    }
    assert "changed epoch: 3 -> 4" in shown(
        "diff", "ckpt", "later.pt", "--values", "--only", "epoch"
    )
    later["model"]["norm.bias"][5] = 2
    torch.save(later, "later.pt")
    (change,) = dscheckpoint.diff("ckpt", "later.pt", "model.*").tensors.values()
    assert (change.changed_count, change.largest, change.largest_at) == (1, 2, (5,))


def test_a_folder_is_sealed_verified_and_repaired():
    Path("data").mkdir()
    np.save("data/a.npy", np.arange(50_000.0))
    assert dscheckpoint.seal("data", parity="5%").renewed
    assert not dscheckpoint.seal("data").renewed
    np.load("data/a.npy", "r+")[7] = np.nan
    report = dscheckpoint.verify("data")
    assert (report.ok, report.format, report.repairable) == (False, "sealed", True)
    kinds = [fault.kind for fault in dscheckpoint.verify("data", nonfinite=True).faults]
    assert set(kinds) == {"damaged"}  # a scan reads no value that fails its checksum
    with pytest.raises(dscheckpoint.DamagedError):
        dscheckpoint.seal("data")
    assert dscheckpoint.repair("data") and np.load("data/a.npy")[7] == 7
