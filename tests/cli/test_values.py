"""diff, --nonfinite and --digest, against NumPy, ml_dtypes and the script in the manual."""

import itertools
import re
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from .files import MIB, damage, random_tensors, write_safetensors, write_sharded
from .program import DAMAGED, INCOMPLETE, IO, USAGE

MANUAL = Path(__file__).resolve().parents[2] / "docs" / "auditing.md"
FLAGGED = 1
# The bits of an element, and the type that gives each code its value.
CODED = {
    "F4": (4, ml_dtypes.float4_e2m1fn),
    "F6_E2M3": (6, ml_dtypes.float6_e2m3fn),
    "F6_E3M2": (6, ml_dtypes.float6_e3m2fn),
    "F8_E5M2": (8, ml_dtypes.float8_e5m2),
    "F8_E4M3": (8, ml_dtypes.float8_e4m3fn),
    "F8_E8M0": (8, ml_dtypes.float8_e8m0fnu),
    "F8_E4M3FNUZ": (8, ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2FNUZ": (8, ml_dtypes.float8_e5m2fnuz),
    "U8": (8, np.uint8),
    "I8": (8, np.int8),
    "F16": (16, np.float16),
    "BF16": (16, ml_dtypes.bfloat16),
    "U16": (16, np.uint16),
    "I16": (16, np.int16),
}
WIDE = {"U32": "<u4", "I32": "<i4", "F32": "<f4", "F64": "<f8", "C64": "<c8"}
WIDE |= {"U64": "<u8", "I64": "<i8", "BOOL": "?"}

pytestmark = pytest.mark.filterwarnings("ignore:invalid value encountered")


def tensor(dtype, values):
    array = np.array(values, WIDE[dtype])
    return dtype, list(array.shape), array.tobytes()


def every_code(dtype):
    """A tensor that holds each code once, and the values of those codes."""
    bits, kind = CODED[dtype]
    codes = np.arange(1 << bits, dtype="<u2" if bits == 16 else "u1")
    data = codes.tobytes()
    if bits < 8:
        number = sum(int(code) << (bits * place) for place, code in enumerate(codes))
        data = number.to_bytes(len(codes) * bits // 8, "little")
    return (dtype, [len(codes)], data), codes.view(kind).astype(np.float64)


def saved(cli, name, tensors, *options):
    cli.ok("save", write_safetensors(f"{name}.safetensors", tensors), name, *options)
    return name


def differences(cli, before, after):
    report = cli.report("diff", saved(cli, "a", before), saved(cli, "b", after))
    assert (report["exit_code"], report["error"]["kind"]) == (FLAGGED, "flagged")
    return {entry["name"]: entry for entry in report["differences"]}


def test_every_code_of_every_narrow_dtype_has_its_value(cli):
    coded = {dtype: every_code(dtype) for dtype in CODED}
    found = differences(
        cli,
        {dtype: codes for dtype, (codes, _) in coded.items()},
        {dtype: tensor("F64", values) for dtype, (_, values) in coded.items()},
    )
    assert {name: entry["elements"]["changed_count"] for name, entry in found.items()} == (
        dict.fromkeys(CODED, 0)
    )


def test_the_largest_difference_is_numpys_in_every_dtype(cli):
    generator = np.random.default_rng(0)
    before, after, expected = {}, {}, {}
    for dtype, (bits, _) in CODED.items():
        (_, shape, data), values = every_code(dtype)
        step = 3 * (bits // 2 if bits == 6 else max(bits // 8, 1))  # in bytes
        before[dtype], after[dtype] = (
            (dtype, shape, data),
            (dtype, shape, data[step:] + data[:step]),
        )
        expected[dtype] = values, np.roll(values, -step * 8 // bits), len(values)
    for dtype in ("U32", "I32", "F32", "F64", "C64", "BOOL"):
        # More than one chunk, with few changes.
        one = generator.integers(0, 1000, (3, 30_000)).astype(WIDE[dtype])
        other = one.copy()
        other[generator.random(one.shape) < 0.001] = {"C64": 3 - 700j, "BOOL": 0}.get(dtype, 1234)
        before[dtype], after[dtype] = tensor(dtype, one), tensor(dtype, other)
        expected[dtype] = one.astype(complex), other.astype(complex), (one != other).sum()
    for dtype, entry in differences(cli, before, after).items():
        one, other, changed_count = expected.pop(dtype)
        finite = np.isfinite(one) & np.isfinite(other)
        gaps = np.where(finite, abs(one - other), 0)
        assert entry["elements"] == {
            "element_count": one.size,
            "changed_count": changed_count,
            "nonfinite_count": (~finite).sum(),
            "largest": pytest.approx(gaps.max(), rel=1e-15),
            "largest_at": list(np.unravel_index(gaps.argmax(), gaps.shape)),
        }, dtype
    assert expected == {}


def test_weights_that_differ_everywhere_are_measured_exactly(cli):
    kinds = {"F32": np.float32, "BF16": ml_dtypes.bfloat16, "F16": np.float16}
    start = np.random.default_rng(1).normal(0, 0.02, 70_001)
    end = start * 1.01
    start[[300, 5000, 6000]], end[[300, 5000, 6000]] = (0.0, 1, 1), (-0.0, 0, -(2.0**-24))
    before, after, expected = {}, {}, {}
    for first, second in itertools.product(kinds, repeat=2):
        one, other = start.astype(kinds[first]), end.astype(kinds[second])
        name = f"{first} to {second}"
        before[name] = first, [one.size], one.tobytes()
        after[name] = second, [other.size], other.tobytes()
        # The two zeros differ in their bits only, and a float would round the largest to 1.
        changed_count = (one.astype(float) != other.astype(float)).sum() + (first == second)
        expected[name] = changed_count, 1 + 2.0**-24, [6000]
    keys = ("changed_count", "largest", "largest_at")
    found = differences(cli, before, after)
    assert {name: tuple(map(e["elements"].get, keys)) for name, e in found.items()} == expected


def test_nans_zeros_and_long_integers_are_compared_as_the_manual_says(cli):
    nan, inf, other_nan = np.nan, np.inf, ("F32", [1], b"\x01\x00\xc0\x7f")
    cases = {  # before, after, and the counts of changed and non-finite, and the largest difference
        "zeros": (tensor("F32", [0.0, nan, inf]), tensor("F32", [-0.0, nan, inf]), (1, 0, 0)),
        "payload": (tensor("F32", [nan]), other_nan, (1, 1, 0)),
        "cast": (tensor("F64", [nan]), other_nan, (0, 0, 0)),
        "cast zero": (tensor("F64", [-0.0]), tensor("I32", [0]), (0, 0, 0)),
        "diverged": (tensor("F32", [1, 2, inf]), tensor("F32", [nan, 5, -inf]), (3, 2, 3)),
        "huge": (tensor("F64", [1e308]), tensor("F64", [-1e308]), (1, 0, sys.float_info.max)),
        "u64": (tensor("U64", [2**64 - 1]), tensor("U64", [2**64 - 2]), (1, 0, 1)),
        "i64": (tensor("I64", [-(2**63), 5]), tensor("I64", [2**63 - 1, 5]), (1, 0, 2.0**64)),
        "signs": (tensor("I64", [2**63 - 1]), tensor("U64", [2**63 + 2]), (1, 0, 3)),
        "rounded": (tensor("I64", [2**53 + 1, -1]), tensor("F64", [2**53, -1]), (1, 0, 1)),
        "complex": (tensor("C64", [1 + 4j]), tensor("I64", [4]), (1, 0, 5)),
        "scalar": (tensor("F32", 1), tensor("F32", 1.5), (1, 0, 0.5)),
        "empty": (tensor("F32", [[]]), tensor("F64", [[]]), (0, 0, 0)),
    }
    before, after, expected = ({k: v[side] for k, v in cases.items()} for side in range(3))
    keys = ("changed_count", "nonfinite_count", "largest")
    found = differences(cli, before, after)
    assert {name: tuple(map(e["elements"].get, keys)) for name, e in found.items()} == expected


def test_diff_lists_added_removed_and_changed_tensors(cli):
    same = {"same": tensor("F32", [np.nan])}
    before = same | {"gone": tensor("I32", [1]), "flat": tensor("F32", [1, 2])}
    after = same | {"new": tensor("I32", [1]), "flat": tensor("F32", [[1, 2]])}
    before["moved"] = tensor("F32", [[1, 2], [3, 4]])
    after["moved"] = tensor("F32", [[1, 2.25], [2.5, 4]])
    found = differences(cli, before, after)
    assert found["new"] == {
        "name": "new",
        "change": "added",
        "before": None,
        "after": {"dtype": "I32", "shape": [1]},
        "elements": None,
    }
    assert cli.run("diff", "a", "b").stdout.decode().splitlines() == [
        "changed flat: F32 [2] -> F32 [1, 2]",
        "removed gone: I32 [1]",
        "changed moved: F32 [2, 2], 2 of 4 elements changed, largest difference 0.5 at [1, 0]",
        "added   new: I32 [1]",
        "2 changed, 1 added, 1 removed, 1 identical; largest difference 0.5 in moved",
    ]
    assert cli.ok("diff", "a", "b", "--only", "s*")["identical_count"] == 1
    assert "'typo'" in cli.fails(USAGE, "diff", "a", "b", "--only", "typo")["cause"]


def test_a_side_that_cannot_be_read_is_no_difference(cli, model, checkpoint):
    cli.fails(IO, "diff", checkpoint, "absent")
    cli.fails(INCOMPLETE, "diff", model / "logs", checkpoint)
    cli.fails(USAGE, "diff", model / "config.json", checkpoint)
    cli.ok("save", model, "copy")
    damage(checkpoint, (model / "model.safetensors").read_bytes()[5000:5008])
    for arguments in [("diff", "copy", checkpoint), ("inspect", "--digest", checkpoint)]:
        report = cli.report(*arguments)
        assert (report["exit_code"], report["error"]["kind"]) == (DAMAGED, "damaged")
        assert not {"differences", "digest"} & report.keys()


def test_checkpoints_without_tensors_are_not_called_alike(cli, model):
    cli.ok("save", model / "config.json", "a")
    cli.ok("save", model / "tokenizer", "b")
    assert "no tensors" in cli.fails(USAGE, "diff", "a", "b")["cause"]
    assert "no tensors" in cli.fails(USAGE, "inspect", "--digest", "a")["cause"]


@pytest.mark.parametrize("path", ["ckpt", "ckpt.safetensors"])
def test_nans_are_saved_and_flagged_on_request(cli, path):
    coded = {dtype: every_code(dtype) for dtype in CODED}
    tensors = {dtype: codes for dtype, (codes, _) in coded.items()}
    values = {dtype: values for dtype, (_, values) in coded.items()}
    for dtype in ("F32", "F64", "C64"):
        values[dtype] = np.full(3001, np.finfo(WIDE[dtype]).max, WIDE[dtype])
        values[dtype][[0, 777, 1501, 2222, 3000]] = np.inf, np.nan, -np.nan, -np.inf, np.nan
        if dtype == "C64":
            values[dtype][[100, 200]] = complex(np.inf, np.nan), complex(0, np.inf)
        tensors[dtype] = tensor(dtype, values[dtype])
    tensors["all ones"] = tensor("I64", [-1] * 100)
    saved(cli, "ckpt", tensors, "--block-size", "4K", "--shard-size", "64K", "--compress", "zstd")
    assert cli.ok("verify", path)["checkpoints"][0]["nonfinite"] is None

    report = cli.report("verify", "--nonfinite", path)
    (entry,) = report["checkpoints"]
    assert (report["exit_code"], entry["status"]) == (FLAGGED, "flagged")
    assert entry["nonfinite"] == [
        {
            "name": name,
            "dtype": name,
            "element_count": array.size,
            "nan_count": np.isnan(array).sum(),
            "inf_count": (np.isinf(array) & ~np.isnan(array)).sum(),
        }
        for name, array in sorted(values.items())
        if not np.isfinite(array).all()
    ]
    lines = cli.run("verify", "--nonfinite", path).stdout.decode().splitlines()
    assert lines[0] == f"{path}: NOT FINITE, 10 of 18 tensors"
    assert "  F32: 3 NaN and 2 Inf in 3001 elements" in lines


def test_any_other_fault_outranks_a_nan(cli, checkpoint):
    noise = random_tensors({"noise": 300_000})
    saved(cli, "nan", {"w": tensor("F32", [np.nan]), **noise}, "--compress", "none")
    assert cli.ok("verify", "--nonfinite", checkpoint)["checkpoints"][0]["nonfinite"] == []
    cli.fails(USAGE, "verify", "--nonfinite", "nan", "model/config.json")
    damage("nan", noise["noise"][2][:8])
    (entry,) = cli.report("verify", "--nonfinite", "nan")["checkpoints"]
    assert (entry["status"], [each["name"] for each in entry["nonfinite"]]) == ("damaged", ["w"])


def test_the_digest_is_that_of_the_manuals_script_in_every_layout(cli):
    Path("digest.py").write_text(re.search(r"```python\n(.*?)```", MANUAL.read_text(), re.S)[1])
    tensors = random_tensors({"b": MIB, "a\nb": 2 * MIB + 1, "é": 3, "\U0001f600": 0, "\uffff": 1})
    tensors |= {"Z": tensor("F32", 1.5), "z": tensor("I64", [[1, 2, 3]]), "f": every_code("F4")[0]}
    saved(cli, "plain", tensors, "--compress", "none")
    script = subprocess.check_output([sys.executable, "digest.py", "plain.safetensors"], text=True)
    # The definition is frozen, so the script may not change with the program either.
    assert script.strip() == "e17e8512e7d77ad83fc6ecbf29e4f867"

    backwards = list(tensors.items())[::-1]
    index = write_sharded("set", [dict(backwards[:3]), dict(backwards[3:])])
    cli.ok("save", index, "cut", "--block-size", "20K", "--shard-size", "700K", "--meta", "a=b")
    for path in ["plain", "plain.safetensors", "cut", index, "set"]:
        assert cli.ok("inspect", "--digest", path)["digest"] == script.strip(), path
        assert cli.ok("diff", "plain", path)["identical_count"] == len(tensors)
    assert f"digest    {script}" in cli.run("inspect", "--digest", "cut").stdout.decode()
    assert cli.ok("inspect", "cut")["digest"] is None


def test_a_tensors_digest_is_of_its_bytes_and_the_wholes_of_its_types_too(cli):
    data = bytes(range(8))
    forms = [("w", "U8", [8]), ("v", "U8", [8]), ("w", "I8", [8]), ("w", "U8", [8, 1])]
    reports = [
        cli.ok("inspect", "--digest", write_safetensors("f.safetensors", {name: (*form, data)}))
        for name, *form in forms
    ]
    assert len({report["digest"] for report in reports}) == len(forms)
    assert len({report["tensors"][0]["digest"] for report in reports}) == 1
