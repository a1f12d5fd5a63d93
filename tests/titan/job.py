"""torchtitan's real trainer and its smallest Llama, on CPU ranks."""

import hashlib
import importlib
import json
import os
import types
import warnings
from pathlib import Path

import tokenizers
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

import dscheckpoint
from python.launch import free_address, run_ranks
from python.support import described

os.environ["TORCHDYNAMO_DISABLE"] = "1"


class _Processor(types.ModuleType):
    """What torchtitan asks of torch.cuda. The calls that torch.cpu lacks do nothing."""

    def __getattr__(self, name):
        answers = {
            "get_device_name": "cpu",
            "get_device_properties": types.SimpleNamespace(total_memory=16 << 30),
            "memory_stats": {},
            "current_device": 0,
        }
        if name in answers or not hasattr(torch.cpu, name):
            return lambda *_, **__: answers.get(name)
        return getattr(torch.cpu, name)


def _attend(query, key, value, *_, **__):
    """The attention for packed documents has no backward pass on CPUs."""
    heads_first = [each.transpose(0, 1) for each in (query, key, value)]
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(*heads_first, is_causal=True, enable_gqa=True).transpose(0, 1)


def _allow_cpus():
    """Call it before the rest of torchtitan is imported, as its modules copy these names."""
    tools = importlib.import_module("torchtitan.tools.utils")
    tools.device_type, tools.device_module = "cpu", _Processor("cpu")
    tools.get_local_device = lambda: torch.device("cpu")
    importlib.import_module("torchtitan.models.common.attention.attention").varlen_attn = _attend
    set_factor = FSDPModule.set_gradient_divide_factor

    def divide_after_the_sum(module, factor):  # gloo cannot scale while it reduces
        set_factor(module, factor)
        module.set_force_sum_reduction_for_comms(True)

    FSDPModule.set_gradient_divide_factor = divide_after_the_sum


_allow_cpus()
recipes = importlib.import_module("torchtitan_recipes.tests.models.llama3")
Ours = importlib.import_module("dscheckpoint.torchtitan").CheckpointManager
Stock = Ours.__base__


def write_assets():
    """The recipe reads its text and its tokenizer from these relative paths."""
    words = [f"word{number}" for number in range(300)]
    text, vocabulary = Path("tests/assets/c4_test"), Path("tests/assets/tokenizer")
    for folder in (text, vocabulary):
        folder.mkdir(parents=True)
    lines = (json.dumps({"text": " ".join(words[start::11])}) for start in range(len(words)))
    (text / "data.json").write_text("\n".join(lines))
    numbers = {word: number for number, word in enumerate(["<s>", "</s>", *words])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, "<s>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(vocabulary / "tokenizer.json"))
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    (vocabulary / "tokenizer_config.json").write_text(json.dumps(special))


class Stopped(Exception):
    pass


def _whole(state):
    return dict(sorted(tree_map_only(DTensor, DTensor.full_tensor, dict(state)).items()))


def _train(rank, port, out, steps, manager, layout, ema, seed_only, at_step, options):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    config = recipes.llama3_debugmodel(seq_len=16)
    config.dump_folder, config.debug.seed = out, 0
    config.training.steps, config.training.disable_cuda_graphs = steps, True
    config.training.mixed_precision_param = "float32"
    for name, value in layout.items():
        setattr(config.parallelism, name, value)
    if "pipeline_parallel_degree" in layout:
        config.parallelism.pipeline_parallel_schedule = "1F1B"
        config.parallelism.num_pp_microbatches = 2
    if ema:
        averages = importlib.import_module("torchtitan.components.optim")
        config.optim.ema = averages.EMA.Config(decays=[0.5])
    config.checkpointer = manager.Config(**{"interval": 2, "last_save_model_only": False} | options)
    trainer = config.build()
    engine, trained = trainer.engine, []
    save = engine.save_checkpoint

    def after_step(**named):
        trained.append(engine.num_completed_steps)
        at_step(rank, engine)
        return save(**named)

    engine.save_checkpoint = after_step
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:  # as torchtitan.train does
            save(last_step=True) if seed_only else trainer.train()
        except Stopped:
            pass
        except Exception:
            trainer.close()
            raise
        states = engine.checkpointer.states
        whole = {
            name: _whole(states[name].state_dict())
            for name in ("model", "optimizer", "ema")
            if name in states
        }
        trainer.close()
    dist.barrier()  # rank 0 holds the key-value store
    return types.SimpleNamespace(
        state=hash_of(whole),
        weights=whole["model"],
        first=trained[0] if trained else None,
        warned=[str(w.message) for w in caught if w.category is dscheckpoint.CheckpointWarning],
        others_warned=[str(w.message) for w in caught],
    )


def hash_of(state):
    return hashlib.sha256(repr(described(state)).encode()).hexdigest()


def outcomes(
    out,
    steps,
    *,
    ranks=2,
    manager=Ours,
    layout=None,
    ema=False,
    seed_only=False,
    until=None,
    at_step=None,
    **options,
):
    """`at_step` is called after each step, before its save. `until` stops after that step's save.
    The `options` are the checkpointer's."""

    def watch(rank, engine):
        if until is not None and engine.num_completed_steps > until:
            raise Stopped
        if at_step:
            at_step(rank, engine)

    port = free_address().rpartition(":")[2]
    job = (port, out, steps, manager, layout or {}, ema, seed_only, watch, options)
    return run_ranks(_train, ranks, *job, gloo=False, timeout=300)


def run(*positional, **named):
    """Returns rank 0's result, with the state's hash of every rank."""
    ended = outcomes(*positional, **named)
    assert all(each.value for each in ended), "".join(each.trace for each in ended)
    ended[0].value.state = [each.value.state for each in ended]
    return ended[0].value
