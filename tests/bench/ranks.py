"""Benchmarks of saves and loads by two real ranks."""

import multiprocessing
import os

import torch

import dscheckpoint

from . import data
from .measure import evict, ratios, remove, show, show_rates, take_turns, timed

RANKS = 2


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


SUITES = {"ranks": ranks}
