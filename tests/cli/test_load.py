"""What load writes, and when it writes nothing."""

import json
import os
from pathlib import Path

import pytest
import safetensors
import xxhash

from .files import (
    MIB,
    damage,
    names_in,
    random_tensors,
    read_tensors,
    tree,
    write_safetensors,
    write_sharded,
)
from .program import DAMAGED, INCOMPLETE, USAGE


@pytest.fixture
def tensors(model):
    return read_tensors(model / "model.safetensors")


def test_shards_merge_into_one_file(cli):
    shards = [random_tensors({"a": 3, "b": 5000}), {"c": ("F64", [2, 1], bytes(range(16)))}]
    cli.ok("save", write_sharded("in", shards), "ckpt")
    report = cli.ok("load", "ckpt", "merged.safetensors")
    assert read_tensors("merged.safetensors") == shards[0] | shards[1]
    assert (report["tensor_count"], report["file_count"]) == (3, 1)
    assert report["size_bytes"] == os.path.getsize("merged.safetensors")


def test_a_merged_file_keeps_the_metadata_that_loaders_look_for(cli, checkpoint):
    cli.ok("load", checkpoint, "merged.safetensors")
    with safetensors.safe_open("merged.safetensors", "numpy") as file:
        assert file.metadata()["format"] == "pt"


@pytest.mark.parametrize(
    ("globs", "names"),
    [
        (["embed"], ["embed"]),
        (["layer.*"], ["layer.0.weight", "layer.1.weight"]),
        (["layer.[!0].*", "e?bed", "*bed"], ["embed", "layer.1.weight"]),
        (["[e]mbe[d]"], ["embed"]),
    ],
)
def test_only_selects_tensors(cli, checkpoint, tensors, globs, names):
    options = [word for glob in globs for word in ("--only", glob)]
    expected = {name: tensors[name] for name in names}
    cli.ok("load", *options, checkpoint, "some.safetensors")
    assert read_tensors("some.safetensors") == expected
    cli.ok("load", *options, checkpoint, "folder")
    assert names_in("folder") == ["model.safetensors"]
    assert read_tensors("folder/model.safetensors") == expected


def test_only_selects_stored_files_for_a_folder(cli, model, checkpoint):
    cli.ok("load", checkpoint, "some", "--only", "*.json", "--only", "tokenizer/*")
    wanted = ["config.json", "tokenizer", "tokenizer/vocab.txt"]
    assert tree("some") == {path: tree(model)[path] for path in wanted}


def test_a_glob_that_matches_nothing_is_an_error(cli, checkpoint):
    error = cli.fails(USAGE, "load", checkpoint, "x.safetensors", "--only", "*", "--only", "typo*")
    assert "typo*" in error["message"]
    assert names_in(".") == ["ckpt", "model"]


def test_only_reads_just_the_blocks_that_it_needs(cli):
    tensors = random_tensors({"before": 4 * MIB, "wanted": 1000, "after": 4 * MIB})
    write_safetensors("in.safetensors", tensors)
    cli.ok("save", "in.safetensors", "ckpt", "--block-size", "64K", "--compress", "none")
    damage("ckpt", tensors["before"][2][MIB : MIB + 16])
    report = cli.ok("load", "ckpt", "out.safetensors", "--only", "wanted")
    assert read_tensors("out.safetensors") == {"wanted": tensors["wanted"]}
    assert report["statistics"]["bytes_read"] < 3 * 64 * 1024


def test_strip_prefix_renames_the_tensors_that_have_it(cli, checkpoint, tensors):
    cli.ok("load", checkpoint, "out.safetensors", "--strip-prefix", "layer.")
    expected = {name.removeprefix("layer."): tensor for name, tensor in tensors.items()}
    assert read_tensors("out.safetensors") == expected


def test_strip_prefix_may_not_make_two_names_equal(cli):
    write_safetensors("in.safetensors", random_tensors({"module.w": 1, "w": 2}))
    cli.ok("save", "in.safetensors", "ckpt")
    cli.fails(USAGE, "load", "ckpt", "out.safetensors", "--strip-prefix", "module.")
    assert names_in(".") == ["ckpt", "in.safetensors"]


def test_max_file_size_splits_the_tensors_and_writes_their_index(cli):
    tensors = random_tensors({f"t{number}": 10_000 for number in range(7)})
    write_safetensors("in.safetensors", tensors)
    cli.ok("save", "in.safetensors", "ckpt")
    cli.ok("load", "ckpt", "split/model.safetensors", "--max-file-size", "25KB")
    weight_map = json.loads(Path("split/model.safetensors.index.json").read_text())["weight_map"]
    found = {name: read_tensors(Path("split", file))[name] for name, file in weight_map.items()}
    assert found == tensors
    sizes = [path.stat().st_size for path in Path("split").glob("*.safetensors")]
    assert len(sizes) == 4
    assert max(sizes) <= 25_000


