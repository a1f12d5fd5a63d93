"""Installs the package as a user would, and uses it away from the checkout, without torch."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from .support import ROOT

USE = """
import importlib.metadata, importlib.util, sys
import numpy as np
import dscheckpoint

assert importlib.util.find_spec("torch") is None
assert dscheckpoint.__file__.startswith(sys.prefix)
assert dscheckpoint.__version__ == importlib.metadata.version("dscheckpoint")
with dscheckpoint.Manager("run", compress="zstd") as run:
    run.save_async(7, {"w": np.arange(50_000.0)})
    step, state = run.restore_latest()
assert step == 7 and (state["w"] == np.arange(50_000.0)).all()
"""


def run(*command, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, env=environment | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


def install_and_use(requirement, **variables):
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    programs = Path("venv", "bin").absolute()
    pip = [sys.executable, "-m", "pip", "--python", programs / "python"]
    run(*pip, "install", "--no-compile", requirement, **variables)
    run(programs / "python", "-c", USE)
    latest = run("dscheckpoint", "latest", "run", "--verify", PATH=str(programs))
    assert latest == "run/step-00000007\n"


def test_a_wheel_holds_all_that_it_needs_and_installs_without_a_compiler():
    # A lasting build folder and the compiler cache make the next run of this test quick.
    build = Path(os.environ.get("DSCHECKPOINT_BUILD_DIR", ROOT / "build-tests"), "wheel")
    launcher = {"CMAKE_CXX_COMPILER_LAUNCHER": "ccache"} if shutil.which("ccache") else {}
    command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", ROOT]
    run(*command, f"--config-settings=build-dir={build}", **launcher)
    (wheel,) = Path().glob("*.whl")

    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        archive.extractall("unpacked")
    assert {"dscheckpoint/py.typed", "dscheckpoint/_native.pyi"} <= set(names)
    assert all(name.startswith("dscheckpoint") for name in names)
    binaries = [name for name in names if name.endswith((".so", "scripts/dscheckpoint"))]
    assert len(binaries) == 2
    for binary in binaries:
        dynamic = run("readelf", "--dynamic", Path("unpacked", binary))
        assert "libc.so" in dynamic
        assert not any(name in dynamic for name in ("zstd", "uring", "xxhash", "fmt", "torch"))

    install_and_use(wheel.absolute(), PATH=str(Path("no-programs").absolute()))


@pytest.mark.slow
def test_pip_installs_it_from_the_source_folder():
    install_and_use(ROOT)


@pytest.mark.slow
def test_pip_installs_the_last_commit_from_a_git_url():
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    install_and_use(f"git+{ROOT.as_uri()}")
