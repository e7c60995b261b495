"""The layout of an ncnn .bin file. It has no index: each layer reads its arrays in turn, by sizes in the .param."""

import math
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

from edgeproof.worker.ncnn_param import FIRST_BLOCK_TERM, Layer

# By the tag before an array: its type, and the bytes of one value.
TAGS = {
    0: ("float32", 4),
    0x0002C056: ("float32", 4),
    0x01306B47: ("float16", 2),
    0x01348B83: ("bfloat16", 2),
    0x000D4B38: ("int8", 1),
}
# Any other tag stands before 256 floats, and then a byte for each value that picks one of them.
TABLE_BYTES = 1024
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


class Block(NamedTuple):
    """An array in the file. One without a tag is float32."""

    values: int
    tagged: bool = False
    # How many of the model's parameters it holds, where that is not `values`: none for scales, more if packed.
    parameters: int | None = None


class Stored(NamedTuple):
    """What a layer has in the file. `dtype` is that of its largest tagged array."""

    parameters: int
    dtype: str | None


def _scales(*sizes: int) -> list[Block]:
    return [Block(size, parameters=0) for size in sizes]


def _convolution(layer: Layer) -> Iterator[Block]:
    if layer.number(28 if layer.type.startswith("Deconv") else 19) and "3D" not in layer.type:
        return  # The weights are another input.
    yield Block(layer.number(6), tagged=True)
    if layer.number(5):
        yield Block(layer.number(0))
    if term := layer.quantize_term:
        per_group = layer.number(7, 1) if term % 100 == 1 else 1
        yield from _scales(layer.number(0) if layer.type == "Convolution" else per_group, 1)
        if term > 100:
            yield from _scales(1)


def _dense(layer: Layer) -> Iterator[Block]:
    bias, size = (2, 3) if layer.type == "Embed" else (1, 2)
    yield Block(layer.number(size), tagged=True)
    if layer.number(bias):
        yield Block(layer.number(0))
    if layer.quantize_term:
        yield from _scales(1) if layer.type == "Embed" else _scales(layer.number(0), 1)


def _recurrent(layer: Layer) -> Iterator[Block]:
    outputs, directions = layer.number(0), 2 if layer.number(2) == 2 else 1
    hidden = layer.number(3, outputs) if layer.type == "LSTM" else outputs
    rows = hidden * GATES[layer.type] * directions
    yield Block(layer.number(1), tagged=True)
    yield Block(hidden * directions * (1 if layer.type == "RNN" else 4), tagged=True)
    yield Block(rows * outputs, tagged=True)
    if hidden != outputs:
        yield Block(hidden * outputs * directions, tagged=True)
    if layer.quantize_term:
        yield from _scales(rows, rows)


def packed_bits(layer: Layer) -> int | None:
    """Return the bits of a weight, if the layer's weights are quantized in blocks."""
    return layer.quantize_term // 100 if layer.quantize_term >= FIRST_BLOCK_TERM else None


def _matrix(layer: Layer, rows: int, columns: int) -> Block:
    bits = packed_bits(layer)
    if bits:  # Packed weights have no tag, and are padded to whole floats.
        return Block(math.ceil(rows * math.ceil(columns * bits / 8) / 4), parameters=rows * columns)
    return Block(rows * columns, tagged=True)


def _block_scales(term: int, matrices: list[tuple[int, int]]) -> Iterator[Block]:
    yield from _scales(*(rows * math.ceil(columns / (32 << term % 10)) for rows, columns in matrices))
    if term % 100 // 10 == 1:
        yield from _scales(*(columns for _, columns in matrices))


def _gemm(layer: Layer) -> Iterator[Block]:
    has_a, has_b, has_c, m, n, k, broadcast = map(layer.number, range(4, 11))
    if has_a:
        yield Block(m * k, tagged=True)
    if has_b:
        yield _matrix(layer, n, k)
    if has_c and broadcast != -1:
        yield Block((1, m, m, m * n, n)[broadcast], tagged=True)
    if packed_bits(layer):
        yield from _block_scales(layer.quantize_term, [(n, k)])
    elif layer.quantize_term:
        yield from _scales(m if has_a else 0, 1 if has_b else 0)


