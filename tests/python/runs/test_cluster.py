"""Saving by steps, by time and before a pre-emption, and what a save tells of itself."""

import io
import logging
import os
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import dscheckpoint
from dscheckpoint import Manager, Preempted, UsageError, _progress

from ..launch import results_of, run_ranks
from ..support import CRAWL, MIB, noise, run_script, steps_in, wait_until


def test_maybe_save_goes_by_steps_and_builds_the_state_only_then():
    built = []
    with Manager("run", every_steps=3) as run:
        saved = [step for step in range(1, 8) if run.maybe_save(step, lambda: built.append(1))]
    assert saved == steps_in("run") == [3, 6] and len(built) == 2
    with pytest.raises(UsageError, match="every_steps"):
        Manager("run").maybe_save(1, {})


def test_maybe_save_goes_by_the_time_since_the_last_save(monkeypatch):
    now = 0
    monkeypatch.setattr("dscheckpoint._runs.schedule.time.monotonic", lambda: now)
    with Manager("run", every_seconds=25) as run:
        for step in range(1, 10):
            now = 10 * step
            run.save(step, {}) if step == 4 else run.maybe_save(step, {})
    assert steps_in("run") == [3, 4, 7]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_saves_the_step_in_hand_and_ends_the_process(number):
    result = run_script(f"""
        import signal
        with dscheckpoint.Manager("run", preemption=True) as run:
            for step in range(1, 9):
                if step == 5:
                    signal.raise_signal({int(number)})
                run.maybe_save(step, {{"step": step}})
    """)
    assert (result.returncode, result.stderr) == (128 + number, "")
    assert Manager("run").restore_latest() == (5, {"step": 5})


def test_the_guard_is_opt_in_and_ends_with_its_manager():
    before = signal.getsignal(signal.SIGTERM)
    with Manager("run", every_steps=1):
        assert signal.getsignal(signal.SIGTERM) is before
    with Manager("run", preemption=[signal.SIGTERM]):
        assert signal.getsignal(signal.SIGTERM) is not before
    assert signal.getsignal(signal.SIGTERM) is before


each_meeting = pytest.mark.parametrize("meeting", ["store", "folder"])


def group_of(rank, size, meeting):
    if meeting == "store":
        return dscheckpoint.Group()
    return dscheckpoint.Group(rank=rank, size=size, job="job")


def train_until_stopped(rank, signalled, lockstep, meeting):
    with Manager("run", preemption=True, group=group_of(rank, 3, meeting)) as run:
        for step in range(1, 100_000):
            if rank in signalled and step == 20:
                signal.raise_signal(signal.SIGTERM)
            dist.all_reduce(torch.ones(1)) if lockstep else time.sleep(0.001 * (1 + rank))
            run.maybe_save(step, {"step": step, "rank": dscheckpoint.PerRank(rank)})


@pytest.mark.parametrize("lockstep", [True, False])
@pytest.mark.parametrize("signalled", [[0], [2], [0, 1, 2]])
@each_meeting
def test_all_ranks_save_the_step_at_which_they_stop(signalled, lockstep, meeting):
    outcomes = run_ranks(train_until_stopped, 3, signalled, lockstep, meeting)
    errors = [each.error for each in outcomes]
    assert all(isinstance(error, Preempted) and error.code == 143 for error in errors), errors
    assert [error.step for error in errors] == 3 * steps_in("run")
    assert errors[0].step >= 20 and dscheckpoint.verify(Manager("run").path_of(errors[0].step))
    assert not list(Path("run").glob("*.meeting"))


def save_by_time(rank, meeting):
    saved = []
    with Manager("run", every_seconds=0.05, group=group_of(rank, 2, meeting)) as run:
        step = 0
        while len(saved) < 4:
            step += 1
            dist.all_reduce(torch.ones(1))
            saved += [step] if run.maybe_save(step, {"step": step}) else []
    return saved


@each_meeting
def test_ranks_agree_on_the_steps_that_a_clock_picks(meeting):
    first, second = results_of(save_by_time, 2, meeting)
    assert first == second == steps_in("run")


