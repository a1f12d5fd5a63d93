"""`verify` of other programs' files."""

import gzip
import json
import os
import pickle
import random
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from cli.files import random_tensors, write_safetensors, write_sharded
from cli.program import DAMAGED

from .support import data_offset, flip, flip_inside, save_without_crcs, write_torch_set

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def verdicts(cli, *paths):
    report = cli.report("verify", "--recursive", "--block-size", "4K", *paths)
    return {Path(each["path"]).name: each for each in report["checkpoints"]}


def statuses(cli):
    return {name: (each["format"], each["status"]) for name, each in verdicts(cli, ".").items()}


def weights():
    return {name: torch.randn(3000) for name in ("first", "second", "third")}


@pytest.mark.filterwarnings("ignore")
def test_sound_files_are_ok_only_where_a_checksum_says_so(cli):
    module = torch.nn.Linear(2, 2)
    for name in ("a.pt", "a.pth", "a.bin", "a.ckpt", "a.pth.tar"):
        torch.save(weights(), name)
    torch.save(module, "module.pt")
    torch.save([torch.eye(2).to_sparse(), torch.ones(2, device="meta")], "sparse.pt")
    np.savez("a.npz", a=np.arange(9), b=np.array([None]))
    np.savez_compressed("packed.npz", a=np.arange(90_000))
    np.savez("empty.npz")
    checksummed = {name: ("npz" if ".npz" in name else "torch", "ok") for name in os.listdir()}

    save_without_crcs(weights(), "no-crc.pt")
    torch.save([weights(), module, np.ones(99_000)], "old.pt", _use_new_zipfile_serialization=False)
    write_safetensors("a.safetensors", random_tensors({"w": 9000}))
    np.save("objects.npy", np.array([{}, None]))
    with open("two.npy", "wb") as file:
        np.save(file, np.arange(3))
        np.save(file, np.arange(4))
    assert statuses(cli) == checksummed | {
        "no-crc.pt": ("torch", "structure_only"),
        "old.pt": ("torch-legacy", "structure_only"),
        "a.safetensors": ("safetensors", "structure_only"),
        "objects.npy": ("npy", "structure_only"),
        "two.npy": ("npy", "structure_only"),
    }
    assert verdicts(cli, "a.pt")["a.pt"]["tensor_count"] == 3


def test_files_of_other_formats_are_told_apart_from_wrecks(cli):
    noise = random.Random(0).randbytes(5000)
    torch.save(weights(), "whole.pt")
    whole = Path("whole.pt").read_bytes()
    others = {
        "tokens.bin": noise,
        "zeros.bin": bytes(5000),
        "empty.bin": b"",
        "tensorflow.ckpt": noise,
        "site.pth": b"import sys\n",
        "pickled.pt": pickle.dumps([1]),
        "packed.pt": gzip.compress(whole),
        "._whole.pt": noise,
    }
    wrecks = {
        "cut.bin": whole[:9000],
        "cut-in-header.pt": whole[:20],
        "headless.bin": bytes(4096) + whole[4096:],
        "holed.ckpt": whole[:9000] + whole[13_000:],
        "pytorch_model.bin": LFS_POINTER,
        "page.ckpt": b"<!DOCTYPE html>",
        "empty.pt": b"",
        "zeros.pth": bytes(5000),
        "noise.pt": noise,
    }
    for name, content in (others | wrecks).items():
        Path(name).write_bytes(content)
    with zipfile.ZipFile("bundle.bin", "w") as archive:
        archive.writestr("notes.txt", "no tensors")
    assert statuses(cli) == dict.fromkeys(wrecks, ("torch", "damaged")) | {
        "whole.pt": ("torch", "ok"),
        "bundle.bin": ("zip", "unchecked"),
        "packed.pt": ("gzip", "unchecked"),
        "pickled.pt": ("pickle", "unchecked"),
        "tensorflow.ckpt": ("unknown", "unchecked"),
    }
    assert "git lfs pull" in cli.fails(DAMAGED, "verify", "pytorch_model.bin")["message"]
    assert "truncated" in cli.fails(DAMAGED, "verify", "cut.bin")["message"]


