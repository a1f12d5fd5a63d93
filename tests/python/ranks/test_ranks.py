"""Saves by groups of processes that share nothing but a folder."""

import errno
import os
import re
import resource
import secrets
import shutil
import signal
import subprocess
import sys
import time
import warnings
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch

import dscheckpoint
from dscheckpoint import Group, PerRank, Sharded, StoredTensor

from ..launch import free_address, results_of, run_ranks
from ..support import (
    CRAWL,
    MIB,
    assert_same,
    damage,
    manifest,
    matches,
    measured,
    names_in,
    noise,
    run_script,
    steps_in,
    wait_until,
)

PATIENT = 60  # seconds; a test that ends sooner has not waited for the timeout


def in_group(work, size, timeout=PATIENT, launcher=results_of):
    job = secrets.token_hex(8)

    def serve(rank):
        return work(Group(rank=rank, size=size, job=job, timeout=timeout))

    return launcher(serve, size, gloo=False, timeout=PATIENT / 2)


def rows_of(whole, group):
    step = -(-len(whole) // group.size)
    start = min(group.rank * step, len(whole))
    return Sharded(whole.shape, [((start,) + (0,) * (whole.ndim - 1), whole[start : start + step])])


def assert_clean(path):
    shards = [each["name"] for each in manifest(path)["shards"]]
    assert names_in(path) == sorted([*shards, "manifest.json"])


def test_five_rows_on_four_ranks_load_on_one_three_and_eight():
    whole = noise(5 * 8192).reshape(5, -1)
    results = in_group(lambda g: dscheckpoint.save({"w": rows_of(whole, g)}, "ckpt", group=g), 4)
    assert {(r.id, r.shard_count, r.content_bytes) for r in results} == {
        (manifest("ckpt")["id"], 3, whole.nbytes)
    }
    assert_clean("ckpt")
    for size in (1, 3, 8):
        found = np.zeros_like(whole)
        for rank in range(size):
            dscheckpoint.load(
                "ckpt", into={"w": rows_of(found, Group(rank=rank, size=size, job="j"))}
            )
        assert_same(found, whole)

    reader = dscheckpoint.Reader("ckpt")
    row = np.zeros((1, 8192), np.uint8)
    reader.read({"w": Sharded(whole.shape, [((4, 0), row)])})
    assert_same(row, whole[4:])
    assert reader.statistics.bytes_read < 2 * 8192 + 4096  # one block, a table and the manifest


def test_replicated_tensors_are_written_once_and_every_rank_takes_a_share():
    tied = torch.from_numpy(noise(16 * MIB)).view(1, 1024, -1)
    state = {"a": tied, "b": tied, "t": tied[0, :, :5000].T, "scalar": torch.tensor(2.0)}
    state |= {"empty": np.zeros((0, 3)), "blob": noise(20000).tobytes(), "set": set("abcdef")}
    state |= {"keys": {1: "int", "1": "str"}, "union": {"union": {}}, "ordered": OrderedDict(z=1)}
    results = in_group(lambda g: dscheckpoint.save(state, "ckpt", compress="none", group=g), 4)
    written = [result.statistics.bytes_written for result in results]
    assert sum(written) < 1.01 * results[0].content_bytes < 22 * MIB
    assert min(written) >= 4 * MIB
    loaded = dscheckpoint.load("ckpt")
    assert_same(loaded, state)
    assert loaded["a"] is loaded["b"]


def test_what_differs_between_ranks_is_refused_on_all_of_them():
    whole = noise(4096).reshape(4, -1)

    def work(group):
        odd = group.rank == 2
        last_bit = noise(5 * MIB)
        last_bit[-1] ^= odd
        cases = {
            "'w'.* differ between rank 0 and rank 2": {"w": last_bit},
            "at 'a.step': rank 0 has '5', and rank 2 has '6'": {"a": {"step": 5 + odd}},
            "differs between the ranks at 'x'": {"x": (1,) if odd else {"k": 1}},
            r"U8 \[3\] on rank 0, and U8 \[4\] on rank 2": {"w": noise(3 + odd)},
            "only 1 of 3 ranks hold it, rank 2": {"w": whole} if odd else {},
            "overlap": {"w": Sharded(whole.shape, [((0, 0), whole)])},
            "cover 3072 of 4096": {"w": Sharded(whole.shape, [((group.rank, 0), whole[:1])])},
            "cover 0 of 1": {"w": Sharded((), [], dtype=torch.float32)},
            "on some ranks only": {"a": whole, "b": whole.copy() if odd else whole},
            "it is a builtins.object": {"x": object() if odd else 1},
        }
        for save in (dscheckpoint.save, lambda *a, **k: dscheckpoint.save_async(*a, **k).wait()):
            for words, state in cases.items():
                with pytest.raises(dscheckpoint.UsageError, match=words):
                    save(state, "ckpt", overwrite=True, group=group)
        with pytest.raises(dscheckpoint.UsageError, match="metadata 'k' differs"):
            dscheckpoint.save({}, "ckpt", True, metadata={"k": str(odd)}, group=group)
        with pytest.raises(dscheckpoint.ExistsError):
            dscheckpoint.save({}, "ckpt", group=group)

    dscheckpoint.save({"old": whole}, "ckpt")
    in_group(work, 3)
    assert_same(dscheckpoint.load("ckpt"), {"old": whole})
    assert_clean("ckpt")


def test_each_rank_gets_its_own_values_back_and_another_size_gets_all():
    def own(rank):
        return {"seed": rank, "state": torch.full((rank + 1,), rank)}

    def work(group):
        state = {"rng": PerRank(own(group.rank)), "step": 4}
        state["tie"] = torch.ones(2)
        state["own tie"] = PerRank(state["tie"])
        if group.rank == 1:
            state["rare"] = PerRank("one")
        dscheckpoint.save(state, "ckpt", group=group)
        target = {"state": torch.full((group.rank + 1,), -1)}
        loaded = dscheckpoint.load("ckpt", into={"rng": PerRank(target)}, group=group)
        assert loaded["rng"].value["state"] is target["state"]
        assert_same(loaded["rng"].by_rank, {group.rank: own(group.rank)})
        assert loaded["rare"].has_value == (group.rank == 1)

    in_group(work, 3)
    assert_same(dscheckpoint.load("ckpt")["rng"].by_rank, {rank: own(rank) for rank in range(3)})
    assert dscheckpoint.load("ckpt", only="rng.seed")["rng"].by_rank[2] == {"seed": 2}
    other = dscheckpoint.load("ckpt", group=Group(rank=0, size=2, job="j"))["rng"]
    assert (other.has_value, list(other.by_rank), other.size) == (False, [0, 1, 2], 3)
    with pytest.raises(dscheckpoint.UsageError, match="a group of 3 saved it"):
        dscheckpoint.save(other, "again")
    with pytest.raises(dscheckpoint.UsageError, match="wrap its target in a PerRank"):
        dscheckpoint.load("ckpt", into={"rng": own(0)})
    with pytest.raises(dscheckpoint.UsageError, match="not saved as one"):
        dscheckpoint.load("ckpt", into={"step": PerRank(0)})


def test_a_reader_outlines_a_state_and_reads_boxes_of_it():
    weight = torch.arange(12.0).view(3, 4)
    state = {"w": weight, "a": [np.ones(2, np.int16)], "blob": noise(20000).tobytes(), "n": 3}
    result = dscheckpoint.save(state, "ckpt", metadata={"k": "v"})
    reader = dscheckpoint.Reader("ckpt")
    assert (reader.id, reader.metadata) == (result.id, {"k": "v"})
    stored = StoredTensor("w", "F32", (3, 4))
    assert reader.outline() == state | {"w": stored, "a": [StoredTensor("a.0", "I16", (2,), True)]}
    assert reader.tensors["w"].torch_dtype is torch.float32
    found = torch.zeros(2, 3).T
    reader.read({"w": Sharded((3, 4), [((0, 1), found)])})
    assert torch.equal(found, weight[:, 1:3])
    for words, targets in {
        "holds no tensor 'x'": {"x": found},
        "is a list": {"w": [0]},
        r"cannot load 'w'.*target is F32 \[3, 5\]": {"w": Sharded((3, 5), [((0, 1), found)])},
    }.items():
        with pytest.raises(dscheckpoint.UsageError, match=words):
            reader.read(targets)


@pytest.mark.parametrize(
    ("words", "make"),
    [
        ("no rank 2 in a group of 2", lambda: Group(rank=2, size=2, job="j")),
        ("all of rank, size and job", lambda: Group(rank=0, size=2)),
        ("needs a name", lambda: Group(rank=0, size=2, job="")),
        ("timeout is nan", lambda: Group(rank=0, size=2, job="j", timeout=float("nan"))),
        ("init_process_group", Group),
        ("group is a str", lambda: dscheckpoint.save({}, "ckpt", group="world")),
        ("not inside", lambda: Sharded((4,), [((2,), noise(3))])),
        ("from 0", lambda: Sharded((4,), [((-1,), noise(3))])),
        ("must be a tensor", lambda: Sharded((4,), [((0,), [1])])),
        ("has the dtype", lambda: Sharded((4,), [((0,), noise(3)), ((3,), torch.ones(1))])),
        ("replica is", lambda: Sharded((4,), [], replica=(2, 2))),
        ("needs its dtype", lambda: dscheckpoint.save(Sharded((4,), []), "ckpt")),
        ("cover 3 of 4", lambda: dscheckpoint.save(Sharded((4,), [((0,), noise(3))]), "ckpt")),
        ("inside another", lambda: dscheckpoint.save(PerRank(PerRank(1)), "ckpt")),
        ("must be a share", lambda: dscheckpoint.save({}, "ckpt", parity="some")),
    ],
)
def test_bad_arguments_are_refused(words, make):
    with pytest.raises(dscheckpoint.UsageError, match=words):
        make()
    assert names_in(".") == []


def test_a_rank_that_never_calls_is_named_by_the_timeout_and_nothing_is_left():
    def work(group):
        if group.rank != 2:
            with pytest.raises(dscheckpoint.IncompleteError, match="rank 2 did not come"):
                dscheckpoint.save({"w": rows_of(noise(MIB), group)}, "ckpt", group=group)

    in_group(work, 4, timeout=1)
    assert names_in(".") == []


def test_a_slow_rank_is_not_taken_for_dead():
    def work(group):
        weight = torch.nn.Parameter(torch.full((8,), float(group.rank)))
        overlap = torch.optim.SGD([weight])
        pending = dscheckpoint.save_async(PerRank(weight), "ckpt", group=group, overlap=overlap)
        time.sleep(2.5 * group.timeout * group.rank)  # its part waits for the fence
        pending.wait()

    torch.optim.SGD([torch.zeros(1)])  # its slow imports
    in_group(work, 2, timeout=0.8)
    assert dscheckpoint.load("ckpt").by_rank[1][0] == 1


def generation(number):
    return noise(3 * MIB, seed=number).reshape(3, -1)


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("sign", ["*.meeting/call", "*-0000{}.shard", "*.meeting/ranks/1.part"])
def test_a_killed_rank_fails_the_others_and_its_leftovers_never_count(victim, sign):
    def work(group):
        rows = rows_of(torch.from_numpy(generation(2)), group)
        overlap = torch.optim.SGD([rows.pieces[0][1]]) if group.rank == 2 else None
        pending = dscheckpoint.save_async(
            {"w": rows}, "ckpt", overwrite=True, group=group, overlap=overlap, io=CRAWL
        )
        if group.rank == 2:  # its fence holds the commit back until the victim is gone
            wait_until(Path("killed").exists)
        if group.rank == victim:
            wait_until(lambda: set(matches(f"ckpt/{sign.format(victim)}")) - old or pending.done())
            Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return pending.wait()

    torch.optim.SGD([torch.zeros(1)])  # its slow imports
    dscheckpoint.save({"w": generation(1)}, "ckpt")
    old = set(Path("ckpt").iterdir())
    outcomes = in_group(work, 3, timeout=0.8, launcher=run_ranks)
    assert outcomes.pop(victim).exit_code == -signal.SIGKILL
    for outcome in outcomes:
        assert outcome.value or isinstance(outcome.error, dscheckpoint.IncompleteError), outcome
        assert outcome.value or re.search(f"rank {victim} (stopped|did not)", str(outcome.error))
    # Only a rank whose part was durable can be done without.
    succeeded = any(outcome.value for outcome in outcomes)
    assert victim != 0 or not succeeded
    found = dscheckpoint.load("ckpt", framework="numpy")
    assert_same(found, {"w": generation(2 if succeeded else 1)})

    in_group(
        lambda g: dscheckpoint.save({"w": rows_of(generation(3), g)}, "ckpt", True, group=g), 3
    )
    assert_same(dscheckpoint.load("ckpt"), {"w": generation(3)})
    assert_clean("ckpt")


def test_a_rank_that_cannot_write_fails_all_at_once_and_the_next_save_works():
    def work(group):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        state = {"w": rows_of(generation(1), group)}
        for victim in range(group.size):
            for room in (0, 100_000):
                if group.rank == victim:
                    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
                with pytest.raises(dscheckpoint.StorageError) as raised:
                    dscheckpoint.save(state, "ckpt", group=group)
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
                assert raised.value.errno == errno.EFBIG or not room
                assert group.rank == victim or f"rank {victim}" in str(raised.value)
        dscheckpoint.save(state, "ckpt", group=group)

    in_group(work, 3)
    assert_same(dscheckpoint.load("ckpt"), {"w": generation(1)})
    assert_clean("ckpt")


def test_after_a_background_failure_the_ranks_fall_back_into_step():
    def work(group):
        failures = 0
        with dscheckpoint.Manager("run", group=group) as run:
            for step in range(1, 7):
                try:
                    bad = (step, group.rank) == (2, 1)
                    run.save_async(step, {"x": object() if bad else step})
                except dscheckpoint.UsageError:
                    failures += 1
        return failures

    assert in_group(work, 3) == [1, 1, 1]
    assert steps_in("run") == [1, 3, 4, 5, 6]


@pytest.mark.parametrize("uses_store", [False, True])
@pytest.mark.parametrize("leaver", [0, 2])
@pytest.mark.parametrize("call", ["save", "save_async", "restore_latest", "close"])
def test_a_rank_that_leaves_its_manager_by_an_exception_fails_the_others_at_once(
    call, leaver, uses_store
):
    def train(group):
        with dscheckpoint.Manager("run", group=group, mirror="mirror") as run:
            run.save_async(1, {"w": rows_of(generation(1), group)})
            if group.rank == leaver:
                raise ZeroDivisionError("in the loss")
            if call == "restore_latest":
                run.restore_latest()
            elif call != "close":
                getattr(run, call)(2, {"x": 2})

    def work(group):
        with pytest.raises((ZeroDivisionError, dscheckpoint.Error)) as raised:
            train(group)
        # The next Manager is not affected. A new run's calls are in step, whatever this one's are.
        with dscheckpoint.Manager("next", group=group) as run:
            time.sleep(0.4 * group.rank / 2)
            run.save(1, {"x": 1})
        return str(raised.value)

    if uses_store:
        messages = results_of(lambda _: work(Group(timeout=PATIENT)), 3, timeout=PATIENT / 2)
    else:
        messages = in_group(work, 3)
    assert messages.pop(leaver) == "in the loss"
    for message in messages:
        assert f"rank {leaver}: it has left the run: ZeroDivisionError('in the loss')" in message
    # A rank that hears of it first never enters the meeting, which then stays as after a kill.
    assert all(each.suffix == ".meeting" for each in Path("run").glob("step-00000002/*"))
    for place in ("run", "mirror"):
        step, state = dscheckpoint.Manager(place).restore_latest()
        assert step == 1
        assert_same(state, {"w": generation(1)})


def test_ranks_that_have_all_left_a_manager_by_an_exception_go_on_with_a_new_one():
    def work(group):
        with pytest.raises(KeyError), dscheckpoint.Manager("run", group=group) as run:
            run.save(1, {"x": 1})
            raise KeyError
        with dscheckpoint.Manager("run", group=group) as run:
            time.sleep(0.4 * group.rank)  # long enough for rank 0 to look for a farewell
            assert run.restore_latest() == (1, {"x": 1})
            run.save(2, {"x": 2})

    in_group(work, 2)
    assert steps_in("run") == [1, 2]
    assert not list(Path("run").glob("**/*.meeting"))


def test_an_uncaught_exception_fails_the_other_ranks_manager_at_once():
    script = (
        "import dscheckpoint as d\n"
        f"run = d.Manager('run', group=d.Group(rank=1, size=2, job='j', timeout={PATIENT}))\n"
        "1 / 0"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 1
    run = dscheckpoint.Manager("run", group=Group(rank=0, size=2, job="j", timeout=PATIENT))
    with pytest.raises(dscheckpoint.Error, match="on rank 1: it has left the run: ZeroDivision"):
        run.save(1, {"x": 1})


def test_an_exit_fails_the_other_ranks_manager_at_once_through_the_store():
    script = f"""
        import os, sys, torch.distributed as dist
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        rank = int(os.fork() == 0)
        dist.init_process_group("gloo", "{free_address()}", rank=rank, world_size=2)
        run = dscheckpoint.Manager("run", group=dscheckpoint.Group(timeout={PATIENT}))
        run.save_async(1, {{"x": 1}})
        if rank == 1:
            sys.exit(3)
        run.save(2, {{"x": 2}})
    """
    assert "on rank 1: it has left the run: its script has ended" in run_script(script).stderr
    assert steps_in("run") == [1]


def test_all_ranks_resume_from_the_same_step_though_only_one_meets_the_damage():
    frozen = noise(3 * MIB, seed=9)

    def save(group):
        settings = {"incremental": True, "verify": True, "shard_size": "1M"}
        with dscheckpoint.Manager("run", keep_last=2, group=group, **settings) as run:
            assert run.restore_latest() is None
            for step in (1, 2, 3):
                state = {"w": rows_of(generation(step), group), "frozen": rows_of(frozen, group)}
                result = run.save_async(step, state).wait() if step == 2 else run.save(step, state)
                assert (result.reused_bytes >= frozen.nbytes) == (step > 1)

    def resume(group):
        found = np.zeros_like(generation(0))
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            run = dscheckpoint.Manager("run", group=group)
            step, _ = run.restore_latest({"w": rows_of(found, group)}, only="w")
        with pytest.raises(dscheckpoint.UsageError, match="its target is"):
            misfit = np.zeros_like(found[:, : 9 if group.rank == 1 else None])
            run.restore_latest({"w": rows_of(misfit, group)}, "w")
        return step, found[group.rank], [str(each.message) for each in seen]

    in_group(save, 3)
    assert steps_in("run") == [2, 3]
    damage("run/step-00000003", generation(3)[2])
    results = in_group(resume, 3)
    for rank, (step, row, _) in enumerate(results):
        assert step == 2
        assert_same(row, generation(2)[rank])
    assert "passing over step 3" in results[0][2][0] and "on rank 2" in results[0][2][0]

    damage("run/step-00000002", generation(2)[1])
    for outcome in in_group(resume, 3, launcher=run_ranks):
        assert "every checkpoint of this run is damaged" in str(outcome.error)
    assert not list(Path("run").glob("**/*.meeting"))


def test_parity_mends_the_shard_of_any_rank():
    def work(group):
        dscheckpoint.save({"w": rows_of(generation(1), group)}, "ckpt", parity="2%", group=group)

    in_group(work, 3)
    shutil.copytree("ckpt", "copy")
    shard = damage("ckpt", generation(1)[2])
    assert dscheckpoint.verify("ckpt").repairable
    report = dscheckpoint.repair("ckpt")
    assert report and report.repaired == (shard.name,) and report.bytes_from_parity > 0
    shard.unlink()
    assert not dscheckpoint.verify("ckpt").repairable and not dscheckpoint.repair("ckpt")
    assert dscheckpoint.repair("ckpt", "copy").bytes_from_copies >= MIB
    assert_same(dscheckpoint.load("ckpt"), {"w": generation(1)})


@pytest.mark.slow
def test_the_command_line_verifies_and_exports_columns_in_bounded_memory(cli_binary):
    shape = (16384, 32768)
    row = noise(shape[1])

    def work(group):
        start, width = group.rank * shape[1] // 4, shape[1] // 4
        columns = np.broadcast_to(row[start : start + width], (shape[0], width))
        dscheckpoint.save({"w": Sharded(shape, [((0, start), columns)])}, "ckpt", group=group)

    in_group(work, 4)
    for command in (["verify", "ckpt"], ["load", "ckpt", "out.safetensors"]):
        (peak,) = measured(f"""
            import resource, subprocess
            subprocess.run({[str(cli_binary), *command]}, check=True, stdout=subprocess.DEVNULL)
            print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss << 10)
        """)
        assert peak < 160 * MIB
    exported = np.memmap("out.safetensors", np.uint8, "r")[-shape[0] * shape[1] :].reshape(shape)
    assert all((rows == row).all() for rows in np.split(exported, 64))
