"""Test vectors, each a layer with an input and its output, and their formats: npz, hex and tdump.

What a file holds is validated here, before any C code sees it.
"""

import io
import json
import math
import re
import zipfile
import zlib
from dataclasses import MISSING, dataclass, fields
from typing import Any

import numpy as np

from edgeproof.devices.accel.runtime import ROUNDINGS
from edgeproof.devices.accel.runtime.binding import (
    BY_INPUT,
    INPUT_TYPES,
    KINDS,
    LEVELS,
    POOLINGS,
    SEVERAL_INPUTS,
    TABLE_KINDS,
    TABLES,
    WEIGHTED,
    Input,
    Layer,
    arrays_of,
)
from edgeproof.errors import Refusal
from edgeproof.worker.runtimes.base import Array

MOST_BYTES = 512 * 2**20
MOST_MACS = 5 * 10**10
LARGEST_STEP = 1024
MOST_INPUTS = 256


@dataclass(frozen=True)
class Vector:
    layer: Layer
    input: Input
    output: Array

    @property
    def inputs(self) -> dict[str, Array]:
        return {_input_name(k): each for k, each in enumerate(arrays_of(self.layer, self.input))}


def _input_name(place: int) -> str:
    return f"input_{place}" if place else "input"


def damaged(path: object, cause: str) -> Refusal:
    return Refusal(
        f"{path} is no whole, consistent file of vectors: {cause}.", "Write it again, and copy it as binary."
    )


def validate(vector: Vector) -> None:
    """Raise ValueError, with the cause, if the vector is inconsistent or out of range."""
    layer, weights = vector.layer, vector.layer.filter
    _require(layer.kind in KINDS and layer.rounding in ROUNDINGS, "its kind or its rounding is unknown")
    _require(0 <= layer.number < 2**31 and 0 <= layer.operator < 2**31, "its number is out of range")
    _require(weights.dtype.name in ("int8", "uint8"), "its values are not all int8, or all uint8")
    (_validate_weighted if layer.kind in WEIGHTED else _validate_unweighted)(vector)
    limits = np.iinfo(weights.dtype)
    within = all(limits.min <= level <= limits.max for level in (getattr(layer, name) for name in LEVELS))
    _require(within and layer.act_min <= layer.act_max, "a zero point or an activation's limit is out of range")
    for name, dtype in TABLES.items():
        count = layer.output_shape[3] if layer.kind in WEIGHTED else int(name != "bias")
        table = getattr(layer, name)
        _require(table.dtype == dtype and table.shape == (count,), f"its {name} is not {count} of {np.dtype(dtype)}")
    _require(
        layer.multiplier.min() >= 0 and -31 <= layer.shift.min() <= layer.shift.max() <= 30,
        "a multiplier or shift is out of range",
    )
    stated = np.ldexp(layer.multiplier.astype(float), layer.shift - 31)
    _require(
        bool(np.isclose(layer.scale, stated, 1e-5, 2**-31).all()) and layer.scale.min() >= 0,
        "its scales are not its multipliers'",
    )


