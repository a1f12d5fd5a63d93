"""An array comes back with the strides that it was saved with."""

import itertools
import random

import numpy as np
import pytest
import torch

import dscheckpoint
from dscheckpoint import PerRank, Sharded

from ..launch import results_of
from ..ranks.test_ranks import in_group
from ..support import assert_same, manifest, replace_state, round_trip


def permuted(shape, order, dtype=torch.float32):
    """Its dimensions lie in memory in `order`, outermost first."""
    values = torch.randn([shape[axis] for axis in order]).mul(50).to(dtype)
    return values.permute([order.index(axis) for axis in range(len(shape))])


def dense_layouts():
    return {
        "transposed": torch.randn(130, 257).T,
        "channels_last": torch.randn(6, 5, 3, 3).to(memory_format=torch.channels_last),
        "1x1": torch.randn(6, 5, 1, 1).to(memory_format=torch.channels_last),
        "3d": torch.randn(2, 3, 4, 5, 6).to(memory_format=torch.channels_last_3d),
        "one_row": torch.randn(5, 1).T,
        "unused_stride": torch.randn(12).as_strided((3, 1, 4), (1, 1000, 3)),
        "empty": torch.empty(0, 3).T,
        "parameter": torch.nn.Parameter(torch.randn(4, 3).T),
        "conjugate": torch.randn(4, 3, dtype=torch.complex128).mH,
        "pairs": permuted((3, 4), (1, 0), torch.uint8).view(torch.float4_e2m1fn_x2),
    }


def assert_laid_out_alike(loaded, state):
    assert_same(loaded, state)
    assert {k: v.stride() for k, v in loaded.items()} == {k: v.stride() for k, v in state.items()}


def test_every_way_to_save_keeps_dense_strides():
    state = dense_layouts()
    del state["pairs"]  # torch cannot copy it, to compare it
    assert_laid_out_alike(round_trip(state), state)
    dscheckpoint.save_async(state, "later").wait()
    assert_laid_out_alike(dscheckpoint.load("later", map_location="cpu"), state)
    with dscheckpoint.Manager("run") as run:
        run.save(1, state)
        assert_laid_out_alike(run.restore_latest()[1], state)
    assert_laid_out_alike(dscheckpoint.load("ckpt", only="1x1"), {"1x1": state["1x1"]})
    placeless = dscheckpoint.load("ckpt", map_location="meta")
    assert [v.stride() for v in placeless.values()] == [v.stride() for v in state.values()]


def test_pairs_of_four_bit_numbers_keep_their_strides():
    saved = dense_layouts()["pairs"]
    loaded = round_trip(saved)
    assert loaded.stride() == (1, 3)
    assert torch.equal(loaded.view(torch.uint8), saved.view(torch.uint8))


@pytest.mark.parametrize("dtype", ["uint8", "bfloat16", "float32", "float64", "complex128"])
def test_every_order_of_dimensions_comes_back_across_block_boundaries(dtype):
    state = {
        str(order): permuted((19, 37, 3, 2), order, getattr(torch, dtype))
        for order in itertools.permutations(range(4))
    }
    state["matrix"] = permuted((131, 203), (1, 0), getattr(torch, dtype))
    dscheckpoint.save(state, "ckpt", io=dscheckpoint.IoOptions(block_size="4K"))
    assert_laid_out_alike(dscheckpoint.load("ckpt"), state)
    plain = {name: torch.zeros(each.shape, dtype=each.dtype) for name, each in state.items()}
    assert_same(dscheckpoint.load("ckpt", into=plain), state)  # so the stored order is row-major


def test_only_other_layouts_than_row_major_are_recorded():
    dscheckpoint.save([torch.zeros(2, 3), torch.zeros(2, 3).T, np.zeros((2, 3), order="F")], "ckpt")
    assert manifest("ckpt")["state"]["python"] == [
        {"tensor": "0"},
        {"tensor": "1", "strides": [1, 3]},
        {"array": "2", "strides": [1, 2]},
    ]


def test_a_view_with_gaps_or_repeats_comes_back_as_clone_lays_it_out():
    generator, state = random.Random(1), {}
    for index in range(200):
        shape = [generator.choice((1, 2, 3)) for _ in range(generator.randint(1, 4))]
        strides = [generator.choice((0, 1, 2, 3, 7, 20)) for _ in shape]
        state[index] = torch.randn(200).as_strided(shape, strides)
    for key, loaded in round_trip(state).items():
        assert torch.equal(loaded, state[key]) and loaded.stride() == state[key].clone().stride()


def test_a_slice_keeps_the_order_of_dimensions():
    saved = dense_layouts()["channels_last"]
    dscheckpoint.save({"w": saved}, "ckpt")
    loaded = dscheckpoint.load("ckpt", slices={"w": (slice(1, 4), slice(2, 4))})
    assert_laid_out_alike(loaded, {"w": saved[1:4, 2:4].clone()})


def test_tied_tensors_keep_their_own_strides():
    kernel, matrix = dense_layouts()["1x1"], torch.randn(3, 4).T
    state = {"a": kernel, "b": kernel.as_strided(kernel.shape, (5, 1, 1, 1))}
    state |= {"c": matrix, "d": matrix}
    loaded = round_trip(state)
    assert_laid_out_alike(loaded, state)
    assert loaded["a"].data_ptr() == loaded["b"].data_ptr() and loaded["c"] is loaded["d"]


