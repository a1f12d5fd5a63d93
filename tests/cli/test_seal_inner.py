"""Checkpoints and seals inside a sealed folder are covered by their own checksums."""

import shutil
from pathlib import Path

import pytest

from .files import shards_of, tree
from .program import DAMAGED, needs_linux
from .test_seal import SEAL, flip

OLDER_SEAL = Path(__file__).parents[1] / "fixtures" / "format-1-seal-over-checkpoint"


@pytest.fixture(params=["new seal", "only a checkpoint", "older seal"])
def project(request, cli, model):
    if request.param == "older seal":
        return Path(shutil.copytree(OLDER_SEAL, "proj"))
    cli.ok("save", model / "config.json", "proj/last")
    if request.param == "new seal":
        Path("proj/notes.txt").write_text("notes\n")
    cli.ok("seal", "proj", "--parity", "2%")
    return Path("proj")


def test_an_overwrite_inside_is_no_damage_and_is_not_undone(cli, project, model):
    cli.ok("save", model, project / "last", "--overwrite")
    cli.ok("save", model, project / "runs" / "new")
    before = tree(project)
    assert len(cli.ok("verify", project)["checkpoints"]) == 3
    assert cli.ok("repair", project, "--force")["repaired"] == []
    assert tree(project) == before
    cli.ok("seal", project)
    assert "last/" not in (project / SEAL / "manifest.json").read_text()


def test_a_deleted_checkpoint_stays_deleted(cli, project):
    shutil.copytree(project, "backup")
    shutil.rmtree(project / "last")
    cli.ok("verify", project)
    cli.ok("repair", project, "--from", "backup")
    assert not (project / "last").exists()


def test_damage_in_the_checkpoint_is_found_and_mended_from_its_own_parity(cli, project, model):
    cli.ok("save", model, project / "last", "--overwrite", "--parity", "2%")
    before, shard = tree(project), shards_of(project / "last")[0]
    flip(shard, 5000)
    cli.fails(DAMAGED, "verify", project)
    assert cli.ok("repair", project)["repaired"] == [f"last/{shard.name}"]
    assert tree(project) == before


@pytest.mark.parametrize("inner", ["tokenizer", "tokenizer/vocab.txt"])
@pytest.mark.parametrize("inner_first", [True, False])
def test_an_edit_that_an_inner_seal_has_accepted_stays(cli, model, inner, inner_first):
    for path in [model / inner, model][:: 1 if inner_first else -1]:
        cli.ok("seal", path, "--parity", "10%")
    vocabulary = model / "tokenizer" / "vocab.txt"
    vocabulary.write_text("a\nb\nc\n")
    cli.fails(DAMAGED, "verify", model)
    assert cli.report("repair", model)["edited"] == ["tokenizer/vocab.txt"]
    cli.ok("seal", model / inner, "--force")
    cli.ok("verify", model)
    vocabulary.unlink()
    assert cli.ok("repair", model, "--force")["repaired"] == ["tokenizer/vocab.txt"]
    assert vocabulary.read_text() == "a\nb\nc\n"


def test_a_sealed_file_stays_covered_when_a_checkpoint_is_saved_beside_it(cli, model):
    cli.ok("seal", model)
    cli.ok("save", model / "config.json", model / "tokenizer")
    cli.ok("verify", model)
    flip(model / "tokenizer" / "vocab.txt", 0)
    assert cli.fails(DAMAGED, "verify", model)["files"] == ["tokenizer/vocab.txt"]
    assert "vocab.txt" in cli.ok("seal", model, "--force")["statistics"]["warnings"][0]


def test_an_inner_seal_does_not_take_in_damage_that_the_outer_one_shows(cli, model):
    cli.ok("seal", model)
    flip(model / "tokenizer" / "vocab.txt", 0)
    cli.fails(DAMAGED, "seal", model / "tokenizer")
    cli.fails(DAMAGED, "verify", model)


def test_a_first_seal_does_not_take_in_a_damaged_file_through_a_link(cli, model):
    needs_linux()
    cli.ok("seal", model)
    Path("links").mkdir()
    Path("links/model.safetensors").symlink_to(model / "model.safetensors")
    flip(model / "model.safetensors", 9000)
    for path in ("links", "links/model.safetensors", model / "model.safetensors"):
        cli.fails(DAMAGED, "seal", path)
    assert [path.name for path in Path("links").iterdir()] == ["model.safetensors"]
    flip(model / "model.safetensors", 9000)
    cli.ok("seal", "links")


def test_a_checkpoint_in_the_sealed_folder_itself_is_mended_with_the_seal(cli, model):
    cli.ok("seal", model, "--parity", "10%")
    cli.ok("save", model / "config.json", model, "--parity", "10%")
    cli.ok("verify", model)
    shard = shards_of(model)[0]
    flip(model / "model.safetensors", 9000)
    flip(shard, 4100)
    assert cli.ok("repair", model)["repaired"] == ["model.safetensors", shard.name]
    assert cli.ok("seal", model, "--force")["file_count"] == 4
    cli.ok("save", model / "tokenizer", model, "--overwrite")
    cli.ok("verify", model)
