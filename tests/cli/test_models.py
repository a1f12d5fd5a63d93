"""Published models go through save, verify and load, and come back the same."""

import json
from pathlib import Path

import huggingface_hub
import numpy
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from .files import tree
from .machine import has_direct_io, has_io_uring
from .program import WINE

pytestmark = pytest.mark.models


def download(name):
    files = ["model.safetensors", "config.json", "tokenizer.json", "merges.txt", "vocab.*"]
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=files))
    except huggingface_hub.errors.LocalEntryNotFoundError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


def assert_round_trip(cli, folder, weights):
    if not (WINE or (has_io_uring() and has_direct_io("."))):
        pytest.skip("io_uring or direct I/O is unavailable here")
    for arguments in [
        ["save", folder, "ckpt"],
        ["verify", "ckpt"],
        ["load", "ckpt", "restored"],
        ["load", "ckpt", "merged.safetensors"],
    ]:
        statistics = cli.ok(*arguments)["statistics"]
        assert statistics["backend"] == ("iocp" if WINE else "uring"), statistics
        assert statistics["direct_io"], statistics
    assert tree("restored") == tree(folder)
    with safe_open("merged.safetensors", "numpy") as merged, safe_open(weights, "numpy") as source:
        names = sorted(source.keys())
        assert sorted(merged.keys()) == names
        assert len(names) > 100
        for name in names:
            found, expected = merged.get_tensor(name), source.get_tensor(name)
            assert found.dtype == expected.dtype
            assert numpy.array_equal(found, expected), name


def test_gpt2_comes_back_with_the_same_sha256(cli):
    folder = download("openai-community/gpt2")
    assert_round_trip(cli, folder, folder / "model.safetensors")


def test_a_sharded_model_comes_back_with_the_same_sha256(cli):
    weights = download("sentence-transformers/all-MiniLM-L6-v2") / "model.safetensors"
    tensors = load_file(weights)
    # The hub's own splitter, which is what transformers uses to publish a large model.
    split = huggingface_hub.split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size="15MB",
    )
    assert len(split.filename_to_tensors) >= 4
    Path("sharded").mkdir()
    for file, names in split.filename_to_tensors.items():
        save_file({name: tensors[name] for name in names}, f"sharded/{file}", {"format": "pt"})
    index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
    Path("sharded/model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    assert_round_trip(cli, "sharded", weights)
