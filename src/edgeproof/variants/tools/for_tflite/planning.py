"""Decides how a graph is quantized: the ranges, the balance of channels, and which operators take part."""

from collections.abc import Collection
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..ranges import Collector, Seen
from ..samples import count_samples
from .graphs import Network, Runner, inputs_of, readers_of, samples_of

# Calibration: measuring every float tensor on the user's samples.

Vector = NDArray[Any]


@lru_cache(maxsize=4)
def calibrate(content: bytes, subgraph: int, calibration: str, stamp: object) -> dict[int, Seen]:
    """Return the statistics of each float tensor that stays finite, by index.

    `stamp` changes with the calibration file.
    """
    network, runner = Network(content, subgraph), Runner(content, subgraph, keep_all=True)
    computed = [k for op in network.graph.operators if not network.unpacks(op) for k in op.outputs or []]
    watched = [k for k in (*network.graph.inputs, *computed) if network.dtype(k) == "float32"]
    count = count_samples(calibration, len(network.graph.inputs))
    collectors = {index: Collector(-1, count) for index in watched}
    for sample in samples_of(network, calibration):
        runner.run(network.graph.inputs, sample)
        for index, collector in collectors.items():
            collector.add(runner.read(index))
    found = {index: seen for index, each in collectors.items() if (seen := each.result()) and seen.finite}
    # Before a max pooling, converters pad with the lowest float32. The lowest int8 of the input's range does as well.
    for op in network.graph.operators:
        if network.kind(op) == "PADV2" and len(op.inputs) == 3 and op.inputs[0] in found:
            readers = {network.kind(each) for each in readers_of(network.graph.operators, op.outputs[0])}
            if readers == {"MAX_POOL_2D"} and runner.read(op.inputs[2]).max() <= found[op.inputs[0]].low.min():
                found[op.outputs[0]] = found[op.inputs[0]]
    return found


# Which operators it pays to convert.

STATIC = ("int8", "int8-7bit", FULL := "int8-full")
WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL", "EMBEDDING_LOOKUP")
# What is cheaper in int8 than a trip through float. Average pooling is not: XNNPACK lacks it, and it would have to
# round small means to the steps of its input. Softmax, divisions and roots lose too much.
COMPUTING = ("ADD", "SUB", "MUL", "MEAN", "MAXIMUM", "HARD_SWISH", "LOGISTIC", "TANH", "GELU", "RESIZE_BILINEAR")
MOVING = (
    *("RELU", "MAX_POOL_2D", "RESIZE_NEAREST_NEIGHBOR", "CONCATENATION", "SPLIT", "SLICE", "STRIDED_SLICE", "RESHAPE"),
    *("TRANSPOSE", "PAD", "PADV2", "MIRROR_PAD", "PACK", "UNPACK", "SPACE_TO_DEPTH"),
)
# Converted only for devices without floats.
FOR_DEVICES = ("AVERAGE_POOL_2D", "SOFTMAX", "RSQRT", "SQUARED_DIFFERENCE", "SUM", "GATHER")


def convertible(network: Network, precision: str) -> list[int]:
    """Return the operators that can be converted, each as the index of its first output, in execution order."""
    if precision == "int8-dynamic-7bit":
        raise ValueError("TFLite's quantizer has no 7-bit weights with dynamic ranges. Use int8-dynamic or int8-7bit")
    if precision not in (*STATIC, "fp16", "int8-dynamic"):
        raise ValueError(f"TFLite has no precision {precision}")
    operators = [op for op in network.graph.operators if op.outputs and network.dtype(op.outputs[0]) == "float32"]
    if precision not in STATIC:
        stored = ("float32",) if precision == "fp16" else ("float32", "float16")
        weights = _weight_types(network)
        # XNNPACK has no depthwise convolution with int8 weights on float inputs, and those weights are few.
        kinds = set(WEIGHTED) if precision == "fp16" else set(WEIGHTED) - {"DEPTHWISE_CONV_2D"}
        return [op.outputs[0] for op in operators if network.kind(op) in kinds and weights.get(op.inputs[1]) in stored]
    if precision == FULL:
        return [op.outputs[0] for op in operators if network.kind(op) in {*WEIGHTED, *COMPUTING, *MOVING, *FOR_DEVICES}]
    body = before_the_tail(network)
    kinds = {*WEIGHTED, *COMPUTING, *MOVING} - {"EMBEDDING_LOOKUP"}
    return [op.outputs[0] for op in operators if network.kind(op) in kinds and op.outputs[0] in body]


