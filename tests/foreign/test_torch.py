"""`save` of a torch file, against what torch.load gives."""

import argparse
import collections
import fractions
import os
import pickle
import random
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

import dscheckpoint
from cli.files import tree, write_safetensors
from cli.program import DAMAGED, USAGE
from python.support import assert_same, manifest

from .support import (
    converted,
    flip_inside,
    rezip,
    save_without_crcs,
    write_pickle,
    write_torch_set,
)

DTYPES = [
    "bool",
    "uint8",
    "int8",
    "int16",
    "uint16",
    "int32",
    "uint32",
    "int64",
    "uint64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "complex32",
    "complex64",
    "complex128",
    "float8_e5m2",
    "float8_e4m3fn",
    "float8_e8m0fnu",
    "float8_e4m3fnuz",
    "float8_e5m2fnuz",
    "float4_e2m1fn_x2",
]


def assert_converts(cli, state, **options):
    torch.save(state, "state.pt", **options)
    loaded = converted(cli, "state.pt")
    assert_same(loaded, torch.load("state.pt", weights_only=False))
    return loaded


def training_state():
    model = torch.nn.Sequential(
        torch.nn.Linear(40, 40), torch.nn.BatchNorm1d(40), torch.nn.Linear(40, 40)
    )
    model[2].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5])
    model(torch.randn(4, 40)).sum().backward()
    optimizer.step()
    return {
        "model": model.state_dict(),
        "parameters": dict(model.named_parameters()),
        "optimizer": optimizer.state_dict(),
        "scheduler": scheduler.state_dict(),
        "rng": [torch.get_rng_state(), np.random.get_state(), random.getstate()],
        "loss": np.float32(0.25),
    }


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_training_state_comes_back_as_torch_loads_it(cli, protocol):
    loaded = assert_converts(cli, training_state(), pickle_protocol=protocol)
    assert loaded["model"]._metadata["1"] == {"version": 2}
    assert loaded["model"]["0.weight"].data_ptr() == loaded["model"]["2.weight"].data_ptr()


def test_tensors_have_the_names_and_aliases_that_a_save_from_python_gives(cli):
    ones = torch.ones(3)
    state = {"a": [ones, (ones,)], 1: ones + 1, "1": ones + 2, (2, "b"): {None: ones, 0.5: ones}}
    assert_converts(cli, state)
    dscheckpoint.save(state, "direct")
    assert manifest("ckpt")["state"] == manifest("direct")["state"]
    assert cli.ok("save", "state.pt", "again")["content_bytes"] == 3 * ones.nbytes


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_is_exact(cli):
    state = {}
    for name in DTYPES:
        dtype = getattr(torch, name)
        raw = torch.randint(
            2 if name == "bool" else 256, (3, 4 * dtype.itemsize), dtype=torch.uint8
        )
        state[name] = [raw.view(dtype), dtype]
    assert_converts(cli, state)


def test_views_of_shared_storages_are_equal_by_value(cli):
    base = torch.randn(6, 50, 70)
    wide = torch.randn(5, 3000)
    waves = torch.randn(9, 7, dtype=torch.complex64)
    views = [base, base[2], base[1:3, 5:, ::3], base.permute(2, 0, 1), base[0].T, base[3, 4, 5]]
    views += [base[:, :1].expand(6, 9, 70), base.flatten().unfold(0, 5, 2), base[:0], wide[:, 7:]]
    views += [
        wide[:, 5],
        waves.conj(),
        waves.T.conj(),
        waves.clone().conj().imag,
        torch.zeros(2, 0),
    ]
    views += [torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)]
    assert_converts(cli, views)


def test_a_small_view_of_a_large_storage_stays_small(cli):
    torch.save(torch.randn(1 << 18)[100:356], "view.pt")
    assert cli.ok("save", "view.pt", "ckpt")["content_bytes"] == 1024


