"""Multi-label models agree when they find the same labels, each by its own score."""

from typing import ClassVar, Self

import numpy as np

from edgeproof.checks.tasks.base import (
    Evidence,
    Limit,
    Sample,
    Seen,
    Task,
    TaskMetric,
    class_rows,
    is_sigmoid,
    is_unit,
    log_odds,
    named_as_scores,
    numbers,
    price_threshold,
    priced,
    scored_output,
    threshold_sharpness,
)
from edgeproof.checks.values import Array, Outputs
from edgeproof.errors import plural
from edgeproof.formats.description import Tensor
from edgeproof.schema.plan import Checking

# A sigmoid can also bound a regression. Scores of labels mostly lie near 0 or 1, beyond these log-odds.
DECIDED, MOSTLY = 1.5, 0.6
# A classifier that was trained with sigmoids seldom finds two classes at once.
SEVERAL_AT_ONCE = 0.2


class Multilabel(Task):
    name = "multilabel"
    needs = "one output with a score for each label"
    counts = "labels"
    cost = "f1"
    limits: ClassVar = {"matched": Limit(True, 0.8, 0.99, share=True)}
    thresholds: ClassVar = {"score": 0.5}
    classes: int
    # The labels' axis, counted from the end.
    axis: int
    logits: bool
    sharpness: float
    streamed: bool

    @classmethod
    def fit(cls, evidence: Evidence) -> Self | None:
        if (tensor := scored_output(evidence)) is None:
            return None
        if evidence.guessing and not _may_be_labels(evidence, tensor):
            return None
        values, shape, fixed = evidence.values(tensor), evidence.shape(tensor), evidence.fixed_axes(tensor)
        task = cls(evidence, [tensor])
        task.classes, task.axis = (shape[fixed[-1]], fixed[-1] - len(shape)) if fixed else (1, -1)
        task.logits, task.streamed = not is_unit(values) or "logit" in tensor.name.lower(), evidence.streamed
        labels = f"{task.classes} {plural('label', task.classes)}{' a frame' if evidence.varying(tensor) else ''}"
        task.reading = f"{labels} in {tensor.name}, found above {task.settings['score']:g}"
        margins = np.concatenate([task.margins(each) for each in evidence.samples])
        task.sharpness = threshold_sharpness(margins)
        if not evidence.guessing:
            return task
        if values.size % task.classes:
            return None
        margins = margins.reshape(-1, task.classes)
        if task.logits:
            several = np.mean((margins > 0).sum(1) > 1) >= SEVERAL_AT_ONCE
            return task if named_as_scores(tensor) and several and np.mean(margins < -DECIDED) >= MOSTLY else None
        if is_sigmoid(tensor) or task.classes == 1:
            return task if named_as_scores(tensor) or np.mean(np.abs(margins) > DECIDED) >= MOSTLY else None
        one_class = (
            "softmax" in (tensor.made_by or "").lower() or (values.reshape(-1, task.classes).sum(1) < 1.05).all()
        )
        return task if named_as_scores(tensor) and not one_class else None

    def margins(self, outputs: Outputs) -> Array:
        """Return each label's log-odds above the threshold."""
        values = numbers(outputs[self.outputs[0]]).ravel()
        return (values if self.logits else log_odds(values)) - log_odds(np.array(self.settings["score"]))

    def decode(self, outputs: Outputs, batch: int = 1) -> Array:
        """Return whether each label is found in any frame, for the first answer of a batch."""
        values = outputs[self.outputs[0]]
        values = values[:1] if batch > 1 and values.shape[:1] == (batch,) else values
        rows = class_rows(values, self.axis, self.classes)
        return np.asarray((self.margins({self.outputs[0]: rows}).reshape(rows.shape) > 0).any(0))

    def change(self, reference: Outputs, output: Outputs, sample: Sample) -> float:
        return self.observe(reference, output, sample)["loss"][0]

    def observe(self, reference: Outputs, output: Outputs, sample: Sample) -> Seen:
        before, after = self.margins(reference), self.margins(output)
        after = after if after.shape == before.shape else -before
        had, has, prices = before > 0, after > 0, price_threshold(self.sharpness * before, self.sharpness * after)
        counts = {"kept": had & has, "missed": had & ~has, "extra": has & ~had}
        if self.streamed:
            counts |= {"windows_before": np.array(had.any()), "windows": np.array(has.any())}
        risk = prices.risk.mean() if before.size else 0
        # F1 counts each error against twice the number of labels.
        price = priced(prices.loss.sum() / 2, prices.smooth.sum() / 2, had.sum(), risk / 2)
        return {name: [float(each.sum())] for name, each in counts.items()} | price

    @staticmethod
    def metrics(seen: Seen, checking: Checking) -> list[TaskMetric]:
        kept, missed, extra = (int(sum(seen[name])) for name in ("kept", "missed", "extra"))
        count = kept + missed + extra
        text = f"{kept}/{kept + missed} labels kept" + (f", {extra} added" if extra else "")
        if windows := seen.get("windows"):
            now, before = int(sum(windows)), int(sum(seen["windows_before"]))
            found = f"found in {now:,} of {len(windows):,} windows" + (f" (was {before:,})" if now != before else "")
            text = f"{found}, {text}" if count else found
        return [TaskMetric("matched", kept / max(count, 1), count, text)]


def _may_be_labels(evidence: Evidence, tensor: Tensor) -> bool:
    """Return whether the output is one row of scores, a sigmoid's row for each frame, or one score for each window."""
    if len(evidence.floats()) > 1:
        return False
    fixed, varying = len(evidence.fixed_axes(tensor)), len(evidence.varying(tensor))
    if varying:
        return is_sigmoid(tensor) and varying == 1 and fixed <= 1
    # The sigmoid of a voice activity detector often lies within a branch for the sample rate, or before a mean.
    return evidence.streamed if not fixed else fixed == 1 and (named_as_scores(tensor) or is_sigmoid(tensor))
