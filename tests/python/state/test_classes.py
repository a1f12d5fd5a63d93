"""Instances of registered classes, and attributes, come back as they were saved."""

import argparse
import dataclasses
import enum
import functools
import io
import random
import threading
from collections import Counter, OrderedDict, namedtuple
from dataclasses import InitVar, dataclass, field

import numpy as np
import pytest
import torch

import dscheckpoint
from dscheckpoint import CheckpointWarning, Group, UsageError, register

from ..launch import results_of
from ..support import assert_same, manifest, replace_state, round_trip, run_script

pytestmark = pytest.mark.filterwarnings("error::dscheckpoint.CheckpointWarning")


def load_without_attributes(cls, fields):
    """From the tree that version 0.1 writes for an instance."""
    dscheckpoint.save(fields, "ckpt", overwrite=True)
    plain = manifest("ckpt")["state"]["python"]
    name = f"{cls.__module__}.{cls.__qualname__}"
    replace_state("ckpt", {"python": {"object": plain, "class": name}})
    return dscheckpoint.load("ckpt")


@pytest.mark.parametrize("option", ["eq", "frozen", "slots", "kw_only"])
def test_a_field_that_post_init_changes_is_not_changed_again(option):
    @register
    @dataclass(**{option: True})
    class Batch:
        size: int
        log: list
        weight: torch.Tensor

        def __post_init__(self):
            object.__setattr__(self, "size", self.size * 8)
            self.log.append("made")
            self.weight.mul_(2)

    fields = {"size": 8, "log": ["made"], "weight": torch.tensor([2.0, 2.0])}
    saved = Batch(size=1, log=[], weight=torch.ones(2))
    for loaded in (round_trip(saved), load_without_attributes(Batch, fields)):
        assert_same(dataclasses.asdict(loaded), fields)


class Base:
    __slots__ = ("__hidden", "never_set")

    def hide(self, value):
        self.__hidden = value


@register
@dataclass
class Run(Base):
    size: int
    scale: InitVar[int]
    later: int = field(init=False)

    def __post_init__(self, scale):
        self.total = self.size * scale

    @functools.cached_property
    def noise(self):
        return torch.rand(3)


@pytest.mark.parametrize("is_set", [False, True])
def test_attributes_slots_cached_values_and_unset_fields_come_back(is_set):
    saved = Run(2, 5)
    saved.hide("secret")
    saved.note = [saved.noise, "tied"]
    if is_set:
        saved.later = 3
    loaded = round_trip(saved)
    assert_same(sorted(vars(loaded).items()), sorted(vars(saved).items()))
    assert loaded.note[0] is loaded.noise and loaded._Base__hidden == "secret"
    assert not hasattr(loaded, "never_set")


def test_a_field_behind_a_property_is_not_converted_again():
    @register
    @dataclass
    class Delay:
        ms: int

    Delay.ms = property(lambda self: self._ms, lambda self, s: setattr(self, "_ms", s * 1000))
    assert round_trip(Delay(2)).ms == 2000


@register
@dataclass
class Locked:
    size: int

    def __post_init__(self):
        self.parts = [torch.ones(3), threading.Lock()]
        self.calls = 0


def test_an_attribute_that_cannot_be_saved_is_named_and_made_by_the_constructor():
    saved = Locked(3)
    saved.calls = 7
    with pytest.warns(CheckpointWarning, match="'parts' of a .*Locked is not saved.*lock"):
        result = dscheckpoint.save([saved, saved.parts[0]], "ckpt")
    loaded, tensor = dscheckpoint.load("ckpt")
    assert (loaded.size, loaded.calls, loaded.parts[1].locked()) == (3, 7, False)
    assert result.tensor_count == 1
    assert_same(tensor, torch.ones(3))


