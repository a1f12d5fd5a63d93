"""Enums and classes are found among the imported modules, and a stand-in never compares wrongly."""

import argparse
import collections
import dataclasses
import enum
import operator
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

import dscheckpoint
from dscheckpoint import CheckpointWarning, UsageError

from ..support import assert_same, manifest, replace_state, round_trip, run_script


class Level(enum.IntEnum):
    OFF = 0
    HIGH = 2


class Outer:
    class Inner(enum.Flag):
        A = 1
        B = 2


def hidden(base, members):
    """An enum that no module holds."""
    return base("Hidden", members)


def stand_in(value):
    with pytest.warns(CheckpointWarning, match="comes back as"):
        return round_trip([value])[0]


@pytest.mark.filterwarnings("error")
def test_an_enum_is_found_among_the_imported_modules():
    members = [Level.OFF, Level.HIGH, Outer.Inner.A | Outer.Inner.B, Outer.Inner(0)]
    loaded = round_trip({"members": members, Level.HIGH: 1})
    assert all(map(operator.is_, loaded["members"], members)) and loaded[Level.HIGH] == 1


def test_a_script_finds_its_enums_whether_it_ran_or_was_imported():
    Path("job.py").write_text(
        "import enum, sys, dscheckpoint\n"
        "class Mode(enum.IntEnum):\n    FAST = 1\n"
        "if __name__ == '__main__':\n"
        "    dscheckpoint.save(Mode.FAST, 'own')\n"
        "    print([dscheckpoint.load(name) is Mode.FAST for name in ('own', 'imported')])\n"
    )
    run_script(
        "import sys; sys.path += ['.']; import job; dscheckpoint.save(job.Mode.FAST, 'imported')"
    )
    result = subprocess.run([sys.executable, "job.py"], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("[True, True]\n", "")


@pytest.mark.parametrize("saved", [Level.HIGH, Level], ids=["member", "class"])
def test_the_search_imports_nothing_and_runs_no_getattr(saved, monkeypatch):
    class Lazy(types.ModuleType):
        def __getattribute__(self, name):
            asked.append(name)
            return super().__getattribute__(name)

    asked = []
    monkeypatch.setitem(sys.modules, "lazy", Lazy("lazy"))
    dscheckpoint.save(saved, "ckpt")
    node = manifest("ckpt")["state"]["python"]
    for name in ("lazy.Level", "this.Level"):
        replace_state("ckpt", {"python": node | {"object" if saved is Level else "class": name}})
        with pytest.warns(CheckpointWarning, match=name):
            dscheckpoint.load("ckpt")
    assert "Level" not in asked and "__dict__" not in asked and "this" not in sys.modules


def test_a_member_keeps_its_name_when_the_enum_is_renumbered():
    for base, saved in ((enum.Enum, lambda e: e.B), (enum.Flag, lambda e: e.A | e.B)):
        dscheckpoint.save(
            saved(dscheckpoint.register(base("Order", "A B"))), "ckpt", overwrite=True
        )
        changed = dscheckpoint.register(base("Order", "NEW A B"))
        assert dscheckpoint.load("ckpt") is saved(changed)


@pytest.mark.parametrize(
    ("base", "members"),
    [
        (enum.Enum, {"A": 1, "B": 2}),
        (enum.IntEnum, {"A": 0, "B": 2}),
        (enum.IntFlag, {"A": 1, "B": 2}),
        (enum.Flag, {"A": 1, "B": 2}),
        (lambda name, members: enum.Enum(name, members, type=str), {"A": "a", "B": "b"}),
    ],
    ids=["Enum", "IntEnum", "IntFlag", "Flag", "str"],
)
def test_an_unknown_member_answers_as_the_real_one_or_raises(base, members):
    real = hidden(base, members)
    loaded = stand_in(real.A)
    assert loaded == real.A and real.A == loaded and loaded != real.B  # noqa: SIM300
    assert loaded in (real.B, real.A) and loaded != None  # noqa: E711
    match loaded:
        case real.A:
            pass
        case _:
            raise AssertionError("another branch was taken")
    questions = [
        lambda x: x == real.A.value,
        lambda x: real.A.value != x,
        lambda x: x in {real.A},
        lambda x: {real.A: 1}.get(x),
        lambda x: x < real.B,
        lambda x: real.A in x,
        lambda x: 2 * x,
        bool,
    ]
    for question in questions:
        try:
            answer = question(loaded)
        except UsageError as error:
            assert "Hidden.A" in str(error) and "register()" in str(error)
        else:
            assert answer == question(real.A)
    dscheckpoint.save([loaded], "again")
    assert dscheckpoint.load("again", into=[real.B])[0] is real.A


@pytest.mark.filterwarnings("ignore:.*comes back as")
def test_a_container_with_unknown_members_as_keys_finds_them_or_raises():
    real = enum.IntEnum("Key", "A B C")
    state = [{real.A: 1, real.B: 2}, frozenset([real.A])]
    table, members = round_trip(state)
    assert table[real.B] == 2 and table.get(real.C) is None and table == state[0]
    assert real.A in members and real.B not in members and members == state[1]
    with pytest.raises(UsageError, match=r"Key\.B"):
        table.get(2)
    dscheckpoint.save([table, members], "again")
    dscheckpoint.register(real)
    assert_same(dscheckpoint.load("again"), state)


def test_a_record_equals_its_dataclass_and_refuses_what_it_cannot_answer():
    real = dataclasses.make_dataclass("Limits", ["low", "high"], order=True, frozen=True)
    loaded = stand_in(real(1, 2))
    assert loaded == real(1, 2) and real(1, 2) == loaded and loaded != real(1, 3)
    assert loaded == stand_in(real(1, 2)) != stand_in(real(1, 3))
    for question in (hash, lambda x: x < real(2, 2), lambda x: x == (1, 2)):
        with pytest.raises(UsageError, match=r"Limits.*register"):
            question(loaded)


def test_an_unknown_named_tuple_compares_and_hashes_as_the_real_one():
    real = collections.namedtuple("Extent", "low high")
    loaded = stand_in(real(1, 2))
    assert loaded in {real(1, 2)} and loaded < real(1, 3)


def test_an_interpolation_that_nothing_resolves_is_not_taken_for_its_text():
    from omegaconf import OmegaConf

    dscheckpoint.save(OmegaConf.create({"rate": 2, "rates": ["${rate}"]}), "ckpt")
    result = run_script("""
        config = dscheckpoint.load("ckpt")
        dscheckpoint.save(config, "again")
        print(dscheckpoint.load("again") == {"rate": 2, "rates": ["${rate}"]})
        print(config["rates"][0] == 2)
    """)
    assert result.stdout == "True\n" and "import omegaconf before the load" in result.stderr


@pytest.mark.filterwarnings("error")
def test_a_class_is_a_value():
    from omegaconf import DictConfig

    classes = [dict, type(None), argparse.Namespace, DictConfig, torch.nn.ReLU, torch.Tensor]
    classes += [Level, Outer.Inner, collections.OrderedDict, Path]
    assert dscheckpoint.check(classes) == []
    assert round_trip({"classes": classes, Outer: 1}) == {"classes": classes, Outer: 1}


def test_an_unknown_class_comes_back_as_a_stand_in_that_saves_as_it_was():
    class Local:
        pass

    loaded = stand_in(Local)
    assert loaded == Local
    with pytest.raises(UsageError, match="cannot be compared"):
        operator.eq(loaded, dict)  # the class may have been renamed
    with pytest.raises(UsageError, match="Local; import its module"):
        loaded()
    dscheckpoint.save([loaded], "again")
    assert dscheckpoint.load("again", into=[Local])[0] is Local


def test_a_file_cannot_hand_a_program_a_class_that_starts_processes():
    with pytest.raises(UsageError, match=r"subprocess\.Popen"):
        stand_in(subprocess.Popen)(["true"])
    with torch.serialization.safe_globals([subprocess.Popen]):
        assert dscheckpoint.load("ckpt") == [subprocess.Popen]


@pytest.mark.filterwarnings("ignore:.*left opaque")
def test_an_opaque_value_refuses_comparison_and_may_be_a_key(monkeypatch):
    torch.save({"level": Level.OFF, "table": {Level.HIGH: 1, "name": 2}}, "other.pt")
    with monkeypatch.context() as patch:
        patch.delitem(globals(), "Level")
        loaded = dscheckpoint.load("other.pt")
    assert loaded["table"]["name"] == 2
    questions = (
        lambda: loaded["level"] == Level.OFF,
        lambda: bool(loaded["level"]),
        lambda: loaded["table"].get(Level.HIGH),
    )
    for question in questions:
        with pytest.raises(UsageError, match=r"pickled .*Level"):
            question()


def test_a_part_of_a_configuration_keeps_an_interpolation_that_cannot_be_resolved():
    from omegaconf import OmegaConf

    model = {"rate": "${rate}", "paths": ["${oc.env:NO_SUCH_VARIABLE}", "${sizes}"], "name": "???"}
    part = OmegaConf.create({"rate": 0.5, "sizes": [1, 2], "model": model}).model
    assert OmegaConf.to_container(round_trip(part)) == {
        "rate": 0.5,
        "paths": ["${oc.env:NO_SUCH_VARIABLE}", [1, 2]],
        "name": "???",
    }


def test_a_torch_file_may_hold_a_registered_class():
    torch.save({"settings": Settings(3)}, "old.pt")
    assert dscheckpoint.torch.load("old.pt") == {"settings": Settings(3)}


@dscheckpoint.register
@dataclasses.dataclass
class Settings:
    size: int
