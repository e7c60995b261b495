"""What a task provides, and the estimate of what a changed answer costs.

The base class is the task "tensor", which adds nothing to the check of the values.
"""

import math
import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Self

import numpy as np

from edgeproof.checks.pieces import flat_pieces, row_pieces
from edgeproof.checks.values import Array, Outputs
from edgeproof.formats.description import Tensor
from edgeproof.schema.plan import Checking
from edgeproof.schema.record import Mark

# Columns of numbers, to which each sample adds some.
Seen = dict[str, list[float]]
# An image input's height, width and channels.
ImageSize = tuple[int, int, int]
# Left, top, width and height, as shares of the input.
Part = tuple[float, float, float, float]
WHOLE: Part = (0, 0, 1, 1)


@dataclass(frozen=True)
class Sample:
    """What a task may need to know of a sample, beside its outputs."""

    # By output, its quantization step.
    steps: Mapping[str, float] = field(default_factory=dict)
    # The token ids that the model got, without the padding.
    tokens: Array | None = None
    # The size at which the model got the image. Without it, a task takes that of the sample it was fitted to.
    image: ImageSize | None = None
    # The input's width and height in the unit of a detector's boxes, where another input sets that unit.
    box_size: tuple[float, float] | None = None
    # What a mask of the padding leaves of the image input.
    unpadded: Part = WHOLE


UNKNOWN = Sample()


@dataclass(frozen=True)
class Stated:
    """What the files that a model ships with say of its outputs."""

    source: str = ""
    task: str = ""
    classes: int | None = None
    names: Sequence[str] = ()
    # What follows the scores in a detector's table: "nothing", "masks", "keypoints" or "angles".
    extras: str = ""
    # The number of an object's keypoints, and of the columns of each.
    keypoints: tuple[int, int] | None = None
    # A CTC model's blank.
    blank: int | None = None
    # Whether it leaves no doubt of how the scores are read. "A classifier" may mean a softmax or sigmoids.
    exact: bool = True


@dataclass(frozen=True)
class Limit:
    """A bound on a metric. The defaults are for a lossy and for an exact comparison."""

    at_least: bool
    lossy: float | None = None
    exact: float | None = None
    # How far a model's own rounding noise may loosen the default, in the check of a runtime.
    loosest: float | None = None
    # Whether the metric is a share of independent observations, so that chance can explain a miss.
    share: bool = False
    decibels: bool = False
    # A limit on the same thing, which sets this default aside when the user gives it.
    replaced_by: str = ""
    # Correct files can miss the lossy default up to here, so such a miss is unchecked and does not fail.
    harmful: float | None = None

    def badness(self, value: float) -> float:
        """Return a metric's value as an error: 0 for perfect agreement, and proportional to the error."""
        if self.decibels:
            return float(10 ** (-max(value, -999) / 20))
        return 1 - value if self.at_least else value


@dataclass(frozen=True)
class TaskMetric:
    """A metric's value over `count` observations, and its text for the summary."""

    name: str
    value: float
    count: int
    text: str
    # The limit's name, where that is not the metric's.
    limit: str = ""
    # What the limit's defaults are multiplied by.
    unit: float = 1.0
    # How many of the observations are independent of each other, where that is fewer than `count`.
    independent: int | None = None

    @property
    def limit_name(self) -> str:
        return self.limit or self.name


