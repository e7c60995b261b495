"""The delegate's C structures and functions for ctypes, and a layer's conversion between C and NumPy."""

from __future__ import annotations

import ctypes
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_int, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Sequence, Tuple, Union

import numpy as np

from ....worker.runtimes.base import Array
from . import ROUNDINGS, build

ERROR_SIZE = 512
BACKEND_VERSION = 2
NUMBERS = (
    *("number", "op_index", "kind", "is_unsigned", "rounding"),
    *("batch", "in_h", "in_w", "in_c", "out_h", "out_w", "out_c"),
    *("kernel_h", "kernel_w", "stride_h", "stride_w", "dilation_h", "dilation_w", "pad_top", "pad_left"),
    *("depth_multiplier", "input_zero", "filter_zero", "output_zero", "act_min", "act_max"),
)
ARRAYS = ("filter", "bias", "multiplier", "shift", "scale")
BY_INPUT = ("input_zeros", "input_multipliers", "input_shifts")


class CLayer(ctypes.Structure):
    _fields_ = (
        *((name, c_int32) for name in NUMBERS),
        *((name, c_void_p) for name in ARRAYS),
        *((name, c_int32) for name in ("input_count", "input_type", "axis", "pad_front")),
        *((name, c_void_p) for name in ("input_shapes", *BY_INPUT, "table")),
    )


Run = CFUNCTYPE(c_int, c_void_p, POINTER(CLayer), c_void_p, c_void_p, c_void_p, c_void_p)
Observer = CFUNCTYPE(None, POINTER(CLayer), c_void_p, c_void_p, c_int64)


class CBackend(ctypes.Structure):
    _fields_ = (
        ("version", c_int32),
        ("is_hardware", c_int32),
        ("name", c_char_p),
        *((name, c_void_p) for name in ("open", "declines", "prepare")),
        ("run", Run),
        *((name, c_void_p) for name in ("release", "close", "allocate", "deallocate")),
        ("kinds", c_uint64),
        ("run_several", Run),
        ("wait", c_void_p),
        ("folds_padding", c_int32),
    )


SIGNATURES = {
    "ep_reference": (None, POINTER(CLayer), c_void_p, c_void_p),
    "ep_requantize_all": (None, POINTER(CLayer), c_void_p, c_void_p, c_size_t),
    "ep_difference_hint": (c_char_p, POINTER(CLayer), c_void_p, c_void_p),
    "ep_delegate_engine": (c_void_p, c_void_p),
    "ep_engine_open": (c_void_p, c_void_p, c_void_p, c_size_t, c_char_p),
    "ep_engine_close": (None, c_void_p),
    "ep_engine_knows": (c_bool, c_void_p, c_int32),
    "ep_engine_declines": (c_bool, c_void_p, POINTER(CLayer)),
    "ep_engine_prepare": (c_void_p, c_void_p, POINTER(CLayer), c_int, c_char_p),
    "ep_engine_run": (c_int, c_void_p, c_void_p, c_void_p, c_void_p, c_char_p),
    "ep_engine_release": (None, c_void_p, c_void_p),
    "ep_engine_self": (c_void_p, c_void_p),
    "ep_engine_backend": (POINTER(CBackend), c_void_p),
    "ep_engine_kernels": (c_char_p, c_void_p),
    "ep_engine_mismatch": (c_char_p, c_void_p),
}


@lru_cache(maxsize=None)
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(build.built()))
    for name, (result, *arguments) in SIGNATURES.items():
        getattr(loaded, name).restype, getattr(loaded, name).argtypes = result, arguments
    return loaded


# A layer in NumPy: what a designer's function gets, and what a file of test vectors holds.

WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
POOLINGS = ("MEAN", "AVERAGE_POOL_2D", "MAX_POOL_2D")
TABLE_KINDS = ("QUANTIZE", "LOGISTIC", "TANH", "HARD_SWISH", "LEAKY_RELU", "RELU", "RELU6", "RELU_N1_TO_1")
KINDS = (*WEIGHTED, "ADD", "MUL", *POOLINGS, "PAD", "CONCATENATION", "RESHAPE", "SOFTMAX", *TABLE_KINDS)
SEVERAL_INPUTS = ("ADD", "MUL", "CONCATENATION")
INPUT_TYPES = ("", "int8", "uint8", "float32")
# A layer's input: one array, or a list of them for the kinds in SEVERAL_INPUTS.
Input = Union[Array, Sequence[Array]]
Shape = Tuple[int, int, int, int]
Pair = Tuple[int, int]
TABLES = {"bias": np.int32, "multiplier": np.int32, "shift": np.int32, "scale": np.float64}
LEVELS = ("input_zero", "filter_zero", "output_zero", "act_min", "act_max")


