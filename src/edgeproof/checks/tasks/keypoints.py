"""Pose models agree when the keypoints that the reference is confident of stay in place and stay confident."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from edgeproof.checks.tasks.base import (
    Evidence,
    ImageSize,
    Limit,
    Sample,
    Seen,
    Task,
    TaskMetric,
    are_channels_first,
    numbers,
    priced,
    sigmoid,
)
from edgeproof.checks.values import Array, Outputs
from edgeproof.errors import Refusal
from edgeproof.formats.description import Tensor
from edgeproof.schema.plan import Checking
from edgeproof.schema.record import Mark

# Reading keypoints from the usual layouts of a pose model's outputs.

# For each keypoint: x and y in the input's pixels, and where the model gives them, z and score.
KeypointSet = dict[str, Array]
Size = tuple[int, int]
USUAL_KEYPOINT_COUNTS = (17, 21, 26, 33, 133)
SIMCC_BINS_A_PIXEL = 2
USUAL_COLUMNS: dict[int, tuple[str, ...]] = {2: ("x", "y"), 3: ("x", "y", "score"), 4: ("x", "y", "z", "score")}
BLAZEPOSE = ("x", "y", "z", "score", "other")
# MediaPipe's models give all keypoints in one row, known by its length: a body's, a hand's and a face's.
FLAT_LAYOUTS = {195: BLAZEPOSE, 63: ("x", "y", "z"), 1404: ("x", "y", "z")}
DEEPEST_METRES = 5


@dataclass(frozen=True)
class KeypointReader:
    tensors: list[Tensor]
    reading: str
    # Takes a sample's outputs, and its input's width and height.
    read: Callable[[Outputs, Size], KeypointSet]
    # Whether the coordinates were picked from scores inside the model, and so jump.
    listed: bool
    certain: bool


def find_reader(evidence: Evidence) -> KeypointReader | None:
    return next(filter(None, (each(evidence) for each in (_bins, _table, _heatmaps))), None)


def _size(image: ImageSize | None) -> Size:
    return (image[1], image[0]) if image else (1, 1)


def _has_bins(evidence: Evidence, tensor: Tensor, axis: int) -> bool:
    """Return whether the output has SimCC's number of bins for the width (0) or height (1) of every sample."""
    pairs = evidence.with_images()
    return all(each[tensor.name].shape[-1:] == (SIMCC_BINS_A_PIXEL * _size(image)[axis],) for each, image in pairs)


def _bins(evidence: Evidence) -> KeypointReader | None:
    """Return a reader for SimCC, which has an output for each axis with a row of scores for each keypoint."""
    tensors = [t for t in evidence.tensors if len(evidence.shape(t)) == 3 and evidence.shape(t)[2] > 8]
    if len(tensors) not in (2, 3) or len({evidence.shape(t)[:2] for t in tensors}) > 1:
        return None
    if not evidence.checking.outputs:
        for axis in (0, 1):
            named = [t for t in tensors[axis:] if t.name.lower().endswith("_" + "xy"[axis])]
            fitting = named or [t for t in tensors[axis:] if _has_bins(evidence, t, axis)]
            tensors.insert(axis, tensors.pop(tensors.index(fitting[0] if fitting else tensors[axis])))

    def read(outputs: Outputs, size: Size) -> KeypointSet:
        rows = [numbers(outputs[t.name]).reshape(-1, outputs[t.name].shape[-1]) for t in tensors]
        spans = (*size, evidence.checking.depth_scale)
        keypoints = {
            axis: row.argmax(1) * span / row.shape[1] for axis, row, span in zip("xyz", rows, spans, strict=False)
        }
        return keypoints | {"score": np.minimum(rows[0].max(1), rows[1].max(1))}

    certain = all(_has_bins(evidence, tensors[axis], axis) for axis in (0, 1))
    reading = "SimCC, " + ", ".join(f"{axis} from {t.name}" for axis, t in zip("xyz", tensors, strict=False))
    return KeypointReader(tensors, reading, read, False, certain)


