"""Whole fp32 weights from a DeepSpeed checkpoint."""

import fnmatch
import importlib.util
import math
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from .._errors import IncompleteError, UsageError
from .._options import PathLike
from .._results import StoredTensor
from . import _tag as tags

# Within a ZeRO optimizer's state: the moments, which are most of a checkpoint.
_MOMENTS = ("base_optimizer_state", "optimizer_state_dict")


def latest_tag(root: Path, file_name: str = "latest") -> str | None:
    latest = root / file_name
    return latest.read_text().strip() if latest.is_file() else None


def _allocated(outline: Any, targets: dict[str, Any]) -> Any:
    if isinstance(outline, StoredTensor):
        tensor = torch.empty(outline.shape, dtype=outline.torch_dtype, device="cpu")
        return targets.setdefault(outline.name, tensor)
    if isinstance(outline, dict):
        return {key: _allocated(value, targets) for key, value in outline.items()}
    return [_allocated(each, targets) for each in outline] if type(outline) is list else outline


class _TorchWithOurLoad:
    """Its load() reads only the tensors that zero_to_fp32.py uses."""

    def __init__(self, tag: tags.Tag) -> None:
        self._reader = tag.reader
        self.outlines = tag.outlines()

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def load(self, name: str, **_: Any) -> Any:
        state = self.outlines[name]
        if name.endswith("_optim_states.pt"):
            # BF16_Optimizer has stage 1's layout, but does not say so.
            inner = ({"zero_stage": 1} | state["optimizer_state_dict"]).items()
            used = {"optimizer_state_dict": {k: v for k, v in inner if k not in _MOMENTS}}
        else:
            buffers = set(state["buffer_names"])
            used = {
                "module": {k: v for k, v in state["module"].items() if k in buffers},
                "frozen_param_fragments": state.get("frozen_param_fragments"),
            }
        return state | self.read(used)

    def read(self, outline: Any) -> Any:
        targets: dict[str, Any] = {}
        value = _allocated(outline, targets)
        self._reader.read(targets)
        return value


def _from_zero(tag: tags.Tag, exclude_frozen_parameters: bool) -> Any:
    """Runs a private copy of zero_to_fp32.py, which knows this DeepSpeed's layout of partitions."""
    spec: Any = importlib.util.find_spec("deepspeed.utils.zero_to_fp32")
    script: Any = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    script.torch = _TorchWithOurLoad(tag)
    script.print = lambda *_: None
    script.tqdm = lambda items, **_: items
    script.get_checkpoint_files = lambda folder, pattern: sorted(
        fnmatch.filter(tag.names, pattern), key=script.natural_keys
    )
    weights = script.get_fp32_state_dict_from_zero_checkpoint(
        str(tag.folder.parent), tag.folder.name, exclude_frozen_parameters
    )
    model = script.torch.outlines.get("mp_rank_00_model_states.pt")
    if model is not None and not exclude_frozen_parameters:
        # At stage 1 the script leaves frozen weights out, though the checkpoint has them.
        rest = {name: value for name, value in model["module"].items() if name not in weights}
        weights.update(script.torch.read(rest))
    return _widened(weights, {})


def _widened(weights: Any, masters: dict[int, Any]) -> Any:
    """`masters` replaces values by their identity, so that tied weights stay tied."""
    for value in weights.values():
        if id(value) not in masters:
            narrow = torch.is_tensor(value) and value.is_floating_point() and value.itemsize < 4
            masters[id(value)] = value.float() if narrow else value
    return OrderedDict((name, masters[id(value)]) for name, value in weights.items())


def _from_whole_model(state: dict[str, Any], exclude_frozen_parameters: bool) -> Any:
    module, optimizer = state["module"], state["optimizer"] or {}
    if exclude_frozen_parameters:
        raise UsageError("without ZeRO, pass exclude_frozen_parameters to save_checkpoint()")
    masters = optimizer.get("fp32_groups_flat") or optimizer.get("fp32_groups") or ()
    by_identity: dict[int, Any] = {}
    for shapes, group in zip(state["param_shapes"] or (), masters, strict=False):
        if torch.is_tensor(group):
            sizes = [math.prod(shape) for shape in shapes.values()]
            group = group[: sum(sizes)].split(sizes)
        for (name, shape), master in zip(shapes.items(), group, strict=True):
            if name in module:
                by_identity[id(module[name])] = master.detach().view(shape)
    return _widened(module, by_identity)


def fp32_state_dict(
    folder: PathLike, tag: str | None = None, exclude_frozen_parameters: bool = False
) -> Any:
    """The whole model's state_dict, with the optimizer's fp32 weights, as zero_to_fp32.py gives it.

    It needs one process and no engine. `tag` defaults to the one that `latest` names.
    """
    name = latest_tag(Path(folder)) if tag is None else str(tag)
    if name is None:
        raise IncompleteError(f"{folder} has no file named latest; give the tag")
    opened = tags.Tag(Path(folder, name))
    names = opened.names
    if any(each.startswith(("layer_", "expp_")) or "mp_rank_00" not in each for each in names):
        raise UsageError(f"{opened.folder} is split by pipeline, tensor or expert parallelism")
    if any(each.endswith("_optim_states.pt") for each in names):
        return _from_zero(opened, exclude_frozen_parameters)
    return _from_whole_model(opened.load(names[0]), exclude_frozen_parameters)