@dataclass(frozen=True)
class Layer:
    """A quantized layer, as in `edgeproof_backend.h`. Shapes are NHWC, pairs are (y, x), and `padding` is (top, left).

    Designers' functions and files of vectors rely on these names. A new field needs a default, for older files.
    """

    number: int
    operator: int
    kind: str
    rounding: str
    input_shape: Shape
    output_shape: Shape
    stride: Pair
    dilation: Pair
    padding: Pair
    input_zero: int
    filter_zero: int
    output_zero: int
    act_min: int
    act_max: int
    # (out, h, w, in), or for a depthwise layer (1, h, w, out). Its type is that of the input and the output too.
    filter: Array
    bias: Array
    multiplier: Array
    shift: Array
    scale: Array
    # For the kinds without weights. Their `filter` and `bias` are empty, and the three arrays above have one entry.
    window: Pair = (1, 1)
    axis: int = 0
    pad_front: int = 0
    input_type: str = ""
    input_shapes: tuple[Shape, ...] = ()
    input_zeros: tuple[int, ...] = ()
    input_multipliers: tuple[int, ...] = ()
    input_shifts: tuple[int, ...] = ()
    table: Array | None = None

    @property
    def depth_multiplier(self) -> int:
        return self.output_shape[3] // self.input_shape[3] if self.kind == "DEPTHWISE_CONV_2D" else 1

    def reference(self, value: Input) -> Array:
        """Return the layer's correct output for this input."""
        output = np.empty(self.output_shape, self.filter.dtype)
        library().ep_reference(to_c(self), addresses_of(self, value), output.ctypes.data)
        return output

    def requantize(self, sums: Array) -> Array:
        """Turn sums (bias included, channels last) into the output: scaled, rounded, offset and clamped."""
        if not np.array_equal(sums, np.rint(sums)):
            raise ValueError("the sums must be whole numbers, not yet scaled")
        given = np.ascontiguousarray(sums).astype(np.int64).astype(np.int32)  # They wrap, as in an accumulator.
        if given.shape[-1] != self.output_shape[3]:
            raise ValueError(f"the sums have {given.shape[-1]} channels, and the layer has {self.output_shape[3]}")
        output = np.empty(given.shape, self.filter.dtype)
        library().ep_requantize_all(to_c(self), given.ctypes.data, output.ctypes.data, given.size)
        return output


def view(address: int, dtype: Any, shape: tuple[int, ...]) -> Array:
    """Return an array over the C memory at this address, without a copy."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)


def arrays_of(layer: Layer, value: Any) -> list[Array]:
    """Return a layer's input as a list, whatever its kind."""
    return list(value) if layer.kind in SEVERAL_INPUTS else [value]


def addresses_of(layer: Layer, value: Input) -> Any:
    """Return a layer's input as the C array of pointers that the delegate takes."""
    shapes, given = layer.input_shapes or (layer.input_shape,), arrays_of(layer, value)
    if len(given) != len(shapes):
        raise ValueError(f"the layer has {len(shapes)} inputs, and was given {len(given)}")
    dtype = layer.input_type or layer.filter.dtype
    arrays = [np.ascontiguousarray(each, dtype).reshape(shape) for each, shape in zip(given, shapes)]
    addresses: Any = (c_void_p * len(arrays))(*(each.ctypes.data for each in arrays))
    addresses.keeps_alive = arrays
    return addresses


def input_at(layer: Layer, addresses: int) -> Input:
    """Return a copy of a layer's input, from a C array of pointers."""
    shapes = layer.input_shapes or (layer.input_shape,)
    places = (c_size_t * len(shapes)).from_address(addresses)
    arrays = [view(at, layer.input_type or layer.filter.dtype, shape).copy() for at, shape in zip(places, shapes)]
    return arrays if layer.kind in SEVERAL_INPUTS else arrays[0]