def worth_it(network: Network, layers: Collection[int]) -> list[Any]:
    """Return the operators of these layers. One that only moves values is dropped unless it feeds a chosen one."""
    chosen: list[Any] = []
    read: set[int] = set()
    for operator in reversed(network.graph.operators):
        wanted = operator.outputs and operator.outputs[0] in layers
        if wanted and (network.kind(operator) not in MOVING or read.intersection(operator.outputs)):
            chosen.append(operator)
            read.update(inputs_of(operator))
    return chosen[::-1]


def _weight_types(network: Network) -> dict[int, str]:
    """Return the stored type of each constant, including those that come through a DEQUANTIZE."""
    types = {k: network.dtype(k) for k in range(len(network.tensors)) if network.is_constant(k)}
    for operator in network.graph.operators:
        if network.kind(operator) == "DEQUANTIZE" and operator.inputs[0] in types:
            types[operator.outputs[0]] = types[operator.inputs[0]]
    return types


def before_the_tail(network: Network) -> set[int]:
    """Return the layers up to the last one with weights.

    What follows only decodes the answers: it takes little time, and int8 would blur it.
    """
    needed: set[int] = set()
    body: list[Any] = []
    for operator in reversed(network.graph.operators):
        if network.kind(operator) in WEIGHTED or needed.intersection(operator.outputs or []):
            body.append(operator)
            if network.kind(operator) != "SHAPE":
                needed.update(inputs_of(operator))
    return {operator.outputs[0] for operator in body}


# Preparing weights for the quantizer.


def unpack(network: Network, operators: list[Any]) -> None:
    """Turn these operators' fp16 or 8-bit weights into float32 constants, which the quantizer takes for weights."""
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
    """Return the axis of the weights along which each output channel has a scale of its own."""
    kind, rank = network.kind(operator), len(network.tensors[operator.inputs[1]].shape)
    if kind == "BATCH_MATMUL":
        return rank - (2 if operator.builtinOptions and operator.builtinOptions.adjY else 1)
    return 3 if kind == "DEPTHWISE_CONV_2D" else 0


def bias_of(operator: Any) -> int | None:
    return operator.inputs[2] if len(operator.inputs) > 2 and operator.inputs[2] >= 0 else None


def is_plain_layer(network: Network, operator: Any) -> bool:
    """Return whether it is a convolution or dense layer whose float32 weights and bias no other layer reads.

    Only those may be changed.
    """
    return network.kind(operator) in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED") and all(
        network.is_constant(k) and network.dtype(k) == "float32" and len(readers_of(network.graph.operators, k)) == 1
        for k in operator.inputs[1:]
        if k >= 0
    )


def steps(network: Network, operator: Any, largest: int, input_step: float) -> NDArray[np.float32]:
    """Return each channel's scale, such that no weight is stored above `largest`, and the bias fits in 32 bits."""
    values, axis = network.values(operator.inputs[1]), channel_axis(network, operator)
    found = np.abs(values).max(tuple(k for k in range(values.ndim) if k != axis), keepdims=True) / largest
    bias = operator.inputs[3 if network.kind(operator) == "TRANSPOSE_CONV" else 2 :]
    if bias and bias[0] >= 0 and network.is_constant(bias[0]):
        # A channel that training has switched off has next to no weights, and may still have a bias.
        found = np.maximum(found, np.abs(network.values(bias[0])).reshape(found.shape) / input_step / 2**30)
    return np.asarray(np.maximum(found, max(found.max() * 1e-6, 1e-10)), np.float32)


def correct_bias(network: Network, operator: Any, step: NDArray[np.float32], mean: NDArray[np.float64]) -> None:
    """Correct the bias for the shift in each channel's mean that rounding the weights causes.

    `mean` is the mean of the layer's input, by channel.
    """
    values, bias = network.values(operator.inputs[1]), bias_of(operator)
    if bias is not None and len(mean) == values.shape[-1]:
        shifts, axis = (np.round(values / step) * step - values) * mean, channel_axis(network, operator)
        shift = shifts.sum(tuple(k for k in range(values.ndim) if k != axis))
        network.set_values(bias, (network.values(bias) - shift).astype(np.float32))


# The range that each int8 tensor is to cover.

# The samples seldom produce the model's most confident answer, and a clipped score is a wrong one.
ANSWER_HEADROOM = 1.5


def has_one_scale(kind: str, precision: str) -> bool:
    """Return whether a layer's weights share one scale. Older devices take no dense layer with one for each channel."""
    return precision == FULL and kind == "FULLY_CONNECTED"


