"""The package's side of CUDA transfers, and `bench --gpu`, against the stand-in driver.

torch cannot use that driver. So these tensors are host tensors over the stand-in's addresses, which
nothing can read, and the two questions that the package asks torch are answered here.
"""

import ctypes
import os
import subprocess
from pathlib import Path

import pytest
import torch

import dscheckpoint
from dscheckpoint._arrays import cuda

from ..launch import results_of
from ..support import LAYOUTS, MIB, assert_same, bits


class StandIn:
    def __init__(self, folder):
        self.library = ctypes.CDLL(str(folder / "libcuda.so.1"))
        self.library.stand_in_allocate.restype = ctypes.c_void_p
        self.library.stand_in_make_stream.restype = ctypes.c_void_p
        self.library.stand_in_violations.restype = ctypes.c_char_p
        self.stream = ctypes.c_void_p(self.library.stand_in_make_stream(1, False))
        cuda.gpu_of = lambda tensor: 1 if tensor.data_ptr() >> 56 else None
        cuda.current_stream = lambda _: self.stream.value

    def holding(self, values):
        address = self.library.stand_in_allocate(1, ctypes.c_size_t(values.nbytes))
        memory = (ctypes.c_char * values.nbytes).from_address(address)
        tensor = torch.frombuffer(memory, dtype=values.dtype).view(values.shape)
        self.launch(tensor, values)
        return tensor

    def launch(self, tensor, values):
        address, size = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes)
        self.library.stand_in_launch(self.stream, address, bits(values), size)

    def values_of(self, tensor):
        self.library.stand_in_synchronize()
        values = torch.empty(tensor.shape, dtype=tensor.dtype)
        addresses = (ctypes.c_void_p(each.data_ptr()) for each in (tensor, values))
        self.library.stand_in_peek(*addresses, ctypes.c_size_t(tensor.nbytes))
        return values

    def count(self, what):
        return self.library.stand_in_count(what.encode())


@pytest.fixture
def with_stand_in(cli_binary):
    """Runs a function in a child, as a process cannot unload a driver."""

    def run(function):
        def child(_):
            driver = StandIn(cli_binary.parent / "stand-in")
            function(driver)
            assert driver.library.stand_in_violations() == b""
            assert (driver.count("contexts on 0"), driver.count("cuMemAlloc_v2")) == (0, 0)

        if "libcuda.so.1" in Path("/proc/self/maps").read_text():
            pytest.skip("the real driver is loaded; tests/gpu.sh tests it")
        results_of(child, 1, gloo=False)

    return run


@pytest.mark.parametrize("layout", ["whole", "offset", "transposed", "stepped", "scalar", "empty"])
def test_every_layout_is_saved_and_filled_with_no_call_to_python(with_stand_in, layout):
    def check(driver):
        view, values = LAYOUTS[layout], torch.randn(700, 500)
        dscheckpoint.save(view(driver.holding(values)), "ckpt")
        assert_same(dscheckpoint.load("ckpt"), view(values))
        expected = torch.ones_like(values)
        target = driver.holding(expected)
        view(expected).copy_(view(values))
        dscheckpoint.load("ckpt", into=view(target))
        assert_same(driver.values_of(target), expected)
        moved = driver.count("bytes to host"), driver.count("bytes to device")
        assert moved == (view(values).nbytes,) * 2

    with_stand_in(check)


@pytest.mark.parametrize("save", [dscheckpoint.save, dscheckpoint.save_async])
def test_work_that_is_queued_during_the_walk_is_waited_for(with_stand_in, save):
    def check(driver):
        first, second = driver.holding(torch.zeros(MIB)), driver.holding(torch.zeros(MIB))

        class Late:
            pass

        def encode(_):
            driver.launch(second, torch.ones(MIB))
            return second

        dscheckpoint.register(Late, "late", encode=encode, decode=lambda tensor: tensor)
        first.late = Late()  # an attribute is encoded only after its tensor
        save([first], "ckpt")
        assert_same(dscheckpoint.load("ckpt")[0].late, torch.ones(MIB))
        assert (driver.count("cuStreamCreate"), driver.count("pageable bytes")) == (1, 0)

    with_stand_in(check)


def test_a_failure_of_the_driver_is_raised(with_stand_in):
    def check(driver):
        tensor = driver.holding(torch.zeros(MIB))
        dscheckpoint.save(tensor, "ckpt")
        driver.library.stand_in_fail_call(ctypes.c_uint64(driver.count("calls") // 2))
        with pytest.raises(dscheckpoint.StorageError, match="gave CUDA_ERROR_UNKNOWN"):
            dscheckpoint.save(tensor, "other")
        assert os.listdir() == ["ckpt"]

    with_stand_in(check)


def test_bench_moves_its_file_through_the_gpu(cli_binary):
    command = [cli_binary, "bench", ".", "--gpu", "--use_accelerator_pin_memory", "--validate"]
    command += ["--write_size", "5M"]
    environment = {"LD_LIBRARY_PATH": str(cli_binary.parent / "stand-in")}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and "write" in result.stdout and "read" in result.stdout
    result = subprocess.run(command, env={"CUDA_VISIBLE_DEVICES": ""}, capture_output=True)
    assert result.returncode != 0 and (
        b"NVIDIA's driver" in result.stderr or b"cuInit" in result.stderr
    )
    assert os.listdir() == []


def test_a_background_save_refuses_replicas_that_differ_in_one_byte(cli_binary):
    if "libcuda.so.1" in Path("/proc/self/maps").read_text():
        pytest.skip("the real driver is loaded")

    def work(rank):
        values = torch.zeros(4 << 20, dtype=torch.uint8)
        values[2048] = rank
        replica = StandIn(cli_binary.parent / "stand-in").holding(values)
        group = dscheckpoint.Group(rank=rank, size=2, job="job", timeout=60)
        with pytest.raises(dscheckpoint.UsageError, match="differ"):
            dscheckpoint.save_async({"w": replica}, "ckpt", group=group).wait()

    results_of(work, 2, gloo=False)
