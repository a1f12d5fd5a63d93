"""`save --parity` and `repair`, as a user runs them."""

import shutil
import signal

import pytest

from .files import shards_of, tree
from .program import DAMAGED, INCOMPLETE, IO, USAGE


def zero(path, offset, size):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(size))


@pytest.fixture
def protected(cli, large, work):
    cli.ok("save", large, work / "protected", "--parity", "2%")
    return work / "protected"


def test_verify_says_that_damage_is_repairable_and_repair_mends_it(cli, protected):
    original = tree(protected)
    zero(shards_of(protected)[0], 100_000, 300_000)
    (protected / "manifest.json").unlink()
    report = cli.report("verify", protected)
    assert report["exit_code"] == DAMAGED
    assert report["checkpoints"][0]["repairable"]
    assert "dscheckpoint repair" in report["error"]["advice"]

    report = cli.ok("repair", protected)
    assert report["repaired"] == ["manifest.json", shards_of(protected)[0].name]
    assert (report["bytes_from_parity"], report["bytes_from_copies"]) == (74 * 4096, 0)
    assert tree(protected) == original
    assert b"nothing to repair" in cli.run("repair", protected).stdout


def test_damage_beyond_the_parity_names_its_tensors_and_takes_a_copy(cli, protected, work):
    shutil.copytree(protected, work / "copy")
    shard = shards_of(protected)[0]
    zero(shard, 0, shard.stat().st_size // 10)
    damaged = tree(protected)
    assert not cli.report("verify", protected)["checkpoints"][0]["repairable"]
    report = cli.report("repair", protected)
    assert report["exit_code"] == DAMAGED
    assert "beyond repair" in report["error"]["message"]
    assert any(fault["tensors"] for fault in report["faults"])
    assert tree(protected) == damaged

    assert cli.ok("repair", protected, "--from", work / "copy")["bytes_from_copies"] > 0
    assert tree(protected) == tree(work / "copy")


def test_a_killed_repair_makes_nothing_worse(cli, protected):
    original = tree(protected)
    zero(shards_of(protected)[0], 100_000, 100)
    damaged = tree(protected)
    process = cli.start("repair", protected)
    while len(shards_of(protected)) == 1 and process.poll() is None:
        pass
    process.send_signal(signal.SIGKILL)
    process.wait()
    left = tree(protected)
    assert all(left[name] in (damaged[name], original[name]) for name in original)
    cli.ok("repair", protected)
    assert tree(protected) == original


def test_a_repair_with_no_room_for_the_new_shard_changes_nothing(cli, protected, mount):
    path = mount("tmpfs", shards_of(protected)[0].stat().st_size * 3 // 2) / "protected"
    shutil.copytree(protected, path)
    zero(shards_of(path)[0], 100_000, 100)
    damaged = tree(path)
    assert "No space" in cli.fails(IO, "repair", path)["message"]
    assert tree(path) == damaged


@pytest.mark.parametrize("share", ["2", "0.02", "%", "2 %", "0.1%", "51%", "-2%", "nan%"])
def test_a_share_that_is_no_usable_percentage_is_refused(cli, model, work, share):
    assert "%" in cli.fails(USAGE, "save", model, work / "new", f"--parity={share}")["message"]
    assert not (work / "new").exists()


def test_repair_needs_a_checkpoint(cli, checkpoint, model, work):
    cli.fails(INCOMPLETE, "repair", model)
    cli.fails(IO, "repair", work / "absent")
    cli.fails(IO, "repair", checkpoint, "--from", work / "absent")
    cli.fails(USAGE, "repair", checkpoint, "--from", model)
    assert not (work / "absent").exists()
