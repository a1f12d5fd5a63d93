"""Every reader, times every way in which a checksum covers a file, times every name of that file.

DSCHECKPOINT_SEED chooses the tensors and the bits that are flipped.
"""

import os
import random
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import dscheckpoint

from .. import covered_files as each
from ..covered_files import Readers, flip, names_of

pytestmark = pytest.mark.filterwarnings("ignore::dscheckpoint.CheckpointWarning")

SEED = os.environ.get("DSCHECKPOINT_SEED", "0")
COVERS = [*each.WITH_MANIFEST, each.seal_of_each_file, *each.WITH_RECORDED_HASH]
CASES = [(write, cover) for write in each.FOREIGN for cover in COVERS] + [
    *((write, each.nothing_more) for write in each.WITH_OWN_CHECKSUMS),
    (each.checkpoint, each.seal_far_above),
]


class Case:
    def __init__(self, program, write, cover, rows=None):
        self.random = random.Random(f"{SEED} {write.__name__} {cover.__name__}")
        torch.manual_seed(self.random.getrandbits(32))
        # A seal treats small files differently, and the largest size spans two blocks.
        self.w = torch.randn(rows or self.random.choice([4, 200, 4500]), 64)
        Path("m").mkdir()
        opened, holder = write(Path("m"), self.w)
        if write is each.checkpoint:
            Path("m/notes.txt").write_text("something for a seal to cover")
        folder, self.manifest_folder = cover(Path("m"))
        self.path, self.holder = (folder / path.relative_to("m") for path in (opened, holder))
        self.holder = self.holder.absolute()
        self.by_folder = write in each.OPENED_BY_FOLDER
        only_crcs = cover is each.nothing_more and write is not each.checkpoint
        self.readers = Readers(program, self.w, "value" if write is each.npy else "w", only_crcs)

    def names(self):
        return names_of(self.path, self.by_folder)

    def flip_a_bit_of_the_tensor(self):
        content = self.holder.read_bytes()
        starts = [content.find(rows.numpy().tobytes()[:16]) for rows in (self.w, self.w.T)]
        assert max(starts) >= 0
        flip(
            self.holder,
            max(starts) + self.random.randrange(self.w.nbytes),
            self.random.randrange(8),
        )

    def survivors(self, names, errors):
        """The readers that did not raise one of `errors`, and what they did instead."""
        found = []
        for name in names:
            for reader, read in self.readers.all(name):
                try:
                    read()
                    found.append(f"{reader}({name}) returned")
                except errors:
                    assert not self.readers.out.exists() or not any(self.readers.out.iterdir())
                except (dscheckpoint.Error, AssertionError) as error:
                    found.append(f"{reader}({name}): {error}")
        return found


def function_name(function):
    return function.__name__


@pytest.mark.parametrize("write, cover", CASES, ids=function_name)
def test_no_reader_returns_a_value_from_a_file_with_a_flipped_bit(cli_binary, write, cover):
    case = Case(cli_binary, write, cover)
    for name in case.names():
        case.readers.read_load(name)
    for _, read in case.readers.all(case.path):
        read()
    case.flip_a_bit_of_the_tensor()
    assert case.survivors(case.names(), dscheckpoint.DamagedError) == []


@pytest.mark.parametrize("write", each.FOREIGN, ids=function_name)
@pytest.mark.parametrize(
    "cover", [each.folder_seal, each.sealed_files_of_a_checkpoint], ids=function_name
)
def test_a_flipped_bit_in_a_header_or_an_index_is_damage(cli_binary, write, cover):
    case = Case(cli_binary, write, cover, rows=200)
    file = case.path / ".metadata" if write is each.dcp_folder else case.path
    for offset in (0, case.random.randrange(1, 64)):
        flip(file, offset)
        assert case.survivors([case.path], dscheckpoint.DamagedError) == []
        flip(file, offset)


def tables(folder):
    """The shards that hold only the checksums of a sealed file."""
    return [shard for shard in folder.glob("*.shard") if shard.stat().st_size == 8192]


HARMS = {
    "manifest emptied": lambda folder: (folder / "manifest.json").write_bytes(b""),
    "manifest zeroed": lambda folder: (folder / "manifest.json").write_bytes(bytes(500)),
    "manifest deleted": lambda folder: (folder / "manifest.json").unlink(),
    "manifest's first bit flipped": lambda folder: flip(folder / "manifest.json", 0),
    "feature's name flipped": lambda folder: flip(
        folder / "manifest.json", (folder / "manifest.json").read_bytes().index(b"sealed")
    ),
    "table flipped": lambda folder: [flip(shard, 4096 + 40) for shard in tables(folder)],
    "table deleted": lambda folder: [shard.unlink() for shard in tables(folder)],
}


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("cover", each.WITH_MANIFEST, ids=function_name)
def test_a_damaged_cover_fails_the_read(cli_binary, cover, harm):
    write = random.Random(f"{SEED} {harm} {cover.__name__}").choice(each.FOREIGN)
    case = Case(cli_binary, write, cover, rows=200)
    HARMS[harm](case.manifest_folder)
    errors = dscheckpoint.DamagedError, dscheckpoint.IncompleteError
    assert case.survivors(case.names(), errors) == []


