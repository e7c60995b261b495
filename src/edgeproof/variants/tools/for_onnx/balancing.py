"""Rescales channels, so that each uses more of the 256 steps that a tensor's channels share.

The float answers stay the same: what a tensor's channel gains, the weights that read it lose.
"""

from collections import defaultdict
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
from onnx import NodeProto, helper

from ..ranges import Array, Seen
from .graphs import STANDARD, readers
from .layers import (
    attribute,
    bias_name,
    by_input_channel,
    by_output_channel,
    has_channels_of,
    is_dense,
    output_axis,
)
from .network import Network
from .planning import weighted_layers

# Between convolutions.

# These commute with a positive factor on each channel.
TRANSPARENT = {"Relu", "LeakyRelu", "MaxPool", "AveragePool", "GlobalAveragePool"}
# A channel that the samples hardly activated may be far larger on other inputs.
LARGEST_GAIN = 16.0


def balance(network: Network, seen: dict[str, Seen]) -> None:
    """Even out the channels between convolutions, and update `seen`."""
    convs = {node.name: node for node in weighted_layers(network, seen) if node.op_type == "Conv"}
    users, outputs = readers(network.graph), {value.name for value in network.graph.output}
    for conv in convs.values():
        tensors, takers = _reach(conv, users)
        if not takers or outputs.intersection(tensors) or any(node.name not in convs for node in takers):
            continue
        if any(seen[name].axis != 1 for name in tensors if name in seen):
            continue
        low, high = seen[takers[0].input[0]].low, seen[takers[0].input[0]].high
        used = np.maximum(low / min(low.min(), -1e-30), high / max(high.max(), 1e-30))
        # A depthwise layer has a weight scale for each of these channels, so it gives the gain back for free.
        # Any other layer pays in the precision of its weights, and the square root shares the loss.
        depthwise = all(network.arrays[node.input[1]].shape[1] == 1 for node in takers)
        gain = np.minimum(np.maximum(used, 1e-9) ** -(0.75 if depthwise else 0.5), LARGEST_GAIN)
        for index, name in enumerate(conv.input):
            if index and name:
                network.give(conv, index, (network.arrays[name].T * gain).T)
        _undo(network, takers, gain)
        seen.update({name: seen[name].scaled(gain) for name in tensors if name in seen})


def _reach(conv: NodeProto, users: defaultdict[str, list[NodeProto]]) -> tuple[list[str], list[NodeProto]]:
    """Return the tensors that a gain on this layer's output would change, and the nodes that must undo it."""
    tensors, takers = [conv.output[0]], []
    for name in tensors:
        for node in users[name]:
            if node.op_type in TRANSPARENT and len(node.output) == 1:
                tensors.append(node.output[0])
            else:
                takers.append(node)
    return tensors, takers


def _undo(network: Network, takers: list[NodeProto], gain: Array) -> None:
    for node in takers:
        weights = network.arrays[node.input[1]]
        network.give(node, 1, weights / by_input_channel(gain, node, weights.shape))


# Before matrix products, as in SmoothQuant (Xiao et al., 2023). A few channels of a transformer's activations are tens
# of times larger than the rest.

# How far a channel's size, and the size of its weights, may count. With all of its size, a channel would fill the whole
# range on the samples, and be clipped on other inputs.
ACTIVATION_POWERS, WEIGHT_POWERS = (0.25, 0.5, 0.75), (0.0, 0.25, 0.5)
# The share of a layer's noise that may remain, for a multiplication of its own to be worth the time.
WORTH_A_MUL = 0.7
COLUMNS = 128
NORMS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")


def smooth(
    network: Network,
    seen: dict[str, Seen],
    layers: list[NodeProto],
    largest: int,
    static: bool,
    known: dict[Any, tuple[Array, Seen] | None],
) -> None:
    """Move the outlying channels of these layers' inputs into their weights, and update `seen`.

    `largest` is the largest integer weight, and `static` says that the ranges are calibrated. `known` keeps the
    gains from one call to the next.
    """
    groups = defaultdict(list)
    for node in layers:
        if is_dense(node, network.arrays) and node.input[0] in seen:
            groups[node.input[0]].append(node)
    folding, original = _Folding(network), {node.name: network.arrays[node.input[1]] for node in layers}
    for name, takers in groups.items():
        if not seen[name].finite or not has_channels_of(seen[name], takers[0], original[takers[0].name]):
            continue
        everyone = folding.users[name]
        only_layers = all(is_dense(node, network.arrays) and name not in node.input[1:] for node in everyone)
        places = folding.places(name, len(seen[name].mean)) if only_layers else None
        if (key := (name, largest, bool(places), *(node.name for node in takers))) not in known:
            matrices = [original[node.name] if output_axis(node) else original[node.name].T for node in takers]
            known[key] = _best_gain(seen[name], matrices, largest, static, 1.0 if places else WORTH_A_MUL)
        if (found := known[key]) is None:
            continue
        gain, after = found
        if places:
            for node, index in places:
                weights = network.arrays[node.input[index]]
                is_matrix = index == 1 and is_dense(node, network.arrays)
                network.give(node, index, weights * (by_output_channel(gain, node, 2) if is_matrix else gain))
            _undo(network, everyone, gain)
            seen[name] = after
        else:
            scaled = f"{name}_smoothed"
            factors = network.put(f"{name}_smoothing", gain)
            network.graph.node.append(helper.make_node("Mul", [name, factors], [scaled], name=scaled))
            for node in takers:
                node.input[0] = scaled
            _undo(network, takers, gain)
            seen[scaled] = after


