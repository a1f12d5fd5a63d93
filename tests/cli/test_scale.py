"""Large inputs stream. tests/bench has the figures."""

import os
import shutil

import pytest

from .files import MIB, sha256, write_safetensors, write_sparse_safetensors

GB = 10**9


def require_space(size_bytes):
    if shutil.disk_usage(".").free < size_bytes + GB:
        pytest.skip(f"needs {size_bytes // GB + 1} GB of free space")


def peaks(cli, size_bytes):
    """The peak memory of save, verify and load."""
    require_space(2 * size_bytes)
    write_sparse_safetensors("in.safetensors", size_bytes)
    commands = ["save in.safetensors ckpt --compress none", "verify ckpt", "load ckpt out"]
    result = [cli.peak_bytes(*command.split()) for command in commands]
    assert os.path.getsize("out/in.safetensors") > size_bytes
    shutil.rmtree("ckpt")
    shutil.rmtree("out")
    return result


def test_a_model_larger_than_256_mib_streams_in_less(cli):
    assert max(peaks(cli, 300 * MIB)) < 256 * MIB


@pytest.mark.slow
def test_a_byte_tensor_of_more_than_2_to_the_32_elements_round_trips(cli, backend):
    size_bytes = 2**32 + 1
    require_space(2 * size_bytes)
    write_sparse_safetensors("in.safetensors", size_bytes)
    cli.ok("save", "in.safetensors", "ckpt", "--compress", "none", "--shard-size", "8G", *backend)
    assert cli.ok("inspect", "ckpt")["tensors"][0]["shape"] == [size_bytes]
    cli.ok("load", "ckpt", "out", *backend)
    assert sha256("out/in.safetensors") == sha256("in.safetensors")


def test_100_000_tensors_save_in_less_than_256_mib(cli):
    tensors = {f"layer.{number}.bias": ("F32", [16], bytes(64)) for number in range(100_000)}
    write_safetensors("in.safetensors", tensors)
    assert cli.peak_bytes("save", "in.safetensors", "ckpt") < 256 * MIB
