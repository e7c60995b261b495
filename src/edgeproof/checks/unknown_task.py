"""The plausible readings of outputs whose task is unknown or only guessed. None of them may show harm.

One number over a whole tensor hides a dead column beside a large one, a lost peak among blank frames, and anything on
top of a large offset. So each such output is also read as the tasks would read it, and scores that share an output
with much larger values are compared on their own.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from edgeproof.checks.pieces import Derived, every_row, flat_pieces, highest, row_pieces, shape_only
from edgeproof.checks.tasks.base import (
    WIDEST_LOGITS,
    WIDEST_ROW,
    Evidence,
    Sample,
    Scale,
    Seen,
    Task,
    Total,
    is_sigmoid,
    is_unit,
    log_odds,
    numbers,
    price_threshold,
    priced,
    sums_to_one,
    threshold_sharpness,
)
from edgeproof.checks.tasks.classification import Classification
from edgeproof.checks.tasks.image import Image
from edgeproof.checks.tasks.multilabel import Multilabel
from edgeproof.checks.tasks.regression import Regression, column_axis, luck
from edgeproof.checks.tasks.segmentation import Segmentation
from edgeproof.checks.values import FEW_SAMPLES, Array, Outputs, masked
from edgeproof.formats.description import Tensor
from edgeproof.schema.record import Difference

# Logits whose best is not this far above their median would be a model that is sure of nothing.
CLEAR_LEAD = 1.0
# A score that says "found" is clearly below its threshold for most of the data.
CLEARLY_BELOW, MOSTLY = -1.5, 0.6
FP32_ERROR = 1e-5
UNLIKE = 10
RARE = 0.2
# Of a row that is too wide to hold: this many scores at random, and as many of the highest.
SCORES_HELD = 2**15
MOST_VALUES = 200_000


@dataclass(frozen=True)
class Meaning:
    """How the user is told of a reading."""

    read_as: str
    metric: str
    tasks: str


MEANINGS = {
    "columns": Meaning("quantities, one a column", "R2 in its worst column", "regression or embedding"),
    "classes": Meaning("scores of classes", "top-1", "classification"),
    "positions": Meaning("scores of classes at each position", "F1", "ctc, segmentation or token-classification"),
    "thresholds": Meaning("scores with a threshold", "F1", "multilabel, detection or segmentation"),
}


def could_show_harm(difference: Difference) -> bool:
    """Return False for errors as small as those of fp32 itself, which spares most rows the readings' work."""
    typical = math.sqrt(sum(difference.signal) / max(sum(difference.size), 1))
    return max(difference.largest) > FP32_ERROR * typical


def _alike(reference: Array, output: Array, axis: int | None) -> tuple[Array, Array] | None:
    """Return both in the reference's shape, if they have as many values and this axis."""
    if reference.size != output.size or not reference.size or (axis is not None and axis >= reference.ndim):
        return None
    return reference, output.reshape(reference.shape)


@dataclass(frozen=True)
class _Scores:
    """Some rows of an output. Of rows that are too wide to hold, `typical` has a sample and `best` the highest."""

    typical: Array
    best: Array
    classes: Array
    probabilities: bool

    @staticmethod
    def of(samples: Sequence[Outputs], name: str, axis: int) -> "_Scores":
        width = samples[0][name].shape[axis]
        if width <= WIDEST_ROW:
            is_row = samples[0][name].size == width
            rows = _filled_rows(samples, name, width) if is_row else _some_rows(samples, name, axis)
            return _Scores(rows, rows, rows.argmax(1), sums_to_one(rows))
        places = np.random.default_rng(0).integers(width, size=SCORES_HELD)
        typical, best, classes, sums = [], [], [], []
        for value in _alike_values(samples, name, axis):
            row = np.moveaxis(value, axis, -1)[(0,) * (value.ndim - 1)]
            best.append(highest(map(numbers, flat_pieces(row)), SCORES_HELD))
            typical.append(np.append(numbers(np.append(row[places], row.min())), best[-1][0]))
            classes.append(row.argmax())
            sums.append(row.sum(dtype=np.float64))
        probabilities = is_unit(np.array(typical)) and sums_to_one(np.outer(sums, [0.5, 0.5]))
        return _Scores(np.array(typical), np.array(best), np.array(classes), probabilities)


class _Choice(Task):
    """The best score along one axis is the answer. Where most positions have the same one, only the others count."""

    def __init__(self, evidence: Evidence, tensor: Tensor, axis: int, scores: _Scores) -> None:
        super().__init__(evidence, [tensor])
        self.axis, self.scale = axis, Scale.fit(scores.best, scores.probabilities)
        several = math.prod(evidence.shape(tensor)) > evidence.shape(tensor)[axis]
        self.kind = "positions" if several else "classes"
        classes, counts = np.unique(scores.classes, return_counts=True)
        self.usual = int(classes[counts.argmax()]) if several else -1

    def observe(self, reference: Outputs, output: Outputs, sample: Sample) -> Seen:
        if (pair := _alike(reference[self.outputs[0]], output[self.outputs[0]], self.axis)) is None:
            return priced(0, worth=0)
        total, worth = Total(), 0
        for prices, classes, _ in self.scale.choices(*pair, self.axis):
            total.add(prices)
            worth += int(np.count_nonzero(classes != self.usual))
        return priced(total.loss, total.smooth, worth, total.mean_risk)


