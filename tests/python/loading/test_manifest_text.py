"""A manifest that git, jq or an editor has rewritten."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

import dscheckpoint
from dscheckpoint import DamagedError

from ..support import assert_same, noise

MANIFEST = Path("ckpt/manifest.json")
STATE = {"w": noise(9000), "note": "two\r\nlines"}


@pytest.mark.parametrize("parity", [0, "2%"])
def test_a_checkout_with_autocrlf_is_explained_and_repaired(parity):
    dscheckpoint.save(STATE, "ckpt", parity=parity)
    original = MANIFEST.read_bytes()
    subprocess.run("git init -q && git add ckpt", shell=True, check=True)
    shutil.rmtree("ckpt")
    subprocess.run(["git", "-c", "core.autocrlf=true", "checkout", "--", "ckpt"], check=True)
    with pytest.raises(DamagedError, match="autocrlf.*dscheckpoint repair"):
        dscheckpoint.load("ckpt")
    assert dscheckpoint.verify("ckpt").repairable
    assert dscheckpoint.repair("ckpt").ok and dscheckpoint.verify("ckpt").ok
    assert MANIFEST.read_bytes() == original


@pytest.mark.parametrize(
    "edit",
    [lambda text: b"\xef\xbb\xbf" + text, bytes.rstrip, lambda text: text + b"\n"],
    ids=["byte order mark", "no last line break", "two line breaks"],
)
def test_what_an_editor_adds_is_undone(edit):
    dscheckpoint.save(STATE, "ckpt")
    MANIFEST.write_bytes(edit(MANIFEST.read_bytes()))
    with pytest.raises(DamagedError, match="editor"):
        dscheckpoint.load("ckpt")
    assert dscheckpoint.repair("ckpt").ok
    assert_same(dscheckpoint.load("ckpt"), STATE)


def test_damage_is_not_repaired_along_with_the_line_endings():
    dscheckpoint.save(STATE, "ckpt")
    MANIFEST.write_bytes(MANIFEST.read_bytes().replace(b"\n", b"\r\n").replace(b"two", b"ten"))
    with pytest.raises(DamagedError):
        dscheckpoint.repair("ckpt")


@pytest.mark.parametrize(
    "style", [{"indent": 2}, {"separators": (",", ":")}, {"sort_keys": True}], ids=str
)
def test_a_reformatted_manifest_is_explained_and_comes_back_from_its_spare(style):
    dscheckpoint.save(STATE, "ckpt", parity="2%")
    MANIFEST.write_text(json.dumps(json.loads(MANIFEST.read_text()), **style) + "\n")
    with pytest.raises(DamagedError, match="reformatted, as jq"):
        dscheckpoint.load("ckpt")
    assert dscheckpoint.repair("ckpt").ok
    assert_same(dscheckpoint.load("ckpt"), STATE)
