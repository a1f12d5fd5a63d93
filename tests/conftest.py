"""Marks and fixtures that every pytest suite may use."""

import os
import signal
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent

# These have stages of their own in run.sh.
collect_ignore = [
    "bare_root",
    "browser",
    "buckets",
    "filesystems",
    "jax_arrays",
    "network",
    "titan",
]


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has it ignored
    config.addinivalue_line("markers", "slow: moves gigabytes, or takes minutes")
    config.addinivalue_line("markers", "models: downloads a published model")
    config.addinivalue_line("markers", "linux: says nothing about the Windows program")


@pytest.fixture(scope="session")
def cli_binary():
    path = Path(os.environ.get("DSCHECKPOINT_CLI", ROOT / "build" / "dscheckpoint")).resolve()
    if not path.is_file():
        pytest.fail(f"{path} is missing: build it, or name it in DSCHECKPOINT_CLI", pytrace=False)
    return path
