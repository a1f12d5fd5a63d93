"""Saves to a bucket and loads from it, against other S3 clients. It needs isolated.sh."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import dscheckpoint

from . import data
from .measure import show, show_rates, take_turns, timed
from .peers import same
from .suites import OURS, versus

OURS_OF_FILE = "ours, of safetensors"
LINK_PORT, LINK_RATE, LINK_DELAY = 1999, "800mbit", 0.03


def through_dcp(state, writer, reader):
    targets = {name: torch.zeros_like(tensor) for name, tensor in state.items()}

    def load():
        dcp.load(targets, storage_reader=reader(), no_dist=True)
        return targets

    return lambda: dcp.save(state, storage_writer=writer(), no_dist=True), load


def clients(state, bucket, endpoint):
    """The save and the load of each. One without a save reads what obstore has written."""
    import obstore.store
    from s3torchconnector import S3ClientConfig
    from s3torchconnector.dcp import S3StorageReader, S3StorageWriter
    from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

    url = f"s3://{bucket}/bench"
    crt = {"s3client_config": S3ClientConfig(force_path_style=True)}
    options = {"endpoint_url": endpoint, "skip_instance_cache": True}
    store = obstore.store.S3Store(bucket, endpoint=endpoint, client_options={"allow_http": True})
    key = "bench/model.safetensors"

    def load_with_obstore():
        """A range for each tensor, and no copy."""
        start = 8 + int.from_bytes(store.get_range(key, start=0, end=8), "little")
        header = json.loads(bytes(store.get_range(key, start=8, end=start)))
        starts, ends = (
            [start + each["data_offsets"][end] for each in header.values()] for end in (0, 1)
        )
        parts = store.get_ranges(key, starts=starts, ends=ends, coalesce=0)
        return {
            name: torch.frombuffer(part, dtype=state[name].dtype).view(header[name]["shape"])
            for name, part in zip(header, parts, strict=True)
        }

    def load_with_runai():
        from runai_model_streamer import SafetensorsStreamer

        with SafetensorsStreamer() as streamer:
            streamer.stream_file(f"s3://{bucket}/{key}")
            return dict(streamer.get_tensors())

    return {
        "obstore": (lambda: store.put(key, safetensors.torch.save(state)), load_with_obstore),
        OURS: (
            lambda: dscheckpoint.save(state, f"{url}/ours", overwrite=True),
            lambda: dscheckpoint.load(f"{url}/ours"),
        ),
        "s3torchconnector": through_dcp(
            state,
            lambda: S3StorageWriter("us-east-1", f"{url}/crt", overwrite=True, **crt),
            lambda: S3StorageReader("us-east-1", f"{url}/crt", **crt),
        ),
        "DCP over fsspec": through_dcp(
            state,
            lambda: FsspecWriter(f"{url}/fsspec", sync_files=False, **options),
            lambda: FsspecReader(f"{url}/fsspec", **options),
        ),
        "Run:ai streamer": (None, load_with_runai),
        OURS_OF_FILE: (None, lambda: dscheckpoint.load(f"s3://{bucket}/{key}")),
    }


def compare(title, state, server, endpoint, rounds, at_least):
    os.environ.update(server.variables(), AWS_ENDPOINT_URL=endpoint, AWS_REGION="us-east-1")
    os.environ["RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING"] = "0"
    size = data.size_of(state)

    def contender(save, load):
        def contend():
            times = {"save": timed(save, size)[0]} if save else {}
            times["load"], loaded = timed(load, 2 * size)
            if not same(state, loaded):
                raise RuntimeError("the state did not come back as it was saved")
            return times

        return contend

    found = clients(state, server.bucket, endpoint)
    found["obstore"][0]()  # the turns are shuffled, so a reader of its file may come first
    times = take_turns({name: contender(*each) for name, each in found.items()}, rounds)
    show_rates(title, times, size)
    for measure in ("save", "load"):
        peers = [
            name for name, kind in times if kind == measure and name not in (OURS, OURS_OF_FILE)
        ]
        for peer in peers:
            versus(times, measure, peer)
        rounds_of_peers = zip(*(times[peer, measure] for peer in peers), strict=True)
        shares = [
            min(each) / own for each, own in zip(rounds_of_peers, times[OURS, measure], strict=True)
        ]
        show(f"{measure}: {OURS} / the fastest in each round", shares, at_least=at_least)
    versus(times, "load", "Run:ai streamer", 1, OURS_OF_FILE)


@contextlib.contextmanager
def distant(server):
    """Only what goes between the clients and the relay is shaped."""

    def control(command):
        subprocess.run(["tc", *command.split()], check=True)

    control("qdisc add dev lo root handle 1: htb")
    relay = [
        sys.executable,
        Path(__file__).with_name("link.py"),
        LINK_PORT,
        server.port,
        LINK_DELAY,
    ]
    with subprocess.Popen(list(map(str, relay))) as process:
        try:
            for number, end in enumerate(("dport", "sport"), 1):
                shape = f"htb rate {LINK_RATE} burst 1m cburst 1m quantum 65536"
                control(f"class add dev lo parent 1: classid 1:{number} {shape}")
                match = f"match ip {end} {LINK_PORT} 0xffff"
                control(f"filter add dev lo parent 1: protocol ip u32 {match} flowid 1:{number}")
            yield f"http://127.0.0.1:{LINK_PORT}"
        finally:
            process.kill()
            control("qdisc del dev lo root")


def resume_of_many_shards(server, rounds):
    """A resume of one small tensor takes as long as a whole one does before its data flows."""
    state = {str(number): torch.full((1024,), float(number)) for number in range(4096)}
    url = f"s3://{server.bucket}/many"
    os.environ["AWS_ENDPOINT_URL"] = server.endpoint
    with dscheckpoint.Manager(url, shard_size=4096) as manager:
        shard_count = manager.save(1, state).shard_count

    def resume():
        seconds, (_, found) = timed(lambda: dscheckpoint.Manager(url).restore_latest(only="7"))
        if not torch.equal(found["7"], state["7"]):
            raise RuntimeError("the state did not come back as it was saved")
        return seconds

    with distant(server) as endpoint:
        os.environ["AWS_ENDPOINT_URL"] = endpoint
        seconds = [resume() for _ in range(rounds)]
    show(f"seconds to resume one tensor of {shard_count:,} shards", seconds, at_most=5)


def buckets(folder, rounds):
    from buckets.servers import Server

    state = {name: each.clone() for name, each in data.published(data.WEIGHT_MODELS[0]).items()}
    server = Server("minio", folder)
    try:
        compare("bf16 weights, to MinIO on loopback", state, server, server.endpoint, rounds, 1)
        with distant(server) as endpoint:
            compare(
                "The same at 100 MB/s, with 30 ms a request", state, server, endpoint, rounds, 1.3
            )
        resume_of_many_shards(server, rounds)
    finally:
        server.kill()


SUITES = {"buckets": buckets}
