"""Score multi-label models and regressions against their labels."""

import math
from collections.abc import Sequence

import numpy as np

from edgeproof.checks.tasks.multilabel import Multilabel
from edgeproof.checks.tasks.regression import Regression
from edgeproof.checks.values import Array, Outputs, Padding
from edgeproof.errors import Refusal, listing
from edgeproof.execute.context import Context
from edgeproof.execute.scoring.base import NOTHING, Metrics, Scorer, Words, adopt_names, batch_size, f1_metrics
from edgeproof.inputs.labels.grids import table_grid
from edgeproof.inputs.labels.matching import LABEL_HEADING
from edgeproof.inputs.labels.texts import read_label_sets
from edgeproof.inputs.tables import read_table

# Micro F1 of a multi-label model.


class MultilabelScorer(Scorer[Array, Array]):
    metric = "f1"
    nothing = "no label that is present"
    has_words = True

    def __init__(self, context: Context, task: Multilabel, first: list[Outputs]) -> None:
        super().__init__(context)
        self._task, self._batch = task, batch_size(self.group)
        adopt_names(context, task.classes)
        if self.labels.form:
            truth, self._names = read_label_sets(self.labels, task.classes)
            self.take(truth)
        else:
            self._names = self.labels.names_for(task.classes)

    def answer(self, outputs: Outputs, padding: Padding) -> Array:
        return self._task.decode(outputs, self._batch)

    def _listed(self, chosen: Array) -> str:
        return listing((self._names[k] if self._names else str(k) for k in np.flatnonzero(chosen)), 8)

    def in_words(self, sample: int, before: Array, after: Array, padding: Padding) -> Words:
        if self._task.classes == 1 and not self._names:
            old, new = ("found" if each.any() else NOTHING for each in (before, after))
            return old, new, ("found" if self.truth[sample].any() else NOTHING) if sample in self.truth else None
        changes = {"lost": before & ~after, "added": after & ~before}
        change = "; ".join(f"{word} {self._listed(chosen)}" for word, chosen in changes.items() if chosen.any())
        label = (self._listed(self.truth[sample]) or NOTHING) if sample in self.truth else None
        return self._listed(before) or NOTHING, change, label

    def tally(self, sample: int, answer: Array, padding: Padding) -> Sequence[float]:
        truth = self.truth[sample]
        return [(truth & answer).sum(), truth.sum(), answer.sum(), (truth == answer).all(), 1]

    def metrics(self, total: Array) -> Metrics | None:
        return f1_metrics(total)

    def step(self) -> float:
        # F1 counts each error against twice the number of labels.
        return 0.5 / sum(int(truth.sum()) for truth in self.truth.values())


# R2 of a regression's worst column.

LOWEST = -1e6
# A column whose variance is below this share of its mean square about the first sample is a constant.
CONSTANT = 1e-12


class RegressionScorer(Scorer[Array, Array]):
    """Score a regression. An answer is the values of all outputs in one row."""

    metric = "r2"
    nothing = "no column that varies"

    def __init__(self, context: Context, task: Regression, first: list[Outputs]) -> None:
        super().__init__(context)
        self._task, labels = task, self.labels
        if not labels.form:
            return
        batch = batch_size(self.group)
        # A fixed batch is scored on its first answer.
        shapes = {name: first[0][name].shape for name in task.outputs}
        self._shapes = {name: (1, *shape[1:]) if shape[:1] == (batch,) else shape for name, shape in shapes.items()}
        self._sliced = self._shapes != shapes
        self._size = sum(map(math.prod, self._shapes.values()))
        if labels.grid is None and labels.form == "an array":
            raise Refusal(f"{labels.source} holds text, and the task is regression.", "Save the targets as numbers.")
        grid = labels.grid or table_grid(labels.source, read_table(labels.source), labels.index)
        given, rows = grid.given[0], grid.rows
        headed = [k for k, heading in enumerate(grid.headings) if LABEL_HEADING.search(heading)]
        if given.size != self._size and len(headed) == self._size:
            rows = [None if row is None else row[headed] for row in rows]
        elif given.size == sum(map(math.prod, shapes.values())):
            self._shapes, self._size, self._sliced = shapes, given.size, False
        elif given.size != self._size:
            raise self._misfit(given)
        if given.ndim > 1 and [given.shape] != [np.empty(shape).squeeze().shape for shape in self._shapes.values()]:
            raise self._misfit(given)
        self.take(rows)
        # Sums of squares are taken about the first sample's values, so that a large mean costs no precision.
        self._origins = [table[0] for table in self._tables(next(row for row in rows if row is not None))]

    def _misfit(self, given: Array) -> Refusal:
        shapes = " and ".join(str(list(shape)) for shape in self._shapes.values())
        return Refusal(
            f"{self.labels.source} has values of the shape {list(given.shape)} for each sample, which are read as a "
            f"regression's targets, but the model gives {shapes}.",
            "Give one number for each of its values, in its order; pick outputs with --outputs, or name the --task.",
        )

    def _tables(self, values: Array) -> list[Array]:
        """Return each output's part of a row of values, as rows of columns."""
        ends = np.cumsum([math.prod(shape) for shape in self._shapes.values()])
        parts = zip(self._shapes.items(), np.split(np.ravel(values), ends[:-1]), strict=True)
        return [self._task.table({name: part.reshape(shape)}, name) for (name, shape), part in parts]

    def answer(self, outputs: Outputs, padding: Padding) -> Array:
        parts = (outputs[name].ravel() for name in self._shapes)
        if self._sliced:
            parts = (part[: math.prod(shape)] for part, shape in zip(parts, self._shapes.values(), strict=True))
        return np.concatenate(list(parts))

    def add(self, row: int | None, sample: int, answer: Array, padding: Padding) -> None:
        if answer.size != self._size and row is None:
            raise Refusal(
                f"{self.labels.source} has {self._size} targets for each sample, but the model gives {answer.size} "
                f"values for {self.group.feed.name(sample)}.",
                "Give samples of one shape, pick outputs of a fixed size with --outputs, or leave out --labels.",
            )
        super().add(row, sample, answer if answer.size == self._size else np.zeros(self._size), padding)

    def tally(self, sample: int, answer: Array, padding: Padding) -> Array:
        """Return, for each column, the count of targets, their sum, their sum of squares, and the squared error."""
        sums = []
        for true, found, origin in zip(
            self._tables(self.truth[sample]), self._tables(answer), self._origins, strict=True
        ):
            terms = np.stack([np.ones_like(true), true - origin, (true - origin) ** 2, (found - true) ** 2])
            sums.append(terms.sum(1))
        return np.concatenate(sums, axis=1)

    def _by_column(self, total: Array) -> Array:
        count, plain, squares, error = total
        spread = squares - plain**2 / np.maximum(count, 1)
        varies = spread > CONSTANT * squares
        return np.asarray(np.maximum(1 - error[varies] / spread[varies], LOWEST))

    def metrics(self, total: Array) -> Metrics | None:
        columns = self._by_column(total)
        return {"r2": columns.min()} if columns.size else None

    def loss(self, row: int, without: int | None, before: Metrics, after: Metrics) -> float:
        """Return the largest loss of any column: one that was hard to predict must not hide the ruin of another."""
        return float(np.max(self._by_column(self.total(None, without)) - self._by_column(self.total(row, without))))
