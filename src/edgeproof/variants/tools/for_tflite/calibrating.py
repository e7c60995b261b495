"""Measures every float tensor on the user's samples."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from .network import Network
from .running import Runner, samples_of

Vector = NDArray[np.float64]


@dataclass(frozen=True)
class Seen:
    """For each channel, which is the last axis. The range includes zero."""

    low: Vector
    high: Vector
    total: Vector
    count: int

    @classmethod
    def of(cls, values: NDArray[np.float32]) -> "Seen":
        rows = values.reshape(-1, values.shape[-1] if values.ndim else 1)
        return cls(
            rows.min(0, initial=0).astype(float),
            rows.max(0, initial=0).astype(float),
            rows.sum(0).astype(float),
            len(rows),
        )

    @property
    def mean(self) -> Vector:
        return self.total / self.count

    @property
    def reach(self) -> Vector:
        return np.maximum(self.high, -self.low)

    def joined(self, other: "Seen") -> "Seen":
        if len(self.low) != len(other.low):
            return self._pooled().joined(other._pooled())
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return Seen(low, high, self.total + other.total, self.count + other.count)

    def scaled(self, factors: Vector) -> "Seen":
        return Seen(self.low * factors, self.high * factors, self.total * factors, self.count)

    def _pooled(self) -> "Seen":
        """For a last axis whose size is open."""
        low, high = self.low.min(keepdims=True), self.high.max(keepdims=True)
        return Seen(low, high, self.total.sum(keepdims=True), self.count * len(self.low))


@lru_cache(maxsize=4)
def calibrate(content: bytes, subgraph: int, calibration: str, stamp: object) -> dict[int, Seen]:
    """By tensor index, for those that stay finite. `stamp` changes with the calibration file."""
    network, runner = Network(content, subgraph), Runner(content, subgraph, keep_all=True)
    computed = [k for op in network.graph.operators if not network.unpacks(op) for k in op.outputs or []]
    watched = [k for k in (*network.graph.inputs, *computed) if network.dtype(k) == "float32"]
    seen: dict[int, Seen] = {}
    for sample in samples_of(network, calibration):
        runner.run(network.graph.inputs, sample)
        for index in watched:
            if (values := runner.read(index)).size:
                now = Seen.of(values)
                seen[index] = seen[index].joined(now) if index in seen else now
    return {index: each for index, each in seen.items() if np.isfinite(each.reach).all()}
