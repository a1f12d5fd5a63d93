"""Builds input files by hand, and reads output without the code under test."""

import hashlib
import json
import random
import struct
from pathlib import Path

import safetensors

MIB = 1 << 20


def random_tensors(sizes, seed=0):
    generator = random.Random(seed)
    return {name: ("U8", [size], generator.randbytes(size)) for name, size in sizes.items()}


def framed(header, data=b""):
    header = header.encode() if isinstance(header, str) else header
    return struct.pack("<Q", len(header)) + header + data


def write_safetensors(path, tensors, metadata=None):
    """`tensors` maps each name to its dtype, shape and bytes."""
    header = {} if metadata is None else {"__metadata__": metadata}
    offset = 0
    for name, (dtype, shape, data) in tensors.items():
        header[name] = {
            "dtype": dtype,
            "shape": shape,
            "data_offsets": [offset, offset + len(data)],
        }
        offset += len(data)
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(framed(json.dumps(header), b"".join(data for *_, data in tensors.values())))
    return path


def write_sparse_safetensors(path, size_bytes):
    """One byte tensor of zeros that takes no space, with a mark every 256 MiB and at its end."""
    entry = {"dtype": "U8", "shape": [size_bytes], "data_offsets": [0, size_bytes]}
    header = framed(json.dumps({"bytes": entry}))
    with open(path, "wb") as file:
        file.write(header)
        for number, offset in enumerate([*range(0, size_bytes, 256 * MIB), size_bytes - 1]):
            file.seek(len(header) + offset)
            file.write(bytes([number + 1]))


def write_sharded(folder, shards):
    """Writes each dictionary of tensors as one shard, and returns the path of their index."""
    weight_map = {}
    for number, tensors in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_safetensors(Path(folder, name), tensors)
        weight_map.update(dict.fromkeys(tensors, name))
    index = Path(folder, "model.safetensors.index.json")
    index.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return index


def decode_tensors(content):
    return {
        name: (tensor["dtype"], tensor["shape"], bytes(tensor["data"]))
        for name, tensor in safetensors.deserialize(content)
    }


def read_tensors(path):
    return decode_tensors(Path(path).read_bytes())


def sha256(path):
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(4 * MIB):
            digest.update(chunk)
    return digest.hexdigest()


def tree(folder):
    """Maps each path below `folder` to its SHA-256, or to None for a directory."""
    assert Path(folder).is_dir()
    return {
        path.relative_to(folder).as_posix(): None if path.is_dir() else sha256(path)
        for path in Path(folder).rglob("*")
    }


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def shards_of(checkpoint):
    return sorted(Path(checkpoint).glob("*.shard"))


def damage(checkpoint, content):
    """Flips a bit where an uncompressed checkpoint holds `content`; returns the file and offset."""
    for shard in shards_of(checkpoint):
        stored = bytearray(shard.read_bytes())
        if (offset := stored.find(content)) >= 0:
            stored[offset] ^= 1
            shard.write_bytes(stored)
            return shard, offset
    raise AssertionError("no shard holds those bytes")
