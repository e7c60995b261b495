"""Score detectors and segmentations against their labels."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from edgeproof.checks.tasks.base import UNKNOWN, Sample
from edgeproof.checks.tasks.detection import Detection
from edgeproof.checks.tasks.segmentation import Segmentation
from edgeproof.checks.values import Array, Outputs, Padding
from edgeproof.errors import Refusal, listing
from edgeproof.execute.context import Context
from edgeproof.execute.scoring.base import (
    Classes,
    Metrics,
    Scorer,
    Views,
    adopt_names,
    choose_classes,
    require_single_image,
)
from edgeproof.inputs.labels.images import IGNORED, Objects, are_binary, read_mask, read_objects
from edgeproof.notes import Note
from edgeproof.schema.record import Scored

# COCO's average precision. pycocotools matches the boxes once, and the matches are summed up for any set of images.

# Corners (N x 4), scores (N) and classes (N).
Boxes = tuple[Array, Array, Array]
# For each image and class, as COCO has it.
MOST_BOXES = 100
RECALLS = np.linspace(0, 1, 101)
ANY_AREA = [0, 1e10]


@dataclass(frozen=True)
class Matches:
    """One class's boxes by falling score, with a row for each IoU threshold from 0.5 to 0.95."""

    right: Array
    wrong: Array
    # The image of each box, and of each object that is to be found.
    box_images: Array
    object_images: Array

    def average_precisions(self, kept: Array) -> Array | None:
        """Return the AP at each threshold, on the images that `kept` marks, or None if they have no such object."""
        if not (objects := np.count_nonzero(kept[self.object_images])):
            return None
        right, wrong = (np.cumsum(each[:, kept[self.box_images]], axis=1) for each in (self.right, self.wrong))
        precision = np.pad(right / np.maximum(right + wrong, 1), ((0, 0), (0, 1)))
        best = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
        return np.array([best[k, np.searchsorted(found / objects, RECALLS)].mean() for k, found in enumerate(right)])


def match(objects: Mapping[int, Objects], boxes: Mapping[int, Boxes], classes: Mapping[int, int]) -> list[Matches]:
    """Match each image's boxes with its objects, for each category in `classes`, which gives its class."""
    from pycocotools.cocoeval import COCOeval

    # COCOeval.evaluate() prints, and would visit every category in every image.
    coco, found = COCOeval(iouType="bbox"), defaultdict(list)
    for image, truth in objects.items():
        corners, scores, numbers = boxes[image]
        present = {*numbers.tolist(), *(classes.get(each) for each in truth.categories.tolist())}
        for category in (category for category, number in classes.items() if number in present):
            key, ours, theirs = (image, category), truth.categories == category, numbers == classes[category]
            coco._gts = {key: _entries(truth.corners[ours], iscrowd=truth.crowds[ours], ignore=truth.crowds[ours])}
            coco._dts = {key: _entries(corners[theirs], score=scores[theirs])}
            coco.ious = {key: coco.computeIoU(*key)}
            if result := coco.evaluateImg(*key, ANY_AREA, MOST_BOXES):
                found[category].append(_compact(result["dtMatches"], result["dtIgnore"], result, image))
    return [_ranked(parts) for parts in found.values()]


def _entries(corners: Array, **columns: Array) -> list[dict[str, object]]:
    return [
        {"id": k + 1, "bbox": [x, y, right - x, bottom - y], "area": 1} | {name: v[k] for name, v in columns.items()}
        for k, (x, y, right, bottom) in enumerate(corners.tolist())
    ]


def _compact(matched: Array, ignored: Array, result: Mapping[str, Array], image: int) -> tuple[Array, ...]:
    scores, objects = np.array(result["dtScores"], float), np.count_nonzero(result["gtIgnore"] == 0)
    right, wrong = (matched > 0) & ~ignored, (matched == 0) & ~ignored
    return scores, right, wrong, np.full(len(scores), image), np.full(objects, image)


def _ranked(parts: list[tuple[Array, ...]]) -> Matches:
    scores, right, wrong, box_images, object_images = (np.concatenate(each, -1) for each in zip(*parts, strict=True))
    order = np.argsort(-scores, kind="stable")
    return Matches(right[:, order], wrong[:, order], box_images[order], object_images)


# COCO's mAP of a detector, in the part of each image that the model saw.

