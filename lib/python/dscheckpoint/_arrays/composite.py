"""torch tensors that are made of other tensors: sparse ones, and subclasses such as torchao's."""

from collections.abc import Callable
from typing import Any

import torch

from .._errors import UsageError

_COMPRESSED_BY_ROW = ("crow_indices", "col_indices", "values")
_COMPRESSED_BY_COLUMN = ("ccol_indices", "row_indices", "values")
_LAYOUTS = {
    "coo": (torch.sparse_coo, ("_indices", "_values")),
    "csr": (torch.sparse_csr, _COMPRESSED_BY_ROW),
    "bsr": (torch.sparse_bsr, _COMPRESSED_BY_ROW),
    "csc": (torch.sparse_csc, _COMPRESSED_BY_COLUMN),
    "bsc": (torch.sparse_bsc, _COMPRESSED_BY_COLUMN),
}
_LAYOUT_NAMES = {layout: name for name, (layout, _) in _LAYOUTS.items()}


def _outer_traits(tensor: Any) -> dict[str, Any]:
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    return {
        "shape": list(tensor.shape),
        "requires_grad": tensor.requires_grad,
        "parameter": is_parameter,
    }


def _with_outer_traits(tensor: Any, parts: dict[str, Any]) -> Any:
    if parts["parameter"]:
        return torch.nn.Parameter(tensor, parts["requires_grad"])
    return tensor.requires_grad_() if parts["requires_grad"] else tensor


class Sparse:
    """A sparse tensor has the class of a dense one, so it is registered under this one."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor

    @classmethod
    def of(cls, tensor: Any) -> "Sparse | None":
        return cls(tensor) if tensor.layout in _LAYOUT_NAMES else None


def sparse_parts(sparse: Sparse) -> dict[str, Any]:
    tensor, layout = sparse.tensor.detach(), _LAYOUT_NAMES[sparse.tensor.layout]
    parts = {name.lstrip("_"): getattr(tensor, name)() for name in _LAYOUTS[layout][1]}
    if layout == "coo":
        parts["coalesced"] = tensor.is_coalesced()
    return {"layout": layout} | _outer_traits(sparse.tensor) | parts


def sparse_from_parts(parts: dict[str, Any]) -> Any:
    layout, names = _LAYOUTS[parts["layout"]]
    inner = [parts[name.lstrip("_")] for name in names]
    # Without the check, an index from the file could reach outside the tensor.
    if layout is torch.sparse_coo:
        tensor = torch.sparse_coo_tensor(
            inner[0],
            inner[1],
            parts["shape"],
            check_invariants=True,
            is_coalesced=parts["coalesced"],
        )
    else:
        tensor = torch.sparse_compressed_tensor(
            inner[0], inner[1], inner[2], parts["shape"], layout=layout, check_invariants=True
        )
    return _with_outer_traits(tensor, parts)


def composite_codec(cls: Any) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    """The encode and the decode of a subclass that torch can flatten."""

    def encode(tensor: Any) -> dict[str, Any]:
        if tensor.is_nested:
            raise UsageError("nested tensors are not supported; save their parts")
        names, context = tensor.__tensor_flatten__()
        inner = {name: getattr(tensor, name) for name in names}
        return _outer_traits(tensor) | {
            "strides": list(tensor.stride()),
            "context": context,
            "inner": inner,
        }

    def decode(parts: dict[str, Any]) -> Any:
        shape, strides = torch.Size(parts["shape"]), tuple(parts["strides"])
        tensor = cls.__tensor_unflatten__(parts["inner"], parts["context"], shape, strides)
        return _with_outer_traits(tensor, parts)

    return encode, decode
