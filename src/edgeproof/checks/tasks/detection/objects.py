"""A detector's objects, whatever layout they came in: their unit, overlap and NMS, and what the readers share."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from edgeproof.checks.tasks.base import Evidence, ImageSize
from edgeproof.checks.values import Array, Outputs
from edgeproof.formats.description import Tensor

# Corners (N x 4), scores (N) and classes (N).
Boxes = tuple[Array, Array, Array]

MOST_CANDIDATES, MOST_OBJECTS = 5000, 1000
# Shares of the input can lie a little outside it. No box in pixels ends this near the origin.
LARGEST_SHARE = 2
# A square that is turned by 45 degrees loses this much IoU with itself.
TURNED_SQUARE = 0.3


@dataclass(frozen=True)
class Objects:
    """Detections as arrays, with one entry for each object or, before NMS, for each anchor."""

    # x, y, x, y. For an oriented box, its corners before it is turned about its centre.
    corners: Array
    scores: Array
    classes: Array
    # Each class's score (N x classes), where a row is the same anchor or query in every file.
    class_scores: Array | None = None
    # N x keypoints x (x, y, visibility).
    keypoints: Array | None = None
    # Each object's map of logits or, with `prototypes`, its coefficients for those.
    masks: Array | None = None
    angles: Array | None = None
    prototypes: Array | None = None

    @classmethod
    def none(cls) -> Self:
        return cls(np.zeros((0, 4)), np.zeros(0), np.zeros(0))

    @classmethod
    def of_best_class(cls, corners: Array, class_scores: Array) -> Self:
        return cls(corners, class_scores.max(1), class_scores.argmax(1), class_scores)

    def take(self, rows: Array) -> Self:
        each = {name: value for name, value in vars(self).items() if value is not None and name != "prototypes"}
        return replace(self, **{name: value[rows] for name, value in each.items()})

    def upright(self) -> Array:
        """Return the corners of the upright box around each object."""
        if self.angles is None:
            return self.corners
        centres, sizes = centres_and_sizes(self.corners)
        cos, sin = np.abs(np.cos(self.angles))[:, None], np.abs(np.sin(self.angles))[:, None]
        return corners_of(centres, sizes * cos + sizes[:, ::-1] * sin)

    def in_pixels(self, size: Array, like: "Objects") -> Self:
        """Return the objects in pixels of an input of this width and height, taking their unit to be that of `like`."""
        corners, keypoints = self.corners, self.keypoints
        if are_shares(like.corners):
            corners = corners * np.tile(size, 2)
        if keypoints is not None and like.keypoints is not None and are_shares(like.keypoints[..., :2]):
            keypoints = keypoints * np.append(size, 1)
        return replace(self, corners=corners, keypoints=keypoints)


def are_shares(coordinates: Array) -> bool:
    """Return whether rows of coordinates are shares of the input rather than pixels. Rows of zeros are padding."""
    largest = np.abs(coordinates).max(tuple(range(1, coordinates.ndim)), initial=0)
    return not largest.any() or bool(np.median(largest[largest > 0]) <= LARGEST_SHARE)


def corners_of(centres: Array, sizes: Array) -> Array:
    return np.concatenate([centres - sizes / 2, centres + sizes / 2], axis=-1)


def centres_and_sizes(corners: Array) -> tuple[Array, Array]:
    return (corners[..., :2] + corners[..., 2:]) / 2, corners[..., 2:] - corners[..., :2]


def overlap(first: Objects, second: Objects, ours: Array, theirs: Array) -> Array:
    """Return the IoU of the rows `ours` of the first with the rows `theirs` of the second. The rows broadcast."""
    a, b = first.corners[ours], second.corners[theirs]
    if first.angles is not None and second.angles is not None:
        return _oriented_overlap(a, b, first.angles[ours], second.angles[theirs])
    shared = (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])).clip(min=0).prod(-1)
    areas = [(boxes[..., 2:] - boxes[..., :2]).clip(min=0).prod(-1) for boxes in (a, b)]
    # Equal boxes overlap wholly, even without an area.
    return np.where((a == b).all(-1), 1.0, shared / np.maximum(areas[0] + areas[1] - shared, 1e-30))


def _oriented_overlap(a: Array, b: Array, a_angles: Array, b_angles: Array) -> Array:
    """Return ProbIoU: one less the Hellinger distance of two Gaussians with the boxes' centres and covariances."""
    (a_centres, a_sizes), (b_centres, b_sizes) = centres_and_sizes(a), centres_and_sizes(b)
    (a_wide, a_high), (b_wide, b_high) = (np.moveaxis(s.clip(1e-6, 1e6) ** 2 / 12, -1, 0) for s in (a_sizes, b_sizes))
    # In the first box's frame, its own covariance is diagonal.
    dx, dy = np.moveaxis(b_centres - a_centres, -1, 0)
    x, y = dx * np.cos(a_angles) + dy * np.sin(a_angles), dy * np.cos(a_angles) - dx * np.sin(a_angles)
    cos, sin = np.cos(b_angles - a_angles), np.sin(b_angles - a_angles)
    xx, yy = (a_wide + b_wide * cos**2 + b_high * sin**2) / 2, (a_high + b_wide * sin**2 + b_high * cos**2) / 2
    xy = (b_wide - b_high) * cos * sin / 2
    determinant = np.maximum(xx * yy - xy**2, 1e-30)
    apart = (yy * x**2 + xx * y**2 - 2 * xy * x * y) / determinant / 8
    unlike = np.log(determinant / np.sqrt(a_wide * a_high * b_wide * b_high)) / 2
    hellinger = np.sqrt(1 - np.exp(-(apart + unlike).clip(min=0)))
    # A Gaussian does not show how a square is turned.
    return np.asarray(1 - np.maximum(hellinger, TURNED_SQUARE * np.abs(2 * sin * cos)))


