"""Every operation, on real servers."""

import itertools
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import dscheckpoint
from cli.files import tree, write_sparse_safetensors
from cli.program import Program
from cli.test_models import download
from dscheckpoint import UsageError
from python.support import MIB, assert_same, exit_code, names_in, noise, started

from .support import TWO_PARTS, generation, litter, number_at, on_each_server


@on_each_server
def test_the_contract_of_every_store(server, url, cli_binary):
    variables = os.environ | {"DSCHECKPOINT_TEST_BUCKET": url}
    suite = [cli_binary.with_name("unit_tests"), "[store]"]
    result = subprocess.run(suite, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:]
    assert server.names(url)


@pytest.mark.models
@on_each_server
def test_gpt2_goes_to_a_bucket_and_back(url, cli):
    gpt2 = download("openai-community/gpt2")
    assert (
        cli("save", gpt2, url)["stored_bytes"] < 0.9 * (gpt2 / "model.safetensors").stat().st_size
    )
    cli("load", url, "back")
    assert tree("back") == tree(gpt2)
    shutil.rmtree("back")
    for source, destination in itertools.pairwise([url, "a", f"{url}-again", "b"]):
        cli("copy", source, destination)
    cli("load", "b", "back")
    assert tree("back") == tree(gpt2)


@on_each_server
@pytest.mark.parametrize("key", ["a b+c%20d", "é/步数", "?x=1&y#z", "<a>'\"*~", "tab\tend"])
def test_a_key_may_hold_any_character(server, url, key):
    url = f"{url}/{key}"
    with dscheckpoint.Manager(url + "/", keep_last=1, incremental=True) as run:
        for step in (1, 2):
            result = run.save(step, generation(7, TWO_PARTS))
        assert result.reused_bytes > TWO_PARTS
        assert [each.path for each in run.steps()] == [run.path_of(2)] == [f"{url}/step-00000002"]
        assert number_at(run.path_of(2)) == 7
    assert len(server.names(url)) == 3 and names_in(".") == []


def test_a_whole_bucket_may_be_a_run(server, cli):
    server.client.create_bucket(Bucket="whole")
    with dscheckpoint.Manager("s3://whole/", keep_last=1) as run:
        for step in (1, 2):
            run.save(step, step)
    (found,) = cli("verify", "--recursive", "s3://whole")["checkpoints"]
    assert found["path"] == "s3://whole/step-00000002"


def test_a_part_of_a_checkpoint_is_read_by_ranges(url):
    state = {"a": noise(8 * MIB).reshape(8, -1), "b": noise(8 * MIB, 1)}
    dscheckpoint.save_async(state, url, sealed={"config.json": "{}"})
    reader = dscheckpoint.Reader(url)  # which waits for the save
    assert_same(reader.load(only="a", slices={"a": np.s_[3:4]}), {"a": state["a"][3:4]})
    assert reader.statistics.bytes_read < 1.1 * MIB and reader.read_file("config.json") == b"{}"
    assert_same(reader.load(), state)
    assert reader.statistics.transfers < 16  # neighbouring blocks come together


@on_each_server
def test_the_commands_find_damage_and_mend_it(server, url, cli):
    with dscheckpoint.Manager(f"{url}/run", parity="2%") as run:
        for step in (1, 2):
            run.save(step, generation(step, TWO_PARTS))
        first, second = map(run.path_of, (1, 2))
    server.put(f"{url}/other/model.pt", b"")
    assert cli("diff", first, second, exit_code=1)["differences"]
    assert cli("inspect", first)["tensors"][0]["name"] == "w"
    server.flip(second)
    report = cli("verify", "--recursive", url, exit_code=1)
    assert [each["ok"] for each in report["checkpoints"]] == [False, True, False]
    assert report["faults"][0]["kind"] == "damaged"
    assert cli("latest", "--verify", f"{url}/run")["path"] == first
    with pytest.warns(dscheckpoint.CheckpointWarning, match="passing over step 2"):
        assert dscheckpoint.Manager(f"{url}/run").restore_latest()[0] == 1
    assert dscheckpoint.repair(second).repaired and number_at(second) == 2
    assert [each["status"] for each in cli("list", f"{url}/run")["steps"]] == 2 * ["complete"]


def test_doctor_and_bench_leave_nothing(server, url, cli):
    assert [each["status"] for each in cli("doctor", url)["checks"]] == 6 * ["ok"]
    (result,) = cli("bench", url, "--write-size=20M", "--validate", "--loops=2")["results"]
    assert result["read_bytes"] == 20 * MIB and server.names(url) == []


