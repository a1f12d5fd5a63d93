"""The pause of a real Trainer for a checkpoint, with and without the adapter."""

import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import dscheckpoint.transformers

from . import data
from .measure import files_of, ratios, remove, show, sync, take_turns, wake_memory

MODEL = data.WEIGHT_MODELS[0]


def trainer(folder, rounds):
    """fp32 weights and AdamW. Each turn trains for one step, which ends with a checkpoint."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    batches = iter(data.batches(tokenizer, 32))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def contender(installed):
        def contend():
            arguments = TrainingArguments(
                folder / "run", max_steps=1, use_cpu=True, report_to=[], disable_tqdm=True
            )
            (tokens,) = next(batches)
            run = Trainer(
                model,
                arguments,
                train_dataset=[{"input_ids": tokens, "labels": tokens}],
                processing_class=tokenizer,
                optimizers=(optimizer, torch.optim.lr_scheduler.ConstantLR(optimizer, 1)),
            )
            if installed:
                dscheckpoint.transformers.install(run)
            save, moments = run._save_checkpoint, []

            def timed_save(*given):
                wake_memory(5 << 30)
                moments.append(time.perf_counter())
                save(*given)
                moments.append(time.perf_counter())

            run._save_checkpoint = timed_save
            run.train()
            sync(folder / "run")
            start, end = moments
            result = {"pause": end - start, "durable": time.perf_counter() - start}
            result["bytes"] = sum(each.stat().st_size for each in files_of(folder / "run"))
            remove(folder / "run")
            return result

        return contend

    contenders = {"stock": contender(False), "dscheckpoint": contender(True)}
    first = take_turns(contenders, 1)  # the first background save also maps its buffers
    results = take_turns(contenders, rounds)
    dscheckpoint.set_staging_limit(None)
    print(f"\n## Trainer on {MODEL}")
    for name in contenders:
        show(f"seconds of the first pause: {name}", first[name, "pause"])
        show(f"seconds of a pause: {name}", results[name, "pause"])
        show(f"seconds until it is durable: {name}", results[name, "durable"])
        show(f"GB in the folder: {name}", [each / 1e9 for each in results[name, "bytes"]])
    for measure, limit in (("pause", 0.25), ("durable", None), ("bytes", 1)):
        shares = ratios(results, ("stock", measure), ("dscheckpoint", measure))
        show(f"{measure}: dscheckpoint / stock", shares, at_most=limit)


SUITES = {"trainer": trainer}