def end_before_the_other(rank, meeting):
    with Manager("run", preemption=True, group=group_of(rank, 2, meeting)) as run:
        if rank == 1:
            wait_until(Path("ended").exists)
            signal.raise_signal(signal.SIGTERM)
        pending = run.maybe_save(1, {})
    Path("ended").touch()
    return pending


@each_meeting
def test_a_signal_after_another_rank_has_finished_holds_nobody_up(meeting):
    assert results_of(end_before_the_other, 2, meeting) == [None, None]
    assert not list(Path().glob("run/*"))


def test_results_give_the_stall_the_duration_and_the_rate():
    start = time.perf_counter()
    blocking = dscheckpoint.save(noise(MIB), "a")
    background = dscheckpoint.save_async(noise(MIB), "b", io=CRAWL).wait()
    elapsed = time.perf_counter() - start
    for result in (blocking, background):
        assert 0 < result.stall_seconds < elapsed and 0 < result.seconds < elapsed
        assert result.bytes_per_second == MIB / result.seconds
    assert blocking.stall_seconds >= blocking.seconds
    assert repr(blocking).startswith("<SaveResult: 1 tensors, 1.05 MB stored as ")
    assert repr(dscheckpoint.verify("a")).endswith("checked: ok>")


def test_callbacks_run_in_order_once_their_checkpoint_is_durable_and_need_no_wait():
    seen = []
    for name in "ab":
        dscheckpoint.save_async(
            name,
            name,
            on_done=lambda result, name=name: seen.append((dscheckpoint.load(name), result.id)),
        )
    wait_until(lambda: len(seen) == 2)
    assert seen == [(name, dscheckpoint.Reader(name).id) for name in "ab"]


def test_a_callback_does_not_run_for_a_failed_save_and_its_own_failure_is_raised_once():
    seen = []
    dscheckpoint.save(1, "a")
    with pytest.raises(dscheckpoint.ExistsError):
        dscheckpoint.save_async(2, "a", on_done=seen.append).wait()
    dscheckpoint.save_async(2, "b", on_done=lambda _: dscheckpoint.wait())
    with pytest.raises(UsageError, match="callback can neither save nor wait"):
        dscheckpoint.wait()
    dscheckpoint.wait()
    assert seen == [] and dscheckpoint.load("b") == 2


def test_a_callback_is_no_fence():
    weight, done = torch.nn.Parameter(torch.zeros(10)), threading.Event()
    pending = dscheckpoint.save_async(
        weight, "a", overlap=torch.optim.SGD([weight]), on_done=lambda _: done.set()
    )
    assert not done.wait(0.1)
    pending.wait()
    assert done.is_set()


def test_the_exit_waits_for_a_callback_and_fails_with_it():
    result = run_script("""
        import time
        dscheckpoint.save_async(1, "a", on_done=lambda _: time.sleep(0.2) or 1 / 0)
    """)
    assert result.returncode == 1 and "division by zero" in result.stderr


def test_saves_and_loads_are_logged(caplog):
    caplog.set_level(logging.INFO, "dscheckpoint")
    dscheckpoint.save(1, "a")
    dscheckpoint.save_async(1, "a")
    with pytest.raises(dscheckpoint.ExistsError):
        dscheckpoint.wait()
    dscheckpoint.load("a")
    saved, failed, loaded = caplog.records
    assert saved.message.startswith("saved a: 0 tensors") and loaded.message.startswith("loaded a")
    assert failed.levelname == "ERROR" and f"{os.getcwd()}/a was not saved" in failed.message


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_blocking_call_draws_a_bar_on_a_terminal_and_erases_it(monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(_progress, "_QUIET_SECONDS", 0)
    dscheckpoint.save_async(noise(MIB), "a").wait()
    assert stream.getvalue() == ""
    dscheckpoint.save(noise(MIB), "b")
    lines = stream.getvalue().split("\r")
    assert (f"save [{24 * '#'}] 100% of 1.05 MB" in lines) == is_terminal
    assert not is_terminal or lines[-2].isspace()
