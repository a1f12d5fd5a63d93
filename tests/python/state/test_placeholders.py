"""Tensors that only stand for weights are neither saved nor filled."""

import importlib
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp

import dscheckpoint
from dscheckpoint import CheckpointWarning, UsageError
from dscheckpoint import dcp as adapter

from ..adapters.test_deepspeed import JOBS, PRELOAD
from ..launch import results_of
from ..support import assert_same, names_in, round_trip

ADVICE = r"ZeRO-3.*dscheckpoint\.deepspeed\.install"


def test_a_parameter_with_a_ds_id_and_no_elements_is_refused():
    weight = torch.nn.Parameter(torch.empty(0))
    assert round_trip(weight).shape == (0,)
    weight.ds_id = 0
    with pytest.raises(UsageError, match=rf"state\['w'\].*{ADVICE}"):
        dscheckpoint.save({"w": weight}, "other")
    with pytest.raises(UsageError, match=ADVICE):
        dscheckpoint.load("ckpt", into=weight)
    weight.ds_numel = 0
    assert round_trip(weight).shape == (0,)


def save_a_partitioned_model(_):
    jobs = importlib.import_module(JOBS)
    engine = jobs.start(3, install=False)
    model = engine.module
    for state in (model.state_dict(), model.state_dict(keep_vars=True), list(model.parameters())):
        with pytest.raises(UsageError, match=ADVICE):
            dscheckpoint.save(state, "ckpt")
    with pytest.raises(dcp.CheckpointException, match=ADVICE):
        dcp.save(model.state_dict(), storage_writer=adapter.StorageWriter("ckpt"), no_dist=True)
    assert names_in(".") == []

    with pytest.warns(CheckpointWarning, match=ADVICE):
        dscheckpoint.save({name: x.clone() for name, x in model.state_dict().items()}, "copies")
    with pytest.raises(UsageError, match=ADVICE):
        dscheckpoint.load("copies", into=model.state_dict())

    warnings.simplefilter("error", CheckpointWarning)
    with jobs.deepspeed.zero.GatheredParameters(list(model.parameters())):
        assert_same(round_trip(list(model.parameters())), list(model.parameters()))
    jobs.adapter.install(engine)
    engine.save_checkpoint("run")


def test_a_real_zero_3_model_is_refused_until_it_is_gathered_or_the_adapter_saves_it():
    results_of(save_a_partitioned_model, 1, preload=PRELOAD)


def test_a_lazy_module_is_refused_until_it_has_run():
    lazy = torch.nn.LazyLinear(2)
    dscheckpoint.save(torch.nn.Linear(2, 2).state_dict(), "ckpt")
    with pytest.raises(UsageError, match="run the lazy module"):
        dscheckpoint.load("ckpt", into=lazy.state_dict())
    lazy(torch.ones(2))
    dscheckpoint.load("ckpt", into=lazy.state_dict())
