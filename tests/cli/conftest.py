import contextlib
import random
import shutil

import pytest

from .files import MIB, random_tensors, write_safetensors
from .machine import mounted
from .program import WINE, Program, needs_linux

collect_ignore = [] if WINE else ["test_windows.py"]


def pytest_runtest_setup(item):
    if item.get_closest_marker("linux"):
        needs_linux()


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    """Runs each test in a folder of its own, and frees the space afterwards."""
    folder = tmp_path / "work"
    folder.mkdir()
    monkeypatch.chdir(folder)
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def cli(cli_binary):
    program = Program(cli_binary)
    yield program
    program.kill_started()


@pytest.fixture(params=["auto", "threads"])
def backend(request):
    return ["--backend", request.param]


@pytest.fixture
def model(work):
    """A small model folder: three tensors, a config, a subfolder, and two empty things."""
    folder = work / "model"
    tensors = random_tensors({"embed": 40_000, "layer.0.weight": 20_000, "layer.1.weight": 5})
    write_safetensors(folder / "model.safetensors", tensors, {"format": "pt"})
    (folder / "config.json").write_text('{"layers": 2}\n')
    (folder / "tokenizer").mkdir()
    (folder / "tokenizer" / "vocab.txt").write_text("a\nb\n")
    (folder / ".gitattributes").touch()
    (folder / "logs").mkdir()
    return folder


@pytest.fixture
def checkpoint(cli, model, work):
    cli.ok("save", model, "ckpt", "--block-size", "4K", "--shard-size", "16K", "--compress", "none")
    return work / "ckpt"


@pytest.fixture(scope="session")
def large_original(tmp_path_factory):
    path = tmp_path_factory.mktemp("large") / "large.safetensors"
    write_safetensors(path, {"large": ("U8", [48 * MIB], random.Random(1).randbytes(48 * MIB))})
    yield path
    path.unlink()


@pytest.fixture
def large(large_original, work):
    """A file that keeps a run with the CRAWL options busy for long enough to be caught."""
    return work / shutil.copy(large_original, "large.safetensors")


@pytest.fixture
def mount(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda kind, size_bytes: stack.enter_context(mounted(kind, size_bytes, tmp_path))
