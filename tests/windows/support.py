import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

MIB = 1 << 20
TIMEOUT_SECONDS = 600


def noise(size_bytes, seed=0):
    return np.frombuffer(bytearray(np.random.default_rng(seed).bytes(size_bytes)), np.uint8)


def run(*command, **options):
    return subprocess.run(
        command, capture_output=True, encoding="utf-8", timeout=TIMEOUT_SECONDS, **options
    )


def run_script(source, *arguments):
    """Runs `source` in a new interpreter, with `sys`, `np` and `dscheckpoint` imported."""
    program = "import sys, numpy as np, dscheckpoint\n" + textwrap.dedent(source)
    return run(sys.executable, "-X", "utf8", "-c", program, *arguments)


def run_program(*arguments):
    """The report of the installed program, which gets no PATH on which to find a DLL."""
    program = Path(sys.prefix, "Scripts", "dscheckpoint.exe")
    result = run(program, *arguments, "--json", env=os.environ | {"PATH": ""})
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)