def _table(evidence: Evidence) -> KeypointReader | None:
    """Return a reader for a row of coordinates per keypoint: in an output of a known length, or in the first."""
    known = [t for t in evidence.tensors if math.prod(evidence.shape(t)) in FLAT_LAYOUTS and not evidence.varying(t)]
    return next(filter(None, (_table_reader(evidence, tensor) for tensor in (*known, evidence.tensors[0]))), None)


def _columns(evidence: Evidence, shape: tuple[int, ...]) -> tuple[str, ...]:
    if evidence.checking.columns:
        return evidence.checking.columns
    if len(shape) == 4 and shape[:2] == (1, 1) and shape[3] == 3:  # MoveNet
        return "y", "x", "score"
    if shape and math.prod(shape) == shape[-1] and shape[-1] in FLAT_LAYOUTS:
        return FLAT_LAYOUTS[shape[-1]]
    return USUAL_COLUMNS.get(shape[-1], ()) if len(shape) > 1 else ()


def _table_reader(evidence: Evidence, tensor: Tensor) -> KeypointReader | None:
    shape = evidence.shape(tensor)
    columns = _columns(evidence, shape)
    varying = evidence.varying(tensor)
    if not columns or any(math.prod(each) % len(columns) for each in evidence.shapes(tensor)):
        return None
    if len(shape) - 1 in varying and not evidence.checking.columns:
        return None
    blazepose = columns == BLAZEPOSE and math.prod(shape) in FLAT_LAYOUTS
    usual_rows = len(shape) > 2 and shape[-2] in USUAL_KEYPOINT_COUNTS and len(shape) - 2 not in varying
    # Each column's extremes are all that is needed.
    pieces = evidence.pieces(tensor, len(columns))
    ends = np.concatenate([[rows.min(0, initial=0), rows.max(0, initial=0)] for rows in map(np.asfortranarray, pieces)])
    seen = dict(zip(columns, ends.T, strict=True))
    fractions = np.abs([seen["x"], seen["y"]]).max(initial=0) <= 2
    reading = f"{', '.join(columns)} for each keypoint"
    # The limit on the depth is in metres, and an input spans about as much as a body.
    in_pixels = "z" in seen and not fractions and np.abs(seen["z"]).max(initial=0) > DEEPEST_METRES
    relative_depth = bool(in_pixels and evidence.image and evidence.checking.depth_scale == 1)
    if relative_depth:
        reading += "; z as a share of the input's side"
    logits = "score" in seen and (blazepose or seen["score"].min(initial=0) < -1)

    def read(outputs: Outputs, size: Size) -> KeypointSet:
        width, height = size if fractions else (1, 1)
        depth = 1 / max(size) if relative_depth else evidence.checking.depth_scale
        scales = {"x": width, "y": height, "z": depth, "score": 1}
        rows = numbers(outputs[tensor.name]).reshape(-1, len(columns))
        keypoints = {name: rows[:, k] * scales[name] for k, name in enumerate(columns) if name in scales}
        return keypoints | {"score": sigmoid(keypoints["score"])} if logits else keypoints

    if blazepose:
        # Its coordinates come straight from a layer, and it has a heatmap for each of them too.
        count = math.prod(shape) // len(columns)
        maps = any(len(other := evidence.shape(t)) == 4 and count in other[1:] for t in evidence.tensors)
        return KeypointReader([tensor], reading, read, False, bool(evidence.image and maps))
    scored = len(columns) == 3 and "score" in seen and np.ptp(np.append(seen["score"], [0, 1])) <= 1.001
    certain = bool(evidence.image and scored and usual_rows and len(evidence.tensors) == 1)
    return KeypointReader([tensor], reading, read, True, certain)


