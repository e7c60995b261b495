"""Runs the float model on the samples, once, and keeps the statistics of the tensors that a conversion may need."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
from onnx import TensorProto, ValueInfoProto

from ..ranges import Array, Collector, Seen
from ..samples import count_samples, read_samples
from .graphs import all_types, stamp
from .layers import DENSE, is_conv, is_dense
from .network import Network
from .planning import data_inputs, fused_activations, place
from .repairs import prepared


@dataclass(frozen=True, eq=False)
class Calibration:
    network: Network
    seen: dict[str, Seen]
    # The factors that smoothing has chosen so far, for the next recipe.
    gains: dict[Any, tuple[Array, Seen] | None] = field(default_factory=dict)


def input_names(model: dict[str, Any]) -> list[str]:
    return [entry["tensor"] for entry in model["inputs"]]


def calibrated(model: dict[str, Any], precision: str, calibration: str, most: int | None = None) -> Calibration:
    kind = "fp16" if precision == "fp16" else "int8"
    return _calibrated(stamp(model["path"]), kind, stamp(calibration), tuple(input_names(model)), most)


@lru_cache(maxsize=3)
def _calibrated(
    file: tuple[str, int, int],
    precision: str,
    calibration: tuple[str, int, int],
    inputs: tuple[str, ...],
    most: int | None,
) -> Calibration:
    source = prepared(file[0], precision)
    axes, replaced = (_all_floats(source), {}) if precision == "fp16" else _quantized_tensors(source)
    count = most or count_samples(calibration[0], len(inputs))
    collectors = {name: Collector(axis, count) for name, axis in axes.items() if name not in replaced}
    probe = source.copy()
    computed = [name for name in collectors if name not in inputs]
    declared = {value.name for value in probe.graph.output}
    probe.graph.output.extend(ValueInfoProto(name=name) for name in computed if name not in declared)
    with probe.opened() as session:
        for feed in read_samples(calibration[0], list(inputs), most):
            found = feed | dict(zip(computed, session.run(computed, feed) if computed else [], strict=True))
            for name, collector in collectors.items():
                if isinstance(values := found[name], np.ndarray) and values.dtype == np.float32:
                    collector.add(values)
    seen = {name: each for name, collector in collectors.items() if (each := collector.result())}
    return Calibration(source, seen | {name: seen[after] for name, after in replaced.items() if after in seen})


def _all_floats(network: Network) -> dict[str, int]:
    types = all_types(network.graph)
    names = [value.name for value in network.graph.input] + [n for node in network.graph.node for n in node.output]
    return {name: 1 for name in names if name and types.get(name, 0) in (TensorProto.UNDEFINED, TensorProto.FLOAT)}


def _quantized_tensors(network: Network) -> tuple[dict[str, int], dict[str, str]]:
    """Return each tensor that int8 may round, with the axis of its channels.

    Also return those that are only read by an activation, each with the tensor whose range it takes.
    """
    layers = {n.name for n in network.graph.node if is_conv(n, network.arrays) or is_dense(n, network.arrays)}
    chosen = place(network, layers, None, lambda name: True)
    axes = {name: 1 for node in chosen if node.op_type not in DENSE for name in (*data_inputs(node), *node.output)}
    axes |= {node.input[0]: -1 for node in chosen if node.op_type in DENSE}
    fused, names = fused_activations(network), {node.name for node in chosen}
    replaced: dict[str, str] = {}
    for node in reversed(chosen):
        if node.input[0] in fused and fused[node.input[0]].name in names:
            replaced[node.input[0]] = replaced.get(node.output[0], node.output[0])
    return {name: axis for name, axis in axes.items() if name and name not in network.arrays}, replaced
