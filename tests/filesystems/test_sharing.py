"""Two processes on one file system. On sshfs each has a client of its own, as two machines do."""

import contextlib

import pytest

import dscheckpoint

from . import jobs
from .states import SAVING, assert_no_litter, number_of, state_of
from .volumes import TIMEOUT_SECONDS, kinds_except


def finish(ranks):
    errors = [rank.communicate(timeout=TIMEOUT_SECONDS)[1] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0], "\n".join(errors)


@pytest.mark.parametrize("kind", kinds_except("sshfs-cached"))
def test_two_ranks_save_replace_rotate_and_resume(volume, cli, start):
    roots = [volume.root, volume.other_root]
    finish([start(jobs.train_as_rank, root, rank) for rank, root in enumerate(roots)])

    volume.remount()
    assert number_of(dscheckpoint.load(volume.root / "ckpt")) == 2
    assert_no_litter(cli, volume.root / "ckpt")
    (step,) = (volume.root / "run").glob("step-*")
    assert number_of(dscheckpoint.load(step)) == 3


@pytest.mark.parametrize("kind", ["sshfs-cached"])
def test_ranks_that_see_each_others_files_late_still_commit(volume, start):
    volume.options = ["dcache_timeout=2"]  # with the default of 20, this save takes up to a minute
    volume.remount()
    paths = [volume.root / "ckpt", volume.other_root / "ckpt"]
    finish([start(jobs.save_as_rank, path, rank) for rank, path in enumerate(paths)])
    volume.remount()
    assert number_of(dscheckpoint.load(paths[0])) == 1


@pytest.mark.parametrize("kind", ["sshfs-cached"])
def test_a_timeout_names_directory_caching(volume):
    """A rank that its cache keeps in the save before looks to the others like an absent one."""
    group = dscheckpoint.Group(rank=0, size=2, job="test", timeout=1)
    with pytest.raises(dscheckpoint.IncompleteError, match="directory caching"):
        dscheckpoint.save(jobs.share_of(1, 0), volume.root / "ckpt", group=group)


def test_a_reader_beside_a_writer_gets_a_whole_state_or_incomplete(volume, start):
    dscheckpoint.save(state_of(0), volume.root / "ckpt", **SAVING)
    path = volume.other_root / "ckpt"
    assert number_of(dscheckpoint.load(path)) == 0

    writer = start(jobs.overwrite, volume.root / "ckpt", 1, 20)
    while writer.poll() is None:
        with contextlib.suppress(dscheckpoint.IncompleteError):
            number_of(dscheckpoint.load(path))
    assert writer.returncode == 0, writer.stderr.read()
    volume.remount()
    assert number_of(dscheckpoint.load(path)) == 20


@pytest.mark.parametrize("kind", ["sshfs", "sshfs-cached"])
def test_an_open_reader_says_that_another_client_replaced_the_checkpoint(volume):
    dscheckpoint.save(state_of(1), volume.root / "ckpt", **SAVING)
    reader = dscheckpoint.Reader(volume.other_root / "ckpt")
    dscheckpoint.save(state_of(2), volume.root / "ckpt", overwrite=True, **SAVING)
    with pytest.raises(dscheckpoint.IncompleteError):
        reader.load()
