"""A checkpoint in the folder of another one."""

from pathlib import Path

import pytest

import dscheckpoint
from dscheckpoint import ExistsError


def check_nested_checkpoints(outer):
    def save(path, *names):
        sealed = dict.fromkeys(names, path.encode())
        dscheckpoint.save({"path": path}, path, sealed=sealed, overwrite=True)

    inner = f"{outer}/a/inner"
    save(outer, "a/inner/notes.txt")
    save(inner, "b/config.json")
    for path, name in [
        (outer, "a/inner/b/config.json"),
        (outer, "a/inner/manifest.json"),
        (inner, "notes.txt"),
        (f"{outer}/a", "inner/notes.txt"),
    ]:
        with pytest.raises(ExistsError, match="belongs to the checkpoint"):
            save(path, name)
    save(outer, "a/inner/notes.txt", "a/inner/more.txt")
    save(inner, "b/config.json")
    for path in (outer, inner):
        assert dscheckpoint.verify(path) and dscheckpoint.load(path) == {"path": path}


def test_an_overwrite_spares_the_files_of_a_checkpoint_inside_or_around_it():
    check_nested_checkpoints("outer")


def test_an_overwrite_replaces_a_file_that_no_checkpoint_owns():
    dscheckpoint.save({}, "outer/inner", sealed={"config.json": "{}"})
    Path("outer/inner/notes.txt").write_text("old")
    dscheckpoint.save({}, "outer", sealed={"inner/notes.txt": "new"}, overwrite=True)
    assert Path("outer/inner/notes.txt").read_text() == "new"