@pytest.mark.parametrize("protocol", [2, 3, 5])
def test_plain_values_and_known_classes_keep_their_types(cli, protocol):
    shared = np.arange(6.0).reshape(2, 3)
    record = np.dtype([("a", "f4"), ("é", ">i2", (2,)), ("c", [("d", "S3")])], align=True)
    state = {
        "numbers": [0, -1, 255, 65536, -(2**31), 2**53 + 1, -(2**63), 2**64, -(3**200), True, None],
        "floats": [1.0, -0.0, 1e300, 5e-324, 0.1, float("inf"), float("nan"), 1e22, 2 - 3j],
        "text": ["", "é\n\0\U0001f600", "\ud800x", b"", b"\xff\0a", os.urandom(20_000)],
        "containers": [(), [], {}, {1, "a"}, frozenset({(1, b"x")}), bytearray(b"\x80z")],
        "collections": [
            collections.Counter("aab"),
            collections.OrderedDict(z=1, a=2),
            collections.defaultdict(int, a=1),
            collections.deque([1, 2], 5),
        ],
        "standard": [range(1, 9, 2), slice(None, 3), Path("/a/b"), Path()],
        "torch": [torch.Size([2, 3]), torch.device("cuda:1"), torch.__version__],
        "flags": [torch.ones(2, requires_grad=True), torch.nn.Buffer(torch.ones(2))],
        "scalars": [np.int64(-7), np.bool_(True), np.str_("ab"), np.datetime64("2020-01-02")],
        "arrays": [shared, shared, shared.T, shared.astype(">f4"), np.array(["a", "bcd"])],
        "odd": [np.ones(2, "m8[25s]"), np.array(3), np.zeros((0, 2)), np.dtype(">c8")],
        "records": [np.zeros(2, record), np.ones(2, np.longdouble).dtype],
        "added": np.ones(3, ml_dtypes.bfloat16),
    }
    loaded = assert_converts(cli, state, pickle_protocol=protocol)
    assert loaded["arrays"][0] is loaded["arrays"][1]
    assert loaded["collections"][2].default_factory is int
    assert loaded["collections"][3].maxlen == 5


def test_a_namespace_of_arguments_comes_back(cli):
    assert_converts(cli, {"args": argparse.Namespace(rate=0.1, layers=[2, 3])})


def test_generators_go_on_where_they_stopped(cli):
    def draw(python, legacy, modern, of_torch):
        return python.random(), legacy.randn(), modern.random(), torch.rand(1, generator=of_torch)

    generators = random.Random(1), np.random.RandomState(2), np.random.default_rng(3)
    generators += (torch.Generator().manual_seed(4),)
    draw(*generators)
    torch.save(generators, "rng.pth")
    assert draw(*converted(cli, "rng.pth")) == draw(*generators)


def test_the_device_of_a_tensor_is_kept(cli):
    torch.save({"w": torch.ones(2)}, "gpu.pt")
    rezip("gpu.pt", lambda _, content: content.replace(b"\3\0\0\0cpu", b"\6\0\0\0cuda:1"))
    cli.ok("save", "gpu.pt", "ckpt")
    assert manifest("ckpt")["state"]["python"]["dict"][1] == {"tensor": "w", "device": "cuda:1"}


def test_a_file_of_a_big_endian_machine_is_swapped(cli):
    state = [torch.randn(40, 50).T, torch.randn(9, dtype=torch.complex64), torch.arange(7).int()]
    torch.save(state, "big.pt")

    def swap(name, content):
        if name.startswith("data/"):
            return np.frombuffer(content, np.uint32).byteswap().tobytes()
        return b"big" if name == "byteorder" else content

    rezip("big.pt", swap, zipfile.ZIP_DEFLATED)
    assert_same(torch.load("big.pt"), state)
    assert_same(converted(cli, "big.pt"), state)


@pytest.mark.parametrize("victim", ["dense", "transposed", "unseen"])
def test_a_flipped_bit_is_never_sealed_in(cli, victim):
    storages = {name: torch.randn(64, 64) for name in ("dense", "transposed", "unseen")}
    views = {"transposed": storages["transposed"].T, "unseen": storages["unseen"][0]}
    torch.save(storages | views, "model.pt")
    cli.ok("save", "model.pt", "ckpt")
    before = tree("ckpt")
    flip_inside("model.pt", storages[victim])
    error = cli.fails(DAMAGED, "save", "model.pt", "ckpt", "--overwrite", "--block-size", "4K")
    assert error["tensors"] == [victim]
    assert "CRC" in error["message"]
    assert tree("ckpt") == before


def test_a_flipped_bit_in_the_pickle_is_damage(cli):
    torch.save({"step": np.arange(50)}, "model.pt")
    Path("model.pt").write_bytes(Path("model.pt").read_bytes().replace(b"step", b"stop"))
    assert "data.pkl" in cli.fails(DAMAGED, "save", "model.pt", "ckpt")["message"]


