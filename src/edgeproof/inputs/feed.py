"""Feeds a group's samples to its variants.

Each sample is read on demand, once, and adapted to every variant.
"""

import copy
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from edgeproof.errors import Refusal, listing, plural
from edgeproof.formats.description import Model, Normalization
from edgeproof.inputs import framing, normalization
from edgeproof.inputs.arrays import Expected
from edgeproof.inputs.files import content_of
from edgeproof.inputs.framing import WHOLE, Framing, View
from edgeproof.inputs.gather import Gatherer
from edgeproof.inputs.generated import MASK, SAMPLES, STATE, Generated
from edgeproof.inputs.image_geometry import PIXEL_MASK, Framed, Geometry
from edgeproof.inputs.image_input import ImageInput, assume_colour, size_of
from edgeproof.inputs.image_to_tensor import Adapter
from edgeproof.inputs.images import ImageFile
from edgeproof.inputs.labels.images import image_size, is_image
from edgeproof.inputs.shipped import Shipped
from edgeproof.inputs.slots import (
    UNRELATED,
    Array,
    Column,
    Port,
    Slot,
    Source,
    Value,
    make_slots,
    plain_name,
    require_sizes,
)
from edgeproof.inputs.video import VideoFile
from edgeproof.notes import Note
from edgeproof.plugins import UserFunction
from edgeproof.schema.plan import Inputs, VariantInputs
from edgeproof.schema.values import Portion

NOTABLE_CLIPPING = 0.001
REMEMBERED_BYTES = 256 * 2**20
# By the index of a sample, its tensors.
Memory = dict[int, list[Array]]


