"""Prepares weights for the quantizer."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .choosing import WEIGHTED
from .network import Network, inputs_of, readers_of


def unpack(network: Network, operators: list[Any]) -> None:
    """Makes float32 constants of these operators' narrow weights, which the quantizer would not take for weights."""
    read = {k for operator in operators for k in inputs_of(operator)}
    for operator in list(network.graph.operators):
        if network.unpacks(operator) and operator.outputs[0] in read and _plain(network, operator.inputs[0]):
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


def bias_of(operator: Any) -> int | None:
    return operator.inputs[2] if len(operator.inputs) > 2 and operator.inputs[2] >= 0 else None


def is_plain_layer(network: Network, operator: Any) -> bool:
    """A convolution or dense layer whose float32 weights and bias are its own, so that they may be changed."""
    return network.kind(operator) in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED") and all(
        network.is_constant(k) and network.dtype(k) == "float32" and len(readers_of(network.graph.operators, k)) == 1
        for k in operator.inputs[1:]
        if k >= 0
    )


def steps(network: Network, operator: Any, largest: int, input_step: float) -> NDArray[np.float32]:
    """Each channel's scale, such that no weight is stored as more than `largest`, and the bias fits in 32 bits."""
    values, axis = network.values(operator.inputs[1]), channel_axis(network, operator)
    found = np.abs(values).max(tuple(k for k in range(values.ndim) if k != axis), keepdims=True) / largest
    bias = operator.inputs[3 if network.kind(operator) == "TRANSPOSE_CONV" else 2 :]
    if bias and bias[0] >= 0 and network.is_constant(bias[0]):
        # A channel that training has switched off has next to no weights, and may still have a bias.
        found = np.maximum(found, np.abs(network.values(bias[0])).reshape(found.shape) / input_step / 2**30)
    return np.asarray(np.maximum(found, max(found.max() * 1e-6, 1e-10)), np.float32)


def correct_bias(network: Network, operator: Any, step: NDArray[np.float32], mean: NDArray[np.float64]) -> None:
    """Rounding the weights shifts each channel's mean, by the `mean` of the input. The bias takes that back."""
    values, bias = network.values(operator.inputs[1]), bias_of(operator)
    if bias is not None and len(mean) == values.shape[-1]:
        shifts, axis = (np.round(values / step) * step - values) * mean, channel_axis(network, operator)
        shift = shifts.sum(tuple(k for k in range(values.ndim) if k != axis))
        network.set_values(bias, (network.values(bias) - shift).astype(np.float32))
