"""A slot is one input of the model: the tensor that it is in each variant, and that tensor's shape in this run."""

import math
import re
import shlex
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from numpy.typing import NDArray
from PIL.Image import Image

from edgeproof.errors import Refusal, listing, suggest
from edgeproof.formats.base import format_named
from edgeproof.formats.description import Model, Shape, Tensor
from edgeproof.inputs.shipped import Shipped

# Layouts: which inputs are images, and how one variant's axis order maps to another's.

NOT_A_BATCH = re.compile(r"seq|len|time|frame|height|width|point|node|token", re.I)
# Likeliest first, which settles shapes such as 1x3x4x4.
CHANNELS = (3, 1, 4)
CHANNELS_FIRST, CHANNELS_LAST = (0, 3, 1, 2), (0, 2, 3, 1)


@dataclass(frozen=True)
class Layout:
    axes: str

    def size(self, shape: Shape, axis: str) -> int | None:
        return shape[self.axes.index(axis)] if axis in self.axes else 1


def image_layout(shape: Shape | None, model_format: str = "tflite") -> Layout | None:
    """Guess an image's layout from a shape, or return None. The format only breaks a tie, such as 1x3x3x3."""
    if shape is None or len(shape) not in (3, 4):
        return None
    if len(shape) == 3 and shape[0] in (1, None) and shape[2] != 3:
        return Layout("NHW")
    batch = "N" * (len(shape) - 3)
    choices = [(shape[-1], batch + "HWC"), (shape[-3], batch + "CHW")]
    if not format_named(model_format).channels_last:
        choices.reverse()
    return next((Layout(axes) for count in CHANNELS for size, axes in choices if size == count), None)


def with_batch_of_one(tensor: Tensor) -> Shape | None:
    """Return the tensor's shape, with a dynamic batch dimension set to 1."""
    if not tensor.shape:
        return tensor.shape
    names = tensor.axis_names or ("",) * len(tensor.shape)
    named = any("batch" in name.lower() for name in names)
    first_is_batch = not named and not NOT_A_BATCH.search(names[0])
    return tuple(
        1 if size is None and ("batch" in name.lower() or (axis == 0 and first_is_batch)) else size
        for axis, (size, name) in enumerate(zip(tensor.shape, names, strict=True))
    )


def batch_axes(tensors: Sequence[Tensor], shapes: Sequence[Shape]) -> list[int | None]:
    """Return each input's dynamic batch axis, or None where it has none or `shapes` does not set it to 1."""
    found = []
    for tensor, shape in zip(tensors, shapes, strict=True):
        sizes = zip(tensor.shape or (), with_batch_of_one(tensor) or (), shape, strict=False)
        found.append(next((axis for axis, each in enumerate(sizes) if each == (None, 1, 1)), None))
    return found


def matches(shape: Shape, wanted: Shape | None) -> bool:
    return wanted is None or (
        len(shape) == len(wanted)
        and all(None in pair or pair[0] == pair[1] for pair in zip(shape, wanted, strict=True))
    )


def permuted(shape: Shape, order: tuple[int, ...]) -> Shape:
    return tuple(shape[axis] for axis in order)


def squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def axis_order(shape: Shape, shape_format: str, wanted: Shape | None, wanted_format: str) -> tuple[int, ...] | None:
    """Return the transposition from one variant's tensor to another's, ignoring axes of size 1, or None."""
    same = tuple(range(len(shape)))
    orders = [same]
    source, target = image_layout(shape, shape_format), image_layout(wanted, wanted_format)
    if source and target and sorted(source.axes) == sorted(target.axes):
        orders.insert(0, tuple(source.axes.index(axis) for axis in target.axes))
    # Converters move the channels of any tensor with three or more axes.
    if len(shape) > 2:
        orders += [(0, *same[2:], 1), (0, same[-1], *same[1:-1])]
    for order in orders:
        if matches(permuted(shape, order), wanted):
            return order
    return same if wanted is not None and None not in wanted and squeezed(shape) == squeezed(wanted) else None


