"""The staged path of tensors that are not in host memory.

Each shared test runs on a GPU if there is one, and on host tensors that are sent down that path.
"""

import pytest
import torch

import dscheckpoint
from dscheckpoint._arrays import device as _device
from dscheckpoint._arrays import torch as _torch

from .support import MIB, assert_same, names_in

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a CUDA device")


@pytest.fixture
def staged_host(monkeypatch):
    def staged(memory):
        return lambda tensor, marks: _torch._device_view(
            tensor, *_torch._describe(tensor), memory(tensor, marks)
        )

    monkeypatch.setattr(_torch, "source", staged(_device.DeviceSource))
    monkeypatch.setattr(_torch, "target", staged(_device.DeviceSink))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    if request.param == "cpu":
        request.getfixturevalue("staged_host")
    return request.param


LAYOUTS = {
    "whole": lambda base: base,
    "offset": lambda base: base[3:],
    "transposed": lambda base: base[3:].T,
    "stepped": lambda base: base[1::2, 5::3],
    "conjugate": lambda base: base.conj(),
    "negated": lambda base: base.conj().imag,
    "scalar": lambda base: base[2, 2],
    "empty": lambda base: base[:0],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("block_size", ["64K", "4M"])
def test_every_layout_is_saved_and_filled_and_its_neighbours_stay(device, layout, block_size):
    view = LAYOUTS[layout]
    base = torch.randn(700, 500, dtype=torch.complex64, device=device)
    dscheckpoint.save(view(base), "ckpt", io=dscheckpoint.IoOptions(block_size=block_size))
    assert_same(dscheckpoint.load("ckpt", map_location="cpu"), view(base).cpu())
    target, expected = torch.ones_like(base), torch.ones_like(base)
    view(expected).copy_(view(base))
    dscheckpoint.load("ckpt", into=view(target))
    assert_same(target, expected)


def test_interleaved_targets_are_both_filled(device):
    saved = torch.randn(2, MIB // 2, device=device)
    dscheckpoint.save([saved[0], saved[1]], "ckpt")
    target = torch.zeros(MIB // 2, 2, device=device)
    dscheckpoint.load("ckpt", into=[target[:, 0], target[:, 1]])
    assert torch.equal(target.T, saved)


@pytest.mark.parametrize("limit", [None, "1M"])
@pytest.mark.parametrize("overlapped", [False, True])
def test_a_background_save_holds_the_values_at_the_call(device, limit, overlapped):
    dscheckpoint.set_staging_limit(limit)
    weight = torch.nn.Parameter(torch.randn(MIB, device=device))
    weight.grad = torch.ones_like(weight)
    optimizer = torch.optim.SGD([weight], lr=1)
    expected = weight.detach().clone()
    dscheckpoint.save_async(weight.detach(), "ckpt", overlap=optimizer if overlapped else None)
    optimizer.step()
    loaded = dscheckpoint.load("ckpt")
    assert loaded.device == weight.device
    assert_same(loaded, expected)


@pytest.mark.parametrize("background", [False, True])
def test_a_failed_copy_fails_the_save(staged_host, monkeypatch, background):
    def fail(*_):
        raise RuntimeError("device lost")

    monkeypatch.setattr(_device.DeviceSource, "__call__", fail)
    with pytest.raises(dscheckpoint.StorageError, match="device lost"):
        if background:
            dscheckpoint.save_async(torch.ones(MIB), "ckpt").wait()
        else:
            dscheckpoint.save(torch.ones(MIB), "ckpt")
    assert names_in(".") == []


@needs_gpu
def test_ten_queued_saves_and_a_load_allocate_nothing_on_the_gpu():
    weights = torch.randn(2, 2048, 1024, device="cuda")
    state = [weights[0], weights[1].T]
    dscheckpoint.set_staging_limit("20M")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for number in range(10):
        dscheckpoint.save_async(state, str(number))
    dscheckpoint.load("9", into=state)
    assert torch.cuda.max_memory_allocated() == before


@needs_gpu
def test_a_save_comes_after_the_work_queued_on_the_callers_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.zeros(MIB, device="cuda")
        torch.cuda._sleep(1_000_000_000)
        tensor.fill_(7)
        dscheckpoint.save_async(tensor, "ckpt")
    assert dscheckpoint.load("ckpt", map_location="cpu").eq(7).all()
