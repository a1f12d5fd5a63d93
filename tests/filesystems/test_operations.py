"""Everyday work on each file system. Results are read again after a remount."""

import numpy as np
import pytest

import dscheckpoint
from cli.files import decode_tensors, random_tensors, tree, write_safetensors

from .states import SAVING, assert_no_litter, names_below, number_of, state_of

TENSORS = random_tensors({"embed": 3_000_001, "layer": 1_200_000, "bias": 5})


@pytest.fixture
def model(tmp_path):
    folder = tmp_path / "model"
    write_safetensors(folder / "model.safetensors", TENSORS)
    (folder / "tokenizer").mkdir()
    (folder / "tokenizer" / "vocab.txt").write_text("a\nb\n")
    return folder


def test_a_save_comes_back_and_is_replaced_only_on_request(volume, cli):
    path = volume.root / "new" / "ckpt"
    dscheckpoint.save(state_of(1), path, **SAVING)
    with pytest.raises(dscheckpoint.ExistsError):
        dscheckpoint.save(state_of(2), path, **SAVING)
    assert number_of(dscheckpoint.load(path)) == 1

    (path / "notes.txt").write_text("mine")
    dscheckpoint.save(state_of(3), path, overwrite=True, verify=True, **SAVING)
    assert number_of(dscheckpoint.load(path)) == 3

    volume.remount()
    path = volume.other_root / "new" / "ckpt"
    assert number_of(dscheckpoint.load(path)) == 3
    assert (path / "notes.txt").read_text() == "mine"
    (path / "notes.txt").unlink()
    assert_no_litter(cli, path)


@pytest.mark.parametrize("incremental", [False, True], ids=["whole", "incremental"])
def test_a_manager_rotates_and_resumes(volume, cli, incremental):
    settings = {"keep_last": 2, "incremental": incremental, **SAVING}
    frozen = state_of(100)
    with dscheckpoint.Manager(volume.root / "run", **settings) as run:
        assert run.restore_latest() is None
        for step in (1, 2, 3, 4):
            run.save_async(step, {"frozen": frozen, "trained": state_of(step)})

    volume.remount()
    folder = volume.other_root / "run"
    with dscheckpoint.Manager(folder, **settings) as run:
        step, state = run.restore_latest()
        assert (step, number_of(state["trained"]), number_of(state["frozen"])) == (4, 4, 100)
        run.save(5, {"frozen": frozen, "trained": state_of(5)})

    volume.remount()
    assert sorted(path.name for path in folder.glob("step-*")) == ["step-00000004", "step-00000005"]
    for step in (4, 5):
        state = dscheckpoint.load(folder / f"step-{step:08}")
        assert (number_of(state["trained"]), number_of(state["frozen"])) == (step, 100)
    assert cli.ok("gc", folder, "--dry-run")["files"] == []


def test_an_export_to_a_folder_gives_the_same_files(volume, cli, model):
    out = volume.root / "out"
    cli.ok("save", model, volume.root / "ckpt")
    cli.ok("load", volume.root / "ckpt", out)
    volume.remount()
    assert tree(out) == tree(model)

    (out / "tokenizer" / "vocab.txt").write_text("stale")
    cli.ok("load", volume.root / "ckpt", out, "--overwrite")
    volume.remount()
    assert tree(out) == tree(model)
    assert sorted(path.name for path in volume.root.glob(".*")) == []


def test_an_export_to_safetensors_gives_the_same_tensors(volume, cli, model):
    out = volume.root / "out" / "model.safetensors"
    cli.ok("save", model, volume.root / "ckpt")
    cli.ok("load", volume.root / "ckpt", out, "--only", "layer")
    assert decode_tensors(out.read_bytes()) == {"layer": TENSORS["layer"]}

    cli.ok("load", volume.root / "ckpt", out, "--overwrite")
    volume.remount()
    assert decode_tensors(out.read_bytes()) == TENSORS
    assert names_below(out.parent) == [out.name]


@pytest.mark.parametrize("kind", ["rclone-uncached"])
def test_a_mount_that_takes_writes_only_in_order_serves_saves_and_exports(volume, cli, tmp_path):
    generator = np.random.default_rng(1)
    state = {f"w{index}": generator.normal(size=2_000_003).astype("f4") for index in range(3)}
    dscheckpoint.save(state, volume.root / "ckpt")
    assert dscheckpoint.verify(volume.root / "ckpt").ok
    for name in ("out.safetensors", "out.npz"):
        cli.ok("load", volume.root / "ckpt", volume.root / name)
        cli.ok("load", volume.root / "ckpt", tmp_path / name)
        assert (volume.root / name).read_bytes() == (tmp_path / name).read_bytes()
