"""Reader.stream(), and the reading ahead of a Reader that is asked for one name after another."""

import gc
import os
import threading

import numpy as np
import pytest
import safetensors.torch
import torch

import dscheckpoint

from ..support import (
    MIB,
    assert_same,
    damage,
    exit_code,
    measured,
    noise,
    run_script,
    started,
    wait_until,
)

WRITERS = {
    "ours": dscheckpoint.save,
    "w.safetensors": safetensors.torch.save_file,
    "w.pt": torch.save,
}


def weights(count=24):
    """Several batches' worth, with sizes that are whole pages, ragged, tiny and empty."""
    rows = [1024, 333, 1, 0]
    return {f"layer.{i}.w": torch.randn(rows[i % 4], 1024).bfloat16() for i in range(count)}


@pytest.fixture(params=WRITERS)
def saved(request):
    state = weights()
    WRITERS[request.param](state, request.param)
    return state, request.param


def test_a_stream_yields_every_tensor_in_order_as_the_callers_own(saved):
    state, path = saved
    reader = dscheckpoint.Reader(path)
    streamed = list(reader.stream())
    assert [name for name, _ in streamed] == list(reader.tensors)
    assert_same({name: dict(streamed)[name] for name in state}, state)


def test_a_stream_takes_only_slices_and_framework(saved):
    state, path = saved
    slices = {"layer.0.w": np.s_[100:700], "layer.1.w": np.s_[:, 5:9]}
    streamed = dict(dscheckpoint.Reader(path).stream(["layer.[01]", "*.4.w"], slices))
    expected = {name: state[name][part].contiguous() for name, part in slices.items()}
    assert_same(dict(sorted(streamed.items())), expected | {"layer.4.w": state["layer.4.w"]})
    ((_, array),) = dscheckpoint.Reader(path).stream("layer.2.w", framework="numpy")
    assert isinstance(array, np.ndarray)
    assert array.tobytes() == state["layer.2.w"].view(torch.uint8).numpy().tobytes()


def test_a_stream_names_nested_and_tied_tensors_and_gives_each_its_own_rows():
    tied = torch.randn(5, 7).t()
    dscheckpoint.save({"model": {"in": tied, "out": tied}, "step": 3}, "ckpt")
    expected = {"model.in": tied.contiguous(), "model.out": tied.contiguous()}
    streamed = dict(dscheckpoint.Reader("ckpt").stream())
    assert_same(streamed, expected)
    assert streamed["model.in"].data_ptr() != streamed["model.out"].data_ptr()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"only": "nothing"}, "matches nothing"),
        ({"only": "a", "slices": {"b": np.s_[:1]}}, "names 'b', which is not loaded"),
        ({"slices": {"a": np.s_[::2]}}, "a step of 1"),
        ({"framework": "tf"}, "framework is 'tf'"),
    ],
)
def test_a_stream_refuses_a_wrong_argument_before_it_is_iterated(arguments, cause):
    dscheckpoint.save({"a": torch.ones(4), "b": torch.ones(4)}, "ckpt")
    with pytest.raises(dscheckpoint.UsageError, match=cause):
        dscheckpoint.Reader("ckpt").stream(**arguments)


def noisy(count=40):
    state = {f"t{i:02}": noise(MIB, i) for i in range(count)}
    dscheckpoint.save(state, "ckpt")
    return state


def test_a_stream_stops_at_damage_and_has_yielded_no_wrong_byte():
    state, seen = noisy(), {}
    damage("ckpt", state["t30"])
    with pytest.raises(dscheckpoint.DamagedError, match="t30"):
        for name, array in dscheckpoint.Reader("ckpt").stream(framework="numpy"):
            seen[name] = array
    assert seen and "t30" not in seen
    assert_same(seen, {name: state[name] for name in seen})


