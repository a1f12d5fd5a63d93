"""Failed requests, kills and races: no false success, and nothing is lost."""

import itertools
import os
import signal
import subprocess
import threading
import time
import warnings
from pathlib import Path

import pytest

import dscheckpoint
from dscheckpoint import StorageError
from python.launch import run_ranks
from python.support import MIB, exit_code, noise, seeded_random, started, wait_until

from .servers import Server
from .support import TWO_PARTS, generation, litter, number_at, on_each_server

FAULTS = ["reset", "cut body", "500", "503", "200 with an error", "lost reply", "expired token"]
LEASE_SECONDS = 2


def outwait_lease():
    time.sleep(LEASE_SECONDS + 1.1)  # a server's dates have whole seconds


@pytest.fixture
def short_lease(monkeypatch):
    monkeypatch.setenv("DSCHECKPOINT_S3_LEASE", str(LEASE_SECONDS))


def sweep(proxy, fault, lasting, prepare, work):
    """Fails request N, or all from N on, for every N. Yields the path and the outcome."""
    for number in itertools.count():
        url = prepare(number)
        last = float("inf") if lasting else number
        proxy.expect(lambda seen, n=number, last=last: fault if n <= seen.number <= last else None)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                outcome = work(url)
        except dscheckpoint.Error as error:
            outcome = error
        count = len(proxy.seen)
        proxy.expect(lambda _: None)
        if count <= number:
            assert number > 3 and not isinstance(outcome, Exception), outcome
            return
        if isinstance(outcome, Exception):
            assert lasting and isinstance(outcome, StorageError), (number, outcome)
            assert outcome.operation and outcome.path.startswith(url) and outcome.advice
        yield url, outcome


@pytest.mark.parametrize("lasting", [False, True], ids=["once", "lasting"])
@pytest.mark.parametrize("fault", FAULTS)
def test_any_failed_request_of_an_overwrite(server, url, proxy, monkeypatch, fault, lasting):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    state = generation(2, TWO_PARTS)

    def prepare(number):
        dscheckpoint.save(generation(1), f"{url}/{number}")
        return f"{url}/{number}"

    for place, outcome in sweep(
        proxy, fault, lasting, prepare, lambda place: dscheckpoint.save(state, place, True)
    ):
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
        if isinstance(outcome, Exception):
            assert number_at(place) == 1 or "commit may have happened" in outcome.advice
        else:
            assert number_at(place) == 2
            assert litter(server, place) == [] or (lasting and outcome.statistics.warnings)
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)


@pytest.mark.parametrize("lasting", [False, True], ids=["once", "lasting"])
@pytest.mark.parametrize("fault", FAULTS)
def test_any_failed_request_of_a_resume(url, proxy, monkeypatch, fault, lasting):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    with dscheckpoint.Manager(url) as run:
        for step in (1, 2):
            run.save(step, generation(step, 5 * MIB))
        for _, outcome in sweep(
            proxy, fault, lasting, lambda _: url, lambda _: run.restore_latest()
        ):
            if not isinstance(outcome, Exception):
                assert outcome[0] == 2 and (outcome[1]["w"] == noise(5 * MIB, 2)).all()


@pytest.mark.parametrize("lasting", [False, True], ids=["once", "lasting"])
@pytest.mark.parametrize("fault", ["lost reply", "500"])
def test_any_failed_request_of_a_rotation(
    server, url, proxy, monkeypatch, short_lease, fault, lasting
):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2" if not lasting else "1")

    def save(place, step):
        with dscheckpoint.Manager(place, keep_last=1, incremental=True) as run:
            return run.save(step, generation(7))

    def prepare(number):
        save(f"{url}/{number}", 1)
        return f"{url}/{number}"

    swept = list(sweep(proxy, fault, lasting, prepare, lambda place: save(place, 2)))
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
    outwait_lease()
    for place, outcome in swept:
        run = dscheckpoint.Manager(place, keep_last=1, incremental=True)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            step, state = run.restore_latest()
        assert state["number"] == 7 and (step == 2 or isinstance(outcome, Exception))
        for step in (2, 3):
            run.save(step, generation(7))
        assert len(server.names(place)) == 3, server.names(place)


