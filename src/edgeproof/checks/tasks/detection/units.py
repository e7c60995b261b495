"""The unit of a detector's boxes: the input's pixels, shares of it, or the pixels of the original image."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from edgeproof.checks.tasks.base import WHOLE, ImageSize, Part, numbers
from edgeproof.checks.tasks.detection.objects import Coordinates
from edgeproof.checks.values import Array

# RT-DETR and its descendants multiply shares of the input by this width and height.
TARGET_SIZE = re.compile(r"orig(inal)?_(target_|image_|img_)?sizes?")
# transformers has the height first.
TURNED_TARGET_SIZE = "target_sizes"
# PaddleDetection divides the input's pixels by this, and takes the input's size from `im_shape`. Both have y first.
# MMDetection's four factors are for x, y, x, y.
SCALE, SCALED_SIZE = "scale_factor", "im_shape"
PIXEL_MASK = "pixel_mask"


def size_in_box_units(inputs: Mapping[str, Array], image: ImageSize | None) -> tuple[float, float] | None:
    """Return the input's width and height in the unit of the boxes, if another input sets that unit."""
    rows = {
        name: numbers(value).ravel()[: value.shape[-1]]
        for name, value in inputs.items()
        if value.shape[-1:] in ((2,), (4,)) and value.dtype.kind in "iuf" and value.size and (value > 0).all()
    }
    if target := next(filter(TARGET_SIZE.fullmatch, rows), None):
        width, height = rows[target][:2]
    elif TURNED_TARGET_SIZE in rows:
        height, width = rows[TURNED_TARGET_SIZE][:2]
    elif image and SCALE in rows:
        scale = rows[SCALE] if len(rows[SCALE]) == 2 else rows[SCALE][1::-1]
        height, width = rows.get(SCALED_SIZE, np.array(image))[:2] / scale
    else:
        return None
    return float(width), float(height)


def unpadded_part(inputs: Mapping[str, Array]) -> Part:
    """Return the part of the input that DETR's mask leaves. Its boxes are shares of that part."""
    mask = inputs.get(PIXEL_MASK)
    if mask is None or mask.ndim < 2 or not mask.size or mask.dtype.kind not in "biuf":
        return WHOLE
    first = mask.reshape(-1, *mask.shape[-2:])[0]
    if not first.any():
        return WHOLE
    columns, rows = first.any(0), first.any(1)
    return float(columns.argmax() / len(columns)), float(rows.argmax() / len(rows)), columns.mean(), rows.mean()


# Reconciling two exports of a detector, of which one gives pixels and the other shares of the input.

# Two lists need not hold quite the same objects, so their typical coordinates can differ by this factor.
SLACK = 1.25


@dataclass(frozen=True)
class Units:
    """How one output's columns are converted: for each, the powers of the input's width and height (columns x 2)."""

    axis: int
    powers: Array

    @property
    def to_shares(self) -> bool:
        return bool(self.powers.min() < 0)

    def factors(self, size: Array) -> Array:
        return np.asarray((size**self.powers).prod(1))

    def convert(self, value: Array, size: Array) -> Array:
        if value.ndim < -self.axis or value.shape[self.axis] != len(self.powers):
            return value
        return np.asarray(value * self.factors(size).reshape(-1, *[1] * (-self.axis - 1)), np.float32)


def find_units(
    groups: Sequence[Coordinates], sizes: Sequence[Array], expected: Sequence[Array], found: Sequence[Array]
) -> Units | None:
    """Return what gives one output the baseline's unit, or None if it needs no such change.

    The factor is always exactly a sample's width or height, or one over it. So any other scale stays an error.
    """
    axis, width = groups[0].axis, expected[0].shape[groups[0].axis]
    if any(value.ndim < -axis or value.shape[axis] != width for value in (*expected, *found)):
        return None
    powers = np.zeros((width, 2))
    for group in groups:
        columns, counts = [*group.x, *group.y], [len(group.x), len(group.y)]
        ours, theirs = (
            [np.abs(numbers(np.moveaxis(value, axis, -1)[..., columns])).reshape(-1, len(columns)) for value in side]
            for side in (expected, found)
        )
        for power in (1, -1):
            converted = [table * np.repeat(size, counts) ** power for table, size in zip(theirs, sizes, strict=True)]
            if _magnitude(ours) / SLACK < _magnitude(converted) < _magnitude(ours) * SLACK:
                powers[list(group.x), 0] = powers[list(group.y), 1] = power
    return Units(axis, powers) if powers.any() else None


def _magnitude(tables: Sequence[Array]) -> float:
    """Return the mean sum of the rows that are not padding."""
    return float(sum(table.sum() for table in tables) / max(1, sum(table.any(1).sum() for table in tables)))
