"""Python values come back with their types, and what cannot is refused."""

import argparse
import dataclasses
import enum
import random
import struct
import types
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch

import dscheckpoint
from dscheckpoint import DamagedError, UsageError

from ..support import assert_same, manifest, names_in, noise, replace_state, round_trip, run_script

NAN_WITH_PAYLOAD = struct.unpack(">d", bytes.fromhex("fff8000000001234"))[0]

VALUES = {
    "constants": [None, True, False, 0, 1, 1.0],
    "ints": [2**53, 2**53 + 1, -(2**63), 2**64, -(7**6000)],
    "floats": [-0.0, 0.1, 5e-324, 1.7976931348623157e308, 1e22, float("inf"), -float("inf")],
    "nans": [float("nan"), NAN_WITH_PAYLOAD],
    "strings": ["", 'a"\\\n\0', "é😀", "\udc80", "\ud83d\ude00", "NaN"],
    "bytes": [b"", b"\0\xff", noise(16_384).tobytes(), noise(16_385).tobytes()],
    "empty": [{}, [], (), set(), frozenset(), OrderedDict(), Counter()],
    "nested": {"a": [(1, [2, {"b": (3,)}])], "c": {1, "1", (2, frozenset({3}))}},
    "keys": {1: "a", "1": "b", None: 0, 2.5: 1, (1, "x"): 2, b"k": 3, False: 4, "\udc80": 5},
    "keys_like_tags": {"tensor": "x", "dict": [], "python": {"tuple": [1]}},
    "ordered": OrderedDict([("z", 1), ("a", 2)]),
    "counter": Counter({"a": 2, 30: 1, "none": 0, "debt": -1}),
    "standard": [1 + 2j, bytearray(b"ab"), range(1, 9, 2), slice(None, 3), Path("a/b")],
    "collections": [deque([1, 2]), defaultdict(list, a=[1]), defaultdict(None)],
    "torch": [torch.bfloat16, torch.qint8, torch.Size([2, 3]), torch.device("cuda:1")],
    "torch_version": torch.__version__,
    "numpy_scalars": [np.float32(0.1), np.float64("nan"), np.uint64(2**64 - 1), np.bool_(True)],
    "numpy_text": [np.str_("é"), np.str_(""), np.bytes_(b"ab"), np.datetime64("2020-01-02")],
    "numpy_dtypes": [np.dtype(">i2"), np.dtype("U3"), np.dtype([("a", "f4", (2,)), ("b", "S1")])],
    "typed_keys": {np.int64(1): 1, torch.float16: 2, noise(20_000).tobytes(): 3},
    "bare_none": None,
    "bare_tensor": torch.arange(3),
    "bare_blob": noise(20_000).tobytes(),
}


@pytest.mark.parametrize("name", VALUES)
def test_a_value_comes_back_with_its_types_order_and_bits(name):
    assert_same(round_trip(VALUES[name]), VALUES[name])


def test_a_deque_keeps_its_bound_and_a_defaultdict_its_factory():
    recent, counts = round_trip([deque([1], maxlen=4), defaultdict(int)])
    assert (recent.maxlen, counts.default_factory) == (4, int)


def test_tensors_whose_dotted_names_collide_keep_their_own_values():
    keys = [1, "1", "1#2", "a.b", "", "value", "nul\0", "\udc80", "\\udc80", "é"]
    state = {key: torch.full((2,), index) for index, key in enumerate(keys)}
    state["a"] = {"b": torch.full((2,), -1)}
    assert_same(round_trip(state), state)


def test_a_model_its_optimizer_and_its_schedule_come_back_as_torch_gave_them():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 3, 9])
    model(torch.randn(8, 4)).square().sum().backward()
    optimizer.step()
    state = [each.state_dict() for each in (model, optimizer, schedule)]
    loaded = round_trip(state)
    assert_same(loaded, state)
    assert loaded[0]._metadata["1"] == {"version": 2}


def test_random_states_continue_their_sequences():
    def draw():
        return random.gauss(0, 1), np.random.standard_normal(), torch.randn(1).item()

    draw()  # each of the first two now holds a spare normal value
    python, numpy, pytorch = round_trip(
        (random.getstate(), np.random.get_state(), torch.get_rng_state())
    )
    expected = [draw() for _ in range(3)]
    random.setstate(python)
    np.random.set_state(numpy)
    torch.set_rng_state(pytorch)
    assert [draw() for _ in range(3)] == expected


def test_generator_objects_continue_their_sequences():
    kinds = [np.random.MT19937, np.random.PCG64, np.random.Philox, np.random.SFC64]
    generators = [np.random.Generator(kind(1)) for kind in kinds]
    generators += [np.random.RandomState(2), random.Random(3), torch.Generator().manual_seed(4)]

    def draw(each):
        return [one.random() for one in each[:-1]], torch.rand(1, generator=each[-1]).item()

    draw(generators)
    assert draw(round_trip(generators)) == draw(generators)


def test_the_tree_is_the_json_that_the_manual_defines():
    weight = torch.nn.Parameter(torch.ones(1))
    state = {"w": weight, 2: (np.ones(1, ">f4"), 2**60, float("inf"), b"a", {3}, 1j)}
    dscheckpoint.save(state, "ckpt")
    items = [
        {"array": "2.0", "dtype": ">f4"},
        {"int": "0x1000000000000000"},
        {"float": "7ff0000000000000"},
        {"bytes": "YQ=="},
        {"set": [3]},
        {"object": {"tuple": [0.0, 1.0]}, "class": "builtins.complex"},
    ]
    tensor = {"tensor": "w", "requires_grad": True, "parameter": True}
    assert manifest("ckpt")["state"] == {"python": {"dict": ["w", tensor, 2, {"tuple": items}]}}