class _Thresholds(Task):
    """In some columns, a probability above one half or a logit above 0 is a finding."""

    def __init__(self, evidence: Evidence, tensor: Tensor, axis: int | None, unit: Array, logits: Array) -> None:
        super().__init__(evidence, [tensor])
        self.axis, self.unit, self.logits = axis, unit, logits
        self.sharpness = threshold_sharpness(self._margins(_some_rows(evidence.samples, tensor.name, axis)))

    def _margins(self, rows: Array) -> Array:
        return np.append(log_odds(numbers(rows[:, self.unit])), numbers(rows[:, self.logits]))

    def observe(self, reference: Outputs, output: Outputs, sample: Sample) -> Seen:
        pair = _alike(reference[self.outputs[0]], output[self.outputs[0]], self.axis)
        if pair is None or (1 if self.axis is None else pair[0].shape[self.axis]) != len(self.unit):
            return priced(0, worth=0)
        total, worth = Total(), 0
        for tables in zip(*(row_pieces(each, self.axis) for each in pair), strict=True):
            before, after = (self.sharpness * self._margins(rows) for rows in tables)
            total.add(price_threshold(before, after))
            worth += int(np.count_nonzero(before > 0))
        return priced(total.loss / 2, total.smooth / 2, worth, total.mean_risk / 2)


def find_readings(evidence: Evidence, task: Task) -> dict[str, Task]:
    """Return the readings that the task leaves open, each under its kind and its output's name."""
    found: dict[str, Task] = {}
    for tensor in evidence.floats():
        alone = replace(evidence, tensors=[tensor], guessing=False)
        if not evidence.samples[0][tensor.name].size:
            continue
        if tensor.name not in task.outputs:
            found |= {f"{kind} {tensor.name}": each for kind, each in _plain_readings(alone, tensor)}
        elif evidence.guessing:
            found |= {f"{kind} {tensor.name}": each for kind, each in _readings_beside(task, alone, tensor)}
    return found


def _readings_beside(task: Task, evidence: Evidence, tensor: Tensor) -> Iterator[tuple[str, Task]]:
    """Yield the other plausible readings of an output whose task was guessed, since a guess can be wrong."""
    # Logits do not tell whether a softmax or a sigmoid follows.
    if isinstance(task, Classification | Segmentation) and task.may_be_multilabel:
        yield from (("thresholds", each) for each in _threshold_readings(evidence, tensor))
    scores = isinstance(task, Classification | Multilabel)
    if (scores and _has_unlike_columns(evidence, tensor)) or (isinstance(task, Image) and _is_sparse(evidence, tensor)):
        yield from (("columns", each) for each in [Regression.fit(evidence)] if each)


def _has_unlike_columns(evidence: Evidence, tensor: Tensor) -> bool:
    """Return whether the columns differ in scale. Class scores share one, and a price and a rate do not."""
    rows = _some_rows(evidence.samples, tensor.name, column_axis(evidence, tensor))
    rows = rows[:, ~masked(rows).any(0)]
    if len(rows) < FEW_SAMPLES or not rows.size or is_sigmoid(tensor) or "softmax" in (tensor.made_by or "").lower():
        return False
    spread = rows.std(0)
    # Of a thousand classes on a few samples, some vary far more than others by chance.
    apart = UNLIKE * max(1, luck(len(spread), len(rows)) / 2)
    unlike = spread.max() > apart * spread.min() or np.ptp(rows.mean(0)) > 2 * UNLIKE * np.median(spread)
    return bool(unlike) and not sums_to_one(rows)


def _is_sparse(evidence: Evidence, tensor: Tensor) -> bool:
    """Return whether the output is a few peaks, as a heatmap is.

    Those can be lost at a high PSNR, which suits images that fill their range.
    """
    values = _some_rows(evidence.samples, tensor.name, None)
    return bool(max(np.ptp(values), np.abs(values).max()) > UNLIKE * values.std())


def _plain_readings(evidence: Evidence, tensor: Tensor) -> Iterator[tuple[str, Task]]:
    chosen = list(_choice_readings(evidence, tensor))
    yield from ((each.kind, each) for each in chosen[:1])
    if not any(each.scale.probabilities for each in chosen):
        yield from (("thresholds", each) for each in _threshold_readings(evidence, tensor))
        only_scores = chosen and "logit" in tensor.name.lower() and not _has_unlike_columns(evidence, tensor)
        if not only_scores and (regression := Regression.fit(evidence)):
            yield "columns", regression


def _is_alike(value: Array, first: Array, axis: int | None) -> bool:
    return bool(value.size) and value.ndim == first.ndim and (axis is None or value.shape[axis] == first.shape[axis])


def _alike_values(samples: Sequence[Outputs], name: str, axis: int | None) -> Iterator[Array]:
    """Yield the output of each sample that has the first one's columns."""
    first = shape_only(samples[0][name])
    return (each[name] for each in samples if _is_alike(each[name], first, axis))


