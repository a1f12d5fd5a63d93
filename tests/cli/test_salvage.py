"""load --salvage."""

import errno
import os
import shutil
from pathlib import Path

import pytest

from .files import damage, read_tensors, shards_of, tree
from .machine import unprivileged
from .program import DAMAGED, IO, USAGE


@pytest.fixture
def tensors(model):
    return read_tensors(model / "model.safetensors")


@pytest.fixture
def damaged(checkpoint, tensors):
    damage(checkpoint, tensors["embed"][2][5000:5008])
    return checkpoint


def salvage(cli, *arguments, **options):
    report = cli.report("load", "--salvage", *arguments, **options)
    return report["exit_code"], report["lost_tensors"], report["lost_files"]


def without(mapping, *keys):
    return {key: value for key, value in mapping.items() if key not in keys}


def test_salvage_of_a_whole_checkpoint_is_a_load(cli, model, checkpoint):
    assert salvage(cli, checkpoint, "out") == (0, [], [])
    assert tree("out") == tree(model)


def test_a_folder_gets_the_intact_files_and_the_rest_of_a_broken_one(cli, model, damaged, tensors):
    before = tree(damaged)
    assert salvage(cli, damaged, "out") == (DAMAGED, ["embed"], ["model.safetensors"])
    assert read_tensors("out/salvaged.safetensors") == without(tensors, "embed")
    assert without(tree("out"), "salvaged.safetensors") == without(tree(model), "model.safetensors")
    assert tree(damaged) == before
    assert cli.fails(USAGE, "load", "--salvage", damaged, "out")["kind"] == "exists"


def test_every_loss_is_listed_and_every_fault_reported_once(cli, damaged, tensors):
    damage(damaged, tensors["embed"][2][30_000:30_008])
    damage(damaged, tensors["layer.0.weight"][2][10_000:10_008])
    result = cli.run("load", "--salvage", damaged, "out.safetensors")
    assert result.returncode == DAMAGED
    *lost, summary = result.stdout.decode().splitlines()
    assert lost == ["lost tensor embed", "lost tensor layer.0.weight"]
    size = os.path.getsize("out.safetensors")
    assert summary.endswith(f"1 tensor, 1 file, {size} B; LOST 2 tensors and 0 files")
    assert result.stderr.count(b"error:") == 3
    assert read_tensors("out.safetensors") == {"layer.1.weight": tensors["layer.1.weight"]}


def test_only_what_was_asked_for_counts(cli, damaged, tensors):
    assert salvage(cli, damaged, "a.safetensors", "--only", "layer.*") == (0, [], [])
    options = ["--only", "embed", "--only", "layer.0.*", "--strip-prefix", "emb"]
    assert salvage(cli, damaged, "b.safetensors", *options) == (DAMAGED, ["embed"], [])
    assert read_tensors("b.safetensors") == {"layer.0.weight": tensors["layer.0.weight"]}
    assert salvage(cli, damaged, "c.safetensors", "--only", "embed") == (DAMAGED, ["embed"], [])
    cli.fails(USAGE, "load", "--salvage", damaged, "c.safetensors", "--only", "typo")
    assert not Path("c.safetensors").exists()


def test_a_truncated_or_unreadable_shard_loses_only_its_own(cli, checkpoint, tensors):
    user, options = unprivileged(cli)
    shard = shards_of(checkpoint)[1]
    shard.chmod(0)
    report = user.report("load", "--salvage", "ckpt", "a.safetensors", **options)
    assert (report["exit_code"], report["error"]["os_code"]) == (IO, errno.EACCES)
    shard.chmod(0o644)
    os.truncate(shard, 8192)
    assert salvage(cli, checkpoint, "b.safetensors") == (DAMAGED, ["embed"], [])
    for name in ("a.safetensors", "b.safetensors"):
        assert read_tensors(name) == without(tensors, "embed")


def test_nothing_is_written_if_nothing_is_intact(cli, checkpoint, tensors):
    for shard in shards_of(checkpoint):
        shard.unlink()
    assert salvage(cli, checkpoint, "out.safetensors") == (DAMAGED, sorted(tensors), [])
    os.truncate(checkpoint / "manifest.json", 100)
    cli.fails(DAMAGED, "load", "--salvage", checkpoint, "out.safetensors")
    assert not Path("out.safetensors").exists()


def test_parity_shows_in_inspect_verify_and_salvage(cli):
    shutil.copytree(Path(__file__).resolve().parents[1] / "fixtures" / "format-1-parity", "ckpt")
    report = cli.ok("inspect", "ckpt")
    assert report["shards"][0]["parity"] == {"rows": 4, "row_bytes": 8192}
    assert report["spare_manifest"]
    assert b"parity of 4 rows" in cli.run("inspect", "ckpt").stdout

    cli.ok("load", "ckpt", "original")
    os.truncate("ckpt/manifest.json", 100)
    assert salvage(cli, "ckpt", "whole") == (DAMAGED, [], [])
    assert tree("whole") == tree("original")
    damage("ckpt", Path("original/noise.bin").read_bytes()[5000:5008])
    assert cli.run("verify", "ckpt").stdout == b"ckpt: DAMAGED, 2 faults, repairable\n"
    report = cli.report("verify", "ckpt")
    assert (report["checkpoints"][0]["repairable"], report["summary"]["repairable"]) == (True, 1)
    report = cli.report("load", "--salvage", "ckpt", "part")
    assert (report["lost_files"], report["repairable"]) == (["noise.bin"], True)