def shape_text(shape: Shape) -> str:
    return "x".join("?" if size is None else str(size) for size in shape) or "scalar"


# The values that the user gave for one input, read one sample at a time.

Array = NDArray[Any]
# An image is RGB at its own size. An array has the shape of the baseline's input.
Value = Image | Array


def shapes_text(shapes: Iterable[tuple[int, ...]]) -> str:
    """Return a sample's shapes, each once, without those of its scalars."""
    return " + ".join(dict.fromkeys(shape_text(shape) for shape in shapes if shape)) or "scalar"


class Source(Protocol):
    """The samples of one file."""

    @property
    def count(self) -> int: ...

    @property
    def kind(self) -> str:
        """What messages call its samples, such as "frame"."""

    def name(self, index: int) -> str: ...

    def read(self, index: int) -> Value: ...


@runtime_checkable
class Audible(Protocol):
    """A source whose samples are pieces of a recording."""

    def seconds(self, index: int) -> float:
        """Return how much new audio a sample holds: without its padding, and without what the one before it had."""


class Column:
    """All the samples for one input, from its sources in order."""

    def __init__(self) -> None:
        self.sources: list[Source] = []
        self._starts: list[int] = []
        self.count = 0

    def add(self, source: Source) -> None:
        self.sources.append(source)
        self._starts.append(self.count)
        self.count += source.count

    def name(self, sample: int) -> str:
        source, index = self.locate(sample)
        return source.name(index)

    def locate(self, sample: int) -> tuple[Source, int]:
        """Return a sample's source and its index there. A column with one value serves every sample."""
        sample %= self.count
        position = bisect_right(self._starts, sample) - 1
        return self.sources[position], sample - self._starts[position]


MAX_ELEMENTS = 2**28
UNRELATED = "Files given together must be variants of one model. Run unrelated models one at a time."


@dataclass
class Port:
    """A slot in one variant. `shape` has None for the dynamic dimensions that are not fixed yet."""

    model: Model
    tensor: Tensor
    shape: Shape | None
    shipped: Shipped
    # For each axis along which samples differ, the least and the greatest size so far. `shape` is then one sample's.
    varying: dict[int, tuple[int, int]] = field(default_factory=dict)

    @property
    def sizes_text(self) -> str:
        return (
            "x".join(
                "({}..{})".format(*self.varying[axis]) if axis in self.varying else str(size)
                for axis, size in enumerate(self.sizes)
            )
            or "scalar"
        )

    @property
    def layout(self) -> Layout | None:
        return image_layout(self.shape, self.model.format)

    @property
    def sizes(self) -> tuple[int, ...]:
        assert self.shape is not None and None not in self.shape
        return tuple(size or 0 for size in self.shape)

    @property
    def open(self) -> bool:
        return self.shape is None or None in self.shape

    def order_to(self, other: "Port") -> tuple[int, ...] | None:
        return axis_order(self.shape or (), self.model.format, other.shape, other.model.format)

    def fill(self, shape: Shape) -> None:
        """Fill in the dynamic dimensions from a matching shape."""
        self.shape = tuple(a or b for a, b in zip(self.shape or shape, shape, strict=True))


