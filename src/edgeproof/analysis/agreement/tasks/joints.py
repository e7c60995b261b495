"""Reads joints from the usual layouts of a pose model's outputs."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from edgeproof.analysis.agreement.difference import Array, Outputs
from edgeproof.analysis.agreement.tasks.base import Evidence, numbers, sigmoid
from edgeproof.models.description import Tensor

# For each joint: x and y in the input's pixels, and where the model gives them, z and score.
Joints = dict[str, Array]
USUAL_JOINT_COUNTS = (17, 21, 26, 33, 133)
SIMCC_BINS_A_PIXEL = 2


@dataclass(frozen=True)
class JointReader:
    tensors: list[Tensor]
    reading: str
    read: Callable[[Outputs], Joints]
    # Coordinates, as opposed to the scores that they are picked from.
    listed: bool
    certain: bool


def find_reader(evidence: Evidence) -> JointReader | None:
    return next(filter(None, (each(evidence) for each in (_bins, _table, _heatmaps))), None)


def _size(evidence: Evidence) -> tuple[int, int]:
    return (evidence.picture[1], evidence.picture[0]) if evidence.picture else (1, 1)


def _bins(evidence: Evidence) -> JointReader | None:
    """SimCC: for each axis an output with a row of scores a joint."""
    tensors = [t for t in evidence.tensors if len(evidence.shape(t)) == 3 and evidence.shape(t)[2] > 8]
    if len(tensors) not in (2, 3) or len({evidence.shape(t)[:2] for t in tensors}) > 1:
        return None
    size = _size(evidence)
    if not evidence.checking.outputs:
        for axis, pixels in enumerate(size):
            named = [t for t in tensors[axis:] if t.name.lower().endswith("_" + "xy"[axis])]
            fitting = named or [t for t in tensors[axis:] if evidence.shape(t)[2] == SIMCC_BINS_A_PIXEL * pixels]
            tensors.insert(axis, tensors.pop(tensors.index(fitting[0] if fitting else tensors[axis])))
    spans = (*size, evidence.checking.depth_scale)

    def read(outputs: Outputs) -> Joints:
        rows = [numbers(outputs[t.name]).reshape(-1, evidence.shape(t)[2]) for t in tensors]
        joints = {
            axis: row.argmax(1) * span / row.shape[1] for axis, row, span in zip("xyz", rows, spans, strict=False)
        }
        return joints | {"score": np.minimum(rows[0].max(1), rows[1].max(1))}

    certain = [evidence.shape(t)[2] for t in tensors[:2]] == [SIMCC_BINS_A_PIXEL * pixels for pixels in size]
    reading = "SimCC, " + ", ".join(f"{axis} from {t.name}" for axis, t in zip("xyz", tensors, strict=False))
    return JointReader(tensors, reading, read, False, certain)


def _table(evidence: Evidence) -> JointReader | None:
    """A row of coordinates a joint."""
    tensor, columns = evidence.tensors[0], evidence.checking.columns
    shape = evidence.shape(tensor)
    movenet = len(shape) == 4 and shape[:2] == (1, 1) and shape[3] == 3
    usual = {2: ("x", "y"), 3: ("y", "x", "score") if movenet else ("x", "y", "score"), 4: ("x", "y", "z", "score")}
    columns = columns or usual.get(shape[-1] if len(shape) > 1 else 0, ())
    if not columns or evidence.samples[0][tensor.name].size % len(columns):
        return None
    table = evidence.values(tensor).reshape(-1, len(columns))
    fractions = np.abs(table[:, [columns.index("x"), columns.index("y")]]).max(initial=0) <= 2
    width, height = _size(evidence) if fractions else (1, 1)
    scales = {"x": width, "y": height, "z": evidence.checking.depth_scale, "score": 1}

    def read(outputs: Outputs) -> Joints:
        rows = numbers(outputs[tensor.name]).reshape(-1, len(columns))
        return {name: rows[:, k] * scales[name] for k, name in enumerate(columns) if name in scales}

    scored = (
        len(columns) == 3
        and "score" in columns
        and np.ptp(np.append(table[:, columns.index("score")], [0, 1])) <= 1.001
    )
    usual_rows = len(shape) > 2 and shape[-2] in USUAL_JOINT_COUNTS
    certain = bool(evidence.picture and scored and usual_rows and len(evidence.tensors) == 1)
    return JointReader([tensor], f"{', '.join(columns)} for each joint", read, True, certain)


def _heatmaps(evidence: Evidence) -> JointReader | None:
    """A map of scores a joint."""
    tensor = evidence.tensors[0]
    shape = evidence.shape(tensor)
    if len(shape) != 4:
        return None
    width, height = _size(evidence)
    # The two axes with the picture's proportions are the map's.
    joints_first = abs(shape[2] * width - shape[3] * height) <= abs(shape[1] * width - shape[2] * height)
    values = evidence.values(tensor)
    logits = values.min() < -1

    def read(outputs: Outputs) -> Joints:
        maps = numbers(outputs[tensor.name])
        maps = maps if joints_first else maps.transpose(0, 3, 1, 2)
        flat = maps.reshape(-1, maps.shape[2] * maps.shape[3])
        rows, columns = np.divmod(flat.argmax(1), maps.shape[3])
        scores = sigmoid(flat.max(1)) if logits else flat.max(1)
        return {"x": columns * width / maps.shape[3], "y": rows * height / maps.shape[2], "score": scores}

    return JointReader([tensor], "a heatmap for each joint", read, False, "heatmap" in tensor.name.lower())
