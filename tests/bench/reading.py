"""Each way to read weights, in our format and in others, against the best peer for that way."""

import functools

import safetensors.torch
import torch

import dscheckpoint

from . import data, peers
from .loaders import load_with_runai
from .measure import counted, ratios, reading, remove, show, show_rates, take_turns, timed
from .suites import weights

LAYER_OF_8B = [(4096, 4096), (1024, 4096), (1024, 4096), (4096, 4096), (4096,), (4096,)]
LAYER_OF_8B += [(14336, 4096), (14336, 4096), (4096, 14336)]
INPUTS = {
    "the weights": weights,
    "three layers of an 8B model": lambda: data.like_weights(3 * LAYER_OF_8B),
    "300 ragged tensors": lambda: data.like_weights([(301 + i, 777) for i in range(300)]),
}


def write_all(state, folder):
    paths = folder / "ours", folder / "model.safetensors", folder / "model.pt"
    for write, path in zip(
        (dscheckpoint.save, peers.save_safetensors, peers.save_torch), paths, strict=True
    ):
        write(state, path)
    return paths


def streamed(path):
    """As a server does, it is done with each tensor before it takes the next."""
    return sum(tensor.nbytes for _, tensor in dscheckpoint.Reader(path).stream())


def one_by_one(path):
    reader = dscheckpoint.Reader(path)
    return sum(reader.load(only=name)[name].nbytes for name in reader.tensors)


def cloned(path):
    return {name: each.clone() for name, each in safetensors.torch.load_file(path).items()}


def new_tensors(state):
    """What any load into new tensors must do besides reading: make them, and write each byte."""

    def contend():
        def work():
            return [torch.empty(each.shape, dtype=each.dtype).zero_() for each in state.values()]

        return {"load": timed(work, 2 * data.size_of(state))[0]}

    return contend


def compare(times, rows):
    for ours, peer, target in rows:
        show(f"{ours} / {peer}", ratios(times, (ours, "load"), (peer, "load")), target)


def _formats_of(title, state, folder, rounds):
    ours, plain, pickled = paths = write_all(state, folder)
    is_right, size_bytes = functools.partial(peers.same, state), data.size_of(state)
    processor = {}
    contenders = {
        "Run:ai": reading(plain, load_with_runai, is_right),
        "fio": peers.fio_on(plain),
        "new tensors": new_tensors(state),
        "load_file": reading(plain, peers.load_safetensors, is_right),
        "torch.load": reading(pickled, torch.load, is_right),
        "our format": reading(ours, counted(processor, "load", dscheckpoint.load), is_right),
        "safetensors": reading(plain, dscheckpoint.load, is_right),
        ".pt": reading(pickled, dscheckpoint.load, is_right),
        "stream": reading(ours, streamed, size_bytes.__eq__),
        "stream of safetensors": reading(plain, streamed, size_bytes.__eq__),
        "one name at a time": reading(ours, one_by_one, size_bytes.__eq__),
        "load_file and a clone": reading(plain, cloned, is_right, cold=False),
        "cached safetensors": reading(plain, dscheckpoint.load, is_right, cold=False),
    }
    times = take_turns(contenders, rounds)
    show_rates(f"Loading {title} into new tensors", times, size_bytes)
    compare(
        times,
        [
            ("our format", "Run:ai", 1.1),
            ("stream", "Run:ai", 1.1),
            ("one name at a time", "Run:ai", 0.8),
            ("safetensors", "Run:ai", 0.95),
            ("safetensors", "load_file", 2),
            ("stream of safetensors", "Run:ai", None),
            ("cached safetensors", "load_file and a clone", 1),
            (".pt", "torch.load", 0.95),
            ("fio", "Run:ai", None),
            ("fio", "load_file", None),
            ("new tensors", "Run:ai", None),
            ("new tensors", "load_file and a clone", None),
        ],
    )
    show(
        "processor seconds for each GB: our format",
        [s / size_bytes * 1e9 for s in processor["load"]],
    )
    for path in paths:
        remove(path)


def formats(folder, rounds):
    for title, make in INPUTS.items():
        _formats_of(title, make(), folder, rounds)


def targets(folder, rounds):
    """Loads into existing tensors that have another layout or dtype, and loads of slices."""
    state = {name: each for name, each in weights().items() if each.dim() == 2}
    ours, plain, _ = paths = write_all(state, folder)
    halves = {name: slice(len(each) // 2) for name, each in state.items()}

    def compare_filling(title, make):
        into = {name: make(each) for name, each in state.items()}

        def by_copy(path):
            for name, tensor in safetensors.torch.load_file(path).items():
                into[name].copy_(tensor)
            return into

        def is_right(result):
            found = peers.same(state, {name: each.bfloat16() for name, each in result.items()})
            for each in into.values():
                each.zero_()
            return found

        contenders = {
            title: reading(ours, lambda path: dscheckpoint.load(path, into, cast=True), is_right),
            "safetensors and copy_": reading(plain, by_copy, is_right),
        }
        times = take_turns(contenders, rounds)
        show_rates(f"Loading the matrices into {title}", times, data.size_of(state))
        compare(times, [(title, "safetensors and copy_", 2)])

    def by_slices(path):
        with safetensors.safe_open(path, "pt") as file:
            return {name: file.get_slice(name)[part].clone() for name, part in halves.items()}

    compare_filling("transposed targets", lambda each: torch.zeros_like(each.T.contiguous()).T)
    compare_filling("fp32 targets", lambda each: torch.zeros_like(each, dtype=torch.float32))
    is_half = functools.partial(peers.same, {name: state[name][halves[name]] for name in state})
    contenders = {
        "slices": reading(ours, lambda path: dscheckpoint.load(path, slices=halves), is_half),
        "get_slice": reading(plain, by_slices, is_half),
    }
    times = take_turns(contenders, rounds)
    show_rates("Loading half of each matrix", times, data.size_of(state) // 2)
    compare(times, [("slices", "get_slice", None)])
    for path in paths:
        remove(path)


def many(folder, rounds):
    state = data.like_weights(20_000 * [(128, 128)])
    ours, plain, pickled = paths = write_all(state, folder)
    is_right = functools.partial(peers.same, state)
    others = {
        "Run:ai": reading(plain, load_with_runai, is_right),
        "load_file": reading(plain, peers.load_safetensors, is_right),
        "torch.load": reading(pickled, torch.load, is_right),
    }
    own = {
        "our format": reading(ours, dscheckpoint.load, is_right),
        "new tensors": new_tensors(state),
    }
    times = take_turns(own | others, rounds)
    show_rates("Loading 20,000 tensors of 32 KiB", times, data.size_of(state))
    compare(times, [("our format", peer, 2) for peer in others])
    compare(times, [("new tensors", "load_file", None)])
    for path in paths:
        remove(path)


SUITES = {"formats": formats, "targets": targets, "many": many}
