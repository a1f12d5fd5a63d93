"""What the tests run in processes of their own: python -m filesystems.jobs JOB ARGUMENT..."""

import itertools
import subprocess
import sys
from pathlib import Path

import numpy

import dscheckpoint

from .states import SAVING, number_of, state_of


def start(job, *arguments):
    command = [sys.executable, "-m", __name__, job.__name__, *map(str, arguments)]
    pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen(command, cwd=Path(__file__).parent.parent, text=True, **pipes)


def share_of(number, rank):
    """The state of one of two ranks, each of which holds half of the weight."""
    state = state_of(number)
    weight = state["weight"]
    halves = numpy.array_split(weight, 2)
    piece = ((rank * len(halves[0]),), halves[rank])
    return state | {"weight": dscheckpoint.Sharded(weight.shape, [piece])}


def save_as_rank(path, rank):
    group = dscheckpoint.Group(rank=int(rank), size=2, job="test", timeout=60)
    dscheckpoint.save(share_of(1, group.rank), path, group=group, **SAVING)


def train_as_rank(root, rank):
    """Saves and replaces a checkpoint, then saves three steps and resumes from the last."""
    rank = int(rank)
    group = dscheckpoint.Group(rank=rank, size=2, job="test", timeout=60)
    for number in (1, 2):
        state = share_of(number, rank)
        dscheckpoint.save(state, Path(root, "ckpt"), overwrite=True, group=group, **SAVING)
    with dscheckpoint.Manager(Path(root, "run"), keep_last=1, group=group, **SAVING) as run:
        for step in (1, 2, 3):
            run.save(step, share_of(step, rank))
        step, state = run.restore_latest()
    assert number_of(state) == step == 3


def overwrite(path, first, last=None):
    """Replaces a checkpoint again and again, and prints each number whose save has returned."""
    for number in range(int(first), int(last) + 1) if last else itertools.count(int(first)):
        dscheckpoint.save(state_of(number), path, overwrite=True, **SAVING)
        print(number, flush=True)


def rotate(path, first):
    """The same with the steps of a Manager that keeps only one."""
    with dscheckpoint.Manager(path, keep_last=1, **SAVING) as run:
        for step in itertools.count(int(first)):
            run.save(step, state_of(step))
            print(step, flush=True)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
