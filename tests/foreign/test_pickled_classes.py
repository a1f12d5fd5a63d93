"""What torch.load(weights_only=True) opens beyond dense tensors, and the text protocols."""

import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torchao import quantization

import dscheckpoint
from cli.program import USAGE
from python.support import assert_same

from .support import converted, found_in

pytestmark = pytest.mark.filterwarnings(
    "ignore:Sparse", "ignore:torch.quantize", "ignore::DeprecationWarning"
)


class Mode(enum.IntEnum):
    FAST = 1
    EXACT = 2


@dataclasses.dataclass
class Settings:
    mode: Mode
    prior: torch.Tensor


class Tagged(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    def __new__(cls, inner, note):
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape)
        self.inner, self.note = inner, note
        return self

    @classmethod
    def __torch_dispatch__(cls, *arguments):
        raise NotImplementedError


class MakesFolder:
    def __init__(self, name=None):
        if name:
            os.mkdir(name)

    def __reduce__(self):
        return MakesFolder, ("ran",)


def both_ways(cli, state):
    torch.save(state, "a.pt")
    return dscheckpoint.torch.load("a.pt"), converted(cli, "a.pt")


def quantized_layer(config, seed):
    torch.manual_seed(seed)
    layer = torch.nn.Linear(64, 32, dtype=torch.bfloat16)
    quantization.quantize_(layer, config)
    return layer


@pytest.mark.parametrize(
    "config",
    [
        quantization.Int8WeightOnlyConfig(),
        quantization.Int8DynamicActivationInt8WeightConfig(),
        quantization.IntxWeightOnlyConfig(weight_dtype=torch.int4),
        quantization.Float8WeightOnlyConfig(),
    ],
    ids=lambda config: type(config).__name__,
)
def test_a_torchao_model_computes_what_it_did(cli, config):
    layer, batch = quantized_layer(config, 0), torch.randn(3, 64, dtype=torch.bfloat16)
    for found in both_ways(cli, {"state": layer.state_dict(), "parameter": layer.weight}):
        assert type(found["state"]["weight"]) is type(layer.weight) is not torch.nn.Parameter
        assert isinstance(found["parameter"], torch.nn.Parameter)
        other = quantized_layer(config, 1)
        other.load_state_dict(found["state"], assign=True)
        assert torch.equal(other(batch), layer(batch))
    assert not dscheckpoint.diff("a.pt", "ckpt")
    dscheckpoint.save(found, "again")


def test_a_torchao_tensor_is_filled_in_place():
    layer, other = (quantized_layer(quantization.Int8WeightOnlyConfig(), seed) for seed in (0, 1))
    torch.save(layer.state_dict(), "a.pt")
    dscheckpoint.load("a.pt", into=other.state_dict())
    assert torch.equal(other.weight.dequantize(), layer.weight.dequantize())


def test_sparse_and_quantised_tensors_come_back(cli):
    matrix = torch.randn(4, 6).relu()
    scales, zeros = torch.rand(4) + 0.1, torch.arange(4)
    state = {
        "coo": matrix.to_sparse(),
        "loose": torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (3,), check_invariants=True),
        "csr": matrix.to_sparse_csr(),
        "csc": matrix.to_sparse_csc(),
        "bsr": matrix.to_sparse_bsr((2, 2)),
        "parameter": torch.nn.Parameter(matrix.to_sparse()),
        "whole": torch.quantize_per_tensor(matrix, 0.1, 3, torch.qint8),
        "channels": torch.quantize_per_channel(matrix, scales, zeros, 0, torch.quint8),
        "constants": [torch.sparse_csr, torch.per_channel_affine, torch.uint4],
    }
    for found in both_ways(cli, state):
        assert {name: repr(each) for name, each in found.items()} == {
            name: repr(each) for name, each in state.items()
        }
        assert not found["loose"].is_coalesced()


