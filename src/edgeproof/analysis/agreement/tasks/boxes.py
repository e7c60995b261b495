"""Reads boxes, scores and classes from the usual layouts of a detector's outputs."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from edgeproof.analysis.agreement.difference import Array, Outputs
from edgeproof.analysis.agreement.tasks.base import Evidence, numbers, sigmoid
from edgeproof.models.description import Tensor

# Corners (N x 4), scores (N) and classes (N).
Boxes = tuple[Array, Array, Array]
# SSD's usual variances, for the centre and for the size.
CENTRE_VARIANCE, SIZE_VARIANCE = 0.1, 0.2
MANY_ANCHORS = 100
NAMED_AS_BOXES = re.compile("box|loc|reg", re.I)
NAMED_AS_SCORES = re.compile("cls|class|score|conf|logit", re.I)
NAMED_AS_PRESENCE = re.compile("obj|centerness|ctr", re.I)


@dataclass(frozen=True)
class BoxReader:
    tensors: list[Tensor]
    reading: str
    read: Callable[[Outputs], Boxes]
    # A final list, after suppression, as opposed to one entry an anchor.
    listed: bool
    # Whether the layout can only be a detector's.
    certain: bool
    # How corners lie in the picture; nowhere, where the anchors are not in the file.
    axes: Literal["xy", "yx", ""] = "xy"
    # Outputs that hold the same scores, each for one stride.
    split: tuple[list[Tensor], ...] = ()


def find_reader(evidence: Evidence) -> BoxReader | None:
    return next(filter(None, (each(evidence) for each in (_separate_lists, _table, _anchors, _grid))), None)


def _whole(values: Array) -> bool:
    return bool((values == np.rint(values)).all())


def _unit(values: Array) -> bool:
    return bool(((values >= 0) & (values <= 1.001)).all())


def _separate_lists(evidence: Evidence) -> BoxReader | None:
    """Boxes, classes, scores and perhaps a count, in any order; or boxes with a score as their fifth column."""
    for boxes in (tensor for tensor in evidence.tensors if evidence.shape(tensor)[-1:] in ((4,), (5,))):
        *rows, width = evidence.shape(boxes)
        lists = [t for t in evidence.tensors if t is not boxes and rows and evidence.shape(t) == tuple(rows)]
        classes = [t for t in lists if _whole(evidence.values(t)) and "score" not in t.name.lower()][:1]
        scores = [t for t in lists if t not in classes and _unit(evidence.values(t))][:1]
        if lists and (scores or width == 5):
            used = [boxes, *classes, *scores]
            counts = [t for t in evidence.tensors if t not in used and evidence.shape(t) in ((), (1,), (1, 1))][:1]
            read = _list_reader(boxes, classes, scores, counts)
            tensorflow = "Detection_PostProcess" in (boxes.made_by or "") or "detection_boxes" in boxes.name
            return BoxReader(used + counts, "a list of boxes", read, True, bool(classes), "yx" if tensorflow else "xy")
    return None


def _list_reader(
    boxes: Tensor, classes: list[Tensor], scores: list[Tensor], counts: list[Tensor]
) -> Callable[[Outputs], Boxes]:
    def read(outputs: Outputs) -> Boxes:
        table = numbers(outputs[boxes.name])
        table = table.reshape(-1, table.shape[-1])
        score = numbers(outputs[scores[0].name]).ravel() if scores else table[:, 4]
        kind = numbers(outputs[classes[0].name]).ravel() if classes else np.zeros(len(table))
        count = max(0, int(numbers(outputs[counts[0].name]).sum())) if counts else len(table)
        count = min(count, len(table), len(score), len(kind))
        return table[:count, :4], score[:count], kind[:count]

    return read


def _table(evidence: Evidence) -> BoxReader | None:
    """One row a box: DetectionOutput's seven columns, or corners, score and class."""
    for tensor in evidence.tensors:
        width = evidence.shape(tensor)[-1] if len(evidence.shape(tensor)) > 1 else 0
        if width not in (6, 7):
            continue
        table = evidence.values(tensor).reshape(-1, width)
        for corners, score, kind in {6: [(0, 4, 5)], 7: [(3, 2, 1), (1, 6, 5)]}[width]:
            if _unit(table[:, score]) and _whole(table[:, kind]):
                boxes = table[table[:, score] > 0, corners : corners + 4]
                plausible = evidence.picture and len(boxes) and (boxes[:, 2:] >= boxes[:, :2]).all()
                certain = tensor.made_by == "DetectionOutput" or bool(plausible)
                return BoxReader(
                    [tensor], "a list of boxes", _table_reader(tensor, corners, score, kind), True, certain
                )
    return None


def _table_reader(tensor: Tensor, corners: int, score: int, kind: int) -> Callable[[Outputs], Boxes]:
    def read(outputs: Outputs) -> Boxes:
        table = numbers(outputs[tensor.name]).reshape(-1, outputs[tensor.name].shape[-1])
        if table.shape[1] == 7:  # A picture number of -1 ends the list.
            table = table[np.cumsum(table[:, 0] < 0) == 0]
        return table[:, corners : corners + 4], table[:, score], table[:, kind]

    return read


@dataclass(frozen=True)
class _Level:
    """The anchors of one stride."""

    boxes: Tensor
    scores: Tensor
    # Whether there is an object at all, where that is an output of its own.
    presence: Tensor | None


