"""Dtypes, shapes, layouts and sharing of torch tensors and NumPy arrays."""

import warnings

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch

import dscheckpoint
from dscheckpoint import UsageError

from ..support import MIB, assert_same, measured, names_in, noise, round_trip, run_script

TORCH_DTYPES = sorted({x for x in vars(torch).values() if isinstance(x, torch.dtype)}, key=str)
NUMPY_DTYPES = [*"?bBhHiIlLefdgFDG", "S3", "U2", "V5", "M8[ms]", "m8[D]", ">f4", ">c8", ">M8[s]"]
NUMPY_DTYPES += [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu]
NUMPY_DTYPES += [[("a", ">i2"), ("b", "f4", (2,))]]

# What the manual promises.
SUPPORTED = """
bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 bfloat16 float16 float32 float64
complex32 complex64 complex128 float4_e2m1fn_x2
float8_e5m2 float8_e5m2fnuz float8_e4m3fn float8_e4m3fnuz float8_e8m0fnu
"""


def saved_and_loaded(state, background):
    if not background:
        return round_trip(state)
    dscheckpoint.save_async(state, "ckpt").wait()
    return dscheckpoint.load("ckpt")


@pytest.mark.parametrize("dtype", TORCH_DTYPES, ids=str)
def test_every_torch_dtype_is_bit_exact_or_refused_at_save(dtype):
    raw = torch.from_numpy(noise(64 * 256)).reshape(64, 256)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some of them are experimental
        if str(dtype).removeprefix("torch.") not in SUPPORTED.split():
            with pytest.raises(UsageError, match=str(dtype)):
                dscheckpoint.save(torch.empty(2, dtype=dtype), "ckpt")
            assert names_in(".") == []
            return
        tensor = (raw % 2 if dtype is torch.bool else raw).view(dtype)
        assert_same(round_trip([tensor, tensor[::2]]), [tensor, raw_rows(tensor)])


def raw_rows(tensor):
    return tensor.view(torch.uint8)[::2].contiguous().view(tensor.dtype)


@pytest.mark.parametrize("dtype", NUMPY_DTYPES, ids=str)
def test_every_plain_numpy_dtype_is_bit_exact(dtype):
    array = noise(24 * np.dtype(dtype).itemsize).view(dtype).reshape(4, 6)
    state = [array, array.T, array[:0], array[:1, :1].reshape(())]
    assert_same(round_trip(state), state)


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (0, 2, 3), (1,) * 12], ids=str)
@pytest.mark.parametrize("background", [False, True])
def test_scalar_and_empty_shapes_round_trip(shape, background):
    state = [torch.randn(shape), np.full(shape, 3), torch.ones(shape, dtype=torch.int8)]
    assert_same(saved_and_loaded(state, background), state)


@pytest.mark.parametrize("background", [False, True])
def test_views_of_one_tensor_each_come_back_equal_by_value(background):
    base = torch.randn(300, 300, dtype=torch.complex64)
    images = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    views = [base, base.T, base[1::2, 5::7], base[:1].expand(300, 300), base.conj(), base.mH]
    views += [base.imag, base.conj().imag, torch._neg_view(base), base[0].unfold(0, 4, 1), images]
    assert_same(saved_and_loaded(views, background), views)


@pytest.mark.parametrize("background", [False, True])
def test_numpy_layouts_come_back_equal_by_value(background):
    base = np.arange(90_000.0).reshape(300, 300)
    np.save("mapped.npy", base)
    views = [base, np.asfortranarray(base), base[::-1, ::-3], np.broadcast_to(base[0], (9, 300))]
    views += [base.astype(">f8").T, noise(801)[1:].view(np.int64)]
    loaded = saved_and_loaded([*views, np.load("mapped.npy", mmap_mode="r")], background)
    assert_same(loaded, [*views, base])
    assert all(each.flags.writeable for each in loaded)


