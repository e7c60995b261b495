"""Regressions agree when each column's error is small beside how much that column itself varies."""

import math
import re
from collections.abc import Iterator, Sequence
from statistics import NormalDist, fmean
from typing import ClassVar, Self

import numpy as np

from edgeproof.checks.pieces import every_row, row_pieces
from edgeproof.checks.tasks.base import Evidence, Limit, Sample, Seen, Task, TaskMetric, numbers
from edgeproof.checks.values import Array, Masking, Outputs
from edgeproof.formats.description import Tensor
from edgeproof.schema.plan import Checking

NAMED_AS_REGRESSION = re.compile(r"regress", re.I)
# Of an output's largest value: fp32 itself is no more exact than this.
FP32_NOISE = 1e-6
# A column that varies by less than this share of its value is a constant.
CONSTANT = 1e-6
# Longer axes are time or space, not quantities.
MOST_COLUMNS = 4096
HIGHEST_LOSS = 100.0
FEWEST_ROWS = 7
VALUES_KEPT = 10**6


def column_axis(evidence: Evidence, tensor: Tensor) -> int | None:
    """Return the axis whose entries are different quantities: the shorter of the first and the last, if fixed."""
    shape, fixed = evidence.shape(tensor), evidence.fixed_axes(tensor)
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    if not fixed or (len(axes) == 2 and len(shape) == 4 and 1 in (shape[1], shape[3])):  # A map of one quantity.
        return None
    ends = [axis for axis in (axes[-1], axes[0]) if axis in fixed]
    axis = min(ends or fixed, key=lambda each: shape[each])
    return axis if shape[axis] <= MOST_COLUMNS else None


class Regression(Task):
    name = "regression"
    needs = "an output of floats"
    cost = "r2"
    limits: ClassVar = {"r2": Limit(True)}
    axes: dict[str, int | None]
    # By output, the first samples' rows. With those of a batch, they show how much each column varies.
    first: dict[str, Array]

    @classmethod
    def fit(cls, evidence: Evidence) -> Self | None:
        tensors = [tensor for tensor in evidence.floats() if evidence.samples[0][tensor.name].size]
        named = all(
            NAMED_AS_REGRESSION.search(f"{t.name} {t.made_by}") and len(evidence.shape(t)) <= 2 for t in tensors
        )
        if not tensors or (evidence.guessing and not named):
            return None
        task = cls(evidence, tensors, "each column on its own")
        task.axes = {tensor.name: column_axis(evidence, tensor) for tensor in tensors}
        task.first = {name: task._some_rows(evidence.samples, name) for name in task.outputs}
        return task

    def table(self, outputs: Outputs, name: str) -> Array:
        """Return the whole output as rows of columns."""
        return np.concatenate(list(self._tables(outputs[name], name)))

    def _axis(self, value: Array, name: str) -> int | None:
        axis = self.axes[name]
        return None if axis is None or axis >= value.ndim or not value.shape[axis] else axis

    def _size(self, value: Array, name: str) -> tuple[int, int]:
        """Return how many rows and columns an output has."""
        width = 1 if (axis := self._axis(value, name)) is None else value.shape[axis]
        return value.size // width, width

    def _tables(self, value: Array, name: str) -> Iterator[Array]:
        return map(numbers, row_pieces(value, self._axis(value, name)))

    def _some_rows(self, samples: Sequence[Outputs], name: str) -> Array:
        """Return rows that are evenly spread over all the samples."""
        sizes = [self._size(each[name], name) for each in samples]
        step, start, tables = 1 + sum(map(math.prod, sizes)) // VALUES_KEPT, 0, []
        for each, (rows, _) in zip(samples, sizes, strict=True):
            tables.append(every_row(each[name], self._axis(each[name], name), step, start))
            start = (start - rows) % step
        return np.concatenate(tables)

    def observe_all(self, references: Sequence[Outputs], outputs: Sequence[Outputs], samples: Sequence[Sample]) -> Seen:
        """Observe only the batch's worst column: for each sample, its squared error over the column's variance."""
        tables, rows = zip(*(self._losses(name, references, outputs) for name in self.outputs), strict=True)
        losses = np.concatenate(tables, axis=1)
        means, count = losses.mean(0), len(losses)
        worst = int(means.argmax())
        fair = max(means[worst] / luck(len(means), min(rows)), np.median(means))
        loss = (losses[:, worst] * (fair / means[worst] if fair else 0)).tolist()
        return {"loss": loss, "smooth": loss, "worth": [1.0] * count, "risk": loss, "column": [float(worst)] * count}

    def _losses(self, name: str, references: Sequence[Outputs], outputs: Sequence[Outputs]) -> tuple[Array, int]:
        """Return each sample's loss in each column, and how many rows the references have."""
        first = self.first[name]
        width, count, maskings, unlike = first.shape[1], 0, {}, {}
        for k, (reference, output) in enumerate(zip(references, outputs, strict=True)):
            size = output[name].size
            rows, columns = self._size(reference[name], name)
            count += rows
            if size == rows * columns and columns == width:
                maskings[k] = Masking.of(self._tables(reference[name], name))
            elif size == rows * columns:  # The first samples happened to have one length, which was taken for columns.
                unlike[k] = _loss_of_one_column(reference[name], output[name])
        spread = _Spread(width, sum(maskings.values(), Masking.of(map(numbers, row_pieces(first)))).level)
        for table in row_pieces(first):
            spread.add(numbers(table))
        errors = np.full((len(references), width), np.inf)
        for k, masking in maskings.items():
            errors[k] = self._mean_squares(name, references[k][name], outputs[k][name], masking, spread)
        losses = errors / spread.of_columns()
        for k, loss in unlike.items():
            losses[k] = loss
        return np.minimum(losses, HIGHEST_LOSS), count

    def _mean_squares(self, name: str, reference: Array, output: Array, masking: Masking, spread: "_Spread") -> Array:
        """Return each column's mean squared error, and add the reference to the spread."""
        rows, width = self._size(reference, name)
        total, noise = np.zeros(width), FP32_NOISE * max(masking.largest, 1e-3)
        pairs = zip(self._tables(reference, name), self._tables(output.reshape(reference.shape), name), strict=True)
        for expected, found in pairs:
            error = found - expected
            error *= (expected > masking.level) & (np.abs(error) > noise)
            total += np.einsum("ij,ij->j", error, error)
            spread.add(expected)
        return total / max(rows, 1)

    @staticmethod
    def metrics(seen: Seen, checking: Checking) -> list[TaskMetric]:
        r2, count = 1 - fmean(seen["loss"]), len(seen["loss"])
        column = int(seen["column"][int(np.argmax(seen["loss"]))])
        return [TaskMetric("r2", r2, count, f"R2 {r2:.4f} in its worst column, number {column}")]


