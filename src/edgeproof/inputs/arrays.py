"""Arrays in NumPy, ONNX and raw files: how their axes divide into samples, and the user's expected outputs."""

import math
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import IO, Annotated

import msgspec
import numpy as np

from edgeproof.errors import Refusal, listing, suggest
from edgeproof.formats.description import Model, Shape, Tensor
from edgeproof.inputs.files import files_in
from edgeproof.inputs.image_to_tensor import dequantize
from edgeproof.inputs.slots import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    Array,
    Slot,
    image_layout,
    matches,
    permuted,
    require_sizes,
    shape_text,
    squeezed,
)

MAX_UNPACKED_BYTES = 4 * 2**30


@dataclass(frozen=True, slots=True)
class StoredArray:
    """An array in a .npy file or, with a key, in a .npz file."""

    path: str
    key: str | None
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return self.path if self.key is None else f"{self.key} in {self.path}"

    def piece(self, index: int, count: int) -> Array:
        """Return one of `count` equal parts along the first axis."""
        data = self.load()
        if count == 1:
            return data
        rows = len(data) // count
        return data[index * rows : (index + 1) * rows]

    def load(self) -> Array:
        with reading(self.path):
            if self.key is None:
                mapped: Array = np.load(self.path, mmap_mode="r", allow_pickle=False)
                return mapped
            return _unpack(self.path, self.key, Path(self.path).stat().st_mtime_ns)


@lru_cache(maxsize=16)
def _unpack(path: str, key: str, modified: int) -> Array:
    with np.load(path, allow_pickle=False) as archive:
        array: Array = archive[key]
    return array


@contextmanager
def reading(path: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, EOFError, SyntaxError, zipfile.BadZipFile, zlib.error) as error:
        raise Refusal(
            f"{path} is not a readable NumPy file: {error}.", "Save it again with numpy.save() or numpy.savez()."
        ) from None


def list_arrays(path: str) -> list[StoredArray]:
    """List the arrays in a .npy or .npz file, reading only their headers."""
    with reading(path), Path(path).open("rb") as file:
        if file.read(2) != b"PK":
            file.seek(0)
            shape, size = _header(file, path)
            if Path(path).stat().st_size < file.tell() + size:
                raise ValueError("it is truncated")
            return [StoredArray(path, None, shape)]
        found = []
        with zipfile.ZipFile(file) as archive:
            for name in archive.namelist():
                with archive.open(name) as member:
                    shape, size = _header(member, path)
                if size > MAX_UNPACKED_BYTES:
                    raise Refusal(
                        f"{name} in {path} unpacks to more than {MAX_UNPACKED_BYTES >> 30} GiB.",
                        "Save it as .npy, which is read a sample at a time, or as several files.",
                    )
                found.append(StoredArray(path, name.removesuffix(".npy"), shape))
        return found


def _header(file: IO[bytes], path: str) -> tuple[tuple[int, ...], int]:
    version = np.lib.format.read_magic(file)
    read = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    shape, _, dtype = read(file)
    if dtype.kind not in "biufSU":
        what = "Python objects, which are never loaded, as that can run code" if dtype.hasobject else str(dtype)
        raise Refusal(f"{path} holds {what}.", "Save plain arrays of numbers, booleans or strings.")
    return shape, math.prod(shape) * dtype.itemsize


@dataclass(frozen=True, slots=True)
class Division:
    """How an array splits into samples.

    Cut it into `count` pieces of the shape `piece`, transpose each by `order`, and reshape to `shape`.
    """

    count: int
    piece: tuple[int, ...]
    order: tuple[int, ...] | None
    shape: tuple[int, ...]

    def arrange(self, values: Array) -> Array:
        piece = np.array(values, values.dtype.newbyteorder("=")).reshape(self.piece)
        return (piece.transpose(self.order) if self.order else piece).reshape(self.shape)


