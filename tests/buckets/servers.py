"""Real S3 servers on loopback. The network namespace is the stage's own, so any port is free."""

import os
import socket
import subprocess
import uuid
from pathlib import Path

import boto3
import botocore.config
import botocore.exceptions
import pytest

from python.support import wait_until

KEY_ID, SECRET = "GK" + 24 * "1", 32 * "5e"
GARAGE = """
metadata_dir = "{folder}/meta"
data_dir = "{folder}/data"
db_engine = "sqlite"
replication_factor = 1
rpc_bind_addr = "127.0.0.1:{rpc_port}"
rpc_public_addr = "127.0.0.1:{rpc_port}"
rpc_secret = "{secret}"
[s3_api]
s3_region = "us-east-1"
api_bind_addr = "127.0.0.1:{port}"
"""
CEPH_LIBRARIES = "lib/x86_64-linux-gnu"
CEPH = """
[global]
fsid = {cluster}
mon host = v2:127.0.0.1:{monitor_port}
public addr = 127.0.0.1
auth cluster required = none
auth service required = none
auth client required = none
ms mon client mode = crc
paxos propose interval = 0.01
run dir = {folder}
log file = {folder}/$name.log
mon cluster log file = {folder}/cluster.log
mon data = {folder}/monitor
mon data avail crit = 0
osd data = {folder}/osd
rgw data = {folder}
plugin dir = {libraries}/ceph
erasure code dir = {libraries}/ceph/erasure-code
osd class dir = {libraries}/rados-classes
osd objectstore = memstore
memstore device bytes = 16G
osd pool default size = 1
osd pool default pg num = 4
osd pool default pgp num = 4
osd crush chooseleaf type = 0
rgw thread pool size = 64
rgw frontends = beast endpoint=127.0.0.1:{port} tcp_nodelay=1
"""