LOWEST_SCORE = 0.001
# An object with less than this share of its box in the model's view need not be found.
VISIBLE = 0.5
SAME_OBJECT_IOU = 0.5
NO_BOXES: Boxes = (np.zeros((0, 4)), np.zeros(0), np.zeros(0))


class DetectionScorer(Scorer[Objects, Boxes]):
    """Score a detector. mAP is not a sum over images, so each row's best boxes are kept: a few kB per image."""

    metric = "map"
    nothing = "no object in the part of the images that the model gets"

    def __init__(self, context: Context, task: Detection, first: list[Outputs]) -> None:
        super().__init__(context)
        self._task, labels = task, self.labels
        adopt_names(context, task.layout.classes, detects=True)
        if not labels.form:
            return
        require_single_image(self.group)
        try:
            for outputs in first if self.group.feed.image(0) is None else ():
                task.decode(outputs, LOWEST_SCORE, UNKNOWN)
        except ValueError as error:
            raise Refusal(
                f"mAP needs boxes that have a place in the image: {str(error).rstrip('.')}.",
                "Export the model with its decoding of boxes, or leave out --labels.",
            ) from None
        annotations, self._views = read_objects(labels), Views(self.group)
        self._categories = annotations.categories
        self.take(annotations.images)
        self.truth = {sample: self._in_view(sample, objects) for sample, objects in self.truth.items()}
        self._boxes: dict[int | None, dict[int, Boxes]] = defaultdict(dict)
        self._classes: Classes = {}
        self._matched: tuple[int | None, list[Matches]] | None = None
        if empty := labels.in_use(labels.files).count(None):
            labels.notes.append(Note("labels", f"{empty} images have no text file, and so count as having no objects."))

    def _clipped(self, sample: int, corners: Array) -> Array:
        left, top, width, height = self._views[sample]
        least, most = np.clip([[left, top], [left + width, top + height]], 0, 1)
        return np.asarray(corners.clip(np.tile(least, 2), np.tile(most, 2)))

    def _in_view(self, sample: int, objects: Objects) -> Objects:
        corners = self._clipped(sample, objects.corners)
        seen, whole = _areas(corners), _areas(objects.corners.clip(0, 1))
        crowds = objects.crowds | (seen < VISIBLE * whole)
        return Objects(corners[seen > 0], objects.categories[seen > 0], crowds[seen > 0])

    def answer_to(self, sample: Sample, outputs: Outputs, padding: Padding) -> Boxes:
        try:
            corners, scores, classes = self._task.decode(outputs, LOWEST_SCORE, sample)
        except (ValueError, IndexError):  # Outputs of another shape hold no boxes.
            return NO_BOXES
        best = np.argsort(-scores, kind="stable")[:MOST_BOXES]
        return corners[best], scores[best], classes[best]

    def add(self, row: int | None, sample: int, answer: Boxes, padding: Padding) -> None:
        corners, scores, classes = answer
        left, top, width, height = self._views[sample]
        in_image = corners * (width, height, width, height) + (left, top, left, top)
        self._boxes[row][sample] = self._clipped(sample, in_image), scores, classes

    def scored(self, rows: list[int | None]) -> list[Scored]:
        used = {each for objects in self.truth.values() for each in objects.categories.tolist()}
        how, self._classes = choose_classes(used, self._categories, self.labels.names, self._votes(rows[0]))
        message = f"The labels' categories were matched to the model's classes {how}."
        if lacking := [self._categories.get(each) or str(each) for each in sorted(used - self._classes.keys())]:
            message += f" It has no class for {listing(lacking)}, which mAP leaves out."
        if used:
            self.labels.notes.append(Note("labels", message))
        return super().scored(rows)

    def _votes(self, row: int | None) -> Counter[tuple[int, int]]:
        """Count, for each category, the class of the surest box on each of its objects."""
        from pycocotools.mask import iou

        votes: Counter[tuple[int, int]] = Counter()
        for sample, objects in self.truth.items():
            corners, _, classes = self._boxes[row][sample]
            if len(corners) and len(objects.corners):
                hits = iou(_sized(corners), _sized(objects.corners), [0] * len(objects.corners)) >= SAME_OBJECT_IOU
                pairs = zip(objects.categories.tolist(), hits.T, strict=True)
                votes.update((category, int(classes[hit.argmax()])) for category, hit in pairs if hit.any())
        return votes

    def measured(self, row: int | None, without: int | None) -> Metrics | None:
        if self._matched is None or self._matched[0] != row:
            self._matched = row, match(self.truth, self._boxes[row], self._classes)
        kept = np.zeros(self.group.feed.count, bool)
        kept[[sample for sample, group in self.groups.items() if group != without]] = True
        found = [each for matches in self._matched[1] if (each := matches.average_precisions(kept)) is not None]
        return {"map": float(np.mean(found)), "map50": float(np.mean(found, axis=0)[0])} if found else None

    def step(self) -> float:
        counted = (np.isin(each.categories, list(self._classes)) & ~each.crowds for each in self.truth.values())
        return 1 / sum(int(each.sum()) for each in counted)