@dataclass
class Slot:
    ports: list[Port]
    column: Column = field(default_factory=Column)
    # The baseline's shape before any sample was seen. It has None where neither --shape nor a variant fixes a size.
    wanted: Shape | None = None
    _sampled: bool = False

    @property
    def baseline(self) -> Port:
        return self.ports[0]

    @property
    def name(self) -> str:
        return self.baseline.tensor.name

    def answers_to(self, name: str) -> bool:
        return any(plain_name(name) in (plain_name(p.tensor.name), plain_name(p.tensor.tensor)) for p in self.ports)

    def share_sizes(self) -> None:
        """Copy the dimensions that one variant has fixed to the variants in which they are still dynamic."""
        for source in self.ports:
            for target in self.ports:
                order = source.order_to(target) if target.open and not source.open else None
                if order is not None:
                    target.fill(permuted(source.sizes, order))

    def settle(self, size: int) -> None:
        """Set every remaining dynamic dimension to `size`."""
        self.baseline.shape = tuple(each or size for each in self.baseline.shape or ())
        self.share_sizes()

    def take_shape(self, shape: tuple[int, ...], source: str) -> None:
        """Take the shape of some arrays that `source` gives. The first to come fixes the dynamic dimensions."""
        if self._sampled:
            self.vary(shape, source)
        elif self.baseline.shape != shape:
            for port in self.ports:
                port.shape = (None,) if port.tensor.shape == (None,) else port.shape
            self.baseline.shape = shape
            self.share_sizes()
        for port in self.ports:
            if self.baseline.order_to(port) is None:
                raise Refusal(
                    f"{source} fits {self.baseline.model.path}, but {port.model.path} takes {port.tensor.shape_text}.",
                    "Only images can be resized for each variant.",
                )
        self._sampled = True

    def vary(self, shape: tuple[int, ...], source: str) -> None:
        """Record that the sample `source` has this shape in the baseline, once the dynamic dimensions are fixed."""
        if shape == self.baseline.sizes:
            return
        if len(shape) != len(self.baseline.sizes) or not 0 < math.prod(shape) <= MAX_ELEMENTS:
            raise Refusal(
                f"{source} would make the input {self.name} {shape_text(shape)}.",
                f"Give samples with {len(self.baseline.sizes)} axes and from 1 to {MAX_ELEMENTS:,} values.",
            )
        for port in self.ports:
            own = permuted(shape, self.baseline.order_to(port) or tuple(range(len(shape))))
            if not matches(own, port.tensor.shape):
                raise Refusal(
                    f"{source} fits {self.baseline.model.path}, but {port.model.path} takes {port.tensor.shape_text}.",
                    "Give samples of one shape, or export both files with the same dynamic dimensions.",
                )
            for axis, (size, usual) in enumerate(zip(own, port.sizes, strict=True)):
                if size and size != usual:
                    least, most = port.varying.get(axis, (usual, usual))
                    port.varying[axis] = min(least, size), max(most, size)


def plain_name(name: str) -> str:
    """Return a name without what converters add to it, and without characters that a file name cannot hold."""
    return re.sub(r"[^\w.-]+", "_", re.sub(r"^serving_default_(.*?)([:_]0)?$|(:0)?(_int8)?$", r"\1", name))


def find_slot(slots: Sequence[Slot], name: str) -> Slot | None:
    exact = (slot for slot in slots if slot.name == name)
    return next(exact, None) or next((slot for slot in slots if slot.answers_to(name)), None)


def make_slots(
    models: Sequence[Model], shapes: Mapping[str, tuple[int, ...]], shipped: Sequence[Shipped] = ()
) -> list[Slot]:
    shipped = shipped or [Shipped(model.path) for model in models]
    for model in models:
        for tensor in model.inputs:
            if not re.fullmatch(r"(float|u?int)(16|32|64)|u?int8|bool|string", tensor.dtype):
                raise Refusal(
                    f"The input {tensor.name} of {model.path} is of the type {tensor.dtype}, which cannot be fed.",
                    "Export the model with plain tensors as its inputs.",
                )
    slots = [Slot([_port(models[0], tensor, shipped[0])]) for tensor in models[0].inputs]
    for model, own in zip(models[1:], shipped[1:], strict=True):
        for slot, port in zip(slots, _paired_ports(slots, models[0], model, own), strict=True):
            slot.ports.append(port)
    for name, shape in shapes.items():
        _apply_shape(slots, name, shape)
    for slot in slots:
        slot.share_sizes()
        slot.wanted = slot.baseline.shape
    return slots


