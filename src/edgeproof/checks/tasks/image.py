"""Images agree by their peak signal-to-noise ratio, and by their structural similarity (SSIM)."""

import math
from itertools import chain, product
from statistics import fmean
from typing import ClassVar, Self

import numpy as np

from edgeproof.checks.pieces import PIECE_VALUES, flat_pieces, percentiles
from edgeproof.checks.tasks.base import Evidence, ImageSize, Limit, Sample, Seen, Task, TaskMetric, numbers, priced
from edgeproof.checks.values import Array, Outputs
from edgeproof.schema.plan import Checking

# For images that are identical, or a mean over them would be infinite.
HIGHEST_PSNR = 120.0
USUAL_PEAKS = (1.0, 2.0, 255.0)
# A few pixels overshoot the range at sharp edges.
OVERSHOOTING_PERCENT = 0.1
# SSIM's usual window, and its constants as shares of the peak.
WINDOW, K1, K2 = 7, 0.01, 0.03
SMALLEST_TILE = 32
# Above this PSNR the SSIM is 1 to four places, and is not worth computing.
INVISIBLE_DB = 75.0


class Image(Task):
    name = "image"
    needs = "an output of numbers"
    limits: ClassVar = {
        "psnr": Limit(True, 33.0, 50.0, decibels=True),
        "worst_psnr": Limit(True, 28.0, 45.0, decibels=True, replaced_by="psnr"),
    }
    cost = "ssim"
    # 0 stands for the range that the reference's values suggest.
    thresholds: ClassVar = {"peak": 0.0}

    @classmethod
    def fit(cls, evidence: Evidence) -> Self | None:
        tensor = evidence.tensors[0]
        if evidence.samples[0][tensor.name].dtype.kind not in "iuf" or (evidence.guessing and not _is_image(evidence)):
            return None
        task = cls(evidence, [tensor])
        if not task.settings["peak"]:
            count = sum(each[tensor.name].size for each in evidence.samples)
            low, high = percentiles(chain(evidence.pieces(tensor), [np.zeros(1)]), count + 1, OVERSHOOTING_PERCENT)
            span = float(max(high, 0) - min(low, 0)) or 1.0
            task.settings["peak"] = next((peak for peak in USUAL_PEAKS if 0.4 * peak <= span <= 1.5 * peak), span)
        task.reading = f"peak {task.settings['peak']:.3g}"
        return task

    def observe(self, reference: Outputs, output: Outputs, sample: Sample) -> Seen:
        expected, found = reference[self.outputs[0]], output[self.outputs[0]]
        if expected.size != found.size or not found.size:
            return {"psnr": [0.0]} | priced(1)
        found, peak = found.reshape(expected.shape), self.settings["peak"]
        errors = (numbers(a) - numbers(b) for a, b in zip(flat_pieces(expected), flat_pieces(found), strict=True))
        noise = sum(float(error @ error) for error in errors) / found.size
        psnr = 10 * math.log10(peak**2 / noise) if noise else HIGHEST_PSNR
        # An error that is independent of the model's own lowers the SSIM against the truth by the same share.
        loss = 0 if psnr > INVISIBLE_DB else max(0, 1 - _ssim(expected, found, peak))
        return {"psnr": [min(psnr, HIGHEST_PSNR)]} | priced(loss, risk=loss)

    @staticmethod
    def metrics(seen: Seen, checking: Checking) -> list[TaskMetric]:
        mean, worst, count = fmean(seen["psnr"]), min(seen["psnr"]), len(seen["psnr"])
        return [
            TaskMetric("psnr", mean, count, f"PSNR {mean:.1f} dB"),
            TaskMetric("worst_psnr", worst, count, f"worst {worst:.1f} dB"),
        ]


def _ssim(first: Array, second: Array, peak: float) -> float:
    """Return the mean SSIM of two images, tile by tile. Short axes are channels, each compared on its own."""
    window = [WINDOW if size >= WINDOW else 1 for size in first.shape]
    side, total = max(SMALLEST_TILE, int(PIECE_VALUES ** (1 / max(window.count(WINDOW), 1)))), 0.0
    for corner in product(*(range(0, size, side) for size in first.shape)):
        # A tile is read with the margin that its windows reach into.
        outer = tuple(slice(max(start - WINDOW // 2, 0), start + side + WINDOW // 2) for start in corner)
        inner = tuple(
            slice(start - cut.start, start - cut.start + side) for start, cut in zip(corner, outer, strict=True)
        )
        total += _similarities(numbers(first[outer]) / peak, numbers(second[outer]) / peak, window)[inner].sum()
    return float(total / first.size)


def _similarities(first: Array, second: Array, window: list[int]) -> Array:
    """Return the SSIM at each pixel of two images whose peak is 1."""
    from scipy.ndimage import uniform_filter

    a, b, squares, mixed = (uniform_filter(x, window) for x in (first, second, first**2 + second**2, first * second))
    brightness = (2 * a * b + K1**2) / (a**2 + b**2 + K1**2)
    structure = (2 * (mixed - a * b) + K2**2) / (np.maximum(squares - a**2 - b**2, 0) + K2**2)
    return np.asarray(brightness * structure)


def _is_image(evidence: Evidence) -> bool:
    """Return whether the only output has the input's channels, and its size or a whole multiple of it."""
    if evidence.image is None or len(evidence.tensors) > 1:
        return False
    name = evidence.tensors[0].name
    scales = [_scales(sample[name].shape[1:], image) for sample, image in evidence.with_images() if image]
    return min(evidence.image[:2]) >= 16 and bool(set.intersection(*scales))


def _scales(shape: tuple[int, ...], image: ImageSize) -> set[int]:
    height, width, channels = image
    sizes = {k: (height * k, width * k) for k in range(1, 9)}
    return {k for k, size in sizes.items() if shape in ((channels, *size), (*size, channels))}
