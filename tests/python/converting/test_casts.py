"""A cast gives torch's bits, or an error that names the tensor."""

from pathlib import Path

import pytest
import safetensors.torch
import torch

import dscheckpoint
from dscheckpoint import UsageError

from ..support import assert_same

TARGETS = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
NARROW = [
    getattr(torch, f"float8_{name}")
    for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
]


def hard_values():
    """Every code of the narrow types, and wider values at and around each tie."""
    codes = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    values = {str(each): codes.view(each) for each in (torch.float16, torch.bfloat16)}
    values |= {str(each): torch.arange(256).byte().view(each) for each in NARROW}
    ends = torch.tensor([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    values["f32"] = (codes.int()[:, None] << 16 | ends.int()).view(torch.float32).flatten()
    values["f64"] = values["f32"].double() * (1 + 2**-40)
    return values


@pytest.mark.parametrize("name", TARGETS)
def test_every_value_is_rounded_as_torch_rounds_it(name):
    def fitting(values):
        overflows = values.to(TARGETS[name]).isinf() & values.double().isfinite()
        return (
            values.view(torch.uint8).view(len(values), -1)[~overflows].flatten().view(values.dtype)
        )

    state = {key: fitting(each) for key, each in hard_values().items()}
    dscheckpoint.save(state, "ckpt")
    dscheckpoint.convert("ckpt", "out.safetensors", dtype=name)
    for key, cast in safetensors.torch.load_file("out.safetensors").items():
        expected = state[key].to(TARGETS[name])
        assert torch.equal(cast.isnan(), expected.isnan())
        assert_same(cast[~cast.isnan()], expected[~expected.isnan()])


@pytest.mark.parametrize("destination", ["out.safetensors", "out.pt", "out"])
@pytest.mark.parametrize(
    ("value", "stored", "name"),
    [
        (65520.0, torch.float32, "f16"),
        (-1e5, torch.bfloat16, "f16"),
        (torch.finfo(torch.float32).min, torch.float32, "bf16"),
        (1e39, torch.float64, "f32"),
    ],
)
def test_an_overflow_names_its_tensor_and_leaves_nothing(value, stored, name, destination):
    large = torch.zeros(300_000, dtype=stored)
    large[0], large[-2] = torch.inf, value
    dscheckpoint.save({"fine": torch.ones(3), "large": large}, "ckpt")
    with pytest.raises(UsageError, match="'large' holds .* too large"):
        dscheckpoint.convert("ckpt", destination, dtype=name)
    assert [each.name for each in Path().iterdir()] == ["ckpt"]


@pytest.mark.parametrize("destination", ["out.pt", "out"])
def test_a_cast_state_keeps_its_other_values_its_ties_and_its_layouts(destination):
    flat, tied = torch.randn(3_000_000), torch.randn(5, 3).T
    state = {"flat": flat, "view": flat[8:20], "a": tied, "b": tied, "ids": torch.arange(3), "n": 1}
    dscheckpoint.save(state, "ckpt")
    dscheckpoint.convert("ckpt", destination, dtype=torch.bfloat16)
    cast = dscheckpoint.load(destination)
    floats = ("flat", "view", "a", "b")
    assert_same(cast, state | {name: state[name].bfloat16() for name in floats})
    assert cast["a"].data_ptr() == cast["b"].data_ptr() and cast["a"].stride() == tied.stride()


def test_the_safetensors_files_of_a_cast_checkpoint_describe_their_new_tensors(cli):
    weights = {"w": torch.randn(7), "count": torch.arange(3, dtype=torch.int32)}
    Path("model").mkdir()
    safetensors.torch.save_file(weights, "model/model.safetensors", {"format": "pt"})
    Path("model/config.json").write_text("{}")
    cli("convert", "model", "first")
    cli("convert", "first", "second", "--dtype", "f16")
    cli("load", "second", "again")
    again = safetensors.torch.load_file("again/model.safetensors")
    assert_same(again, {"count": weights["count"], "w": weights["w"].half()})
    assert Path("again/config.json").read_text() == "{}"


def test_another_dtype_is_refused(cli):
    dscheckpoint.save({"w": torch.ones(1)}, "ckpt")
    assert (
        "bf16" in cli("convert", "ckpt", "out", "--dtype", "int8", exit_code=2)["error"]["message"]
    )
