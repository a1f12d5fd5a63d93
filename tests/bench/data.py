"""Real weights and real Adam state, made once from published models and then cached."""

import math
import os
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "dscheckpoint" / "bench"
WEIGHT_MODELS = ("HuggingFaceTB/SmolLM2-360M-Instruct", "facebook/bart-large-cnn")
TRAINED_MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2")
ADAM_STEPS = 4


def size_of(state):
    return sum(tensor.nbytes for tensor in state.values())


def published(model):
    return load_file(hf_hub_download(model, "model.safetensors"))


def weights():
    """1.5 GB of bf16 weights."""
    return {
        f"{index}.{name}": tensor.to(torch.bfloat16, copy=True)
        for index, model in enumerate(WEIGHT_MODELS)
        for name, tensor in published(model).items()
    }


def batches(tokenizer, length):
    text = (Path(__file__).parents[2] / "docs" / "format.md").read_text()
    return tokenizer(text, return_tensors="pt").input_ids.split(length, dim=1)


def _train(name):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    for batch in batches(AutoTokenizer.from_pretrained(name), 128)[:ADAM_STEPS]:
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    for key, parameter in model.named_parameters():
        yield key, parameter.detach().to(torch.bfloat16)
        for moment in ("exp_avg", "exp_avg_sq"):
            yield f"{key}.{moment}", optimizer.state[parameter][moment]


def training_state():
    """2.2 GB: bf16 weights, and the fp32 Adam moments after a few steps of fine-tuning."""
    path = CACHE / "training-state.safetensors"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        state = {
            f"{index}.{key}": tensor
            for index, model in enumerate(TRAINED_MODELS)
            for key, tensor in _train(model)
        }
        save_file(state, path.with_suffix(".partial"))
        path.with_suffix(".partial").rename(path)
    return {name: tensor.clone() for name, tensor in load_file(path).items()}


def like_weights(shapes):
    """bf16 tensors of these shapes, with the spread of trained weights."""
    values = torch.randn(1 << 24, generator=torch.Generator().manual_seed(0)).div_(50).bfloat16()

    def tensor(index, shape):
        count, start = math.prod(shape), index * 61
        source = values if start + count <= len(values) else values.repeat(2 + count // len(values))
        return source[start : start + count].reshape(shape)

    return {f"layers.{i}.weight": tensor(i, shape).clone() for i, shape in enumerate(shapes)}


def small_tensors(count):
    values = torch.randn(count, 64, generator=torch.Generator().manual_seed(0))
    return {f"layers.{index}.weight": row.clone() for index, row in enumerate(values)}
