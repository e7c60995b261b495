"""Prepares weights for the quantizer."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .choosing import WEIGHTED
from .network import Network, inputs_of


def unpack(network: Network, operators: list[Any]) -> None:
    """Makes float32 constants of these operators' narrow weights, which the quantizer would not take for weights."""
    read = {k for operator in operators for k in inputs_of(operator)}
    for operator in list(network.graph.operators):
        if (
            network.kind(operator) == "DEQUANTIZE"
            and operator.outputs[0] in read
            and _plain(network, operator.inputs[0])
        ):
            network.set_values(operator.outputs[0], _real(network, operator.inputs[0]))
            network.graph.operators.remove(operator)
    for operator in operators:
        if network.kind(operator) in WEIGHTED and network.dtype(index := operator.inputs[1]) != "float32":
            if not _plain(network, index):
                raise ValueError(f"its weights are stored as {network.dtype(index)}: start from the float model")
            network.set_values(index, _real(network, index))
            network.tensors[index].quantization = None


def _plain(network: Network, index: int) -> bool:
    stored = network.dtype(index) in ("float16", "int8", "uint8")
    return stored and network.is_constant(index) and network.tensors[index].sparsity is None


def _real(network: Network, index: int) -> NDArray[np.float32]:
    values, steps = network.values(index).astype(np.float32), network.tensors[index].quantization
    if network.dtype(index) == "float16":
        return values
    shape = [-1 if axis == steps.quantizedDimension else 1 for axis in range(values.ndim)]
    zero = np.reshape(steps.zeroPoint if steps.zeroPoint is not None else 0, shape)
    return np.asarray((values - zero) * np.reshape(steps.scale, shape), np.float32)


def channel_axis(network: Network, operator: Any) -> int:
    """The axis of the weights along which each output channel has a scale of its own."""
    kind, rank = network.kind(operator), len(network.tensors[operator.inputs[1]].shape)
    if kind == "BATCH_MATMUL":
        return rank - (2 if operator.builtinOptions and operator.builtinOptions.adjY else 1)
    return 3 if kind == "DEPTHWISE_CONV_2D" else 0


def limits(network: Network, operator: Any, largest: int) -> NDArray[np.float32]:
    """For each channel, the value that 127 must stand for, so that no weight is stored as more than `largest`."""
    values, axis = network.values(operator.inputs[1]), channel_axis(network, operator)
    others = tuple(k for k in range(values.ndim) if k != axis)
    return np.asarray(np.abs(values).max(others, keepdims=True) * (127 / largest), np.float32)