def test_tied_tensors_are_stored_once_and_tied_again():
    embedding, head = torch.nn.Embedding(1024, 256), torch.nn.Linear(256, 1024, bias=False)
    head.weight = embedding.weight
    array = noise(MIB)
    state = [torch.nn.Sequential(embedding, head).state_dict(), array, array[:]]
    assert dscheckpoint.save(state, "ckpt").content_bytes == 2 * MIB
    weights, first, second = loaded = dscheckpoint.load("ckpt")
    assert_same(loaded, state)
    assert weights["0.weight"].data_ptr() == weights["1.weight"].data_ptr()
    assert np.shares_memory(first, second)


def test_equal_tensors_that_were_not_tied_do_not_become_tied():
    first, second = round_trip([torch.zeros(4), torch.zeros(4)])
    first += 1
    assert second.tolist() == [0] * 4


def test_a_small_view_of_a_large_tensor_stays_small(work):
    view = torch.empty(16 * MIB)[1000:1256].normal_()
    loaded = round_trip(view)
    assert_same(loaded, view)
    assert sum(path.stat().st_size for path in (work / "ckpt").iterdir()) < 20_000
    assert loaded.untyped_storage().nbytes() == 1024


def test_parameters_and_requires_grad_come_back():
    weight = torch.nn.Parameter(torch.randn(3))
    frozen = torch.nn.Parameter(torch.arange(3), requires_grad=False)
    state = [weight, weight, weight.detach(), weight * 2, frozen]
    loaded = round_trip(state)
    assert_same(loaded, state)
    assert loaded[0] is loaded[1]
    assert loaded[3].is_leaf


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[::2], torch.conj])
def test_a_tensor_whose_storage_was_freed_is_refused_as_source_and_as_target(view):
    whole = torch.ones(1000, dtype=torch.complex64)
    tensor = view(whole)
    dscheckpoint.save([tensor], "ckpt")
    whole.untyped_storage().resize_(8)
    with pytest.raises(UsageError, match="freed or shrunk"):
        dscheckpoint.save([tensor], "other")
    with pytest.raises(UsageError, match="freed or shrunk"):
        dscheckpoint.load("ckpt", into=[tensor])


def test_a_checkpoint_from_the_command_line_loads_as_a_flat_dictionary(cli):
    tensors = {"a.bias": torch.randn(5).bfloat16(), "a.weight": torch.randn(5, 5)}
    safetensors.torch.save_file(tensors, "in.safetensors")
    cli("save", "in.safetensors", "ckpt", "--meta", "run=a")
    assert_same(sorted(dscheckpoint.load("ckpt").items()), list(tensors.items()))
    assert dscheckpoint.metadata("ckpt")["run"] == "a"
    bias = dscheckpoint.load("ckpt", only="*.bias", framework="numpy")
    assert_same(bias, {"a.bias": tensors["a.bias"].float().numpy().astype(ml_dtypes.bfloat16)})


def test_numpy_states_never_import_torch_and_torch_states_load_without_it():
    dscheckpoint.save({"w": torch.arange(3)}, "torch.ckpt")
    result = run_script("""
        import pathlib, sys
        dscheckpoint.save_async([np.ones(2), np.int8(1), pathlib.Path()], "ckpt").wait()
        dscheckpoint.load("ckpt")
        print("torch" in sys.modules)
        sys.modules["torch"] = None  # as if it were not installed
        dscheckpoint.save(np.int8(1), "scalar")
        print(repr(dscheckpoint.load("torch.ckpt", framework="numpy")))
        dscheckpoint.load("torch.ckpt")
    """)
    assert result.stdout == "False\n{'w': array([0, 1, 2])}\n", result.stderr
    assert "UsageError: cannot load state['w']: it needs torch" in result.stderr


def test_a_blocking_save_and_a_load_into_make_no_second_copy():
    (growth,) = measured("""
        state = {"plain": np.ones(16 << 20), "transposed": np.ones((4096, 4096)).T}
        io = dscheckpoint.IoOptions(threads=2, queue_depth=8)
        before = memory("VmHWM")
        dscheckpoint.save(state, "ckpt", io=io)
        dscheckpoint.load("ckpt", into=state, io=io)
        print(memory("VmHWM") - before)
    """)
    assert growth < 64 * MIB  # half of either array
