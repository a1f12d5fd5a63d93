"""Sealed files in a bucket, as someone without the package finds them."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

import dscheckpoint
from dscheckpoint import Manager
from python.support import noise

from .support import TWO_PARTS, generation, number_at, on_each_server
from .test_faults import outwait_lease, short_lease, sweep  # noqa: F401


def files_of(number):
    return {"config.json": b"%d" % number, f"only/in {number}+.txt": b"%d" % number}


def save(url, number, **options):
    return dscheckpoint.save(generation(number), url, sealed=files_of(number), **options)


def plain_files(server, url):
    """All that lies there under a name that is not the library's."""
    own = ("manifest.json", ".shard", ".sealed", ".pending")
    return {n: server.get(f"{url}/{n}") for n in server.names(url) if not n.endswith(own)}


def as_if_long_ago(headers):
    long_ago = "Wed, 01 Jan 2020 00:00:00 GMT"
    return [(name, long_ago if name == "Last-Modified" else value) for name, value in headers]


def assert_tidy(server, url, number):
    assert plain_files(server, url) == files_of(number)
    assert not [name for name in server.names(url) if name.endswith((".sealed", ".pending"))]
    assert number_at(url) == number and dscheckpoint.verify(url)


@on_each_server
def test_they_lie_at_their_paths_and_go_with_their_checkpoint(server, url, cli):
    weights = noise(TWO_PARTS).tobytes()
    dscheckpoint.save({}, url, sealed={"model.bin": weights, "a/b.pt": b""})
    assert plain_files(server, url) == {"model.bin": weights, "a/b.pt": b""}
    assert len(cli("verify", "--recursive", url)["checkpoints"]) == 1
    for number in (1, 2):
        save(url, number, overwrite=True)
        assert_tidy(server, url, number)
    dscheckpoint.save({}, url, overwrite=True)
    assert server.names(url) == ["manifest.json"]

    with Manager(f"{url}/run", keep_last=1) as run:
        for step in (1, 2):
            run.save(step, generation(step), sealed=files_of(step))
    assert server.names(run.root + "/step-00000001") == []
    assert_tidy(server, run.root + "/step-00000002", 2)


def test_a_flipped_bit_at_the_path_is_damage(server, url):
    save(url, 1)
    server.put(f"{url}/config.json", b"3")
    assert not dscheckpoint.verify(url)
    with pytest.raises(dscheckpoint.DamagedError):
        dscheckpoint.Reader(url).read_file("config.json")


def test_a_first_save_replaces_nobodys_object(server, url):
    server.put(f"{url}/config.json", b"mine")
    with pytest.raises(dscheckpoint.ExistsError, match="config.json"):
        save(url, 1)
    assert server.names(url) == ["config.json"] and server.get(f"{url}/config.json") == b"mine"


def test_a_save_is_refused_beside_older_weights_that_a_loader_would_prefer(server, url):
    server.put(f"{url}/model.safetensors", b"old")
    with pytest.raises(dscheckpoint.ExistsError, match="a loader could take it"):
        dscheckpoint.save({}, url, sealed={"model.safetensors.index.json": "{}"})
    assert server.names(url) == ["model.safetensors"]


def test_the_advice_for_an_edited_file_works(server, url, cli):
    save(url, 1)
    server.put(f"{url}/config.json", b"1 and more")
    assert "`dscheckpoint seal --force` on the checkpoint" in str(cli("verify", url, exit_code=1))
    cli("seal", "--force", url)
    assert dscheckpoint.verify(url) and server.get(f"{url}/config.json") == b"1 and more"


def test_racing_overwrites_leave_the_files_of_one(server, url):
    save(url, 0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: save(url, number, overwrite=True), range(1, 9)))
    assert_tidy(server, url, number_at(url))


@pytest.mark.usefixtures("short_lease")
@pytest.mark.parametrize("fault", ["lost reply", "500"])
def test_after_any_failed_request_the_files_are_one_saves_and_a_repair_completes_them(
    server, url, proxy, monkeypatch, fault
):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")

    def prepare(number):
        save(f"{url}/{number}", 1)
        return f"{url}/{number}"

    swept = list(sweep(proxy, fault, True, prepare, lambda to: save(to, 2, overwrite=True)))
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
    outwait_lease()
    for place, outcome in swept:
        number = number_at(place)
        assert dscheckpoint.verify(place)
        assert plain_files(server, place).items() <= files_of(number).items()
        if not isinstance(outcome, Exception):
            assert plain_files(server, place) == files_of(2)
        assert dscheckpoint.repair(place) and plain_files(server, place) == files_of(number)
        save(place, 3, overwrite=True)
        assert plain_files(server, place) == files_of(3)
        # The failed save might only be paused, so its marker stays for a day.
        with monkeypatch.context() as later:
            later.setattr(proxy, "edit_reply", as_if_long_ago)
            later.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
            if any(name.endswith(".pending") for name in server.names(place)):
                save(place, 3, overwrite=True)
        assert_tidy(server, place, 3)


@pytest.mark.usefixtures("short_lease")
def test_what_a_failed_deletion_leaves_at_the_paths_goes_later(server, url, proxy, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")

    def save_step(place, step):
        with Manager(place, keep_last=1) as run:
            return run.save(step, step, sealed=files_of(step) if step == 1 else None)

    def prepare(number):
        save_step(f"{url}/{number}", 1)
        return f"{url}/{number}"

    swept = list(sweep(proxy, "500", True, prepare, lambda place: save_step(place, 2)))
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
    outwait_lease()
    for place, _ in swept:
        with warnings.catch_warnings(), Manager(place, keep_last=1) as run:
            warnings.simplefilter("ignore")
            run.restore_latest()
            run.save(3, 3), run.save(4, 4)
        assert server.names(f"{place}/step-00000001") == []
