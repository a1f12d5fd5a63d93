"""The formats, covers, names and readers whose product test_covers.py tries."""

import hashlib
import json
import os
import shutil
import subprocess
import time
import warnings
from pathlib import Path

import gguf
import numpy as np
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import dscheckpoint
import dscheckpoint.torch

# A format writes the tensor into `folder`. It returns the path to open, and the file that holds the
# tensor's bytes. The tensor is called "w" wherever the format has names.


def safetensors_file(folder, w):
    safetensors.torch.save_file({"w": w}, folder / "model.safetensors")
    return (folder / "model.safetensors",) * 2


def sharded(folder, w, stem, extension, save):
    names = [f"{stem}-0000{number}-of-00002.{extension}" for number in (1, 2)]
    save({"other": torch.ones(3)}, folder / names[0])
    save({"w": w}, folder / names[1])
    index = folder / f"{stem}.{extension}.index.json"
    index.write_text(json.dumps({"weight_map": dict(zip(["other", "w"], names, strict=True))}))
    return index, folder / names[1]


def safetensors_set(folder, w):
    return sharded(folder, w, "model", "safetensors", safetensors.torch.save_file)


def save_legacy(state, path):
    torch.save(state, path, _use_new_zipfile_serialization=False)


def legacy_torch_set(folder, w):
    return sharded(folder, w, "pytorch_model", "bin", save_legacy)


def legacy_torch(folder, w):
    save_legacy({"w": w}, folder / "pytorch_model.bin")
    return (folder / "pytorch_model.bin",) * 2


def torch_file(folder, w):
    torch.save({"w": w}, folder / "pytorch_model.bin")
    return (folder / "pytorch_model.bin",) * 2


def torch_without_crcs(folder, w):
    torch.serialization.set_crc32_options(False)
    try:
        return torch_file(folder, w.T.contiguous().T)
    finally:
        torch.serialization.set_crc32_options(True)


def npy(folder, w):
    np.save(folder / "w.npy", w.numpy())
    return (folder / "w.npy",) * 2


def npz(folder, w):
    np.savez(folder / "w.npz", w=w.numpy())
    return (folder / "w.npz",) * 2


def gguf_file(folder, w):
    writer = gguf.GGUFWriter(folder / "model.gguf", "llama")
    writer.add_tensor("w", w.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return (folder / "model.gguf",) * 2


def dcp_folder(folder, w):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save({"w": w}, checkpoint_id=folder, no_dist=True)
    return folder, folder / "__0_0.distcp"


def checkpoint(folder, w):
    dscheckpoint.save({"w": w}, folder, compress="none")
    return folder, next(folder.glob("*.shard"))


WITH_OWN_CHECKSUMS = [torch_file, npz, dcp_folder, checkpoint]
FOREIGN = [
    *(safetensors_file, safetensors_set, legacy_torch, legacy_torch_set, torch_without_crcs),
    *(npy, gguf_file, torch_file, npz, dcp_folder),
]
OPENED_BY_FOLDER = [safetensors_file, safetensors_set, legacy_torch, legacy_torch_set, torch_file]

# A cover takes the folder that a format has filled. It returns the folder in which the covered
# files now lie, and the folder that holds the cover's manifest, if there is one.

DEEP = Path("a/b/c/d/e/f")


def folder_seal(folder):
    dscheckpoint.seal(folder)
    return folder, folder / ".dscheckpoint-seal"


def seal_far_above(folder):
    (Path("top") / DEEP).parent.mkdir(parents=True)
    folder.rename("top" / DEEP)
    dscheckpoint.seal("top", parity="2%")
    return "top" / DEEP, Path("top/.dscheckpoint-seal")


def seal_of_each_file(folder):
    for file in sorted(folder.iterdir()):
        dscheckpoint.seal(file, force=True)  # one part of a set is no whole model
    return folder, None


def seal_over_links(folder):
    """The folder holds only links, as a snapshot of a Hugging Face cache does."""
    folder.rename("elsewhere")
    folder.mkdir()
    for file in Path("elsewhere").iterdir():
        (folder / file.name).symlink_to(file.resolve())
    return folder_seal(folder)


def sealed_files_of_a_checkpoint(folder):
    dscheckpoint.save({}, "ckpt", sealed={"sub": folder})
    return Path("ckpt/sub"), Path("ckpt")


def deep_sealed_files_of_a_checkpoint(folder):
    dscheckpoint.save({}, "ckpt", sealed={str(DEEP): folder})
    return "ckpt" / DEEP, Path("ckpt")


def hub_cache(folder):
    snapshot = Path("models--a--b/snapshots", "0" * 40)
    snapshot.mkdir(parents=True)
    Path("models--a--b/blobs").mkdir()
    for file in sorted(folder.iterdir()):
        name = hashlib.sha256(file.read_bytes()).hexdigest()
        file.rename(f"models--a--b/blobs/{name}")
        (snapshot / file.name).symlink_to(f"../../blobs/{name}")
    return snapshot, None


def hub_download(folder):
    files = sorted(folder.iterdir())
    notes = folder / ".cache/huggingface/download"
    notes.mkdir(parents=True)
    for file in files:
        digest = hashlib.sha256(file.read_bytes()).hexdigest()
        (notes / f"{file.name}.metadata").write_text(f"{'0' * 40}\n{digest}\n{time.time()}\n")
    return folder, None


def nothing_more(folder):
    return folder, None


WITH_MANIFEST = [
    *(folder_seal, seal_far_above, seal_over_links),
    *(sealed_files_of_a_checkpoint, deep_sealed_files_of_a_checkpoint),
]
WITH_RECORDED_HASH = [hub_cache, hub_download]


def names_of(path, by_folder):
    """Yields the ways to name `path`, a file or a folder. It may change the working folder."""
    home, path = Path.cwd(), path.absolute()
    links = home / "links"
    shutil.rmtree(links, ignore_errors=True)
    (links / "first").mkdir(parents=True)
    yield path.relative_to(home)
    yield path
    yield path.parent / ".." / path.parent.name / "." / path.name
    (links / "parent").symlink_to(path.parent)
    yield links / "parent" / path.name
    yield links / "parent" / ".." / path.parent.name / path.name  # ".." of the link's target
    if not path.name.endswith(".json"):  # an index names its shards from where the link lies
        (links / path.name).symlink_to(os.path.relpath(path, links))
        yield links / path.name
        (links / "first" / path.name).symlink_to(f"../{path.name}")
        yield links / "first" / path.name
    if by_folder:
        yield path.parent
        yield links / "parent"
    os.chdir(path.parent)
    try:
        yield Path(path.name)
    finally:
        os.chdir(home)


def flip(path, offset, bit=0):
    """Changes one bit as a failing disk does, which leaves the file's times alone."""
    times = os.stat(path)
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1 << bit]))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


