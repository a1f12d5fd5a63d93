"""The zip container: which layouts are read, and how each malformed one is refused."""

import io
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from cli.program import DAMAGED, USAGE
from python.support import assert_same

from .support import converted

ARRAYS = {"a": np.arange(99), "b": np.linspace(0, 1, 40)}
LOCAL, CENTRAL, END, ZIP64_END = b"PK\3\4", b"PK\1\2", b"PK\5\6", b"PK\6\6"
NO_DIRECTORY = "directory at its end is missing or damaged"
NOT_THE_START = "does not describe the start of the file"
WRONG_HEADER = "does not match the zip directory"
WRONG_SIZE = "does not have the size"


class Pipe(io.BytesIO):
    """zipfile cannot go back to a local header here, so it writes data descriptors."""

    def seek(self, *_):
        raise OSError


def zipped(
    arrays=ARRAYS, *, out=None, method=zipfile.ZIP_STORED, zip64=False, comment=b"", extra=b""
):
    out = out or io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        archive.comment = comment
        for name, array in arrays.items():
            info = zipfile.ZipInfo(f"{name}.npy")
            info.compress_type, info.comment, info.extra = method, comment, extra
            with archive.open(info, "w", force_zip64=zip64) as entry:
                np.save(entry, array)
    return out.getvalue()


def patched(content, signature, offset, layout, *values):
    """Overwrites fields of the last record that has the signature."""
    content = bytearray(content)
    struct.pack_into(f"<{layout}", content, content.rindex(signature) + offset, *values)
    return content


def assert_read(cli, content, arrays=ARRAYS):
    Path("a.npz").write_bytes(content)
    cli.ok("verify", "a.npz")
    assert_same(converted(cli, "a.npz"), arrays)


def assert_damaged(cli, content, cause):
    Path("a.npz").write_bytes(content)
    assert cause in cli.fails(DAMAGED, "verify", "a.npz")["message"]
    assert cause in cli.fails(DAMAGED, "save", "a.npz", "ckpt")["message"]


@pytest.fixture
def zip64_everywhere(monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 0)


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("zip64", [False, True])
def test_entries_with_data_descriptors_are_read(cli, method, zip64):
    content = zipped(out=Pipe(), method=method, zip64=zip64)
    assert content.count(b"PK\7\x08") == len(ARRAYS)
    assert_read(cli, content)


def test_comments_unknown_extra_fields_and_padding_are_passed_over(cli):
    extra = struct.pack("<HH", 0x7777, 50_000) + bytes(50_000)
    assert_read(cli, zipped(comment=b"note" * 15_000, extra=extra) + bytes(512))


@pytest.mark.usefixtures("zip64_everywhere")
def test_the_zip64_end_record_overrides_the_plain_one(cli):
    content = zipped(zip64=True, comment=b"note")
    assert_read(cli, patched(content, END, 8, "HHII", 0xFFFF, 0xFFFF, 2**32 - 1, 2**32 - 1))


def test_a_directory_that_takes_several_reads_is_read(cli):
    arrays = {f"{number:0500}": np.array(number) for number in range(300)}
    assert_read(cli, zipped(arrays), arrays)


def test_the_end_records_of_an_archive_stored_inside_are_passed_over(cli):
    inner = io.BytesIO()
    torch.save(torch.ones(3), inner)
    assert ZIP64_END in inner.getvalue()
    arrays = {"inner": np.frombuffer(inner.getvalue(), np.uint8)}
    assert_read(cli, zipped(arrays), arrays)


def test_bytes_before_the_archive_are_damage(cli):
    assert_damaged(cli, b"#!/bin/sh\n" + zipped(), NOT_THE_START)
    assert_damaged(cli, zipped() + zipped(), NOT_THE_START)
    counted_in_offsets = io.BytesIO()
    counted_in_offsets.write(b"#!/bin/sh\n")
    assert_damaged(cli, zipped(out=counted_in_offsets), NOT_THE_START)


