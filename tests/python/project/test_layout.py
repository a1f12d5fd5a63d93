"""The rules of docs/architecture.md, on which part of the source may use which."""

import ast
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parents[3]
PACKAGE = ROOT / "lib/python/dscheckpoint"
# A folder may use those of its own and later rows.
LAYERS = [
    {"audit", "diagnostics"},
    {"interop"},
    {"checkpoint/run"},
    {"checkpoint/background"},
    {"checkpoint/copy", "checkpoint/repair"},
    {"checkpoint/derive"},
    {"checkpoint/save"},
    {"checkpoint/group"},
    {"checkpoint/write"},
    {"checkpoint/read"},
    {"store", "device"},
    {"aio", "format"},
    {"base"},
]


def includes():
    """Each header of ours that a file of the library includes, with that file."""
    for path in [*ROOT.glob("lib/**/*.?pp"), *ROOT.glob("format/**/*.?pp")]:
        name = path.relative_to(ROOT).as_posix().removeprefix("lib/")
        if not name.startswith(("python/", "include/")):
            for header in re.findall(r'#include "(?!dscheckpoint/)(.*)"', path.read_text()):
                yield name, header


def layer_of(name):
    return next(row for row, folders in enumerate(LAYERS) if name.startswith(tuple(folders)))


def test_no_layer_includes_an_earlier_one():
    pairs = list(includes())
    assert len(pairs) > 300
    assert [pair for pair in pairs if layer_of(pair[0]) > layer_of(pair[1])] == []


def test_checkpoints_reach_storage_only_through_the_store():
    files = ("aio/channel", "aio/file", "aio/location", "aio/os", "aio/paths", "store/file/")
    own = [pair for pair in includes() if pair[0].startswith("checkpoint/")]
    assert own and [pair for pair in own if pair[1].startswith(files)] == []
    for path in ROOT.glob("lib/checkpoint/**/*.?pp"):
        assert not re.search(r"\bos\(\)|fstream|filesystem::(?!path)", path.read_text()), path


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for each in (base, *(base / name.name for name in node.names)):
                if each.with_suffix(".py").is_file():
                    yield each.with_suffix(".py")


def test_the_python_package_has_no_import_circle():
    graph = {path: set(imported_modules(path)) for path in PACKAGE.rglob("*.py")}
    assert PACKAGE / "_arrays/torch.py" in graph[PACKAGE / "_arrays/libraries.py"]
    graphlib.TopologicalSorter(graph).prepare()  # raises at a circle
