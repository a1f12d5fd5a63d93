"""A bare root with the manylinux wheel installed. tests/scripts/wheel.sh provides both."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

WHEEL = Path(os.environ["DSCHECKPOINT_WHEEL"])
BARE_ROOT = Path(os.environ["DSCHECKPOINT_BARE_ROOT"])


class Root:
    """Runs commands in the bare root, which they cannot change.

    `folder` is their home and working folder, and its `etc` is their /etc. `environment` is the
    folder of a virtual environment, which they see as /opt.
    """

    wheel = Path("/srv", WHEEL.name)

    def __init__(self, folder, environment):
        self.folder, self.environment = folder, environment
        shutil.copytree(BARE_ROOT / "etc", folder / "etc", symlinks=True)

    def attempt(self, *command, **variables):
        mounts = [
            *("--ro-bind", BARE_ROOT, "/", "--dev", "/dev", "--proc", "/proc"),
            *("--tmpfs", "/tmp", "--tmpfs", "/srv", "--ro-bind", WHEEL, self.wheel),
            *("--bind", self.folder, "/home", "--bind", self.folder / "etc", "/etc"),
            *("--bind", self.environment, "/opt", "--chdir", "/home"),
        ]
        usual = {
            "HOME": "/home",
            "PATH": "/opt/bin:/usr/bin:/usr/sbin",
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": "/mnt",
            "PIP_NO_COMPILE": "1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        settings = [f"{name}={value}" for name, value in (usual | variables).items()]
        whole = ["bwrap", *mounts, "/usr/bin/env", "-i", *settings, *command]
        return subprocess.run(whole, capture_output=True, text=True, timeout=300)

    def run(self, *command, **variables):
        result = self.attempt(*command, **variables)
        assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
        return result.stdout


@pytest.fixture(scope="session")
def environment(tmp_path_factory):
    root = Root(tmp_path_factory.mktemp("home"), tmp_path_factory.mktemp("environment"))
    root.run("python3", "-m", "venv", "/opt")
    root.run("pip", "install", root.wheel)
    return root.environment


@pytest.fixture
def root(tmp_path, environment, monkeypatch):
    """The test shares its working folder with the commands."""
    monkeypatch.chdir(tmp_path)
    return Root(tmp_path, environment)
