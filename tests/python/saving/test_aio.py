"""The handle that stands in for DeepSpeed's aio_handle."""

import errno
import gc
import importlib.util
import inspect
import os
import re
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import dscheckpoint
from dscheckpoint import aio

from ..support import MIB, exit_code, noise, run_script, started

BLOCK = 8192
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux")


@pytest.fixture
def handle():
    return aio.aio_handle(BLOCK, 4, False, True, 2)


def test_it_has_every_function_and_argument_in_deepspeeds_binding():
    package = Path(importlib.util.find_spec("deepspeed").origin).parent
    source = (package / "ops/csrc/aio/py_lib/py_ds_aio.cpp").read_text()
    spelt = {"async": "async_", "example_tenosr": "example_tensor"}
    # What comes before these is no I/O, but helpers for DeepSpeed's own zip writer.
    definitions = re.split(r"\.def\(\s*", source[source.index('m.def("aio_read"') :])[1:]
    assert len(definitions) > 18
    for definition in definitions:
        name = definition.split('"')[1] if definition[0] == '"' else "__init__"
        function = getattr(aio if name in aio.__all__ else aio.aio_handle, name)
        ours = inspect.signature(function).parameters
        theirs = [spelt.get(each, each) for each in re.findall(r'"(\w+)"_a', definition)]
        if "fd" in theirs:
            assert set(theirs) <= set(ours)
        else:
            assert list(ours)[1 : len(theirs) + 1] == theirs, name


def test_the_getters_give_the_settings_and_deepspeeds_defaults():
    def settings(handle):
        names = "block_size queue_depth single_submit overlap_events intra_op_parallelism alignment"
        return [getattr(handle, f"get_{name}")() for name in names.split()]

    assert settings(aio.aio_handle()) == [MIB, 128, False, False, 1, 512]
    assert settings(aio.aio_handle(1024, 2, True, True, 3)) == [1024, 2, True, True, 3, 1536]
    for wrong in ({"block_size": 0}, {"queue_depth": -1}, {"intra_op_parallelism": 1.5}):
        with pytest.raises(dscheckpoint.UsageError, match=next(iter(wrong))):
            aio.aio_handle(**wrong)


@pytest.mark.parametrize("settings", [(BLOCK, 4, False, True, 3), (1024, 2, True, False, 1)])
def test_any_size_moves_exactly_from_any_address_to_any_offset(settings):
    handle = aio.aio_handle(*settings, durable=False)
    for size in (0, 1, 511, 4097, BLOCK - 1, BLOCK, BLOCK + 1, 9 * BLOCK + 3):
        for offset in (0, 1, 4096):
            name = f"{size}-at-{offset}"
            data = torch.from_numpy(noise(size + 3, size))[3:]
            assert handle.sync_pwrite(data, name, offset) == 1
            assert Path(name).read_bytes() == (
                bytes(offset) + data.numpy().tobytes() if size else b""
            )
            back = torch.zeros(size + 2, dtype=torch.uint8)
            assert handle.sync_pread(back[1:-1], name, offset) == 1
            assert torch.equal(back[1:-1], data) and back[0] == back[-1] == 0


def test_each_form_returns_what_deepspeeds_does(handle):
    data, back = noise(5000), [np.zeros(5000, np.uint8) for _ in range(5)]
    assert handle.write(data, "a", True) == 0
    assert aio.aio_write(data, "b", 1024, 2, False, False, True) == 0
    assert handle.async_pwrite(data, Path("c")) == 0
    assert handle.pwrite(data, "d", True, True) == 0
    assert handle.pwrite(data, "e", True, False) == 3
    assert handle.async_pread(back[0], "a") == 0
    assert handle.read(back[1], "b", True) == 0
    assert handle.pread(back[2], "c", True, True) == 0
    assert handle.wait() == 2
    assert handle.pread(back[3], "d", False, False) == 1
    assert aio.aio_read(back[4], "e", 1024, 2, False, False, True) == 0
    assert handle.wait() == 0
    assert all((each == data).all() for each in back)
    assert handle.statistics().bytes_written == 4 * 5000


