"""How an image is fitted to an input: its resizing, cropping and padding."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from edgeproof.inputs.slots import Array

# Width and height.
Size = tuple[int, int]
# Left, top, width and height, as fractions of the image. A letterbox's bars lie outside 0..1.
View = tuple[float, float, float, float]
WHOLE: View = (0, 0, 1, 1)
Filter = Image.Resampling | Literal["opencv"]
BILINEAR = Image.Resampling.BILINEAR

# Resampling.

# OpenCV's weights are whole numbers that add up to this.
WEIGHT = 2048


def resized(image: Image.Image, size: Size, resample: Filter) -> Image.Image:
    if size == image.size:
        return image
    if resample == "opencv":
        return Image.fromarray(_opencv_bilinear(np.asarray(image), size))
    return image.resize(size, resample)


def _opencv_bilinear(pixels: Array, size: Size) -> Array:
    """Resize as OpenCV's INTER_LINEAR does: from the four nearest pixels however far it shrinks, in fixed point."""
    height, width, channels = pixels.shape
    rows, row_weights = _neighbours(height, size[1])
    columns, column_weights = _neighbours(width, size[0])
    used, places = np.unique(rows, return_inverse=True)
    lines = pixels[used].reshape(len(used), -1)
    left, right = (
        lines.take((column[:, None] * channels + np.arange(channels)).ravel(), 1) * weight.repeat(channels)
        for column, weight in zip(columns, column_weights, strict=True)
    )
    across = (left + right) >> 4
    upper, lower = (
        across[row] * weight[:, None] >> 16 for row, weight in zip(places.reshape(2, -1), row_weights, strict=True)
    )
    return np.asarray((upper + lower + 2) >> 2, np.uint8).reshape(size[1], size[0], channels)


def _neighbours(old: int, new: int) -> tuple[Array, Array]:
    """Return the two old positions that each new one lies between, and their weights."""
    centres = ((np.arange(new) + 0.5) * (old / new) - 0.5).astype(np.float32)
    before = np.floor(centres)
    weights = np.rint(np.stack([1 - (centres - before), centres - before]) * WEIGHT).astype(np.int32)
    return np.stack([before, before + 1]).clip(0, old - 1).astype(np.intp), weights


def size_text(size: Size) -> str:
    """Return height x width, as in a tensor's shape."""
    return f"{size[1]}x{size[0]}"


def fitted(image: Size, within: Size) -> Size:
    """Return the largest size with the image's proportions that lies within the other."""
    scale = min(within[0] / image[0], within[1] / image[1])
    return max(1, round(image[0] * scale)), max(1, round(image[1] * scale))


def rounded_up(size: Size, step: int) -> Size:
    return math.ceil(size[0] / step) * step, math.ceil(size[1] / step) * step


# The framings that resize the whole image, and then crop or pad it.


class Placed(NamedTuple):
    """Where the whole image lies in the input, in the input's pixels. What lies outside is cropped."""

    left: float
    top: float
    width: float
    height: float


@dataclass(frozen=True)
class Rule:
    """How the size to which an image is resized follows from its own."""

    words: str
    of: Callable[[Size], Size]
    # The size that it gives for every image, if it does.
    fixed: Size | None = None

    def __call__(self, image: Size) -> Size:
        width, height = self.of(image)
        return max(1, width), max(1, height)


def exactly(size: Size) -> Rule:
    return Rule(f"stretched to {size_text(size)}", lambda _: size, size)


def shorter_side(side: int) -> Rule:
    def of(image: Size) -> Size:
        longer = int(side * max(image) / min(image))
        return (side, longer) if image[0] <= image[1] else (longer, side)

    return Rule(f"shorter side {side}", of)


# Beyond this many times the input's area, only the part that is kept is resized, so that a thin image costs no memory.
MOST_CROPPED = 64