def test_a_file_without_crcs_converts_with_a_warning(cli):
    save_without_crcs({"w": torch.ones(3)}, "model.pt")
    assert "without CRCs" in cli.ok("save", "model.pt", "first")["statistics"]["warnings"][0]
    assert_same(converted(cli, "model.pt"), {"w": torch.ones(3)})


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


class Subclass(torch.Tensor):
    pass


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "named"),
    [
        (MakesFolder, ".mkdir"),
        (lambda: fractions.Fraction(1, 3), "fractions.Fraction"),
        (lambda: torch.nn.Linear(1, 1), "torch.nn.modules.linear.Linear"),
        (lambda: torch.ones(2).as_subclass(Subclass), "Subclass"),
        (lambda: torch.nested.nested_tensor([torch.ones(2)]), "nested"),
        (lambda: torch.ones(2, device="meta"), "meta"),
        (lambda: torch.ones(2, dtype=torch.uint8).view(torch.bits8), "torch.bits8"),
        (lambda: np.array([None]), "Python objects"),
        (lambda: np.ma.masked_array([1]), "numpy.ma"),
        (lambda: torch.ones(1).expand(1 << 50), "repeat"),
    ],
)
def test_what_cannot_be_represented_is_refused_by_name_and_place(cli, make, named):
    torch.save({"extra": [0, make()]}, "model.pt")
    message = cli.fails(USAGE, "save", "model.pt", "ckpt")["message"]
    assert "state['extra'][1]" in message
    assert named in message
    assert os.listdir() == ["model.pt"]


def test_pickles_that_loop_or_blow_up_are_refused(cli):
    loop = []
    loop.append(loop)
    doubling = []
    for _ in range(60):
        doubling = [doubling, doubling]
    deep = b"\x80\x02N" + b"\x85" * 50_000 + b"."
    for pickled, cause in [
        (pickle.dumps(loop), "contains itself"),
        (deep, "nested"),
        (pickle.dumps(["x" * 1000, doubling]), "too large"),
    ]:
        write_pickle("model.pt", pickled)
        assert cause in cli.fails(USAGE, "save", "model.pt", "ckpt")["message"]


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda name, content: None if name == "data/0" else content, "'data/0' is missing"),
        (lambda name, content: content[:-4] if name == "data/0" else content, "12 are needed"),
        (lambda name, content: content[:-9] if name == "data.pkl" else content, "truncated"),
    ],
)
def test_a_malformed_file_with_right_crcs_is_damaged(cli, edit, cause):
    torch.save({"w": torch.ones(3)}, "model.pt")
    rezip("model.pt", edit)
    assert cause in cli.fails(DAMAGED, "save", "model.pt", "ckpt")["message"]
    assert cause in cli.fails(DAMAGED, "verify", "model.pt")["message"]


def test_a_sharded_set_becomes_one_dictionary(cli):
    shards = [{"a": torch.randn(3), "b": torch.randn(2, 2)}, {"c": torch.randn(5)}]
    index = write_torch_set("model", shards)
    assert_same(converted(cli, index), shards[0] | shards[1])
    assert_same(converted(cli, *Path("model").iterdir()), shards[0] | shards[1])
    torch.save({}, "model/pytorch_model-00002-of-00002.bin")
    assert "'c'" in cli.fails(DAMAGED, "save", index, "other")["message"]


def test_several_sources_become_the_members_of_a_dictionary(cli):
    ones = torch.ones(2)
    torch.save({"w": ones}, "model.pt")
    torch.save([3], "extra.pt")
    np.save("extra.npy", np.arange(2))
    Path("vocab.bin").write_bytes(b"no torch file")
    write_safetensors("lora.safetensors", {"up": ("U8", [1], b"\7")})
    assert_same(converted(cli, "model.pt", "vocab.bin"), {"w": ones})
    assert_same(
        converted(cli, "model.pt", "extra.pt", "extra.npy", "lora.safetensors"),
        {
            "up": torch.tensor([7], dtype=torch.uint8),
            "model": {"w": ones},
            "extra.pt": [3],
            "extra.npy": np.arange(2),
        },
    )


def test_inside_a_folder_such_files_stay_as_they_are(cli):
    write_torch_set("model", [{"a": torch.ones(3)}])
    torch.save(MakesFolder(), "model/training_args.bin")
    np.savez("model/stats.npz", mean=np.ones(2))
    assert cli.ok("save", "model", "ckpt")["tensor_count"] == 0
    cli.ok("load", "ckpt", "restored")
    assert tree("restored") == tree("model")
