"""A converted torch file is what torch.save would have written, as torch.load sees it."""

import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import io
import json
import pathlib
import random
import types
import uuid
import warnings
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch

import dscheckpoint
from dscheckpoint import CheckpointWarning, UsageError
from foreign.test_state_tree import comparable, evaluated

from ..support import ROOT, assert_same, names_in
from ..trainings import tensors_in_each_layout


@dataclasses.dataclass(frozen=True)
class Settings:
    class Mode(enum.Enum):
        FAST = "fast"

    rate: float
    mode: Mode = Mode.FAST


Point = collections.namedtuple("Point", "x y")
DTYPES = "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64 "
DTYPES += "complex64 complex128 float8_e5m2 float8_e4m3fn float8_e8m0fnu float4_e2m1fn_x2"
VALUES = [
    [0, 255, 256, -1, 2**31, -(2**31) - 1, 2**63, -(2**63) - 1, -(2**2100), 2**2100 + 5],
    [0.1, -0.0, 1e300, 5e-324, float("inf"), float("nan"), 1 + 2j, None, True],
    ["", "é\U0001f600\n", "\udc80", b"", bytes(range(256)) * 100, bytearray(b"\xff")],
    [{1, 2}, (), ((1,), [2]), {(1, 2): 3, None: 4}, collections.Counter("abb")],
    [torch.Size([2, 3]), torch.bfloat16, torch.device("cuda:1"), torch.device("cpu")],
    [torch.__version__, torch.nn.BatchNorm1d(2).state_dict()],
    [
        torch.ones(3, 2, dtype=torch.uint8).repeat(1, 8).view(getattr(torch, each))
        for each in DTYPES.split()
    ],
    [
        torch.empty(0, 3),
        torch.tensor(2.5),
        torch.ones(2, requires_grad=True),
        torch.nn.Parameter(torch.ones(2)),
    ],
    [
        frozenset({1}),
        range(1, 9, 2),
        slice(1, None),
        collections.deque([1, 2], 5),
        pathlib.Path("a/b"),
    ],
    [collections.defaultdict(list, a=[1]), collections.defaultdict(None), argparse.Namespace(a=1)],
    [
        types.SimpleNamespace(a=[1]),
        decimal.Decimal("1.10"),
        uuid.UUID(int=7),
        datetime.timedelta(1, 2, 3),
    ],
    [
        datetime.date(2026, 1, 31),
        datetime.time(1, 2, 3, 40),
        datetime.datetime(2026, 1, 2, 3, tzinfo=datetime.timezone.utc),
    ],
    [Settings(0.5), Point(1, [2]), Settings, int],
    [
        np.arange(6, dtype=np.uint32).reshape(2, 3),
        np.array(["ab", "c"]),
        np.array([b"x"]),
        np.zeros((0, 2)),
        np.array(True),
    ],
    [np.float32(1.5), np.dtype("<i2"), np.array(["2026"], "M8[D]"), np.ones(2, ml_dtypes.bfloat16)],
]


def through_a_torch_file(state, **options):
    dscheckpoint.save(state, "ckpt", overwrite=True)
    dscheckpoint.convert("ckpt", "out.pt", overwrite=True, **options)
    with zipfile.ZipFile("out.pt") as archive:
        assert archive.testzip() is None
    return "out.pt"


def opens_safely(path):
    try:
        torch.load(path, weights_only=True)
    except Exception:
        return False
    return True


@pytest.mark.parametrize("values", VALUES, ids=lambda values: type(values[0]).__name__)
def test_each_value_comes_back_and_opens_safely_wherever_torchs_own_file_does(values):
    for value in values:
        torch.save(value, "own.pt")
        path = through_a_torch_file(value)
        assert_same(torch.load(path, weights_only=False), value)
        assert opens_safely(path) or not opens_safely("own.pt"), value


