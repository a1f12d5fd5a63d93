"""Rank 0's share of a save by thousands of simulated ranks, and one rank's load of the result.

simulate_ranks.cpp says what each rank holds, and support/simulated_ranks.hpp how they take turns.
"""

import functools
import json
import os
import pickle
import subprocess
from pathlib import Path

import numpy as np
import torch

import dscheckpoint

from .measure import ratios, reading, remove, show, take_turns, timed

WIDTHS = {f"layers.{index}.weight": 1 + index % 64 for index in range(1000)}
LISTED, INDEXED, COMPARED, LARGEST = 64, 128, 1024, 16_384


def simulate(folder, size):
    """Returns the figures of a job's first save, and of one that repeats its layout."""
    program = Path(os.environ["DSCHECKPOINT_CLI"]).with_name("simulate_ranks")
    remove(folder)
    lines = subprocess.check_output([program, folder, str(size)], text=True).splitlines()
    return [json.loads(line) for line in lines]


def loading_own_pieces(path, size):
    rank = size - 3
    rows = {name: np.zeros((1, width), np.uint8) for name, width in WIDTHS.items()}
    targets = {
        name: dscheckpoint.Sharded((size, row.size), [((rank, 0), row)])
        for name, row in rows.items()
    }

    def is_right(_):
        found = all(row[0, -1] == (rank + row.size - 1) % 256 for row in rows.values())
        for row in rows.values():
            row[...] = ~row
        return found

    return reading(path, lambda each: dscheckpoint.load(each, into=targets), is_right)


def cached_dcp_save(folder, size):
    """What DCP's rank 0 does for a save whose plans are cached: it confirms the plan, unpickles the
    ranks' results and writes the metadata. Its collectives and its own data are left out."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import filesystem, metadata, planner, storage

    properties = metadata.TensorProperties(torch.uint8)

    def item(rank, name, width):
        start = torch.Size((rank, 0))
        chunk = metadata.ChunkStorageMetadata(start, torch.Size((1, width)))
        data = planner.TensorWriteData(chunk, properties, torch.Size((size, width)))
        index = metadata.MetadataIndex(name, start)
        return planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=data)

    def results_of(rank, plan):
        place = functools.partial(filesystem._StorageInfo, f"__{rank}_0.distcp")
        return pickle.dumps(
            [
                storage.WriteResult(one.index, 64, place(64 * i, 64))
                for i, one in enumerate(plan.items)
            ]
        )

    leader = dcp.DefaultSavePlanner(flatten_state_dict=False, enable_plan_caching=True)
    leader.set_up_planner({}, is_coordinator=True)
    plans = [dcp.SavePlan([item(rank, *each) for each in WIDTHS.items()]) for rank in range(size)]
    sent = [results_of(*each) for each in enumerate(leader.create_global_plan(plans)[0])]
    folder.mkdir()
    writer = dcp.FileSystemWriter(folder)
    writer.set_up_storage_writer(True)

    def save():
        _, described = leader.create_global_plan([dcp.SavePlan([], usable=False)] * size)
        writer.finish(described, [pickle.loads(each) for each in sent])

    return lambda: {"save": timed(save)[0]}


def many_ranks(folder, rounds):
    print(f"\n## Simulated ranks, each with a piece of {len(WIDTHS):,} tensors")
    loads = {}
    for size in (LISTED, INDEXED, COMPARED, LARGEST):
        first, second = simulate(folder / str(size), size)
        path = folder / str(size) / "second"
        for label, found in (("first", first), ("repeated", second)):
            show(f"{size:,} ranks, {label} save: rank 0's seconds", [found["seconds"]], at_most=5)
            show("  kB of messages from each rank", [found["note_bytes"] / size / 1e3])
        show("  peak MiB of the whole simulation", [second["peak_kib"] / 1024], at_most=1024)
        show("  kB of manifest", [(path / "manifest.json").stat().st_size / 1e3])
        loads[size] = loading_own_pieces(path, size)
    times = take_turns(loads, 3 * rounds)
    for size in loads:
        show(f"{size:,} ranks: seconds to open and load one rank's pieces", times[size, "load"])
    for size, most in ((LISTED, 2), (INDEXED, None)):
        growth = ratios(times, (size, "load"), (LARGEST, "load"))
        show(f"that time at {LARGEST:,} ranks / at {size}", growth, at_most=most)

    def ours():
        return {"save": simulate(folder / "again", COMPARED)[1]["seconds"]}

    times = take_turns({"ours": ours, "DCP": cached_dcp_save(folder / "dcp", COMPARED)}, rounds)
    show(f"{COMPARED:,} ranks: seconds of DCP's rank 0", times["DCP", "save"])
    show("a repeated save / DCP's, cached", ratios(times, ("ours", "save"), ("DCP", "save")), 10)


SUITES = {"many_ranks": many_ranks}
