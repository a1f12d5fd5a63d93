"""Flax's and Optax's containers."""

import subprocess
import sys
import time
from pathlib import Path

import flax
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import dscheckpoint

from .support import assert_same, matrix

pytestmark = pytest.mark.filterwarnings("error::dscheckpoint.CheckpointWarning")
EXAMPLE = Path(__file__).parents[2] / "examples/python/train_flax.py"
OPTIMIZERS = {
    "adamw": optax.chain(optax.clip_by_global_norm(1), optax.adamw(optax.linear_schedule(1, 0, 9))),
    "injected": optax.inject_hyperparams(optax.adam)(learning_rate=0.1),
    "masked": optax.masked(optax.adafactor(0.1), lambda p: jax.tree.map(lambda x: x.ndim > 1, p)),
    "accumulating": optax.MultiSteps(optax.sgd(0.1, momentum=0.9), 2),
}


def train_state(optimizer="adamw"):
    params = flax.core.freeze({"dense": {"kernel": jnp.asarray(matrix()), "bias": jnp.ones(48)}})
    return TrainState.create(apply_fn=print, params=params, tx=OPTIMIZERS[optimizer])


def stepped(state):
    return jax.jit(lambda state: state.apply_gradients(grads=state.params))(state)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_train_state_comes_back_as_its_template(optimizer):
    first = train_state(optimizer)
    dscheckpoint.save(state := stepped(first), "ckpt")
    for into in (first, jax.eval_shape(lambda: first)):
        assert_same(dscheckpoint.load("ckpt", into), state)
    dscheckpoint.save(first, "first")
    assert dscheckpoint.load("first", state).step == 0


def test_parts_load_by_their_names():
    first = train_state()
    dscheckpoint.save(state := stepped(first), "ckpt")
    assert_same(dscheckpoint.load("ckpt", only="params")["params"], state.params.unfreeze())
    assert_same(dscheckpoint.load("ckpt", first, only="params"), first.replace(params=state.params))
    into = {"model": first.params, "opt_state": first.opt_state, "new": jnp.zeros(1)}
    with pytest.warns(dscheckpoint.CheckpointWarning, match="lacks 'new'"):
        result = dscheckpoint.load("ckpt", into, rename={"params.": "model."}, strict=False)
    assert_same(result.state, into | {"model": state.params, "opt_state": state.opt_state})


def test_a_template_of_another_form_is_refused():
    dscheckpoint.save(train_state(), "ckpt")
    with pytest.raises(dscheckpoint.UsageError, match="opt_state"):
        dscheckpoint.load("ckpt", train_state("injected"))
    with pytest.raises(dscheckpoint.UsageError, match="into lacks 'dense'"):
        dscheckpoint.load("ckpt", train_state().replace(params=flax.core.freeze({})))


def nnx_training(seed):
    rngs = nnx.Rngs(seed)
    layers = nnx.Linear(4, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    model = nnx.Sequential(*layers)
    return model, nnx.Optimizer(model, OPTIMIZERS["adamw"], wrt=nnx.Param)


def nnx_step(model, optimizer):
    inputs = jnp.asarray(matrix(shape=(5, 4)))
    optimizer.update(model, nnx.grad(lambda model: (model(inputs) ** 3).sum())(model))


@pytest.mark.parametrize("as_state", [True, False])
def test_an_nnx_model_and_its_optimizer_go_on_alike(as_state):
    saved, resumed = nnx_training(0), nnx_training(1)
    nnx_step(*saved)
    with dscheckpoint.Manager("run") as run:
        run.save_async(1, nnx.state(saved) if as_state else saved)
        if as_state:
            abstract = nnx.state(nnx.eval_shape(lambda: nnx_training(1)))
            nnx.update(resumed, run.restore_latest(abstract)[1])
        else:
            resumed = run.restore_latest(resumed)[1]
    for each in (saved, resumed):
        nnx_step(*each)
    assert_same(nnx.state(resumed), nnx.state(saved))


def test_the_example_that_is_killed_and_resumed_ends_with_the_same_weights():
    def start(folder):
        return subprocess.Popen([sys.executable, EXAMPLE, folder, "1000"], stdout=subprocess.PIPE)

    whole = start("whole").communicate()[0].split()
    killed = start("killed")
    while not Path("killed/step-00000040").exists():
        assert killed.poll() is None
        time.sleep(0.001)
    killed.kill()
    killed.communicate()
    resumed = start("killed").communicate()[0].split()
    assert 0 < int(resumed[-2]) < 1000 and resumed[-1] == whole[-1] and len(whole[-1]) == 64
