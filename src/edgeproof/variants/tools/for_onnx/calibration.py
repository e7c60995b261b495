"""Runs the float model on the calibration samples, once, and keeps a summary of each tensor."""

from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, ValueInfoProto

from ..samples import read_samples
from .files import opened, quiet_options, stamp
from .graphs import all_types, copy_of
from .prepare import prepared


@dataclass(frozen=True)
class Channels:
    low: NDArray[Any]
    high: NDArray[Any]
    mean: NDArray[Any]


@dataclass
class Summary:
    """Of a tensor's finite values. Its range holds zero, as that of a quantizer must."""

    low: float = 0.0
    high: float = 0.0
    # The usual size of a value that is not zero. A mean would follow the outliers that make a tensor hard to round.
    typical: float = 0.0
    samples: int = 0
    finite: bool = True
    channels: Channels | None = None

    def add(self, values: NDArray[Any]) -> None:
        if not values.size:
            return
        others = tuple(axis for axis in range(values.ndim) if axis != 1 or values.ndim < 3)
        low, high = np.minimum(values.min(axis=others), 0), np.maximum(values.max(axis=others), 0)
        if not np.isfinite([low, high]).all():
            self.finite = False
            self.add(values[np.isfinite(values)])
            return
        self.samples += 1
        self.low, self.high = min(self.low, float(low.min())), max(self.high, float(high.max()))
        some = np.abs(values.ravel()[:: values.size // 2000 | 1], dtype=np.float64)
        self.typical += (float(np.median(some[some > 0]) if some.any() else 0) - self.typical) / self.samples
        old, self.channels = self.channels, None
        if values.ndim >= 3 and max(-self.low, self.high) < 1e30:
            mean = values.mean(axis=others)
            if self.samples == 1:
                self.channels = Channels(low, high, mean)
            elif old and old.mean.shape == mean.shape:
                mean = old.mean + (mean - old.mean) / self.samples
                self.channels = Channels(np.minimum(low, old.low), np.maximum(high, old.high), mean)

    def times(self, gain: NDArray[Any]) -> "Summary":
        assert self.channels
        scaled = Channels(self.channels.low * gain, self.channels.high * gain, self.channels.mean * gain)
        return replace(self, low=float(scaled.low.min()), high=float(scaled.high.max()), channels=scaled)


@dataclass(frozen=True, eq=False)
class Calibration:
    model: ModelProto
    seen: dict[str, Summary]


def spread_samples(model: dict[str, Any], calibration: str, count: int) -> list[dict[str, NDArray[Any]]]:
    """From all over the file, since neighbouring frames of a video are much alike."""
    names = [entry["tensor"] for entry in model["inputs"]]
    total = sum(1 for _ in read_samples(calibration, names))
    return list(islice(read_samples(calibration, names), 0, None, max(-(-total // count), 1)))


def calibrated(model: dict[str, Any], precision: str, calibration: str) -> Calibration:
    names = tuple(entry["tensor"] for entry in model["inputs"])
    return _calibrated(stamp(model["path"]), "fp16" if precision == "fp16" else "int8", stamp(calibration), names)


@lru_cache(maxsize=2)
def _calibrated(
    file: tuple[str, int, int], precision: str, calibration: tuple[str, int, int], inputs: tuple[str, ...]
) -> Calibration:
    source = prepared(file[0], precision)
    probe = _showing_all(source)
    names = [value.name for value in probe.graph.output]
    options = quiet_options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    seen: dict[str, Summary] = {}
    with opened(probe, options) as session:
        for feed in read_samples(calibration[0], list(inputs)):
            for name, values in (feed | dict(zip(names, session.run(names, feed), strict=True))).items():
                if isinstance(values, np.ndarray) and values.dtype == np.float32:
                    seen.setdefault(name, Summary()).add(values)
    return Calibration(source, seen)


def _showing_all(network: ModelProto) -> ModelProto:
    probe = copy_of(network)
    types, shown = all_types(probe.graph), {value.name for value in probe.graph.output}
    for node in probe.graph.node:
        for name in node.output:
            if name and name not in shown and types.get(name, 0) in (TensorProto.UNDEFINED, TensorProto.FLOAT):
                probe.graph.output.append(ValueInfoProto(name=name))
    return probe
