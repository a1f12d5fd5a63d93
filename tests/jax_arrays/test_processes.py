"""Several processes, through jax.distributed on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

import dscheckpoint

from .support import matrix, on_mesh


def test_eight_devices_in_two_processes_save_what_two_devices_in_one_load():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    folders = Path(dscheckpoint.__file__).parents[1], Path(__file__).parents[1]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
    command = [sys.executable, "-m", "jax_arrays.job", str(port)]
    jobs = [subprocess.Popen([*command, rank], env=environment) for rank in "01"]
    try:
        assert [job.wait(120) for job in jobs] == [0, 0]
    finally:
        for job in jobs:
            job.kill()

    names = ["tiled", "repeated", "replicated", "on the first", "local"]
    template = jax.ShapeDtypeStruct((64, 48), np.float32, sharding=on_mesh((1, 2), None, "y"))
    loaded = dscheckpoint.load("at-exit", dict.fromkeys(names, template), only=names)
    for seed, name in enumerate(names):
        assert loaded[name].sharding == template.sharding and (loaded[name] == matrix(seed)).all()
    assert sorted(os.listdir()) == ["at-exit", "run"]