@dataclass(frozen=True, kw_only=True)
class Framing:
    """Stretches the whole image to the input. Subclasses place it otherwise."""

    resample: Filter = BILINEAR
    # The colour of padding, or None for values that are 0 after the normalization.
    fill: tuple[int, int, int] | None = (0, 0, 0)

    @property
    def made_for(self) -> Size | None:
        """The input's size that this framing is meant for, if it names one."""
        return None

    def size_for(self, image: Size) -> Size | None:
        """Return the size that a dynamic input gets for this image, or None if this framing has no rule for that."""
        return self.made_for

    def placed(self, image: Size, size: Size) -> Placed:
        return Placed(0, 0, *size)

    def steps(self, size: Size | None) -> str:
        """Say what is done for an input of this size. None stands for the size that `size_for` gives."""
        return "stretched"

    def view(self, image: Size, size: Size) -> View:
        left, top, width, height = self.placed(image, size)
        return -left / width, -top / height, size[0] / width, size[1] / height

    def covered(self, image: Size, size: Size) -> tuple[int, int, int, int]:
        """Return the left, top, right and bottom of the part of the input that is not padding."""
        left, top, width, height = self.placed(image, size)
        right, bottom = min(round(left + width), size[0]), min(round(top + height), size[1])
        return max(round(left), 0), max(round(top), 0), right, bottom

    def apply(self, image: Image.Image, size: Size) -> Image.Image:
        placed = self.placed(image.size, size)
        left, top, width, height = map(int, placed)
        if width * height > MOST_CROPPED * size[0] * size[1]:
            return self._visible_part(image, size)
        whole = resized(image, (width, height), self.resample)
        if (left, top, width, height) == (0, 0, *size):
            return whole
        canvas = Image.new("RGB", size, self.fill or 0)
        canvas.paste(whole, (left, top))
        return canvas

    def preview(self, image: Image.Image, size: Size, shown: Size) -> Image.Image:
        """Return what an input of this size shows of the image, at the size `shown`."""
        x, y, wide, high = (100 * share for share in self.view(image.size, size))
        return Window((x, y, wide, high), fill=self.fill).apply(image, shown)

    def _visible_part(self, image: Image.Image, size: Size) -> Image.Image:
        """Frame the image by resizing only what the input shows of it, which may start within a pixel."""
        x, y, wide, high = (
            share * side for share, side in zip(self.view(image.size, size), image.size * 2, strict=True)
        )
        inside = max(x, 0), max(y, 0), min(x + wide, image.width), min(y + high, image.height)
        left, top, right, bottom = self.covered(image.size, size)
        part = image.resize((max(1, right - left), max(1, bottom - top)), self.pillow_filter, inside)
        canvas = Image.new("RGB", size, self.fill or 0)
        canvas.paste(part, (left, top))
        return canvas

    @property
    def pillow_filter(self) -> Image.Resampling:
        return BILINEAR if self.resample == "opencv" else self.resample

    @property
    def filter_name(self) -> str:
        return "OpenCV's bilinear" if self.resample == "opencv" else self.resample.name.lower()


@dataclass(frozen=True)
class Resize(Framing):
    rule: Rule

    @property
    def made_for(self) -> Size | None:
        return self.rule.fixed

    def size_for(self, image: Size) -> Size:
        return self.rule(image)

    def steps(self, size: Size | None) -> str:
        return "stretched" if size else self.rule.words


