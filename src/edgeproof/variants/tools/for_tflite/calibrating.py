"""Measures the range of every float tensor on the user's samples."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from .network import Network
from .running import Runner, samples_of


@dataclass(frozen=True)
class Seen:
    low: float
    high: float


@lru_cache(maxsize=4)
def calibrate(content: bytes, subgraph: int, calibration: str, stamp: object) -> dict[int, Seen]:
    """By tensor index. `stamp` changes with the calibration file."""
    network, runner = Network(content, subgraph), Runner(content, subgraph, keep_all=True)
    computed = [
        k
        for op in network.graph.operators
        if network.kind(op) != "DEQUANTIZE" or not network.is_constant(op.inputs[0])
        for k in op.outputs or []
    ]
    watched = [k for k in (*network.graph.inputs, *computed) if network.dtype(k) == "float32"]
    ranges = dict.fromkeys(watched, (0.0, 0.0))
    for sample in samples_of(network, calibration):
        runner.run(network.graph.inputs, sample)
        for index, (low, high) in ranges.items():
            values = runner.read(index)
            ranges[index] = float(values.min(initial=low)), float(values.max(initial=high))
    return {index: Seen(*span) for index, span in ranges.items() if np.isfinite(span).all()}
