"""A reader of stdout that leaves early, as `head` does."""

import os

import pytest

from .files import shards_of
from .program import DAMAGED, IO

pytestmark = pytest.mark.linux


@pytest.fixture
def pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.mark.parametrize("flags", [[], ["--json"]], ids=["lines", "json"])
@pytest.mark.parametrize(
    "command", ["inspect ckpt", "verify ckpt", "diff ckpt ckpt", "save model out", "--help"]
)
def test_a_closed_pipe_gets_no_message(cli, checkpoint, pipe, command, flags):
    result = cli.run(*command.split(), *flags, stdout=pipe)
    assert result.returncode == IO
    assert b"error" not in result.stderr


def test_a_closed_pipe_hides_no_damage(cli, checkpoint, pipe):
    shards_of(checkpoint)[0].unlink()
    result = cli.run("verify", checkpoint, stdout=pipe)
    assert result.returncode == DAMAGED
    assert b".shard" in result.stderr
    assert b"standard output" not in result.stderr
