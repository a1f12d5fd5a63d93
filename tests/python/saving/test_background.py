"""save_async: capture, the memory cap, failures, exit, forks and Ctrl-C."""

import multiprocessing
import os
import signal
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

import dscheckpoint
from dscheckpoint import ExistsError, UsageError

from ..support import (
    CRAWL,
    MIB,
    assert_same,
    exit_code,
    has_shard,
    measured,
    noise,
    run_python,
    run_script,
    started,
    wait_until,
)


@pytest.fixture
def unwritable():
    Path("file").touch()
    return "file/ckpt"


@pytest.mark.parametrize("limit", [None, "1M", 4096])
def test_changes_right_after_the_call_are_not_saved_also_over_the_cap(limit):
    def make():
        return {"a": noise(2 * MIB + 1), "b": torch.arange(6e5).reshape(600, -1).T, "log": [1]}

    dscheckpoint.set_staging_limit(limit)
    state = make()
    pending = dscheckpoint.save_async(state, "ckpt", io=CRAWL)
    state["b"].zero_()
    state["a"][:] = 0
    state["log"].append(2)
    assert pending.wait().tensor_count == 2
    assert pending.done()
    assert_same(dscheckpoint.load("ckpt"), make())


def test_the_call_returns_before_the_commit_and_keeps_no_tensor_alive():
    array = noise(16 * MIB)
    alive = weakref.ref(array)
    pending = dscheckpoint.save_async(array, "ckpt", io=CRAWL)
    assert not pending.done() and not Path("ckpt/manifest.json").exists()
    del array
    assert alive() is None
    pending.wait()
    assert Path("ckpt/manifest.json").exists()


def test_saves_commit_in_call_order_and_a_load_waits_for_them():
    dscheckpoint.save_async(noise(4 * MIB), "ckpt", io=CRAWL)
    dscheckpoint.save_async([noise(2 * MIB)], "ckpt", overwrite=True, io=CRAWL)
    dscheckpoint.save_async("other", "other")
    assert_same(dscheckpoint.load("./ckpt"), [noise(2 * MIB)])


def test_a_change_of_directory_does_not_move_a_queued_save(work):
    dscheckpoint.save_async(noise(2 * MIB), "first", io=CRAWL)
    pending = dscheckpoint.save_async(2, "second")
    os.mkdir("elsewhere")
    os.chdir("elsewhere")
    pending.wait()
    assert dscheckpoint.load(work / "second") == 2


@pytest.mark.parametrize(("state_mib", "limit_mib"), [(24, 32), (48, 8)])
def test_ten_queued_saves_stay_under_the_cap(state_mib, limit_mib):
    (growth,) = measured(f"""
        state = np.ones({state_mib} << 20, np.uint8)
        io = dscheckpoint.IoOptions(block_size="256K", threads=2, queue_depth=2)
        dscheckpoint.save(state, "warm", io=io)
        dscheckpoint.set_staging_limit({limit_mib} << 20)
        before = memory("VmHWM")
        for number in range(10):
            state[:] = number
            dscheckpoint.save_async(state, str(number), io=io)
        dscheckpoint.wait()
        print(memory("VmHWM") - before)
    """)
    assert growth < (limit_mib + 10) * MIB
    assert all((dscheckpoint.load(str(number)) == number).all() for number in range(10))


def test_wait_raises_the_failure_every_time_and_later_calls_do_not(unwritable):
    pending = dscheckpoint.save_async(1, unwritable)
    for _ in range(2):
        with pytest.raises(dscheckpoint.Error, match="file"):
            pending.wait()
    dscheckpoint.save(2, "ckpt")
    assert dscheckpoint.load("ckpt") == 2


NEXT_CALLS = {
    "wait": dscheckpoint.wait,
    "save": lambda: dscheckpoint.save(1, "next"),
    "save_async": lambda: dscheckpoint.save_async(1, "next"),
    "load": lambda: dscheckpoint.load("good"),
    "verify": lambda: dscheckpoint.verify("good"),
    "set_staging_limit": lambda: dscheckpoint.set_staging_limit("1G"),
}


