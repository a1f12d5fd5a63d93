"""Writes and damages other programs' files, without the code under test."""

import json
import os
import struct
import zipfile
from pathlib import Path

import torch

import dscheckpoint


def converted(cli, *sources):
    cli.ok("save", *sources, "ckpt", "--overwrite", "--block-size", "4K")
    return dscheckpoint.load("ckpt")


def found_in(cli, *arguments):
    """The format and the status of each path that verify reports."""
    checkpoints = cli.report("verify", *arguments)["checkpoints"]
    return {each["path"]: (each["format"], each["status"]) for each in checkpoints}


def cut(path, size_bytes):
    os.truncate(path, Path(path).stat().st_size - size_bytes)


def flip(path, offset, mask=1):
    content = bytearray(Path(path).read_bytes())
    content[offset] ^= mask
    Path(path).write_bytes(content)


def flip_inside(path, values):
    """Flips a bit in the middle of where the file holds the tensor or array."""
    raw = (values.numpy() if isinstance(values, torch.Tensor) else values).tobytes()
    flip(path, Path(path).read_bytes().index(raw) + len(raw) // 2)


def data_offset(path, name):
    with zipfile.ZipFile(path) as archive, open(path, "rb") as file:
        start = archive.getinfo(name).header_offset
        file.seek(start + 26)
        return start + 30 + sum(struct.unpack("<HH", file.read(4)))


def rezip(path, edit=lambda name, content: content, method=zipfile.ZIP_STORED):
    """Writes the archive again, with right CRCs. Where `edit` gives None, the entry is dropped."""
    with zipfile.ZipFile(path) as archive:
        entries = [(name, archive.read(name)) for name in archive.namelist()]
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in entries:
            if (edited := edit(name.split("/", 1)[-1], content)) is not None:
                archive.writestr(name, edited)


def write_pickle(path, pickled):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", pickled)


def save_without_crcs(state, path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(state, path)
    finally:
        torch.serialization.set_crc32_options(True)


def write_torch_set(folder, shards):
    Path(folder).mkdir(exist_ok=True)
    weight_map = {}
    for number, tensors in enumerate(shards, 1):
        name = f"pytorch_model-{number:05}-of-{len(shards):05}.bin"
        torch.save(tensors, Path(folder, name))
        weight_map.update(dict.fromkeys(tensors, name))
    index = Path(folder, "pytorch_model.bin.index.json")
    index.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return index
