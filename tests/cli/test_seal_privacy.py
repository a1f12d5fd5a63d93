"""A seal shows nobody what the folder hides, and a repair keeps owners and modes."""

import json
import os
import shutil
import stat
import subprocess
import tempfile
from pathlib import Path

import pytest

from .files import shards_of
from .test_seal import SEAL, flip
from .test_seal_inner import OLDER_SEAL

pytestmark = [
    pytest.mark.linux,
    pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users"),
]

OWNER, TEAM, STRANGER = 61001, 61002, 61003
SECRET = b"TOKEN=correct-horse-battery\n"


@pytest.fixture
def shared(model):
    """The model folder, in a place that every user can reach."""
    with tempfile.TemporaryDirectory() as top:
        os.chmod(top, 0o755)
        folder = Path(shutil.copytree(model, Path(top, "model")))
        for path in [folder, *folder.rglob("*")]:
            os.chown(path, OWNER, OWNER)
            path.chmod(0o755 if path.is_dir() else 0o644)
        yield folder


def write_secret(path, mode, group=OWNER):
    path.write_bytes(SECRET)
    os.chown(path, OWNER, group)
    path.chmod(mode)


def run_as(user, command, groups=(), **options):
    options |= {"user": user, "group": user, "extra_groups": groups, "cwd": "/"}
    return subprocess.run(command, capture_output=True, **options)


def visible_to(user, folder, groups=()):
    """All bytes that the user can read below `folder`."""
    paths = [path for path in folder.rglob("*") if path.is_file()]
    return run_as(user, ["cat", *paths], groups).stdout


def can_inspect(cli, user, path):
    with open(cli.binary, "rb") as program:  # its folder may be closed to that user
        command = [f"/proc/self/fd/{program.fileno()}", "inspect", "--digest", path]
        return run_as(user, command, pass_fds=[program.fileno()]).returncode == 0


def access(path):
    status = path.stat()
    return status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)


def objects_about(seal, name):
    """The shards and parity files whose content depends on the sealed file `name`."""
    shards = json.loads((seal / "manifest.json").read_text())["shards"]
    own = {i for i, shard in enumerate(shards) if shard.get("sealed", {}).get("path") == name}
    for index, shard in enumerate(shards):
        covered = {index - distance for distance in shard.get("xor_parity", {}).get("covers", [])}
        if index in own or own & covered:
            yield from seal.glob(shard["name"].replace(".shard", ".*"))


@pytest.mark.parametrize("umask", [0o022, 0o077])
@pytest.mark.parametrize("small_count", [0, 40])
def test_a_private_file_stays_private_and_the_weights_stay_loadable(
    cli, shared, small_count, umask
):
    for number in range(small_count):
        shutil.copy(shared / "config.json", shared / f"{number}.json")
    write_secret(shared / ".env", 0o600)
    write_secret(shared / "team.env", 0o640, TEAM)
    cli.ok("seal", shared, "--parity", "50%", umask=umask)
    for name, mode, group in [(".env", 0o600, OWNER), ("team.env", 0o640, TEAM)]:
        assert {access(path) for path in objects_about(shared / SEAL, name)} == {
            (OWNER, group, mode)
        }
    assert SECRET not in visible_to(STRANGER, shared)
    assert can_inspect(cli, STRANGER, shared / "model.safetensors")
    assert not cli.ok("seal", shared)["renewed"]


def test_a_private_subfolder_hides_its_names_and_comes_back_private(cli, shared):
    write_secret(shared / "tokenizer" / "merger-plans.txt", 0o644)
    (shared / "tokenizer").chmod(0o700)
    assert (
        "by itself first" in cli.ok("seal", shared, "--parity", "50%")["statistics"]["warnings"][0]
    )
    assert can_inspect(cli, OWNER, shared / "model.safetensors")
    for harm in (
        lambda: (shared / "tokenizer" / "merger-plans.txt").write_bytes(SECRET[:-1] + b"\0"),
        lambda: shutil.rmtree(shared / "tokenizer"),
    ):
        harm()
        cli.ok("repair", shared)
        assert (shared / "tokenizer" / "merger-plans.txt").read_bytes() == SECRET
        visible = visible_to(STRANGER, shared)
        assert SECRET[:-1] not in visible and b"merger-plans" not in visible
        assert access(shared / "tokenizer") == (OWNER, OWNER, 0o700)

    for path in (shared / "tokenizer", shared):  # as the warning advises
        cli.ok("seal", path)
    assert can_inspect(cli, STRANGER, shared / "model.safetensors")
    assert b"merger-plans" not in visible_to(STRANGER, shared)


def test_a_link_into_a_private_folder_is_private(cli, shared):
    vault = shared.with_name("vault")
    vault.mkdir(0o700)
    write_secret(vault / "key", 0o644)
    (shared / "key").symlink_to(vault / "key")
    cli.ok("seal", shared, "--parity", "50%")
    (vault / "key").write_bytes(b"\0")
    cli.ok("repair", shared)
    assert (shared / "key").read_bytes() == SECRET
    assert SECRET not in visible_to(STRANGER, shared)


@pytest.mark.parametrize("older", [False, True])
def test_sealing_again_follows_a_file_that_has_become_private(cli, shared, older):
    folder = Path(shutil.copytree(OLDER_SEAL, shared / "older")) if older else shared
    name = "noise" if older else "config.json"
    if older:
        shutil.rmtree(folder / "last")
    else:
        cli.ok("seal", folder, "--parity", "50%")
    (folder / name).chmod(0o600)
    assert cli.ok("seal", folder)["renewed"]
    assert {access(path)[2] for path in objects_about(folder / SEAL, name)} == {0o600}


def test_a_lost_file_is_private_if_its_seal_does_not_know_its_mode(cli):
    folder = Path(shutil.copytree(OLDER_SEAL, "older"))
    (folder / "noise").unlink()
    cli.ok("repair", folder)
    assert access(folder / "noise")[2] == 0o600


@pytest.mark.parametrize("kind", ["seal", "checkpoint"])
@pytest.mark.parametrize("lose", [False, True])
def test_a_repair_by_root_keeps_each_owner_group_and_mode(cli, shared, kind, lose):
    folder = shared if kind == "seal" else shared.with_name("ckpt")
    (shared / "model.safetensors").chmod(0o640)
    os.chown(shared / "model.safetensors", STRANGER, TEAM)
    if kind == "seal":
        cli.ok("seal", shared, "--parity", "50%")
        shard, manifest = shards_of(shared / SEAL)[-2], shared / SEAL / "manifest.json"
        paths = [shared / ("config.json" if lose else "model.safetensors")]
    else:
        cli.ok("save", shared, folder, "--parity", "50%", "--shard-size=16K", "--block-size=4K")
        for path in folder.iterdir():
            os.chown(path, STRANGER, TEAM)
            path.chmod(0o640)
        shard, manifest, paths = shards_of(folder)[0], folder / "manifest.json", []
    paths += [shard, shard.with_suffix(".parity"), manifest, *manifest.parent.glob("*.spare")]
    for path in paths:
        if not path.exists() or (lose and kind == "seal" and path == shard):
            continue
        before = access(path)
        path.unlink() if lose else flip(path, 600)
        cli.ok("repair", folder)
        assert access(path) == before, path
