"""Trainer and Accelerate beside other threads, jobs and users."""

import importlib
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import pytest
import safetensors.torch
import torch

import dscheckpoint

from ..launch import run_ranks
from ..support import assert_same, names_in
from ..user_code import TENSORS, installed, train
from .test_trainer import alone

pytestmark = pytest.mark.xdist_group("trainer")


def test_no_patch_outlives_its_call_or_reaches_another_thread(jobs):
    def functions():
        return torch.save, torch.load, safetensors.torch.save_file, safetensors.torch.load_file

    imports = "from torch import save, load\nfrom safetensors.torch import save_file, load_file\n"
    for name in ("while_saving", "while_loading"):
        Path(f"{name}.py").write_text(f"{imports}kept = [save, load, save_file, load_file]\n")

    def hook(folder):
        save, _, save_tensors, _ = importlib.import_module("while_saving").kept
        save(TENSORS, folder / "average.pt")
        save_tensors(TENSORS, folder / "average.safetensors")

    def check():
        sys.path.insert(0, os.getcwd())
        before = functions()
        accelerator, _, handle = installed(jobs, hook)
        accelerator.register_load_state_pre_hook(lambda *_: __import__("while_loading"))
        accelerator.save_state("first")
        accelerator.load_state("first")
        torch.save(TENSORS, "first/average.pt")  # a kept loader must see the new file
        accelerator.save_state("second")
        handle.wait()
        for module in map(sys.modules.get, ("while_saving", "while_loading")):
            assert (module.save, module.load, module.save_file, module.load_file) == before
            assert_same(module.kept[1]("first/average.pt"), TENSORS)
            assert_same(module.kept[3]("second/average.safetensors"), TENSORS)
        assert functions() == before

    alone(check)
    assert {"average.pt", "average.safetensors"} <= set(dscheckpoint.Reader("second").files)


def test_two_jobs_in_one_process_save_to_sibling_folders_at_once(jobs):
    def check():
        real_save, both_inside = torch.save, threading.Barrier(2, timeout=30)

        def hook(folder):
            (folder / "name.txt").write_text(folder.name)
            both_inside.wait()

        def save(job, folder):
            job[0].save_state(folder)
            job[2].wait()

        threads = [
            threading.Thread(target=save, args=(installed(jobs, hook), f"runs/{name}"))
            for name in "ab"
        ]
        for step in ("start", "join"):
            for thread in threads:
                getattr(thread, step)()
        assert torch.save is real_save

    alone(check)
    assert names_in("runs") == ["a", "b"]
    for name in "ab":
        reader = dscheckpoint.Reader(f"runs/{name}")
        assert reader.read_file("name.txt") == name.encode() and "optimizer.bin" in reader.outline()


def test_a_save_clears_the_scratch_of_a_killed_job_and_not_that_of_a_live_one(jobs):
    def save(name, hook=None):
        accelerator, _, handle = installed(jobs, hook)
        accelerator.save_state(f"runs/{name}")
        handle.wait()

    def die(folder):
        (folder / "left.txt").touch()
        signal.raise_signal(signal.SIGKILL)

    def let_others_run(folder):
        (folder / "mine.txt").write_text("mine")
        run_ranks(lambda _: save("killed", die), 1, gloo=False)
        assert list(Path("runs").rglob("left.txt"))
        alone(lambda: save("other"))
        assert not list(Path("runs").rglob("left.txt"))

    alone(lambda: save("live", let_others_run))
    assert names_in("runs") == ["live", "other"]
    assert dscheckpoint.Reader("runs/live").read_file("mine.txt") == b"mine"


def test_a_background_failure_is_raised_by_the_accelerator_whose_save_failed(jobs):
    def check():
        (first, _, failing), (second, _, healthy) = installed(jobs, overlap=True), installed(jobs)
        first.save_state("a")
        shutil.rmtree("a", ignore_errors=True)
        while not Path("a").is_file():  # the save may still be creating files
            shutil.rmtree("a", ignore_errors=True)
            if not Path("a").exists():
                Path("a").touch()
        failing.fence()
        second.save_state("b")
        second.load_state("b")
        healthy.wait()
        dscheckpoint.save(1, "unrelated")
        with pytest.raises(dscheckpoint.Error):
            first.save_state("c")
        first.save_state("c")
        failing.wait()

    alone(check)
    assert names_in(".") == ["a", "b", "c", "unrelated"]


def test_the_scratch_folder_is_private_and_the_checkpoint_has_the_usual_mode(jobs):
    def hook(folder):
        assert not all(each.stat().st_mode & 0o011 for each in folder.parents[:2])

    def check():
        os.umask(0o022)
        train(jobs, "run")
        accelerator, _, handle = installed(jobs, hook)
        accelerator.save_state("state")
        handle.wait()

    alone(check)
    for folder in (Path("run/checkpoint-2"), Path("state")):
        assert folder.stat().st_mode & 0o777 == 0o755
        assert {each.stat().st_mode & 0o777 for each in folder.iterdir()} == {0o644}
