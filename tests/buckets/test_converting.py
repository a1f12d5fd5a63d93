"""Conversions, averages and pruning, from a bucket and into one."""

import io
from pathlib import Path

import pytest
import safetensors.torch
import torch

import dscheckpoint
from dscheckpoint import DamagedError, ExistsError, UsageError
from python.support import MIB, assert_same
from python.zero_folders import write_zero_3

from .support import on_each_server
from .test_foreign import upload


def state_of(step, count=1000):
    return {
        "model": {"w": torch.arange(2.0 * count).view(2, -1).T + step},
        "optimizer": torch.ones(9),
    }


@on_each_server
def test_a_run_in_a_bucket_is_converted_averaged_and_pruned_there(server, url):
    count = 3 * MIB  # so that an upload has several parts
    with dscheckpoint.Manager(f"{url}/run") as run:
        for step in (1, 3):
            run.save(step, state_of(step, count))
    dscheckpoint.convert(f"{url}/run", f"{url}/last.pt")
    assert_same(torch.load(io.BytesIO(server.get(f"{url}/last.pt"))), state_of(3, count))
    with pytest.raises(ExistsError):
        dscheckpoint.convert(f"{url}/run", f"{url}/last.pt")

    assert dscheckpoint.prune(f"{url}/run", "optimizer", 1).dropped_bytes == {1: 36}
    Path("base").mkdir()
    Path("base/config.json").write_text("{}")
    for overwrite in (False, True):
        with pytest.warns(dscheckpoint.CheckpointWarning, match="pruned"):
            dscheckpoint.average(f"{url}/run", f"{url}/mean", overwrite, last=2, config_from="base")
    assert server.names(f"{url}/mean") == ["config.json", "model.safetensors"]
    mean = safetensors.torch.load(server.get(f"{url}/mean/model.safetensors"))
    assert_same(mean, state_of(2, count)["model"])


def test_a_manager_prunes_in_a_bucket(url):
    with dscheckpoint.Manager(url, drop="optimizer", keep_whole=2) as run:
        for step in range(1, 8):
            run.save(step, state_of(step))
        assert [each.step for each in run.steps() if not each.pruned] == [6, 7]
        assert_same(run.restore_latest(), (7, state_of(7)))
        with pytest.raises(dscheckpoint.IncompleteError, match="pruned"):
            run.restore(2)


def test_a_zero_folder_in_a_bucket_is_merged_and_damage_there_leaves_no_object(server, url):
    weights = {"a": torch.randn(301, 7), "b": torch.randn(5)}
    write_zero_3(weights, Path("zero"), 4)
    remote = upload(server, Path("zero"), url)
    dscheckpoint.convert(remote, "out.pt")
    assert_same(dict(torch.load("out.pt")), weights)

    key = f"{remote}/tag/zero_pp_rank_2_mp_rank_00_optim_states.pt"
    content = bytearray(server.get(key))
    content[content.index(weights["a"].flatten()[1100].numpy().tobytes())] ^= 1
    server.put(key, bytes(content))
    for options in ({}, {"max_file_size": 100}):
        with pytest.raises(DamagedError):
            dscheckpoint.convert(remote, f"{url}/out/model.safetensors", **options)
    with pytest.raises(UsageError, match="too large"):
        torch.save({"w": torch.tensor([1e9])}, "large.pt")
        dscheckpoint.convert("large.pt", f"{url}/out/model.safetensors", dtype="f16")
    assert server.names(f"{url}/out") == []


def test_no_output_replaces_its_source_or_a_checkpoints_file(server, url):
    weights = {"w": torch.ones(2)}
    dscheckpoint.save({}, f"{url}/ckpt", sealed={"model.safetensors": weights})
    safetensors.torch.save_file(weights, "w.safetensors")
    remote = upload(server, Path("w.safetensors"), url)
    for destination in (remote, f"{url}/ckpt/model.safetensors"):
        with pytest.raises((ExistsError, UsageError), match="both a source|part of a checkpoint"):
            dscheckpoint.convert(remote, destination, overwrite=True, dtype="f16")
    assert dscheckpoint.verify(f"{url}/ckpt")
