"""The ranks of test_deepspeed.py. It is apart, so that collecting tests imports no DeepSpeed."""

import contextlib
import dataclasses
import importlib
import os
import resource
import runpy
import signal
import threading
from pathlib import Path
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from torch import nn

import dscheckpoint
from dscheckpoint import _native
from dscheckpoint import deepspeed as adapter
from dscheckpoint.deepspeed._tag import Tag

from .support import CRAWL, ROOT, assert_same, damage, matches, names_in, noise, wait_until

# This op for collectives would be compiled on the spot, for minutes.
importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
# Each rank would import this, and its unused torch.compile takes seconds.
with mock.patch("torch.compile", lambda *_, **__: lambda function: function):
    importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")
# torch computes in fp16 on any CPU, and DeepSpeed only allows it where that is fast.
type(deepspeed.get_accelerator()).is_fp16_supported = lambda _: True

PRECISIONS = {
    "fp32": {},
    "bf16": {"bf16": {"enabled": True}},
    "bf16-sums": {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}},
    "fp16": {"fp16": {"enabled": True, "initial_scale_power": 4, "loss_scale_window": 2}},
}


class Model(nn.Module):
    """It has tied and frozen weights, a buffer, and sizes that two ranks do not divide."""

    def __init__(self):
        super().__init__()
        self.first, self.frozen, self.last = nn.Linear(7, 7), nn.Linear(7, 7), nn.Linear(7, 7)
        self.last.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.register_buffer("scale", torch.rand(7))

    def forward(self, inputs):
        hidden = self.frozen(self.first(inputs).tanh()) * self.scale.to(inputs.dtype)
        return self.last(hidden).float().square().mean()


def start(stage, precision="bf16", seed=0, install=True, make=Model, **more):
    deepspeed.init_distributed("gloo")
    torch.manual_seed(seed)
    model = make()
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 1000,
            "allgather_bucket_size": 1000,
        },
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-2, "torch_adam": True}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 9, "warmup_max_lr": 0.1}},
        **PRECISIONS[precision],
        **more,
    }
    trained = [each for each in model.parameters() if each.requires_grad]
    engine, *_ = deepspeed.initialize(model=model, model_parameters=trained, config=config)
    if install:
        adapter.install(engine, timeout=60)
    return engine


def advance(engine, steps):
    for _ in range(steps):
        generator = torch.Generator().manual_seed(2 * engine.global_steps + dist.get_rank())
        inputs = torch.randn(2, 7, generator=generator).to(next(engine.parameters()).dtype)
        if isinstance(engine, deepspeed.PipelineEngine):
            engine.train_batch(iter([(inputs, inputs)]))
        else:
            engine.backward(engine(inputs))
            engine.step()


def weights(engine):
    with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
        return {name: value.clone() for name, value in engine.module.state_dict().items()}


def check_resume(folder, **settings):
    """Returns the engine that went on without a break, and its weights when it saved."""
    unbroken = start(**settings)
    advance(unbroken, 3)
    assert unbroken.save_checkpoint(folder, client_state={"seen": (1, b"two")})
    saved = weights(unbroken)
    resumed = start(**settings, seed=1)
    path, client = resumed.load_checkpoint(folder)
    assert (Path(path).parent, client["seen"]) == (Path(folder, "global_step3"), (1, b"two"))
    advance(unbroken, 3)
    advance(resumed, 3)
    assert_same(weights(resumed), weights(unbroken))
    assert any(not torch.equal(value, saved[name]) for name, value in weights(resumed).items())
    assert dscheckpoint.verify(Path(path).parent)
    return saved


def resume_at_each_stage(cases):
    for stage, precision in cases:
        folder, stock = f"{stage}-{precision}", f"{stage}-{precision}-stock"
        saved = check_resume(folder, stage=stage, precision=precision)
        assert names_in(folder) == ["global_step3", "latest"]

        ours = adapter.fp32_state_dict(folder)
        assert {value.dtype for value in ours.values()} == {torch.float32}
        assert ours["first.weight"].data_ptr() == ours["last.weight"].data_ptr()
        assert_same({name: ours[name].to(value.dtype) for name, value in saved.items()}, saved)
        if precision != "fp32":
            assert not torch.equal(ours["last.bias"], saved["last.bias"].float())
        if stage > 0 and precision != "bf16-sums":  # the script refuses that optimizer
            twin = start(stage, precision, install=False)
            advance(twin, 3)
            twin.save_checkpoint(stock)
            for name, value in get_fp32_state_dict_from_zero_checkpoint(stock).items():
                assert_same(ours[name], value.detach().float())
            trained = adapter.fp32_state_dict(folder, "global_step3", True)
            assert "frozen.bias" not in trained and "last.bias" in trained
            assert_same(adapter.fp32_state_dict(stock), ours)
        leave(folder, stage, precision)


