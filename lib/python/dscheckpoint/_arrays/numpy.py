"""NumPy arrays, scalars and dtypes."""

import math
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from .._errors import UsageError, warn
from .adapter import Allocation, ArrayAdapter, Node
from .strides import Strides, in_order_of, row_major, to_record
from .tensors import Shape, View, repeated

_OWN = {
    "BOOL": "bool",
    "U8": "uint8",
    "I8": "int8",
    "U16": "uint16",
    "I16": "int16",
    "U32": "uint32",
    "I32": "int32",
    "U64": "uint64",
    "I64": "int64",
    "F16": "float16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
    "C128": "complex128",
}
_FROM_ML_DTYPES = {
    "BF16": "bfloat16",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}
_STORED_BY_NAME = {name: stored for stored, name in (_OWN | _FROM_ML_DTYPES).items()}
_STORED_BY_DTYPE: dict[Any, str] = {np.dtype(name): stored for stored, name in _OWN.items()}


def stored_dtype(dtype: Any) -> str | None:
    """None for a dtype that is stored as bytes, such as strings, dates and records."""
    return _STORED_BY_DTYPE.get(dtype) or _STORED_BY_NAME.get(dtype.name)


def numpy_dtype(stored: str) -> Any:
    if stored in _OWN:
        return np.dtype(_OWN[stored])
    if stored not in _FROM_ML_DTYPES:
        raise UsageError(f"NumPy has no dtype for {stored}")
    try:
        import ml_dtypes
    except ModuleNotFoundError:
        raise UsageError(f"NumPy needs the ml_dtypes package for {stored}") from None
    return np.dtype(getattr(ml_dtypes, _FROM_ML_DTYPES[stored]))


def describe_dtype(dtype: Any) -> Any:
    """Plain values from which `restore_dtype` gives back the same dtype."""
    if dtype.name in _FROM_ML_DTYPES.values():
        return _STORED_BY_NAME[dtype.name]
    if not dtype.hasobject and dtype.isbuiltin != 2:
        description = dtype_to_descr(dtype)
        if descr_to_dtype(description) == dtype:
            return description
    raise UsageError(f"the NumPy dtype {dtype} cannot be saved without pickle")


def check_metadata(dtype: Any) -> None:
    if dtype.metadata:
        warn(f"the metadata of a NumPy dtype {dtype} is not saved")


def restore_scalar(raw: bytes, dtype: Any) -> Any:
    # An array would drop the NULs at the end of a string.
    if dtype.kind == "S":
        return np.bytes_(raw)
    if dtype.kind == "U":
        return np.str_(raw.decode("utf-32-le", "surrogatepass"))
    return np.frombuffer(bytearray(raw), dtype)[0] if raw else dtype.type()


def restore_dtype(description: Any) -> Any:
    if isinstance(description, str) and description in _FROM_ML_DTYPES:
        return numpy_dtype(description)
    dtype = descr_to_dtype(description)
    # Stored bytes taken for pointers would crash the process.
    if dtype.hasobject:
        raise UsageError("it is an array of Python objects, which is never loaded")
    return dtype


def _view(array: Any) -> View:
    address = array.ctypes.data
    dtype = stored_dtype(array.dtype)
    shape = array.shape if dtype else (*array.shape, array.itemsize)
    memory, repeats = address, None
    if not array.flags.c_contiguous and array.nbytes:
        memory = (address, array.itemsize, array.shape, array.strides)
        reach = sum(abs(step) * (n - 1) for step, n in zip(array.strides, array.shape, strict=True))
        repeats = repeated(array.nbytes, reach + array.itemsize)
    identity = (address, array.dtype, array.shape, array.strides) if array.nbytes else None
    return View(dtype or "U8", shape, array.nbytes, memory, array, identity, None, repeats)


def _needs_swapping(array: Any) -> bool:
    return not array.dtype.isnative and stored_dtype(array.dtype) is not None


def source(array: Any) -> View:
    view = _view(array)  # first, since it refuses a view that is too large to copy
    return _view(array.astype(array.dtype.newbyteorder("="))) if _needs_swapping(array) else view


def target(array: Any) -> View:
    if not array.flags.writeable:
        raise UsageError("the target array is read-only")
    if array.dtype.hasobject:
        raise UsageError("the target array holds Python objects")
    if (
        any(step == 0 and n > 1 for step, n in zip(array.strides, array.shape, strict=True))
        and array.size
    ):
        raise UsageError("the target is broadcast, so its elements share memory")
    view = _view(array)
    if _needs_swapping(array):
        return view._replace(finish=lambda: array.byteswap(inplace=True))
    return view


def _laid_over(flat: Any, shape: Shape, strides: Strides) -> Any:
    return np.ndarray(shape, flat.dtype, flat, 0, [step * flat.itemsize for step in strides])


class NumpyAdapter(ArrayAdapter):
    tag = "array"

    def source(self, array: Any) -> View:
        return source(array)

    def stored_dtype(self, dtype: Any) -> str:
        stored = stored_dtype(np.dtype(dtype))
        if stored is None:
            raise UsageError(f"an array of {dtype} cannot be saved in pieces")
        return stored

    def recorded_dtype(self, array: Any) -> Any:
        if not array.dtype.isnative or stored_dtype(array.dtype) is None:
            return array.dtype
        check_metadata(array.dtype)
        return None

    def assign(self, array: Any, values: Any) -> None:
        array[...] = values

    def strides(self, array: Any) -> Strides | None:
        if not array.nbytes:
            return None
        width = array.itemsize
        if any(step % width for step in array.strides):  # as in a field of a record
            return to_record(array.shape, in_order_of(array.shape, array.strides))
        return to_record(array.shape, tuple(step // width for step in array.strides))

    def array_shape(self, stored: str, shape: Shape, recorded: Any) -> Shape:
        return shape if recorded is None or stored_dtype(recorded) else shape[:-1]

    def allocate(
        self, stored: str, shape: Shape, node: Node, recorded: Any, strides: Strides | None = None
    ) -> Allocation:
        dtype = numpy_dtype(stored) if recorded is None else recorded
        shape = self.array_shape(stored, shape, recorded)
        if strides is None or 0 in shape:
            array = np.empty(shape, dtype)
        elif strides[::-1] == row_major(shape[::-1]):
            array = np.empty(shape, dtype, order="F")
        else:
            array = _laid_over(np.empty(math.prod(shape), dtype), shape, strides)
        view = target(array)
        return Allocation(array, view.memory, view.size_bytes, view.finish)

    def restrided(self, array: Any, strides: Strides) -> Any:
        return _laid_over(array.ravel("K"), array.shape, strides) if array.nbytes else array

    def target(self, array: Any, stored: str, recorded: Any) -> View:
        view = target(array)
        as_bytes = stored_dtype(array.dtype) is None
        if as_bytes and (recorded is None or array.dtype != recorded):
            raise UsageError(f"it was saved as {recorded or stored}, not as {array.dtype}")
        return view
