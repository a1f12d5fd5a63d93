"""Real faults against the real binary: each ends in a true success or a precise error."""

import errno
import os
import random
import resource
import subprocess
from pathlib import Path

import pytest

from .files import MIB, names_in, shards_of, tree
from .machine import limited, refusing, unprivileged
from .program import CRAWL, DAMAGED, IO, os_code


def round_trip(cli, source, *arguments, folder=Path("."), **options):
    """The statistics of a save, an overwrite, a verify and a load, which must all succeed."""
    checkpoint = folder / "out"
    reports = [
        cli.ok("save", source, checkpoint, *arguments, **options),
        cli.ok("save", source, checkpoint, "--overwrite", "--verify", *arguments, **options),
        cli.ok("verify", checkpoint, *arguments, **options),
        cli.ok("load", checkpoint, folder / "restored", *arguments, **options),
    ]
    assert tree(folder / "restored") == tree(source)
    return [report["statistics"] for report in reports]


def assert_says_what_and_where(error, code, folder):
    assert error["os_code"] == os_code(code)
    assert error["path"].startswith(str(folder))
    assert None not in [error[key] for key in ["operation", "offset", "advice"]]
    assert error["bytes_done"] < error["bytes_expected"]


@pytest.mark.parametrize("kind", ["tmpfs", "ext4"])
@pytest.mark.parametrize("preallocation", [True, False], ids=["at once", "midway"])
def test_a_full_disk_fails_and_keeps_what_was_there(
    cli, model, large, mount, backend, kind, preallocation
):
    options = {} if preallocation else refusing("fallocate")
    cli.ok("save", large, "roomy")
    disk = mount(kind, 16 * MIB + 12288)
    cli.ok("save", model, disk / "ckpt")
    before = tree(disk)
    for arguments in [
        ["save", large, disk / "ckpt", "--overwrite"],
        ["save", large, disk / "new" / "ckpt", "--compress", "zstd"],
        ["load", "roomy", disk / "restored"],
        ["load", "roomy", disk / "merged.safetensors"],
    ]:
        error = cli.fails(IO, *arguments, *backend, **options)
        assert_says_what_and_where(error, errno.ENOSPC, disk)
        assert tree(disk) == before
    cli.ok("verify", disk / "ckpt")


def test_a_disk_that_fills_at_any_page_of_a_save_never_gives_a_false_success(cli, model, mount):
    disk = mount("tmpfs", MIB)
    outcomes = set()
    for free_pages in range(24):
        (disk / "filler").write_bytes(bytes(MIB - free_pages * 4096))
        report = cli.report("save", model, disk / "ckpt", "--compress", "none")
        outcomes.add(report["exit_code"])
        if report["ok"]:
            break
        assert (report["error"]["os_code"], names_in(disk)) == (os_code(errno.ENOSPC), ["filler"])
    assert outcomes == {IO, 0}
    cli.ok("load", disk / "ckpt", "restored")
    assert tree("restored") == tree(model)


@pytest.mark.parametrize("limit_bytes", [0, 20_480, 30_001])
def test_a_file_size_limit_is_an_error_and_not_a_signal(cli, checkpoint, backend, limit_bytes):
    before = tree(".")
    options = limited(resource.RLIMIT_FSIZE, limit_bytes)
    for arguments in ["save model ckpt --overwrite", "load ckpt out", "load ckpt out.safetensors"]:
        error = cli.fails(IO, *arguments.split(), *backend, **options)
        assert_says_what_and_where(error, errno.EFBIG, "")
        assert tree(".") == before


def test_a_read_only_folder_can_be_read_but_not_written(cli, checkpoint):
    user, options = unprivileged(cli)
    before = tree(checkpoint)
    checkpoint.chmod(0o555)
    try:
        for arguments in ["save model ckpt --overwrite", "save model ckpt/new", "load ckpt ckpt/x"]:
            assert user.fails(IO, *arguments.split(), **options)["os_code"] == errno.EACCES
        user.ok("verify", "ckpt", **options)
        user.ok("load", "ckpt", "restored", **options)
    finally:
        checkpoint.chmod(0o755)
    assert tree(checkpoint) == before


