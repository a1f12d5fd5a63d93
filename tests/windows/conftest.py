"""These tests run in a Windows Python that has the wheel. check_windows_wheel.sh sets them up."""

import os
import shutil
import sys
from pathlib import Path

import pytest

collect_ignore_glob = [] if sys.platform == "win32" else ["test_*.py"]


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    folder = tmp_path / "模型 é"
    folder.mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture(scope="session")
def prepared():
    """The folder with the small disk and the S3 server's files."""
    return Path(os.environ["DSCHECKPOINT_TEST_FOLDER"])


@pytest.fixture
def disk(prepared):
    """An empty folder on a disk of a little over 4 MiB."""
    folder = prepared / "disk" / "test"
    folder.mkdir()
    yield folder
    shutil.rmtree(folder)
