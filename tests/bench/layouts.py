"""What it costs to keep a tensor's strides, and to check the checksums that cover a file."""

import hashlib

import torch

import dscheckpoint

from . import data, peers
from .measure import ratios, remove, show, show_rates, take_turns
from .peers import contender
from .suites import weights


def layouts(folder, rounds):
    generator = torch.Generator().manual_seed(0)

    def noise(count, *shape):
        return {f"w{i}": torch.randn(shape, generator=generator) / 50 for i in range(count)}

    matrices, kernels = noise(16, 4096, 3072), noise(80, 512, 512, 3, 3)
    strided = {
        "transposed": (matrices, lambda each: each.T.contiguous().T),
        "channels_last": (kernels, lambda each: each.contiguous(memory_format=torch.channels_last)),
    }
    for layout, (plain, arrange) in strided.items():
        state = {name: arrange(each) for name, each in plain.items()}
        contenders = {
            "row-major": contender(folder / "a", plain, dscheckpoint.save, dscheckpoint.load),
            layout: contender(folder / "a", state, dscheckpoint.save, dscheckpoint.load),
            "torch": contender(folder / "a.pt", state, peers.save_torch, torch.load),
        }
        times = take_turns(contenders, rounds)
        show_rates(f"fp32 tensors, {layout}", times, data.size_of(state))
        for other in ("row-major", "torch"):
            for measure in ("save", "load"):
                found = ratios(times, (layout, measure), (other, measure))
                show(f"{measure}: {layout} / {other}", found, 2 if other == "torch" else None)


def covers(folder, rounds):
    state = weights()

    def plain(state, model):
        model.mkdir()
        peers.save_safetensors(state, model / "model.safetensors")

    def sealed(state, model):
        plain(state, model)
        dscheckpoint.seal(model)

    def cached(state, model):
        """As a Hugging Face cache names and links its files."""
        plain(state, model)
        digest = hashlib.sha256((model / "model.safetensors").read_bytes()).hexdigest()
        for name in ("blobs", "snapshots"):
            (model / name).mkdir()
        blob = (model / "model.safetensors").rename(model / "blobs" / digest)
        (model / "model.safetensors").symlink_to(blob)

    def load(model):
        return dscheckpoint.load(model / "model.safetensors")

    contenders = {
        write.__name__: contender(folder / "model", state, write, load)
        for write in (plain, sealed, cached)
    }
    times = take_turns(contenders, rounds)
    times = {key: seconds for key, seconds in times.items() if key[1] == "load"}
    show_rates("A safetensors file of the bf16 weights", times, data.size_of(state))
    for cover in ("sealed", "cached"):
        show(f"load: {cover} / plain", ratios(times, (cover, "load"), ("plain", "load")))
    remove(folder / "model")


SUITES = {"layouts": layouts, "covers": covers}
