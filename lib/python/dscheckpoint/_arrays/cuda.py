"""torch's CUDA tensors, which the library copies by itself. Importing this module imports torch."""

from typing import Any

import torch

from .. import _native


def gpu_of(tensor: Any) -> int | None:
    """The index of its NVIDIA GPU. torch's builds for AMD call their devices "cuda" too."""
    return int(tensor.get_device()) if tensor.is_cuda and torch.version.hip is None else None


def current_stream(gpu: int) -> int:
    return int(torch.cuda.current_stream(gpu).cuda_stream)


class Gpus:
    """Those of one save or load."""

    def __init__(self) -> None:
        self._transfers: dict[int, _native.CudaTransfers] = {}

    def transfers(self, gpu: int) -> _native.CudaTransfers:
        if gpu not in self._transfers:
            self._transfers[gpu] = _native.CudaTransfers(gpu, current_stream(gpu))
        return self._transfers[gpu]

    def follow_caller(self) -> None:
        for gpu, transfers in self._transfers.items():
            transfers.follow(current_stream(gpu))
