"""Files that the gguf package has written."""

import os
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest
import safetensors.numpy

import dscheckpoint
from cli.program import DAMAGED, USAGE

from .support import cut, flip, flip_inside, found_in

WEIGHT = np.random.default_rng(0).standard_normal((300, 1024), np.float32)


def write_gguf(path, every_type=False, **settings):
    writer = gguf.GGUFWriter(path, "llama", **settings)
    writer.add_block_count(2)
    writer.add_token_list(["a", "bb", "é"])
    writer.add_array("nested", [[1, 2], [3]])
    writer.add_tensor("blk.0.weight", WEIGHT.copy())
    writer.add_tensor("blk.1.weight", WEIGHT[:7, :5].astype(np.float16))
    for kind, (elements, size_bytes) in gguf.GGML_QUANT_SIZES.items():
        if elements > 1 and (every_type or kind.name == "Q8_0"):
            raw = np.full((3, 2 * size_bytes), kind.value, np.uint8)
            writer.add_tensor(kind.name, raw, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_every_type_has_the_bytes_that_the_package_reads(cli):
    write_gguf("any name", every_type=True)
    assert found_in(cli, ".") == {"./any name": ("gguf", "structure_only")}
    assert cli.ok("inspect", "any name")["metadata"]["llama.block_count"] == "2"
    assert cli.ok("convert", "any name", "m.safetensors")["statistics"]["warnings"] == []
    found, tensors = (
        safetensors.numpy.load_file("m.safetensors"),
        gguf.GGUFReader("any name").tensors,
    )
    assert len(found) == len(tensors) > 20
    for tensor in tensors:
        assert np.array_equal(found[tensor.name], tensor.data), tensor.name


def test_the_byte_order_makes_no_difference():
    write_gguf("little.gguf")
    write_gguf("big.gguf", endianess=gguf.GGUFEndian.BIG)
    assert not dscheckpoint.diff("little.gguf", "big.gguf", "blk.*")


def test_every_cut_is_damage():
    write_gguf("m.gguf")
    last = gguf.GGUFReader("m.gguf").tensors[-1]
    for size in [last.data_offset + last.n_bytes - 1, 500_000, *range(500, -1, -1)]:
        os.truncate("m.gguf", size)
        (fault,) = dscheckpoint.verify(".", recursive=True).faults
        assert fault.kind == "damaged" and (size < 501 or "Q8_0" in fault.tensors), size


def test_a_seal_finds_the_flip_that_the_format_cannot(cli):
    write_gguf("m.gguf")
    cli.ok("seal", "m.gguf", "--block-size", "4K")
    flip_inside("m.gguf", WEIGHT)
    assert cli.fails(DAMAGED, "verify", ".")["tensors"] == ["blk.0.weight"]


@pytest.mark.parametrize("number", [1, 2, 3])
def test_a_split_file_is_one_checkpoint_that_needs_each_part(cli, number):
    write_gguf("whole.bin")
    Path("split").mkdir()
    write_gguf("split/m.gguf", split_max_tensors=1)
    part = f"split/m-0000{number}-of-00003.gguf"
    assert list(found_in(cli, "split").values()) == [("gguf", "structure_only")]
    assert not dscheckpoint.diff("whole.bin", part)
    flip(part, Path(part).read_bytes().index(b"split.no") + 12)
    assert "split.no" in cli.fails(DAMAGED, "verify", "split")["cause"]
    cut(part, 40)
    assert cli.fails(DAMAGED, "verify", "split")["path"] == part
    os.remove(part)
    (fault,) = cli.report("verify", "split")["faults"]
    assert (fault["path"], fault["kind"]) == (part, "damaged")


def test_a_renamed_part_is_not_loaded_as_the_whole_model():
    write_gguf("m.gguf", split_max_tensors=1)
    os.rename("m-00001-of-00003.gguf", "m.gguf")
    with pytest.raises(dscheckpoint.IncompleteError, match="one of 3 parts"):
        dscheckpoint.load("m.gguf")


def write_two_tensors(path, code, size_bytes):
    """Each has 8 rows of 1024 elements. The gguf package writes only the types that it knows."""
    header = b"GGUF" + struct.pack("<IQQ", 3, 2, 0)
    for name, offset in ((b"a", 0), (b"b", size_bytes)):
        header += struct.pack("<Q1sIQQIQ", 1, name, 2, 1024, 8, code, offset)
    Path(path).write_bytes(header + bytes(-len(header) % 32 + 2 * size_bytes))


def test_q2_0_has_ggmls_size(cli):
    write_two_tensors("m.gguf", 42, 8 * 16 * 18)
    assert dscheckpoint.load("m.gguf")["b"].shape == (8, 16 * 18)
    cut("m.gguf", 1)
    assert cli.fails(DAMAGED, "verify", "m.gguf")["tensors"] == ["b"]


@pytest.mark.parametrize(("code", "size_bytes"), [(200, 2304), (42, 8 * 8 * 34)])
def test_an_unknown_type_is_neither_checked_nor_loaded(cli, code, size_bytes):
    write_two_tensors("m.gguf", code, size_bytes)
    assert found_in(cli, "m.gguf") == {"m.gguf": ("gguf", "unchecked")}
    assert not dscheckpoint.verify("m.gguf")
    assert "not known" in cli.fails(USAGE, "convert", "m.gguf", "m.safetensors")["cause"]
    with pytest.raises(dscheckpoint.UsageError, match="not known"):
        dscheckpoint.load("m.gguf")
    cut("m.gguf", size_bytes + 1)
    cli.fails(DAMAGED, "verify", "m.gguf")
