"""The ranks of test_trainer.py. It is apart, as its imports are slow."""

import os
import signal
import tempfile
import threading
import time
import warnings
from pathlib import Path
from unittest import mock

import peft
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator, ParallelismConfig
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin, ProjectConfiguration
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
from transformers.distributed import DistributedConfig

import dscheckpoint.accelerate
import dscheckpoint.transformers

from .support import described, matches, wait_until

transformers.logging.disable_progress_bar()


def describe_launch():
    """Accelerate takes the launcher's variables for signs of a process group, and of its size."""
    if dist.is_initialized():
        os.environ.update(LOCAL_WORLD_SIZE=os.environ["WORLD_SIZE"], OMP_NUM_THREADS="1")
    else:
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
            os.environ.pop(name, None)


def allow_fsdp_on_cpus():
    """Accelerate chooses FSDP only on accelerators, although torch's FSDP2 runs on gloo too."""
    original = AcceleratorState.__init__

    def initialise(self, *positional, fsdp_plugin=None, **named):
        original(self, *positional, fsdp_plugin=fsdp_plugin, **named)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    AcceleratorState.__init__ = initialise


def allow_tensor_parallelism_on_cpus():
    """Accelerate refuses it unless it counts several accelerators."""
    ParallelismConfig._validate_accelerator = lambda *_: None


def llama(lora=False, **sharding):
    """`sharding` has the sizes of a DistributedConfig. GPT-2 has no plan for tensor parallelism."""
    transformers.set_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, tie_word_embeddings=True)
    with tempfile.TemporaryDirectory() as folder:
        with mock.patch.object(transformers.PreTrainedModel, "should_save_on_this_rank"):
            transformers.LlamaForCausalLM(config).save_pretrained(folder)
        named = {"distributed_config": DistributedConfig(**sharding)} if sharding else {}
        model = transformers.LlamaForCausalLM.from_pretrained(folder, **named).train()
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")) if lora else model


def fsdp_arguments(kind):
    """`kind` is "FULL" or "SHARDED"."""
    allow_fsdp_on_cpus()
    config = {
        "version": 2,
        "state_dict_type": f"{kind}_STATE_DICT",
        "cpu_ram_efficient_loading": False,
    }
    return {"fsdp": True, "fsdp_config": config, "ddp_backend": "gloo"}


