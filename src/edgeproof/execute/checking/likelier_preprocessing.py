"""Where the pixel values are a guess, tries the other usual ones on a few images, and suggests one that is better."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edgeproof.checks.tasks.base import Task
from edgeproof.checks.tasks.classification import Classification
from edgeproof.checks.values import Array
from edgeproof.execute.batch import Batch
from edgeproof.execute.context import Context
from edgeproof.formats.description import Normalization
from edgeproof.inputs.normalization import PRESETS, in_order, value_range
from edgeproof.notes import Note
from edgeproof.schema.plan import Route

MOST_SAMPLES, FEWEST_SAMPLES = 16, 8
# Every setting runs on this many. The best, in both channel orders, and the guess go on to the rest.
SCREENING = 6
# One sample counts no more than this, so that a single confident mistake cannot decide.
LEAST_PROBABILITY = 0.01
# What is clear: the mean gain in log probability, and that gain in standard errors.
WITH_LABELS, WITHOUT_LABELS = (0.2, 2.5), (0.3, 3.0)
# A few classes are too easy to be sure of by accident.
FEWEST_CLASSES = 10


@dataclass(frozen=True)
class Answers:
    """One setting's probabilities, as samples x classes, and each sample's class if all have labels."""

    probabilities: Array
    truth: Array | None

    @property
    def scores(self) -> Array:
        """For each sample, the log probability of its label, or else of the model's own answer."""
        chosen = self.probabilities.argmax(1) if self.truth is None else self.truth[: len(self.probabilities)]
        return np.asarray(np.log(np.maximum(self.probabilities[np.arange(len(chosen)), chosen], LEAST_PROBABILITY)))

    @property
    def right(self) -> int:
        return 0 if self.truth is None else int((self.probabilities.argmax(1) == self.truth[: len(self.scores)]).sum())

    @property
    def variety(self) -> float:
        """How many classes it answers, in effect: the exponent of the mutual information of sample and class.

        A model that gets nonsense is often very sure, but of the same class every time, which gives 1.
        """

        def entropy(rows: Array) -> Array:
            return np.asarray(-(rows * np.log(np.maximum(rows, 1e-12))).sum(-1))

        return math.exp(entropy(self.probabilities.mean(0)) - entropy(self.probabilities).mean())

    @property
    def merit(self) -> float:
        return float(self.scores.mean()) + (math.log(self.variety) if self.truth is None else 0)


def best_other(guess: Answers, others: Sequence[Answers]) -> int | None:
    """Return the setting that is worth running on more samples, if one is."""
    best = max(range(len(others)), key=lambda k: others[k].merit)
    return best if others[best].merit > guess.merit + WITH_LABELS[0] / 2 else None


def is_clearly_better(other: Answers, guess: Answers) -> bool:
    gains = other.scores - guess.scores
    least, errors = WITHOUT_LABELS if guess.truth is None else WITH_LABELS
    if gains.mean() < max(least, errors * gains.std(ddof=1) / math.sqrt(len(gains))):
        return False
    if guess.truth is None:
        return other.variety >= max(guess.variety, 2)
    # Answering one class every time is right for labels that are all of that class.
    return other.right >= guess.right and len(set(guess.truth[other.probabilities.argmax(1) == guess.truth])) > 1