def test_an_attribute_over_a_limit_or_with_a_failing_encode_does_not_fail_the_save():
    failing = register(type("Failing", (), {}), encode=lambda _: 1 / 0, decode=str)
    saved = OrderedDict(a=1)
    saved.huge, saved.failing, saved.small = np.broadcast_to(0, 2**40), failing(), 2
    with pytest.warns(CheckpointWarning, match="'huge'.*limit|'failing'.*ZeroDiv") as caught:
        assert vars(round_trip(saved)) == {"small": 2}
    assert len(caught) == 2


def test_references_to_a_parent_are_made_again_by_its_constructor():
    @register
    @dataclass
    class Node:
        children: list

        def __post_init__(self):
            for child in self.children:
                child.parent, child.siblings = self, self.children

    with pytest.warns(CheckpointWarning, match="contains itself"):
        loaded = round_trip(Node([Node([]) for _ in range(30)]))
    assert [child.parent is loaded for child in loaded.children] == [True] * 30


def test_a_dataclass_that_is_also_a_dictionary_keeps_its_items():
    @register
    @dataclass
    class Output(OrderedDict):
        loss: float

        def __post_init__(self):
            self["loss"] = self.loss

    assert dict(round_trip(Output(0.5))) == {"loss": 0.5}


def test_fields_that_were_added_since_the_save_get_their_defaults():
    def define(*fields, **members):
        return register(dataclasses.make_dataclass("Options", fields, namespace=members))

    def post_init(self):
        self.size *= 8
        self.derived = "made"

    dscheckpoint.save(define("size")(8), "ckpt")
    tags, derived = field(default_factory=list), field(init=False)
    added = ("rate", float, 0.5), ("tags", list, tags), ("derived", str, derived)
    define("size", *added, __post_init__=post_init)
    assert vars(dscheckpoint.load("ckpt")) == {
        "size": 8,
        "rate": 0.5,
        "tags": [],
        "derived": "made",
    }
    define("size", "required")
    with pytest.raises(UsageError, match="cannot rebuild .*required"):
        dscheckpoint.load("ckpt")


def test_attributes_that_a_checkpoint_lacks_are_made_with_a_warning_if_they_may_be_wrong():
    assert load_without_attributes(Locked, {"size": 3}).calls == 0

    @register
    @dataclass
    class Scaled:
        size: int

        def __post_init__(self):
            self.size *= 8
            self.half = self.size // 2

    with pytest.warns(CheckpointWarning, match=r"\['half'\].*\['size'\]"):
        assert load_without_attributes(Scaled, {"size": 8}).size == 8
    with pytest.warns(CheckpointWarning, match="may lack attributes.*scale"):
        assert load_without_attributes(Run, {"size": 2, "later": 1}).size == 2


def test_a_named_tuple_with_its_own_constructor_keeps_its_items_and_attributes():
    @register
    class Doubled(namedtuple("Doubled", "x y")):
        def __new__(cls, x, y):
            return super().__new__(cls, 2 * x, y)

    @register
    class Square(namedtuple("Square", "x y")):
        __slots__ = ()

        def __new__(cls, side):
            return super().__new__(cls, side, side)

    saved = Doubled(1, 5)
    saved.label = "a"
    loaded = round_trip([saved, Square(3)])
    assert_same(loaded, [saved, Square(3)])
    assert vars(loaded[0]) == {"label": "a"}
    assert load_without_attributes(Doubled, {"x": 2, "y": 5}) == (2, 5)


def test_a_named_tuple_gets_the_default_of_a_new_field():
    dscheckpoint.save(register(namedtuple("Span", "start"))(1), "ckpt")
    register(namedtuple("Span", "start stop", defaults=[9]))
    assert dscheckpoint.load("ckpt") == (1, 9)


