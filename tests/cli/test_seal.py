"""Sealing folders and files in place, and parity across shards."""

import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest

from .files import MIB, random_tensors, sha256, shards_of, tree, write_safetensors
from .program import DAMAGED, INCOMPLETE, USAGE
from .test_models import download

SEAL = ".dscheckpoint-seal"
GPT2_SHA256 = "248dfc3911869ec493c76e65bf2fcf7f615828b0254c12b473182f0f81d3a707"


def own_tree(folder):
    return {name: each for name, each in tree(folder).items() if SEAL not in str(name)}


def flip(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 4]))


def test_a_seal_changes_nothing_and_finds_every_kind_of_change(cli, model):
    (model / "manifest.json").write_text("{}")
    before = {path: path.stat() for path in model.rglob("*") if path.is_file()}
    assert cli.ok("seal", model, "--block-size", "4K")["file_count"] == 5
    for path, old in before.items():
        assert (path.stat().st_ino, path.stat().st_ctime_ns) == (old.st_ino, old.st_ctime_ns)
    (found,) = cli.ok("verify", "--strict", model)["checkpoints"]
    assert (found["format"], found["tensor_count"]) == ("sealed", 3)

    (model / "logs" / "new.txt").touch()
    error = cli.fails(1, "verify", model)
    assert (error["kind"], error["files"]) == ("flagged", ["logs/new.txt"])
    flip(model / "model.safetensors", 50_000)
    (model / "config.json").write_text("longer than it was")
    (model / "tokenizer" / "vocab.txt").unlink()
    faults = cli.report("verify", "--recursive", ".")["faults"]
    assert [(each["files"], each["tensors"]) for each in faults] == [
        (["config.json"], []),
        (["model.safetensors"], ["layer.0.weight"]),
        (["tokenizer/vocab.txt"], []),
        (["logs/new.txt"], []),
    ]
    assert cli.fails(DAMAGED, "verify", model / "model.safetensors")["tensors"] == [
        "layer.0.weight"
    ]
    cli.ok("verify", "--strict", "manifest.json", cwd=model)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: flip(model / "model.safetensors", 9000),
        lambda model: (model / "config.json").unlink(),
        lambda model: (model / "new").touch(),
        lambda model: flip(model / SEAL / "manifest.json", 200),
        lambda model: (model / SEAL / "manifest.json").unlink(),
    ],
)
def test_sealing_again_blesses_a_change_only_by_force(cli, model, change):
    cli.ok("seal", model)
    assert not cli.ok("seal", model)["renewed"]
    change(model)
    before = tree(model)
    for more in ([], ["--parity", "5%"]):
        assert "--force" in cli.report("seal", model, *more)["error"]["advice"]
    assert tree(model) == before and not cli.report("verify", model)["ok"]
    cli.ok("seal", model, "--force")
    cli.ok("verify", model)
    assert own_tree(model) == {name: each for name, each in before.items() if SEAL not in str(name)}


def test_what_fails_its_own_check_is_not_sealed(cli, model, checkpoint):
    os.truncate(model / "model.safetensors", 9000)
    cli.fails(DAMAGED, "seal", model)
    assert not (model / SEAL).exists()
    cli.fails(USAGE, "seal", checkpoint)
    cli.fails(USAGE, "seal", model / "logs")


@pytest.mark.parametrize(
    "command",
    ["cp -r model copy", "rsync -r model/ copy", "mkdir copy; tar -cC model . | tar -xC copy"],
)
def test_a_seal_travels_with_its_folder(cli, model, command):
    cli.ok("seal", model, "--parity", "10%")
    subprocess.run(command, shell=True, check=True)
    shutil.rmtree(model)
    cli.ok("verify", "--strict", "copy")
    flip("copy/model.safetensors", 9000)
    cli.fails(DAMAGED, "verify", "copy")


