"""Repairs from Python: a checkpoint's own sealed files, and runs inside a sealed folder."""

from pathlib import Path

import numpy as np
import pytest

import dscheckpoint


def state(value):
    return {"w": np.full(5000, value, np.float32)}


def test_an_edited_sealed_file_of_a_checkpoint_stays_unless_forced(tmp_path):
    path, config = tmp_path / "ckpt", tmp_path / "ckpt" / "config.json"
    dscheckpoint.save(state(1), path, sealed={"config.json": b'{"a": 1}'}, parity="10%")
    config.write_text('{"a": 2}')
    found = dscheckpoint.verify(path)
    assert (found.edited, found.repairable) == (("config.json",), False)
    report = dscheckpoint.repair(path)
    assert (report.ok, report.edited, report.repaired) == (False, ("config.json",), ())
    assert config.read_text() == '{"a": 2}'

    kept = Path(dscheckpoint.repair(path, force=True).kept["config.json"])
    assert config.read_text() == '{"a": 1}'
    assert dscheckpoint.verify(path, recursive=True, strict=True).ok
    dscheckpoint.save(state(2), path, overwrite=True)
    assert kept.read_text() == '{"a": 2}'


def test_a_run_rotates_inside_a_sealed_folder(tmp_path):
    (tmp_path / "train.py").write_text("pass\n")
    with dscheckpoint.Manager(tmp_path / "run", keep_last=1) as manager:
        manager.save(1, state(1), sealed={"config.json": b"{}"})
        manager.wait()
        dscheckpoint.seal(tmp_path, parity="2%")
        manager.save(2, state(2), sealed={"config.json": b"[]"})
    before = sorted(tmp_path.rglob("*"))
    assert dscheckpoint.verify(tmp_path).ok
    assert dscheckpoint.repair(tmp_path).repaired == ()
    assert sorted(tmp_path.rglob("*")) == before
    assert not dscheckpoint.seal(tmp_path).renewed


def test_a_first_seal_checks_a_link_to_a_checkpoints_sealed_file(tmp_path):
    dscheckpoint.save(state(1), tmp_path / "ckpt", sealed={"table.bin": b"\0\1"})
    (tmp_path / "ckpt" / "table.bin").write_bytes(b"\0\2")
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "table.bin").symlink_to(tmp_path / "ckpt" / "table.bin")
    with pytest.raises(dscheckpoint.Error, match="checksum mismatch"):
        dscheckpoint.seal(tmp_path / "links")
