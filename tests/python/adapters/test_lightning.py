"""The CheckpointIO plugin, in real Trainer and Fabric runs."""

import argparse
import contextlib
import os
import resource
import runpy
import signal
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.utils.serialization

import dscheckpoint

from ..support import (
    CRAWL,
    MIB,
    ROOT,
    assert_same,
    damage,
    exit_code,
    matches,
    names_in,
    noise,
    started,
    wait_until,
)

EXAMPLE = ROOT / "examples/python/train_lightning.py"
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning")


# Lightning takes seconds to import, which only the process that runs these tests should pay.
@pytest.fixture
def lightning():
    import lightning

    return lightning


@pytest.fixture
def adapter():
    from dscheckpoint import lightning

    return lightning


@pytest.fixture
def example():
    return argparse.Namespace(**runpy.run_path(str(EXAMPLE)))


def fit(lightning, example, epochs, plugins, resume=None, devices=1, **callback):
    torch.manual_seed(0)
    batches = torch.utils.data.DataLoader(torch.randn(16, 32), batch_size=4)
    model = example.Regressor(width=8)
    trainer = lightning.Trainer(
        max_epochs=epochs,
        plugins=plugins,
        callbacks=[lightning.pytorch.callbacks.ModelCheckpoint("run", **callback)],
        enable_checkpointing=True,
        accelerator="cpu",
        devices=devices,
        strategy="auto" if devices == 1 else "ddp_fork",
        **QUIET,
    )
    trainer.fit(model, batches, ckpt_path=resume)
    return trainer, model


def test_the_example_ends_bit_identical_after_kills(example):
    def committed_epoch():
        try:
            return dscheckpoint.load("killed/last.ckpt", only="epoch")["epoch"]
        except (dscheckpoint.IncompleteError, dscheckpoint.StorageError):
            return -1

    example.train("straight", 1)  # so that the slow imports happen once
    for _ in range(3):
        before = committed_epoch()
        process = started(example.train, "killed", 1000)
        try:
            wait_until(lambda: committed_epoch() > before or process.exitcode)  # noqa: B023
        finally:
            process.kill()
        assert exit_code(process) == -signal.SIGKILL
    epochs = committed_epoch() + 3
    example.train("killed", epochs)
    example.train("whole", epochs)
    killed, whole = (dscheckpoint.load(f"{name}/last.ckpt") for name in ("killed", "whole"))
    assert killed["global_step"] == 4 * epochs
    for part in ("state_dict", "optimizer_states", "lr_schedulers"):
        assert_same(killed[part], whole[part])


@pytest.mark.parametrize("background", [False, True])
def test_a_run_takes_over_torchs_files_rotates_and_ends_as_an_unbroken_one(
    lightning, adapter, example, background, cli
):
    plugins = [adapter.CheckpointIO(background=background)]
    options = {"save_last": True, "enable_version_counter": False}
    fit(lightning, example, 1, [], **options)
    assert Path("run/last.ckpt").is_file()
    fit(lightning, example, 3, plugins, "last", **options)
    assert names_in("run") == ["epoch=2-step=12.ckpt", "last.ckpt"]
    _, resumed = fit(lightning, example, 5, plugins, "last", **options)
    assert names_in("run") == ["epoch=4-step=20.ckpt", "last.ckpt"]
    assert cli("verify", "run/last.ckpt")["ok"]

    rebuilt = adapter.load_from_checkpoint(example.Regressor, "run/last.ckpt", rate=0.5)
    assert dict(rebuilt.hparams) == {"width": 8, "rate": 0.5}
    _, unbroken = fit(lightning, example, 5, [])
    assert_same(resumed.state_dict(), unbroken.state_dict())
    assert_same(rebuilt.state_dict(), unbroken.state_dict())


def test_two_ranks_resume_from_a_link_and_hand_their_weights_back(lightning, adapter, example):
    plugins = [adapter.CheckpointIO(background=True)]
    options = {"devices": 2, "save_last": "link", "enable_version_counter": False}
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1"):
        fit(lightning, example, 1, plugins, **options)
        assert Path("run/last.ckpt").is_symlink()
        _, resumed = fit(lightning, example, 2, plugins, "last", **options)
        assert dscheckpoint.load("run/last.ckpt")["global_step"] == 4
        _, unbroken = fit(lightning, example, 2, [], devices=2)
    assert_same(resumed.state_dict(), unbroken.state_dict())