@dataclass(frozen=True)
class Evidence:
    """What a task is fitted to: one file's outputs, and their values on some samples.

    The first sample is the largest, so that an axis of size 1 in it is no short sentence or narrow image.
    """

    tensors: Sequence[Tensor]
    samples: Sequence[Outputs]
    # The size of the first sample's image input, if there is one.
    image: ImageSize | None
    checking: Checking
    # A guess must be safe. A task that the user named may take any outputs that it can read.
    guessing: bool
    # The input of token ids, if there is one. Outputs with a row for each token come without the padding's rows.
    tokens: Tensor | None = None
    # Each sample's image size, where they may differ.
    images: Sequence[ImageSize] = ()
    # Whether these samples' inputs have one shape, and later ones have others.
    other_shapes: bool = False
    # Whether the samples are the windows of recordings.
    streamed: bool = False
    # What the model's files state, if the task is fitted to that.
    stated: Stated = field(default_factory=Stated)

    def shape(self, tensor: Tensor) -> tuple[int, ...]:
        return self.samples[0][tensor.name].shape

    def shapes(self, tensor: Tensor) -> list[tuple[int, ...]]:
        return [sample[tensor.name].shape for sample in self.samples]

    def with_images(self) -> list[tuple[Outputs, ImageSize | None]]:
        return [(sample, self.images[k] if self.images else self.image) for k, sample in enumerate(self.samples)]

    def like_first(self) -> list[Outputs]:
        """Return the samples whose image has the first one's size."""
        return [sample for sample, image in self.with_images() if image == self.image]

    def varying(self, tensor: Tensor) -> set[int]:
        """Return the axes whose size differs between samples. Such an axis holds no classes or columns."""
        shapes = self.shapes(tensor)
        axes = range(len(shapes[0]))
        if any(len(shape) != len(axes) for shape in shapes):
            return set(axes)
        seen = {axis for axis in axes if any(shape[axis] != shapes[0][axis] for shape in shapes)}
        if seen or not self.other_shapes or len(tensor.shape or ()) != len(axes):
            return seen
        # Exporters also leave sizes dynamic that they could not work out, so the file is believed only if it fixes one.
        long = {axis for axis in axes if shapes[0][axis] != 1}
        dynamic = {axis for axis, size in enumerate(tensor.shape or ()) if size is None}
        return long & dynamic if long - dynamic else set()

    def fixed_axes(self, tensor: Tensor) -> list[int]:
        """Return the axes that have one size in all samples, other than 1."""
        varying = self.varying(tensor)
        return [axis for axis, size in enumerate(self.shape(tensor)) if size != 1 and axis not in varying]

    def values(self, tensor: Tensor) -> Array:
        return np.concatenate([numbers(sample[tensor.name]).ravel() for sample in self.samples])

    def pieces(self, tensor: Tensor, width: int = 1) -> Iterator[Array]:
        """Yield all samples' values as tables of this width, for an output that may be too large for `values`."""
        for sample in self.samples:
            yield from map(numbers, row_pieces(sample[tensor.name].reshape(-1, width)))

    def floats(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors if self.samples[0][tensor.name].dtype.kind == "f"]


