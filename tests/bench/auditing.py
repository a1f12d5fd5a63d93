"""The audit of a mixed tree against the disk, and the commands that look at values."""

import json
import os
import shutil
import subprocess

import numpy as np
import torch

import dscheckpoint
from cli.program import Program

from . import data, peers
from .measure import evict, files_of, ratios, show, show_rates, take_turns, timed, wake_memory


def _flip(path):
    with open(path, "r+b") as file:
        file.seek(path.stat().st_size // 2)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))


def _plant(tree, state):
    """Returns the status that each checkpoint must get. Those that cannot be read are small."""
    few = dict(list(state.items())[-4:])
    dscheckpoint.save(state, tree / "good", compress="none")
    dscheckpoint.save(state, tree / "flipped", compress="zstd")
    _flip(next((tree / "flipped").glob("*.shard")))
    dscheckpoint.save(few, tree / "truncated")
    shutil.copytree(tree / "truncated", tree / "uncommitted")
    os.truncate(next((tree / "truncated").glob("*.shard")), 4096)
    (tree / "uncommitted" / "manifest.json").unlink()
    torch.save(state, tree / "model.pt")
    np.savez(tree / "model.npz", **{k: t.view(torch.int16).numpy() for k, t in state.items()})
    peers.save_safetensors(state, tree / "model.safetensors")
    os.sync()
    return {
        **dict.fromkeys(["good", "model.pt", "model.npz"], "ok"),
        **dict.fromkeys(["flipped", "truncated"], "damaged"),
        "uncommitted": "incomplete",
        "model.safetensors": "structure_only",
    }


def _fio_rate(tree):
    """Bytes a second over the same large files, by fio's clock, which leaves out its start-up."""
    names = [str(path) for path in files_of(tree) if path.stat().st_size > 100e6]
    output = subprocess.run(
        ["fio", "--readonly", "--name=tree", f"--filename={':'.join(names)}", "--rw=read"]
        + ["--file_service_type=sequential", "--ioengine=io_uring", "--direct=1", "--bs=1M"]
        + ["--iodepth=32", "--output-format=json"],
        env=os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"},
        check=True,
        capture_output=True,
    ).stdout
    return json.loads(output)["jobs"][0]["read"]["bw_bytes"]


def _measure(folder, expected, size_bytes, rounds):
    program = Program(os.environ["DSCHECKPOINT_CLI"])
    tree = folder / "tree"
    good, sealed = tree / "good", folder / "sealed"
    _fio_rate(tree)  # a first read may cost a virtual disk more

    def read(*arguments, exit_code=0):
        """The seconds that a cold run takes to read `size_bytes`, start-up included."""
        evict(folder)
        seconds, report = timed(lambda: program.report(*arguments), 1 << 30)
        found = {os.path.basename(e["path"]): e["status"] for e in report.get("checkpoints", [])}
        found = {name: found[name] for name in found.keys() - {sealed.name, "changed"}}
        if report["exit_code"] != exit_code or not found.items() <= expected.items():
            raise RuntimeError(f"{arguments} gave {found} and {report['error']}")
        if tree in arguments and found != expected:
            raise RuntimeError(f"the audit found only {found}")
        return {"read": seconds * size_bytes / report["statistics"]["bytes_read"]}

    def seal(*options):
        shutil.rmtree(sealed / ".dscheckpoint-seal", ignore_errors=True)
        return read("seal", sealed, *options)

    sealed.mkdir()
    os.link(tree / "model.safetensors", sealed / "model.safetensors")
    program.report("seal", sealed)
    commands = {
        "verify --recursive": lambda: read("verify", "--recursive", tree, exit_code=1),
        "verify a .pt": lambda: read("verify", tree / "model.pt"),
        "verify --nonfinite": lambda: read("verify", "--nonfinite", good),
        "seal": seal,
        "seal --parity 2%": lambda: seal("--parity", "2%"),
        "verify, sealed": lambda: read("verify", sealed),
        "inspect --digest": lambda: read("inspect", "--digest", good),
        "diff, all changed": lambda: read("diff", good, folder / "changed", exit_code=1),
        "verify both sides": lambda: read("verify", good, folder / "changed"),
        "diff with a .pt": lambda: read("diff", good, tree / "model.pt"),
    }

    def fio():
        wake_memory(1 << 30)
        return {"read": size_bytes / _fio_rate(tree)}

    times = take_turns({"fio": fio, **commands}, rounds)
    total = sum(path.stat().st_size for path in files_of(tree))
    show_rates(f"A mixed tree of {total / 1e9:.1f} GB: time for each checkpoint", times, size_bytes)
    for name in commands:
        target = None if "parity" in name or "nonfinite" in name else 0.9
        show(f"{name} / fio", ratios(times, (name, "read"), ("fio", "read")), target)
    sound = [tree / name for name, status in expected.items() if status in ("ok", "structure_only")]
    for arguments in (
        ("verify", *sound),
        ("verify", "--nonfinite", *sound),
        ("seal", "--force", "--parity=0%", sealed),
        ("seal", "--force", "--parity=2%", sealed),
        ("verify", sealed),
        ("inspect", "--digest", good),
        ("diff", good, tree / "model.pt"),
    ):
        label = " ".join(each for each in arguments if isinstance(each, str))
        show(f"peak MiB of {label}", [program.peak_bytes(*arguments) / 2**20], at_most=256)


def audit(folder, rounds):
    """Good, flipped, truncated, uncommitted and foreign checkpoints of bf16 weights."""
    state = data.weights()
    changed = {name: tensor * 1.01 for name, tensor in state.items()}
    dscheckpoint.save(changed, folder / "changed", compress="none")
    _measure(folder, _plant(folder / "tree", state), data.size_of(state), rounds)


SUITES = {"audit": audit}