def test_attributes_come_back(cli):
    weight, ordered = torch.nn.Parameter(torch.ones(2)), collections.OrderedDict(a=1)
    weight.scale, ordered.note = torch.full((1,), 3.0), "kept"
    view = weight.detach()
    view.group = 7
    for found in both_ways(cli, {"w": weight, "same": weight, "view": view, "ordered": ordered}):
        assert_same(vars(found["w"]), {"scale": weight.scale})
        assert found["same"] is found["w"] and vars(found["view"]) == {"group": 7}
        assert found["view"].data_ptr() == found["w"].data_ptr()
        assert vars(found["ordered"]) == {"note": "kept"}


def test_enums_of_imported_modules_come_back(cli):
    for found in both_ways(cli, {"mode": Mode.EXACT, Mode.FAST: decimal.Decimal("0.1")}):
        assert found["mode"] is Mode.EXACT and found[Mode.FAST] == decimal.Decimal("0.1")


def test_other_classes_come_back_only_if_they_are_safe_globals():
    tagged = torch.arange(3.0).as_subclass(Tagged)
    tagged.tag = "x"
    day = datetime.date(2024, 2, 29)
    torch.save([Settings(Mode.FAST, torch.ones(2)), tagged, day, Settings], "a.pt")
    with pytest.raises(dscheckpoint.UsageError, match="Settings"):
        dscheckpoint.torch.load("a.pt")
    with torch.serialization.safe_globals([Settings, Tagged, datetime.date]):
        settings, found, *rest = dscheckpoint.torch.load("a.pt")
    assert_same(vars(settings), {"mode": Mode.FAST, "prior": torch.ones(2)})
    assert (type(found), found.tolist(), found.tag) == (Tagged, [0, 1, 2], "x")
    assert rest == [day, Settings]


def test_no_constructor_runs_that_the_process_has_not_allowed(cli):
    torch.save(Wrapper(torch.ones(2), MakesFolder()), "a.pt")
    cli.ok("convert", "a.pt", "ckpt")
    with pytest.warns(dscheckpoint.CheckpointWarning, match="left opaque"):
        assert_same(dscheckpoint.load("a.pt").tensors, {"inner": torch.ones(2)})
    with torch.serialization.safe_globals([Wrapper]):
        with pytest.raises(dscheckpoint.UsageError, match=r"MakesFolder.*add_safe_globals"):
            dscheckpoint.load("ckpt")
        with pytest.raises(dscheckpoint.UsageError, match="MakesFolder"), pytest.warns():
            dscheckpoint.load("a.pt")
        assert not Path("ran").exists()
        with torch.serialization.safe_globals([MakesFolder]):
            assert dscheckpoint.load("ckpt").inner.tolist() == [1, 1]


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [0, 1])
def test_the_text_protocols_read_like_any_other(cli, protocol, zipped):
    state = {
        "net": torch.nn.Linear(3, 2).state_dict(),
        "integers": [True, -5, 2**63, -(2**63) - 1, -(2**71), 10**40],
        "reals": [0.1, -0.0, 1e300, 5e-324, float("inf")],
        "text": ["a\\u0041\n\0é€😀\ud800", b"\xff\n"],
        "others": [{1}, argparse.Namespace(rate=2), np.arange(3), torch.__version__],
    }
    torch.save(state, "old", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    wanted = ("torch", "ok") if zipped else ("torch-legacy", "structure_only")
    assert found_in(cli, "old") == {"old": wanted}
    for found in (dscheckpoint.torch.load("old"), converted(cli, "old")):
        assert_same(found, state)


def test_one_ranks_piece_of_a_dtensor_is_refused(cli):
    from torch.distributed import tensor

    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        mesh = tensor.init_device_mesh("cpu", (1,))
        torch.save({"w": tensor.distribute_tensor(torch.ones(4), mesh, [tensor.Shard(0)])}, "a.pt")
    finally:
        torch.distributed.destroy_process_group()
    for destination in ("w.safetensors", "ckpt"):
        assert "one rank's piece" in cli.fails(USAGE, "convert", "a.pt", destination)["cause"]