def test_a_tensor_that_a_sealed_file_holds_keeps_its_strides():
    state = {"w": dense_layouts()["channels_last"]}
    dscheckpoint.save(state, "ckpt", sealed={"model.safetensors": state})
    assert_laid_out_alike(dscheckpoint.load("ckpt"), state)
    assert_same(dscheckpoint.load("ckpt/model.safetensors")["w"], state["w"])


def test_the_tensors_inside_a_subclass_keep_their_strides():
    from torch.testing._internal.two_tensor import TwoTensor

    dscheckpoint.register(TwoTensor)
    loaded = round_trip(TwoTensor(torch.randn(3, 4).T, torch.randn(3, 4).T))
    assert loaded.stride() == loaded.a.stride() == loaded.b.stride() == (1, 4)


@pytest.mark.parametrize("dtype", ["f4", ">i2", "U3", "M8[s]", "i2,f8"])
def test_numpy_arrays_keep_their_strides(dtype):
    base = np.arange(24).reshape(2, 3, 4).astype(dtype)
    dense = [base.transpose(order) for order in itertools.permutations(range(3))] + [base[:, None]]
    views = [base.T[::2], base.T[::-1]]
    loaded = round_trip([each.copy("K") for each in views] + dense + views)
    assert_same(loaded[2:], dense + views)
    expected = [each.strides for each in dense] + [each.copy("K").strides for each in views]
    assert [each.strides for each in loaded[2:]] == expected
    assert all(each.flags.writeable for each in loaded)


def test_another_framework_gets_the_same_layout():
    saved = dense_layouts()["channels_last"]
    dscheckpoint.save(saved, "ckpt")
    assert dscheckpoint.load("ckpt", framework="numpy").strides == saved.numpy().strides
    turned = permuted((2, 1, 3, 4), (0, 1, 3, 2), torch.bfloat16)
    tied = [turned, turned.as_strided(turned.shape, (12, 5, 1, 3))]
    dscheckpoint.save(tied, "tied")
    loaded = dscheckpoint.load("tied", framework="numpy")
    assert [each.strides for each in loaded] == [(24, 24, 2, 6), (24, 10, 2, 6)]
    assert [each.astype("f4").tolist() for each in loaded] == [turned.tolist()] * 2


@pytest.mark.parametrize(
    "strides",
    [[1, 1], [0, 1], [4, 1], [-3, 1], [1], [1, 2, 6], [1.0, 2], [True, 2], [2**63, 1], "12", None],
)
@pytest.mark.parametrize("tag", ["tensor", "array"])
def test_strides_that_are_no_dense_layout_are_damage(strides, tag):
    dscheckpoint.save(np.zeros((2, 3)), "ckpt")
    replace_state("ckpt", {"python": {tag: "value", "strides": strides}})
    with pytest.raises(dscheckpoint.DamagedError, match="strides"):
        dscheckpoint.load("ckpt")


def test_ranks_may_lay_out_one_replica_differently_and_each_gets_its_own_layout():
    values = torch.randn(6, 4, 2)
    own = [
        permuted(values.shape, order).copy_(values) for order in ((2, 1, 0), (0, 1, 2), (1, 0, 2))
    ]

    def work(group):
        mine = own[group.rank]
        rows = mine[2 * group.rank : 2 * group.rank + 2]
        pieces = Sharded(mine.shape, [((2 * group.rank, 0, 0), rows)])
        state = {"replica": mine, "own": PerRank(mine), "pieces": pieces}
        dscheckpoint.save(state, "ckpt", group=group)
        loaded = dscheckpoint.load("ckpt", group=group)
        assert torch.equal(loaded["replica"], values) and torch.equal(loaded["pieces"], values)
        return loaded["replica"].stride(), loaded["own"].value.stride(), loaded["pieces"].stride()

    assert in_group(work, 3) == [(each.stride(),) * 3 for each in own]
    alone = dscheckpoint.load("ckpt")
    assert alone["replica"].stride() == alone["pieces"].stride() == own[0].stride()
    assert [each.stride() for each in alone["own"].by_rank.values()] == [x.stride() for x in own]


def test_a_dtensor_that_is_loaded_whole_has_the_layout_of_its_shards():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    whole = dense_layouts()["channels_last"]

    def work(rank):
        spread = DTensor.from_local(whole.chunk(2)[rank], init_device_mesh("cpu", (2,)), [Shard(0)])
        dscheckpoint.save({"w": spread}, "ckpt", group=dscheckpoint.Group())

    results_of(work, 2)
    assert_laid_out_alike(dscheckpoint.load("ckpt"), {"w": whole})


@pytest.mark.parametrize("kernel", [1, 3])
def test_a_channels_last_model_with_a_fused_optimizer_resumes_bit_for_bit(kernel):
    def made():
        model = torch.nn.Conv2d(4, 6, kernel).to(memory_format=torch.channels_last)
        return model, torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)

    def train(model, optimizer):
        for batch in batches:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()

    batches, (model, optimizer), (resumed, its_optimizer) = (
        torch.randn(5, 2, 4, 5, 5),
        made(),
        made(),
    )
    train(model, optimizer)
    loaded = round_trip([model.state_dict(), optimizer.state_dict()])
    resumed.load_state_dict(loaded[0])
    its_optimizer.load_state_dict(loaded[1])
    train(model, optimizer)
    train(resumed, its_optimizer)
    assert_same(resumed.state_dict(), model.state_dict())
