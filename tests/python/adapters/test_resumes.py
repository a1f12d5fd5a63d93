"""A resume through dscheckpoint ends in the same bits as one through torch.save and torch.load.

The cases are torch's optimizers times their kernels times the dtypes, and each case's model has a
parameter in every layout. The library's own calls take all cases, and the adapters take a sample.
DSCHECKPOINT_SEED repeats the values and the sample of a run that has failed.
"""

import functools
from pathlib import Path

import pytest

import dscheckpoint

from .. import resume_routes
from ..launch import results_of
from ..support import manifest, replace_state, seeded_random
from ..trainings import DTYPES, Case, candidates, expected, halfway, resumed

pytestmark = [
    pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore::UserWarning:lightning"),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]
SAMPLE_SIZE = 3
# The frameworks' own loops give neither LBFGS its closure nor SparseAdam its sparse gradients.
NEED_THEIR_OWN_LOOP = ("LBFGS", "SparseAdam")


def through_save(state):
    dscheckpoint.save(state, "ckpt")
    return dscheckpoint.load("ckpt")


def through_save_async(state):
    dscheckpoint.save_async(state, "ckpt").wait()
    return dscheckpoint.load("ckpt")


def through_the_stand_in(state):
    dscheckpoint.torch.save(state, "last.pt")
    return dscheckpoint.torch.load("last.pt")


def through_a_manager(state):
    with dscheckpoint.Manager("run") as run:
        run.save(1, state)
    with dscheckpoint.Manager("run") as run:
        return run.restore_latest()[1]


def assert_same_outcome(case, actual, wanted):
    assert actual.keys() == wanted.keys(), case
    assert not [name for name in wanted if actual[name] != wanted[name]], case


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_optimizer_resumes_as_through_torch_save(dtype, monkeypatch):
    cases = [each for each in candidates(dtype, seeded_random().getrandbits(30)) if halfway(each)]
    kernels = {"plain", "foreach"} | (set() if "complex" in dtype else {"fused"})
    assert {each.kernel for each in cases if each.optimizer == "AdamW"} == kernels
    assert len(cases) >= 20
    for route in (through_save, through_save_async, through_the_stand_in, through_a_manager):
        Path(route.__name__).mkdir()
        with monkeypatch.context() as patch:
            patch.chdir(route.__name__)
            states = route([halfway(each) for each in cases])
        for case, state in zip(cases, states, strict=True):
            assert_same_outcome((route.__name__, case), resumed(case, state), expected(case))


def sample(generator, dtypes=DTYPES, only_fused=False, without=()):
    """Fused AdamW in float32 with an even and an odd seed, and then cases by chance."""
    seed = generator.getrandbits(30)
    others = [
        case
        for dtype in dtypes
        for case in candidates(dtype, seed)
        if case.optimizer not in (*NEED_THEIR_OWN_LOOP, *without)
        and (case.kernel == "fused" or not only_fused)
    ]
    generator.shuffle(others)
    chosen = [Case("AdamW", "fused", "float32", seed + each) for each in (0, 1)]
    while len(chosen) < 2 + SAMPLE_SIZE:
        if halfway(case := others.pop()):
            chosen.append(case)
    return chosen


def without_strides(node):
    if isinstance(node, dict):
        return {key: without_strides(each) for key, each in node.items() if key != "strides"}
    return list(map(without_strides, node)) if isinstance(node, list) else node


def after_the_save(folder, keeps_strides):
    """Without `keeps_strides`, the checkpoints become those of a release that recorded none."""
    paths = list(Path(folder).rglob("manifest.json"))
    assert paths
    for path in () if keeps_strides else paths:
        state = without_strides(manifest(path.parent)["state"])
        replace_state(path.parent, state, writer="dscheckpoint 0.1.0")


STRIDES = pytest.mark.parametrize("keeps_strides", [True, False], ids=["strides", "no strides"])


@STRIDES
@pytest.mark.parametrize(
    "name", ["load", "manager", "stand_in", "dcp", "lightning", "fabric", "accelerate", "trainer"]
)
def test_an_adapter_resumes_as_through_torch_save(name, keeps_strides):
    # safetensors, in which Trainer and Accelerate keep the weights, has no complex128.
    dtypes = DTYPES[:-1] if name in ("accelerate", "trainer") else DTYPES
    # A plain load restores the layouts of such a checkpoint only for a fused optimizer.
    only_fused = name in ("load", "manager", "stand_in") and not keeps_strides
    for index, case in enumerate(sample(seeded_random(), dtypes, only_fused)):
        between = functools.partial(after_the_save, folder := f"{index}.ckpt", keeps_strides)
        actual = getattr(resume_routes, name)(case, folder, between)
        assert_same_outcome(case, actual, expected(case))


def resume_in_deepspeed(rank, cases, keeps_strides):
    """DeepSpeed changes the arithmetic, so the reference is its own use of torch.save."""
    for index, (case, stage) in enumerate(cases):
        between = functools.partial(after_the_save, folder := str(index), keeps_strides)
        wanted = resume_routes.deepspeed(case, f"stock{index}", int, stage, install=False)
        actual = resume_routes.deepspeed(case, folder, between, stage)
        assert_same_outcome((case, stage), actual, wanted)


@STRIDES
def test_deepspeed_resumes_as_through_its_own_engine(keeps_strides):
    generator = seeded_random()
    # DeepSpeed's own engine cannot train with the first under ZeRO, or save the second in 16 bits.
    cases = sample(generator, DTYPES[:3], without=("Muon", "Adagrad"))
    stages = [0, 1, *generator.choices(range(4), k=SAMPLE_SIZE)]
    preload = ["python.deepspeed_jobs", "torch._dynamo"]
    pairs = list(zip(cases, stages, strict=True))
    pairs.append((Case("SGD", "fused", "bfloat16", 0), 0))  # its momentum is always row-major
    results_of(resume_in_deepspeed, 1, pairs, keeps_strides, preload=preload)