def test_fabric_saves_and_loads_through_it(lightning, adapter):
    fabric = lightning.Fabric(accelerator="cpu", plugins=[adapter.CheckpointIO()])
    extra = lightning.fabric.utilities.AttributeDict(arguments=argparse.Namespace(rate=0.1))
    saved, loaded = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    fabric.save("ckpt", {"model": saved, "extra": extra})
    assert_same(fabric.load("ckpt", {"model": loaded}), {"extra": extra})
    assert_same(loaded.state_dict(), saved.state_dict())
    assert dscheckpoint.verify("ckpt")


def test_the_package_named_pytorch_lightning_takes_it_too(adapter):
    import pytorch_lightning

    plugin = adapter.CheckpointIO()
    assert pytorch_lightning.Trainer(plugins=[plugin], **QUIET).strategy.checkpoint_io is plugin


def test_a_killed_first_save_leaves_no_name_that_lightning_would_resume_from(adapter):
    plugin = adapter.CheckpointIO(io=CRAWL, compress="none")
    process = started(plugin.save_checkpoint, {"w": torch.zeros(16 * MIB)}, "run/hpc_ckpt_1.ckpt")
    wait_until(lambda: matches("run/.*/*.shard"))
    process.kill()
    assert exit_code(process) == -signal.SIGKILL
    assert not [name for name in names_in("run") if "ckpt" in name]
    plugin.save_checkpoint({"w": 1}, "run/hpc_ckpt_1.ckpt")
    assert names_in("run") == ["hpc_ckpt_1.ckpt"]
    assert names_in("run/hpc_ckpt_1.ckpt") == ["manifest.json"]


@pytest.mark.parametrize("background", [False, True])
def test_a_failed_save_raises_and_the_checkpoint_before_it_stays(adapter, background):
    def run():
        plugin = adapter.CheckpointIO(background=background)
        plugin.save_checkpoint({"step": 1}, "old.ckpt")
        plugin.teardown()
        resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, MIB))
        with pytest.raises(dscheckpoint.StorageError):
            plugin.save_checkpoint({"w": noise(4 * MIB)}, "new.ckpt")
            plugin.remove_checkpoint("old.ckpt")
            plugin.teardown()
        plugin.teardown()

    assert exit_code(started(run)) == 0
    assert names_in(".") == ["old.ckpt"]
    assert dscheckpoint.load("old.ckpt") == {"step": 1}


def test_a_save_beside_a_link_is_whole_before_lightning_can_move_the_link(adapter):
    plugin = adapter.CheckpointIO(background=True, io=CRAWL)
    os.symlink("a.ckpt", "last.ckpt")
    plugin.save_checkpoint({"w": noise(MIB)}, "b.ckpt")
    assert Path("b.ckpt/manifest.json").exists()


def test_it_removes_and_replaces_only_the_name_that_it_is_given(adapter):
    plugin = adapter.CheckpointIO()
    plugin.save_checkpoint({"step": 1}, "a.ckpt", {"metadata": {"note": "kept"}})
    for name in ("removed.ckpt", "replaced.ckpt"):
        os.symlink("a.ckpt", name)
    plugin.remove_checkpoint("removed.ckpt")
    plugin.remove_checkpoint("absent.ckpt")
    plugin.save_checkpoint({"step": 2}, "replaced.ckpt")
    assert names_in(".") == ["a.ckpt", "replaced.ckpt"]
    assert [plugin.load_checkpoint(name)["step"] for name in names_in(".")] == [1, 2]
    assert dscheckpoint.metadata("a.ckpt") == {"note": "kept"}

    Path("a.ckpt/notes.txt").write_text("mine")
    plugin.remove_checkpoint("a.ckpt")
    assert names_in("a.ckpt") == ["notes.txt"]


def test_damage_absence_and_urls_are_named(adapter):
    plugin, weights = adapter.CheckpointIO(), noise(5000)
    plugin.save_checkpoint({"w": weights}, f"file://{Path.cwd()}/a.ckpt")
    damage("a.ckpt", weights)
    with pytest.raises(dscheckpoint.DamagedError):
        plugin.load_checkpoint("a.ckpt")
    with pytest.raises(FileNotFoundError, match="b.ckpt"):
        plugin.load_checkpoint("b.ckpt")
    with pytest.raises(dscheckpoint.UsageError, match="URL"):
        plugin.save_checkpoint({}, "memory://folder/a.ckpt")
    with pytest.raises(dscheckpoint.UsageError, match="compress"):
        adapter.CheckpointIO(compress="gzip")


