"""A conversion does not succeed with output that only looks like a model's weights."""

import argparse
import collections
import json
import os
from pathlib import Path

import gguf
import numpy as np
import pytest
import safetensors
import torch

import dscheckpoint
from cli.program import INCOMPLETE, USAGE

from .test_gguf import write_gguf

ZERO_3 = "tag/zero_pp_rank_0_mp_rank_00_model_states.pt"


def write_zero_3():
    """The members that DeepSpeed's engine saves, for one parameter and a buffer."""
    Path("tag").mkdir()
    module = collections.OrderedDict(table=torch.empty(0), mean=torch.ones(2))
    shapes = [collections.OrderedDict(table=torch.Size([4, 2]))]
    torch.save({"module": module, "param_shapes": shapes, "mp_world_size": 1}, ZERO_3)


@pytest.mark.parametrize(
    "arguments",
    [
        ("convert", ZERO_3, "w.safetensors"),
        ("convert", ZERO_3, "w.npz", "--skip-unknown"),
        ("convert", ZERO_3, "ckpt"),
        ("save", ZERO_3, "ckpt"),
    ],
)
def test_zero_3_placeholders_are_refused(cli, arguments):
    write_zero_3()
    error = cli.fails(USAGE, *arguments)
    assert "'module.table'" in error["cause"] and "dscheckpoint convert" in error["advice"]
    assert os.listdir() == ["tag"]


def test_zero_3_placeholders_can_be_audited_and_not_loaded(cli):
    write_zero_3()
    for load in (dscheckpoint.load, dscheckpoint.torch.load):
        with pytest.raises(dscheckpoint.UsageError, match="ZeRO-3"):
            load(ZERO_3)
    cli.ok("inspect", ZERO_3)
    cli.ok("verify", "--nonfinite", ZERO_3)


def test_the_advice_for_a_tag_leads_to_its_weights(cli):
    write_zero_3()
    assert "_optim_states.pt" in cli.fails(INCOMPLETE, "convert", "tag", "w.safetensors")["cause"]
    advice = cli.fails(INCOMPLETE, "inspect", "tag")["advice"]
    assert "dscheckpoint convert" in advice and "model_states" not in advice
    os.remove(ZERO_3)
    torch.save({}, "tag/bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt")
    torch.save({"module": {"w": torch.ones(2)}}, "tag/mp_rank_00_model_states.pt")
    named = cli.fails(INCOMPLETE, "inspect", "tag")["advice"].split("'")[1]
    assert cli.ok("convert", f"tag/{named}", "w.safetensors")["tensor_count"] == 1


def test_a_state_dict_of_placeholders_is_refused_and_one_empty_tensor_is_not(cli):
    state = {"fc.weight": torch.empty(0), "fc.bias": torch.empty(0), "norm.mean": torch.ones(2)}
    torch.save(state, "pytorch_model.bin")
    assert "placeholders" in cli.fails(USAGE, "convert", ".", "../w.safetensors")["cause"]
    torch.save(state | {"fc.weight": torch.ones(2)}, "pytorch_model.bin")
    cli.ok("convert", "pytorch_model.bin", "w.safetensors")


def test_placeholders_in_our_own_checkpoint_are_not_exported(cli):
    write_zero_3()
    dscheckpoint.save({"file": torch.load(ZERO_3)}, "ckpt")
    for destination in ("w.safetensors", "folder"):
        assert "ZeRO-3" in cli.fails(USAGE, "load", "ckpt", destination)["cause"]
    cli.ok("load", "ckpt", "w.safetensors", "--only", "*.mean")


@pytest.mark.parametrize(
    "extra",
    [
        {"mp_world_size": 2},
        {"args": argparse.Namespace(tensor_model_parallel_size=2), "checkpoint_version": 3.0},
    ],
)
def test_one_part_of_a_model_is_not_written_as_the_whole(cli, extra):
    for name in ("a.pt", "b.pt"):
        torch.save({"module" if len(extra) == 1 else "model": {"w": torch.ones(2)}} | extra, name)
    assert "one of 2" in cli.fails(USAGE, "convert", "a.pt", "w.safetensors")["cause"]
    cli.ok("save", "a.pt", "b.pt", "ckpt")
    cli.ok("load", "ckpt", "w.safetensors")


def test_the_parts_of_a_sparse_tensor_are_not_written_as_tensors(cli):
    torch.save({"w": torch.eye(2).to_sparse(), "b": torch.ones(2)}, "a.pt")
    assert "'w.indices'" in cli.fails(USAGE, "convert", "a.pt", "w.safetensors")["cause"]
    assert cli.ok("convert", "a.pt", "w.safetensors", "--only", "b")["tensor_count"] == 1


def test_a_file_without_tensors_is_not_written(cli):
    torch.save({"w": torch.ones(2, device="meta")}, "a.pt")
    for flags in ((), ("--skip-unknown",)):
        cli.fails(USAGE, "convert", "a.pt", "w.safetensors", *flags)
    assert os.listdir() == ["a.pt"]


def test_quantised_gguf_tensors_are_written_only_with_their_types(cli):
    write_gguf("m.gguf", every_type=True)
    cli.ok("convert", "m.gguf", "m.safetensors")
    with safetensors.safe_open("m.safetensors", "np") as file:
        types = json.loads(file.metadata()["gguf.tensor_types"])
    tensors = gguf.GGUFReader("m.gguf").tensors
    assert types == {x.name: x.tensor_type.name for x in tensors if x.data.dtype == np.uint8}
    assert "GGUF type" in cli.fails(USAGE, "convert", "m.gguf", "m.npz")["cause"]
    cli.ok("convert", "m.gguf", "m.npz", "--only", "blk.*")