def _heatmaps(evidence: Evidence) -> KeypointReader | None:
    """Return a reader for a heatmap per keypoint."""
    tensor = evidence.tensors[0]
    shape, named = evidence.shape(tensor), "heatmap" in tensor.name.lower()
    if len(shape) != 4 or (evidence.guessing and not named):
        return None
    shapes = [each[1:] for each in evidence.shapes(tensor)]
    if any(len(each) != 3 for each in shapes):
        return None
    keypoints_first = are_channels_first(shapes, [image for _, image in evidence.with_images()])
    logits = any((piece < -1).any() for piece in evidence.pieces(tensor))

    def read(outputs: Outputs, size: Size) -> KeypointSet:
        maps, (width, height) = numbers(outputs[tensor.name]), size
        maps = maps if keypoints_first else maps.transpose(0, 3, 1, 2)
        flat = maps.reshape(-1, maps.shape[2] * maps.shape[3])
        rows, columns = np.divmod(flat.argmax(1), maps.shape[3])
        scores = sigmoid(flat.max(1)) if logits else flat.max(1)
        return {"x": columns * width / maps.shape[3], "y": rows * height / maps.shape[2], "score": scores}

    return KeypointReader([tensor], "a heatmap for each keypoint", read, False, named)


# A keypoint is far off when it moves by more than this share of the input's longer side.
ASTRAY = 0.05
# These start with COCO's 17 keypoints.
COCO_COUNTS = (17, 26, 133)
# BlazePose has 33 keypoints, and 6 more to track by. These are its numbers for COCO's.
BLAZEPOSE_COUNTS = (33, 39)
BLAZEPOSE_BODY = (0, 2, 5, 7, 8, 11, 12, 13, 14, 15, 16, 23, 24, 25, 26, 27, 28)
MOST_DRAWN = 200
# A smaller move cannot be seen in an image.
VISIBLE_PX = 1
# COCO's keypoint similarity falls off over this share of an object's size, on average over its keypoints.
OKS_FALLOFF = 0.1
SMALLEST_OBJECT = 0.1


