"""A classifier's accuracy on labelled samples, and whether it changed from the baseline's."""

import math
from collections.abc import Mapping, Sequence

from edgeproof.record import Labelled
from edgeproof.result.checks import Accuracy, ChangedAnswer, Check
from edgeproof.result.run import Note

# By sample, the five likeliest classes.
Answers = Mapping[int, Sequence[int]]
ALLOWED_DROP = 0.01
SIGNIFICANCE = 0.05
Z = 1.959964
MOST_LISTED = 200


def wilson(right: int, count: int) -> tuple[float, float]:
    """The 95 % interval of a share."""
    centre = (right + Z**2 / 2) / (count + Z**2)
    reach = Z * math.sqrt(right * (count - right) / count + Z**2 / 4) / (count + Z**2)
    return max(0.0, centre - reach), min(1.0, centre + reach)


def mcnemar(gained: int, lost: int) -> float:
    """The exact two-sided p-value. Only the samples on which two classifiers differ tell them apart."""
    from scipy.special import bdtr

    return min(1.0, 2 * float(bdtr(min(gained, lost), gained + lost, 0.5))) if gained + lost else 1.0


def accuracy(truth: Sequence[int | None], answers: Answers, baseline: Answers, classes: int) -> Accuracy | None:
    labelled = {sample: label for sample in answers if (label := truth[sample]) is not None}
    if not labelled:
        return None
    count = len(labelled)
    right = {sample for sample, label in labelled.items() if label in answers[sample][:1]}
    top5 = sum(label in answers[sample] for sample, label in labelled.items()) / count if classes > 5 else None
    low, high = wilson(len(right), count)
    if not labelled.keys() <= baseline.keys():
        return Accuracy(len(right) / count, low, high, top5, count)
    before = {sample for sample, label in labelled.items() if label in baseline[sample][:1]}
    gained, lost = len(right - before), len(before - right)
    # Agresti and Min's interval for paired shares: half a sample is added to each of the four cells.
    centre, differing = (gained - lost) / (count + 2), (gained + lost + 1) / (count + 2)
    reach = Z * math.sqrt((differing - centre**2) / (count + 2))
    change = (gained - lost) / count, max(-1.0, centre - reach), min(1.0, centre + reach)
    return Accuracy(len(right) / count, low, high, top5, count, *change, gained, lost, mcnemar(gained, lost))


def check_accuracy(found: Accuracy, limits: Mapping[str, float]) -> Check:
    """By default a drop fails only if it is both large and real. The user's own limit holds as it stands."""
    text = f"top-1 {found.top1:.1%} ({found.low:.1%} to {found.high:.1%})"
    text += f", top-5 {found.top5:.1%}" if found.top5 is not None else ""
    if found.change is None or found.p_value is None:
        return Check("pass", "the labels", found.samples, text)
    if found.gained or found.lost:
        text += (
            f", {100 * found.change:+.1f} points ({found.gained} gained, {found.lost} lost, p = {found.p_value:.2g})"
        )
    allowed = limits.get("accuracy_drop", ALLOWED_DROP)
    dropped = -found.change > allowed + 1e-12 and ("accuracy_drop" in limits or found.p_value < SIGNIFICANCE)
    text += f" (needs accuracy_drop <= {allowed:g})" if dropped else ""
    return Check("fail" if dropped else "pass", "the labels", found.samples, text)


def shifted_labels(truth: Sequence[int | None], baseline: Answers) -> Note | None:
    """Many ImageNet models have a background class at 0, and label files may or may not."""
    gaps = [top[0] - label for sample, top in baseline.items() if top and (label := truth[sample]) is not None]
    for shift in (1, -1):
        if gaps.count(shift) >= max(3, len(gaps) / 4, 3 * gaps.count(0)):
            message = (
                f"The labels look off by one: the baseline's answer is the label {shift:+d} on {gaps.count(shift)} of "
                f"{len(gaps)} samples. Does only one of the two count a background class?"
            )
            return Note("labels-shifted", message)
    return None


def changed_answers(
    answers: Answers, baseline: Answers, names: Mapping[int, str], labelled: Labelled | None
) -> list[ChangedAnswer]:
    def called(number: int) -> str:
        return labelled.names[number] if labelled and number < len(labelled.names) else f"class {number}"

    def label(sample: int) -> str | None:
        number = labelled.truth[sample] if labelled and labelled.truth else None
        return None if number is None else called(number)

    return [
        ChangedAnswer(sample, name, called(baseline[sample][0]), called(answers[sample][0]), label(sample))
        for sample, name in list(names.items())[:MOST_LISTED]
    ]
