"""The geometry of the report's charts. The template draws them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import numpy as np

from edgeproof.analysis.advice import NEGLIGIBLE, pareto_front
from edgeproof.checks.cost import METRIC_NAMES
from edgeproof.schema.performance import Placement, Profile
from edgeproof.schema.record import Block
from edgeproof.schema.result import Divergence, Row

# Values are placed along an axis in percent, so that a chart fits any width while its text keeps its size.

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


@dataclass(frozen=True)
class LinearAxis:
    low: float
    high: float

    @classmethod
    def around(cls, values: Iterable[float], least_span: float) -> "LinearAxis":
        low, high = min(known := [0, *values]), max(known)
        margin = 0.08 * max(high - low, least_span)
        return cls(low - margin, max(high, low + least_span) + margin)

    def __call__(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        rough = (self.high - self.low) / (MOST_TICKS - 1)
        step = next(each for m in (1, 2, 5, 10) if (each := m * 10.0 ** math.floor(math.log10(rough))) >= rough)
        return [
            (self(k * step), short(k * step))
            for k in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        ]


def short(value: float) -> str:
    return f"{value:.0e}".replace("e-0", "e-") if 0 < value < 0.001 else f"{float(f'{value:.3g}'):g}"


BINS = 120
MOST_POINTS = 160
MOST_STRETCHES = 200
MOST_FAMILIES = 7
HIGHEST_DB = 100


@dataclass(frozen=True)
class Spread:
    """The distribution of one row's inference times. Paths lie in a box of 100 by 100."""

    histogram: str
    band: str
    line: str
    set_starts: list[float]
    lowest: str
    highest: str


def spreads(blocks: Mapping[int, Sequence[Block]]) -> tuple[LogAxis, dict[int, Spread]]:
    times = {row: np.maximum([t for block in each for t in block.times_ns], 1) / 1e6 for row, each in blocks.items()}
    axis = LogAxis.around(float(edge) for each in times.values() for edge in np.percentile(each, [0, 99.5]))
    return axis, {row: _spread(times[row], blocks[row], axis) for row in blocks}


def _spread(times: np.ndarray, blocks: Sequence[Block], axis: LogAxis) -> Spread:
    # The last bin also holds the few inferences beyond it.
    counts, _ = np.histogram(np.log(times.clip(axis.low, axis.high)), BINS, (np.log(axis.low), np.log(axis.high)))
    heights = 100 - 96 * np.sqrt(counts / max(counts.max(), 1))
    histogram = "M0 100" + "".join(f"V{y:.0f}H{100 * (k + 1) / BINS:.1f}" for k, y in enumerate(heights)) + "V100"
    parts = np.array([np.percentile(part, [5, 50, 95]) for part in np.array_split(times, min(len(times), MOST_POINTS))])
    own = LogAxis.around([float(parts.min()), float(parts.max())], least_ratio=1.1)
    across = np.linspace(0, 100, max(len(parts), 2))

    def points(column: int) -> list[str]:
        return [
            f"{x:.1f},{100 - own(y):.0f}" for x, y in zip(across, np.resize(parts[:, column], len(across)), strict=True)
        ]

    sizes = [sum(len(block.times_ns) for block in each) for _, each in groupby(blocks, lambda block: block.set)]
    starts = [round(100 * done / len(times), 1) for done in accumulate(sizes[:-1])]
    band = " ".join(points(2) + points(0)[::-1])
    return Spread(histogram, band, " ".join(points(1)), starts, short(parts.min()), short(parts.max()))


