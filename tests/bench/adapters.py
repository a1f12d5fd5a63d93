"""Benchmarks of the framework adapters."""

import torch

from dscheckpoint import aio

from . import data
from .measure import ratios, show, show_rates, sync, take_turns
from .peers import contender

SETTINGS = (1 << 20, 16, False, True, 2)


def aio_handle(folder, rounds):
    """One locked buffer of bf16 weights, through our handle and through DeepSpeed's."""
    from deepspeed.ops.op_builder import AsyncIOBuilder

    flat = torch.cat([tensor.view(-1).view(torch.uint8) for tensor in data.weights().values()])
    size = flat.numel() - flat.numel() % (2 << 20)  # DeepSpeed's needs whole blocks

    def contend_with(handle, path):
        source, target = (handle.new_cpu_locked_tensor(size, flat[:0]) for _ in range(2))
        source.copy_(flat[:size])

        def save(_, path):
            handle.sync_pwrite(source, str(path))
            sync(path)

        def load(path):
            handle.sync_pread(target, str(path))
            return {"flat": target}

        return contender(path, {"flat": source}, save, load)

    theirs = AsyncIOBuilder().load(verbose=False).aio_handle(*SETTINGS)
    contenders = {
        "dscheckpoint.aio": contend_with(aio.aio_handle(*SETTINGS), folder / "ours"),
        "DeepSpeed aio": contend_with(theirs, folder / "theirs"),
    }
    times = take_turns(contenders, rounds)
    show_rates("One flat buffer", times, size)
    for measure in ("save", "load"):
        values = ratios(times, ("dscheckpoint.aio", measure), ("DeepSpeed aio", measure))
        show(f"{measure}: dscheckpoint.aio / DeepSpeed aio", values)


SUITES = {"aio_handle": aio_handle}
