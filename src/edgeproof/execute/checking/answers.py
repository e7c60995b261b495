"""Record each row's answers: its metrics against the labels, and the answers that differ from the baseline's."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from edgeproof.checks.accuracy import MOST_LISTED
from edgeproof.checks.tasks.classification import Classification
from edgeproof.checks.values import Outputs, Padding
from edgeproof.errors import Refusal, in_one_line, listing, sample_title
from edgeproof.execute.batch import Batch
from edgeproof.execute.checking.comparing import Comparer
from edgeproof.execute.context import Context
from edgeproof.execute.scoring.base import Scorer, adopt_names
from edgeproof.execute.scoring.columns import MultilabelScorer
from edgeproof.execute.scoring.selection import SCORERS, require_fitting
from edgeproof.inputs.labels import Labels
from edgeproof.inputs.labels.reading import HOW
from edgeproof.notes import Note
from edgeproof.schema.record import Answered, Changed, Labelled
from edgeproof.schema.result import ChangedAnswer

LONGEST_TEXT = 200


class AnswerLog(Protocol):
    def add(self, row: int | None, batch: Batch, outputs: list[Outputs]) -> None:
        """Log a batch's outputs, which have the baseline's names.

        Without a row, they are the baseline's reference, which must come first.
        """

    def record(self) -> None:
        """Write what is known only after the last batch."""


def answer_log(batch: Batch, comparer: Comparer, first: list[Outputs]) -> AnswerLog | None:
    """Return the log for the baseline's task, if that has answers. `first` has its outputs on the first batch."""
    context, task = batch.context, comparer.tasks[0]
    group, labels = context.group, context.group.labels
    if labels.form == "a list of names" and task.name != "ctc":  # A recognizer's lines look like such a list.
        message = f"{Path(labels.source).name} was read as the classes' names, so there is no accuracy. {HOW}"
        context.note(None, Note("labels", message))
        labels.form = ""
    try:
        if not require_fitting(labels, task.name):
            context.note(None, Note("labels", f"The task {task.name} has no metric that takes labels."))
            labels.form = ""
    except Refusal as refusal:
        if not group.among_others:
            raise
        context.note(None, Note("labels", in_one_line(refusal)))
        group.labels = Labels(names=labels.names)
    if isinstance(task, Classification):
        return ClassLog(context, task)
    if task.name not in SCORERS:
        return None
    return ScoreLog(context, comparer, SCORERS[task.name](context, task, comparer.unpadded(0, batch, first)))


def _note_labels(context: Context, unlabelled: list[int]) -> None:
    for note in context.group.labels.notes:
        context.note(None, note)
    if names := [sample_title(context.group.feed.name(sample)) for sample in unlabelled]:
        context.note(None, Note("labels-missing", f"{len(names)} samples have no label: {listing(names)}."))


class ClassLog:
    """A log of the five likeliest classes of every sample."""

    def __init__(self, context: Context, task: Classification) -> None:
        self._context, self._task = context, task
        self._baseline: dict[int, list[int]] = {}
        adopt_names(context, task.classes)
        truth, names = context.group.labels.numbered(task.classes)
        context.writer.add(Labelled(context.group.number, task.classes, truth, names))
        _note_labels(context, [sample for sample, label in enumerate(truth) if label is None])

    def add(self, row: int | None, batch: Batch, outputs: list[Outputs]) -> None:
        group = self._context.group
        # A fixed batch holds one sample several times, so its first row stands for it.
        scores = (self._task.scores(each)[:1].ravel() for each in outputs)
        answers = {
            s: np.argsort(-each, kind="stable")[:5].tolist() for s, each in zip(batch.samples, scores, strict=True)
        }
        if row is None:
            self._baseline = answers
        before = self._baseline
        changed = {
            s: group.feed.name(s) for s, top in answers.items() if top and before.get(s) and top[0] != before[s][0]
        }
        self._context.writer.add(Answered(group.number, row, answers, changed))

    def record(self) -> None:
        pass


class ScoreLog:
    """A log of a scorer's sums over the samples, and of the first answers that changed."""

    def __init__(self, context: Context, comparer: Comparer, scorer: Scorer[Any, Any]) -> None:
        self._context, self._comparer, self._scorer = context, comparer, scorer
        self._baseline: dict[int, Any] = {}
        self._answered: Counter[int | None] = Counter()
        self._changed: Counter[int] = Counter()
        self._found_something = not isinstance(scorer, MultilabelScorer)
        self._listed: dict[int, list[ChangedAnswer]] = defaultdict(list)

    def add(self, row: int | None, batch: Batch, outputs: list[Outputs]) -> None:
        scorer = self._scorer
        self._answered[row] += len(outputs)
        if not scorer.truth and not scorer.has_words:
            return
        if row is None:
            self._baseline = {}
        paddings, known = self._comparer.paddings(0, batch), self._comparer.samples(0, batch)
        for sample, each, padding, facts in zip(batch.samples, outputs, paddings, known, strict=True):
            answer = scorer.answer_to(facts, each, padding)
            if row is None and isinstance(scorer, MultilabelScorer):
                self._found_something |= bool(answer.any())
            if sample in scorer.truth:
                scorer.add(row, sample, answer, padding)
            if row is None and scorer.has_words:
                self._baseline[sample] = answer
            elif row is not None and sample in self._baseline and not np.array_equal(self._baseline[sample], answer):
                self._add_change(row, sample, answer, padding)

    def _add_change(self, row: int, sample: int, answer: Any, padding: Padding) -> None:
        self._changed[row] += 1
        if len(self._listed[row]) < MOST_LISTED:
            before, after, label = self._scorer.in_words(sample, self._baseline[sample], answer, padding)
            name = self._context.group.feed.name(sample)
            self._listed[row].append(ChangedAnswer(sample, name, _cut(before), _cut(after), label and _cut(label)))

    def record(self) -> None:
        context, scorer = self._context, self._scorer
        count = context.group.feed.count
        whole = [row for row in (None, *context.alive) if self._answered[row] == count]
        if scorer.truth and whole:
            if events := scorer.scored(whole):
                context.writer.add(*events)
            else:
                context.note(None, Note("labels", f"The labels give no accuracy: they hold {scorer.nothing}."))
        if scorer.has_words and None in whole:
            for row in (row for row in whole if row is not None):
                context.writer.add(Changed(row, self._changed[row], self._listed[row]))
        if None in whole and not self._found_something and not context.group.feed.generated:
            message = (
                "The baseline finds nothing in these samples, so they cannot show what a file would miss. "
                "Give some in which it finds something."
            )
            context.note(None, Note("thin-evidence", message))
        if context.group.labels.form:
            _note_labels(context, [sample for sample in range(count) if sample not in scorer.truth])


def _cut(text: str) -> str:
    return text if len(text) <= LONGEST_TEXT else f"{text[:LONGEST_TEXT]}..."
