"""Errors, options, verify, Ctrl-C and the GIL."""

import errno
import io
import os
import pickle
import resource
import signal
import threading
from pathlib import Path

import numpy as np
import pytest

import dscheckpoint
from dscheckpoint import IoOptions

from ..support import CRAWL, MIB, assert_same, damage, has_shard, names_in, noise, wait_until


def test_a_checkpoint_is_replaced_only_on_request_even_by_what_was_loaded_from_it():
    dscheckpoint.save([noise(MIB)], Path("é/ckpt"), metadata={"note": "é"})
    loaded = dscheckpoint.load("é/ckpt")
    with pytest.raises(dscheckpoint.ExistsError):
        dscheckpoint.save(0, "é/ckpt")
    assert dscheckpoint.metadata("é/ckpt") == {"note": "é"}
    dscheckpoint.save([*loaded, 1], "é/ckpt", overwrite=True, verify=True)
    assert_same(dscheckpoint.load("é/ckpt"), [noise(MIB), 1])
    assert_same(loaded, [noise(MIB)])


def test_damage_is_raised_by_load_and_reported_by_verify_with_its_place():
    dscheckpoint.save({"w": noise(8192)}, "ckpt")
    assert dscheckpoint.verify("ckpt").ok
    shard = damage("ckpt", noise(8192))
    with pytest.raises(dscheckpoint.DamagedError) as caught:
        dscheckpoint.load("ckpt")
    report = dscheckpoint.verify("ckpt")
    assert not report and not report.ok
    for fault in (caught.value, *report.faults):
        assert (Path(fault.path).name, fault.offset, fault.tensors) == (shard.name, 4096, ("w",))


def test_a_missing_path_and_an_empty_folder_are_different_errors():
    with pytest.raises(OSError) as caught:
        dscheckpoint.load("ckpt")
    assert isinstance(caught.value, dscheckpoint.StorageError)
    assert caught.value.errno == errno.ENOENT
    os.mkdir("ckpt")
    with pytest.raises(dscheckpoint.IncompleteError):
        dscheckpoint.load("ckpt")


def test_an_error_keeps_its_fields_when_it_is_sent_to_another_process():
    with pytest.raises(dscheckpoint.Error) as caught:
        dscheckpoint.load("absent")
    sent = pickle.loads(pickle.dumps(caught.value))
    assert (type(sent), sent.errno) == (dscheckpoint.NotFoundError, errno.ENOENT)
    assert (str(sent), sent.faults) == (str(caught.value), caught.value.faults)


def test_a_failed_write_says_where_and_keeps_the_previous_checkpoint():
    dscheckpoint.save("old", "ckpt")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2 * MIB, limits[1]))
    try:
        with pytest.raises(dscheckpoint.StorageError) as caught:
            dscheckpoint.save(noise(4 * MIB), "ckpt", overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert caught.value.path.endswith(".shard")
    assert dscheckpoint.load("ckpt") == "old"


@pytest.mark.parametrize("save", [dscheckpoint.save, dscheckpoint.save_async])
@pytest.mark.parametrize(
    "arguments",
    [
        {"path": io.BytesIO()},
        {"compress": "gzip"},
        {"metadata": {"step": 1}},
        {"metadata": {"name": "\udc80"}},
        {"shard_size": "much"},
        {"shard_size": -1},
        {"io": IoOptions(backend="tape")},
        {"io": IoOptions(block_size=1000)},
        {"io": IoOptions(threads=1.5)},
    ],
)
def test_a_wrong_option_is_refused_before_anything_is_written(save, arguments):
    with pytest.raises(dscheckpoint.UsageError):
        save(noise(8), **{"path": "ckpt"} | arguments)
    assert names_in(".") == []


def test_options_reach_the_library():
    state = np.ones(MIB, np.float32)
    options = IoOptions(backend="threads", direct_io=False)
    plain = dscheckpoint.save(state, "plain", compress="none", shard_size="2M", io=options)
    assert (plain.statistics.backend, plain.statistics.direct_io) == ("threads", False)
    assert plain.shard_count == len(list(Path("plain").glob("*.shard"))) > 1
    assert dscheckpoint.save(state, "zstd", compress="zstd").stored_bytes < MIB < plain.stored_bytes


def shard_is_open():
    try:
        links = [os.readlink(path) for path in Path("/proc/self/fd").iterdir() if path.exists()]
    except FileNotFoundError:
        return False
    return any(link.endswith(".shard") for link in links)


@pytest.mark.parametrize("call", ["save", "load", "verify"])
def test_other_threads_run_during_io_and_ctrl_c_ends_it(call):
    state = noise(48 * MIB)
    if call == "save":
        dscheckpoint.save("old", "ckpt")
        assert not has_shard("ckpt")
    else:
        dscheckpoint.save(state, "ckpt", io=IoOptions(block_size="4K"))
    target = np.zeros_like(state)
    calls = {
        "save": lambda: dscheckpoint.save(state, "ckpt", overwrite=True, io=CRAWL),
        "load": lambda: dscheckpoint.load("ckpt", into=target, io=CRAWL),
        "verify": lambda: dscheckpoint.verify("ckpt", io=CRAWL),
    }

    def interrupt():
        wait_until(lambda: target[:64].any() if call == "load" else shard_is_open())
        signal.raise_signal(signal.SIGINT)

    thread = threading.Thread(target=interrupt, daemon=True)
    thread.start()
    with pytest.raises(KeyboardInterrupt):
        calls[call]()
    thread.join()
    assert not target[-64:].any()
    assert not shard_is_open()
    if call == "save":
        assert dscheckpoint.load("ckpt") == "old"
        assert names_in("ckpt") == ["manifest.json"]
