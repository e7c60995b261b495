"""Detectors agree when, after NMS, each finds the other's confident objects, with the same class and place."""

from dataclasses import dataclass
from statistics import fmean
from typing import ClassVar, Self

import numpy as np

from edgeproof.checks.tasks.base import (
    UNKNOWN,
    Evidence,
    Limit,
    Sample,
    Seen,
    Task,
    TaskMetric,
    log_odds,
    numbers,
    price_threshold,
    priced,
)
from edgeproof.checks.tasks.detection.anchors import per_anchor
from edgeproof.checks.tasks.detection.objects import (
    MOST_QUERIES,
    Boxes,
    Layout,
    Objects,
    are_shares,
    centres_and_sizes,
    input_size,
    overlap,
    surviving_rows,
)
from edgeproof.checks.tasks.detection.tables import one_table, separate_lists, yolo_table
from edgeproof.checks.values import Array, Outputs, Tolerance, measure
from edgeproof.schema.plan import Checking
from edgeproof.schema.record import Mark

# Matching the objects of two files on one image, and estimating the mAP that their differences cost.

# Anchors whose scores are this near are equally good answers, so it is no error that NMS keeps the other one.
NEAR_TIE = 0.1
# A shift adds in quadrature to a detector's own error, so mAP falls with the square of 1 - IoU.
# Against true mAP on two face detectors, the factor was about 3 for one and 4 or more for the other.
OVERLAP_PRICE = 3.5
# OKS is already quadratic in the distance.
KEYPOINT_PRICE = 1.3
# The mean of COCO's constants for a keypoint's tolerance, as a share of the object's size.
KEYPOINT_TOLERANCE = 0.13
VISIBLE, CLEAR_CHANGE = 0.5, 0.25


@dataclass(frozen=True)
class Rules:
    """The thresholds by which objects are kept and matched."""

    score: float
    score_margin: float
    match_iou: float
    # None where the layout needs no NMS.
    nms_iou: float | None


