"""Ranks the layers by what converting each one alone does to the model's outputs."""

import statistics
import time
from itertools import islice
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto

from .calibration import Summary, feeds, summaries
from .conversion import converted, float_model
from .dynamic import dynamic_layers
from .files import opened
from .half import half_layers
from .placement import weighted_layers

SAMPLES = 4
BROKEN = 1e6


def sensitivity(
    model: dict[str, Any], precision: str, calibration: str | None, seconds: float
) -> list[tuple[str, float]]:
    """The harm is the error's power over the output's, summed over the outputs."""
    deadline = time.monotonic() + seconds
    source = float_model(model, precision)
    if calibration is None:
        raise ValueError("ranking the layers needs samples")
    seen = summaries(model, precision, calibration)
    if precision == "fp16":
        nodes = half_layers(source)
    else:
        nodes = dynamic_layers(source) if precision == "int8-dynamic" else weighted_layers(source.graph, seen)
    guesses = {node.name: _guess(node, seen) for node in nodes}
    samples = list(islice(feeds(model, calibration), SAMPLES))
    expected = _answers(source, samples)
    harms: dict[str, float] = {}
    last = 0.0
    for name in sorted(guesses, key=lambda name: -guesses[name]):
        started = time.monotonic()
        if started + last > deadline:
            break
        variant = converted(model, precision, {name}, calibration)
        harms[name] = _harm(expected, _answers(variant, samples)) if variant else 0.0
        last = time.monotonic() - started
    scale = statistics.median([harm / guesses[name] for name, harm in harms.items()] or [1.0])
    return sorted(((n, harms.get(n, scale * guess)) for n, guess in guesses.items()), key=lambda pair: -pair[1])


def _guess(node: NodeProto, seen: dict[str, Summary]) -> float:
    around = [seen[name] for name in (*node.input, *node.output) if name in seen]
    return 1e-12 + sum(((s.high - s.low) / 255) ** 2 / 12 / s.power for s in around if s.power)


def _answers(network: ModelProto, samples: list[dict[str, Any]]) -> list[list[Any]]:
    with opened(network) as session:
        return [session.run(None, sample) for sample in samples]


def _harm(expected: list[list[Any]], found: list[list[Any]]) -> float:
    total = 0.0
    for right, given in zip(zip(*expected, strict=False), zip(*found, strict=False), strict=False):
        a, b = (np.concatenate([np.ravel(x) for x in side]).astype(np.float64) for side in (right, given))
        total += float(np.mean((a - b) ** 2) / (a.var() or 1)) if a.shape == b.shape else 1.0
    return total if np.isfinite(total) else BROKEN
