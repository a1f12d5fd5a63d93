"""Takes the place of Accelerate's four functions that save and load a model under FSDP2.

Those gather the state on rank 0, or write it with torch.distributed.checkpoint while training
waits. Here each rank only hands its own pieces to the save, or reads them from the checkpoint. A
state is stored under the name of the file by which Accelerate would find it, so that
`convert --native` can write that file.
"""

import contextlib
import glob
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from accelerate.utils import is_peft_model

from ..._arrays.sharded import Held, is_dtensor
from ..._errors import UsageError
from ..._loading.reader import Reader
from ..._results import StoredTensor
from .folders import PLACEHOLDER_SIZES, name_in
from .patches import LOAD_FSDP_MODEL, LOAD_FSDP_OPTIMIZER, SAVE_FSDP_MODEL, SAVE_FSDP_OPTIMIZER

# It takes the place of Accelerate's plugin where there is none; see tensor_parallel.py.
STAND_IN_PLUGIN = SimpleNamespace(
    fsdp_version=2, state_dict_type=SimpleNamespace(name="SHARDED_STATE_DICT")
)


class Slot(NamedTuple):
    """Where Accelerate keeps the state of one model or optimizer."""

    stem: str
    key: str  # of the state within a DCP folder
    number: int

    @classmethod
    def of_model(cls, number: int) -> "Slot":
        return cls("pytorch_model_fsdp", "model", number)

    @classmethod
    def of_optimizer(cls, number: int) -> "Slot":
        return cls("optimizer", "optimizer", number)

    @property
    def full(self) -> str:
        return f"{self.stem}_{self.number}.bin" if self.number else f"{self.stem}.bin"

    @property
    def sharded(self) -> str:
        return f"{self.stem}_{self.number}/.metadata"

    @property
    def names(self) -> tuple[str, str]:
        return self.sharded, self.full


def _states() -> Any:
    """Imported on use, because some builds of torch have no torch.distributed."""
    from torch.distributed.checkpoint import state_dict

    return state_dict


def _plain(optimizer: Any) -> Any:
    """torch steps a new optimizer to create its state, and Accelerate's would step the scaler."""
    while type(optimizer).__module__.startswith("accelerate."):
        optimizer = optimizer.optimizer
    return optimizer


def _model_state(model: Any, adapter_only: bool, is_full: bool) -> dict[str, Any]:
    """The two kinds of checkpoint name an adapter's weights differently."""
    is_adapter = adapter_only and is_peft_model(model)
    if is_adapter and not is_full:
        import peft

        return dict(peft.get_peft_model_state_dict(model, adapter_name=model.active_adapter))
    options = _states().StateDictOptions(ignore_frozen_params=is_adapter)
    return dict(_states().get_model_state_dict(model, options=options))


def gathered_adapter(model: Any) -> dict[str, Any]:
    """The part of a model's state from which peft writes its small file. Every rank calls it."""
    if not is_peft_model(model):
        return {}
    import peft

    state = _states().get_model_state_dict(model)
    # torch leaves a frozen weight out under one name only, and a tied embedding has two.
    parameters = model.named_parameters(remove_duplicate=False)
    frozen = {name for name, each in parameters if not each.requires_grad}
    names = _model_state(model, True, True).keys() - frozen
    # peft also saves some frozen weights, such as a resized embedding. It chooses them among
    # stand-ins, since it would gather real ones.
    stand_ins = {
        name: torch.empty(each.shape, device="meta")
        for name, each in state.items()
        if torch.is_tensor(each)
    }
    for adapter in model.peft_config:
        used = peft.get_peft_model_state_dict(model, stand_ins, adapter)
        identities = set(map(id, used.values()))
        names |= {name for name, each in stand_ins.items() if id(each) in identities}
    wanted = {name: each for name, each in state.items() if name in names}
    return {name: each.full_tensor() if is_dtensor(each) else each for name, each in wanted.items()}


def _share(state: dict[str, Any], is_main: bool) -> dict[str, Any]:
    """This rank's pieces. All else is rank 0's, as buffers may differ between the ranks."""
    share: dict[str, Any] = {}
    for key, value in state.items():
        if is_dtensor(value):
            share[key] = value
        elif isinstance(value, dict) and all(isinstance(each, str) for each in value):
            share[key] = _share(value, is_main)
        elif is_main:
            share[key] = Held(value, None)
    return share


