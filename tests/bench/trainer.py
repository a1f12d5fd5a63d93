"""The pause of a real Trainer for a checkpoint, with and without the adapter."""

import copy
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import dscheckpoint.transformers
from python.launch import results_of

from . import data
from .measure import files_of, ratios, remove, show, sync, take_turns, wake_memory

MODEL = data.WEIGHT_MODELS[0]
FSDP_MODEL = data.TRAINED_MODELS[0]


def _timed_run(run, folder, installed):
    """Trains for one step, which ends with a checkpoint."""
    if installed:
        dscheckpoint.transformers.install(run)
    save, moments = run._save_checkpoint, []

    def timed_save(*given):
        if run.accelerator.is_main_process:
            wake_memory(5 << 30)
        run.accelerator.wait_for_everyone()
        moments.append(time.perf_counter())
        save(*given)
        run.accelerator.wait_for_everyone()
        moments.append(time.perf_counter())

    run._save_checkpoint = timed_save
    run.train()
    run.accelerator.wait_for_everyone()
    sync(folder)
    start, end = moments
    result = {"pause": end - start, "durable": time.perf_counter() - start}
    result["bytes"] = sum(each.stat().st_size for each in files_of(folder))
    run.accelerator.wait_for_everyone()
    if run.accelerator.is_main_process:
        remove(folder)
    return result


def _one_step(model, batches, folder, optimizers=(None, None), **more):
    arguments = TrainingArguments(
        folder, max_steps=1, use_cpu=True, report_to=[], disable_tqdm=True, **more
    )
    (tokens,) = next(batches)
    samples = [{"input_ids": tokens, "labels": tokens}]
    return Trainer(model, arguments, train_dataset=samples, optimizers=optimizers)


def _measure(new_trainer, folder, rounds):
    def contender(installed):
        return lambda: _timed_run(new_trainer(), folder, installed)

    contenders = {"stock": contender(False), "dscheckpoint": contender(True)}
    first = take_turns(contenders, 1)  # the first background save also maps its buffers
    return first, take_turns(contenders, rounds)


def _report(title, first, results):
    print(f"\n## {title}")
    for name in ("stock", "dscheckpoint"):
        show(f"seconds of the first pause: {name}", first[name, "pause"])
        show(f"seconds of a pause: {name}", results[name, "pause"])
        show(f"seconds until it is durable: {name}", results[name, "durable"])
        show(f"GB in the folder: {name}", [each / 1e9 for each in results[name, "bytes"]])
    for measure, limit in (("pause", 0.25), ("durable", None), ("bytes", 1)):
        shares = ratios(results, ("stock", measure), ("dscheckpoint", measure))
        show(f"{measure}: dscheckpoint / stock", shares, at_most=limit)


def trainer(folder, rounds):
    """fp32 weights and AdamW."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    batches = iter(data.batches(AutoTokenizer.from_pretrained(MODEL), 32))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def new_trainer():
        schedule = torch.optim.lr_scheduler.ConstantLR(optimizer, 1)
        return _one_step(model, batches, folder / "run", (optimizer, schedule))

    _report(f"Trainer on {MODEL}", *_measure(new_trainer, folder / "run", rounds))
    dscheckpoint.set_staging_limit(None)


def _fsdp_rank(_rank, kind, folder, rounds):
    from python import trainer_jobs

    trainer_jobs.describe_launch()
    arguments = trainer_jobs.fsdp_arguments(kind)
    batches = iter(data.batches(AutoTokenizer.from_pretrained(FSDP_MODEL), 32))

    def new_trainer():
        model = AutoModelForCausalLM.from_pretrained(FSDP_MODEL, dtype=torch.float32)
        return _one_step(model, batches, folder, **copy.deepcopy(arguments))

    return _measure(new_trainer, folder, rounds)


def fsdp(folder, rounds):
    """The same under FSDP2, on two gloo ranks."""
    for kind in ("SHARDED", "FULL"):
        figures, _ = results_of(_fsdp_rank, 2, kind, folder / "run", rounds, timeout=1800)
        _report(f"Trainer on {FSDP_MODEL}, FSDP2 with {kind}_STATE_DICT", *figures)


SUITES = {"fsdp": fsdp, "trainer": trainer}
