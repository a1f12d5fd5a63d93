"""What is special about dscheckpoint.exe. These run under Wine, beside the Linux program."""

import contextlib
import json
import os
import pty
import re
import signal
from pathlib import Path

import pytest

from .files import MIB, names_in, sha256, shards_of, tree, write_sparse_safetensors
from .program import CRAWL, IO, USAGE, Program
from .test_scale import require_space

ERROR_DISK_FULL = 112


@pytest.fixture
def linux():
    return Program(os.environ["DSCHECKPOINT_LINUX_CLI"])


@pytest.fixture
def share(work):
    """A network share, which Wine keeps as a link to a local folder."""
    link = Path(os.environ["WINEPREFIX"], "dosdevices", "unc", f"server{os.getpid()}", "share")
    link.parent.mkdir(parents=True, exist_ok=True)
    (work / "shared").mkdir()
    link.symlink_to(work / "shared")
    yield rf"\\{link.parent.name}\share"
    link.unlink()
    link.parent.rmdir()


def stored_content(checkpoint):
    """A checkpoint without its random ID, its time, and the checksums that cover those."""
    manifest = json.loads(Path(checkpoint, "manifest.json").read_text())
    kept = {key: manifest[key] for key in ["tensors", "files"]}
    return kept, [shard.read_bytes()[4096:-4096] for shard in shards_of(checkpoint)]


@pytest.mark.parametrize("compress", ["none", "zstd"])
def test_each_system_loads_what_the_other_saved(cli, linux, model, compress):
    (model / "lines.txt").write_bytes(b"a\r\nb\n\x1a" * 20_000)
    (model / "tokenizer" / "词表 🙂.txt").write_text("x")
    options = ["--compress", compress, "--threads", "1", "--block-size", "16K"]
    for name, writer, reader in [("windows", cli, linux), ("linux", linux, cli)]:
        writer.ok("save", "model", name, *options)
        reader.ok("verify", name)
        reader.ok("load", name, f"from-{name}")
        assert tree(f"from-{name}") == tree(model)
    if compress == "none":  # two releases of zstd may encode differently
        assert stored_content("windows") == stored_content("linux")


def test_the_engine_uses_the_completion_port_and_no_buffering(cli, model):
    statistics = cli.ok("save", model, "ckpt", "--verify")["statistics"]
    assert (statistics["backend"], statistics["direct_io"]) == ("iocp", True)
    assert statistics["fallbacks"] == statistics["warnings"] == []
    assert "iocp" in cli.fails(USAGE, "verify", "ckpt", "--backend", "uring")["message"]


def test_a_full_disk_names_writefile_and_keeps_the_previous_checkpoint(
    cli, model, large, mount, backend
):
    disk = mount("tmpfs", 4 * MIB + 12288)
    cli.ok("save", model, disk / "ckpt")
    before = tree(disk)
    result = cli.run("save", large, disk / "ckpt", "--overwrite", *backend)
    assert result.returncode == IO
    line = rf"error: WriteFile \S+\.shard at offset \d+: Disk full \(OS error {ERROR_DISK_FULL}\)"
    assert re.search(line, result.stderr.decode())
    assert tree(disk) == before
    cli.ok("verify", disk / "ckpt")


def test_a_long_unicode_path_works_and_prints_as_utf8(cli, model):
    folder = Path(*["模型 ünï 🙂" + "x" * 40] * 7)
    assert len(str(folder)) > 300
    assert str(folder) in cli.run("save", model, folder / "ckpt").stdout.decode()
    cli.ok("save", model, folder / "ckpt", "--overwrite")
    verbatim = "\\\\?\\Z:" + str(folder.resolve() / "ckpt").replace("/", "\\")
    cli.ok("load", verbatim, folder / "restored")
    assert tree(folder / "restored") == tree(model)


def test_a_network_share_works_down_from_its_root(cli, model, share):
    cli.ok("save", model, rf"{share}\new\ckpt")
    cli.ok("load", rf"{share}\new\ckpt", rf"{share}\restored")
    assert tree("shared/restored") == tree(model)
    assert len(cli.ok("verify", rf"{share}\n*\ckpt")["checkpoints"]) == 1
    cli.ok("doctor", share)
    assert names_in("shared") == ["new", "restored"]


def test_wildcards_name_paths_as_a_unix_shell_would(cli):
    for name in ["a.bin", "B.BIN", "🙂.bin", ".hidden.bin", "a.binary", "d1/x", "d2/x", "d3/y"]:
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        Path("in", name).write_text(name)
    cli.ok("save", r"in\*.bin", "in/d?/x", "ckpt")
    cli.ok("load", "ckpt", "out", "--only", "*")  # that pattern is not about this folder
    assert names_in("out") == ["B.BIN", "a.bin", "d1", "d2", "🙂.bin"]
    assert cli.fails(IO, "save", "in/*.pt", "none")["path"] == "in/*.pt"


@pytest.mark.parametrize(
    ("names", "complaint"),
    [
        (["aux.txt"], "device"),
        (["nul/a"], "device"),
        (["step:1"], "':'"),
        (["..\\outside.safetensors.index.json.txt"], "allows no"),
        (["a", "a."], "dot"),
        (["README", "Readme"], "one file"),
        (["Été/a", "éTÉ/b"], "one file"),
    ],
)
def test_a_stored_name_that_windows_cannot_hold_is_refused_before_any_write(
    cli, linux, work, names, complaint
):
    for name in [*names, "fine"]:
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        Path("in", name).write_text(name)
    linux.ok("save", "in", "ckpt")
    os.utime(work, (0, 0))
    assert complaint in cli.fails(USAGE, "load", "ckpt", "new/out")["message"]
    assert work.stat().st_mtime == 0
    cli.ok("load", "ckpt", "out", "--only", "fine")
    assert names_in("out") == ["fine"]


def test_ctrl_c_cleans_up_and_exits_130(cli, large, checkpoint):
    before = tree(".")
    process = cli.frozen("save", large, checkpoint, "--overwrite", *CRAWL)
    process.send_signal(signal.SIGINT)  # which Wine delivers as CTRL_C_EVENT
    report = cli.thaw(process)
    assert (report["exit_code"], report["error"]["kind"]) == (130, "interrupted")
    assert tree(".") == before


def test_a_console_gets_unicode_and_a_progress_bar(cli, large):
    screen, terminal = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    process = cli.start("save", large, "模型é", "--block-size", "16K", **streams)
    os.close(terminal)
    shown = b""
    with open(screen, "rb", 0) as file, contextlib.suppress(OSError):  # it ends in EIO
        while chunk := file.read(4096):
            shown += chunk
    assert process.wait() == 0
    assert "模型é" in shown.decode()
    assert b"%" in shown


@pytest.mark.slow
def test_a_tensor_and_a_shard_past_4_gib_under_a_unicode_path(cli, linux):
    size_bytes = 2**32 + 3 * MIB + 1
    require_space(2 * size_bytes)
    folder = Path("模型 ünï")
    folder.mkdir()
    source = folder / "in.safetensors"
    write_sparse_safetensors(source, size_bytes)
    options = ["--compress", "none", "--shard-size", "8G", "--threads", "1"]
    cli.ok("save", source, folder / "ckpt", *options)
    (shard,) = shards_of(folder / "ckpt")
    assert shard.stat().st_size > size_bytes
    linux.ok("verify", folder / "ckpt")
    cli.ok("verify", folder / "ckpt", "--backend", "threads")
    cli.ok("load", folder / "ckpt", folder / "out")
    assert sha256(folder / "out" / source.name) == sha256(source)
