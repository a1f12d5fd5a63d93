"""gs:// and az://, with the real obstore and a stand-in for each service."""

import itertools
import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import dscheckpoint
from dscheckpoint import Manager, StorageError
from python.launch import results_of
from python.support import MIB, run_script

from .clouds import Azure, Google, error
from .support import TWO_PARTS, generation, number_at


@pytest.fixture(params=[Google, Azure])
def cloud(request, use):
    cloud = use(request.param())
    yield cloud
    cloud.close()


@pytest.mark.parametrize("key", ["plain", "a b+c%20d/é#?&=~*[x]"])
def test_a_large_state_is_saved_repaired_and_copied_back(cloud, key):
    url = f"{cloud.url}/{key}"
    dscheckpoint.save(generation(1, 40 * MIB), url, parity=0.1)
    (name,) = (each for each in cloud.blobs if each.endswith(".shard"))
    assert name.startswith(f"{key}/") and not cloud.parts
    content = bytearray(cloud.blobs[name].content)
    content[9 * MIB] ^= 1
    cloud.store(name, bytes(content), 200)
    assert not dscheckpoint.verify(url)
    dscheckpoint.repair(url)
    dscheckpoint.copy(url, "back")
    assert number_at(url) == number_at("back") == 1


def test_a_run_resumes_from_its_mirror(cloud):
    url = f"{cloud.url}/run"
    for name in ("run/", *(f"run/a{number}/other" for number in range(150))):
        cloud.store(name, b"", 200)
    with Manager("run", mirror=url, keep_last=2) as run:
        for step in range(4):
            run.save(step, generation(step))
            run.wait_for_mirror()
    assert {name[16] for name in cloud.blobs if name.startswith("run/step-")} == {"2", "3"}
    with Manager("new disk", mirror=url) as run:
        assert run.restore_latest()[1]["number"] == 3


def test_of_racing_saves_one_wins(cloud):
    def save(number):
        try:
            return bool(dscheckpoint.save(generation(number), f"{cloud.url}/race"))
        except dscheckpoint.ExistsError:
            return False

    with ThreadPoolExecutor(4) as pool:
        won = list(pool.map(save, range(4)))
    assert sum(won) == 1 and won[number_at(f"{cloud.url}/race")]


def test_ranks_meet_in_the_bucket_and_a_background_save_outlasts_the_script(cloud):
    script = f"""
        import numpy, threading
        def save(rank):
            group = dscheckpoint.Group(rank=rank, size=2, job="job")
            dscheckpoint.save(dscheckpoint.PerRank(rank), "{cloud.url}/ranks", group=group)
        threads = [threading.Thread(target=save, args=(rank,)) for rank in range(2)]
        [each.start() for each in threads], [each.join() for each in threads]
        dscheckpoint.save_async(numpy.ones(20 << 20, "u1"), "{cloud.url}/late", compress="none")
    """
    result = run_script(script)
    assert result.returncode == 0, result.stderr
    assert dscheckpoint.load(f"{cloud.url}/ranks").by_rank == {0: 0, 1: 1}
    assert dscheckpoint.load(f"{cloud.url}/late").sum() == 20 << 20


def test_a_fork_after_the_first_use_is_refused_and_does_not_hang(cloud):
    def save(_):
        with pytest.raises(StorageError, match="spawn"):
            dscheckpoint.save({}, f"{cloud.url}/child")

    dscheckpoint.save({}, f"{cloud.url}/parent")
    results_of(save, 1, gloo=False)


def test_an_empty_file_comes_back(cloud):
    dscheckpoint.save({}, f"{cloud.url}/ckpt", sealed={"empty.txt": b""})
    dscheckpoint.copy(f"{cloud.url}/ckpt", "back")
    assert Path("back/empty.txt").read_bytes() == b""


