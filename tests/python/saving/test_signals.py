"""Calls from signal handlers, threads that outlive the interpreter, and no thread to be had."""

import os
import signal
from pathlib import Path

import pytest
import torch

import dscheckpoint

from ..support import assert_same, exit_code, noise, run_python, run_script, started

# The handler saves every few milliseconds, so it meets the loop at any point of any call.
INTERRUPTED_LOOP = """
import signal, warnings
warnings.simplefilter("ignore")
slow = dscheckpoint.IoOptions(block_size="4K", queue_depth=1, threads=1)
run = dscheckpoint.Manager("run", io=slow, staging_limit="2M")
state = {{"w": np.arange(1 << 18)}}
saved, step, inside = [], 0, 0

def save(call, number):
    {save}
    saved.append(number)

def handler(_, frame):
    global inside
    inside += str(frame.f_globals.get("__package__")).startswith("dscheckpoint")
    save("{inner}", 1000 + len(saved))
    if inside < 6:
        signal.setitimer(signal.ITIMER_REAL, 0.003 * (1 + len(saved) % 9))

signal.signal(signal.SIGALRM, handler)
signal.setitimer(signal.ITIMER_REAL, 0.003)
while inside < 6:
    step += 1
    save("save" if step % 4 == 0 else "save_async", step)
    if step % 3 == 0:
        run.wait(), dscheckpoint.wait()
run.close(), dscheckpoint.wait()
for number in saved:
    assert np.array_equal(dscheckpoint.load(f"run/step-{{number:08}}")["w"], state["w"])
"""
SAVES = {
    "manager": "getattr(run, call)(number, state)",
    "function": "getattr(dscheckpoint, call)(state, f'run/step-{number:08}', io=slow)",
}


@pytest.mark.parametrize("inner", ["save", "save_async"])
@pytest.mark.parametrize("kind", SAVES)
def test_a_handlers_save_and_the_call_that_it_interrupts_both_commit(kind, inner):
    result = run_script(INTERRUPTED_LOOP.format(save=SAVES[kind], inner=inner))
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("call", ["save", "save_async"])
def test_a_handler_may_save_the_step_that_is_being_saved_then_close_and_exit(call):
    result = run_script(f"""
        import signal, sys
        slow = dscheckpoint.IoOptions(block_size="4K", queue_depth=1, threads=1)
        run = dscheckpoint.Manager("run", keep_last=1, io=slow)
        state = np.arange(1 << 20)

        def handler(*_):
            run.save(1, "pre-empted")
            run.close()
            sys.exit(0)

        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        while True:
            run.{call}(1, state)
    """)
    assert (result.returncode, result.stderr) == (0, "")
    assert dscheckpoint.Manager("run").restore_latest() == (1, "pre-empted")


def test_a_save_from_inside_an_optimizers_hooks_leaves_them_alone():
    weight = torch.nn.Parameter(torch.ones(4))
    optimizer = torch.optim.SGD([weight])
    weight.grad = torch.ones(4)
    interrupt = optimizer.register_step_pre_hook(
        lambda *_: dscheckpoint.save_async(weight.data, "inner", overlap=optimizer) and None
    )
    dscheckpoint.save_async(weight.data, "outer", overlap=optimizer)
    optimizer.step()
    dscheckpoint.wait()
    interrupt.remove()
    for path in ("inner", "outer"):
        assert_same(dscheckpoint.load(path), torch.ones(4))


def test_a_handler_may_wait_on_an_aio_handle_that_is_being_waited_on():
    def interrupted():
        from dscheckpoint.aio import aio_handle

        handle, counts = aio_handle(durable=False), []
        signal.signal(signal.SIGALRM, lambda *_: counts.append(handle.wait()))
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.002)
        block = noise(1 << 20)
        for index in range(300):
            handle.async_pwrite(block, str(index % 3))
            if index % 3 == 2:
                counts.append(handle.wait())
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert sum(counts) == 300 and len(counts) > 100

    assert exit_code(started(interrupted)) == 0


@pytest.mark.parametrize(
    "call",
    [
        "dscheckpoint.load('run/step-00000001')",
        "dscheckpoint.verify('run/step-00000001')",
        "dscheckpoint.save(state, 'other', overwrite=True)",
        "dscheckpoint.save_async(state, 'other', overwrite=True).wait()",
        "run.restore_latest()",
        "run.save(1, state)",
    ],
)
def test_the_interpreter_may_exit_while_a_daemon_thread_is_in_a_call(call):
    result = run_script(f"""
        import threading, time
        state = [np.ones(1 << 16) for _ in range(20)]
        run = dscheckpoint.Manager("run")
        run.save(1, state)

        def work():
            while True:
                {call}

        class Lingering:  # keeps the process alive while the thread comes back for the GIL
            def __del__(self, sleep=time.sleep):
                sleep(0.3)

        time.lingering = Lingering()
        threading.Thread(target=work, daemon=True).start()
        time.sleep(0.1)
    """)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_daemon_thread_that_makes_torch_tensors_is_stopped_after_the_exit_handlers():
    result = run_script("""
        import threading, time, torch
        dscheckpoint.save([torch.ones(8) for _ in range(5000)], "ckpt")

        def work():
            while True:
                dscheckpoint.load("ckpt")

        time.lingering = type("A", (), {"__del__": lambda _, sleep=time.sleep: sleep(0.3)})()
        for _ in range(4):
            threading.Thread(target=work, daemon=True).start()
        time.sleep(0.2)
    """)
    assert (result.returncode, result.stderr) == (0, "")


def test_an_exit_handler_may_wait_for_a_daemon_threads_save():
    result = run_python(
        "-c",
        "import atexit, threading; go = threading.Event()\n"
        "atexit.register(lambda: (go.set(), thread.join()))\n"
        "import dscheckpoint\n"
        "thread = threading.Thread(target=lambda: go.wait() and dscheckpoint.save(1, 'ckpt'))\n"
        "thread.daemon = True; thread.start()",
    )
    assert result.returncode == 0 and dscheckpoint.load("ckpt") == 1


@pytest.mark.parametrize(
    "call",
    [
        "dscheckpoint.save(state, 'new')",
        "dscheckpoint.save_async(state, 'new').wait()",
        "dscheckpoint.Manager('new').save_async(1, state).wait()",
        "dscheckpoint.save(state, 'new', group=dscheckpoint.Group(rank=0, size=2, job='a'))",
        "dscheckpoint.load('old')",
        "aio.aio_handle()",
    ],
)
def test_a_limit_on_threads_is_an_error_of_ours_that_names_it(call):
    os.chmod(".", 0o777)
    result = run_script(f"""
        import os, resource
        from dscheckpoint import aio
        state = np.ones(1 << 20)
        dscheckpoint.save(state, "old")
        if os.getuid() == 0:  # root has no such limit, and others cannot reach this folder
            os.chroot(".")
            os.setuid(65534)
        resource.setrlimit(resource.RLIMIT_NPROC, (0, 0))
        try:
            {call}
        except dscheckpoint.StorageError as error:
            print(error)
    """)
    assert result.returncode == 0, result.stderr
    assert "start a thread" in result.stdout and "limit on processes" in result.stdout
    assert not list(Path().glob("new/**/manifest.json"))