class Matching:
    """The objects of both sides after NMS, paired up. Both are in pixels of an input of this width and height."""

    def __init__(self, before: Objects, after: Objects, size: Array, rules: Rules) -> None:
        self.before, self.after, self.size, self.rules = before, after, size, rules
        lowest = min(rules.score / 2, rules.score - rules.score_margin)
        self.ours, self.theirs = (surviving_rows(each, lowest, rules.nms_iou) for each in (before, after))
        ours, theirs = self.ours[:, None], self.theirs[None]
        self._free = overlap(before, after, ours, theirs) * (before.classes[ours] == after.classes[theirs])
        had, has = before.scores[ours] >= rules.score, after.scores[theirs] >= rules.score
        slight = np.abs(before.scores[ours] - after.scores[theirs]) <= rules.score_margin
        # First as a user's script would, among the objects above the threshold.
        self.kept = self._pair_up(had & has)
        self.slipped_out = self._pair_up(had & ~has & slight)
        self.slipped_in = self._pair_up(~had & has & slight)
        self.others = self._pair_up(np.ones_like(slight))
        self.objects = int(had.sum())
        self.missed = self.objects - len(self.kept) - len(self.slipped_out)
        self.extra = int(has.sum()) - len(self.kept) - len(self.slipped_in)

    def _pair_up(self, allowed: Array) -> Array:
        """Return pairs of rows from the objects that have no partner yet, the best overlap first."""
        places = np.argwhere(allowed & (self._free >= max(self.rules.match_iou, 1e-9)))
        pairs = []
        for ours, theirs in places[np.argsort(-self._free[places[:, 0], places[:, 1]], kind="stable")]:
            if self._free[ours, theirs]:
                pairs.append((self.ours[ours], self.theirs[theirs]))
                self._free[ours, :] = self._free[:, theirs] = 0
        return np.array(pairs, int).reshape(-1, 2)

    def observe(self) -> Seen:
        ours, theirs = np.concatenate([self.kept, self.slipped_out, self.slipped_in]).T
        twins = self._twins(ours, theirs)
        iou = overlap(self.before, self.after, twins, theirs)
        columns = {"iou": iou, "score_change": np.abs(self.before.scores[ours] - self.after.scores[theirs])}
        misplaced = OVERLAP_PRICE * (1 - iou) ** 2
        before, after = self.before.take(twins), self.after.take(theirs)
        # Boxes, keypoints and masks each have an mAP of their own. An object costs what the worst of them loses.
        if before.keypoints is not None:
            columns["keypoint_oks"] = _keypoint_similarity(before, after)
            misplaced = np.maximum(misplaced, KEYPOINT_PRICE * (1 - columns["keypoint_oks"]))
        if before.masks is not None:
            columns["mask_iou"] = _mask_overlap(before, after, self.size)
            misplaced = np.maximum(misplaced, OVERLAP_PRICE * (1 - columns["mask_iou"]) ** 2)
        counts = {
            "missed": self.missed,
            "extra": self.extra,
            "slipped_out": len(self.slipped_out),
            "slipped_in": len(self.slipped_in),
        }
        seen: Seen = {name: values.tolist() for name, values in columns.items()}
        seen |= {name: [float(count)] for name, count in counts.items()}
        return seen | self._cost(float(misplaced.clip(max=1).sum()))

    def _twins(self, ours: Array, theirs: Array) -> Array:
        """Return for each pair the baseline's row to measure from: the candidate's anchor, if that nearly won."""
        before = self.before
        if before.class_scores is None or not self._same_rows():
            return ours
        tied = before.class_scores[theirs, before.classes[ours]] >= before.scores[ours] - NEAR_TIE
        return np.where(tied & (overlap(before, before, ours, theirs) >= self.rules.match_iou), theirs, ours)

    def _same_rows(self) -> bool:
        ours, theirs = self.before.class_scores, self.after.class_scores
        return ours is not None and theirs is not None and ours.shape == theirs.shape

    def _scores_elsewhere(self, own: Objects, other: Objects, rows: Array) -> Array:
        """Return the other side's score for objects without a partner: that of the same anchor and class, or 0."""
        if other.class_scores is None or not self._same_rows():
            return np.zeros(len(rows))
        in_place = overlap(own, other, rows, rows) >= self.rules.match_iou
        return np.asarray(other.class_scores[rows, own.classes[rows]] * in_place)

    def _cost(self, misplaced: float) -> Seen:
        before, after = self.before, self.after
        ours, theirs = np.concatenate([self.kept, self.slipped_out, self.slipped_in, self.others]).T
        gone, new = np.setdiff1d(self.ours, ours), np.setdiff1d(self.theirs, theirs)
        old_scores = [before.scores[ours], before.scores[gone], self._scores_elsewhere(after, before, new)]
        new_scores = [after.scores[theirs], self._scores_elsewhere(before, after, gone), after.scores[new]]
        old, now = np.concatenate(old_scores), np.concatenate(new_scores)
        threshold = log_odds(np.array(self.rules.score))
        prices = price_threshold(log_odds(old) - threshold, log_odds(now) - threshold)
        # A list leaves out what is under its own threshold, so how far such a score moved is unknown.
        known = (old > 0) & (now > 0)
        smooth = np.where(known, prices.smooth, prices.loss)
        risk = prices.risk[known].mean() if known.any() else 0
        # As in F1, each error counts against twice the number of objects.
        return priced(prices.loss.sum() / 2 + misplaced, smooth.sum() / 2 + misplaced, self.objects, risk / 2)


def _keypoint_similarity(before: Objects, after: Objects) -> Array:
    """Return each pair's OKS over the keypoints that either side sees. One that clearly comes or goes counts as 0."""
    if before.keypoints is None or after.keypoints is None or before.keypoints.shape != after.keypoints.shape:
        return np.zeros(len(before.scores))
    ours, theirs = before.keypoints, after.keypoints
    had, has = ours[..., 2] >= VISIBLE, theirs[..., 2] >= VISIBLE
    flipped = (had != has) & (np.abs(ours[..., 2] - theirs[..., 2]) > CLEAR_CHANGE)
    # MediaPipe's pose detector has a box around the face, and keypoints on the whole body.
    centres, sizes = centres_and_sizes(before.corners)
    spread = np.ptp(np.where(had[..., None], ours[..., :2], centres[:, None]), axis=1)
    areas = np.maximum(sizes, spread).prod(1, keepdims=True).clip(1e-12)
    similar = np.exp(-((ours - theirs)[..., :2] ** 2).sum(-1) / (2 * areas * KEYPOINT_TOLERANCE**2)) * ~flipped
    counted = had | flipped
    return np.asarray(1 - ((1 - similar) * counted).sum(1) / counted.sum(1).clip(1))


