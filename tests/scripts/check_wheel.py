"""Tries an installed package and its program on any system, with nothing more than NumPy.

python check_wheel.py [PROGRAM]
"""

import errno
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy

import dscheckpoint


def check(program, folder):
    def run(*arguments):
        subprocess.run([program, *map(str, arguments), "--quiet"], check=True)

    weight = numpy.random.default_rng(0).standard_normal((700, 900), numpy.float32)
    with dscheckpoint.Manager(folder / "run", keep_last=1) as manager:
        for step in (1, 2):
            manager.save_async(step, {"weight": weight * step})
        manager.wait()
        step, state = manager.restore_latest()
    assert step == 2
    assert numpy.array_equal(state["weight"], weight * 2)

    (checkpoint,) = (folder / "run").glob("step-*")
    run("load", checkpoint, folder / "model.safetensors")
    assert (folder / "model.safetensors").read_bytes().endswith((weight * 2).tobytes())
    parity = ["--parity", "2%"] if sys.platform == "linux" else []  # which needs ISA-L
    run("save", folder / "model.safetensors", folder / "copy", "--compress", "zstd", *parity)
    run("verify", folder / "copy")

    try:
        dscheckpoint.load(folder / "absent")
    except dscheckpoint.StorageError as error:
        assert error.errno == errno.ENOENT
    else:
        raise AssertionError("a checkpoint that is not there was loaded")


if __name__ == "__main__":
    program = str(Path(sys.argv[1]).resolve()) if sys.argv[1:] else "dscheckpoint"
    with tempfile.TemporaryDirectory(suffix="-模型") as temporary:
        check(program, Path(temporary))
