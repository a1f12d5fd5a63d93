"""Other programs' tensors and arrays come back with the strides that their own loaders give."""

import pickle

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import dscheckpoint

from .support import converted


def dense_tensors():
    block = torch.randn(2, 3, 4, 5)
    return {
        "plain": block,
        "channels_last": block.contiguous(memory_format=torch.channels_last),
        "pointwise": torch.randn(4, 3, 1, 1).to(memory_format=torch.channels_last),
        "permuted": block.permute(3, 0, 2, 1),
        "transposed": torch.randn(3, 5).T,
    }


def assert_same_layouts(found, wanted):
    for name, value in wanted.items():
        strides = (lambda each: each.stride()) if torch.is_tensor(value) else lambda a: a.strides
        assert strides(found[name]) == strides(value), name
        assert found[name].tolist() == value.tolist(), name


@pytest.mark.parametrize("zipped", [True, False])
def test_dense_tensors_keep_their_strides(cli, zipped):
    state = dense_tensors()
    torch.save(state, "a.pt", _use_new_zipfile_serialization=zipped)
    for found in (dscheckpoint.torch.load("a.pt"), converted(cli, "a.pt")):
        assert_same_layouts(found, state)


def test_a_view_with_gaps_or_overlap_keeps_its_order_of_dimensions():
    block = torch.randn(4, 6, 8)
    state = {
        "gaps": block.permute(2, 0, 1)[::2, 1:],
        "rows": block[:, 1:3],
        "broadcast": block[0].T[:, None].expand(8, 3, 6),
    }
    torch.save(state, "a.pt")
    assert_same_layouts(dscheckpoint.load("a.pt"), {name: x.clone() for name, x in state.items()})


@pytest.mark.filterwarnings("ignore")
def test_a_dcp_folder_gives_the_strides_of_its_pieces(cli):
    state = dense_tensors()
    dcp.save(state, checkpoint_id="folder", no_dist=True)
    cli.ok("convert", "folder", "ckpt")
    for path in ("folder", "ckpt"):
        assert_same_layouts(dscheckpoint.load(path), state)


def test_fortran_order_is_kept(cli):
    numbers = np.asfortranarray(np.arange(24.0).reshape(2, 3, 4))
    arrays = {"numbers": numbers, "words": numbers.astype("U4"), "rows": numbers.copy("C")}
    np.savez_compressed("a.npz", **arrays)
    np.save("a.npy", numbers)
    for found in (dscheckpoint.load("a.npz"), converted(cli, "a.npz")):
        assert_same_layouts(found, arrays)
    assert_same_layouts({"numbers": dscheckpoint.load("a.npy")}, {"numbers": numbers})


@pytest.mark.parametrize("protocol", [2, 5])
def test_pickled_arrays_have_the_strides_that_pickle_gives(protocol):
    block = np.arange(24).reshape(2, 3, 4)
    arrays = {"fortran": block.T, "permuted": block.transpose(1, 2, 0)}
    torch.save(arrays, "a.pt", pickle_protocol=protocol)
    wanted = pickle.loads(pickle.dumps(arrays, protocol))
    assert_same_layouts(dscheckpoint.load("a.pt"), wanted)


def test_views_and_repeated_objects_are_shared_again(cli):
    flat, groups, generator = torch.zeros(12), [{"lr": 1}], torch.Generator()
    views = {"w": flat[:6].view(2, 3).T, "odd": flat[7::2]}
    torch.save(views | {"flat": flat, "a": (groups, generator), "b": [groups, generator]}, "a.pt")
    for found in (dscheckpoint.torch.load("a.pt"), converted(cli, "a.pt")):
        found["flat"] += torch.arange(12.0)
        assert found["w"].tolist() == [[0, 3], [1, 4], [2, 5]]
        assert found["odd"].tolist() == [7, 9, 11]
        assert found["a"][0] is found["b"][0] and found["a"][1] is found["b"][1]
    assert dscheckpoint.load("a.pt", only="b")["b"][0] == groups
