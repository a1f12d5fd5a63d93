"""Sealed files in a bucket, beside edits, other people's objects and other savers."""

import importlib
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import dscheckpoint
from dscheckpoint import Manager, StorageError, UsageError
from python.adapters.test_trainer import run as run_trainer
from python.saving.test_nested_checkpoints import check_nested_checkpoints

from .support import generation, number_at
from .test_faults import outwait_lease, short_lease  # noqa: F401
from .test_sealed import assert_tidy, files_of, plain_files, save

pytestmark = pytest.mark.filterwarnings("ignore::dscheckpoint.CheckpointWarning")


def is_copy(seen):
    return "x-amz-copy-source" in seen.headers


def save_without_paths(proxy, work):
    """Leaves a committed checkpoint whose sealed files have only their own names."""
    proxy.expect(lambda seen: "denied" if is_copy(seen) else None)
    with pytest.raises(StorageError, match="lack their paths"):
        work()
    proxy.expect(lambda _: None)


@contextmanager
def paused(proxy, is_last, work):
    """Runs `work`, and holds its first request that `is_last` accepts until the block ends. The
    saver's marker is not renewed meanwhile."""
    reached, woken, markers = threading.Event(), threading.Event(), set()

    def decide(seen):
        if not reached.is_set():
            if seen.method == "PUT" and seen.target.endswith(".pending"):
                markers.add(seen.target)
            if is_last(seen):
                reached.set()
                woken.wait(120)
        elif seen.target in markers and seen.method == "PUT":
            woken.wait(120)

    proxy.expect(decide)
    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(work)
        try:
            assert reached.wait(120), outcome.exception()
            yield outcome
        finally:
            woken.set()


@pytest.mark.parametrize("as_mirror", [False, True], ids=["run", "mirror"])
def test_an_edit_stops_a_resume_until_it_is_accepted(server, url, proxy, cli, as_mirror):
    def launch():
        return Manager("run", mirror=url) if as_mirror else Manager(url)

    with launch() as run:
        for step in (1, 2):
            run.save(step, generation(step), sealed={"config.json": b'{"a": 1}'})
    shutil.rmtree("run", ignore_errors=True)
    step = f"{url}/step-00000002"
    server.put(f"{step}/config.json", b'{"a": 10}')
    with pytest.raises(UsageError, match=f"`dscheckpoint seal --force {step}`"):
        launch().restore_latest()

    def deny_blocks(seen):
        return (
            "denied" if "2/" in seen.target and not seen.headers["Range"].endswith("-0") else None
        )

    proxy.expect(lambda seen: deny_blocks(seen) if seen.target.endswith(".shard") else None)
    with pytest.raises(StorageError):
        launch().restore_latest()
    proxy.expect(lambda _: None)

    assert "give --force" in str(cli("seal", step, exit_code=2))
    assert cli("seal", "--force", step)["renewed"]
    assert not dscheckpoint.seal(step, force=True).renewed
    with launch() as run:
        assert run.restore_latest()[0] == number_at(step) == 2
        run.save(3, generation(3))
    assert dscheckpoint.verify(step) and server.get(f"{step}/config.json") == b'{"a": 10}'


def test_a_trainer_stops_at_an_edit_in_its_mirror(server, url, cli):
    train = importlib.import_module("python.trainer_jobs").train
    job = {"install": {"mirror": url}}
    run_trainer(train, 1, "run", 6, until=4, **job)
    shutil.rmtree("run")
    edited = f"{url}/checkpoint-4/trainer_state.json"
    server.put(edited, server.get(edited) + b"\n")
    with pytest.raises(Exception, match=f"UsageError: .*seal --force {url}/checkpoint-4"):
        run_trainer(train, 1, "run", 6, resume=True, **job)
    cli("seal", "--force", f"{url}/checkpoint-4")
    assert run_trainer(train, 1, "run", 6, resume=True, **job)[1] == 5


def test_a_strangers_object_of_the_same_size_outlasts_an_overwrite_and_a_deletion(
    server, url, proxy
):
    save_without_paths(proxy, lambda: save(f"{url}/one", 1))
    server.put(f"{url}/one/config.json", b"X")
    dscheckpoint.save({}, f"{url}/one", overwrite=True)
    assert plain_files(server, f"{url}/one") == {"config.json": b"X"}

    with Manager(f"{url}/run", keep_last=1) as run:
        save_without_paths(proxy, lambda: run.save(1, 1, sealed=files_of(1)))
    server.put(f"{url}/run/step-00000001/config.json", b"X")
    with Manager(f"{url}/run", keep_last=1) as run:
        run.restore_latest()
        run.save(2, 2)
    assert server.names(f"{url}/run/step-00000001") == ["config.json"]