class Readers:
    """Each method read_* reads the tensor `name` at a path, or raises a dscheckpoint.Error."""

    ERRORS = {"damaged": dscheckpoint.DamagedError, "incomplete": dscheckpoint.IncompleteError}

    def __init__(self, program, w, name, only_crcs):
        self.program, self.w, self.name, self.only_crcs = program, w, name, only_crcs
        self.out = Path("out").absolute()
        self.reference = Path("reference.safetensors").absolute()
        safetensors.torch.save_file({name: w}, self.reference)

    def all(self, path):
        """Yields the name of each reader that takes `path`, and a function that runs it."""
        is_ours = (path / "manifest.json").exists()
        # A file that is stored as plain bytes gives no value, and keeps its CRCs for a later read.
        copiers = ["foreign_attach", *(["read_command_save"] if path.is_dir() else [])]
        for method in dir(self):
            if self.only_crcs and method in copiers:
                continue
            if method.startswith(("read_", "checkpoint_" if is_ours else "foreign_")):
                shutil.rmtree(self.out, ignore_errors=True)
                yield method, lambda method=method: getattr(self, method)(path)

    def command(self, *arguments, passes=("flagged",)):
        result = subprocess.run([self.program, *arguments, "--json"], capture_output=True)
        if (error := json.loads(result.stdout)["error"]) and error["kind"] not in passes:
            raise self.ERRORS.get(error["kind"], dscheckpoint.Error)(error["message"])

    def expect_w(self, found):
        found = found[self.name] if isinstance(found, dict) else found
        assert torch.equal(torch.as_tensor(found), self.w), "a wrong value was returned"

    def read_load(self, path):
        self.expect_w(dscheckpoint.load(path))

    def read_only(self, path):
        self.expect_w(dscheckpoint.load(path, only=None if self.name == "value" else self.name))

    def read_slice(self, path):
        self.expect_w(dscheckpoint.load(path, slices={self.name: np.s_[: len(self.w)]}))

    def read_stand_in(self, path):
        self.expect_w(dscheckpoint.torch.load(path))

    def read_into(self, path):
        target = self.w.clone()
        try:
            dscheckpoint.Reader(path).read({self.name: target})
        finally:
            self.expect_w(target)  # also after a failure

    def read_cast(self, path):
        if self.name == "value":
            return self.read_load(path)
        target = self.w.double()
        try:
            dscheckpoint.load(path, into={"w": target}, only="w", cast=True)
        finally:
            self.expect_w(target.float())

    def read_digest(self, path):
        dscheckpoint.inspect(path, digest=True)

    def read_diff(self, path):
        assert self.name not in dscheckpoint.diff(self.reference, path).tensors

    def read_convert_to_file(self, path):
        dscheckpoint.convert(path, self.out / "w.npz")
        self.expect_w(np.load(self.out / "w.npz")[self.name])

    def read_verify(self, path):
        for report in (dscheckpoint.verify(path), dscheckpoint.verify(path, nonfinite=True)):
            if not report.ok:
                fault = report.faults[0]
                raise self.ERRORS.get(fault.kind, dscheckpoint.Error)(fault.message)

    def read_command_verify(self, path):
        self.command("verify", path, passes=())

    def read_command_digest(self, path):
        self.command("inspect", "--digest", path)

    def read_command_diff(self, path):
        self.command("diff", path, self.reference)

    def read_command_convert(self, path):
        self.command("convert", path, self.out / "w.safetensors")

    def read_command_save(self, path):
        self.command("save", path, self.out)

    def foreign_convert_to_checkpoint(self, path):
        dscheckpoint.convert(path, self.out)
        self.expect_w(dscheckpoint.load(self.out))

    def foreign_attach(self, path):
        whole = path.parent if path.name.endswith(".json") else path
        dscheckpoint.save({}, self.out, files={"copy": whole})

    def checkpoint_copy(self, path):
        dscheckpoint.copy(path, self.out)

    def checkpoint_command_load(self, path):
        self.command("load", path, self.out)
