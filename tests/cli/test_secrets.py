"""Credentials in a URL appear in no output. Every such URL is refused before any request."""

from pathlib import Path

import pytest

from .program import USAGE

URLS = [
    "s3://bob:SECRET@bucket/x",
    "s3://bob:SECRET/SECRET+SECRET@SECRET@bucket/x",
    "s3://bob:SECRET SECRET@bucket/x",
    "s3:/bob:SECRET@bucket/x",
    "s3://bucket/x?X-Amz-Credential=SECRET&X-Amz-Signature=SECRET",
    "az://container/x?sv=1&sig=SECRET",
    "https://SECRET@host.invalid/x",
    "https://bob:SECRET@host.invalid:9000/x",
]
URL = object()


@pytest.fixture(autouse=True)
def unusable_endpoint(monkeypatch):
    """Even if a URL were not refused, no request could be sent."""
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", "none")


@pytest.mark.parametrize("url", URLS)
@pytest.mark.parametrize(
    "command",
    [
        ["verify", URL, "--report", "page.html"],
        ["inspect", URL],
        ["load", URL, "out"],
        ["copy", "ckpt", URL],
        ["save", "model", "new", "--base", URL],
        ["verify", "ckpt", "--threads", URL],
        [URL],
    ],
    ids=lambda command: "-".join(each for each in command if each is not URL),
)
def test_no_command_shows_the_secret(cli, checkpoint, command, url):
    arguments = [url if each is URL else each for each in command]
    for style in [], ["--json"]:
        result = cli.run(*arguments, *style)
        assert result.returncode == USAGE and b"endpoint" not in result.stderr
        assert b"SECRET" not in result.stdout + result.stderr
    assert not Path("page.html").exists() or "SECRET" not in Path("page.html").read_text()


def test_metadata_is_stored_without_a_password_and_otherwise_unchanged(cli, model):
    plain = {"page": "https://host.invalid:80/a@b?id=3", "repo": "ssh://git@host.invalid/x"}
    meta = [f"--meta={key}={value}" for key, value in {**plain, "from": URLS[0]}.items()]
    result = cli.run("save", model, "c", *meta)
    assert result.returncode == 0 and b"masked" in result.stderr
    assert cli.ok("inspect", "c")["metadata"] == {**plain, "from": "s3://***@bucket/x"}
