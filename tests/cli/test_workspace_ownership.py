"""What a load or a bench may clear away beside its output."""

import os
from pathlib import Path

import pytest

from .files import names_in, tree

HIDDEN = ".dscheckpoint-" + "0123456789abcdef" * 2
LOCK = HIDDEN + ".lock"
SPARE = HIDDEN + ".tmp"

# By name: a file's content, a folder's files, or a link's target.
USERS_OWN = {
    "a file": {HIDDEN: "mine"},
    "a folder": {HIDDEN: {"notes": "mine"}},
    "an empty folder": {SPARE: {}},
    "another suffix": {HIDDEN + ".txt": "", HIDDEN: {"notes": "mine"}},
    "a lock with content": {LOCK: "mine", HIDDEN: {"notes": "mine"}},
    "a folder for a lock": {LOCK: {}, HIDDEN: {"notes": "mine"}},
    "a file beside a lock": {LOCK: "", HIDDEN: "mine"},
    "a spare file beside a lock": {LOCK: "", SPARE: "mine"},
    "a link": {HIDDEN: Path("elsewhere"), "elsewhere": {"notes": "mine"}},
    "a link beside a lock": {LOCK: "", HIDDEN: Path("elsewhere"), "elsewhere": {}},
    "a link for a lock": {LOCK: Path("empty"), "empty": "", HIDDEN: {"notes": "mine"}},
}


def create(folder, entries):
    folder.mkdir()
    for name, content in entries.items():
        if isinstance(content, dict):
            create(folder / name, content)
        elif isinstance(content, Path):
            os.symlink(content, folder / name)
        else:
            (folder / name).write_text(content)


@pytest.fixture(params=["load to a file", "load to a folder", "bench"])
def work_in_home(request, cli, checkpoint):
    """Runs a command that works in the folder `home`, and takes its output away."""

    def run():
        if request.param == "bench":
            cli.ok("bench", "home", "--write-size", "64K")
            return
        name = "out.safetensors" if request.param == "load to a file" else "out"
        cli.ok("load", checkpoint, f"home/{name}")
        os.rename(f"home/{name}", name)

    return run


@pytest.mark.parametrize("entries", USERS_OWN.values(), ids=USERS_OWN)
def test_what_only_has_the_name_of_a_workspace_is_kept(work_in_home, entries):
    create(Path("home"), entries)
    before = tree("home")
    work_in_home()
    assert tree("home") == before


@pytest.mark.parametrize(
    "left", [{}, {SPARE: {}}, {HIDDEN: {"sub": {"half": "written"}}}], ids=["lock", "spare", "data"]
)
def test_the_workspace_of_a_killed_run_is_cleared(work_in_home, left):
    create(Path("home"), {LOCK: "", **left})
    work_in_home()
    assert names_in("home") == []