def test_a_stream_holds_a_bounded_part_of_the_checkpoint():
    (growth,) = measured(
        """
        one = np.arange(1 << 20, dtype=np.int64)
        dscheckpoint.save({str(i): one + i for i in range(100)}, "ckpt")
        open("/proc/self/clear_refs", "w").write("5")
        before = memory("VmRSS")
        for name, array in dscheckpoint.Reader("ckpt").stream(framework="numpy"):
            assert array[0] == int(name)
        print(memory("VmHWM") - before)
        """
    )
    assert growth < 256 * MIB


def thread_count():
    return len(os.listdir("/proc/self/task"))


def test_a_dropped_stream_or_reader_leaves_no_thread():
    state, before = noisy(), thread_count()
    stream = dscheckpoint.Reader("ckpt").stream()
    next(stream)
    reader = dscheckpoint.Reader("ckpt")
    for name in list(state)[:8]:
        reader.load(only=name)
    del stream, reader
    gc.collect()
    wait_until(lambda: thread_count() <= before)


def test_a_process_may_exit_in_the_middle_of_a_stream():
    noisy()
    result = run_script(
        """
        reader = dscheckpoint.Reader("ckpt")
        for name in list(reader.tensors)[:8]:
            reader.load(only=name)
        stream = reader.stream(framework="numpy")
        next(stream)
        """
    )
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("order", [list, sorted, lambda names: list(names)[::-1]])
def test_names_that_are_read_one_by_one_come_right_in_any_order(saved, order):
    state, path = saved
    reader = dscheckpoint.Reader(path)
    for name in order(reader.tensors):
        assert_same(reader.load(only=name), {name: state[name]})
    for name in order(reader.tensors):
        target = torch.empty(state[name].shape[::-1], dtype=torch.bfloat16).t()
        reader.read({name: target})
        assert torch.equal(target, state[name])


def test_a_reader_reads_ahead_only_of_names_that_come_in_order():
    names = list(noisy())
    reader = dscheckpoint.Reader("ckpt")
    for name in names[:20:2]:
        reader.load(only=name)
    assert reader.statistics.bytes_read < 10.1 * MIB
    for name in names[20:25]:
        reader.load(only=name)
    wait_until(lambda: reader.statistics.bytes_read > 20 * MIB)
    for name in names[25:]:
        reader.load(only=name)
    assert reader.statistics.bytes_read < 30.1 * MIB  # nothing has been read twice


def test_damage_ahead_fails_only_the_read_of_the_damaged_tensor():
    state = noisy()
    damage("ckpt", state["t09"])
    reader = dscheckpoint.Reader("ckpt")
    for name, array in state.items():
        if name == "t09":
            with pytest.raises(dscheckpoint.DamagedError, match="t09"):
                reader.load(only=name)
        else:
            assert_same(reader.load(only=name), {name: array})


def test_threads_share_a_reader_that_reads_ahead():
    state, found = noisy(), [{}, {}, {}]
    reader = dscheckpoint.Reader("ckpt")

    def read_all(into):
        for name in state:
            into.update(reader.load(only=name))

    threads = [threading.Thread(target=read_all, args=(each,)) for each in found]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_same(found, 3 * [state])


@pytest.mark.parametrize("read_count", [1, 6])
def test_a_forked_child_goes_on_with_its_parents_reader(saved, read_count):
    state, path = saved
    reader = dscheckpoint.Reader(path)
    names = list(reader.tensors)

    def read(some):
        for name in some:
            assert_same(reader.load(only=name), {name: state[name]})

    read(names[:read_count])
    assert exit_code(started(read, names[read_count:])) == 0
    read(names[read_count:])


def test_a_forked_child_is_refused_its_parents_stream():
    noisy()
    stream = dscheckpoint.Reader("ckpt").stream()
    next(stream)

    def go_on():
        with pytest.raises(dscheckpoint.UsageError, match="after a fork"):
            list(stream)

    assert exit_code(started(go_on)) == 0
    assert len(list(stream)) == 39