def _port(model: Model, tensor: Tensor, shipped: Shipped) -> Port:
    return Port(model, tensor, with_batch_of_one(tensor), shipped)


def _paired_ports(slots: list[Slot], baseline: Model, model: Model, shipped: Shipped) -> list[Port]:
    """Return the model's inputs in the baseline's order: matched by name, and the rest by a shape that only one has."""
    if len(model.inputs) != len(slots):
        raise Refusal(f"{baseline.path} has {len(slots)} inputs, and {model.path} has {len(model.inputs)}.", UNRELATED)
    free = [_port(model, tensor, shipped) for tensor in model.inputs]
    paired: dict[int, Port] = {}
    rules: tuple[Callable[[Slot, Port], bool], ...] = (
        lambda slot, port: slot.name == port.tensor.name,
        lambda slot, port: slot.answers_to(port.tensor.name) or slot.answers_to(port.tensor.tensor),
        lambda slot, port: slot.baseline.order_to(port) is not None,
        lambda slot, port: True,
    )
    for rule in rules:
        for index, slot in enumerate(slots):
            fitting = [port for port in free if rule(slot, port)]
            if index not in paired and len(fitting) == 1:
                paired[index] = fitting[0]
                free.remove(fitting[0])
    if free:
        raise Refusal(
            f"Cannot tell which of the inputs {listing(port.tensor.name for port in free)} of {model.path} "
            f"is which in {baseline.path}.",
            "Export both with the same input names.",
        )
    return [paired[index] for index in range(len(slots))]


def _apply_shape(slots: list[Slot], name: str, shape: tuple[int, ...]) -> None:
    names = [slot.name for slot in slots]
    slot = find_slot(slots, name) if name or len(slots) != 1 else slots[0]
    if slot is None:
        problem = f"names {name!r}, which is no input of the model" if name else "needs NAME= before the sizes"
        raise Refusal(f"--shape {problem}.", suggest(name, names))
    fitting = [port for port in slot.ports if matches(shape, port.tensor.shape)]
    if not fitting:
        raise Refusal(
            f"--shape {shape_text(shape)} does not fit the input {slot.name}, "
            f"which is {slot.baseline.tensor.shape_text} in {slot.baseline.model.path}.",
            "Only dynamic dimensions can be chosen; repeat the fixed ones.",
        )
    for port in slot.ports:
        port.shape = port.tensor.shape
    fitting[0].shape = shape
    slot.share_sizes()


def require_sizes(slots: Sequence[Slot]) -> None:
    """Refuse inputs that still have dynamic dimensions, or that are empty or too large."""
    unsettled = [port for slot in slots if (port := next((p for p in slot.ports if p.open), None))]
    if unsettled:
        described = ", ".join(f"{port.tensor.name} {port.tensor.shape_text}" for port in unsettled)
        flags = " ".join(f"--shape {shlex.quote(f'{port.tensor.name}={_example(port)}')}" for port in unsettled)
        raise Refusal(
            f"{Path(unsettled[0].model.path).name} leaves sizes open: {described}.",
            f"Give data with --inputs, or add the sizes that you will use, for example: {flags}",
        )
    for port in (port for slot in slots for port in slot.ports):
        if not 0 < math.prod(port.sizes) <= MAX_ELEMENTS:
            raise Refusal(
                f"The input {port.tensor.name} of {port.model.path} would be {shape_text(port.sizes)}.",
                f"An input needs from 1 to {MAX_ELEMENTS:,} values.",
            )


def _example(port: Port) -> str:
    if port.shape is None:
        return "1x3x224x224"
    last = len(port.shape) - 1
    usual = [224 if len(port.shape) == 4 else 128 if axis == last else 1 for axis in range(last + 1)]
    return shape_text(tuple(size or guess for size, guess in zip(port.shape, usual, strict=True)))
