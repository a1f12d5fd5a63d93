"""Memory does not grow with the bytes, nor time faster than the tensors."""

import os
import shutil

import pytest

from .files import MIB, sha256, write_safetensors, write_sparse_safetensors

GB = 10**9


def require_space(size_bytes):
    if shutil.disk_usage(".").free < size_bytes + GB:
        pytest.skip(f"needs {size_bytes // GB + 1} GB of free space")


def peaks(cli, size_bytes, *options):
    """The peak memory of save, verify and load."""
    require_space(2 * size_bytes)
    write_sparse_safetensors("in.safetensors", size_bytes)
    commands = ["save in.safetensors ckpt --compress none", "verify ckpt", "load ckpt out"]
    result = [cli.measure(*command.split(), *options)[0] for command in commands]
    assert os.path.getsize("out/in.safetensors") > size_bytes
    shutil.rmtree("ckpt")
    shutil.rmtree("out")
    return result


def test_a_model_larger_than_256_mib_streams_in_less(cli):
    assert max(peaks(cli, 300 * MIB)) < 256 * MIB


@pytest.mark.slow
def test_peak_memory_is_the_same_for_1_gb_and_10_gb(cli):
    # A buffer counts only once it is used. --lock-step uses them all, however fast the disk is.
    for small, big in zip(peaks(cli, GB, "--lock-step"), peaks(cli, 10 * GB), strict=True):
        assert big < min(256 * MIB, small + 8 * MIB)


@pytest.mark.slow
def test_a_byte_tensor_of_more_than_2_to_the_32_elements_round_trips(cli, backend):
    size_bytes = 2**32 + 1
    require_space(2 * size_bytes)
    write_sparse_safetensors("in.safetensors", size_bytes)
    cli.ok("save", "in.safetensors", "ckpt", "--compress", "none", "--shard-size", "8G", *backend)
    assert cli.ok("inspect", "ckpt")["tensors"][0]["shape"] == [size_bytes]
    cli.ok("load", "ckpt", "out", *backend)
    assert sha256("out/in.safetensors") == sha256("in.safetensors")


def test_ten_times_the_tensors_take_about_ten_times_as_long(cli):
    seconds = {}
    for count in [10_000, 100_000]:
        tensors = {f"layer.{number}.bias": ("F32", [16], bytes(64)) for number in range(count)}
        write_safetensors("in.safetensors", tensors)
        runs = [cli.measure("save", "in.safetensors", f"{count}-{run}") for run in range(3)]
        assert max(peak_bytes for peak_bytes, _ in runs) < 256 * MIB
        seconds[count] = min(used for _, used in runs)
    # Processor time, which a busy machine disturbs least. A quadratic step would give 100.
    assert seconds[100_000] < 20 * seconds[10_000]
