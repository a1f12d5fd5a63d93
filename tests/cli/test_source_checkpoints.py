"""Our own checkpoints as the sources of a save."""

import shutil
import uuid
from pathlib import Path

import pytest

from .files import damage, read_tensors, shards_of, tree
from .program import DAMAGED, INCOMPLETE


def flip_a_bit(checkpoint):
    damage(checkpoint, read_tensors("model/model.safetensors")["embed"][2][:64])


def lose_every_shard(checkpoint):
    for shard in shards_of(checkpoint):
        shard.unlink()


def zero_the_manifest(checkpoint):
    (checkpoint / "manifest.json").write_bytes(bytes(500))


def in_a_run(checkpoint):
    Path("volume/run").mkdir(parents=True)
    return Path(shutil.copytree(checkpoint, "volume/run/step-7"))


@pytest.mark.parametrize("spoil", [flip_a_bit, lose_every_shard, zero_the_manifest])
@pytest.mark.parametrize("flags", [[], ["--verify"]], ids=["plain", "verify"])
@pytest.mark.parametrize("source", ["volume/run/step-7", "volume/run", "volume"])
def test_a_damaged_checkpoint_is_not_wrapped_in_good_checksums(
    cli, checkpoint, spoil, flags, source
):
    spoil(in_a_run(checkpoint))
    assert "step-7 is a checkpoint" in cli.fails(DAMAGED, "save", source, "copy", *flags)["cause"]
    assert not Path("copy").exists()


def test_naming_its_files_one_by_one_is_no_way_around_the_check(cli, checkpoint):
    flip_a_bit(checkpoint)
    cli.fails(DAMAGED, "save", *checkpoint.iterdir(), "copy")
    cli.ok("save", checkpoint / "manifest.json", "only-a-file")


def test_a_sound_checkpoint_is_stored_as_files_with_a_note(cli, checkpoint):
    result = cli.run("save", checkpoint, "copy", "--verify")
    assert result.returncode == 0
    assert b"is a checkpoint; it is stored as plain files, not copied" in result.stderr
    cli.ok("load", "copy", "restored")
    assert tree("restored") == tree(checkpoint)


def test_an_uncommitted_checkpoint_is_never_stored_in_silence(cli, checkpoint):
    (in_a_run(checkpoint) / "manifest.json").unlink()
    cli.fails(INCOMPLETE, "save", "volume/run/step-7", "copy")
    cli.fails(INCOMPLETE, "save", "volume", "copy", "--verify")
    (warning,) = cli.ok("save", "volume", "copy")["statistics"]["warnings"]
    assert "step-7 holds a save that was never committed" in warning


def test_other_programs_files_of_similar_names_are_only_files(cli, model):
    (model / "manifest.json").write_text('{"name": "an extension"}')
    (model / f"{uuid.uuid4().hex}.tmp").write_text("a download")
    result = cli.run("save", model, "copy", "--verify")
    assert result.returncode == 0
    assert b"is a checkpoint" not in result.stderr
