"""Trains a small Flax model, and resumes where the last run stopped.

    python train_flax.py RUN_FOLDER [STEPS]

Kill it at any moment and start it again: it ends with the same weights, bit for bit.
"""

import functools
import hashlib
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training import train_state

import dscheckpoint


class Model(nn.Module):
    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        hidden = nn.relu(nn.Dense(512)(inputs))
        return nn.Dense(1)(nn.Dropout(0.1, deterministic=False)(hidden))


class State(train_state.TrainState):
    key: jax.Array


def first_state() -> State:
    model, key = Model(), jax.random.key(0)
    params = model.init({"params": key, "dropout": key}, jnp.ones((1, 64)))
    return State.create(apply_fn=model.apply, params=params, tx=optax.adamw(1e-3), key=key)


@functools.partial(jax.jit, donate_argnums=0)
def train_step(state: State) -> State:
    key, data_key, dropout_key = jax.random.split(state.key, 3)
    inputs = jax.random.normal(data_key, (32, 64))

    def loss(params: optax.Params) -> jax.Array:
        outputs = state.apply_fn(params, inputs, rngs={"dropout": dropout_key})
        return jnp.mean((outputs - jnp.sin(inputs[:, :1])) ** 2)

    return state.apply_gradients(grads=jax.grad(loss)(state.params), key=key)


def main(folder: str, steps: str = "200") -> None:
    state = first_state()
    with dscheckpoint.Manager(folder, keep_last=2, every_steps=10) as run:
        start, state = run.restore_latest(into=state) or (0, state)
        print(f"starting after step {start}", flush=True)
        for step in range(start + 1, int(steps) + 1):
            state = train_step(state)
            run.maybe_save(step, state)
    weights = b"".join(leaf.tobytes() for leaf in jax.tree.leaves(state.params))
    print(hashlib.sha256(weights).hexdigest())


if __name__ == "__main__":
    main(*sys.argv[1:])
