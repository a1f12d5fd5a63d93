"""The code blocks of docs/guide.md do what the text around them says."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import dscheckpoint

from .. import readme
from ..launch import results_of
from ..support import TIMEOUT_SECONDS, assert_same, exit_code, started, steps_in

pytestmark = pytest.mark.xdist_group("trainer")
# Unpacking fails if the page gains a block that no test runs. A folder stands in for each bucket.
LOOP, TRAINER, RANKS, EXPORT, RECEIVE, COPY, AVERAGE, PRUNE, LEAVE, AUDIT = (
    code.replace("s3://", "buckets/") for _, code in readme.code_blocks("docs/guide.md")
)


@pytest.fixture
def shell(cli_binary):
    """Runs a block, and returns its exit code."""

    def run(code):
        path = f"{Path(cli_binary).parent}{os.pathsep}{os.environ['PATH']}"
        command = ["bash", "-ec", code]
        environment = os.environ | {"PATH": path}
        return subprocess.run(command, env=environment, timeout=TIMEOUT_SECONDS).returncode

    return run


def flip(path):
    content = bytearray(Path(path).read_bytes())
    content[len(content) // 2] ^= 1
    Path(path).write_bytes(content)


def damage_step(folder):
    flip(max(Path(folder).glob("*.shard"), key=os.path.getsize))


def new_model():
    torch.manual_seed(0)
    return torch.nn.Linear(64, 64)


def train(code, model, steps):
    """Runs a block with a training loop, and returns the number of steps that it computed."""
    optimizer = torch.optim.AdamW(model.parameters())
    computed = []

    def train_step():
        model(torch.randn(2, 64)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        computed.append(None)

    names = {"model": model, "optimizer": optimizer, "train_step": train_step, "steps": steps}
    exec(code, names | {"dscheckpoint": dscheckpoint, "torch": torch})
    return len(computed)


def test_the_loop_resumes_exactly_and_passes_over_a_damaged_step():
    uninterrupted = new_model()
    assert train(LOOP, uninterrupted, 500) == 500
    assert steps_in("runs/a") == [300, 400, 500]
    shutil.rmtree("runs")

    train(LOOP, new_model(), 250)
    assert train(LOOP, new_model(), 450) == 250
    damage_step("runs/a/step-00000400")
    resumed = new_model()
    with pytest.warns(dscheckpoint.CheckpointWarning, match="400"):
        assert train(LOOP, resumed, 500) == 200
    assert_same(resumed.state_dict(), uninterrupted.state_dict())


def run_trainer(_rank, jobs, folder, code, signal_at=None):
    """Returns the first step that it ran, and the final weights and moments."""
    watcher = jobs.AtStep(signal_at, lambda _: signal.raise_signal(signal.SIGTERM))
    trainer = jobs.make_trainer(folder, 6, callbacks=[watcher])
    exec(code, {"dscheckpoint": dscheckpoint, "trainer": trainer})
    return watcher.first, jobs.fingerprint(trainer.model, trainer.optimizer)


def test_a_preempted_trainer_goes_on_from_its_mirror_on_an_empty_disk(jobs):
    Path("buckets/runs").mkdir(parents=True)
    ((_, expected),) = results_of(run_trainer, 1, jobs, "stock", "trainer.train()", gloo=False)
    assert exit_code(started(run_trainer, 0, jobs, "out", TRAINER, 3)) == 143
    shutil.rmtree("out")
    ((first, actual),) = results_of(run_trainer, 1, jobs, "out", TRAINER, gloo=False)
    assert first == 4
    assert actual == expected


def train_sharded(_rank, size, steps):
    """Returns the number of steps that it computed, and the whole weight."""
    model = fully_shard(new_model(), mesh=init_device_mesh("cpu", (size,)))
    return train(RANKS, model, steps), model.weight.full_tensor().detach()


def test_ranks_save_one_step_that_loads_whole_and_resumes_on_another_number():
    preload = ["torch.distributed.checkpoint.state_dict", "torch._dynamo"]
    (computed, weight), _ = results_of(train_sharded, 2, 2, 100, preload=preload)
    assert computed == 100
    assert_same(dscheckpoint.load("runs/b/step-00000100")["model_state_dict"]["weight"], weight)
    for computed, resumed in results_of(train_sharded, 3, 3, 100):
        assert computed == 0
        assert_same(resumed, weight)


def test_an_export_opens_without_dscheckpoint_and_its_recipient_can_mend_it(shell):
    model = new_model()
    train(LOOP, model, 200)
    Path("models/base").mkdir(parents=True)
    Path("models/base/config.json").write_text("{}")
    assert shell(EXPORT) == 0
    sent = Path("release/model.safetensors").read_bytes()
    assert_same(
        sorted(safetensors.torch.load(sent).items()), sorted(model.bfloat16().state_dict().items())
    )

    Path("release").rename("original")
    assert shell("cp -r original release") == 0
    flip("release/model.safetensors")
    assert shell(RECEIVE) == 0
    assert Path("release/model.safetensors").read_bytes() == sent


def test_from_pretrained_opens_an_export(jobs, shell):
    model = jobs.language_model()
    with dscheckpoint.Manager("runs/a") as run:
        run.save(1, {"model": model.state_dict()})
    model.config.save_pretrained("models/base")
    assert shell(EXPORT) == 0
    opened = type(model).from_pretrained("release")
    assert_same(dict(opened.bfloat16().state_dict()), dict(model.bfloat16().state_dict()))


def test_a_copied_run_can_be_trained_on(shell):
    train(LOOP, new_model(), 100)
    assert shell(COPY) == 0
    shutil.rmtree("runs")
    assert train(LOOP.replace("runs/a", "buckets/shared/a"), new_model(), 101) == 1


def test_pruned_steps_can_be_averaged_and_the_latest_resumes(shell):
    train(LOOP, new_model(), 300)
    weights = [dscheckpoint.load(f"runs/a/step-00000{n}00")["model"]["weight"] for n in (1, 2, 3)]
    assert shell(PRUNE) == 0
    with pytest.warns(dscheckpoint.CheckpointWarning, match="pruned"):
        assert dscheckpoint.load("runs/a/step-00000100").keys() == {"model", "rng"}
    assert shell(AVERAGE) == 0
    model = new_model()
    model.load_state_dict(torch.load("mean.pt"))
    assert_same(model.weight.detach(), (sum(each.double() for each in weights) / 3).float())
    assert train(LOOP, new_model(), 301) == 1


def test_torch_and_a_stock_trainer_go_on_from_what_was_converted(jobs, shell):
    model = new_model()
    train(LOOP, model, 100)
    adapted = "dscheckpoint.transformers.install(trainer); trainer.train()"
    ((_, expected),) = results_of(run_trainer, 1, jobs, "out", adapted, gloo=False)
    assert shell(LEAVE) == 0
    assert_same(torch.load("last.pt")["model"], model.state_dict())
    resumed = "trainer.train(resume_from_checkpoint=True)"
    assert results_of(run_trainer, 1, jobs, "stock", resumed, gloo=False) == [(5, expected)]


def test_the_audit_exits_with_the_codes_that_the_guide_gives(shell):
    Path("runs").mkdir()
    assert shell(AUDIT) == 3
    train(LOOP, new_model(), 100)
    assert shell(AUDIT) == 0

    dscheckpoint.save({"w": torch.tensor([float("nan")])}, "runs/diverged")
    assert shell(AUDIT) == 1
    Path("runs/diverged/manifest.json").unlink()
    assert shell(AUDIT) == 3
    shutil.rmtree("runs/diverged")

    damage_step("runs/a/step-00000100")
    assert shell(AUDIT) == 1
    assert "dscheckpoint repair" in Path("audit.html").read_text()


def test_only_a_strict_audit_fails_on_a_file_without_checksums_until_it_is_sealed(shell):
    Path("runs").mkdir()
    safetensors.torch.save_file({"w": torch.zeros(1024)}, "runs/model.safetensors")
    flip("runs/model.safetensors")
    strict = AUDIT.strip() + " --strict"
    assert (shell(AUDIT), shell(strict)) == (0, 1)
    assert shell(f"dscheckpoint seal runs; {strict}") == 0
