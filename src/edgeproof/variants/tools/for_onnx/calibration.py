"""Runs the float model on the calibration samples, once, and keeps a summary of each tensor."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, ValueInfoProto

from ..samples import read_samples
from .files import opened, quiet_options, stamp
from .graphs import all_types, copy_of
from .prepare import prepared


@dataclass
class Summary:
    low: float = 0.0
    high: float = 0.0
    squares: float = 0.0
    count: int = 0
    finite: bool = True

    def add(self, values: NDArray[Any]) -> None:
        if values.dtype != np.float32 or not values.size:
            return
        low, high = float(values.min()), float(values.max())
        if not np.isfinite([low, high]).all():
            self.finite = False
            return
        self.low, self.high = min(self.low, low), max(self.high, high)
        flat = values.ravel()
        some = flat[:: flat.size // 4099 + 1].astype(np.float64)
        self.squares += float(np.square(some).sum())
        self.count += some.size

    @property
    def power(self) -> float:
        return self.squares / max(self.count, 1)


def feeds(model: dict[str, Any], calibration: str) -> Iterator[dict[str, NDArray[Any]]]:
    return read_samples(calibration, [entry["tensor"] for entry in model["inputs"]])


def summaries(model: dict[str, Any], precision: str, calibration: str) -> dict[str, Summary]:
    names = tuple(entry["tensor"] for entry in model["inputs"])
    return _summaries(stamp(model["path"]), "fp16" if precision == "fp16" else "int8", stamp(calibration), names)


@lru_cache(maxsize=4)
def _summaries(
    file: tuple[str, int, int], precision: str, calibration: tuple[str, int, int], inputs: tuple[str, ...]
) -> dict[str, Summary]:
    probe = _showing_all(prepared(file[0], precision))
    names = [value.name for value in probe.graph.output]
    options = quiet_options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    found: dict[str, Summary] = {}
    with opened(probe, options) as session:
        for feed in read_samples(calibration[0], list(inputs)):
            for name, values in (feed | dict(zip(names, session.run(names, feed), strict=True))).items():
                if isinstance(values, np.ndarray) and values.dtype == np.float32:
                    found.setdefault(name, Summary()).add(values)
    return found


def _showing_all(network: ModelProto) -> ModelProto:
    probe = copy_of(network)
    types, shown = all_types(probe.graph), {value.name for value in probe.graph.output}
    for node in probe.graph.node:
        for name in node.output:
            if name and name not in shown and types.get(name, TensorProto.FLOAT) == TensorProto.FLOAT:
                probe.graph.output.append(ValueInfoProto(name=name))
    return probe
