"""What a scorer provides, and what scorers share: the jackknife, class numbering, image views and vocabularies."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import ClassVar, Generic, TypeVar

import numpy as np

from edgeproof.checks.tasks.base import Sample
from edgeproof.checks.values import Array, Outputs, Padding
from edgeproof.errors import Refusal
from edgeproof.execute.context import Context
from edgeproof.execute.group import PreparedGroup
from edgeproof.execute.stated import statements
from edgeproof.formats.base import format_of
from edgeproof.inputs.labels.images import View
from edgeproof.inputs.labels.names import name_index, parse_vocabulary, plain, read_vocabulary, structured_names
from edgeproof.inputs.shipped import Shipped
from edgeproof.inputs.tables import MOST_MIB
from edgeproof.inputs.text import find_tokenizer
from edgeproof.notes import Note
from edgeproof.schema.record import Scored
from edgeproof.schema.result import Metric
from edgeproof.textfile import read_text

Truth = TypeVar("Truth")
Answer = TypeVar("Answer")
Metrics = dict[str, float]
# The baseline's answer, the row's, and the label.
Words = tuple[str, str, str | None]

MOST_GROUPS = 20
NOTHING = "(nothing)"
# A mask or a number is not right or wrong, so one changed answer counts as this share of a sample.
GRADED_STEP = 0.1


class Scorer(Generic[Truth, Answer]):
    """Score answers against labels, by summing counts over each group of samples and deriving the metrics from them."""

    metric: ClassVar[Metric]
    # For a message: what the labels hold when the metric is not defined on them.
    nothing: ClassVar[str] = ""
    # Whether it has `in_words`.
    has_words: ClassVar[bool] = False

    def __init__(self, context: Context) -> None:
        self.group, self.labels = context.group, context.group.labels
        # By labelled sample, its label and its group.
        self.truth: dict[int, Truth] = {}
        self.groups: dict[int, int] = {}
        self._sums: dict[int | None, Array] = {}

    def take(self, truth: Sequence[Truth | None]) -> None:
        """Keep the labels of the samples in use, from one for each sample that was given."""
        self.truth = {sample: label for sample, label in enumerate(self.labels.in_use(truth)) if label is not None}
        self.groups = {sample: place % MOST_GROUPS for place, sample in enumerate(self.truth)}

    def answer(self, outputs: Outputs, padding: Padding) -> Answer:
        raise NotImplementedError

    def answer_to(self, sample: Sample, outputs: Outputs, padding: Padding) -> Answer:
        """Return the answer. A scorer that needs the image's size has this in place of `answer`."""
        return self.answer(outputs, padding)

    def in_words(self, sample: int, before: Answer, after: Answer, padding: Padding) -> Words:
        raise NotImplementedError

    def tally(self, sample: int, answer: Answer, padding: Padding) -> Sequence[float] | Array:
        raise NotImplementedError

    def metrics(self, total: Array) -> Metrics | None:
        """Return the metrics from a sum of tallies, or None where they are not defined."""
        raise NotImplementedError

    def step(self) -> float:
        """Return about how far one changed answer moves the main metric."""
        return GRADED_STEP / len(self.truth)

    def add(self, row: int | None, sample: int, answer: Answer, padding: Padding) -> None:
        tally = np.asarray(self.tally(sample, answer, padding), float)
        if row not in self._sums:
            self._sums[row] = np.zeros((MOST_GROUPS, *tally.shape))
        self._sums[row][self.groups[sample]] += tally

    def total(self, row: int | None, without: int | None) -> Array:
        return np.asarray(self._sums[row][np.arange(MOST_GROUPS) != without].sum(0))

    def measured(self, row: int | None, without: int | None) -> Metrics | None:
        """Return a row's metrics, perhaps without one group of samples."""
        return self.metrics(self.total(row, without))

    def loss(self, row: int, without: int | None, before: Metrics, after: Metrics) -> float:
        return before[self.metric] - after[self.metric]

    def scored(self, rows: list[int | None]) -> list[Scored]:
        """Return an event for each row, or none where the metric is not defined. The baseline is None, and first."""
        left_out = [None, *sorted(set(self.groups.values()))]
        baseline: list[Metrics] = []
        events = []
        for row in rows:
            found = [self.measured(row, without) for without in left_out]
            if found[0] is None:
                return []
            series = [each for each in found if each] if all(found) else [found[0]]
            if row is None:
                baseline, loss = series, []
            else:
                loss = [self.loss(row, *each) for each in zip(left_out, baseline, series, strict=False)]
            metrics = {name: [float(each[name]) for each in series] for name in series[0]}
            step, losses = float(self.step()), list(map(float, loss))
            events.append(Scored(self.group.number, row, self.metric, len(self.truth), step, metrics, losses))
        return events


def f1_metrics(total: Array) -> Metrics | None:
    """Return micro F1 and `exact` from the counts of what is right, true and found, of exact samples and of all."""
    right, true, found, exact, samples = total
    return {"f1": 2 * right / (true + found), "exact": exact / samples} if true else None


def batch_size(group: PreparedGroup, variant: int = 0) -> int:
    """Return how many answers one inference gives."""
    shapes = group.feed.shapes(variant)
    if not shapes or len(shapes[0]) < 2 or (len(shapes[0]) == 3 and _takes_images(group)):
        return 1
    if 0 in group.feed.ports(variant)[0].varying:  # A sequence without a batch axis.
        return 1
    return shapes[0][0]


def _takes_images(group: PreparedGroup) -> bool:
    sources = (source for slot in group.feed.slots for source in slot.column.sources[:1])
    return any(source.kind in ("image", "frame") for source in sources)


