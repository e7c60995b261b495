"""Ranks the layers by what converting each one alone does to the model's outputs."""

import statistics
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, numpy_helper

from .calibration import Summary, calibrated, spread_samples
from .conversion import converted, float_model
from .dynamic import dynamic_layers
from .files import opened
from .graphs import all_weights
from .half import half_layers
from .placement import weighted_layers

SAMPLES = 6
# The harm to one output stays below 1, so that an overflow outranks any other harm.
OVERFLOW = 1e6
FLOAT16_MAX = 65504.0


def sensitivity(
    model: dict[str, Any], precision: str, calibration: str | None, seconds: float
) -> list[tuple[str, float]]:
    """The harm is the error's power over the output's variance, averaged over the outputs.

    The layers are tried in the order of an estimate, which stands in for those that the time does not reach.
    """
    deadline = time.monotonic() + seconds
    source = float_model(model, precision)
    if calibration is None:
        raise ValueError("ranking the layers needs samples")
    seen = calibrated(model, precision, calibration).seen
    overflowing = {}
    if precision == "fp16":
        nodes = half_layers(source)
        # ONNX Runtime computes most fp16 layers in float32 on a CPU, so a trial would not show an overflow.
        weights = all_weights(source.graph)
        overflowing = {node.name: OVERFLOW for node in nodes if _largest(node, seen, weights) > FLOAT16_MAX}
    else:
        nodes = dynamic_layers(source) if precision == "int8-dynamic" else weighted_layers(source.graph, seen)
    guesses = {node.name: _guess(node, seen) for node in nodes if node.name not in overflowing}
    samples = spread_samples(model, calibration, SAMPLES)
    started = time.monotonic()
    expected = _answers(source, samples) if started < deadline else []
    harms: dict[str, float] = {}
    for name in sorted(guesses, key=lambda name: -guesses[name]):
        now = time.monotonic()
        if now + (now - started) / (len(harms) + 1) >= deadline:
            break
        variant = converted(model, precision, {name}, calibration)
        harms[name] = _harm(expected, _answers(variant, samples)) if variant else 0.0
    scale = statistics.median([harm / guesses[name] for name, harm in harms.items() if harm] or [1.0])
    ranked = overflowing | {name: harms.get(name, min(scale * guess, 1.0)) for name, guess in guesses.items()}
    return sorted(ranked.items(), key=lambda pair: -pair[1])


def _largest(node: NodeProto, seen: dict[str, Summary], weights: dict[str, TensorProto]) -> float:
    sizes = [max(-seen[name].low, seen[name].high) for name in (*node.input, *node.output) if name in seen]
    stored = [weights[name] for name in node.input if name in weights and weights[name].data_type == TensorProto.FLOAT]
    return max(sizes + [float(np.abs(numpy_helper.to_array(weight)).max(initial=0)) for weight in stored], default=0)


def _guess(node: NodeProto, seen: dict[str, Summary]) -> float:
    """The noise of rounding the layer's tensors to 8 bits, against their usual values."""
    around = [seen[name] for name in (*node.input, *node.output) if name in seen]
    return 1e-12 + sum(((s.high - s.low) / 255) ** 2 / 12 / s.typical**2 for s in around if s.typical)


def _answers(network: ModelProto, samples: list[dict[str, Any]]) -> list[NDArray[Any]]:
    """For each output that is a tensor of numbers, its values on all the samples."""
    with opened(network) as session:
        outputs = zip(*(session.run(None, sample) for sample in samples), strict=True)
    numeric = [each for each in outputs if isinstance(each[0], np.ndarray) and each[0].dtype.kind in "fiub"]
    return [np.concatenate([values.ravel() for values in each]).astype(np.float64) for each in numeric]


def _harm(expected: list[NDArray[Any]], found: list[NDArray[Any]]) -> float:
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
