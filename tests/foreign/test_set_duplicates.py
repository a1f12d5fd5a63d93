"""Sharded sets whose shards hold more than their index says."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch

import dscheckpoint
from cli.files import tree
from cli.program import DAMAGED

CURRENT, STALE = torch.full((3,), 2.0), torch.full((3,), 1.0)


class ShardedSet:
    def __init__(self, is_torch):
        self.is_torch = is_torch
        self.stem, self.suffix = ("pytorch_model", "bin") if is_torch else ("model", "safetensors")
        self.index = Path("model", f"{self.stem}.{self.suffix}.index.json")
        self.index.parent.mkdir()

    def shard(self, number, tensors, count=2):
        path = Path("model", f"{self.stem}-{number:05}-of-{count:05}.{self.suffix}")
        (torch.save if self.is_torch else safetensors.torch.save_file)(tensors, path)
        return path.name

    def write(self, extra, holder=1):
        """Two shards. The index puts `twin` in shard `holder`, and the other also has `extra`."""
        own = self.shard(holder, {"twin": CURRENT})
        other = self.shard(3 - holder, {"alone": torch.zeros(2), **extra})
        self.index.write_text(json.dumps({"weight_map": {"twin": own, "alone": other}}))
        return other


@pytest.fixture(params=["safetensors", "torch"])
def model(request):
    return ShardedSet(request.param == "torch")


def warnings_of(report):
    return "\n".join(report["statistics"]["warnings"])


@pytest.mark.parametrize("holder", [1, 2])
@pytest.mark.parametrize("stale", [STALE, CURRENT.reshape(1, 3)], ids=["values", "shape"])
def test_verify_names_a_stale_copy(cli, model, holder, stale):
    other = model.write({"twin": stale}, holder)
    for path in [model.index, "model"]:
        error = cli.fails(DAMAGED, "verify", path)
        assert error["tensors"] == ["twin"]
        assert error["cause"].startswith(f"'{other}' holds a second copy")


def test_an_equal_copy_is_only_a_warning(cli, model):
    model.write({"twin": CURRENT})
    assert "second copy of 1 tensor ('twin')" in warnings_of(cli.ok("verify", model.index))


@pytest.mark.parametrize("holder", [1, 2])
def test_every_reader_names_the_copy_and_goes_by_the_index(cli, model, holder):
    other = model.write({"twin": STALE}, holder)
    for source in [model.index] if model.is_torch else [model.index, "model"]:
        for command in [
            ["save", source, "ckpt", "--overwrite"],
            ["inspect", source],
            ["diff", source, "ckpt"],
        ]:
            assert "second copy of 1 tensor ('twin')" in warnings_of(cli.ok(*command))
        state = dscheckpoint.load("ckpt")
        assert set(state) == {"twin", "alone"} | (set() if model.is_torch else {f"{other}:twin"})
        assert torch.equal(state["twin"], CURRENT)
    if not model.is_torch:
        cli.ok("load", "ckpt", "restored")
        assert tree("restored") == tree("model")


def test_a_tensor_that_the_index_does_not_list_is_named_and_kept(cli, model):
    model.write({"extra": STALE})
    for command in [["verify", model.index], ["save", model.index, "ckpt"]]:
        assert "('extra') that the index does not list" in warnings_of(cli.ok(*command))
    assert set(dscheckpoint.load("ckpt")) == {"twin", "alone", "extra"}


def test_an_index_that_puts_a_tensor_in_two_shards_is_damaged(cli, model):
    other = model.write({"twin": STALE})
    model.index.write_text(model.index.read_text().replace("}}", f', "twin": "{other}"}}}}'))
    for command in [["verify", model.index], ["save", model.index, "x"], ["inspect", model.index]]:
        assert cli.fails(DAMAGED, *command)["tensors"] == ["twin"]


def test_a_shard_left_over_from_another_split_renames_nothing(cli, model):
    model.write({})
    leftover = model.shard(3, {"twin": STALE}, count=3)
    assert leftover in warnings_of(cli.ok("verify", model.index))
    if not model.is_torch:
        assert "('twin')" in warnings_of(cli.ok("verify", "model"))
        assert "('twin')" in warnings_of(cli.ok("save", "model", "ckpt"))
        assert set(dscheckpoint.load("ckpt")) == {"twin", "alone", f"{leftover}:twin"}


def test_a_consistent_set_gets_no_warning(cli, model):
    model.write({})
    assert warnings_of(cli.ok("verify", "model")) == ""
    assert warnings_of(cli.ok("save", model.index, "ckpt")) == ""
