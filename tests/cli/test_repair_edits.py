"""A repair loses no byte that somebody may have written, and verify says what it will do."""

import json
import os
import random
import shutil
from pathlib import Path

import pytest

from .files import shards_of, tree
from .program import DAMAGED, INCOMPLETE
from .test_seal import SEAL, flip, own_tree

README = "# A model\n\nIt was trained for three days.\n"


@pytest.fixture(params=["few files", "many files"])
def sealed(request, cli, model):
    (model / "README.md").write_text(README)
    for number in range(40 if request.param == "many files" else 0):
        (model / "logs" / f"{number}.txt").write_text(f"step {number}\n")
    cli.ok("seal", model, "--parity", "10%")
    return model


@pytest.mark.parametrize(
    "edit", [README + "More.\n", README.replace("three", "seven"), "# Kürzer\n"]
)
def test_an_edit_stays_while_the_weights_are_mended(cli, sealed, edit):
    weights = (sealed / "model.safetensors").read_bytes()
    flip(sealed / "model.safetensors", 9000)
    flipped = (sealed / "model.safetensors").read_bytes()
    (sealed / "README.md").write_text(edit, encoding="utf-8")
    found = cli.report("verify", sealed)
    assert found["summary"]["repairable"] == 0
    assert ["--force" in each["advice"] for each in found["faults"]].count(True) == 1

    report = cli.report("repair", sealed)
    assert (report["exit_code"], report["error"]["kind"]) == (1, "flagged")
    assert (report["repaired"], report["edited"]) == (["model.safetensors"], ["README.md"])
    assert (sealed / "README.md").read_text(encoding="utf-8") == edit
    assert (sealed / "model.safetensors").read_bytes() == weights
    kept = Path(report["kept"]["model.safetensors"])
    assert kept.read_bytes() == flipped

    cli.ok("seal", sealed, "--force")
    cli.ok("verify", "--recursive", "--strict", sealed)
    assert kept.read_bytes() == flipped


def test_a_forced_repair_keeps_every_edit_under_a_name_of_its_own(cli, sealed):
    before = own_tree(sealed)
    for edit in ("first", "second"):
        (sealed / "README.md").write_text(edit)
        output = cli.run("repair", sealed, "--force")
        assert output.returncode == 0 and b"README.md.kept" in output.stdout
    assert own_tree(sealed) == before
    assert [path.read_text() for path in sorted(sealed.rglob("*.kept"))] == ["first", "second"]


def test_a_binary_file_counts_as_edited_only_if_it_has_grown(cli, sealed):
    path = sealed / "model.safetensors"
    weights = path.read_bytes()
    shutil.copytree(sealed, "backup")
    path.write_bytes(weights + b"\0")
    assert cli.report("repair", sealed)["edited"] == ["model.safetensors"]
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert list(cli.ok("repair", sealed, "--from", "backup")["kept"]) == ["model.safetensors"]
    assert path.read_bytes() == weights


@pytest.mark.parametrize("ruin", [b"", b"\0" * len(README), b"\xff" + README[1:].encode()])
def test_a_text_file_that_is_no_longer_text_is_mended(cli, sealed, ruin):
    (sealed / "README.md").write_bytes(ruin)
    assert cli.report("verify", sealed)["summary"]["repairable"] == 1
    assert Path(cli.ok("repair", sealed)["kept"]["README.md"]).read_bytes() == ruin
    assert (sealed / "README.md").read_text() == README


def test_a_lost_file_is_worked_out_beside_an_edited_one(cli, model):
    (model / "README.md").write_text(README)
    cli.ok("seal", model, "--parity", "20%")
    (model / "README.md").write_text("Something else.\n")
    (model / "config.json").unlink()
    for parity in (model / SEAL).glob("*-00002.parity"):  # so that only the XOR shard can help
        parity.unlink()
    assert cli.report("repair", model)["edited"] == ["README.md"]
    assert (model / "config.json").read_text() == '{"layers": 2}\n'


def test_damage_to_the_seal_alone_touches_no_file(cli, sealed):
    def identities():
        return {path: path.stat().st_ino for path in sealed.rglob("*") if SEAL not in str(path)}

    before, content = identities(), tree(sealed)
    for shard in shards_of(sealed / SEAL):
        flip(shard, 4100)
    assert cli.report("verify", sealed)["summary"]["repairable"] == 1
    assert cli.ok("repair", sealed)["kept"] == {}
    assert (identities(), tree(sealed)) == (before, content)


