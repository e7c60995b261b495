"""Read detectors that give scores and boxes in separate outputs, with a row for each anchor or query."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from edgeproof.checks.tasks.base import Evidence, ImageSize, is_unit, numbers, sigmoid, softmax
from edgeproof.checks.tasks.detection.objects import (
    MANY_ANCHORS,
    MOST_QUERIES,
    Coordinates,
    Layout,
    Objects,
    are_corners,
    corners_of,
    input_size,
    some_rows,
    sweeps_the_image,
)
from edgeproof.checks.tasks.detection.tables import as_keypoints, find_companions
from edgeproof.checks.values import Array, Outputs
from edgeproof.formats.description import Tensor

# The anchors of well-known detectors, which follow from the input's size, and how boxes are coded against them.

CENTRE_VARIANCE, SIZE_VARIANCE = 0.1, 0.2
LARGEST_EXPONENT = 10
# Anchors a cell, by stride: short-range face and palm; back-camera face; pose and the first palm; full-range face.
MEDIAPIPE = ({8: 2, 16: 6}, {16: 2, 32: 6}, {8: 2, 16: 2, 32: 6}, {4: 1})
# The sides of the square priors in pixels, by stride.
FACE_PRIORS: dict[str, dict[int, tuple[int, ...]]] = {
    "UltraFace": {8: (10, 16, 24), 16: (32, 48), 32: (64, 96), 64: (128, 192, 256)},
    "RetinaFace": {8: (16, 32), 16: (64, 128), 32: (256, 512)},
}


@dataclass(frozen=True)
class Priors:
    """For each anchor, in pixels: its centre, and what an offset of 1 from there amounts to."""

    name: str
    centres: Array
    steps: Array
    # Takes these priors and four columns, and returns corners.
    coding: Callable[["Priors", Array], Array]
    # Whether class 0 is the background.
    background: bool = False
    # Whether its logits go through a softmax rather than sigmoids.
    softmax: bool = False

    def corners(self, table: Array) -> Array:
        return self.coding(self, table)

    def points(self, columns: Array) -> Array:
        """Return pairs of offsets as positions."""
        pairs = columns.shape[1] // 2
        return np.asarray(np.tile(self.centres, pairs) + columns * np.tile(self.steps, pairs))


def _plain_sizes(priors: Priors, table: Array) -> Array:
    return corners_of(priors.points(table[:, :2]), table[:, 2:])


def _log_sizes(priors: Priors, table: Array) -> Array:
    return corners_of(priors.points(table[:, :2]), priors.steps * np.exp(table[:, 2:].clip(max=LARGEST_EXPONENT)))


def _sides(priors: Priors, table: Array) -> Array:
    return priors.points(table * [-1, -1, 1, 1])


def _ssd(priors: Priors, table: Array) -> Array:
    growth = np.exp((table[:, 2:] * SIZE_VARIANCE).clip(max=LARGEST_EXPONENT))
    return corners_of(priors.points(table[:, :2]), priors.steps / CENTRE_VARIANCE * growth)


def _ssd_y_first(priors: Priors, table: Array) -> Array:
    return _ssd(priors, table[:, [1, 0, 3, 2]])


def _grid(size: Array, stride: int, steps: Sequence[float] | Array, offset: float = 0.5, even: bool = False) -> Array:
    """Return x, y and two steps for each anchor of one stride. `steps` has an entry for each anchor of a cell.

    With `even`, the cells divide the input evenly, even where the stride does not.
    """
    counts = np.ceil(size / stride).astype(int)
    cells = np.indices((counts[1], counts[0])).reshape(2, -1)[::-1].T
    centres = np.repeat((cells + offset) * (size / counts if even else stride), len(steps), axis=0)
    return np.hstack([centres, np.tile(np.reshape(steps, (len(steps), -1)) * np.ones(2), (len(cells), 1))])


def _joined(grids: Sequence[Array]) -> tuple[Array, Array]:
    table = np.concatenate(grids)
    return table[:, :2], table[:, 2:]


def mediapipe_priors(size: Array) -> Iterator[Priors]:
    for cells in MEDIAPIPE:
        grids = [_grid(size, stride, [1] * count, even=True) for stride, count in cells.items()]
        yield Priors("MediaPipe", *_joined(grids), _plain_sizes)


def ssd_priors(size: Array) -> Iterator[Priors]:
    for name, sides in FACE_PRIORS.items():
        grids = [_grid(size, stride, np.array(each) * CENTRE_VARIANCE) for stride, each in sides.items()]
        yield Priors(name, *_joined(grids), _ssd, background=True, softmax=True)
    # TensorFlow's Object Detection API has six layers, whose scales run from 0.2 to 0.95.
    scales, grids = [*np.linspace(0.2, 0.95, 6), 1.0], []
    for layer in range(6):
        scale = scales[layer]
        shapes = [(scale, ratio) for ratio in (1, 2, 1 / 2, 3, 1 / 3)] + [(math.sqrt(scale * scales[layer + 1]), 1)]
        if layer == 0:
            shapes = [(0.1, 1), (scale, 2), (scale, 1 / 2)]
        sizes = np.array([(side * math.sqrt(ratio), side / math.sqrt(ratio)) for side, ratio in shapes]) * size.min()
        grids.append(_grid(size, 16 << layer, sizes * CENTRE_VARIANCE, even=True))
    yield Priors("TensorFlow SSD", *_joined(grids), _ssd_y_first, background=True)


def yunet_priors(size: Array) -> Iterator[Priors]:
    # Its first convolution rounds a size up, and its poolings round down. Some exports pad the image first.
    own = [np.ceil(size / 2) // (stride // 2) * stride for stride in (8, 16, 32)]
    for sizes in (own, [size] * 3, [np.ceil(size / 32) * 32] * 3):
        grids = [_grid(each, stride, [stride], 0) for each, stride in zip(sizes, (8, 16, 32), strict=True)]
        yield Priors("YuNet", *_joined(grids), _log_sizes)


def scrfd_priors(size: Array) -> Iterator[Priors]:
    yield Priors("SCRFD", *_joined([_grid(size, stride, [stride] * 2, 0) for stride in (8, 16, 32)]), _sides)


Family = Callable[[Array], Iterator[Priors]]


@lru_cache(maxsize=8)
def _priors_at(family: Family, image: ImageSize | None, count: int, name: str = "") -> Priors | None:
    """Return the family's priors, or those of this name, if they are this many on an image of this size."""
    size = input_size(image)
    candidates = () if size is None else family(size)
    return next((each for each in candidates if len(each.centres) == count and name in ("", each.name)), None)