def test_one_file_is_sealed_renamed_and_mended_from_a_plain_copy(cli, model):
    shutil.copy(model / "model.safetensors", "a")
    cli.ok("seal", "a")
    for ending in ("", SEAL):
        os.rename("a" + ending, "b" + ending)
    os.chmod("b", 0o700)
    flip("b", 9000)
    cli.fails(DAMAGED, "repair", "b")
    for harm in (lambda: None, lambda: os.remove("b")):
        harm()
        cli.fails(DAMAGED, "verify", "b")
        mode = Path("b").exists() and os.stat("b").st_mode
        cli.ok("repair", "b", "--from", model / "model.safetensors")
        assert sha256("b") == sha256(model / "model.safetensors")
        assert mode in (False, os.stat("b").st_mode)
    cli.fails(USAGE, "copy", "b" + SEAL, "elsewhere")


def test_a_lost_subfolder_comes_back_from_a_copy(cli, model):
    shutil.copytree(model, "backup")
    cli.ok("seal", model)
    shutil.rmtree(model / "tokenizer")
    assert cli.ok("repair", model, "--from", "backup")["repaired"] == ["tokenizer/vocab.txt"]
    assert own_tree(model) == tree("backup")


def test_a_seal_that_was_never_committed_is_incomplete_until_it_is_made_again(cli, large):
    process = cli.frozen("seal", large, "--block-size", "4K", "--threads", "1")
    process.kill()
    process.wait()
    cli.fails(INCOMPLETE, "verify", large)
    cli.ok("seal", large)
    assert len(os.listdir(f"{large}{SEAL}")) == 2


def test_a_file_that_is_written_meanwhile_is_not_sealed(cli, large):
    process = cli.frozen("seal", large, "--block-size", "4K", "--threads", "1")
    flip(large, 5000)
    assert "changed" in cli.thaw(process)["error"]["cause"]


def test_any_one_file_comes_back_where_the_share_allows(cli):
    for number in range(4):
        tensors = random_tensors({f"w{number}": 3 * MIB - 7000 * number}, number)
        write_safetensors(Path(f"model/{number}.safetensors"), tensors)
    result = cli.ok("seal", "model", "--parity", "30%")
    assert result["seal_bytes"] < 0.32 * result["content_bytes"]
    before = tree("model")
    for path in [*Path("model").glob("*.safetensors"), *Path("model", SEAL).iterdir()]:
        path.unlink()
        assert cli.report("verify", "model")["summary"]["repairable"] == 1, path
        cli.ok("repair", "model")
        assert tree("model") == before
    for number in (0, 2):
        os.remove(f"model/{number}.safetensors")
    cli.fails(DAMAGED, "repair", "model")


@pytest.mark.parametrize("compress", ["none", "zstd"])
def test_any_one_shard_comes_back_beside_flips_in_the_others(cli, compress):
    content = bytes(byte & 15 for byte in random.Random(0).randbytes(2 * MIB))
    Path("data").write_bytes(content)
    options = ["--parity", "20%", "--shard-size", "256K", "--block-size", "64K"]
    assert cli.ok("save", "data", "first", *options, "--compress", compress)["shard_count"] == 9
    cli.ok("copy", "first", "ckpt")
    before, shards = tree("ckpt"), shards_of("ckpt")
    for lost in shards:
        for path in Path("ckpt").glob(f"{lost.stem}.*"):
            path.unlink()
        for other in {shards[0], shards[5]} - {lost}:
            flip(other, 20_000)
        cli.ok("repair", "ckpt")
        assert tree("ckpt") == before


@pytest.mark.models
def test_gpt2_is_damaged_caught_and_repaired_to_its_published_hash(cli):
    shutil.copytree(download("openai-community/gpt2"), "gpt2")
    before = tree("gpt2")
    result = cli.ok("seal", "gpt2", "--parity", "2%")
    assert result["seal_bytes"] < 0.023 * result["content_bytes"]
    flip("gpt2/model.safetensors", 100 * MIB)
    os.remove("gpt2/tokenizer.json")
    report = cli.report("verify", "gpt2")
    assert report["error"]["tensors"] and report["summary"]["repairable"] == 1
    cli.ok("repair", "gpt2")
    assert sha256("gpt2/model.safetensors") == GPT2_SHA256 and own_tree("gpt2") == before
