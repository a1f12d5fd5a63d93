import multiprocessing
import os
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

from cli.program import Program

from .support import PROTOCOL, Job


class Views(NamedTuple):
    """One folder, as each client and the server see it."""

    a: Path
    b: Path
    server: Path


@pytest.fixture(scope="session", autouse=True)
def guest():
    if not PROTOCOL:
        pytest.exit("these tests run in a guest of their own: use tests/run.sh network", 2)
    # A new NFS server grants no lock during its grace period, which no test's timeout allows for.
    subprocess.run(["flock", "/run/a/first-lock", "true"], check=True)


@pytest.fixture
def views():
    """Each test has a folder directly below the mount, which neither client has looked at."""
    server = Path(tempfile.mkdtemp(dir="/run/export"))
    views = Views(Path("/run/a", server.name), Path("/run/b", server.name), server)
    for view in views:
        os.listdir(view.parent)
    yield views
    subprocess.run(["rm", "-rf", server], check=True)


@pytest.fixture
def cli(cli_binary):
    program = Program(cli_binary)
    yield program
    program.kill_started()


@pytest.fixture
def start(views):
    """Starts a Job. One that is forked is killed at the end of the test at the latest."""
    yield Job
    for process in multiprocessing.active_children():
        process.kill()
        process.join()
