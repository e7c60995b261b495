"""Read detectors whose objects are rows of a table: a final list, or YOLO's output before NMS."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from edgeproof.checks.tasks.base import Evidence, ImageSize, is_sigmoid, is_unit, numbers, sums_to_one
from edgeproof.checks.tasks.detection.objects import (
    MANY_ANCHORS,
    MOST_QUERIES,
    Coordinates,
    Layout,
    Objects,
    are_corners,
    are_shares,
    centres_and_sizes,
    corners_of,
    follows,
    input_size,
    is_whole,
    some_rows,
    sweeps_the_image,
)
from edgeproof.checks.values import Array, Outputs
from edgeproof.formats.description import Tensor

# What comes with a box, in the same table or beside it: keypoints, a mask or an angle.

# Most keypoints lie within this many sizes of their box's centre.
REACH = 1.5
FEWEST_PROTOTYPES = 8


@dataclass(frozen=True)
class Extras:
    """The meaning of a table's last columns."""

    reading: str = ""
    width: int = 0
    # Takes the objects, those columns, and all outputs.
    attach: Callable[[Objects, Array, Outputs], Objects] = lambda objects, columns, outputs: objects
    tensors: list[Tensor] = field(default_factory=list)
    # The number of columns of one keypoint.
    stride: int = 0

    def coordinates(self, output: str, axis: int, start: int) -> list[Coordinates]:
        if not self.stride:
            return []
        end = start + self.width
        return [Coordinates(output, axis, range(start, end, self.stride), range(start + 1, end, self.stride))]


ANGLE = Extras(" with angles", 1, lambda objects, columns, outputs: replace(objects, angles=columns[:, 0]))


def are_angles(values: Array) -> bool:
    """Return whether the values can be angles in radians.

    Ultralytics' angles run from -45 to 135 degrees, and its later heads overshoot that a little.
    """
    return bool((np.abs(values) <= 2 * np.pi).all())


def as_keypoints(columns: Array, stride: int) -> Array:
    """Return N x keypoints x (x, y, visibility). Keypoints without a visibility are all visible."""
    points = columns.reshape(len(columns), columns.shape[1] // stride, stride)
    return points if stride == 3 else np.concatenate([points, np.ones_like(points[..., :1])], axis=-1)


def keypoint_columns(columns: Array, corners: Array, size: Array | None) -> Extras | None:
    """Read the columns as x, y and perhaps a visibility, if that puts every keypoint near its box."""
    for stride in (3, 2):
        if not len(columns) or not columns.shape[1] or columns.shape[1] % stride:
            continue
        points = as_keypoints(columns, stride)
        found = Objects(corners, corners[:, 0], corners[:, 0], keypoints=points)
        if size is not None:  # Some exports have boxes as shares and keypoints in pixels.
            found = found.in_pixels(size, found)
        assert found.keypoints is not None
        centres, sizes = centres_and_sizes(found.corners)
        distances = np.abs(found.keypoints[..., :2] - centres[:, None]).max(-1)
        near = (distances < REACH * sizes.max(1, keepdims=True)).mean(0) >= 0.5
        if near.all() and is_unit(points[..., 2]):
            return _keypoints(columns.shape[1], stride)
    return None


def _keypoints(width: int, stride: int) -> Extras:
    def attach(objects: Objects, columns: Array, outputs: Outputs) -> Objects:
        return replace(objects, keypoints=as_keypoints(columns, stride))

    return Extras(f" with {width // stride} keypoints", width, attach, stride=stride)


def mask_columns(evidence: Evidence, columns: Array) -> Extras | None:
    """Read the last columns as coefficients, if another output has as many prototypes in the input's proportions."""
    size = input_size(evidence.image)
    for tensor in evidence.tensors:
        shape = evidence.shape(tensor)
        if len(shape) != 4 or size is None:
            continue
        for axis, (count, height, width) in ((0, shape[1:]), (2, (shape[3], *shape[1:3]))):
            fits = FEWEST_PROTOTYPES <= count <= columns.shape[1] and width * size[1] == height * size[0]
            if fits and columns[:, -count:].min(initial=0) < 0:
                return _masks(tensor, axis, count)
    return None


def _masks(tensor: Tensor, axis: int, count: int) -> Extras:
    def attach(objects: Objects, columns: Array, outputs: Outputs) -> Objects:
        return replace(objects, masks=columns, prototypes=np.moveaxis(outputs[tensor.name][0], axis, 0))

    return Extras(" with masks", count, attach, [tensor])


@dataclass(frozen=True)
class Companions:
    """Outputs of their own that hold a mask or keypoints for each row of boxes, as Mask R-CNN's and DETR's do."""

    masks: Tensor | None
    keypoints: Tensor | None
    # The value above which a pixel belongs to its mask.
    level: float

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in (self.masks, self.keypoints) if tensor]

    @property
    def reading(self) -> str:
        kinds = [kind for kind, tensor in (("masks", self.masks), ("keypoints", self.keypoints)) if tensor]
        return f" with {' and '.join(kinds)}" if kinds else ""

    def coordinates(self) -> list[Coordinates]:
        return [Coordinates(self.keypoints.name, -1, [0], [1])] if self.keypoints else []

    def attach(self, objects: Objects, outputs: Outputs) -> Objects:
        count = len(objects.scores)
        if self.masks:
            maps = outputs[self.masks.name]
            objects = replace(objects, masks=maps.reshape(count, *maps.shape[-2:]).astype(np.float32) - self.level)
        if self.keypoints:
            points = numbers(outputs[self.keypoints.name])
            columns = points.reshape(count, points.shape[-2] * points.shape[-1])
            objects = replace(objects, keypoints=as_keypoints(columns, points.shape[-1]))
        return objects