def luck(columns: int, rows: int) -> float:
    """Return how many times too high the worst of many equal columns looks, when each is measured on few rows."""
    # Both the error and the variance are estimates, each with a variance of 2 / rows in its logarithm.
    expected_highest = NormalDist().inv_cdf((columns - 0.375) / (columns + 0.25))
    return math.exp(expected_highest * math.sqrt(4 / max(rows - 1, FEWEST_ROWS)))


def _loss_of_one_column(reference: Array, output: Array) -> float:
    spread, squares = _Spread(1, -np.inf), 0.0
    for pair in zip(row_pieces(reference, None), row_pieces(output.reshape(reference.shape), None), strict=True):
        expected, found = map(numbers, pair)
        spread.add(expected)
        squares += float(((found - expected) ** 2).sum())
    return float(squares / max(reference.size, 1) / spread.of_columns()[0])


class _Spread:
    """Each column's variance, over the values above the masks' level."""

    def __init__(self, width: int, level: float) -> None:
        self._level = level
        self._count, self._mean, self._squares = np.zeros((3, width))

    def add(self, table: Array) -> None:
        if table.min(initial=0) > self._level:
            count = np.full(table.shape[1], len(table))
            mean = np.einsum("ij->j", table) / np.maximum(count, 1)
            apart = table - mean
        else:
            shown = table > self._level
            count = shown.sum(0)
            mean = (table * shown).sum(0) / np.maximum(count, 1)
            apart = (table - mean) * shown
        # Sums of squares around each part's own mean, which a large offset does not drown.
        shift, share = mean - self._mean, count / np.maximum(self._count + count, 1)
        self._squares += np.einsum("ij,ij->j", apart, apart) + shift**2 * self._count * share
        self._mean += shift * share
        self._count += count

    def of_columns(self) -> Array:
        """Return what each column's error is divided by: its variance.

        For a constant column that is its square, and for a column of zeros the median of the others.
        """
        variance, square = self._squares / np.maximum(self._count, 1), self._mean**2
        spread = np.where(variance > CONSTANT**2 * square, variance, square)
        return np.where(spread > 0, spread, np.median(spread[spread > 0]) if spread.any() else 1e-30)