def _validate_weighted(vector: Vector) -> None:
    layer, weights = vector.layer, vector.layer.filter
    for array in (vector.inputs["input"], weights, vector.output):
        _require(array.dtype == weights.dtype, "its values are not all int8, or all uint8")
        _require(array.ndim == 4 and 0 < min(array.shape) <= max(array.shape) <= 2**24, "a tensor lacks its four sizes")
    (batch, *in_sides, in_c), (out_batch, *out_sides, out_c) = layer.input_shape, layer.output_shape
    if layer.kind == "DEPTHWISE_CONV_2D":
        _require(weights.shape[::3] == (1, out_c) and out_c % in_c == 0, "its channels do not add up")
    else:
        _require(weights.shape[::3] == (out_c, in_c), "its channels do not add up")
    _require(batch == out_batch, "its input and output have different batches")
    _require(
        layer.kind != "FULLY_CONNECTED" or {*in_sides, *weights.shape[1:3]} == {1}, "it is fully connected, but not 1x1"
    )
    for side in zip(in_sides, out_sides, weights.shape[1:3], layer.stride, layer.dilation, layer.padding, strict=True):
        _validate_side(*side)
    _require(math.prod(layer.output_shape) * weights.size // out_c <= MOST_MACS, f"it has over {MOST_MACS:,} MACs")


def _validate_unweighted(vector: Vector) -> None:
    layer, inputs, dtype = vector.layer, list(vector.inputs.values()), vector.layer.filter.dtype
    _require(layer.input_type in INPUT_TYPES[: None if layer.kind == "QUANTIZE" else 1], "its input_type is unknown")
    same_types = all(each.dtype == (layer.input_type or dtype) for each in inputs) and vector.output.dtype == dtype
    _require(same_types, "its values are not of its types")
    _require(
        all(each.ndim == 4 for each in (*inputs, vector.output)) and vector.output.size > 0,
        "a tensor lacks its four sizes",
    )
    wanted = len(inputs) if layer.kind == "CONCATENATION" else 2 if layer.kind in SEVERAL_INPUTS else 1
    _require(
        {len(inputs), *(len(getattr(layer, name)) for name in BY_INPUT)} == {wanted}, "it lacks an input's numbers"
    )
    limits = np.iinfo(dtype)
    _require(
        all(limits.min <= zero <= limits.max for zero in layer.input_zeros if not layer.input_type)
        and all(0 <= each < 2**31 for each in layer.input_multipliers)
        and all(-31 <= each <= 0 for each in layer.input_shifts)
        and all(0 <= each <= 2**30 for each in (*layer.padding, layer.pad_front))
        and all(1 <= each < 2**31 for each in (*layer.window, *layer.stride))
        and layer.dilation == (1, 1)
        and layer.axis in range(4),
        "one of its numbers is out of range",
    )
    _require(np.ldexp(layer.input_multipliers, layer.input_shifts).max() <= 2**30, "it scales an input by over a half")
    _require(_shapes_agree(layer), "its output's size does not follow from its input's")
    if layer.table is None:
        _require(layer.kind not in ("SOFTMAX", *TABLE_KINDS) or layer.input_type == "float32", "it lacks its table")
    else:
        whole = layer.table.dtype == np.int32 and layer.table.shape == (256 * len(inputs),)
        _require(
            whole and (layer.kind != "SOFTMAX" or layer.table.min() >= 0),
            "its table is not 256 of int32 for each input",
        )
    _require(
        layer.kind != "SOFTMAX" or (layer.act_min, layer.act_max) == (limits.min, limits.max), "a softmax has no clamp"
    )


def _shapes_agree(layer: Layer) -> bool:
    shapes, given, out = np.array(layer.input_shapes), np.array(layer.input_shape), np.array(layer.output_shape)
    if layer.kind in ("ADD", "MUL"):
        return bool(((shapes == out) | (shapes == 1)).all() and (shapes.max(0) == out).all())
    if layer.kind == "CONCATENATION":
        return bool(np.delete(shapes == out, layer.axis, 1).all() and shapes[:, layer.axis].sum() == out[layer.axis])
    if layer.kind == "PAD":
        return bool(given[0] == out[0] and (given + np.array((0, *layer.padding, layer.pad_front)) <= out).all())
    if layer.kind in POOLINGS:
        window, stride, padding = np.array([layer.window, layer.stride, layer.padding])
        last_start, work = (
            (out[1:3] - 1) * stride - padding,
            math.prod(layer.output_shape) * np.minimum(window, given[1:3]).prod(),
        )
        inside = (padding < window).all() and (last_start < given[1:3]).all() and given.min() > 0
        return bool((given[::3] == out[::3]).all() and inside and work <= MOST_MACS)
    return bool(given.prod() == out.prod() if layer.kind == "RESHAPE" else (given == out).all())


def _validate_side(size: int, out: int, kernel: int, stride: int, dilation: int, pad: int) -> None:
    _require(
        all(1 <= each <= LARGEST_STEP for each in (kernel, stride, dilation)),
        "a kernel, stride or dilation is out of range",
    )
    span = (kernel - 1) * dilation + 1
    # How far the last window reaches beyond the input. Below 0, that much of the input is left over.
    beyond = (out - 1) * stride + span - pad - size
    _require(0 <= pad < span and -stride < beyond < span, "its output's size does not follow from its input's")


def _require(holds: bool, cause: str) -> None:
    if not holds:
        raise ValueError(cause)


# Our own format: a NumPy archive with an array for each of a layer's fields.

# A weighted layer is written in the first version, which has only the fields without a default.
NPZ_SCHEMAS = ("edgeproof.layer/1", "edgeproof.layer/2")
STORED = [field.name for field in fields(Layer) if field.default is MISSING and not field.name.endswith("_shape")]
LATER = [field.name for field in fields(Layer) if field.default is not MISSING]
UNWEIGHTED = [name for name in LATER if name not in ("input_shapes", "table")]
PAIRS, WORDS = ("stride", "dilation", "padding", "window"), ("kind", "rounding", "input_type")


class Later(ValueError):
    """The file is from a later version of edgeproof."""


def write_npz(vector: Vector) -> dict[str, bytes]:
    data = io.BytesIO()
    weighted = vector.layer.kind in WEIGHTED
    values = {name: getattr(vector.layer, name) for name in (STORED if weighted else (*STORED, *UNWEIGHTED, "table"))}
    arrays: dict[str, Any] = vector.inputs | {name: value for name, value in values.items() if value is not None}
    np.savez_compressed(data, schema=NPZ_SCHEMAS[not weighted], output=vector.output, **arrays)
    return {f"layer-{vector.layer.number:03}.npz": data.getvalue()}


def read_npz(data: bytes) -> Vector:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MOST_BYTES:
                raise ValueError(f"it unpacks to over {MOST_BYTES >> 20} MiB")
            return _vector_in(archive)
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, OverflowError) as error:
        raise ValueError(f"its archive cannot be read ({error})") from None


