"""Saves that share a name: the stand-in, the Lightning plugin and DeepSpeed's `latest`."""

import multiprocessing
import os
import signal
import stat
from pathlib import Path
from unittest import mock

import pytest
import torch

import dscheckpoint
from dscheckpoint import _native
from dscheckpoint._adapters import publish

from ..support import CRAWL, MIB, exit_code, matches, names_in, noise, started, wait_until


@pytest.fixture(params=["stand-in", "lightning"])
def save(request):
    if request.param == "stand-in":
        return dscheckpoint.torch.save
    from dscheckpoint.lightning import CheckpointIO

    return lambda state, path, **options: CheckpointIO().save_checkpoint(state, path, options)


def at_once(function, count=4):
    """Runs function(index, meet) in processes. `meet` returns when all of them have called it."""
    barrier = multiprocessing.get_context("fork").Barrier(count)
    processes = [started(function, index, lambda: barrier.wait(60)) for index in range(count)]
    assert [exit_code(each) for each in processes] == [0] * count


@pytest.mark.parametrize("old", ["nothing", "file", "file without exchange", "checkpoint"])
def test_four_processes_save_to_one_path_and_it_holds_one_whole_state(save, old):
    paths = [f"{turn}/last.pt" for turn in range(4)]
    for path in paths if old != "nothing" else ():
        Path(path).parent.mkdir()
        (save if old == "checkpoint" else torch.save)({"index": -1}, path)

    def job(index, meet):
        if old == "file without exchange":
            _native.exchange_durably = lambda *_: False
        for path in paths:
            meet()
            save({"index": index, "w": torch.full((50_000,), index)}, path)

    at_once(job)
    for path in paths:
        state = dscheckpoint.load(path)
        assert state["index"] >= 0 and state["w"].unique().tolist() == [state["index"]]
        assert names_in(Path(path).parent) == ["last.pt"]


def test_four_processes_replace_one_small_file():
    def job(index, meet):
        for _ in range(10):
            meet()
            publish.publish_file(Path("latest"), lambda draft: draft.write_text(str(index) * 9))

    at_once(job)
    assert names_in(".") == ["latest"]
    assert Path("latest").read_text() in [str(index) * 9 for index in range(4)]


def test_a_save_clears_a_killed_saves_draft_and_leaves_a_running_one(save):
    def drafts():
        return {path.parent for path in matches(".*/*.shard")}

    def slow_save(path):
        save({"w": noise(16 * MIB)}, path, io=CRAWL, compress="none")

    running = started(slow_save, "last.pt")
    try:
        wait_until(drafts)
        os.kill(running.pid, signal.SIGSTOP)
        live = drafts()
        killed = started(slow_save, "other.pt")
        wait_until(lambda: drafts() - live)
        killed.kill()
        assert exit_code(killed) == -signal.SIGKILL
        save({"w": 1}, "last.pt")
        assert drafts() == live
    finally:
        os.kill(running.pid, signal.SIGCONT)
    assert exit_code(running) == 0
    assert names_in(".") == ["last.pt"]
    assert dscheckpoint.load("last.pt")["w"].size == 16 * MIB


def test_a_folder_that_appears_during_a_save_keeps_its_files(save):
    native_save = _native.save

    def save_beside_a_hook(*arguments):
        Path("last.pt").mkdir()
        Path("last.pt/notes.txt").write_text("mine")
        return native_save(*arguments)

    with mock.patch.object(_native, "save", save_beside_a_hook):
        save({"step": 1}, "last.pt")
    assert dscheckpoint.load("last.pt") == {"step": 1}
    assert Path("last.pt/notes.txt").read_text() == "mine" and names_in(".") == ["last.pt"]


def test_a_failed_first_save_leaves_no_folder(save):
    with pytest.raises(dscheckpoint.UsageError):
        save({"odd": object()}, "new/last.pt")
    assert names_in(".") == []


def shared_bits(root="."):
    """The permissions that others than the owner have on anything that is not empty."""
    found = [path.stat() for path in Path(root).rglob("*")]
    return {stat.S_IMODE(each.st_mode) & 0o077 for each in found if each.st_size}


@pytest.fixture
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def test_a_save_over_a_private_file_is_never_readable_by_others(save, usual_umask):
    torch.save(0, "last.pt")
    os.chmod("last.pt", 0o600)
    process = started(lambda: save(noise(16 * MIB), "last.pt", io=CRAWL, compress="none"))
    try:
        wait_until(lambda: matches(".*/*.shard"))
        os.kill(process.pid, signal.SIGSTOP)
        assert shared_bits() == {0}
    finally:
        os.kill(process.pid, signal.SIGCONT)
    assert exit_code(process) == 0
    assert shared_bits() == {0}
    save(noise(MIB), "last.pt")
    assert shared_bits() == {0}


def test_a_save_over_a_public_file_stays_public(save, usual_umask):
    torch.save(0, "last.pt")
    save(noise(MIB), "last.pt")
    assert shared_bits() == {0o044, 0o055}


def test_a_small_file_stays_private(usual_umask):
    Path("latest").touch(0o600)
    publish.publish_file(Path("latest"), lambda draft: draft.write_text("tag"))
    assert shared_bits() == {0}
