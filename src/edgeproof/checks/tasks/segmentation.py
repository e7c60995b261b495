"""Segmentations agree when each class covers the same pixels."""

import math
import re
from collections import defaultdict
from typing import ClassVar, Self

import numpy as np

from edgeproof.checks.pieces import PIECE_VALUES, best_of_rows, cuts, every_row, row_pieces, shape_only
from edgeproof.checks.tasks.base import (
    LEAST_CONFIDENCE,
    Evidence,
    Limit,
    Sample,
    Scale,
    Seen,
    Task,
    TaskMetric,
    are_channels_first,
    are_sure_logits,
    is_sigmoid,
    is_unit,
    log_odds,
    numbers,
    price_choice,
    price_threshold,
    sums_to_one,
)
from edgeproof.checks.values import Array, Outputs
from edgeproof.schema.plan import Checking
from edgeproof.schema.record import Mark

# The borders between a mask's classes, as few enough lines to be drawn in a report.

MOST_CELLS = 96
MOST_EDGES = 400


def outline(classes: Array) -> list[Mark]:
    """Return the borders between a mask's classes as marks. A mask that is too ragged is drawn more coarsely."""
    cells = MOST_CELLS
    while True:
        rows, columns = (((np.arange(min(n, cells)) + 0.5) * n / min(n, cells)).astype(int) for n in classes.shape)
        grid = classes[np.ix_(rows, columns)]
        edges = [Mark("edge", 0, along, across, length, 0) for across, along, length in _borders(grid)]
        edges += [Mark("edge", 0, across, along, 0, length) for across, along, length in _borders(grid.T)]
        if len(edges) <= MOST_EDGES:
            return edges
        cells = cells * 2 // 3


def _borders(grid: Array) -> list[list[float]]:
    """Return, in percent, the height, start and length of each straight border between two rows."""
    steps = np.diff((grid[1:] != grid[:-1]).astype(int), axis=1, prepend=0, append=0)
    (rows, starts), (_, ends) = np.nonzero(steps == 1), np.nonzero(steps == -1)
    shares = np.stack([(rows + 1) / len(grid), starts / grid.shape[1], (ends - starts) / grid.shape[1]], axis=1)
    return list(np.round(100 * shares, 1).tolist())


SMALLEST_SIDE = 16
# A class with less than this share of the foreground is mostly boundary, and its IoU is noise.
RARE = 0.03
# The scores are fitted on every 17th pixel or, where those have more values than this, an odd multiple of that.
PIXELS_SKIPPED, VALUES_FITTED = 17, 2**22
# A smaller share of changed pixels cannot be seen in an image.
VISIBLE = 0.001
# A sigmoid can also bound a depth map. A mask's scores mostly lie within this of 0 or 1.
DECIDED, MOSTLY = 0.1, 0.8
# How far a useful model's mask is from the truth, as 1 - IoU. An independent error adds to that in quadrature.
OWN_ERROR = 0.2
# Up to four maps may be an image or a flow field.
FEWEST_UNNAMED_CLASSES = 5
# The share of pixels with their neighbour's class, where classes form regions.
COHERENT = 0.85


