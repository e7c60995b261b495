"""Reads the calibration file."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray


def count_samples(path: str, inputs: int) -> int:
    with np.load(path, allow_pickle=False) as archive:
        return len(archive.files) // inputs


def read_samples(path: str, keys: list[str], most: int | None = None) -> Iterator[dict[str, NDArray[Any]]]:
    """Yield each sample as a dict. `keys` are the names to give the model's inputs, in their order.

    With `most`, the samples come from all over the file, since neighbouring frames of a video are much alike.
    """
    with np.load(path, allow_pickle=False) as archive:
        total = len(archive.files) // len(keys)
        count = min(most or total, total)
        for number in range(count):
            yield {key: archive[f"{number * total // count}/{k}"] for k, key in enumerate(keys)}
