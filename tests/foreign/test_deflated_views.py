"""Views that go back and forth through a deflated entry. Cost is counted in bytes read."""

import os
import zipfile

import numpy as np
import pytest
import torch

import dscheckpoint

from .support import rezip


def reads_per_file_byte(report, path):
    return report["statistics"]["bytes_read"] / os.path.getsize(path)


def test_a_fortran_array_of_several_slabs_is_inflated_once(cli):
    rows = np.random.default_rng(0).integers(0, 2**32, (2100, 8192), dtype=np.uint32)
    array = rows.view(np.complex128).T
    with (
        zipfile.ZipFile("turned.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=0) as archive,
        archive.open("array.npy", "w") as entry,
    ):
        np.save(entry, array)
    saved = cli.ok("save", "turned.npz", "ckpt", "--compress", "none")
    assert reads_per_file_byte(saved, "turned.npz") < 1.5
    assert dscheckpoint.load("ckpt")["array"].tobytes() == array.tobytes()
    assert reads_per_file_byte(cli.ok("inspect", "--digest", "turned.npz"), "turned.npz") < 1.5


VIEWS = {
    "long runs out of order": lambda base: [base.view(128, 8, 2048).permute(1, 0, 2)],
    "slices from the end": lambda base: list(reversed(base.chunk(32))),
    "turned slices from the end": lambda base: [x.view(256, -1).T for x in base.chunk(32)][::-1],
    "a repeated row": lambda base: [base[-2048:].expand(500, 2048)],
}


@pytest.mark.parametrize("views_of", VIEWS.values(), ids=VIEWS)
def test_views_of_a_recompressed_torch_file_cost_a_few_passes(cli, views_of):
    views = views_of(torch.randn(1 << 21))
    torch.save(views, "views.pt")
    rezip("views.pt", method=zipfile.ZIP_DEFLATED)
    assert reads_per_file_byte(cli.ok("save", "views.pt", "ckpt"), "views.pt") < 4
    assert all(map(torch.equal, dscheckpoint.load("ckpt"), views))
    assert reads_per_file_byte(cli.ok("inspect", "--digest", "views.pt"), "views.pt") < 4
    assert reads_per_file_byte(cli.ok("verify", "--nonfinite", "views.pt"), "views.pt") < 5