def _vector_in(archive: zipfile.ZipFile) -> Vector:
    if (schema := str(_array(archive, "schema"))) not in NPZ_SCHEMAS:
        kind = Later if re.fullmatch(r"edgeproof\.layer/\d+", schema) else ValueError
        raise kind(f"its format is {schema[:40]}, and this version of edgeproof reads up to {NPZ_SCHEMAS[-1]}")
    values = {name: _field(name, _array(archive, name)) for name in STORED}
    inputs, output = [_array(archive, "input")], _array(archive, "output")
    if values["kind"] in KINDS and values["kind"] not in WEIGHTED:
        values |= {name: _field(name, _array(archive, name)) for name in UNWEIGHTED}
        _require(
            len(values["input_zeros"]) <= (MOST_INPUTS if values["kind"] in SEVERAL_INPUTS else 1),
            "it has too many inputs",
        )
        inputs += [_array(archive, _input_name(k)) for k in range(1, len(values["input_zeros"]))]
        values["input_shapes"] = tuple(each.shape for each in inputs)
        values["table"] = _field("table", _array(archive, "table")) if "table.npy" in archive.namelist() else None
    values |= {"input_shape": inputs[0].shape, "output_shape": output.shape}
    return Vector(Layer(**values), inputs if values["kind"] in SEVERAL_INPUTS else inputs[0], output)


def _array(archive: zipfile.ZipFile, name: str) -> Array:
    """Read one array from the archive. np.load is avoided, since it would allocate whatever a header claims."""
    if f"{name}.npy" not in archive.namelist():
        raise ValueError(f"it has no array {name}")
    stream = io.BytesIO(archive.read(f"{name}.npy"))
    try:
        first = np.lib.format.read_magic(stream) == (1, 0)
        shape, fortran, dtype = (np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0)(
            stream
        )
    except Exception:  # Its parser raises many kinds.
        raise ValueError(f"its array {name} has a damaged header") from None
    body = stream.read()
    if dtype.kind not in "iufU" or min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize != len(body):
        raise ValueError(f"its array {name} is not the numbers or text that its header promises")
    array = np.frombuffer(body, dtype).reshape(shape, order="F" if fortran else "C")
    return array.astype(dtype.newbyteorder("="), order="C")


