"""Records which class each row picks, for accuracy and for the list of changed answers."""

import numpy as np

from edgeproof.analysis.agreement.difference import Outputs
from edgeproof.analysis.agreement.tasks.classification import Classification
from edgeproof.execute.context import Context
from edgeproof.record import Answered, Labelled


class AnswerLog:
    def __init__(self, context: Context, task: Classification) -> None:
        self._context, self._task = context, task
        self._baseline: dict[int, list[int]] = {}
        labels = context.group.labels
        truth, names = labels.numbered(task.classes)
        context.writer.add(Labelled(context.group.number, task.classes, truth, names))
        for note in labels.notes:
            context.note(None, note)

    def add(self, row: int | None, samples: list[int], outputs: list[Outputs]) -> None:
        """Without a row, these are the baseline's reference, which must come first. Outputs have its names."""
        group = self._context.group
        # A fixed batch holds one sample several times, so its first row stands for it.
        scores = (self._task.scores(each)[:1].ravel() for each in outputs)
        answers = {s: np.argsort(-each, kind="stable")[:5].tolist() for s, each in zip(samples, scores, strict=True)}
        if row is None:
            self._baseline = answers
        before = self._baseline
        changed = {
            s: group.feed.name(s) for s, top in answers.items() if top and before.get(s) and top[0] != before[s][0]
        }
        self._context.writer.add(Answered(group.number, row, answers, changed))