def _weighted_fields(c: CLayer, dtype: Any) -> dict[str, Any]:
    depthwise = KINDS[c.kind] == "DEPTHWISE_CONV_2D"
    shape = (1, c.kernel_h, c.kernel_w, c.out_c) if depthwise else (c.out_c, c.kernel_h, c.kernel_w, c.in_c)
    tables = {name: view(getattr(c, name), each, (c.out_c,)).copy() for name, each in TABLES.items()}
    return dict(tables, filter=view(c.filter, dtype, shape).copy())


def _unweighted_fields(c: CLayer, dtype: Any) -> dict[str, Any]:
    return {
        **{name: view(getattr(c, name) or 0, each, (int(name != "bias"),)).copy() for name, each in TABLES.items()},
        **{name: tuple(view(getattr(c, name), np.int32, (c.input_count,)).tolist()) for name in BY_INPUT},
        "filter": np.zeros((0, 0, 0, 0), dtype),
        "window": (c.kernel_h, c.kernel_w),
        "axis": c.axis,
        "pad_front": c.pad_front,
        "input_type": INPUT_TYPES[c.input_type],
        "input_shapes": tuple(map(tuple, view(c.input_shapes, np.int32, (c.input_count, 4)).tolist())),
        "table": view(c.table, np.int32, (256 * c.input_count,)).copy() if c.table else None,
    }


def from_c(c: CLayer) -> Layer:
    """Convert a C layer. Its arrays are copied, since they may outlive the delegate."""
    read = _weighted_fields if KINDS[c.kind] in WEIGHTED else _unweighted_fields
    rest = dict(read(c, np.uint8 if c.is_unsigned else np.int8), **{name: getattr(c, name) for name in LEVELS})
    return Layer(
        number=c.number,
        operator=c.op_index,
        kind=KINDS[c.kind],
        rounding=ROUNDINGS[c.rounding],
        input_shape=rest.get("input_shapes", [(c.batch, c.in_h, c.in_w, c.in_c)])[0],
        output_shape=(c.batch, c.out_h, c.out_w, c.out_c),
        stride=(c.stride_h, c.stride_w),
        dilation=(c.dilation_h, c.dilation_w),
        padding=(c.pad_top, c.pad_left),
        **rest,
    )


def to_c(layer: Layer) -> CLayer:
    arrays = [np.ascontiguousarray(layer.filter)]
    arrays += [np.ascontiguousarray(getattr(layer, name), dtype) for name, dtype in TABLES.items()]
    by_input = [np.array(getattr(layer, name), np.int32) for name in ("input_shapes", *BY_INPUT)]
    table = None if layer.table is None else np.ascontiguousarray(layer.table, np.int32)
    kernel = layer.filter.shape[1:3] if layer.kind in WEIGHTED else layer.window
    c = CLayer(
        *(layer.number, layer.operator, KINDS.index(layer.kind), layer.filter.dtype == np.uint8),
        *(ROUNDINGS.index(layer.rounding), layer.output_shape[0], *layer.input_shape[1:], *layer.output_shape[1:]),
        *(*kernel, *layer.stride, *layer.dilation, *layer.padding, layer.depth_multiplier),
        *(getattr(layer, name) for name in LEVELS),
        *(array.ctypes.data for array in arrays),
        *(len(layer.input_shapes), INPUT_TYPES.index(layer.input_type), layer.axis, layer.pad_front),
        *(array.ctypes.data for array in by_input),
        None if table is None else table.ctypes.data,
    )
    c.keeps_alive = arrays, by_input, table
    return c


def kinds_named(names: str | Sequence[str]) -> list[str]:
    """Return the kinds for "all", or for their names in a list or with commas. Raise ValueError for an unknown one."""
    given = [name.strip().upper() for name in (names.split(",") if isinstance(names, str) else map(str, names))]
    unknown = [name for name in given if name not in (*KINDS, "ALL")]
    if unknown:
        raise ValueError(f"There is no kind {unknown[0]!r}. Choose from all, {', '.join(KINDS)}.")
    return [kind for kind in KINDS if kind in given or "ALL" in given]