def surviving_rows(objects: Objects, lowest: float, nms_iou: float | None) -> Array:
    """Return the rows with at least this score, best first, after NMS within each class unless `nms_iou` is None."""
    rows = np.flatnonzero((objects.scores >= lowest) & (objects.scores > 0))
    # Scores that differ only by fp32's rounding are tied, or two correct runtimes would keep different boxes.
    rows = rows[np.argsort(-objects.scores[rows].round(4), kind="stable")[:MOST_CANDIDATES]]
    if nms_iou is None:
        return rows[:MOST_OBJECTS]
    classes, alive, kept = objects.classes[rows], np.ones(len(rows), bool), list[int]()
    while alive.any() and len(kept) < MOST_OBJECTS:
        best = int(alive.argmax())
        kept.append(best)
        alive[best] = False
        rivals = np.flatnonzero(alive & (classes == classes[best]))
        if rivals.size:
            alive[rivals] = overlap(objects, objects, rows[[best]], rows[rivals]) <= nms_iou
    return rows[kept]


# What a reader of a detector's outputs provides, and the tests of their values that several readers share.

MANY_ANCHORS = 100
# Lists and queries are fewer than this. More rows are anchors, which still need NMS.
MOST_QUERIES = 1000
SAMPLES_USED, VALUES_USED = 8, 2**25
FOLLOWS = 0.7


@dataclass(frozen=True)
class Coordinates:
    """Columns of one output that hold positions or sizes in one unit."""

    output: str
    axis: int
    x: Sequence[int]
    y: Sequence[int]


@dataclass(frozen=True)
class Layout:
    """One way to read a detector's outputs as objects."""

    tensors: list[Tensor]
    reading: str
    # Takes a sample's outputs and its image's size.
    read: Callable[[Outputs, ImageSize | None], Objects]
    # Whether the outputs can only be a detector's, in this layout.
    certain: bool
    # Whether the rows are sorted by score, so that their values cannot be compared one by one.
    listed: bool = False
    needs_nms: bool = False
    coordinates: list[Coordinates] = field(default_factory=list)
    # Outputs that hold the same scores, each for one stride.
    split: list[list[Tensor]] = field(default_factory=list)
    # How many scores a row has. A list does not show that.
    classes: int | None = None

    def has_classes(self, count: int | None) -> bool:
        """Return whether a row has scores for this many classes, and perhaps for the background."""
        return count is not None and self.classes in (count, count + 1)


def input_size(image: ImageSize | None) -> Array | None:
    """Return the width and height of the image input."""
    return np.array(image[1::-1], float) if image else None


def some_rows(evidence: Evidence, rows: Callable[[Outputs], Array]) -> Array:
    """Return the rows of a few samples, which are enough to tell a layout by."""
    size = sum(math.prod(evidence.shape(tensor)) for tensor in evidence.tensors)
    count = min(SAMPLES_USED, max(1, VALUES_USED // max(size, 1)))
    tables = [rows(sample) for sample in evidence.samples[:count]]
    return np.concatenate(tables) if len(tables) > 1 else tables[0]


def is_whole(values: Array) -> bool:
    return bool((values == np.rint(values)).all())


def are_corners(table: Array) -> bool:
    """Return whether nearly all rows end to the right of and below where they start."""
    return len(table) > 0 and bool((table[:, 2:4] > table[:, :2]).all(1).mean() > 0.95)


def follows(first: Array, second: Array) -> bool:
    """Return whether two columns rise and fall together."""
    first, second = first - first.mean(), second - second.mean()
    return bool(first @ second > FOLLOWS * np.sqrt((first @ first) * (second @ second)))


def sweeps_the_image(centres: Array) -> bool:
    """Return whether one sample's centres run down the image row by row, as those of the finest stride do.

    Offsets from an anchor, and distances to a box's sides, do not.
    """
    start = centres[: len(centres) // 5, 1]
    return len(centres) >= MANY_ANCHORS and follows(np.arange(len(start), dtype=float), start)
