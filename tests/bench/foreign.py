"""Checking and converting other programs' files."""

import os
import zipfile

import numpy as np
import torch

from cli.program import Program

from . import peers
from .measure import evict, ratios, remove, show, show_rates, sync, take_turns, timed


def layers():
    """2 GB in 300 tensors. A check takes the same time whatever their values."""
    large = torch.randn(10_000_000).bfloat16()
    return {
        f"layers.{number}.{name}": (large[:size] + number).contiguous()
        for number in range(100)
        for name, size in (("weight", 10_000_000), ("bias", 4096), ("norm", 4096))
    }


def foreign(folder, rounds):
    """`verify` against fio's direct reads of the same file, and against Python's zipfile."""
    program = Program(os.environ["DSCHECKPOINT_CLI"])
    state = layers()
    writers = {
        "model.pt": torch.save,
        "model.npz": lambda state, path: np.savez(
            path, **{name: each.view(torch.int16).numpy() for name, each in state.items()}
        ),
        "model.safetensors": peers.save_safetensors,
    }
    for name, write in writers.items():
        path = folder / name
        write(state, path)
        sync(path)
        _compare(program, path, rounds)
        remove(path)


def _compare(program, path, rounds):
    size_bytes = path.stat().st_size

    def cold(work):
        def contend():
            evict(path)
            return {"load": timed(work, 1 << 30)[0]}

        return contend

    def test_zip():
        with zipfile.ZipFile(path) as archive:
            assert archive.testzip() is None

    contenders = {"fio": peers.fio_on(path), "verify": cold(lambda: program.ok("verify", path))}
    if path.suffix == ".pt":
        contenders["zipfile"] = cold(test_zip)
    times = take_turns(contenders, rounds)
    show_rates(f"Checking {path.name}", times, size_bytes)
    show("verify / fio", ratios(times, ("verify", "load"), ("fio", "load")), at_least=0.9)
    show("peak MiB of verify", [program.peak_bytes("verify", path) / 2**20], at_most=256)
    if path.suffix == ".pt":
        show("verify / zipfile", ratios(times, ("verify", "load"), ("zipfile", "load")))
        saved = path.with_name("saved")
        show("peak MiB of save", [program.peak_bytes("save", path, saved) / 2**20], at_most=256)
        remove(saved)


SUITES = {"foreign": foreign}