def sealed_model(**files):
    Path("m").mkdir()
    for name, tensors in files.items():
        safetensors.torch.save_file(tensors, f"m/{name}.safetensors")
    Path("m/README.md").write_text("A model.\n")
    dscheckpoint.seal("m", parity="2%")


def test_an_edited_readme_does_not_keep_sealed_weights_from_loading():
    sealed_model(model={"w": torch.ones(3)})
    Path("m/README.md").write_text("A model, with more words.\n")
    assert dscheckpoint.load("m")["w"].tolist() == [1, 1, 1]


def test_a_folder_that_has_lost_a_sealed_file_does_not_load_as_a_smaller_model():
    sealed_model(a={"a": torch.ones(3)}, b={"b": torch.ones(3)})
    os.remove("m/b.safetensors")
    for path in ("m", "m/b.safetensors"):
        with pytest.raises(dscheckpoint.DamagedError, match="b.safetensors.*missing"):
            dscheckpoint.load(path)
    assert list(dscheckpoint.load("m/a.safetensors")) == ["a"]


def test_the_advice_for_a_damaged_file_and_for_a_replaced_one_works(cli):
    w = torch.randn(1_000_000)
    sealed_model(model={"w": w})
    flip("m/model.safetensors", 2_000_000)
    with pytest.raises(dscheckpoint.DamagedError, match="dscheckpoint repair") as caught:
        dscheckpoint.load("m")
    assert "w" in caught.value.tensors
    cli("repair", "m")
    assert torch.equal(dscheckpoint.load("m")["w"], w)
    safetensors.torch.save_file({"w": torch.ones(2)}, "m/model.safetensors")
    with pytest.raises(dscheckpoint.DamagedError, match="dscheckpoint seal --force"):
        dscheckpoint.load("m")
    cli("seal", "--force", "m")
    assert dscheckpoint.load("m")["w"].tolist() == [1, 1]


def test_a_cached_file_that_was_changed_on_purpose_loads_once_it_is_sealed(cli):
    Path("m").mkdir()
    each.safetensors_file(Path("m"), torch.ones(2))
    snapshot, _ = each.hub_cache(Path("m"))
    changed = safetensors.torch.save({"w": torch.zeros(2)})
    (snapshot / "model.safetensors").write_bytes(changed)
    with pytest.raises(dscheckpoint.DamagedError, match="SHA-256.*dscheckpoint seal --force"):
        dscheckpoint.load(snapshot)
    cli("seal", "--force", snapshot)
    assert dscheckpoint.load(snapshot)["w"].tolist() == [0, 0]


def test_a_download_that_was_saved_over_is_no_longer_held_to_its_note():
    Path("m").mkdir()
    file, _ = each.safetensors_file(Path("m"), torch.ones(2))
    each.hub_download(Path("m"))
    safetensors.torch.save_file({"w": torch.zeros(2)}, file)
    os.utime(file, (file.stat().st_mtime + 60,) * 2)
    assert dscheckpoint.load("m")["w"].tolist() == [0, 0]


def test_a_sealed_file_is_checked_under_the_name_that_a_kill_leaves_it():
    w = torch.randn(1000)
    dscheckpoint.save({}, "ckpt", sealed={"model.safetensors": {"w": w}})
    (shard,) = tables(Path("ckpt"))
    own = Path("ckpt/model.safetensors").rename(shard.with_suffix(".sealed"))
    for path in ("ckpt/model.safetensors", own):
        assert torch.equal(dscheckpoint.load(path)["w"], w)
    flip(own, 2000)
    for path in ("ckpt/model.safetensors", own):
        with pytest.raises(dscheckpoint.DamagedError):
            dscheckpoint.load(path)


def test_what_covers_nothing_does_not_stop_a_load():
    """Another program's manifest, a checkpoint without sealed files, a new file under a seal."""
    sealed_model(model={"w": torch.ones(3)})
    Path("web").mkdir()
    Path("web/manifest.json").write_text('{"name": "an app"}')
    dscheckpoint.save({"w": torch.ones(3)}, "ckpt")
    Path("ckpt/manifest.json").write_text("")
    for folder in ("m", "web", "ckpt"):
        shutil.copy("m/model.safetensors", f"{folder}/new.safetensors")
        assert dscheckpoint.load(f"{folder}/new.safetensors")["w"].tolist() == [1, 1, 1]


def test_a_reader_of_a_sealed_file_says_when_a_save_has_replaced_it():
    dscheckpoint.save({}, "ckpt", sealed={"model.safetensors": {"w": torch.ones(3)}})
    reader = dscheckpoint.Reader("ckpt/model.safetensors")
    dscheckpoint.save({}, "ckpt", True, sealed={"model.safetensors": {"w": torch.zeros(3)}})
    with pytest.raises(dscheckpoint.IncompleteError):
        reader.load()
