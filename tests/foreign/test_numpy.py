"""`save` of .npy and .npz files, and `load` to .npz, against NumPy."""

import os
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

import dscheckpoint
from cli.files import damage, write_safetensors
from cli.program import DAMAGED, USAGE
from python.support import assert_same

from .support import converted, data_offset, flip

CODES = [
    "?",
    "u1",
    "i1",
    "u2",
    "i2",
    "u4",
    "i4",
    "u8",
    "i8",
    "f2",
    "f4",
    "f8",
    "c8",
    "c16",
    "S3",
    "U2",
    "V5",
    "M8[ns]",
    "m8[D]",
]
RECORD = np.dtype([("it's\n", ">f4"), (("title", "é"), "i2", (2, 3)), ("c", [("名", "S3")])])


def arrays():
    generator = np.random.default_rng(0)
    out = {"scalar": np.array(2.5), "empty": np.zeros((2, 0)), "a/b.é": np.arange(3)}
    for code in CODES:
        values = generator.integers(0, 99, (5, 3, 7))
        values = values.astype("S5").view(code) if code == "V5" else values.astype(code)
        out[code] = values
        out[f"{code} turned"] = np.asfortranarray(values.astype(values.dtype.newbyteorder(">")))
    out["record"] = np.frombuffer(generator.bytes(4 * RECORD.itemsize), RECORD)
    out["large"] = np.asfortranarray(generator.standard_normal((150, 90)))
    return out


def load_npz(path):
    with np.load(path) as archive:
        return dict(archive)


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_an_npz_comes_back_as_numpy_loads_it(cli, write):
    write("arrays.npz", **arrays())
    with zipfile.ZipFile("arrays.npz", "a") as archive:
        archive.writestr("notes.txt", b"no array")
    assert_same(converted(cli, "arrays.npz"), load_npz("arrays.npz"))


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_an_npy_of_each_version_comes_back_as_numpy_loads_it(cli, version):
    with open("array.npy", "wb") as file:
        np.lib.format.write_array(file, arrays()["c8 turned"], version)
    assert_same(converted(cli, "array.npy"), np.load("array.npy"))


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_sizes_and_offsets_are_taken_from_zip64_fields(cli, monkeypatch, write):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 200)
    originals = {"size": np.arange(99), "offset": np.arange(2), "both": np.arange(99.0)}
    write("arrays.npz", **originals)
    assert b"\xff" * 8 in Path("arrays.npz").read_bytes().split(b"PK\1\2")[1]
    cli.ok("verify", "arrays.npz")
    assert_same(converted(cli, "arrays.npz"), originals)


def test_an_npz_without_arrays_is_an_empty_dictionary(cli):
    np.savez("empty.npz")
    assert converted(cli, "empty.npz") == {}


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_a_flipped_bit_in_an_npz_is_never_sealed_in(cli, write):
    write("arrays.npz", a=np.arange(9), b=np.random.default_rng(0).random(5000))
    flip("arrays.npz", data_offset("arrays.npz", "b.npy") + 20_000)
    assert cli.fails(DAMAGED, "save", "arrays.npz", "ckpt")["files"] == ["b.npy"]
    assert not Path("ckpt").exists()


def test_objects_and_appended_arrays_are_refused(cli):
    np.savez("objects.npz", odd=np.array([{}, None]))
    message = cli.fails(USAGE, "save", "objects.npz", "ckpt")["message"]
    assert "'odd.npy'" in message
    assert "Python objects" in message
    with open("two.npy", "wb") as file:
        np.save(file, np.arange(3))
        np.save(file, np.arange(4))
    assert "2 arrays" in cli.fails(USAGE, "save", "two.npy", "ckpt")["message"]


def test_load_writes_an_npz_that_numpy_reads(cli):
    originals = {name: array for name, array in arrays().items() if "turned" not in name}
    originals["tied"] = originals["large"]
    dscheckpoint.save(originals, "ckpt", io=dscheckpoint.IoOptions(block_size="4K"))
    report = cli.ok("load", "ckpt", "out.npz")
    assert report["size_bytes"] == os.path.getsize("out.npz")
    assert report["statistics"]["warnings"] == []
    with zipfile.ZipFile("out.npz") as archive:
        assert archive.testzip() is None
    assert_same(dict(sorted(load_npz("out.npz").items())), dict(sorted(originals.items())))


def test_load_selects_and_renames_for_an_npz_and_warns_of_dtypes_that_numpy_lacks(cli):
    half = torch.randn(4, 3).bfloat16()
    dscheckpoint.save({"model": {"w": half}, "other": torch.ones(1)}, "ckpt")
    report = cli.ok("load", "ckpt", "out.npz", "--only", "model.*", "--strip-prefix", "model.")
    assert "BF16" in report["statistics"]["warnings"][0]
    ((name, raw),) = load_npz("out.npz").items()
    assert name == "w"
    assert_same(raw.view(ml_dtypes.bfloat16).astype(np.float32), half.float().numpy())


def test_an_npz_that_cannot_be_written_whole_is_not_written(cli):
    content = os.urandom(64)
    write_safetensors("in.safetensors", {"w": ("U8", [64], content), "q": ("F4", [2], b"\1")})
    cli.ok("save", "in.safetensors", "ckpt", "--compress", "none")
    assert "F4" in cli.fails(USAGE, "load", "ckpt", "out.npz")["message"]
    cli.fails(USAGE, "load", "ckpt", "out.npz", "--only", "w", "--max-file-size", "1K")
    damage("ckpt", content)
    cli.fails(DAMAGED, "load", "ckpt", "out.npz", "--only", "w")
    assert sorted(os.listdir()) == ["ckpt", "in.safetensors"]


@pytest.mark.parametrize(
    ("array", "tail"),
    [(np.array([{}, None]), b"\n"), (np.array([None]), b"more"), (np.arange(3), b"\r\n")],
)
def test_harmless_bytes_after_an_array_are_no_damage(array, tail):
    np.save("a.npy", array)
    with open("a.npy", "ab") as file:
        file.write(tail)
    assert np.load("a.npy", allow_pickle=True).tolist() == array.tolist()
    assert dscheckpoint.verify("a.npy")
    assert array.dtype == object or dscheckpoint.load("a.npy").tolist() == array.tolist()
