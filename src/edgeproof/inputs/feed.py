"""Feeds a group's samples to its variants.

Each sample is read on demand, once, and adapted to every variant.
"""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from edgeproof.errors import Refusal, listing, plural
from edgeproof.formats.description import Model
from edgeproof.inputs import image_to_tensor, normalization
from edgeproof.inputs.arrays import Expected
from edgeproof.inputs.files import content_of
from edgeproof.inputs.gather import Gatherer
from edgeproof.inputs.generated import SAMPLES, Generated
from edgeproof.inputs.image_to_tensor import Adapter
from edgeproof.inputs.images import ImageFile
from edgeproof.inputs.labels.images import WHOLE, View, is_image, view_of
from edgeproof.inputs.shipped import Shipped
from edgeproof.inputs.slots import UNRELATED, Array, Column, Port, Slot, make_slots, require_sizes
from edgeproof.inputs.video import VideoFile
from edgeproof.notes import Note
from edgeproof.plugins import UserFunction
from edgeproof.schema.plan import Inputs
from edgeproof.schema.values import Portion

NOTABLE_CLIPPING = 0.001


class Feed:
    def __init__(
        self,
        models: Sequence[Model],
        inputs: Inputs,
        seed: int,
        preprocess: UserFunction | None = None,
        shipped: Sequence[Shipped] = (),
    ) -> None:
        """Find the samples, and fix the inputs' shapes. `shipped` has the side files of each model."""
        self._inputs, flags = inputs, normalization.from_flags(inputs)
        self.slots, self.expected = make_slots(models, inputs.shapes, shipped), Expected(models[0])
        gatherer = Gatherer(self.slots, inputs, self.expected)
        self.notes = gatherer.gather(preprocess)
        self.stream = gatherer.stream
        self.has_video = "video" in gatherer.kinds
        require_sizes(self.slots)
        self._given = [slot for slot in self.slots if slot.column.count]
        self.generated = not self._given
        self.count = _sample_count(self._given)
        # The indices of the samples in use, among all that were given.
        self.kept: Sequence[int] = range(self.count)
        self._generators = {k: Generated(slot, [seed, k]) for k, slot in enumerate(self.slots) if not slot.column.count}
        takes_images = [
            self._generators[k].images
            if k in self._generators
            else any(s.kind in ("picture", "frame") for s in slot.column.sources)
            for k, slot in enumerate(self.slots)
        ]
        for slot, as_images in zip(self.slots, takes_images, strict=True):
            if not as_images:
                _require_same_size(slot)
        # For each variant, its adapters in the order of its own inputs, each with its slot's position.
        self._adapters = [
            sorted(
                ((k, Adapter(slot, slot.ports[v], inputs, takes_images[k])) for k, slot in enumerate(self.slots)),
                key=lambda pair: model.inputs.index(pair[1].port.tensor),
            )
            for v, model in enumerate(models)
        ]
        adapters = [adapter for each in self._adapters for _, adapter in each]
        if (flags or inputs.bgr) and not any(a.normalization or a.swaps_channels for a in adapters):
            raise Refusal(
                "--normalize, --mean, --std and --bgr are for pictures, and the model takes none.", "Leave them out."
            )
        self.notes += self._caveats(adapters) + _without_effect(inputs, gatherer.kinds, preprocess is not None)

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
        for _, adapter in self._adapters[variant]:
            port = adapter.port
            if port.layout and (len(port.sizes) == 4 or adapter.images):
                shape = port.sizes
                if sample is not None and port.varying:
                    source, position = adapter.slot.column.locate(self.kept[sample])
                    if isinstance(source, ImageFile | VideoFile):
                        shape = adapter.shape_for(source.size)
                    else:
                        shape = adapter(source.read(position), source.name(position)).shape
                height, width, channels = (port.layout.size(shape, axis) or 1 for axis in "HWC")
                return height, width, channels
        return None

    def view(self, sample: int) -> View:
        """Return the part of the sample's image that the baseline's input shows."""
        name, size = self.name(sample), self.image(0, sample)
        # An array goes into the model as it is.
        if size is None or not (is_image(name) or self.has_video):
            return WHOLE
        return view_of(name, (size[1], size[0]), self._inputs)

    def as_framed(self, index: int, longer_side: int) -> Image.Image | None:
        """Return the part of the sample's image that the baseline gets, in the input's aspect ratio."""
        size = self.image(0, index)
        for slot in (slot for slot in self._given if slot.baseline.layout):
            source, position = slot.column.locate(self.kept[index])
            if size and isinstance(image := source.read(position), Image.Image):
                height, width = (max(1, round(side * longer_side / max(size[:2]))) for side in size[:2])
                return image_to_tensor.framed(image, (width, height), self._inputs.resize, self._inputs.roi)
        return None

    def sample(self, index: int) -> list[list[Array]]:
        """Return a sample's input tensors for each variant."""
        return self.tensors(self.kept[index])

    def tensors(self, index: int) -> list[list[Array]]:
        """Return the same by the sample's index among all that were given, whether it is in use or not."""
        values = []
        for k, slot in enumerate(self.slots):
            source, position = (self._generators[k], index) if k in self._generators else slot.column.locate(index)
            values.append((source.read(position), source.name(position)))
        return [[adapter(*values[k]) for k, adapter in adapters] for adapters in self._adapters]

    def ports(self, variant: int) -> list[Port]:
        return [adapter.port for _, adapter in self._adapters[variant]]

    def shapes(self, variant: int) -> list[tuple[int, ...]]:
        """Return the inputs' shapes. Where samples differ in shape, these are one sample's."""
        return [port.sizes for port in self.ports(variant)]

    @property
    def shapes_vary(self) -> bool:
        return any(slot.baseline.varying for slot in self.slots)

    def describe_inputs(self, variant: int) -> list[str]:
        return [
            adapter.describe()
            + (f", {self._generators[k].describe()}" if k in self._generators and not adapter.images else "")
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
        return notes


def _without_effect(inputs: Inputs, kinds: set[str], preprocessed: bool) -> list[Note]:
    framed = bool(kinds & {"picture", "video"}) and not preprocessed
    unused = {
        "--frames": inputs.frames is not None and "video" not in kinds,
        "--roi": inputs.roi and not framed,
        "--resize": inputs.resize != "stretch" and (not framed or inputs.roi),
        "--sample-rate": inputs.sample_rate and "sound" not in kinds,
        "--tokenizer": inputs.tokenizer and "text" not in kinds,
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
