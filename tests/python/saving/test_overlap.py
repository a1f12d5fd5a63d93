"""Overlapped capture: save_async(..., overlap=optimizer)."""

import copy
import gc
import time
import weakref
from pathlib import Path

import pytest
import torch

import dscheckpoint
from dscheckpoint import UsageError
from dscheckpoint._saving import savers

from ..support import CRAWL, MIB, assert_same, has_shard, wait_until


class Training:
    def __init__(self, **options):
        self.model = torch.nn.Sequential(torch.nn.Linear(512, 2048), torch.nn.BatchNorm1d(2048))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), **options)
        self.step()

    def backward(self):
        self.model(torch.randn(4, 512)).sin().sum().backward()

    def step(self):
        self.backward()
        self.optimizer.step()

    def state(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def save(self, path="ckpt", **options):
        return dscheckpoint.save_async(self.state(), path, overlap=self.optimizer, **options)


@pytest.mark.parametrize(
    ("options", "limit"),
    [({}, None), ({"foreach": True}, "2M"), ({"fused": True}, None), ({}, 4096)],
)
def test_training_goes_on_and_the_state_at_the_call_is_saved(options, limit):
    dscheckpoint.set_staging_limit(limit)
    training = Training(**options)
    expected = []
    for number in range(3):
        expected.append(copy.deepcopy(training.state()))
        training.save(str(number))
        training.step()
    for number in range(3):
        assert_same(dscheckpoint.load(str(number)), expected[number])


def test_the_step_waits_for_a_capture_that_is_still_running():
    dscheckpoint.set_staging_limit("64K")  # so that the capture goes at the pace of the writes
    weight = torch.nn.Parameter(torch.ones(2 * MIB))
    weight.grad = torch.ones_like(weight)
    optimizer = torch.optim.SGD([weight], lr=1)
    pending = dscheckpoint.save_async(weight, "ckpt", overlap=optimizer, io=CRAWL)
    assert not pending._native.captured()
    optimizer.step()
    assert not weight.any()
    assert dscheckpoint.load("ckpt").eq(1).all()


def test_a_tensor_that_does_not_count_its_changes_is_copied_at_once():
    training = Training()
    with torch.inference_mode():
        moment = torch.ones(MIB)
        training.optimizer.state["extra"] = {"moment": moment}
        pending = dscheckpoint.save_async(moment, "ckpt", overlap=training.optimizer)
        assert pending._native.captured()
        moment.zero_()
    pending.wait()
    assert dscheckpoint.load("ckpt").eq(1).all()


def test_nothing_is_committed_before_the_fence_and_the_step_alone_releases_it():
    training = Training()
    training.save()
    wait_until(lambda: has_shard("ckpt"))
    time.sleep(0.3)
    assert not Path("ckpt/manifest.json").exists()
    training.step()
    wait_until(Path("ckpt/manifest.json").exists)


@pytest.mark.parametrize("which", ["weight", "moment"])
def test_a_change_before_the_fence_fails_the_save_and_keeps_the_old_one(which):
    training = Training()
    dscheckpoint.save("old", "ckpt")
    pending = training.save(overwrite=True)
    weight = training.model[0].weight
    with torch.no_grad():
        (weight if which == "weight" else training.optimizer.state[weight]["exp_avg"]).mul_(2)
    training.step()
    name = "model.0.weight" if which == "weight" else "optimizer.state.0.exp_avg"
    with pytest.raises(UsageError, match=f"'{name}' was changed before"):
        pending.wait()
    assert dscheckpoint.load("ckpt") == "old"


def test_a_change_to_a_parameter_is_noticed_when_its_data_was_saved():
    weight = torch.nn.Parameter(torch.ones(8))
    dscheckpoint.save_async(weight.data, "ckpt", overlap=torch.optim.SGD([weight]))
    with torch.no_grad():
        weight += 1
    with pytest.raises(UsageError, match="was changed"):
        dscheckpoint.wait()


def test_a_flat_buffer_that_starts_with_a_parameter_is_copied_first():
    flat = torch.zeros(MIB)
    optimizer = torch.optim.SGD([torch.nn.Parameter(flat[:8])])
    dscheckpoint.save_async(flat, "ckpt", overlap=optimizer)
    flat[8:] = 1
    assert not dscheckpoint.load("ckpt").any()


def test_after_a_fence_by_hand_the_tensors_may_change():
    training = Training()
    expected = copy.deepcopy(training.state())
    training.save().fence()
    torch.nn.init.zeros_(training.model[0].weight)
    assert_same(dscheckpoint.load("ckpt"), expected)


def test_a_load_into_the_model_fences_first():
    training = Training()
    dscheckpoint.save(Training().model.state_dict(), "other")
    expected = copy.deepcopy(training.state())
    with dscheckpoint.Manager("run") as run:
        run.save_async(1, training.state(), overlap=training.optimizer)
        dscheckpoint.load("other", into=training.model.state_dict())
        assert_same(run.restore_latest(), (1, expected))


def test_any_of_several_optimizers_is_a_fence_and_sparse_state_is_no_obstacle():
    weights = [torch.nn.Parameter(torch.ones(4)) for _ in range(2)]
    optimizers = [torch.optim.SGD([weight], lr=1) for weight in weights]
    optimizers[0].state[weights[0]]["momentum_buffer"] = torch.ones(4).to_sparse()
    weights[1].grad = torch.ones(4)
    dscheckpoint.save_async(weights, "ckpt", overlap=optimizers)
    optimizers[1].step()
    assert [weight.tolist() for weight in dscheckpoint.load("ckpt")] == [[1] * 4] * 2


def test_a_finished_save_keeps_nothing_alive():
    training = Training()
    pending = training.save()
    pending.wait()
    weight = weakref.ref(training.model[0].weight)
    del training
    gc.collect()
    assert weight() is None


def test_ctrl_c_as_the_call_returns_leaves_no_save_without_a_fence():
    weight = torch.nn.Parameter(torch.ones(2 * MIB))
    dscheckpoint.set_staging_limit("64K")
    native = savers.default.native

    class Interrupted:
        def save(self, *arguments):
            native.save(*arguments)
            raise KeyboardInterrupt

    savers.default.native = Interrupted()
    with pytest.raises(KeyboardInterrupt):
        dscheckpoint.save_async(weight, "ckpt", overlap=torch.optim.SGD([weight]), io=CRAWL)
    torch.nn.init.zeros_(weight)
    dscheckpoint.wait()
    assert dscheckpoint.load("ckpt").eq(1).all()


def test_overlap_takes_only_optimizers():
    with pytest.raises(UsageError, match="optimizer"):
        dscheckpoint.save_async(torch.ones(1), "ckpt", overlap=True)


def test_accelerates_optimizer_waits_for_the_capture():
    from accelerate import Accelerator

    training = Training()
    training.optimizer = Accelerator(cpu=True).prepare(training.optimizer)
    expected = copy.deepcopy(training.state())
    pending = training.save(io=CRAWL)
    training.step()
    assert pending._overlap is None  # the step was its fence
    pending.wait()
    assert_same(dscheckpoint.load("ckpt"), expected)


def test_an_optimizer_that_runs_no_hooks_starts_no_save():
    class Hookless(torch.optim.Optimizer):
        def __init__(self):
            self.param_groups, self.state = [], {}

    with pytest.raises(UsageError, match="runs no hooks"):
        dscheckpoint.save_async(1, "ckpt", overlap=Hookless())
    dscheckpoint.wait()
    assert not Path("ckpt").exists()


def test_a_fused_step_of_an_optimizer_that_was_not_named_waits_too():
    dscheckpoint.set_staging_limit("64K")
    weight = torch.nn.Parameter(torch.ones(2 * MIB))
    weight.grad = torch.ones_like(weight)
    named, other = torch.optim.SGD([weight]), torch.optim.AdamW([weight], lr=1, fused=True)
    unrelated = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])
    pending = dscheckpoint.save_async(weight.detach(), "ckpt", overlap=named, io=CRAWL)
    unrelated.step()
    assert pending._overlap is not None
    other.step()
    assert_same(dscheckpoint.load("ckpt"), torch.ones(2 * MIB))