NAMED_AS_BOXES = re.compile("box|loc|reg|dets", re.I)
NAMED_AS_SCORES = re.compile("cls|class|score|conf|logit|label", re.I)
NAMED_AS_OBJECTNESS = re.compile("obj|centerness|ctr", re.I)
# A box and 4, 6 or 7 keypoints: MediaPipe's pose, face and palm.
MEDIAPIPE_WIDTHS = (12, 16, 18)
FACE_LANDMARKS = 10


@dataclass(frozen=True)
class _Head:
    """The outputs of each kind, one for each stride and the finest first."""

    boxes: list[Tensor]
    scores: list[Tensor]
    objectness: list[Tensor]
    landmarks: list[Tensor]

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.boxes, *self.scores, *self.objectness, *self.landmarks]


def _find_head(evidence: Evidence) -> _Head | None:
    by_rows: dict[int, list[Tensor]] = {}
    for tensor in evidence.floats():
        shape = evidence.shape(tensor)
        has_columns = len(shape) - 1 not in evidence.varying(tensor)
        if len(shape) >= 2 and shape[-2] > 1 and np.prod(shape[:-2]) == 1 and has_columns:
            by_rows.setdefault(shape[-2], []).append(tensor)
    levels = [level for rows in sorted(by_rows, reverse=True) if (level := _find_level(evidence, by_rows[rows]))]
    # Every stride must have the same kinds of output.
    if len({tuple(evidence.shape(tensor)[-1] for tensor in level.tensors) for level in levels}) != 1:
        return None
    return _Head(**{kind: [tensor for level in levels for tensor in vars(level)[kind]] for kind in vars(levels[0])})


