import functools
import os

import pytest

from python.conftest import cli, work  # noqa: F401

from .proxy import Proxy
from .servers import Server


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    """Gives the server of a kind, and starts it on first use."""
    running = []

    @functools.cache
    def server_of(kind):
        running.append(Server(kind, tmp_path_factory.mktemp(kind)))
        return running[-1]

    yield server_of
    for server in running:
        server.kill()


@pytest.fixture(autouse=True)
def no_settings(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.upper().startswith(
            (
                "AWS_",
                "GOOGLE_",
                "AZURE_",
                "HTTP_PROXY",
                "HTTPS_PROXY",
                "ALL_PROXY",
                "SSL_CERT_",
                "REQUESTS_CA_",
            )
        ):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")


@pytest.fixture
def use(monkeypatch, no_settings):
    def point_at(server):
        for name, value in server.variables().items():
            monkeypatch.setenv(name, value)
        return server

    return point_at


@pytest.fixture
def server(request, servers, use):
    return use(servers(getattr(request, "param", "minio")))


@pytest.fixture
def url(server):
    return server.new_url()


@pytest.fixture
def proxy(server, monkeypatch):
    with Proxy(server.port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy
