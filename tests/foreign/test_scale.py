"""Zip64, and memory that does not grow with the file."""

import os
import zipfile

import numpy as np
import pytest
import torch

import dscheckpoint
from cli.files import MIB
from cli.program import DAMAGED

from .support import converted, data_offset

pytestmark = pytest.mark.slow


def test_entries_and_offsets_past_4_gib(cli):
    size = (4 << 30) + 5
    with open("zeros", "wb") as file:
        file.seek(size - 1)
        file.write(b"\7")
    large = torch.from_file("zeros", size=size, dtype=torch.uint8)
    torch.save({"large": large, "after": torch.arange(9)}, "large.pt")
    assert cli.peak_bytes("verify", "large.pt") < 256 * MIB
    assert cli.peak_bytes("save", "large.pt", "ckpt", "--compress", "zstd") < 256 * MIB
    with open("large.pt", "r+b") as file:
        file.seek(data_offset("large.pt", "large/data/0") + size - 1)
        file.write(b"\6")
    assert cli.fails(DAMAGED, "verify", "large.pt")["tensors"] == ["large"]
    os.remove("large.pt")

    assert cli.peak_bytes("load", "ckpt", "large.npz") < 256 * MIB
    cli.ok("verify", "large.npz")
    with np.load("large.npz") as archive:
        assert archive["after"].tolist() == list(range(9))
    with zipfile.ZipFile("large.npz") as archive, archive.open("large.npy") as entry:
        while chunk := entry.read(16 * MIB):  # zipfile compares the CRC at the end
            last = chunk[-1]
        assert (entry.tell(), last) == (128 + size, 7)


def test_more_entries_than_a_plain_zip_can_count(cli):
    count = 66_000
    torch.save([torch.tensor(number) for number in range(count)], "many.pt")
    assert cli.ok("verify", "many.pt")["checkpoints"][0]["tensor_count"] == count
    assert [each.item() for each in converted(cli, "many.pt")] == list(range(count))
    cli.ok("load", "ckpt", "many.npz")
    assert cli.ok("verify", "many.npz")["checkpoints"][0]["tensor_count"] == count
    with np.load("many.npz") as archive:
        assert (len(archive), archive[str(count - 1)]) == (count, count - 1)


def test_a_large_fortran_array_is_turned_in_bounded_memory(cli):
    array = np.arange(9000 * 11_000, dtype=np.int32).reshape(9000, 11_000).T
    np.savez("turned.npz", array=array)
    assert cli.peak_bytes("save", "turned.npz", "ckpt", "--compress", "none") < 256 * MIB
    assert np.array_equal(dscheckpoint.load("ckpt")["array"], array)
