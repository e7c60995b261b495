"""Finds scores that share an output with much larger values, such as coordinates, which would drown their errors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edgeproof.analysis.agreement.difference import Array, Outputs

LARGE = 8.0
SMALLEST_SCORE = 0.01
MOST_COLUMNS = 256


@dataclass(frozen=True)
class ScoreColumns:
    output: str
    axis: int
    chosen: Array

    @property
    def name(self) -> str:
        return f"the scores in {self.output}"

    def take(self, outputs: Outputs) -> Array:
        value = outputs[self.output]
        fits = value.ndim >= -self.axis and value.shape[self.axis] == len(self.chosen)
        return np.compress(self.chosen, value, self.axis) if fits else value


def find_score_columns(samples: Sequence[Outputs]) -> list[ScoreColumns]:
    """Along one axis, every column either stays within 0..1 or goes far beyond, and there are both kinds."""
    found = []
    for name, first in samples[0].items():
        for axis in (-1, -2, -3)[: max(0, first.ndim - 1)] if first.dtype.kind == "f" else ():
            size = first.shape[axis]
            if not 2 <= size <= MOST_COLUMNS:
                continue
            alike = (each[name] for each in samples if each[name].ndim == first.ndim and each[name].shape[axis] == size)
            rows = np.concatenate([np.moveaxis(value, axis, -1).reshape(-1, size) for value in alike])
            low, high = rows.min(axis=0, initial=0), np.abs(rows).max(axis=0, initial=0)
            small = (low >= 0) & (high <= 1.001)
            mixed = small.any() and not small.all() and high[~small].min() >= LARGE
            if mixed and len(rows) >= 8 and high[small].max() >= SMALLEST_SCORE:
                found.append(ScoreColumns(name, axis, small))
                break
    return found
