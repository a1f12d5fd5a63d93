"""Benchmarks in which the storage is what counts: a slow disk, and one that ranks share."""

import contextlib
import functools
import multiprocessing
import os
from pathlib import Path

import dscheckpoint

from . import data, peers
from .loaders import load_with_runai
from .measure import evict, ratios, reading, remove, show, show_rates, take_turns
from .peers import contender, save_ours
from .reading import compare, write_all
from .suites import OURS, weights

SLOW_BYTES_PER_SECOND = 200_000_000
FAST_BYTES_PER_SECOND = 3_000_000_000
SHARING_RANKS = 4


def _disk_of(folder):
    device = folder.stat().st_dev
    place = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}").resolve()
    return ((place.parent if (place / "partition").exists() else place) / "dev").read_text().strip()


@contextlib.contextmanager
def _throttled(folder, rate):
    """Moves this process into a new control group with a limit on the folder's disk. Needs root."""
    disk = _disk_of(folder)
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    own = dict(line.split(":", 2)[1:] for line in lines)
    if "blkio" in own:
        home = Path("/sys/fs/cgroup/blkio" + own["blkio"])
        group = home / f"dscheckpoint-{os.getpid()}"
        limits = {f"blkio.throttle.{way}_bps_device": f"{disk} {rate}" for way in ("read", "write")}
    else:  # version 2, where a group with processes can have no limited group below it
        home = Path("/sys/fs/cgroup" + own[""])
        group = Path(f"/sys/fs/cgroup/dscheckpoint-{os.getpid()}")
        limits = {"io.max": f"{disk} rbps={rate} wbps={rate}"}
    group.mkdir()
    try:
        for name, limit in limits.items():
            (group / name).write_text(limit)
        (group / "cgroup.procs").write_text(str(os.getpid()))
        yield
    finally:
        (home / "cgroup.procs").write_text(str(os.getpid()))
        group.rmdir()


def slow(folder, rounds):
    """A disk of 200 MB/s, as most in the cloud are. The bound is its rate over the share stored."""
    state = weights()
    share = dscheckpoint.save(state, folder / "a").stored_bytes / data.size_of(state)
    remove(folder / "a")
    contenders = {
        OURS: contender(folder / "a", state, save_ours("auto"), dscheckpoint.load),
        "fio": peers.fio(folder / "fio", data.size_of(state)),
    }
    with _throttled(folder, SLOW_BYTES_PER_SECOND):
        times = take_turns(contenders, rounds)
    show_rates("bf16 weights on a throttled disk", times, data.size_of(state))
    for measure in ("save", "load"):
        speeds = ratios(times, (OURS, measure), ("fio", measure))
        show(f"{measure}: {OURS} / fio", speeds)
        show(f"{measure}: {OURS} / the bound", [each * share for each in speeds], at_least=0.95)


def throttled(folder, rounds):
    """A disk of 3 GB/s, as one NVMe drive is."""
    state = weights()
    ours, plain, _ = write_all(state, folder)
    is_right = functools.partial(peers.same, state)
    contenders = {
        "our format": reading(ours, dscheckpoint.load, is_right),
        "safetensors": reading(plain, dscheckpoint.load, is_right),
        "Run:ai": reading(plain, load_with_runai, is_right),
    }
    with _throttled(folder, FAST_BYTES_PER_SECOND):
        times = take_turns(contenders, rounds)
    show_rates("bf16 weights from a disk of 3 GB/s", times, data.size_of(state))
    compare(times, [("our format", "Run:ai", 1.4), ("safetensors", "Run:ai", 0.95)])


def _bytes_from_storage():
    lines = Path("/proc/self/io").read_text().splitlines()
    return int(dict(line.split(": ") for line in lines)["read_bytes"])


def _load_on_rank(rank, path, start, results):
    group = dscheckpoint.Group(rank=rank, size=SHARING_RANKS, job="load")
    start.wait()
    before = _bytes_from_storage()
    dscheckpoint.load(path, group=group)
    results.put(_bytes_from_storage() - before)


def sharing(folder, rounds):
    """Four ranks on this machine load one replicated state."""
    path, context = folder / "a", multiprocessing.get_context("fork")
    stored = dscheckpoint.save(weights(), path).stored_bytes
    factors = []
    for _ in range(rounds):
        evict(path)
        start, results = context.Barrier(SHARING_RANKS), context.Queue()
        ranks = [
            context.Process(target=_load_on_rank, args=(rank, path, start, results))
            for rank in range(SHARING_RANKS)
        ]
        for rank in ranks:
            rank.start()
        factors.append(sum(results.get(timeout=600) for _ in ranks) / stored)
        for rank in ranks:
            rank.join()
    remove(path)
    print("\n## Four ranks that load the bf16 weights")
    show("bytes read from storage / bytes stored", factors, at_most=1.3)


SUITES = {"slow": slow, "throttled": throttled, "sharing": sharing}
