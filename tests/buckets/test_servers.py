"""What differs between servers: checksums, conditions and copies."""

from pathlib import Path

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

import dscheckpoint
from dscheckpoint import StorageError
from python.launch import run_ranks
from python.support import MIB, noise

from .proxy import Proxy, Reply
from .servers import KEY_ID, SECRET
from .support import TWO_PARTS, generation, litter, number_at, on_each_server


def flip_first(proxy, is_target):
    """Damages the first two uploads to each target, since the first may be a trial."""
    flipped = []

    def decide(seen):
        has_body = seen.method == "PUT" and seen.headers["Content-Length"] != "0"
        if has_body and is_target(seen.target) and flipped.count(seen.target) < 2:
            flipped.append(seen.target)
            return "flipped upload"

    proxy.expect(decide)
    return flipped


def details_of_doctor(cli, url):
    return {
        each["check"]: (each["status"], each["detail"]) for each in cli("doctor", url)["checks"]
    }


@pytest.mark.parametrize(
    ("server", "checksum"),
    [("minio", "CRC-32"), ("seaweedfs", "MD5"), ("ceph", "MD5")],
    indirect=["server"],
)
def test_doctor_says_what_the_server_does(server, url, cli, checksum):
    found = details_of_doctor(cli, url)
    assert {status for status, _ in found.values()} == {"ok"} and server.names(url) == []
    assert found["uploads"][1].endswith(f"a wrong {checksum}")
    assert ("without quotes" in found["conditions"][1]) == (server.kind == "ceph")


@pytest.mark.parametrize("server", ["minio", "seaweedfs", "ceph", "garage"], indirect=True)
def test_a_bit_that_flips_on_the_way_up_is_sent_again(server, url, proxy, monkeypatch):
    if server.kind == "garage":
        monkeypatch.setenv("DSCHECKPOINT_S3_SINGLE_WRITER", "1")
    flipped = flip_first(proxy, lambda _: True)
    dscheckpoint.save(generation(1, TWO_PARTS), url, sealed={"note.txt": "hello"})
    assert any("partNumber=2" in each for each in flipped)
    assert any(each.endswith("manifest.json") for each in flipped)
    assert number_at(url) == 1 and dscheckpoint.verify(url)


def test_a_server_that_checks_crcs_costs_one_trial_and_gets_no_md5(url, proxy):
    counts = []
    for place in ("first", "second", "third"):
        proxy.expect(lambda _: None)
        dscheckpoint.save(generation(1, TWO_PARTS), f"{url}/{place}")
        assert not any("Content-MD5" in each.headers for each in proxy.seen)
        counts.append(sum(each.method == "PUT" for each in proxy.seen))
    assert counts[0] == counts[1] + 4 == counts[2] + 4  # the other three try conditions


def test_a_server_that_rejects_crcs_gets_md5s(url, proxy):
    refusal = Reply.xml("Error", "<Code>InvalidArgument</Code>", 400)
    proxy.expect(lambda seen: any("x-amz-checksum" in each for each in seen.headers) and refusal)
    dscheckpoint.save(generation(1, TWO_PARTS), url)
    assert number_at(url) == 1
    assert all(each.headers["Content-MD5"] for each in proxy.seen if "partNumber" in each.target)


class Careless(Proxy):
    """Makes MinIO a server that checks no checksum. With `mark`, its ETags are no MD5s either."""

    mark = ""

    def edit_request(self, method, target, headers, body):
        dropped = ("x-amz-checksum", "content-md5", "authorization", "content-length")
        kept = {
            name: value for name, value in headers.items() if not name.lower().startswith(dropped)
        }
        if self.mark:
            kept = {name: value.replace(self.mark, "") for name, value in kept.items()}
            body = body.replace(self.mark.encode(), b"") if method == "POST" else body
        request = AWSRequest(method, self.endpoint + target, kept, body)
        S3SigV4Auth(Credentials(KEY_ID, SECRET), "s3", "us-east-1").add_auth(request)
        return dict(request.headers), body

    def edit_reply(self, headers):
        return [
            (name, value.replace('"', f'"{self.mark}', 1) if name.lower() == "etag" else value)
            for name, value in headers
        ]


@pytest.mark.parametrize("mark", ["", "opaque-"], ids=["MD5 ETags", "other ETags"])
def test_such_a_bit_is_caught_on_a_server_that_checks_nothing(server, url, cli, monkeypatch, mark):
    with Careless(server.port) as proxy:
        proxy.mark = mark
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        status, detail = details_of_doctor(cli, url)["uploads"]
        assert status == "fallback" and "checks no checksum" in detail

        flipped = flip_first(proxy, lambda _: True)
        dscheckpoint.save(generation(1), url)
        assert len(flipped) >= 6 and number_at(url) == 1

        flip_first(proxy, lambda target: "partNumber=2" in target)
        with pytest.raises(StorageError, match="stored other bytes than it was sent"):
            dscheckpoint.save(generation(2, TWO_PARTS), url, overwrite=True)
        assert number_at(url) == 1 and litter(server, url) == []

        proxy.expect(lambda _: None)
        dscheckpoint.save(generation(3, TWO_PARTS), url, overwrite=True)
        assert any(each.method == "GET" and ".shard" in each.target for each in proxy.seen) == bool(
            mark
        )
        assert number_at(url) == 3


