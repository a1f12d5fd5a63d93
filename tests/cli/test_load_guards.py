"""What a load must not harm or leave misleading in a folder that already has files."""

import shutil

import pytest

from .files import tree
from .program import CRAWL, IO, USAGE

SPLIT = ["--max-file-size", "40000"]


def test_a_load_whose_hidden_folder_vanishes_keeps_the_old_file(cli, work, large):
    cli.ok("save", large, "ckpt", *CRAWL)
    (work / "out").mkdir()
    (work / "out" / large.name).write_text("mine")
    process = cli.frozen("load", "ckpt", "out", "--overwrite", *CRAWL)
    (hidden,) = (path for path in (work / "out").iterdir() if path.is_dir())
    shutil.rmtree(hidden)
    assert cli.thaw(process)["exit_code"] == IO
    assert (work / "out" / large.name).read_text() == "mine"


@pytest.mark.parametrize(("first", "second"), [([], SPLIT), (SPLIT, [])])
def test_a_whole_file_and_a_split_set_never_share_a_name(cli, work, checkpoint, first, second):
    cli.ok("load", checkpoint, "hub/model.safetensors", *first)
    before = tree(work / "hub")
    error = cli.fails(USAGE, "load", checkpoint, "hub/model.safetensors", "--overwrite", *second)
    assert error["kind"] == "exists"
    assert tree(work / "hub") == before


def test_a_load_does_not_write_into_the_checkpoint_that_it_reads(cli, work):
    (work / "backup" / "ckpt").mkdir(parents=True)
    (work / "backup" / "ckpt" / "manifest.json").write_text("{}")
    cli.ok("save", "backup", "out/ckpt")
    cli.fails(USAGE, "load", "out/ckpt", "out", "--overwrite")
    cli.ok("verify", "out/ckpt")
