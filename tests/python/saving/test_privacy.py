"""Nothing that is written is readable by more people than its source, or than what it replaces."""

import dataclasses
import os
import stat
import struct
import subprocess
import tempfile
import traceback
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import dscheckpoint
from dscheckpoint import PerRank

from ..ranks.test_ranks import in_group

STATE = {"w": np.arange(5000, dtype=np.float32)}
ORDINARY, GROUP, PRIVATE = {0o755, 0o644}, {0o750, 0o640}, {0o700, 0o600}
TEAM, STRANGERS = 4001, 4002

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="gives files to other groups")


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def cli(cli_binary):
    return lambda *arguments: subprocess.run([cli_binary, *arguments, "--quiet"], check=True)


def modes(path):
    return {
        stat.S_IMODE(each.stat().st_mode) & 0o777 for each in [Path(path), *Path(path).rglob("*")]
    }


def weights(path, mode=0o644):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_bytes(safetensors.numpy.save(STATE))
    os.chmod(path, mode)
    return Path(path)


def close(folder):
    for each in [Path(folder), *Path(folder).rglob("*")]:
        each.chmod(0o700 if each.is_dir() else 0o600)


@pytest.mark.parametrize(
    ("mode", "expected"), [(0o644, ORDINARY), (0o640, GROUP), (0o600, PRIVATE), (0o604, PRIVATE)]
)
def test_every_copy_of_a_file_is_as_private_as_the_file(cli, mode, expected):
    source = weights("m/model.safetensors", mode)
    cli("save", "m", "deep/saved", "--parity", "50%")
    cli("convert", source, "converted")
    cli("convert", source, "converted.npz")
    cli("copy", "deep/saved", "copied")
    cli("load", "deep/saved", "loaded")
    cli("load", "deep/saved", "salvaged", "--salvage")
    cli("verify", "deep/saved", "--report", "report.html")
    dscheckpoint.save(STATE, "attached", files={"a": source})
    dscheckpoint.save_async(STATE, "sealed", sealed={"sub": Path("m")}).wait()
    with dscheckpoint.Manager("run", mirror="mirror") as run:
        run.save(1, STATE, files={"a": source})
    for path in "deep/saved", "converted", "copied", "loaded", "salvaged", "attached", "sealed":
        assert modes(path) == expected, path
    assert modes("run/step-00000001") == modes("mirror/step-00000001") == expected
    assert modes("converted.npz") == modes("report.html") == {min(expected)}
    assert stat.S_IMODE(os.stat("deep").st_mode) == 0o755


