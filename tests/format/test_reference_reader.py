"""The format document is enough to read what the library writes."""

import json
import os
import random
import shutil
import struct
import subprocess
from pathlib import Path

import pytest

from .reference_reader import BITS, Checkpoint, FormatError

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-1"
BUILT = Path(__file__).parents[2] / "build" / "dscheckpoint"


def run(*arguments):
    program = os.environ.get("DSCHECKPOINT_CLI", BUILT)
    subprocess.run([program, *arguments, "--quiet"], check=True, timeout=60)


def noise(size, state):
    data = bytearray()
    for _ in range(size):
        state = (state * 1664525 + 1013904223) % 2**32
        data.append(state >> 24)
    return bytes(data)


def safetensors_file(tensors):
    header, data = {}, b""
    for name, (dtype, shape, content) in tensors.items():
        offsets = [len(data), len(data) + len(content)]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
        data += content
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def test_the_parity_fixture_has_the_parity_of_the_document():
    checkpoint = Checkpoint(FIXTURE.with_name("format-1-parity"))
    assert checkpoint.files == {"noise.bin": noise(40_000, 3)}
    assert checkpoint.manifest["spare"]
    assert [shard["parity"]["row_size"] for shard in checkpoint.manifest["shards"]] == [8192]


@pytest.mark.parametrize("parity", ["0.5%", "2%", "50%"])
def test_the_program_writes_the_parity_of_the_document(tmp_path, parity):
    content = random.Random(1).randbytes(900_000) + bytes(700_000)
    (tmp_path / "data").write_bytes(content)
    options = ["--parity", parity, "--compress=zstd", "--block-size=64K", "--shard-size=1M"]
    run("save", tmp_path / "data", tmp_path / "saved", *options)
    checkpoint = Checkpoint(tmp_path / "saved")
    assert checkpoint.files == {"data": content}
    shards = checkpoint.manifest["shards"]
    assert ["parity" in shard for shard in shards[:2]] == [True, True]
    assert ["xor_parity" in shard for shard in shards[2:]] == [True] * (parity == "50%")


def test_the_fixture_holds_its_known_values():
    checkpoint = Checkpoint(FIXTURE)
    assert checkpoint.tensors == {
        "noise": noise(10_000, 1),
        "tied": noise(10_000, 1),
        "repeated": b"0123456789" * 1200,
        "grid": b"aAbBcCdDeEfFgGhHiIjJkKlL",
        "nibbles": b"wxyz",
        "步数": struct.pack("<q", 1000),
        "empty": b"",
    }
    assert checkpoint.files == {
        "config.json": b'{"layers": 2}\n',
        "sub/joined.bin": b"head:wxyzaAbBcCdDeEfFgGhHiIjJkKlL",
    }
    assert checkpoint.manifest["state"] == {"step": 1000, "rate": 0.001, "tags": ["a", None]}
    assert set(checkpoint.codecs) == {0, 1}
    assert len(checkpoint.streams) == 4


