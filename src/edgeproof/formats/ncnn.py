"""ncnn's format: the layers as text in a .param file, and their weights in a .bin file of the same name.

ncnn's blobs have no batch axis. They are described here with one of size 1, as other formats have it.
"""

import io
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from edgeproof import example
from edgeproof.errors import Refusal
from edgeproof.formats import ncnn_shapes, ncnn_weights
from edgeproof.formats.base import Format, Reference, Route, Shapes
from edgeproof.formats.base import Layer as Exposed
from edgeproof.formats.description import Model, Shape, Tensor
from edgeproof.formats.graph import Graph, Node, precision_of
from edgeproof.formats.ncnn_weights import Stored
from edgeproof.formats.read import require_inside, require_weights
from edgeproof.worker.ncnn_param import MAGIC, Layer, layers_in, text_of, weights_path

PLAIN = Reference(
    Route("ncnn", "cpu", options={"optimize": "none"}), "ncnn in fp32 without packing, Winograd or im2col"
)
KEEPS_VALUES = ("Split", "Noop", "Reshape", "Flatten", "Squeeze", "ExpandDims")
KEEPS_CHANNELS = (*ncnn_shapes.KEEP_SHAPE, "BinaryOp", "Interp")


def _layers(path: Path) -> list[Layer]:
    layers = layers_in(text_of(path.read_bytes()))
    if any(layer.type == "pnnx.Input" for layer in layers):
        raise Refusal(f"{path} is pnnx's own graph, which ncnn does not run.", "Give the .ncnn.param file beside it.")
    return layers


def _side_files(path: Path, layers: list[Layer]) -> list[str]:
    name = Path(weights_path(str(path))).name
    require_inside(path, name)
    return [name] if any(map(ncnn_weights.blocks_of, layers)) else []


def _stored(path: Path, layers: list[Layer]) -> list[Stored]:
    """Return what each layer has in the .bin file, which must be exactly as long as they need.

    ncnn itself ignores what is left over, so it would run with the start of another model's weights.
    """
    weights, role = Path(weights_path(str(path))), "a .bin file of the same name"
    if _side_files(path, layers):
        require_weights(path, weights, 0, role)
    size = weights.stat().st_size if weights.is_file() else 0
    try:
        with weights.open("rb") if size else io.BytesIO() as file:
            stored, needed = ncnn_weights.walk(layers, file, size)
    except OSError as error:
        raise Refusal(f"Cannot read {weights}: {error.strerror}.", "Check its permissions.") from None
    if needed < size:
        raise Refusal(
            f"{weights} does not belong to {path.name}: it has {size:,} bytes, and the layers take {needed:,}.",
            "Copy both files from the same conversion. A custom layer with weights cannot be run.",
        )
    if needed:
        require_weights(path, weights, needed, role)
    return stored


def _readers(layers: list[Layer], blob: str, through: tuple[str, ...]) -> Iterator[Layer]:
    """Yield the layers that read a blob, also by way of layers of these types."""
    carriers = {blob}
    for layer in layers:
        if layer.inputs and layer.inputs[0] in carriers:
            yield layer
            if layer.type in through and len(layer.inputs) == 1:
                carriers.update(layer.outputs)


def _traced_shape(path: Path, blob: str) -> Shape | None:
    """Return the shape with which pnnx converted an input, if its other files are still beside the model."""
    stem = path.stem.removesuffix(".ncnn")
    try:
        graph = text_of(path.with_name(f"{stem}.pnnx.param").read_bytes())
    except OSError:
        return None
    traced = re.findall(r"^pnnx\.Input\s(?:.*#\S+=\((\S*)\))?", graph, re.M)
    number = re.fullmatch(r"in([0-9]+)", blob)
    if number is None or int(number[1]) >= len(traced) or not traced[int(number[1])]:
        return None
    sizes = [int(size) if size.isdecimal() else None for size in traced[int(number[1])].split(",")]
    # Only pnnx's example script tells which axis it took for the batch, if any.
    script = path.with_name(f"{stem}_ncnn.py")
    feeding = re.search(rf'\.input\("{blob}",.*', text_of(script.read_bytes())) if script.is_file() else None
    if feeding:
        stated = re.search(r"(?:batch_index=|squeeze\()([0-9]+)", feeding[0])
        batch = int(stated[1]) if stated else len(sizes)
    else:
        batch = 0 if sizes[0] in (1, None) and len(sizes) > 1 else len(sizes)
    return (1, *sizes[:batch], *sizes[batch + 1 :])


