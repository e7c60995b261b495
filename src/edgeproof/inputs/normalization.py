"""What a model expects of an image: its pixel values and, where that is dynamic, its size."""

import math
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from edgeproof.errors import Refusal, suggest
from edgeproof.formats.base import format_of
from edgeproof.formats.description import Normalization
from edgeproof.inputs.images import ImageFile
from edgeproof.inputs.slots import Port, Slot, shape_text
from edgeproof.inputs.video import VideoFile
from edgeproof.notes import Note
from edgeproof.schema.plan import Inputs

PRESETS = {
    "unit": ((0.0,), (255.0,)),
    "signed": ((127.5,), (127.5,)),
    "raw": ((0.0,), (1.0,)),
    "imagenet": ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
}
ALIASES = {"none": "raw"} | {
    f"{low}{between}{high}": name
    for name, low, high in (("unit", 0, 1), ("signed", -1, 1), ("raw", 0, 255))
    for between in ("..", "-", ",", ":", "_")
}
GUESS = Normalization(*PRESETS["unit"], "a guess")
STORED_PIXELS = Normalization(*PRESETS["raw"], "the input's integer type")


def from_flags(inputs: Inputs) -> Normalization | None:
    """Return the normalization that the flags ask for, or None.

    --mean and --std apply after --normalize, and are in the order of the model's channels.
    """
    if inputs.normalize is None and not inputs.mean and not inputs.std:
        return None
    mean, std = inputs.mean or (0.0,), inputs.std or (1.0,)
    if not {len(mean), len(std)} <= {1, 3} or min(std) <= 0 or not all(map(math.isfinite, mean + std)):
        raise Refusal(
            "--mean and --std each take one number or three, and --std must be above 0.",
            "For example: --mean 123.7,116.3,103.5 --std 58.4,57.1,57.4",
        )
    # PyTorch's recipes state them for pixels from 0 to 1. On 0 to 255 such values would make no sense.
    fractions = max(std) < 1 and max(mean) <= 1
    name = (inputs.normalize or ("unit" if fractions else "raw")).strip().lower()
    name = ALIASES.get(name, name)
    if name not in PRESETS:
        raise Refusal(f"--normalize cannot be {inputs.normalize!r}.", suggest(name, PRESETS))
    first_mean, first_std = (values[::-1] if inputs.bgr else values for values in PRESETS[name])
    channels = range(max(map(len, (mean, std, first_mean))))

    def at(values: tuple[float, ...], channel: int) -> float:
        return values[channel % len(values)]

    return Normalization(
        tuple(at(first_mean, c) + at(mean, c) * at(first_std, c) for c in channels),
        tuple(at(first_std, c) * at(std, c) for c in channels),
        "as given",
        inputs.bgr,
    )


def choose(slot: Slot, port: Port, inputs: Inputs) -> Normalization:
    """Choose a normalization: from the flags, else metadata, else a quantized variant's input scale, else a guess."""
    given = from_flags(inputs)
    if _takes_stored_pixels(port):
        floats_beside = not all(map(_takes_stored_pixels, slot.ports))
        if given and not floats_beside and (given.mean, given.std) != PRESETS["raw"]:
            raise Refusal(
                f"{port.model.path} takes plain {port.tensor.dtype} pixels, which cannot be normalized.",
                "Leave out --normalize, --mean and --std.",
            )
        chosen = replace(STORED_PIXELS, mean=(128.0,)) if port.tensor.dtype == "int8" else STORED_PIXELS
    else:
        chosen = given or port.tensor.normalization or _shared(slot, port) or GUESS
    if inputs.bgr and not chosen.bgr:
        return replace(chosen, mean=chosen.mean[::-1], std=chosen.std[::-1], bgr=True)
    return chosen


def _takes_stored_pixels(port: Port) -> bool:
    return "int" in port.tensor.dtype and port.tensor.scale is None


