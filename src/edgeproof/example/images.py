"""Draws labelled images of shapes, so that the demo needs no data set."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

CLASSES = tuple(Path(__file__).with_name("classes.txt").read_text("utf-8").split())
SIZE = 48

# Pillow draws hard edges; drawing large and shrinking smooths them.
_OVERSAMPLING = 4
_MIN_COLOUR_DISTANCE = 90.0


def draw_images(count: int, seed: int) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Return RGB images [count, SIZE, SIZE, 3] and their indices into CLASSES.

    For one seed, a smaller count gives the first images of a larger one.
    """
    rng = np.random.default_rng(seed)
    images = np.empty((count, SIZE, SIZE, 3), np.uint8)
    labels = np.empty(count, np.int64)
    for index in range(count):
        label = int(rng.integers(len(CLASSES)))
        labels[index] = label
        images[index] = _draw_image(CLASSES[label], rng)
    return images, labels


def _draw_image(shape: str, rng: np.random.Generator) -> NDArray[np.uint8]:
    background, foreground = _distinct_colours(rng)
    coverage = _coverage(shape, rng)[..., None]
    pixels = coverage * foreground + (1 - coverage) * background
    ramp = np.linspace(-1, 1, SIZE)
    pixels += ramp[:, None, None] * rng.uniform(-25, 25, 3) + ramp[None, :, None] * rng.uniform(-25, 25, 3)
    pixels += rng.normal(0, rng.uniform(2, 14), pixels.shape)
    return np.asarray(pixels.round().clip(0, 255), np.uint8)


def _distinct_colours(rng: np.random.Generator) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    while True:
        first, second = rng.uniform(0, 255, (2, 3))
        if np.linalg.norm(first - second) >= _MIN_COLOUR_DISTANCE:
            return first, second


def _coverage(shape: str, rng: np.random.Generator) -> NDArray[np.float64]:
    """Return how much of each pixel a randomly placed shape covers, from 0 to 1."""
    side = SIZE * _OVERSAMPLING
    radius = rng.uniform(0.18, 0.36) * side
    clearance = radius + 0.05 * side
    centre = complex(*rng.uniform(clearance, side - clearance, 2))
    corners = centre + radius * np.exp(1j * rng.uniform(0, 2 * np.pi)) * _outline(shape)

    mask = Image.new("L", (side, side))
    pen = ImageDraw.Draw(mask)
    pen.polygon([(corner.real, corner.imag) for corner in corners], fill=255)
    if shape == "ring":
        hole = centre + (corners - centre) * rng.uniform(0.4, 0.7)
        pen.polygon([(corner.real, corner.imag) for corner in hole], fill=0)
    return np.asarray(mask.reduce(_OVERSAMPLING), np.float64) / 255


def _outline(shape: str) -> NDArray[np.complex128]:
    """Return the corners of a shape of radius about 1, as complex numbers, which rotate by multiplying."""
    if shape == "cross":
        arm = np.array([1 - 0.3j, 1 + 0.3j, 0.3 + 0.3j])
        return np.outer(_regular_polygon(4), arm).ravel()
    if shape == "star":
        return np.asarray(_regular_polygon(10) * np.tile([1, 0.45], 5), np.complex128)
    return _regular_polygon({"triangle": 3, "square": 4, "circle": 48, "ring": 48}[shape])


def _regular_polygon(corners: int) -> NDArray[np.complex128]:
    return np.asarray(np.exp(2j * np.pi * np.arange(corners) / corners), np.complex128)
