"""States that a number determines, so that any process can tell what a checkpoint must hold."""

import os

import numpy

SAVING = {"shard_size": "1M"}  # so that a small state has several shards


def state_of(number, size_bytes=2_500_001):
    """`weight` cannot be compressed, and ends inside a page."""
    weight = numpy.frombuffer(numpy.random.default_rng(number).bytes(size_bytes), numpy.uint8)
    return {"number": number, "weight": weight, "bias": numpy.full(1000, number, numpy.float32)}


def number_of(state):
    """Checks every byte of a loaded state, and says which one it is."""
    expected = state_of(state["number"])
    assert state.keys() == expected.keys()
    for name in ("weight", "bias"):
        assert state[name].dtype == expected[name].dtype
        assert numpy.array_equal(state[name], expected[name]), name
    return state["number"]


def names_below(folder):
    """Without the mark of a run's writer, which even a failed save replaces."""
    return sorted(
        os.path.relpath(os.path.join(parent, name), folder)
        for parent, folders, files in os.walk(folder)
        for name in folders + files
        if not name.startswith(".dscheckpoint-writer-")
    )


def assert_no_litter(cli, checkpoint):
    shards = [shard["name"] for shard in cli.ok("inspect", checkpoint)["shards"]]
    assert names_below(checkpoint) == sorted(["manifest.json", *shards])