def on_rank_0(work):
    dist.barrier()
    if dist.get_rank() == 0:
        work()
    dist.barrier()


def leave(folder, stage, precision):
    """DeepSpeed's own engine goes on from a converted tag as from its own."""
    on_rank_0(lambda: dscheckpoint.convert(folder, f"{folder}-left", native=True))
    never_came = start(stage, precision, install=False)
    advance(never_came, 6)
    left = start(stage, precision, seed=1, install=False)
    left.load_checkpoint(f"{folder}-left")
    advance(left, 3)
    assert_same(weights(left), weights(never_came))


def export_for_from_pretrained():
    import transformers

    sizes = {"vocab_size": 63, "n_positions": 7, "n_embd": 6, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    tokens = torch.arange(7)[None]
    for stage, install in ((3, False), (3, True), (2, False)):
        engine = start(
            stage, "fp32", install=install, make=lambda: transformers.GPT2LMHeadModel(config)
        )
        for _ in range(2):
            engine.backward(engine(tokens, labels=tokens).loss)
            engine.step()
        engine.save_checkpoint(folder := f"{stage}-{install}")

        def export(folder=folder):
            config.save_pretrained("base")
            dscheckpoint.convert(folder, f"{folder}-release", config_from="base")

        on_rank_0(export)
        opened = transformers.GPT2LMHeadModel.from_pretrained(f"{folder}-release")
        with torch.no_grad():
            engine.eval()
            assert_same(opened(tokens).logits, engine(tokens).logits)


class WithExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(7, 7)
        self.experts = MoE(7, nn.Linear(7, 7), 2, ep_size=2, min_capacity=0, use_rts=False)

    def forward(self, inputs):
        return self.experts(self.first(inputs))[0].square().mean()


def pipeline():
    layers = [nn.Linear(7, 7) for _ in range(4)]
    return deepspeed.PipelineModule(layers, num_stages=2, loss_fn=nn.MSELoss())


def resume_split(kind):
    check_resume(
        "run", stage=0, precision="fp32", make={"experts": WithExperts}.get(kind, pipeline)
    )
    with pytest.raises(dscheckpoint.UsageError, match="parallelism"):
        adapter.fp32_state_dict("run")


def run_example():
    start(0)  # for its environment
    train = runpy.run_path(str(ROOT / "examples/python/train_deepspeed.py"))["train"]
    train("broken", 3)
    train("broken", 6)
    train("unbroken", 6)


def on_rank(rank, context):
    return context if dist.get_rank() == rank else contextlib.nullcontext()


@contextlib.contextmanager
def small_disk(size_bytes):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def fail_in_each_phase():
    """Every rank must raise, stay in step with the other, and still find the earlier save."""
    engine = start(3)
    advance(engine, 1)
    engine.save_checkpoint("run", "kept")
    kept = weights(engine)
    full = OSError(28, "No space left on device")

    def fails(kind, pattern, tag, **arguments):
        advance(engine, 1)
        with pytest.raises(kind, match=pattern):
            engine.save_checkpoint("run", tag, **arguments)
        assert Path("run/latest").read_text() == "kept"
        engine.load_checkpoint("run")
        assert_same(weights(engine), kept)

    for rank in (0, 1):
        for tag, size in (("new", 10), ("kept", 8192)):  # the stand-ins fail, or the shards
            with on_rank(rank, small_disk(size)):
                fails(
                    dscheckpoint.StorageError,
                    "too large|disk may be full",
                    tag,
                    client_state={"x": noise(9000)},
                )
        odd = {"odd": object()} if dist.get_rank() == rank else {}
        fails(dscheckpoint.UsageError, "odd", "kept", client_state=odd)
        in_deepspeed = mock.patch.object(engine, "_get_buffer_names", side_effect=full)
        with on_rank(rank, in_deepspeed):
            fails(Exception, "No space", "kept")
    fails(dscheckpoint.UsageError, "the tag is 'rank0' on rank 0", f"rank{dist.get_rank()}")
    with on_rank(0, mock.patch.object(_native, "rename_durably", side_effect=full)):
        fails(OSError, "No space", "unnamed")
    with pytest.raises(dscheckpoint.IncompleteError):
        engine.load_checkpoint("run", "new")
    engine.save_checkpoint("run", "new", save_latest=False)
    assert Path("run/latest").read_text() == "kept"
    engine.save_checkpoint("run", "new")
    assert Path("run/latest").read_text() == "new"


def meet_damage_on_one_rank():
    engine = start(3)
    engine.save_checkpoint("run", "a", client_state={"x": noise(300_000, dist.get_rank())})
    engine.save_checkpoint("run", "b")
    advance(engine, 1)
    before = weights(engine)
    if dist.get_rank() == 0:
        damage("run/a", noise(300_000, 1))
        os.remove("run/b/zero_pp_rank_1_mp_rank_00_model_states.pt")
    dist.barrier()
    for tag in "ab":
        with pytest.raises(dscheckpoint.DamagedError):
            engine.load_checkpoint("run", tag)
    with pytest.raises(dscheckpoint.IncompleteError, match="same files"):
        engine.load_checkpoint("run", "absent" + str(dist.get_rank()))
    assert engine.load_checkpoint("elsewhere") == (None, None)
    assert engine.global_steps == 1
    assert_same(weights(engine), before)


def load_weights_alone():
    engine = start(2)
    advance(engine, 1)
    engine.save_checkpoint("run")
    fresh = start(2, seed=1)
    with mock.patch.object(Tag, "load_from", autospec=True, side_effect=Tag.load_from) as load:
        fresh.load_checkpoint("run", load_module_only=True)
    assert [call.args[2] for call in load.call_args_list] == [["mp_rank_00_model_states.pt"]]
    assert_same(weights(fresh), weights(engine))


def flip(path, values):
    content = bytearray(Path(path).read_bytes())
    content[content.index(bytes(values)[:32])] ^= 1
    Path(path).write_bytes(content)


def refuse_damage(engine, tag, path, values):
    """Rank 0 flips a bit of `values` in `path`. No rank may load the tag, or change its model."""
    advance(engine, 1)
    before = weights(engine)
    if dist.get_rank() == 0:
        flip(path, values)
    dist.barrier()
    with pytest.raises(dscheckpoint.DamagedError, match=Path(path).name):
        engine.load_checkpoint("run", tag)
    assert_same(weights(engine), before)


def check_offloaded_files():
    """The offload itself needs two compiled ops, so files stand in for its copy."""
    engine, rank = start(0), dist.get_rank()
    own = Path(f"run/tag/offloaded_tensors/rank{rank:02}/1.tensor.swp")
    own.parent.mkdir(parents=True)
    own.write_bytes(noise(5000, rank))
    engine.save_checkpoint("run", "tag")
    assert own.read_bytes() == noise(5000, rank).tobytes()
    engine.load_checkpoint("run", "tag")
    refuse_damage(engine, "tag", "run/tag/offloaded_tensors/rank01/1.tensor.swp", noise(5000, 1))
    assert not dscheckpoint.verify("run/tag")


def check_stock_files():
    values = noise(5000)
    name = "mp_rank_00_model_states.pt"
    for tag, has_crcs in (("plain", True), ("sealed", False)):
        stock, engine = start(2, install=False), start(2, seed=1)
        torch.serialization.set_crc32_options(has_crcs)
        stock.save_checkpoint("run", tag, client_state={"x": torch.from_numpy(values)})
        if dist.get_rank() == 0 and not has_crcs:
            dscheckpoint.seal(f"run/{tag}")
        dist.barrier()
        engine.load_checkpoint("run", tag)
        refuse_damage(engine, tag, f"run/{tag}/{name}", values)
        with pytest.raises(dscheckpoint.DamagedError):
            engine.checkpoint_engine.load(f"run/{tag}/{name}")


def save_through_a_subclass():
    class Annotated(deepspeed.DeepSpeedEngine):
        def save_checkpoint(self, note, **named):
            self.note = note
            super().save_checkpoint("run", **named)
            return dscheckpoint.verify(f"run/{Path('run/latest').read_text()}").ok

        def _save_zero_checkpoint(self, folder, tag):
            super()._save_zero_checkpoint(folder, tag)
            path = Path(folder, tag, f"note{self.global_rank}.pt")
            self.checkpoint_engine.save({"note": self.note}, path)
            assert torch.load(path) == {"note": self.note}

    engine = start(2, install=False)
    engine.__class__ = Annotated
    adapter.install(engine)
    for note in ("first", "second"):
        assert engine.save_checkpoint(note, tag="tag")
    assert engine.load_checkpoint("run")[0] is not None
    assert engine.checkpoint_engine.load("run/tag/note1.pt") == {"note": "second"}


def save_as_older_releases_do():
    """DeepSpeed gave create() a bare tag until 0.17.0, and commit() one for some releases more."""
    for methods in (["create", "commit"], ["commit"]):
        engine, folder = start(2), "-".join(methods)
        for name in methods:
            method = getattr(engine.checkpoint_engine, name)
            setattr(engine.checkpoint_engine, name, lambda info, call=method: call(info.tag))
        advance(engine, 1)
        engine.save_checkpoint(folder)
        resumed = start(2, seed=1)
        resumed.load_checkpoint(folder)
        assert_same(weights(resumed), weights(engine))


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def live_beside_torch_files():
    stock = start(2, install=False)
    advance(stock, 2)
    stock.save_checkpoint("run", "code", client_state={"x": RunsCode()})
    stock.save_checkpoint("run", "old")
    settings = {"block_size": 8192, "queue_depth": 3, "intra_op_parallelism": 2}
    engine = start(2, seed=1, aio=settings | {"single_submit": True, "overlap_events": False})
    with pytest.raises(Exception, match="Weights only load failed"):
        engine.load_checkpoint("run", "code")
    assert not os.path.exists("ran")
    engine.load_checkpoint("run")
    with pytest.raises(dscheckpoint.ExistsError, match="without dscheckpoint"):
        engine.save_checkpoint("run", "old")
    advance(stock, 1)
    advance(engine, 1)
    assert_same(weights(engine), weights(stock))

    with mock.patch.object(adapter._api, "save", wraps=adapter._api.save) as save:
        engine.save_checkpoint("run", "new")
    expected = dscheckpoint.IoOptions("auto", 8192, 6, 2, batch_submit=False, overlap=False)
    assert save.call_args.kwargs["io"] == expected

    stock.save_checkpoint("run", "new")  # over ours, whose manifest is then out of date
    for name, value in get_fp32_state_dict_from_zero_checkpoint("run", "new").items():
        assert_same(adapter.fp32_state_dict("run", "new")[name], value.detach().float())
    other = start(3)
    before = set(Path("run/old").glob("*.pt"))
    with pytest.raises(dscheckpoint.ExistsError):
        other.save_checkpoint("run", "old")
    assert set(Path("run/old").glob("*.pt")) == before

    other.save_checkpoint("run", "reused")
    engine.save_checkpoint("run", "reused")
    assert len(list(Path("run/reused").glob("*_model_states.pt"))) == 1

    assert engine.save_16bit_model("export")
    dist.barrier()
    assert_same(dict(torch.load("export/pytorch_model.bin")), weights(engine))
    with pytest.raises(dscheckpoint.UsageError, match="already"):
        adapter.install(engine)
    with pytest.raises(dscheckpoint.UsageError, match="share one folder"):
        start(0, checkpoint={"use_node_local_storage": True})


def die(*_, **__):
    os.kill(os.getpid(), signal.SIGKILL)


def be_killed(victim, phase):
    """Saves step 1, and loses a rank while it saves step 2 over it. The other must raise."""
    folder, engine = f"{phase}-{victim}", start(3)
    advance(engine, 1)
    engine.save_checkpoint(folder, "last")
    advance(engine, 1)
    shards = set(Path(folder, "last").glob("*.shard"))
    ours = engine.checkpoint_engine
    ours._group = dscheckpoint.Group(rank=dist.get_rank(), size=2, job=folder, timeout=1)
    extra = None
    if dist.get_rank() == victim:
        if phase == "starting":
            ours.create = die
        elif phase == "arriving":
            adapter._api.save = die
        elif phase == "writing":
            extra = noise(64 << 20)
            ours._options = dataclasses.replace(ours._options, io=CRAWL)

            def die_while_writing():
                wait_until(lambda: any(has_grown(each) for each in matches(f"{folder}/*/*.shard")))
                die()

            def has_grown(shard):
                return shard not in shards and os.path.getsize(shard) > 1 << 20

            threading.Thread(target=die_while_writing, daemon=True).start()
        else:
            save = adapter._api.save
            adapter._api.save = lambda *given, **named: die(save(*given, **named))
    engine.save_checkpoint(folder, "last", client_state={"extra": extra})


def steps_found(folders):
    found = []
    engine = start(3)
    for folder in folders:
        engine.load_checkpoint(folder)
        found.append(engine.global_steps)
        engine.save_checkpoint(folder, "last")
    return found


def save_stock_tags():
    for stage in range(4):
        start(stage, install=False).save_checkpoint("stock", f"stage{stage}")