def test_a_tilde_is_the_home_folder(adapter, monkeypatch):
    monkeypatch.setenv("HOME", str(Path("home").absolute()))
    adapter.CheckpointIO().save_checkpoint({"step": 1}, "~/a.ckpt")
    assert names_in(".") == ["home"] and names_in("home") == ["a.ckpt"]


@pytest.mark.parametrize("old", ["file", "link"])
@pytest.mark.parametrize(
    ("can_swap", "victim", "step"),
    [(True, "remove", 2), (False, "rename_durably", 1), (False, "remove", 2)],
)
def test_a_kill_while_an_old_name_is_replaced_leaves_the_old_or_the_new(
    adapter, lightning, old, can_swap, victim, step
):
    from dscheckpoint import _native
    from dscheckpoint._adapters import publish

    plugin = adapter.CheckpointIO()
    plugin.save_checkpoint({"step": 1}, "first.ckpt")
    torch.save({"step": 1}, "last.ckpt") if old == "file" else os.symlink("first.ckpt", "last.ckpt")

    def save_and_die():
        if not can_swap:
            _native.exchange_durably = lambda *_: False
        module = _native if hasattr(_native, victim) else publish
        setattr(module, victim, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        plugin.save_checkpoint({"step": 2}, "last.ckpt")

    assert exit_code(started(save_and_die)) == -signal.SIGKILL
    assert plugin.load_checkpoint("last.ckpt") == {"step": step}
    assert os.path.exists("last.ckpt") or not can_swap
    callback = lightning.pytorch.callbacks.ModelCheckpoint(dirpath=".")
    found = callback._find_last_checkpoints(mock.Mock())
    assert {"step": step} in [plugin.load_checkpoint(path) for path in found]
    plugin.save_checkpoint({"step": 3}, "last.ckpt")
    assert names_in(".") == ["first.ckpt", "last.ckpt"]
    assert plugin.load_checkpoint("last.ckpt") == {"step": 3}


@pytest.mark.parametrize("background", [False, True])
def test_a_signal_handler_may_save_under_the_name_that_is_being_saved(adapter, background):
    def interrupted():
        plugin, handled = adapter.CheckpointIO(background=background, io=CRAWL), []

        def handler(*_):
            handled.append(plugin.save_checkpoint({"w": noise(9)}, "last.ckpt"))

        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        while not handled:
            plugin.remove_checkpoint("last.ckpt")
            plugin.save_checkpoint({"w": noise(8 * MIB)}, "last.ckpt")
            plugin.teardown()
        plugin.teardown()

    assert exit_code(started(interrupted)) == 0
    assert names_in(".") == ["last.ckpt"] and dscheckpoint.verify("last.ckpt").ok


class Configured:
    """A mixin, as Lightning is imported late."""

    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters(config)
        self.layer = torch.nn.Linear(32, self.hparams.model.width)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def test_a_dictconfig_of_hyperparameters_resumes_and_rebuilds_the_model(lightning, adapter):
    from omegaconf import DictConfig

    config = DictConfig({"width": 4, "model": {"width": "${width}", "names": ["a", "b"]}})
    cls = type("Module", (Configured, lightning.LightningModule), {})
    example = argparse.Namespace(Regressor=lambda width: cls(config))
    options = {"save_last": True, "enable_version_counter": False}
    fit(lightning, example, 1, [adapter.CheckpointIO()], **options)
    _, resumed = fit(lightning, example, 2, [adapter.CheckpointIO()], "last", **options)
    rebuilt = adapter.load_from_checkpoint(cls, "run/last.ckpt")
    assert type(rebuilt.hparams) is DictConfig and rebuilt.hparams == config
    _, unbroken = fit(lightning, example, 2, [])
    assert_same(resumed.state_dict(), unbroken.state_dict())
    assert_same(rebuilt.state_dict(), unbroken.state_dict())


def test_a_checkpoint_cannot_choose_a_class_for_lightning_to_call(adapter, example):
    state = {"hyper_parameters": {}, "hparams_type": torch.nn.Linear}
    adapter.CheckpointIO().save_checkpoint(state, "a.ckpt")
    with pytest.raises(dscheckpoint.UsageError, match="hparams_type.*Linear"):
        adapter.load_from_checkpoint(example.Regressor, "a.ckpt")


@pytest.mark.parametrize("cover", ["crc", "seal"])
def test_a_torch_file_with_a_flipped_bit_is_refused(adapter, example, cover):
    weights, plugin = noise(5000), adapter.CheckpointIO()
    Path("run").mkdir()
    with torch.utils.serialization.config.patch({"save.compute_crc32": cover == "crc"}):
        torch.save({"w": torch.from_numpy(weights)}, path := Path("run/old.ckpt"))
    if cover == "seal":
        dscheckpoint.seal("run")
    assert_same(plugin.load_checkpoint(path), {"w": torch.from_numpy(weights)})
    content = bytearray(path.read_bytes())
    content[content.index(weights.tobytes())] ^= 1
    path.write_bytes(content)
    with pytest.raises(dscheckpoint.DamagedError):
        plugin.load_checkpoint(path)
    with pytest.raises(dscheckpoint.DamagedError):
        adapter.load_from_checkpoint(example.Regressor, path)


def test_a_torch_file_of_any_class_loads_if_weights_only_is_off(adapter):
    torch.save({"layer": torch.nn.Linear(2, 3)}, "old.ckpt")
    assert (
        adapter.CheckpointIO().load_checkpoint("old.ckpt", weights_only=False)["layer"].bias.numel()
        == 3
    )


@pytest.mark.parametrize("fails", [False, True])
def test_under_lightnings_async_wrapper_the_old_checkpoint_outlasts_the_next_save(
    lightning, adapter, fails
):
    plugin = adapter.CheckpointIO(io=CRAWL)
    plugin.save_checkpoint({"step": 1}, "old.ckpt")
    wrapper = lightning.pytorch.plugins.AsyncCheckpointIO(plugin)
    release = threading.Event()
    wrapper._ensure_setup()
    wrapper._executor.submit(release.wait, 60)
    wrapper.save_checkpoint({"step": object() if fails else 2}, "new.ckpt")
    wrapper.remove_checkpoint("old.ckpt")
    before = names_in(".")
    release.set()
    with pytest.raises(dscheckpoint.UsageError) if fails else contextlib.nullcontext():
        wrapper.teardown()
    assert (before, names_in(".")) == (["old.ckpt"], ["old.ckpt" if fails else "new.ckpt"])


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("FSDPStrategy", {"state_dict_type": "full"}),
        ("ModelParallelStrategy", {"save_distributed_checkpoint": False}),
    ],
)
def test_a_strategy_that_could_not_resume_is_refused_at_its_first_save(
    lightning, adapter, name, settings
):
    strategy = getattr(lightning.pytorch.strategies, name)(**settings)
    strategy.checkpoint_io = adapter.CheckpointIO()
    with pytest.raises(dscheckpoint.UsageError, match=name):
        strategy.save_checkpoint({"step": 1}, "a.ckpt")
    assert names_in(".") == []


