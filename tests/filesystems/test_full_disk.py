"""A disk that is really full gives an error, keeps the last checkpoint, and gets no litter."""

import errno
import itertools
import os

import pytest

import dscheckpoint
from cli.program import IO

from .states import SAVING, assert_no_litter, names_below, number_of, state_of
from .volumes import MIB, kinds_except

LARGE_BYTES = 24 * MIB


def fill(folder, leaving_bytes):
    """Returns the file that takes up the space."""
    filler = folder / "filler"
    with filler.open("w+b", buffering=0) as file:
        size_bytes = 0
        for step_bytes in (16 * MIB, MIB, 4096):
            try:
                while True:
                    os.posix_fallocate(file.fileno(), size_bytes, step_bytes)
                    size_bytes += step_bytes
            except OSError as error:
                assert error.errno == errno.ENOSPC
        file.truncate(size_bytes - leaving_bytes)
        os.fsync(file.fileno())
    return filler


def assert_names_the_cause(kind, code, message):
    assert "/mount/" in message
    if kind.startswith(("sshfs", "rclone")):  # these pass on no error code from the server
        assert code in (errno.EIO, errno.EPERM, errno.ENOSPC), message
    else:
        assert code == errno.ENOSPC, message
        assert "Free some space" in message


# With its cache, rclone accepts and syncs what the server has no room for.
@pytest.mark.parametrize(
    ("kind", "free_bytes"),
    [*itertools.product(kinds_except("rclone"), [0, 4 * MIB]), ("rclone-uncached", 4 * MIB)],
)
def test_a_save_fails_and_keeps_the_old_checkpoint(kind, volume, cli, free_bytes):
    path, folder = volume.root / "ckpt", volume.root / "run"
    dscheckpoint.save(state_of(1), path, **SAVING)
    with dscheckpoint.Manager(folder, keep_last=1, **SAVING) as run:
        run.save(1, state_of(1))
    volume.remount()
    filler = fill(volume.storage, free_bytes)
    before = names_below(volume.root)

    large = state_of(2, LARGE_BYTES)
    with pytest.raises(dscheckpoint.StorageError) as overwriting:
        dscheckpoint.save(large, path, overwrite=True, **SAVING)
    with pytest.raises(dscheckpoint.StorageError) as creating:
        dscheckpoint.save(large, volume.root / "new", **SAVING)
    with dscheckpoint.Manager(folder, keep_last=1, **SAVING) as run:
        with pytest.raises(dscheckpoint.StorageError) as rotating:
            run.save_async(2, large).wait()
        step, state = run.restore_latest()
    assert step == number_of(state) == 1

    volume.remount()
    if kind != "rclone-uncached":  # where a marker can outlast its removal, until the next save
        assert names_below(volume.root) == before
    assert number_of(dscheckpoint.load(path)) == 1

    filler.unlink()
    volume.remount()
    dscheckpoint.save(state_of(3), path, overwrite=True, **SAVING)
    assert number_of(dscheckpoint.load(path)) == 3
    assert_no_litter(cli, path)
    for failure in (overwriting, creating, rotating):
        assert_names_the_cause(kind, failure.value.errno, str(failure.value))


@pytest.mark.parametrize("kind", kinds_except("rclone"))
def test_an_export_fails_and_keeps_the_old_file(kind, volume, cli, tmp_path):
    dscheckpoint.save(state_of(2, LARGE_BYTES), tmp_path / "ckpt")
    old = volume.root / "model.safetensors"
    old.write_bytes(b"the old file")
    volume.remount()
    fill(volume.storage, 4 * MIB)
    before = names_below(volume.root)

    errors = [
        cli.fails(IO, "load", tmp_path / "ckpt", destination, "--overwrite")
        for destination in (old, volume.root / "out")
    ]
    volume.remount()
    assert names_below(volume.root) == before
    assert old.read_bytes() == b"the old file"
    for error in errors:
        assert_names_the_cause(kind, error["os_code"], error["message"])