def _mask_overlap(before: Objects, after: Objects, size: Array) -> Array:
    """Return the IoU of each pair's masks. Two empty masks agree."""
    found = np.zeros(len(before.scores))
    for row in range(len(found)):
        ours, theirs = (_mask(each, row, before.corners[row], size) for each in (before, after))
        if ours.shape == theirs.shape:
            found[row] = 1 - (ours != theirs).sum() / max(1, (ours | theirs).sum())
    return found


def _mask(objects: Objects, row: int, box: Array, size: Array) -> Array:
    """Return an object's mask. One that is mixed from prototypes is cut to the box."""
    assert objects.masks is not None
    if objects.prototypes is None:
        return np.asarray(objects.masks[row] > 0)
    cells = (box.reshape(2, 2) / size).clip(0, 1) * objects.prototypes.shape[:0:-1]
    (left, top), (right, bottom) = np.floor(cells[0]).astype(int), np.ceil(cells[1]).astype(int)
    return np.tensordot(objects.masks[row], numbers(objects.prototypes[:, top:bottom, left:right]), 1) > 0


READERS = (separate_lists, one_table, per_anchor, yolo_table)
MOST_DRAWN = 20
MOVED_IOU = 0.8
# The metrics of what comes with a box: each one's column, and its name in a summary.
EXTRAS = {"keypoint_oks": "keypoint OKS", "mask_iou": "mask IoU"}


