"""s3:// through the wheel's own libcurl, against MinIO over TLS."""

import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

import numpy as np
import pytest

import dscheckpoint

from .support import MIB, TIMEOUT_SECONDS, noise, run_program

PORT, KEY_ID, SECRET = 9000, "windows", "windows-secret"


def is_listening():
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", PORT)) == 0


@pytest.fixture
def url(prepared, work, monkeypatch):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not is_listening():
        assert time.monotonic() < deadline, (prepared / "minio.log").read_text()
        time.sleep(0.1)
    monkeypatch.setenv("USERPROFILE", str(work))
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://127.0.0.1:{PORT}")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY_ID)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    return f"s3://checkpoints/{uuid.uuid4().hex[:8]}"


def test_python_and_the_program_share_a_checkpoint_in_a_bucket(url, prepared):
    dscheckpoint.save({"w": noise(12 * MIB)}, f"{url}/a b/模型", sealed={"sub/config.json": "{}"})
    stored = prepared / "buckets" / url.removeprefix("s3://") / "a b" / "模型"
    assert (stored / "manifest.json").exists()
    run_program("copy", f"{url}/a b/模型", f"{url}/copy")
    assert len(run_program("verify", "--recursive", url)["checkpoints"]) == 2
    assert np.array_equal(dscheckpoint.load(f"{url}/copy/")["w"], noise(12 * MIB))
    assert dscheckpoint.Reader(f"{url}/copy").read_file("sub/config.json") == b"{}"
    run_program("load", f"{url}/copy", "exported")
    assert Path("exported/sub/config.json").read_text() == "{}"


def test_a_run_is_mirrored_to_a_bucket_and_goes_on_there(url):
    with dscheckpoint.Manager("run", mirror=url) as run:
        run.save_async(1, {"w": noise(MIB, 1)})
    with dscheckpoint.Manager(url, keep_last=1, incremental=True) as run:
        np.testing.assert_equal(run.restore_latest(), (1, {"w": noise(MIB, 1)}))
        assert run.save(2, {"w": noise(MIB, 1)}).path == f"{url}/step-00000002"
        assert [each.step for each in run.steps()] == [2]


def write_profile(monkeypatch, setting):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    Path(".aws").mkdir()
    Path(".aws/config").write_text(f"[default]\n{setting}\n", "utf-8")


@pytest.mark.parametrize("exit_code", [0, 1])
def test_a_credential_process_counts_only_if_it_succeeds(url, monkeypatch, exit_code):
    keys = f'{{"Version": 1, "AccessKeyId": "{KEY_ID}", "SecretAccessKey": "{SECRET}"}}'
    script = Path("my keys.py").resolve()
    script.write_text(f"print({keys!r}); raise SystemExit({exit_code})")
    command = subprocess.list2cmdline([sys.executable, script])
    write_profile(monkeypatch, f"credential_process = {command}")
    if exit_code == 0:
        dscheckpoint.save({"w": noise(8)}, url)
    else:
        with pytest.raises(dscheckpoint.Error, match="credential_process"):
            dscheckpoint.save({"w": noise(8)}, url)


def test_botocore_finds_the_keys_that_the_library_does_not(url, monkeypatch):
    write_profile(monkeypatch, "region = us-east-1")
    Path(".boto").write_text(
        f"[Credentials]\naws_access_key_id = {KEY_ID}\naws_secret_access_key = {SECRET}\n"
    )
    dscheckpoint.save({"w": noise(8)}, url)
    assert np.array_equal(dscheckpoint.load(url)["w"], noise(8))
