"""Checkpoints that Orbax has written. JAX cannot live in a process that forks, so it runs apart."""

import json
import os
import shutil
from pathlib import Path

import pytest

import dscheckpoint
from python.support import run_script

from .support import cut, flip, found_in

pytestmark = pytest.mark.xdist_group("orbax")
LAYOUTS = ["ocdbt", "manager/5", "zarr2", "zarr3", "deep"]
WRITE = """
    import os
    os.environ |= dict(JAX_PLATFORMS="cpu", XLA_FLAGS="--xla_force_host_platform_device_count=2")
    import jax, orbax.checkpoint as ocp, tensorstore
    os.chdir({folder!r})
    noise = np.random.default_rng(0).random
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
    state = dict(w=jax.device_put(noise((400, 300)), rows), more=[noise(70_000), 3, None], no={{}})
    with ocp.StandardCheckpointer() as saver:
        saver.save(os.path.abspath("ocdbt"), state)
    with ocp.CheckpointManager(os.path.abspath("manager")) as manager:
        items = dict(state=ocp.args.StandardSave(state), notes=ocp.args.JsonSave([float("nan")]))
        manager.save(5, args=ocp.args.Composite(**items))
    for name in ("zarr2", "zarr3"):
        handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_zarr3=name == "zarr3")
        ocp.Checkpointer(handler).save(os.path.abspath(name), state)
    # A tree of several levels, as a large model has.
    def database(name, **more):
        base = f"file://{{os.getcwd()}}/{{name}}/"
        return tensorstore.KvStore.open(dict(driver="ocdbt", base=base, **more)).result()
    small = dict(max_decoded_node_bytes=100, max_inline_value_bytes=20, compression=None)
    source, deep = database("ocdbt"), database("deep", config=small)
    with tensorstore.Transaction() as together:
        for key in source.list().result():
            for prefix in (b"", b"copy.a.", b"copy.b."):
                deep.with_transaction(together)[prefix + key] = source[key]
    root = tensorstore.ocdbt.dump(deep.base).result()["versions"][-1]
    assert root["root_height"] > 1
"""
LOAD_FIXTURES = """
    import json, os, pathlib
    os.environ["JAX_PLATFORMS"] = "cpu"
    import orbax.checkpoint as ocp
    def loads(path):
        try:
            return ocp.v1.load(path) is not None
        except Exception:
            return False
    root = pathlib.Path(ocp.__file__).parent / "experimental/v1/_src/testing/compatibility"
    paths = root.glob("checkpoints/*/*/checkpoint_metadata_*/*")
    print(json.dumps({str(path): loads(path) for path in paths}))
"""


@pytest.fixture(scope="session")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("orbax")
    result = run_script(WRITE.format(folder=str(folder)))
    assert result.returncode == 0, result.stderr
    return folder


@pytest.fixture(autouse=True)
def copies(originals, work):
    shutil.copytree(originals, work, dirs_exist_ok=True)


def kinds_in(folder):
    return {fault.kind for fault in dscheckpoint.verify(folder, recursive=True).faults}


def test_sound_ones_are_found_and_not_called_ok(cli):
    found = found_in(cli, "--recursive", ".")
    assert found == {f"./{name}": ("orbax", "structure_only") for name in LAYOUTS}
    assert [dscheckpoint.verify(name).tensor_count for name in LAYOUTS] == [3, 3, 3, 3, 9]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_file_of_data_or_of_an_index_is_needed_whole(layout):
    files = [each for each in Path(layout).rglob("*") if each.is_file()]
    names = ("_METADATA", ".zarray", "zarr.json", "manifest.ocdbt")
    needed = [each for each in files if each.stat().st_size > 9000 or each.name in names]
    needed = [each for each in needed if each.parent.name != "ocdbt.process_0"]
    assert len(needed) > 1
    for path in needed:
        content = path.read_bytes()
        cut(path, len(content) // 2)
        assert kinds_in(layout) == {"damaged"}, path
        path.unlink()
        assert kinds_in(layout) == {"damaged"} or path == Path("deep/manifest.ocdbt"), path
        path.write_bytes(content)


def test_any_flip_in_an_index_is_damage():
    for path in (Path("ocdbt/manifest.ocdbt"), *Path("ocdbt/d").iterdir()):
        for offset in range(path.stat().st_size):
            flip(path, offset)
            assert kinds_in("ocdbt") == {"damaged"}, (path, offset)
            flip(path, offset)


def test_a_save_that_was_not_committed_is_incomplete():
    os.rename("zarr2", "zarr2.orbax-checkpoint-tmp")
    assert kinds_in("zarr2.orbax-checkpoint-tmp") == {"incomplete"}
    notes = Path("ocdbt/_CHECKPOINT_METADATA")
    notes.write_text(json.dumps(json.loads(notes.read_text()) | {"commit_timestamp_nsecs": None}))
    os.remove("ocdbt/commit_success.txt")
    assert kinds_in("ocdbt") == {"incomplete"}
    shutil.rmtree("manager/5/state")
    assert kinds_in("manager") == {"damaged"}


def test_orbaxs_own_fixtures_pass_if_orbax_loads_them():
    result = run_script(LOAD_FIXTURES)
    assert result.returncode == 0, result.stderr
    loads = json.loads(result.stdout.splitlines()[-1])
    assert len(loads) == 12 and set(loads.values()) == {True, False}
    assert {path: dscheckpoint.verify(path, recursive=True).ok for path in loads} == loads
