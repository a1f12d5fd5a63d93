"""A volume of checkpoints, ours and those of the real torch, NumPy and safetensors."""

import os
import shutil
import signal
import subprocess
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from .files import (
    MIB,
    damage,
    random_tensors,
    shards_of,
    tree,
    write_safetensors,
    write_sharded,
    write_sparse_safetensors,
)
from .program import DAMAGED, INCOMPLETE, IO, USAGE, Program

ARRAYS = {"w": np.arange(6000, dtype=np.float32).reshape(60, 100), "b": np.arange(7)}
MARK = ARRAYS["w"][30, :4].tobytes()
VOLUME = {
    "foreign/crcs-off.pt": ("torch", "structure_only"),
    "foreign/cut.npy": ("npy", "damaged"),
    "foreign/cut.pt": ("torch", "damaged"),
    "foreign/cut.safetensors": ("safetensors", "damaged"),
    "foreign/flipped.npz": ("npz", "damaged"),
    "foreign/flipped.pt": ("torch", "damaged"),
    "foreign/flipped.safetensors": ("safetensors", "structure_only"),
    "foreign/good.npy": ("npy", "structure_only"),
    "foreign/good.npz": ("npz", "ok"),
    "foreign/good.pt": ("torch", "ok"),
    "foreign/good.safetensors": ("safetensors", "structure_only"),
    "foreign/legacy.pth": ("torch-legacy", "structure_only"),
    "foreign/pytorch_model.bin": ("torch", "ok"),
    "foreign/squeezed.npz": ("npz", "ok"),
    "ours/cut": ("dscheckpoint", "damaged"),
    "ours/flipped": ("dscheckpoint", "damaged"),
    "ours/good.ckpt": ("dscheckpoint", "ok"),
    "ours/good.ckpt/rng.npy": ("npy", "structure_only"),
    "ours/uncommitted": ("dscheckpoint", "incomplete"),
    "sets/good/model.safetensors.index.json": ("sharded-set", "structure_only"),
    "sets/lacking/model.safetensors.index.json": ("sharded-set", "damaged"),
}