def language_model(lora=False):
    """It has tied weights, and dropout to make the random state count."""
    transformers.set_seed(0)
    sizes = {"vocab_size": 64, "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    settings = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, fan_in_fan_out=True)
    return peft.get_peft_model(model, settings) if lora else model


def samples(count=40):
    rows = torch.randint(64, (count, 16), generator=torch.Generator().manual_seed(1))
    return [{"input_ids": row, "labels": row} for row in rows]


def settings(folder, steps, **more):
    describe_launch()
    usual = {
        "use_cpu": True,
        "per_device_train_batch_size": 2,
        "save_steps": 2,
        "learning_rate": 0.01,
    }
    quiet = {"report_to": [], "disable_tqdm": True, "logging_strategy": "no"}
    return {"output_dir": folder, "max_steps": steps} | usual | quiet | more


def make_trainer(
    folder, steps, lora=False, cls=Trainer, callbacks=None, sharding=None, mesh=None, **more
):
    more |= fsdp_arguments(sharding) if sharding else {}
    arguments = TrainingArguments(**settings(folder, steps, **more))
    data = {"train_dataset": samples(), "eval_dataset": samples(4)}
    if not mesh:
        return cls(language_model(lora), arguments, callbacks=callbacks, **data)
    allow_tensor_parallelism_on_cpus()
    only_model, arguments.save_only_model = arguments.save_only_model, True
    trainer = cls(llama(lora, **mesh), arguments, callbacks=callbacks, **data)
    arguments.save_only_model = only_model
    return trainer


def fingerprint(model, optimizer):
    state = [dict(model.state_dict()), optimizer.state_dict()["state"]]
    return described(tree_map_only(DTensor, DTensor.full_tensor, state))


def kill_all_ranks(after, seconds):
    """Some time after `after` has come true."""
    processes = [os.getpid()]
    if dist.is_initialized():
        processes = [None] * dist.get_world_size()
        dist.all_gather_object(processes, os.getpid())

    def kill():
        wait_until(after)
        time.sleep(seconds)
        for process in reversed(processes):
            os.kill(process, signal.SIGKILL)

    if os.getpid() == processes[0]:
        threading.Thread(target=kill, daemon=True).start()


def our_warnings(caught):
    return [str(each.message) for each in caught if each.category is dscheckpoint.CheckpointWarning]


class AtStep(TrainerCallback):
    def __init__(self, step, act):
        self.step, self.act, self.first = step, act, None

    def on_step_begin(self, args, state, control, **_):
        self.first = self.first or state.global_step + 1
        if state.global_step + 1 == self.step:
            self.act(control)


class WithEpochMetric(Trainer):
    def evaluate(self, *_, **__):
        return {"eval_epoch": self.state.epoch}


def stop(control):
    control.should_training_stop = True


def train(rank, folder, steps, job):
    """Returns the fingerprint, the first step that it ran, and our warnings."""
    job = dict(job)
    act = stop
    if (preempted := job.pop("preempt_rank", None)) is not None:
        act = (lambda _: signal.raise_signal(signal.SIGTERM)) if rank == preempted else id
    watcher = AtStep(job.pop("until", None), act)
    installing, resume = job.pop("install", {}), job.pop("resume", None)
    kill_after = job.pop("kill_after", None)
    trainer = make_trainer(folder, steps, callbacks=[watcher], **job)
    if installing is not None:
        dscheckpoint.transformers.install(trainer, **installing)
    if kill_after is not None:
        known = set(Path(folder).glob("checkpoint-*"))
        kill_all_ranks(lambda: set(Path(folder).glob("checkpoint-*")) - known, kill_after)
        watcher.step, watcher.act = steps, lambda _: time.sleep(100)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.train(resume_from_checkpoint=resume)
    optimizer = trainer.optimizer if "deepspeed" not in job else torch.optim.SGD([torch.zeros(1)])
    if "deepspeed" in job and (full := trainer.accelerator.get_state_dict(trainer.deepspeed)):
        return described(dict(full)), watcher.first, our_warnings(caught)
    return fingerprint(trainer.model, optimizer), watcher.first, our_warnings(caught)


class Counter:
    def __init__(self):
        self.step = 0

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


def prepared(folder, sharding=None, mesh=None, **project):
    describe_launch()
    plugin = None
    if sharding:
        allow_fsdp_on_cpus()
        plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2, state_dict_type=f"{sharding}_STATE_DICT"
        )
    config = ProjectConfiguration(folder, **project)
    layout = None
    if mesh:
        allow_tensor_parallelism_on_cpus()
        layout = ParallelismConfig(**mesh)
    accelerator = Accelerator(
        cpu=True, project_config=config, fsdp_plugin=plugin, parallelism_config=layout
    )
    model = llama(**mesh) if mesh else language_model()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    accelerator.register_for_checkpointing(counter := Counter())
    return accelerator, *accelerator.prepare(model, optimizer, schedule), counter


def accelerate_loop(rank, folder, steps, job):
    """As train(), in a loop of its own."""
    accelerator, model, optimizer, schedule, counter = prepared(
        folder,
        job.get("sharding"),
        job.get("mesh"),
        automatic_checkpoint_naming=True,
        total_limit=2,
    )
    torch.manual_seed(0 if "mesh" in job else rank)
    installing = job.get("install", {})
    handle = (
        None if installing is None else dscheckpoint.accelerate.install(accelerator, **installing)
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if job.get("resume"):
            accelerator.load_state()
    if "kill_after" in job:
        known = set(matches(f"{folder}/*/*/random_states_0.pkl"))
        kill_all_ranks(
            lambda: set(matches(f"{folder}/*/*/random_states_0.pkl")) - known, job["kill_after"]
        )
    first = counter.step + 1
    while counter.step < steps:
        counter.step += 1
        if rank == job.get("preempt_rank") and counter.step == job["until"]:
            signal.raise_signal(signal.SIGTERM)
        tokens = torch.randint(64, (2, 16))
        accelerator.backward(model(tokens, labels=tokens).loss)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if "preempt_rank" in job:
            handle.save_if_preempted(counter.step)
        if counter.step % 2 == 0:
            accelerator.save_state()
    time.sleep(100 if "kill_after" in job else 0)
    result = fingerprint(accelerator.unwrap_model(model), optimizer)
    accelerator.end_training()
    return result, first, our_warnings(caught)
