"""Benchmarks of saves by many ranks."""

import multiprocessing
import os
import resource
import secrets
import time
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

import numpy as np
import torch

import dscheckpoint
from dscheckpoint import _native, _options

from . import data
from .measure import evict, ratios, remove, show, show_rates, take_turns, timed

RANKS = 2
TENSORS = 1000
PIECE_BYTES = 64


def _contend_on_rank(rank, folder, rounds, results):
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    from dscheckpoint import dcp as adapter

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    mesh, group = init_device_mesh("cpu", (RANKS,)), dscheckpoint.Group()
    state = {
        name: distribute_tensor(whole, mesh, [Shard(0)], src_data_rank=None).clone()
        for name, whole in data.training_state().items()
    }
    targets = {name: torch.empty_like(tensor) for name, tensor in state.items()}
    path = folder / "ckpt"

    def together(work, first=None):
        """From when all ranks start until the last is done."""
        if rank == 0 and first:
            first(path)
        dist.barrier()
        return timed(lambda: (work(), dist.barrier()))[0]

    def contender(save, load):
        def contend():
            for target in targets.values():
                target.to_local().zero_()
            times = {"save": together(save, remove), "load": together(load, evict)}
            if not all(torch.equal(state[k].to_local(), targets[k].to_local()) for k in state):
                raise RuntimeError(f"{path} did not come back as it was saved")
            dist.barrier()
            return times

        return contend

    def ours(compress):
        return contender(
            lambda: dscheckpoint.save(state, path, compress=compress, group=group),
            lambda: dscheckpoint.load(path, into=targets),
        )

    theirs = contender(  # it syncs its files itself
        lambda: dcp.save(state, storage_writer=dcp.FileSystemWriter(path, thread_count=2)),
        lambda: dcp.load(targets, checkpoint_id=path),
    )
    adapted = contender(
        lambda: dcp.save(
            state, storage_writer=adapter.StorageWriter(path), planner=adapter.SavePlanner()
        ),
        lambda: dcp.load(
            targets, storage_reader=adapter.StorageReader(path), planner=adapter.LoadPlanner()
        ),
    )
    contenders = {"auto": ours("auto"), "none": ours("none"), "dcp adapter": adapted}
    times = take_turns(contenders | {"torch DCP": theirs}, rounds)
    if rank == 0:
        results.put((times, data.size_of(state)))
    dist.destroy_process_group()


def ranks(folder, rounds):
    """Two gloo ranks with row-sharded DTensors, against DCP's FileSystemWriter."""
    data.training_state()  # makes its cache, so that the ranks do not both try
    results = multiprocessing.get_context("spawn").SimpleQueue()
    torch.multiprocessing.spawn(_contend_on_rank, (folder, rounds, results), nprocs=RANKS)
    times, size_bytes = results.get()
    show_rates("Two ranks: bf16 weights and fp32 Adam state", times, size_bytes)
    for measure in ("save", "load"):
        for ours in ("auto", "none", "dcp adapter"):
            values = ratios(times, (ours, measure), ("torch DCP", measure))
            show(f"{measure}: {ours} / torch DCP", values, at_least=1)


def _simulate(path, size):
    """Threads stand for ranks. They call the extension directly, as they would else spend their
    time queueing for the GIL. Rank 0 is held at its fence until all others have reported."""
    job = secrets.token_hex(8)
    piece = np.ones(PIECE_BYTES, np.uint8)
    names = [f"layers.{index}.weight" for index in range(TENSORS)]
    io = dscheckpoint.IoOptions(backend="threads", threads=1, queue_depth=1)

    def arguments(rank):
        box = (rank, 0), (1, PIECE_BYTES)
        address = piece.ctypes.data
        tensors = [(name, "U8", (size, PIECE_BYTES), address, box, None) for name in names]
        group = dscheckpoint.Group(rank=rank, size=size, job=job)._native
        options = _options.SaveOptions(compress="none", io=io).native(group)
        return _native.Contents(tensors, [], "", {}, []), path, options

    saver = _native.BackgroundSaver(0)
    leader = saver.save(*arguments(0), names)
    with ThreadPoolExecutor(size) as pool:
        others = [pool.submit(_native.save, *arguments(rank)) for rank in range(1, size)]
        while len(list(path.glob("*.meeting/ranks/*.part"))) < size - 1:
            if wait(others, 0.2, FIRST_EXCEPTION).done:
                break  # one has failed, and the leader raises why
        start = time.perf_counter()
        leader.fence()
        while not (path / "manifest.json").exists() and not leader.done():
            time.sleep(0.002)
        commit = time.perf_counter() - start
        leader.wait()
        for other in others:
            other.result()
    opening, reader = timed(lambda: dscheckpoint.Reader(path))
    if not reader.load(only=names[-1], framework="numpy")[names[-1]].all():
        raise RuntimeError(f"{path} did not come back as it was saved")
    remove(path)
    return {"commit": commit, "open": opening}


def many_ranks(folder, rounds):
    """Rank 0's time from the last report to the commit, and a reader's time to open the result."""
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    sizes = few, many = 128, 1024
    times = take_turns({n: lambda n=n: _simulate(folder / "ckpt", n) for n in sizes}, rounds)
    print(f"\n## Simulated ranks, each with a piece of {TENSORS:,} tensors")
    for measure in ("commit", "open"):
        for size in sizes:
            show(f"seconds to {measure}, {size:,} ranks", times[size, measure])
        growth = ratios(times, (few, measure), (many, measure))
        show(f"{measure}: {many:,} ranks / {few} ranks", growth, at_most=many // few)


SUITES = {each.__name__: each for each in (ranks, many_ranks)}
