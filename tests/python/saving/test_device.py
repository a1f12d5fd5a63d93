"""The callback path of devices other than CUDA's, with host tensors that are sent down it."""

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
