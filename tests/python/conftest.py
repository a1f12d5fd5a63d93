import importlib
import json
import shutil
import subprocess

import pytest
import torch

import dscheckpoint

# OpenMP's threads do not survive a fork.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    """Runs each test in a folder of its own. A failed save that it never noticed fails it."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    yield tmp_path
    try:
        dscheckpoint.set_staging_limit(None)
    finally:
        shutil.rmtree(tmp_path, ignore_errors=True)


@pytest.fixture
def jobs():
    """The module with the Trainer's and Accelerate's jobs, which takes seconds to import."""
    return importlib.import_module(".trainer_jobs", __package__)


@pytest.fixture
def cli(cli_binary):
    def run(command, *arguments, exit_code=0):
        result = subprocess.run([cli_binary, command, "--json", *arguments], capture_output=True)
        assert result.returncode == exit_code, result.stdout + result.stderr
        return json.loads(result.stdout)

    return run