def _levels(evidence: Evidence) -> list[_Level]:
    shaped = [tensor for tensor in evidence.tensors if len(evidence.shape(tensor)) in (2, 3)]
    levels: dict[tuple[int, ...], _Level] = {}
    for boxes in sorted(shaped, key=lambda tensor: not NAMED_AS_BOXES.search(tensor.name)):
        *rows, width = evidence.shape(boxes)
        others = [t for t in shaped if t is not boxes and evidence.shape(t)[:-1] == tuple(rows)]
        if width == 4 and others and (len(rows) == 2 or rows[0] > 1):
            # Unnamed, scores are told from a face's landmarks by their range.
            scores = min(others, key=lambda t: (not NAMED_AS_SCORES.search(t.name), not _unit(evidence.values(t))))
            lone = (t for t in others if t is not scores and evidence.shape(t)[-1] == 1)
            presence = next((t for t in lone if NAMED_AS_PRESENCE.search(t.name)), None)
            levels.setdefault(tuple(rows), _Level(boxes, scores, presence))
    classes = [evidence.shape(level.scores)[-1] for level in levels.values()]
    return [level for level, count in zip(levels.values(), classes, strict=True) if count == classes[0]]


def _stacked(outputs: Outputs, tensors: list[Tensor], width: int) -> Array:
    return np.concatenate([numbers(outputs[tensor.name]).reshape(-1, width) for tensor in tensors])


def _anchors(evidence: Evidence) -> BoxReader | None:
    """Scores for every class and a box, for each anchor or query: in two outputs, or in some for each stride."""
    levels = _levels(evidence)
    if not levels:
        return None
    boxes, scores = [level.boxes for level in levels], [level.scores for level in levels]
    presences = [level.presence for level in levels if level.presence] * all(level.presence for level in levels)
    classes = evidence.shape(scores[0])[-1]
    table = np.concatenate([_stacked(sample, boxes, 4) for sample in evidence.samples])
    chances = np.concatenate([_stacked(sample, scores, classes) for sample in evidence.samples])
    logits = not _unit(chances)
    # Where scores sum to 1, one class is the background: the one that most anchors choose.
    softmax = classes > 1 and (chances.max() > 0 if logits else np.allclose(chances.sum(1), 1, atol=0.05))
    background = np.bincount(chances.argmax(1)).argmax() if softmax else None
    if logits and softmax and (chances.max(1) > 0).mean() < 0.9:
        background = None
    form = "corners" if (table[:, 2:] >= table[:, :2]).all() else "centres" if table.min() >= 0 else "offsets"
    # A stride's own output is relative to its cells, whatever its values look like.
    form = "offsets" if len(levels) > 1 else form

    def read(outputs: Outputs) -> Boxes:
        values = _stacked(outputs, scores, classes)
        if logits and background is not None:
            values = np.exp(values - values.max(1, keepdims=True))
            values /= values.sum(1, keepdims=True)
        elif logits:
            values = sigmoid(values)
        if background is not None:
            values[:, background] = 0
        if presences:
            present = _stacked(outputs, presences, 1)
            values = values * (sigmoid(present) if logits else present.clip(0, 1))
            values = np.sqrt(values) if classes == 1 else values  # As YuNet does.
        return _corners(_stacked(outputs, boxes, 4), form), values.max(1), values.argmax(1)

    named = all(NAMED_AS_BOXES.search(each.boxes.name) and NAMED_AS_SCORES.search(each.scores.name) for each in levels)
    many = len(table) >= MANY_ANCHORS * len(evidence.samples)
    certain = bool(evidence.picture and many and (named or (softmax and not logits)))
    reading = f"scores and box {form} for each anchor" + f" of {len(levels)} strides" * (len(levels) > 1)
    axes: Literal["xy", ""] = "" if form == "offsets" else "xy"
    return BoxReader([*boxes, *scores, *presences], reading, read, False, certain, axes, (scores, presences))


def _grid(evidence: Evidence) -> BoxReader | None:
    """YOLO's one output: a centre and a size, then scores. Anchors come last in v8; v5 has an object score."""
    tensor = evidence.tensors[0]
    shape = evidence.shape(tensor)
    if len(shape) != 3 or min(shape[1:]) < 5:
        return None
    anchors_last = shape[2] > shape[1]

    def rows(outputs: Outputs) -> Array:
        values = numbers(outputs[tensor.name])
        return (values.swapaxes(1, 2) if anchors_last else values).reshape(-1, min(shape[1:]))

    def read(outputs: Outputs) -> Boxes:
        table = rows(outputs)
        values = table[:, 4:] if anchors_last or table.shape[1] == 5 else table[:, 4:5] * table[:, 5:]
        return _corners(table[:, :4], "centres"), values.max(1), values.argmax(1)

    first = rows(evidence.samples[0])
    in_pixels = len(first) >= MANY_ANCHORS and first[:, :4].max(0).min() > 2
    certain = evidence.picture and len(evidence.tensors) == 1 and in_pixels
    return BoxReader([tensor], "a YOLO grid", read, False, bool(certain)) if _unit(first[:, 4:]) else None


def _corners(table: Array, form: str) -> Array:
    if form == "corners":
        return table
    centres, sizes = table[:, :2], table[:, 2:]
    if form == "offsets":
        # The anchors are not in the file, but two boxes on one anchor overlap the same wherever it lies.
        centres = centres * CENTRE_VARIANCE + 1000.0 * np.arange(len(table))[:, None]
        sizes = np.exp((sizes * SIZE_VARIANCE).clip(max=5))
    return np.concatenate([centres - sizes / 2, centres + sizes / 2], axis=1)