def find_companions(evidence: Evidence, boxes: Tensor) -> Companions:
    masks, keypoints, lead = None, None, len(evidence.shape(boxes)) - 1
    for tensor in evidence.tensors:
        if any(each[tensor.name].shape[:lead] != each[boxes.name].shape[:lead] for each in evidence.samples):
            continue
        rest = evidence.shape(tensor)[lead:]
        if len(rest) == 2 and rest[1] in (2, 3) and is_unit(evidence.values(tensor).reshape(-1, rest[1])[:, 2:]):
            keypoints = tensor
        elif len(rest) >= 2 and min(rest[-2:]) > 4 and rest[:-2] in ((), (1,)):
            masks = tensor
    probabilities = masks is not None and all(is_unit(each[masks.name]) for each in evidence.samples)
    return Companions(masks, keypoints, 0.5 if probabilities else 0)


# A detector's final list of objects, as one table or as an output for each of its columns.

WIDEST_TABLE = 512
# The weakest rows of a list of fixed length say little about its layout.
TELLING_SCORE = 0.1


def separate_lists(evidence: Evidence) -> Iterator[Layout]:
    """Yield the layouts with an output for each column.

    These are boxes, classes, scores and perhaps a count, in any order; or boxes with a score as their fifth column.
    """
    for boxes in (tensor for tensor in evidence.tensors if evidence.shape(tensor)[-1:] in ((4,), (5,))):
        *rows, width = evidence.shape(boxes)
        if not rows or len(rows) in evidence.varying(boxes):
            continue
        shapes = [shape[:-1] for shape in evidence.shapes(boxes)]
        lists = [t for t in evidence.tensors if t is not boxes and evidence.shapes(t) == shapes]
        classes = [t for t in lists if is_whole(evidence.values(t)) and "score" not in t.name.lower()][:1]
        scores = [t for t in lists if t not in classes and is_unit(evidence.values(t))][:1]
        scored_boxes = width == 5 and all(is_unit(rows[:, 4]) for rows in evidence.pieces(boxes, 5))
        if lists and (scored_boxes or (scores and width == 4)):
            yield _separate(evidence, boxes, classes, [] if scored_boxes else scores)


