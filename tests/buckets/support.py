import json
import ssl
import subprocess

import pytest

import dscheckpoint
from python.support import MIB, noise

on_each_server = pytest.mark.parametrize("server", ["minio", "seaweedfs", "ceph"], indirect=True)
TWO_PARTS = 8 * MIB + 5000


def generation(number, size_bytes=5000):
    return {"number": number, "w": noise(size_bytes, number)}


def number_at(url):
    """That of the generation which is there, whole."""
    state = dscheckpoint.load(url)
    assert (state["w"] == noise(state["w"].size, state["number"])).all()
    return state["number"]


def tls_for_loopback():
    """Its certificate is in `certificate`."""
    request = "req -x509 -newkey rsa:2048 -nodes -keyout key -out certificate -subj /CN=test"
    command = [
        "env",
        "-u",
        "LD_LIBRARY_PATH",
        "openssl",
        *request.split(),
        "-addext",
        "subjectAltName=IP:127.0.0.1",
    ]
    subprocess.run(command, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("certificate", "key")
    return tls


def litter(server, url):
    """The objects that the checkpoint does not need."""
    manifest = json.loads(server.get(f"{url}/manifest.json"))
    needed = {"manifest.json", *(shard["name"] for shard in manifest["shards"])}
    return sorted(set(server.names(url)) - needed)