def test_saves_do_not_recompile_a_compiled_step():
    training, graphs = Training(), []
    step = torch.compile(
        training.optimizer.step, backend=lambda graph, _: graphs.append(1) or graph
    )
    counts = []
    for number in range(4):
        expected = copy.deepcopy(training.state())
        pending = training.save(str(number))
        step()
        assert pending._overlap is None
        assert_same(dscheckpoint.load(str(number)), expected)
        step()
        counts.append((len(graphs), torch._dynamo.utils.counters["frames"]["total"]))
    assert counts[0][0] > 0 and counts[1:] == counts[:1] * 3


def test_an_optimizer_that_moves_its_parameters_outside_a_step_has_them_copied_at_once():
    from schedulefree import AdamWScheduleFree

    class Swapping(AdamWScheduleFree):
        def eval(self):
            weight.data.zero_()  # which no version counter sees

    dscheckpoint.set_staging_limit("64K")
    for kind in (AdamWScheduleFree, Swapping):
        weight = torch.nn.Parameter(torch.ones(MIB // 4))
        optimizer = kind([weight], lr=1)
        optimizer.train()
        for _ in range(2):
            weight.grad = torch.ones_like(weight)
            optimizer.step()
        expected = weight.detach().clone()
        pending = dscheckpoint.save_async(
            weight.detach(), "ckpt", True, overlap=optimizer, io=CRAWL
        )
        optimizer.eval()
        pending.wait()
        assert_same(dscheckpoint.load("ckpt"), expected)


def test_a_fused_step_on_a_part_of_a_captured_tensor_waits_too():
    dscheckpoint.set_staging_limit("64K")
    flat = torch.nn.Parameter(torch.ones(MIB))
    part = torch.nn.Parameter(flat.data[-8:])
    part.grad = torch.ones(8)
    dscheckpoint.save_async(flat, "ckpt", overlap=torch.optim.SGD([flat]), io=CRAWL)
    torch.optim.AdamW([part], lr=1, fused=True).step()
    assert dscheckpoint.load("ckpt").eq(1).all()