def test_the_fixture_with_planes_holds_its_known_values():
    folder = FIXTURE.with_name("format-1-planes")
    checkpoint = Checkpoint(folder)
    assert checkpoint.tensors == {
        "widened": b"".join(bytes([0, 0, byte, 0xBC]) for byte in noise(3000, 1)),
        "odd": b"odd",
        "frozen": b"".join(struct.pack("<H", i // 1000 * 431) for i in range(150_000)),
        "scales": bytes(byte & 0x11 for byte in noise(9000, 2)),
        "adapter": b"\x02" * 140_000,
    }
    assert set(checkpoint.codecs) == {2}
    manifest = checkpoint.manifest
    assert [manifest["run"][key] for key in ("step", "sequence", "metric")] == [20, 2, "0.25"]
    writers = [(folder / shard["name"]).read_bytes()[16:48] for shard in manifest["shards"]]
    assert [writer.decode() == manifest["id"] for writer in writers] == [False, True]


def test_the_fixture_with_an_index_holds_its_known_values():
    sizes = {"grid": 24, "other": 24, "ragged": 30, "long": 10_000, "whole": 7}
    expected = {name: noise(size, seed) for seed, (name, size) in enumerate(sizes.items(), 1)}
    checkpoint = Checkpoint(FIXTURE.with_name("format-1-indexed"))
    assert checkpoint.tensors == expected | {"tied": expected["grid"]}
    assert checkpoint.manifest["requires"] == ["piece-index"]


def tiered_tensors():
    """Each exponent is half as common as the one before."""
    data, tensors = noise(80_000, 1), {"signed": b"", "positive": b"", "negative": b""}
    for i in range(0, 80_000, 2):
        marked = data[i + 1] | 0x80
        top = 0x40 - (marked & -marked).bit_length()
        tensors["signed"] += bytes([data[i], top | data[i] << 7 & 0xFF])
        if i < 24_000:
            tensors["positive"] += bytes([0, data[i + 2], data[i], top])
            tensors["negative"] += bytes([data[i], top | 0x80])
    return tensors | {"odd": b"o\xbfz"}


def test_the_fixture_with_the_tiered_codec_holds_its_known_values():
    checkpoint = Checkpoint(FIXTURE.with_name("format-1-tiered"))
    assert checkpoint.tensors == tiered_tensors()
    assert checkpoint.codecs == [3, 3, 3]
    assert checkpoint.manifest["requires"] == ["tiered-codec"]


def test_the_fixture_with_sealed_files_holds_its_known_values():
    folder = FIXTURE.with_name("format-1-sealed")
    checkpoint = Checkpoint(folder)
    wide = bytes(byte & 0x0F if i % 2 else byte for i, byte in enumerate(noise(32_768, 2)))
    assert checkpoint.tensors == {"sub/model.safetensors:w": noise(40_000, 1), "wide": wide}
    weights = (folder / "sub" / "model.safetensors").read_bytes()
    assert checkpoint.files == {
        "sub/model.safetensors": weights,
        "empty": b"",
        "config.json": b"{}",
    }
    assert checkpoint.manifest["requires"] == ["tiered-codec", "sealed-files"]
    assert not (folder / "config.json").exists()


def test_the_fixture_of_a_seal_holds_its_known_values():
    checkpoint = Checkpoint(FIXTURE.with_name("format-1-seal") / ".dscheckpoint-seal")
    assert checkpoint.tensors == {"w": noise(20_000, 1)}
    assert checkpoint.files == {
        "model.safetensors": safetensors_file({"w": ("U8", [20_000], noise(20_000, 1))}),
        "sub/noise": noise(9000, 2),
        "empty": b"",
    }
    assert checkpoint.manifest["requires"] == ["sealed-in-place"]
    assert checkpoint.manifest["shards"][-1]["xor_parity"]["covers"] == [3, 2, 1]


def test_the_fixture_with_small_files_holds_its_known_values(tmp_path):
    folder = shutil.copytree(FIXTURE.with_name("format-1-small-files"), tmp_path / "sealed")
    expected = {f"{'sub/' * (i % 2)}{i:02}": noise(3 * i, i) for i in range(33)}
    checkpoint = Checkpoint(folder / ".dscheckpoint-seal")
    assert checkpoint.files == expected
    assert checkpoint.manifest["requires"] == ["sealed-in-place", "small-files"]
    shutil.rmtree(folder / "sub")
    run("repair", folder)
    assert Checkpoint(folder / ".dscheckpoint-seal").files == expected


def test_the_pruned_fixture_says_what_it_has_lost():
    manifest = Checkpoint(FIXTURE.with_name("format-1-pruned") / "step-00000001").manifest
    assert manifest["requires"] == ["pruned"]
    assert (manifest["run"]["pruned"], manifest["run"]["best"]) == (["optimizer"], "max")
    assert [each["name"] for each in manifest["tensors"]] == ["model"]


@pytest.mark.parametrize("parity", [[], ["--parity=20%"]])
def test_it_reads_a_seal_of_small_large_and_private_files(tmp_path, parity):
    files = {f"{i}": noise(i * 800, i) for i in range(50)}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
        (tmp_path / name).chmod(0o600 if name in ("3", "45") else 0o644)
    run("seal", tmp_path, *parity)
    assert Checkpoint(tmp_path / ".dscheckpoint-seal").files == files


def test_the_program_loads_the_same_from_the_fixture(tmp_path):
    checkpoint = Checkpoint(FIXTURE)
    run("load", FIXTURE, tmp_path / "folder")
    for path, content in checkpoint.files.items():
        assert (tmp_path / "folder" / path).read_bytes() == content

    run("load", FIXTURE, tmp_path / "merged.safetensors")
    merged = (tmp_path / "merged.safetensors").read_bytes()
    end = 8 + int.from_bytes(merged[:8], "little")
    header = json.loads(merged[8:end])
    del header["__metadata__"]
    assert checkpoint.tensors == {
        name: merged[end:][slice(*entry["data_offsets"])] for name, entry in header.items()
    }


@pytest.mark.parametrize("compress", ["none", "zstd", "auto"])
@pytest.mark.parametrize(("block", "shard"), [("8K", "4G"), ("12K", "100K"), ("1M", "4G")])
def test_it_reads_what_the_program_saves(tmp_path, compress, block, shard):
    generator = random.Random(1)
    tensors = {"scalar": ("F32", [], b"four"), "empty": ("I8", [0, 3], b"")}
    for dtype, bits in BITS.items():
        if dtype not in ("C32", "C128"):  # safetensors lacks these
            tensors[f"{dtype}.noise"] = (dtype, [8, 301], generator.randbytes(301 * bits))
            plain = bytes(generator.choices(b"ab", k=501 * bits))
            tensors[f"{dtype}.plain"] = (dtype, [501, 8], plain)
    files = {"model.safetensors": safetensors_file(tensors), "vocabulary.txt": b"word\n" * 3000}
    (tmp_path / "model").mkdir()
    for name, content in files.items():
        (tmp_path / "model" / name).write_bytes(content)

    options = ["--compress", compress, "--block-size", block, "--shard-size", shard]
    run("save", tmp_path / "model", tmp_path / "checkpoint", "--meta", "key=value", *options)
    checkpoint = Checkpoint(tmp_path / "checkpoint")
    assert checkpoint.files == files
    assert checkpoint.manifest["metadata"] == {"key": "value"}
    assert tensors == {
        entry["name"]: (entry["dtype"], entry["shape"], checkpoint.tensors[entry["name"]])
        for entry in checkpoint.manifest["tensors"]
    }
    if compress != "auto":
        assert any(checkpoint.codecs) == (compress == "zstd")


def test_it_notices_a_flip_in_any_page_of_any_file(tmp_path):
    shutil.copytree(FIXTURE, tmp_path / "copy")
    for path in (tmp_path / "copy").iterdir():
        original = path.read_bytes()
        for offset in range(20, len(original), 2048):
            damaged = bytearray(original)
            damaged[offset] ^= 1
            path.write_bytes(damaged)
            with pytest.raises(FormatError):
                Checkpoint(tmp_path / "copy")
        path.write_bytes(original)