def first_sequence(outputs: Outputs, batch: int) -> Outputs:
    """Return the first answer of a fixed batch of sequences, which may have time as their first axis."""

    def first(value: Array) -> Array:
        if value.ndim != 3 or batch not in value.shape[:2]:
            return value
        return value[:1] if value.shape[0] == batch else value[:, :1]

    return outputs if batch == 1 else {name: first(value) for name, value in outputs.items()}


def require_single_image(group: PreparedGroup) -> None:
    if (batch := batch_size(group)) > 1:
        raise Refusal(
            f"Boxes and masks are scored one image at a time, and the model takes {batch}.",
            "Export it with a batch of 1, or leave out --labels.",
        )


# Which of the model's classes each category of the labels is.

# The ids of COCO's 80 categories, among the 91 that its paper planned.
COCO_IDS = [number for number in range(1, 91) if number not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
Classes = dict[int, int]


def choose_classes(
    used: set[int], categories: Mapping[int, str], names: Sequence[str], votes: Counter[tuple[int, int]]
) -> tuple[str, Classes]:
    """Return the usual numbering that most objects bear out, in words and as each category's class.

    `votes` counts, for a category and a class, the objects of the one that the baseline found as the other.
    """
    candidates = _numberings(used, categories, names)
    return max(candidates, key=lambda candidate: sum(votes[pair] for pair in candidate[1].items()))


def _numberings(used: set[int], categories: Mapping[int, str], names: Sequence[str]) -> Iterator[tuple[str, Classes]]:
    """Yield the possible numberings, in the order that settles a tie."""
    index = name_index(names)
    named = {each: index[name] for each in used if (name := plain(categories.get(each, ""))) in index}
    # Some names may only be spelled another way, unless the model has too few classes for all.
    if named and (len(named) == len(used) or len(names) < len(used)):
        yield "by their names", named
        # Many label maps start with a background that the model does not count.
        yield "by their names, less a background class", {each: number - 1 for each, number in named.items()}
    ids = sorted(used | categories.keys())
    yield "with each id as its class", {each: each for each in used}
    if used <= set(COCO_IDS) and (not categories or ids == COCO_IDS or categories.get(1) == "person"):
        yield "from COCO's 91 ids to its 80 classes", {each: COCO_IDS.index(each) for each in used}
    yield "with each id less 1 as its class", {each: each - 1 for each in used}
    yield "in the order of their ids", {each: ids.index(each) for each in used}
    yield "in the order of their ids, after a background class", {each: ids.index(each) + 1 for each in used}
    if all(0 <= each < len(COCO_IDS) for each in used):
        yield "from COCO's 80 classes to its 91 ids", {each: COCO_IDS[each] for each in used}
        yield "from COCO's 80 classes to its 91 ids less 1", {each: COCO_IDS[each] - 1 for each in used}
    if named:
        yield "by their names", named


# What the baseline's input shows of each image.


class Views:
    def __init__(self, group: PreparedGroup) -> None:
        self._group, inputs = group, group.plan.inputs
        self._known: dict[int, View] = {}
        if inputs.preprocess and inputs.resize is None and not inputs.roi:
            message = (
                "The labels are placed as if --preprocess stretched the whole image. "
                "If it crops or letterboxes, say so with --resize."
            )
            group.labels.notes.append(Note("labels", message))

    def __getitem__(self, sample: int) -> View:
        if sample not in self._known:
            self._known[sample] = self._group.feed.view(sample)
        return self._known[sample]


# A model's class names and vocabulary: in its ONNX metadata, or in the files that exporters leave beside it.


def _entries(file: Path | None) -> list[str]:
    """Return the names in a side file, or none if it is unreadable. Nobody asked for it, so that is no error."""
    try:
        return structured_names(read_text(file, MOST_MIB)) if file else []
    except Refusal:
        return []


def _beside(context: Context, name: str) -> Path | None:
    return Shipped(context.group.sources[0][1].source, context.progress).file(name)


def _metadata(context: Context, key: str) -> Iterator[str]:
    baseline = context.group.models[0]
    if key in (found := format_of(baseline).metadata(baseline)):
        yield found[key]


def adopt_names(context: Context, classes: int | None, detects: bool = False) -> None:
    """Give labels that lack the classes' names those that the model has, if they are as many as its classes.

    A detector may have one more, for the background. Its list of objects does not show how many it has.
    """
    group = context.group
    if group.labels.names:
        return
    for stated in statements(group.models[0], Shipped(group.sources[0][1].source, context.progress)):
        counts = (len(stated.names), len(stated.names) + detects)
        if stated.names and (stated.task in ("", "detection") if classes is None else classes in counts):
            group.labels.names = list(stated.names)
            return


def vocabularies(context: Context) -> Iterator[list[str]]:
    """Yield what may be the vocabulary of the model's output: only the user's, if that was given."""
    if given := context.group.plan.checking.label_names:
        yield read_vocabulary(given)
        return
    yield from map(parse_vocabulary, _metadata(context, "character"))
    yield _entries(tokenizer_file(context))
    yield _entries(_beside(context, "vocab.json"))
    if context.group.labels.names:
        yield context.group.labels.names


def tokenizer_file(context: Context) -> Path | None:
    """Return the tokenizer that text inputs go through."""
    group = context.group
    has_text = any(source.kind == "sentence" for slot in group.feed.slots for source in slot.column.sources[:1])
    if has_text or group.plan.inputs.tokenizer:
        with suppress(Refusal):
            return find_tokenizer(group.plan.inputs.tokenizer, group.feed.slots[0].baseline.shipped)
    return _beside(context, "tokenizer.json")


def input_vocabulary(context: Context) -> list[str]:
    """Return the entries of the token ids that the model takes."""
    return _entries(tokenizer_file(context)) or _entries(_beside(context, "vocab.json"))