def ranges(
    network: Network, operators: list[Any], seen: dict[int, Seen], precision: str, clipped: bool
) -> dict[int, tuple[Any, Any]]:
    """Return each tensor's range, by index. Also correct the biases for the rounding of the weights."""
    body = before_the_tail(network)
    inner = {k for op in network.graph.operators if op.outputs and op.outputs[0] in body for k in inputs_of(op)}
    spans: dict[int, tuple[Any, Any]] = {}
    for index, each in seen.items():
        span = np.array(each.span(clipped and index in inner), np.float32) * (1 if index in inner else ANSWER_HEADROOM)
        spans[index] = span[:1], span[1:]
    for operator in operators:
        data = operator.inputs[2 if network.kind(operator) == "TRANSPOSE_CONV" else 0]
        if network.kind(operator) in WEIGHTED and network.is_constant(operator.inputs[1]) and data in seen:
            low, high = spans[data]
            step = steps(network, operator, 63 if precision == "int8-7bit" else 127, float(high[0] - low[0]) / 255)
            if has_one_scale(network.kind(operator), precision):
                step = step.max(keepdims=True)
            spans[operator.inputs[1]] = -127 * step, 127 * step
            if is_plain_layer(network, operator):
                correct_bias(network, operator, step, seen[data].mean)
    return spans


# Channel balancing evens out the channels of a tensor between two layers: the first scales them up, and the second
# undoes that. All channels of an int8 tensor share one scale, so the faint ones of a depthwise network would be lost in
# rounding.

# Operators whose output scales with their input, channel by channel.
PASSING = ("PAD", "MAX_POOL_2D", "AVERAGE_POOL_2D", "RELU", "RESHAPE")
NONE, RELU, RELU6 = 0, 1, 3
# A channel's range is less sure than its tensor's, and least for a faint one.
HEADROOM = 1.5
MOST_GAIN = 16
# How far the activations count, against the reader's weights, which lose what they gain. 1 is wholly.
ACTIVATIONS_SHARE = 0.75


def balance(network: Network, chosen: set[int], seen: dict[int, Seen]) -> list[int]:
    """Balance the channels around the chosen layers, and update `seen`. Return the tensors whose values changed."""
    changed = []
    for writer in network.graph.operators:
        if not is_plain_layer(network, writer) or not _lets_scale_through(writer):
            continue
        tensors, readers = _reach(network, writer.outputs[0])
        channels = network.tensors[writer.inputs[1]].shape[channel_axis(network, writer)]
        if (
            readers
            and all(k in seen and len(seen[k].low) == channels and k not in network.graph.outputs for k in tensors)
            and all(
                is_plain_layer(network, op) and network.tensors[op.inputs[1]].shape[-1] == channels for op in readers
            )
            and any(op.outputs[0] in chosen for op in (writer, *readers))
        ):
            factors = _factors(network, seen[tensors[0]], readers)
            weights = network.values(writer.inputs[1])
            along = (
                factors
                if network.kind(writer) == "DEPTHWISE_CONV_2D"
                else factors.reshape(-1, *[1] * (weights.ndim - 1))
            )
            _scale(network, writer.inputs[1], along)
            if (bias := bias_of(writer)) is not None:
                _scale(network, bias, factors)
            for reader in readers:
                _scale(network, reader.inputs[1], 1 / factors)
            seen.update({k: seen[k].scaled(factors) for k in tensors})
            changed += tensors
    return changed


def _factors(network: Network, seen: Seen, readers: list[Any]) -> Vector:
    """Return each channel's gain: at least 1, and within the whole tensor's range, so that a RELU6 clips no more."""
    top = max(seen.reach.max(), 1e-12)
    room = top / np.maximum(seen.reach, top / MOST_GAIN)
    most = np.maximum(room / HEADROOM, 1)
    if all(network.kind(reader) == "DEPTHWISE_CONV_2D" for reader in readers):
        # Their weights have a scale for each of these channels, and so lose nothing.
        return most
    largest = np.max([np.abs(network.values(op.inputs[1])).reshape(-1, len(room)).max(0) for op in readers], 0)
    wish = room**ACTIVATIONS_SHARE * (largest + 1e-12) ** (1 - ACTIVATIONS_SHARE)
    return np.asarray(np.clip(wish / np.max(wish / room), 1, most))


def _lets_scale_through(operator: Any) -> bool:
    return getattr(operator.builtinOptions, "fusedActivationFunction", NONE) in (NONE, RELU, RELU6)


def _reach(network: Network, index: int) -> tuple[list[int], list[Any]]:
    """Return the tensors that carry these channels on, and the operators that finally read them."""
    tensors, readers = [index], []
    for tensor in tensors:
        for reader in readers_of(network.graph.operators, tensor):
            if network.kind(reader) in PASSING and _lets_scale_through(reader):
                tensors.append(reader.outputs[0])
            else:
                readers.append(reader)
    return tensors, readers


def _scale(network: Network, index: int, factors: Vector) -> None:
    network.set_values(index, (network.values(index) * factors).astype(np.float32))