class Feed:
    # Whether its samples are passages for a language model with a cache, and not the files' own inputs.
    generates = False

    def __init__(
        self,
        models: Sequence[Model],
        inputs: Inputs,
        seed: int,
        preprocess: UserFunction | None = None,
        shipped: Sequence[Shipped] = (),
        own: Sequence[VariantInputs] = (),
        ready: Source | None = None,
    ) -> None:
        """Find the samples, and fix the inputs' shapes. Each model has its side files and its own settings.

        `ready` has arrays of one shape for a lone input, in place of files.
        """
        self._inputs, self._own = inputs, own or [VariantInputs()] * len(models)
        settings: list[Inputs | VariantInputs] = [inputs, *self._own]
        # An array is taken as pixels only when the user says how to normalize them.
        self._arrays_are_pixels = any(map(normalization.from_flags, settings))
        flagged = self._arrays_are_pixels or any(each.bgr for each in settings)
        self.slots, self.expected = make_slots(models, inputs.shapes, shipped), Expected(models[0])
        assume_colour(self.slots, inputs)
        if ready:
            self.slots[0].take_shape(np.shape(np.asarray(ready.read(0))), ready.name(0))
            self.slots[0].column.add(ready)
        gatherer = Gatherer(self.slots, inputs, self.expected)
        self.notes = gatherer.gather(preprocess)
        self.stream = gatherer.stream
        self._memory: Memory | None = None
        self.has_video, self.has_text = "video" in gatherer.kinds, "text" in gatherer.kinds
        # By the slot's position.
        self._images = {
            k: ImageInput(slot, inputs, self._own) for k, slot in enumerate(self.slots) if _may_take_images(slot)
        }
        self._geometry = self._find_geometry()
        require_sizes(self.slots)
        self._given = [slot for slot in self.slots if slot.column.count]
        self.generated = not self._given
        self.count = _sample_count(self._given)
        # The indices of the samples in use, among all that were given.
        self.kept: Sequence[int] = range(self.count)
        self._generators = {
            k: Generated(slot, [seed, k])
            for k, slot in enumerate(self.slots)
            if not slot.column.count and k not in self._geometry
        }
        self._images = {
            k: each for k, each in self._images.items() if k not in self._generators or self._generators[k].images
        }
        by_slot = [self._adapters_for(k) for k in range(len(self.slots))]
        # For each variant, its adapters in the order of its own inputs, each with its slot's position.
        self._adapters = [
            sorted(
                ((k, adapters[v]) for k, adapters in enumerate(by_slot)),
                key=lambda pair: model.inputs.index(pair[1].port.tensor),
            )
            for v, model in enumerate(models)
        ]
        adapters = [adapter for each in self._adapters for _, adapter in each]
        if flagged and not any(a.normalization or a.swaps_channels for a in adapters):
            raise Refusal(
                "--normalize, --mean, --std and --bgr are for images, and the model takes none.", "Leave them out."
            )
        self.notes += [note for each in self._images.values() for note in each.notes]
        self.notes += self._caveats(adapters) + _without_effect(inputs, gatherer.kinds, preprocess is not None)

    @property
    def _shown(self) -> int | None:
        """The position of the slot whose images the answers are about: one that was given, if any was."""
        found = [k for k, s in enumerate(self.slots) if s.baseline.layout and not s.baseline.open and not _is_mask(s)]
        found = [k for k in found if k in self._images or len(self.slots[k].baseline.sizes) == 4]
        return min(found, key=lambda k: not self.slots[k].column.count, default=None)

    def _find_geometry(self) -> dict[int, Geometry]:
        if (shown := self._shown) is None or not all(p.layout and not p.open for p in self.slots[shown].ports):
            return {}
        unfed = [k for k, slot in enumerate(self.slots) if not slot.column.count and k != shown]
        return {k: found for k in unfed if (found := Geometry.of(self.slots[k], self.slots[shown]))}

    def _adapters_for(self, k: int) -> list[Adapter]:
        slot, images, inputs = self.slots[k], self._images.get(k), self._inputs
        if k in self._geometry:
            return [Adapter(slot, variant) for variant in range(len(slot.ports))]
        if images is None:
            _require_same_size(slot)
        pixels = self._arrays_are_pixels
        takers = [bool(images or (pixels and port.layout and len(port.sizes) == 4)) for port in slot.ports]
        configs = [
            each.normalization if each else None for each in (images.configs if images else [None] * len(takers))
        ]
        choice = normalization.Choice(slot, inputs, self._own, configs) if any(takers) else None
        return [
            Adapter(slot, variant, images, choice.of(variant), normalizes_arrays=pixels)
            if choice and takers[variant]
            else Adapter(slot, variant, bgr=bool(port.layout and (inputs.bgr if own.bgr is None else own.bgr)))
            for variant, (port, own) in enumerate(zip(slot.ports, self._own, strict=True))
        ]

    def keep(self, places: Sequence[int]) -> None:
        self.kept, self.count = places, len(places)

    def name(self, index: int) -> str:
        return self._longest.name(self.kept[index]) if self._given else f"generated {self.kept[index]}"

    def content(self, index: int) -> tuple[str, ...]:
        """Return a key that is equal for duplicate samples. An input with one value for all samples is ignored."""
        varied = (slot.column for slot in self._given if slot.column.count == self._longest.count)
        return tuple(content_of(column.name(self.kept[index])) for column in varied) or (self.name(index),)

    @property
    def distinct(self) -> list[int]:
        """The indices of the samples, without duplicates of earlier ones."""
        return sorted({self.content(index): index for index in reversed(range(self.count))}.values())

    def indices_in(self, portion: Portion | None) -> list[int]:
        """Return the indices of a portion's samples, or of all samples for None.

        Duplicates are left out of the split, so that no two portions share a sample.
        """
        if portion is None:
            return list(range(self.count))
        distinct = self.distinct
        return [distinct[k] for k in portion.indices(len(distinct))]

    @property
    def _longest(self) -> Column:
        return max(self._given, key=lambda slot: slot.column.count).column

    def image(self, variant: int, sample: int | None = None) -> tuple[int, int, int] | None:
        """Return the height, width and channels of the variant's image input, or None if it has none.

        Where samples differ in shape, they are those of `sample`, or else of the first that was given.
        """
        if (k := self._shown) is None or (port := self.slots[k].ports[variant]).layout is None:
            return None
        size = self._framed(variant, self.kept[sample]).size if sample is not None and port.varying else size_of(port)
        return size[1], size[0], port.layout.size(port.sizes, "C") or 1

    def view(self, sample: int) -> View:
        """Return the part of the sample's image that the baseline's input shows."""
        return WHOLE if self._shown is None else self._framed(0, self.kept[sample]).view

    def _framed(self, variant: int, index: int, value: Value | None = None) -> Framed:
        """Return how a sample lies in a variant's image input. `value` saves reading it again."""
        k = self._shown
        assert k is not None
        slot, port = self.slots[k], self.slots[k].ports[variant]
        source, position = slot.column.locate(index) if slot.column.count else (None, 0)
        if isinstance(source, ImageFile | VideoFile):
            image, images = value.size if isinstance(value, Image.Image) else source.size, self._images[k]
            return Framed(image, images.size(variant, image), images.chosen[variant].framing)
        size = size_of(port)
        if source and port.varying:
            size = size_of(slot.baseline, np.asarray(source.read(position) if value is None else value).shape)
        # The flags say what the user's function does to an image. An array goes into the model as it is.
        if source and self._inputs.preprocess and is_image(name := source.name(position)):
            return Framed(image_size(name), size, framing.from_flags(self._inputs.resize, self._inputs.roi))
        return Framed(size, size, Framing())

    def as_framed(self, index: int, longer_side: int) -> Image.Image | None:
        """Return the part of the sample's image that the baseline gets, in the input's aspect ratio."""
        if (k := self._shown) is None or not self.slots[k].column.count:
            return None
        source, position = self.slots[k].column.locate(self.kept[index])
        if not isinstance(image := source.read(position), Image.Image):
            return None
        framed = self._framed(0, self.kept[index], image)
        width, height = (max(1, round(side * longer_side / max(framed.size))) for side in framed.size)
        return framed.framing.preview(image, framed.size, (width, height))

    def sample(self, index: int) -> list[list[Array]]:
        """Return a sample's input tensors for each variant."""
        return self.tensors(self.kept[index])

    def tensors(self, index: int) -> list[list[Array]]:
        """Return the same by the sample's index among all that were given, whether it is in use or not."""
        if self._memory is not None and index in self._memory:
            return [list(self._memory[index]) for _ in self._adapters]
        values = self._read(index)
        found = [self._adapted(variant, adapters, index, values) for variant, adapters in enumerate(self._adapters)]
        if self._memory is not None and (len(self._memory) + 1) * sum(v.nbytes for v in found[0]) <= REMEMBERED_BYTES:
            self._memory[index] = found[0]
        return found

    def remember_in(self, memory: Memory) -> None:
        """Share the tensors with other feeds of the same samples, if all variants take the same unquantized ones."""
        taken = {
            tuple((p.tensor.name, p.tensor.dtype, p.sizes) for p in self.ports(k)) for k in range(len(self._adapters))
        }
        if len(taken) == 1 and not any(port.tensor.real_range for port in self.ports(0)):
            self._memory = memory

    def _read(self, index: int) -> dict[int, tuple[Value, str]]:
        values = {}
        for k, slot in enumerate(self.slots):
            if k not in self._geometry:
                source, position = (self._generators[k], index) if k in self._generators else slot.column.locate(index)
                values[k] = source.read(position), source.name(position)
        return values

    def _adapted(
        self, variant: int, adapters: list[tuple[int, Adapter]], index: int, values: dict[int, tuple[Value, str]]
    ) -> list[Array]:
        tensors = []
        for k, adapter in adapters:
            if k in self._geometry:
                image, name = values[self._shown or 0]
                framed = self._framed(variant, index, image)
                tensors.append(adapter.store(self._geometry[k].value(variant, framed), name))
            else:
                tensors.append(adapter(*values[k]))
        return tensors

    @property
    def guess(self) -> Normalization | None:
        """The normalization of the baseline's images, if they were given and it is a guess."""
        chosen = (a.normalization for k, a in self._adapters[0] if a.images and k not in self._generators)
        return next((each for each in chosen if each and normalization.is_guess(each)), None)

    def normalized_as(self, index: int, choices: Sequence[Normalization]) -> list[list[Array]]:
        """Return a sample's tensors for the baseline, once with each of these in place of the guess."""
        values, guess, found = self._read(self.kept[index]), self.guess, []
        for choice in choices:
            adapters = [(k, copy.copy(adapter)) for k, adapter in self._adapters[0]]
            for _, adapter in adapters:
                if adapter.normalization == guess:
                    adapter.normalization = choice
            found.append(self._adapted(0, adapters, self.kept[index], values))
        return found

    def ports(self, variant: int) -> list[Port]:
        return [adapter.port for _, adapter in self._adapters[variant]]

    def shapes(self, variant: int) -> list[tuple[int, ...]]:
        """Return the inputs' shapes. Where samples differ in shape, these are one sample's."""
        return [port.sizes for port in self.ports(variant)]

    @property
    def shapes_vary(self) -> bool:
        return any(slot.baseline.varying for slot in self.slots)

    def describe_inputs(self, variant: int) -> list[str]:
        fillers = self._geometry | {k: each for k, each in self._generators.items() if not each.images}
        return [
            adapter.describe() + (f", {fillers[k].describe()}" if k in fillers else "")
            for k, adapter in self._adapters[variant]
        ]

    def describe(self) -> str:
        if self.generated:
            return f"{self.count} generated samples"
        kinds: Counter[str] = Counter()
        for source in self._longest.sources:
            kinds[source.kind] += source.count
        some = f"{self.count:,} of " if self.count < self._longest.count else ""
        return some + " and ".join(f"{count:,} {plural(kind, count)}" for kind, count in kinds.items())

    def clipping(self, variant: int) -> list[Note]:
        """Return a note for each input whose quantization clipped a notable share of the values read so far."""
        notes = []
        for _, adapter in self._adapters[variant]:
            tensor, share = adapter.port.tensor, adapter.clipped / max(adapter.values, 1)
            if share >= NOTABLE_CLIPPING:
                held = "{:.3g}..{:.3g}".format(*tensor.real_range) if tensor.real_range else "its range"
                message = (
                    f"{share:.1%} of the values for {tensor.name} lie outside {held}, all that it can hold, and were "
                    "clipped. Check the normalization, or calibrate on data like this."
                )
                notes.append(Note("inputs-clipped", message))
        return notes

    def _caveats(self, adapters: list[Adapter]) -> list[Note]:
        if self.generated:
            message = "Generated data can hide faults that real data shows. Give your own with --inputs."
            return [Note("generated-data", message)]
        notes = []
        if self._generators:
            names = listing(self.slots[k].name for k in self._generators)
            notes.append(Note("generated-data", f"No data was given for {names}, so it was generated."))
        chosen = [adapter.normalization for adapter in adapters if adapter.normalization]
        if guess := next((each for each in chosen if each.source == normalization.GUESS.source), None):
            low, high = normalization.value_range(guess)
            message = (
                f"The model does not say what pixel values it expects, so it got {low:.3g}..{high:.3g}. "
                "If that is wrong, set --normalize, or --mean and --std."
            )
            notes.append(Note("normalization-guessed", message))
        elif guess := next(filter(normalization.is_guess, chosen), None):
            message = (
                f"The model does not say what pixel values it expects, so it got {normalization.describe(guess)}. "
                "That cannot show whether the right ones were built in. To check, set --normalize, or --mean and --std."
            )
            notes.append(Note("normalization-guessed", message))
        return notes


