"""Builds the wheel as a user would, and uses it away from the checkout."""

import importlib.metadata
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from cli.files import shards_of, tree
from cli.test_models import download

from .. import readme
from ..support import ROOT

# One process runs them all, and so builds the wheel once.
pytestmark = pytest.mark.xdist_group("wheel")

PIP = [sys.executable, "-m", "pip"]
CONSTRAINTS = ROOT / "tests/constraints.txt"
PINS = dict.fromkeys(["PIP_CONSTRAINT", "PIP_BUILD_CONSTRAINT"], str(CONSTRAINTS))
if sys.version_info < (3, 11):  # several pinned releases need that
    PINS = {}
CHECK_WHEEL = ROOT / "tests" / "scripts" / "check_wheel.py"
TEST_PACKAGES = sysconfig.get_path("platlib")  # NumPy and torch, but no dscheckpoint

# What every Linux machine has, without any package for developers.
SYSTEM_LIBRARY = re.compile(r"(lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)|ld-linux.*|linux-vdso)\.so")

USE = """
import importlib.metadata, importlib.util, sys
import dscheckpoint

assert importlib.util.find_spec("torch") is None
assert dscheckpoint.__file__.startswith(sys.prefix)
assert dscheckpoint.__version__ == importlib.metadata.version("dscheckpoint")
"""

# Runs a Python block of the README with GPT-2 as its `state` or in its `trainer`, and checks what
# the block stored.
RUN_SNIPPET = """
import sys
import dscheckpoint, safetensors.torch, torch

assert dscheckpoint.__file__.startswith(sys.prefix)
if "trainer" in sys.argv[1]:
    from transformers import GPT2LMHeadModel, Trainer, TrainingArguments

    model = GPT2LMHeadModel.from_pretrained("models/gpt2", n_layer=1)
    arguments = TrainingArguments("trained", max_steps=1, use_cpu=True, report_to=[])
    samples = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}]
    trainer = Trainer(model, arguments, train_dataset=samples)
    exec(sys.argv[1])
    assert dscheckpoint.verify("trained/checkpoint-1").format == "dscheckpoint"
    opened = GPT2LMHeadModel.from_pretrained("trained/checkpoint-1")
    assert all(map(torch.equal, opened.parameters(), model.parameters()))
    sys.exit()

names = {"state": safetensors.torch.load_file("models/gpt2/model.safetensors")}
exec(sys.argv[1], names)

gpt2 = safetensors.torch.load_file("models/gpt2/model.safetensors")
step, resumed = dscheckpoint.Manager("runs/gpt2").restore_latest()
assert step == 1000 and len(gpt2) > 100
for state in (names["state"], dscheckpoint.load("model.ckpt"), resumed):
    assert state.keys() == gpt2.keys()
    assert all(torch.equal(state[name], gpt2[name]) for name in gpt2)
"""


