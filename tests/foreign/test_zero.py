"""ZeRO folders of shapes that two real ranks cannot give. test_deepspeed.py has the real ones."""

import resource
from pathlib import Path

import pytest
import safetensors.torch
import torch

from cli.program import DAMAGED, INCOMPLETE, USAGE
from python.support import assert_same
from python.zero_folders import write_zero_3

from .support import flip_inside

WEIGHTS = {f"w{i}": torch.randn(shape) for i, shape in enumerate([(5, 301), (1,), (0, 2), (997,)])}
MODEL = "run/tag/zero_pp_rank_0_mp_rank_00_model_states.pt"
OPTIMIZER = "run/tag/zero_pp_rank_{}_mp_rank_00_optim_states.pt"


@pytest.mark.linux
def test_more_ranks_than_descriptors_are_merged(cli):
    write_zero_3(WEIGHTS, Path("run"), 150)

    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))

    cli.ok("convert", "run", "out.safetensors", preexec_fn=limit)
    assert_same(safetensors.torch.load_file("out.safetensors"), WEIGHTS)


def test_a_flipped_bit_in_a_partition_is_found(cli):
    write_zero_3(WEIGHTS, Path("run"), 3)
    path = OPTIMIZER.format(1)
    flip_inside(path, torch.load(path)["optimizer_state_dict"]["fp32_flat_groups"][0])
    cli.fails(DAMAGED, "convert", "run", "out.safetensors")
    assert not Path("out.safetensors").exists()


def changed(path, change):
    state = torch.load(path)
    change(state)
    torch.save(state, path)


@pytest.mark.parametrize(
    ("harm", "code", "cause"),
    [
        (lambda: Path(OPTIMIZER.format(1)).unlink(), INCOMPLETE, "lacks zero_pp_rank_1_"),
        (lambda: torch.save({}, OPTIMIZER.format(3)), USAGE, "4 optimizer files for 3 partitions"),
        (lambda: torch.save({}, MODEL.replace("00", "01")), USAGE, "tensor or pipeline"),
        (lambda: torch.save({}, "run/tag/layer_01-model_00-model_states.pt"), USAGE, "pipeline"),
        (lambda: changed(MODEL, lambda s: s.update(ds_autoep_layers=[{}])), USAGE, "expert"),
        (
            lambda: changed(MODEL, lambda s: s["param_shapes"][0].popitem()),
            USAGE,
            "do not belong together",
        ),
        (
            lambda: changed(
                OPTIMIZER.format(2),
                lambda s: s["optimizer_state_dict"].update(fp32_flat_groups=[torch.empty(0)]),
            ),
            USAGE,
            "NVMe",
        ),
        (lambda: Path("run/latest").write_text("../elsewhere"), USAGE, "elsewhere"),
    ],
)
def test_a_layout_that_is_not_served_is_named(cli, harm, code, cause):
    write_zero_3(WEIGHTS, Path("run"), 3)
    harm()
    assert cause in cli.fails(code, "convert", "run", "out.safetensors")["cause"]


def test_a_latest_file_from_an_editor_names_its_tag(cli):
    write_zero_3(WEIGHTS, Path("run"), 2)
    Path("run/latest").write_bytes(b"\xef\xbb\xbftag\r\n")
    cli.ok("convert", "run", "out.pt")
    assert_same(dict(torch.load("out.pt")), WEIGHTS)
