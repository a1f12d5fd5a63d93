"""into=, only=, slices= and map_location=."""

import json
import os

import numpy as np
import pytest
import torch

import dscheckpoint
from dscheckpoint import DamagedError, UsageError

from ..support import assert_same, damage, noise, replace_state

SMALL_BLOCKS = dscheckpoint.IoOptions(block_size="4K")


def network():
    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))


def test_into_fills_a_model_in_place_and_returns_the_rest_as_new_values():
    saved = {"model": network().state_dict(), "step": 3, "other": torch.randn(2)}
    dscheckpoint.save(saved, "ckpt")
    model = network()
    loaded = dscheckpoint.load("ckpt", into={"model": model.state_dict()})
    assert_same(model.state_dict(), saved["model"])
    assert_same(loaded, saved)
    assert loaded["model"]["0.weight"].data_ptr() == model[0].weight.data_ptr()


TARGETS = {
    "transposed": lambda: torch.zeros(500, 300).T,
    "stepped": lambda: torch.zeros(600, 1000)[1::2, ::2],
    "negated": lambda: torch._neg_view(torch.zeros(300, 500)),
    "parameter": lambda: torch.nn.Parameter(torch.zeros(300, 500)),
    "inference": torch.inference_mode()(lambda: torch.zeros(300, 500)),
    "fortran": lambda: np.zeros((300, 500), "f4", order="F"),
    "reversed": lambda: np.zeros((300, 500), "f4")[::-1],
    "big_endian": lambda: np.zeros((300, 500), ">f4"),
}


@pytest.mark.parametrize("kind", TARGETS)
def test_into_fills_any_layout(kind):
    saved = torch.randn(300, 500)
    dscheckpoint.save(saved, "ckpt", io=dscheckpoint.IoOptions(block_size="64K"))
    target = TARGETS[kind]()
    assert dscheckpoint.load("ckpt", into=target) is target
    assert target.tolist() == saved.tolist()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"z": torch.zeros(3, 2)}, r"state\['z'\].*F32 \[2, 3\].*F32 \[3, 2\]"),
        ({"z": torch.zeros(2, 3, dtype=torch.int32)}, "F32.*I32"),
        ({"z": np.zeros((2, 3), "S4")}, "saved as F32"),
        ({"z": None}, "lacks the tensor 'z'"),
        ({"extra": torch.zeros(1)}, "'extra', which the checkpoint lacks"),
        ({"z": [1]}, "into has a list"),
        ({"step": torch.zeros(())}, "none to fill it with"),
        ({"model": torch.zeros(1)}, "has a container"),
        ({"model": torch.nn.Linear(1, 1)}, "give its state_dict"),
        ({"z": torch.zeros(3).expand(2, 3)}, "broadcast"),
        ({"z": np.broadcast_to(np.zeros(3, "f4"), (2, 3))}, "read-only"),
        ({"z": torch.zeros(2, 3, device="meta")}, "meta"),
    ],
)
def test_into_is_checked_whole_before_any_tensor_is_touched(changes, cause):
    model = torch.nn.Linear(1, 1).state_dict()
    saved = {"a": torch.ones(4), "z": torch.ones(2, 3), "step": 1, "model": model}
    dscheckpoint.save(saved, "ckpt")
    into = {"a": torch.zeros(4), "z": torch.zeros(2, 3)} | changes
    with pytest.raises(UsageError, match=cause):
        dscheckpoint.load("ckpt", into={key: x for key, x in into.items() if x is not None})
    assert not into["a"].any()


def test_a_refusal_by_the_reader_leaves_a_big_endian_target_as_it_was():
    dscheckpoint.save([np.ones(2, "i4"), np.ones((2, 8), "u1")], "ckpt")
    replace_state("ckpt", {"python": [{"array": "0"}, {"array": "1", "dtype": "|S3"}]})
    target = np.array([5, 6], ">i4")
    with pytest.raises(UsageError):
        dscheckpoint.load("ckpt", into=[target, None])
    assert target.tolist() == [5, 6]


def test_tied_tensors_fill_separate_targets_but_separate_ones_refuse_a_tied_target():
    weight = torch.randn(4)
    dscheckpoint.save([weight, weight], "tied")
    dscheckpoint.save([weight, weight + 1], "separate")
    targets = [torch.zeros(4), torch.zeros(4)]
    dscheckpoint.load("tied", into=targets)
    assert_same(targets, [weight, weight])
    with pytest.raises(UsageError, match="tied"):
        dscheckpoint.load("separate", into=[targets[0], targets[0].detach()])


def test_autograd_notices_that_a_load_changed_a_tensor():
    weight = torch.nn.Parameter(torch.ones(2))
    dscheckpoint.save([weight], "ckpt")
    loss = weight.square().sum()
    dscheckpoint.load("ckpt", into=[weight.detach()])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.fixture
def damaged_second():
    """A state in whose checkpoint row 8 of `second` is damaged. Each row is a block."""
    state = {"first": noise(65_536, 1), "second": noise(65_536, 2).reshape(16, 4096), "step": 4}
    dscheckpoint.save(state, "ckpt", io=SMALL_BLOCKS)
    damage("ckpt", state["second"][8])
    return state


