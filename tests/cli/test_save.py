"""What save takes, how it names it, and what it leaves on disk."""

import json
import os
import stat
from pathlib import Path

import pytest

from .files import (
    MIB,
    names_in,
    random_tensors,
    read_tensors,
    shards_of,
    tree,
    write_safetensors,
    write_sharded,
)
from .machine import has_direct_io, has_io_uring
from .program import DAMAGED, IO, USAGE

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 548105171\n"


def listed(cli, checkpoint, section, key):
    return sorted(entry[key] for entry in cli.ok("inspect", checkpoint)[section])


@pytest.mark.parametrize(
    "options",
    [
        "",
        "--no-direct",
        "--lock-memory",
        "--single-submit --lock-step",
        "--threads 1 --queue-depth 1",
        "--threads 7 --queue-depth 64",
    ],
)
def test_a_folder_comes_back_byte_for_byte(cli, model, backend, options):
    options = [*backend, *options.split(), "--block-size", "8K"]
    cli.ok("save", model, "out", "--shard-size", "24K", *options)
    cli.ok("verify", "out", *options)
    cli.ok("load", "out", "restored", *options)
    assert tree("restored") == tree(model)


@pytest.mark.parametrize("compress", ["none", "zstd", "auto"])
def test_sizes_around_a_sector_a_page_and_a_block_round_trip(cli, backend, compress):
    sizes = [0, 1, 511, 512, 4095, 4096, 4097, MIB - 1, MIB, MIB + 1]
    tensors = random_tensors({str(size): size for size in sizes})
    write_safetensors("in/model.safetensors", tensors)
    for name, (*_, data) in tensors.items():
        Path("in", name).write_bytes(data)
    cli.ok("save", "in", "out", "--compress", compress, *backend)
    cli.ok("load", "out", "restored", *backend)
    assert tree("restored") == tree("in")


def test_the_report_agrees_with_the_disk(cli, model):
    report = cli.ok("save", model, "out", "--block-size", "4K", "--shard-size", "32K")
    assert (report["tensor_count"], report["file_count"], report["shard_count"]) == (3, 4, 2)
    for folder, key in [(model, "content_bytes"), (Path("out"), "stored_bytes")]:
        assert report[key] == sum(p.stat().st_size for p in folder.rglob("*") if p.is_file())
    assert report["statistics"]["bytes_written"] >= report["stored_bytes"]
    assert report["statistics"]["short_transfers"] == 0
    assert report["id"] in Path("out/manifest.json").read_text()


@pytest.mark.linux
def test_the_engine_uses_io_uring_and_direct_io_unless_told_otherwise(cli, model):
    if not (has_io_uring() and has_direct_io(".")):
        pytest.skip("io_uring or direct I/O is unavailable here")
    statistics = cli.ok("save", model, "fast")["statistics"]
    assert (statistics["backend"], statistics["direct_io"]) == ("uring", True)
    statistics = cli.ok("save", model, "plain", "--backend", "threads", "--no-direct")["statistics"]
    assert (statistics["backend"], statistics["direct_io"]) == ("threads", False)
    assert statistics["fallbacks"] == []


def test_zstd_shrinks_what_none_stores_whole(cli):
    write_safetensors("in/model.safetensors", {"ones": ("F32", [MIB], b"\0\0\x80?" * MIB)})
    assert cli.ok("save", "in", "plain", "--compress", "none")["stored_bytes"] > 4 * MIB
    assert cli.ok("save", "in", "small", "--compress", "zstd")["stored_bytes"] < MIB
    cli.ok("load", "small", "restored")
    assert tree("restored") == tree("in")


def test_save_verify_reads_the_shards_back(cli, model):
    plain = cli.ok("save", model, "plain")["statistics"]["bytes_read"]
    checked = cli.ok("save", model, "checked", "--verify")["statistics"]["bytes_read"]
    assert checked - plain >= shards_of("checked")[0].stat().st_size


def test_an_index_brings_its_shards_and_nothing_else(cli):
    index = write_sharded("in", [random_tensors({"a": 10, "b": 20}), random_tensors({"c": 30})])
    expected = tree("in")
    write_safetensors("in/unrelated.safetensors", random_tensors({"d": 1}))
    assert cli.ok("save", index, "out")["tensor_count"] == 3
    cli.ok("load", "out", "restored")
    assert tree("restored") == expected


@pytest.mark.parametrize("source", ["in", "in/model.safetensors.index.json"])
def test_a_shard_that_the_index_names_must_be_there(cli, source):
    write_sharded("in", [random_tensors({"a": 10}), random_tensors({"b": 10})])
    os.remove("in/model-00002-of-00002.safetensors")
    error = cli.fails(DAMAGED, "save", source, "out")
    assert "model-00002-of-00002.safetensors" in error["message"]
    assert "index" in error["message"]
    assert os.listdir() == ["in"]


def test_an_index_cannot_reach_outside_its_folder(cli):
    write_safetensors("private.safetensors", random_tensors({"a": 1}))
    index = write_sharded("in", [random_tensors({"a": 1})])
    index.write_text(json.dumps({"weight_map": {"a": "../private.safetensors"}}))
    assert "../private.safetensors" in cli.fails(DAMAGED, "save", index, "out")["cause"]
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda content: content[:-1], "truncated"),
        (lambda content: content[:20], "truncated"),
        (lambda content: b"", "empty"),
        (lambda content: LFS_POINTER.encode(), "Git LFS"),
        (lambda content: b"<!DOCTYPE html>\n<html><h1>403 Forbidden</h1></html>", "HTML"),
    ],
)
def test_a_bad_download_is_named_for_what_it_is(cli, model, spoil, cause):
    weights = model / "model.safetensors"
    weights.write_bytes(spoil(weights.read_bytes()))
    error = cli.fails(DAMAGED, "save", model, "out")
    assert cause in error["message"]
    assert error["path"] == str(weights)
    assert os.listdir() == ["model"]