class Loss(NamedTuple):
    """What a row's answers lose, with the ends of its interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Point:
    number: int
    x: float
    y: float
    loss: Loss
    # Where its label goes, in lines from the point.
    shift: int
    on_front: bool


@dataclass(frozen=True)
class Scatter:
    title: str
    measure: str
    lead: str
    across: LogAxis
    up: LogAxis | LinearAxis
    points: list[Point]


def _costs(rows: Mapping[int, Row]) -> dict[int, Loss]:
    """Return the accuracy costs in points. A row without one that passes matches the baseline, and loses nothing."""
    found = {}
    for number, row in rows.items():
        if cost := row.accuracy_cost:
            found[number] = Loss(100 * cost.value, 100 * cost.low, 100 * cost.high)
        elif row.verdict == "pass":
            found[number] = Loss(0, 0, 0)
    return found


def scatter(all_rows: Mapping[int, Row]) -> Scatter | None:
    """Return speed against the accuracy cost. Where the task has none, it is against the KL, or else the error."""
    rows = {number: row for number, row in all_rows.items() if row.speedup.value}
    up: LogAxis | LinearAxis
    if costs := [row.accuracy_cost for row in rows.values() if row.accuracy_cost]:
        losses, title = _costs(rows), "Speed against accuracy"
        measure = f"points of {METRIC_NAMES.get(costs[0].metric, costs[0].metric)} lost"
        lead = (
            "The loss is measured on the labels."
            if costs[0].source == "labels"
            else "The loss is an estimate, without labels."
        )
        up = LinearAxis.around((each for loss in losses.values() for each in loss), least_span=1)
    else:
        errors = {k: (row.language.kl, "KL, nats") for k, row in rows.items() if row.language}
        errors = errors or {k: (row.error.value, row.error.measure) for k, row in rows.items() if row.error}
        losses = {k: Loss(*[max(value, NEGLIGIBLE)] * 3) for k, (value, _) in errors.items()}
        title, measure = "Speed against error", next((measure for _, measure in errors.values()), "")
        lead = "An error below 1e-5 counts as none."
        up = LogAxis.around((loss.value for loss in losses.values()), least_ratio=100)
    if len(losses) < 2:
        return None
    across = LogAxis.around(
        end for k in losses for end in (rows[k].speedup.value, rows[k].speedup.low, rows[k].speedup.high)
    )
    crowd: dict[tuple[int, int], int] = defaultdict(int)
    points, front = [], pareto_front(rows, {number: loss.value for number, loss in losses.items()})
    for number in sorted(losses, key=lambda k: -(rows[k].speedup.value or 0)):
        row, loss = rows[number], losses[number]
        x, y = across(row.speedup.value or 1), round(100 - up(loss.value), 2)
        cell = round(x / 5), round(y / 8)
        points.append(Point(number, x, y, loss, crowd[cell], number in front))
        crowd[cell] += 1
    return Scatter(title, measure, lead, across, up, points)


def strip(placement: Placement) -> list[tuple[bool, int, str]]:
    """Return, for each stretch of operators, whether it ran on the device, its length and its title.

    A very ragged graph is drawn in fewer stretches, by where most of each ran.
    """
    stretches = placement.stretches
    each = -(-len(stretches) // MOST_STRETCHES) or 1
    drawn = []
    for start in range(0, len(stretches), each):
        part = stretches[start : start + each]
        ops, on_device = sum(s.ops for s in part), sum(s.ops for s in part if s.on_device)
        drawn.append((2 * on_device > ops, ops, f"{ops} from {part[0].first}" if ops > 1 else part[0].first))
    return drawn


def family_bars(profiles: Mapping[int, Profile]) -> tuple[list[str], dict[int, list[tuple[int, str, float]]]]:
    """Return the families that get a colour, and each row's bars as colour, family and milliseconds."""
    weight: dict[str, float] = defaultdict(float)
    for profile in profiles.values():
        for name, ms in profile.families.items():
            weight[name] += ms / (profile.total_ms or 1)
    names = sorted(weight, key=lambda name: -weight[name])[:MOST_FAMILIES]
    bars = {}
    for number, profile in profiles.items():
        rest = sum(ms for name, ms in profile.families.items() if name not in names)
        parts = [*((name, profile.families.get(name, 0)) for name in names), ("Others", rest)]
        bars[number] = [(colour, name, ms) for colour, (name, ms) in enumerate(parts) if ms]
    return names + (["Others"] if len(weight) > len(names) else []), bars


@dataclass(frozen=True)
class Drifts:
    """By row, the line of its SNR along the recording. `top` and `bottom` are the scale's ends, in dB."""

    lines: dict[int, str]
    top: int
    bottom: int


def drifts(rows: Mapping[int, Row]) -> Drifts | None:
    curves = {number: row.drift.snr_db for number, row in rows.items() if row.drift and row.drift.snr_db}
    if not curves:
        return None
    top = 10 * math.floor(min(HIGHEST_DB - 20, *map(min, curves.values())) / 10)
    bottom = min(HIGHEST_DB, max(top + 20, 10 * math.ceil(max(map(max, curves.values())) / 10)))

    def line(snrs: list[float]) -> str:
        heights = 5 + 90 * (np.clip(snrs, top, bottom) - top) / (bottom - top)
        return " ".join(f"{x:.1f},{y:.0f}" for x, y in zip(np.linspace(0, 100, len(snrs)), heights, strict=True))

    return Drifts({number: line(snrs) for number, snrs in curves.items()}, top, bottom)


@dataclass(frozen=True)
class Curve:
    line: str
    rounding: str
    first: tuple[float, float] | None
    ticks: list[tuple[float, str]]


def curve(divergence: Divergence) -> Curve:
    """Return the chart of the SNR by layer. The worse a layer, the higher it is drawn."""
    layers = divergence.layers
    top = max(min(0, min(layer.snr_db for layer in layers)), -40)
    bottom = min(HIGHEST_DB, max(40, *(layer.snr_db for layer in layers)))

    def place(index: int, snr: float) -> tuple[float, float]:
        return round(2 + 96 * index / max(len(layers) - 1, 1), 1), round(
            4 + 92 * (min(max(snr, top), bottom) - top) / (bottom - top), 1
        )

    def line(values: list[float | None]) -> str:
        return " ".join("{},{}".format(*place(k, value)) for k, value in enumerate(values) if value is not None)

    first = place(layers.index(divergence.first), divergence.first.snr_db) if divergence.first else None
    ticks = [(place(0, snr)[1], f"{snr} dB") for snr in range(-40, HIGHEST_DB + 1, 20) if top <= snr <= bottom]
    return Curve(line([each.snr_db for each in layers]), line([each.rounding_db for each in layers]), first, ticks)