class Task:
    name: ClassVar[str] = "tensor"
    needs: ClassVar[str] = ""
    counts: ClassVar[str] = "samples"
    limits: ClassVar[Mapping[str, Limit]] = {}
    # Settings that steer what is observed. Users set them as they set limits.
    thresholds: ClassVar[Mapping[str, float]] = {}
    # The metric whose loss the task can estimate without labels. Such a task observes the columns of `priced`.
    cost: ClassVar[str] = ""
    # Whether its limits hold in every comparison of lower precision, however near the values are.
    decisive: ClassVar[bool] = False

    def __init__(self, evidence: Evidence, outputs: Sequence[Tensor] = (), reading: str = "") -> None:
        self.outputs = [tensor.name for tensor in outputs]
        self.reading = reading
        self._image, self.stated = evidence.image, evidence.stated
        # Whether those outputs come from sorting or an argmax, so that their values cannot be compared one by one.
        self.jumps = False
        # Outputs that are parts of one whole. A part that is all near zero is no signal to hold its error against.
        self.wholes: list[list[str]] = []
        # Outputs whose values are checked without each row's highest, which has no bearing on the answer.
        self.centred: list[str] = []
        self.settings = {key: evidence.checking.limits.get(key, value) for key, value in self.thresholds.items()}

    @classmethod
    def fit(cls, evidence: Evidence) -> Self | None:
        """Return the task set up for these outputs, or None if they do not fit it."""
        return cls(evidence)

    def image_of(self, sample: Sample) -> ImageSize | None:
        return sample.image or self._image

    def observe(self, reference: Outputs, output: Outputs, sample: Sample) -> Seen:
        """Compare one sample's outputs with their reference, and return the values for `figures`."""
        return {}

    def observe_all(self, references: Sequence[Outputs], outputs: Sequence[Outputs], samples: Sequence[Sample]) -> Seen:
        seen: Seen = {}
        for each in zip(references, outputs, samples, strict=True):
            for name, values in self.observe(*each).items():
                seen.setdefault(name, []).extend(values)
        return seen

    def change(self, reference: Outputs, output: Outputs, sample: Sample) -> float:
        """Return how much the answer changed, or 0 if it did not. This picks the samples worth showing."""
        return 0

    def marks(self, outputs: Outputs, sample: Sample) -> list[Mark]:
        """Return the answer as marks to draw on the sample's input."""
        return []

    @staticmethod
    def metrics(seen: Seen, checking: Checking) -> list[TaskMetric]:
        """Return the task's metrics. One with a count of 0 means that there was nothing to observe."""
        return []

    @staticmethod
    def losses(seen: Seen) -> Seen:
        """Return the columns of `priced`, with one entry a sample."""
        return seen


def priced(loss: float, smooth: float | None = None, worth: float = 1, risk: float = 0) -> Seen:
    """Return one sample's part in the estimated cost, which is the sum of the losses over the sum of the worths.

    `loss` counts only answers that changed. `smooth` has the same mean, but also counts those that nearly did, and so
    is steadier on few samples. `worth` is how many answers the sample holds. `risk` is what one borderline answer
    would lose at this sample's noise, which bounds the cost where the data happen to hold no such answer.
    """
    columns = {"loss": loss, "smooth": loss if smooth is None else smooth, "worth": worth, "risk": risk}
    return {name: [float(value)] for name, value in columns.items()}


def numbers(values: Array) -> Array:
    """Return finite floats. -inf masks a score, and stays the lowest. NaN and +inf fail a row anyway."""
    wide = values.astype(np.float64)
    if wide.min(initial=0) >= -1e30 and wide.max(initial=0) <= 1e30:  # The usual case, and several times as quick.
        return wide
    return np.nan_to_num(wide, copy=False, posinf=0).clip(-1e30, 1e30)


def class_rows(values: Array, axis: int, classes: int) -> Array:
    """Return a row of scores for each answer, or none if they are not this many. `axis` counts from the end."""
    if values.ndim >= -axis and values.shape[axis] == classes:
        values = np.moveaxis(values, axis, -1)
    return values.reshape(-1, classes) if values.size % classes == 0 else np.zeros((0, classes))


def are_channels_first(shapes: Sequence[Sequence[int]], images: Sequence[ImageSize | None]) -> bool:
    """Return whether maps with three axes have their channels first. The axes with the images' proportions are theirs.

    One square image, or one with as many cells a side as there are channels, leaves that open. The others settle it.
    """
    first = last = 0.0
    for (a, b, c), image in zip(shapes, images, strict=True):
        height, width = (image or (1, 1))[:2]
        if a * b * c:
            first += abs(math.log(b * width / (c * height)))
            last += abs(math.log(a * width / (b * height)))
    return (first, shapes[0][0]) <= (last, shapes[0][2])


def sigmoid(values: Array) -> Array:
    return np.asarray(0.5 * (1 + np.tanh(values / 2)))


# The price of a changed answer, by the baseline's confidence: what it loses on average if the baseline is calibrated.

