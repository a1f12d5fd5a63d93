"""Copies of checkpoints and of runs. tests/buckets has those to and from a bucket."""

import shutil
from pathlib import Path

import pytest

import dscheckpoint
from dscheckpoint import DamagedError, ExistsError, Manager
from format.reference_reader import Checkpoint

from ..support import ROOT, damage, kill_during_save, names_in, noise, steps_in

FIXTURES = sorted(each.parent for each in ROOT.glob("tests/fixtures/format-*/manifest.json"))


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_a_copy_holds_all_that_its_original_does(fixture, cli):
    assert cli("copy", fixture, "copy")["copied_count"] == 1
    original, copy = Checkpoint(fixture), Checkpoint("copy")
    assert (copy.tensors, copy.files) == (original.tensors, original.files)
    for member in ("created", "metadata", "state", "run", "directories", "requires", "spare"):
        assert copy.manifest.get(member) == original.manifest.get(member)


def test_a_flip_in_any_page_of_the_source_is_never_copied():
    shutil.copytree(FIXTURES[0].with_name("format-1-sealed"), "source")
    files = [each for each in Path("source").rglob("*") if each.is_file()]
    assert len(files) > 12
    for path in (each for each in files if each.suffix != ".spare"):
        original = path.read_bytes()
        for offset in range(1, len(original), 4096):
            path.write_bytes(
                original[:offset] + bytes([original[offset] ^ 1]) + original[offset + 1 :]
            )
            with pytest.raises(DamagedError) as caught:
                dscheckpoint.copy("source", "copy")
            assert caught.value.path == str(path) and names_in(".") == ["source"]
        path.write_bytes(original)


def test_a_damaged_copy_is_mended_by_copying_over_it_or_from_its_original():
    values = noise(50_000)
    dscheckpoint.save(values, "original")
    dscheckpoint.copy("original", "copy")
    damage("copy", values)
    assert dscheckpoint.copy("original", "copy", overwrite=True).reused_bytes == 0
    damage("copy", values)
    assert dscheckpoint.repair("copy", "original") and dscheckpoint.verify("copy")
    with pytest.raises(dscheckpoint.UsageError, match="itself"):
        dscheckpoint.copy("copy", "./copy/", overwrite=True)


def counts(result):
    return result.copied_count, result.present_count


def test_a_run_gets_only_its_missing_steps_and_goes_on_from_the_copy():
    with Manager("run") as run:
        for step in (1, 2):
            run.save(step, step)
        assert counts(dscheckpoint.copy("run", "copy")) == (2, 0)
        run.save(3, 3)
        run.save(1, "again")
    kill_during_save("run", 4)
    with pytest.warns(dscheckpoint.CheckpointWarning, match="step 4 was not copied"):
        assert counts(dscheckpoint.copy("run", "copy")) == (2, 1)
    with Manager("copy", keep_last=1) as run, pytest.warns(match="passing over step 3"):
        assert run.restore_latest() == (1, "again")
        run.save(5, 5)
    assert steps_in("copy") == [5]


def test_a_runs_copy_goes_past_damage_and_replaces_no_later_or_other_runs_step():
    with Manager("run") as run:
        for step in (1, 2, 3):
            run.save(step, noise(9000, step))
    damage("run/step-00000002", noise(9000, 2))
    with pytest.raises(DamagedError, match="step-00000002"):
        dscheckpoint.copy("run", "copy")
    assert steps_in("copy") == [1, 3]
    Manager("copy").save(3, "later")
    with pytest.raises(DamagedError) as caught:
        dscheckpoint.copy("run", "copy")
    assert [fault.kind for fault in caught.value.faults] == ["damaged", "exists"]
    assert Manager("copy").restore_latest() == (3, "later")
    Manager("other").save(9, 9)
    with pytest.raises(ExistsError, match="another run"):
        dscheckpoint.copy("run", "other")
