"""The callback path of devices other than CUDA's, with host tensors that are sent down it."""

import threading
import time

import pytest
import torch

import dscheckpoint
from dscheckpoint._arrays import device as _device
from dscheckpoint._arrays import torch as _torch

from ..support import LAYOUTS, MIB, assert_same, names_in


@pytest.fixture(autouse=True)
def by_callback(monkeypatch):
    def staged(memory):
        return lambda views, tensor: views._by_callback(
            tensor, *_torch._describe(tensor), memory(tensor)
        )

    monkeypatch.setattr(_torch._Devices, "source", staged(_device.DeviceSource))
    monkeypatch.setattr(_torch._Devices, "target", staged(_device.DeviceSink))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("block_size", ["64K", "4M"])
def test_every_layout_is_saved_and_filled_and_its_neighbours_stay(layout, block_size):
    view = LAYOUTS[layout]
    base = torch.randn(700, 500, dtype=torch.complex64)
    dscheckpoint.save(view(base), "ckpt", io=dscheckpoint.IoOptions(block_size=block_size))
    assert_same(dscheckpoint.load("ckpt", map_location="cpu"), view(base).cpu())
    target, expected = torch.ones_like(base), torch.ones_like(base)
    view(expected).copy_(view(base))
    dscheckpoint.load("ckpt", into=view(target))
    assert_same(target, expected)


def test_interleaved_targets_are_both_filled():
    saved = torch.randn(2, MIB // 2)
    dscheckpoint.save([saved[0], saved[1]], "ckpt")
    target = torch.zeros(MIB // 2, 2)
    dscheckpoint.load("ckpt", into=[target[:, 0], target[:, 1]])
    assert torch.equal(target.T, saved)


@pytest.mark.parametrize("limit", [None, "1M"])
@pytest.mark.parametrize("overlapped", [False, True])
def test_a_background_save_holds_the_values_at_the_call(limit, overlapped):
    dscheckpoint.set_staging_limit(limit)
    weight = torch.nn.Parameter(torch.randn(MIB))
    weight.grad = torch.ones_like(weight)
    optimizer = torch.optim.SGD([weight], lr=1)
    expected = weight.detach().clone()
    dscheckpoint.save_async(weight.detach(), "ckpt", overlap=optimizer if overlapped else None)
    optimizer.step()
    loaded = dscheckpoint.load("ckpt")
    assert loaded.device == weight.device
    assert_same(loaded, expected)


@pytest.mark.parametrize("background", [False, True])
def test_a_failed_copy_fails_the_save(monkeypatch, background):
    def fail(*_):
        raise RuntimeError("device lost")

    monkeypatch.setattr(_device.DeviceSource, "__call__", fail)
    with pytest.raises(dscheckpoint.StorageError, match="device lost"):
        if background:
            dscheckpoint.save_async(torch.ones(MIB), "ckpt").wait()
        else:
            dscheckpoint.save(torch.ones(MIB), "ckpt")
    assert names_in(".") == []


class MpsLikeCopies:
    """Holds host tensors to the rule of torch's MPS backend: one call at a time."""

    def __init__(self, monkeypatch):
        assert _device.is_single_threaded(torch.device("mps"))
        monkeypatch.setattr(_device, "_SINGLE_THREADED", {"cpu"})
        self.calls = self.collisions = 0
        self.busy = threading.Lock()
        for name in ("copy_", "cpu", "set_"):
            monkeypatch.setattr(torch.Tensor, name, self._watched(getattr(torch.Tensor, name)))

    def _watched(self, method):
        def call(*arguments):
            self.calls += 1
            if not self.busy.acquire(blocking=False):
                self.collisions += 1
                return method(*arguments)
            try:
                time.sleep(0.002)  # lets another worker in, if anything does
                return method(*arguments)
            finally:
                self.busy.release()

        return call


def test_tensors_on_mps_are_copied_by_one_thread_at_a_time(monkeypatch):
    state = {str(index): torch.randn(256, 256) for index in range(8)}
    state |= {name + "t": tensor.clone().T for name, tensor in state.items()}
    target = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    io = dscheckpoint.IoOptions(block_size="64K", threads=4)
    mps = MpsLikeCopies(monkeypatch)
    dscheckpoint.save(state, "ckpt", shard_size="256K", io=io)
    dscheckpoint.load("ckpt", into=target, io=io)
    assert mps.calls > 100 and mps.collisions == 0
    assert_same(target, state)


def test_tensors_on_mps_are_not_copied_while_training_goes_on(monkeypatch):
    weight = torch.nn.Parameter(torch.randn(MIB))
    expected = weight.detach().clone()
    mps = MpsLikeCopies(monkeypatch)
    pending = dscheckpoint.save_async(weight.detach(), "ckpt", overlap=torch.optim.SGD([weight]))
    calls = mps.calls
    with torch.no_grad():
        weight.zero_()  # this would fail a save that had put the copy off
    pending.wait()
    assert mps.calls == calls > 0
    assert_same(dscheckpoint.load("ckpt"), expected)
