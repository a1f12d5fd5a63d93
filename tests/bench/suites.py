"""The benchmarks. Each takes a scratch folder and a count of rounds."""

import functools
import os
import random
import tempfile
from pathlib import Path

import torch

import dscheckpoint
from cli.files import write_sparse_safetensors
from cli.program import Program

from . import data, peers
from .measure import counted, evict, ratios, remove, show, show_busy, show_rates, take_turns, timed
from .peers import contender, save_ours

OURS = "dscheckpoint"
weights = functools.cache(data.weights)
training_state = functools.cache(data.training_state)


def versus(times, measure, peer, at_least=None, ours=OURS, their_measure=None):
    values = ratios(times, (ours, measure), (peer, their_measure or measure))
    show(f"{measure}: {ours} / {peer}", values, at_least)


def engine(folder, rounds):
    """Uncompressed and default saves of bf16 weights, against the disk."""
    state = weights()
    warm = {name: torch.zeros_like(tensor) for name, tensor in state.items()}

    processor = {}

    def ours(compress, **more):
        save = counted(processor, (compress, "save"), save_ours(compress))
        load = counted(
            processor, (compress, "load"), lambda path: dscheckpoint.load(path, into=warm)
        )
        return contender(folder / compress, state, save, load, **more)

    contenders = {
        "fio": peers.fio(folder / "fio", data.size_of(state)),
        "none": ours("none", verify=dscheckpoint.verify),
        "auto": ours("auto"),
    }
    times = take_turns(contenders, rounds)
    show_rates("bf16 weights, loaded into existing tensors", times, data.size_of(state))
    versus(times, "save", "fio", 1.35, "auto")
    versus(times, "load", "fio", 1.2, "auto")
    versus(times, "save", "fio", 0.95, "none")
    versus(times, "load", "fio", 0.9, "none")
    versus(times, "verify", "fio", 0.9, "none", "load")
    for measure, limit in (("save", 1.8), ("load", 1.4)):
        costs = ratios(processor, ("none", measure), ("auto", measure))
        show(f"processor time of a {measure}: auto / none", costs, at_most=limit)
        show(f"processor seconds of a {measure}: auto", processor["auto", measure])
    show_busy(times, processor)


def training(folder, rounds):
    """Weights and Adam state, against every peer. Returns the rates, for the chart."""
    state = training_state()
    warm = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    processor = {}
    ours = {
        "save": save_ours("auto"),
        "load": dscheckpoint.load,
        "into": lambda path: dscheckpoint.load(path, into=warm),
    }
    ours = {measure: counted(processor, (OURS, measure), work) for measure, work in ours.items()}
    contenders = {
        OURS: contender(folder / "ours", state, **ours),
        "fio": peers.fio(folder / "fio", data.size_of(state)),
        "safetensors": contender(
            folder / "file.safetensors", state, peers.save_safetensors, peers.load_safetensors
        ),
        "torch.save": contender(folder / "file.pt", state, peers.save_torch, torch.load),
        "torch DCP": peers.distributed_checkpoint(folder / "dcp", state),
        "DeepSpeed aio": peers.deepspeed_aio(folder / "aio", state),
    }
    times = take_turns(contenders, rounds)
    rates = show_rates("bf16 weights and fp32 Adam state", times, data.size_of(state))
    targets = {
        "save": {"fio": 1.15, "safetensors": 1.3, "torch DCP": 1.3, "DeepSpeed aio": 1.15},
        "load": {"fio": 1.05, "DeepSpeed aio": 1.0},
    }
    for measure, wanted in targets.items():
        for peer in list(contenders)[1:]:
            versus(times, measure, peer, wanted.get(peer))
    for peer in targets["load"]:  # which read into memory that they already have
        versus(times, "into", peer, None, OURS, "load")
    show_busy(times, processor)
    return rates


def tmpfs(_folder, rounds):
    """Storage so fast that the processor is the bottleneck."""
    state = training_state()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        folder = Path(name)
        contenders = {
            "auto": contender(folder / "a", state, save_ours("auto")),
            "none": contender(folder / "b", state, save_ours("none")),
            "safetensors": contender(folder / "c", state, peers.save_safetensors),
        }
        times = take_turns(contenders, rounds)
    show_rates("Saving to tmpfs", times, data.size_of(state))
    versus(times, "save", "safetensors", 1.5, "auto")
    versus(times, "save", "none", 0.95, "auto")