def test_a_token_services_404_is_retried_and_never_taken_for_a_missing_step(use, monkeypatch):
    cloud = use(Azure())
    with Manager(f"{cloud.url}/run") as run:
        run.save(1, 1), run.save(2, 2)
    for name in cloud.variables():
        if "SAS" in name or "KEY" in name or "SKIP" in name:
            monkeypatch.delenv(name)
    client = {"CLIENT_ID": "c", "CLIENT_SECRET": "s", "TENANT_ID": "t"}
    for name, value in {**client, "AUTHORITY_HOST": cloud.endpoint}.items():
        monkeypatch.setenv(f"AZURE_STORAGE_{name}", value)
    numbers, token = itertools.count(), '{"access_token": "t", "expires_in": 0}'

    def issue_tokens(method, key):
        if key.endswith("/token"):
            return error(404, "NotFound") if next(numbers) % 3 == 1 else (200, {}, token)

    cloud.fault = issue_tokens
    assert Manager(f"{cloud.url}/run").restore_latest() == (2, 2)
    assert next(numbers) > 3
    cloud.close()


@pytest.mark.filterwarnings("ignore:could not clear away")
@pytest.mark.parametrize(("status", "lasting"), [(503, False), (403, False), (403, True)])
def test_no_failed_request_gives_a_false_success(cloud, status, lasting):
    url = f"{cloud.url}/ckpt"
    for failing in itertools.count():
        cloud.blobs.clear()
        dscheckpoint.save(generation(1), url)
        numbers = itertools.count()

        def fault(method, key, numbers=numbers, failing=failing):
            number = next(numbers)
            return (number == failing or (lasting and number > failing)) and error(status, "No")

        cloud.fault = fault
        try:
            dscheckpoint.save(generation(2, TWO_PARTS), url, overwrite=True)
            allowed = [2]
        except StorageError as failure:
            assert status == 403 and "403" in str(failure)
            allowed = [1, 2]
        cloud.fault = lambda method, key: None
        assert number_at(url) in allowed
        if next(numbers) <= failing:
            break
    assert failing > 10


@pytest.mark.parametrize("suffix", [".shard", ".sealed", ".pending", "manifest.json", "notes"])
def test_a_small_object_that_arrives_damaged_is_replaced(cloud, suffix):
    url, numbers = f"{cloud.url}/ckpt", itertools.count()
    cloud.damages = lambda key, body: key.endswith(suffix) and next(numbers) == 0
    saved = dscheckpoint.save(generation(1), url, sealed={"notes": b"text"})
    assert saved.statistics.retries == 1 and not saved.statistics.warnings
    assert number_at(url) == 1 and dscheckpoint.verify(url)
    assert cloud.blobs["ckpt/notes"].content == b"text"


@pytest.mark.parametrize(
    ("size_bytes", "damaged"), [(5000, range(99)), (TWO_PARTS, [0]), (44 * MIB, [5])]
)
def test_damage_that_cannot_be_mended_fails_the_save_and_keeps_the_old_one(
    cloud, size_bytes, damaged
):
    url, numbers = f"{cloud.url}/ckpt", itertools.count()
    dscheckpoint.save(generation(1), url)
    before = dict(cloud.blobs)
    cloud.damages = lambda key, body: (
        key.endswith(".shard") and len(body) > 4000 and next(numbers) in damaged
    )
    with pytest.raises(StorageError, match="stored other bytes"):
        dscheckpoint.save(generation(2, size_bytes), url, overwrite=True)
    assert cloud.blobs == before


def test_a_put_whose_etag_is_its_md5_is_not_read_back(use):
    cloud, requests = use(Google()), []
    cloud.fault = lambda method, key: requests.append((method, key[-6:]))
    dscheckpoint.save(generation(1), f"{cloud.url}/ckpt")
    assert ("PUT", ".shard") in requests and ("GET", ".shard") not in requests
    cloud.close()


@pytest.mark.parametrize(
    ("status", "method", "suffix"),
    [(429, "PUT", ".shard"), (503, "PUT", "manifest.json"), (429, "GET", ".shard")],
)
def test_throttling_uses_up_no_attempts(cloud, monkeypatch, status, method, suffix):
    monkeypatch.setenv("DSCHECKPOINT_S3_TIMEOUT", "3")  # the longest gap is then 0.1 s
    url, numbers = f"{cloud.url}/ckpt", itertools.count()

    def throttle(seen, key):
        is_target = seen == method and key.endswith(suffix)
        return is_target and next(numbers) < 22 and error(status, "SlowDown")

    cloud.fault = throttle
    dscheckpoint.save(generation(1, TWO_PARTS), url)
    assert number_at(url) == 1 and next(numbers) > 22