def _attention(layer: Layer) -> Iterator[Block]:
    width = layer.number(0)
    query = layer.number(2) // max(width, 1)
    matrices = [(width, query), (width, layer.number(3, width)), (width, layer.number(4, width)), (query, width)]
    for rows, columns in matrices:
        yield _matrix(layer, rows, columns)
        yield Block(rows)
    if packed_bits(layer):
        yield from _block_scales(layer.quantize_term, matrices)
    elif layer.quantize_term:
        yield from _scales(width, width, width, 1)


def _constant(layer: Layer) -> Iterator[Block]:
    if sizes := [size for size in map(layer.number, (0, 1, 11, 2)) if size]:
        yield Block(math.prod(sizes), tagged=layer.number(21, 1) == 0)


def _scale(layer: Layer) -> Iterator[Block]:
    if layer.number(0) != -233:  # The scale is another input.
        yield Block(layer.number(0) * (2 if layer.number(1) else 1))


def _normalization(size: int, affine: int, arrays: int) -> Callable[[Layer], list[Block]]:
    return lambda layer: [Block(layer.number(size) * arrays)] if layer.number(affine, 1) else []


# As each layer's `load_model` reads them. All other layers have no weights.
BLOCKS: dict[str, Callable[[Layer], Iterator[Block] | list[Block]]] = {
    **{
        kind + grouped + axes: _convolution
        for kind in ("Convolution", "Deconvolution")
        for grouped in ("", "DepthWise")
        for axes in ("", "1D", "3D")
    },
    **dict.fromkeys(GATES, _recurrent),
    "DeformableConv2D": _convolution,
    "InnerProduct": _dense,
    "Embed": _dense,
    "Gemm": _gemm,
    "MultiHeadAttention": _attention,
    "MemoryData": _constant,
    "Scale": _scale,
    "GroupNorm": _normalization(size=1, affine=3, arrays=2),
    "InstanceNorm": _normalization(size=0, affine=2, arrays=2),
    "LayerNorm": _normalization(size=0, affine=2, arrays=2),
    "RMSNorm": _normalization(size=0, affine=2, arrays=1),
    "BatchNorm": lambda layer: [Block(4 * layer.number(0))],
    "Bias": lambda layer: [Block(layer.number(0))],
    "PReLU": lambda layer: [Block(layer.number(0))],
    "Normalize": lambda layer: [Block(layer.number(3))],
    "Padding": lambda layer: [Block(layer.number(6))],
    "Quantize": lambda layer: _scales(layer.number(0, 1)),
    "Dequantize": lambda layer: [*_scales(layer.number(0, 1)), Block(layer.number(1))],
    "Requantize": lambda layer: [*_scales(layer.number(0, 1), layer.number(1, 1)), Block(layer.number(2))],
}


def blocks_of(layer: Layer) -> list[Block]:
    found = [block for block in BLOCKS[layer.type](layer) if block.values] if layer.type in BLOCKS else []
    if any(block.values < 0 for block in found):
        raise ValueError(f"the layer {layer.name} has a negative number of weights")
    return found


def walk(layers: list[Layer], file: BinaryIO, size: int) -> tuple[list[Stored], int]:
    """Return what each layer has in a .bin file of this size, and the bytes that they take together.

    Past the file's end, an array is taken to have the last tag that was seen.
    """
    found, offset, tag = [], 0, 0
    for layer in layers:
        blocks, types = blocks_of(layer), []
        for block in blocks:
            if not block.tagged:
                offset += 4 * block.values
                continue
            if offset + 4 <= size:
                file.seek(offset)
                tag = int.from_bytes(file.read(4), "little")
            dtype, width = TAGS.get(tag, ("int8", 1))
            offset += 4 + (0 if tag in TAGS else TABLE_BYTES) + (block.values * width + 3) // 4 * 4
            types.append((block.values, dtype))
        parameters = sum(block.values if block.parameters is None else block.parameters for block in blocks)
        found.append(Stored(parameters, max(types)[1] if types else None))
    return found, offset
