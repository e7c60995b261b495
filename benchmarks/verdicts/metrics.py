"""Each task's own metric, in points from 0 to 100, and the interval of its drop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jiwer
import numpy as np
from scipy.stats import rankdata

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RESAMPLES = 300


@dataclass(frozen=True)
class Metric:
    """`compare` turns an answer and its truth into a record, and `total` turns the records into a share."""

    name: str
    compare: Callable[[Any, Any], Any]
    total: Callable[[list[Any]], float]
    group: int = 1  # How many consecutive samples belong together, as the sentences of a pair do.
    extras: Callable[..., dict[str, float]] | None = None  # From the answers, the truths and the baseline's answers.

    def points(self, records: list[Any]) -> float:
        return 100 * float(self.total(records))

    def drop_interval(self, baseline: list[Any], variant: list[Any]) -> list[float]:
        """Return the 95 % interval of the drop, by a paired bootstrap over the samples."""
        random = np.random.default_rng(0)
        groups = np.arange(len(baseline)).reshape(-1, self.group)
        drops = []
        for _ in range(RESAMPLES):
            drawn = random.choice(groups, len(groups)).ravel()
            drops.append(self.points([baseline[i] for i in drawn]) - self.points([variant[i] for i in drawn]))
        return np.percentile(drops, [2.5, 97.5]).tolist()


def _pair(answer, truth):
    return answer, truth


def _f1(counts) -> float:
    right, found, wanted = np.sum(counts, axis=0)
    return 2 * right / (found + wanted)


def _label_counts(found: np.ndarray, wanted: np.ndarray):
    return (found & wanted).sum(), found.sum(), wanted.sum()


def _entities(tags: Sequence[str]) -> set[tuple[int, int, str]]:
    """Return the first word, last word and type of each entity in IOB tags."""
    spans = []
    for index, tag in enumerate(tags):
        if tag.startswith("I-") and spans and spans[-1][1:] == (index - 1, tag[2:]):
            spans[-1] = (spans[-1][0], index, tag[2:])
        elif tag != "O":
            spans.append((index, index, tag[2:]))
    return set(spans)


def _entity_counts(token_tags: Sequence[str], truth):
    first_tokens, word_tags = truth
    found, wanted = _entities([token_tags[i] for i in first_tokens]), _entities(word_tags)
    return len(found & wanted), len(found), len(wanted)


def _span_f1(scores: np.ndarray, truth) -> float:
    """Compare the true span with the context's best one, given the score of each first and last token."""
    in_context, wanted = truth
    allowed = np.triu(np.outer(in_context, in_context))
    first, last = np.unravel_index(np.where(allowed, scores, -np.inf).argmax(), scores.shape)
    found = range(first, last + 1)
    return 2 * len(set(found) & set(wanted)) / (len(found) + len(wanted))


def _edits(text: str, truth: str):
    edits = jiwer.process_characters(truth, text)
    return edits.substitutions + edits.deletions + edits.insertions, len(truth)


def _character_accuracy(records) -> float:
    edits, length = np.sum(records, axis=0)
    return 1 - edits / length


def _exact_lines(texts, truths, _) -> dict[str, float]:
    return {"exact": float(np.mean([text == truth for text, truth in zip(texts, truths, strict=True)]))}


def _next_tokens_right(log_probabilities: np.ndarray, tokens: np.ndarray) -> float:
    return np.mean(log_probabilities.argmax(-1) == tokens)


def _language_extras(answers, truths, baseline) -> dict[str, float]:
    losses, divergences, same = [], [], []
    for ours, tokens, theirs in zip(answers, truths, baseline, strict=True):
        losses.append(-ours[np.arange(len(tokens)), tokens].mean())
        divergences.append((np.exp(theirs) * (theirs - ours)).sum(-1).mean())
        same.append(np.mean(ours.argmax(-1) == theirs.argmax(-1)))
    return {
        "perplexity": float(np.exp(np.mean(losses))),
        "kl": float(np.mean(divergences)),
        "same_token": float(np.mean(same)),
    }


def _spearman(records) -> float:
    return np.corrcoef(rankdata(records, axis=0).T)[0, 1]


def _pooled(token_vectors: np.ndarray, truth):
    mask, score = truth
    vector = mask @ token_vectors
    return vector / np.linalg.norm(vector), score


def _pair_spearman(records) -> float:
    vectors, scores = map(np.array, zip(*records, strict=True))
    return _spearman(np.c_[(vectors[::2] * vectors[1::2]).sum(-1), scores[::2]])


def _worst_r2(records) -> float:
    values, truths = map(np.array, zip(*records, strict=True))
    return np.min(1 - np.mean((values - truths) ** 2, axis=0) / truths.var(axis=0))


