"""Folders that torch.distributed.checkpoint has written."""

import argparse
import os
from fractions import Fraction
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import dscheckpoint
from cli.program import DAMAGED, INCOMPLETE, USAGE
from python.launch import results_of
from python.support import assert_same

from .support import cut, flip, flip_inside, found_in

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def whole_state():
    torch.manual_seed(0)
    model = {
        "rows": torch.randn(701, 900),
        "columns": torch.randn(900, 701).bfloat16(),
        "cube": torch.randn(5, 7, 3),
        "short": torch.randn(1, 4),
        "empty": torch.zeros(0, 3),
        "turned": torch.randn(6, 4).T,
    }
    groups = [{"lr": 0.1, "betas": (0.9, 0.99)}]
    return {"model": model, "groups": groups, "step": 7, "settings": argparse.Namespace(a=1)}


def save_on_ranks(_, **settings):
    mesh, state = init_device_mesh("cpu", (2, 2)), whole_state()
    layouts = {
        "rows": [Shard(0), Shard(0)],
        "columns": [Replicate(), Shard(1)],
        "cube": [Shard(2), Shard(1)],
        "short": [Shard(0), Replicate()],
    }
    for name, layout in layouts.items():
        state["model"][name] = distribute_tensor(state["model"][name], mesh, layout)
    dcp.save(state, checkpoint_id="dcp", **settings)


def expected():
    state = whole_state()
    state["model"]["turned"] = state["model"]["turned"].contiguous()
    return state


@pytest.mark.parametrize("use_collectives", [True, False])
def test_four_ranks_pieces_become_whole_tensors_in_one_process(cli, use_collectives):
    results_of(lambda rank: save_on_ranks(rank, use_collectives=use_collectives), 4)
    assert found_in(cli, "--recursive", ".") == {"./dcp": ("dcp", "ok")}
    cli.ok("convert", "dcp", "ckpt", "--block-size", "64K")
    for source in ("ckpt", "dcp"):
        found = dscheckpoint.load(source)
        found["model"] = {key: found["model"][key] for key in expected()["model"]}  # in order
        assert_same({key: found[key] for key in expected()}, expected())
    cli.ok("convert", "dcp", "m.safetensors", "--only", "model.*", "--strip-prefix", "model.")
    tensors = safetensors.torch.load_file("m.safetensors")
    assert_same({name: tensors[name] for name in expected()["model"]}, expected()["model"])


@pytest.fixture
def data():
    dcp.save(whole_state(), checkpoint_id="dcp")
    return Path("dcp/__0_0.distcp")


def test_a_flip_names_its_tensor_and_is_never_converted(cli, data):
    flip_inside(data, whole_state()["model"]["rows"])
    for command in (["verify", "dcp"], ["convert", "dcp", "c"], ["convert", "dcp", "c.npz"]):
        assert cli.fails(DAMAGED, *command)["tensors"] == ["model.rows"]
    assert os.listdir() == ["dcp"]


@pytest.mark.parametrize(
    ("harm", "exit_code", "words"),
    [
        (lambda data: cut(data, 1), DAMAGED, "truncated"),
        (lambda data: cut(data, 2_000_000), DAMAGED, "truncated"),
        (lambda data: data.write_bytes(bytes(data.stat().st_size)), DAMAGED, "zip archive"),
        (os.remove, DAMAGED, "missing"),
        (lambda _: cut("dcp/.metadata", 9), DAMAGED, "truncated"),
        (lambda _: os.remove("dcp/.metadata"), INCOMPLETE, "no .metadata"),
    ],
)
def test_what_is_cut_or_lost_is_found(cli, data, harm, exit_code, words):
    harm(data)
    assert words in cli.fails(exit_code, "verify", "--recursive", ".")["cause"]
    cli.fails(exit_code, "convert", "dcp", "ckpt")


def test_no_flip_in_the_metadata_changes_a_tensor_in_silence():
    weight = torch.arange(6.0).reshape(2, 3)
    dcp.save({"w": weight, "v": weight + 1}, checkpoint_id="dcp")
    digests = sorted(dscheckpoint.inspect("dcp", digest=True).tensor_digests.values())
    refused = 0
    for offset in range(os.path.getsize("dcp/.metadata")):
        flip("dcp/.metadata", offset)
        try:
            found = dscheckpoint.inspect("dcp", digest=True)
            assert sorted(found.tensor_digests.values()) == digests, offset
        except dscheckpoint.Error:
            refused += 1
        flip("dcp/.metadata", offset)
    assert refused > 200


def test_items_without_crcs_are_not_called_ok(cli):
    state = {"w": torch.randn(9, 9), "step": 1}
    plain = dcp.FileSystemWriter("bare", serialization_format=SerializationFormat.SAFETENSORS)
    dcp.save({"w": state["w"]}, storage_writer=plain)
    dcp.save(state, storage_writer=dcp.FileSystemWriter("packed", _extensions=[ZStandard()]))
    assert set(found_in(cli, "packed").values()) == {("dcp", "structure_only")}
    assert {status for _, status in found_in(cli, "bare").values()} == {"structure_only"}
    assert "extension" in cli.fails(USAGE, "convert", "packed", "ckpt")["cause"]


def test_an_unknown_class_is_left_out_only_when_asked(cli):
    dcp.save({"w": torch.ones(2), "rate": Fraction(1, 3)}, checkpoint_id="dcp")
    assert "--skip-unknown" in cli.fails(USAGE, "convert", "dcp", "ckpt")["advice"]
    with pytest.warns(dscheckpoint.CheckpointWarning, match="fractions.Fraction at 'rate'"):
        dscheckpoint.convert("dcp", "ckpt", skip_unknown=True)
    assert dscheckpoint.load("ckpt")["rate"].name == "fractions.Fraction"
