"""Values that need no call of register(), and check()."""

import dataclasses
import datetime
import decimal
import enum
import sys
import threading
import types
import uuid
import warnings
import zoneinfo
from typing import Any, NamedTuple

import pytest
import torch

import dscheckpoint
from dscheckpoint import CheckpointWarning, UsageError

from ..support import assert_same, manifest, names_in, replace_state, round_trip, run_script


class Mode(enum.Enum):
    FAST = (1, 2)


class Pair(NamedTuple):
    left: int
    right: Any


@dataclasses.dataclass
class Config:
    rate: float
    mode: Mode
    pair: Pair


CONFIG = Config(0.1, Mode.FAST, Pair(1, [2]))


@pytest.mark.parametrize(
    "value",
    [
        datetime.date(2024, 2, 29),
        datetime.time(1, 2, 3, 4, datetime.timezone(datetime.timedelta(hours=-3), "west")),
        datetime.datetime(1, 1, 1),
        datetime.datetime(2024, 1, 1, tzinfo=datetime.timezone.utc),
        datetime.datetime(2023, 10, 29, 2, 30, tzinfo=zoneinfo.ZoneInfo("Europe/Berlin"), fold=1),
        datetime.timedelta(-1, 2, 3),
        uuid.UUID(int=7),
        decimal.Decimal("-1.50E+7"),
        decimal.Decimal("sNaN12"),
        types.SimpleNamespace(a=1, b=types.SimpleNamespace(c=(2,))),
    ],
    ids=repr,
)
def test_everyday_values_come_back(value):
    assert repr(round_trip([value])) == repr([value])


def test_omegaconf_keeps_its_references_and_is_never_imported_by_a_load():
    from omegaconf import OmegaConf

    config = OmegaConf.create(
        {"rate": 2, "model": {"rate": "${rate}", "sizes": [1, 2]}, "to_do": "???"}
    )
    loaded = round_trip({"all": config, "part": config.model, "list": config.model.sizes})
    assert OmegaConf.to_container(loaded["all"]) == OmegaConf.to_container(config)
    assert loaded["part"].rate == 2 and type(loaded["list"]) is type(config.model.sizes)
    result = run_script("""
        import sys
        print(dscheckpoint.load("ckpt")["part"], "omegaconf" in sys.modules)
    """)
    assert result.stdout == "{'rate': 2, 'sizes': [1, 2]} False\n"
    assert "import omegaconf first" in result.stderr


def test_unregistered_classes_come_back_as_records_that_save_as_they_were():
    with pytest.warns(CheckpointWarning, match="comes back as a plain record") as caught:
        record = round_trip({"config": CONFIG, Mode.FAST: 1})["config"]
    assert len(caught) == 2
    assert isinstance(record, dscheckpoint.Record) and record.rate == 0.1
    assert (record.mode.name, record.mode.value) == ("FAST", (1, 2))
    assert record.pair == (1, [2]) and record.pair.right == [2]
    dscheckpoint.save(record, "again")
    assert dscheckpoint.load("again", into=Config(0, Mode.FAST, Pair(0, 0))) == CONFIG


def test_into_or_torchs_safe_globals_give_the_class():
    dscheckpoint.save({"config": CONFIG, "w": torch.ones(2)}, "ckpt")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        into = {"config": Config(0, Mode.FAST, Pair(0, 0)), "w": torch.zeros(2)}
        assert_same(dscheckpoint.load("ckpt", into)["config"], CONFIG)
        with torch.serialization.safe_globals([Config, Mode, Pair]):
            assert_same(dscheckpoint.load("ckpt")["config"], CONFIG)


def test_a_file_cannot_have_a_module_imported():
    dscheckpoint.save(CONFIG, "ckpt")
    state = manifest("ckpt")["state"]
    state["python"]["class"] = "this.Config"
    replace_state("ckpt", state)
    with pytest.warns(CheckpointWarning):
        assert dscheckpoint.load("ckpt").rate == 0.1
    assert "this" not in sys.modules


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc", "uncoalesced"])
def test_sparse_tensors_keep_their_layout(layout):
    dense = torch.randn(4, 6) * (torch.rand(4, 6) < 0.4)
    if layout == "uncoalesced":
        sparse = torch.sparse_coo_tensor(
            [[1, 1, 0]], [1.0, 2.0, 3.0], [5], requires_grad=True, check_invariants=True
        )
    else:
        block = (2, 2) if layout.startswith("b") else None
        sparse = dense.to_sparse(layout=getattr(torch, f"sparse_{layout}"), blocksize=block)
    loaded = round_trip({"a": sparse})["a"]
    assert repr(loaded) == repr(sparse) and torch.equal(loaded.to_dense(), sparse.to_dense())
    with pytest.raises(UsageError, match="but its target is"):
        dscheckpoint.load("ckpt", {"a": torch.zeros(1)})


def test_a_sparse_index_outside_its_tensor_is_refused():
    dscheckpoint.save(torch.sparse_coo_tensor([[9]], [1.0], [2], check_invariants=False), "ckpt")
    with pytest.raises(UsageError, match="cannot rebuild"):
        dscheckpoint.load("ckpt")


def test_a_model_that_torchao_has_quantised_comes_back():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    def quantised(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(64, 64))
        quantize_(model, Int8WeightOnlyConfig())
        return model

    saved, assigned, filled, inputs = quantised(0), quantised(1), quantised(2), torch.randn(3, 64)
    assigned.load_state_dict(round_trip(saved.state_dict()), assign=True)
    dscheckpoint.load("ckpt", into=filled.state_dict())
    assert type(assigned[0].weight) is type(saved[0].weight) is not torch.nn.Parameter
    assert torch.equal(assigned(inputs), saved(inputs)) and torch.equal(
        filled(inputs), saved(inputs)
    )
    result = run_script("dscheckpoint.load('ckpt')")
    assert "import its library" in result.stderr


def test_check_lists_every_value_that_cannot_be_saved():
    state = {
        "fine": [CONFIG, torch.ones(1)],
        "lock": threading.Lock(),
        "nested": {"a": [1, torch.nn.Linear(1, 1), torch.empty(1, device="meta")], len: 1},
        "inside": Pair(1, print),
    }
    places = [problem.partition(": ")[0] for problem in dscheckpoint.check(state)]
    assert places == [
        "state['lock']",
        "state['nested']['a'][1]",
        "state['nested']['a'][2]",
        "a key or member of state['nested']",
        "state['inside']['right']",
    ]
    assert dscheckpoint.check(state["fine"]) == [] and names_in(".") == []
    state["fine"].append(state["fine"])
    assert len(dscheckpoint.check(state["fine"])) == 1