def write_foreign(folder):
    import torch

    folder.mkdir()
    state = {name: torch.from_numpy(array) for name, array in ARRAYS.items()}
    torch.save(state, folder / "good.pt")
    torch.save(state | {"w": state["w"].t().contiguous().t()}, folder / "pytorch_model.bin")
    torch.save(state, folder / "legacy.pth", _use_new_zipfile_serialization=False)
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(state, folder / "crcs-off.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    np.save(folder / "good.npy", ARRAYS["w"])
    np.savez(folder / "good.npz", **ARRAYS)
    np.savez_compressed(folder / "squeezed.npz", w=ARRAYS["w"].astype(">f4", "F"), b=ARRAYS["b"])
    safetensors.numpy.save_file(ARRAYS, folder / "good.safetensors")
    for suffix in ("npy", "pt", "safetensors"):
        (folder / f"cut.{suffix}").write_bytes((folder / f"good.{suffix}").read_bytes()[:-1000])
    for suffix in ("npz", "pt", "safetensors"):
        content = bytearray((folder / f"good.{suffix}").read_bytes())
        content[content.index(MARK)] ^= 1
        (folder / f"flipped.{suffix}").write_bytes(content)
    (folder / "tokenizer.bin").write_bytes(b"not a checkpoint\n" * 100)
    (folder / "manifest.json").write_text('{"name": "somebody else\'s"}')


@pytest.fixture(scope="module")
def volume(tmp_path_factory, cli_binary):
    root = tmp_path_factory.mktemp("volume")
    write_foreign(root / "foreign")
    good = root / "ours/good.ckpt"
    Program(cli_binary).ok("save", root / "foreign/good.safetensors", good, "--compress", "none")
    for name in ("cut", "flipped", "uncommitted"):
        shutil.copytree(good, root / "ours" / name)
    os.truncate(shards_of(root / "ours/cut")[0], 10_000)
    damage(root / "ours/flipped", MARK)
    os.remove(root / "ours/uncommitted/manifest.json")
    np.save(good / "rng.npy", np.arange(3))
    for name in ("good", "lacking"):
        write_sharded(root / "sets" / name, [random_tensors({key: 10}) for key in "ab"])
    os.remove(root / "sets/lacking/model-00001-of-00002.safetensors")
    return root


def classes(report, root):
    return {
        Path(entry["path"]).relative_to(root).as_posix(): (entry["format"], entry["status"])
        for entry in report["checkpoints"]
    }


def test_a_mixed_tree_is_classified_exactly(cli, volume, backend):
    report = cli.report("verify", "--recursive", volume, *backend)
    assert list(classes(report, volume).items()) == list(VOLUME.items())
    assert report["exit_code"] == DAMAGED
    counts = Counter(status for _, status in VOLUME.values())
    zeros = dict.fromkeys(["flagged", "io", "usage", "repairable", "unchecked"], 0)
    assert report["summary"] == {"total": len(VOLUME), **zeros, **counts}
    manual = (Path(__file__).resolve().parents[2] / "docs" / "auditing.md").read_text()
    for entry in report["checkpoints"]:
        assert entry["ok"] == (entry["faults"] == [])
        assert [key for key in [*entry, entry["format"]] if f"`{key}`" not in manual] == []


def test_a_file_without_checksums_is_never_called_ok(cli, volume):
    *lines, summary = cli.run("verify", "--recursive", volume).stdout.decode().splitlines()
    words = {"structure_only": "structure only", "ok": "ok"}
    assert [line.split(": ")[1].split(",")[0] for line in lines] == [
        words.get(status, status.upper()) for _, status in VOLUME.values()
    ]
    assert summary.startswith("5 of 21 checkpoints ok, 7 structure only, 8 damaged, 1 incomplete;")


@pytest.mark.linux
def test_an_audit_changes_nothing_and_works_on_a_read_only_mount(cli, volume):
    def snapshot():
        return tree(volume), {path: path.stat().st_ctime_ns for path in volume.rglob("*")}

    before = snapshot()
    cli.report("verify", "--recursive", "--nonfinite", volume)
    assert snapshot() == before
    script = 'mount --bind "$1" "$1" && mount -o remount,bind,ro "$1" && shift && exec "$@"'
    read_only = ["-m" if os.geteuid() == 0 else "-rm", "sh", "-c", script, "sh", volume]
    if subprocess.run(["unshare", *read_only, "true"]).returncode:
        pytest.skip("cannot make a read-only mount")

    class Confined(Program):
        def start(self, *arguments, **options):
            return super().start(*read_only, cli.binary, *arguments, **options)

    confined = Confined("unshare")
    confined.fails(IO, "save", volume / "foreign/good.npy", volume / "new")
    assert classes(confined.report("verify", "--recursive", volume), volume) == VOLUME
    confined.ok("diff", volume / "ours/good.ckpt", volume / "foreign/good.pt")


def test_a_folder_stands_for_the_files_in_it(cli, volume):
    names = ["sets/good/model.safetensors.index.json", "ours/good.ckpt", "ours/good.ckpt/rng.npy"]
    assert classes(cli.ok("verify", volume / "sets/good", volume / "ours/good.ckpt"), volume) == {
        name: VOLUME[name] for name in names
    }
    assert "recursively" in cli.fails(INCOMPLETE, "verify", volume / "sets")["advice"]
    cli.fails(USAGE, "verify", volume / "foreign/tokenizer.bin")


@pytest.mark.linux
def test_links_to_files_are_followed_and_odd_entries_passed_over(cli, volume):
    Path("cache/.dscheckpoint-0123").mkdir(parents=True)
    shutil.copy(volume / "foreign/cut.pt", "cache/.dscheckpoint-0123")
    shutil.copy(volume / "foreign/flipped.pt", "cache/0a1b")
    os.symlink("0a1b", "cache/model.bin")
    os.symlink("gone", "cache/dangling.safetensors")
    os.symlink(volume, "cache/elsewhere.ckpt")
    os.mkfifo("cache/pipe.pt")
    assert classes(cli.report("verify", "--recursive", "cache"), "cache") == {
        "0a1b": ("torch", "damaged"),
        "dangling.safetensors": (None, "io"),
        "model.bin": ("torch", "damaged"),
    }


def test_a_run_in_whose_folder_ranks_meet_is_no_uncommitted_checkpoint(cli, checkpoint):
    shutil.copytree(checkpoint, "run/step-1")
    Path("run", "a" * 32 + "-0.meeting").mkdir()
    assert list(classes(cli.ok("verify", "--recursive", "run"), "run")) == ["step-1"]


def test_the_files_of_a_set_are_checked_even_if_its_index_is_broken(cli):
    write_sharded("set", [random_tensors({"a": 10})]).write_text('{"weight_map": {"a"')
    assert classes(cli.report("verify", "set"), "set") == {
        "model-00001-of-00001.safetensors": ("safetensors", "structure_only"),
        "model.safetensors.index.json": ("sharded-set", "damaged"),
    }


def test_diff_and_digest_agree_across_formats(cli, volume):
    ours = volume / "ours/good.ckpt"
    digest = cli.ok("inspect", "--digest", ours)["digest"]
    for name in ["good.pt", "pytorch_model.bin", "crcs-off.pt", "good.npz", "squeezed.npz"]:
        assert cli.ok("inspect", "--digest", volume / "foreign" / name)["digest"] == digest
        assert cli.ok("diff", volume / "foreign" / name, ours)["identical_count"] == 2
    (entry,) = cli.report("diff", ours, volume / "foreign/flipped.safetensors")["differences"]
    assert (entry["name"], entry["elements"]["largest_at"]) == ("w", [30, 0])
    for name in ("flipped.pt", "flipped.npz"):
        for command in [("diff", ours), ("inspect", "--digest")]:
            assert cli.fails(DAMAGED, *command, volume / "foreign" / name)["kind"] == "damaged"


def test_a_file_that_cannot_be_scanned_is_not_called_finite(cli, volume):
    assert cli.ok("verify", "--nonfinite", volume / "foreign/good.pt")["summary"]["ok"] == 1
    np.savez("objects.npz", w=np.array([np.nan], object))
    (entry,) = cli.report("verify", "--nonfinite", "objects.npz")["checkpoints"]
    assert (entry["status"], entry["nonfinite"]) == ("usage", None)


def test_the_rate_limit_covers_all_reads_together(cli, backend):
    Path("tree").mkdir()
    np.savez("tree/a.npz", w=np.ones(MIB, np.uint8))
    source = write_safetensors("b.safetensors", random_tensors({"w": MIB}))
    cli.ok("save", source, "tree/b", "--block-size", "64K")
    report = cli.ok("verify", "--recursive", "tree", "--rate-limit", "8M/s", *backend)
    assert report["summary"]["ok"] == 2
    assert report["seconds"] >= 0.25
    cli.fails(USAGE, "verify", "tree", "--rate-limit", "fast")


@pytest.mark.linux
def test_a_signal_ends_the_wait_for_the_rate_limit(cli, large):
    cli.ok("save", large, "ckpt", "--compress", "none")
    process = cli.frozen("verify", "ckpt", "--rate-limit", "50K")  # a quarter of an hour
    process.send_signal(signal.SIGCONT)
    time.sleep(0.3)
    process.send_signal(signal.SIGTERM)
    assert cli.finish(process)["exit_code"] == 128 + signal.SIGTERM


@pytest.mark.slow
def test_a_tensor_larger_than_memory_is_streamed(cli):
    write_sparse_safetensors("large.safetensors", 2**32 + 1)
    cli.ok("save", "large.safetensors", "ckpt", "--compress", "zstd")
    for arguments in [("diff", "ckpt", "large.safetensors"), ("inspect", "--digest", "ckpt")]:
        assert cli.peak_bytes(*arguments) < 256 * MIB
    with open("large.safetensors", "r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(bytes([118]))
    (entry,) = cli.report("diff", "ckpt", "large.safetensors")["differences"]
    assert (entry["elements"]["largest"], entry["elements"]["largest_at"]) == (100, [2**32])


@pytest.mark.slow
def test_a_hundred_thousand_small_tensors(cli):
    tensors = {f"layer.{i}": ("F32", [2], np.float32([i, 1]).tobytes()) for i in range(100_000)}
    cli.ok("save", write_safetensors("a.safetensors", tensors), "ckpt")
    tensors["layer.99998"] = ("F32", [2], np.float32([np.nan, 1]).tobytes())
    write_safetensors("b.safetensors", dict(reversed(tensors.items())))
    report = cli.report("diff", "ckpt", "b.safetensors")
    assert [entry["name"] for entry in report["differences"]] == ["layer.99998"]
    assert report["identical_count"] == 99_999
    assert cli.report("verify", "--nonfinite", "b.safetensors")["error"]["tensors"] == [
        "layer.99998"
    ]