def containing_itself():
    value = []
    value.append(value)
    return value


REFUSED = {
    "save its state_dict": lambda: torch.nn.Linear(1, 1),
    "builtins.function": lambda: containing_itself,
    "Text": lambda: type("Text", (str,), {})("a"),
    "contains itself": containing_itself,
    "without pickle": lambda: np.array([object()]),
    "MaskedArray": lambda: np.ma.array([1], mask=[True]),
    "factory": lambda: defaultdict(lambda: 1),
    "cannot be a key": lambda: {torch.ones(1): 1},
    "nested": lambda: torch.nested.nested_tensor([torch.ones(1)], layout=torch.jagged),
    "meta device": lambda: torch.empty(2, device="meta"),
    "UninitializedParameter": torch.nn.UninitializedParameter,
}


@pytest.mark.parametrize("cause", REFUSED)
def test_an_unknown_value_is_refused_with_its_place_before_anything_is_written(cause):
    state = {"fine": torch.ones(2), "extra": [0, {7: REFUSED[cause]()}]}
    run = dscheckpoint.Manager("run")
    for save in (dscheckpoint.save, dscheckpoint.save_async, lambda state, _: run.save(1, state)):
        with pytest.raises(UsageError, match=rf"state\['extra'\]\[1\]\[7\].*{cause}"):
            save(state, "ckpt")
    assert names_in(".") == []


def test_the_deepest_state_that_saves_also_loads():
    state = torch.ones(1)
    for _ in range(64):
        state = {"a": state}
    assert_same(round_trip(state), state)


@dscheckpoint.register
class Phase(enum.Enum):
    WARM = "warm"


@dscheckpoint.register
@dataclasses.dataclass(frozen=True)
class Settings:
    phase: Phase
    rate: float
    updates: int = dataclasses.field(init=False, default=0)


Point = dscheckpoint.register(namedtuple("Point", "x y"))


def test_registered_dataclasses_enums_and_named_tuples_come_back():
    settings = Settings(Phase.WARM, 0.5)
    object.__setattr__(settings, "updates", 9)
    state = {Phase.WARM: settings, "point": Point(torch.arange(3), 2)}
    assert_same(round_trip(state), state)


def test_a_decoder_is_given_tensors_that_have_been_read():
    class Total:
        def __init__(self, values):
            self.values, self.total = values, int(values.sum())

    dscheckpoint.register(Total, "total", encode=lambda each: each.values, decode=Total)
    assert round_trip([Total(torch.arange(100))])[0].total == 4950


def test_a_class_that_the_loader_has_not_registered_is_named_and_never_imported():
    dscheckpoint.save(0, "ckpt")
    replace_state("ckpt", {"python": [{"object": None, "class": "this.s"}]})
    result = run_script("dscheckpoint.load('ckpt')")
    assert "UsageError: cannot load state[0]: it is a this.s" in result.stderr
    assert result.stdout == ""  # importing `this` prints a poem


@pytest.mark.parametrize("as_key", [False, True])
def test_a_class_that_has_changed_is_a_usage_error_and_not_damage(as_key):
    def define(*fields):
        return dscheckpoint.register(dataclasses.make_dataclass("Config", fields, frozen=True))

    config = define("rate")(0.1)
    dscheckpoint.save({config: 1} if as_key else config, "ckpt")
    define("learning_rate")
    with pytest.raises(UsageError, match="cannot rebuild a .*Config.*rate"):
        dscheckpoint.load("ckpt")


def test_register_refuses_a_taken_name_and_missing_conversions():
    with pytest.raises(UsageError, match="taken"):
        dscheckpoint.register(types.SimpleNamespace, "torch.Size", encode=vars, decode=dict)
    for conversions in ({}, {"encode": vars}):
        with pytest.raises(UsageError, match="encode and decode"):
            dscheckpoint.register(types.SimpleNamespace, **conversions)


def nested_lists(depth):
    return [nested_lists(depth - 1)] if depth else {}


@pytest.mark.parametrize(
    ("tree", "error"),
    [
        ({}, DamagedError),
        ({"tensor": "absent"}, DamagedError),
        ({"dict": ["odd"]}, DamagedError),
        ({"dict": [[], 1]}, DamagedError),
        ({"float": "00"}, DamagedError),
        ({"tuple": 3}, DamagedError),
        (nested_lists(240), DamagedError),
        ({"array": "value", "dtype": "|O"}, UsageError),
        ({"array": "value", "dtype": "<U100"}, UsageError),
        ({"numpy_scalar": "00" * 8, "dtype": "|O"}, UsageError),
        ({"of_the_future": 1}, UsageError),
    ],
)
def test_a_malformed_tree_under_a_good_checksum_is_an_error(tree, error):
    dscheckpoint.save(np.ones((2, 8), np.uint8), "ckpt")
    replace_state("ckpt", {"python": tree})
    with pytest.raises(error):
        dscheckpoint.load("ckpt")


def test_parsed_arguments_come_back():
    arguments = argparse.Namespace(rate=0.1, sizes=(1, 2))
    assert round_trip({"arguments": arguments}) == {"arguments": arguments}