NAMED_AS_SCORES = re.compile(r"logit|prob|class|softmax|predict", re.I)
# Between two answers, noise of variance v in their log-odds loses v / 4 for each unit of density at the boundary, and
# moves the probability by a mean square of v / 6. So 1.5 times the squared move has the same mean as the loss.
SMOOTHING = 1.5
# Label smoothing and scaled logits make a model look less sure than it is right, which would hide a real loss.
LEAST_CONFIDENCE = 0.7
LEAST_MARGIN = 2.0
SHARPEST = 1e4
SHARPNESSES = [1.25**power for power in range(1 + math.ceil(math.log(SHARPEST, 1.25)))]
# The largest vocabularies have this many classes. A longer row is never held as doubles.
WIDEST_ROW = 2**18
# Logits of one answer lie closer together than this. Coordinates and amounts often do not.
WIDEST_LOGITS = 60.0
TINY = 1e-30
# Below this, a probability is too coarse or too small to show how far its log-odds moved.
VISIBLE = 0.004


def softmax(logits: Array) -> Array:
    scaled = np.exp(logits - logits.max(-1, keepdims=True))
    return np.asarray(scaled / scaled.sum(-1, keepdims=True))


def is_unit(values: Array) -> bool:
    return bool(((values >= 0) & (values <= 1.001)).all())


def sums_to_one(rows: Array) -> bool:
    """Return whether each row is a distribution.

    Quantized probabilities sum to less than 1, since the small ones round to 0.
    """
    sums = rows.sum(-1)
    return rows.shape[-1] > 1 and is_unit(rows) and bool(((sums > 0.9) & (sums < 1.05)).all())


def are_sure_logits(rows: Array, confidence: float) -> bool:
    """Return whether a softmax would give the rows' best class at least this probability, on average."""
    spreads = np.concatenate([numbers(piece).std(1) for piece in row_pieces(rows)])
    return bool(6 * np.median(spreads) <= WIDEST_LOGITS and Scale(False).confidence(rows) >= confidence)


def named_as_scores(tensor: Tensor) -> bool:
    return "softmax" in (tensor.made_by or "").lower() or bool(NAMED_AS_SCORES.search(tensor.name))


def is_sigmoid(tensor: Tensor) -> bool:
    return bool(re.search("sigmoid|logistic", tensor.made_by or "", re.I))


def scored_output(evidence: Evidence) -> Tensor | None:
    """Return the one output of floats or, of several, the one that is named as scores or that the user picked."""
    scored = [tensor for tensor in evidence.floats() if evidence.samples[0][tensor.name].size]
    named = list(filter(named_as_scores, scored))
    if len(scored) > 1 and len(named) != 1 and not evidence.checking.outputs:
        return None
    return next(iter(named or scored), None)


@dataclass(frozen=True)
class Prices:
    """For each answer, the arguments of `priced`."""

    loss: Array
    smooth: Array
    risk: Array


class Total:
    """The sum of many answers' prices."""

    def __init__(self) -> None:
        self.loss = self.smooth = self._risk = 0.0
        self._count = 0

    def add(self, prices: Prices) -> None:
        self.loss += prices.loss.sum()
        self.smooth += prices.smooth.sum()
        self._risk += prices.risk.sum()
        self._count += prices.risk.size

    @property
    def mean_risk(self) -> float:
        return self._risk / max(self._count, 1)


def price_choice(expected: Array, found: Array, likely: Array | None = None) -> Prices:
    """Price the choice of one class from each row of logits. `likely` is the softmax of `expected`."""
    rows, top, chosen = np.arange(len(expected)), expected.argmax(1), found.argmax(1)
    others = found.copy()
    others[rows, top] = -np.inf
    rival, likely = others.argmax(1), softmax(expected) if likely is None else likely
    before, after = (each[rows, top] - each[rows, rival] for each in (expected, found))
    at_stake = likely[rows, top] + likely[rows, rival]
    return Prices(likely[rows, top] - likely[rows, chosen], at_stake * _smooth(before, after), _risk(before, after))