@on_each_server
def test_listings_go_past_a_thousand_keys(server, url):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: server.put(f"{url}/notes {n}+", b"mine"), range(1100)))
    with dscheckpoint.Manager(url, keep_last=1) as run:
        for step in (1, 2):
            run.save(step, generation(step))
    assert dscheckpoint.Manager(url).restore_latest()[0] == 2
    assert len(server.names(url)) == 1103


def test_memory_does_not_grow_with_the_size(url, cli_binary):
    write_sparse_safetensors(Path("in.safetensors"), 800 * MIB)
    for command in (("save", "in.safetensors", url, "--compress=none"), ("verify", url)):
        assert Program(cli_binary).peak_bytes(*command) < 300 * MIB


def test_a_forked_child_and_its_parent_both_go_on(url):
    dscheckpoint.save(generation(1), f"{url}/a")
    pending = dscheckpoint.save_async(generation(2, TWO_PARTS), f"{url}/b")
    child = started(lambda: dscheckpoint.save(generation(number_at(f"{url}/a") + 2), f"{url}/c"))
    assert all(number_at(f"{url}/a") == 1 for _ in range(20))
    assert exit_code(child) == 0 and pending.wait()
    assert [number_at(f"{url}/{name}") for name in "bc"] == [2, 3]


def test_the_stand_in_for_torch_overwrites(server, url):
    with pytest.raises(FileNotFoundError):
        dscheckpoint.torch.load(url)
    for epoch in (1, 2):
        dscheckpoint.torch.save(torch.tensor(epoch), url)
    assert dscheckpoint.torch.load(url) == 2 and litter(server, url) == []


@pytest.mark.parametrize("background", [False, True])
def test_lightnings_plugin_saves_loads_and_removes(server, url, background):
    from dscheckpoint.lightning import CheckpointIO

    plugin = CheckpointIO(background=background)
    for name, epoch in (("a", 1), ("b", 2), ("b", 3)):
        plugin.save_checkpoint({"epoch": epoch}, f"{url}/{name}.ckpt")
    for name in ("a", "never"):
        plugin.remove_checkpoint(f"{url}/{name}.ckpt")
    assert plugin.load_checkpoint(f"{url}/b.ckpt") == {"epoch": 3}
    assert server.names(url) == ["b.ckpt/manifest.json"] and names_in(".") == []


def test_other_peoples_objects_are_neither_replaced_nor_removed(server, url):
    server.put(f"{url}/a/manifest.json", b"{}")
    with pytest.raises(dscheckpoint.ExistsError, match="another program's"):
        dscheckpoint.save(1, f"{url}/a", overwrite=True)
    theirs = [f"{32 * 'a'}{end}" for end in ("-00000.shard", ".pending")]
    for name in theirs:
        server.put(f"{url}/b/{name}", b"theirs")
    for number in (1, 2):
        dscheckpoint.save(generation(number), f"{url}/b", overwrite=True)
    assert litter(server, f"{url}/b") == theirs


@pytest.mark.parametrize("name", ["format-1", "format-1-planes", "format-1-sealed"])
def test_a_folder_that_was_uploaded_as_it_is_opens_and_is_replaced(server, url, cli, name):
    fixture = Path(__file__).parents[1] / "fixtures" / name
    for path in filter(Path.is_file, fixture.rglob("*")):
        server.put(f"{url}/{path.relative_to(fixture)}", path.read_bytes())
    assert dscheckpoint.verify(url) and not cli("diff", fixture, url)["differences"]
    dscheckpoint.save(generation(1), url, overwrite=True)
    assert not [each for each in litter(server, url) if each.endswith(".shard")]


@pytest.mark.parametrize("rest", ["", "/x", "b//x", "b/../x", "key:secret@b/x", "b/" + 1100 * "x"])
def test_a_bad_url_is_refused(server, rest):
    with pytest.raises(UsageError) as caught:
        dscheckpoint.save(1, f"s3://{rest}")
    assert "secret" not in str(caught.value) and names_in(".") == []


@pytest.mark.parametrize("server", ["garage"], indirect=True)
def test_a_server_that_ignores_conditions_needs_the_word_that_there_is_one_writer(
    server, url, cli, monkeypatch
):
    with pytest.raises(UsageError, match="DSCHECKPOINT_S3_SINGLE_WRITER=1"):
        dscheckpoint.save(generation(1), url)
    assert server.names(url) == []
    assert cli("doctor", url, exit_code=2)["checks"][-1]["check"] == "conditions"
    monkeypatch.setenv("DSCHECKPOINT_S3_SINGLE_WRITER", "1")
    for number in (1, 2):
        result = dscheckpoint.save(generation(number, TWO_PARTS), url, overwrite=True)
    assert result.statistics.fallbacks and number_at(url) == 2 and litter(server, url) == []
    with pytest.raises(dscheckpoint.ExistsError):
        dscheckpoint.save(3, url)
