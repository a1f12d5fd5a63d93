"""A state over a limit is refused before it is encoded."""

import dataclasses
import json
from collections import OrderedDict, deque

import numpy as np
import pytest
import torch

import dscheckpoint
from dscheckpoint import Sharded, UsageError
from dscheckpoint._state import encode as _encode
from dscheckpoint._state import limits as _limits

from ..support import assert_same, manifest, names_in, round_trip, run_script
from .test_state import VALUES


@dscheckpoint.register
@dataclasses.dataclass
class Fork:
    left: object
    right: object


def doubled(leaf, times, join=lambda one, other: [one, other]):
    for _ in range(times):
        leaf = join(leaf, leaf)
    return leaf


JSON_VALUES, MANIFEST_BYTES = "limit of 67108864", "limit of 536870912"
TOO_LARGE = {
    "list": (lambda: [0] * 68_000_000, JSON_VALUES),
    "string": (lambda: "a" * (600 << 20), MANIFEST_BYTES),
    "escapes": (lambda: ["é" * 1000] * 23_000, JSON_VALUES),
    "key": (lambda: {"k" * (130 << 20): 1}, JSON_VALUES),
    "integers": (lambda: [1 << 4_000_000] * 200, JSON_VALUES),
    "bytes": (lambda: deque([bytes(16_000)] * 7000), JSON_VALUES),
    "set": (lambda: [{bytes(100_000), 1}] * 2000, JSON_VALUES),
    "shared lists": (lambda: doubled("a" * 50, 60), JSON_VALUES),
    "shared objects": (lambda: doubled(0.5, 30, Fork), JSON_VALUES),
    "shared mappings": (lambda: doubled(0, 60, lambda a, b: OrderedDict(a=a, b=b)), JSON_VALUES),
    "scalars": (lambda: [np.complex128(1)] * 3_000_000, JSON_VALUES),
    "tensors": (lambda: [torch.ones(1)] * 2_000_001, "tensor count is 2000001.*limit of 2000000"),
    "name": (lambda: {"n" * 70_000: [np.ones(1)]}, "name is 70008.*limit of 65536"),
}


@pytest.mark.parametrize("kind", TOO_LARGE)
def test_a_state_over_a_limit_is_refused_before_any_value_is_encoded(kind, monkeypatch):
    make, limit = TOO_LARGE[kind]
    monkeypatch.setattr(_encode.Encoded, "_value", lambda *_: pytest.fail("it began to encode"))
    with pytest.raises(UsageError, match=rf"cannot save state\['extra'\].*{limit}") as caught:
        dscheckpoint.save({"extra": make()}, "ckpt")
    assert len(str(caught.value)) < 1000 and names_in(".") == []


def test_large_metadata_is_refused_without_a_copy_of_it():
    result = run_script("""
        import resource
        text = "a" * (600 << 20)
        with open("/proc/self/statm") as sizes:
            cap = int(sizes.read().split()[0]) * resource.getpagesize() + (300 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        dscheckpoint.save(0, "ckpt", metadata={"notes": text})
    """)
    assert "UsageError: the size of the metadata" in result.stderr, result.stderr


@pytest.mark.parametrize("name", VALUES)
def test_the_measure_of_a_value_never_exceeds_its_json(name):
    meter = _limits.Meter({})
    meter.add(VALUES[name], 0, [])
    result = dscheckpoint.save(VALUES[name], "ckpt")
    written = json.dumps(manifest("ckpt")["state"]["python"], separators=(",", ":"))
    assert 0 < meter.totals[0] <= len(written) and meter.totals[1] == result.tensor_count


def test_the_longest_name_and_keys_that_python_will_not_print_are_saved():
    state = {"n" * 65_536: torch.ones(1), "k" * 70_000: [[1]], 10**5000: [torch.ones(2)]}
    assert_same(round_trip(state), state)


@pytest.mark.slow
def test_a_string_just_under_the_limit_is_saved():
    text = "a" * ((128 << 20) - 1000)
    assert len(round_trip(text)) == len(text)


def test_encode_is_called_once_for_each_object():
    calls = []
    counted = dscheckpoint.register(type("Counted", (), {}), encode=calls.append, decode=str)
    dscheckpoint.save([counted(), counted()], "ckpt")
    assert len(calls) == 2


SIDE = 2**20
REPEATING = {
    "expand": lambda: torch.zeros(1).expand(SIDE, SIDE),
    "conjugate": lambda: torch.zeros(1, dtype=torch.complex64).expand(SIDE, SIDE).conj(),
    "as_strided": lambda: torch.zeros(2 * SIDE).as_strided((SIDE, SIDE), (1, 1)),
    "broadcast_to": lambda: np.broadcast_to(np.zeros(1), (SIDE, SIDE)),
    "big-endian": lambda: np.broadcast_to(np.zeros(1, ">f4"), (SIDE, SIDE)),
    "windows": lambda: np.lib.stride_tricks.sliding_window_view(np.zeros(2 * SIDE), SIDE)[::-1],
    "piece": lambda: Sharded([2**40], [([0], torch.zeros(1).expand(2**40))]),
    "many": lambda: [torch.zeros(1).expand(2**30) for _ in range(5)],
}


@pytest.mark.parametrize("kind", REPEATING)
def test_views_that_repeat_their_memory_too_often_are_refused(kind):
    # Encoded writes nothing, so a missing check cannot fill the disk.
    with pytest.raises(UsageError, match=r"state\['mask'\].*views repeat.*limit of 1[67]\."):
        _encode.Encoded({"mask": REPEATING[kind]()}, None)


def test_a_view_that_is_stored_once_counts_once():
    mask = torch.zeros(1).expand(2**30)
    assert len(_encode.Encoded([mask] * 5, None).torch_tensors) == 1
