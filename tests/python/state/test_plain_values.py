"""Long runs of plain values are saved and loaded by the native module."""

import collections
import json
import math
import random
import signal
import struct
import sys
from pathlib import Path

import numpy as np
import pytest

import dscheckpoint
from dscheckpoint import DamagedError

from ..support import round_trip, write_manifest


def stored_tree():
    last_line = Path("ckpt/manifest.json").read_text().splitlines()[-1]
    return last_line.removeprefix('"state":{"python":').removesuffix("}}")


def store_tree(text):
    dscheckpoint.save(0, "ckpt")
    body = Path("ckpt/manifest.json").read_bytes().partition(b",")[2]
    write_manifest("ckpt", body.replace(b'{"python":0}', b'{"python":%s}' % text))


def test_numbers_and_strings_are_spelled_as_pythons_json_module_spells_them():
    chance = random.Random(1)
    values = [*filter(math.isfinite, struct.unpack("2000d", chance.randbytes(16_000)))]
    values += [digits * 10.0**power for digits in (1, -1.25, 1 / 3) for power in range(-8, 24)]
    values += [0.0, -0.0, 5e-324, 2**53, -(2**53), 0, True, False, None]
    values += [f"a{chr(code)}b" for code in (*range(300), 0x2028, 0xFFFF, 0x10000, 0x10FFFF)]
    assert repr(round_trip(values)) == repr(values)
    assert stored_tree() == json.dumps(values, separators=(",", ":"))


def test_numbers_that_json_would_change_are_stored_in_hexadecimal():
    sizes = (2**53 + 1, 2**63 - 1, 2**63, 2**64 - 1, 2**64, 2**200)
    integers = [sign * size for size in sizes for sign in (1, -1)]
    values = [*integers, math.inf, -math.inf]
    assert round_trip(values) == values
    assert json.loads(stored_tree()) == [
        *({"int": hex(each)} for each in integers),
        {"float": "7ff0000000000000"},
        {"float": "fff0000000000000"},
    ]


SHAPES = {
    "list": lambda n: list(range(n)),
    "mixed tuple": lambda n: (-(2**70), math.inf, None, "é\n", b"x", True) * n,
    "records": lambda n: [{"step": i, "at": [(i, 0.5)], 1: {"int": "0x1"}} for i in range(n)],
    "counter": lambda n: collections.Counter(range(n)),
    "deque": lambda n: collections.deque(range(n)),
    "set": lambda n: {(i, str(i)) for i in range(n)},
    "around a tensor": lambda n: [*range(n), np.ones(1), *([i] for i in range(n))],
    "shared": lambda n: [list(range(n))] * 2,
}


def python_calls(work):
    calls = []
    sys.setprofile(lambda _frame, event, _argument: event == "call" and calls.append(event))
    try:
        work()
    finally:
        sys.setprofile(None)
    return len(calls)


@pytest.mark.parametrize("shape", SHAPES)
def test_no_python_function_is_called_for_each_plain_value(shape):
    state = {"values": SHAPES[shape](5000), "weights": np.ones(1)}
    assert round_trip(state) == state
    assert python_calls(lambda: dscheckpoint.save(state, "other")) < 2000
    for options in ({}, {"only": "values"}, {"into": state}):
        assert python_calls(lambda o=options: dscheckpoint.load("ckpt", **o)) < 2000, list(options)


def test_each_load_from_one_reader_gets_values_of_its_own():
    dscheckpoint.save({"log": [{"losses": [1]}]}, "ckpt")
    reader = dscheckpoint.Reader("ckpt")
    reader.load()["log"][0]["losses"].append(2)
    reader.load(only="log.0.losses")["log"][0]["losses"].append(3)
    assert reader.load() == {"log": [{"losses": [1]}]}


def test_a_pattern_inside_a_chosen_value_still_has_to_match():
    dscheckpoint.save({"log": [[1]]}, "ckpt")
    assert dscheckpoint.load("ckpt", only=["log", "log.0.0"]) == {"log": [[1]]}
    with pytest.raises(dscheckpoint.UsageError, match="'log.0.1' matches nothing"):
        dscheckpoint.load("ckpt", only=["log", "log.0.1"])


def test_any_spelling_of_valid_json_is_read():
    text = rb' [ 1E2 , -0, 1e-999, 18446744073709551616,"\/\ud83d\ude00\u00E9", [ ] ,-1.5e+3] '
    store_tree(text)
    assert repr(dscheckpoint.load("ckpt")) == repr(json.loads(text))


@pytest.mark.parametrize(
    "text",
    [
        *(b"01", b"-", b"1.", b"1e", b".5", b"1e999", b"tru", b"[1,]", b"[1 2]", b'{"a"}', b"[1}"),
        *(rb'"\x"', rb'"\u12"', rb'"\ud800"', rb'"\udc00\udc00"', b'"\t"', b'"\xff"', b'"a'),
    ],
)
def test_invalid_json_under_a_good_checksum_is_damage(text):
    store_tree(text)
    with pytest.raises(DamagedError, match="invalid JSON near byte"):
        dscheckpoint.load("ckpt")


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer of processor time")
def test_a_signal_ends_the_walk_over_a_long_state():
    # Without the signal, the walk would end at the limit on size, with a UsageError.
    state = [[0] * 10_000] * 10_000
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)
            dscheckpoint.save(state, "ckpt")
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    assert caught.value.__context__ is None and not Path("ckpt").exists()