def _implied_shape(layers: list[Layer], blob: str) -> Shape | None:
    """Return what the first convolution needs. ncnn does not check the channels, and would read past their end."""
    for layer in _readers(layers, blob, KEEPS_CHANNELS):
        if layer.type == "Embed":
            return (1, None)
        found = re.fullmatch(r"Convolution(DepthWise)?(1D)?", layer.type)
        if found and len(layer.inputs) == 1:
            width = layer.number(1)
            per_channel = layer.number(0) * width * (1 if found[2] else layer.number(11, width))
            channels = layer.number(6) * (layer.number(7, 1) if found[1] else 1) // max(per_channel, 1)
            return (1, channels, None) if found[2] else (1, channels, None, None)
    return None


def _input(path: Path, layers: list[Layer], layer: Layer, blob: str) -> Tensor:
    if stated := ncnn_shapes.stated_sizes(layer):
        shape: Shape | None = (1, *(size if size > 0 else None for size in stated))
    else:
        shape = _traced_shape(path, blob) or _implied_shape(layers, blob)
    tables = [each.number(1) for each in _readers(layers, blob, KEEPS_VALUES) if each.type == "Embed"]
    if tables:
        return Tensor(blob, blob, "int32", shape, valid_range=(0, min(tables) - 1))
    return Tensor(blob, blob, "float32", shape)


def _precision(layer: Layer, stored: Stored) -> str | None:
    if not layer.heavy:
        return None
    if bits := ncnn_weights.packed_bits(layer):
        return f"int{bits}-weights"
    return "int8" if layer.computes_in_int8 else precision_of("float32", stored.dtype)


def _output_names(layers: list[Layer]) -> list[str]:
    """Return the blobs that nothing reads. pnnx numbers them in the source's order, which need not be the file's."""
    read = {name for layer in layers for name in layer.inputs}
    names = [name for layer in layers if layer.type != "Input" for name in layer.outputs if name not in read]
    numbered = [name for layer in layers for name in layer.outputs if re.fullmatch(r"out[0-9]+", name)]
    if numbered and any(re.fullmatch(r"in[0-9]+", name) for layer in layers for name in layer.outputs):
        # Its other loose ends, such as the unused half of a Slice, are no outputs of the source.
        return sorted(
            [*numbered, *(name for name in names if not name.isdecimal() and name not in numbered)], key=_natural
        )
    return names


def _natural(name: str) -> tuple[str, int]:
    stem = name.rstrip("0123456789")
    return stem, int(name[len(stem) :] or 0)


class Ncnn(Format):
    name, title, suffixes = "ncnn", "ncnn", (".param",)

    def recognizes(self, head: bytes) -> bool:
        return text_of(head).split(maxsplit=1)[:1] == [MAGIC]

    def read(self, path: Path, signature: str | None, shapes: Shapes) -> Graph:
        layers = _layers(path)
        stored = _stored(path, layers)
        inputs = [_input(path, layers, each, blob) for each in layers if each.type == "Input" for blob in each.outputs]
        if not inputs:
            raise ValueError("it has no Input layer")
        fixed = {t.name: tuple(size or 0 for size in t.shape[1:]) for t in inputs if t.shape and None not in t.shape}
        given = {t.name: chosen[1:] for t in inputs if (chosen := shapes.get(t.name) or shapes.get(""))}
        known, sure = ncnn_shapes.follow(layers, given | fixed), ncnn_shapes.follow(layers, fixed)
        return Graph(
            inputs=inputs,
            outputs=[
                Tensor(name, name, "float32", (1, *sure[name]) if name in sure else None)
                for name in _output_names(layers)
            ],
            nodes=[
                Node(
                    each.type,
                    each.inputs,
                    each.outputs,
                    ncnn_shapes.macs_of(each, known),
                    _precision(each, own),
                    each.name,
                )
                for each, own in zip(layers, stored, strict=True)
                if each.type != "Input"
            ],
            parameters=sum(each.parameters for each in stored),
            side_files=[str(path.with_name(name)) for name in _side_files(path, layers)],
        )

    def side_files(self, path: Path) -> list[str]:
        return _side_files(path, _layers(path))

    def references(self) -> list[Reference]:
        return [PLAIN]

    def probe_model(self, int8: bool) -> Path:
        return example.NCNN

    def expose(self, model: Model, copy: Path) -> list[Exposed]:
        """Copy the files as they are, since any blob can be extracted."""
        path = Path(model.path)
        shutil.copyfile(path, copy)
        for name in self.side_files(path):
            shutil.copyfile(path.with_name(name), weights_path(str(copy)))
        layers = [layer for layer in _layers(path) if layer.type != "Input"]
        return [
            Exposed(number, layer.type, Tensor(blob, blob, "float32", None), layer.name)
            for number, layer in enumerate(layers)
            # Above 100, a convolution passes on integers without their scale.
            if layer.type not in ("Split", "MemoryData") and not (layer.computes_in_int8 and layer.quantize_term > 100)
            for blob in layer.outputs[:1]
        ]


FORMAT = Ncnn()