def _best_gain(
    seen: Seen, matrices: list[Array], largest: int, static: bool, most_left: float
) -> tuple[Array, Seen] | None:
    """Return the gains with the least rounding noise in the layers' outputs, and the statistics after them.

    Return None if more than the share `most_left` of the noise is left.
    """
    sizes = np.abs(np.concatenate([each[:, :: max(each.shape[1] // COLUMNS, 1)] for each in matrices], 1))
    power, variance = np.square(sizes).sum(1), seen.rows.var(0)
    low, high, reach = seen.low, seen.high, seen.reach
    if not reach.any() or not power.any():
        return None
    # Other inputs excite channels that these samples did not, and a calibrated range would clip them. So it is made as
    # wide as each sample would need, had the gains been chosen without it.
    peaks = np.sort(np.maximum(seen.highs, -seen.lows), axis=0)
    known_reach = peaks[-2] if static and len(peaks) > 1 else reach
    usual = np.median(reach[reach > 0])
    heavy = np.sqrt(np.maximum(power / np.median(power[power > 0]), 1 / LARGEST_GAIN))

    def gain_for(reach: Array, powers: tuple[float, float]) -> Array:
        # Faint channels count as usual ones, since the samples say little about them.
        return np.asarray(heavy ** powers[1] / np.maximum(reach / usual, 1) ** powers[0], np.float32)

    def noise(powers: tuple[float, float]) -> float:
        gain, blind = gain_for(reach, powers), gain_for(known_reach, powers)
        step = ((high * blind).max() - (low * blind).min()) / 255
        weight_steps = (sizes / gain[:, None]).max(0) / largest
        return float(step**2 * (power / gain**2).sum() + np.square(weight_steps).sum() * (variance * gain**2).sum())

    best = min(product(ACTIVATION_POWERS, WEIGHT_POWERS), key=noise)
    if noise(best) >= most_left * noise((0, 0)):
        return None
    gain, blind = gain_for(reach, best), gain_for(known_reach, best)
    return gain, replace(seen.scaled(gain), lows=seen.lows * blind, highs=seen.highs * blind)


class _Folding:
    """Finds the weights that can take a factor on each channel of a tensor, so that it costs no time."""

    def __init__(self, network: Network) -> None:
        self._arrays, self._outputs = network.arrays, {value.name for value in network.graph.output}
        self._maker = {node.output[0]: node for node in network.graph.node if node.domain in STANDARD}
        self.users = readers(network.graph)
        for nodes in self.users.values():
            nodes[:] = [node for node in nodes if node.op_type != "Shape"]

    def places(self, name: str, channels: int) -> list[tuple[NodeProto, int]] | None:
        """Return the node inputs to multiply, or None if there are none that would change only this tensor."""
        node = self._maker.get(name)
        if node is None or name in self._outputs:
            return None
        vectors = [(node, k) for k, each in enumerate(node.input) if self._is_vector(each, channels)]
        if is_dense(node, self._arrays):
            fits = self._arrays[node.input[1]].shape[output_axis(node)] == channels
            bias = [(node, 2)] if bias_name(node) else []
            return [(node, 1), *bias] if fits and all(each in vectors for each in bias) else None
        if node.op_type in NORMS:
            whole = len(vectors) == len(list(filter(None, node.input[1:]))) and attribute(node, "axis", -1) == -1
            return vectors if whole else None
        if node.op_type == "Mul" and vectors:
            return vectors[:1]
        if node.op_type in ("Mul", "Relu") or (node.op_type == "Add" and len(vectors) == 1):
            for each in node.input:
                alone = len(self.users[each]) == 1 and list(node.input).count(each) == 1
                if alone and (before := self.places(each, channels)):
                    return before + vectors
        return None

    def _is_vector(self, name: str, channels: int) -> bool:
        values = self._arrays.get(name)
        return values is not None and values.size == channels and values.shape[-1:] == (channels,)