def price_threshold(before: Array, after: Array) -> Prices:
    """Price answers of yes or no, each given as its log-odds above the threshold."""
    flipped = (before > 0) != (after > 0)
    return Prices(flipped * np.abs(np.tanh(before / 2)), _smooth(before, after), _risk(before, after))


def _smooth(before: Array, after: Array) -> Array:
    return np.asarray(np.minimum(SMOOTHING * (sigmoid(before) - sigmoid(after)) ** 2, 1))


def _risk(before: Array, after: Array) -> Array:
    """Return what a borderline answer would lose at this noise.

    A margin that grows, or stays far from the boundary, tells little about the noise there.
    """
    shown = np.maximum(np.abs(before), np.abs(after)) < -np.log(TINY) / 2
    moved = np.where(shown, np.abs(after - before) / np.maximum(1, np.abs(before) / -np.log(VISIBLE)), 0)
    return _smooth(moved / 2, -moved / 2)


def threshold_sharpness(margins: Array) -> float:
    """Return the factor that makes the log-odds of a typical finding as clear as a useful model's are."""
    found = margins[margins > 0]
    return float(np.clip(LEAST_MARGIN / np.median(found), 1, SHARPEST)) if found.size else 1.0


def log_odds(probabilities: Array) -> Array:
    return np.asarray(np.log(probabilities.clip(TINY)) - np.log((1 - probabilities).clip(TINY)))


@dataclass(frozen=True)
class Scale:
    """A mapping from a model's class scores to logits that are at least as confident as a useful model is accurate."""

    probabilities: bool
    sharpness: float = 1.0

    @classmethod
    def fit(cls, rows: Array, probabilities: bool) -> Self:
        def is_sure(sharpness: float) -> bool:
            return cls(probabilities, sharpness).confidence(rows) >= LEAST_CONFIDENCE

        if not len(rows) or is_sure(1.0):
            return cls(probabilities)
        return cls(probabilities, SHARPNESSES[bisect_left(SHARPNESSES, True, 1, len(SHARPNESSES) - 1, key=is_sure)])

    def confidence(self, rows: Array) -> float:
        """Return the mean probability of the rows' best classes."""
        return float(sum(softmax(self.logits(piece)).max(1).sum() for piece in row_pieces(rows)) / len(rows))

    def choices(self, expected: Array, found: Array, axis: int = -1) -> Iterator[tuple[Prices, Array, Array]]:
        """Yield, for some rows at a time, their prices and the classes that each side chooses."""
        if expected.shape[axis] > WIDEST_ROW:
            expected, found = np.moveaxis(expected, axis, -1), np.moveaxis(found, axis, -1)
            yield from (self._wide_choice(expected[row], found[row]) for row in np.ndindex(expected.shape[:-1]))
            return
        for pair in zip(row_pieces(expected, axis), row_pieces(found, axis), strict=True):
            before, after = map(self.logits, pair)
            yield price_choice(before, after), before.argmax(1), after.argmax(1)

    def _wide_choice(self, expected: Array, found: Array) -> tuple[Prices, Array, Array]:
        """Price one very wide row in pieces.

        Of each piece, only the reference's best class and the output's best two can matter.
        """
        places, total, start = set(), -np.inf, 0
        for pair in zip(flat_pieces(expected), flat_pieces(found), strict=True):
            before, after = map(self.logits, pair)
            top, chosen = before.argmax(), after.argmax()
            after[chosen] = -np.inf
            places |= {start + top, start + chosen, start + after.argmax()}
            total = np.logaddexp(total, before[top] + np.log(np.exp(before - before[top]).sum()))
            start += len(before)
        classes = np.array(sorted(places))
        before, after = self.logits(expected[None, classes]), self.logits(found[None, classes])
        return price_choice(before, after, np.exp(before - total)), classes[before.argmax(1)], classes[after.argmax(1)]

    def logits(self, rows: Array) -> Array:
        values = numbers(rows)
        return self.sharpness * (np.log(values.clip(TINY)) if self.probabilities else values)
