"""Values, shardings and templates."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dscheckpoint
from dscheckpoint import UsageError

from .support import assert_same, matrix, on_mesh

DTYPES = ["bool", "int8", "uint16", "int32", "float16", "bfloat16", "float32", "complex64"]
DTYPES += ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e8m0fnu"]
SHARDINGS = [((4, 1), "x"), ((2, 2), "x", "y"), ((2, 2), None, "x"), ((2, 1), None), ((1, 1), "x")]


def every_kind():
    noise = np.random.default_rng(0).bytes(4096)
    state = {name: jnp.asarray(np.frombuffer(noise, jnp.dtype(name))) for name in DTYPES[1:]}
    keys = {name: jax.random.key(7, impl=name) for name in ("threefry2x32", "rbg", "unsafe_rbg")}
    return state | {
        "bool": jnp.array([True, False]),
        "keys": [keys, jax.random.split(jax.random.key(1), 3), jax.random.PRNGKey(2)],
        "weak": (jnp.asarray(3), jnp.full((2, 2), 0.5)),
        "empty": jnp.zeros((0, 3)),
    }


@pytest.mark.parametrize("save", [dscheckpoint.save, dscheckpoint.save_async])
def test_values_come_back_with_or_without_a_template(save):
    state = every_kind()
    save(state, "ckpt")
    for into in (None, state, jax.eval_shape(lambda: state)):
        assert_same(dscheckpoint.load("ckpt", into), state)


@pytest.mark.parametrize("saved_as", SHARDINGS)
def test_shards_are_written_once_and_load_on_any_mesh(saved_as):
    state = {"w": jnp.asarray(matrix()), "keys": jax.random.split(jax.random.key(0), (4, 2))}
    result = dscheckpoint.save(jax.device_put(state, on_mesh(*saved_as)), "ckpt")
    assert result.content_bytes == matrix().nbytes + 4 * 2 * 8
    for sharding in (on_mesh(*each) for each in SHARDINGS):
        into = {
            k: jax.ShapeDtypeStruct(v.shape, v.dtype, sharding=sharding) for k, v in state.items()
        }
        loaded = dscheckpoint.load("ckpt", into)
        assert_same(loaded, state)
        assert all(each.sharding.is_equivalent_to(sharding, 2) for each in loaded.values())


def test_a_template_keeps_its_values_and_gives_its_place():
    dscheckpoint.save([jnp.asarray(matrix())] * 3, "ckpt")
    zeros, in_host = jnp.zeros((64, 48)), on_mesh((4, 1), "x").with_memory_kind("pinned_host")
    into = [zeros, jax.device_put(zeros, jax.devices()[2]), jax.device_put(zeros, in_host)]
    free, bound, offloaded = dscheckpoint.load("ckpt", into)
    assert not free.committed and bound.devices() == {jax.devices()[2]}
    assert offloaded.sharding == in_host and not zeros.any()
    first, second, _ = dscheckpoint.load("ckpt")
    assert first is second


def test_the_shardings_of_eval_shape_take_the_current_mesh():
    dscheckpoint.save(matrix(), "ckpt")
    with jax.set_mesh(jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Explicit,))):
        into = jax.eval_shape(lambda: jnp.zeros((64, 48), out_sharding=jax.P("x")))
        loaded = dscheckpoint.load("ckpt", into)
    assert loaded.addressable_data(3).shape == (16, 48) and (np.asarray(loaded) == matrix()).all()


@pytest.mark.parametrize("limit", [None, "64K"])
def test_a_background_save_is_safe_against_donation(limit):
    dscheckpoint.set_staging_limit(limit)
    step = jax.jit(lambda values: values + 1, donate_argnums=0)
    values = step(jax.device_put(np.zeros(1 << 20, np.float32), on_mesh((4, 1), "x")))
    for number in range(3):
        pending = dscheckpoint.save_async(values, str(number))
        before, values = values, step(values)
        assert before.is_deleted()  # the save does not hold the buffer back
    pending.wait()
    assert all((dscheckpoint.load(str(number)) == number + 1).all() for number in range(3))
    with pytest.raises(UsageError, match="donated"):
        dscheckpoint.save({"w": before}, "late")


def test_what_cannot_be_saved_or_matched_is_refused_by_name():
    with pytest.raises(UsageError, match=r"\['w'\].*int4"):
        dscheckpoint.save({"w": jnp.zeros(2, jnp.int4)}, "ckpt")
    with pytest.raises(UsageError, match="traced"):
        jax.jit(lambda values: dscheckpoint.save(values, "ckpt"))(1)
    dscheckpoint.save({"w": jnp.ones(4), "key": jax.random.key(0, impl="rbg"), "n": 300}, "ckpt")
    for name, into, words in [
        ("w", jnp.ones(5), "its target is F32 .5"),
        ("w", jnp.ones(4, jnp.bfloat16), "cast=True"),
        ("w", jax.ShapeDtypeStruct((4,), np.float64), "jax_enable_x64"),
        ("key", jax.random.key(0, impl="unsafe_rbg"), "its target is a key<urbg>"),
        ("n", jnp.int8(0), "cannot hold"),
        ("n", jnp.ones(2), "has none to fill it with"),
    ]:
        with pytest.raises(UsageError, match=words):
            dscheckpoint.load("ckpt", {name: into}, only=name)
    with pytest.raises(UsageError, match="in place"):
        dscheckpoint.Reader("ckpt").read({"w": jnp.ones(4)})


def test_casts_and_slices_apply_to_templates():
    dscheckpoint.save({"w": matrix()}, "ckpt")
    into = {"w": jax.ShapeDtypeStruct((64, 48), jnp.bfloat16, sharding=on_mesh((2, 2), "x", "y"))}
    assert_same(
        dscheckpoint.load("ckpt", into, cast=True)["w"], jnp.asarray(matrix(), jnp.bfloat16)
    )
    part = dscheckpoint.load("ckpt", {"w": jnp.zeros((2, 48))}, slices={"w": slice(3, 5)})
    assert_same(part["w"], jnp.asarray(matrix()[3:5]))


def test_64_bit_values_are_never_narrowed():
    with jax.enable_x64():
        dscheckpoint.save(wide := jnp.array([2**40 + 1]), "ckpt")
        assert_same(dscheckpoint.load("ckpt"), wide)
    with pytest.warns(dscheckpoint.CheckpointWarning, match="jax_enable_x64"):
        assert dscheckpoint.load("ckpt").tolist() == [2**40 + 1]


def test_torch_loads_what_jax_saved_and_the_reverse():
    import torch

    values = jax.device_put(jnp.asarray(matrix(), jnp.bfloat16), on_mesh((2, 2), "x", "y"))
    expected = torch.from_numpy(matrix()).bfloat16()
    dscheckpoint.save({"w": values}, "from-jax")
    assert torch.equal(dscheckpoint.load("from-jax", framework="torch")["w"], expected)
    assert torch.equal(
        dscheckpoint.load("from-jax", {"w": torch.zeros_like(expected)})["w"], expected
    )
    dscheckpoint.save({"w": torch.nn.Parameter(expected)}, "from-torch")
    torch.save({"w": expected}, "model.pt")
    for path in ("from-torch", "model.pt"):
        assert_same(dscheckpoint.load(path, framework="jax"), {"w": values})
        assert dscheckpoint.load(path, {"w": values})["w"].sharding == values.sharding


def test_a_process_without_jax_gets_numpy_arrays():
    dscheckpoint.save(jnp.arange(3), "ckpt")
    script = "import sys, dscheckpoint; sys.modules['jax'] = None\n"
    script += "print(repr(dscheckpoint.load('ckpt')))"
    assert subprocess.check_output([sys.executable, "-c", script]).startswith(b"array([0, 1, 2]")