@contextlib.contextmanager
def capturing(
    name_to_take: Callable[[Path, bool], str | None], shares: dict[str, Any]
) -> Iterator[None]:
    """Puts this rank's share of each state into `shares`, by the path of its placeholder.
    `name_to_take` is also told whether the framework has no way to write that file itself."""

    def take(
        slot: Slot, plugin: Any, accelerator: Any, folder: Any, get: Callable[[bool], Any]
    ) -> bool:
        is_full = plugin.state_dict_type.name == "FULL_STATE_DICT"
        file = Path(folder, slot.full if is_full else slot.sharded)
        name = name_to_take(file, plugin is STAND_IN_PLUGIN)
        if name is not None:
            share = _share(get(is_full), accelerator.is_main_process)
            shares[name] = share if is_full else {slot.key: share}
        return name is not None

    def save_model(
        original: Any,
        plugin: Any,
        accelerator: Any,
        model: Any,
        folder: Any,
        number: int = 0,
        adapter_only: bool = False,
    ) -> None:
        def get(is_full: bool) -> Any:
            return _model_state(model, adapter_only, is_full)

        if not take(Slot.of_model(number), plugin, accelerator, folder, get):
            original(plugin, accelerator, model, folder, number, adapter_only)

    def save_optimizer(
        original: Any,
        plugin: Any,
        accelerator: Any,
        optimizer: Any,
        model: Any,
        folder: Any,
        number: int = 0,
    ) -> None:
        def get(_: bool) -> Any:
            return _states().get_optimizer_state_dict(model, _plain(optimizer))

        if not take(Slot.of_optimizer(number), plugin, accelerator, folder, get):
            original(plugin, accelerator, optimizer, model, folder, number)

    with SAVE_FSDP_MODEL.handled_by(save_model), SAVE_FSDP_OPTIMIZER.handled_by(save_optimizer):
        yield


def _allocated(saved: Any, like: Any, targets: dict[str, Any]) -> Any:
    """An outline with tensors in place of its StoredTensors. Each is sharded as the tensor at its
    place in `like` is, and is that tensor if the dtypes agree."""
    if isinstance(saved, StoredTensor):
        if saved.name not in targets:
            if not is_dtensor(like):
                like = torch.empty(saved.shape, dtype=saved.torch_dtype, device="cpu")
            targets[saved.name] = like.to(saved.torch_dtype)
        return targets[saved.name]
    if isinstance(saved, dict):
        own = like if isinstance(like, dict) else {}
        return {key: _allocated(value, own.get(key), targets) for key, value in saved.items()}
    if type(saved) in (list, tuple):
        return type(saved)(_allocated(each, None, targets) for each in saved)
    return saved


class _Loader:
    def __init__(self, folder: Path, reader: Reader) -> None:
        self._folder, self._reader = folder, reader

    def _outline(self, slot: Slot, folder: Any) -> tuple[Any, bool] | None:
        """Also says whether it is a full state. None if Accelerate has written real files."""
        if name_in(self._folder, Path(folder, slot.full)) != slot.full:
            return None
        for name in slot.names:
            file = self._reader.files.get(name)
            if file and file.size_bytes in PLACEHOLDER_SIZES:
                saved = self._reader.outline(glob.escape(name))[name]
                return (saved, True) if name == slot.full else (saved[slot.key], False)
        return None

    def _read(self, saved: Any, like: Any) -> Any:
        targets: dict[str, Any] = {}
        state = _allocated(saved, like, targets)
        self._reader.read(targets)
        return state

    def load_model(
        self,
        original: Any,
        plugin: Any,
        accelerator: Any,
        model: Any,
        folder: Any,
        number: int = 0,
        adapter_only: bool = False,
    ) -> Any:
        if (found := self._outline(Slot.of_model(number), folder)) is None:
            return original(plugin, accelerator, model, folder, number, adapter_only)
        saved, is_full = found
        like = _model_state(model, adapter_only, is_full)
        if unmatched := sorted(like.keys() ^ saved.keys()):
            side = "checkpoint" if unmatched[0] in like else "model"
            raise UsageError(f"cannot load {folder}: the {side} lacks {unmatched[0]!r}")
        state = self._read(saved, like)
        if adapter_only and is_peft_model(model) and not is_full:
            import peft

            return peft.set_peft_model_state_dict(model, state, adapter_name=model.active_adapter)
        options = _states().StateDictOptions(strict=False)  # an adapter lacks the frozen weights
        return _states().set_model_state_dict(model, state, options=options)

    def load_optimizer(
        self,
        original: Any,
        plugin: Any,
        accelerator: Any,
        optimizer: Any,
        model: Any,
        folder: Any,
        number: int = 0,
        adapter_only: bool = False,
    ) -> None:
        if (found := self._outline(Slot.of_optimizer(number), folder)) is None:
            original(plugin, accelerator, optimizer, model, folder, number, adapter_only)
            return
        saved, optimizer = found[0], _plain(optimizer)
        # Without a state, torch creates one for every parameter, in the optimizer's own layout.
        optimizer.state.clear()
        optimizer.zero_grad()
        like = _states().get_optimizer_state_dict(model, optimizer)
        if [set(each["params"]) for each in like["param_groups"]] != [
            set(each["params"]) for each in saved["param_groups"]
        ]:
            raise UsageError(f"cannot load {folder}: its optimizer has other parameter groups")
        options = _states().StateDictOptions(strict=False)  # an unused parameter has no state
        _states().set_optimizer_state_dict(
            model, optimizer, self._read(saved, like), options=options
        )


@contextlib.contextmanager
def serving(folder: Path, reader: Reader) -> Iterator[None]:
    loader = _Loader(folder, reader)
    with (
        LOAD_FSDP_MODEL.handled_by(loader.load_model),
        LOAD_FSDP_OPTIMIZER.handled_by(loader.load_optimizer),
    ):
        yield
