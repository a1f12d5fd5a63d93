"""Signals, kills, and processes that race for one path."""

import random
import shutil
import signal
import time
from pathlib import Path

import pytest

from .files import MIB, names_in, random_tensors, sha256, shards_of, tree, write_safetensors
from .program import CRAWL, INCOMPLETE, USAGE, WINE

SMALL_SHARDS = ["--block-size", "16K", "--shard-size", "256K"]


@pytest.fixture
def versions():
    """Four models with the same names and sizes, and different bytes."""
    for seed in range(4):
        write_safetensors(f"v{seed}/model.safetensors", random_tensors({"w": MIB}, seed))
        Path(f"v{seed}/step").write_text(str(seed))
    return [f"v{seed}" for seed in range(4)]


def held_version(cli, checkpoint):
    cli.ok("verify", checkpoint)
    cli.ok("load", checkpoint, "held")
    version = "v" + Path("held/step").read_text()
    assert tree("held") == tree(version)
    shutil.rmtree("held")
    return version


def duration(cli, *arguments):
    started = time.monotonic()
    cli.ok(*arguments)
    return time.monotonic() - started


def killed_after(cli, seconds, *arguments):
    """Whether the run had reported success by the time of the kill."""
    process = cli.start(*arguments)
    time.sleep(seconds)
    process.kill()
    stdout, stderr = process.communicate()
    assert process.returncode in (0, -signal.SIGKILL), stderr
    return stdout != b""


@pytest.mark.linux
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=repr)
def test_a_signal_cleans_up_and_gives_its_exit_code(cli, large, number):
    cli.ok("save", large, "ckpt", "--block-size", "4K")
    before = tree(".")
    for arguments in [
        f"save {large.name} new/ckpt",
        f"save {large.name} ckpt --overwrite",
        "load ckpt out",
        "load ckpt out.safetensors",
        "verify ckpt ckpt",
    ]:
        process = cli.frozen(
            *arguments.split(), *CRAWL, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)
        )
        process.send_signal(number)
        report = cli.thaw(process)
        assert (report["exit_code"], report["error"]["kind"]) == (128 + number, "interrupted")
    assert tree(".") == before


@pytest.mark.linux
def test_a_hangup_is_ignored_under_nohup(cli, large):
    options = {"preexec_fn": lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)}
    process = cli.frozen("save", large, "ckpt", "--block-size", "16K", **options)
    process.send_signal(signal.SIGHUP)
    assert cli.thaw(process)["ok"]


def test_a_killed_first_save_is_incomplete_and_can_be_run_again(cli, large, model):
    process = cli.frozen("save", large, "ckpt", *CRAWL)
    process.kill()
    process.wait()
    cli.fails(INCOMPLETE, "verify", "ckpt")
    cli.fails(INCOMPLETE, "verify", "--recursive", ".")
    cli.ok("save", model, "ckpt")
    cli.ok("load", "ckpt", "restored")
    assert tree("restored") == tree(model)


@pytest.mark.parametrize("kills", [30, pytest.param(1000, marks=pytest.mark.slow)])
def test_a_kill_at_any_moment_leaves_the_old_or_the_new_checkpoint(cli, versions, backend, kills):
    generator = random.Random(3)
    options = ["ckpt", "--overwrite", *SMALL_SHARDS, *backend]
    old = versions[0]
    reach = duration(cli, "save", old, *options)
    survivors = set()
    for _ in range(kills):
        new = generator.choice([version for version in versions if version != old])
        reported = killed_after(cli, reach * generator.uniform(0.5, 1.5), "save", new, *options)
        held = held_version(cli, "ckpt")
        assert held == new if reported else held in (old, new)
        survivors.add("new" if held == new else "old")
        # Steers the kills towards the commit, whatever the speed of the machine.
        reach *= 0.8 if held == new else 1.25
        old = held
    assert survivors == {"old", "new"}


@pytest.mark.parametrize("name", ["out", "out.safetensors"])
def test_a_killed_load_leaves_its_output_whole_or_absent(cli, versions, name):
    generator = random.Random(4)
    cli.ok("save", versions[0], "ckpt", *SMALL_SHARDS)
    reach = duration(cli, "load", "ckpt", name)
    digest = tree if Path(name).is_dir() else sha256
    outcomes = set()
    for number in range(30):
        output = Path(f"{number}-{name}")
        reported = killed_after(cli, reach * generator.uniform(0.5, 1.5), "load", "ckpt", output)
        if reported or output.exists():
            assert digest(output) == digest(name)
        outcomes.add(output.exists())
        reach *= 0.8 if output.exists() else 1.25
    assert outcomes == {True, False}


def test_racing_first_saves_have_exactly_one_winner(cli, versions):
    for number in range(8):
        path = f"ckpt{number}"
        racers = {v: cli.start("save", "--json", v, path, *SMALL_SHARDS) for v in versions}
        reports = {version: cli.finish(process) for version, process in racers.items()}
        assert sorted(report["exit_code"] for report in reports.values()) == [0] + [USAGE] * 3
        assert reports[held_version(cli, path)]["ok"]
        assert len(names_in(path)) == len(cli.ok("inspect", path)["shards"]) + 1


def test_racing_overwrites_leave_one_whole_checkpoint_that_reported_success(cli, versions):
    for _ in range(8):
        options = ["ckpt", "--overwrite", *SMALL_SHARDS]
        racers = {version: cli.start("save", "--json", version, *options) for version in versions}
        reports = {version: cli.finish(process) for version, process in racers.items()}
        assert {report["exit_code"] for report in reports.values()} <= {0, USAGE}
        assert reports[held_version(cli, "ckpt")]["id"] == cli.ok("inspect", "ckpt")["id"]


def test_a_save_that_was_overtaken_does_not_replace_the_winner(cli, large, versions):
    slower = cli.frozen("save", large, "ckpt", "--block-size", "16K", "--queue-depth", "1")
    faster = cli.report("save", versions[0], "ckpt")
    assert sorted([faster["exit_code"], cli.thaw(slower)["exit_code"]]) == [0, USAGE]
    (entry,) = cli.ok("verify", "ckpt")["checkpoints"]
    assert (entry["bytes_checked"] < 2 * MIB) == faster["ok"]


@pytest.mark.parametrize("command", ["verify ckpt", "load ckpt out"])
def test_a_reader_whose_checkpoint_is_replaced_is_not_told_of_damage(cli, large, model, command):
    cli.ok("save", large, "ckpt", "--block-size", "16K", "--shard-size", "4M")
    old_shards = shards_of("ckpt")
    reader = cli.frozen(*command.split(), *CRAWL)
    cli.ok("save", model, "ckpt", "--overwrite")
    # Under Wine, those that the reader has open keep their names until it closes them.
    assert sum(shard.exists() for shard in old_shards) <= (2 if WINE else 0)
    report = cli.thaw(reader)
    assert not any(shard.exists() for shard in old_shards)
    assert report["exit_code"] == INCOMPLETE
    assert "replaced" in report["error"]["message"]
    assert not Path("out").exists()
