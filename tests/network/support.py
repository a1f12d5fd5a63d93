"""Jobs and states for the tests. A new process is slow to start in the guest."""

import contextlib
import multiprocessing
import os
import subprocess
import threading
import time
import traceback

import numpy

import dscheckpoint

PROTOCOL = os.environ.get("DSCHECKPOINT_PROTOCOL")
PATIENCE_SECONDS = 120
SAVING = {"shard_size": "64K", "io": dscheckpoint.IoOptions(block_size="16K", threads=1)}

forking = multiprocessing.get_context("fork")


class Job:
    """Calls a function on a thread, or with `forked` in a child process."""

    def __init__(self, function, *arguments, forked=False):
        self._outcome, sender = forking.Pipe(duplex=False)

        def run():
            try:
                sender.send((function(*arguments), None))
            except BaseException:
                sender.send((None, traceback.format_exc()))

        self._worker = (forking.Process if forked else threading.Thread)(target=run, daemon=True)
        self._worker.start()

    def is_running(self):
        return not self._outcome.poll()

    def result(self):
        assert self._outcome.poll(PATIENCE_SECONDS), "the job hangs"
        result, failure = self._outcome.recv()
        self._worker.join()
        assert failure is None, failure
        return result

    def kill(self):
        self._worker.kill()
        self._worker.join()


def weight_of(number, size_bytes=100_002):
    return numpy.frombuffer(numpy.random.default_rng(number).bytes(size_bytes), numpy.uint8)


def state_of(number):
    """A state of two shards, which its number determines."""
    return {"number": number, "weight": weight_of(number)}


def number_of(state):
    """Checks every byte of a loaded state, and says which one it is."""
    assert numpy.array_equal(state["weight"], weight_of(state["number"]))
    return state["number"]


def save(number, path, **options):
    return dscheckpoint.save(state_of(number), path, **SAVING, **options)


def load(path):
    return number_of(dscheckpoint.load(path))


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def assert_no_litter(checkpoint):
    """Takes the server's view. An SMB server removes a file once all clients have closed it."""

    def is_tidy():
        saves = {name[:32] for name in os.listdir(checkpoint) if name.endswith(".shard")}
        others = [name for name in os.listdir(checkpoint) if not name.endswith(".shard")]
        return len(saves) == 1 and others == ["manifest.json"]

    with contextlib.suppress(AssertionError):
        wait_until(is_tidy)
    assert is_tidy(), os.listdir(checkpoint)


@contextlib.contextmanager
def unplugged(client):
    """The server hears nothing from this client, as if its machine had lost power."""
    subprocess.run(["ip", "link", "set", f"to-{client}", "down"], check=True)
    try:
        yield
    finally:
        subprocess.run(["ip", "link", "set", f"to-{client}", "up"], check=True)
