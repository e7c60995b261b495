"""What a publisher's settings say about images, and the reading of their values."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from edgeproof.formats.description import Normalization
from edgeproof.inputs.framing import Framing, Size

LONGEST_SIDE = 16384
Channels = tuple[float, ...]
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class ImageConfig:
    # The file's name, or words for metadata inside the model.
    source: str
    framing: Framing | None
    normalization: Normalization | None
    # The steps that it asks for and that are not done.
    skipped: tuple[str, ...] = ()
    channels: int = 3


class Unusable(Exception):
    """Settings cannot be followed for this model. The text says why, and can follow "it"."""


def number(value: Any, key: str) -> float:
    if isinstance(value, str):
        with suppress(ValueError):
            value = float(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e9:
        raise Unusable(f"has no number for {key}")
    return float(value)


def positive(value: Any, key: str, least: float = 1e-9) -> float:
    if number(value, key) < least:
        raise Unusable(f"has {value} for {key}")
    return float(value)


def side(value: Any, key: str) -> int:
    if not 1 <= (found := number(value, key)) <= LONGEST_SIDE or not found.is_integer():
        raise Unusable(f"has {value} for {key}")
    return int(found)


def height_width(value: Any, key: str) -> Size:
    """Return a size that is written as one number, or as a list that ends with the height and the width."""
    sides = value if isinstance(value, list | tuple) and value else [value]
    return side(sides[-1], key), side(sides[-2:][0], key)


def per_channel(value: Any, key: str) -> Channels:
    values = value if isinstance(value, list | tuple) else [value]
    if len(values) not in (1, 3):
        raise Unusable(f"has {len(values)} numbers for {key}")
    return tuple(number(each, key) for each in values)


def scaled(mean: Any, std: Any, scale: float, source: str, bgr: bool = False) -> Normalization:
    """Return the normalization (pixel * scale - mean) / std."""
    means, deviations = per_channel(mean, "the mean"), per_channel(std, "the standard deviation")
    positive(min(deviations), "the standard deviation")
    return Normalization(tuple(m / scale for m in means), tuple(s / scale for s in deviations), source, bgr)
