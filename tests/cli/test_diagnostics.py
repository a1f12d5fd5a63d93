"""bench and doctor."""

import errno
import resource

import pytest

from .files import MIB, names_in
from .machine import limited, refusing
from .program import IO, USAGE, os_code


def statuses(report):
    return {check["check"]: check["status"] for check in report["checks"]}


def test_bench_moves_the_bytes_that_it_reports_and_leaves_nothing(cli, work, backend):
    report = cli.ok("bench", ".", "--write-size", "3M", "--loops", "2", *backend)
    (result,) = report["results"]
    assert result["written_bytes"] == result["read_bytes"] == 3 * MIB
    assert report["statistics"]["bytes_written"] == report["statistics"]["bytes_read"] == 6 * MIB
    assert names_in(work) == []


@pytest.mark.parametrize("dash", "-_")
def test_bench_takes_deepspeeds_options_in_both_spellings(cli, work, dash):
    (work / "in_put").write_bytes(b"x" * (MIB + 5))
    options = (
        "--read_file=in_put --write_file out --write_size 2M --block_size 64K --queue_depth 12 "
        "--threads 2 --io_parallel 3 --single_submit --overlap_events --validate --loops 1"
    )
    spelled = options.replace("_", dash).replace("in-put", "in_put").split()
    (result,) = cli.ok("bench", *spelled)["results"]
    assert (result["block_size"], result["queue_depth"], result["threads"]) == (65536, 12, 6)
    assert (result["read_bytes"], result["written_bytes"]) == (MIB, 2 * MIB)
    assert (work / "out").stat().st_size == 2 * MIB
    assert (work / "in_put").read_bytes() == b"x" * (MIB + 5)


def test_bench_overwrites_no_file_unasked(cli, work):
    (work / "mine").write_text("precious")
    arguments = ["bench", "--write-file", "mine", "--write-size", "8K"]
    assert cli.fails(USAGE, *arguments)["kind"] == "exists"
    cli.fails(USAGE, *arguments, "--tune")
    assert (work / "mine").read_text() == "precious"
    cli.ok(*arguments, "--overwrite")
    assert (work / "mine").stat().st_size == 8192


def test_bench_with_only_a_file_to_read_writes_nothing(cli, work):
    (work / "input").write_bytes(bytes(8192))
    assert cli.ok("bench", "--read-file", "input")["statistics"]["bytes_written"] == 0


def test_tune_sweeps_each_setting_and_picks_one_of_its_runs(cli):
    report = cli.ok("bench", ".", "--tune", "--write-size", "1M")
    for setting in ("block_size", "queue_depth", "threads"):
        assert len({result[setting] for result in report["results"]}) >= 3
    assert report["best"] in report["results"]


@pytest.mark.parametrize(
    "arguments", [[], [".", "--loops", "0"], [".", "--overlap-events", "--lock-step"]]
)
def test_bench_refuses_what_makes_no_sense(cli, arguments):
    cli.fails(USAGE, "bench", *arguments)


def test_bench_on_a_full_disk_fails_and_cleans_up(cli, mount):
    disk = mount("tmpfs", MIB)
    assert cli.fails(IO, "bench", disk, "--write-size", "4M")["os_code"] == os_code(errno.ENOSPC)
    assert names_in(disk) == []


def test_doctor_tries_the_parent_of_a_new_folder_and_leaves_nothing(cli, work):
    found = statuses(cli.ok("doctor", "not/yet", "--need", "1M"))
    assert {"backend", "direct I/O", "alignment", "memory lock", "space"} < found.keys()
    assert found["rename"] == found["links"] == found["save"] == "ok"
    assert names_in(work) == []


def test_doctor_fails_without_the_space_needed(cli):
    report = cli.report("doctor", ".", "--need", "1000P")
    assert report["exit_code"] == IO
    assert [name for name, status in statuses(report).items() if status == "failed"] == ["space"]


@pytest.mark.parametrize(
    ("check", "call"),
    [("backend", "io_uring"), ("preallocation", "fallocate"), ("links", "link")],
)
def test_doctor_names_what_falls_back(cli, check, call):
    assert statuses(cli.ok("doctor", ".", **refusing(call)))[check] == "fallback"


@pytest.mark.linux
def test_doctor_sees_that_ramfs_has_no_direct_io(cli, mount):
    assert statuses(cli.ok("doctor", mount("ramfs", MIB)))["direct I/O"] == "fallback"


def test_doctor_fails_where_a_save_would(cli):
    report = cli.report("doctor", ".", **limited(resource.RLIMIT_FSIZE, 65536))
    assert (report["exit_code"], statuses(report)["save"]) == (IO, "failed")