@pytest.fixture
def open_folder():
    """Unlike pytest's own folders, it can be entered by everybody."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        os.chmod(name, 0o755)
        yield Path(name)


def test_a_source_in_a_closed_folder_is_private_once_it_leaves_that_folder(cli, open_folder):
    source = weights(open_folder / "home" / "model.safetensors")
    source.parent.chmod(0o700)
    (open_folder / "link.safetensors").symlink_to(source)
    cli("save", source, open_folder / "outside")
    cli("save", open_folder / "link.safetensors", open_folder / "linked")
    cli("save", source, source.parent / "inside")
    assert modes(open_folder / "outside") == modes(open_folder / "linked") == PRIVATE
    assert modes(source.parent / "inside") == ORDINARY


@needs_root
def test_only_the_sources_own_group_gets_access(cli):
    os.chown(weights("w.safetensors", 0o640), 0, TEAM)
    for name, group in ("team", TEAM), ("strangers", STRANGERS):
        os.mkdir(name)
        os.chown(name, 0, group)
        os.chmod(name, 0o2775)
        cli("save", "w.safetensors", f"{name}/c")
    assert modes("team/c") == GROUP and os.stat("team/c/manifest.json").st_gid == TEAM
    assert modes("strangers/c") == PRIVATE


def test_a_default_acl_passes_on_only_what_the_source_allows(cli):
    anyone = 2**32 - 1
    entries = [(1, 7, anyone), (4, 0, anyone), (8, 5, TEAM), (16, 5, anyone), (32, 0, anyone)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *each) for each in entries)
    os.mkdir("shared")
    try:
        os.setxattr("shared", "system.posix_acl_default", acl)
    except (OSError, AttributeError):
        pytest.skip("the file system has no ACLs")
    for _ in range(2):
        dscheckpoint.save(STATE, "shared/c", overwrite=True)
    assert modes("shared/c") == GROUP  # the group's bits are the ACL's mask

    cli("load", "shared/c", "out")  # here they would admit the owning group
    cli("save", weights("w.safetensors", 0o640), "shared/from_outside")
    assert modes("out") == modes("shared/from_outside") == PRIVATE


@pytest.mark.parametrize("closed", ["manifest.json", "*.shard", "sub/config.json"])
def test_an_overwrite_is_as_private_as_what_it_replaces(closed):
    dscheckpoint.save(STATE, "c", sealed={"sub/config.json": "old"})
    next(Path("c").glob(closed)).chmod(0o600)
    dscheckpoint.save(STATE, "c", overwrite=True, sealed={"sub/config.json": "new"}, parity=0.5)
    assert {modes(each).pop() for each in Path("c").rglob("*") if each.is_file()} == {0o600}


def test_an_export_narrows_only_the_file_that_replaces_a_private_one(cli):
    dscheckpoint.save({}, "c", files={".env": "new", "config.json": "new"})
    os.mkdir("out")
    Path("out/.env").touch(0o600)
    cli("load", "c", "out", "--overwrite")
    assert (modes("out/.env"), modes("out/config.json")) == ({0o600}, {0o644})


def test_an_incremental_save_shares_no_public_file_with_a_private_checkpoint():
    dscheckpoint.save(STATE, "base")
    secret = weights("w.safetensors", 0o600)
    dscheckpoint.save(STATE, "private", base="base", files={"a": secret})
    assert (modes("base"), modes("private")) == (ORDINARY, PRIVATE)

    close("base")
    assert dscheckpoint.save(STATE, "next", base="base").reused_bytes > 0
    assert modes("next") == PRIVATE


def test_one_private_step_does_not_close_the_others_in_a_copy():
    run = dscheckpoint.Manager("run")
    for step in 1, 2:
        run.save(step, STATE)
    close(run.path_of(1))
    dscheckpoint.copy("run", "backup")
    assert [modes(each) for each in sorted(Path("backup").glob("step-*"))] == [PRIVATE, ORDINARY]


def test_all_ranks_keep_to_what_they_replace_and_the_manifest_to_each_ranks_source():
    secret = weights("w.safetensors", 0o600)
    dscheckpoint.save(STATE, "replaced")
    close("replaced")

    def work(group):
        state = {"w": PerRank(STATE["w"] + group.rank)}
        dscheckpoint.save(state, "replaced", overwrite=True, group=group)
        files = {"a": PerRank(secret)} if group.rank == 1 else {}
        dscheckpoint.save(state, "new", files=files, group=group)

    in_group(work, 2)
    assert modes("replaced") == PRIVATE
    assert modes("new/manifest.json") == modes(next(Path("new").glob("*1.shard"))) == {0o600}


@pytest.mark.parametrize(
    "url", ["s3://bob:SECRET@bucket/x", "s3://bucket/x?X-Amz-Signature=SECRET", "ftp://a:SECRET@b"]
)
@pytest.mark.parametrize("spelling", [str, Path])
def test_no_call_shows_the_secret_in_a_url(url, spelling, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", "none")  # so that no request could ever be sent
    dscheckpoint.save(STATE, "c")
    for call in [
        dscheckpoint.load,
        dscheckpoint.Reader,
        dscheckpoint.verify,
        lambda place: dscheckpoint.verify(place, recursive=True),
        dscheckpoint.repair,
        dscheckpoint.seal,
        dscheckpoint.Manager,
        lambda place: dscheckpoint.Manager("run", mirror=place),
        lambda place: dscheckpoint.save(STATE, place),
        lambda place: dscheckpoint.save_async(STATE, place),
        lambda place: dscheckpoint.save(STATE, "new", base=place),
        lambda place: dscheckpoint.save(STATE, "new", files={"a": Path(place)}),
        lambda place: dscheckpoint.copy("c", place),
        lambda place: dscheckpoint.repair("c", copies=[place]),
    ]:
        try:
            report = call(spelling(url))
            assert not report.ok
            shown = str(dataclasses.asdict(report))
        except dscheckpoint.UsageError as error:
            shown = f"{error!r} {vars(error)} {traceback.format_exc()}"
        assert "SECRET" not in shown and "endpoint" not in shown