class Detection(Task):
    name = "detection"
    needs = "boxes with scores: as lists, as a table, as a YOLO grid, or for each anchor (most of them low)"
    counts = "objects"
    cost = "map"
    limits: ClassVar = {
        "matched": Limit(True, 0.9, 0.99, loosest=0.7, share=True),
        "box_iou": Limit(True, 0.9, 0.99, loosest=0.85),
        "score_change": Limit(False, 0.05, 0.005, loosest=0.1),
        "kept": Limit(True, share=True),
        "keypoint_oks": Limit(True, 0.95, 0.999, loosest=0.9),
        "mask_iou": Limit(True, 0.9, 0.99, loosest=0.85),
    }
    # An object whose score crosses the threshold by a change within the margin still counts as matched.
    thresholds: ClassVar = {"score": 0.4, "score_margin": 0.05, "match_iou": 0.5, "nms_iou": 0.45}
    layout: Layout
    rules: Rules

    @classmethod
    def fit(cls, evidence: Evidence) -> Self | None:
        layouts = [layout for reader in READERS for layout in reader(evidence) if not _misread(layout, evidence)]
        named = evidence.stated.classes
        layout = max(layouts, key=lambda each: (each.certain, each.has_classes(named)), default=None)
        if layout is None or (evidence.guessing and not layout.certain):
            return None
        task = cls(evidence, layout.tensors, layout.reading)
        task.layout, task.jumps = layout, layout.listed
        task.wholes = [[tensor.name for tensor in parts] for parts in layout.split if len(parts) > 1]
        settings = task.settings
        nms_iou = settings["nms_iou"] if layout.needs_nms else None
        task.rules = Rules(settings["score"], settings["score_margin"], settings["match_iou"], nms_iou)
        task.reading += f", counted from a score of {settings['score']:g}"
        if nms_iou is not None:
            task.reading += f" after NMS at IoU {nms_iou:g}"
        return task

    def decode(self, outputs: Outputs, lowest: float, sample: Sample = UNKNOWN) -> Boxes:
        """Return the objects with at least this score, after NMS. Corners are x, y, x, y, as shares of the input.

        An oriented box gives the upright box around it. Raises ValueError if the boxes have no place in the image.
        """
        image, size = self.image_of(sample), self.box_size(sample)
        objects = self.layout.read(outputs, image)
        if image is None and not are_shares(objects.corners):
            raise ValueError("The boxes are in pixels, and the model has no image input to give their scale.")
        objects = objects.in_pixels(size, objects)
        objects = objects.take(surviving_rows(objects, lowest, self.rules.nms_iou))
        start, extent = np.tile(sample.unpadded[:2], 2), np.tile(sample.unpadded[2:], 2)
        return start + objects.upright() / np.tile(size, 2) * extent, objects.scores, objects.classes

    def box_size(self, sample: Sample) -> Array:
        """Return the input's width and height in the pixels that the boxes have. Priors lie in the input's own."""
        if sample.box_size and self.layout.coordinates:
            return np.array(sample.box_size)
        size = input_size(self.image_of(sample))
        return np.ones(2) if size is None else size

    def observe(self, reference: Outputs, output: Outputs, sample: Sample) -> Seen:
        image, size = self.image_of(sample), self.box_size(sample)
        try:
            before = self.layout.read(reference, image)
        except (ValueError, IndexError):
            # Where the layout does not hold at this sample's size, only equal values show that nothing was lost.
            same = all(measure(reference[name], output[name], Tolerance())[3] for name in self.outputs)
            return self._match(Objects.none(), Objects.none(), size) | {"missed": [float(not same)]}
        try:
            return self._match(before, self.layout.read(output, image), size)
        except (ValueError, IndexError):  # Outputs of another shape hold no objects.
            return self._match(before, Objects.none(), size)

    def _match(self, before: Objects, after: Objects, size: Array) -> Seen:
        # Both sides are taken in the reference's unit, so that a wrong unit shows.
        ours, theirs = (each.in_pixels(size, like=before) for each in (before, after))
        return Matching(ours, theirs, size, self.rules).observe()

    def change(self, reference: Outputs, output: Outputs, sample: Sample) -> float:
        seen = self.observe(reference, output, sample)
        crossed = sum(seen[name][0] for name in ("missed", "extra", "slipped_out", "slipped_in"))
        return crossed + sum(1 - each for name in ("iou", *EXTRAS) for each in seen.get(name, ()) if each < MOVED_IOU)

    def marks(self, outputs: Outputs, sample: Sample) -> list[Mark]:
        try:
            corners, scores, classes = (each[:MOST_DRAWN] for each in self.decode(outputs, self.rules.score, sample))
        except (ValueError, IndexError):
            return []
        marks = []
        for percent, score, kind in zip((100 * corners).clip(0, 100), scores, classes, strict=True):
            x, y, wide, high = np.round([*percent[:2], *(percent[2:] - percent[:2]).clip(0)], 1).tolist()
            marks.append(Mark("box", int(kind), x, y, wide, high, round(float(score), 2)))
        return marks

    @staticmethod
    def metrics(seen: Seen, checking: Checking) -> list[TaskMetric]:
        pairs, missed, extra = len(seen["iou"]), int(sum(seen["missed"])), int(sum(seen["extra"]))
        count = pairs + missed + extra
        if "slipped_out" in seen:
            slipped_out, slipped_in = int(sum(seen["slipped_out"])), int(sum(seen["slipped_in"]))
            objects, lost = pairs - slipped_in + missed, missed + slipped_out
            text = f"{lost} of {objects} objects lost{_slipped(slipped_out, 'under')}"
            text += f", {extra + slipped_in} added{_slipped(slipped_in, 'over')}"
        else:  # Release 0.1.0 counted boxes before NMS.
            text = f"{pairs}/{count} boxes matched" + (f" ({missed} missed, {extra} extra)" if missed or extra else "")
        found = [TaskMetric("matched", pairs / max(count, 1), count, text)]
        if "slipped_out" in seen and objects:
            asked = "kept" in checking.limits
            found.append(
                TaskMetric("kept", 1 - lost / objects, objects, f"{1 - lost / objects:.1%} kept" if asked else "")
            )
        if pairs:
            iou, change = fmean(seen["iou"]), fmean(seen["score_change"])
            found.append(TaskMetric("box_iou", iou, pairs, f"IoU {iou:.3f}"))
            found.append(TaskMetric("score_change", change, pairs, f"score change {change:.3f}"))
        for name, words in EXTRAS.items():
            if values := seen.get(name):
                found.append(TaskMetric(name, fmean(values), len(values), f"{words} {fmean(values):.3f}"))
        return found


def _slipped(count: int, way: str) -> str:
    return f" ({count} only slipped {way} the threshold)" if count else ""


def _misread(layout: Layout, evidence: Evidence) -> bool:
    """Return whether most of many anchors are always confident.

    The scores that were read are then not the model's whole answer.
    """
    scores = (layout.read(sample, evidence.image).scores for sample in evidence.like_first())
    return all(len(each) > MOST_QUERIES and np.median(each) > Detection.thresholds["score"] for each in scores)