def test_an_unreadable_source_file_is_an_error_and_not_skipped(cli, model):
    user, options = unprivileged(cli)
    (model / "config.json").chmod(0)
    error = user.fails(IO, "save", "model", "out", **options)
    assert (error["path"], error["os_code"]) == ("model/config.json", errno.EACCES)
    assert not Path("out").exists()


def write_at(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(b"changed")


@pytest.mark.parametrize(
    "change",
    [
        lambda path: os.truncate(path, 24 * MIB),
        lambda path: write_at(path, 1000),
        lambda path: write_at(path, path.stat().st_size),
    ],
    ids=["truncated", "rewritten", "extended"],
)
def test_a_source_that_changes_during_a_save_fails_it(cli, large, checkpoint, change):
    before = tree(checkpoint)
    process = cli.frozen("save", large, checkpoint, "--overwrite", *CRAWL)
    change(large)
    report = cli.thaw(process)
    assert report["exit_code"] == DAMAGED
    assert report["error"]["path"] == str(large)
    assert tree(checkpoint) == before


@pytest.mark.parametrize("command", ["verify ckpt", "load ckpt out"])
def test_a_shard_truncated_while_it_is_read_is_damage(cli, large, backend, command):
    cli.ok("save", large, "ckpt", "--block-size", "4K", "--threads", "1")
    (shard,) = shards_of("ckpt")
    process = cli.frozen(*command.split(), *CRAWL, *backend)
    os.truncate(shard, 47 * MIB + 100)
    report = cli.thaw(process)
    assert report["exit_code"] == DAMAGED
    assert (report["error"]["path"], report["error"]["tensors"]) == (str(shard), ["large"])
    assert names_in(".") == ["ckpt", large.name]


@pytest.mark.parametrize("code", [errno.EPERM, errno.ENOSYS], ids=errno.errorcode.get)
def test_without_io_uring_auto_falls_back_and_says_why(cli, model, code):
    options = refusing("io_uring", code=code)
    for statistics in round_trip(cli, model, **options):
        assert statistics["backend"] == "threads"
        assert any("io_uring" in n and os.strerror(code) in n for n in statistics["fallbacks"])
    assert cli.run("verify", "out", "out", **options).stderr.count(b"note: io_uring") == 1
    assert cli.fails(IO, "save", model, "new", "--backend", "uring", **options)["os_code"] == code
    assert not Path("new").exists()


@pytest.mark.linux
def test_ramfs_works_through_the_page_cache_and_says_so(cli, model, mount, backend):
    for statistics in round_trip(cli, model, *backend, folder=mount("ramfs", MIB)):
        assert statistics["direct_io"] is False
        assert any("direct I/O" in note for note in statistics["fallbacks"])


def test_a_memlock_limit_of_64_kib_works_and_names_the_fallback(cli, model):
    Path("model/padding").write_bytes(bytes(2 * MIB))
    user, options = unprivileged(cli)
    options |= limited(resource.RLIMIT_MEMLOCK, 64 * 1024)
    for statistics in round_trip(user, "model", "--lock-memory", **options):
        assert statistics["memory_locked"] is False
        assert any("lock" in note for note in statistics["fallbacks"])


def test_2000_shards_and_300_files_fit_in_32_descriptors(cli):
    Path("in").mkdir()
    generator = random.Random(0)
    for number in range(300):
        Path("in", str(number)).write_bytes(generator.randbytes(27_310))
    options = limited(resource.RLIMIT_NOFILE, 32)
    sizes = ["--block-size", "4K", "--shard-size", "4K"]
    cli.ok("save", "in", "out", *sizes, "--threads", "2", **options)
    assert len(shards_of("out")) >= 2000
    cli.ok("verify", "out", "--threads", "2", **options)
    cli.ok("load", "out", "restored", "--threads", "2", **options)
    assert tree("restored") == tree("in")


def test_running_out_of_descriptors_at_any_point_is_survived_or_reported(cli, model, checkpoint):
    outcomes = set()
    for limit in range(4, 16):
        before = tree(checkpoint)
        options = limited(resource.RLIMIT_NOFILE, limit)
        report = cli.report("save", model, checkpoint, "--overwrite", "--threads", "2", **options)
        outcomes.add(report["exit_code"])
        if not report["ok"]:
            assert (report["error"]["os_code"], tree(checkpoint)) == (errno.EMFILE, before)
        cli.ok("verify", checkpoint)
    assert outcomes == {IO, 0}


def test_running_out_of_memory_is_an_os_failure(cli, large, checkpoint):
    before = tree(checkpoint)
    options = limited(resource.RLIMIT_AS, 48 * MIB)
    if cli.run("--version", **options).returncode != 0:
        pytest.skip("this build needs more address space just to start, as sanitizers do")
    cli.fails(IO, "save", large, checkpoint, "--overwrite", "--block-size", "64M", **options)
    assert tree(checkpoint) == before


@pytest.mark.parametrize(
    "calls",
    [
        ["chmod"],
        ["ftruncate"],
        ["fallocate"],
        ["flock"],
        ["exclusive rename"],
        ["chmod", "ftruncate", "fallocate", "flock", "exclusive rename", "link"],
    ],
    ids=", ".join,
)
def test_a_mount_that_lacks_optional_calls_still_commits(cli, model, calls):
    round_trip(cli, model, **refusing(*calls))
    assert len(names_in("out")) == 2


def test_a_mount_without_rename_refuses_an_overwrite_before_the_data_is_written(
    cli, large, checkpoint
):
    before = tree(checkpoint)
    options = refusing("rename", "link")
    sectors_before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_oublock
    error = cli.fails(IO, "save", large, checkpoint, "--overwrite", **options)
    sectors = resource.getrusage(resource.RUSAGE_CHILDREN).ru_oublock - sectors_before
    assert (error["operation"], error["os_code"]) == ("rename", errno.EOPNOTSUPP)
    assert sectors * 512 < MIB
    assert tree(checkpoint) == before


def test_a_failed_sync_is_never_a_success(cli, checkpoint):
    before = tree(".")
    options = refusing("fsync", code=errno.EIO)
    for arguments in ["save model ckpt --overwrite", "load ckpt out", "load ckpt out.safetensors"]:
        error = cli.fails(IO, *arguments.split(), **options)
        assert (error["operation"], error["os_code"]) == ("fsync", errno.EIO)
        assert tree(".") == before


@pytest.fixture(params=["closed", "full"])
def bad_stdout(request):
    if request.param == "closed":
        yield {"preexec_fn": lambda: os.close(1)}
        return
    descriptor = os.open("/dev/full", os.O_WRONLY)
    yield {"stdout": descriptor}
    os.close(descriptor)


def test_a_result_that_cannot_be_printed_is_an_os_failure(cli, model, bad_stdout):
    for arguments in ["save model out", "verify out --json", "inspect out", "--help", "--version"]:
        result = cli.run(*arguments.split(), **bad_stdout)
        assert result.returncode == IO
        assert b"standard output" in result.stderr
    assert cli.run("verify", "out", "--quiet", **bad_stdout).returncode == 0
    shards_of("out")[0].unlink()
    assert cli.run("verify", "out", **bad_stdout).returncode == DAMAGED


def test_messages_do_not_land_in_a_data_file_when_all_streams_are_closed(cli, model):
    command = ["sh", "-c", '"$@" <&- >&- 2>&-', "sh", cli.binary, "save", model, "out"]
    options = refusing("io_uring")  # so that there is a note to print
    assert subprocess.run(command, check=False, **options).returncode == IO
    cli.ok("load", "out", "restored")
    assert tree("restored") == tree(model)
