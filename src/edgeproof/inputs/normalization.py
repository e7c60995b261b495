"""The pixel values and the channel order that each variant expects."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from edgeproof.errors import Refusal, suggest
from edgeproof.formats.base import format_of
from edgeproof.formats.description import BUILT_IN, BuiltIn, Normalization
from edgeproof.formats.torch import SUFFIX
from edgeproof.inputs.slots import Port, Slot
from edgeproof.schema.plan import Inputs, VariantInputs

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
# How the source starts where a variant that says nothing gets the values that are built into another.
AS_BUILT = "as built into "
INSIDE = "the model's metadata"
STORED_PIXELS = Normalization(*PRESETS["raw"], "the input's integer type")


def preset_named(written: str) -> str:
    name = ALIASES.get(name := written.strip().lower(), name)
    if name not in PRESETS:
        raise Refusal(f"--normalize cannot be {written!r}.", suggest(name, PRESETS))
    return name


def from_flags(inputs: Inputs | VariantInputs) -> Normalization | None:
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
    name = preset_named(inputs.normalize or ("unit" if fractions else "raw"))
    first_mean, first_std = (values[::-1] if inputs.bgr else values for values in PRESETS[name])
    channels = range(max(map(len, (mean, std, first_mean))))

    def at(values: tuple[float, ...], channel: int) -> float:
        return values[channel % len(values)]

    return Normalization(
        tuple(at(first_mean, c) + at(mean, c) * at(first_std, c) for c in channels),
        tuple(at(first_std, c) * at(std, c) for c in channels),
        "as given",
        bool(inputs.bgr),
    )


def is_guess(normalization: Normalization) -> bool:
    return normalization.source == GUESS.source or normalization.source.startswith(AS_BUILT)


def lent_by(source: str, port: Port) -> str:
    """Return what to call a source of another variant's."""
    return f"{'the metadata' if source == INSIDE else source} of {Path(port.model.path).name.removesuffix(SUFFIX)}"


def in_order(normalization: Normalization, bgr: bool) -> Normalization:
    """Return the normalization that gives each colour the same values, with the channels in this order."""
    if normalization.bgr == bgr:
        return normalization
    return replace(normalization, mean=normalization.mean[::-1], std=normalization.std[::-1], bgr=bgr)


