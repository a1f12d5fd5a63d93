import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def described(leaf):
    if not isinstance(leaf, jax.Array):
        return type(leaf), leaf
    is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    data = jax.random.key_data(leaf) if is_key else leaf
    return leaf.dtype, leaf.shape, data.weak_type, np.asarray(data).tobytes()


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        same = described(one) == described(other)
        assert same, f"{one!r} is not {other!r}"


def on_mesh(shape, *spec):
    devices = np.array(jax.devices()[: np.prod(shape)]).reshape(shape)
    return NamedSharding(Mesh(devices, ("x", "y")), PartitionSpec(*spec))


def matrix(seed=0, shape=(64, 48)):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)