def _shared(slot: Slot, port: Port) -> Normalization | None:
    """Return the normalization that any variant's metadata or input scale implies.

    Variants get the same real values, so that their outputs can be compared, unless one cannot hold them.
    """
    described = (
        replace(found, source=f"the metadata of {Path(other.model.path).name}")
        for other in slot.ports
        if (found := other.tensor.normalization) and not _takes_stored_pixels(other)
    )
    scaled = (found for other in slot.ports if (found := _from_scale(other, port)))
    shared = next(described, None) or next(scaled, None)
    if shared is None or port.tensor.real_range is None or port.tensor.fix_point is not None:
        return shared
    (low, high), (own_low, own_high) = value_range(shared), port.tensor.real_range
    overlap = min(high, own_high) - max(low, own_low)
    fits = overlap > 0.75 * (high - low) and overlap > 0.25 * (own_high - own_low)
    return shared if fits else _from_scale(port, port)


def _from_scale(quantized: Port, port: Port) -> Normalization | None:
    """Return the normalization that spreads the pixels over the range that the input was calibrated for."""
    if quantized.tensor.real_range is None:
        return None
    low, high = quantized.tensor.real_range
    if quantized.tensor.fix_point is not None:
        return _from_fix_point(-low)
    std = 255 / (high - low)
    source = "its input scale" if quantized is port else f"the input scale of {Path(quantized.model.path).name}"
    return Normalization((-low * std,), (std,), source)


def _from_fix_point(reach: float) -> Normalization:
    """Guess a normalization from a fixed-point range, a power of two that only roughly tells the values' size."""
    if 1 <= reach <= 4:
        return GUESS
    mean, std = PRESETS["raw"] if reach > 255 else ((128.0,), (128 / reach,))
    return replace(GUESS, mean=mean, std=std)


def value_range(normalization: Normalization) -> tuple[float, float]:
    mean, std = normalization.mean, normalization.std
    pairs = [(mean[c % len(mean)], std[c % len(std)]) for c in range(3)]
    return min(-m / s for m, s in pairs) + 0.0, max((255 - m) / s for m, s in pairs)


def describe(normalization: Normalization) -> str:
    if len(set(normalization.mean)) == len(set(normalization.std)) == 1:
        low, high = value_range(normalization)
        return f"{low:.3g}..{high:.3g} ({normalization.source})"
    mean, std = (",".join(f"{v:.4g}" for v in values) for values in (normalization.mean, normalization.std))
    return f"mean {mean} std {std} ({normalization.source})"


# The size of an image input with dynamic dimensions.

# Networks that halve an image five times need sides that are multiples of 32.
STRIDE = 32


def size_from_images(slot: Slot, sources: Sequence[ImageFile | VideoFile], inputs: Inputs) -> list[Note]:
    """Give the slot's dynamic dimensions each image's own size, and return a note that says so."""
    slot.baseline.shape = shape_for(slot, slot.baseline, sources[0].size, inputs)
    slot.share_sizes()
    for source in sources:
        slot.vary(shape_for(slot, slot.baseline, source.size, inputs), source.path)
    rounded = "" if _step(slot) == 1 else f", rounded to multiples of {STRIDE} for the model's sake"
    message = f"{slot.name} is {slot.baseline.sizes_text}, each picture's size{rounded}. Choose another with --shape."
    return [Note("size-from-data", message)]


def shape_for(slot: Slot, port: Port, size: tuple[int, int], inputs: Inputs) -> tuple[int, ...]:
    """Return the shape of a variant's tensor for an image of this width and height."""
    assert slot.baseline.layout is not None and port.layout is not None and slot.wanted is not None
    width, height = (side * share / 100 for side, share in zip(size, inputs.roi[2:] or (100, 100), strict=True))
    step = _step(slot)
    own = {"H": max(step, round(height / step) * step), "W": max(step, round(width / step) * step)}
    sizes = {axis: size or own.get(axis, 1) for size, axis in zip(slot.wanted, slot.baseline.layout.axes, strict=True)}
    return tuple(sizes.get(axis, 1) for axis in port.layout.axes)


_STEPS: dict[tuple[str, ...], int] = {}


def _step(slot: Slot) -> int:
    port = slot.baseline
    assert port.layout is not None and slot.wanted is not None
    key = (*port.model.hashes.values(), slot.name, shape_text(slot.wanted))
    if key not in _STEPS:
        odd = tuple(size or (1 if a in "NC" else 333) for size, a in zip(slot.wanted, port.layout.axes, strict=True))
        _STEPS[key] = 1 if format_of(port.model).accepts(port.model, {port.tensor.tensor: odd}) else STRIDE
    return _STEPS[key]
