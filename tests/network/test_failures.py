"""A full disk at the server, a killed process, and a client that drops off the network."""

import contextlib
import errno
import os
import time

import pytest

import dscheckpoint
from dscheckpoint import _native
from dscheckpoint._options import SaveOptions

from .support import (
    SAVING,
    assert_no_litter,
    load,
    number_of,
    save,
    state_of,
    unplugged,
    wait_until,
    weight_of,
)

MIB = 1 << 20


@contextlib.contextmanager
def filled(folder, leaving_bytes):
    filler = folder / "filler"
    with filler.open("w+b", buffering=0) as file:
        size_bytes = 0
        for step_bytes in (16 * MIB, MIB, 1024):
            with contextlib.suppress(OSError):
                while True:
                    os.posix_fallocate(file.fileno(), size_bytes, step_bytes)
                    size_bytes += step_bytes
        file.truncate(size_bytes - leaving_bytes)
        os.fsync(file.fileno())
    try:
        yield
    finally:
        filler.unlink()
        os.sync()


@pytest.mark.parametrize("free_bytes", [0, MIB])
def test_a_full_disk_fails_a_save_and_keeps_the_old_checkpoint(views, cli, free_bytes):
    save(1, views.a / "ckpt")
    os.sync()
    large = {"weight": weight_of(2, 6 * MIB)}
    with filled(views.server, free_bytes):
        for path in (views.b / "ckpt", views.b / "new"):
            with pytest.raises(dscheckpoint.StorageError, match="Free some space") as failure:
                dscheckpoint.save(large, path, overwrite=True)
            assert failure.value.errno == errno.ENOSPC
        assert not cli.report("doctor", views.b, "--need", "6M")["ok"]
        assert load(views.a / "ckpt") == load(views.b / "ckpt") == 1
        assert_no_litter(views.server / "ckpt")
    save(3, views.b / "ckpt", overwrite=True)
    assert load(views.a / "ckpt") == 3


def stall(start, views, path):
    """Starts a save by two ranks on client a, which write their shards and then wait for a fence
    that never comes."""

    def save_without_fence():
        weight, held = weight_of(2), []
        for rank in range(2):
            group = dscheckpoint.Group(rank=rank, size=2, job="stalled")
            tensor = (str(rank), "U8", (weight.nbytes,), weight.ctypes.data, None, None)
            contents = _native.Contents([tensor], [], "", {}, [])
            options = SaveOptions(overwrite=True).native(group._native)
            saver = _native.BackgroundSaver(0)
            held += saver, saver.save(contents, views.a / path, options, [str(rank)])
        while not held[1].done():
            time.sleep(0.05)
        held[1].wait()

    before = set((views.server / path).glob("*.shard"))
    job = start(save_without_fence, forked=True)
    wait_until(lambda: set((views.server / path).glob("*.shard")) - before or not job.is_running())
    assert job.is_running(), job.result()
    return job


def test_a_running_save_is_spared_and_a_killed_one_is_cleared_away(views, start):
    save(1, views.a / "ckpt")
    job = stall(start, views, "ckpt")
    assert load(views.b / "ckpt") == 1
    assert save(3, views.b / "ckpt", overwrite=True).statistics.warnings == ()
    assert len(list(views.server.glob("ckpt/*.pending"))) == 1

    job.kill()

    def is_cleared_by_a_save():  # the client gives up a dead process's locks in the background
        save(4, views.b / "ckpt", overwrite=True)
        return not any(each.suffix in (".pending", ".meeting") for each in views.server.glob("*/*"))

    wait_until(is_cleared_by_a_save)
    assert load(views.a / "ckpt") == 4
    assert_no_litter(views.server / "ckpt")


def test_a_job_goes_on_while_the_client_of_its_last_launch_is_lost(views, start):
    with dscheckpoint.Manager(views.b / "run", **SAVING) as run:
        run.save(1, state_of(1))
    job = stall(start, views, "run/step-00000002")
    with unplugged("a"), dscheckpoint.Manager(views.b / "run", keep_last=1, **SAVING) as run:
        assert number_of(run.restore_latest()[1]) == 1
        for step in (2, 3):
            run.save(step, state_of(step))
        assert number_of(run.restore_latest()[1]) == 3
    job.kill()
    assert load(views.a / "run/step-00000003") == 3


def test_a_step_goes_although_a_lost_client_has_left_an_nfs_placeholder_in_it(views):
    """An NFS client renames an open file to .nfsXXXX in place of removing it, and removes that name
    at the last close. The placeholder is made at the server, as no client will come back for it."""
    with dscheckpoint.Manager(views.a / "run", keep_last=1, **SAVING) as run:
        run.save(1, state_of(1))
        step = views.server / "run/step-00000001"
        os.link(step / "manifest.json", step / ".nfs000000000000002a00000001")
        run.save(2, state_of(2))
    assert not step.exists()
