"""The wheel's own libcurl and OpenSSL trust what the user's system trusts, and nothing else."""

import shutil
import ssl
import subprocess
from pathlib import Path

import pytest

from buckets.proxy import Proxy
from buckets.servers import Server

ROUND_TRIP = """
import sys
import dscheckpoint, numpy

weight = numpy.arange(300_000.0)
dscheckpoint.save({"weight": weight}, sys.argv[1])
assert numpy.array_equal(dscheckpoint.load(sys.argv[1])["weight"], weight)
"""

USE_PYTHONS_SSL = """
import os, ssl, urllib.request

assert ssl.get_default_verify_paths().openssl_capath == "/usr/lib/ssl/certs"
urllib.request.urlopen(os.environ["AWS_ENDPOINT_URL"] + "/minio/health/live").close()
"""


class SecureBucket:
    """MinIO behind TLS, with a certificate from the private authority whose own is `authority`."""

    def __init__(self, server, proxy, authority):
        self.new_url, self.authority = server.new_url, authority
        self.variables = server.variables() | {"AWS_ENDPOINT_URL": proxy.endpoint}


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    folder = tmp_path_factory.mktemp("minio")
    for arguments in (
        "-keyout authority.key -out authority.crt -subj /CN=authority "
        "-addext keyUsage=critical,keyCertSign",
        "-keyout server.key -out server.crt -subj /CN=server -CA authority.crt "
        "-CAkey authority.key -addext subjectAltName=IP:127.0.0.1 "
        "-addext basicConstraints=CA:FALSE",
    ):
        command = f"openssl req -x509 -newkey rsa:2048 -nodes {arguments}"
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "server.crt", folder / "server.key")
    server = Server("minio", folder)
    try:
        with Proxy(server.port, tls) as proxy:
            yield SecureBucket(server, proxy, folder / "authority.crt")
    finally:
        server.kill()


def use_from_python_and_the_program(root, bucket, **variables):
    url = bucket.new_url()
    root.run("python", "-c", ROUND_TRIP, url, **bucket.variables, **variables)
    root.run("dscheckpoint", "copy", url, "copy", **bucket.variables, **variables)


def install_as_debian_does(root, authority):
    Path("local").mkdir()
    shutil.copy(authority, "local")
    root.run("update-ca-certificates", "--localcertsdir", "/home/local")


def test_an_authority_that_the_system_does_not_know_is_refused(root, bucket):
    refused = root.attempt("python", "-c", ROUND_TRIP, bucket.new_url(), **bucket.variables)
    assert refused.returncode != 0 and "unable to get local issuer certificate" in refused.stderr


def test_an_authority_among_debians_certificates_is_trusted(root, bucket):
    install_as_debian_does(root, bucket.authority)
    use_from_python_and_the_program(root, bucket)


@pytest.mark.parametrize(
    "bundle",
    ["etc/pki/tls/certs/ca-bundle.crt", "etc/ssl/ca-bundle.pem", "etc/ssl/cert.pem"],
    ids=["Red Hat", "SUSE", "Arch"],
)
def test_the_certificates_are_found_where_other_distributions_keep_them(root, bucket, bundle):
    shutil.rmtree("etc/ssl/certs")
    Path(bundle).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(bucket.authority, bundle)
    use_from_python_and_the_program(root, bucket)


def test_ssl_cert_file_counts(root, bucket):
    shutil.copy(bucket.authority, "authority.crt")
    use_from_python_and_the_program(root, bucket, SSL_CERT_FILE="/home/authority.crt")


@pytest.mark.parametrize(
    "code", [USE_PYTHONS_SSL + ROUND_TRIP, ROUND_TRIP + USE_PYTHONS_SSL], ids=["before", "after"]
)
def test_pythons_ssl_module_keeps_the_systems_openssl(root, bucket, code):
    install_as_debian_does(root, bucket.authority)
    root.run("python", "-c", code, bucket.new_url(), **bucket.variables)