def _find_level(evidence: Evidence, tensors: list[Tensor]) -> _Head | None:
    def of_width(*widths: int) -> list[Tensor]:
        return [tensor for tensor in tensors if evidence.shape(tensor)[-1] in widths]

    candidates = of_width(4) or of_width(*MEDIAPIPE_WIDTHS)
    if len(tensors) < 2 or not candidates:
        return None
    boxes = min(candidates, key=lambda t: (not NAMED_AS_BOXES.search(t.name), bool(NAMED_AS_SCORES.search(t.name))))
    # Unnamed, scores are told from a face's landmarks by their width.
    scores = min(
        (tensor for tensor in tensors if tensor is not boxes),
        key=lambda t: (not NAMED_AS_SCORES.search(t.name), t in of_width(FACE_LANDMARKS)),
    )
    objectness = [t for t in of_width(1) if t is not scores and NAMED_AS_OBJECTNESS.search(t.name)]
    landmarks = [tensor for tensor in of_width(FACE_LANDMARKS) if tensor is not scores]
    return _Head([boxes], [scores], objectness[:1], landmarks[:1])


def is_raw_head(evidence: Evidence) -> bool:
    """Return whether the outputs have scores and a box for many anchors, whether or not they can be decoded."""
    head = _find_head(evidence)
    return bool(evidence.image and head and evidence.shape(head.boxes[0])[-2] >= MANY_ANCHORS)


def _stacked(outputs: Outputs, tensors: list[Tensor]) -> Array:
    values = [numbers(outputs[tensor.name]) for tensor in tensors]
    return np.concatenate([value.reshape(-1, value.shape[-1]) for value in values])


def per_anchor(evidence: Evidence) -> Iterator[Layout]:
    """Yield the layout of separate scores and boxes for each anchor, if the outputs have it."""
    head = _find_head(evidence)
    if head is None or any(
        sample[t.name].shape != evidence.shape(t) for sample in evidence.like_first() for t in head.tensors
    ):
        return
    table = some_rows(evidence, lambda outputs: _stacked(outputs, head.boxes))
    # A stride's own output is relative to its cells, whatever its values look like.
    if len(head.boxes) == 1 and table.shape[1] == 4 and (layout := _decoded(evidence, head, table)):
        yield layout
    elif family := _find_family(evidence, head):
        yield from _coded(evidence, head, family)


def _decoded(evidence: Evidence, head: _Head, table: Array) -> Layout | None:
    """Return the layout of boxes that already have their place in the image, as corners or as centres and sizes."""
    (boxes,), (scores,), count = head.boxes, head.scores, evidence.shape(head.boxes[0])[-2]
    detr = "pred_boxes" in boxes.name
    cornered = are_corners(table) and not detr
    queries = not cornered and is_unit(table) and (detr or count <= MOST_QUERIES)
    centred = table.min() >= 0 and (count < MANY_ANCHORS or sweeps_the_image(table[:count, :2]))
    if not (cornered or queries or centred):
        return None
    class_scores, companions = _scorer(evidence, head, None), find_companions(evidence, boxes)

    def read(outputs: Outputs, image: ImageSize | None) -> Objects:
        table = _stacked(outputs, head.boxes)
        corners = table if cornered else corners_of(table[:, :2], table[:, 2:])
        return companions.attach(Objects.of_best_class(corners, class_scores(outputs)), outputs)

    values = _stacked(evidence.samples[0], head.scores)
    named = NAMED_AS_BOXES.search(boxes.name) and NAMED_AS_SCORES.search(scores.name)
    one_class_each = values.shape[1] > 1 and is_unit(values) and np.allclose(values.sum(1), 1, atol=0.05)
    certain = evidence.image and (detr or count >= MANY_ANCHORS) and (named or one_class_each)
    form, row = "corners" if cornered else "centres", "query" if queries else "anchor"
    return Layout(
        [boxes, scores, *head.objectness, *companions.tensors],
        f"scores and box {form} for each {row}{companions.reading}",
        read,
        certain=bool(certain) and _mostly_background(evidence, class_scores),
        needs_nms=not queries,
        coordinates=[Coordinates(boxes.name, -1, [0, 2], [1, 3]), *companions.coordinates()],
        classes=values.shape[1],
    )


