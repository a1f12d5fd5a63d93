"""A real crash: the file system stops at once, without writing its cached data or its log."""

import fcntl
import os
import random
import struct
import time

import pytest

import dscheckpoint

from . import jobs
from .states import SAVING, assert_no_litter, number_of, state_of
from .volumes import TIMEOUT_SECONDS

pytestmark = pytest.mark.parametrize("kind", ["ext4", "xfs"])

FS_IOC_SHUTDOWN, NO_LOG_FLUSH = 0x8004587D, 2
CRASH_COUNT = 12


def crash(volume):
    descriptor = os.open(volume.root, os.O_RDONLY)
    try:
        # On a folder that is no mount point, this would stop the machine's own file system.
        assert os.fstat(descriptor).st_dev != volume.scratch.stat().st_dev
        fcntl.ioctl(descriptor, FS_IOC_SHUTDOWN, struct.pack("I", NO_LOG_FLUSH))
    finally:
        os.close(descriptor)


def crash_during(volume, writer, generator):
    """Returns the last number that the writer reported as saved, before the crash or after it."""
    saved = writer.stdout.readline()
    assert saved, writer.stderr.read()
    started = time.monotonic()
    saved += writer.stdout.readline()
    # Any moment of a save is as likely as any other, on a machine of any speed.
    time.sleep(generator.random() * (time.monotonic() - started))
    crash(volume)
    writer.wait(TIMEOUT_SECONDS)
    assert "StorageError" in writer.stderr.read()
    volume.remount()
    return int((saved + writer.stdout.read()).split()[-1])


def test_a_save_that_returned_survives_and_a_plain_write_does_not(volume):
    path, unsynced = volume.root / "new" / "folders" / "ckpt", volume.root / "unsynced"
    for number in (1, 2, 3):
        dscheckpoint.save(state_of(number), path, overwrite=number > 1, **SAVING)
        unsynced.write_bytes(bytes([number]) * 100_000)
        crash(volume)
        volume.remount()
        assert number_of(dscheckpoint.load(path)) == number
        assert not unsynced.exists() or bytes([number]) not in unsynced.read_bytes()
        unsynced.unlink(missing_ok=True)


def test_an_export_that_returned_survives(volume, cli, tmp_path):
    state = state_of(1)
    dscheckpoint.save({"weight": state["weight"]}, tmp_path / "ckpt")
    for destination in ("model.safetensors", "new/folder"):
        cli.ok("load", tmp_path / "ckpt", volume.root / destination)
        crash(volume)
        volume.remount()
    for name in ("model.safetensors", "new/folder/model.safetensors"):
        assert (volume.root / name).read_bytes().endswith(state["weight"].tobytes())


def test_a_crash_during_an_overwrite_leaves_the_old_or_the_new_checkpoint(volume, cli, start):
    path, generator, found = volume.root / "ckpt", random.Random(1), 0
    for _ in range(CRASH_COUNT):
        saved = crash_during(volume, start(jobs.overwrite, path, found + 1), generator)
        found = number_of(dscheckpoint.load(path))
        assert found in (saved, saved + 1)
    dscheckpoint.save(state_of(0), path, overwrite=True, **SAVING)
    assert_no_litter(cli, path)


@pytest.mark.filterwarnings("ignore::dscheckpoint.CheckpointWarning")  # of the unfinished step
def test_a_crash_during_a_rotation_loses_no_saved_step(volume, start):
    folder, generator, step = volume.root / "run", random.Random(2), 0
    for _ in range(CRASH_COUNT):
        saved = crash_during(volume, start(jobs.rotate, folder, step + 1), generator)
        with dscheckpoint.Manager(folder, keep_last=1) as run:
            step, state = run.restore_latest()
        assert step == number_of(state)
        assert step in (saved, saved + 1)
    with dscheckpoint.Manager(folder, keep_last=1) as run:
        run.save(step + 2, state_of(0))
    assert [path.name for path in folder.glob("step-*")] == [f"step-{step + 2:08}"]