def test_a_copy_that_fails_at_any_request_resumes(server, url, proxy, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    dscheckpoint.save(generation(1, 3 * MIB), "original", shard_size="1M")
    reused = set()
    for place, outcome in sweep(
        proxy, "500", True, lambda n: f"{url}/{n}", lambda to: dscheckpoint.copy("original", to)
    ):
        if isinstance(outcome, Exception):
            reused.add(dscheckpoint.copy("original", place).reused_bytes // MIB)
        assert number_at(place) == 1
    assert reused == {0, 1, 2, 3}


def test_a_run_whose_folder_is_lost_resumes_from_its_copy(url):
    with dscheckpoint.Manager("run") as run:
        for step in (1, 2):
            run.save(step, step, sealed={"step.txt": str(step)})
            assert dscheckpoint.copy("run", url).present_count == step - 1
    dscheckpoint.copy(url, "elsewhere")
    assert dscheckpoint.Manager("elsewhere").restore_latest() == (2, 2)
    assert Path("elsewhere/step-00000002/step.txt").read_text() == "2"


def test_any_failed_request_of_a_repair(server, url, proxy, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")

    def prepare(number):
        dscheckpoint.save(generation(1, 100_000), f"{url}/{number}", parity="10%")
        server.flip(f"{url}/{number}")
        return f"{url}/{number}"

    for place, outcome in sweep(proxy, "lost reply", True, prepare, dscheckpoint.repair):
        report = dscheckpoint.verify(place)
        assert report or (report.repairable and (isinstance(outcome, Exception) or not outcome))


def test_a_failed_save_aborts_its_upload_and_says_what_happened(server, url, proxy):
    def decide(seen):
        if "partNumber=1" in seen.target:
            time.sleep(0.5)  # so that it is still in flight when the second part fails
        return "denied" if "partNumber=2" in seen.target else None

    proxy.expect(decide)
    with pytest.raises(StorageError) as caught:
        dscheckpoint.save(generation(1, TWO_PARTS), url)
    error = caught.value
    assert (error.operation, error.tensors) == ("UploadPart", ("w",))
    assert "HTTP 403 AccessDenied: No (request ID R" in str(error) and "may list" in error.advice
    assert server.names(url) == [] and server.uploads(error.path) == []


@on_each_server
def test_a_kill_at_any_moment_leaves_a_whole_checkpoint_and_is_cleared_away(
    server, url, short_lease
):
    dscheckpoint.save(generation(0), url)
    generator, uploading = seeded_random(), set()

    def save_for_ever(first):
        for number in itertools.count(first):
            dscheckpoint.save(generation(number, TWO_PARTS), url, overwrite=True)
            Path(f"saved-{number}").touch()

    for turn in range(1, 16):
        child = started(save_for_ever, 1000 * turn)
        time.sleep(generator.uniform(0, 0.4))
        child.kill()
        assert exit_code(child) == -signal.SIGKILL
        reported = [int(each.name[6:]) for each in Path().glob("saved-*")]
        assert number_at(url) >= max(reported, default=0)
        uploading |= {name[:-7] for name in server.names(url) if name.endswith(".upload")}
    outwait_lease()
    dscheckpoint.save(generation(1), url, overwrite=True)
    assert litter(server, url) == []
    assert not any(server.uploads(f"{url}/{name}") for name in uploading)


@on_each_server
@pytest.mark.parametrize("overwrite", [False, True])
def test_eight_racing_saves(server, url, overwrite):
    def race(rank, place):
        Path(f"{place[-1]}-{rank}").touch()
        wait_until(lambda: len(list(Path().glob(f"{place[-1]}-*"))) == 8)
        return dscheckpoint.save(generation(rank), place, overwrite).id

    for place in (f"{url}/{turn}" for turn in range(3)):
        outcomes = run_ranks(race, 8, place, gloo=False)
        winners = [rank for rank, each in enumerate(outcomes) if each.value]
        errors = {type(each.error) for each in outcomes if not each.value}
        assert (len(winners), errors) == (
            (8, set()) if overwrite else (1, {dscheckpoint.ExistsError})
        )
        assert number_at(place) in winners and litter(server, place) == []


@on_each_server
def test_clearing_spares_a_slow_save_and_fences_a_paused_one(server, url, proxy, short_lease, cli):
    held, released = threading.Event(), threading.Event()

    def hold_second_part(seen):
        if "partNumber=2" in seen.target:
            held.set()
            released.wait(60)

    for pausing in (False, True):
        held.clear(), released.clear()
        proxy.expect(hold_second_part)
        step = f"{url}/step-0000000{int(pausing)}"
        child = started(dscheckpoint.save, generation(1, TWO_PARTS), step)
        assert held.wait(60)
        if pausing:
            os.kill(child.pid, signal.SIGSTOP)
        outwait_lease()
        assert bool(cli("gc", url)["files"]) == pausing
        os.kill(child.pid, signal.SIGCONT)
        released.set()
        assert (exit_code(child) == 0) == bool(dscheckpoint.verify(step)) == (not pausing)
    assert server.names(step) == []


def test_a_commit_that_is_long_on_its_way_keeps_its_data(url, proxy, short_lease, cli):
    held, released = threading.Event(), threading.Event()

    def hold_commit(seen):
        if seen.method == "PUT" and seen.target.endswith("manifest.json"):
            held.set()
            released.wait(60)

    proxy.expect(hold_commit)
    child = started(dscheckpoint.save, generation(1), f"{url}/step-00000001")
    assert held.wait(60)
    child.kill()
    outwait_lease()
    assert cli("gc", url)["files"] == []
    released.set()
    wait_until(lambda: dscheckpoint.verify(f"{url}/step-00000001"))
    assert [Path(each).suffix for each in cli("gc", url)["files"]] == [".pending"]


def test_a_read_during_an_overwrite_is_never_told_of_damage(url, proxy):
    for number in itertools.count():
        dscheckpoint.save(generation(1, 2 * MIB), url, overwrite=True)
        overwritten = []

        def overwrite(seen, number=number, overwritten=overwritten):
            if seen.number == number:
                overwritten.append(dscheckpoint.save(generation(2), url, overwrite=True))

        proxy.expect(overwrite)
        kinds = {fault.kind for fault in dscheckpoint.verify(url).faults}
        proxy.expect(lambda _: None)
        assert kinds <= {"incomplete"}
        if not overwritten:
            break
    assert number > 4


def test_a_killed_server_loses_nothing_that_was_reported_as_saved(tmp_path, use, monkeypatch):
    server = use(Server("minio", tmp_path))
    url, saved = server.new_url(), []
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    try:
        for turn in range(3):
            saved.append(100 * turn)
            dscheckpoint.save(generation(saved[-1]), url, overwrite=True)
            killer = threading.Timer(seeded_random().uniform(0, 0.3), server.kill)
            killer.start()
            with pytest.raises(StorageError), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                while True:
                    dscheckpoint.save(generation(saved[-1] + 1, TWO_PARTS), url, overwrite=True)
                    saved.append(saved[-1] + 1)
            killer.join()
            server.restart()
            assert number_at(url) - saved[-1] in (0, 1)
    finally:
        server.kill()


@pytest.mark.parametrize("target", ["list-type", "partNumber", "uploads="])
def test_a_silent_server_ends_in_a_timeout_or_at_ctrl_c(
    url, proxy, cli_binary, monkeypatch, target
):
    silent, released = threading.Event(), threading.Event()

    def fall_silent(seen):
        if target in seen.target or silent.is_set():
            silent.set()
            released.wait(100)
            return "reset"

    Path("data").write_bytes(noise(TWO_PARTS).tobytes())
    command = [cli_binary, "save", "data", url]
    proxy.expect(fall_silent)
    monkeypatch.setenv("DSCHECKPOINT_S3_TIMEOUT", "1000")
    with subprocess.Popen(command) as process:
        assert silent.wait(60)
        time.sleep(0.5)
        process.send_signal(signal.SIGINT)
        assert process.wait(9) == 130  # before even the timeout of a clean-up

    silent.clear()
    monkeypatch.setenv("DSCHECKPOINT_S3_TIMEOUT", "1")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    result = subprocess.run(command, capture_output=True, text=True)
    released.set()
    assert result.returncode == 4 and "silent for 1 s" in result.stderr


def test_a_signal_handler_may_save_during_any_request_of_a_save(server, url, proxy):
    def interrupted(place):
        with dscheckpoint.Manager(place, keep_last=2) as run:
            signal.signal(signal.SIGUSR1, lambda *_: run.save(2, 2))
            Path("process").write_text(str(os.getpid()))
            run.save(1, 1)

    for number in itertools.count():

        def signal_during(seen, number=number):
            if seen.number == number:
                os.kill(int(Path("process").read_text()), signal.SIGUSR1)
                time.sleep(0.15)

        proxy.expect(signal_during)
        assert exit_code(started(interrupted, f"{url}/{number}")) == 0
        if len(proxy.seen) <= number:
            break
        proxy.expect(lambda _: None)
        steps = dscheckpoint.Manager(f"{url}/{number}").steps()
        assert sorted((each.step, each.status) for each in steps) == [
            (1, "complete"),
            (2, "complete"),
        ]
    assert number > 10
