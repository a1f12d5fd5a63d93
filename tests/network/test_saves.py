"""One checkpoint, which two clients save and load."""

import contextlib
import os
from pathlib import Path

import pytest

import dscheckpoint

from .support import PROTOCOL, SAVING, assert_no_litter, forking, load, save, state_of


def test_a_client_loads_a_checkpoint_that_it_has_just_found_missing(views):
    (views.a / "empty").mkdir()
    for name in ("empty", "absent", "deep/below/absent"):
        with pytest.raises(dscheckpoint.Error):
            load(views.b / name)
        assert save(1, views.a / name, verify=True).statistics.warnings == ()
        assert load(views.b / name) == 1


def test_each_client_loads_at_once_what_the_other_has_saved_over_its_own(views):
    clients = [views.a / "ckpt", views.b / "ckpt"]
    for number in range(6):
        writer, reader = clients[number // 2 % 2], clients[1 - number // 2 % 2]
        assert save(number, writer, overwrite=True).statistics.warnings == ()
        assert load(reader) == load(writer) == number
    assert_no_litter(views.server / "ckpt")


@pytest.mark.skipif(PROTOCOL != "smb", reason="only SMB delays a close")
def test_no_client_keeps_a_closed_shard_open(views):
    save(1, views.a / "ckpt")
    assert load(views.b / "ckpt") == 1
    shards = {each.name for each in (views.server / "ckpt").glob("*.shard")}
    assert shards and shards.isdisjoint(Path("/proc/fs/cifs/open_files").read_text().split())


def test_a_save_does_not_replace_a_checkpoint_that_its_client_has_not_seen(views):
    (views.b / "ckpt").mkdir()
    assert not (views.b / "ckpt/manifest.json").exists()
    save(1, views.a / "ckpt")
    with pytest.raises(dscheckpoint.ExistsError):
        save(2, views.b / "ckpt")
    assert load(views.b / "ckpt") == 1


def race(start, views, rounds, **options):
    """Both clients save to each path at once. Returns the winners' numbers for each path."""
    barrier = forking.Barrier(2)

    def run(number, folder):
        wins = []
        for name in map(str, range(rounds)):
            barrier.wait()
            with contextlib.suppress(dscheckpoint.ExistsError):
                save(number, folder / name, **options)
                wins.append(name)
        return wins

    def run_or_release(*arguments):
        try:
            return run(*arguments)
        except dscheckpoint.Error:
            barrier.abort()
            raise

    jobs = [start(run_or_release, *each) for each in enumerate([views.a, views.b])]
    wins = [job.result() for job in jobs]
    return {name: [n for n in (0, 1) if name in wins[n]] for name in map(str, range(rounds))}


def test_exactly_one_of_two_first_saves_succeeds(views, start):
    for name, winners in race(start, views, 12).items():
        assert winners == [load(views.a / name)] == [load(views.b / name)]
        assert_no_litter(views.server / name)


def test_two_overwrites_both_succeed_and_leave_one_whole_state(views, start):
    for name in range(4):
        save(9, views.a / str(name))
    for name, winners in race(start, views, 4, overwrite=True).items():
        assert winners == [0, 1]
        assert load(views.a / name) == load(views.b / name) == load(views.server / name) != 9
        save(2, views.b / name, overwrite=True)
        assert_no_litter(views.server / name)


@pytest.mark.parametrize("reader", ["a", "b"])
def test_a_reader_beside_a_writer_gets_a_whole_state_or_incomplete(views, start, reader):
    save(0, views.a / "ckpt")
    path = getattr(views, reader) / "ckpt"

    def overwrite():
        for number in range(1, 9):
            save(number, views.a / "ckpt", overwrite=True)

    writer, numbers = start(overwrite), []
    while writer.is_running():
        with contextlib.suppress(dscheckpoint.IncompleteError):
            numbers.append(load(path))
    writer.result()
    assert numbers == sorted(numbers)
    assert load(path) == 8


@pytest.mark.parametrize("holder", ["a", "b"])
def test_an_overwrite_works_while_a_program_holds_the_manifest_open(views, holder):
    save(1, views.a / "ckpt")
    with (getattr(views, holder) / "ckpt/manifest.json").open("rb"):
        for number in (2, 3):
            save(number, views.a / "ckpt", overwrite=True)
    assert load(views.a / "ckpt") == load(views.b / "ckpt") == 3
    assert_no_litter(views.server / "ckpt")


@pytest.mark.skipif(PROTOCOL != "smb", reason="only SMB replaces a file in two steps")
def test_the_old_checkpoint_loads_after_a_kill_between_the_two_renames(views):
    save(1, views.a / "ckpt")
    (views.a / "ckpt/manifest.json").rename(views.a / "ckpt/manifest.json.dscheckpoint-replaced")
    assert load(views.b / "ckpt") == 1
    save(2, views.b / "ckpt", overwrite=True)
    assert load(views.a / "ckpt") == 2
    assert_no_litter(views.server / "ckpt")


def test_an_open_reader_says_that_the_other_client_replaced_the_checkpoint(views):
    save(1, views.a / "ckpt")
    reader = dscheckpoint.Reader(views.b / "ckpt")
    save(2, views.a / "ckpt", overwrite=True)
    with pytest.raises(dscheckpoint.IncompleteError):
        reader.load()


def test_an_incremental_save_shares_the_shards_of_the_other_clients(views):
    save(1, views.a / "base")
    assert save(1, views.b / "next", base=views.b / "base").reused_bytes > 0
    save(2, views.a / "base", overwrite=True)
    assert load(views.a / "next") == 1


def test_an_incremental_save_works_while_its_client_reads_the_base(views):
    save(1, views.a / "base")
    with max((views.a / "base").glob("*.shard"), key=os.path.getsize).open("rb"):
        save(1, views.a / "next", base=views.a / "base")
    assert load(views.b / "next") == load(views.b / "base") == 1
    assert_no_litter(views.server / "next")


def test_sealed_files_and_exports_are_replaced_from_either_client(views, cli, tmp_path):
    for number, (writer, reader) in enumerate([(views.a, views.b), (views.b, views.a)]):
        content = os.urandom(5000 + number)
        (tmp_path / "notes").write_bytes(content)
        save(number, writer / "ckpt", overwrite=True, sealed={"sub/notes": tmp_path / "notes"})
        cli.ok("verify", reader / "ckpt")
        assert (views.server / "ckpt/sub/notes").read_bytes() == content
        cli.ok("load", reader / "ckpt", reader / "out", "--overwrite")
        assert (views.server / "out/sub/notes").read_bytes() == content


def test_real_damage_is_reported_and_repaired(views, cli):
    dscheckpoint.save(state_of(1), views.a / "ckpt", parity=0.2, **SAVING)
    shard = max((views.server / "ckpt").glob("*.shard"), key=os.path.getsize)
    with (views.a / "ckpt" / shard.name).open("r+b") as file:
        file.seek(5000)
        file.write(b"damage")
    with pytest.raises(dscheckpoint.DamagedError):
        load(views.b / "ckpt")
    cli.ok("repair", views.b / "ckpt")
    assert load(views.a / "ckpt") == 1

    (views.a / "ckpt" / shard.name).unlink()
    with pytest.raises(dscheckpoint.DamagedError, match="missing"):
        load(views.b / "ckpt")


def test_doctor_reports_the_fallbacks_that_a_save_takes(views, cli):
    findings = cli.ok("doctor", views.a)["checks"]
    lacking = {each["check"] for each in findings if each["status"] != "ok"}
    expected = {
        "nfs3": {"preallocation"},
        "nfs4.2": set(),
        "smb": {"direct I/O", "alignment", "rename"},  # the rename cannot be synced
    }
    assert lacking == expected[PROTOCOL]
    taken = dscheckpoint.save(state_of(1), views.a / "ckpt").statistics.fallbacks
    assert set(taken) == {each["detail"] for each in findings if each["status"] != "ok"}
    assert os.listdir(views.server) == ["ckpt"]
