"""These tests have a run of their own, as JAX's threads do not survive the others' forks."""

import jax
import pytest

import dscheckpoint

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    dscheckpoint.set_staging_limit(None)