def test_a_failed_background_save_is_raised_by_its_own_plugin_and_not_by_another(adapter):
    def run():
        first, second = (adapter.CheckpointIO(background=True) for _ in range(2))
        resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, MIB))
        second.save_checkpoint({"step": 1}, "old.ckpt")
        first.save_checkpoint({"w": noise(4 * MIB)}, "failed.ckpt")
        second.remove_checkpoint("old.ckpt")
        second.teardown()
        second.save_checkpoint({"step": 2}, "new.ckpt")
        second.teardown()
        with pytest.raises(dscheckpoint.StorageError):
            first.teardown()

    assert exit_code(started(run)) == 0
    assert names_in(".") == ["new.ckpt"]


def test_a_run_that_leaves_half_way_ends_as_one_that_never_came(lightning, adapter, example, cli):
    trainer, _ = fit(lightning, example, 2, [adapter.CheckpointIO()])
    cli("convert", trainer.checkpoint_callback.best_model_path, "stock.ckpt", "--native")
    assert torch.load("stock.ckpt", weights_only=True)["global_step"] == 8
    (left, model), (stayed, expected) = (
        fit(lightning, example, 4, [], resume) for resume in ("stock.ckpt", None)
    )
    assert_same(model.state_dict(), expected.state_dict())
    assert_same(left.optimizers[0].state_dict(), stayed.optimizers[0].state_dict())