class Choice:
    """Chooses the normalization of one input for each variant.

    The flags describe what the network takes. A file that has preprocessing built in before its network gets the pixels
    that lead to that. Only where every file has some do the flags describe the files themselves.
    """

    def __init__(
        self, slot: Slot, inputs: Inputs, own: Sequence[VariantInputs], configured: Sequence[Normalization | None]
    ) -> None:
        """`configured` has what each variant's config says."""
        # A file that we made shares its source's side files. It takes the same values, and says nothing about them.
        self._ports = [slot.baseline if port.shipped is slot.baseline.shipped else port for port in slot.ports]
        self._inputs, self._own = inputs, own
        self._built = [format_of(port.model).built_in(port.model, port.tensor) for port in self._ports]
        # What each network is said to take.
        self._described = [
            config if built else port.tensor.normalization or config
            for port, built, config in zip(self._ports, self._built, configured, strict=True)
        ]
        given = from_flags(inputs)
        # Plain pixels cannot be meant for a network that a mean or a scale was put before.
        self._for_files = all(map(self._normalizes, range(len(own)))) or (
            given is not None and _is_raw(given) and any(map(self._normalizes, range(len(own))))
        )

    def of(self, variant: int) -> Normalization:
        port, own = self._ports[variant], self._own[variant]
        bgr = self._takes_bgr(variant)
        given = from_flags(replace(own, bgr=bgr))
        if _takes_stored_pixels(port):
            floats_beside = not all(map(_takes_stored_pixels, self._ports))
            if (given := given or (None if floats_beside else from_flags(self._inputs))) and not _is_raw(given):
                raise Refusal(
                    f"{port.model.path} takes plain {port.tensor.dtype} pixels, which cannot be normalized.",
                    "Leave out --normalize, --mean and --std.",
                )
            return replace(STORED_PIXELS, mean=(128.0,) if port.tensor.dtype == "int8" else (0.0,), bgr=bgr)
        if given:
            return given
        if self._for_files and (given := from_flags(replace(self._inputs, bgr=bgr))):
            twice = self._normalizes(variant) and not _is_raw(given)
            return replace(given, source="as given, although the model normalizes them too") if twice else given
        if self._normalizes(variant):
            return Normalization(*PRESETS["raw"], BUILT_IN, bgr)
        return in_order(self._for_network(variant), bgr)

    def _normalizes(self, variant: int) -> bool:
        return (built := self._built[variant]) is not None and built.normalizes

    def _reverses(self, variant: int) -> bool:
        return (built := self._built[variant]) is not None and built.reverses

    def _takes_bgr(self, variant: int) -> bool:
        if (own := self._own[variant].bgr) is not None:
            return own
        if self._for_files and not self._built[variant]:  # It is taken to have the others' preprocessing.
            return self._takes_bgr(next(filter(self._normalizes, range(len(self._own)))))
        return self._network_is_bgr(variant) != self._reverses(variant)

    def _network_is_bgr(self, variant: int) -> bool:
        if self._inputs.bgr:
            described_file = next((k for k, built in enumerate(self._built) if built), 0)
            return not ((self._for_files or all(self._built)) and self._reverses(described_file))
        if described := self._described[variant]:
            return described.bgr
        if (baseline := self._own[0].bgr) is not None:
            return baseline != self._reverses(0)
        return next((each.bgr for each in self._described if each), False)

    def _for_network(self, variant: int) -> Normalization:
        """Return what the flags say, else the variant's own metadata or config, else the others', else a guess."""
        port, bgr = self._ports[variant], self._network_is_bgr(variant)
        if given := from_flags(replace(self._inputs, bgr=bgr)):
            return given
        if port.tensor.normalization:
            return port.tensor.normalization
        stated = self._described[variant] or next(self._stated_by_others(bgr), None)
        scales = (_from_scale(other, port) for k, other in enumerate(self._ports) if not self._normalizes(k))
        if (found := stated or next(filter(None, scales), None)) is None:
            return GUESS
        # Calibration often meets only part of the range, which is no reason to doubt a config.
        share = 0.25 if stated and not any(other.tensor.normalization for other in self._ports) else 0.75
        return found if _holds(port, found, share) else _from_scale(port, port) or GUESS

    def _stated_by_others(self, bgr: bool) -> Iterator[Normalization]:
        """Yield what any variant says, the baseline first, since all need the same values to be compared."""
        plain = not self._normalizes(0) and not _takes_stored_pixels(self._ports[0])
        if plain and (given := from_flags(replace(self._own[0], bgr=bgr))):
            yield replace(given, source="as the baseline")
        for port, described in zip(self._ports, self._described, strict=True):
            # A file that takes stored pixels has metadata about itself, and a config about its network.
            if described and not (_takes_stored_pixels(port) and described is port.tensor.normalization):
                yield replace(described, source=lent_by(described.source, port))
        for port, built in zip(self._ports, self._built, strict=True):
            if built and built.normalizes:
                yield _as_built(built, port, bgr)


def _is_raw(normalization: Normalization) -> bool:
    return set(normalization.mean) == {0} and set(normalization.std) == {1}


def _takes_stored_pixels(port: Port) -> bool:
    return "int" in port.tensor.dtype and port.tensor.scale is None


def _as_built(built: BuiltIn, port: Port, bgr: bool) -> Normalization:
    """Return what a file does before its network. A scale that is unknown is guessed from the mean."""
    if built.std is not None:
        return Normalization(built.mean, built.std, AS_BUILT + Path(port.model.path).name, bgr)
    for mean, std in (PRESETS["signed"], PRESETS["imagenet"], tuple(each[::-1] for each in PRESETS["imagenet"])):
        if all(abs(a - b) < 1 for a, b in zip(built.mean, mean * 3, strict=False)):
            return Normalization(built.mean, std, GUESS.source, bgr)
    return GUESS


def _holds(port: Port, normalization: Normalization, share: float) -> bool:
    """Return whether a quantized input was calibrated for such values, and holds this share of their range."""
    if port.tensor.real_range is None or port.tensor.fix_point is not None:
        return True
    (low, high), (own_low, own_high) = value_range(normalization), port.tensor.real_range
    overlap = min(high, own_high) - max(low, own_low)
    return overlap > share * (high - low) and overlap > 0.25 * (own_high - own_low)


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
