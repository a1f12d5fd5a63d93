"""What verify and inspect say about whole, damaged and absent checkpoints."""

import errno
import os
import re
import resource
import shutil
import subprocess
from pathlib import Path

import pytest

from .files import damage, read_tensors, shards_of
from .machine import has_direct_io, unprivileged
from .program import DAMAGED, INCOMPLETE, IO


@pytest.fixture
def runs(checkpoint):
    """A folder with two whole checkpoints, a damaged one and an uncommitted one."""
    for name in ["a-damaged", "b-whole", "c/deep/whole", "d-uncommitted"]:
        shutil.copytree(checkpoint, f"runs/{name}")
    shards_of("runs/a-damaged")[0].unlink()
    os.remove("runs/d-uncommitted/manifest.json")
    Path("runs/logs").mkdir()


def statuses(report):
    return {entry["path"]: entry["status"] for entry in report["checkpoints"]}


def test_verify_covers_every_byte_of_the_shards(cli, checkpoint):
    (entry,) = cli.ok("verify", checkpoint)["checkpoints"]
    assert (entry["ok"], entry["tensor_count"], entry["shard_count"]) == (True, 3, 4)
    assert entry["bytes_checked"] >= sum(shard.stat().st_size for shard in shards_of(checkpoint))


@pytest.mark.parametrize("options", [[], ["--no-direct"]], ids=["direct", "buffered"])
@pytest.mark.linux
def test_verify_reads_the_disk_and_not_the_page_cache(cli, large, options):
    kind = subprocess.check_output(["stat", "-f", "-c", "%T", "."], text=True).strip()
    if kind not in ("ext2/ext3", "xfs", "btrfs") or not has_direct_io("."):
        pytest.skip(f"reads from {kind} are not counted as disk reads")
    cli.ok("save", large, "ckpt", "--compress", "none")
    cached_bytes = len(shards_of("ckpt")[0].read_bytes())
    sectors_before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock
    cli.ok("verify", "ckpt", *options)
    sectors = resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock - sectors_before
    assert sectors * 512 >= 0.99 * cached_bytes


