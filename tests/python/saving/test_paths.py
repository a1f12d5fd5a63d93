"""What a typed path means, in the package and in the program."""

import os
from pathlib import Path

import pytest

import dscheckpoint
from dscheckpoint import Manager, UsageError
from dscheckpoint.aio import aio_handle

from ..support import names_in

CALLS = {
    "save": lambda path: dscheckpoint.save(1, path),
    "save_async": lambda path: dscheckpoint.save_async(1, path).wait(),
    "Manager": lambda path: Manager(path).save(1, 1),
    "aio": lambda path: aio_handle().sync_pwrite(b"1", path),
}


@pytest.fixture
def home(work, monkeypatch):
    monkeypatch.setenv("HOME", str(work / "home"))
    (work / "home").mkdir()
    return work / "home"


@pytest.mark.parametrize("url", ["xyz://bucket/x", Path("s3://bucket/x")], ids=["str", "Path"])
@pytest.mark.parametrize("call", [*CALLS.values(), dscheckpoint.load], ids=[*CALLS, "load"])
def test_a_url_is_refused(call, url):
    with pytest.raises(UsageError, match="URL"):
        call(url)
    assert names_in(".") == []


def test_the_advice_for_a_folder_that_is_named_like_a_scheme_works():
    with pytest.raises(UsageError, match=r"write \./xyz:/"):
        dscheckpoint.save(1, "xyz:/x")
    dscheckpoint.save(1, "./xyz:/x")
    assert dscheckpoint.load(Path("xyz:/x").absolute()) == 1


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_tilde_is_the_home_folder_unless_that_name_exists(call, home):
    call("~/x")
    assert names_in(".") == ["home"] and names_in(home) == ["x"]
    os.mkdir("~")
    call("~/y")
    assert names_in("~") == ["y"] and names_in(home) == ["x"]


def test_every_reader_finds_what_was_saved_under_a_tilde(home, cli):
    state = {"w": bytes(range(256)) * 4000}
    dscheckpoint.save_async(state, "~/a")
    assert dscheckpoint.load("~/a") == state
    assert dscheckpoint.save(state, "~/b", base="~/a").reused_bytes > 0
    assert dscheckpoint.repair("~/a", "~/b").ok
    run = Manager("~/run")
    run.save(1, state)
    assert run.root == home / "run" and len(run.steps()) == 1
    cli("load", "~/a", "~/a.safetensors")
    cli("save", "~/a.safetensors", "~/c")
    cli("diff", "~/a", "~/c")
    cli("doctor", "~/new")
    assert cli("verify", "~/c")["checkpoints"][0]["path"] == str(home / "c")
    for command in ("list", "latest", "gc"):
        cli(command, "~/run")
    assert names_in(".") == ["home"]


@pytest.mark.parametrize("command", ["verify", "inspect", "list", "gc", "doctor", "bench"])
def test_the_program_refuses_a_url(command, cli):
    assert "URL" in cli(command, "xyz://bucket/x", exit_code=2)["error"]["message"]
    assert names_in(".") == []


def test_a_reader_keeps_its_checkpoint_when_the_working_directory_changes(monkeypatch):
    dscheckpoint.save(b"x" * 20_000, "ckpt")
    reader = dscheckpoint.Reader("ckpt")
    os.mkdir("elsewhere")
    monkeypatch.chdir("elsewhere")
    assert reader.load() == b"x" * 20_000