def test_parts_that_share_pages_fill_one_file_from_several_threads_and_handles(handle):
    data, step = noise(150 * 1001), 1001
    Path("file").write_bytes(bytes(data.size) + b"tail")

    def write(handle, first):
        for start in range(first * step, data.size, 3 * step):
            handle.async_pwrite(data[start : start + step], "file", start)

    other = aio.aio_handle(durable=False)
    pairs = enumerate((handle, other, other))
    threads = [threading.Thread(target=write, args=(each, first)) for first, each in pairs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (handle.wait(), other.wait()) == (50, 100)
    assert Path("file").read_bytes() == data.tobytes() + b"tail"


def test_strided_tensors_arrays_and_bytes_move_by_value(handle):
    values = torch.randn(30, 50)
    expected = values.t().numpy().tobytes()
    for source in (values.t(), torch.nn.Parameter(values.t()), values.numpy().T, expected):
        handle.sync_pwrite(source, "file")
        assert Path("file").read_bytes() == expected
        os.remove("file")
    Path("file").write_bytes(expected)
    tensor, array, raw = torch.zeros(30, 50), np.zeros((30, 50), np.float32), bytearray(6000)
    for target in (tensor.t(), array.T, raw):
        handle.async_pread(target, "file")
    assert handle.wait() == 3
    assert torch.equal(tensor, values) and (array == values.numpy()).all() and raw == expected


def test_memcpy_copies_buffers_of_one_size():
    source, target = torch.randn(3, 5), torch.zeros(5, 3)
    assert aio.deepspeed_memcpy(target.t(), source) == 0
    assert torch.equal(target.t(), source)
    with pytest.raises(dscheckpoint.UsageError, match="60 bytes"):
        aio.deepspeed_memcpy(target, source[0])


def test_a_buffer_that_the_caller_drops_stays_alive_until_it_is_written(handle):
    handle.async_pwrite(torch.full((MIB,), 7, dtype=torch.int32), "file")
    torch.zeros(MIB, dtype=torch.int32)
    handle.wait()
    assert (np.fromfile("file", np.int32) == np.full(MIB, 7)).all()


@pytest.mark.filterwarnings("ignore:memory cannot be locked")
@pytest.mark.parametrize("example", [torch.empty(0, dtype=torch.bfloat16), np.empty(0, np.int16)])
def test_locked_tensors_are_aligned_shared_by_handles_and_outlive_their_free(handle, example):
    locked = aio.aio_handle().new_cpu_locked_tensor(10_001, example)
    assert (type(locked), locked.dtype, locked.shape) == (type(example), example.dtype, (10_001,))
    assert (locked.data_ptr() if torch.is_tensor(locked) else locked.ctypes.data) % 4096 == 0
    assert handle.is_pinned(locked) and handle.is_pinned(locked[5:9])
    assert not handle.is_pinned(example) and not handle.free_cpu_locked_tensor(example)
    assert handle.new_cpu_locked_tensor(0, example).shape == (0,)

    data = noise(20_002).tobytes()
    Path("in").write_bytes(data)
    handle.sync_pread(locked, "in")
    handle.sync_pwrite(locked[:9000], "out", 0)
    view = locked[9000:]
    assert handle.free_cpu_locked_tensor(locked) and not handle.free_cpu_locked_tensor(locked)
    del locked
    gc.collect(0)
    assert not handle.is_pinned(view)
    handle.sync_pwrite(view, "out", 18_000)
    assert Path("out").read_bytes() == data


@linux_only
def test_it_writes_to_an_open_descriptor_and_leaves_it_open(handle):
    with open("file", "wb") as file, open("file", "rb") as reader:
        os.rename("file", "moved")
        handle.async_pwrite(b"abc", file.fileno(), 2)
        handle.async_pwrite(b"de", fd=file.fileno())
        assert handle.wait() == 2
        assert os.fstat(file.fileno()).st_size == 5
        with pytest.raises(dscheckpoint.UsageError, match="not open for writing"):
            handle.async_pwrite(b"x", reader.fileno())
    with pytest.raises(dscheckpoint.UsageError, match="not open"):
        handle.async_pwrite(b"x", 1 << 20)
    assert Path("moved").read_bytes() == b"deabc"


def test_bad_arguments_and_missing_files_raise_at_once(handle):
    Path("file").write_bytes(bytes(64))
    for buffer in ([1], b"read-only", np.array([None]), torch.zeros(1).expand(4)):
        with pytest.raises(dscheckpoint.UsageError):
            handle.async_pread(buffer, "file")
    with pytest.raises(dscheckpoint.UsageError, match="file_offset"):
        handle.async_pwrite(b"x", "file", -1)
    for call, name in ((handle.async_pread, "absent"), (handle.async_pwrite, "absent/file")):
        with pytest.raises(dscheckpoint.StorageError, match=name):
            call(bytearray(1), name)
    assert handle.wait() == 0


def test_wait_raises_every_short_read_and_the_handle_goes_on(handle):
    Path("short").write_bytes(bytes(100))
    Path("whole").write_bytes(b"x" * 101)
    good = bytearray(101)
    handle.async_pread(bytearray(101), "short")
    handle.async_pread(good, "whole")
    handle.async_pread(bytearray(1), "whole", 101)
    with pytest.raises(dscheckpoint.Error, match="2 of 3 operations failed") as raised:
        handle.wait()
    assert [fault.path for fault in raised.value.faults] == ["short", "whole"]
    assert (raised.value.bytes_expected, raised.value.bytes_done) == (101, 100)
    assert good == b"x" * 101
    assert handle.sync_pread(good, "whole") == 1


def test_validation_names_the_first_byte_that_differs(handle):
    data = noise(3 * BLOCK)
    handle.pwrite(data, "file", True, True, 7)
    while Path("file").read_bytes()[7:] != data.tobytes():
        pass
    data[9000] ^= 1
    with pytest.raises(dscheckpoint.DamagedError) as raised:
        handle.wait()
    assert (raised.value.path, raised.value.offset) == ("file", 9007)


@linux_only
def test_a_full_disk_few_descriptors_and_no_locked_memory_hide_nothing():
    result = run_script("""
        import resource, sys
        from dscheckpoint import aio
        resource.setrlimit(resource.RLIMIT_NOFILE, (160, 160))
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (65536, 65536))
        handle = aio.aio_handle(durable=False)
        large = handle.new_cpu_locked_tensor(1 << 20, np.zeros(0, np.uint8))
        handle.async_pwrite(large, "large")
        for number in range(300):
            handle.async_pwrite(large[:10], str(number))
        try:
            handle.wait()
        except dscheckpoint.StorageError as error:
            print(error.path, error.errno, len(error.faults))
        assert not {"torch", "deepspeed", "lightning"} & set(sys.modules)
        handle.async_pwrite(large, "unseen")
    """)
    assert result.stdout == f"large {errno.EFBIG} 1\n", result.stderr
    assert result.returncode == 1
    assert re.search("nobody waited.*unseen", result.stderr)
    assert all(Path(str(number)).stat().st_size == 10 for number in range(300))


def test_a_forked_child_neither_uses_nor_waits_for_its_parents_handle():
    handles = [aio.aio_handle(4096, 1)]
    data = noise(4 * MIB)
    handles[0].async_pwrite(data, "parent")

    def child():
        with pytest.raises(dscheckpoint.UsageError, match="parent process"):
            handles[0].wait()
        handles.clear()
        gc.collect()
        aio.aio_handle().sync_pwrite(b"own", "child")

    assert exit_code(started(child)) == 0
    assert handles[0].wait() == 1
    assert (Path("parent").read_bytes(), Path("child").read_bytes()) == (data.tobytes(), b"own")
