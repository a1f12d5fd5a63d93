"""The Python package on Windows: saves, loads, runs, signals, exit and the aio handle."""

import errno
import multiprocessing
import os
import signal
import threading
from pathlib import Path

import numpy as np
import pytest

import dscheckpoint
from dscheckpoint.aio import aio_handle

from .support import MIB, TIMEOUT_SECONDS, noise, run_program, run_script


def test_a_state_comes_back_through_the_completion_port():
    weight = np.random.default_rng(0).standard_normal((700, 900), np.float32)
    state = {"weight": weight, "view": weight.T[::2], "step": 2**40, "名": [None, "é"]}
    result = dscheckpoint.save(state, "ckpt", files={"a/notes.txt": "a\r\nb\n"})
    assert (result.statistics.backend, result.statistics.direct_io) == ("iocp", True)
    np.testing.assert_equal(dscheckpoint.load(Path("ckpt")), state)
    assert dscheckpoint.Reader("ckpt").read_file("a/notes.txt") == b"a\r\nb\n"


def test_the_installed_program_exports_what_python_saved():
    dscheckpoint.save({"w": noise(MIB)}, "ckpt")
    run_program("load", "ckpt", "model.safetensors")
    assert Path("model.safetensors").read_bytes().endswith(noise(MIB).tobytes())


def test_a_background_save_stores_the_values_of_its_call():
    weight = noise(8 * MIB)
    pending = dscheckpoint.save_async({"w": weight}, "ckpt")
    weight[:] = 0
    pending.wait()
    assert np.array_equal(dscheckpoint.load("CKPT")["w"], noise(8 * MIB))


def test_a_manager_keeps_its_last_steps_and_resumes_from_its_mirror():
    with dscheckpoint.Manager("run", keep_last=2, mirror="mirror", incremental=True) as run:
        for step in range(1, 5):
            run.save_async(step, {"w": noise(MIB, step), "frozen": noise(MIB)})
        run.wait()
        assert [each.step for each in run.steps()] == [3, 4]
    with dscheckpoint.Manager("elsewhere", mirror="mirror") as run:
        step, state = run.restore_latest()
    np.testing.assert_equal((step, state), (4, {"w": noise(MIB, 4), "frozen": noise(MIB)}))


def test_parity_repairs_a_damaged_shard():
    dscheckpoint.save({"w": noise(8 * MIB)}, "ckpt", parity=0.1, compress="none")
    shard = max(Path("ckpt").glob("*.shard"), key=os.path.getsize)
    with shard.open("r+b") as file:
        file.seek(100_000)
        file.write(bytes(1000))
    with pytest.raises(dscheckpoint.DamagedError):
        dscheckpoint.load("ckpt")
    assert dscheckpoint.repair("ckpt").ok
    assert np.array_equal(dscheckpoint.load("ckpt")["w"], noise(8 * MIB))


@pytest.mark.parametrize("size_bytes", [1, 4096, 3 * MIB + 5])
def test_the_aio_handle_moves_any_size(size_bytes):
    handle, content = aio_handle(), noise(size_bytes)
    handle.async_pwrite(content, "file")
    assert handle.wait() == 1
    assert Path("file").read_bytes() == content.tobytes()
    target = handle.new_cpu_locked_tensor(size_bytes, content)
    handle.sync_pread(target, "file")
    assert np.array_equal(target, content)


def test_a_missing_path_has_the_codes_of_both_windows_and_python():
    with pytest.raises(FileNotFoundError) as caught:
        dscheckpoint.load("absent")
    assert (caught.value.errno, caught.value.winerror) == (errno.ENOENT, 2)


def test_the_library_sees_a_variable_that_python_has_set(work, monkeypatch):
    monkeypatch.setenv("USERPROFILE", str(work))
    dscheckpoint.save({"w": noise(8)}, r"~\ckpt")
    assert os.listdir(work) == ["ckpt"]


def test_ctrl_break_announces_preemption():
    with dscheckpoint.Manager("run", preemption=True) as run:
        signal.raise_signal(signal.SIGBREAK)
        with pytest.raises(dscheckpoint.Preempted):
            run.maybe_save(7, {"w": noise(8)})
        assert run.restore_latest()[0] == 7


def test_ctrl_c_ends_a_save_that_waits_for_another_rank():
    def interrupt_the_save():
        while not ended.wait(0.01):
            if os.path.exists("ckpt"):
                return signal.raise_signal(signal.SIGINT)

    ended = threading.Event()
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt_the_save).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            dscheckpoint.save({"w": noise(MIB)}, "ckpt", group=group_of_two(0))
    finally:
        ended.set()
        signal.signal(signal.SIGINT, earlier)
    assert not Path("ckpt/manifest.json").exists()


def group_of_two(rank):
    return dscheckpoint.Group(rank=rank, size=2, job="job", timeout=TIMEOUT_SECONDS)


def start_save_of_rank(rank):
    state = {"w": dscheckpoint.Sharded([2 * MIB], [([rank * MIB], noise(MIB, rank))])}
    return dscheckpoint.save_async(state, "ckpt", group=group_of_two(rank))


def test_a_spawned_rank_finishes_its_part_before_it_exits():
    other = multiprocessing.Process(target=start_save_of_rank, args=(1,))
    other.start()
    start_save_of_rank(0).wait()
    other.join(TIMEOUT_SECONDS)
    assert other.exitcode == 0
    assert np.array_equal(dscheckpoint.load("ckpt")["w"], np.r_[noise(MIB, 0), noise(MIB, 1)])


def test_the_interpreter_exits_with_its_save_finished_and_a_daemon_thread_at_work():
    result = run_script("""
        import threading
        from dscheckpoint.aio import aio_handle

        def load_for_ever():
            while True:
                dscheckpoint.load("first")

        dscheckpoint.save({"w": np.ones(1 << 16)}, "first")
        threading.Thread(target=load_for_ever, daemon=True).start()
        handle = aio_handle()
        handle.async_pwrite(b"abc", "file")
        dscheckpoint.save_async({"w": np.arange(1 << 20)}, "ckpt")
    """)
    assert (result.returncode, result.stderr) == (0, "")
    assert np.array_equal(dscheckpoint.load("ckpt")["w"], np.arange(1 << 20))
    assert Path("file").read_bytes() == b"abc"
