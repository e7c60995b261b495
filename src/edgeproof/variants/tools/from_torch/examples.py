"""Inputs like a module's example, with other values and at other sizes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ....worker.runtimes.torch_cache import NEW, PAST, TOTAL
from ....worker.runtimes.torch_modules import Flat, as_array, as_tensors

Array = np.ndarray[Any, Any]


def run(flat: Flat, inputs: list[Array]) -> list[Array]:
    with torch.no_grad():
        return [as_array(each).copy() for each in flat(*as_tensors(inputs))]


def own_example(flat: Flat) -> list[Array]:
    return [as_array(each) for each in flat.example.values()]


def example_sizes(flat: Flat) -> dict[str, int]:
    return {name: flat.example[key].shape[axis] for key, axes in flat.axes.items() for axis, name in axes.items()}


def varied(flat: Flat, sizes: Mapping[str, int], rows: Mapping[str, int], seed: int, pad: bool = False) -> list[Array]:
    """Return new inputs. `sizes` is by axis name, and `rows` has the size of the table that an input indexes."""
    generator, inputs = np.random.default_rng(seed), []
    if TOTAL in (own := example_sizes(flat)):
        sizes = {**sizes, TOTAL: sum(sizes.get(name, own[name]) for name in (PAST, NEW))}
    for key, example in zip(flat.example, own_example(flat), strict=True):
        value = example
        for axis, name in flat.axes.get(key, {}).items():
            value = value.take(np.arange(sizes.get(name, example.shape[axis])), axis, mode="wrap")
        if "mask" in key.lower():
            value = _padded(value) if pad and value.ndim == 2 and (example == 1).all() else value
        elif key in rows and value.ndim:
            count = rows[key]
            # A vocabulary's special tokens lie at its ends, and the last token may have to stay one.
            low, high = (count // 4, count * 3 // 4) if count > 16 else (0, count)
            value = np.asarray(generator.integers(low, high, value.shape))
            value[..., -1] = example.flat[-1]
        elif value.dtype.kind == "f" and example.size > 1 and np.ptp(example) == 0:
            value = generator.normal(example.flat[0], 1, value.shape)
        elif (value.dtype.kind == "f" or value.dtype == np.uint8) and example.size > 1:
            # Signed values change their sign now and then, so that a branch on them goes both ways.
            value = generator.choice(example.ravel(), value.shape)
            value = -value if seed % 2 and example.min() < 0 < example.max() else value
        inputs.append(np.array(value, example.dtype))
    return inputs


def _padded(mask: Array) -> Array:
    """Return a mask whose last row ends in padding."""
    mask = mask.copy()
    mask[-1, (2 * mask.shape[1] + 2) // 3 :] = 0
    return mask
