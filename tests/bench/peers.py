"""Each tool's durable save, and its load that ends with the data in memory."""

import json
import os
import subprocess
import warnings

import safetensors.torch
import torch

import dscheckpoint

from .data import size_of
from .measure import evict, remove, sync, timed, wake_memory

PAGE = 4096


def fio(path, size_bytes, modes=("write", "read")):
    """The disk's own speed, by fio's clock, which leaves out its start-up."""

    def run(mode):
        wake_memory(size_bytes * (1 if mode == "write" else 2))  # as before the other contenders
        output = subprocess.run(
            ["fio", "--name=disk", f"--filename={path}", f"--size={size_bytes}", f"--rw={mode}"]
            + ["--ioengine=io_uring", "--direct=1", "--bs=1M", "--iodepth=32", "--end_fsync=1"]
            + ["--output-format=json"],
            env=os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"},
            check=True,
            capture_output=True,
        ).stdout
        return size_bytes / json.loads(output)["jobs"][0][mode]["bw_bytes"]

    def contend():
        times = {{"write": "save", "read": "load"}[mode]: run(mode) for mode in modes}
        remove(path)
        return times

    return contend


def fio_on(path):
    """fio's read of a file that another contender has written."""
    same_file = path.with_name("fio")

    def contend():
        os.link(path, same_file)  # which fio() removes
        return fio(same_file, path.stat().st_size >> 20 << 20, ["read"])()

    return contend


def contender(path, state, save, load=None, **more):
    """Times a save and then cold reads, and checks that the load gives back the state."""

    def contend():
        times = {"save": timed(lambda: save(state, path), size_of(state))[0]}
        for measure, read in (({"load": load} if load else {}) | more).items():
            evict(path)
            times[measure], loaded = timed(lambda read=read: read(path), 2 * size_of(state))
            if not loaded or (measure == "load" and not same(state, loaded)):
                raise RuntimeError(f"{path} did not come back as it was saved")
            del loaded
        remove(path)
        return times

    return contend


def same(state, loaded):
    some = list(state)[:: max(1, len(state) // 50)]
    return state.keys() == loaded.keys() and all(torch.equal(state[k], loaded[k]) for k in some)


def save_ours(compress):
    return lambda state, path: dscheckpoint.save(state, path, compress=compress)


def save_safetensors(state, path):
    safetensors.torch.save_file(state, path)
    sync(path)


def load_safetensors(path):
    return touched(safetensors.torch.load_file(path))


def touched(state):
    """For a tool that maps its file: brings the data into memory without copying it again."""
    for tensor in state.values():
        if tensor.nbytes > PAGE:
            tensor.view(-1).view(torch.uint8)[::PAGE].max()
    return state


def save_torch(state, path):
    torch.save(state, path)
    sync(path)


def empty_like(state):
    return {name: torch.empty_like(tensor) for name, tensor in state.items()}


def distributed_checkpoint(path, state):
    import torch.distributed.checkpoint as dcp

    warnings.filterwarnings("ignore", message="torch.distributed is disabled")

    def save(state, path):
        dcp.save(state, storage_writer=dcp.FileSystemWriter(path, thread_count=2))
        sync(path)

    def load(path):
        loaded = empty_like(state)
        dcp.load(loaded, checkpoint_id=path)
        return loaded

    return contender(path, state, save, load)


def deepspeed_aio(path, state):
    """It moves flat buffers and knows no tensors, so it is given the state already in one."""
    from deepspeed.ops.op_builder import AsyncIOBuilder

    handle = AsyncIOBuilder().load(verbose=False).aio_handle(1 << 20, 16, False, True, 2)
    flat = torch.cat([tensor.view(-1).view(torch.uint8) for tensor in state.values()])
    size = flat.numel() - flat.numel() % (2 << 20)
    buffers = [handle.new_cpu_locked_tensor(size, flat[:0]) for _ in range(2)]
    buffers[0].copy_(flat[:size])
    del flat

    def save(_, path):
        handle.sync_pwrite(buffers[0], str(path))
        sync(path)

    def load(path):
        handle.sync_pread(buffers[1], str(path))
        return {"flat": buffers[1]}

    return contender(path, {"flat": buffers[0]}, save, load)
