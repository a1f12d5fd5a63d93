"""Files that a save attaches or seals."""

from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch

import dscheckpoint
from format.reference_reader import Checkpoint

from ..launch import results_of
from ..support import MIB, assert_same, names_in


def weights():
    return {"b": torch.randn(3).half(), "w": torch.randn(700, 1000).T, "none": torch.zeros(0, 2)}


def flip(path, offset):
    content = bytearray(Path(path).read_bytes())
    content[offset] ^= 1
    Path(path).write_bytes(content)


def same_tensors(found, wanted):
    assert_same(dict(sorted(found.items())), dict(sorted(wanted.items())))


@pytest.mark.parametrize("background", [False, True])
def test_sealed_files_open_in_other_programs_and_attached_ones_stay_inside(background, cli):
    tensors = weights()
    Path("tokenizer/more").mkdir(parents=True)
    Path("tokenizer/more/words.txt").write_text("words")
    sealed = {"model.safetensors": tensors, "config.json": "{é}", "tokenizer": Path("tokenizer")}
    arguments = {"sealed": sealed, "files": {"notes.bin": b"\0\1", "nothing": b""}}
    if background:
        dscheckpoint.set_staging_limit("1M")  # less than the file
        dscheckpoint.save_async({"step": 3}, "ckpt", **arguments).wait()
    else:
        dscheckpoint.save({"step": 3}, "ckpt", **arguments)

    same_tensors(safetensors.torch.load_file("ckpt/model.safetensors"), tensors)
    assert safetensors.safe_open("ckpt/model.safetensors", "pt").metadata() == {"format": "pt"}
    assert Path("ckpt/config.json").read_text() == "{é}"
    assert Path("ckpt/tokenizer/more/words.txt").read_text() == "words"
    assert not Path("ckpt/notes.bin").exists()
    reader = dscheckpoint.Reader("ckpt")
    assert reader.load() == {"step": 3}
    assert (reader.read_file("notes.bin"), reader.read_file("nothing")) == (b"\0\1", b"")
    assert [file.path for file in reader.files.values() if not file.sealed] == [
        "notes.bin",
        "nothing",
    ]
    assert Checkpoint("ckpt").files["model.safetensors"] == reader.read_file("model.safetensors")
    cli("load", "ckpt", "out")
    assert Path("out/model.safetensors").read_bytes() == Path("ckpt/model.safetensors").read_bytes()
    assert len(cli("verify", "--recursive", "ckpt")["checkpoints"]) == 1


def test_a_tensor_of_both_the_state_and_a_sealed_file_is_stored_once(cli):
    tensors = weights()
    state = {"model": tensors, "moment": torch.ones(3)}
    result = dscheckpoint.save(state, "ckpt", sealed={"model.safetensors": tensors})
    assert result.stored_bytes < 1.05 * tensors["w"].nbytes
    assert_same(dscheckpoint.load("ckpt"), state)
    cli("load", "ckpt", "out")
    same_tensors(safetensors.torch.load_file("out/model.safetensors"), tensors)
    assert "moment" in safetensors.torch.load_file("out/tensors.safetensors")


@pytest.mark.parametrize("from_file", [False, True])
def test_a_flipped_bit_in_sealed_weights_is_named_refused_and_repaired(from_file):
    tensors = {"a": torch.randn(MIB), "b": torch.randn(MIB)}
    safetensors.torch.save_file(tensors, "original.safetensors")
    content = Path("original.safetensors") if from_file else tensors
    dscheckpoint.save({}, "ckpt", sealed={"sub/model.safetensors": content}, parity="2%")
    file = "ckpt/sub/model.safetensors"
    flip(file, -MIB)
    for path in ("ckpt", file):
        (fault,) = dscheckpoint.verify(path).faults
        assert fault.tensors == ("sub/model.safetensors:b",) and fault.path.endswith(file)
    with pytest.raises(dscheckpoint.DamagedError):
        dscheckpoint.load(file)
    assert_same(dscheckpoint.load(file, only="a"), {"a": tensors["a"]})
    assert dscheckpoint.repair("ckpt").repaired == ("sub/model.safetensors",)
    same_tensors(dscheckpoint.load(file), tensors)
    same_tensors(safetensors.torch.load_file(file), tensors)


def test_files_rotate_with_their_step():
    with dscheckpoint.Manager("run", keep_last=1) as run:
        for step in (1, 2, 3):
            save = run.save if step == 2 else run.save_async
            save(step, {}, sealed={"a/step.txt": str(step)}, files={"b": str(step)})
        run.wait()
        assert [each.name for each in Path("run").glob("step-*")] == ["step-00000003"]
        assert (run.path_of(3) / "a/step.txt").read_text() == "3"
        assert dscheckpoint.Reader(run.path_of(3)).read_file("b") == b"3"


def seal_on_rank(rank):
    sealed = {"config.json": f"rank {rank}", f"rank{rank}.txt": dscheckpoint.PerRank(str(rank))}
    tensors = {"w": torch.arange(5.0)}
    dscheckpoint.save(
        tensors, "ckpt", sealed=sealed | {"w.safetensors": tensors}, group=dscheckpoint.Group()
    )


def test_in_a_group_the_files_of_rank_0_count_and_those_marked_per_rank():
    results_of(seal_on_rank, 2)
    assert dscheckpoint.verify("ckpt")
    texts = [Path("ckpt", name).read_text() for name in ("config.json", "rank0.txt", "rank1.txt")]
    assert texts == ["rank 0", "0", "1"]
    assert_same(dscheckpoint.load("ckpt"), dscheckpoint.load("ckpt/w.safetensors"))


@pytest.mark.parametrize(
    ("sealed", "words"),
    [
        ({"../outside": ""}, "not a plain relative path"),
        ({"manifest.json": ""}, "needs that name"),
        ({"a": 5}, "give bytes, text"),
        ({5: ""}, "no path"),
        (["a"], "must map"),
        ({"a.pt": {"w": np.zeros(1)}}, "ends in .safetensors"),
        ({"a.safetensors": {"w": 5}}, "with a tensor for its value"),
        ({"a.safetensors": {"w": np.array(["text"])}}, "no dtype"),
        ({"a": Path("absent")}, "absent"),
    ],
)
def test_bad_files_are_refused_before_anything_is_written(sealed, words):
    with pytest.raises(dscheckpoint.Error, match=words):
        dscheckpoint.save({}, "ckpt", sealed=sealed)
    assert names_in(".") == []
