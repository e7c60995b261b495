"""Reads image files as upright RGB images."""

import importlib
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from edgeproof.errors import Refusal

HEIF_SUFFIXES = {".heic", ".heif", ".hif"}
SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".jfif", ".png", ".pgm", ".ppm", ".tif", ".tiff", ".webp", ".avif"}
SUFFIXES |= HEIF_SUFFIXES
DECODERS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
HEIF_HEAD = re.compile(rb"(?s)....ftyp(hei[cxms]|hev[cxms]|m[is]f1)")
MAX_PIXELS = 120_000_000
# The EXIF orientations that swap width and height.
TURNED = (5, 6, 7, 8)


@dataclass(frozen=True, slots=True)
class ImageFile:
    path: str
    count = 1
    kind = "image"

    def name(self, index: int) -> str:
        return self.path

    @property
    def size(self) -> tuple[int, int]:
        return upright_size(self.path)

    def read(self, index: int) -> Image.Image:
        with opened(self.path) as image:
            ImageOps.exif_transpose(image, in_place=True)
            return _as_rgb(image)


def read_header(path: str) -> tuple[int, int]:
    """Return an image's width and height as it is stored, without decoding it."""
    with opened(path) as image:
        return image.size


def upright_size(path: str) -> tuple[int, int]:
    """Return the width and height of an image once it is turned as its EXIF says."""
    with opened(path) as image:
        # Pillow gives a TIFF file's size upright, and decodes a whole PNG file to look for EXIF after its pixels.
        if image.format == "TIFF" or (image.format == "PNG" and not _may_have_exif(path)):
            return image.size
        turned = image.getexif().get(ExifTags.Base.Orientation) in TURNED
        return (image.height, image.width) if turned else image.size


def _may_have_exif(png: str) -> bool:
    with Path(png).open("rb") as file:
        file.seek(8)
        while len(head := file.read(8)) == 8:
            if head[4:] in (b"eXIf", b"tEXt", b"zTXt", b"iTXt"):
                return True
            file.seek(int.from_bytes(head[:4]) + 4, os.SEEK_CUR)
    return False


class NotAnImage(Refusal):
    pass


@contextmanager
def opened(path: str) -> Iterator[Image.Image]:
    too_large = Refusal(f"{path} has more than {MAX_PIXELS // 10**6} million pixels.", "Scale it down first.")
    try:
        with warnings.catch_warnings(action="ignore"), _open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        if isinstance(error, UnidentifiedImageError):
            with Path(path).open("rb") as file:
                head = file.read(30)
            cause = "it is a Git LFS pointer" if b"git-lfs" in head else "it is no image" if head else "it is empty"
        else:
            cause = getattr(error, "strerror", None) or str(error)
        raise NotAnImage(f"Cannot read the image {path}: {cause}.", "Replace or remove it.") from None


def _open(path: str) -> Image.Image:
    try:
        return Image.open(path, formats=DECODERS)
    except UnidentifiedImageError:
        with Path(path).open("rb") as file:
            # Phones and their apps also save HEIC under the name of a JPEG file.
            if not HEIF_HEAD.match(file.read(12)):
                raise
    try:
        importlib.import_module("pillow_heif").register_heif_opener()
    except ImportError:
        # Among other images it is left out, as any stray file is. Alone, it would leave nothing to run.
        others = (each.suffix.lower() for each in Path(path).parent.iterdir() if each.name != Path(path).name)
        kind = NotAnImage if any(suffix in SUFFIXES - HEIF_SUFFIXES for suffix in others) else Refusal
        raise kind(
            f"{path} is a HEIC image, and the library that reads those is not installed.",
            "Run `pip install pillow-heif`, or convert the images to JPEG.",
        ) from None
    return Image.open(path, formats=["HEIF"])


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow would clip 16 bits at 255, not scale them.
        values = np.asarray(image, np.float32)
        top = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
        image = Image.fromarray(np.rint(values.clip(0, top) * (255 / top)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