def test_a_rank_whose_first_upload_has_several_parts_learns_the_checksum_too(server, url, proxy):
    """Rank 1 writes no marker, and with a key-value store no note either."""
    flip_first(proxy, lambda target: "partNumber" in target)

    def save(rank):
        dscheckpoint.save(
            {"w": dscheckpoint.PerRank(noise(TWO_PARTS, rank))}, url, group=dscheckpoint.Group()
        )

    assert [each.error for each in run_ranks(save, 2)] == [None, None]
    assert dscheckpoint.verify(url) and litter(server, url) == []


def write_large(size_bytes):
    """Writes the file `large`, which repeats a pattern whose length fits no part evenly."""
    pattern = noise(MIB + 1).tobytes()
    with open("large", "wb") as out:
        for start in range(0, size_bytes, len(pattern)):
            out.write(pattern[: size_bytes - start])


def save_large(cli, url, *options, exit_code=0):
    return cli(
        "save", "large", url, "--shard-size=8G", "--compress=none", *options, exit_code=exit_code
    )


def is_part_copy(seen):
    return "x-amz-copy-source-range" in seen.headers


def sent_bytes(proxy):
    return sum(int(each.headers["Content-Length"] or 0) for each in proxy.seen)


@pytest.fixture
def large(server, url, cli):
    """The URL of a checkpoint whose one shard is copied in five parts."""
    write_large(257 * MIB)
    save_large(cli, f"{url}/first")
    yield f"{url}/first"
    Path("large").unlink()
    server.remove(url)


@on_each_server
def test_a_large_shard_is_copied_in_parts_on_the_server(server, url, large, proxy, cli):
    save_large(cli, f"{url}/second", "--base", large)
    copies = list(filter(is_part_copy, proxy.seen))
    assert len(copies) == 5 and sent_bytes(proxy) < MIB
    assert all(each.headers["x-amz-copy-source-if-match"] for each in copies)
    assert dscheckpoint.verify(f"{url}/second") and litter(server, f"{url}/second") == []


def test_a_copy_in_parts_that_fails_leaves_nothing(server, url, large, proxy, cli):
    def uploads_left():
        keys = {each.target.partition("?")[0] for each in filter(is_part_copy, proxy.seen)}
        assert keys
        return [upload for key in keys for upload in server.uploads(f"s3:/{key}")]

    proxy.expect(lambda seen: is_part_copy(seen) and "partNumber=3" in seen.target and "denied")
    error = save_large(cli, f"{url}/second", "--base", large, exit_code=4)["error"]
    assert error["operation"] == "UploadPartCopy"
    assert server.names(f"{url}/second") == uploads_left() == []

    # A server that does not implement part copies gets the bytes from the process.
    proxy.expect(lambda seen: is_part_copy(seen) and Reply(501))
    save_large(cli, f"{url}/second", "--base", large)
    assert litter(server, f"{url}/second") == uploads_left() == []
    assert dscheckpoint.verify(f"{url}/second")


@on_each_server
def test_a_base_that_vanishes_before_its_copy_is_written_afresh(server, url, proxy):
    dscheckpoint.save(generation(1), f"{url}/first")
    proxy.expect(lambda seen: "x-amz-copy-source" in seen.headers and server.remove(f"{url}/first"))
    dscheckpoint.save(generation(1), f"{url}/second", base=f"{url}/first")
    assert server.names(f"{url}/first") == [] and number_at(f"{url}/second") == 1


@pytest.mark.slow
def test_a_shard_over_5_gib_is_cloned_on_the_server(server, url, cli, monkeypatch):
    write_large(5 * 1024 * MIB + 3 * MIB)
    save_large(cli, f"{url}/first")
    with Proxy(server.port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        save_large(cli, f"{url}/second", "--base", f"{url}/first")
    assert sum(map(is_part_copy, proxy.seen)) == 81 and sent_bytes(proxy) < MIB
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
    cli("verify", f"{url}/second")
    Path("large").unlink()
    server.remove(url)


@pytest.mark.slow
def test_an_object_over_5_gib_is_repaired(server, url, cli):
    size_bytes = 5 * 1024 * MIB + 3 * MIB
    write_large(size_bytes)
    save_large(cli, url, "--parity=0.5%")  # more parity would limit a shard to less than 5 GiB
    objects = server.client.list_objects_v2(Bucket=server.bucket, Prefix=url.rpartition("/")[2])
    largest = max(objects["Contents"], key=lambda each: each["Size"])
    assert largest["Size"] >= size_bytes
    server.client.download_file(server.bucket, largest["Key"], "large")
    with open("large", "r+b") as file:
        file.seek(size_bytes - MIB)
        file.write(b"damage")
    server.client.upload_file("large", server.bucket, largest["Key"])
    Path("large").unlink()
    cli("verify", url, exit_code=1)
    cli("repair", url)
    cli("verify", url)
    assert len(server.names(url)) == len(objects["Contents"]) and server.uploads(url) == []
    server.remove(url)
