"""The checkpoint engine, in real DeepSpeed runs on two ranks."""

import importlib
import signal
from pathlib import Path

import pytest

import dscheckpoint

from ..launch import results_of, run_ranks
from ..support import assert_same

JOBS = "python.deepspeed_jobs"
PRELOAD = [JOBS, "torch._dynamo"]
PHASES = {"starting": 1, "arriving": 1, "writing": 1, "committed": 2}  # the step that is kept


def job(rank, name, *arguments):
    return getattr(importlib.import_module(JOBS), name)(*arguments)


def succeed(name, *arguments):
    return results_of(job, 2, name, *arguments, preload=PRELOAD)[0]


def test_each_zero_stage_resumes_to_an_unbroken_runs_weights_and_gives_them_in_fp32():
    succeed("resume_at_each_stage", [(0, "bf16"), (1, "fp32"), (2, "fp16"), (3, "bf16")])


@pytest.mark.slow
def test_each_zero_stage_does_so_in_every_precision():
    cases = [(stage, each) for stage in range(4) for each in ("fp32", "bf16", "fp16")]
    succeed("resume_at_each_stage", [*cases, (1, "bf16-sums")])


def test_from_pretrained_gives_the_engines_logits_from_either_kind_of_tag():
    succeed("export_for_from_pretrained")


@pytest.mark.parametrize("kind", ["pipeline", "experts"])
def test_a_model_that_is_split_over_the_ranks_resumes(kind):
    succeed("resume_split", kind)


def test_the_example_resumes_to_the_weights_of_an_unbroken_run(cli):
    succeed("run_example")
    assert_same(dscheckpoint.load("broken/fp32"), dscheckpoint.load("unbroken/fp32"))
    assert cli("verify", "broken/last")["ok"]


def test_a_failure_on_one_rank_raises_on_both_and_latest_stays_whole():
    # A rank whose disk is full could not tell the other through a store that is a file.
    results_of(job, 2, "fail_in_each_phase", preload=PRELOAD, gloo="tcp")


def test_damage_that_one_rank_meets_raises_on_both_before_the_model_changes():
    succeed("meet_damage_on_one_rank")


def test_it_takes_the_aio_section_reads_old_files_safely_and_leaves_exports_to_torch():
    succeed("live_beside_torch_files")


def test_a_load_of_the_weights_alone_reads_no_optimizer_state():
    succeed("load_weights_alone")


def test_the_files_that_deepspeed_copies_from_nvme_are_checked_before_a_load():
    succeed("check_offloaded_files")


def test_a_stock_tag_is_checked_by_its_crcs_or_its_seal_before_a_load():
    succeed("check_stock_files")


def test_a_subclass_keeps_its_signature_and_its_own_files_are_real_at_once():
    succeed("save_through_a_subclass")


def test_a_release_that_passes_the_tag_as_a_string_saves_and_resumes():
    succeed("save_as_older_releases_do")


@pytest.mark.parametrize("victim", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_killed_rank_fails_the_other_and_leaves_one_whole_step(victim):
    for phase in PHASES:
        outcomes = run_ranks(job, 2, "be_killed", victim, phase, preload=PRELOAD)
        assert outcomes[victim].exit_code == -signal.SIGKILL
        assert f"rank {victim}" in str(outcomes[1 - victim].error)
    found = succeed("steps_found", [f"{phase}-{victim}" for phase in PHASES])
    assert found == list(PHASES.values())


def test_an_audit_knows_whether_a_stock_tag_is_complete():
    def incomplete():
        faults = dscheckpoint.verify("stock", recursive=True).faults
        return [fault.cause for fault in faults if fault.kind == "incomplete"]

    succeed("save_stock_tags")
    assert dscheckpoint.verify("stock", recursive=True)
    files = list(Path("stock").glob("stage[123]/*"))
    assert len(files) == 10
    for path in files:
        path.rename("away")
        (cause,) = incomplete()
        assert path.name.removeprefix("bf16_") in cause or "model_states" in path.name
        Path("away").rename(path)
