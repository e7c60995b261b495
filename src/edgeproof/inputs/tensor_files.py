"""Tensors as other tools dump them: ONNX's .pb files, and raw little-endian .bin and .f32 files."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgeproof.errors import Refusal
from edgeproof.inputs.arrays import StoredArray, reading
from edgeproof.inputs.columns import Array
from edgeproof.inputs.layout import shape_text
from edgeproof.inputs.slots import Slot, require_sizes

RAW_SUFFIXES = {".bin", ".raw", ".f32"}
MAX_PROTO_BYTES = 2**30


@dataclass(frozen=True, slots=True)
class ProtoArray(StoredArray):
    def load(self) -> Array:
        return _parse(self.path)[1]


def proto_array(path: str) -> ProtoArray:
    """Its key is the name that the file gives its tensor."""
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


def raw_array(path: str, slot: Slot) -> RawArray:
    """A .f32 file holds float32. Any other holds the baseline's own type or, if its size rules that out, a twin's."""
    require_sizes([slot])
    size, shape = Path(path).stat().st_size, slot.baseline.sizes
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
