"""Torch files of the old formats, and those that hold classes which we do not know."""

import collections
import io
import os
import pickle
import struct
import tarfile
from pathlib import Path

import pytest
import torch

import dscheckpoint
from cli.program import DAMAGED, USAGE
from dscheckpoint import CheckpointWarning, Opaque
from python.support import assert_same

from .support import converted, cut, found_in


class Settings:
    def __init__(self, **values):
        vars(self).update(values)


class Hostile:
    def __reduce__(self):
        return os.mkdir, ("ran",)


class Subclass(torch.Tensor):
    pass


both_formats = pytest.mark.parametrize("zipped", [True, False])


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))


def load_with_opaque(path):
    with pytest.warns(CheckpointWarning, match="left opaque"):
        return dscheckpoint.load(path)


@pytest.mark.parametrize("protocol", [2, 4])
def test_the_format_before_1_6_reads_like_any_other(cli, protocol):
    weight = torch.randn(6, 5)
    state = {"net": network().state_dict(), "w": weight, "tied": weight, "part": weight[2:, 1]}
    torch.save(state, "new.pt")
    torch.save(state, "old.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=False)
    assert_same(converted(cli, "old.pt"), converted(cli, "new.pt"))
    assert cli.ok("diff", "old.pt", "new.pt", "--values")["identical_count"] == 10
    cut("old.pt", 1)
    assert cli.fails(DAMAGED, "save", "old.pt", "other")["tensors"]


def write_tar(path):
    """As torch 0.1 did, with a view of a storage, and Python 2's way to pickle an OrderedDict."""

    def pickled(*values):
        return b"".join(pickle.dumps(each, 2) for each in values)

    storages = pickled(1, (11, "cpu", torch.FloatStorage)) + struct.pack("<q8f", 8, *range(8))
    tensors = pickled(2, (21, 11, torch.FloatStorage)) + struct.pack("<i4x5q", 2, 2, 3, 1, 2, 1)
    tensors += pickled((22, 12, torch.FloatStorage)) + struct.pack("<i4x3q", 1, 2, 1, 1)
    members = {
        "sys_info": pickled({"protocol_version": 1000}),
        "pickle": b"\x80\x02ccollections\nOrderedDict\n](](U\x01wU\x0221Qe](U\x01v"
        b"ctorch.nn.parameter\nParameter\nU\x0222Q\x85Ree\x85R.",
        "tensors": tensors,
        "storages": storages + pickled([(12, 11, 4, 4)]),
    }
    with tarfile.open(path, "w", format=tarfile.PAX_FORMAT) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(content), 0.5
            archive.addfile(member, io.BytesIO(content))


def test_torchs_first_format_reads_as_torch_reads_it(cli):
    write_tar("zoo.pth")
    assert found_in(cli, ".") == {"./zoo.pth": ("torch-legacy", "structure_only")}
    found, wanted = dscheckpoint.load("zoo.pth"), torch.load("zoo.pth", weights_only=False)
    assert {name: each.tolist() for name, each in found.items()} == {
        name: each.tolist() for name, each in wanted.items()
    }
    assert type(found["v"]) is torch.nn.Parameter and found["v"].tolist() == [5, 6]
    os.truncate("zoo.pth", Path("zoo.pth").read_bytes().index(struct.pack("<2f", 6, 7)))
    assert "truncated" in cli.fails(DAMAGED, "verify", ".")["cause"]


@both_formats
def test_an_unknown_class_stays_opaque_and_is_named(cli, zipped):
    state = {"state_dict": network().state_dict(), "epoch": 3, "trap": Hostile()}
    state["settings"] = Settings(rate=0.1, prior=torch.ones(2))
    torch.save(state, "a.ckpt", _use_new_zipfile_serialization=zipped)
    shown = cli.run("inspect", "a.ckpt").stdout.decode()
    assert f"settings = <opaque {__name__}.Settings>" in shown and "settings.prior" in shown
    assert cli.ok("diff", "a.ckpt", "a.ckpt")["identical_count"] == 8
    for command in ("save", "convert"):
        assert "--skip-unknown" in cli.fails(USAGE, command, "a.ckpt", "ckpt")["advice"]
    with pytest.raises(dscheckpoint.UsageError, match="mkdir"):
        dscheckpoint.torch.load("a.ckpt")
    for found in (converted(cli, "a.ckpt", "--skip-unknown"), load_with_opaque("a.ckpt")):
        assert_same([found["state_dict"], found["epoch"]], [state["state_dict"], 3])
        assert isinstance(found["trap"], Opaque) and found["trap"].name == "posix.mkdir"
        assert_same(found["settings"].tensors, {"prior": torch.ones(2)})
    assert not Path("ran").exists()


@both_formats
def test_a_pickled_module_has_the_tensors_of_its_state_dict(zipped):
    torch.save(network(), "module.pt", _use_new_zipfile_serialization=zipped)
    torch.save(network().state_dict(), "weights.pt")
    with pytest.warns(CheckpointWarning, match="Sequential"):
        assert dscheckpoint.diff("module.pt", "weights.pt").identical_count == 7


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_is_called_so(cli):
    torch.jit._script.script(network()).save("script.pt")  # its public name has been removed
    torch.save(network().state_dict(), "weights.pt")
    assert "TorchScript" in cli.fails(USAGE, "save", "script.pt", "ckpt")["cause"]
    assert b"<opaque TorchScript" in cli.run("inspect", "script.pt").stdout
    cli.ok("verify", "script.pt")
    cli.ok("diff", "script.pt", "weights.pt")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_whatever_torch_saves_is_sound_and_gives_up_its_tensors(cli):
    weight = torch.arange(4.0)
    ring = [weight]
    ring.append(ring)
    odd = {
        "nested": torch.nested.nested_tensor([weight]),
        "packed": torch.quantize_per_tensor(weight, 1, 0, torch.quint4x2),
        "subclass": weight.as_subclass(Subclass),
        "storage": weight.untyped_storage().clone(),
        "meta": torch.empty(3, device="meta"),
        "ring": ring,
        "keys": {Settings(): weight, weight: 1},
        "factory": collections.defaultdict(Settings, w=weight),
        "class": Settings,
    }
    torch.save(odd | {"last": weight + 1}, "odd.pt")
    cli.ok("verify", "--nonfinite", "odd.pt")
    found = load_with_opaque("odd.pt")
    assert_same([found["last"], found["ring"][0]], [weight + 1, weight])
    for name in ("nested", "packed", "subclass", "storage", "factory"):
        assert found[name].tensors, name
    assert found["subclass"].name.endswith("Subclass")


def test_a_modules_extra_state_may_be_a_stream(cli):
    stream = io.BytesIO(b"fp8 scales")
    stream.seek(4)
    torch.save({"_extra_state": stream, "rewound": io.BytesIO(bytes(50_000))}, "a.pt")
    found = converted(cli, "a.pt")
    assert (found["_extra_state"].read(), found["rewound"].read()) == (b"scales", bytes(50_000))