class Segmentation(Task):
    name = "segmentation"
    needs = "an output with a class, or a score for each class, at every pixel"
    limits: ClassVar = {
        "iou": Limit(True, 0.9, 0.99, loosest=0.7),
        "pixels": Limit(True, 0.97, 0.998, loosest=0.93, replaced_by="iou", harmful=0.93),
    }
    cost = "miou"
    # How many axes the output has, and those of size 1 that are no part of the map.
    ndim: int
    dropped: tuple[int, ...]
    class_axis: int | None
    # None where each pixel holds its class.
    classes: int | None
    threshold: float | None
    scale: Scale
    may_be_multilabel = False

    @classmethod
    def fit(cls, evidence: Evidence) -> Self | None:
        tensor = evidence.tensors[0]
        value = shape_only(np.squeeze(evidence.samples[0][tensor.name]))
        if value.ndim not in (2, 3) or value.dtype.kind not in "biuf":
            return None
        picked = bool(re.match(r"arg_?max", tensor.made_by or "", re.I))
        if evidence.guessing and not _may_be_mask(evidence):
            return None
        labels = picked or (
            value.ndim == 2 and all((piece == np.rint(piece)).all() for piece in evidence.pieces(tensor))
        )
        task = cls(evidence, [tensor], "a class for each pixel" if labels else "scores for each pixel")
        task.jumps, task.class_axis, task.threshold, task.classes = labels, None, None, None
        task.ndim = len(evidence.shape(tensor))
        task.dropped = tuple(axis for axis, size in enumerate(evidence.shape(tensor)) if size == 1)
        rows = None
        if not labels and value.ndim == 2:
            task.threshold = 0.5 if all(map(is_unit, evidence.pieces(tensor))) else 0.0
            task.classes = 2
        elif not labels:
            shapes = [task._map(each).shape for each in evidence.samples]
            if any(len(shape) != 3 for shape in shapes):
                return None
            task.class_axis = 0 if are_channels_first(shapes, [image for _, image in evidence.with_images()]) else 2
            task.classes = value.shape[task.class_axis]
            if any(shape[task.class_axis] != task.classes for shape in shapes):
                return None  # A mask for each object, of which the samples hold different numbers.
            skipped = PIXELS_SKIPPED * (math.ceil(sum(map(math.prod, shapes)) / PIXELS_SKIPPED / VALUES_FITTED) | 1)
            maps = map(task._map, evidence.samples)
            rows = np.concatenate([every_row(scores, task.class_axis, skipped) for scores in maps])
        if evidence.guessing and not (picked or _is_named_mask(evidence) or task._has_regions(evidence, rows)):
            return None
        if rows is not None:
            task.scale = Scale.fit(rows, is_unit(rows))
            # Logits that are meant for a sigmoid mostly say "not here".
            task.may_be_multilabel = bool(np.mean(rows < 0) > 0.5)
        return task

    def _has_regions(self, evidence: Evidence, rows: Array | None) -> bool:
        """Return whether the output holds logits that divide the image into regions, each sure of one class."""
        if rows is None or is_sigmoid(evidence.tensors[0]) or rows.shape[1] < FEWEST_UNNAMED_CLASSES:
            return False
        # A backbone's features after a ReLU can peak too, but are never clearly negative.
        if not ((rows < -1).any() and are_sure_logits(rows, LEAST_CONFIDENCE)):
            return False
        steps = (np.diff(self.decode(each)) for each in evidence.samples)
        return bool(np.mean([np.mean(each == 0) for each in steps if each.size]) >= COHERENT)

    def _map(self, outputs: Outputs) -> Array:
        """Return the output without its batch axis. A small image's map can be one cell high or wide."""
        value = outputs[self.outputs[0]]
        usual = value.ndim == self.ndim and all(value.shape[axis] == 1 for axis in self.dropped)
        return value.squeeze(self.dropped if usual else None)

    def _prices(self, expected: Array, found: Array, pixels: Array) -> Array:
        """Return what each of these changed pixels loses, by the reference's confidence."""
        if expected.shape != found.shape or expected.ndim != (2 if self.class_axis is None else 3):
            return np.ones(len(pixels))
        if self.class_axis is not None:
            expected, found = (np.moveaxis(each, self.class_axis, -1) for each in (expected, found))
        expected, found = (numbers(each[np.unravel_index(pixels, each.shape[:2])]) for each in (expected, found))
        if self.class_axis is not None:
            return price_choice(self.scale.logits(expected), self.scale.logits(found)).loss
        return price_threshold(*(log_odds(each) if self.threshold else each for each in (expected, found))).loss

    def decode(self, outputs: Outputs) -> Array:
        """Return each pixel's class, at the size of the model's map."""
        return self._classes(self._map(outputs))

    def _classes(self, value: Array) -> Array:
        if self.class_axis is not None and value.ndim == 3:
            return best_of_rows(value, self.class_axis)
        if self.threshold is not None:
            return np.asarray(value > self.threshold).view(np.int8)
        if value.dtype.kind in "iu" and np.can_cast(value.dtype, np.int64):
            return value
        classes = np.empty(value.shape, np.int8 if value.dtype == bool else np.int64)
        for cut in cuts(value.shape):
            classes[cut] = numbers(value[cut])
        return classes

    def observe(self, reference: Outputs, output: Outputs, sample: Sample) -> Seen:
        before, after = self._map(reference), self._map(output)
        expected, found = self._classes(before).ravel(), self._classes(after).ravel()
        found = found if found.shape == expected.shape else np.full(expected.shape, -1, np.int8)
        # By class: the pixels that both give it, those that either does, and what the changed ones lose.
        sums: dict[int, Array] = defaultdict(lambda: np.zeros(3))
        step = max(1, PIECE_VALUES * expected.size // max(before.size, 1))
        for start in range(0, len(expected), step):
            ours, theirs = expected[start : start + step], found[start : start + step]
            changed = np.flatnonzero(ours != theirs)
            classes, numbered = np.unique(np.concatenate([ours, theirs[changed]], dtype=np.int64), return_inverse=True)
            union, apart = np.bincount(numbered), np.append(numbered[changed], numbered[len(ours) :])
            priced = len(changed) and not self.jumps
            prices = np.tile(self._prices(before, after, start + changed), 2) if priced else np.zeros(len(apart))
            shared, lost = union - np.bincount(apart, None, len(classes)), np.bincount(apart, prices, len(classes))
            for kind, row in zip(classes.tolist(), np.stack([shared, union, lost], axis=1), strict=True):
                sums[kind] += row
        seen: Seen = {"class": [float(kind) for kind in sorted(sums)]}
        for column, name in enumerate(("shared", "union") if self.jumps else ("shared", "union", "lost")):
            seen[name] = [float(sums[kind][column]) for kind in sorted(sums)]
        return seen | {"pixels": [len(expected)], "classes": [len(sums)]}

    @staticmethod
    def losses(seen: Seen) -> Seen:
        """Return the columns of `priced`. Each class counts the same, however few pixels it has."""
        _, numbered = np.unique(seen["class"], return_inverse=True)
        own_union, count = np.array(seen["union"]), len(seen["classes"])
        union, changed = np.bincount(numbered, own_union), own_union - seen["shared"]
        if "lost" in seen:
            lost = np.array(seen["lost"])
        else:  # A map of classes does not tell how sure it is.
            apart = np.bincount(numbered, changed) / union
            lost = changed * (apart / (np.hypot(OWN_ERROR, apart) + OWN_ERROR))[numbered]
        common = (union >= RARE * (union.sum() - union.max())) & (len(union) > 1)
        weights = (count * common / max(common.sum(), 1) / union)[numbered]
        sample = np.repeat(np.arange(count), np.array(seen["classes"], int))
        loss, worth = (np.bincount(sample, weights * each, count).tolist() for each in (lost, own_union))
        return {"loss": loss, "smooth": loss, "worth": worth, "risk": loss}

    def change(self, reference: Outputs, output: Outputs, sample: Sample) -> float:
        expected, found = self.decode(reference), self.decode(output)
        share = float((expected != found).mean()) if expected.shape == found.shape and found.size else 1
        return share if share >= VISIBLE else 0

    def marks(self, outputs: Outputs, sample: Sample) -> list[Mark]:
        classes = self.decode(outputs)
        return outline(classes) if classes.ndim == 2 and classes.size else []

    @staticmethod
    def metrics(seen: Seen, checking: Checking) -> list[TaskMetric]:
        _, numbered = np.unique(seen["class"], return_inverse=True)
        shared, union = (np.bincount(numbered, seen[name]) for name in ("shared", "union"))
        count, pixels = len(seen["pixels"]), sum(seen["pixels"])
        common = union >= RARE * (union.sum() - union.max())
        iou, same = float((shared / union)[common].mean()), float(shared.sum() / pixels)
        # Where both see nothing but one class, nothing has been put to the test.
        observed = count if len(union) > 1 else 0
        return [
            TaskMetric("iou", iou, observed, f"mean IoU {iou:.3f} over {common.sum()} classes"),
            TaskMetric("pixels", same, observed, f"{same:.1%} of the pixels"),
        ]


def _may_be_mask(evidence: Evidence) -> bool:
    value = np.squeeze(evidence.samples[0][evidence.tensors[0].name])
    return bool(evidence.image) and len(evidence.tensors) == 1 and sorted(value.shape)[-2] >= SMALLEST_SIDE


def _is_named_mask(evidence: Evidence) -> bool:
    """Return whether the output's name or its last operator tells of a mask."""
    tensor = evidence.tensors[0]
    value = np.squeeze(evidence.samples[0][tensor.name])
    # A row of classes for each position, as a recognizer's.
    if value.ndim == 2 and all(sums_to_one(numbers(rows)) for rows in row_pieces(value)):
        return False
    if is_sigmoid(tensor):  # Several maps would each be a mask of their own, with no best class among them.
        counts = ((np.count_nonzero(np.abs(each - 0.5) > 0.5 - DECIDED), each.size) for each in evidence.pieces(tensor))
        return value.ndim == 2 and bool(np.divide(*np.array(list(counts)).sum(0)) >= MOSTLY)
    return bool(re.search(r"seg|mask", tensor.name, re.I)) or "softmax" in (tensor.made_by or "").lower()
