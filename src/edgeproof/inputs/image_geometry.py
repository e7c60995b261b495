"""Inputs that describe the image, as detectors take them: its size, its scale, and which pixels are padding."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from edgeproof.inputs.framing import Framing, Size, View
from edgeproof.inputs.slots import Array, Port, Slot, plain_name


@dataclass(frozen=True)
class Framed:
    """An image of the size `image`, in an input of the size `size`."""

    image: Size
    size: Size
    framing: Framing

    @property
    def view(self) -> View:
        return self.framing.view(self.image, self.size)

    @property
    def shown(self) -> tuple[float, float]:
        """The width and height of what the input shows, in the image's pixels: its own size if it is stretched."""
        return self.view[2] * self.image[0], self.view[3] * self.image[1]

    @property
    def scale(self) -> tuple[float, float]:
        return self.size[0] / self.shown[0], self.size[1] / self.shown[1]


@dataclass(frozen=True)
class Numbers:
    words: str
    of: Callable[[Framed], tuple[float, ...]]


# By the input's name and its last dimension. Where that is dynamic, the first that has the name.
NUMBERS = {
    # RT-DETR, D-FINE and DEIM multiply x, y, x, y by it, and so put the width first. DETR's own code does not.
    ("orig_target_sizes", 2): Numbers("the image's width and height", lambda f: f.shown),
    ("target_sizes", 2): Numbers("the image's height and width", lambda f: f.shown[::-1]),
    # PaddleDetection, and with four numbers MMDetection.
    ("im_shape", 2): Numbers("the resized image's height and width", lambda f: f.size[::-1]),
    ("scale_factor", 2): Numbers("the scale of the image's height and width", lambda f: f.scale[::-1]),
    ("scale_factor", 4): Numbers("the scale of the image's width and height, twice", lambda f: f.scale * 2),
    # YOLOv3 undoes its own letterbox by it.
    ("image_shape", 2): Numbers("the image's height and width", lambda f: f.image[::-1]),
    ("image_shape", 3): Numbers("the image's height, width and channels", lambda f: (*f.image[::-1], 3)),
    # Faster R-CNN.
    ("im_info", 3): Numbers("the resized image's height, width and scale", lambda f: (*f.size[::-1], f.scale[1])),
    ("im_info", 4): Numbers("the resized image's height, width and scales", lambda f: (*f.size[::-1], *f.scale[::-1])),
}
OTHER_NAMES = {"image_info": "im_info", "orig_target_size": "orig_target_sizes", "orig_sizes": "orig_target_sizes"}
PIXEL_MASK = "pixel_mask"


class Geometry:
    """Fills one input from each sample's image."""

    def __init__(self, slot: Slot, numbers: Numbers | None) -> None:
        self.slot, self._numbers = slot, numbers

    @classmethod
    def of(cls, slot: Slot, image: Slot) -> "Geometry | None":
        """Return the filler for an input that describes the image, after fixing its dynamic dimensions."""
        name, shape = plain_name(slot.name).lower(), slot.baseline.shape
        if not shape or slot.baseline.tensor.dtype == "string":
            return None
        if name == PIXEL_MASK and all(len(port.shape or ()) in (3, 4) for port in slot.ports):
            for mask, port in zip(slot.ports, image.ports, strict=True):
                _follow(mask, port)
            return cls(slot, None)
        for (known, count), numbers in NUMBERS.items():
            if known == OTHER_NAMES.get(name, name) and shape[-1] in (None, count):
                slot.baseline.fill((*(1,) * (len(shape) - 1), count))
                slot.share_sizes()
                return cls(slot, numbers)
        return None

    def describe(self) -> str:
        return self._numbers.words if self._numbers else "ones on the image, and zeros on padding"

    def value(self, variant: int, framed: Framed) -> Array:
        port = self.slot.ports[variant]
        if self._numbers:
            values = np.array(self._numbers.of(framed))
            whole = "int" in port.tensor.dtype and not port.tensor.scale
            return np.broadcast_to(np.rint(values) if whole else values, port.sizes)
        left, top, right, bottom = framed.framing.covered(framed.image, framed.size)
        inside = []
        for axis, side, start, end in ((-2, framed.size[1], top, bottom), (-1, framed.size[0], left, right)):
            count = side if len(port.sizes) + axis in port.varying else port.sizes[axis]
            places = np.arange(count) * side // count
            inside.append((start <= places) & (places < end))
        mask = np.outer(*inside).astype(np.float32)
        return np.broadcast_to(mask, (*port.sizes[:-2], *mask.shape))


def _follow(mask: Port, image: Port) -> None:
    """Give a mask's dynamic height and width those of the image."""
    assert image.layout is not None and mask.shape is not None
    sizes, first = list(mask.shape), len(mask.shape) - 2
    for axis, letter in enumerate("HW", first):
        if sizes[axis] is None:
            sizes[axis] = image.sizes[source := image.layout.axes.index(letter)]
            if source in image.varying:
                mask.varying[axis] = image.varying[source]
    mask.shape = tuple(size or 1 for size in sizes)
