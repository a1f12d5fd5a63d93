"""One of two processes with four devices each: python -m jax_arrays.job PORT RANK"""

import sys

import dscheckpoint  # before JAX, whose exit handler then comes before ours

sys.modules["torch"] = None  # any import of it fails


def main(port, rank):
    import jax
    import numpy as np
    import pytest

    from .support import matrix, on_mesh

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )

    def spread(seed, *sharding):
        values = matrix(seed)
        return jax.make_array_from_callback(
            values.shape, on_mesh(*sharding), lambda index: values[index], values.dtype
        )

    state = {
        "tiled": spread(0, (4, 2), "x", "y"),
        "repeated": spread(1, (2, 4), None, "y"),
        "replicated": spread(2, (8, 1)),
        "on the first": spread(3, (2, 1), "x"),
        "local": jax.numpy.asarray(matrix(4)),
    }
    group = dscheckpoint.Group(timeout=60)
    with pytest.raises(dscheckpoint.UsageError, match="in every process"):
        dscheckpoint.save(state, "alone")
    with pytest.raises(dscheckpoint.Error, match="differ"):
        dscheckpoint.save(jax.numpy.asarray(rank), "diverged", group=group)

    with dscheckpoint.Manager("run", group=group) as run:
        own = dscheckpoint.PerRank([jax.random.key(rank), "x" * (5 << 20)])  # a long message
        assert run.save(1, [state, own]).content_bytes == 5 * matrix().nbytes + 2 * 8
        _, (loaded, own) = run.restore_latest([state, None])
    assert own.value[0] == jax.random.key(rank)
    for name, array in state.items():
        assert loaded[name].sharding == array.sharding
        for one, other in zip(
            loaded[name].addressable_shards, array.addressable_shards, strict=True
        ):
            assert np.array_equal(one.data, other.data)
    crawl = dscheckpoint.IoOptions(block_size="4K", queue_depth=1, threads=1)
    dscheckpoint.save_async(state | {"bulk": np.zeros(1 << 20)}, "at-exit", group=group, io=crawl)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
