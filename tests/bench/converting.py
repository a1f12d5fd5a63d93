"""Conversions against the usual tools, for time and memory. Each has its own process."""

import os
import subprocess
import sys
import time
import warnings

from python.zero_folders import write_zero_3

from . import data, peers
from .measure import evict, ratios, remove, show, show_rates, sync, take_turns, wake_memory

# Each script prints the seconds of its work, so that importing torch is not held against it.
TIMED = """
import sys, time
{imports}
*sources, out = sys.argv[1:]
start = time.perf_counter()
{work}
print(time.perf_counter() - start)
"""
ZERO_TO_FP32 = TIMED.format(
    imports="from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict",
    work="convert_zero_checkpoint_to_fp32_state_dict(sources[0], out, safe_serialization=True)",
)
DCP_TO_TORCH = TIMED.format(
    imports="from torch.distributed.checkpoint.format_utils import dcp_to_torch_save",
    work="dcp_to_torch_save(sources[0], out)",
)
LOOP = TIMED.format(
    imports="from safetensors.torch import load_file, save_file",
    work="""
sums = {name: each.float() for name, each in load_file(sources[0]).items()}
for source in sources[1:]:
    for name, each in load_file(source).items():
        sums[name] += each
save_file({name: each.div_(len(sources)).bfloat16() for name, each in sums.items()}, out)
""",
)


def _contender(command, sources, result):
    """The output is durable when its time ends."""

    def contend():
        os.sync()
        for source in sources:
            evict(source)
        wake_memory(4 << 30)
        peak = result.with_name("peak")
        start = time.perf_counter()
        arguments = ["/usr/bin/time", "-f%M", "-o", peak, *command, *sources, result]
        output = subprocess.run(arguments, check=True, capture_output=True).stdout
        seconds = time.perf_counter() - start
        if command[0] == sys.executable:
            start = time.perf_counter()
            sync(result)
            seconds = float(output.split()[-1]) + time.perf_counter() - start
        remove(result)
        return {"time": seconds, "memory": int(peak.read_text()) / 1024}

    return contend


def _compare(title, size_bytes, ours, theirs, rounds):
    times = take_turns({"ours": ours, "theirs": theirs}, rounds)
    show_rates(title, {key: each for key, each in times.items() if key[1] == "time"}, size_bytes)
    show("speed ratio", ratios(times, ("ours", "time"), ("theirs", "time")), 2)
    show("peak MiB", times["ours", "memory"], at_most=512)
    show("their peak memory / ours", ratios(times, ("ours", "memory"), ("theirs", "memory")), 4)


def converting(folder, rounds):
    import torch.distributed.checkpoint as dcp

    warnings.filterwarnings("ignore", message="torch.distributed is disabled")
    program, python, state = os.environ["DSCHECKPOINT_CLI"], [sys.executable, "-c"], data.weights()
    size_bytes, out = data.size_of(state), folder / "out.safetensors"

    write_zero_3(state, zero := folder / "zero", 8, with_moments=True)
    ours = _contender([program, "convert"], [zero], out)
    theirs = _contender([*python, ZERO_TO_FP32], [zero], folder / "out")
    _compare(
        "ZeRO-3 of 8 ranks to fp32, against zero_to_fp32.py", 2 * size_bytes, ours, theirs, rounds
    )
    remove(zero)

    dcp.save({"model": state}, checkpoint_id=(sharded := folder / "dcp"))
    (folder / "base").mkdir()
    (folder / "base/config.json").write_text("{}")
    ours = _contender(
        [program, "convert", f"--config-from={folder}/base"], [sharded], folder / "out"
    )
    theirs = _contender([*python, DCP_TO_TORCH], [sharded], folder / "out.pt")
    _compare(
        "A DCP folder for from_pretrained, against dcp_to_torch_save",
        size_bytes,
        ours,
        theirs,
        rounds,
    )
    remove(sharded)

    sources = [folder / f"{number}.safetensors" for number in range(3)]
    for number, source in enumerate(sources):
        peers.save_safetensors(
            {name: each * (1 + number / 50) for name, each in state.items()}, source
        )
    ours, theirs = (
        _contender(each, sources, out) for each in ([program, "average"], [*python, LOOP])
    )
    _compare(
        "An average of three, against a loop over safetensors", size_bytes, ours, theirs, rounds
    )


SUITES = {"converting": converting}
