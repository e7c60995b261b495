"""Places values along an axis, in percent, so that a chart fits any width while its text keeps its size."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

MOST_TICKS = 7


@dataclass(frozen=True)
class LogAxis:
    low: float
    high: float

    @classmethod
    def around(cls, values: Iterable[float | None], least_ratio: float = 1.25) -> "LogAxis":
        known = [value for value in values if value and math.isfinite(value)] or [1.0]
        low, high = min(known), max(known)
        margin = max((high / low) ** 0.06, math.sqrt(least_ratio * low / high), 1.01)
        return cls(low / margin, high * margin)

    def __call__(self, value: float) -> float:
        share = math.log(max(value, self.low) / self.low) / math.log(self.high / self.low)
        return round(100 * min(share, 1), 2)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """The densest round values that fit."""
        powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
        choices = [[k / 100 for k in range(100, 1000, step)] for step in (2, 5, 10, 20, 50, 100)] + [
            [1, 1.5, 2, 3, 5, 7],
            [1, 2, 5],
            [1, 3],
            [1],
        ]
        for mantissas in choices:
            values = [m * 10.0**p for p in powers for m in mantissas if self.low <= m * 10.0**p <= self.high]
            places = list(map(self, values))
            if len(values) <= MOST_TICKS and all(b - a > 12 for a, b in pairwise(places)):
                break
        else:
            values = values[:: math.ceil(len(values) / (MOST_TICKS - 1))]
        return [(self(value), short(value)) for value in values]


def short(value: float) -> str:
    return f"{value:.0e}".replace("e-0", "e-") if 0 < value < 0.001 else f"{float(f'{value:.3g}'):g}"
