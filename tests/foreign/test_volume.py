"""A volume of other programs' files: none is passed over, whatever its name."""

import gzip
import os
import pickle
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch

import dscheckpoint
from cli.program import DAMAGED, INCOMPLETE, USAGE
from cli.test_models import download

from .support import cut, flip, found_in

STATE = {"w": torch.arange(4000.0)}


def test_formats_are_known_by_their_content(cli):
    safetensors.torch.save_file(STATE, "flux.sft")
    safetensors.torch.save_file(STATE, "weights.pt")
    torch.save(STATE, "latest")
    with open("arrays.dat", "wb") as file:
        np.savez(file, w=STATE["w"].numpy())
    Path("notes.txt").write_text("GGUF is a format")
    os.mkfifo("pipe")
    assert found_in(cli, ".") == {
        "./arrays.dat": ("npz", "ok"),
        "./flux.sft": ("safetensors", "structure_only"),
        "./latest": ("torch", "ok"),
        "./weights.pt": ("safetensors", "structure_only"),
    }
    assert not any(dscheckpoint.diff("latest", name) for name in ("flux.sft", "arrays.dat"))
    assert cli.ok("save", "flux.sft", "ckpt")["tensor_count"] == 1
    for name in ("flux.sft", "latest", "arrays.dat"):
        cut(name, 100)
    assert cli.report("verify", ".")["summary"]["damaged"] == 3


def test_what_cannot_be_checked_is_listed_and_fails_only_when_strict(cli):
    Path("model.onnx").write_bytes(b"\x08\x07")
    Path("weights").write_bytes(b"\x89HDF\r\n\x1a\n")
    Path("old.pt").write_bytes(pickle.dumps({}))
    Path("packed.pth").write_bytes(gzip.compress(b""))
    assert "that can be checked" in cli.fails(INCOMPLETE, "verify", ".")["cause"]
    cli.fails(USAGE, "verify", "model.onnx")
    torch.save(STATE, "sound.pt")
    safetensors.torch.save_file(STATE, "bare.safetensors")
    report = cli.ok("verify", ".")
    assert (report["summary"]["unchecked"], report["summary"]["total"]) == (4, 6)
    unchecked = {each["format"] for each in report["checkpoints"] if not each["ok"]}
    assert unchecked == {"onnx", "hdf5", "pickle", "gzip"}
    strict = cli.report("verify", "--strict", ".")
    assert (strict["exit_code"], len(strict["faults"])) == (1, 5)
    assert strict["summary"] == report["summary"]
    assert dscheckpoint.verify(".", recursive=True) and not dscheckpoint.verify(".", strict=True)
    cli.ok("seal", ".")
    cli.ok("verify", "--strict", ".")


def test_a_run_folder_stands_for_its_steps(cli):
    with dscheckpoint.Manager("run") as run:
        for step in (1, 2):
            run.save(step, STATE)
    assert cli.ok("verify", "run")["summary"]["ok"] == 2
    flip(next(Path("run/step-00000002").glob("*.shard")), 5000)
    report = dscheckpoint.verify("run")
    assert not report and [bool(each) for each in report.checkpoints] == [True, False]


@pytest.mark.models
def test_a_cache_is_held_to_the_hashes_that_name_its_blobs(cli):
    original = download("openai-community/gpt2")
    shutil.copytree(original.parents[1], "repo", symlinks=True)
    snapshot = Path("repo/snapshots", original.name)
    weights, config = snapshot / "model.safetensors", snapshot / "config.json"
    report = cli.ok("verify", "--recursive", "--strict", "repo")
    assert report["summary"]["ok"] == len(os.listdir("repo/blobs"))
    assert report["statistics"]["bytes_read"] < 1.1 * weights.stat().st_size
    for path, words in ((weights, "SHA-256"), (config, "git hash")):
        with open(path, "r+b") as file:
            file.seek(-9, os.SEEK_END)
            file.write(b"!")
        assert words in cli.fails(DAMAGED, "verify", path.resolve())["cause"]
    assert cli.report("verify", snapshot)["summary"]["damaged"] == 2
    weights.resolve().rename("repo/blobs/0.incomplete")
    found = found_in(cli, "--recursive", "repo")
    assert (found[str(weights)][1], found["repo/blobs/0.incomplete"][1]) == ("damaged", "unchecked")


@pytest.mark.models
def test_a_download_to_a_folder_is_held_to_its_notes(cli):
    commit = download("openai-community/gpt2").name
    for name in ("model.safetensors", "config.json"):
        huggingface_hub.hf_hub_download(
            "openai-community/gpt2", name, revision=commit, local_dir="gpt2"
        )
    assert cli.ok("verify", "--strict", "--recursive", "gpt2")["summary"]["ok"] == 2
    with open("gpt2/model.safetensors", "r+b") as file:
        file.seek(300 << 20)
        file.write(b"!")
    assert "SHA-256" in cli.fails(DAMAGED, "verify", "gpt2")["cause"]
    cli.fails(DAMAGED, "seal", "gpt2")
