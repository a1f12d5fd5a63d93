"""Rebuilds the values of a torch file that need a class: tensor subclasses, enums and instances.

The library reads the pickle as data, and records each such value with the name of its class. The
class must be registered, one of torch's safe globals, or an enum of a module that is already
imported. Nothing is imported, and no function that a file names is called.
"""

import enum
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from .._errors import UsageError, full_name
from .._results import Opaque
from .._state.classes import imported_class
from .._state.registry import register, registered_classes

_Fields = Mapping[str, Any]


def _find_class(name: str) -> type | None:
    if (torch := sys.modules.get("torch")) is not None:
        for entry in torch.serialization.get_safe_globals():
            cls, alias = entry if type(entry) is tuple else (entry, None)
            if isinstance(cls, type) and name == (alias or full_name(cls)):
                return cls
    if registered := [each for each in registered_classes() if full_name(each) == name]:
        return registered[0]
    found = imported_class(name)
    return found if isinstance(found, enum.EnumMeta) else None


def knows_class(name: str) -> bool:
    return _find_class(name) is not None


def _allowed_class(name: str) -> Any:
    if (cls := _find_class(name)) is None:
        raise UsageError(
            f"it needs the class {name}: import its module, and unless that is enough, pass the "
            "class to torch.serialization.add_safe_globals()"
        )
    return cls


def _set_state(instance: Any, state: Any) -> None:
    """Does what pickle's BUILD instruction does."""
    if hasattr(instance, "__setstate__"):
        instance.__setstate__(state)
        return
    attributes, slots = state if type(state) is tuple else (state, None)
    if attributes:
        vars(instance).update(attributes)
    for name, value in (slots or {}).items():
        object.__setattr__(instance, name, value)


def _instance(fields: _Fields) -> Any:
    cls = _allowed_class(fields["class"])
    if "member" in fields:
        return cls.__members__[fields["member"]]
    if isinstance(cls, enum.EnumMeta):  # more arguments would define a new enum
        (value,) = fields["call"]
        return cls(value)
    instance = cls(*fields["call"]) if "call" in fields else cls.__new__(cls, *fields["new"])
    if "state" in fields:
        _set_state(instance, fields["state"])
    return instance


def _constant(name: str) -> Any:
    if name.startswith("torch."):
        import torch

        value = vars(torch).get(name.removeprefix("torch."))
        if isinstance(value, torch.layout | torch.qscheme):
            return value
    return _allowed_class(name)


def _values_in(value: Any, seen: set[int]) -> Iterator[Any]:
    """`value`, and all that its containers and attributes hold."""
    if id(value) in seen or isinstance(value, type | enum.Enum):
        return
    seen.add(id(value))
    yield value
    items: Iterable[Any] = value.values() if isinstance(value, dict) else ()
    items = value if isinstance(value, list | tuple) else items
    for item in (*items, *getattr(value, "__dict__", {}).values()):
        yield from _values_in(item, seen)


def _as_parameter(tensor: Any, fields: _Fields) -> Any:
    import torch

    return torch.nn.Parameter(tensor, fields["requires_grad"]) if fields["parameter"] else tensor


def _subclass(fields: _Fields) -> Any:
    import torch

    cls, inner = _allowed_class(fields["class"]), list(_values_in(fields["state"], set()))
    if not issubclass(cls, torch.Tensor):
        raise UsageError(f"{fields['class']} is no subclass of torch.Tensor")
    for value in inner:
        if isinstance(value, Opaque):  # the tensor would compute with it
            _allowed_class(value.name)
            raise UsageError(f"it holds a {value.name}, which cannot be represented")
    if "data" in fields:
        tensor = fields["data"]
    else:
        # map_location has moved the inner tensors, and the wrapper follows them.
        devices = [each.device for each in inner if isinstance(each, torch.Tensor)]
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            fields["shape"],
            strides=fields["strides"],
            storage_offset=fields["offset"],
            dtype=fields["dtype"],
            layout=fields["layout"],
            device=devices[0] if devices and fields["device"] not in devices else fields["device"],
            requires_grad=fields["requires_grad"],
        )
    rebuild: Any = torch._tensor._rebuild_from_type_v2
    return _as_parameter(rebuild(lambda: tensor, cls, (), fields["state"]), fields)


def _quantized(fields: _Fields) -> Any:
    import torch

    integers, scale, zero_point = fields["integers"], fields["scale"], fields["zero_point"]
    if fields["axis"] is None:
        tensor = torch._make_per_tensor_quantized_tensor(integers, scale, zero_point)
    else:
        if type(scale) is list:  # as torch 1.3 wrote them
            scale, zero_point = torch.tensor(scale, dtype=torch.float64), torch.tensor(zero_point)
        if not len(scale) == len(zero_point) == integers.shape[fields["axis"]]:
            raise UsageError("it needs a scale and a zero point for each channel")
        tensor = torch._make_per_channel_quantized_tensor(
            integers, scale, zero_point, fields["axis"]
        )
    return _as_parameter(tensor, fields)


def register_all() -> None:
    decoders: dict[str, Callable[[Any], Any]] = {
        "instance": _instance,
        "constant": _constant,
        "subclass": _subclass,
        "quantized": _quantized,
    }
    for name, decode in decoders.items():
        # Only the conversion writes these nodes, so each has a class without instances.
        register(type(name, (), {}), f"pickle.{name}", encode=vars, decode=decode)
