"""A server that asks for fewer requests."""

import signal
import subprocess
import threading
import time
import warnings
from pathlib import Path

import pytest

import dscheckpoint
from dscheckpoint import StorageError
from python.support import MIB, noise

from .proxy import Reply
from .support import TWO_PARTS, generation, litter, number_at


@pytest.mark.parametrize("refusal", ["slow down", "429"])
def test_throttling_uses_up_no_attempts(server, url, proxy, monkeypatch, refusal):
    monkeypatch.setenv("DSCHECKPOINT_S3_TIMEOUT", "3")  # the longest gap is then 0.1 s
    refused = []

    def decide(seen):
        if "partNumber=2" in seen.target and len(refused) < 15:
            refused.append(seen)
            return refusal

    proxy.expect(decide)
    assert dscheckpoint.save(generation(1, TWO_PARTS), url).statistics.retries >= 15
    assert number_at(url) == 1 and litter(server, url) == []


def test_all_requests_slow_down_together_and_recover(url, proxy):
    """Requests that each backed off alone would make dozens of attempts in those two seconds."""
    dscheckpoint.save(generation(1, 32 * MIB), url)
    refused = []

    def decide(seen):
        is_data = ".shard" in seen.target and seen.headers["Range"] != "bytes=0-0"
        if is_data and seen.number > 6 and (not refused or time.monotonic() < refused[0] + 2):
            refused.append(time.monotonic())
            return "slow down"

    proxy.expect(decide)
    assert number_at(url) == 1
    assert refused and sum(each > refused[0] + 1 for each in refused) <= 10


def test_retry_after_holds_back_the_next_request(url, proxy):
    moments = []

    def decide(seen):
        moments.append(time.monotonic())
        return seen.number == 0 and Reply(429, {"Retry-After": "1"})

    proxy.expect(decide)
    dscheckpoint.save(generation(1), url)
    assert moments[1] - moments[0] >= 1


def test_throttling_that_never_ends_fails_after_ten_timeouts(url, proxy, monkeypatch):
    monkeypatch.setenv("DSCHECKPOINT_S3_TIMEOUT", "0.5")
    proxy.expect(lambda _: "slow down")
    start = time.monotonic()
    with pytest.raises(StorageError, match="SlowDown.*fewer ranks"):
        dscheckpoint.load(url)
    assert time.monotonic() - start >= 5


def test_a_limit_on_attempts_that_the_user_has_set_holds_for_throttling(url, proxy, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "3")
    proxy.expect(lambda _: "slow down")
    with pytest.raises(StorageError, match="SlowDown.*after 3 attempts"):
        dscheckpoint.load(url)


@pytest.mark.parametrize("target", ["partNumber", "manifest.json"])
def test_ctrl_c_ends_a_throttled_save(server, url, proxy, cli_binary, target):
    throttled = threading.Event()

    def decide(seen):
        if throttled.is_set() or (seen.method == "PUT" and target in seen.target):
            throttled.set()
            return "slow down"

    proxy.expect(decide)
    Path("data").write_bytes(noise(TWO_PARTS).tobytes())
    with subprocess.Popen([cli_binary, "save", "data", url]) as process:
        assert throttled.wait(60)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert "manifest.json" not in server.names(url)


@pytest.mark.slow
def test_a_save_outlasts_three_minutes_of_throttling_with_default_settings(server, url, proxy):
    refused = []

    def decide(seen):
        if (refused and time.monotonic() < refused[0] + 180) or (
            not refused and "partNumber" in seen.target
        ):
            refused.append(time.monotonic())
            return "slow down"

    proxy.expect(decide)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        dscheckpoint.save(generation(1, 100 * MIB), url)
    assert number_at(url) == 1 and len(refused) < 250


@pytest.mark.slow
def test_a_dead_server_fails_within_a_minute_with_default_settings(url, proxy):
    proxy.expect(lambda _: "503")
    start = time.monotonic()
    with pytest.raises(StorageError, match="after 10 attempts"):
        dscheckpoint.save(generation(1), url)
    assert time.monotonic() - start < 60
