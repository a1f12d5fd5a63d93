"""What `only` chooses, and that its cost follows what it chooses."""

import sys
from collections import OrderedDict

import numpy as np
import pytest

import dscheckpoint
from dscheckpoint import Reader, UsageError, _native

from ..support import assert_same, replace_state, seeded_random

KEYS = ["a", "b", "ab", "a.b", "", ".", "a[b]", "[ab]", "*", "é", 0, 1, "1", (1, 2), None]
ABSENT = object()


def random_tree(generator, depth):
    if depth == 0 or generator.random() < 0.2:
        return generator.randrange(100)
    children = [random_tree(generator, depth - 1) for _ in range(generator.randrange(5))]
    kind = generator.choice([dict, dict, list, tuple])
    return (
        dict(zip(generator.sample(KEYS, 4), children, strict=False))
        if kind is dict
        else kind(children)
    )


def named_children(value, name):
    pairs = value.items() if type(value) is dict else enumerate(() if type(value) is int else value)
    return [(key, child, f"{name}.{key}" if name else str(key)) for key, child in pairs]


def names_of(value, name=""):
    return [
        x for _, child, own in named_children(value, name) for x in (own, *names_of(child, own))
    ]


def chosen_by(patterns, value, name=""):
    """The manual's rule, by trying each pattern on each name."""
    kept = {
        key: child
        if any(_native.matches(each, own) for each in patterns)
        else chosen_by(patterns, child, own)
        for key, child, own in named_children(value, name)
    }
    kept = {key: child for key, child in kept.items() if child is not ABSENT}
    if not kept or type(value) is dict:
        return kept or ABSENT
    return type(value)(kept.get(index) for index in range(len(value)))


def test_only_chooses_what_trying_each_pattern_on_each_name_would():
    generator = seeded_random()
    for _ in range(30):
        state = {key: random_tree(generator, 3) for key in generator.sample(KEYS, 6)}
        dscheckpoint.save(state, "ckpt", overwrite=True)
        reader, names = Reader("ckpt"), names_of(state)
        for _ in range(40):
            patterns = []
            for name in generator.sample(names, generator.randint(1, 3)):
                at = generator.randint(0, len(name))
                wildcard = generator.choice(["*", "?", "[ab1]", "[!a]", *[name[at : at + 1]] * 4])
                patterns.append(name[:at] + wildcard + name[at + 1 :])
            if all(any(_native.matches(each, name) for name in names) for each in patterns):
                assert_same(reader.load(only=patterns), chosen_by(patterns, state))
            else:
                with pytest.raises(UsageError, match="matches nothing"):
                    reader.load(only=patterns)


def test_a_pattern_does_not_match_inside_a_key():
    dscheckpoint.save({("a", "b"): 1, "c": 2}, "ckpt")
    with pytest.raises(UsageError, match="'0' matches nothing"):
        dscheckpoint.load("ckpt", only=["c", "0"])


def lines_run(function):
    """The work that it does in Python."""
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(earlier)
    return count


def saved_layers(count, spelling="h.{}.w"):
    layers = {spelling.format(i): np.full(1, i) for i in range(count)}
    state = {"model": layers, "by_id": dict(enumerate(layers.values())), "log": list(range(count))}
    dscheckpoint.save(state, "ckpt", overwrite=True)
    return state


@pytest.mark.parametrize("spelling", ["h.{}.w", "h[{}].w"])
def test_naming_every_tensor_costs_about_as_much_as_loading_all(spelling):
    state = saved_layers(1000, spelling)
    names = [f"model.{name}" for name in state["model"]]
    assert_same(dscheckpoint.load("ckpt", only=names), {"model": state["model"]})
    everything = lines_run(lambda: dscheckpoint.load("ckpt"))
    assert lines_run(lambda: dscheckpoint.load("ckpt", only=names)) < 2 * everything


CALLS = {
    "name": lambda reader, _: reader.load(only="model.h.7.w"),
    "glob": lambda reader, _: reader.load(only="model.h.7.*"),
    "set": lambda reader, _: reader.load(only="model.h.[78].w"),
    "number": lambda reader, _: reader.load(only=["by_id.7", "log.7"]),
    "into": lambda reader, state: reader.load(into=state, only="model.h.7.w"),
    "outline": lambda reader, _: reader.outline("model.h.7.w"),
    "read": lambda reader, _: reader.read({"model.h.7.w": np.full(1, 0)}),
}


@pytest.mark.parametrize("kind", CALLS)
def test_a_readers_call_for_one_tensor_does_the_same_work_among_any_number(kind, monkeypatch):
    def work(count):
        state = saved_layers(count)
        reader = Reader("ckpt")
        CALLS[kind](reader, state)
        with monkeypatch.context() as patch:
            for whole in ("state", "names"):
                patch.delattr(_native.Reader, whole)
            return lines_run(lambda: CALLS[kind](reader, state))

    assert work(2000) < 1.5 * work(10)


def test_the_results_of_one_reader_share_nothing():
    inner = OrderedDict(items=[[1], {"a": {2}}], empty=[])
    inner._metadata = {"version": [1]}
    dscheckpoint.save({"inner": inner}, "ckpt")
    reader = Reader("ckpt")
    for only in (None, "inner", ["inner.items", "inner.empty"]) * 2:
        loaded = reader.load(only=only)["inner"]
        assert_same(loaded, inner)
        for part in (loaded["items"][0], loaded["empty"], loaded._metadata["version"]):
            part.append("changed")
        loaded["items"][1].clear()


def test_into_is_checked_against_the_names_that_only_gives():
    dscheckpoint.save({"a": {"b": np.ones(1)}, "c": np.ones(1), "d": np.ones(1)}, "ckpt")
    for only, into, cause in [
        ("a.b", {"a.b": np.zeros(1)}, "into has 'a.b'"),
        ("c*", {"c": np.zeros(1), "cc": np.zeros(1)}, "into has 'cc'"),
        ("c", {"d": np.zeros(1)}, "into lacks the tensor 'c'"),
    ]:
        with pytest.raises(UsageError, match=cause):
            dscheckpoint.load("ckpt", into=into, only=only)


def test_a_checkpoint_with_no_tree_is_searched_by_its_tensors_names():
    dscheckpoint.save({"a": {"b": np.ones(1), "c": np.ones(2)}}, "ckpt")
    replace_state("ckpt", {})
    assert_same(Reader("ckpt").load(only="a.c", framework="numpy"), {"a.c": np.ones(2)})
