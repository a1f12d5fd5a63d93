"""A write leaves nothing that misleads a loader, and harms no source, seal or checkpoint."""

import shutil
from pathlib import Path

import pytest

from .files import random_tensors, tree, write_safetensors
from .program import USAGE


def saved(cli, *names):
    """A checkpoint of files with these names."""
    for seed, name in enumerate(names):
        path = Path("source", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".safetensors"):
            write_safetensors(path, random_tensors({f"w{seed}": 8}))
        else:
            path.write_text("{}")
    cli.ok("save", "source", "c")


def plant(*names):
    for name in names:
        path = Path("out", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("old")


@pytest.mark.parametrize(
    ("ours", "old"),
    [
        ("pytorch_model.bin", "model.safetensors"),
        ("pytorch_model.bin", "model.safetensors.index.json"),
        ("pytorch_model.bin", "pytorch_model.bin.index.json"),
        ("pytorch_model-00001-of-00001.bin", "pytorch_model.bin"),
        ("model.safetensors", "pytorch_model.bin"),
        ("model.safetensors", "model-00001-of-00002.safetensors"),
        ("adapter_model.bin", "adapter_model.safetensors"),
        ("unet/diffusion_pytorch_model.bin", "unet/diffusion_pytorch_model.safetensors"),
        ("pytorch_model.fp16.bin", "model.fp16.safetensors"),
        ("model.fp16.safetensors", "model.safetensors.index.fp16.json"),
        ("model.fp16.safetensors", "model.fp16-00001-of-00002.safetensors"),
        ("model.fp16.safetensors", "model-00001-of-00002.fp16.safetensors"),
    ],
)
def test_an_export_is_refused_beside_another_form_of_its_weights(cli, ours, old):
    saved(cli, ours, "config.json")
    plant(old, "config.json")
    before = tree(Path("out"))
    error = cli.fails(USAGE, "load", "c", "out", "--overwrite")
    assert error["kind"] == "exists" and error["path"] == f"out/{old}"
    assert tree(Path("out")) == before

    Path("out", old).unlink()  # as the error advises
    cli.ok("load", "c", "out", "--overwrite")


@pytest.mark.parametrize(
    ("ours", "old"),
    [
        ("model.safetensors", "model.fp16.safetensors"),
        ("model.safetensors", "training_args.bin"),
        ("model.safetensors", "sub/pytorch_model.bin"),
        ("adapter_model.safetensors", "model.safetensors"),
    ],
)
def test_other_weights_in_the_folder_are_no_obstacle(cli, ours, old):
    saved(cli, ours)
    plant(old)
    cli.ok("load", "c", "out", "--overwrite")
    assert Path("out", old).read_text() == "old"


def test_a_whole_model_is_not_put_under_an_old_adapter(cli):
    saved(cli, "model.safetensors")
    plant("adapter_model.safetensors", "adapter_config.json")
    assert "adapter_model" in cli.fails(USAGE, "load", "c", "out", "--overwrite")["path"]


def test_a_split_set_replaces_one_of_as_many_files_and_no_other(cli, checkpoint):
    command = "load", checkpoint, "out/model.safetensors", "--overwrite", "--max-file-size"
    cli.ok(*command, "1K")
    before = tree(Path("out"))
    cli.ok(*command, "1K")
    assert "-of-00003" in cli.fails(USAGE, *command, "30K")["path"]
    assert tree(Path("out")) == before


def test_a_salvage_is_not_put_beside_older_weights(cli, checkpoint):
    next(iter(sorted(checkpoint.glob("*-00001.shard")))).unlink()
    plant("model.safetensors")
    error = cli.fails(USAGE, "load", checkpoint, "out", "--overwrite", "--salvage")
    assert error["path"] == "out/model.safetensors"


@pytest.mark.parametrize("sealed", ["model", "model/model.safetensors"])
def test_an_export_does_not_replace_a_file_that_has_a_seal(cli, model, checkpoint, sealed):
    seal = cli.ok("seal", sealed)
    before = tree(model)
    error = cli.fails(USAGE, "load", checkpoint, "model/model.safetensors", "--overwrite")
    assert "it is sealed" in error["cause"] and seal["renewed"]
    assert tree(model) == before

    shutil.rmtree(error["advice"].split()[-1])
    cli.ok("load", checkpoint, "model/model.safetensors", "--overwrite")


def test_a_saved_folder_is_restored_over_itself_with_its_seal(cli, model):
    cli.ok("seal", model)
    cli.ok("save", model, "c")
    cli.ok("load", "c", model, "--overwrite")
    cli.ok("verify", model)


@pytest.mark.parametrize("source", ["m/model.safetensors", "m"])
def test_a_conversion_does_not_replace_its_own_source(cli, source):
    write_safetensors(Path("m/model.safetensors"), random_tensors({"a": 8, "b": 8}))
    before = tree(Path("m"))
    error = cli.fails(USAGE, "convert", source, "m/model.safetensors", "--overwrite", "--only", "a")
    assert "and the destination" in error["cause"]
    assert tree(Path("m")) == before


def test_a_saved_file_does_not_replace_another_checkpoints_manifest(cli, checkpoint):
    saved(cli, "manifest.json")
    error = cli.fails(USAGE, "load", "c", checkpoint, "--overwrite")
    assert "part of the checkpoint" in error["cause"]
    cli.ok("verify", checkpoint)


def test_a_saved_checkpoint_is_restored_over_itself(cli, checkpoint):
    cli.ok("save", checkpoint, "archive")
    cli.ok("load", "archive", checkpoint, "--overwrite")
    cli.ok("verify", checkpoint)