def test_the_links_of_a_hub_cache_are_followed(cli):
    write_safetensors("blobs/1f", random_tensors({"a": 100}))
    Path("blobs/2e").write_text("{}")
    Path("snapshots/main").mkdir(parents=True)
    os.symlink("../../blobs/1f", "snapshots/main/model.safetensors")
    os.symlink("../../blobs/2e", "snapshots/main/config.json")
    assert cli.ok("save", "snapshots/main", "out")["tensor_count"] == 1
    cli.ok("load", "out", "restored")
    assert tree("restored") == tree("snapshots/main")
    assert not Path("restored/model.safetensors").is_symlink()


@pytest.mark.parametrize(
    ("make", "exit_code"),
    [
        pytest.param(lambda path: os.symlink("absent", path), IO, marks=pytest.mark.linux),
        (lambda path: os.symlink(".", path), USAGE),
        (os.mkfifo, USAGE),
    ],
    ids=["dangling link", "link cycle", "pipe"],
)
def test_an_entry_that_cannot_be_saved_is_an_error_and_not_skipped(cli, model, make, exit_code):
    make(model / "odd")
    assert "odd" in cli.fails(exit_code, "save", model, "out")["message"]
    assert os.listdir() == ["model"]


def test_tensors_of_files_whose_names_collide_are_qualified(cli):
    first, second = random_tensors({"w": 8}, seed=1), random_tensors({"w": 8}, seed=2)
    write_safetensors("in/unet/model.safetensors", first)
    write_safetensors("in/vae/model.safetensors", second)
    write_safetensors("in/other.safetensors", random_tensors({"alone": 8}))
    cli.ok("save", "in", "out")
    cli.ok("load", "out", "merged.safetensors")
    assert read_tensors("merged.safetensors") == {
        "unet/model.safetensors:w": first["w"],
        "vae/model.safetensors:w": second["w"],
        **random_tensors({"alone": 8}),
    }
    cli.ok("load", "out", "restored")
    assert tree("restored") == tree("in")


def test_several_sources_go_under_their_base_names(cli, model):
    for path in ["a/notes.txt", "b/notes.txt", "b/alone.txt"]:
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_text(path)
    cli.ok("save", "model/tokenizer/", "a/notes.txt", "b/notes.txt", "b/alone.txt", "out")
    expected = ["a/notes.txt", "alone.txt", "b/notes.txt", "tokenizer/vocab.txt"]
    assert listed(cli, "out", "files", "path") == expected


def test_a_checkpoint_inside_its_source_does_not_swallow_itself(cli, model):
    expected = tree(model)
    for _ in range(2):
        cli.ok("save", model, model / "ckpt", "--overwrite")
    cli.ok("load", model / "ckpt", "restored")
    assert tree("restored") == expected


def test_a_checkpoint_is_replaced_only_on_request(cli, model, checkpoint):
    before = tree(checkpoint)
    error = cli.fails(USAGE, "save", model, checkpoint)
    assert error["kind"] == "exists"
    assert "--overwrite" in error["message"]
    assert tree(checkpoint) == before


def test_a_forgotten_destination_does_not_cost_the_last_source(cli, model):
    before = tree(model)
    cli.fails(USAGE, "save", "model/config.json", "model/model.safetensors", "--overwrite")
    assert tree(model) == before


def test_four_shards_overwritten_by_one_leave_only_the_new_and_the_users_own(cli, checkpoint):
    assert len(shards_of(checkpoint)) == 4
    (checkpoint / "notes.txt").write_text("mine")
    write_safetensors("new/model.safetensors", random_tensors({"embed": 9}, seed=5))
    cli.ok("save", "new", checkpoint, "--overwrite")
    (shard,) = listed(cli, checkpoint, "shards", "name")
    assert names_in(checkpoint) == sorted([shard, "manifest.json", "notes.txt"])
    cli.ok("load", checkpoint, "restored")
    assert tree("restored") == tree("new")


def test_saving_over_the_checkpoint_just_loaded_leaves_both_whole(cli, model, checkpoint):
    cli.ok("load", checkpoint, "loaded")
    cli.ok("save", "loaded", checkpoint, "--overwrite")
    cli.ok("load", checkpoint, "again")
    assert tree("loaded") == tree("again") == tree(model)


@pytest.mark.parametrize("umask", [0o022, 0o002, 0o077], ids=oct)
@pytest.mark.linux
def test_modes_follow_the_umask_and_nothing_is_staged_elsewhere(cli, model, work, umask):
    Path("temporary").mkdir()
    os.utime("temporary", (0, 0))
    options = {"umask": umask, "env": {**os.environ, "TMPDIR": str(work / "temporary")}}
    cli.ok("save", model, "new/parents/ckpt", **options)
    cli.ok("load", "new/parents/ckpt", "new/restored", **options)
    cli.ok("load", "new/parents/ckpt", "new/merged.safetensors", **options)
    for path in Path("new").rglob("*"):
        assert stat.S_IMODE(path.stat().st_mode) == (0o777 if path.is_dir() else 0o666) & ~umask
    assert os.stat("temporary").st_mtime == 0
    assert names_in("new") == ["merged.safetensors", "parents", "restored"]
