"""The example loops survive kills, and their checkpoints export to transformers."""

import multiprocessing
import signal
import time
from pathlib import Path

import torch

import dscheckpoint

from ..support import ROOT, assert_same, exit_code, matches, seeded_random, steps_in, wait_until

KILLS = 8
RUN_AS_MAIN = """
import runpy, sys, torch
torch.set_num_threads(1)
sys.argv = argv
sys.stdout = open(argv[1] + ".log", "w")
runpy.run_path(argv[0], run_name="__main__")
"""


def start(example, folder, steps):
    # Each run is a fork of a process that has done the slow imports, and nothing else.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "transformers.models.gpt2.modeling_gpt2"])
    arguments = [str(ROOT / "examples" / "python" / example), folder, str(steps)]
    process = context.Process(target=exec, args=(RUN_AS_MAIN, {"argv": arguments}))
    process.start()
    return process


def last_committed(folder):
    committed = matches(f"{folder}/step-*/manifest.json")
    try:
        return max((int(path.parent.name.removeprefix("step-")) for path in committed), default=0)
    except FileNotFoundError:  # a step was deleted meanwhile
        return 0


def kill_at_random_moments_then_finish(example):
    """Returns the final state, having checked it against that of an uninterrupted run."""
    generator = seeded_random()
    kills = 0
    while kills < KILLS:
        before = last_committed("killed")
        # Should this process be held up, the run ends by itself and does not count.
        process = start(example, "killed", before + 100)
        try:
            wait_until(lambda: last_committed("killed") > before or process.exitcode)  # noqa: B023
            time.sleep(generator.uniform(0, 0.1))
        finally:
            process.kill()
        code = exit_code(process)
        assert code in (0, -signal.SIGKILL)
        kills += code != 0
    resumed_at = last_committed("killed")
    steps = resumed_at + 5
    assert exit_code(start(example, "killed", steps)) == 0
    assert Path("killed.log").read_text().startswith(f"resumed after step {resumed_at}\n")
    assert exit_code(start(example, "straight", steps)) == 0

    killed, straight = dscheckpoint.Manager("killed"), dscheckpoint.Manager("straight")
    assert {info.status for info in killed.steps()} == {"complete"}
    assert steps_in("killed") == steps_in("straight")
    step, state = killed.restore_latest()
    assert_same((step, state), straight.restore_latest())
    assert {int(each["step"]) for each in state["optimizer"]["state"].values()} == {steps}
    return state


def test_the_torch_example_ends_bit_identical_after_kills():
    kill_at_random_moments_then_finish("train.py")


def test_the_transformers_example_ends_bit_identical_and_its_model_exports(cli):
    from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

    state = kill_at_random_moments_then_finish("train_transformers.py")
    config = GPT2Config.from_pretrained("killed/model")
    trained = GPT2LMHeadModel(config).eval()
    trained.load_state_dict(state["model"])
    tokens = torch.arange(16)[None]
    latest = cli("latest", "killed")["path"]
    for folder, options in (("whole", []), ("sharded", ["--max-file-size", "40K"])):
        config.save_pretrained(folder)
        only = ["--only", "model.*", "--strip-prefix", "model."]
        cli("load", latest, f"{folder}/model.safetensors", *only, *options)
        model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values()), report
        assert model.lm_head.weight is model.transformer.wte.weight
        assert_same(dict(model.state_dict()), dict(state["model"]))
        assert torch.equal(model(tokens).logits, trained(tokens).logits)
    assert len(list(Path("sharded").glob("*.safetensors"))) > 2
    assert Path("sharded/model.safetensors.index.json").exists()
