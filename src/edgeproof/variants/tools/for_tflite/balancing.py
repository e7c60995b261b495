"""Evens out the channels of a tensor between two layers: the first scales them up, and the second undoes that.

All channels of an int8 tensor share one scale, so the faint ones of a depthwise network would drown in rounding.
"""

from typing import Any

import numpy as np

from .calibrating import Seen, Vector
from .network import Network, readers_of
from .weights import bias_of, channel_axis, is_plain_layer

# Operators whose output scales with their input, channel by channel.
PASSING = ("PAD", "MAX_POOL_2D", "AVERAGE_POOL_2D", "RELU", "RESHAPE")
NONE, RELU, RELU6 = 0, 1, 3
# A channel's range is less sure than its tensor's, and least for a faint one.
HEADROOM = 1.5
MOST_GAIN = 16
# How far the activations count, against the reader's weights, which lose what they gain. 1 is wholly.
ACTIVATIONS_SHARE = 0.75


def balance(network: Network, chosen: set[int], seen: dict[int, Seen]) -> list[int]:
    """Updates `seen` too. Gives the tensors whose values have changed."""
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
    """At least 1, and within the range of the whole tensor, so that a RELU6 cuts off nothing more than before."""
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
    """The tensors that carry these channels on, and the operators that read them in the end."""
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