def _some_rows(samples: Sequence[Outputs], name: str, axis: int | None) -> Array:
    count, values = sum(1 for _ in _alike_values(samples, name, axis)), _alike_values(samples, name, axis)
    return numbers(np.concatenate([every_row(each, axis, 1 + each.size * count // MOST_VALUES) for each in values]))


def _filled_rows(samples: Sequence[Outputs], name: str, width: int) -> Array:
    """Return each sample's only row. One that is shorter, as a short sentence's, is filled up with what cannot win."""
    rows = [row for each in samples if 0 < len(row := numbers(each[name]).ravel()) <= width]
    lowest = (0 if is_unit(row) else row.min() for row in rows)
    return np.array([np.append(row, [low] * (width - len(row))) for row, low in zip(rows, lowest, strict=True)])


def _choice_readings(evidence: Evidence, tensor: Tensor) -> Iterator[_Choice]:
    """Yield the output read as class scores, if it looks like those.

    Classes lie along the last axis that keeps its size or, in a map with its channels first, along the first. A lone
    row is a choice whatever its length, as that of the token where an answer starts.
    """
    axes = [axis for axis, size in enumerate(evidence.shape(tensor)) if size != 1]
    usual = column_axis(evidence, tensor)
    last = (axes if len(axes) == 1 else evidence.fixed_axes(tensor))[-1:]
    for axis in [usual] if usual and len(axes) >= 3 else last:
        scores = _Scores.of(evidence.samples, tensor.name, axis)
        rows = scores.typical
        shown = np.maximum(rows, rows[~masked(rows)].min(initial=0))
        lead, width = np.median(shown.max(1) - np.median(shown, axis=1)), np.median(shown.std(1))
        logits = not is_unit(rows) and lead >= CLEAR_LEAD and 6 * width <= WIDEST_LOGITS
        if scores.probabilities or logits or (is_sigmoid(tensor) and len(axes) == 1):
            yield _Choice(evidence, tensor, axis, scores)


def _threshold_readings(evidence: Evidence, tensor: Tensor) -> Iterator[_Thresholds]:
    axis = column_axis(evidence, tensor)
    rows = _some_rows(evidence.samples, tensor.name, axis)
    unit = ((rows >= 0) & (rows <= 1.001)).all(0)
    margins = np.where(unit, log_odds(rows), rows)
    decided = np.mean(np.abs(margins) > -CLEARLY_BELOW, axis=0) >= MOSTLY
    below = np.mean(margins < 0, axis=0)
    scores = (decided & (below > 1 - RARE)) | is_sigmoid(tensor)
    # Columns that are often above the threshold would drown the rare findings of the others.
    scores = scores if scores.any() else decided & (below > RARE)
    if scores.any():
        yield _Thresholds(evidence, tensor, axis, scores & unit, scores & ~unit)


# Scores that share an output with much larger values, such as coordinates, which would drown their errors.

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

    def of(self, outputs: Outputs) -> Outputs:
        """Return these columns as an output of their own."""
        return Derived([self.name], lambda _: self._take(outputs[self.output]))

    def _take(self, value: Array) -> Array:
        fits = value.ndim >= -self.axis and value.shape[self.axis] == len(self.chosen)
        if not fits:
            return value
        places = np.flatnonzero(self.chosen)
        # One run of columns needs no copy.
        columns = slice(places[0], places[-1] + 1) if np.ptp(places) < len(places) else places
        return np.moveaxis(np.moveaxis(value, self.axis, -1)[..., columns], -1, self.axis)


def find_score_columns(samples: Sequence[Outputs]) -> list[ScoreColumns]:
    """Find the outputs that mix scores with large values.

    Along one axis, every column either stays within 0..1 or goes far beyond, and there are both kinds.
    """
    found = []
    for name in samples[0]:
        first, shapes = shape_only(samples[0][name]), {each[name].shape for each in samples}
        for axis in (-1, -2, -3)[: max(0, first.ndim - 1)] if first.dtype.kind == "f" else ():
            size = first.shape[axis]
            if not 2 <= size <= MOST_COLUMNS or any(
                shape[axis] != size for shape in shapes if len(shape) == first.ndim
            ):
                continue
            alike = (each[name] for each in samples if each[name].ndim == first.ndim)
            small = _score_columns((rows for value in alike for rows in row_pieces(value, axis)), size)
            if small is not None:
                found.append(ScoreColumns(name, axis, small))
                break
    return found


def _score_columns(pieces: Iterable[Array], size: int) -> Array | None:
    small, high, count = np.ones(size, bool), np.zeros(size, np.float16), 0
    for rows in pieces:
        high, count = np.maximum(high, np.abs(rows).max(axis=0, initial=0)), count + len(rows)
        small &= (rows.min(axis=0, initial=0) >= 0) & (high <= 1.001)
        if not small.any():
            return None
    mixed = not small.all() and high[~small].min() >= LARGE
    return small if mixed and count >= 8 and high[small].max() >= SMALLEST_SCORE else None