def test_a_folder_in_the_place_of_a_file_stays_and_the_rest_is_mended(cli, sealed):
    (sealed / "README.md").unlink()
    (sealed / "README.md").mkdir()
    flip(sealed / "model.safetensors", 9000)
    assert cli.report("verify", sealed)["summary"]["repairable"] == 0
    report = cli.report("repair", sealed, "--force")
    assert (report["exit_code"], report["repaired"]) == (DAMAGED, ["model.safetensors"])
    (sealed / "README.md").rmdir()
    cli.ok("repair", sealed)


@pytest.mark.linux
@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_repair_never_writes_through_a_link(cli, model, work, link):
    path, blob = model / "model.safetensors", work / "blob"
    weights = path.read_bytes()
    link(path.rename(blob), path)
    cli.ok("seal", model, "--parity", "10%")
    flip(blob, 9000)
    flipped = blob.read_bytes()
    assert os.path.samefile(cli.ok("repair", model)["kept"]["model.safetensors"], blob)
    assert (path.read_bytes(), blob.read_bytes()) == (weights, flipped)


def test_a_damaged_manifest_is_not_restored_while_a_save_is_running(cli, model, large):
    cli.ok("save", model, "ckpt", "--parity", "2%")
    process = cli.frozen("save", large, "ckpt", "--overwrite", "--block-size=4K", "--threads=1")
    flip("ckpt/manifest.json", 100)
    assert "running" in cli.fails(INCOMPLETE, "repair", "ckpt")["cause"]
    saved = cli.thaw(process)
    assert json.loads(Path("ckpt/manifest.json").read_text())["id"] == saved["id"]
    cli.ok("verify", "ckpt")


def test_verify_and_repair_agree_on_damage_across_several_files(cli):
    generator = random.Random(7)
    Path("original").mkdir()
    for number in range(8):
        size = generator.randrange(60_000, 90_000)
        Path(f"original/{number}.bin").write_bytes(generator.randbytes(size))
    cli.ok("seal", "original", "--parity", "16%", "--block-size", "4K")
    outcomes = []
    for case in range(20):
        folder = Path(shutil.copytree("original", str(case)))
        first, *others = generator.sample(sorted(folder.glob("*.bin")), generator.randint(2, 3))
        first.unlink()
        for path in others:
            for page in generator.sample(range(14), generator.choice([1, 3, 4, 6])):
                flip(path, 4096 * page + generator.randrange(4096))
        promised = cli.report("verify", folder)["summary"]["repairable"] == 1
        assert cli.report("repair", folder)["ok"] == promised, case
        assert (own_tree(folder) == own_tree("original")) == promised, case
        outcomes.append(promised)
    assert 3 <= outcomes.count(True) <= 17


@pytest.mark.parametrize("parity", [[], ["--parity", "2%"]])
def test_a_seal_of_many_small_files_is_small_and_checks_each(cli, parity):
    count = 500
    generator = random.Random(1)
    Path("many").mkdir()
    for number in range(count):
        Path(f"many/{number}").write_bytes(generator.randbytes(200))
    cli.ok("seal", "many", *parity)
    assert sum(path.stat().st_blocks * 512 for path in Path("many", SEAL).iterdir()) < 500 * count
    shutil.copy("many/7", "7")
    flip("many/7", 199)
    assert cli.fails(DAMAGED, "verify", "many/7")["files"] == ["7"]
    cli.ok("verify", "many/8")
    assert cli.ok("repair", "many", *([] if parity else ["--from", "."]))["repaired"] == ["7"]
    assert Path("many/7").read_bytes() == Path("7").read_bytes()


def test_verify_knows_that_a_lost_empty_file_needs_no_parity(cli, model):
    cli.ok("seal", model)
    (model / ".gitattributes").unlink()
    assert cli.report("verify", model)["summary"]["repairable"] == 1
    assert cli.ok("repair", model)["repaired"] == [".gitattributes"]


@pytest.mark.parametrize("newer", ["pytorch_model.bin", "model-00001-of-00001.safetensors"])
def test_old_weights_do_not_come_back_beside_newer_ones(cli, sealed, newer):
    shutil.copytree(sealed, "backup")
    (sealed / "model.safetensors").rename(sealed / newer)
    report = cli.report("repair", sealed, "--from", "backup")
    assert report["edited"] == ["model.safetensors"] and newer in report["error"]["cause"]
    assert not (sealed / "model.safetensors").exists()
    cli.ok("repair", sealed, "--from", "backup", "--force")
    assert (sealed / "model.safetensors").exists()
