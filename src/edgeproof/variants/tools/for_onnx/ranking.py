"""Ranks a model's layers by what converting each one alone does to its outputs."""

import statistics
import time
from collections import defaultdict
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

from ..ranges import Array, Seen, Span
from ..samples import read_samples
from .calibration import calibrated, input_names
from .conversion import Method, Plan, float_network, half_layers, planned
from .graphs import all_graphs
from .layers import (
    DENSE,
    LARGEST_WEIGHT,
    attribute,
    by_output_channel,
    grid,
    has_channels_of,
    lost_mean,
    output_axis,
    rounded,
    weight_index,
)
from .network import Network
from .quantizing import add_node

MOST_SAMPLES = 8
# For the estimates of a recipe that needs no calibration of its own.
ESTIMATE_SAMPLES = 3
# The harm to one output stays below 1, so that an overflow outranks any other harm.
OVERFLOW = 1e6
FLOAT16_MAX = 65504.0
TINY = 1e-12


def sensitivity(
    model: dict[str, Any],
    precision: str,
    calibration: str | None,
    seconds: float,
    clipped: bool = False,
    smoothed: bool = False,
) -> list[tuple[str, float]]:
    """Rank the layers by the harm that converting each alone does, the worst first.

    The harm is the error's power over the output's variance, averaged over the outputs. Every layer gets an estimate
    from calibration. In that order, as many as there is time for are tried, and the rest are scaled to match.
    """
    deadline = time.monotonic() + seconds
    source = float_network(model, precision)
    if calibration is None:
        raise ValueError("ranking the layers needs samples")
    if precision == "fp16":
        # ONNX Runtime computes most fp16 layers in float32 on a CPU, so a trial would show little.
        seen = calibrated(model, precision, calibration).seen
        harms = {node.name: _half_harm(node, source, seen) for node in half_layers(source.model)}
    else:
        plan = planned(model, Method(precision, clipped, smoothed), None, calibration)
        samples = list(read_samples(calibration, input_names(model), MOST_SAMPLES))
        seen = plan.seen or calibrated(model, precision, calibration, ESTIMATE_SAMPLES).seen
        harms = _int8_harms(plan, seen, LARGEST_WEIGHT[precision], samples, deadline)
    return sorted(harms.items(), key=lambda pair: -pair[1])