def test_damage_during_into_says_that_the_target_is_partly_filled(damaged_second):
    into = {name: np.zeros_like(damaged_second[name]) for name in ("first", "second")}
    with pytest.raises(DamagedError, match="partly filled") as caught:
        dscheckpoint.load("ckpt", into=into)
    assert caught.value.tensors == ("second",)


def test_only_and_slices_read_just_their_blocks(damaged_second):
    assert_same(dscheckpoint.load("ckpt", only="first"), {"first": damaged_second["first"]})
    for rows in (np.s_[:8], np.s_[9:, 5:50]):
        loaded = dscheckpoint.load("ckpt", slices={"second": rows})
        assert_same(loaded["second"], damaged_second["second"][rows])
    with pytest.raises(DamagedError):
        dscheckpoint.load("ckpt", slices={"second": np.s_[8:9]})


def test_only_keeps_the_chosen_branches_of_the_tree():
    model = network().state_dict()
    state = {"model": model, "optimizer": {0: {"m": torch.ones(2)}}, "log": [1, 2], "step": 9}
    dscheckpoint.save(state, "ckpt")
    assert_same(dscheckpoint.load("ckpt", only="model.*"), {"model": model})
    chosen = dscheckpoint.load("ckpt", only=iter(["optimizer", "st?p", "log.1"]))
    assert_same(chosen, {"optimizer": state["optimizer"], "log": [None, 2], "step": 9})


def test_into_with_only_leaves_the_other_targets_alone():
    dscheckpoint.save({name: torch.ones(2) for name in "abc"}, "ckpt")
    into = {name: torch.zeros(2) for name in "abd"}
    dscheckpoint.load("ckpt", into=into, only="a")
    assert [int(each.sum()) for each in into.values()] == [2, 0, 0]


@pytest.mark.parametrize(
    "index", [np.s_[:], np.s_[-2:], np.s_[1:3, :, 2:99], np.s_[:, 4:2], np.s_[7:]], ids=str
)
def test_a_slice_is_what_indexing_gives(index):
    saved = torch.randn(5, 6, 7)
    dscheckpoint.save({"w": saved, "tied": saved}, "ckpt")
    loaded = dscheckpoint.load("ckpt", slices={"tied": index})
    assert_same(loaded, {"w": saved, "tied": saved[index]})
    target = torch.zeros_like(saved[index])
    dscheckpoint.load("ckpt", into={"w": target}, only="w", slices={"w": index})
    assert_same(target, saved[index])


@pytest.mark.parametrize(
    "arguments",
    [
        {"only": "absent.*"},
        {"only": ["w", "absent"]},
        {"only": []},
        {"only": [1]},
        {"only": 1},
        {"slices": {"absent": np.s_[:]}},
        {"slices": {"w": np.s_[::2]}},
        {"slices": {"w": np.s_[:1.5]}},
        {"slices": {"w": np.s_[:, :]}},
        {"slices": {"w": 0}},
        {"into": torch.nn.ReLU()},
        {"framework": "tensorflow"},
        {"map_location": "nowhere"},
    ],
    ids=str,
)
def test_a_wrong_argument_is_a_usage_error_and_not_damage(arguments):
    dscheckpoint.save({"w": torch.ones(4)}, "ckpt")
    with pytest.raises(UsageError):
        dscheckpoint.load("ckpt", **arguments)


def test_a_tensor_from_a_missing_device_needs_map_location():
    dscheckpoint.save(torch.arange(3), "ckpt")
    replace_state("ckpt", {"python": {"tensor": "value", "device": "cuda:99"}})
    with pytest.raises(UsageError, match="cuda:99.*map_location"):
        dscheckpoint.load("ckpt")
    for place in ("cpu", torch.device("cpu"), {"cuda:99": "cpu"}):
        assert_same(dscheckpoint.load("ckpt", map_location=place), torch.arange(3))
    assert dscheckpoint.load("ckpt", map_location="meta").is_meta


@pytest.mark.parametrize("source", ["ours", "odd.safetensors"])
def test_a_cast_of_every_bf16_value_to_fp32_is_exact(source):
    codes = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).repeat(3)
    values = codes.view(torch.bfloat16).reshape(-1, 256)
    dscheckpoint.save({"w": values}, "ours")
    # The data starts at an odd offset, so each page's end cuts an element in two.
    entry = {"dtype": "BF16", "shape": list(values.shape), "data_offsets": [0, values.nbytes]}
    header = json.dumps({"w": entry}).encode().ljust(201)
    with open("odd.safetensors", "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header + codes.numpy().tobytes())
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # for direct reads
    expected = codes.reshape(-1, 256).int() << 16
    for part in (slice(None), (slice(3, 700), slice(5, 9))):
        target = torch.ones(expected[part].shape)
        dscheckpoint.load(source, {"w": target}, cast=True, slices={"w": part}, io=SMALL_BLOCKS)
        assert torch.equal(target.view(torch.int32), expected[part])
