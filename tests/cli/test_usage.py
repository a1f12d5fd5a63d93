"""Arguments, help, and where output goes."""

import errno
import fcntl
import json
import os
import pty
import re
import struct
import subprocess
import termios
from pathlib import Path

import pytest

from .files import random_tensors, read_tensors, tree, write_safetensors
from .program import CRAWL, DAMAGED, IO, USAGE, WINE, read_report

ROOT = Path(__file__).resolve().parents[2]
HOSTILE = 'a\x1b]0;title\x07\x1b[2J\r\n"\\\x00\x7f\u009b\u202e'


def commands(cli):
    listing = cli.run("--help").stdout.decode().split("Commands:\n")[1].split("\n\n")[0]
    return [line.split()[0] for line in listing.splitlines()]


def on_terminal(cli, columns, *arguments):
    """What a successful run draws on a terminal that is its stderr."""
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("HHHH", 24, columns, 0, 0))
    process = cli.start(*arguments, stderr=terminal)
    os.close(terminal)
    shown = b""
    with open(screen, "rb", 0) as file, pytest.raises(OSError, match="Input/output"):
        while chunk := file.read(4096):  # ends in EIO, once the program has closed its side
            shown += chunk
    assert process.wait() == 0
    return re.sub(r"dscheckpoint: note: .*\n", "", shown.decode())


def test_version_is_the_projects(cli):
    version = re.search(r"dscheckpoint VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())[1]
    assert cli.run("--version").stdout.decode() == f"dscheckpoint {version}\n"
    assert cli.ok("--version")["version"] == version


def test_every_command_has_help_with_examples(cli):
    assert {"save", "load", "verify", "inspect"} <= set(commands(cli))
    for command in commands(cli):
        result = cli.run(command, "--help")
        assert (result.returncode, result.stderr) == (0, b"")
        assert f"Examples:\n  dscheckpoint {command}" in result.stdout.decode()
        assert cli.run("help", command).stdout == result.stdout


def test_the_manual_covers_every_command_and_option(cli):
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    for command in commands(cli):
        assert f"dscheckpoint {command}" in manual
        options = re.findall(
            r"^  (--[a-z-]+)", cli.run(command, "-h").stdout.decode(), re.MULTILINE
        )
        assert "--json" in options
        assert [option for option in options if option not in manual] == []


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("", "command is needed"),
        ("sav model out", "'sav'"),
        ("save model", "SRC... CKPT"),
        ("load a b c", "CKPT DEST"),
        ("verify", "PATH..."),
        ("save model out --overwirte", "'--overwirte'"),
        ("save model out -x", "'-x'"),
        ("save model out --only x", "'--only'"),
        ("save model out --overwrite=false", "overwrite"),
        ("save model out --threads", "--threads"),
        ("save model out --threads -1", "'-1'"),
        ("save model out --threads 2x", "'2x'"),
        ("save model out --threads 4294967297", "too large"),
        ("save model out --threads 100000", "limit"),
        ("save model out --queue-depth 100000", "limit"),
        ("save model out --block-size 1000", "4096"),
        ("save model out --block-size 0", "4096"),
        ("save model out --block-size 1G", "limit"),
        ("save model out --block-size big", "--block-size: 'big'"),
        ("save model out --shard-size 0", "shard size"),
        ("save model out --shard-size 99999999999T", "too large"),
        ("save model out --backend aio", "'aio'"),
        pytest.param("save model out --backend iocp", "iocp", marks=pytest.mark.linux),
        ("save model out --compress gzip", "'gzip'"),
        ("save model out --meta step", "KEY=VALUE"),
        ("save model out --meta a=1 --meta a=2", "twice"),
    ],
)
def test_a_wrong_command_line_is_named_and_writes_nothing(cli, model, arguments, complaint):
    result = cli.run(*arguments.split())
    assert (result.returncode, result.stdout) == (USAGE, b"")
    assert complaint in result.stderr.decode()
    error = cli.fails(USAGE, *(arguments.split() or ["--quiet"]))
    assert error["kind"] == "usage"
    assert complaint in error["message"]
    assert os.listdir() == ["model"]


def test_options_may_stand_anywhere(cli, model):
    result = cli.run("--backend", "threads", "save", "model", "--json", "out", "--meta=a=b=c")
    assert read_report(result.stdout, 0)["statistics"]["backend"] == "threads"
    assert cli.ok("inspect", "out")["metadata"] == {"a": "b=c"}


@pytest.mark.parametrize(
    "name",
    [
        "verify",
        "[a,b]",
        "--json",
        "-",
        "++",
        "a b",
        "模型",
        pytest.param("\udcff", marks=pytest.mark.linux),
    ],
)
def test_any_name_can_be_a_path(cli, model, name):
    assert cli.run("save", "--", "model", name).stdout.startswith(b"saved ")
    assert Path(name, "manifest.json").is_file()
    cli.ok("load", "--", name, "restored")
    assert tree("restored") == tree(model)


@pytest.mark.parametrize(
    ("size", "shard_count"), [("65536", 2), ("64K", 2), ("32KiB", 4), ("0.125M", 1), ("1GiB", 1)]
)
def test_sizes_take_units(cli, size, shard_count):
    Path("data").write_bytes(bytes(128 * 1024))
    report = cli.ok("save", "data", "out", "--block-size", "4K", "--shard-size", size)
    assert report["shard_count"] == len(list(Path("out").glob("*.shard"))) == shard_count


