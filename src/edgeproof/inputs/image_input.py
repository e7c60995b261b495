"""An input that takes images: how each variant frames them, and at what size each image is fed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from edgeproof.errors import listing
from edgeproof.formats.base import format_of
from edgeproof.inputs import framing, images, video
from edgeproof.inputs.files import files_in
from edgeproof.inputs.framing import Framing, Resize, Size, size_text
from edgeproof.inputs.image_configs.base import ImageConfig
from edgeproof.inputs.image_configs.finding import find_config
from edgeproof.inputs.images import ImageFile
from edgeproof.inputs.normalization import lent_by
from edgeproof.inputs.slots import Port, Slot
from edgeproof.inputs.video import VideoFile
from edgeproof.notes import Note
from edgeproof.schema.plan import Inputs, VariantInputs

# Networks that halve an image five or six times need sides that are multiples of these.
STRIDES = (32, 64)
# An image at its own size is scaled down to this many pixels, which a frame of 1920x1080 just keeps.
MOST_PIXELS = 2**21
# A size that no halving divides, which shows whether a graph takes any size.
AWKWARD: Size = (333, 247)
# What a dynamic input's size follows from when the images are generated.
GENERATED: Size = (256, 256)


def assume_colour(slots: Sequence[Slot], inputs: Inputs) -> None:
    """Give three channels to an input whose channels are dynamic too, as Optimum exports them, if it gets images."""
    four = [slot for slot in slots if len(slot.wanted or ()) == 4]
    slot = next((slot for slot in four if _channel_axis(slot.baseline) is not None), None)
    if slot is None or inputs.preprocess or any(slot.baseline.layout for slot in four):
        return
    if any(map(_holds_images, inputs.paths)) or (not inputs.paths and _is_described(slot.baseline)):
        for port in slot.ports:
            if port.layout is None and (axis := _channel_axis(port)) is not None:
                port.fill(tuple(3 if k == axis else None for k in range(4)))
        slot.share_sizes()
        slot.wanted = slot.baseline.shape


def _channel_axis(port: Port) -> int | None:
    if port.shape is None or len(port.shape) != 4:
        return None
    named = (axis for axis, name in enumerate(port.tensor.axis_names) if "chan" in name.lower())
    axis = next(named, 3 if format_of(port.model).channels_last else 1)
    return axis if axis in (1, 3) and port.shape[axis] is None else None


def _holds_images(path: str) -> bool:
    place = Path(path if Path(path).exists() else path.partition("=")[2] or path).expanduser()
    suffixes = images.SUFFIXES | video.SUFFIXES
    return place.exists() and any(Path(file).suffix.lower() in suffixes for file in files_in(place))


def _is_described(port: Port) -> bool:
    return bool(port.shipped.config("preprocessor_config.json").get("size"))


def size_of(port: Port, shape: tuple[int, ...] | None = None) -> Size:
    assert port.layout is not None
    return port.layout.size(shape or port.sizes, "W") or 1, port.layout.size(shape or port.sizes, "H") or 1


def shape_at(port: Port, size: Size) -> tuple[int, ...]:
    """Return the port's shape with this width and height. Another dynamic dimension is 1."""
    assert port.layout is not None and port.shape is not None
    sides = {"W": size[0], "H": size[1]}
    return tuple(sides.get(axis, own or 1) for own, axis in zip(port.shape, port.layout.axes, strict=True))


@dataclass(frozen=True)
class Chosen:
    """A variant's framing. `published` is what its config asks for, or the config that it borrows."""

    framing: Framing
    published: Framing | None
    source: str


