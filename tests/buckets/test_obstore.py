"""gs:// and az://, with the real obstore and a stand-in for each service."""

import itertools
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

import dscheckpoint
from dscheckpoint import Manager, StorageError, _gateway
from python.launch import results_of
from python.support import MIB, run_script, wait_until

from .clouds import Azure, Google, error
from .support import TWO_PARTS, generation, number_at


@pytest.fixture(params=[Google, Azure])
def cloud(request, use):
    cloud = use(request.param())
    yield cloud
    cloud.close()


def gateways_of(owner):
    commands = [(each, each.info["cmdline"] or []) for each in psutil.process_iter(["cmdline"])]
    return [each for each, words in commands if words[3:] == [owner] and "_gateway" in words[2]]


def test_the_contract_of_every_store(cloud, cli_binary):
    variables = {
        "DSCHECKPOINT_TEST_BUCKET": cloud.url,
        "DSCHECKPOINT_TEST_GATEWAY": os.fsdecode(_gateway.command()),
    }
    suite = [cli_binary.with_name("unit_tests"), "[store]"]
    result = subprocess.run(suite, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:]
    assert cloud.blobs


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


def test_of_racing_saves_from_forks_one_wins(cloud):
    def save(rank):
        try:
            return bool(dscheckpoint.save(generation(rank), f"{cloud.url}/race"))
        except dscheckpoint.ExistsError:
            return False

    dscheckpoint.save({}, f"{cloud.url}/before the fork")
    won = results_of(save, 4, gloo=False)
    assert sum(won) == 1 and won[number_at(f"{cloud.url}/race")]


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
            assert status == 403 and "It says no" in str(failure)
            allowed = [1, 2]
        cloud.fault = lambda method, key: None
        assert number_at(url) in allowed
        if next(numbers) <= failing:
            break
    assert failing > 10


def test_errors_name_the_cause_and_no_secret(cloud, monkeypatch):
    with pytest.raises(StorageError, match=r"NoSuchBucket.*create the bucket"):
        dscheckpoint.save({}, f"{cloud.url}-not/ckpt")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    monkeypatch.setenv("AWS_PROFILE", "of no concern here")
    cloud.fault = lambda method, key: (500, {}, "no XML")
    with pytest.raises(StorageError, match=r"models/ckpt.*HTTP 500.*2 attempts") as caught:
        dscheckpoint.save({}, f"{cloud.url}/ckpt")
    assert "sig=" not in str(caught.value)
    with pytest.raises(dscheckpoint.UsageError, match="no credentials"):
        dscheckpoint.load(cloud.url.replace("//", "//user:password@"))


def test_the_gateway_is_started_again_and_ends_with_its_owner(use):
    cloud = use(Google())

    killed = set()

    def kill(method, key):
        owner = Path("owner").read_text()
        if key.startswith("second/") and "gateway" not in killed:
            killed.add("gateway")
            gateways_of(owner)[0].kill()
        if cloud.parts and "owner" not in killed:
            killed.add("owner")
            os.kill(int(owner), signal.SIGKILL)

    cloud.fault = kill
    result = run_script("""
        import os, numpy
        open("owner", "w").write(str(os.getpid()))
        dscheckpoint.save({}, "gs://models/second")
        dscheckpoint.save(numpy.zeros(400 << 20, "u1"), "gs://models/third", compress="none")
    """)
    assert result.returncode == -signal.SIGKILL, result.stderr
    wait_until(lambda: not gateways_of(Path("owner").read_text()))
    assert not cloud.parts and "second/manifest.json" in cloud.blobs
    assert "third/manifest.json" not in cloud.blobs
    cloud.close()


def test_the_command_line_says_where_they_work(cli_binary):
    result = subprocess.run([cli_binary, "verify", "gs://models/a"], capture_output=True, text=True)
    assert "Use the Python package, with obstore" in result.stderr
