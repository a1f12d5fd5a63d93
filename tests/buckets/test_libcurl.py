"""Signatures and certificates, with the libcurl of the system, an old one and a new one."""

import os
import subprocess
import urllib.parse
from pathlib import Path

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.utils import percent_encode, percent_encode_sequence

from python.support import noise

from .proxy import Proxy, Reply
from .servers import KEY_ID, SECRET, installed
from .support import TWO_PARTS, tls_for_loopback

AWKWARD = "a+b c%2B=&$,;:@'()*!~[é]中"


@pytest.fixture(params=["system", "libcurl-old", "libcurl-new"])
def program(request, cli_binary, monkeypatch):
    """Runs the command line with one build of libcurl."""
    if request.param != "system":
        monkeypatch.setenv("LD_LIBRARY_PATH", str(installed(request.param) / "lib"))
    Path("data").write_bytes(noise(TWO_PARTS).tobytes())

    def run(*arguments, fails=False, before=()):
        environment = os.environ | {"LD_DEBUG": "libs", "LD_DEBUG_OUTPUT": "loaded"}
        command = [*before, cli_binary, *arguments]
        result = subprocess.run(command, capture_output=True, text=True, env=environment)
        assert bool(result.returncode) == fails, result.stderr
        return result.stderr

    yield run
    loaded = "".join(each.read_text() for each in Path().glob("loaded.*"))
    assert request.param == "system" or f"{request.param}/lib/libcurl.so.4\n" in loaded


def botocores_signature(seen, secret):
    """botocore gets the decoded key and query, so that it checks their encoding too."""
    path, _, query = seen.target.partition("?")
    path = percent_encode(urllib.parse.unquote(path), safe="/~")
    query = percent_encode_sequence(urllib.parse.parse_qsl(query, keep_blank_values=True))
    unsigned = {"authorization", "accept", "content-length"}
    headers = {name: value for name, value in seen.headers.items() if name.lower() not in unsigned}
    request = AWSRequest(seen.method, f"http://{seen.headers['Host']}{path}?{query}", headers)
    request.context["timestamp"] = seen.headers["x-amz-date"]
    signer = S3SigV4Auth(Credentials(KEY_ID, secret), "s3", "us-east-1")
    signed = signer.string_to_sign(request, signer.canonical_request(request))
    return signer.signature(signed, request)


def assert_signed_as_by_botocore(requests, secret):
    for seen in requests:
        assert seen.headers["Authorization"].endswith(f"={botocores_signature(seen, secret)}")


def test_an_awkward_key_is_signed_as_botocore_signs_it(program, url, proxy):
    program("save", "data", f"{url}/{AWKWARD}/first")
    program("copy", f"{url}/{AWKWARD}/first", f"{url}/{AWKWARD}/second")
    program("load", f"{url}/{AWKWARD}/second", "out")
    assert Path("out/data").read_bytes() == Path("data").read_bytes()
    assert_signed_as_by_botocore(proxy.seen, SECRET)


@pytest.mark.parametrize("secret", ["short/+", SECRET], ids=["short", "longer than a block"])
def test_an_awkward_upload_id_and_token_are_signed_as_botocore_signs_them(
    program, url, proxy, monkeypatch, secret
):
    """No server here issues such an ID or token, so the proxy answers."""
    upload_id = "2~a+b/c d=%2B=="
    begun = f"<UploadId>{upload_id}</UploadId>"

    def answer(seen):
        if "uploads=" in seen.target:
            return Reply.xml("InitiateMultipartUploadResult", begun)
        if "list-type" in seen.target:
            return Reply.xml("ListBucketResult")
        return Reply(200, {"ETag": '"1"'}) if seen.method == "PUT" else Reply(404)

    proxy.expect(answer)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret)
    monkeypatch.setenv("AWS_SESSION_TOKEN", "two  spaces+/=")
    monkeypatch.setenv("DSCHECKPOINT_S3_SINGLE_WRITER", "1")
    program("save", "data", url, fails=True)
    assert any(f"uploadId={percent_encode(upload_id)}" in each.target for each in proxy.seen)
    assert_signed_as_by_botocore(proxy.seen, secret)


def test_the_systems_certificates_and_the_variables_count(program, server, url, monkeypatch):
    with Proxy(server.port, tls_for_loopback()) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        assert "set AWS_CA_BUNDLE" in program("save", "data", url, fails=True)
        # In a mount namespace of its own, the system trusts the proxy's certificate.
        script = 'mount --bind certificate /etc/ssl/certs/ca-certificates.crt && exec "$@"'
        program("save", "data", url, before=["unshare", "--mount", "sh", "-c", script, "sh"])

        Path("trusted").mkdir()
        os.link("certificate", "trusted/ours.pem")
        subprocess.run(["env", "-u", "LD_LIBRARY_PATH", "openssl", "rehash", "trusted"], check=True)
        for name, value in [("SSL_CERT_FILE", "certificate"), ("SSL_CERT_DIR", "trusted")]:
            with monkeypatch.context() as changed:
                changed.setenv(name, value)
                program("inspect", url)
                changed.setenv("AWS_CA_BUNDLE", "/etc/ssl/certs/ca-certificates.crt")
                program("inspect", url, fails=True)