class Keypoints(Task):
    name = "keypoints"
    needs = "keypoints: as rows of coordinates (see --columns), as heatmaps, or as SimCC's rows of scores"
    counts = "joints"
    # The default for the median is a share of the input's longer side.
    limits: ClassVar = {
        "median_px": Limit(False, 0.015, 0.002, loosest=0.025, replaced_by="distance_px"),
        # A p95 of a few dozen keypoints is one keypoint's luck, so the default counts those that are far off.
        "astray": Limit(False, 0.05, 0.01, loosest=0.3, share=True, replaced_by="distance_px"),
        "distance_px": Limit(False),
        "depth": Limit(False, 0.05, 0.01, loosest=0.2),
        "lost": Limit(False, 0.1, 0.02, loosest=0.8, share=True),
    }
    thresholds: ClassVar = {"score": 0.3}
    cost = "oks"
    reader: KeypointReader

    @classmethod
    def fit(cls, evidence: Evidence) -> Self | None:
        reader = find_reader(evidence)
        if reader is None or (evidence.guessing and not reader.certain):
            return None
        count = len(reader.read(evidence.samples[0], _size(evidence.image))["x"])
        for group, keypoints in evidence.checking.joints.items():
            if max(keypoints) >= count:
                raise Refusal(
                    f"The group {group} has the keypoint {max(keypoints)}, but the model has {count} keypoints.",
                    f"Number them from 0 to {count - 1}.",
                )
        task = cls(evidence, reader.tensors, f"{count} keypoints; {reader.reading}")
        task.reader, task.jumps = reader, reader.listed
        return task

    def observe(self, reference: Outputs, output: Outputs, sample: Sample) -> Seen:
        size = _size(self.image_of(sample))
        expected, side = self.reader.read(reference, size), max(size)
        same_size = all(reference[name].size == output[name].size for name in self.outputs)
        found = self.reader.read(output, size) if same_size else {name: 0 * each for name, each in expected.items()}
        always = np.full(len(expected["x"]), np.inf)
        sure = expected.get("score", always) > self.settings["score"]
        seen = {
            "joint": np.arange(len(sure)),
            "sides": np.full(len(sure), side),
            "distance": np.hypot(expected["x"] - found["x"], expected["y"] - found["y"]),
            "lost": found.get("score", always) <= self.settings["score"],
        }
        if "z" in expected:
            seen["depth"] = np.abs(expected["z"] - found["z"])
        columns = {name: values[sure].astype(float).tolist() for name, values in seen.items()}
        width, height = (np.ptp(expected[axis][sure]) if sure.any() else 0 for axis in "xy")
        extent = max(np.sqrt(width * height), SMALLEST_OBJECT * side)
        loss = -np.expm1(-0.5 * (seen["distance"][sure] / (OKS_FALLOFF * extent)) ** 2).sum()
        return columns | {"side": [float(side)]} | priced(loss, worth=sure.sum(), risk=loss)

    def change(self, reference: Outputs, output: Outputs, sample: Sample) -> float:
        seen = self.observe(reference, output, sample)
        farthest, (side,) = max(seen["distance"], default=0), seen["side"]
        gross = sum(seen["lost"]) + sum(distance > ASTRAY * side for distance in seen["distance"])
        return gross + (farthest / side if farthest >= VISIBLE_PX else 0)

    def marks(self, outputs: Outputs, sample: Sample) -> list[Mark]:
        width, height = _size(self.image_of(sample))
        try:
            keypoints = self.reader.read(outputs, (width, height))
        except (ValueError, IndexError):
            return []
        count = len(keypoints["x"])
        sure = keypoints.get("score", np.full(count, np.inf)) > self.settings["score"]
        # A keypoint may lie outside the image, and its limb then still points the right way.
        places = np.round(
            np.clip([100 * keypoints["x"] / width, 100 * keypoints["y"] / height], -100, 200), 1
        ).T.tolist()
        body = list(range(count) if count in COCO_COUNTS else BLAZEPOSE_BODY if count in BLAZEPOSE_COUNTS else ())
        return [
            Mark("body", body.index(k), *places[k]) if k in body else Mark("joint", k, *places[k])
            for k in range(min(count, MOST_DRAWN))
            if sure[k]
        ]

    @staticmethod
    def metrics(seen: Seen, checking: Checking) -> list[TaskMetric]:
        names = ["joint", "distance", "lost", "depth"]
        columns = {name: np.array(seen[name]) for name in names if name in seen}
        # Stored runs have one side for all their samples.
        columns["side"] = np.array(seen["sides"] if "sides" in seen else seen["side"][:1] * len(seen["joint"]))
        found = []
        for group, keypoints in (checking.joints or {"": ()}).items():
            inside = np.isin(columns["joint"], keypoints) if group else slice(None)
            found += _group_metrics(group, {name: each[inside] for name, each in columns.items()})
        return found


def _group_metrics(group: str, columns: dict[str, Array]) -> list[TaskMetric]:
    count, lost = len(columns["joint"]), int(columns["lost"].sum())
    # The keypoints of one image go wrong together. Each sample's keypoints are listed in rising order.
    samples = 1 + int((np.diff(columns["joint"]) <= 0).sum())

    def figure(limit: str, value: float, text: str, unit: float = 1) -> TaskMetric:
        return TaskMetric(f"{group}.{limit}" if group else limit, value, count, text, limit, unit, samples)

    label = f"{group}: " if group else ""
    if not count:
        return [figure("lost", 0, f"{label}no sure keypoints")]
    median, tail = map(float, np.percentile(columns["distance"], [50, 95]))
    sides = columns["side"]
    astray = int((columns["distance"] > ASTRAY * sides).sum())
    # Each keypoint counts against its own image's side. This is the one side at which the median says the same.
    share = float(np.median(columns["distance"] / sides))
    side = median / share if share and np.ptp(sides) else float(np.median(sides))
    found = [
        figure("lost", lost / count, f"{label}{lost}/{count} keypoints lost"),
        figure("median_px", median, f"median {median:.2g} px", side),
        figure("distance_px", tail, f"p95 {tail:.3g} px"),
        figure("astray", astray / count, f"{astray} astray" if astray else ""),
    ]
    if "depth" in columns:
        depth = float(np.percentile(columns["depth"], 95))
        found.append(figure("depth", depth, f"depth p95 {depth:.2g}"))
    return found
