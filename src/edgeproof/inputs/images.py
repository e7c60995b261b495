"""Reads image files as upright RGB images."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from edgeproof.errors import Refusal

SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".jfif", ".png", ".pgm", ".ppm", ".tif", ".tiff", ".webp", ".avif"}
DECODERS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
MAX_PIXELS = 120_000_000
# The EXIF orientations that swap width and height.
TURNED = (5, 6, 7, 8)


@dataclass(frozen=True, slots=True)
class ImageFile:
    path: str
    count = 1
    kind = "picture"

    def name(self, index: int) -> str:
        return self.path

    @property
    def size(self) -> tuple[int, int]:
        return read_header(self.path)

    def read(self, index: int) -> Image.Image:
        with opened(self.path) as image:
            return _as_rgb(ImageOps.exif_transpose(image))


def read_header(path: str) -> tuple[int, int]:
    """Return the width and height of an image when it is upright, without decoding it."""
    with opened(path) as image:
        turned = image.getexif().get(ExifTags.Base.Orientation) in TURNED
        return (image.height, image.width) if turned else image.size


class NotAnImage(Refusal):
    pass


@contextmanager
def opened(path: str) -> Iterator[Image.Image]:
    too_large = Refusal(f"{path} has more than {MAX_PIXELS // 10**6} million pixels.", "Scale it down first.")
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=DECODERS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        if isinstance(error, UnidentifiedImageError):
            with Path(path).open("rb") as file:
                head = file.read(30)
            cause = "it is a Git LFS pointer" if b"git-lfs" in head else "it is no picture" if head else "it is empty"
        else:
            cause = getattr(error, "strerror", None) or str(error)
        raise NotAnImage(f"Cannot read the picture {path}: {cause}.", "Replace or remove it.") from None


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow would clip 16 bits at 255, not scale them.
        values = np.asarray(image, np.float32)
        top = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
        image = Image.fromarray(np.rint(values.clip(0, top) * (255 / top)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
