"""dscheckpoint.torch, loading other programs' files, and loading into tensors that differ."""

import io
import os
import pickle
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch

import dscheckpoint
from dscheckpoint import UsageError, _native

from ..support import assert_same, exit_code, names_in, started


def model(seed=0):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(30, 40), torch.nn.Linear(40, 2))


def test_a_script_goes_on_from_its_old_file_and_saves_each_epoch_over_it():
    torch.save({"epoch": 0, "model": model().state_dict()}, "last.pt")
    for epoch in (1, 2, 3):
        state = dscheckpoint.torch.load(
            "last.pt", "cpu", weights_only=False, mmap=True, encoding="latin1"
        )
        assert_same(state, {"epoch": epoch - 1, "model": model(epoch - 1).state_dict()})
        dscheckpoint.torch.save(
            {"epoch": epoch, "model": model(epoch).state_dict()}, "last.pt", pickle, 4
        )
    assert names_in(".") == ["last.pt"]


@pytest.mark.parametrize("can_exchange", [True, False])
@pytest.mark.parametrize("call", ["save", "exchange_durably", "rename_durably"])
@pytest.mark.parametrize("before", [True, False])
def test_a_kill_while_an_old_file_is_replaced_leaves_one_of_the_two(can_exchange, call, before):
    torch.save({"epoch": 0}, "last.pt")

    def save_and_die():
        if not can_exchange:
            mock.patch.object(_native, "exchange_durably", lambda *_: False).start()
        original = getattr(_native, call)

        def fatal(*arguments):
            if not before:
                original(*arguments)
            os.kill(os.getpid(), signal.SIGKILL)

        mock.patch.object(_native, call, fatal).start()
        dscheckpoint.torch.save({"epoch": 1}, "last.pt")

    is_reached = call != "rename_durably" or not can_exchange
    assert exit_code(started(save_and_die)) == (-signal.SIGKILL if is_reached else 0)
    assert dscheckpoint.torch.load("last.pt")["epoch"] in (0, 1)
    dscheckpoint.torch.save({"epoch": 2}, "last.pt")
    assert names_in(".") == ["last.pt"] and dscheckpoint.torch.load("last.pt") == {"epoch": 2}


def test_a_save_goes_through_a_link_as_torchs_does():
    torch.save(0, "real.pt")
    os.symlink("real.pt", "link.pt")
    dscheckpoint.torch.save(1, "link.pt")
    assert os.path.islink("link.pt") and dscheckpoint.torch.load("real.pt") == 1


@pytest.mark.parametrize(
    ("map_location", "device"),
    [
        ("meta", "meta"),
        (torch.device("meta"), "meta"),
        ({"cpu": "meta"}, "meta"),
        ({"cuda:0": "meta"}, "cpu"),
        (lambda storage, location: storage, "cpu"),
        (lambda storage, location: None, "cpu"),
        (
            lambda storage, location: (
                torch.UntypedStorage(0, device="meta") if location == "cpu" else None
            ),
            "meta",
        ),
    ],
)
def test_map_location_takes_each_of_torchs_forms(map_location, device):
    dscheckpoint.torch.save(torch.ones(2), "a.pt")
    assert dscheckpoint.torch.load("a.pt", map_location=map_location).device.type == device


def test_a_file_object_is_refused():
    with pytest.raises(UsageError, match="file object"):
        dscheckpoint.torch.save(1, io.BytesIO())
    with pytest.raises(UsageError, match="file object"):
        dscheckpoint.torch.load(io.BytesIO())


@pytest.mark.parametrize("load", [dscheckpoint.load, dscheckpoint.Reader, dscheckpoint.torch.load])
def test_a_missing_path_is_also_a_file_not_found_error(load):
    with pytest.raises(FileNotFoundError) as caught:
        load("absent.pt")
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), dscheckpoint.StorageError)


def write_foreign(kind, tensors):
    Path("folder").mkdir()
    Path("folder/config.json").write_text("{}")
    if kind == "npz":
        np.savez_compressed("a.npz", **{name: each.numpy() for name, each in tensors.items()})
        return "a.npz"
    path = {"torch": "a.pt", "safetensors": "a.safetensors"}.get(kind, f"folder/{kind}")
    (safetensors.torch.save_file if path.endswith("tensors") else torch.save)(tensors, path)
    return path.partition("/")[0]


@pytest.mark.parametrize(
    "kind", ["torch", "safetensors", "npz", "model.safetensors", "pytorch_model.bin"]
)
def test_other_programs_files_load_and_verify_where_they_are(kind):
    tensors = dict(sorted(model().state_dict().items())) | {"large": torch.randn(900, 700)}
    path = write_foreign(kind, tensors)
    before = sorted(Path().rglob("*"))
    loaded = dscheckpoint.load(path)
    assert_same({name: torch.as_tensor(loaded[name]) for name in tensors}, tensors)
    part = dscheckpoint.load(path, only="large", slices={"large": np.s_[300:800, 5:9]})
    assert_same(torch.as_tensor(part["large"]), tensors["large"][300:800, 5:9])
    reader, target = dscheckpoint.Reader(path), torch.zeros(700, 900).T
    reader.read({"large": target})
    assert_same(target, tensors["large"])
    assert reader.tensors["large"].shape == (900, 700) and reader.files == {}
    report = dscheckpoint.verify(path)
    assert report and report.tensor_count == 5
    assert report.checksummed == ("safetensors" not in kind)
    assert sorted(Path().rglob("*")) == before