@pytest.mark.parametrize("call", NEXT_CALLS)
def test_the_next_call_raises_the_failure_of_a_dropped_handle_once(call, unwritable):
    dscheckpoint.save(0, "good")
    wait_until(dscheckpoint.save_async(1, unwritable).done)
    with pytest.raises(ExistsError, match="earlier background save failed"):
        NEXT_CALLS[call]()
    assert not Path("next").exists()
    NEXT_CALLS[call]()


def test_two_failures_are_both_reported():
    dscheckpoint.save(0, "second")
    dscheckpoint.save_async(noise(16 * MIB), "first", io=CRAWL)
    dscheckpoint.save_async(1, "second")
    wait_until(lambda: has_shard("first"))
    os.rename("first", "moved")
    with pytest.raises(dscheckpoint.Error) as caught:
        dscheckpoint.wait()
    faults = caught.value.faults
    assert "/first" in faults[0].path
    assert faults[-1].kind == "exists"


SLOW_SAVE = "np.arange(500_000), 'ckpt', io=dscheckpoint.IoOptions(block_size='4K', queue_depth=1)"


@pytest.mark.parametrize(("ending", "status"), [("", 0), ("raise SystemExit(7)", 7), ("1 / 0", 1)])
def test_the_interpreter_finishes_a_running_save_before_it_exits(ending, status):
    assert run_script(f"dscheckpoint.save_async({SLOW_SAVE})\n{ending}").returncode == status
    assert_same(dscheckpoint.load("ckpt"), np.arange(500_000))


@pytest.mark.parametrize(
    "source",
    [
        "dscheckpoint.save_async(1, 'file/ckpt')",
        "dscheckpoint.save_async(1, 'file/ckpt'); raise SystemExit(0)",
        "dscheckpoint.Manager('file/run').save_async(1, 1); import gc; gc.collect()",
        "import threading; threading.Timer(0.1, dscheckpoint.save_async, (1, 'file/x')).start()",
    ],
)
def test_an_unseen_failure_is_printed_at_exit_and_fails_the_process(source, unwritable):
    result = run_script(f"print('buffered')\n{source}")
    assert (result.returncode, result.stdout) == (1, "buffered\n")
    assert result.stderr.count("background save failed") == 1


def test_a_failure_of_a_save_from_a_late_exit_handler_fails_the_process(unwritable):
    result = run_python(
        "-c",
        "import atexit; atexit.register(lambda: dscheckpoint.save_async(1, 'file/ckpt'))\n"
        "import dscheckpoint",
    )
    assert result.returncode == 1
    assert "background save failed" in result.stderr


def test_a_failure_that_was_handled_leaves_the_exit_clean(unwritable):
    result = run_script("""
        try:
            dscheckpoint.save_async(1, "file/ckpt").wait()
        except dscheckpoint.ExistsError:
            print("handled")
    """)
    assert (result.returncode, result.stdout, result.stderr) == (0, "handled\n", "")


def test_a_multiprocessing_worker_finishes_its_save_before_it_ends():
    worker = started(lambda: dscheckpoint.save_async(noise(2 * MIB), "ckpt", io=CRAWL))
    assert exit_code(worker) == 0
    assert_same(dscheckpoint.load("ckpt"), noise(2 * MIB))


def test_a_worker_with_an_unseen_failure_fails_but_still_delivers_its_results(unwritable, capfd):
    results = multiprocessing.get_context("fork").Queue()

    def work():
        results.put(bytes(8 * MIB))
        dscheckpoint.save_async(1, unwritable)
        raise RuntimeError("the worker's own")

    worker = started(work)
    received = []
    reader = threading.Thread(target=lambda: received.append(len(results.get())), daemon=True)
    reader.start()
    assert exit_code(worker) == 1
    reader.join(10)
    assert received == [8 * MIB]
    printed = capfd.readouterr().err
    assert "background save failed" in printed and "the worker's own" in printed


