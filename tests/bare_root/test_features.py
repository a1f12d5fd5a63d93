"""The wheel has every feature on a system that has none of the libraries it was built with."""

import ctypes
import hashlib
import json
import os
import platform
import shlex
import shutil
import subprocess
import zipfile
from pathlib import Path

import numpy
import pytest
import safetensors.numpy

from cli.files import shards_of, tree
from python import readme
from python.support import ROOT

from .conftest import BARE_ROOT, WHEEL

TOOLS = Path(os.environ["DSCHECKPOINT_WHEEL_TOOLS"])
CHECK_WHEEL = ROOT / "tests/scripts/check_wheel.py"

# Runs a Python block of the README, except the one for Trainer, which needs torch.
RUN_SNIPPET = """
import sys
import dscheckpoint, numpy

if "trainer" not in sys.argv[1]:
    weight = numpy.arange(1000.0)
    names = {"state": {"weight": weight}}
    exec(sys.argv[1], names)
    step, resumed = dscheckpoint.Manager("runs/gpt2").restore_latest()
    assert step == 1000
    assert all(numpy.array_equal(each["weight"], weight) for each in (names["state"], resumed))
"""


def write_model(folder):
    Path(folder).mkdir(parents=True)
    weight = numpy.random.default_rng(0).standard_normal((2000, 1000), numpy.float32)
    safetensors.numpy.save_file({"weight": weight}, f"{folder}/model.safetensors")
    Path(folder, "config.json").write_text("{}")


def test_the_root_has_no_compiler_and_none_of_the_optional_libraries():
    files = [*BARE_ROOT.glob("usr/bin/*"), *BARE_ROOT.glob("usr/lib/*-linux-gnu/*")]
    names = {path.name.partition(".")[0] for path in files}
    assert {"python3", "libc"} <= names
    assert not names & {"cc", "gcc", "as", "cmake", "libcurl", "libisal", "liburing"}


def test_the_wheel_is_tagged_for_glibc_2_28_and_names_the_licences_of_its_libraries():
    assert WHEEL.name.endswith(f"-cp312-abi3-manylinux_2_28_{platform.machine()}.whl")
    with zipfile.ZipFile(WHEEL) as archive:
        paths = [Path(name).parts for name in archive.namelist()]
    assert {"isa-l", "libcurl", "openssl"} <= {
        parts[2] for parts in paths if parts[1:2] == ("licenses",) and len(parts) > 3
    }


def test_the_readmes_commands_run_and_repair_mends_damage(root):
    write_model("models/gpt2")
    stand_ins = {
        "examples/quickstart.sh": ":",  # these two need a checkout and a compiler
        "tests/run.sh": ":",
        "pip install .": f"pip install {root.wheel}",
    }
    script = readme.session(stand_ins, shlex.join(["python", "-c", RUN_SNIPPET]))
    root.run("bash", "-c", script, PATH="/usr/bin")
    shutil.rmtree("restored/.dscheckpoint-seal")
    assert tree("restored") == tree("models/gpt2")

    sound = tree("gpt2.ckpt")
    with shards_of("gpt2.ckpt")[0].open("r+b") as shard:
        shard.write(bytes(10_000))
    assert root.attempt("dscheckpoint", "verify", "gpt2.ckpt").returncode == 1
    root.run("dscheckpoint", "repair", "gpt2.ckpt")
    assert tree("gpt2.ckpt") == sound


@pytest.mark.parametrize("layout", ["--user", "--target=installed", "--prefix=installed"])
def test_the_program_finds_its_libraries_in_pips_other_layouts(root, layout):
    pip = ["pip", "--python", "/usr/bin/python3", "install", "--break-system-packages"]
    root.run(*pip, "--no-deps", layout, root.wheel)
    (program,) = Path().glob("**/bin/dscheckpoint")
    write_model("model")
    root.run(program, "save", "model", "ckpt", "--parity", "2%")


def test_it_uses_io_uring_where_the_kernel_allows_that(root):
    io_uring_setup, parameters = 425, ctypes.create_string_buffer(120)
    ring = ctypes.CDLL(None).syscall(io_uring_setup, 1, parameters)
    if ring < 0:
        pytest.skip("this kernel forbids io_uring")
    os.close(ring)
    checks = json.loads(root.run("dscheckpoint", "doctor", ".", "--json"))["checks"]
    assert {"check": "backend", "status": "ok", "detail": "uring"} in checks


def test_it_inflates_a_compressed_npz(root):
    numpy.savez_compressed("model.npz", weight=numpy.arange(1000))
    code = "import dscheckpoint; print(dscheckpoint.load('model.npz')['weight'].sum())"
    assert root.run("python", "-c", code) == "499500\n"


def test_it_holds_a_cached_file_to_its_sha_256(root):
    content = bytes(range(256)) * 100
    blob = Path("models--a--b", "blobs", hashlib.sha256(content).hexdigest())
    blob.parent.mkdir(parents=True)
    Path("models--a--b", "snapshots").mkdir()
    blob.write_bytes(content)
    root.run("dscheckpoint", "verify", "--strict", blob)
    blob.write_bytes(content[::-1])
    refused = root.attempt("dscheckpoint", "verify", blob)
    assert refused.returncode == 1 and "SHA-256" in refused.stdout + refused.stderr


def test_it_runs_on_glibc_2_28_and_python_3_12(tmp_path):
    """The compiler's system root holds a real glibc 2.28, whose loader can start any program."""
    (loader,) = TOOLS.glob("toolchain/*/sysroot/lib64/ld-2.28.so")
    python = TOOLS / "python-3.12/bin/python"
    installed = tmp_path / "installed"
    install = ["install", "--no-index", "--no-compile", f"--find-links={BARE_ROOT / 'mnt'}"]
    subprocess.run([python, "-m", "pip", *install, f"--target={installed}", WHEEL], check=True)
    folders = f"{loader.parent}:{TOOLS / 'toolchain/lib'}"  # NumPy needs a C++ runtime too
    on_old_glibc = [str(loader), "--inhibit-cache", "--library-path", folders]
    program = tmp_path / "dscheckpoint"
    command = shlex.join([*on_old_glibc, str(installed / "bin/dscheckpoint")])
    program.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    program.chmod(0o755)
    variables = {"PYTHONPATH": str(installed)}
    subprocess.run([*on_old_glibc, python, CHECK_WHEEL, program], env=variables, check=True)