def divide(stored: tuple[int, ...], wanted: Shape | None) -> Division | None:
    """Return how an array splits into samples of the wanted shape, or None. An extra first axis counts samples."""
    pieces = [(1, stored), *([(stored[0], stored[1:])] if stored else [])]
    if wanted is None:
        return Division(1, stored, None, stored)
    # Exact ranks first; then with the batch axis, and a single channel's, left out.
    padded = [(count, (1,) * (len(wanted) - len(piece)) + piece) for count, piece in pieces[::-1]]
    padded.sort(key=lambda option: option[0] > 1 and len(stored) < len(wanted))
    options = [(count, piece) for count, piece in pieces + padded if len(piece) == len(wanted)]
    if stored and wanted and wanted[0] and stored[0] % wanted[0] == 0 and len(stored) == len(wanted):
        options.append((stored[0] // wanted[0], (wanted[0], *stored[1:])))
    for count, piece in options:
        if matches(piece, wanted):
            return Division(count, piece, None, piece)
    layout = image_layout(wanted)
    if layout and len(wanted) == 4:
        order = CHANNELS_FIRST if layout.axes == "NCHW" else CHANNELS_LAST
        for count, piece in options:
            if matches(permuted(piece, order), wanted):
                return Division(count, piece, order, tuple(piece[axis] for axis in order))
    known = tuple(size for size in wanted if size is not None)
    if len(known) == len(wanted):
        # A flat row is taken only where there are no channels whose order it would hide.
        flat = [(math.prod(known),)] if len(squeezed(known)) <= 2 else []
        for count, piece in pieces:
            if squeezed(piece) in (squeezed(known), *flat):
                return Division(count, piece, None, known)
    return None


@dataclass(frozen=True, slots=True)
class ArraySource:
    array: StoredArray
    division: Division
    # Each sample's own shape, where the array holds them padded.
    shapes: Sequence[tuple[int, ...]] = ()
    kind = "array"

    @property
    def count(self) -> int:
        return self.division.count

    def name(self, index: int) -> str:
        return self.array.path if self.count == 1 else f"{self.array.path}[{index}]"

    def read(self, index: int) -> Array:
        values = self.division.arrange(self.array.piece(index, self.count))
        return values[tuple(map(slice, self.shapes[index]))] if self.shapes else values


# In a .npz file, the array with this after an input's name has the own shapes of that input's padded samples.
OWN_SHAPES = ".shapes"


def own_shapes(stored: StoredArray, division: Division) -> list[tuple[int, ...]]:
    shapes = stored.load()
    fits = shapes.dtype.kind in "iu" and shapes.shape == (division.count, len(division.shape))
    if not fits or (shapes < 1).any() or (shapes > division.shape).any():
        raise Refusal(f"{stored} does not hold a shape for each of the samples.", "Save the inputs again.")
    return list(map(tuple, shapes.tolist()))


# Tensors as other tools dump them: ONNX's .pb files, and raw little-endian .bin and .f32 files.

RAW_SUFFIXES = {".bin", ".raw", ".f32"}
RAW_INDEX = "inputs.json"
MAX_PROTO_BYTES = 2**30


@dataclass(frozen=True, slots=True)
class ProtoArray(StoredArray):
    def load(self) -> Array:
        return _parse(self.path)[1]


def proto_array(path: str) -> ProtoArray:
    """Read an ONNX tensor file. The array's key is the name that the file gives its tensor."""
    name, array = _parse(path)
    return ProtoArray(path, name or None, array.shape)


def _parse(path: str) -> tuple[str, Array]:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        if Path(path).stat().st_size > MAX_PROTO_BYTES:
            raise ValueError(f"it is larger than {MAX_PROTO_BYTES >> 30} GiB")
        tensor = onnx.load_tensor_from_string(Path(path).read_bytes())
        if tensor.external_data or not tensor.data_type:
            raise ValueError("it holds no values")
        array = onnx.numpy_helper.to_array(tensor)
    except (DecodeError, OSError, ValueError, TypeError, KeyError) as error:
        raise Refusal(f"{path} is not an ONNX tensor: {error}.", "Give an input_N.pb or output_N.pb file.") from None
    return tensor.name, array.astype(str) if array.dtype == object else array


@dataclass(frozen=True, slots=True)
class RawArray(StoredArray):
    dtype: str

    def load(self) -> Array:
        with reading(self.path):
            return np.memmap(self.path, np.dtype(self.dtype).newbyteorder("<"), "r", shape=self.shape)


class _RawIndex(msgspec.Struct):
    shapes: dict[str, tuple[Annotated[int, msgspec.Meta(ge=1)], ...]] = {}


@lru_cache(maxsize=2)
def _saved_shapes(index: Path, modified: int) -> dict[str, tuple[int, ...]]:
    """Return, by file, the shapes that --save-inputs wrote down. Another program's file of that name has none."""
    try:
        return msgspec.json.decode(index.read_bytes(), type=_RawIndex).shapes
    except (OSError, msgspec.DecodeError, UnicodeDecodeError):
        return {}


def raw_array(path: str, slot: Slot) -> RawArray:
    """Describe a raw file as samples of an input.

    A .f32 file holds float32. Any other holds the baseline's type or, if its size rules that out, another variant's.
    """
    index = Path(path).with_name(RAW_INDEX)
    shape = _saved_shapes(index, index.stat().st_mtime_ns).get(Path(path).name) if index.is_file() else None
    if shape is None:
        require_sizes([slot])
    size, shape = Path(path).stat().st_size, shape or slot.baseline.sizes
    stored = [port.tensor.dtype for port in slot.ports if port.tensor.dtype != "string"]
    dtypes = ["float32"] if path.lower().endswith(".f32") or not stored else stored
    for dtype in dtypes:
        count, rest = divmod(size, math.prod(shape) * np.dtype(dtype).itemsize)
        if count and not rest:
            return RawArray(path, None, (count, *shape), dtype)
    needed = math.prod(shape) * np.dtype(dtypes[0]).itemsize
    raise Refusal(
        f"{path} has {size:,} bytes, but a sample of {slot.name} ({shape_text(shape)} {dtypes[0]}) takes {needed:,}.",
        "Save whole samples of that type; name a file of float32 values .f32.",
    )


# Outputs that the user vouches for, to serve as the baseline's reference.


class Expected:
    def __init__(self, model: Model) -> None:
        self._model = model
        # By output, the arrays in the order of the samples.
        self._arrays: dict[str, list[StoredArray]] = defaultdict(list)
        self._each: dict[str, int] = {}

    def __bool__(self) -> bool:
        return bool(self._arrays)

    @property
    def lacking(self) -> list[str]:
        return [tensor.name for tensor in self._model.outputs if tensor.name not in self._arrays]

    def output_for(self, array: StoredArray) -> Tensor | None:
        outputs, stem = self._model.outputs, Path(array.path).stem
        named = next((tensor for tensor in outputs if (array.key or stem) in (tensor.name, tensor.tensor)), None)
        numbered = re.fullmatch(r"output_(\d+)\.pb", Path(array.path).name, re.I)
        return named or (outputs[int(numbered[1])] if numbered and int(numbered[1]) < len(outputs) else None)

    def take(self, array: StoredArray) -> bool:
        """Keep an array that lies among the inputs, if it names an output."""
        if tensor := self.output_for(array):
            self._arrays[tensor.name].append(array)
        return tensor is not None

    def take_from(self, paths: Sequence[str]) -> None:
        """Load the files given with --expected. They replace any outputs that were found among the inputs."""
        self._arrays.clear()
        outputs = self._model.outputs
        for path in paths:
            arrays = list(_arrays_in(path))
            taken = [array for array in arrays if self.take(array)]
            inputs = {tensor.name for tensor in self._model.inputs}
            stray = [array for array in arrays if self.output_for(array) is None and array.key not in inputs]
            if not taken and len(outputs) == 1 and len({array.key for array in arrays}) == 1:
                self._arrays[outputs[0].name] += arrays
            elif not taken or (self.lacking and stray):
                keys = [array.key or Path(array.path).stem for array in stray]
                raise Refusal(
                    f"{path} holds {listing(keys) or 'no arrays'}, which is no output of the model.",
                    suggest(keys[0] if keys else "", (tensor.name for tensor in outputs)),
                )

    def settle(self, samples: int) -> None:
        """Check that each output's files split the samples evenly along their first axis, and store the count."""
        for name, arrays in self._arrays.items():
            each, rest = divmod(samples, len(arrays))
            if rest or (each > 1 and any(not array.shape or array.shape[0] % each for array in arrays)):
                raise Refusal(
                    f"{arrays[0]}: {shape_text(arrays[0].shape)} (1 of {len(arrays)}) does not fit {samples} samples.",
                    "Give one file a sample, or one file whose first axis counts the samples.",
                )
            self._each[name] = each

    def outputs(self, sample: int, computed: Mapping[str, Array]) -> dict[str, Array]:
        """Return the computed outputs, with the expected values substituted where they were given."""
        found = dict(computed)
        for tensor in self._model.outputs:
            if tensor.name not in self._arrays:
                continue
            each = self._each[tensor.name]
            array = self._arrays[tensor.name][sample // each]
            data, shape = array.piece(sample % each, each), computed[tensor.name].shape
            if squeezed(data.shape) != squeezed(shape):
                raise Refusal(
                    f"{array} has {shape_text(data.shape)} for a sample, but the model gives {shape_text(shape)}.",
                    "Give the outputs that belong to these inputs.",
                )
            found[tensor.name] = dequantize(np.array(data).reshape(shape), tensor)
        return found


def _arrays_in(path: str) -> Iterator[StoredArray]:
    if not Path(path).exists():
        raise Refusal(f"The expected outputs {path} do not exist.", "Check the path.")
    for file in files_in(Path(path)):
        suffix = Path(file).suffix.lower()
        if suffix == ".pb" and not Path(file).name.startswith("input_"):
            yield proto_array(file)
        elif suffix in (".npy", ".npz"):
            yield from list_arrays(file)