def test_each_case_of_the_state_tree_comes_back_or_is_refused_for_its_record_dtype():
    for case in json.loads((ROOT / "tests/fixtures/state-trees.json").read_text()):
        value = evaluated(case["value"])
        torch.save(value, "own.pt")
        try:
            loaded = torch.load(through_a_torch_file(value), weights_only=False)
        except UsageError as error:
            assert "record dtype" in str(error), case["name"]
            continue
        assert_same(comparable(loaded), comparable(torch.load("own.pt", weights_only=False)))


def test_generators_go_on_where_they_were():
    stream = io.BytesIO(b"abc")
    stream.read(1)
    originals = [
        torch.Generator().manual_seed(5),
        random.Random(5),
        np.random.RandomState(5),
        np.random.default_rng(5),
        stream,
    ]
    originals[3].spawn(2)

    def draw(of_torch, of_python, legacy, of_numpy, stream):
        spawned = of_numpy.spawn(1)[0].random()
        first = torch.rand(1, generator=of_torch).item(), of_torch.initial_seed()
        return first, of_python.random(), legacy.rand(), of_numpy.random(), spawned, stream.read()

    assert draw(*torch.load(through_a_torch_file(originals), weights_only=False)) == draw(
        *originals
    )


@pytest.mark.parametrize("mmap", [False, True])
def test_tensors_keep_their_strides_their_sharing_and_their_attributes(mmap):
    flat = torch.arange(10.0)
    state = tensors_in_each_layout(torch.Generator().manual_seed(0), torch.float32)
    state |= {
        "large": torch.randn(3, 2100, 2100).permute(2, 0, 1),
        "wide": torch.randn(5_000_000, 2).T,
    }
    state |= {"flat": flat, "view": flat[2:8].view(2, 3).T, "tied": flat, "noted": torch.ones(1)}
    state["noted"].note = "kept"
    loaded = torch.load(through_a_torch_file(state), mmap=mmap)
    assert loaded["noted"].note == "kept"
    assert_same(loaded, state)
    assert [each.stride() for each in loaded.values()] == [each.stride() for each in state.values()]
    assert loaded["tied"] is loaded["flat"]
    assert loaded["view"].data_ptr() == loaded["flat"].data_ptr() + 8
    assert_same(dscheckpoint.load("out.pt", only="large")["large"], state["large"])


def test_sparse_tensors_and_shared_objects_come_back():
    dense, log = torch.eye(4), [1]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        sparse = [dense.to_sparse(), dense.to_sparse_csr(), dense.to_sparse_bsc(2)]
        *loaded, one, other = torch.load(through_a_torch_file([*sparse, log, log]))
    assert [each.layout for each in loaded] == [each.layout for each in sparse]
    assert all(torch.equal(each.to_dense(), dense) for each in loaded) and one is other


def test_a_source_without_a_state_becomes_a_dictionary_and_its_other_files_are_named():
    pathlib.Path("model").mkdir()
    safetensors.torch.save_file({"w": torch.ones(2)}, "model/model.safetensors")
    pathlib.Path("model/config.json").write_text("{}")
    with pytest.warns(CheckpointWarning, match="left out 'config.json'"):
        dscheckpoint.convert("model", "pytorch_model.bin")
    assert_same(torch.load("pytorch_model.bin"), {"w": torch.ones(2)})


class Custom:
    pass


dscheckpoint.register(Custom, "tests.Custom", encode=vars, decode=lambda _: Custom())


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (Custom(), "tests.Custom, which only Python can rebuild"),
        (np.zeros(1, [("a", "i4")]), "record dtype"),
        (np.zeros(65 << 20, np.uint8), "not streamed"),
        (dscheckpoint.Opaque("some.Class", {}), "opaque some.Class"),
    ],
    ids=["registered", "record", "large", "opaque"],
)
def test_what_a_torch_file_cannot_hold_is_refused_with_its_place(value, cause):
    with pytest.raises(UsageError, match=f"'a.1' cannot go into a torch file: .*{cause}"):
        through_a_torch_file({"a": [0, value]})
    assert names_in(".") == ["ckpt"]
