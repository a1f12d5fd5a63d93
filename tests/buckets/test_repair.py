"""Repairs in a bucket, where nothing can be renamed or linked."""

import numpy as np

import dscheckpoint


def test_the_manifest_and_a_sealed_file_are_mended(server, url):
    content = bytes(range(256)) * 20
    dscheckpoint.save({"w": np.ones(9)}, url, sealed={"table.bin": content}, parity="10%")
    before = {name: server.get(f"{url}/{name}") for name in server.names(url)}
    for name in ("manifest.json", "table.bin"):
        server.put(f"{url}/{name}", before[name][:-2] + b"\0\0")
    assert dscheckpoint.verify(url).repairable
    assert dscheckpoint.repair(url).repaired == ("manifest.json", "table.bin")
    after = {name: server.get(f"{url}/{name}") for name in server.names(url)}
    (kept,) = set(after) - set(before)
    assert kept.endswith(".kept") and after.pop(kept) == content[:-2] + b"\0\0"
    assert after == before