def test_each_damaged_entry_is_named_with_its_tensors(cli):
    state = weights()
    module = torch.nn.Sequential(torch.nn.Linear(30, 30))
    torch.save({"model": state, "part": state["third"][:5], "module": module}, "model.pt")
    for victim in (state["first"], state["third"], module[0].weight.detach()):
        flip_inside("model.pt", victim)
    torch.load("model.pt", weights_only=False)  # which notices nothing
    faults = verdicts(cli, "model.pt")["model.pt"]["faults"]
    assert [(fault["files"], fault["tensors"], fault["offset"]) for fault in faults] == [
        ([f"model/data/{key}"], tensors, data_offset("model.pt", f"model/data/{key}"))
        for key, tensors in [
            (0, ["model.first"]),
            (2, ["model.third", "part"]),
            (3, ["module.0.weight"]),
        ]
    ]


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_a_damaged_array_of_an_npz_is_named(cli, write):
    write("arrays.npz", a=np.arange(9), b=np.random.default_rng(0).random(5000), c=np.arange(9))
    flip("arrays.npz", data_offset("arrays.npz", "b.npy") + 20_000)
    (fault,) = verdicts(cli, "arrays.npz")["arrays.npz"]["faults"]
    assert (fault["kind"], fault["files"], fault["tensors"]) == ("damaged", ["b.npy"], ["b"])


def entries_of(path):
    """What zipfile reads, with its CRC checks; None if it fails."""
    try:
        with zipfile.ZipFile(path) as archive:
            return [(name, archive.read(name)) for name in archive.namelist()]
    except Exception:
        return None


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.bin", lambda path: torch.save({"w": torch.arange(9)}, path)),
        ("a.npz", lambda path: np.savez_compressed(path, a=np.arange(9), b=np.ones(2))),
    ],
)
def test_no_flip_that_changes_an_entry_passes(cli, name, write):
    write(name)
    whole, entries = Path(name).read_bytes(), entries_of(name)
    copies = {}
    for offset in range(0, len(whole), 3):
        content = bytearray(whole)
        content[offset] ^= 1 << offset % 8
        copies[f"{offset}-{name}"] = content
        Path(f"{offset}-{name}").write_bytes(content)
    found = verdicts(cli, ".")
    for copy, content in copies.items():
        assert found[copy]["status"] in ("ok", "damaged"), found[copy]
        if found[copy]["status"] == "ok" and name == "a.bin":
            assert all(data in content for _, data in entries), copy
        if found[copy]["status"] == "ok":
            assert entries_of(copy) in (entries, None), copy


def test_files_without_checksums_are_damaged_when_cut_or_extended(cli):
    np.save("a.npy", np.arange(2000))
    write_safetensors("a.safetensors", random_tensors({"kept": 100, "lost": 9000}))
    save_without_crcs(weights(), "no-crc.pt")
    torch.save({"lost": torch.ones(2000)}, "old.pt", _use_new_zipfile_serialization=False)
    Path("long.npy").write_bytes(Path("a.npy").read_bytes() + b"more")
    with zipfile.ZipFile("stopped.npz", "w") as archive:
        archive.writestr("a.npy", Path("a.npy").read_bytes()[:-8])
    for name in ("a.npy", "a.safetensors", "no-crc.pt", "old.pt"):
        os.truncate(name, os.path.getsize(name) - 1000)
    found = verdicts(cli, ".")
    assert {name: each["status"] for name, each in found.items()} == dict.fromkeys(
        os.listdir(), "damaged"
    )
    assert found["a.safetensors"]["faults"][0]["tensors"] == ["lost"]
    assert found["old.pt"]["faults"][0]["tensors"] == ["lost"]


def test_a_set_of_torch_files_is_checked_against_its_index(cli):
    shards = [{name: torch.randn(500)} for name in "abcde"]
    shards[0]["_extra_state"] = None
    index = write_torch_set("model", shards)
    assert verdicts(cli, "model")[index.name]["status"] == "ok"
    paths = sorted(Path("model").glob("*.bin"))
    save_without_crcs(shards[0], paths[0])
    assert verdicts(cli, "model")[index.name]["status"] == "structure_only"
    flip_inside(paths[1], shards[1]["b"])
    paths[2].unlink()
    torch.save({"other": torch.ones(1)}, paths[3])
    os.truncate(paths[4], 1000)
    (verdict,) = verdicts(cli, "model").values()
    assert [fault["tensors"] for fault in verdict["faults"]] == [["b"], ["c"], ["d"], ["e"]]


def test_a_set_of_safetensors_files_is_checked_against_its_index(cli):
    index = write_sharded("model", [random_tensors({"a": 9}), random_tensors({"b": 9})])
    assert statuses(cli) == {index.name: ("sharded-set", "structure_only")}
    listing = json.loads(index.read_text())
    listing["weight_map"]["c"] = listing["weight_map"]["a"]
    index.write_text(json.dumps(listing))
    assert cli.fails(DAMAGED, "verify", index)["tensors"] == ["c"]