def _separate(evidence: Evidence, boxes: Tensor, classes: list[Tensor], scores: list[Tensor]) -> Layout:
    companions = find_companions(evidence, boxes)
    used = [boxes, *classes, *scores, *companions.tensors]
    single = (t for t in evidence.tensors if t not in used and evidence.shape(t) in ((), (1,), (1, 1)))
    counts = [tensor for tensor in single if is_whole(evidence.values(tensor))][:1]
    tensorflow = "Detection_PostProcess" in (boxes.made_by or "") or "detection_boxes" in boxes.name
    order = [1, 0, 3, 2] if tensorflow else [0, 1, 2, 3]

    def read(outputs: Outputs, image: ImageSize | None) -> Objects:
        table = numbers(outputs[boxes.name]).reshape(-1, evidence.shape(boxes)[-1])
        score = numbers(outputs[scores[0].name]).ravel() if scores else table[:, 4]
        kind = numbers(outputs[classes[0].name]).ravel() if classes else np.zeros(len(table))
        count = max(0, int(numbers(outputs[counts[0].name]).sum())) if counts else len(table)
        rows = np.arange(min(count, len(table), len(score), len(kind)))
        return companions.attach(Objects(table[:, order], score, kind), outputs).take(rows)

    return Layout(
        used + counts,
        "a list of boxes" + companions.reading,
        read,
        certain=bool(classes),
        listed=True,
        # Some exports give every anchor's best class in this form.
        needs_nms=all(sample[boxes.name][..., 0].size > MOST_QUERIES for sample in evidence.like_first()),
        coordinates=[Coordinates(boxes.name, -1, order[::2], order[1::2]), *companions.coordinates()],
    )


@dataclass(frozen=True)
class _Columns:
    """Where a table's box starts, and where its score and class are."""

    box: int
    score: int
    kind: int
    # Whether the first column numbers the images of a batch.
    numbered: bool

    def fit(self, table: Array) -> bool:
        if self.numbered and (table.shape[1] != 7 or not is_whole(table[:, 0])):
            return False
        if self.kind == 0 and table.shape[1] != 6:
            return False
        return is_unit(table[:, self.score]) and is_whole(table[:, self.kind])


# OpenVINO's DetectionOutput, YOLOv7's list, Ultralytics' end-to-end table, which may have further columns, and
# PaddleDetection's.
TABLES = (_Columns(3, 2, 1, True), _Columns(1, 6, 5, True), _Columns(0, 4, 5, False), _Columns(2, 1, 0, False))


def one_table(evidence: Evidence) -> Iterator[Layout]:
    """Yield the layouts of a single table with a row for each object."""
    for tensor in evidence.tensors:
        shape = evidence.shape(tensor)
        if len(shape) < 2 or not 6 <= shape[-1] <= WIDEST_TABLE or np.prod(shape[:-2]) > 1:
            continue
        if any(sample[tensor.name].shape[-1:] != shape[-1:] for sample in evidence.samples):
            continue
        for columns in (each for each in TABLES if all(map(each.fit, evidence.pieces(tensor, shape[-1])))):
            table = evidence.values(tensor).reshape(-1, shape[-1])
            rows = table[table[:, columns.score] > min(TELLING_SCORE, table[:, columns.score].max(initial=0) / 2)]
            if extras := Extras() if columns.numbered else _list_extras(evidence, rows):
                yield _table(evidence, tensor, columns, extras, rows[:, columns.box : columns.box + 4])


def _list_extras(evidence: Evidence, rows: Array) -> Extras | None:
    """Return what follows the six usual columns, or None if that is unknown."""
    rest = rows[:, 6:]
    if not rest.shape[1]:
        return Extras()
    if rest.shape[1] == 1:
        return ANGLE if len(rest) and are_angles(rest) and not is_whole(rest) else None
    extras = mask_columns(evidence, rest) or keypoint_columns(rest, rows[:, :4], input_size(evidence.image))
    return extras if extras and extras.width == rest.shape[1] else None


