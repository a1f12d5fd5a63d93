"""The static fields of a dataclass that is registered as a pytree."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

import dscheckpoint


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Progress:
    weight: jax.Array
    epoch: int = dataclasses.field(metadata={"static": True})
    apply: Callable = dataclasses.field(metadata={"static": True})


def test_a_static_number_is_restored_and_a_static_function_comes_from_the_template(tmp_path):
    dscheckpoint.save(Progress(jnp.ones(2), 7, jnp.sin), tmp_path / "ckpt")
    template = Progress(jnp.zeros(2), 0, jnp.cos)
    loaded = dscheckpoint.load(tmp_path / "ckpt", into=template)
    assert (loaded.weight.tolist(), loaded.epoch, loaded.apply) == ([1, 1], 7, jnp.cos)
    assert template.epoch == 0
