"""Tiny trainings over torch's optimizers, memory layouts and dtypes, for test_resumes.py."""

import functools
import inspect
import io
from typing import NamedTuple

import torch
from torch import nn

from .support import described

STEPS = 2  # before the save, and again after the load
DTYPES = ("float32", "bfloat16", "float16", "float64", "complex64", "complex128")
OPTIMIZERS = {
    name: cls
    for name, cls in vars(torch.optim).items()
    if inspect.isclass(cls) and torch.optim.Optimizer in cls.__mro__[1:]
}


class Case(NamedTuple):
    optimizer: str
    kernel: str  # "plain", "foreach" or "fused"
    dtype: str
    seed: int


def tensors_in_each_layout(generator, dtype):
    def drawn(*shape):
        return torch.randn(shape, generator=generator, dtype=dtype)

    order = torch.randperm(4, generator=generator).tolist()
    return {
        "contiguous": drawn(5, 7),
        "transposed": drawn(7, 5).T,
        "channels_last": drawn(4, 3, 3, 2).to(memory_format=torch.channels_last),
        "channels_last_3d": drawn(2, 3, 2, 3, 2).to(memory_format=torch.channels_last_3d),
        "one_by_one": drawn(4, 3, 1, 1).to(memory_format=torch.channels_last),
        "rotated": drawn(3, 4, 5).permute(1, 2, 0),
        "shuffled": drawn(2, 3, 4, 3).permute(order),
    }


class Model(nn.Module):
    """It has a parameter in each layout. Its loss depends only on its state and the case, so every
    framework must reach the same weights. `start` chooses the initial ones."""

    def __init__(self, case, start=0):
        super().__init__()
        dtype = getattr(torch, case.dtype)
        tensors = tensors_in_each_layout(torch.Generator().manual_seed(case.seed), dtype)
        for name, tensor in tensors.items():
            if case.optimizer != "Muon" or tensor.dim() == 2:  # Muon takes only matrices
                self.register_parameter(name, nn.Parameter(tensor.add_(start)))
        self.register_buffer("calls", torch.tensor(0))
        self.seed = case.seed

    def forward(self, inputs=None):
        generator = torch.Generator().manual_seed(self.seed + int(self.calls.add_(1)))
        losses = [
            (each - torch.randn(each.shape, generator=generator).to(each.dtype))
            .abs()
            .square()
            .sum()
            for each in self.parameters()
        ]
        return sum(losses).float() / 8


def make_optimizer(case, model):
    cls = OPTIMIZERS[case.optimizer]
    taken = inspect.signature(cls).parameters
    wanted = {"lr": 0.05, "foreach": case.kernel == "foreach", "fused": case.kernel == "fused"}
    wanted |= {"momentum": 0.9, "centered": True, "amsgrad": case.seed % 2 == 0, "max_iter": 2}
    if "eps" in taken:  # the default is 0 in float16
        wanted["eps"] = 1e-3 if isinstance(taken["eps"].default, float) else (1e-3, 1e-3)
    return cls(model.parameters(), **{name: wanted[name] for name in wanted if name in taken})


class Training:
    def __init__(self, case, start=0):
        self.model = Model(case, start)
        self.optimizer = make_optimizer(case, self.model)

    def advance(self, steps=STEPS):
        def closure():
            self.optimizer.zero_grad()
            (loss := self.model()).backward()
            if isinstance(self.optimizer, torch.optim.SparseAdam):
                for each in self.model.parameters():
                    each.grad = each.grad.to_sparse()
            return loss

        for _ in range(steps):
            self.optimizer.step(closure)
        return self

    def state_dict(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])


def outcome(model, optimizer):
    """The bits of the weights and of the optimizer's state, and the strides of the latter."""
    values = {name: each.detach() for name, each in model.named_parameters()}
    for index, state in enumerate(optimizer.state.values()):
        values |= {f"{index}.{name}": each for name, each in state.items()}
    return {name: (described(each), _strides(each)) for name, each in values.items()}


def _strides(value):
    """Those of the dimensions that have more than one element, as no other has any effect."""
    pairs = zip(value.shape, value.stride(), strict=True) if torch.is_tensor(value) else ()
    return [stride for length, stride in pairs if length > 1]


def resumed(case, state):
    training = Training(case, start=1)
    training.load_state_dict(state)
    training.advance()
    return outcome(training.model, training.optimizer)


@functools.cache
def halfway(case):
    """The state to save. None if torch cannot train this case, or overflows in it."""
    try:
        training = Training(case).advance()
    except (RuntimeError, ValueError):
        return None
    is_finite = all(each.isfinite().all() for each in training.model.parameters())
    return training.state_dict() if is_finite else None


@functools.cache
def expected(case):
    """The outcome of a resume through torch.save and torch.load."""
    torch.save(halfway(case), stream := io.BytesIO())
    stream.seek(0)
    return resumed(case, torch.load(stream))


def candidates(dtype, seed):
    return [
        Case(name, kernel, dtype, seed)
        for name, cls in OPTIMIZERS.items()
        for kernel in ("plain", "foreach", "fused")
        if kernel == "plain" or kernel in inspect.signature(cls).parameters
    ]