def _field(name: str, array: Array) -> Any:
    if dtype := (TABLES | {"table": np.int32}).get(name):
        # NumPy's own default is int64.
        fitting = array.dtype.kind == np.dtype(dtype).kind and (array.astype(dtype) == array).all()
        return array.astype(dtype) if fitting else array
    if name in BY_INPUT:
        _require(array.ndim == 1 and array.dtype.kind in "iu", f"its {name} is not a list of integers")
        return tuple(array.tolist())
    if name == "filter":
        return array
    if array.shape != ((2,) if name in PAIRS else ()) or array.dtype.kind not in ("U" if name in WORDS else "iu"):
        raise ValueError(
            f"its {name} is not {'a word' if name in WORDS else 'two integers' if name in PAIRS else 'an integer'}"
        )
    return tuple(array.tolist()) if name in PAIRS else array.item()


# For a test bench: each array as text that $readmemh reads, and the rest as JSON.

HEX_SCHEMAS = ("edgeproof.layer-hex/1", "edgeproof.layer-hex/2")


def _hex(array: Array) -> bytes:
    """Return the array as hex text, one value per line, in two's complement."""
    return array.astype(array.dtype.newbyteorder(">")).tobytes().hex("\n", array.itemsize).encode() + b"\n"


def write_hex(vector: Vector) -> dict[str, bytes]:
    layer, stem = vector.layer, f"layer-{vector.layer.number:03}"
    weighted = layer.kind in WEIGHTED
    own = {name: value for name, value in vars(layer).items() if not weighted or name not in LATER}
    fields = {**vector.inputs, **own, "output": vector.output}
    arrays = {name: value for name, value in fields.items() if isinstance(value, np.ndarray) and name != "scale"}
    described = {
        "schema": HEX_SCHEMAS[not weighted],
        **{name: value for name, value in fields.items() if name not in arrays},
        "scale": layer.scale.tolist(),
        "dtype": layer.filter.dtype.name,
        "filter_shape": layer.filter.shape,
        "depth_multiplier": layer.depth_multiplier,
    }
    files = {f"{stem}.{name}.hex": _hex(array) for name, array in arrays.items() if array.size}
    return files | {f"{stem}.json": json.dumps(described).encode() + b"\n"}


# tfacc's format: 25 lines of text, then input, filter, bias, multipliers and output, in binary.

ROUNDING = "truncate16"
NAMES = (
    *("dwen", "inH", "inW", "inC", "filH", "filW", "filC", "outH", "outW", "outC", "pH"),
    *("{strH,dilH,padH}", "{strW,dilW,padW}", "depthmul", "actmin", "actmax"),
    *("in_offs", "fil_offs", "out_offs", "out_mult", "out_shift"),
)
BLOCKS = ("input", "filter", "bias", "output")
LABELS = [*(f"{index}: {name} " for index, name in enumerate(NAMES, -1)), *(f"{name}: " for name in BLOCKS)]
HEADER = re.compile("".join(re.escape(label) + r"(-?[0-9]{1,10})\n" for label in LABELS).encode())
# Dilation and padding have three bits each.
LARGEST_FIELD = 7


def _what_it_cannot_hold(layer: Layer) -> str | None:
    limits = {
        f"the kind {layer.kind}": layer.kind not in WEIGHTED,
        "uint8 values": layer.filter.dtype != np.int8,
        "a batch": layer.input_shape[0] != 1,
        f"padding or dilation above {LARGEST_FIELD}": max(*layer.padding, *layer.dilation) > LARGEST_FIELD,
        "a scale of 1 or more": layer.shift.max() > 0,
        "a filter's zero point": layer.filter_zero != 0,
    }
    return next((what for what, broken in limits.items() if broken), None)


