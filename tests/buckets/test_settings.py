"""Endpoints, profiles and credentials."""

import datetime
import json
import signal
import subprocess
import threading
import time
from pathlib import Path

import boto3
import pytest

import dscheckpoint
from dscheckpoint import StorageError, UsageError

from .proxy import Proxy, Reply
from .servers import KEY_ID, SECRET
from .support import TWO_PARTS, generation, number_at, tls_for_loopback


@pytest.fixture
def no_keys(server, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


def test_a_profile_gives_the_keys_the_endpoint_and_the_style(url, proxy, no_keys, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("AWS_PROFILE", "lab")
    host = f"localhost:{proxy.server_port}"
    config = f"""
[default]
region = elsewhere
; ours
[profile lab]
s3 =
  addressing_style = virtual
services=own
[services own]
s3 =
\tendpoint_url = http://{host}/
"""
    Path("config").write_text(config, newline="\r\n")
    keys = f"[lab]\nAWS_ACCESS_KEY_ID={KEY_ID}\naws_secret_access_key = {SECRET} "
    Path("credentials").write_text(keys, encoding="utf-8-sig")
    dscheckpoint.save(generation(1), url)
    assert number_at(url) == 1
    assert {each.headers["Host"] for each in proxy.seen} == {f"checkpoints.{host}"}
    monkeypatch.setenv("AWS_PROFILE", "absent")
    with pytest.raises(UsageError, match="no AWS profile 'absent'"):
        dscheckpoint.load(url)


def issue_credentials(server, seconds):
    """Returns their token. Each run of the process adds a line to `runs`."""
    role = {"RoleArn": "arn:aws:iam::1:role/any", "RoleSessionName": "test"}
    issued = server.client_of("sts").assume_role(**role)["Credentials"]
    zone = datetime.timezone(datetime.timedelta(hours=-7))
    end = datetime.datetime.now(zone) + datetime.timedelta(seconds=seconds)
    Path("issued").write_text(json.dumps(issued | {"Version": 1, "Expiration": end.isoformat()}))
    Path("config").write_text(
        f"[default]\ncredential_process = echo >>runs; cat {Path('issued').absolute()}"
    )
    return issued["SessionToken"]


def test_a_credential_process_is_run_again_before_expiry_and_after_a_refusal(
    server, url, proxy, no_keys
):
    issue_credentials(server, 3)
    dscheckpoint.save(generation(1), url)
    token = issue_credentials(server, 3600)
    time.sleep(2.1)
    assert number_at(url) == 1 and proxy.seen[-1].headers["x-amz-security-token"] == token
    runs = Path("runs").read_text()
    newer = issue_credentials(server, 3600)
    assert number_at(url) == 1 and Path("runs").read_text() == runs

    proxy.expect(lambda seen: seen.headers["x-amz-security-token"] == token and "expired token")
    assert number_at(url) == 1 and Path("runs").read_text() == runs + "\n"
    proxy.expect(lambda _: "expired token")
    with pytest.raises(StorageError, match="Renew the credentials") as caught:
        dscheckpoint.load(url)
    assert newer not in str(caught.value)


@pytest.mark.parametrize("command", [f"echo {SECRET}", f"false {SECRET}"])
def test_a_broken_credential_process_is_named_and_not_shown(url, no_keys, command):
    Path("config").write_text(f"[default]\ncredential_process = {command}")
    with pytest.raises(StorageError, match="the credential process") as caught:
        dscheckpoint.load(url)
    assert SECRET not in str(caught.value)


@pytest.mark.parametrize("ending", ["timeout", "interrupt"])
def test_a_credential_process_that_hangs_is_killed(url, no_keys, cli_binary, monkeypatch, ending):
    Path("config").write_text("[default]\ncredential_process = echo started >&2; sleep 600; true")
    monkeypatch.setenv("DSCHECKPOINT_S3_TIMEOUT", "0.5" if ending == "timeout" else "600")
    command = [cli_binary, "verify", url]
    with subprocess.Popen(command, stderr=subprocess.PIPE, start_new_session=True) as process:
        if ending == "interrupt":
            assert process.stderr.readline() == b"started\n"
            process.send_signal(signal.SIGINT)
        process.communicate(timeout=60)  # the pipe also stays open while `sleep` lives
    assert process.returncode == (4 if ending == "timeout" else 130)


def test_a_slow_credential_process_can_be_given_longer(server, url, no_keys, monkeypatch):
    issue_credentials(server, 3600)
    Path("config").write_text(
        Path("config").read_text() + "; while ! rm go; do sleep 0.1; done 2>&-"
    )
    monkeypatch.setenv("DSCHECKPOINT_S3_TIMEOUT", "0.3")
    with pytest.raises(StorageError, match="did not end in time.*DSCHECKPOINT_S3_TIMEOUT"):
        dscheckpoint.save(generation(1), url)
    monkeypatch.delenv("DSCHECKPOINT_S3_TIMEOUT")
    threading.Timer(1, Path("go").absolute().touch).start()
    dscheckpoint.save(generation(1), url)
    assert number_at(url) == 1


def test_python_takes_botocores_chain_where_the_program_finds_nothing(
    url, no_keys, cli, monkeypatch
):
    Path("boto").write_text(
        f"[Credentials]\naws_access_key_id={KEY_ID}\naws_secret_access_key={SECRET}"
    )
    monkeypatch.setenv("BOTO_CONFIG", str(Path("boto").absolute()))
    dscheckpoint.save(generation(1), url)
    assert number_at(url) == 1
    assert "no AWS credentials" in cli("inspect", url, exit_code=2)["error"]["cause"]


def test_wrong_settings_are_named_without_a_secret(server, url, monkeypatch):
    with pytest.raises(FileNotFoundError, match="HTTP 404 NoSuchBucket"):
        dscheckpoint.Manager("s3://absent/run").restore_latest()
    for name, value, words in [
        ("AWS_SECRET_ACCESS_KEY", "a secret", r"403 SignatureDoesNotMatch.*request ID \w+"),
        ("AWS_SESSION_TOKEN", "a secret\r\nRange: x", "line break"),
        ("AWS_ENDPOINT_URL", "http://a:a secret@127.0.0.1", "no user"),
        ("DSCHECKPOINT_S3_LEASE", "soon", "must be a number"),
    ]:
        monkeypatch.setenv(name, value)
        with pytest.raises(dscheckpoint.Error, match=words) as caught:
            dscheckpoint.save(1, url)
        assert "a secret" not in str(caught.value)


def test_the_buckets_region_is_learnt(url, proxy):
    proxy.expect(lambda seen: "/far-1/" not in seen.headers["Authorization"] and "moved")
    dscheckpoint.save(generation(1), url)
    assert ["/far-1/" in each.headers["Authorization"] for each in proxy.seen].count(False) == 1


@pytest.mark.parametrize("named_in", ["the error", "the reply to HeadBucket"])
def test_a_bucket_in_an_opt_in_region_is_followed(url, proxy, named_in):
    error = Reply.xml("Error", "<Code>IllegalLocationConstraintException</Code>", 400)

    def answer(seen):
        if "/far-1/" not in seen.headers["Authorization"]:
            is_named = named_in == "the error" or seen.method == "HEAD"
            return error._replace(headers={"x-amz-bucket-region": "far-1"} if is_named else {})

    proxy.expect(answer)
    dscheckpoint.save(generation(1), url)
    assert number_at(url) == 1


@pytest.mark.parametrize("bucket", ["runs--usw2-az1--x-s3", "point--usw2-az1--xa-s3"])
def test_an_s3_express_bucket_is_refused_by_name(proxy, bucket):
    with pytest.raises(UsageError, match="S3 Express One Zone.*general purpose bucket"):
        dscheckpoint.save(1, f"s3://{bucket}/run")
    assert proxy.seen == []


KEYS = "aws_access_key_id = {0}\naws_secret_access_key = s\n"
PROCESS = """echo '{"Version": 1, "AccessKeyId": "a ; b", "SecretAccessKey": "s"}'"""
AWS_FILES = {
    "colons": (
        "[profile lab]\nregion: eu-1",
        "[lab]\naws_access_key_id: A\naws_secret_access_key:s=",
    ),
    "a long token": ("", f"[lab]\n{KEYS.format('A')}aws_session_token = {3000 * 't'}=="),
    "indented": ("[profile lab]\n  region = eu-1\n  s3 =\n    region = no\n  output = json", ""),
    "quoted": (f'[profile  "lab"] # ours\nregion = eu-1\n{KEYS.format("A")}', ""),
    "inherited": ("[DEFAULT]\nregion = eu-1\n[profile lab]", f"[lab]\n{KEYS.format('A')}"),
    "another file's token": (
        f"[profile lab]\n{KEYS.format('A')}aws_session_token = old",
        f"[lab]\n{KEYS.format('B')}",
    ),
    "a process": (f"[profile lab]\n{KEYS.format('A')}credential_process = {PROCESS}", ""),
}


@pytest.mark.parametrize("case", AWS_FILES)
def test_aws_files_mean_what_they_mean_to_botocore(url, proxy, no_keys, monkeypatch, case):
    config, credentials = AWS_FILES[case]
    if "aws_access_key_id" not in config + credentials:
        credentials = f"[lab]\n{KEYS.format('A')}"
    Path("config").write_text(config)
    Path("credentials").write_text(credentials)
    monkeypatch.setenv("AWS_PROFILE", "lab")
    proxy.expect(lambda _: "denied")
    with pytest.raises(StorageError):
        dscheckpoint.load(url)
    session, sent = boto3.Session(), proxy.seen[0].headers
    keys, region = session.get_credentials(), session.region_name or "us-east-1"
    assert f"={keys.access_key}/{sent['x-amz-date'][:8]}/{region}/" in sent["Authorization"]
    assert sent["x-amz-security-token"] == keys.token


def test_a_broken_aws_file_is_refused_without_showing_its_lines(url):
    Path("credentials").write_text(f"[default]\n{SECRET}\n")
    with pytest.raises(UsageError, match="line 2 is neither") as caught:
        dscheckpoint.load(url)
    assert "credentials" in str(caught.value) and SECRET not in str(caught.value)
    Path("credentials").unlink()
    Path("config").write_text("[default]\nservices = misspelt\n")
    with pytest.raises(UsageError, match=r"\[services misspelt\], which is missing"):
        dscheckpoint.load(url)


def test_an_ip_address_gets_the_bucket_in_its_path_whatever_the_style(url, monkeypatch):
    monkeypatch.setenv("DSCHECKPOINT_S3_ADDRESSING_STYLE", "virtual")
    dscheckpoint.save(generation(1), url)
    assert number_at(url) == 1


def test_tls_checks_the_certificate(server, url, monkeypatch):
    with Proxy(server.port, tls_for_loopback()) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        with pytest.raises(StorageError, match="certificate.*set AWS_CA_BUNDLE"):
            dscheckpoint.save(1, url)
        monkeypatch.setenv("AWS_CA_BUNDLE", "certificate")
        dscheckpoint.save(generation(1, TWO_PARTS), url)
        assert number_at(url) == 1