def installed(name):
    """Returns the folder into which use_servers, in tests/scripts/setup.sh, has put `name`."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "dscheckpoint", name)
    if not folder.exists():
        pytest.skip(f"{name} is not installed: tests/run.sh buckets does that")
    return folder


def worker_number():
    return int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Server:
    _started = 0

    def __init__(self, kind, folder):
        assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en"))] == []
        Server._started += 1
        self.kind, self.folder = kind, folder
        self.port = 2000 + 200 * worker_number() + 10 * Server._started
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.client = self.client_of("s3")
        self._processes = []
        self.start()
        if kind == "ceph":
            user = f"user create --uid t --display-name t --access-key {KEY_ID} --secret {SECRET}"
            self._run(*self._ceph("radosgw-admin", *user.split()))
        if kind == "garage":
            node = self._garage("node", "id", "-q").partition("@")[0]
            self._garage("layout", "assign", "-z", "here", "-c", "1G", node)
            self._garage("layout", "apply", "--version", "1")
            self._garage("key", "import", "--yes", KEY_ID, SECRET)
            self._garage("key", "allow", "--create-bucket", KEY_ID)
        self.bucket = "checkpoints"
        wait_until(self._is_ready)

    def client_of(self, service):
        settings = botocore.config.Config(
            retries={"total_max_attempts": 1}, request_checksum_calculation="when_required"
        )
        session = boto3.Session(KEY_ID, SECRET, region_name="us-east-1")
        return session.client(service, endpoint_url=self.endpoint, config=settings)

    def _environment(self):
        return {
            "HOME": str(self.folder),
            "PATH": os.environ["PATH"],
            "MINIO_ROOT_USER": KEY_ID,
            "MINIO_ROOT_PASSWORD": SECRET,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_DOMAIN": "localhost",
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def _run(self, *command):
        settings = {"env": self._environment(), "timeout": 300}
        result = subprocess.run(command, capture_output=True, text=True, **settings)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def _spawn(self, command):
        with open(self.folder / "log", "ab") as log:
            process = subprocess.Popen(command, env=self._environment(), stdout=log, stderr=log)
        self._processes.append(process)

    def _garage(self, *arguments):
        return self._run("garage", "-c", self.folder / "garage.toml", *arguments)

    def _ceph(self, program, *arguments):
        """Returns the command that runs one of Ceph's unpacked programs."""
        root = installed("ceph") / "usr"
        return [
            "env",
            f"CEPH_CONF={self.folder}/ceph.conf",
            f"LD_LIBRARY_PATH={root}/lib:{root / CEPH_LIBRARIES}:{root / CEPH_LIBRARIES}/ceph",
            f"PYTHONPATH={root}/lib/python3/dist-packages",
            root / "bin" / program,
            *arguments,
        ]

    def _start_ceph_cluster(self):
        """One monitor, and one OSD that keeps its data in memory."""
        folder, cluster, monitor_port = self.folder, str(uuid.uuid4()), self.port + 1
        libraries = installed("ceph") / "usr" / CEPH_LIBRARIES
        places = {"folder": folder, "libraries": libraries, "port": self.port}
        (folder / "ceph.conf").write_text(
            CEPH.format(cluster=cluster, monitor_port=monitor_port, **places)
        )
        (folder / "osd").mkdir()
        monitor = ["--addv", "a", f"[v2:127.0.0.1:{monitor_port}]"]
        self._run(
            *self._ceph("monmaptool", "--create", *monitor, "--fsid", cluster, folder / "map")
        )
        self._run(*self._ceph("ceph-mon", "-i", "a", "--mkfs", "--monmap", folder / "map"))
        self._spawn(self._ceph("ceph-mon", "-i", "a", "-f"))
        self._run(*self._ceph("ceph", "osd", "create"))
        self._run(*self._ceph("ceph-osd", "-i", "0", "--mkfs"))
        self._spawn(self._ceph("ceph-osd", "-i", "0", "-f"))

    def _command(self):
        folder, port = self.folder, self.port
        if self.kind == "minio":
            return ["minio", "server", "--quiet", "--address", f"127.0.0.1:{port}", folder / "data"]
        if self.kind == "ceph":
            return self._ceph("radosgw", "-f")
        if self.kind == "garage":
            settings = GARAGE.format(folder=folder, port=port, rpc_port=port + 1, secret=SECRET)
            (folder / "garage.toml").write_text(settings)
            return ["garage", "-c", folder / "garage.toml", "server"]
        parts = enumerate(("s3", "master", "volume", "filer"))
        flags = "-ip=127.0.0.1 -s3 -s3.port.iceberg=0 -master.telemetry=false -volume.max=100"
        ports = [f"-{name}.port={port + index}" for index, name in parts]
        return ["weed", "server", f"-dir={folder}", "-master.raftHashicorp", *flags.split(), *ports]

    def start(self):
        if self.kind == "ceph":
            self._start_ceph_cluster()
        self._spawn(self._command())

        def has_failed():
            return any(each.poll() is not None for each in self._processes)

        wait_until(lambda: is_listening(self.port) or has_failed())
        assert not has_failed(), (self.folder / "log").read_text()[-3000:]

    def _is_ready(self):
        try:
            if not self.client.list_buckets()["Buckets"]:
                self.client.create_bucket(Bucket=self.bucket)
            self.put("ready", bytes(100_000))
            self.get("ready")  # SeaweedFS takes a while to find its first volume
        except (botocore.exceptions.ClientError, botocore.exceptions.BotoCoreError):
            return False
        return True

    def restart(self):
        self.start()
        wait_until(self._is_ready)

    def kill(self):
        while self._processes:
            process = self._processes.pop()
            process.kill()
            process.wait()

    def new_url(self):
        return f"s3://{self.bucket}/{uuid.uuid4().hex[:8]}"

    def variables(self):
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET,
        }

    def _at(self, url):
        return {"Bucket": self.bucket, "Key": url.removeprefix(f"s3://{self.bucket}/")}

    def put(self, url, content):
        self.client.put_object(**self._at(url), Body=content)

    def get(self, url):
        return self.client.get_object(**self._at(url))["Body"].read()

    def names(self, url):
        """Of all objects below it, but for the mark of a run's writer."""
        prefix = self._at(url)["Key"] + "/"
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket=self.bucket, Prefix=prefix
        )
        names = (each["Key"][len(prefix) :] for each in pages.search("Contents") if each)
        return sorted(name for name in names if not name.startswith(".dscheckpoint-writer-"))

    def remove(self, url):
        """Removes all objects below it."""
        for name in self.names(url):
            self.client.delete_object(**self._at(f"{url}/{name}"))

    def uploads(self, url):
        """The open ones of one key."""
        found = self.client.list_multipart_uploads(Bucket=self.bucket, Prefix=self._at(url)["Key"])
        return found.get("Uploads", [])

    def flip(self, url):
        """A bit in the middle of the checkpoint's first shard."""
        shard = next(f"{url}/{name}" for name in self.names(url) if name.endswith(".shard"))
        content = bytearray(self.get(shard))
        content[len(content) // 2] ^= 1
        self.put(shard, bytes(content))
