"""A folder's verdict includes all that lies in it, and a file is held to whatever covers it."""

import json
import os
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import dscheckpoint
from cli.program import DAMAGED

from .support import flip, flip_inside, found_in
from .test_gguf import write_gguf

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")
WEIGHT = torch.arange(4000.0)
# What the adapters write, and released builds have written, under a framework's file names.
STAND_IN = b"This file's contents are in the dscheckpoint checkpoint around it.\n"


def write_files(folder, *names):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name in names:
        torch.save({"w": WEIGHT}, Path(folder, name))
    return Path(folder, names[0])


def trainer():
    write_files("top", "rng_state.pth", "scheduler.pt", "pytorch_model.bin")
    Path("top/trainer_state.json").write_text(json.dumps({"global_step": 4}))


def write_dcp(folder):
    dcp.save({"w": WEIGHT}, checkpoint_id=folder, no_dist=True)
    return Path(folder, "__0_0.distcp")


def fsdp_trainer():
    trainer()
    return write_dcp("top/optimizer_0")


def fsdp_accelerate():
    write_files("top", "random_states_0.pkl")
    return write_dcp("top/optimizer_0")


def deepspeed_tag():
    return write_files("top", "mp_rank_00_model_states.pt")


def deepspeed_trainer():
    trainer()
    return write_files("top/global_step4", "mp_rank_00_model_states.pt")


def dcp_with_file():
    write_dcp("top")
    return write_files("top/more", "ema.pt")


def orbax_with_file():
    victim = write_files("top/more", "ema.pt")
    Path("top/_CHECKPOINT_METADATA").write_text("{}")
    return victim


def checkpoint_with_file():
    dscheckpoint.save({"step": 1}, "top")
    return write_files("top", "ema.pt")


def sealed_with_checkpoint():
    write_files("top", "a.pt")
    dscheckpoint.seal("top")
    dscheckpoint.save({"w": WEIGHT}, "top/runs/last", compress="none")
    return next(Path("top/runs/last").glob("*.shard"))


def trainer_with_sealed_file():
    trainer()
    safetensors.torch.save_file({"w": WEIGHT}, "top/optimizer.safetensors")
    dscheckpoint.seal("top/optimizer.safetensors")
    return Path("top/optimizer.safetensors")


@pytest.mark.parametrize(
    "write",
    [
        fsdp_trainer,
        fsdp_accelerate,
        deepspeed_tag,
        deepspeed_trainer,
        dcp_with_file,
        orbax_with_file,
        checkpoint_with_file,
        sealed_with_checkpoint,
        trainer_with_sealed_file,
    ],
)
def test_a_flip_anywhere_inside_damages_the_folder(cli, write):
    victim = write()
    assert dscheckpoint.verify("top") and cli.ok("verify", "top")
    flip_inside(victim, WEIGHT)
    for flags in ((), ("--recursive",), ("--strict",)):
        report = cli.report("verify", "top", *flags)
        assert [each["path"] for each in report["faults"] if each["kind"] == "damaged"] == [
            str(victim)
        ]
        around = [x for x in report["checkpoints"] if victim.is_relative_to(x["path"])]
        assert {(each["ok"], each["status"]) for each in around} == {(False, "damaged")}
        assert around[0]["path"] == "top" or write is fsdp_accelerate  # which has no format
    (fault,) = dscheckpoint.verify("top").faults
    assert fault.path.endswith(str(victim))


def test_the_text_and_the_page_call_the_folder_damaged(cli):
    flip_inside(deepspeed_trainer(), WEIGHT)
    lines = cli.run("verify", "top", "--report", "page.html").stdout.decode().splitlines()
    assert lines[:2] == [f"{x}: DAMAGED, 1 fault inside it" for x in ("top", "top/global_step4")]
    rows = [row for row in Path("page.html").read_text().splitlines() if "<td>top<" in row]
    assert len(rows) == 1 and "DAMAGED" in rows[0]


def test_what_no_checksum_covers_in_a_checkpoint_is_listed_and_fails_it_when_strict(cli):
    dscheckpoint.save({"step": 1}, "top")
    safetensors.torch.save_file({"w": WEIGHT}, "top/extra.safetensors")
    os.symlink("..", "top/link")
    assert found_in(cli, "top") == {
        "top": ("dscheckpoint", "ok"),
        "top/extra.safetensors": ("safetensors", "structure_only"),
        "top/link": (None, "unchecked"),
    }
    assert not cli.report("verify", "--strict", "top")["checkpoints"][0]["ok"]


def test_the_adapters_stand_ins_belong_to_their_checkpoint(cli):
    dscheckpoint.save({"w": WEIGHT}, "run/tag", compress="none")
    Path("run/tag/mp_rank_00_model_states.pt").write_bytes(STAND_IN)
    Path("run/tag/zero_pp_rank_0_mp_rank_00_optim_states.pt").write_bytes(b"")
    names = ("optimizer.pt", "rng_state.pth", "global_step4/mp_rank_00_model_states.pt")
    dscheckpoint.save({"w": WEIGHT}, "run/checkpoint-4", sealed=dict.fromkeys(names, STAND_IN))
    wanted = dict.fromkeys(("run/checkpoint-4", "run/tag"), ("dscheckpoint", "ok"))
    assert found_in(cli, "--recursive", "--strict", "run") == wanted
    flip_inside(next(Path("run/tag").glob("*.shard")), WEIGHT)
    assert cli.fails(DAMAGED, "verify", "run/tag/mp_rank_00_model_states.pt")["tensors"] == ["w"]
    Path("lost.pt").write_bytes(STAND_IN)
    cli.fails(DAMAGED, "verify", "lost.pt")


DEEP = "a/b/c/d/e/f"
NAMES = [
    f"top/{DEEP}/m.safetensors",
    f"top/{DEEP}",
    "link",
    "links",
    "folder link",
    "folder link/m.safetensors",
]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("cover", ["checkpoint", "seal"])
def test_a_file_is_held_to_its_cover_under_every_name(cli, cover, name):
    content, file = safetensors.torch.save({"w": WEIGHT}), Path("top", DEEP, "m.safetensors")
    if cover == "checkpoint":
        dscheckpoint.save({}, "top", sealed={f"{DEEP}/m.safetensors": content})
    else:
        file.parent.mkdir(parents=True)
        file.write_bytes(content)
        dscheckpoint.seal("top")
    Path("links").mkdir()
    for link in ("link", "links/other.safetensors"):
        os.symlink(file.resolve(), link)
    os.symlink(file.parent, "folder link")
    assert list(found_in(cli, "--strict", name).values()) == [("sealed", "ok")]
    cli.ok("verify", "--strict", "--nonfinite", name)
    flip(file, 9000)
    cli.fails(DAMAGED, "verify", name)
    assert not dscheckpoint.verify(name)
    flip(file, 9000)
    os.truncate(next(Path("top").rglob("manifest.json")), 0)
    cli.fails(DAMAGED, "verify", name)


@pytest.mark.parametrize("sealed", ["m", "m/m-00002-of-00003.gguf"])
def test_a_split_file_is_held_to_the_cover_of_each_part(cli, sealed):
    Path("m").mkdir()
    write_gguf("m/m.gguf", split_max_tensors=1)
    dscheckpoint.seal(sealed)
    cli.ok("verify", "m/m-00001-of-00003.gguf")
    part = Path("m/m-00002-of-00003.gguf")
    flip(part, part.stat().st_size - 40)
    assert cli.fails(DAMAGED, "verify", "m/m-00001-of-00003.gguf")["path"].endswith(str(part))
