"""Turns a sample into the tensor that a variant takes. An image is cropped, resized and normalized here."""

import numpy as np
from PIL import Image, ImageOps

from edgeproof.errors import Refusal
from edgeproof.formats.description import Normalization, Tensor
from edgeproof.inputs import normalization
from edgeproof.inputs.slots import Array, Port, Slot, Value
from edgeproof.schema.plan import Inputs

# Fitting an image, or a region of it, to an input's size.

BILINEAR = Image.Resampling.BILINEAR


def framed(image: Image.Image, size: tuple[int, int], mode: str, roi: tuple[float, ...]) -> Image.Image:
    """Return the image at `size`: its region `roi` if given, or else cropped, letterboxed or stretched."""
    if roi:
        return _region(image, size, roi)
    if mode == "crop":
        return ImageOps.fit(image, size, BILINEAR)
    if mode == "letterbox":
        return _region(image, size, (0, 0, 100, 100))
    return image.resize(size, BILINEAR)


def _region(image: Image.Image, size: tuple[int, int], roi: tuple[float, ...]) -> Image.Image:
    """Return the region, widened about its centre to the input's aspect ratio. What is outside the image is black."""
    x, y, width, height = (share * side / 100 for share, side in zip(roi, image.size * 2, strict=True))
    scale = min(size[0] / width, size[1] / height)
    left, top = x + (width - size[0] / scale) / 2, y + (height - size[1] / scale) / 2
    # Only the part inside the image is resized, so that a thin region costs no memory.
    inside = (
        max(left, 0),
        max(top, 0),
        min(left + size[0] / scale, image.width),
        min(top + size[1] / scale, image.height),
    )
    corners = [round((edge - origin) * scale) for edge, origin in zip(inside, (left, top) * 2, strict=True)]
    part = image.resize((max(1, corners[2] - corners[0]), max(1, corners[3] - corners[1])), BILINEAR, inside)
    canvas = Image.new("RGB", size)
    canvas.paste(part, (corners[0], corners[1]))
    return canvas


def describe(mode: str, roi: tuple[float, ...]) -> str:
    if roi:
        return f"region {','.join(f'{share:g}' for share in roi)} %"
    return {"stretch": "stretched", "crop": "cropped", "letterbox": "letterboxed"}[mode]


class Adapter:
    """Turns samples into the tensor for one input of one variant, and counts the values that it had to clip."""

    def __init__(self, slot: Slot, port: Port, inputs: Inputs, pictures: bool) -> None:
        self.slot, self.port, self.images = slot, port, pictures
        self._inputs = inputs
        self.values = self.clipped = 0
        self.normalization: Normalization | None = None
        self.swaps_channels = inputs.bgr and bool(port.layout)
        # An array is taken as pixels only when the user says how to normalize them.
        if pictures or (port.layout and len(port.sizes) == 4 and normalization.from_flags(inputs)):
            self.normalization = normalization.choose(slot, port, inputs)
            self.swaps_channels = self.normalization.bgr
        self.normalizes_arrays = bool(self.normalization and normalization.from_flags(inputs))

    def describe(self) -> str:
        port, tensor = self.port, self.port.tensor
        words = [f"{tensor.name} {port.sizes_text} {tensor.dtype}"]
        if port.layout and self.normalization:
            colours = "gray" if port.layout.size(port.sizes, "C") == 1 else "BGR" if self.swaps_channels else "RGB"
            words += [f"{port.layout.axes} {colours}", normalization.describe(self.normalization)]
            if self.images and bool(self.slot.column.count):
                words.append(describe(self._inputs.resize, self._inputs.roi))
        elif self.slot.baseline.order_to(port) != tuple(range(len(self.slot.baseline.sizes))):
            words.append("transposed from the baseline's layout")
        return ", ".join(words)

    def __call__(self, value: Value, name: str) -> Array:
        if isinstance(value, Image.Image):
            real = self._normalized(self._pixels(value))
            return self._store(
                np.rint(real) if "int" in self.port.tensor.dtype and not self.port.tensor.scale else real, name
            )
        order = self.slot.baseline.order_to(self.port)
        value = value.transpose(order)
        if not self.port.varying:
            value = value.reshape(self.port.sizes)
        if self.normalizes_arrays:
            return self._store(self._normalized(value), name)
        value = self._in_channel_order(value)
        if value.dtype.name != self.port.tensor.dtype:
            # Integers of a quantized variant's input type are taken to be that variant's quantized values.
            twins = (p.tensor for p in self.slot.ports if p.tensor.scale and p.tensor.dtype == value.dtype.name)
            value = dequantize(value, next(twins, None))
        return self._store(value, name)

    def shape_for(self, size: tuple[int, int]) -> tuple[int, ...]:
        """Return the tensor's shape for an image of this width and height."""
        if not self.port.varying:
            return self.port.sizes
        return normalization.shape_for(self.slot, self.port, size, self._inputs)

    def _pixels(self, image: Image.Image) -> Array:
        layout, shape = self.port.layout, self.shape_for(image.size)
        assert layout is not None
        batch, height, width, channels = (layout.size(shape, axis) or 1 for axis in "NHWC")
        resized = framed(image, (width, height), self._inputs.resize, self._inputs.roi)
        pixels = np.asarray(resized.convert({1: "L", 3: "RGB", 4: "RGBA"}[channels]))
        stacked = np.broadcast_to(pixels.reshape(1, height, width, channels), (batch, height, width, channels))
        absent = [axis for axis in "NC" if axis not in layout.axes]
        return stacked.transpose(["NHWC".index(axis) for axis in [*layout.axes, *absent]]).reshape(shape)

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

    def _store(self, value: Array, name: str) -> Array:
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
