"""What hooks, callbacks and subclasses may do to the files of Trainer's and Accelerate's saves."""

import json
import os
import shutil
import threading
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
from safetensors.torch import load_file, save_file

import dscheckpoint
from dscheckpoint import DamagedError, UsageError

from ..launch import results_of
from ..support import assert_same, names_in
from ..user_code import TENSORS, acting, installed, train
from .test_trainer import alone, flip, run

pytestmark = pytest.mark.xdist_group("trainer")


def test_what_a_hook_writes_is_a_real_file_at_once(jobs):
    def hook(folder):
        save_file(TENSORS, folder / "early import.safetensors")
        safetensors.torch.save_file(TENSORS, folder / "average.safetensors")
        thread = threading.Thread(target=lambda: torch.save(TENSORS, folder / "thread.pt"))
        thread.start()
        thread.join()
        torch.save(TENSORS, folder / "average.pt")
        jobs.language_model().save_pretrained(folder / "model")
        assert_same(load_file(folder / "average.safetensors"), TENSORS)
        shutil.copy(folder / "average.pt", folder / "copy.pt")
        shutil.copytree(folder, "backup")

    def save():
        accelerator, _, handle = installed(jobs, hook)
        accelerator.save_state("state")
        handle.wait()
        jobs.GPT2LMHeadModel.from_pretrained("backup/model")
        accelerator.load_state("state")

    alone(save)
    for folder in (Path("state"), Path("backup")):
        for name in ("average.pt", "copy.pt", "thread.pt"):
            assert_same(torch.load(folder / name), TENSORS)
        for name in ("early import.safetensors", "average.safetensors"):
            assert_same(load_file(folder / name), TENSORS)
    reader = dscheckpoint.Reader("state")
    assert "model/model.safetensors" in reader.files and "optimizer.bin" in reader.outline()
    assert names_in(".") == ["backup", "state"]


def test_links_folders_neighbours_and_late_writes_of_a_hook_reach_the_real_folder(jobs):
    remembered = []

    def hook(folder):
        remembered.extend([folder, (folder / "open.log").open("w")])
        (folder / "empty").mkdir()
        (folder / "weights").symlink_to(folder / "model.safetensors")
        (folder / "data").symlink_to(Path("data").absolute())
        (folder.parent / f"{folder.name}.txt").write_text("beside")
        Path("runs/latest").symlink_to(folder)

    def save():
        accelerator, _, handle = installed(jobs, hook)
        accelerator.save_state("runs/a")
        folder, log = remembered
        (folder / "soon.txt").write_text("soon")
        dscheckpoint.wait()
        (folder / "later.txt").write_text("later")
        with log:
            log.write("line")
        handle.wait()
        accelerator.load_state("runs/latest")
        with pytest.raises(FileNotFoundError):
            (folder / "last.txt").write_text("last")
        folder.mkdir(parents=True)
        (folder / "last.txt").write_text("last")
        handle.wait()

    Path("data").mkdir()
    alone(save)
    assert names_in("runs") == ["a", "a.txt", "latest"] and dscheckpoint.verify("runs/a")
    folder = Path("runs/a")
    texts = [(folder / name).read_text() for name in ("soon.txt", "later.txt", "open.log")]
    assert texts == ["soon", "later", "line"] and (folder / "empty").is_dir()
    assert (folder / "last.txt").read_text() == "last"
    assert (folder / "weights").samefile(folder / "model.safetensors")
    assert (folder / "data").samefile("data")


def test_a_file_that_changes_during_its_save_fails_that_save_and_is_kept(jobs):
    remembered = []

    def hook(folder):
        remembered.append(folder / "notes.txt")
        remembered[0].write_text("first")

    def save():
        accelerator, _, handle = installed(jobs, hook, overlap=True)  # no commit before the fence
        accelerator.save_state("state")
        remembered[0].write_text("second")
        with pytest.raises(UsageError, match=r"notes\.txt\.late"):
            handle.wait()

    alone(save)
    assert Path("state/notes.txt.late").read_text() == "second" and dscheckpoint.verify("state")