def write_tdump(vector: Vector) -> dict[str, bytes]:
    layer = vector.layer
    if what := _what_it_cannot_hold(layer):
        raise Refusal(
            f"Layer {layer.number} has {what}, which tdump cannot hold.", "Use --format npz, or other --layers."
        )
    words = (layer.multiplier & ~0xFF) | -layer.shift
    blocks = [vector.inputs["input"], layer.filter, layer.bias.astype("<i4"), words.astype("<i4"), vector.output]
    numbers = [
        *(layer.kind == "DEPTHWISE_CONV_2D", *layer.input_shape[1:], *layer.filter.shape[1:], *layer.output_shape[1:]),
        layer.output_shape[1] * layer.output_shape[2],
        *(64 * s + 8 * d + p for s, d, p in zip(layer.stride, layer.dilation, layer.padding, strict=True)),
        *(layer.depth_multiplier, layer.act_min, layer.act_max, -layer.input_zero, 0, layer.output_zero, 0, 0),
        *(block.nbytes for block in (*blocks[:3], blocks[4])),
    ]
    header = "".join(f"{label}{int(number)}\n" for label, number in zip(LABELS, numbers, strict=True))
    return {f"tdump-{layer.number}-i8.in": header.encode() + b"".join(block.tobytes() for block in blocks)}


def read_tdump(data: bytes, name: str) -> Vector:
    header = HEADER.match(data)
    if header is None:
        raise ValueError(
            "its line ends were changed" if b"\r\n" in data[:20] else "it starts as neither a .npz file nor tdump"
        )
    h = dict(zip((*NAMES, *BLOCKS), map(int, header.groups()), strict=True))
    if min(h[key] for key in NAMES[1:10]) < 1 or h["dwen"] not in (0, 1):
        raise ValueError("a size in its header is out of range")
    in_shape, out_shape = (1, h["inH"], h["inW"], h["inC"]), (1, h["outH"], h["outW"], h["outC"])
    shapes = [in_shape, (1 if h["dwen"] else h["outC"], h["filH"], h["filW"], h["filC"]), (4 * h["outC"],), out_shape]
    if [h[block] for block in BLOCKS] != list(map(math.prod, shapes)) or h["pH"] != h["outH"] * h["outW"]:
        raise ValueError("its byte counts do not fit its shapes")
    if h["depthmul"] * h["inC"] != (h["outC"] if h["dwen"] else h["inC"]):
        raise ValueError("its depth multiplier does not fit its channels")
    sizes = [h[block] for block in ("input", "filter", "bias", "bias", "output")]
    if (promised := header.end() + sum(sizes)) != len(data):
        raise ValueError(f"it has {len(data):,} bytes, and its header promises {promised:,}")
    blocks: list[Array] = np.split(np.frombuffer(data, np.int8, offset=header.end()), np.cumsum(sizes[:-1]))
    bias, words = (np.frombuffer(block.tobytes(), "<i4").astype(np.int32) for block in blocks[2:4])
    multiplier, shift = words & ~0xFF, -(words & 0xFF)
    y, x, number = h[NAMES[11]], h[NAMES[12]], re.search(r"tdump-([0-9]{1,9})-", name)
    layer = Layer(
        number=int(number[1]) if number else 0,
        operator=0,
        kind="DEPTHWISE_CONV_2D" if h["dwen"] else "CONV_2D",
        rounding=ROUNDING,
        input_shape=in_shape,
        output_shape=out_shape,
        stride=(y >> 6, x >> 6),
        dilation=(y >> 3 & 7, x >> 3 & 7),
        padding=(y & 7, x & 7),
        input_zero=-h["in_offs"],
        filter_zero=-h["fil_offs"],
        output_zero=h["out_offs"],
        act_min=h["actmin"],
        act_max=h["actmax"],
        filter=blocks[1].reshape(shapes[1]),
        bias=bias,
        multiplier=multiplier,
        shift=shift,
        scale=np.ldexp(multiplier.astype(float), shift - 31),
    )
    return Vector(layer, blocks[0].reshape(in_shape), blocks[4].reshape(out_shape))