def _is_mask(slot: Slot) -> bool:
    return not slot.column.count and plain_name(slot.name).lower() == PIXEL_MASK


def _may_take_images(slot: Slot) -> bool:
    """Return whether the slot has images, or has no samples and the layout for generated ones."""
    if slot.column.count:
        return any(source.kind in ("image", "frame") for source in slot.column.sources)
    named_otherwise = MASK.search(slot.name) or STATE.search(slot.name)
    return not named_otherwise and all(port.layout and "C" in port.layout.axes for port in slot.ports)


def _without_effect(inputs: Inputs, kinds: set[str], preprocessed: bool) -> list[Note]:
    framed = bool(kinds & {"image", "video"}) and not preprocessed
    unused = {
        "--frames": inputs.frames is not None and "video" not in kinds,
        "--roi": inputs.roi and not framed,
        "--resize": inputs.resize not in (None, "stretch") and (not framed or inputs.roi),
        "--sample-rate": inputs.sample_rate and "sound" not in kinds,
        "--window": inputs.window and "sound" not in kinds,
        "--hop": inputs.hop and "sound" not in kinds,
        "--context": inputs.context and "sound" not in kinds,
        "--tokenizer": inputs.tokenizer and "text" not in kinds,
        "--prompt-tokens": inputs.prompt_tokens,
        "--new-tokens": inputs.new_tokens,
        "--check-tokens": inputs.check_tokens,
    }
    flags = [flag for flag, given in unused.items() if given]
    return [Note("flags-unused", f"{listing(flags)} had no effect on these inputs.")] if flags else []


def _sample_count(given: list[Slot]) -> int:
    counts = {slot.column.count for slot in given}
    if len(counts - {1}) > 1:
        raise Refusal(
            f"The inputs have different numbers of samples: {listing(f'{s.name} {s.column.count}' for s in given)}.",
            "Give each input the same number, or one value for all samples.",
        )
    return max(counts, default=SAMPLES)


def _require_same_size(slot: Slot) -> None:
    for port in slot.ports:
        if slot.baseline.order_to(port) is None:
            first = slot.baseline
            raise Refusal(
                f"{Path(first.model.path).name} takes {first.tensor.shape_text}, "
                f"and {Path(port.model.path).name} takes {port.tensor.shape_text}.",
                UNRELATED,
            )
