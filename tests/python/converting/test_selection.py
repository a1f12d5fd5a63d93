"""What a conversion takes: a step of a run, a part of a state, and names without their prefix."""

from collections import OrderedDict
from pathlib import Path

import pytest
import torch

import dscheckpoint
from dscheckpoint import CheckpointWarning, DamagedError, IncompleteError, UsageError

from ..launch import results_of
from ..support import assert_same, damage, names_in, noise

ONE, TWO = torch.ones(2), torch.arange(3)
to_a_state = pytest.mark.parametrize("destination", ["out", "out.pt"])


def converted(state, destination, **options):
    dscheckpoint.save(state, "ckpt", overwrite=True)
    dscheckpoint.convert("ckpt", destination, overwrite=True, **options)
    return dscheckpoint.load(destination)


@to_a_state
@pytest.mark.parametrize("only", ["model", "model.*", "*.w", ["log.1", "step"], "by_number.3"])
def test_only_takes_what_a_load_takes(destination, only):
    model = OrderedDict(w=ONE, b=TWO)
    state = {"model": model, "log": [ONE, 2.5, TWO], "step": 3, "by_number": {3: ONE, 4: TWO}}
    assert_same(converted(state, destination, only=only), dscheckpoint.load("ckpt", only=only))


@to_a_state
@pytest.mark.parametrize(
    ("state", "options", "expected"),
    [
        ({"m": OrderedDict(w=ONE), "n": 1}, {"only": "m"}, OrderedDict(w=ONE)),
        ({"m": {"w": ONE}, "n": 1}, {}, {"w": ONE, "n": 1}),
        ({"m.w": ONE, "m.b": TWO}, {}, {"w": ONE, "b": TWO}),
        ({"m": {"a.w": ONE, "b": TWO}}, {"strip_prefix": "m.a."}, {"w": ONE, "m": {"b": TWO}}),
        ({"m": [{"w": ONE}, 5]}, {"only": "m.0", "strip_prefix": "m.0."}, {"w": ONE}),
    ],
)
def test_a_prefix_is_stripped_across_the_levels_of_a_state(destination, state, options, expected):
    assert_same(converted(state, destination, **{"strip_prefix": "m."} | options), expected)
    assert "w" in dscheckpoint.Reader(destination).tensors


@to_a_state
def test_a_selection_keeps_what_its_values_share(destination):
    log, flat = [1], torch.arange(6.0)
    state = {"x": ONE, "flat": flat, "m": {"gone": 0, "a": log, "b": log, "v": flat[2:4], "t": ONE}}
    part = converted(state, destination, only=["m.[abvt]"], strip_prefix="m.")
    assert_same(part, {"a": log, "b": log, "v": flat[2:4], "t": ONE})
    assert part["a"] is part["b"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"only": "modle"}, "'modle' matches nothing"),
        ({"strip_prefix": "modle."}, "starts with 'modle.'"),
        ({"strip_prefix": "m."}, "two values would be named 'w'"),
        ({"step": 3}, "not the folder of a run"),
        ({"max_file_size": "1G"}, "can be split"),
        ({"native": True, "dtype": "bf16"}, "as they were saved"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(options, cause):
    with pytest.raises(UsageError, match=cause):
        converted({"m": {"w": ONE}, "w": TWO}, "out", **options)
    assert names_in(".") == ["ckpt"]


def test_a_source_is_never_its_own_destination():
    dscheckpoint.save({"w": ONE}, "ckpt")
    Path("link").symlink_to("ckpt")
    with pytest.raises(UsageError, match="both a source and the destination"):
        dscheckpoint.convert("ckpt", "link", overwrite=True, dtype="bf16")


def save_from_ranks(rank):
    rows = torch.arange(24.0).reshape(4, 6)[:, 3 * rank : 3 * rank + 3]
    whole = dscheckpoint.Sharded((4, 6), [((0, 3 * rank), rows)])
    state = {
        "w": whole,
        "turned": torch.eye(2, 3).T.contiguous().T,
        "own": dscheckpoint.PerRank(rank),
    }
    dscheckpoint.save(state, "ckpt", group=dscheckpoint.Group())


def test_the_pieces_of_a_group_become_whole_tensors():
    results_of(save_from_ranks, 2)
    dscheckpoint.convert("ckpt", "out", dtype="f16")
    assert dscheckpoint.load("out")["own"].by_rank == {0: 0, 1: 1}
    with pytest.raises(UsageError, match="'own' cannot go into a torch file: it is a PerRank"):
        dscheckpoint.convert("ckpt", "out.pt")
    dscheckpoint.convert("ckpt", "out.pt", only=["w", "turned"])
    for state in (torch.load("out.pt"), dscheckpoint.load("out")):
        assert state["w"].tolist() == torch.arange(24.0).reshape(4, 6).tolist()
        assert (
            state["turned"].stride() == (1, 2)
            and state["turned"].tolist() == torch.eye(2, 3).tolist()
        )


@pytest.mark.parametrize(("best", "expected"), [("min", 1), ("max", 2)])
def test_a_run_gives_the_step_that_is_asked_for(cli, best, expected):
    with dscheckpoint.Manager("run", best=best) as run:
        for step, metric in {1: 0.1, 2: 0.9, 3: 0.5}.items():
            run.save(step, {"step": step}, metric=metric)
    for step, number in {None: 3, "latest": 3, 2: 2, "best": expected}.items():
        result = dscheckpoint.convert("run", "out.pt", overwrite=True, step=step)
        assert (torch.load("out.pt"), result.sources) == (
            {"step": number},
            (Path(f"run/step-{number:08}"),),
        )
    with pytest.raises(IncompleteError, match="no step 4"):
        dscheckpoint.convert("run", "other.pt", step=4)
    assert (
        "latest or best"
        in cli("convert", "run", "other.pt", "--step", "last", exit_code=2)["error"]["cause"]
    )


@pytest.mark.parametrize("destination", ["out.safetensors", "out.pt", "out"])
@pytest.mark.parametrize("dtype", [None, "f32"])
def test_damage_fails_every_conversion(destination, dtype):
    content = noise(3 << 20)
    with dscheckpoint.Manager("run", compress="none") as run:
        run.save(1, {"w": ONE})
        run.save(2, {"w": torch.from_numpy(content).view(torch.bfloat16)})
    damage("run/step-00000002", content)
    with pytest.raises(DamagedError):
        dscheckpoint.convert("run", destination, dtype=dtype)
    assert names_in(".") == ["run"]
    next(Path("run/step-00000002").glob("*.shard")).unlink()
    with pytest.warns(CheckpointWarning, match="passing over step 2"):
        dscheckpoint.convert("run", destination, dtype=dtype)
    assert_same(dscheckpoint.load(destination), {"w": ONE})