def _half_harm(node: NodeProto, network: Network, seen: dict[str, Seen]) -> float:
    """Return the noise of rounding a layer's tensors to fp16, relative to their usual values."""
    around = [seen[name] for name in (*node.input, *node.output) if name in seen]
    stored = [network.arrays[name] for name in node.input if name in network.arrays]
    if any(np.abs(values).max(initial=0) > FLOAT16_MAX for values in (*stored, *(each.reach for each in around))):
        return OVERFLOW
    harm = TINY
    for each in around:
        values = each.rows.ravel()[:: each.rows.size // 4096 | 1].astype(np.float64)
        if values.any():
            harm += np.mean((values.astype(np.float16) - values) ** 2) / np.median(np.abs(values[values != 0])) ** 2
    return float(harm / (1 + harm))


def _int8_harms(
    plan: Plan, seen: dict[str, Seen], largest: int, samples: list[dict[str, Array]], deadline: float
) -> dict[str, float]:
    # Layers with one kind and shape of weights mostly play one part, so their estimates are off by a like factor.
    kinds = {n.name: (n.op_type, plan.network.arrays[n.input[weight_index(n)]].shape) for n in plan.layers}
    guesses = {node.name: _guess(node, plan, seen, largest) for node in plan.layers}
    order = sorted(plan.layers, key=lambda node: -guesses[node.name])
    tried = [node for node in order if node.op_type in ("Conv", "Gather", *DENSE)]
    harms = _measured(plan, tried, largest, samples, deadline) if tried and time.monotonic() < deadline else {}
    ratios = defaultdict(list)
    for name, harm in harms.items():
        ratios[kinds[name]].append(harm / guesses[name])
    usual = [ratio for each in ratios.values() for ratio in each if ratio] or [1.0]
    estimates = {name: guess * statistics.median(ratios.get(kinds[name], usual)) for name, guess in guesses.items()}
    return {name: harms.get(name, estimate / (1 + estimate)) for name, estimate in estimates.items()}


def _guess(node: NodeProto, plan: Plan, seen: dict[str, Seen], largest: int) -> float:
    """Estimate the noise in a layer's output, relative to its usual signal."""
    weights, given = plan.network.arrays[node.input[weight_index(node)]], seen.get(node.input[0])
    if node.op_type not in ("Conv", *DENSE) or given is None or not has_channels_of(given, node, weights):
        # As for weights whose largest is four times their usual size.
        return (4 / (127 if node.op_type == "Gather" else largest)) ** 2 / 12
    # As (group, output channel, input channel, kernel position), with some of the output channels.
    matrix, groups = weights.T if output_axis(node) else weights, attribute(node, "group", 1)
    blocks = matrix.reshape(groups, len(matrix) // groups, matrix.shape[1], -1)
    squares = np.square(blocks[:, :: max(blocks.shape[1] // 128, 1)])
    power = squares.sum((1, 3)).ravel()
    step_power = squares.max((2, 3)).sum(1) * squares.shape[3] / largest**2 / 12
    noise = given.rows.var(0) @ np.repeat(step_power, squares.shape[2])
    usual_span = float(given.lows.min(1).mean()), float(given.highs.max(1).mean())
    noise += _rounding_noise(given, plan.spans.get(node.input[0], usual_span)) @ power
    # A mean would follow the outliers that make a tensor hard to round.
    guess = noise / (np.median(np.square(given.rows) @ power) or 1)
    if node.op_type == "Conv" and node.output[0] in plan.spans:
        result = seen[node.output[0]]
        signal = np.median(np.square(result.rows).sum(1)) or 1
        guess += _rounding_noise(result, plan.spans[node.output[0]]).sum() / signal
    return float(guess) + TINY


def _rounding_noise(seen: Seen, span: Span) -> Array:
    step = grid(span)[0]
    return np.asarray(np.square(np.rint(seen.rows / step) * step - seen.rows).mean(0))


# The trials share one session. In it, each layer is an If, which runs either the float layer or a rounded stand-in.

WHICH, WEIGHTS, SHIFT = "edgeproof_trial", "edgeproof_trial_weights", "edgeproof_trial_shift"


def _measured(
    plan: Plan, nodes: list[NodeProto], largest: int, samples: list[dict[str, Array]], deadline: float
) -> dict[str, float]:
    """Return the harm of as many of the layers as there is time for, on as many samples as all of them can have."""
    nothing = {WHICH: np.array(-1, np.int64), WEIGHTS: np.zeros(1, np.float32), SHIFT: np.zeros(1, np.float32)}
    harms: dict[str, float] = {}
    with _switchable(plan, nodes).opened() as session:
        started = time.monotonic()
        right = [session.run(None, samples[0] | nothing)]
        each = max(time.monotonic() - started, 1e-6)
        samples = samples[: max(int((deadline - time.monotonic()) / each / (len(nodes) + 1)), 1)]
        expected = _joined(right + [session.run(None, sample | nothing) for sample in samples[1:]])
        for number, node in enumerate(nodes):
            if time.monotonic() + each * len(samples) > deadline:
                break
            trial = {WHICH: np.array(number, np.int64), **_stand_in_weights(node, plan, largest)}
            harms[node.name] = _harm(expected, _joined([session.run(None, sample | trial) for sample in samples]))
    return harms


def _stand_in_weights(node: NodeProto, plan: Plan, largest: int) -> dict[str, Array]:
    weights = plan.network.arrays[node.input[weight_index(node)]]
    integers, step = rounded(node, weights, 127 if node.op_type == "Gather" else largest)
    shift = np.zeros(1, np.float32)
    if node.op_type != "Gather":
        shift = lost_mean(node, weights, integers, step, plan.seen.get(node.input[0]))
    shift = shift.astype(np.float32).reshape(-1, *[1] * (weights.ndim - 2))
    return {WEIGHTS: integers * by_output_channel(step, node, weights.ndim), SHIFT: shift}


def _switchable(plan: Plan, nodes: list[NodeProto]) -> Network:
    network, numbers = plan.network.copy(), {node.output[0]: number for number, node in enumerate(nodes)}
    network.graph.input.append(helper.make_tensor_value_info(WHICH, TensorProto.INT64, []))
    network.graph.input.extend(helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in (WEIGHTS, SHIFT))
    for graph in list(all_graphs(network.graph)):
        for node in [node for node in graph.node if node.output[0] in numbers]:
            name = node.output[0]
            number = network.put(f"{name}_number", np.int64(numbers[name]))
            is_tried = add_node(graph, "Equal", [WHICH, number], f"{name}_is_tried")
            branches = {"then_branch": _stand_in(network, node, plan.spans), "else_branch": _alone(node, "float")}
            node.CopyFrom(helper.make_node("If", [is_tried], [name], name=name, **branches))
    return network


def _alone(node: NodeProto, word: str) -> GraphProto:
    name = f"{node.output[0]}_{word}"
    graph = helper.make_graph([node], name, [], [helper.make_tensor_value_info(name, TensorProto.FLOAT, None)])
    graph.node[0].name = graph.node[0].output[0] = name
    return graph


def _stand_in(network: Network, node: NodeProto, spans: dict[str, Span]) -> GraphProto:
    """Return a graph that computes a layer in float, with the roundings that int8 has."""
    graph = _alone(node, "tried")
    layer, name = graph.node[0], graph.node[0].name

    def round_trip(source: str, span: Span | None, result: str) -> str:
        parts = [f"{result}_{part}" for part in ("quantized", "scale", "zero_point")]
        if span is None:
            add_node(graph, "DynamicQuantizeLinear", [source], *parts)
        else:
            steps = [network.put(part, value, graph) for part, value in zip(parts[1:], grid(span), strict=True)]
            add_node(graph, "QuantizeLinear", [source, *steps], parts[0])
        return add_node(graph, "DequantizeLinear", parts, result)

    layer.input[weight_index(node)] = WEIGHTS
    if node.op_type != "Gather":
        layer.input[0] = round_trip(node.input[0], spans.get(node.input[0]), f"{name}_input")
    result = add_node(graph, "Sum", [name, SHIFT], f"{name}_corrected")
    if node.op_type == "Conv" and node.output[0] in spans:
        result = round_trip(result, spans[node.output[0]], f"{name}_output")
    graph.output[0].name = result
    return graph


def _joined(answers: list[list[Any]]) -> list[Array]:
    """Return, for each output that is a tensor of numbers, its values on all the samples."""
    outputs = zip(*answers, strict=True)
    numeric = [each for each in outputs if isinstance(each[0], np.ndarray) and each[0].dtype.kind in "fiub"]
    return [np.concatenate([values.ravel() for values in each]).astype(np.float64) for each in numeric]


def _harm(expected: list[Array], found: list[Array]) -> float:
    harms = []
    for right, given in zip(expected, found, strict=True):
        if right.shape != given.shape:
            harms.append(1.0)
        elif (finite := np.isfinite(right)).any():
            right, given = right[finite], given[finite]
            if not np.isfinite(given).all():
                return OVERFLOW
            error = float(np.mean((right - given) ** 2) / (right.var() or np.mean(right**2) or 1))
            harms.append(error / (1 + error))
    return statistics.fmean(harms or [0.0])
