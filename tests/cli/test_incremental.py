"""save --base."""

import shutil

import pytest

from .files import MIB, random_tensors, shards_of, tree, write_safetensors


@pytest.fixture
def tuned(cli, work):
    """Saves `base`, and returns a model in which one of its twenty tensors has changed."""
    tensors = random_tensors({f"layer.{index}": MIB // 4 for index in range(20)})
    write_safetensors(work / "model" / "model.safetensors", tensors)
    cli.ok("save", "model", "base")
    changed = tensors | random_tensors({"layer.7": MIB // 4}, seed=1)
    write_safetensors(work / "model" / "model.safetensors", changed)
    return work / "model"


def test_only_the_change_is_written_and_the_base_may_go(cli, work, tuned):
    report = cli.ok("save", tuned, "next", "--base", "base")
    assert report["statistics"]["bytes_written"] < report["content_bytes"] / 15
    assert report["reused_bytes"] == sum(shard.stat().st_size for shard in shards_of(work / "base"))
    shutil.rmtree(work / "base")
    cli.ok("verify", "next")
    cli.ok("load", "next", "out")
    assert tree(work / "out") == tree(tuned)


def test_a_damaged_base_is_not_built_upon(cli, work, tuned):
    (shard,) = shards_of(work / "base")
    content = bytearray(shard.read_bytes())
    content[len(content) // 2] ^= 1
    shard.write_bytes(content)
    report = cli.ok("save", tuned, "next", "--base", "base")
    assert report["reused_bytes"] == 0
    assert "checksum mismatch" in report["statistics"]["warnings"][0]
    cli.ok("verify", "next")


def test_a_base_on_another_file_system_is_written_afresh(cli, tuned, mount):
    report = cli.ok("save", tuned, mount("tmpfs", 64 * MIB) / "next", "--base", "base")
    assert report["reused_bytes"] == 0
    assert any("hard links" in note for note in report["statistics"]["fallbacks"])
