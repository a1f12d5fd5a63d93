"""The calls whose cost is not that of large tensors, and those that move data between places."""

import functools
import os
import random
import shutil
import warnings
from statistics import median

import safetensors.torch
import torch

import dscheckpoint
from cli.program import Program

from . import data, peers
from .measure import evict, ratios, remove, show, show_rates, sync, sync_one, take_turns, timed
from .suites import OURS, versus, weights


def values(folder, rounds):
    """A sampler's order and a log."""
    chance = random.Random(0)
    state = {
        "order": chance.sample(range(2_000_000), 2_000_000),
        "log": [{"step": i, "loss": chance.random(), "split": "train"} for i in range(100_000)],
    }

    def contender(path, save, load):
        def contend():
            seconds = timed(lambda: save(state, path))[0]
            evict(path)
            load_seconds, loaded = timed(lambda: load(path))
            if loaded != state:
                raise RuntimeError(f"{path} did not come back as it was saved")
            remove(path)
            return {"save": seconds, "load": load_seconds}

        return contend

    contenders = {
        OURS: contender(folder / "a", dscheckpoint.save, dscheckpoint.load),
        "torch": contender(folder / "a.pt", peers.save_torch, torch.load),
    }
    times = take_turns(contenders, rounds)
    print("\n## Two million integers and 100,000 small dictionaries")
    for measure in ("save", "load"):
        show(f"seconds of a {measure}", times[OURS, measure])
        versus(times, measure, "torch", 1)


def tiny(folder, rounds):
    """Durable saves of 1 MB, each round the median of 50."""
    state = data.like_weights(32 * [(128, 128)])

    def with_one_sync(state, path):
        safetensors.torch.save_file(state, path)
        with path.open("rb") as file:
            os.fsync(file.fileno())

    content = bytes(data.size_of(state) * 2 // 3)  # as the codec leaves it

    def only_the_commit(_, path):
        """The writes and syncs of a save, with no other work."""

        def write(name, content):
            with (path / name).open("wb", buffering=0) as file:
                file.write(content)
                os.fsync(file.fileno())

        path.mkdir()
        write("shard", content)
        sync_one(path)
        write("pending", content[:4000])
        (path / "pending").rename(path / "manifest.json")
        for each in (path, *path.parents):
            sync_one(each)

    def contender(save):
        def contend():
            (folder / "saves").mkdir()
            start = functools.partial(save, state)
            seconds = [
                timed(lambda i=i: start(folder / "saves" / str(i)), collect=False)[0]
                for i in range(50)
            ]
            remove(folder / "saves")
            return {"save": median(seconds)}

        return contend

    contenders = {
        OURS: contender(dscheckpoint.save),
        "safetensors and one sync": contender(with_one_sync),
        "only the commit": contender(only_the_commit),
    }
    times = take_turns(contenders, rounds)
    print("\n## A durable save of 1 MB")
    for name in contenders:
        show(f"milliseconds: {name}", [1e3 * each for each in times[name, "save"]])
    versus(times, "save", "safetensors and one sync", 0.6)
    versus(times, "save", "safetensors and one sync", None, "only the commit")


def moves(folder, rounds):
    """Each reads a cold source, and ends with a durable result."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    warnings.filterwarnings("ignore", message="torch.distributed is disabled")
    state, program = weights(), Program(os.environ["DSCHECKPOINT_CLI"])
    ours, plain, sharded = folder / "ours", folder / "model.safetensors", folder / "dcp"
    dscheckpoint.save(state, ours)
    peers.save_safetensors(state, plain)
    dcp.save(state, checkpoint_id=sharded)

    def moving(source, move, name="out.safetensors", syncs=True):
        def contend():
            os.sync()
            evict(source)
            result = folder / name

            def work():
                move(source, result)
                if not syncs:
                    sync(result)

            seconds = timed(work, 2 * data.size_of(state))[0]
            remove(result)
            return {"move": seconds}

        return contend

    def command(name):
        return lambda source, result: program.ok(name, source, result)

    contenders = {
        "DCP to safetensors": moving(sharded, command("convert")),
        "dcp_to_torch_save": moving(sharded, dcp_to_torch_save, "out.pt", False),
        "export to safetensors": moving(ours, command("load")),
        "save of safetensors": moving(plain, command("save"), "out"),
        "copy": moving(ours, dscheckpoint.copy, "out"),
        "cp of safetensors": moving(plain, shutil.copyfile, syncs=False),
    }
    times = take_turns(contenders, rounds)
    show_rates("Moving the weights", times, data.size_of(state))
    versus(times, "move", "dcp_to_torch_save", 2, "DCP to safetensors")
    for name in ("export to safetensors", "save of safetensors", "copy"):
        show(f"{name} / cp", ratios(times, (name, "move"), ("cp of safetensors", "move")))


SUITES = {"values": values, "tiny": tiny, "moves": moves}
