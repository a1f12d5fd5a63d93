"""The stall of a background save from a GPU, and a cold load to it."""

import importlib.util
import tempfile
from pathlib import Path

import torch

import dscheckpoint
from bench.measure import evict, ratios, show, show_rates, sync, take_turns, timed

from .device import DEVICE, ON_GPU, synchronize

ROUNDS = 7
WIDTH = 4096 if ON_GPU else 256


def trained():
    """3.2 GB of fp32 weights and Adam moments. With no network, the weights start as noise."""
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, device=DEVICE) for _ in range(16)))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(3):
        model(torch.randn(64, WIDTH, device=DEVICE)).square().mean().backward()
        optimizer.step()
    state = model.state_dict()
    for name, parameter in model.named_parameters():
        state |= {f"{name}.{key}": value for key, value in optimizer.state[parameter].items()}
    return state, optimizer


def seconds(work):
    synchronize()
    return timed(lambda: (work(), synchronize()))[0]


def stalls(folder, state, optimizer):
    pinned = [torch.empty_like(each, device="cpu", pin_memory=ON_GPU) for each in state.values()]

    def copy():
        for host, tensor in zip(pinned, state.values(), strict=True):
            host.copy_(tensor, non_blocking=True)

    def save(**options):
        synchronize()  # and none afterwards, which would wait for an overlapped capture
        stall, pending = timed(lambda: dscheckpoint.save_async(state, folder, True, **options))
        pending.wait()
        return {"stall": stall}

    save()  # which pins the staging buffers
    contenders = {
        "copy": lambda: {"stall": seconds(copy)},
        "save_async": save,
        "overlapped": lambda: save(overlap=optimizer),
    }
    times = take_turns(contenders, ROUNDS)
    show_rates("Stalls", times, sum(each.nbytes for each in pinned))
    for name, most in (("save_async", 1.15), ("overlapped", 0.1)):
        shares = ratios(times, ("copy", "stall"), (name, "stall"))
        show(f"stall of {name} / a copy to pinned memory", shares, at_most=most)


def loads(folder, state):
    from safetensors.torch import load_file, save_file

    ours, theirs = folder / "ours", folder / "theirs.safetensors"
    dscheckpoint.save(state, ours)
    save_file(state, theirs)
    sync(theirs)

    def cold(path, load):
        evict(path)
        return {"load": seconds(lambda: load(path))}

    contenders = {
        "ours": lambda: cold(ours, dscheckpoint.load),
        "safetensors": lambda: cold(theirs, lambda path: load_file(path, str(DEVICE))),
    }
    times = take_turns(contenders, ROUNDS)
    show_rates("Cold loads", times, sum(each.nbytes for each in state.values()))
    show("load / safetensors", ratios(times, ("ours", "load"), ("safetensors", "load")), 1.5)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        state, optimizer = trained()
        stalls(Path(name, "stalls"), state, optimizer)
        if importlib.util.find_spec("safetensors"):
            loads(Path(name), state)
        else:
            print("Skipped: the loads, as safetensors is not installed")