def _table(evidence: Evidence, tensor: Tensor, columns: _Columns, extras: Extras, boxes: Array) -> Layout:
    width, start = evidence.shape(tensor)[-1], columns.box

    def read(outputs: Outputs, image: ImageSize | None) -> Objects:
        table = numbers(outputs[tensor.name]).reshape(-1, width)
        if columns.numbered:  # An image number of -1 ends the list.
            table = table[np.cumsum(table[:, 0] < 0) == 0]
        corners = table[:, start : start + 4]
        if extras is ANGLE:
            corners = corners_of(corners[:, :2], corners[:, 2:])
        return extras.attach(Objects(corners, table[:, columns.score], table[:, columns.kind]), table[:, 6:], outputs)

    sizes = boxes[:, 2:] if extras is ANGLE else boxes[:, 2:] - boxes[:, :2]
    # Quantized scores of six classes look like a box too: one row, or rows that sum to 1, with a last column of 0.
    several = any(sample[tensor.name].size > width for sample in evidence.samples)
    listed = several and not is_sigmoid(tensor) and not sums_to_one(evidence.values(tensor).reshape(-1, width))
    plausible = bool(evidence.image and listed and (sizes >= 0).all() and (sizes > 0).any())
    box = Coordinates(tensor.name, -1, [start, start + 2], [start + 1, start + 3])
    return Layout(
        [tensor, *extras.tensors],
        "a list of boxes" + extras.reading,
        read,
        certain=tensor.made_by == "DetectionOutput" or plausible,
        listed=True,
        needs_nms=all(sample[tensor.name].size > MOST_QUERIES * width for sample in evidence.like_first()),
        coordinates=[box, *extras.coordinates(tensor.name, -1, 6)],
    )


# YOLO's one table before NMS: for each anchor a box, scores, and perhaps keypoints, a mask or an angle.

# On most anchors, a score that says "an object is here" is lower than this.
BACKGROUND = 0.05
# A quantized size can round to just under 0. The logarithms of a raw head go well below.
SMALLEST_SIZE = -0.02


def yolo_table(evidence: Evidence) -> Iterator[Layout]:
    for tensor in evidence.floats():
        shape = evidence.shape(tensor)
        if len(shape) == 3 and shape[0] == 1 and min(shape[1:]) >= 5 and (layout := _layout(evidence, tensor)):
            yield layout


