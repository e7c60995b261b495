"""What calibration keeps of a tensor, and the range that its quantizer is given."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Span = tuple[float, float]

# How much of a tensor is kept over all samples. A row has one value of each channel.
KEPT_VALUES, FEWEST_ROWS = 2**18, 256
# A clipped value does more harm than a rounded one that is as far off, since such errors all have one sign.
CLIPPING_WEIGHT = 4.0


@dataclass(frozen=True)
class Seen:
    """A tensor's statistics by channel, of its finite values. A range includes zero, as a quantizer's must."""

    # Each sample's extremes, as (sample, channel).
    lows: Array
    highs: Array
    mean: Array
    # Rows drawn at random, and the number of values that they stand for.
    rows: Array
    count: int
    finite: bool
    # Where the channels are: 1 or -1.
    axis: int

    @property
    def low(self) -> Array:
        return np.asarray(self.lows.min(0))

    @property
    def high(self) -> Array:
        return np.asarray(self.highs.max(0))

    @property
    def reach(self) -> Array:
        return np.asarray(np.maximum(self.high, -self.low))

    def scaled(self, factors: Array) -> "Seen":
        scaled = {name: getattr(self, name) * factors.astype(np.float32) for name in ("lows", "highs", "mean", "rows")}
        return replace(self, **scaled)

    def span(self, clipped: bool = False) -> Span:
        """Return the range of all values or, if `clipped`, the one with the least squared error."""
        low, high = float(self.lows.min()), float(self.highs.max())
        if clipped and low < high:
            high = self._best_end(self.highs, self.rows, -low)
            low = -self._best_end(-self.lows, -self.rows, high)
        # A tensor that was always zero still needs a scale that the kernels take.
        return (low, high) if high - low > 1e-20 else (0.0, 1.0)

    def _best_end(self, peaks: Array, rows: Array, other_end: float) -> float:
        """Return the upper end that best trades the error of rounding against that of clipping.

        The rows stand for the bulk of the values. The peaks add the rare, large ones, which a draw would miss.
        """
        ends = float(peaks.max()) * 2 ** -np.linspace(0, 2, 33)
        each_row = self.count / rows.size
        errors = each_row * np.count_nonzero(rows) * ((ends + other_end) / 255) ** 2 / 12
        for values, weight in ((peaks, 1.0), (rows, each_row)):
            beyond = values[values > ends[-1]].astype(np.float64)
            errors += CLIPPING_WEIGHT * weight * np.array([np.square(beyond[beyond > end] - end).sum() for end in ends])
        return float(ends[errors.argmin()])


class Collector:
    """Gathers a tensor's statistics, one of `samples` at a time."""

    def __init__(self, axis: int, samples: int) -> None:
        self._axis, self._samples = axis, samples
        self._random = np.random.default_rng(0)
        self._parts: list[Seen] = []

    def add(self, values: Array) -> None:
        if not values.size:
            return
        shape = values.shape if values.ndim > 1 else (1, values.size)
        axis = self._axis % len(shape)
        cube = values.reshape(math.prod(shape[:axis]), shape[axis], -1)
        low, high = cube.min((0, 2), initial=0), cube.max((0, 2), initial=0)
        if not (finite := bool(np.isfinite([low, high]).all())):
            cube = np.where(np.isfinite(cube), cube, 0)
            low, high = cube.min((0, 2), initial=0), cube.max((0, 2), initial=0)
        outer, channels, inner = cube.shape
        # An axis this long holds positions rather than channels, and many rows of it would fill the memory.
        fewest = FEWEST_ROWS if channels <= 2**14 else 1
        wanted = math.ceil(max(KEPT_VALUES / channels, fewest) / self._samples)
        places = self._random.choice(outer * inner, min(wanted, outer * inner), replace=False)
        rows = cube[places // inner, :, places % inner]
        with np.errstate(over="ignore", invalid="ignore"):
            mean = np.einsum("ocp->c", cube) / (outer * inner)
        self._parts.append(Seen(low[None], high[None], mean, rows, values.size, finite, self._axis))

    def result(self) -> Seen | None:
        """Return the statistics, or None if the tensor was always empty."""
        parts = self._parts
        if not parts:
            return None
        if len({len(part.mean) for part in parts}) > 1:
            parts = list(map(_pooled, parts))
        lows, highs, rows = (np.concatenate([getattr(p, name) for p in parts]) for name in ("lows", "highs", "rows"))
        counts = [part.count for part in parts]
        mean = np.average([part.mean for part in parts], 0, counts).astype(np.float32)
        return Seen(lows, highs, mean, rows, sum(counts), all(part.finite for part in parts), self._axis)


def _pooled(part: Seen) -> Seen:
    """Merge all channels into one, for an axis whose size differs between samples."""
    lows, highs = part.lows.min(keepdims=True), part.highs.max(keepdims=True)
    return replace(part, lows=lows, highs=highs, mean=part.mean.mean(keepdims=True), rows=part.rows.reshape(-1, 1))
