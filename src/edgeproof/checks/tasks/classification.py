"""Classifiers agree when they pick the same class."""

import re
from statistics import fmean
from typing import ClassVar, Self

import numpy as np

from edgeproof.checks.tasks.base import (
    Evidence,
    Limit,
    Sample,
    Scale,
    Seen,
    Task,
    TaskMetric,
    class_rows,
    is_unit,
    named_as_scores,
    numbers,
    price_choice,
    priced,
    scored_output,
)
from edgeproof.checks.values import Array, Outputs
from edgeproof.errors import plural
from edgeproof.formats.description import Tensor
from edgeproof.schema.plan import Checking

USUAL_CLASS_COUNTS = (10, 100, 1000, 1001)
DENSE = re.compile(r"gemm|matmul|fully|add|conv", re.I)
# A changed answer is excused when the reference itself found the new class at least half as likely.
NEAR_TIE = 0.5


def _is_distribution(evidence: Evidence, tensor: Tensor) -> bool:
    """Return whether the output's values are a softmax's. Exporters also spell one out, as Exp and Div."""
    rows = (numbers(sample[tensor.name]) for sample in evidence.samples)
    return all(is_unit(row) and abs(row.sum() - 1) < 1e-3 for row in rows)


class Classification(Task):
    name = "classification"
    needs = "one output with a score for each class"
    limits: ClassVar = {
        "changed": Limit(False, 0.1, 0.0, share=True, replaced_by="top1"),
        "top1": Limit(True),
        "top5": Limit(True),
    }
    cost = "top1"
    classes: int
    # The classes' axis, counted from the end.
    axis: int
    logits: bool
    scale: Scale
    may_be_multilabel: bool

    @classmethod
    def fit(cls, evidence: Evidence) -> Self | None:
        if (tensor := scored_output(evidence)) is None:
            return None
        shape, fixed = evidence.shape(tensor), evidence.fixed_axes(tensor)
        axes = [size for size in shape if size != 1]
        if axes and not fixed:
            return None
        usual = bool(axes) and axes[0] in USUAL_CLASS_COUNTS
        # An embedding is one row of numbers too, and its top-1 means nothing.
        scores = named_as_scores(tensor) or (usual and DENSE.search(tensor.made_by or ""))
        one_row = len(evidence.floats()) == 1 and len(axes) == 1
        if evidence.guessing and not (one_row and (scores or _is_distribution(evidence, tensor))):
            return None
        task = cls(evidence, [tensor])
        task.classes, task.axis = (shape[fixed[-1]], fixed[-1] - len(shape)) if fixed else (2, -1)
        task.reading = f"{task.classes} classes in {tensor.name}"
        task.logits = not is_unit(evidence.values(tensor)) or "logit" in tensor.name.lower()
        task.scale = Scale.fit(np.concatenate([task.scores(each) for each in evidence.samples]), not task.logits)
        task.may_be_multilabel = task.logits and task.classes > 2 and not usual
        return task

    def scores(self, outputs: Outputs) -> Array:
        """Return the class scores, with one row for each answer."""
        values = numbers(outputs[self.outputs[0]])
        if values.size == 1:  # The score of the second of two classes.
            return np.array([[0 if self.logits else 1 - values.item(), values.item()]])
        return class_rows(values, self.axis, self.classes)

    def change(self, reference: Outputs, output: Outputs, sample: Sample) -> float:
        expected, found = (self.scores(each)[:1].ravel() for each in (reference, output))
        if not expected.size or expected.shape != found.shape or expected.argmax() == found.argmax():
            return 0
        return float(expected.max() - expected[found.argmax()]) + 1e-9

    def observe(self, reference: Outputs, output: Outputs, sample: Sample) -> Seen:
        expected, found = self.scores(reference), self.scores(output)
        if not expected.size:  # The first samples happened to have one length, which was taken for the classes.
            expected, found = (numbers(each[self.outputs[0]]).reshape(1, -1) for each in (reference, output))
        if expected.shape != found.shape or not found.size:
            return {"top1": [0.0], "changed": [1.0]} | priced(1)
        chosen, top = np.take_along_axis(expected, found.argmax(1)[:, None], 1)[:, 0], expected.max(1)
        odds = np.exp(chosen - top) if self.logits else chosen / np.maximum(top, 1e-30)
        # Compared by the reference's scores, since quantized scores often tie.
        same = chosen == top
        seen = {"top1": same * 1.0, "changed": (~same & (odds < NEAR_TIE)) * 1.0}
        if expected.shape[1] > 5:
            five = np.take_along_axis(expected, np.argsort(-found, kind="stable")[:, :5], 1)
            # Scores within a step of the fifth are as good as tied with it.
            fifth = np.sort(expected)[:, -5:-4] - max(sample.steps.get(self.outputs[0], 0), 1e-6)
            seen["top5"] = (five >= fifth).mean(1)
        prices = price_choice(self.scale.logits(expected), self.scale.logits(found))
        price = priced(prices.loss.mean(), prices.smooth.mean(), risk=prices.risk.mean())
        return {name: values.tolist() for name, values in seen.items()} | price

    @staticmethod
    def metrics(seen: Seen, checking: Checking) -> list[TaskMetric]:
        count, same, changed = len(seen["top1"]), int(sum(seen["top1"])), int(sum(seen["changed"]))
        ties = count - same - changed
        excused = f" ({ties} {plural('near-tie', ties)})" if ties else ""
        found = [
            TaskMetric("top1", same / count, count, f"top-1 {same}/{count}{excused}"),
            TaskMetric("changed", changed / count, count, f"{changed / count:.1%} clearly changed" if changed else ""),
        ]
        if "top5" in seen:
            found.append(TaskMetric("top5", fmean(seen["top5"]), count, f"top-5 {fmean(seen['top5']):.0%}"))
        return found
