"""JAX arrays, against Orbax."""

import numpy as np
import torch

import dscheckpoint

from . import data
from .measure import evict, ratios, remove, show, show_rates, sync, take_turns, timed


def against_orbax(folder, rounds):
    """bf16 weights on one CPU device. Orbax does not sync, so that is done for it."""
    import jax
    import orbax.checkpoint as ocp

    state = {
        name: jax.numpy.array(tensor.view(torch.int16).numpy().view(jax.numpy.bfloat16))
        for name, tensor in data.weights().items()
    }
    template = jax.tree.map(ocp.utils.to_shape_dtype_struct, state)
    size_bytes, checkpointer = data.size_of(state), ocp.StandardCheckpointer()

    def save_with_orbax(path):
        checkpointer.save(path, state)
        checkpointer.wait_until_finished()
        sync(path)

    def contender(save, load):
        def run():
            path = folder / "ckpt"
            saving, _ = timed(lambda: save(path))
            evict(path)
            loading, found = timed(lambda: jax.block_until_ready(load(path, template)), size_bytes)
            for name in list(state)[::50]:
                np.testing.assert_array_equal(
                    *(np.asarray(each[name]).view("u2") for each in (found, state))
                )
            remove(path)
            return {"save": saving, "load": loading}

        return run

    contenders = {
        "dscheckpoint": contender(lambda path: dscheckpoint.save(state, path), dscheckpoint.load),
        "Orbax": contender(save_with_orbax, checkpointer.restore),
    }
    times = take_turns(contenders, rounds)
    show_rates("JAX arrays", times, size_bytes)
    for measure in ("save", "load"):
        show(
            f"{measure} / Orbax", ratios(times, ("dscheckpoint", measure), ("Orbax", measure)), 1.3
        )


SUITES = {"jax": against_orbax}
