import os
import socket

import pytest

from cli.program import Program

from . import jobs
from .volumes import KINDS, kinds_except


@pytest.fixture(scope="session", autouse=True)
def isolation():
    """The SFTP server asks for no password, so it must never start on the machine's network."""
    if os.geteuid() != 0 or [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.exit("these tests need namespaces of their own: use tests/run.sh filesystems", 2)


@pytest.fixture(params=kinds_except())
def kind(request):
    """A test that is not for all kinds of volume parametrizes `kind` itself."""
    return request.param


@pytest.fixture
def volume(kind, tmp_path):
    volume = KINDS[kind](tmp_path)
    try:
        volume.create()
        volume.mount()
        yield volume
    finally:
        volume.destroy()


@pytest.fixture
def cli(cli_binary, volume):
    """Its processes end before the volume is unmounted."""
    program = Program(cli_binary)
    yield program
    program.kill_started()


@pytest.fixture
def start(volume):
    """Starts one of jobs.py's jobs. It ends before the volume is unmounted."""
    started = []

    def start(job, *arguments):
        started.append(jobs.start(job, *arguments))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()
