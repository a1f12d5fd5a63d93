"""What the values of a state share is shared again after a load, as with torch.save."""

import dataclasses
import enum
import random

import pytest
import torch

import dscheckpoint
from dscheckpoint import PerRank, UsageError

from ..ranks.test_ranks import in_group
from ..support import assert_same, manifest, replace_state, round_trip


def flat_with_views():
    flat = torch.randn(4, 6).T
    moment = flat.T[1:3]
    moment.label = "moment"
    return {
        "moment": moment,
        "flat": flat,
        "column": flat[2],
        "turned": flat.T,
        "repeated": flat[:, :1].expand(6, 3),
        "bits": flat.T[3].view(torch.int16),
        "again": moment,
    }


def assert_views_follow(loaded, state):
    assert [each.stride() for each in loaded.values()] == [each.stride() for each in state.values()]
    for each in (loaded, state):
        each["flat"].mul_(3)
    assert all(torch.equal(loaded[name], state[name]) for name in state)


def test_a_view_of_another_tensor_in_the_state_comes_back_as_its_view():
    state = flat_with_views()
    loaded = round_trip(state)
    assert loaded["again"] is loaded["moment"] and loaded["moment"].label == "moment"
    assert_views_follow(loaded, state)


def test_a_view_is_loaded_by_itself_when_its_base_is_not_made():
    state = flat_with_views()
    dscheckpoint.save(state, "ckpt")
    column = dscheckpoint.load("ckpt", only="column")["column"]
    assert torch.equal(column, state["column"]) and column.untyped_storage().nbytes() == 16
    assert dscheckpoint.load("ckpt", map_location="meta")["column"].is_meta
    for options in ({"slices": {"flat": slice(1), "turned": slice(1)}}, {"framework": "numpy"}):
        loaded = dscheckpoint.load("ckpt", **options)
        assert loaded["column"].tolist() == state["column"].tolist()


@pytest.mark.parametrize(
    "change", [{"offset": 12}, {"offset": -4}, {"offset": 2}, {"strides": [4]}, {"of": "nothing"}]
)
def test_a_view_that_reaches_outside_its_base_is_damage(change):
    flat = torch.ones(4)
    dscheckpoint.save([flat, flat[1:3]], "ckpt")
    state = manifest("ckpt")["state"]
    state["python"][1]["view"] |= change
    replace_state("ckpt", state)
    with pytest.raises(dscheckpoint.DamagedError):
        dscheckpoint.load("ckpt")


def test_tied_parameters_keep_their_own_gradients():
    first = torch.nn.Parameter(torch.ones(3))
    one, same, other, plain = round_trip([first, first, torch.nn.Parameter(first), first.detach()])
    (one.sum() + 2 * other.sum()).backward()
    assert one is same and one.data_ptr() == other.data_ptr() == plain.data_ptr()
    assert (one.grad[0], other.grad[0], plain.requires_grad) == (1, 2, False)


def with_shared_objects():
    history, generator, group = [1.0], torch.Generator(), {"lr": 1, "w": torch.ones(2)}
    sampler = random.Random(1)
    return {
        "a": {"history": history, "generator": generator, "group": group, "sampler": sampler},
        "b": [history, generator, group, sampler, [1.0], torch.Generator()],
    }


def assert_shared(loaded):
    assert all(one is other for one, other in zip(loaded["a"].values(), loaded["b"], strict=False))
    assert loaded["b"][4] is not loaded["b"][0] and loaded["b"][5] is not loaded["b"][1]


def test_one_object_in_two_places_comes_back_as_one():
    assert_shared(round_trip(with_shared_objects()))
    assert_shared(dscheckpoint.load("ckpt", into=with_shared_objects()))
    assert dscheckpoint.load("ckpt", only="b.2.lr")["b"][2] == {"lr": 1}


def test_two_targets_for_one_saved_dictionary_are_both_filled():
    weights = {"w": torch.ones(2)}
    dscheckpoint.save([weights, weights], "ckpt")
    into = [{"w": torch.zeros(2)}, {"w": torch.zeros(2)}]
    loaded = dscheckpoint.load("ckpt", into=into)
    assert all(got["w"] is given["w"] for got, given in zip(loaded, into, strict=True))
    assert_same(into, [weights, weights])


def test_ranks_keep_what_they_share_and_the_attributes_of_their_replicas():
    views = flat_with_views()

    def work(group):
        own, merged = [group.rank], {"common": 1}
        views["flat"].owner = group.rank
        state = with_shared_objects() | {"views": views, "own": PerRank([own, own])}
        state["merged"] = [merged, merged if group.rank == 0 else merged | {"extra": 2}]
        dscheckpoint.save(state, "ckpt", group=group)
        loaded = dscheckpoint.load("ckpt", group=group)
        assert_shared(loaded)
        assert_views_follow(loaded["views"], views)
        assert loaded["own"].value[0] is loaded["own"].value[1]
        return loaded["merged"], loaded["views"]["flat"].owner

    merged = [{"common": 1}, {"common": 1, "extra": 2}]
    assert in_group(work, 2) == [(merged, 0), (merged, 1)]


class Phase(enum.Enum):
    WARM = 1
    DECAY = 2


@dscheckpoint.register
@dataclasses.dataclass
class Progress:
    def __post_init__(self):
        self.phase = Phase.WARM


@pytest.mark.parametrize("value", [torch.nn.Linear(1, 1), [iter(range(3))], random.SystemRandom()])
def test_an_attribute_that_holds_training_state_is_refused_and_not_left_out(value):
    progress = Progress()
    progress.source = value
    with pytest.raises(UsageError, match=r"state\['p'\]: its attribute 'source' would be lost"):
        dscheckpoint.save({"p": progress}, "ckpt")
    assert len(dscheckpoint.check({"p": progress, "other": print})) == 2


def test_an_attribute_that_is_an_enum_is_kept():
    progress = Progress()
    progress.phase = Phase.DECAY
    assert round_trip(progress).phase is Phase.DECAY
