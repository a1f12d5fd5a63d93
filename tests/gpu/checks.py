"""Tests on a real GPU. They use unittest, so that a machine with only torch can run them."""

import contextlib
import copy
import ctypes
import importlib.util
import os
import tempfile
import unittest

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import dscheckpoint

from .device import DEVICE, ON_GPU

MIB = 1 << 20
needs_gpu = unittest.skipUnless(ON_GPU, "it cannot be rehearsed")


def keep_busy():
    if ON_GPU:
        torch.cuda._sleep(500_000_000)


def side_stream():
    return torch.cuda.stream(torch.cuda.Stream()) if ON_GPU else contextlib.nullcontext()


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


class Checks(unittest.TestCase):
    def setUp(self):
        self.enterContext(contextlib.chdir(self.enterContext(tempfile.TemporaryDirectory())))
        self.addCleanup(dscheckpoint.set_staging_limit, None)

    def test_dtypes_and_layouts_return_to_their_device(self):
        base = torch.randn(1500, 1000, device=DEVICE)
        state = {
            "bf16": base.bfloat16(),
            "small": [torch.randn(7, device=DEVICE) for _ in range(500)],
            "transposed": base.T,
            "stepped": base[1::2, 5::3],
            "channels last": base.view(50, 30, 40, 25).to(memory_format=torch.channels_last),
            "broadcast": base[0].expand(9, -1),
            "conjugate": torch.complex(base, base).conj(),
            "empty": base[:0],
        }
        for save in (dscheckpoint.save, dscheckpoint.save_async):
            save(state, save.__name__)
            assert_equal(dscheckpoint.load(save.__name__), state)

    def test_targets_are_filled_and_their_neighbours_stay(self):
        saved = torch.randn(700, 300, dtype=torch.complex64)
        dscheckpoint.save({"w": saved}, "ckpt")
        for view in (lambda t: t[:, 100:400], lambda t: t[:, ::2], lambda t: t.conj()[:, :300]):
            target = torch.ones(700, 600, dtype=saved.dtype, device=DEVICE)
            expected = target.clone()
            view(expected).copy_(saved)
            dscheckpoint.load("ckpt", into={"w": view(target)})
            assert_equal(target, expected)
        part = dscheckpoint.load("ckpt", None, None, DEVICE, slices={"w": (slice(9), slice(5, 50))})
        assert_equal(part["w"].cpu(), saved[:9, 5:50])

    def test_a_save_and_a_load_wait_for_a_busy_stream(self):
        for stream in (contextlib.nullcontext(), side_stream()):
            with stream:
                tensor = torch.zeros(8 * MIB, device=DEVICE)
                keep_busy()
                tensor.fill_(7)
                dscheckpoint.save_async(tensor, "ckpt", overwrite=True)
                tensor.fill_(8)
                dscheckpoint.wait()
                keep_busy()
                tensor.fill_(9)
                dscheckpoint.load("ckpt", into=tensor)
                self.assertTrue(tensor.eq(7).all())

    def test_fused_adamw_goes_on_during_an_overlapped_capture(self):
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(8))).to(DEVICE)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for limit in (None, "8M"):
            dscheckpoint.set_staging_limit(limit)
            expected = {}
            for step in range(3):
                model(torch.randn(4, 1024, device=DEVICE)).square().sum().backward()
                keep_busy()
                optimizer.step()
                state = [model.state_dict(), optimizer.state_dict()["state"]]
                expected[f"{limit}-{step}"] = copy.deepcopy(state)
                dscheckpoint.save_async(state, f"{limit}-{step}", overlap=optimizer)
            optimizer.step()
            for path, state in expected.items():
                assert_equal(dscheckpoint.load(path), state)

    def test_a_pending_collective_of_one_rank_is_waited_for(self):
        os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        backend, store = "nccl" if ON_GPU else "gloo", dist.FileStore(os.path.abspath("store"), 1)
        dist.init_process_group(backend, store=store, rank=0, world_size=1)
        self.addCleanup(dist.destroy_process_group)
        values = torch.randn(2048, 1024, device=DEVICE)
        spread = distribute_tensor(values, init_device_mesh(DEVICE.type, (1,)), [Shard(0)])
        gathered = torch.zeros_like(values)
        keep_busy()
        dist.all_gather([gathered], values, async_op=True).wait()
        dscheckpoint.save_async([gathered, spread], "ckpt", group=dscheckpoint.Group())
        assert_equal(dscheckpoint.load("ckpt"), [values, values])

    @unittest.skipUnless(importlib.util.find_spec("lightning"), "it needs Lightning")
    def test_a_lightning_module_returns_to_its_device(self):
        from lightning.pytorch import __version__
        from lightning.pytorch.demos.boring_classes import BoringModel

        from dscheckpoint.lightning import CheckpointIO, load_from_checkpoint

        weights = BoringModel().to(DEVICE).state_dict()
        checkpoint = {"state_dict": weights, "pytorch-lightning_version": __version__}
        CheckpointIO().save_checkpoint(checkpoint, "ckpt")
        self.assertEqual(load_from_checkpoint(BoringModel, "ckpt").device, DEVICE)
        self.assertEqual(load_from_checkpoint(BoringModel, "ckpt", "cpu").device.type, "cpu")

    @needs_gpu
    def test_nothing_is_allocated_on_the_gpu_and_no_other_gets_a_context(self):
        weights = torch.randn(2, 2048, 1024, device=DEVICE)
        state = [weights[0], weights[1].T]
        dscheckpoint.set_staging_limit("20M")
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        for number in range(10):
            dscheckpoint.save_async(state, str(number))
        dscheckpoint.load("9", into=state)
        self.assertEqual(torch.cuda.max_memory_allocated(), before)
        flags, active = ctypes.c_uint(), ctypes.c_int()
        state_of = ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxGetState
        for device in range(torch.cuda.device_count()):
            self.assertEqual(state_of(device, ctypes.byref(flags), ctypes.byref(active)), 0)
            self.assertEqual(active.value, device == DEVICE.index)
