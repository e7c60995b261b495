"""Turns a sample into the tensor that a variant takes. An image is cropped, resized and normalized here."""

import numpy as np
from PIL import Image

from edgeproof.errors import Refusal
from edgeproof.formats.description import Normalization, Tensor
from edgeproof.inputs import normalization
from edgeproof.inputs.image_input import ImageInput, shape_at
from edgeproof.inputs.slots import Array, Slot, Value


class Adapter:
    """Turns samples into the tensor for one input of one variant, and counts the values that it had to clip."""

    def __init__(
        self,
        slot: Slot,
        variant: int,
        images: ImageInput | None = None,
        chosen: Normalization | None = None,
        normalizes_arrays: bool = False,
        bgr: bool = False,
    ) -> None:
        """`bgr` is for arrays that are not normalized. Otherwise `chosen` has the channel order."""
        self.slot, self.variant, self.port, self.images = slot, variant, slot.ports[variant], images
        self.normalization, self.normalizes_arrays, self._bgr = chosen, normalizes_arrays, bgr
        self.values = self.clipped = 0

    @property
    def swaps_channels(self) -> bool:
        return self.normalization.bgr if self.normalization else self._bgr

    def describe(self) -> str:
        port, tensor = self.port, self.port.tensor
        words = [f"{tensor.name} {port.sizes_text} {tensor.dtype}"]
        if port.layout and self.normalization:
            colours = "gray" if port.layout.size(port.sizes, "C") == 1 else "BGR" if self.swaps_channels else "RGB"
            words += [f"{port.layout.axes} {colours}", normalization.describe(self.normalization)]
            if self.images and (framed := self.images.describe(self.variant)):
                words.append(framed)
        elif self.slot.baseline.order_to(port) not in (None, tuple(range(len(self.slot.baseline.sizes)))):
            words.append("transposed from the baseline's layout")
        return ", ".join(words)

    def __call__(self, value: Value, name: str) -> Array:
        if isinstance(value, Image.Image):
            real = self._from_image(value)
            return self.store(
                np.rint(real) if "int" in self.port.tensor.dtype and not self.port.tensor.scale else real, name
            )
        order = self.slot.baseline.order_to(self.port)
        value = value.transpose(order)
        if not self.port.varying:
            value = value.reshape(self.port.sizes)
        if self.normalizes_arrays:
            return self.store(self._normalized(value), name)
        value = self._in_channel_order(value)
        if value.dtype.name != self.port.tensor.dtype:
            # Integers of a quantized variant's input type are taken to be that variant's quantized values.
            twins = (p.tensor for p in self.slot.ports if p.tensor.scale and p.tensor.dtype == value.dtype.name)
            value = dequantize(value, next(twins, None))
        return self.store(value, name)

    def _from_image(self, image: Image.Image) -> Array:
        layout = self.port.layout
        assert layout is not None and self.images is not None
        framing, size = self.images.chosen[self.variant].framing, self.images.size(self.variant, image.size)
        shape = shape_at(self.port, size)
        batch, height, width, channels = (layout.size(shape, axis) or 1 for axis in "NHWC")
        framed, mode = framing.apply(image, size), {1: "L", 3: "RGB", 4: "RGBA"}[channels]
        pixels = np.asarray(framed if framed.mode == mode else framed.convert(mode))
        stacked = np.broadcast_to(pixels.reshape(1, height, width, channels), (batch, height, width, channels))
        absent = [axis for axis in "NC" if axis not in layout.axes]
        arranged = stacked.transpose(["NHWC".index(axis) for axis in [*layout.axes, *absent]]).reshape(shape)
        # Arranging bytes is quicker than arranging floats afterwards.
        real = self._normalized(np.ascontiguousarray(arranged))
        if framing.fill is None:
            left, top, right, bottom = framing.covered(image.size, size)
            rows_first = np.moveaxis(real, [layout.axes.index(axis) for axis in "HW"], [0, 1])
            rows_first[:top] = rows_first[bottom:] = rows_first[:, :left] = rows_first[:, right:] = 0
        return real

    def _in_channel_order(self, pixels: Array) -> Array:
        layout = self.port.layout
        if not self.swaps_channels or layout is None or layout.size(pixels.shape, "C") == 1:
            return pixels
        axis = layout.axes.index("C")
        return pixels.take([2, 1, 0, 3][: pixels.shape[axis]], axis)

    def _normalized(self, pixels: Array) -> Array:
        assert self.normalization is not None and self.port.layout is not None
        layout = self.port.layout
        channels = layout.size(pixels.shape, "C") or 1

        def along_channels(values: tuple[float, ...]) -> Array:
            each = np.resize(values, channels) if channels > 1 else np.mean(values, keepdims=True)
            return each.astype(np.float32).reshape([channels if a == "C" else 1 for a in layout.axes])

        real: Array = self._in_channel_order(pixels).astype(np.float32) - along_channels(self.normalization.mean)
        return real / along_channels(self.normalization.std)

    def store(self, value: Array, name: str) -> Array:
        tensor = self.port.tensor
        if (value.dtype.kind in "SU") != (tensor.dtype == "string"):
            raise self._refusal(name, f"holds {'text' if value.dtype.kind in 'SU' else 'numbers'}")
        if tensor.dtype == "string":
            return value
        self.values += value.size
        if tensor.scale and value.dtype.name != tensor.dtype:
            if np.isnan(value).any():
                raise self._refusal(name, "holds NaN")
            limits = np.iinfo(tensor.dtype)
            steps = np.rint(value / tensor.scale) + tensor.zero_point
            # A range such as -1..1 overhangs the type by one step by design.
            self.clipped += int(np.count_nonzero((steps < limits.min - 1) | (steps > limits.max + 1)))
            return np.asarray(steps.clip(limits.min, limits.max), tensor.dtype, order="C")
        with np.errstate(all="ignore"):
            stored = np.asarray(value, tensor.dtype, order="C")
        if stored.dtype.kind != "f" and not np.array_equal(stored, value):
            raise self._refusal(name, f"holds values such as {value[stored != value].flat[0]}")
        if tensor.real_range and stored.dtype.kind == "f":
            low, high = tensor.real_range
            slack = (high - low) / 100
            self.clipped += int(np.count_nonzero((stored < low - slack) | (stored > high + slack)))
        self._require_inside_table(stored, name)
        return stored

    def _require_inside_table(self, ids: Array, name: str) -> None:
        """Refuse ids beyond the table that they index. Some runtimes silently read past its end."""
        tensor = self.port.tensor
        low, high = tensor.valid_range or (None, 0)
        if low == 0 and ids.shape and (ids.max() > high or ids.min().item() < -high - 1):
            raise Refusal(
                f"{name} holds {ids.max() if ids.max() > high else ids.min()}, but the input {tensor.name} "
                f"of {self.port.model.path} indexes a table of {high + 1} rows.",
                f"Give ids from 0 to {high}; is the data from the model's own tokenizer?",
            )

    def _refusal(self, name: str, what: str) -> Refusal:
        tensor = self.port.tensor
        return Refusal(
            f"{name} {what}, which the {tensor.dtype} input {tensor.name} of {self.port.model.path} cannot take.",
            f"Save the data as {tensor.dtype}.",
        )


def dequantize(stored: Array, tensor: Tensor | None) -> Array:
    if tensor is None or not tensor.scale or stored.dtype.kind not in "iu":
        return stored
    return np.asarray((stored.astype(np.float32) - tensor.zero_point) * np.float32(tensor.scale))