def _layout(evidence: Evidence, tensor: Tensor) -> Layout | None:
    shape = evidence.shape(tensor)
    if not (fixed := evidence.fixed_axes(tensor)):
        return None
    # The columns lie along the shorter axis that keeps its size. A small image can have fewer anchors than those.
    axis = min(reversed(fixed), key=lambda each: shape[each]) - len(shape)
    width, count = shape[axis], shape[-3 - axis]

    def rows(outputs: Outputs, columns: int | None = None) -> Array:
        return numbers(np.moveaxis(outputs[tensor.name], axis, -1)[..., :columns]).reshape(-1, columns or width)

    # The boxes alone rule out most other outputs, which can be large.
    table = some_rows(evidence, lambda outputs: rows(outputs, 4))
    cornered = count >= MANY_ANCHORS and are_corners(table)

    def corners(table: Array) -> Array:
        return table[:, :4] if cornered else corners_of(table[:, :2], table[:, 2:4])

    centres, sizes = centres_and_sizes(corners(table))
    sweeps = sweeps_the_image(centres[:count])
    if sizes.min() < SMALLEST_SIZE * max(1, sizes.max()) or (count > MOST_QUERIES and not sweeps):
        return None
    table = some_rows(evidence, rows)
    stated = _stated_extras(evidence, table)
    extras = stated or _yolo_extras(evidence, table, corners(table), sweeps, anchors_last=axis == -2)
    end = width - extras.width
    if end < 5 or not is_unit(table[:, 4:end]):
        return None
    objectness = end - 4 != evidence.stated.classes if stated else axis == -1 and _has_objectness(table[:, 4:end])

    def read(outputs: Outputs, image: ImageSize | None) -> Objects:
        table = rows(outputs)
        scores = table[:, 4:5] * table[:, 5:end] if objectness else table[:, 4:end]
        return extras.attach(Objects.of_best_class(corners(table), scores), table[:, end:], outputs)

    # Without an object score, a column that is high on most anchors is something else than a class.
    if count > MOST_QUERIES and not objectness and np.median(table[:, 4:end], axis=0).max() > 4 * BACKGROUND:
        return None
    shares = are_shares(table[:, :4])
    # Ultralytics' RT-DETR has YOLO's columns for each of its queries.
    queries = bool(stated) and axis == -1 and shares and count <= MOST_QUERIES and not (sweeps or objectness)
    alone_in_pixels = len(evidence.tensors) == 1 and count >= MANY_ANCHORS and not shares
    return Layout(
        [tensor, *extras.tensors],
        f"{'a row for each query' if queries else 'a YOLO grid'} in {'0..1' if shares else 'pixels'}{extras.reading}",
        read,
        certain=bool(evidence.image and (sweeps or alone_in_pixels)),
        needs_nms=not queries,
        coordinates=[Coordinates(tensor.name, axis, [0, 2], [1, 3]), *extras.coordinates(tensor.name, axis, end)],
        classes=end - 4 - objectness,
    )


def _stated_extras(evidence: Evidence, table: Array) -> Extras | None:
    """Return what the model's files say follows the scores, if that leaves a box, their classes and no more.

    YOLOv5 has one more score, for "an object is here".
    """
    stated = evidence.stated
    extras = {"nothing": Extras(), "angles": ANGLE}.get(stated.extras)
    if stated.extras == "masks":
        extras = mask_columns(evidence, table[:, 5:])
    elif stated.extras == "keypoints" and stated.keypoints:
        count, stride = stated.keypoints
        extras = _keypoints(count * stride, stride)
    return extras if extras and stated.classes and table.shape[1] - extras.width - stated.classes in (4, 5) else None


def _yolo_extras(evidence: Evidence, table: Array, corners: Array, sweeps: bool, anchors_last: bool) -> Extras:
    """Return what follows the scores. In 0..1, the range alone does not tell keypoints or an angle from a class."""
    if masks := mask_columns(evidence, table[:, 5:]):
        return masks
    if not sweeps:
        return Extras()
    centres, _ = centres_and_sizes(corners)
    for start in range(5, table.shape[1] - 1):
        if follows(table[:, start], centres[:, 0]) and follows(table[:, start + 1], centres[:, 1]):
            return keypoint_columns(table[:, start:], corners, input_size(evidence.image)) or Extras()
    last, typical = table[:, -1], np.median(table[:, 4:], axis=0)
    no_score = not is_unit(last) or typical[-1] > BACKGROUND > typical[:-1].max(initial=0)
    # With the anchors first, as in YOLOv5, a class can be high everywhere.
    return ANGLE if anchors_last and table.shape[1] > 5 and no_score and are_angles(last) else Extras()


def _has_objectness(scores: Array) -> bool:
    """Return whether the first score says that there is an object, and the others only which, as in YOLOv5.

    Those others then have a winner wherever the first is high, and mostly on the background too.
    """
    if scores.shape[1] < 2:
        return False
    surest = scores[scores[:, 0] >= max(scores[:, 0].max() / 2, 4 * BACKGROUND), 1:]
    return bool(np.median(scores[:, 1:].sum(1)) > 4 * BACKGROUND or (len(surest) and np.median(surest.max(1)) > 0.5))