def test_a_damaged_torch_file_is_refused_before_a_target_is_touched():
    values = torch.randn(1000)
    torch.save({"w": values}, "a.pt")
    content = bytearray(Path("a.pt").read_bytes())
    content[content.find(values.numpy().tobytes()) + 9] ^= 1
    Path("a.pt").write_bytes(content)
    target = torch.zeros(1000)
    for into in (None, {"w": target}):
        with pytest.raises(dscheckpoint.DamagedError):
            dscheckpoint.load("a.pt", into)
    assert not target.any()
    assert dscheckpoint.verify("a.pt").faults[0].tensors == ("w",)


def test_a_file_that_is_replaced_under_a_reader_is_noticed():
    torch.save({"w": torch.zeros(3)}, "a.pt")
    reader = dscheckpoint.Reader("a.pt")
    torch.save({"w": torch.ones(3)}, "b.pt")
    os.replace("b.pt", "a.pt")
    with pytest.raises(dscheckpoint.IncompleteError, match="changed"):
        reader.load()


class Hostile:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_no_pickle_is_run_even_if_asked():
    torch.save({"a": Hostile()}, "a.pt")
    with pytest.raises(UsageError, match="mkdir"):
        dscheckpoint.torch.load("a.pt", weights_only=False)
    assert names_in(".") == ["a.pt"]


def test_a_load_that_is_not_strict_reports_what_found_no_partner():
    saved = model().state_dict()
    dscheckpoint.save({"model": saved, "optimizer": {"m": torch.ones(2)}, "step": 4}, "ckpt")
    target = {"0.weight": torch.zeros(40, 30), "0.bias": torch.zeros(40), "head": torch.zeros(1)}
    with pytest.warns(dscheckpoint.CheckpointWarning, match="lacks 'model.head'"):
        result = dscheckpoint.load("ckpt", {"model": target}, strict=False)
    assert result.missing == ["model.head"]
    assert result.unexpected == ["model.1.weight", "model.1.bias"]
    assert result.state["model"]["0.bias"] is target["0.bias"]
    assert_same(result.state, dscheckpoint.load("ckpt"))
    chosen = dscheckpoint.load("ckpt", {"model": target}, only="model.0.*", strict=False)
    assert (chosen.missing, chosen.unexpected) == ([], [])
    with pytest.raises(UsageError, match="no tensor of into would be filled"):
        dscheckpoint.load("ckpt", target, strict=False)
    with pytest.raises(UsageError, match=r"\[40\], but its target is F32 \[3\]"):
        dscheckpoint.load("ckpt", {"model": {"0.bias": torch.zeros(3)}}, strict=False)


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module."])
def test_a_wrappers_prefix_gets_a_hint_whose_advice_works(prefix, cli):
    saved = model().state_dict()
    wrapped = {prefix + name: each for name, each in saved.items()}
    dscheckpoint.save({"model": wrapped}, "ckpt")
    target = model(1).state_dict()
    with pytest.raises(UsageError, match=f"give rename={{'{prefix}': ''}}"):
        dscheckpoint.load("ckpt", {"model": target})
    dscheckpoint.load("ckpt", {"model": target}, rename={prefix: ""})
    assert_same(target, saved)

    (warning,) = cli("load", "ckpt", "a.safetensors", "--strip-prefix", "model.")["statistics"][
        "warnings"
    ]
    assert f"model.{prefix}" in warning
    assert not cli("load", "ckpt", "b.safetensors", "--strip-prefix", f"model.{prefix}")[
        "statistics"
    ]["warnings"]
    with pytest.raises(UsageError, match="use the model inside it"):
        dscheckpoint.load("b.safetensors", wrapped)


def test_a_renaming_load_is_strict_and_touches_nothing_if_it_refuses():
    dscheckpoint.save({"a": torch.ones(2), "b": torch.ones(2)}, "ckpt")
    target = {"A": torch.zeros(2), "C": torch.zeros(2)}
    with pytest.raises(UsageError, match="the checkpoint lacks 'C'; into lacks 'b'"):
        dscheckpoint.load("ckpt", target, rename=str.upper)
    with pytest.raises(UsageError, match="would fill 'A', and so would 'a'"):
        dscheckpoint.load("ckpt", target, rename=lambda _: "A")
    with pytest.raises(UsageError, match="need it"):
        dscheckpoint.load("ckpt", rename=str.upper)
    assert not target["A"].any()


def test_cast_converts_between_floats_and_refuses_what_would_lose_meaning():
    values = torch.randn(6, 5)
    dscheckpoint.save({"t": values, "n": values.numpy().copy(), "s": values + 1}, "ckpt")
    rows = torch.zeros(2, 5, dtype=torch.float64)
    target = {
        "t": torch.nn.Parameter(torch.zeros(5, 6, dtype=torch.bfloat16).T),
        "n": np.zeros((6, 5), np.float16),
        "s": dscheckpoint.Sharded((6, 5), [((3, 0), rows)]),
    }
    with pytest.raises(UsageError, match="cast=True converts it"):
        dscheckpoint.load("ckpt", target)
    dscheckpoint.load("ckpt", target, cast=True)
    assert torch.equal(target["t"], values.bfloat16())
    assert_same(target["n"], values.numpy().astype(np.float16))
    assert_same(rows, (values + 1)[3:5].double())
    with pytest.raises(UsageError, match="its target is I32"):
        dscheckpoint.load("ckpt", {"t": torch.zeros(6, 5, dtype=torch.int32)}, "t", cast=True)