def _ssim(image: np.ndarray, truth: np.ndarray) -> float:
    """Return the SSIM of two gray images in 0..1, as Wang, Bovik, Sheikh and Simoncelli define it."""
    import cv2  # Here, so that the other metrics need no OpenCV.

    def local_mean(values):
        return cv2.GaussianBlur(values, (11, 11), 1.5)[5:-5, 5:-5]

    mean, true_mean = local_mean(image), local_mean(truth)
    product, squares = mean * true_mean, mean**2 + true_mean**2
    covariance, variances = local_mean(image * truth) - product, local_mean(image**2 + truth**2) - squares
    return np.mean((2 * product + 1e-4) * (2 * covariance + 9e-4) / ((squares + 1e-4) * (variances + 9e-4)))


def overlaps(box: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return the IoU of a box with each of the boxes. Rows start with left, top, right and bottom."""
    shared = np.prod(np.clip(np.minimum(box[2:4], boxes[:, 2:4]) - np.maximum(box[:2], boxes[:, :2]), 0, None), axis=1)
    areas = np.prod(box[2:4] - box[:2]) + np.prod(boxes[:, 2:4] - boxes[:, :2], axis=1)
    return shared / np.maximum(areas - shared, 1e-12)


def _match_boxes(found: np.ndarray, wanted: np.ndarray):
    """Match rows of box, class and score, best first, with rows of box and class, at each IoU threshold."""
    hits = np.zeros((len(found), len(IOU_THRESHOLDS)), bool)
    free = np.ones((len(IOU_THRESHOLDS), len(wanted)), bool)
    for index, row in enumerate(found):
        if row[4] in wanted[:, 4]:
            ious = overlaps(row, wanted) * (wanted[:, 4] == row[4]) * free
            hits[index] = ious.max(axis=1) >= IOU_THRESHOLDS
            free[hits[index], ious.argmax(axis=1)[hits[index]]] = False
    return found[:, 4], found[:, 5], hits, wanted[:, 4]


def _mean_average_precision(records) -> float:
    """Return mAP over IoU 0.5 to 0.95 and 101 recall levels, as COCO defines it."""
    classes, scores, hits, wanted = map(np.concatenate, zip(*records, strict=True))
    order = np.argsort(-scores, kind="stable")
    classes, hits = classes[order], hits[order]
    averages = []
    for label, count in zip(*np.unique(wanted, return_counts=True), strict=True):
        for right in hits[classes == label].cumsum(axis=0).T:
            precision = np.append(right / np.arange(1, len(right) + 1), 0)
            envelope = np.maximum.accumulate(precision[::-1])[::-1]
            averages.append(envelope[np.searchsorted(right / count, np.linspace(0, 1, 101))].mean())
    return np.mean(averages)


def _box_counts(found: np.ndarray, wanted: np.ndarray):
    return _match_boxes(found, wanted)[2][:, 0].sum(), len(found), len(wanted)


def mean_iou(classes: int) -> Metric:
    """Return the metric for maps of class numbers."""

    def confusion(found, wanted):
        pairs = wanted.ravel().astype(int) * classes + found.ravel()
        return np.bincount(pairs, minlength=classes**2).reshape(classes, classes)

    def total(records):
        counts = np.sum(records, axis=0)
        present = counts.sum(axis=1) > 0
        return np.mean(counts.diagonal()[present] / (counts.sum(0) + counts.sum(1) - counts.diagonal())[present])

    return Metric("mIoU", confusion, total)


def pck(name: str, radius: Callable[[np.ndarray], float]) -> Metric:
    """Return the share of keypoints that lie within a radius, which depends on the true keypoints."""
    return Metric(name, lambda found, true: np.mean(np.linalg.norm(found - true, axis=1) <= radius(true)), np.mean)


TOP1 = Metric("top-1", np.equal, np.mean)
MICRO_F1 = Metric("micro F1", _label_counts, _f1)
ENTITY_F1 = Metric("entity F1", _entity_counts, _f1)
SPAN_F1 = Metric("F1 of the answer's tokens", _span_f1, np.mean)
BOX_F1 = Metric("F1 of boxes at IoU 0.5", _box_counts, _f1)
MAP = Metric("mAP", _match_boxes, _mean_average_precision)
CHARACTERS = Metric("1 - CER", _edits, _character_accuracy, extras=_exact_lines)
NEXT_TOKEN = Metric("next-token top-1", _next_tokens_right, np.mean, extras=_language_extras)
SPEARMAN = Metric("Spearman", _pair, _spearman)
PAIR_SPEARMAN = Metric("Spearman of cosines", _pooled, _pair_spearman, group=2)
WORST_R2 = Metric("R2 of the worst column", _pair, _worst_r2)
SSIM = Metric("SSIM", _ssim, np.mean)
