"""A copy, an export or a save never passes off damaged, partial or older data as the new."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import dscheckpoint

from ..support import assert_same, damage, names_in, noise

FIXTURES = Path(__file__).resolve().parents[2] / "fixtures"
PLACEHOLDER = b"This file's contents are in the dscheckpoint checkpoint around it.\n"


@pytest.fixture
def cli(cli_binary):
    def run(*arguments):
        return json.loads(
            subprocess.run([cli_binary, *arguments, "--json"], capture_output=True).stdout
        )

    return run


@pytest.mark.parametrize("options", [[], ["--verify"]])
def test_a_copy_replaces_a_damaged_step_in_the_backup(cli, options):
    state = {"w": noise(50_000)}
    run = dscheckpoint.Manager("run", compress="none")
    for step in 1, 2:
        run.save(step, state)
    dscheckpoint.copy("run", "backup")
    copy = Path("backup", run.path_of(2).name)
    damage(copy, state["w"])

    report = cli("copy", "run", "backup", *options)
    assert (report["ok"], report["copied_count"], report["present_count"]) == (True, 1, 1)
    assert "is damaged" in report["statistics"]["warnings"][0]
    assert_same(dscheckpoint.load(copy), state)


def test_a_copy_fails_if_both_sides_of_a_step_are_damaged():
    state = {"w": noise(50_000)}
    run = dscheckpoint.Manager("run", compress="none")
    run.save(1, state)
    dscheckpoint.copy("run", "backup")
    for root in "run", "backup":
        damage(Path(root, run.path_of(1).name), state["w"])
    with pytest.raises(dscheckpoint.DamagedError):
        dscheckpoint.copy("run", "backup")


def test_a_copy_replaces_a_changed_sealed_file_only_when_asked_to():
    run = dscheckpoint.Manager("run")
    run.save(1, {}, sealed={"notes.txt": "first"})
    dscheckpoint.copy("run", "backup")
    notes = Path("backup", run.path_of(1).name, "notes.txt")
    notes.write_text("first, and my own words")
    with pytest.raises(dscheckpoint.DamagedError, match="ask to overwrite"):
        dscheckpoint.copy("run", "backup")
    assert notes.read_text() == "first, and my own words"
    with pytest.warns(dscheckpoint.CheckpointWarning, match="is copied again"):
        dscheckpoint.copy("run", "backup", overwrite=True)
    assert notes.read_text() == "first"


def test_a_restarted_run_mends_its_damaged_mirror():
    state = {"w": noise(50_000)}
    with dscheckpoint.Manager("run", mirror="mirror", compress="none") as run:
        run.save(1, state)
    copy = Path("mirror/step-00000001")
    damage(copy, state["w"])
    with (
        pytest.warns(dscheckpoint.CheckpointWarning, match="is damaged"),
        dscheckpoint.Manager("run", mirror="mirror") as run,
    ):
        run.restore_latest()
        run.save(2, state)
    assert_same(dscheckpoint.load(copy), state)


@pytest.mark.parametrize("weights", ["model.safetensors", "pytorch_model.bin"])
def test_an_export_of_a_training_state_names_what_it_leaves_out(cli, weights):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    state = {"optimizer.pt": optimizer.state_dict(), "scheduler.pt": scheduler.state_dict()}
    sealed = dict.fromkeys(state, PLACEHOLDER)
    sealed[weights] = model.state_dict() if weights.endswith(".safetensors") else b"a pickle"
    sealed["as_long.txt"] = b"x" * len(PLACEHOLDER)
    dscheckpoint.save(state, "c", sealed=sealed)

    files, values = cli("load", "c", "out")["statistics"]["warnings"]
    assert "'optimizer.pt', 'scheduler.pt'" in files
    assert "'optimizer.pt.param_groups', 'scheduler.pt'" in values
    assert names_in("out") == sorted(["as_long.txt", weights, "tensors.safetensors"])
    assert cli("load", "c", "w.safetensors")["statistics"]["warnings"] == [values]


def test_an_export_that_leaves_nothing_out_gives_no_warning(cli):
    dscheckpoint.save(torch.nn.Linear(2, 2).state_dict(), "weights")
    dscheckpoint.save({"model": {"w": np.ones(2)}, "step": 3}, "both")
    assert cli("load", "weights", "a")["statistics"]["warnings"] == []
    assert cli("load", "both", "b", "--only", "model.*")["statistics"]["warnings"] == []
    assert "'step'" in cli("load", "both", "c")["statistics"]["warnings"][0]


def test_a_save_does_not_put_its_sealed_weights_beside_older_ones():
    Path("c").mkdir()
    Path("c/model.safetensors").write_text("old")
    with pytest.raises(dscheckpoint.ExistsError, match="a loader could take it"):
        dscheckpoint.save({}, "c", overwrite=True, sealed={"pytorch_model.bin": b"new"})
    assert names_in("c") == ["model.safetensors"]

    # The weights of a checkpoint that is replaced go with it.
    dscheckpoint.save({}, "d", sealed={"model.safetensors": {"w": np.ones(2)}})
    dscheckpoint.save({}, "d", overwrite=True, sealed={"pytorch_model.bin": b"new"})
    assert not Path("d/model.safetensors").exists()


@pytest.mark.parametrize("source", ["c", "other"])
def test_an_export_does_not_replace_a_checkpoints_sealed_file(cli, source):
    dscheckpoint.save({"m": np.ones(3)}, "c", sealed={"model.safetensors": {"w": np.ones(2)}})
    dscheckpoint.save({"w": np.zeros(2)}, "other")
    report = cli("load", source, "c/model.safetensors", "--overwrite")
    assert "part of the checkpoint" in report["error"]["cause"]
    assert dscheckpoint.verify("c").ok


@pytest.mark.parametrize("command", ["save", "convert"])
def test_a_checkpoint_is_not_replaced_by_one_of_its_own_files(cli, command):
    dscheckpoint.save({"m": np.ones(3)}, "c", sealed={"model.safetensors": {"w": np.ones(2)}})
    report = cli(command, "c/model.safetensors", "c", "--overwrite")
    assert "both a source and a part of the checkpoint" in report["error"]["cause"]
    assert_same(dscheckpoint.load("c"), {"m": np.ones(3)})


def test_torch_weights_are_converted_in_their_own_folder(cli):
    Path("m").mkdir()
    torch.save({"w": torch.ones(2)}, "m/pytorch_model.bin")
    assert cli("convert", "m/pytorch_model.bin", "m/model.safetensors")["ok"]
    assert safetensors.numpy.load_file("m/model.safetensors")["w"].tolist() == [1, 1]


@pytest.mark.parametrize("fixture", ["format-1", "format-1-parity", "format-1-planes"])
def test_a_checkpoint_whose_id_has_no_check_digits_is_replaced_without_a_trace(fixture):
    shutil.copytree(FIXTURES / fixture, "c")
    new = dscheckpoint.save({"w": np.ones(2)}, "c", overwrite=True)
    assert names_in("c") == sorted([f"{new.id}-00000.shard", "manifest.json"])


def test_a_folder_with_a_part_of_a_numbered_set_is_not_taken_for_a_model():
    Path("m").mkdir()
    safetensors.torch.save_file({"a": torch.ones(2)}, "m/model-00001-of-00002.safetensors")
    for read in (dscheckpoint.load, lambda path: dscheckpoint.convert(path, "out.safetensors")):
        with pytest.raises(dscheckpoint.IncompleteError, match="1 of the 2 files"):
            read("m")
    assert list(dscheckpoint.load("m/model-00001-of-00002.safetensors")) == ["a"]
    safetensors.torch.save_file({"b": torch.ones(2)}, "m/model-00002-of-00002.safetensors")
    assert list(dscheckpoint.load("m")) == ["a", "b"]


def test_a_part_of_a_model_is_not_written_beside_the_whole():
    Path("m").mkdir()
    torch.save({"a": torch.ones(2), "b": torch.ones(2)}, "m/pytorch_model.bin")
    with pytest.raises(dscheckpoint.ExistsError, match="pytorch_model.bin"):
        dscheckpoint.convert("m/pytorch_model.bin", "m/model.safetensors", only="a")


@pytest.mark.parametrize("save", [dscheckpoint.save, dscheckpoint.torch.save])
def test_a_checkpoint_is_not_named_as_weights_beside_older_ones(save):
    Path("m").mkdir()
    safetensors.torch.save_file({"w": torch.zeros(2)}, "m/model.safetensors")
    with pytest.raises(dscheckpoint.ExistsError, match="model.safetensors"):
        save({"w": torch.ones(2)}, "m/pytorch_model.bin")
    assert os.listdir("m") == ["model.safetensors"]
    save({"w": torch.ones(2)}, "m/optimizer.pt")


@pytest.mark.parametrize("name", ["z.gguf", "z.npy", "pytorch_model.bin", "z.pt"])
def test_no_folder_is_made_under_the_name_of_a_file(cli, name):
    torch.save({"w": torch.ones(2)}, "a.pt")
    cli("convert", "a.pt", "c")
    assert "no program would open" in cli("load", "c", name)["error"]["cause"]
    assert not Path(name).exists()
    is_torchs = name.endswith((".pt", ".bin"))
    assert cli("convert", "a.pt", name)["ok"] == Path(name).is_file() == is_torchs
    assert not Path(name).is_dir()


def test_an_export_neither_takes_a_part_of_a_seal_nor_falls_under_an_old_one(cli):
    Path("m").mkdir()
    safetensors.torch.save_file({"w": torch.zeros(2)}, "m/model.safetensors")
    Path("m/config.json").write_text("{}")
    cli("seal", "m")
    cli("save", "m", "c")
    cli("load", "c", "part", "--only", "*.json")
    assert os.listdir("part") == ["config.json"]
    os.remove("m/model.safetensors")
    dscheckpoint.save({"w": torch.ones(2)}, "new")
    assert "sealed" in cli("load", "new", "m", "--overwrite")["error"]["cause"]
