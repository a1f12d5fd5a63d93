"""Runs a function on several ranks: forks of this process, joined by gloo on loopback."""

import importlib
import multiprocessing
import os
import pickle
import signal
import socket
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .support import TIMEOUT_SECONDS


class Outcome(NamedTuple):
    value: Any = None
    error: BaseException | None = None
    exit_code: int = 0  # the negative number of the signal that killed it
    trace: str = ""


def _portable(error):
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(repr(error))


def _serve(function, arguments, rank, size, folder, address):
    os.environ.update(
        GLOO_SOCKET_IFNAME="lo", RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size)
    )
    # torch remakes its thread pool after a fork, and aborts if two threads come to that at once.
    torch.set_num_threads(1)
    try:
        if address:
            dist.init_process_group("gloo", address, rank=rank, world_size=size)
            # A rank that ends at once would cut the connection that another is still making.
            (folder / f"joined-{rank}").touch()
            while len(list(folder.glob("joined-*"))) < size:
                time.sleep(0.002)
        outcome = pickle.dumps(Outcome(function(rank, *arguments)))
    except BaseException as error:
        outcome = pickle.dumps(Outcome(error=_portable(error), trace=traceback.format_exc()))
    (folder / str(rank)).write_bytes(outcome)
    os._exit(0)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"tcp://127.0.0.1:{probe.getsockname()[1]}"


def run_ranks(function, size, *arguments, preload=(), gloo=True, timeout=TIMEOUT_SECONDS):
    """Calls function(rank, *arguments) on each rank, and returns their Outcomes. A hang fails.

    The modules in `preload` are imported first, once and not on each rank. With
    gloo="tcp", rank 0 holds the store, which is otherwise a file.
    """
    for module in preload:
        importlib.import_module(module)
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        address = gloo and (free_address() if gloo == "tcp" else f"file://{folder}/store")
        processes = [
            context.Process(target=_serve, args=(function, arguments, rank, size, folder, address))
            for rank in range(size)
        ]
        deadline = time.monotonic() + timeout
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(max(deadline - time.monotonic(), 0))
            hung = [rank for rank, process in enumerate(processes) if process.is_alive()]
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
                    process.join()
        outcomes = [
            pickle.loads((folder / str(rank)).read_bytes())
            if process.exitcode == 0
            else Outcome(exit_code=process.exitcode or -signal.SIGKILL)
            for rank, process in enumerate(processes)
        ]
    assert not hung, f"ranks {hung} hang\n" + "".join(each.trace for each in outcomes)
    return outcomes


def results_of(function, size, *arguments, **settings):
    """As run_ranks(), where every rank must succeed. Returns what they return."""
    outcomes = run_ranks(function, size, *arguments, **settings)
    for rank, outcome in enumerate(outcomes):
        assert outcome.error is None and outcome.exit_code == 0, (
            f"rank {rank} ended with {outcome.exit_code}\n"
            + "".join(each.trace for each in outcomes)
        )
    return [outcome.value for outcome in outcomes]