def suggest_preprocessing(context: Context, task: Task | None, route: Route | None) -> None:
    """Add the note `preprocessing-likelier` if the baseline's reference, on `route`, clearly favours other values."""
    group = context.group
    feed, plan = group.feed, group.plan
    guess = feed.guess
    # A confirmation of finalists gets a budget only when `tune` is short of time.
    hurried = plan.timing.survey or (plan.trial and plan.timing.budget and len(plan.candidates) > 1)
    if hurried or feed.stream or not (guess and route and isinstance(task, Classification)):
        return
    samples, truth = _samples(context, task)
    if len(samples) < FEWEST_SAMPLES or (truth is None and task.classes < FEWEST_CLASSES):
        return
    others = _other_settings(guess, colour=(feed.image(0) or (0, 0, 1))[2] > 1)
    first = _probabilities(context, task, route, samples[:SCREENING], [guess, *others.values()])
    if first is None or (best := best_other(Answers(first[0], truth), [Answers(p, truth) for p in first[1:]])) is None:
        return
    # The channel order matters less than the values, and a few samples often cannot tell it.
    settings = list(others.items())
    finalists = [k for k, (_, each) in enumerate(settings) if each.source == settings[best][1].source]
    rest = _probabilities(context, task, route, samples[SCREENING:], [guess, *(settings[k][1] for k in finalists)])
    if rest is None:
        return
    screened = first[[0, *(k + 1 for k in finalists)]]
    before, *answers = (Answers(each, truth) for each in np.concatenate([screened, rest], axis=1))
    after, winner = max(zip(answers, finalists, strict=True), key=lambda pair: pair[0].merit)
    if is_clearly_better(after, before):
        context.note(None, Note("preprocessing-likelier", _message(settings[winner][0], before, after)))


def _samples(context: Context, task: Classification) -> tuple[list[int], Array | None]:
    """Return samples from all over the data in mixed order, since folders are sorted by class, and their labels."""
    labels = context.group.labels
    truth = labels.numbered(task.classes)[0] if labels.form else []
    labelled = [sample for sample, label in enumerate(truth) if label is not None]
    has_labels = len(labelled) >= FEWEST_SAMPLES
    every = labelled if has_labels else range(context.group.feed.count)
    samples = np.random.default_rng(context.group.plan.seed).permutation(every)[:MOST_SAMPLES].tolist()
    return samples, np.array([truth[sample] for sample in samples]) if has_labels else None


def _other_settings(guess: Normalization, colour: bool) -> dict[str, Normalization]:
    """Return the usual normalizations in either channel order, by their flags."""
    found = {}
    for bgr in (False, True) if colour else (guess.bgr,):
        for name, (mean, std) in PRESETS.items():
            setting = in_order(Normalization(mean, std, name), bgr)
            if bgr != guess.bgr or not np.allclose(value_range(setting), value_range(guess), atol=0.01):
                order = " --bgr" if bgr else " and without --bgr" if guess.bgr else ""
                found[f"--normalize {name}{order}"] = setting
    return found


def _probabilities(
    context: Context, task: Classification, route: Route, samples: list[int], settings: list[Normalization]
) -> Array | None:
    """Return settings x samples x classes, or None if the reference could not run. A NaN counts as no answer."""
    batch, key = Batch(context, []), "likelier preprocessing"
    inputs = [each for sample in samples for each in context.group.feed.normalized_as(sample, settings)]
    batch.queue(key, 0, route, inputs)
    batch.send(f"Checking {context.group.name}", 1, 0)
    rows = [task.scores(each)[:1] for each in batch.outputs(key) or ()]
    if not rows or not all(map(len, rows)):
        return None
    scores = np.nan_to_num(np.concatenate(rows).astype(float), nan=0, posinf=0, neginf=0)
    weights = np.exp(scores - scores.max(1, keepdims=True)) if task.logits else np.maximum(scores, 1e-12)
    shares: Array = weights / weights.sum(1, keepdims=True)
    return shares.reshape(len(samples), len(settings), -1).swapaxes(0, 1)


def _message(flags: str, before: Answers, after: Answers) -> str:
    count = len(after.scores)
    old, new = (math.exp(each.scores.mean()) for each in (before, after))
    if after.truth is None:
        evidence = f"its typical confidence on {count} images rises from {old:.0%} to {new:.0%}"
    else:
        evidence = (
            f"it gets {after.right} of {count} images right, against {before.right}, and the typical probability of "
            f"the label rises from {old:.0%} to {new:.0%}"
        )
    return f"The model does better with {flags}: {evidence}. Run again with that, or with what its training used."
