"""A layer in NumPy: what a designer's function gets, and what a file of vectors holds."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from typing import Any, Tuple

import numpy as np

from ..base import Array
from . import ROUNDINGS, binding
from .binding import CLayer

KINDS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
Shape = Tuple[int, int, int, int]
Pair = Tuple[int, int]
TABLES = {"bias": np.int32, "multiplier": np.int32, "shift": np.int32, "scale": np.float64}
LEVELS = ("input_zero", "filter_zero", "output_zero", "act_min", "act_max")


@dataclass(frozen=True)
class Layer:
    """See `edgeproof_backend.h`. Shapes are NHWC, pairs are (y, x), and `padding` is that at the top and the left.

    Designers' functions and files of vectors rely on these names. One that is added needs a default, for older files.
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

    @property
    def depth_multiplier(self) -> int:
        return self.output_shape[3] // self.input_shape[3] if self.kind == "DEPTHWISE_CONV_2D" else 1

    def reference(self, value: Array) -> Array:
        """What the layer must give for this input."""
        given = np.ascontiguousarray(value, self.filter.dtype).reshape(self.input_shape)
        output = np.empty(self.output_shape, self.filter.dtype)
        binding.library().ep_reference(to_c(self), given.ctypes.data, output.ctypes.data)
        return output

    def requantize(self, sums: Array) -> Array:
        """From sums with the bias in them, channels last, to the output: scaled, rounded, offset and clamped."""
        if not np.array_equal(sums, np.rint(sums)):
            raise ValueError("the sums must be whole numbers, not yet scaled")
        given = np.ascontiguousarray(sums).astype(np.int64).astype(np.int32)  # They wrap, as in an accumulator.
        if given.shape[-1] != self.output_shape[3]:
            raise ValueError(f"the sums have {given.shape[-1]} channels, and the layer has {self.output_shape[3]}")
        output = np.empty(given.shape, self.filter.dtype)
        binding.library().ep_requantize_all(to_c(self), given.ctypes.data, output.ctypes.data, given.size)
        return output


def view(address: int, dtype: Any, shape: tuple[int, ...]) -> Array:
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)


def from_c(c: CLayer) -> Layer:
    """With copies of its arrays, which may outlive the delegate."""
    depthwise = KINDS[c.kind] == "DEPTHWISE_CONV_2D"
    shape = (1, c.kernel_h, c.kernel_w, c.out_c) if depthwise else (c.out_c, c.kernel_h, c.kernel_w, c.in_c)
    rest = {name: getattr(c, name) for name in LEVELS}
    rest.update({name: view(getattr(c, name), dtype, (c.out_c,)).copy() for name, dtype in TABLES.items()})
    return Layer(
        number=c.number,
        operator=c.op_index,
        kind=KINDS[c.kind],
        rounding=ROUNDINGS[c.rounding],
        input_shape=(c.batch, c.in_h, c.in_w, c.in_c),
        output_shape=(c.batch, c.out_h, c.out_w, c.out_c),
        stride=(c.stride_h, c.stride_w),
        dilation=(c.dilation_h, c.dilation_w),
        padding=(c.pad_top, c.pad_left),
        filter=view(c.filter, np.uint8 if c.is_unsigned else np.int8, shape).copy(),
        **rest,
    )


def to_c(layer: Layer) -> CLayer:
    arrays = [np.ascontiguousarray(layer.filter)]
    arrays += [np.ascontiguousarray(getattr(layer, name), dtype) for name, dtype in TABLES.items()]
    c = CLayer(
        *(layer.number, layer.operator, KINDS.index(layer.kind), layer.filter.dtype == np.uint8),
        *(ROUNDINGS.index(layer.rounding), *layer.input_shape, *layer.output_shape[1:], *layer.filter.shape[1:3]),
        *(*layer.stride, *layer.dilation, *layer.padding, layer.depth_multiplier),
        *(getattr(layer, name) for name in LEVELS),
        *(array.ctypes.data for array in arrays),
    )
    c.keeps_alive = arrays
    return c