def test_all_requests_slow_down_together_and_recover(use):
    """Sixteen requests that each backed off alone would make about twenty attempts a second."""
    cloud, refused = use(Google()), []
    urls = [f"{cloud.url}/{number}" for number in range(16)]
    for url in urls:
        dscheckpoint.save(generation(1), url)

    def throttle(method, key):
        if not refused or time.monotonic() < refused[0] + 2:
            refused.append(time.monotonic())
            return error(429, "SlowDown")

    cloud.fault = throttle
    with ThreadPoolExecutor(len(urls)) as pool:
        assert set(pool.map(number_at, urls)) == {1}
    assert sum(each > refused[0] + 1 for each in refused) <= 10
    cloud.close()


def test_a_failure_that_never_ends_is_given_up(cloud, monkeypatch):
    url, requests = f"{cloud.url}/ckpt", []
    dscheckpoint.save(generation(1), url)

    def count_requests(url, status):
        requests.clear()
        cloud.fault = lambda method, key: requests.append(key) or error(status, "No")
        with pytest.raises(StorageError, match=str(status)):
            dscheckpoint.load(url)
        return len(requests)

    assert count_requests(url, 400) < 40  # obstore does not repeat it, so it is no throttling
    monkeypatch.setenv("DSCHECKPOINT_S3_TIMEOUT", "0.2")
    start = time.monotonic()
    count_requests(url, 503)
    assert time.monotonic() - start >= 2


@pytest.mark.slow
def test_a_save_outlasts_three_minutes_of_throttling_with_default_settings(cloud):
    refused = []

    def throttle(method, key):
        if time.monotonic() < refused[0] + 180 if refused else cloud.parts:
            refused.append(time.monotonic())
            return error(429, "SlowDown")

    cloud.fault = throttle
    saved = dscheckpoint.save(generation(1, 100 * MIB), f"{cloud.url}/ckpt")
    assert number_at(f"{cloud.url}/ckpt") == 1 and not saved.statistics.warnings
    assert 0 < len(refused) < 900


def test_errors_name_the_cause_and_no_secret(cloud, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    with pytest.raises(StorageError, match=r"404.*the bucket's name"):
        dscheckpoint.save({}, f"{cloud.url}-not/ckpt")
    monkeypatch.setenv("AWS_PROFILE", "of no concern here")
    cloud.fault = lambda method, key: (500, {}, "no XML")
    with pytest.raises(StorageError, match=r"models/ckpt.*500") as caught:
        dscheckpoint.save({}, f"{cloud.url}/ckpt")
    assert "sig=" not in str(caught.value)
    with pytest.raises(dscheckpoint.UsageError, match="no credentials"):
        dscheckpoint.load(cloud.url.replace("//", "//user:password@"))


def test_ctrl_c_ends_a_save_and_aborts_its_upload(use):
    cloud, released = use(Google()), threading.Event()

    def hold(method, key):
        if cloud.parts and method == "PUT" and key.endswith(".shard") and not released.is_set():
            released.set()
            os.kill(int(Path("owner").read_text()), signal.SIGINT)

    cloud.fault = hold
    result = run_script("""
        import os, numpy
        open("owner", "w").write(str(os.getpid()))
        dscheckpoint.save(numpy.zeros(400 << 20, "u1"), "gs://models/ckpt", compress="none")
    """)
    assert "KeyboardInterrupt" in result.stderr
    assert not cloud.parts and not cloud.blobs
    cloud.close()


def test_the_command_line_says_where_they_work(cli_binary):
    result = subprocess.run([cli_binary, "verify", "gs://models/a"], capture_output=True, text=True)
    assert "Use the Python package, with obstore" in result.stderr
