"""Averages of checkpoints in any formats, and of a run's steps."""

from pathlib import Path

import pytest
import safetensors.torch
import torch

import dscheckpoint
from dscheckpoint import DamagedError, UsageError

from ..support import assert_same, names_in


def state_of(number, count=1000):
    generator = torch.Generator().manual_seed(number)
    values = torch.randn(count, generator=generator, dtype=torch.float64)
    floats = {
        str(each): values.to(each)
        for each in (torch.bfloat16, torch.float16, torch.float32, torch.float64)
    }
    return floats | {
        "mask": torch.tensor([torch.finfo().min, -torch.inf, -0.0]),
        "calls": torch.tensor(number),
    }


def mean_of(states, weights):
    def mean(name):
        terms = [
            weight * state[name].double()
            for state, weight in zip(states, weights, strict=True)
            if weight
        ]
        total = sum(terms[1:], terms[0]) / sum(weights)
        return total.to(states[-1][name].dtype)

    return {
        name: mean(name) if last.is_floating_point() else last for name, last in states[-1].items()
    }


@pytest.mark.parametrize(("weights", "count"), [(None, 5_000_000), ((3, 0, 0.5), 1000)])
@pytest.mark.parametrize("destination", ["out.safetensors", "out"])
def test_sources_in_any_formats_are_summed_in_double_precision(weights, count, destination):
    states = [state_of(number, count) for number in range(3)]
    safetensors.torch.save_file(states[0], "a.safetensors")
    torch.save(states[1], "b.pt")
    dscheckpoint.save(states[2], "c")
    dscheckpoint.average(["a.safetensors", "b.pt", "c"], destination, weights=weights)
    expected = mean_of(states, weights or (1, 1, 1))
    assert_same(sorted(dscheckpoint.load(destination).items()), sorted(expected.items()))


def test_the_last_steps_of_a_run_are_those_that_the_latest_descends_from(cli):
    def save(run, step, value):
        tied = torch.tensor([float(value)])
        run.save(
            step, {"model": {"a": tied, "b": tied}, "optimizer": torch.ones(step), "step": step}
        )

    with dscheckpoint.Manager("run") as run:
        for step in (1, 2, 3, 4):
            save(run, step, step)
        run.restore(2)
        with pytest.warns(dscheckpoint.CheckpointWarning):
            save(run, 5, 9)
    report = cli("average", "run", "out.pt", "--last", "3", "--only", "model", "--only", "step")
    assert [each[-1] for each in report["sources"]] == ["1", "2", "5"]
    mean = torch.load("out.pt")
    assert (mean["model"]["a"].item(), mean["step"]) == (4, 5)
    assert mean["model"]["a"] is mean["model"]["b"]
    cli(
        "average", "run", "w.safetensors", "--last=2", "--step=2", "--weights=1,3", "--only=model.*"
    )
    assert safetensors.torch.load_file("w.safetensors")["model.a"].item() == 1.75
    with pytest.raises(UsageError, match="has only 3"):
        dscheckpoint.average("run", "more", last=4)
    Path("run/step-00000002/manifest.json").unlink()
    with pytest.raises(DamagedError, match="step-00000002"):
        dscheckpoint.average("run", "more", last=2, only="model")


@pytest.mark.parametrize(
    ("other", "options", "cause"),
    [
        ({}, {}, "has the tensor 'w', which .*b lacks"),
        ({"w": torch.ones(2), "x": torch.ones(1)}, {}, "has the tensor 'x', which .*a lacks"),
        ({"w": torch.ones(1, 2)}, {}, r"'w' is F32 \[2\] in .*a, but F32 \[1, 2\]"),
        ({"w": torch.ones(2).long()}, {}, "but I64"),
        ({"w": torch.ones(2)}, {"weights": [1]}, "1 weight"),
        ({"w": torch.ones(2)}, {"weights": [1, -1]}, "negative"),
        ({"w": torch.ones(2)}, {"weights": [0, 0]}, "all weights are 0"),
        ({"w": torch.ones(2)}, {"last": 2}, "one run"),
    ],
)
def test_sources_that_do_not_fit_together_are_refused(other, options, cause):
    dscheckpoint.save({"w": torch.ones(2)}, "a")
    dscheckpoint.save(other, "b")
    with pytest.raises(UsageError, match=cause):
        dscheckpoint.average(["a", "b"], "out", **options)
    assert names_in(".") == ["a", "b"]


@pytest.mark.parametrize(
    "value",
    [
        torch.ones(2).to(torch.float8_e5m2),
        torch.ones(2, dtype=torch.complex64),
        torch.eye(2).to_sparse(),
    ],
    ids=["fp8", "complex", "sparse"],
)
def test_a_tensor_that_has_no_such_mean_is_refused(value):
    dscheckpoint.save({"w": value}, "a")
    with pytest.raises(UsageError, match="cannot be averaged"):
        dscheckpoint.average(["a", "a"], "out")


@pytest.mark.parametrize("save", [torch.save, dscheckpoint.save])
@pytest.mark.parametrize(("destination", "load"), [("o.pt", torch.load), ("o", dscheckpoint.load)])
def test_what_shares_memory_only_in_the_last_source_gets_its_own_mean(save, destination, load):
    base = torch.arange(4.0).reshape(2, 2)
    part = {"w": torch.ones(2)}
    last = {"a": base, "row": base[1], "turned": base.t(), "p": part, "q": part}
    first = {name: last[name] * 3 + i for i, name in enumerate(("a", "row", "turned"))}
    first |= {"p": {"w": torch.full([2], 3.0)}, "q": {"w": torch.full([2], 5.0)}}
    save(first, "first.pt")
    save(last, "last.pt")
    dscheckpoint.average(["first.pt", "last.pt"], destination)
    mean = load(destination)
    for name in ("a", "row", "turned"):
        assert torch.equal(mean[name], (first[name] + last[name]) / 2)
    assert (mean["p"]["w"].tolist(), mean["q"]["w"].tolist()) == ([2, 2], [3, 3])


def test_ordinary_mistakes_are_refused_and_hide_nothing():
    with dscheckpoint.Manager("run") as run:
        for step in (1, 2):
            run.save(step, {"model": {"w": torch.tensor(float(step))}, "other": torch.ones(1)})
    dscheckpoint.average("run", "mean.safetensors", last=2, only="model", strip_prefix="model.")
    assert safetensors.torch.load_file("mean.safetensors") == {"w": 1.5}
    for weights in ({1: 1, 2: 9}, "19", []):
        with pytest.raises(UsageError, match="a number for each source"):
            dscheckpoint.average("run", "out", last=2, weights=weights)
    for destination in ("out", "out.pt", "out.safetensors"):
        with pytest.raises(UsageError, match="include its last dot"):
            dscheckpoint.convert("run", destination, strip_prefix="model")
    with pytest.raises(dscheckpoint.ExistsError, match="steps of a run"):
        dscheckpoint.convert("mean.safetensors", "run", overwrite=True)
    dscheckpoint.save({"final": 1}, "run")
    assert dscheckpoint.convert("run", "out", step=1).sources[0].name == "step-00000001"