def test_every_damaged_block_is_listed_with_file_offset_and_tensors(
    cli, model, checkpoint, backend
):
    tensors = read_tensors(model / "model.safetensors")
    expected = []
    for name, position in [("embed", 5000), ("embed", 10_000), ("layer.0.weight", 10_000)]:
        shard, offset = damage(checkpoint, tensors[name][2][position : position + 8])
        expected.append((str(shard), offset // 4096 * 4096, [name]))
    report = cli.report("verify", checkpoint, *backend)
    assert report["exit_code"] == DAMAGED
    found = [(fault["path"], fault["offset"], fault["tensors"]) for fault in report["faults"]]
    assert sorted(found) == sorted(expected)

    result = cli.run("verify", checkpoint, *backend)
    assert result.stdout.decode() == f"{checkpoint}: DAMAGED, 3 faults\n"
    messages = result.stderr.decode().replace("\\", "/")
    for path, offset, (name,) in expected:
        assert re.search(f"{re.escape(path)} at offset {offset}.*'{name}'", messages)


def test_damage_to_an_attachment_names_the_file(cli, checkpoint):
    damage(checkpoint, b'{"layers"')
    assert "config.json" in cli.fails(DAMAGED, "verify", checkpoint)["files"]


@pytest.mark.parametrize(
    "spoil",
    [
        os.remove,
        lambda path: os.truncate(path, path.stat().st_size - 1),
        lambda path: os.truncate(path, path.stat().st_size + 4096),
        lambda path: shutil.copy(shards_of(path.parent)[0], path),
    ],
    ids=["deleted", "truncated", "extended", "swapped"],
)
def test_a_wrong_shard_is_damage(cli, checkpoint, spoil):
    shard = shards_of(checkpoint)[1]
    spoil(shard)
    error = cli.fails(DAMAGED, "verify", checkpoint)
    assert (error["path"], error["tensors"]) == (str(shard), ["embed"])


@pytest.mark.parametrize("command", ["verify", "inspect"])
def test_exit_codes_tell_damaged_from_incomplete_from_absent(cli, checkpoint, command):
    manifest = checkpoint / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"embed"', '"embee"'))
    assert cli.fails(DAMAGED, command, checkpoint)["path"] == str(manifest)
    manifest.unlink()
    cli.fails(INCOMPLETE, command, checkpoint)
    assert cli.fails(IO, command, "absent")["os_code"] == errno.ENOENT


@pytest.mark.parametrize(
    ("paths", "exit_code"),
    [
        (["b-whole", "c/deep/whole"], 0),
        (["d-uncommitted", "b-whole"], INCOMPLETE),
        (["d-uncommitted", "absent", "b-whole"], IO),
        (["absent", "a-damaged", "d-uncommitted"], DAMAGED),
    ],
)
def test_all_paths_are_verified_and_the_gravest_gives_the_exit_code(cli, runs, paths, exit_code):
    report = cli.report("verify", *paths, cwd="runs")
    assert report["exit_code"] == exit_code
    assert [(entry["path"], entry["ok"]) for entry in report["checkpoints"]] == [
        (path, path.endswith("whole")) for path in paths
    ]
    parts = [entry["statistics"]["bytes_read"] for entry in report["checkpoints"]]
    assert report["statistics"]["bytes_read"] == sum(parts)


@pytest.mark.linux
def test_recursive_finds_every_checkpoint_and_follows_no_link(cli, runs):
    os.symlink("..", "runs/c/loop")
    assert statuses(cli.report("verify", "--recursive", "runs")) == {
        "runs/a-damaged": "damaged",
        "runs/b-whole": "ok",
        "runs/c/deep/whole": "ok",
        "runs/d-uncommitted": "incomplete",
    }
    result = cli.run("verify", "--recursive", "runs")
    assert result.returncode == DAMAGED
    assert result.stdout.splitlines()[-1].startswith(b"2 of 4 checkpoints ok")


def test_recursive_fails_for_a_path_where_it_finds_nothing(cli, runs):
    cli.ok("verify", "--recursive", "runs/c", "runs/b-whole")
    error = cli.fails(INCOMPLETE, "verify", "--recursive", "runs/c", "runs/logs")
    assert error["path"] == "runs/logs"
    cli.fails(IO, "verify", "--recursive", "absent")


def test_an_unreadable_checkpoint_does_not_stop_the_rest(cli, runs):
    user, options = unprivileged(cli)
    os.chmod("runs/a-damaged", 0)
    shards_of("runs/b-whole")[0].chmod(0)
    report = user.report("verify", "--recursive", "runs", **options)
    os.chmod("runs/a-damaged", 0o700)
    assert (report["exit_code"], report["error"]["os_code"]) == (IO, errno.EACCES)
    assert any(fault["path"].startswith("runs/a-damaged") for fault in report["faults"])
    assert (statuses(report)["runs/b-whole"], statuses(report)["runs/c/deep/whole"]) == ("io", "ok")


def test_inspect_lists_everything_without_the_shards(cli, model):
    cli.ok("save", model, "ckpt", "--meta", "step=900", "--meta", "note=")
    (shard,) = shards_of("ckpt")
    shard_bytes = shard.stat().st_size
    shard.unlink()
    report = cli.ok("inspect", "ckpt")
    assert {t["name"]: (t["dtype"], t["shape"], t["size_bytes"]) for t in report["tensors"]} == {
        name: (dtype, shape, len(data))
        for name, (dtype, shape, data) in read_tensors(model / "model.safetensors").items()
    }
    assert {file["path"]: file["size_bytes"] for file in report["files"]} == {
        str(path.relative_to(model)): path.stat().st_size
        for path in model.rglob("*")
        if path.is_file()
    }
    assert [(s["name"], s["size_bytes"]) for s in report["shards"]] == [(shard.name, shard_bytes)]
    assert (report["metadata"], report["directories"]) == ({"step": "900", "note": ""}, ["logs"])

    listing = cli.run("inspect", "ckpt").stdout.decode()
    assert re.search(r"39\.1 KiB +U8 +\[40000\] +embed\n", listing)
    assert all(part in listing for part in [shard.name, "step=900", "tokenizer/vocab.txt"])
