"""Holds the Python and C++ writers and readers of the state tree to fixtures/state-trees.json.

fixtures/README.md describes the members of a case.
"""

import json
import struct
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from io import BytesIO
from math import inf, nan
from pathlib import Path
from random import Random

import ml_dtypes
import numpy as np
import pytest
import torch

import dscheckpoint
from cli.program import USAGE
from python.support import ROOT, assert_same, manifest

CASES = json.loads((ROOT / "tests/fixtures/state-trees.json").read_text())
ANY = "<any>"


def having(value, **attributes):
    vars(value).update(attributes)
    return value


CLASSES = BytesIO, Counter, Namespace, OrderedDict, Path, Random, defaultdict, deque
NAMES = {cls.__name__: cls for cls in (*CLASSES, torch.nn.Parameter)} | {
    "having": having,
    "inf": inf,
    "ml_dtypes": ml_dtypes,
    "nan": nan,
    "np": np,
    "struct": struct,
    "t": lambda number: torch.tensor([float(number)]),
    "torch": torch,
}

# The file that each route through the program starts with, and how it is written.
SOURCES = {
    "pt2": ("state.pt", lambda value, path: torch.save(value, path, pickle_protocol=2)),
    "pt5": ("state.pt", lambda value, path: torch.save(value, path, pickle_protocol=5)),
    "npy": ("state.npy", lambda value, path: np.save(path, value)),
    "npz": ("state.npz", lambda value, path: np.savez(path, **value)),
}


def evaluated(expression, **more_names):
    return eval(expression, NAMES | more_names)


def expectation(case, writer):
    return case | next((each for each in case.get("differs", []) if writer in each["writers"]), {})


def with_each_writer(cases):
    return pytest.mark.parametrize(
        ("case", "writer"),
        [
            pytest.param(case, writer, id=f"{case['name']}-{writer}")
            for case in cases
            for writer in ("python", "pt2", "pt5", case.get("also_from"))
            if writer
        ],
    )


def write_source(case, writer):
    path, write = SOURCES[writer]
    write(evaluated(case["value"]), path)
    return path


def save(cli, case, writer):
    if writer == "python":
        dscheckpoint.save(evaluated(case["value"]), "ckpt")
    else:
        cli.ok("save", write_source(case, writer), "ckpt")


def masked(node, expected):
    """`node`, with ANY wherever `expected` has it."""
    if expected == ANY:
        return ANY
    if type(node) is type(expected) is list and len(node) == len(expected):
        return list(map(masked, node, expected))
    if type(node) is type(expected) is dict:
        return {key: masked(member, expected.get(key)) for key, member in node.items()}
    return node


def assert_holds(expected):
    written = manifest("ckpt")
    state = {"python": expected["tree"]}
    written["state"].pop("shared", None)  # its keys are each writer's own digests
    # As text, because == overlooks the order of members, and takes -0.0 for 0.0 and 1.0 for 1.
    assert json.dumps(masked(written["state"], state)) == json.dumps(state)
    tensors = written["tensors"]
    assert {
        tensor["name"]: f"alias of {tensors[tensor['alias_of']]['name']}"
        if "alias_of" in tensor
        else f"{tensor['dtype']}{tensor['shape']}"
        for tensor in tensors
    } == expected.get("tensors", {})


def comparable(value):
    """Spells out what assert_same() would overlook in a root, or compare by identity."""
    if isinstance(value, torch.Tensor | OrderedDict):
        return value, vars(value)
    getters = {
        BytesIO: BytesIO.getvalue,
        Random: Random.getstate,
        np.random.Generator: lambda generator: generator.bit_generator.state,
        np.random.RandomState: np.random.RandomState.get_state,
        torch.Generator: torch.Generator.get_state,
    }
    return (type(value), getters[type(value)](value)) if type(value) in getters else value


@with_each_writer(CASES)
def test_a_value_is_written_as_the_fixture_says_and_loads_again(cli, case, writer):
    expected = expectation(case, writer)
    if "refused" in expected:
        error = cli.fails(USAGE, "save", write_source(case, writer), "ckpt")
        assert expected["refused"] in error["message"]
        return
    save(cli, case, writer)
    assert_holds(expected)
    loaded, value = dscheckpoint.load("ckpt"), evaluated(expected["value"])
    assert_same(comparable(loaded), comparable(value))
    assert evaluated(expected.get("also", "True"), loaded=loaded, value=value)


@with_each_writer([case for case in CASES if case.get("also_from") == "npz"])
def test_the_program_exports_each_array_with_the_dtype_in_the_tree(cli, case, writer):
    save(cli, case, writer)
    cli.ok("load", "ckpt", "out.npz")
    names = [node["array"] for node in case["tree"]["dict"][1::2]]
    arrays = evaluated(case["value"]).values()
    with np.load("out.npz") as exported:
        assert sorted(exported) == sorted(names)
        for name, array in zip(names, arrays, strict=True):
            is_number = array.dtype.kind in "iufc"  # those are exported little-endian
            assert_same(
                exported[name], array.astype(array.dtype.newbyteorder("<")) if is_number else array
            )
