"""A short or failed WriteFile raises, and what was saved before stays."""

import contextlib
import errno
import os

import numpy as np
import pytest

import dscheckpoint
from dscheckpoint.aio import aio_handle

from .support import MIB, noise, run_script

ERROR_DISK_FULL = 112


@contextlib.contextmanager
def raises_disk_full():
    with pytest.raises(dscheckpoint.StorageError) as caught:
        yield
    error = caught.value
    assert error.operation == "WriteFile"
    assert (error.errno, error.winerror) == (errno.ENOSPC, ERROR_DISK_FULL)


def save_in_background(*arguments, **options):
    dscheckpoint.save_async(*arguments, **options).wait()


@pytest.mark.parametrize("backend", ["iocp", "threads"])
@pytest.mark.parametrize("save", [dscheckpoint.save, save_in_background])
def test_a_save_raises_and_keeps_the_previous_checkpoint(disk, save, backend):
    path, io = disk / "ckpt", dscheckpoint.IoOptions(backend=backend)
    save({"w": noise(MIB)}, path, io=io)
    before = sorted(os.listdir(path))
    with raises_disk_full():
        save({"w": noise(8 * MIB, 1)}, path, overwrite=True, io=io)
    assert sorted(os.listdir(path)) == before
    assert np.array_equal(dscheckpoint.load(path)["w"], noise(MIB))


def test_a_manager_raises_and_resumes_from_the_step_before(disk):
    with dscheckpoint.Manager(disk / "run", keep_last=1) as run:
        run.save(1, {"w": noise(MIB)})
        with raises_disk_full():
            run.save_async(2, {"w": noise(8 * MIB, 1)})
            run.wait()
        np.testing.assert_equal(run.restore_latest(), (1, {"w": noise(MIB)}))


def test_the_aio_handle_raises_after_a_short_write(disk):
    handle = aio_handle(block_size=8 * MIB)  # one WriteFile, of which about half fits
    handle.async_pwrite(noise(8 * MIB), disk / "file")
    with raises_disk_full():
        handle.wait()
    assert handle.statistics().short_transfers > 0


def test_the_aio_handle_raises_after_a_write_of_which_nothing_fits(disk):
    with raises_disk_full():
        aio_handle().sync_pwrite(noise(8 * MIB), disk / "filler")
    with raises_disk_full():
        aio_handle().sync_pwrite(noise(4096), disk / "file")


def test_a_failed_save_that_nobody_waited_for_fails_the_process(disk):
    source = "dscheckpoint.save_async({'w': np.random.rand(1 << 21)}, sys.argv[1])"
    result = run_script(source, disk / "ckpt")
    assert result.returncode == 1
    assert "WriteFile" in result.stderr