def test_data_loaders_forked_during_a_save_neither_hang_nor_remove_anything():
    with dscheckpoint.Manager("run", keep_last=1, io=CRAWL) as run:
        run.save(1, "old")
        weight = torch.nn.Parameter(torch.randn(MIB))
        # Until its fence this save cannot end, so every fork is in the middle of it.
        pending = run.save_async(2, weight, overlap=torch.optim.SGD([weight]))
        wait_until(lambda: has_shard(run.path_of(2)))
        loader = torch.utils.data.DataLoader(
            range(8), num_workers=2, multiprocessing_context="fork", timeout=60
        )
        for _ in range(2):
            assert sum(map(int, loader)) == 28
        assert [info.status for info in run.steps()] == ["complete", "in_progress"]
        pending.wait()
        assert_same(run.restore_latest(), (2, weight))


def test_a_forked_child_exits_normally_and_saves_on_its_own():
    result = run_script("""
        import os
        slow = dscheckpoint.IoOptions(block_size="4K", queue_depth=1)
        with dscheckpoint.Manager("run", io=slow) as run:
            run.save_async(1, np.arange(1_000_000))
            dscheckpoint.save_async(np.arange(1_000_000), "parent", io=slow)
            if os.fork() == 0:
                dscheckpoint.save_async(np.arange(5), "child")
                raise SystemExit(0)
            print(os.wait()[1])
    """)
    assert (result.returncode, result.stdout) == (0, "0\n"), result.stderr
    for path, count in (("run/step-00000001", 1_000_000), ("parent", 1_000_000), ("child", 5)):
        assert_same(dscheckpoint.load(path), np.arange(count))


def test_a_forked_child_is_refused_the_saves_of_its_parent():
    run = dscheckpoint.Manager("run", io=CRAWL)
    pending = run.save_async(1, noise(2 * MIB))

    def child():
        for call in (pending.wait, pending.done, run.wait, lambda: run.save(2, 0)):
            try:
                call()
            except UsageError:
                continue
            os._exit(1)

    assert exit_code(started(child)) == 0
    run.close()


def interrupt_once_writing(folder):
    def interrupt():
        wait_until(lambda: has_shard(folder))
        signal.raise_signal(signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()


def test_ctrl_c_ends_a_wait_and_the_save_goes_on():
    state = noise(32 * MIB)
    pending = dscheckpoint.save_async(state, "ckpt", io=CRAWL)
    with pytest.raises(KeyboardInterrupt):
        interrupt_once_writing("ckpt")
        pending.wait()
    assert not pending.done()
    assert_same(dscheckpoint.load("ckpt"), state)


def test_ctrl_c_during_a_capture_over_the_cap_cancels_the_save():
    dscheckpoint.save("old", "ckpt")
    dscheckpoint.set_staging_limit("1M")
    state = noise(48 * MIB)
    interrupt_once_writing("ckpt")
    with pytest.raises(KeyboardInterrupt):
        dscheckpoint.save_async(state, "ckpt", overwrite=True, io=CRAWL)
    del state
    dscheckpoint.wait()
    assert dscheckpoint.load("ckpt") == "old"


def test_several_threads_may_save_at_once():
    def save(number):
        for turn in range(3):
            dscheckpoint.save_async(noise(50_000, number), f"{number}-{turn}").wait()

    threads = [threading.Thread(target=save, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for number in range(4):
        assert_same(dscheckpoint.load(f"{number}-2"), noise(50_000, number))


def test_a_background_save_shows_its_warning_when_it_is_waited_for():
    dscheckpoint.save_async(noise(2 * MIB), "ckpt", base="absent", io=CRAWL)
    with pytest.warns(dscheckpoint.CheckpointWarning, match="absent"):
        dscheckpoint.wait()


def test_a_save_whose_handle_was_lost_to_ctrl_c_still_fails_the_process():
    result = run_script("""
        dscheckpoint.save(0, "taken")
        saver = dscheckpoint._saving.savers.default
        native = saver.native

        class Interrupted:
            def save(self, *arguments):
                native.save(*arguments)
                raise KeyboardInterrupt

        slow = dscheckpoint.IoOptions(block_size="4K", queue_depth=1)
        saver.native = Interrupted()
        try:
            dscheckpoint.save_async(np.arange(2_000_000), "slow", io=slow)
        except KeyboardInterrupt:
            pass
        try:
            dscheckpoint.save_async(1, "taken")
        except KeyboardInterrupt:
            dscheckpoint.metadata("taken")
    """)
    assert result.returncode == 1
    assert "background save failed" in result.stderr