@pytest.mark.parametrize("option", ["--strip-prefix=layer.", "--max-file-size=1K"])
def test_an_option_that_restored_files_would_ignore_is_refused(cli, checkpoint, option):
    assert "model.safetensors" in cli.fails(USAGE, "load", checkpoint, "out", option)["message"]
    assert not Path("out").exists()


def test_an_empty_folder_is_a_free_destination(cli, model, checkpoint):
    Path("empty").mkdir()
    cli.ok("load", checkpoint, ".", cwd="empty")
    assert tree("empty") == tree(model)


def test_a_used_folder_needs_overwrite_and_keeps_unrelated_files(cli, model, checkpoint):
    Path("used/tokenizer").mkdir(parents=True)
    Path("used/tokenizer/mine.txt").write_text("mine")
    Path("used/config.json").write_text("old")
    before = tree("used")
    assert cli.fails(USAGE, "load", checkpoint, "used")["kind"] == "exists"
    assert tree("used") == before
    cli.ok("load", checkpoint, "used", "--overwrite")
    assert tree("used") == before | tree(model)


def test_an_existing_file_needs_overwrite(cli, checkpoint, tensors):
    Path("out.safetensors").write_text("old")
    assert cli.fails(USAGE, "load", checkpoint, "out.safetensors")["kind"] == "exists"
    assert Path("out.safetensors").read_text() == "old"
    cli.ok("load", checkpoint, "out.safetensors", "--overwrite")
    assert read_tensors("out.safetensors") == tensors


@pytest.mark.linux
def test_links_in_the_destination_do_not_lead_a_write_outside_it(cli, checkpoint):
    Path("outside").mkdir()
    Path("outside/precious").write_text("precious")
    before = tree("outside")
    for name, target, exit_code in [
        ("tokenizer", "../outside", USAGE),
        ("config.json", "../outside/precious", 0),
    ]:
        Path(f"with-{name}").mkdir()
        os.symlink(target, f"with-{name}/{name}")
        report = cli.report("load", checkpoint, f"with-{name}", "--overwrite")
        assert report["exit_code"] == exit_code
        assert tree("outside") == before


def rename_stored(checkpoint, old, new):
    """Edits a manifest and mends its checksum, as the maker of a hostile checkpoint would."""
    manifest = checkpoint / "manifest.json"
    rest = manifest.read_text().split(",", 1)[1].replace(json.dumps(old), json.dumps(new))
    manifest.write_text(f'{{"checksum":"{xxhash.xxh3_128_hexdigest(rest.encode())}",{rest}')


@pytest.mark.parametrize("stored", ["config.json", "logs"], ids=["file", "directory"])
def test_no_stored_name_can_write_outside_the_destination(cli, checkpoint, work, stored):
    rename_stored(checkpoint, stored, "harmless")
    cli.ok("load", checkpoint, "a/b/control")
    assert Path("a/b/control/harmless").exists()
    harmless = (checkpoint / "manifest.json").read_text()
    for name in ["../x", "../../x", "y/../../../x", str(work / "x"), "..", "", "x\0y"]:
        rename_stored(checkpoint, "harmless", name)
        before = tree(".")
        assert "checksum" not in cli.fails(DAMAGED, "load", checkpoint, "a/b/out")["cause"]
        assert tree(".") == before
        (checkpoint / "manifest.json").write_text(harmless)


@pytest.mark.parametrize("destination", ["new/folder", "new.safetensors", "old", "old.safetensors"])
def test_damage_leaves_the_destination_as_it_was(cli, checkpoint, tensors, destination):
    Path("old").mkdir()
    Path("old/config.json").write_text("old")
    Path("old.safetensors").write_text("old")
    damage(checkpoint, tensors["layer.0.weight"][2][-5000:][:8])
    before = tree(".")
    error = cli.fails(DAMAGED, "load", checkpoint, destination, "--overwrite")
    assert "layer.0.weight" in error["tensors"]
    assert tree(".") == before


def test_an_uncommitted_checkpoint_does_not_load(cli, checkpoint):
    (checkpoint / "manifest.json").unlink()
    cli.fails(INCOMPLETE, "load", checkpoint, "out")
    assert not Path("out").exists()