@pytest.mark.usefixtures("short_lease")
@pytest.mark.parametrize("work", ["overwrite", "deletion"])
def test_a_saver_that_wakes_after_its_lease_takes_no_data_from_later_saves(
    server, url, proxy, cli, monkeypatch, work
):
    place = f"{url}/step-00000001"
    run = Manager(url, keep_last=1)
    run.save(1, generation(1), sealed=files_of(1))
    works = {
        "overwrite": lambda: save(place, 9, overwrite=True),
        "deletion": lambda: run.save(2, 2),
    }

    def deletes_config(seen):
        return seen.method == "DELETE" and seen.target.endswith("/config.json")

    with paused(proxy, deletes_config, works[work]):
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
        outwait_lease()
        for number in (2, 3):
            save(place, number, overwrite=True)
            cli("gc", url)
        assert plain_files(server, place) == files_of(3)
        assert not dscheckpoint.verify(place).statistics.warnings
    run.close()
    assert number_at(place) == 3 and dscheckpoint.verify(place)
    assert "not at its path" in str(cli("verify", place)["statistics"]["warnings"])
    assert dscheckpoint.repair(place)
    assert_tidy(server, place, 3)


def test_a_copy_that_loses_to_a_rival_gives_the_rivals_files_their_paths(
    server, url, proxy, cli, monkeypatch
):
    with Manager("run") as run:
        run.save(1, generation(1), sealed=files_of(1))
    rivals = []

    def commit_a_rival_first(seen):
        if seen.method == "PUT" and seen.target.endswith(".shard") and not rivals:
            rivals.append(seen)
            cli("copy", "run", url, exit_code=4)
            rivals.append(seen)
        return "denied" if is_copy(seen) and len(rivals) == 1 else None

    proxy.expect(commit_a_rival_first)
    assert cli("copy", "run", url)["present_count"] == 1
    assert_tidy(server, f"{url}/step-00000001", 1)


@pytest.mark.parametrize(
    ("method", "victim"),
    [("PUT", "manifest.json"), ("DELETE", "manifest.json"), ("DELETE", "config.json")],
)
def test_a_damaged_step_is_whole_in_one_place_if_setting_it_aside_fails(
    server, url, proxy, method, victim
):
    def contents(name):
        return {each: server.get(f"{url}/{name}/{each}") for each in server.names(f"{url}/{name}")}

    def save_again():
        with Manager(url) as run:
            run.restore_latest()
            run.save(2, generation(3), sealed=files_of(3))

    with Manager(url) as run:
        for step in (1, 2):
            run.save(step, generation(step), sealed=files_of(step))
    server.put(
        f"{url}/step-00000002/manifest.json", server.get(f"{url}/step-00000002/manifest.json")[:-9]
    )
    damaged = contents("step-00000002")
    proxy.expect(lambda seen: seen.method == method and seen.target.endswith(victim) and "denied")
    with pytest.raises(StorageError, match="403"):
        save_again()
    assert damaged in (contents("step-00000002"), contents("_superseded-1-step-00000002"))
    proxy.expect(lambda _: None)
    save_again()
    assert_tidy(server, f"{url}/step-00000002", 3)


def test_verify_names_the_command_that_gives_sealed_files_their_paths(server, url, proxy, cli):
    save_without_paths(proxy, lambda: save(url, 1))
    server.put(f"{url}/config.json", b"X")
    warned = cli("verify", url)["statistics"]["warnings"]
    assert len(warned) == 2 and all("`dscheckpoint repair`" in each for each in warned)
    cli("repair", url)
    assert plain_files(server, url).items() > files_of(1).items()  # the stranger's object is kept
    assert not cli("verify", url)["statistics"]["warnings"]


def test_doctor_finds_that_objects_cannot_be_copied(server, url, proxy, cli):
    proxy.expect(lambda seen: "denied" if is_copy(seen) else None)
    checks = cli("doctor", url, exit_code=4)["checks"]
    assert [each["check"] for each in checks if each["status"] != "ok"] == ["copy"]
    assert server.names(url) == []


def test_an_overwrite_spares_the_files_of_a_checkpoint_inside_or_around_it(url):
    check_nested_checkpoints(url)