def test_an_enum_that_answers_with_another_member_is_refused_until_it_has_the_name():
    bits = register(enum.IntFlag("Bits", "A B"))
    assert_same(round_trip([bits(0), bits(3), bits(9)]), [bits(0), bits(3), bits(9)])
    dscheckpoint.save(register(enum.Enum("Mode", {"OLD": 1})).OLD, "mode")
    mode = register(enum.Enum("Mode", {"UNKNOWN": 0}))
    mode._missing_ = classmethod(lambda cls, _: cls.UNKNOWN)
    with pytest.raises(dscheckpoint.UsageError, match=r"no member OLD.*as an alias"):
        dscheckpoint.load("mode")
    mode = register(enum.Enum("Mode", {"UNKNOWN": 0, "OLD": 0}))
    assert dscheckpoint.load("mode") is mode.UNKNOWN


@pytest.mark.parametrize(
    "make",
    [
        OrderedDict,
        Counter,
        argparse.Namespace,
        io.BytesIO,
        random.Random,
        lambda: torch.ones(2),
        lambda: torch.nn.Parameter(torch.ones(2)),
    ],
)
def test_attributes_on_standard_values_come_back(make):
    saved = make()
    saved.self, saved.scale = "label", torch.arange(3)
    loaded = round_trip({"value": saved})["value"]
    assert type(loaded) is type(saved)
    assert_same(vars(loaded), vars(saved))


def test_tensors_that_share_memory_keep_their_own_attributes():
    first = torch.ones(2)
    second, plain = first.detach(), first.detach()
    first.tag, second.tag = 1, 2
    loaded = round_trip([first, second, plain, first])
    assert [vars(each) for each in loaded] == [{"tag": 1}, {"tag": 2}, {}, {"tag": 1}]
    assert loaded[0] is loaded[3] and len({each.data_ptr() for each in loaded}) == 1
    assert dscheckpoint.load("ckpt", framework="numpy")[0].tolist() == [1, 1]


def save_and_load_on_ranks(rank):
    group = Group(rank=rank, size=2, job="attributes")
    run, ordered = Run(2, 5), OrderedDict(a=1)
    run.later, run.seed = 0, torch.tensor(rank)
    if rank == 1:
        ordered.note = "mine"
    dscheckpoint.save([run, ordered], "ckpt", group=group)
    run, ordered = dscheckpoint.load("ckpt", group=group)
    return int(run.seed), vars(ordered)


def test_ranks_need_not_agree_on_attributes():
    assert results_of(save_and_load_on_ranks, 2, gloo=False) == [(0, {}), (1, {"note": "mine"})]
    assert dscheckpoint.load("ckpt")[0].seed == 0


def test_a_numpy_generator_spawns_the_same_children():
    saved = np.random.default_rng([5, 2**70]).spawn(2)[1]
    saved.spawn(3)
    assert round_trip(saved).spawn(1)[0].random() == saved.spawn(1)[0].random()


def test_numpy_strings_keep_their_trailing_nuls_and_dtype_metadata_gets_a_warning():
    assert [len(each) for each in round_trip([np.bytes_(b"a\0"), np.str_("é\0")])] == [2, 2]
    with pytest.warns(CheckpointWarning, match="metadata"):
        round_trip(np.zeros(2, np.dtype("f4", metadata={"unit": "m"})))


def test_a_stream_of_bytes_comes_back_at_its_position_with_no_adapter_imported():
    result = run_script("""
        import io
        stream = io.BytesIO(b"abc" * 9000)
        stream.seek(26998)
        dscheckpoint.save({"_extra_state": stream}, "ckpt")
        loaded = dscheckpoint.load("ckpt")["_extra_state"]
        print(loaded.read(), loaded.getvalue() == stream.getvalue(), vars(loaded))
    """)
    assert result.stdout == "b'bc' True {}\n", result.stderr
    replace_state("ckpt", {"python": {"object": {"bytes": "YQ=="}, "class": "io.BytesIO"}})
    closed = dscheckpoint.load("ckpt")
    assert closed.read() == b"a"
    closed.close()
    with pytest.raises(UsageError, match="closed"):
        dscheckpoint.save(closed, "other")