def test_a_script_that_rewrites_the_weights_after_save_state_resumes_or_is_told(jobs):
    def save():
        accelerator, model, handle = installed(jobs, background=False)
        bias = model.transformer.ln_f.bias.data
        accelerator.save_state("state")
        bias.fill_(7)
        safetensors.torch.save_model(model, "state/model.safetensors", {"of": "the script"})
        bias.fill_(0)
        accelerator.load_state("state")
        assert set(bias.tolist()) == {7} and dscheckpoint.verify("state")

        accelerator.save_state("state")
        flip("state/model.safetensors")  # this could be damage, and so is never sealed
        with pytest.raises(DamagedError, match="was changed after its save"):
            handle.wait()

    alone(save)
    assert not dscheckpoint.verify("state")


def rework(folder):
    """Reads, rewrites, copies and deletes what Trainer has written so far."""
    weights = load_file(folder / "model.safetensors")
    save_file({name: each.clone() for name, each in weights.items()}, folder / "new", {"my": "key"})
    del weights
    os.replace(folder / "new", folder / "model.safetensors")
    shutil.copy(folder / "model.safetensors", folder / "copy.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"mine": 1}))
    (folder / "generation_config.json").unlink()
    (folder / "notes.pt").write_text("not what its name suggests")
    if (folder / "scheduler.pt").exists():
        torch.save(torch.load(folder / "scheduler.pt"), folder / "scheduler.pt")


PLACES = ["_save", "save_model", "_save_rng_state", "_save_checkpoint", "on_save"]


@pytest.mark.parametrize("where", PLACES)
def test_a_checkpoint_whose_files_user_code_has_reworked_resumes_exactly(jobs, where):
    def check():
        train(jobs, "run", **acting(jobs, where, rework))
        assert train(jobs, "run", 3, resume=True) == train(jobs, "stock", 3, install=False)

    alone(check)
    folder = Path("run/checkpoint-2")
    assert names_in("run") == ["checkpoint-2", "checkpoint-3"] and dscheckpoint.verify(folder)
    assert json.loads((folder / "config.json").read_text())["mine"] == 1
    assert_same(load_file(folder / "copy.safetensors"), load_file(folder / "model.safetensors"))
    # Only an override that runs after the optimizer's write keeps that from being taken over.
    assert ("optimizer.pt" in dscheckpoint.load(folder)) == (where != "_save_rng_state")


def test_the_mirror_gets_a_callbacks_edits_and_replaces_no_earlier_damaged_folder(jobs):
    mirrored = {"install": {"mirror": "mirror"}}
    alone(lambda: train(jobs, "run", **mirrored, **acting(jobs, "on_save", rework)))
    flip("run/checkpoint-2/model.safetensors")
    Path("run/_superseded-1-checkpoint-2").mkdir()
    Path("run/_superseded-1-checkpoint-2/mine").touch()
    assert run(jobs.train, 1, "run", 3, resume=True, **mirrored)[1] == 3
    assert json.loads(Path("run/checkpoint-2/config.json").read_text())["mine"] == 1
    assert names_in("run/_superseded-1-checkpoint-2") == ["mine"] and len(names_in("run")) == 4


def test_two_ranks_resume_after_a_callback_has_reworked_the_files(jobs):
    def on_first_rank(folder):
        if torch.distributed.get_rank() == 0:
            rework(folder)

    def check(rank):
        train(jobs, "run", **acting(jobs, "on_save", on_first_rank))
        assert train(jobs, "run", 3, resume=True) == train(jobs, "stock", 3, install=False)

    results_of(check, 2)


BREAKAGES = {
    "lacks weights": lambda folder: (folder / "model.safetensors").rename(folder / "w.safetensors"),
    "save_only_model=True": lambda folder: (folder / "optimizer.pt").unlink(),
    "model.safetensors is malformed": lambda folder: os.truncate(folder / "model.safetensors", 99),
    "optimizer.pt is not a file": lambda folder: (folder / "optimizer.pt").write_text("junk"),
}


@pytest.mark.parametrize("where", ["_save_rng_state", "on_save"])
def test_user_code_that_breaks_a_checkpoint_fails_that_save(jobs, where):
    def check():
        for number, (message, act) in enumerate(BREAKAGES.items()):
            with pytest.raises(UsageError, match=f"checkpoint-2 would not resume.*{message}"):
                train(jobs, f"run{number}", 4, **acting(jobs, where, act))
            assert names_in(f"run{number}") == (["checkpoint-2"] if where == "on_save" else [])

    alone(check)


def test_a_callback_that_copies_a_placeholder_over_a_file_or_deletes_shards_fails(jobs):
    def copy(folder):
        (folder / "optimizer.pt").rename(folder / "old.pt")
        shutil.copy(folder / "old.pt", folder / "optimizer.pt")

    def delete(pattern):
        return lambda folder: [each.unlink() for each in folder.glob(pattern)]

    def check():
        with pytest.raises(UsageError, match=r"old\.pt is a copy of a placeholder"):
            train(jobs, "copied", **acting(jobs, "on_save", copy))
        for pattern in ("*.shard", "manifest.json"):
            with pytest.raises(DamagedError, match="after (its|the) save"):
                train(jobs, pattern[2:], **acting(jobs, "on_save", delete(pattern)))

    alone(check)


def test_damage_in_a_file_that_a_callback_has_not_edited_is_not_sealed(jobs):
    def edit_beside_damage(folder):
        weights = folder / "model.safetensors"
        times = weights.stat()
        flip(weights)
        os.utime(weights, ns=(times.st_atime_ns, times.st_mtime_ns))
        (folder / "config.json").write_text("{}")

    def check():
        with (
            mock.patch("dscheckpoint._adapters.hugging_face.edits._LARGEST_HASHED_BYTES", 0),
            pytest.raises(DamagedError, match=r"model\.safetensors"),
        ):
            train(jobs, "run", **acting(jobs, "on_save", edit_beside_damage))

    alone(check)


def test_weights_that_a_callback_adds_are_sealed_and_its_other_files_are_no_damage(jobs):
    def add(folder):
        (folder / "junk.npy").write_text("junk")
        (folder / "second").mkdir()
        shutil.copy(folder / "adapter_model.safetensors", folder / "second")
        shutil.copy(folder / "adapter_config.json", folder / "second")
        dscheckpoint.save({}, folder / "inner", sealed={"table.bin": b"its own"})

    def check():
        train(jobs, "run", lora=True, **acting(jobs, "on_save", add))
        train(jobs, "run", 3, resume=True, lora=True)

    alone(check)
    files = dscheckpoint.Reader("run/checkpoint-2").files
    assert "second/adapter_model.safetensors" in files and "inner/table.bin" not in files


def test_a_save_leaves_no_older_weights_that_a_resume_would_prefer(jobs):
    def check():
        accelerator, *_ = jobs.prepared("project")
        accelerator.save_state("stock")
        dscheckpoint.accelerate.install(accelerator, background=False)
        with pytest.raises(dscheckpoint.ExistsError, match=r"stock.model\.safetensors"):
            accelerator.save_state("stock", safe_serialization=False)
        Path("stock/model.safetensors").unlink()
        for is_safe in (False, True, False):
            accelerator.save_state("stock", safe_serialization=is_safe)

    alone(check)
    assert names_in(".") == ["stock"] and "model.safetensors" not in names_in("stock")


def test_a_callback_may_clear_the_optimizer_from_earlier_checkpoints(jobs):
    def clear_earlier(folder):
        if folder.name == "checkpoint-4":
            folder.with_name("checkpoint-2").joinpath("optimizer.pt").unlink()

    def check():
        train(jobs, "run", 4, **acting(jobs, "on_save", clear_earlier))
        with pytest.raises(dscheckpoint.CheckpointWarning, match="lacks the optimizer's state"):
            train(jobs, "run", 4, resume="run/checkpoint-2")

    alone(check)
    assert dscheckpoint.verify("run/checkpoint-2")
    assert "optimizer.pt" not in dscheckpoint.load("run/checkpoint-2")


def test_a_subclass_that_makes_the_real_folder_during_the_save_keeps_its_files(jobs):
    def write(_):
        Path("run/checkpoint-2/notes").mkdir(parents=True)
        Path("run/checkpoint-2/notes/mine.txt").write_text("mine")

    alone(lambda: train(jobs, "run", **acting(jobs, "_save", write)))
    assert Path("run/checkpoint-2/notes/mine.txt").read_text() == "mine"
    assert dscheckpoint.verify("run/checkpoint-2") and names_in("run") == ["checkpoint-2"]
