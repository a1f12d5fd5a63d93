"""Other programs' files and folders in a bucket, which any S3 client has put there."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import dscheckpoint
from foreign.support import flip_inside
from python.support import MIB, assert_same, noise

from .proxy import Reply


def weights(count=20):
    return {f"t{i:02}": torch.tensor(noise(MIB // 2 * (i % 4) + 100, i)) for i in range(count)}


def write_set(state, folder):
    folder.mkdir()
    places = {name: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(state)}
    for file in set(places.values()):
        own = {name: state[name] for name in state if places[name] == file}
        safetensors.torch.save_file(own, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "config.json").write_text("{}")


def write_dcp(state, folder):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save(state, checkpoint_id=folder)


WRITERS = {
    "model.safetensors": safetensors.torch.save_file,
    "model.pt": torch.save,
    "weights": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "model.npz": lambda state, path: np.savez(path, **state),
    "set": write_set,
    "dcp": write_dcp,
}


def upload(server, path, url):
    for file in [path] if path.is_file() else filter(Path.is_file, path.rglob("*")):
        server.put(f"{url}/{file.as_posix()}", file.read_bytes())
    return f"{url}/{path.as_posix()}"


def loaded(place, **options):
    state = dscheckpoint.load(place, **options)
    return {name: torch.as_tensor(state[name]) for name in sorted(state)}


@pytest.mark.parametrize("name", WRITERS)
def test_every_call_takes_another_programs_files_in_a_bucket(server, url, cli, name):
    state = weights()
    WRITERS[name](state, Path(name))
    remote = upload(server, Path(name), url)
    assert_same(loaded(remote), state)
    assert_same(dict(sorted(dscheckpoint.Reader(remote).stream())), state)
    for key in ("format", "digest", "tensors"):
        assert cli("inspect", "--digest", remote)[key] == cli("inspect", "--digest", name)[key]
    assert not cli("diff", remote, name)["differences"]
    here, there = (cli("verify", each)["checkpoints"] for each in (name, remote))
    assert [each["status"] for each in there] == [each["status"] for each in here]
    for destination in ("out.safetensors", "out.ckpt", f"{url}/out.ckpt"):
        cli("convert", remote, destination)
        assert_same(loaded(destination), state)


@pytest.mark.parametrize("name", ["model.safetensors", "model.pt", "set"])
def test_a_part_is_read_by_ranges(server, url, name):
    state = weights()
    WRITERS[name](state, Path(name))
    reader = dscheckpoint.Reader(upload(server, Path(name), url))
    before = reader.statistics.bytes_read
    assert_same(reader.load(only="t06"), {"t06": state["t06"]})
    assert reader.statistics.bytes_read - before < 1.1 * MIB


def test_a_load_of_a_safetensors_file_takes_few_requests_beyond_its_data(server, url, proxy):
    state = weights()
    safetensors.torch.save_file(state, "model.safetensors")
    assert_same(loaded(upload(server, Path("model.safetensors"), url)), state)
    own = [each for each in proxy.seen if each.target.endswith("model.safetensors")]
    assert len(own) == 1 + 4  # the header, and 15 MiB in reads of 4 MiB
    assert len(proxy.seen) - len(own) == 5  # the manifests that could cover it


def test_a_user_who_may_only_get_the_file_can_load_it(server, url, proxy):
    state = weights(3)
    torch.save(state, "model.pt")
    remote = upload(server, Path("model.pt"), url)
    denied = Reply.xml("Error", "<Code>AccessDenied</Code>", 403)
    proxy.expect(lambda seen: None if seen.target.endswith("/model.pt") else denied)
    assert_same(loaded(remote), state)
    assert dscheckpoint.verify(remote)


@pytest.mark.parametrize("cover", ["crc", "checkpoint", "seal of the file", "seal of a folder"])
def test_a_flipped_bit_in_a_bucket_is_found_by_what_covers_it(server, url, cli, cover):
    state, folder = weights(4), Path("model")
    file = folder / ("w.pt" if cover == "crc" else "w.safetensors")
    if cover == "checkpoint":
        dscheckpoint.save({}, folder, sealed={file.name: state})
    else:
        folder.mkdir()
        (torch.save if cover == "crc" else safetensors.torch.save_file)(state, file)
    if cover.startswith("seal"):
        dscheckpoint.seal(file if cover.endswith("file") else folder)
    upload(server, folder, url)
    remote = f"{url}/{file.as_posix()}"
    assert_same(loaded(remote), state)
    assert cli("verify", "--strict", "--recursive", url)["ok"]
    flip_inside(file, state["t03"])
    upload(server, file, url)
    with pytest.raises(dscheckpoint.DamagedError, match="t03"):
        dscheckpoint.load(remote)
    for arguments in (["verify", remote], ["verify", "--recursive", url]):
        assert cli(*arguments, exit_code=1)["faults"][0]["kind"] == "damaged"
    cli("convert", remote, "out.safetensors", exit_code=1)
    assert not Path("out.safetensors").exists()


@pytest.mark.parametrize("lost", ["model.safetensors", "config.json", "the seal's manifest"])
def test_a_sealed_folder_that_lacks_a_file_fails_as_it_does_on_a_disk(server, url, cli, lost):
    folder = Path("models/one")
    folder.mkdir(parents=True)
    safetensors.torch.save_file(weights(2), folder / "model.safetensors")
    (folder / "config.json").write_text("{}")
    dscheckpoint.seal(folder)
    (next(folder.glob("*/manifest.json")) if "seal" in lost else folder / lost).unlink()
    upload(server, folder, url)
    for path, recursive in (("models", True), ("models/one", False)):
        here, there = (
            dscheckpoint.verify(each, recursive=recursive) for each in (path, f"{url}/{path}")
        )
        assert not there and there.faults[0].kind == here.faults[0].kind


def test_commands_that_do_not_take_plain_objects_say_what_to_do(server, url, cli):
    Path("model").mkdir()
    torch.save(weights(1), "model/w.pt")
    folder = upload(server, Path("model"), url)
    for command in ("repair", "seal"):
        for place in (folder, f"{folder}/w.pt"):
            assert "Download the files" in cli(command, place, exit_code=2)["faults"][0]["advice"]
    for place in ("model/w.pt", f"{folder}/w.pt"):
        report = cli("load", place, "out.safetensors", exit_code=2)
        assert "dscheckpoint convert" in report["faults"][0]["advice"]


def test_an_object_that_is_replaced_under_a_reader_gives_no_mixture(server, url):
    state, path = weights(8), Path("model.safetensors")
    safetensors.torch.save_file(state, path)
    reader = dscheckpoint.Reader(upload(server, path, url))
    safetensors.torch.save_file({name: each + 1 for name, each in state.items()}, path)
    upload(server, path, url)
    with pytest.raises(dscheckpoint.IncompleteError, match="replaced"):
        reader.load()


@pytest.mark.parametrize("name", ["none.safetensors", "none.pt", "none"])
def test_a_missing_key_is_not_found(url, name):
    with pytest.raises(dscheckpoint.NotFoundError, match=f"{name}: no key"):
        dscheckpoint.load(f"{url}/{name}")


def test_a_missing_shard_of_a_set_is_damage(server, url):
    write_set(weights(4), Path("set"))
    Path("set/model-00002-of-00002.safetensors").unlink()
    remote = upload(server, Path("set"), url)
    with pytest.raises(dscheckpoint.DamagedError, match="00002-of-00002"):
        dscheckpoint.load(remote)
    assert not dscheckpoint.verify(remote)


@pytest.mark.parametrize("status", [404, 412, 400])
def test_a_failure_of_any_request_of_a_load_gives_an_error_or_the_right_values(
    server, url, proxy, status
):
    state = weights()
    torch.save(state, "model.pt")
    remote = upload(server, Path("model.pt"), url)
    loaded(remote)
    failure_count = 0
    for victim in [each.number for each in proxy.seen]:
        reply = Reply.xml("Error", "<Code>Refused</Code>", status)
        proxy.expect(
            lambda seen, victim=victim, reply=reply: reply if seen.number == victim else None
        )
        try:
            assert_same(loaded(remote), state)
        except dscheckpoint.Error as error:
            assert not isinstance(error, dscheckpoint.DamagedError)
            failure_count += 1
    assert failure_count >= 5
