"""Rescales the channels between convolutions, so that each uses more of the 256 steps that they all share.

The float answers stay the same: what one layer's weights gain, the next one's lose.
"""

from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, numpy_helper

from .calibration import Summary
from .graphs import copy_of, readers, unshare_weights
from .placement import weighted_layers

# These commute with a positive factor on each channel.
TRANSPARENT = {"Relu", "LeakyRelu", "MaxPool", "AveragePool", "GlobalAveragePool"}
# A channel that the samples hardly woke may be far louder on other inputs.
LARGEST_GAIN = 16.0


def groups(conv: NodeProto) -> int:
    return next((int(attribute.i) for attribute in conv.attribute if attribute.name == "group"), 1)


def by_input_channel(values: NDArray[Any], conv: NodeProto, shape: tuple[int, ...]) -> NDArray[Any]:
    """Spreads one value for each input channel over weights of this shape."""
    rows = np.repeat(values.reshape(groups(conv), -1), shape[0] // groups(conv), axis=0)
    return rows.reshape(shape[:2] + (1,) * (len(shape) - 2))


def overwrite(weight: TensorProto, values: NDArray[Any]) -> None:
    weight.CopyFrom(numpy_helper.from_array(values.astype(np.float32), weight.name))


def balanced(source: ModelProto, seen: dict[str, Summary]) -> tuple[ModelProto, dict[str, Summary]]:
    model, seen = copy_of(source), dict(seen)
    layers = weighted_layers(model.graph, seen)
    unshare_weights(model, [(n, k) for n in layers for k in range(1 if n.op_type == "Conv" else 2, len(n.input))])
    weights = {weight.name: weight for weight in model.graph.initializer}
    convs = {node.name: node for node in layers if node.op_type == "Conv"}
    users, outputs = readers(model.graph), {value.name for value in model.graph.output}
    for conv in convs.values():
        tensors, takers = _reach(conv, users)
        if not takers or outputs.intersection(tensors) or any(node.name not in convs for node in takers):
            continue
        channels = seen[takers[0].input[0]].channels
        if channels is None:
            continue
        low, high = channels.low, channels.high
        used = np.maximum(low / min(low.min(), -1e-30), high / max(high.max(), 1e-30))
        # A depthwise layer has a weight scale for each of these channels, so it gives the gain back for free.
        # Any other layer pays in the precision of its weights, and the square root shares the loss.
        depthwise = all(weights[node.input[1]].dims[1] == 1 for node in takers)
        gain = np.minimum(np.maximum(used, 1e-9) ** -(0.75 if depthwise else 0.5), LARGEST_GAIN)
        for name in filter(None, conv.input[1:]):
            overwrite(weights[name], (numpy_helper.to_array(weights[name]).T * gain).T)
        for node in takers:
            values = numpy_helper.to_array(weights[node.input[1]])
            overwrite(weights[node.input[1]], values / by_input_channel(gain, node, values.shape))
        seen.update({name: seen[name].times(gain) for name in tensors})
    return model, seen


def _reach(conv: NodeProto, users: defaultdict[str, list[NodeProto]]) -> tuple[list[str], list[NodeProto]]:
    """The tensors that a gain on this layer's output would change, and the nodes at which it must end."""
    tensors, takers = [conv.output[0]], []
    for name in tensors:
        for node in users[name]:
            if node.op_type in TRANSPARENT and len(node.output) == 1:
                tensors.append(node.output[0])
            else:
                takers.append(node)
    return tensors, takers