def attempt(*command, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(command, env=environment | variables, capture_output=True, text=True)


def run(*command, **variables):
    result = attempt(*command, **variables)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


def commit_working_tree(repository):
    """Returns the URL of a new repository that holds the checkout, uncommitted changes included."""
    run("git", "init", "--bare", repository)
    git = ["git", "-C", ROOT, f"--git-dir={repository}", "--work-tree=."]
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    run(*git, "add", "--all")
    run(*git, *settings, "commit", "--no-gpg-sign", "--no-verify", "--message=Snapshot")
    return f"git+{repository.as_uri()}"


def compiler_cache(folder):
    """Settings that let ccache serve a build in one of pip's temporary folders below `folder`."""
    launcher = {"CMAKE_CXX_COMPILER_LAUNCHER": "ccache"} if shutil.which("ccache") else {}
    return launcher | {
        "SKBUILD_BUILD_DIR": "build",
        "TMPDIR": str(folder),
        "CCACHE_BASEDIR": str(folder),
        "CCACHE_NOHASHDIR": "1",
    }


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    url = commit_working_tree(folder / "repository.git")
    run(*PIP, "wheel", "--no-deps", "--wheel-dir", folder, url, **compiler_cache(folder), **PINS)
    (wheel,) = folder.glob("*.whl")
    return wheel


def test_every_package_of_the_test_environment_is_pinned():
    def parsed(path):
        return [Requirement(line) for line in path.read_text().splitlines() if line[:1].isalpha()]

    pinned = {canonicalize_name(pin.name) for pin in parsed(CONSTRAINTS)}
    wanted, reached = parsed(ROOT / "tests/requirements.txt"), set()
    while wanted:
        name = canonicalize_name(wanted.pop().name)
        if name not in reached:
            reached.add(name)
            needs = map(Requirement, importlib.metadata.requires(name) or [])
            wanted += [need for need in needs if not need.marker]  # the same on every system
    assert len(reached) > 100 and reached - pinned == set()


def new_environment():
    """Returns the Python of a new, empty environment, and the start of a pip command for it."""
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    python = Path("venv", "bin", "python").absolute()
    return python, [*PIP, "--python", python, "install", "--no-compile"]


def install_and_use(python, pip_install, *arguments, **variables):
    run(*pip_install, *arguments, **variables)
    run(python, "-c", USE)
    run(python, CHECK_WHEEL, PATH=str(python.parent))
    assert_carries_curl(
        [python, "-c", "import dscheckpoint; dscheckpoint.load('s3://a/b')"], "venv"
    )
    assert_self_contained(Path("venv"))


def assert_self_contained(installation):
    """This machine has every library, so running the binaries here would not show a missing one."""
    (module,) = installation.glob("**/dscheckpoint/_native*.so")
    for binary in (module, installation / "bin" / "dscheckpoint"):
        lines = run("ldd", binary).splitlines()
        assert any("libc.so" in line for line in lines)
        for name, *found in map(str.split, lines):
            if not SYSTEM_LIBRARY.match(Path(name).name):
                assert Path(found[1]).resolve().is_relative_to(installation.resolve()), lines


def assert_carries_curl(command, installation):
    """The command loads libcurl and its TLS from the installation, and then meets a closed port."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        settings = {
            "ENDPOINT_URL_S3": f"https://127.0.0.1:{closed.getsockname()[1]}",
            "ACCESS_KEY_ID": "none",
            "SECRET_ACCESS_KEY": "none",
            "MAX_ATTEMPTS": "1",
        }
        variables = {f"AWS_{name}": value for name, value in settings.items()}
        result = attempt(*command, LD_DEBUG="libs", no_proxy="*", **variables)
    assert "Failed to connect" in result.stdout + result.stderr
    loaded = re.findall(r"calling init: (\S*/lib(?:curl|gnutls|nghttp2)\.so\S*)", result.stderr)
    own = Path(installation).resolve()
    assert any("libcurl" in each for each in loaded)
    assert all(Path(each).resolve().is_relative_to(own) for each in loaded), loaded


def test_the_wheel_installs_without_a_compiler_and_works_without_torch(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert {"dscheckpoint/py.typed", "dscheckpoint/_native.pyi"} <= set(names)
    assert all(name.startswith("dscheckpoint") for name in names)
    install_and_use(*new_environment(), wheel, PATH=str(Path("no-programs").absolute()), **PINS)


@pytest.mark.parametrize("layout", ["--user", "--target=installed", "--prefix=installed"])
def test_the_wheel_finds_its_libraries_in_pips_other_layouts(wheel, layout):
    installation = Path("installed").absolute()
    python = Path(sys.executable).resolve()  # --user is refused in a virtual environment
    command = [*PIP, "--python", python, "install", "--no-deps", "--ignore-installed", layout]
    # Debian's Python asks for this even though the user's folder is one of this test's.
    run(*command, wheel, PYTHONUSERBASE=str(installation), PIP_BREAK_SYSTEM_PACKAGES="1")
    (program,) = installation.glob("**/bin/dscheckpoint")
    (package,) = installation.glob("**/dscheckpoint/py.typed")
    assert_self_contained(program.parents[1])
    assert_carries_curl([program, "verify", "s3://a/b"], installation)
    run(sys.executable, CHECK_WHEEL, program, PYTHONPATH=str(package.parents[1]))


@pytest.mark.models
def test_the_readme_runs_on_gpt2(wheel):
    gpt2 = download("openai-community/gpt2")
    Path("models").mkdir()
    Path("models", "gpt2").symlink_to(gpt2)
    stand_ins = {
        "examples/quickstart.sh": ":",  # it runs below, on the wheel's program
        "tests/run.sh": ":",  # which is what runs this test
        "pip install .": shlex.join(["pip", "install", str(wheel)]),  # to build only once
    }
    run_python = shlex.join(["env", f"PYTHONPATH={TEST_PACKAGES}", "python", "-c", RUN_SNIPPET])
    # Without the wheel's program on the PATH, no other copy may pass for it.
    run_python = f'[ "$(command -v dscheckpoint)" -ef .venv/bin/dscheckpoint ]; {run_python}'
    run("bash", "-c", readme.session(stand_ins, run_python))
    shutil.rmtree("restored/.dscheckpoint-seal")
    assert tree("restored") == tree(gpt2)

    program = Path(".venv", "bin", "dscheckpoint").absolute()
    run(ROOT / "examples" / "quickstart.sh", DSCHECKPOINT_CLI=str(program))

    # The README's repair had nothing to mend.
    sound = tree("gpt2.ckpt")
    with shards_of("gpt2.ckpt")[0].open("r+b") as shard:
        shard.write(bytes(100_000))
    assert attempt(program, "verify", "gpt2.ckpt").returncode == 1
    run(program, "repair", "gpt2.ckpt")
    assert tree("gpt2.ckpt") == sound


@pytest.mark.slow
def test_pip_installs_it_from_the_source_folder():
    install_and_use(*new_environment(), ROOT)


@pytest.mark.slow
def test_the_oldest_versions_that_are_allowed_build_and_run_it(work):
    project = (ROOT / "pyproject.toml").read_text()
    oldest = dict(re.findall(r'"([a-z-]+)>=([0-9.]+)"', project))
    oldest["cmake"] = re.search(r'cmake\.version = ">=([0-9.]+)"', project)[1]
    assert len(oldest) >= 4
    python, pip_install = new_environment()
    # The earliest patch releases may lack a wheel for this Python.
    pins = [f"{name}=={version}.*" for name, version in oldest.items()]
    run(*pip_install, "--only-binary=:all:", *pins)
    cmake = {"CMAKE_EXECUTABLE": str(python.with_name("cmake"))}
    url = commit_working_tree(work / "repository.git")
    install_and_use(
        python, pip_install, "--no-build-isolation", url, **compiler_cache(work), **cmake
    )