def _areas(corners: Array) -> Array:
    return np.asarray((corners[:, 2:] - corners[:, :2]).clip(0).prod(1))


def _sized(corners: Array) -> Array:
    return np.concatenate([corners[:, :2], corners[:, 2:] - corners[:, :2]], axis=1, dtype=float)


# Mean IoU of a segmentation, at the masks' own resolution.

# For a model that gives each pixel's class, and so does not show how many it has.
MOST_CLASSES = 4096


class SegmentationScorer(Scorer[str | Array, Array]):
    metric = "miou"
    nothing = "no pixel that counts"

    def __init__(self, context: Context, task: Segmentation, first: list[Outputs]) -> None:
        super().__init__(context)
        self._task, labels = task, self.labels
        if not labels.form:
            return
        require_single_image(self.group)
        self._views = Views(self.group)
        masks: list[str | Array | None] = [*labels.files, *(labels.grid.rows if labels.grid else ())]
        if not masks:
            raise Refusal(f"{labels.source} holds text, and the task is segmentation.", "Give a folder of masks.")
        self.take(masks)
        self._binary = are_binary(mask for mask in masks if mask is not None)
        self._classes = task.classes or MOST_CLASSES
        highest = max(task.decode(each).max() for each in first) if self._classes == MOST_CLASSES else self._classes - 1
        if self._binary and highest > 1:
            raise Refusal(
                f"The masks in {labels.source} are black and white, but the model has more than two classes.",
                "Save them with the class's number as each pixel's value.",
            )

    def answer(self, outputs: Outputs, padding: Padding) -> Array:
        classes = self._task.decode(outputs)
        return classes if classes.ndim == 2 and classes.size else np.full((1, 1), -1)

    def tally(self, sample: int, answer: Array, padding: Padding) -> Array:
        """Return, for each class, how many pixels are rightly found, how many it has, and how many are found."""
        mask = read_mask(self.truth[sample])
        left, top, width, height = self._views[sample]
        rows, answer_rows = _seen(len(mask), top, height, len(answer))
        columns, answer_columns = _seen(mask.shape[1], left, width, answer.shape[1])
        true, found = mask[np.ix_(rows, columns)], answer[np.ix_(answer_rows, answer_columns)]
        if self._binary:
            true = true // IGNORED
        counted = (true != IGNORED) & (true >= 0)
        true, found = true[counted], found[counted]
        if true.max(initial=0) >= self._classes:
            name = mask_file if isinstance(mask_file := self.truth[sample], str) else self.labels.source
            raise Refusal(
                f"{name} has the value {true.max()}, but the model has {self._classes} classes.",
                f"Save masks with the values 0 to {self._classes - 1}, and {IGNORED} for pixels that do not count.",
            )
        chosen = (true[true == found], true, found[(found >= 0) & (found < self._classes)])
        return np.stack([np.bincount(each, minlength=self._classes) for each in chosen])

    def metrics(self, total: Array) -> Metrics | None:
        """Return the mean IoU over the classes that the masks have, so that every row is averaged over the same."""
        right, true, found = total[:, total[1] > 0]
        return {"miou": np.mean(right / (true + found - right))} if true.size else None


def _seen(pixels: int, start: float, length: float, cells: int) -> tuple[Array, Array]:
    """Along one axis, return the mask's pixels that the model saw, and the cell of its map that each lies in."""
    shares = ((np.arange(pixels) + 0.5) / pixels - start) / length
    inside = np.flatnonzero((shares >= 0) & (shares < 1))
    return inside, (shares[inside] * cells).astype(int)