def _find_family(evidence: Evidence, head: _Head) -> Family | None:
    """Return the one family of detectors that has outputs of these widths."""
    width, classes, strides = evidence.shape(head.boxes[0])[-1], evidence.shape(head.scores[0])[-1], len(head.boxes)
    if width in MEDIAPIPE_WIDTHS:
        return mediapipe_priors if classes == 1 else None
    if head.objectness:
        return yunet_priors if strides == 3 and classes == 1 and head.landmarks else None
    if classes > 1:
        return ssd_priors
    return scrfd_priors if strides == 3 else None


def _coded(evidence: Evidence, head: _Head, family: Family) -> Iterator[Layout]:
    """Yield the layout of boxes and keypoints that are offsets from priors, if those fit every sample's size."""

    def count(outputs: Outputs) -> int:
        return sum(math.prod(outputs[tensor.name].shape[:-1]) for tensor in head.boxes)

    first = _priors_at(family, evidence.image, count(evidence.samples[0]))
    if not first or not all(_priors_at(family, size, count(each), first.name) for each, size in evidence.with_images()):
        return
    class_scores = _scorer(evidence, head, first)

    def read(outputs: Outputs, image: ImageSize | None) -> Objects:
        if (priors := _priors_at(family, image, count(outputs), first.name)) is None:
            raise ValueError(f"{first.name} has another number of anchors at this size.")
        table = _stacked(outputs, head.boxes)
        objects = Objects.of_best_class(priors.corners(table[:, :4]), class_scores(outputs))
        offsets = _stacked(outputs, head.landmarks) if head.landmarks else table[:, 4:]
        return replace(objects, keypoints=as_keypoints(priors.points(offsets), 2)) if offsets.size else objects

    keypoints = read(evidence.samples[0], evidence.image).keypoints
    extras = "" if keypoints is None else f" with {keypoints.shape[1]} keypoints"
    one_size = len(evidence.like_first()) == len(evidence.samples) and not evidence.other_shapes
    anchors = f"{len(first.centres):,} anchors" if one_size else "anchors for each image's size"
    yield Layout(
        head.tensors,
        f"boxes{extras} on {first.name}'s {anchors}",
        read,
        certain=_mostly_background(evidence, class_scores),
        needs_nms=True,
        split=[head.scores, head.objectness],
        classes=evidence.shape(head.scores[0])[-1],
    )


def _scorer(evidence: Evidence, head: _Head, priors: Priors | None) -> Callable[[Outputs], Array]:
    """Return a function that gives each row's probability of each class, with 0 for the background."""
    values = some_rows(evidence, lambda outputs: _stacked(outputs, head.scores))
    logits, classes = not is_unit(values), values.shape[1]
    # Where one class is likely on most rows, it is the background, and the classes compete in a softmax.
    usual = int(np.bincount(values.argmax(1)).argmax())
    likely = (values.argmax(1) == usual) & (values[:, usual] > (0 if logits else 0.5))
    background = usual if classes > 1 and likely.mean() > 0.5 else None
    # DETR adds "no object" to the classes that it names. Crowded images would not show that.
    if evidence.stated.task == "detection" and evidence.stated.classes == classes - 1 and background is None:
        background = classes - 1
    compete = background is not None
    if priors:
        background, compete = 0 if priors.background else None, priors.softmax

    def class_scores(outputs: Outputs) -> Array:
        scores = _stacked(outputs, head.scores)
        if logits:
            scores = softmax(scores) if compete else sigmoid(scores)
        if background is not None:
            scores[:, background] = 0
        if head.objectness:
            present = _stacked(outputs, head.objectness)
            scores = scores * (sigmoid(present) if logits else present.clip(0, 1))
            if priors:  # YuNet takes the geometric mean.
                scores = np.sqrt(scores.clip(0))
        return scores

    return class_scores


def _mostly_background(evidence: Evidence, class_scores: Callable[[Outputs], Array]) -> bool:
    return bool(np.median(some_rows(evidence, class_scores).max(1)) < 0.4)