def test_a_run_prints_one_line_and_quiet_prints_none(cli, model):
    for arguments, summary in [
        ("save model out --overwrite", r"saved out: 3 tensors, 4 files, .* in 1 shard, .*/s\)\n"),
        ("verify out", r"out: ok, 3 tensors, 1 shard, .*/s\)\n"),
        ("load out back --overwrite", r"loaded out to back: 3 tensors, 4 files, .*/s\)\n"),
    ]:
        result = cli.run(*arguments.split())
        assert re.fullmatch(summary, result.stdout.decode())
        assert b"\r" not in result.stderr
        result = cli.run(*arguments.split(), "--quiet")
        assert (result.returncode, result.stdout) == (0, b"")


def test_errors_go_to_stderr_even_when_quiet(cli):
    result = cli.run("save", "absent", "out", "--quiet")
    assert (result.returncode, result.stdout) == (IO, b"")
    assert (
        b"absent: File not found" if WINE else b"absent: No such file or directory"
    ) in result.stderr


def test_a_json_fault_has_every_field(cli):
    error = cli.fails(IO, "save", "absent", "out")
    assert (error["kind"], error["path"], error["os_code"]) == ("io", "absent", errno.ENOENT)
    assert all(error[key] for key in ["message", "cause", "operation", "advice"])
    assert [error[key] for key in ["offset", "bytes_expected", "bytes_done"]] == [None] * 3
    assert error["tensors"] == error["files"] == []


@pytest.mark.linux
def test_a_terminal_gets_a_bar_with_rate_and_time_left(cli, large):
    frames = on_terminal(cli, 100, "save", large, "out", *CRAWL).split("\r")
    bar = r"save \[#*\.*\] +(\d+)% .* of 48.0 MiB .*B/s  \d+:\d\d left"
    percentages = [int(found[1]) for frame in frames if (found := re.match(bar, frame))]
    assert percentages == sorted(percentages)
    assert percentages[0] < percentages[-1] == 100
    assert frames[-2].isspace()  # the bar is erased at the end


@pytest.mark.linux
def test_the_bar_fits_a_narrow_terminal_and_obeys_quiet(cli, model):
    frames = on_terminal(cli, 20, "save", model, "out").split("\r")
    assert 0 < max(map(len, frames)) < 20
    assert on_terminal(cli, 80, "verify", "out", "--quiet") == ""


@pytest.mark.linux
def test_names_cannot_inject_escapes_or_break_the_json(cli):
    tensors = random_tensors({HOSTILE: 100})
    path = HOSTILE.replace("\x00", "")
    write_safetensors("in.safetensors", tensors, {HOSTILE: HOSTILE})
    results = [cli.run("save", "in.safetensors", path, "--meta", f"{path}={path}")]
    results += [cli.run("inspect", path), cli.run("inspect", path, "--json")]
    listing = json.loads(results[-1].stdout)
    assert (listing["tensors"][0]["name"], listing["metadata"]) == (HOSTILE, {path: path})
    results.append(cli.run("load", path, "out.safetensors"))
    assert read_tensors("out.safetensors") == tensors
    next(Path(path).glob("*.shard")).unlink()
    results += [cli.run("verify", path), cli.run("verify", path, "--json"), cli.run(path)]
    assert [result.returncode for result in results] == [0, 0, 0, 0, DAMAGED, DAMAGED, USAGE]
    for result in results:
        assert (result.stdout + result.stderr).decode().replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("arguments", "meant"),
    [(["verfy"], "verify"), (["verify", "--recusrive"], "--recursive"), (["xyzzy"], None)],
)
def test_a_slip_gets_a_suggestion(cli, arguments, meant):
    said = cli.run(*arguments).stderr.decode()
    assert f"did you mean '{meant}'?" in said if meant else "did you mean" not in said


@pytest.mark.linux
@pytest.mark.parametrize(
    ("variables", "has_colour"), [({}, True), ({"NO_COLOR": "1"}, False), ({"TERM": "dumb"}, False)]
)
def test_only_a_terminal_that_wants_colour_gets_it(cli, checkpoint, variables, has_colour):
    variables = {"TERM": "xterm"} | variables
    screen, terminal = pty.openpty()
    cli.run("verify", checkpoint, stdout=terminal, env=variables)
    assert (b"\x1b[32mok\x1b[0m" in os.read(screen, 4096)) == has_colour
    assert b"\x1b" not in cli.run("verify", checkpoint, env=variables).stdout
    os.close(screen)
    os.close(terminal)


@pytest.mark.linux
@pytest.mark.parametrize(("typed", "offered"), [("se", "seal"), ("verify a --st", "--strict")])
def test_bash_completes_commands_and_their_options(cli, typed, offered):
    script = cli.run("completion", "bash").stdout.decode()
    script += f"COMP_WORDS=(dscheckpoint {typed}) COMP_CWORD={len(typed.split())}\n"
    script += '_dscheckpoint; echo "${COMPREPLY[@]}"'
    assert subprocess.check_output(["bash", "-c", script], text=True).strip() == offered


@pytest.mark.linux
def test_the_manual_page_has_every_commands_help(cli):
    groff = ["groff", "-man", "-ww", "-Tascii", "-P-cbou"]
    page = subprocess.run(groff, input=cli.run("man").stdout, capture_output=True, check=True)
    assert page.stderr == b""
    for command in commands(cli):
        for word in re.findall(rb"--[a-z-]{5,}", cli.run(command, "--help").stdout):
            assert word in page.stdout
