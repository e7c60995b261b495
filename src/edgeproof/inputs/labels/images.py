"""Labels located in an image: objects and masks."""

import math
import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
from PIL import ImageOps

from edgeproof.errors import Refusal
from edgeproof.inputs import images
from edgeproof.inputs.framing import WHOLE as WHOLE
from edgeproof.inputs.framing import View as View
from edgeproof.inputs.images import opened
from edgeproof.inputs.labels.given import Labels
from edgeproof.inputs.labels.names import read_class_names
from edgeproof.inputs.slots import Array
from edgeproof.inputs.tables import text_lines, whole_number
from edgeproof.textfile import read_text

# Masks: images with a class for each pixel.

IGNORED = 255


def read_mask(mask: str | Array) -> Array:
    """Return the palette indices or grey values of an image, or an array's own values."""
    if not isinstance(mask, str):
        if mask.ndim != 2 or (mask != np.rint(mask)).any():
            raise Refusal(
                f"A sample's labels have the shape {list(mask.shape)}, and are no map of class numbers.",
                "Save whole numbers as samples x height x width.",
            )
        return mask.astype(np.int64)
    with opened(mask) as image:
        values = np.asarray(ImageOps.exif_transpose(image))
    if values.ndim == 3:
        colours = values[..., : 3 if values.shape[2] > 2 else 1]
        if (colours != colours[..., :1]).any():
            raise Refusal(
                f"{mask} is a colour image, which does not say which colour is which class.",
                "Save masks as palette or grey PNG files whose values are the classes' numbers.",
            )
        values = colours[..., 0]
    return values.astype(np.int64)


def are_binary(masks: Iterable[str | Array]) -> bool:
    """Return whether the masks are black and white, so that 255 is the object, and marks no ignored pixels."""
    white = False
    for mask in map(read_mask, masks):
        if ((mask != 0) & (mask != IGNORED)).any():
            return False
        white = white or bool(mask.any())
    return white


# The size of a sample's image, in which its labels are located.


def is_image(sample: str) -> bool:
    return os.path.splitext(sample)[1].lower() in images.SUFFIXES


def image_size(path: str) -> tuple[int, int]:
    """Return the width and height of the image when it is upright."""
    if not is_image(path):
        raise Refusal(f"Boxes and masks cannot be placed in {path}.", "Give image files with --inputs.")
    return images.upright_size(path)


# The objects in each image, from COCO's JSON or from YOLO's text files.

MOST_MIB = 1024
# Annotation tools let a box reach a little beyond its image.
LARGEST_SHARE = 1.1
YOLO_FIX = (
    "Write a line for each object: its class, then its centre's x and y, width and height, as shares from 0 to 1."
)


@dataclass(frozen=True)
class Objects:
    """The labelled objects in one image.

    Corners are x, y, x, y, as fractions of the image. A crowd need not be detected, and detecting it is no false
    positive.
    """

    corners: Array
    categories: Array
    crowds: Array


@dataclass(frozen=True)
class Annotations:
    images: list[Objects | None]
    # The name of each category by its id, or nothing where the files give none.
    categories: dict[int, str]


class _Image(msgspec.Struct):
    id: int | str
    file_name: str
    width: float = 0
    height: float = 0


class _Annotation(msgspec.Struct):
    image_id: int | str
    category_id: int
    bbox: tuple[float, float, float, float]
    iscrowd: bool | int = 0


class _Category(msgspec.Struct):
    id: int
    name: str = ""


class _Coco(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category] = []


def read_objects(labels: Labels) -> Annotations:
    if not labels.files:
        return _read_coco(labels)
    names = Path(labels.source, "classes.txt")
    # As in YOLO's own tools, an image without a file has no objects.
    images: list[Objects | None] = [_objects(_read_yolo(file) if file else []) for file in labels.files]
    return Annotations(images, dict(enumerate(read_class_names(str(names)))) if names.is_file() else {})


def _objects(rows: list[list[float]]) -> Objects:
    table = np.array(rows, float).reshape(-1, 6)
    return Objects(table[:, :4], table[:, 4].astype(int), table[:, 5] != 0)


def _read_coco(labels: Labels) -> Annotations:
    path = labels.source
    try:
        coco = msgspec.json.decode(read_text(path, MOST_MIB), type=_Coco, strict=False)
    except (msgspec.MsgspecError, RecursionError) as error:
        fix = "Give COCO's instances file, with `images` and `annotations` that each have a `bbox`."
        raise Refusal(f"{path} is not COCO's JSON: {error}.", fix) from None
    by_image = defaultdict(list)
    for annotation in coco.annotations:
        by_image[str(annotation.image_id)].append(annotation)
    images: list[Objects | None] = [None] * len(labels.samples)
    for image in coco.images:
        for sample in labels.index.only(image.file_name, path):
            if images[sample] is not None:
                raise Refusal(f"{path} has two images that could be {labels.samples[sample]}.", "Keep one.")
            stated = image.width > 0 and image.height > 0
            width, height = (image.width, image.height) if stated else image_size(labels.samples[sample])
            rows = []
            for each in by_image[str(image.id)]:
                x, y, wide, high = each.bbox
                corners = [x / width, y / height, (x + wide) / width, (y + high) / height]
                rows.append([*corners, each.category_id, each.iscrowd])
            images[sample] = _objects(rows)
    if not any(images):
        raise Refusal(f"No `file_name` in {path} names one of the samples.", "Give those images with --inputs.")
    return Annotations(images, {each.id: each.name for each in coco.categories})


def _read_yolo(path: str) -> list[list[float]]:
    rows = []
    for number, line in text_lines(path):
        first, *rest = line.split()
        try:
            category, values = whole_number(first), [float(each.replace(",", ".")) for each in rest]
        except ValueError:
            category, values = None, []
        outline = len(values) >= 6 and len(values) % 2 == 0
        shares = all(math.isfinite(each) and 1 - LARGEST_SHARE <= each <= LARGEST_SHARE for each in values)
        if category is None or not shares or not (outline or len(values) == 4):
            raise Refusal(f"{path}, line {number} is not an object in YOLO's format: {line[:60]!r}.", YOLO_FIX)
        if outline:
            xs, ys = values[::2], values[1::2]
            row = [min(xs), min(ys), max(xs), max(ys), category, 0]
        else:
            x, y, width, height = values
            row = [x - width / 2, y - height / 2, x + width / 2, y + height / 2, category, 0]
        if row not in rows:  # YOLO's own tools drop repeated lines too.
            rows.append(row)
    return rows
