"""Comparing states, damaging checkpoints, and running code in other processes."""

import glob
import json
import multiprocessing
import os
import random
import re
import signal
import struct
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import torch
import xxhash

import dscheckpoint

ROOT = Path(__file__).resolve().parents[2]
MIB = 1 << 20
TIMEOUT_SECONDS = 120

# One small transfer at a time, so that a few megabytes keep a save busy.
CRAWL = dscheckpoint.IoOptions(block_size="4K", queue_depth=1, threads=1)


# Views of a complex matrix.
LAYOUTS = {
    "whole": lambda base: base,
    "offset": lambda base: base[3:],
    "transposed": lambda base: base[3:].T,
    "stepped": lambda base: base[1::2, 5::3],
    "conjugate": lambda base: base.conj(),
    "negated": lambda base: base.conj().imag,
    "scalar": lambda base: base[2, 2],
    "empty": lambda base: base[:0],
}


def noise(size_bytes, seed=0):
    return np.frombuffer(bytearray(np.random.default_rng(seed).bytes(size_bytes)), np.uint8)


def bits(tensor):
    dense = torch.empty(tensor.shape, dtype=tensor.dtype)
    if tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg():
        dense = tensor.detach().cpu()
    else:
        dense.copy_(tensor.detach())
    return dense.reshape(-1).view(torch.uint8).numpy().tobytes() if dense.numel() else b""


def described(value):
    """Plain values that are equal only for the same types, order and bits."""
    if isinstance(value, torch.Tensor):
        parts = value.dtype, tuple(value.shape), value.requires_grad, bits(value)
    elif isinstance(value, np.ndarray | np.generic):
        parts = value.dtype, value.shape, value.tobytes()
    elif isinstance(value, dict):
        parts = described(list(value.items())), described(getattr(value, "_metadata", None))
    elif isinstance(value, list | tuple):
        parts = tuple(map(described, value))
    elif isinstance(value, set | frozenset):
        parts = frozenset(map(described, value))
    else:
        parts = struct.pack("d", value) if isinstance(value, float) else value
    return type(value), parts


def assert_same(actual, expected):
    same = described(actual) == described(expected)  # a diff of megabytes would take minutes
    assert same, f"{actual!r} is not {expected!r}"


def round_trip(state):
    dscheckpoint.save(state, "ckpt", overwrite=True)
    return dscheckpoint.load("ckpt")


def names_in(folder):
    """Without the empty files that mark a run and its writer."""
    marks = re.compile(r"run-[0-9a-f]{32}|\.dscheckpoint-writer-.*")
    return sorted(name for name in os.listdir(folder) if not marks.fullmatch(name))


def steps_in(folder):
    return sorted(int(path.name.removeprefix("step-")) for path in Path(folder).glob("step-*"))


def manifest(folder):
    return json.loads(Path(folder, "manifest.json").read_text())


def replace_state(folder, state, **others):
    """Puts another state, and other members, into a manifest under a correct checksum."""
    members = manifest(folder) | {"state": state} | others
    del members["checksum"]
    write_manifest(folder, json.dumps(members).encode()[1:])


def write_manifest(folder, body):
    """`body` is all that follows the checksum."""
    stamp = f'{{"checksum":"{xxhash.xxh3_128_hexdigest(body)}",'
    Path(folder, "manifest.json").write_bytes(stamp.encode() + body)


def damage(folder, array):
    """Flips a bit where the checkpoint holds the start of `array`, which must be noise."""
    for shard in Path(folder).glob("*.shard"):
        stored = bytearray(shard.read_bytes())
        if (offset := stored.find(array.tobytes()[:32])) >= 0:
            stored[offset] ^= 1
            shard.write_bytes(stored)
            return shard
    raise AssertionError("the checkpoint does not hold those bytes")


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.001)


def matches(pattern):
    """Unlike Path.glob(), this passes over a folder that a running save renames meanwhile."""
    return [Path(each) for each in glob.glob(str(pattern))]


def has_shard(folder):
    return bool(matches(Path(folder, "*.shard")))


def started(function, *arguments):
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    return process


def exit_code(process):
    process.join(TIMEOUT_SECONDS)
    code = process.exitcode
    process.kill()
    return code


def kill_during_save(root, step):
    """Leaves what a Manager does when it is killed with the shards of `step` written."""

    def save_and_die():
        weight = torch.nn.Parameter(torch.zeros(MIB))
        run = dscheckpoint.Manager(root, keep_last=1)
        # It cannot commit before its fence.
        run.save_async(step, {"w": weight}, overlap=torch.optim.SGD([weight]))
        wait_until(lambda: has_shard(run.path_of(step)))
        os.kill(os.getpid(), signal.SIGKILL)

    torch.optim.SGD([torch.zeros(1)])  # so that its slow imports happen once, not in each child
    assert exit_code(started(save_and_die)) == -signal.SIGKILL


def run_script(source):
    """Runs it in a new interpreter, with `np` and `dscheckpoint` imported."""
    program = "import numpy as np, dscheckpoint\n" + textwrap.dedent(source)
    return run_python("-c", program)


def run_python(*arguments):
    environment = os.environ | {"PYTHONPATH": str(Path(dscheckpoint.__file__).parents[1])}
    return subprocess.run(
        [sys.executable, *arguments],
        env=environment,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )


# Source for run_script(): memory("VmRSS") is the resident memory now, and "VmHWM" its peak.
MEMORY = """
def memory(field):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith(field))
"""


def measured(source):
    """The numbers that a script prints, with memory() defined for it."""
    result = run_script(MEMORY + textwrap.dedent(source))
    assert result.returncode == 0, result.stderr
    return [int(word) for word in result.stdout.split()]


def seeded_random():
    """A generator with a new seed in each run, which a failure prints."""
    seed = int(os.environ.get("DSCHECKPOINT_SEED", random.SystemRandom().getrandbits(32)))
    print(f"DSCHECKPOINT_SEED={seed}")
    return random.Random(seed)