class ImageInput:
    def __init__(self, slot: Slot, inputs: Inputs, own: Sequence[VariantInputs]) -> None:
        self.slot, self._inputs = slot, inputs
        self._files = [source for source in slot.column.sources if isinstance(source, ImageFile | VideoFile)]
        found = [find_config(port) if port.layout else (None, []) for port in slot.ports]
        self.configs = [config for config, _ in found]
        self.chosen = [self._choose(variant, own) for variant in range(len(slot.ports))]
        self.notes: list[Note] = []
        # From an image's size to the input's, where the images decide that.
        self._sizing: Callable[[Size], Size] | None = None
        if slot.baseline.open:
            self._size_by_images()
        self._note_unused([problems for _, problems in found])

    def _lender(self, variant: int) -> int | None:
        """Return the variant whose config frames this one's images: itself, else the baseline, else any."""
        having = [k for k, config in enumerate(self.configs) if config and config.framing]
        return variant if variant in having else next(iter(having), None)

    def _choose(self, variant: int, own: Sequence[VariantInputs]) -> Chosen:
        lender, published, source = self._lender(variant), None, ""
        if lender is not None and (config := self.configs[lender]):
            published = config.framing
            source = config.source if lender == variant else lent_by(config.source, self.slot.ports[lender])
        resize = own[variant].resize or self._inputs.resize or (None if lender == variant else own[0].resize)
        # Generated images fill the input, since padding would leave part of the model idle.
        chosen = framing.from_flags(resize, self._inputs.roi, published) if self._files else Framing()
        return Chosen(chosen, published, source)

    def size(self, variant: int, image: Size) -> Size:
        """Return the width and height of a variant's tensor for an image of this size."""
        port = self.slot.ports[variant]
        return self._sizing(image) if self._sizing and port.varying else size_of(port)

    def describe(self, variant: int) -> str | None:
        if not self._files:
            return None
        chosen, size = self.chosen[variant], size_of(self.slot.ports[variant])
        by_rule = self._sizing is not None and chosen.framing.size_for(self._files[0].size) == size
        steps = chosen.framing.steps(None if by_rule else size)
        if chosen.published is None:
            return steps
        given = "" if chosen.framing is chosen.published else " as given"
        return f"{steps}{given}, {chosen.framing.filter_name} ({chosen.source})"

    # The size of a dynamic input.

    def _size_by_images(self) -> None:
        slot, port, published = self.slot, self.slot.baseline, self.chosen[0].published
        if not self._files and published is None:
            return
        sizes = {source.size: source.path for source in self._files} or {GENERATED: "a generated image"}
        if published:
            self._sizing = lambda image: self._held(published.size_for(self._region(image)) or image)
        else:
            self._sizing, words = self._own_sizes(list(sizes))
        first = self._sizing(next(iter(sizes)))
        for each in [each for each in slot.ports if each.open and each.layout]:
            each.fill(shape_at(each, first))
        slot.share_sizes()
        for size, path in sizes.items():
            slot.vary(shape_at(port, self._sizing(size)), path)
        if not published:
            message = f"{slot.name} is {port.sizes_text}, {words}. Choose another with --shape."
            self.notes.append(Note("size-from-data", message))

    def _region(self, image: Size) -> Size:
        wide, high = self._inputs.roi[2:] or (100, 100)
        return max(1, round(image[0] * wide / 100)), max(1, round(image[1] * high / 100))

    def _held(self, size: Size, step: int = 1) -> Size:
        """Return the size in multiples of `step`. A side that the model fixes is kept, and the other follows it."""
        layout, wanted = self.slot.baseline.layout, self.slot.wanted
        assert layout is not None and wanted is not None
        width, height = layout.size(wanted, "W"), layout.size(wanted, "H")
        scale = width / size[0] if width else height / size[1] if height else 1
        across, down = (max(step, round(side * scale / step) * step) for side in size)
        return width or across, height or down

    def _own_sizes(self, sizes: list[Size]) -> tuple[Callable[[Size], Size], str]:
        """Return the rule that gives each image its own size as nearly as the graph allows, and the same in words."""
        port = self.slot.baseline

        def in_steps(step: int) -> Callable[[Size], Size]:
            return lambda image: self._held(_capped(self._region(image)), step)

        def accepts(step: int, images: Sequence[Size]) -> bool:
            shapes = dict.fromkeys(shape_at(port, in_steps(step)(image)) for image in images)
            return all(format_of(port.model).accepts(port.model, {port.tensor.tensor: shape}) for shape in shapes)

        def words(whose: str, step: int) -> str:
            capped = any(_capped(self._region(size)) != self._region(size) for size in sizes)
            limit = f", scaled down to at most {MOST_PIXELS / 1e6:.1f} million pixels" if capped else ""
            return whose + limit + (f", rounded to multiples of {step} for the model's sake" if step > 1 else "")

        trials = sizes if len(sizes) == 1 else [AWKWARD, min(sizes, key=min)]
        if step := next((step for step in (1, *STRIDES) if accepts(step, trials)), None):
            return in_steps(step), words("each image's own size", step)
        if len(sizes) > 1 and (step := next((step for step in (1, STRIDES[0]) if accepts(step, sizes[:1])), None)):
            first = in_steps(step)(sizes[0])
            return lambda _: first, words("the first image's size, since the graph does not take every size", step)
        return in_steps(STRIDES[0]), words("each image's own size", STRIDES[0])

    # What a config asks for in vain.

    def _note_unused(self, problems: list[list[str]]) -> None:
        inputs, ports, found = self._inputs, self.slot.ports, []
        for variant, port in enumerate(ports):
            lender = self._lender(variant)
            # Variants of other sizes often share one folder, and its config then serves them all.
            shares = lender not in (None, variant) and set(port.shipped.used) <= set(ports[lender or 0].shipped.used)
            if not shares:
                found += problems[variant]
            if config := self.configs[variant]:
                found += self._not_done(config, variant)
        overridden = (inputs.resize or inputs.roi) and (inputs.normalize or inputs.mean or inputs.std)
        if found and self._files and not overridden:
            fix = "Check the input's line, and set --normalize and --resize, or --preprocess, where it is wrong."
            self.notes.append(Note("config-unused", " ".join([*dict.fromkeys(found), fix])))

    def _not_done(self, config: ImageConfig, variant: int) -> list[str]:
        found = [f"{config.source} asks for {listing(config.skipped)}, which was not done."] if config.skipped else []
        used, port = self.chosen[variant].framing, self.slot.ports[variant]
        if isinstance(used, Resize) and not used.made_for and not self._sizing and not self._inputs.shapes:
            size = size_text(size_of(port))
            found.append(
                f"{config.source} keeps each image's proportions, but the input is {size}, so they are stretched."
            )
        return found


def _capped(size: Size) -> Size:
    scale = min(1, math.sqrt(MOST_PIXELS / (size[0] * size[1])))
    return max(1, int(size[0] * scale)), max(1, int(size[1] * scale))
