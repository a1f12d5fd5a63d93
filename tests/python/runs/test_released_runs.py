"""Resuming the folders that the adapters of an earlier release wrote, and stock Trainer's."""

import importlib
import shutil
from pathlib import Path

import pytest

from ..adapters.test_trainer import alone, outcomes, run
from ..support import ROOT, names_in

pytestmark = pytest.mark.xdist_group("trainer")


@pytest.fixture
def released(jobs):
    shutil.copytree(ROOT / "tests/fixtures/format-1-adapter-runs", ".", dirs_exist_ok=True)
    module = importlib.import_module("python.released_jobs")
    return lambda work: alone(lambda: (jobs.describe_launch(), work(module))[1])


@pytest.mark.parametrize(
    ("folder", "mirror"),
    [("trainer", None), ("trainer", "trainer-mirror"), ("new disk", "trainer-mirror")],
)
def test_a_released_trainers_folder_or_mirror_resumes_and_rotates(released, folder, mirror):
    wanted, _ = released(lambda job: job.train("uninterrupted", 4))
    found, step_count = released(lambda job: job.train(folder, 4, True, mirror))
    assert found == pytest.approx(wanted, abs=1e-6) and step_count == 2
    assert names_in(folder) == names_in(mirror or folder) == ["checkpoint-4"]


def test_a_released_accelerate_project_resumes_rotates_and_gains_a_mirror(released):
    wanted = released(lambda job: job.loop("uninterrupted", job.ROWS[:4]))
    found = released(lambda job: job.loop("accelerate", job.ROWS[2:4], True, mirror="mirror"))
    assert found == pytest.approx(wanted, abs=1e-6)
    assert names_in("accelerate/checkpoints") == names_in("mirror") == ["checkpoint_1"]


def test_a_stock_checkpoint_of_the_model_alone_is_resumed_as_stock_trainer_resumes_it(jobs):
    run(jobs.train, 1, "run", 6, until=4, install=None, save_only_model=True)
    shutil.copytree("run", "stock")
    wanted, _, _ = run(jobs.train, 1, "stock", 6, install=None, resume=True)
    found, first, warned = run(jobs.train, 1, "run", 6, resume=True)
    assert (found, first) == (wanted, 5) and "lacks the optimizer's state" in warned[0]


def test_a_named_stock_checkpoint_without_its_optimizer_is_resumed_with_a_warning(jobs):
    run(jobs.train, 1, "run", 6, until=4, install=None)
    Path("run/checkpoint-4/optimizer.pt").unlink()
    _, first, warned = run(jobs.train, 1, "run", 6, resume="run/checkpoint-4")
    assert first == 5 and "lacks the optimizer's state" in warned[0]


def test_a_stock_checkpoint_of_fsdp_gets_trainers_own_refusal_and_is_not_passed_over(jobs):
    run(jobs.train, 1, "run", 6, until=4, install=None)
    folder = Path("run/checkpoint-4")
    (folder / "model.safetensors").unlink()
    shutil.copy(folder / "scheduler.pt", folder / "pytorch_model_fsdp.bin")
    (ended,) = outcomes(jobs.train, 1, "run", 6, resume=True)
    assert "only supported when using PyTorch FSDP" in str(ended.error)


def test_a_stock_checkpoint_whose_weights_trainer_would_not_find_is_passed_over(jobs):
    run(jobs.train, 1, "run", 6, until=4, install=None)
    Path("run/checkpoint-4/model.safetensors").rename("run/checkpoint-4/adapter_model.old")
    Path("run/checkpoint-4/logs").mkdir()
    assert run(jobs.train, 1, "run", 6, resume=True)[1] == 3