@dataclass(frozen=True)
class ResizeAndCrop(Framing):
    """Resizes, and takes the centre. An input of another size than `crop` shows as much of the image."""

    rule: Rule
    crop: Size
    # Half of an odd margin is rounded down by Transformers, and to the even number by torchvision.
    to_even: bool = False

    @property
    def made_for(self) -> Size:
        return self.crop

    def placed(self, image: Size, size: Size) -> Placed:
        scale = max(size[0] / self.crop[0], size[1] / self.crop[1])
        width, height = (max(1, round(side * scale)) for side in self.rule(image))
        return Placed(self._start(width - size[0]), self._start(height - size[1]), width, height)

    def _start(self, margin: int) -> int:
        if not self.to_even:
            return -(margin // 2)
        return -round(margin / 2) if margin >= 0 else -margin // 2

    def steps(self, size: Size | None) -> str:
        scaled = f", scaled to {size_text(size)}" if size and size != self.crop else ""
        return f"{self.rule.words}, centre crop {size_text(self.crop)}{scaled}"


@dataclass(frozen=True)
class ResizeAndPad(Framing):
    """Resizes, and pads to a size or else to multiples of `step`."""

    rule: Rule
    padded: Size | None = None
    step: int = 1
    centred: bool = False

    @property
    def made_for(self) -> Size | None:
        return self.padded

    def size_for(self, image: Size) -> Size:
        return self.padded or rounded_up(self.rule(image), self.step)

    def placed(self, image: Size, size: Size) -> Placed:
        width, height = self.rule(image)
        if size != self.size_for(image) or width > size[0] or height > size[1]:
            width, height = fitted((width, height), size)
        left, top = ((size[0] - width) // 2, (size[1] - height) // 2) if self.centred else (0, 0)
        return Placed(left, top, width, height)

    def steps(self, size: Size | None) -> str:
        return f"{self.rule.words if size in (None, self.padded) else 'resized to fit'}, padded with zeros"


@dataclass(frozen=True)
class Letterbox(Framing):
    """Fits the image within `within`, between bars. A dynamic input gets bars only up to a multiple of `stride`."""

    within: Size
    stride: int

    @property
    def made_for(self) -> Size:
        return self.within

    def size_for(self, image: Size) -> Size:
        width, height = fitted(image, self.within)
        return width + (self.within[0] - width) % self.stride, height + (self.within[1] - height) % self.stride

    def placed(self, image: Size, size: Size) -> Placed:
        width, height = fitted(image, self.within if size == self.size_for(image) else size)
        return Placed((size[0] - width) // 2, (size[1] - height) // 2, width, height)

    def steps(self, size: Size | None) -> str:
        dynamic = "" if size else f" within {size_text(self.within)}, to multiples of {self.stride}"
        return f"letterboxed in gray {(self.fill or (0,))[0]}{dynamic}"


@dataclass(frozen=True)
class TextLine(Framing):
    """Resizes a line to the input's height, and pads it on the right. One that is too long is squeezed."""

    least: Size
    most_width: int

    def size_for(self, image: Size) -> Size:
        width, height = self.least
        return min(self.most_width, int(height * max(width / height, image[0] / image[1]))), height

    def placed(self, image: Size, size: Size) -> Placed:
        return Placed(0, 0, min(size[0], math.ceil(size[1] * (image[0] / image[1]))), size[1])

    def steps(self, size: Size | None) -> str:
        width, height = size or self.least
        return f"height {height}, width in proportion, padded with zeros to {'' if size else 'at least '}{width}"


# The framings that flags ask for.


@dataclass(frozen=True)
class LargestCentre(Framing):
    def placed(self, image: Size, size: Size) -> Placed:
        scale = max(size[0] / image[0], size[1] / image[1])
        width, height = image[0] * scale, image[1] * scale
        return Placed((size[0] - width) / 2, (size[1] - height) / 2, width, height)

    def apply(self, image: Image.Image, size: Size) -> Image.Image:
        return ImageOps.fit(image, size, self.pillow_filter)

    def steps(self, size: Size | None) -> str:
        return "cropped"


@dataclass(frozen=True)
class Window(Framing):
    """A region in percent, stretched to the input."""

    roi: tuple[float, ...] = (0, 0, 100, 100)

    def placed(self, image: Size, size: Size) -> Placed:
        x, y, wide, high = self.roi
        return Placed(-x / wide * size[0], -y / high * size[1], 100 / wide * size[0], 100 / high * size[1])

    def apply(self, image: Image.Image, size: Size) -> Image.Image:
        return self._visible_part(image, size)


@dataclass(frozen=True)
class Region(Window):
    """A region in percent, widened about its centre to the input's proportions."""

    words: str = "letterboxed"

    def placed(self, image: Size, size: Size) -> Placed:
        x, y, width, height = (share * side / 100 for share, side in zip(self.roi, image * 2, strict=True))
        scale = min(size[0] / width, size[1] / height)
        left, top = size[0] / 2 - (x + width / 2) * scale, size[1] / 2 - (y + height / 2) * scale
        return Placed(left, top, image[0] * scale, image[1] * scale)

    def steps(self, size: Size | None) -> str:
        return self.words


def from_flags(resize: str | None, roi: tuple[float, ...], published: Framing | None = None) -> Framing:
    """Return the framing that the flags ask for, or else the published one, whose resampling they keep."""
    base = published or Framing()
    if roi:
        words = f"region {','.join(f'{share:g}' for share in roi)} %"
        return Region(roi, words, resample=base.pillow_filter, fill=base.fill)
    if resize is None or (resize == "letterbox" and isinstance(base, Letterbox)):
        return base
    if resize == "stretch":
        return Framing(resample=base.resample)
    return (LargestCentre if resize == "crop" else Region)(resample=base.pillow_filter)
