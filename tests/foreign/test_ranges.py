"""Other programs' files through the read pipeline: any sizes and offsets, cached or not."""

import os
import random

import numpy as np
import pytest
import safetensors.numpy
import torch

import dscheckpoint
from python.support import MIB, assert_same, noise

from .support import flip_inside


def save_npz(state, path):
    with open(path, "wb") as file:
        np.savez(file, **state)


WRITERS = {
    "w.safetensors": safetensors.numpy.save_file,
    "w.pt": lambda state, path: torch.save({k: torch.tensor(v) for k, v in state.items()}, path),
    "w.npz": save_npz,
}


def evict(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def loaded(path, **options):
    return dict(sorted(dscheckpoint.load(path, framework="numpy", **options).items()))


@pytest.mark.parametrize("path", WRITERS)
@pytest.mark.parametrize("block_size", [4096, MIB])
@pytest.mark.parametrize("place", ["cached", "cold", "sealed"])
def test_any_choice_of_ragged_tensors_comes_back(path, block_size, place):
    chance = random.Random(f"{path}{block_size}{place}")
    sizes = [0, 1, 4095, 4096, 4097, 70_001, MIB // 4, MIB, MIB + 1, 3 * MIB - 7]
    state = {f"t{i:02}": noise(chance.choice(sizes), i) for i in range(30)}
    WRITERS[path](state, path)
    if place == "sealed":
        dscheckpoint.seal(path)
    io = dscheckpoint.IoOptions(block_size=block_size)
    for count in (30, 12, 1):
        names = sorted(chance.sample(list(state), count))
        slices = {
            name: slice(*sorted(chance.randint(0, state[name].size) for _ in "ab"))
            for name in names[1::3]
        }
        expected = {name: state[name][slices.get(name, np.s_[:])] for name in names}
        for into in (None, {name: np.zeros_like(each) for name, each in expected.items()}):
            if place == "cold":
                evict(path)
            assert_same(loaded(path, into=into, only=names, slices=slices, io=io), expected)


@pytest.mark.parametrize("path", ["w.pt", "w.npz"])
def test_a_read_checks_the_zip_entries_that_it_touches_and_reads_no_others(path):
    state = {f"t{i:02}": noise(MIB, i) for i in range(20)}
    WRITERS[path](state, path)
    reader = dscheckpoint.Reader(path)
    assert_same(reader.load(only="t07", framework="numpy"), {"t07": state["t07"]})
    assert reader.statistics.bytes_read < 1.2 * MIB
    flip_inside(path, state["t07"])
    assert_same(loaded(path, only="t08"), {"t08": state["t08"]})
    target = np.zeros_like(state["t07"])
    for options in ({}, {"slices": {"t07": np.s_[:10]}}, {"into": {"t07": target}}):
        with pytest.raises(dscheckpoint.DamagedError, match="t07"):
            loaded(path, only="t07", **options)
    assert not target.any()


def test_a_transposed_tensor_of_a_damaged_torch_file_leaves_its_target_alone():
    values = torch.tensor(noise(MIB)).reshape(1024, 1024)
    torch.save({"w": values.t()}, "w.pt")
    flip_inside("w.pt", values)
    target = torch.zeros_like(values)
    with pytest.raises(dscheckpoint.DamagedError, match="CRC"):
        dscheckpoint.load("w.pt", into={"w": target})
    assert not target.any()