@pytest.mark.parametrize("lost_bytes", [1, 22, 60, 500])
def test_a_truncated_archive_is_damaged(cli, lost_bytes):
    assert_damaged(cli, zipped()[:-lost_bytes], NO_DIRECTORY)


@pytest.mark.parametrize(
    ("patch", "cause"),
    [
        pytest.param((END, 4, "H", 1), NO_DIRECTORY, id="second disk"),
        pytest.param((END, 8, "H", 1), NO_DIRECTORY, id="unequal counts"),
        pytest.param((END, 8, "HH", 3, 3), "damaged at entry 3 of 3", id="count too high"),
        pytest.param((END, 8, "HH", 0, 0), NOT_THE_START, id="no entries"),
        pytest.param((END, 12, "I", 2**31), NO_DIRECTORY, id="directory too large"),
        pytest.param((CENTRAL, 28, "H", 999), "damaged at entry 2 of 2", id="name past the end"),
        pytest.param((CENTRAL, 46, "c", b"a"), "two zip entries are named", id="same name"),
        pytest.param((CENTRAL, 42, "I", 0), WRONG_HEADER, id="same header"),
        pytest.param((CENTRAL, 42, "I", 2**32 - 1), WRONG_HEADER, id="no zip64 field"),
        pytest.param((CENTRAL, 20, "II", 9999, 9999), WRONG_SIZE, id="data past the end"),
        pytest.param((LOCAL, 30, "c", b"c"), WRONG_HEADER, id="other local name"),
        pytest.param((LOCAL, 8, "H", 8), WRONG_HEADER, id="other local method"),
    ],
)
def test_a_malformed_record_is_damage(cli, patch, cause):
    assert_damaged(cli, patched(zipped(), *patch), cause)


@pytest.mark.usefixtures("zip64_everywhere")
@pytest.mark.parametrize(
    ("patch", "cause"),
    [
        pytest.param((ZIP64_END, 16, "I", 1), NO_DIRECTORY, id="second disk"),
        pytest.param((ZIP64_END, 24, "QQ", 2**64 - 1, 2**64 - 1), "at entry 3 of", id="count"),
        pytest.param((ZIP64_END, 40, "Q", 2**64 - 1), NO_DIRECTORY, id="directory size"),
        pytest.param((CENTRAL, 55, "QQ", 2**64 - 1, 2**64 - 1), WRONG_SIZE, id="entry size"),
        pytest.param((CENTRAL, 71, "Q", 2**64 - 1), WRONG_HEADER, id="header offset"),
    ],
)
def test_a_wild_zip64_value_is_damage(cli, patch, cause):
    assert_damaged(cli, patched(zipped(zip64=True), *patch), cause)


def test_encryption_and_other_compression_methods_are_refused(cli):
    Path("a.npz").write_bytes(patched(patched(zipped(), LOCAL, 6, "H", 1), CENTRAL, 8, "H", 1))
    assert "'b.npy' is encrypted" in cli.fails(USAGE, "save", "a.npz", "ckpt")["message"]
    Path("a.npz").write_bytes(zipped(method=zipfile.ZIP_BZIP2))
    assert "method 12" in cli.fails(USAGE, "save", "a.npz", "ckpt")["message"]


def test_a_torch_file_that_lacks_its_last_bytes_is_damaged(cli):
    torch.save({"w": torch.ones(3)}, "a.pt")
    content = Path("a.pt").read_bytes()
    assert ZIP64_END in content
    for changed in (content[:-1], content[:-22], content + zipped()):
        Path("a.pt").write_bytes(changed)
        cli.fails(DAMAGED, "verify", "a.pt")


def test_the_longest_comment_is_passed_over(cli):
    out = io.BytesIO(zipped())
    with zipfile.ZipFile(out, "a") as archive:
        archive.comment = b"x" * 0xFFFF
    assert_read(cli, out.getvalue())