def size(folder, rounds):
    """Size and speed of the codec, against ZipNN. Ours also checksums and writes to tmpfs."""
    if not hasattr(torch.jit, "script"):  # ZipNN wants it, but only for its lossy modes
        torch.jit.script = lambda function: function
    from zipnn import ZipNN

    moments = {name: t for name, t in training_state().items() if t.dtype == torch.float32}
    for title, state in (("bf16 weights", weights()), ("fp32 Adam state", moments)):
        sizes = {}
        total = data.size_of(state)

        def zipnn(state=state, sizes=sizes):
            codec = ZipNN(input_format="torch", threads=2)
            copies = [tensor.clone() for tensor in state.values()]  # it changes its input
            encoding, packed = timed(lambda: [codec.compress(tensor) for tensor in copies])
            sizes["ZipNN"] = sum(len(each) for each in packed)
            decoding, _ = timed(lambda: [codec.decompress(each) for each in packed])
            return {"save": encoding, "load": decoding}

        def save(state, path, sizes=sizes):
            sizes[OURS] = dscheckpoint.save(state, path, compress="zstd").stored_bytes

        with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
            ours = contender(Path(name) / "a", state, save, dscheckpoint.load)
            times = take_turns({OURS: ours, "ZipNN": zipnn}, rounds)
        show_rates(f"The codec on {title}", times, total)
        theirs = 100 * sizes["ZipNN"] / total
        show("size in %: ZipNN", [theirs])
        default = dscheckpoint.save(state, folder / "a", overwrite=True).stored_bytes
        show(f"size in %: {OURS}", [100 * default / total], at_most=round(theirs + 1, 2))
        show("size in %: with zstd", [100 * sizes[OURS] / total], at_most=round(theirs + 0.5, 2))
        versus(times, "save", "ZipNN")
        versus(times, "load", "ZipNN")


def incremental(folder, rounds):
    """A save on top of a base, after a random 1% of the tensors changed."""
    state = weights()
    full_seconds, full = timed(lambda: dscheckpoint.save(state, folder / "base"))
    written, changed, speed = [], [], []
    for seed in range(rounds):
        names = random.Random(seed).sample(list(state), len(state) // 100)
        update = {name: state[name] * 1.5 + 1e-3 for name in names}
        evict(folder / "base")
        save = functools.partial(dscheckpoint.save, state | update, folder / "next")
        seconds, result = timed(functools.partial(save, base=folder / "base"))
        written.append(100 * result.statistics.bytes_written / full.statistics.bytes_written)
        changed.append(100 * data.size_of(update) / data.size_of(state))
        speed.append(full_seconds / seconds)
        remove(folder / "next")
    remove(folder / "base")
    print("\n## Incremental save of the bf16 weights")
    show("bytes in the changed tensors, in %", changed)
    show("bytes written, in % of a full save's", written, at_most=3)
    show("speed / a full save's", speed)


def _status_bytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def stall(folder, rounds):
    """How long a training loop stands still for save_async, and what a blocking save adds."""
    state = training_state()
    warm = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    # The optimizer only has to own the tensors, as a real one would.
    optimizer = torch.optim.SGD(state.values(), lr=0)

    def copy():
        return {"stall": timed(lambda: [warm[k].copy_(t) for k, t in state.items()])[0]}

    def background(overlap):
        seconds, pending = timed(
            lambda: dscheckpoint.save_async(state, folder / "a", overlap=overlap)
        )
        pending.wait()
        remove(folder / "a")
        return {"stall": seconds}

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _status_bytes("VmRSS")
    dscheckpoint.save(state, folder / "a")
    added = _status_bytes("VmHWM") - before
    remove(folder / "a")
    background(None)  # the first call also maps its buffers
    contenders = {
        "copy": copy,
        "save_async": lambda: background(None),
        "overlapped": lambda: background(optimizer),
    }
    times = take_turns(contenders, rounds)
    dscheckpoint.set_staging_limit(None)
    show_rates("The stall of a background save", times, data.size_of(state))
    for name, limit in (("save_async", 1.2), ("overlapped", 0.1)):
        show(f"{name} / a copy", ratios(times, ("copy", "stall"), (name, "stall")), at_most=limit)
    show("MiB that a blocking save adds", [added / 2**20], at_most=256)


def small(folder, rounds):
    """100,000 tensors of 256 bytes."""
    state = data.small_tensors(100_000)
    contenders = {
        OURS: contender(folder / "a", state, save_ours("auto"), dscheckpoint.load),
        "safetensors": contender(
            folder / "c", state, peers.save_safetensors, peers.load_safetensors
        ),
    }
    times = take_turns(contenders, rounds)
    show_rates("100,000 small tensors", times, data.size_of(state))
    versus(times, "save", "safetensors", 1)
    versus(times, "load", "safetensors", 1)


def cli(folder, rounds):
    """The program's memory as the bytes grow, and its time as the tensors do."""
    program = Program(os.environ["DSCHECKPOINT_CLI"])
    print("\n## The command line")
    source, saved, restored = folder / "in.safetensors", folder / "saved", folder / "restored"
    for gigabytes in (1, 10):
        write_sparse_safetensors(source, gigabytes * 10**9)
        for command in (
            ("save", source, saved, "--compress", "none"),
            ("verify", saved),
            ("load", saved, restored),
        ):
            peak = program.peak_bytes(*command) / 2**20
            show(f"peak MiB of {command[0]}, {gigabytes} GB", [peak], at_most=256)
        remove(saved)
        remove(restored)

    def saving(count):
        path = folder / f"{count}.safetensors"
        peers.save_safetensors(data.small_tensors(count), path)

        def contend():
            seconds, _ = timed(lambda: program.ok("save", path, saved))
            remove(saved)
            return {"save": seconds}

        return contend

    times = take_turns({"few": saving(10_000), "many": saving(100_000)}, rounds)
    show("seconds to save 100,000 tensors", times["many", "save"])
    show(
        "that time / the time for 10,000",
        ratios(times, ("few", "save"), ("many", "save")),
        at_most=10,
    )


SUITES = {
    each.__name__: each for each in (engine, training, tmpfs, size, incremental, stall, small, cli)
}
