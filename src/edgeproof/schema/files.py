"""Writes files atomically: JSON documents and arrays."""

import errno
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from edgeproof.errors import Refusal
from edgeproof.schema.result import Result
from edgeproof.worker import scratch, system

# Atomic writes, and their error messages.

# What a command that was killed may leave in a run's folder.
DRAFTS, REVISION_PREFIX = ".*.draft", ".revision-"


class CannotWrite(Refusal):
    """A write failed because of the disk, not because of a model or an input."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an OSError in the block into a `CannotWrite` that says how to choose another place."""
    try:
        yield
    except OSError as error:
        first = "Free some space, or choose" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Choose"
        raise CannotWrite(
            f"Cannot write to {path}: {error.strerror or error}.", f"{first} another place with {_setting_for(path)}."
        ) from None


def _setting_for(path: Path) -> str:
    if path.is_relative_to(system.cache_folder()):
        return "EDGEPROOF_CACHE"
    return "TMPDIR" if is_scratch(path) else "--out"


def is_scratch(path: Path) -> bool:
    return any(os.path.exists(f"{above}{scratch.LOCK}") for above in (path, *path.parents))


@contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """Yield a temporary path beside `path`, to be renamed once the file is complete. A leftover is removed."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}.draft")
    try:
        yield draft
    finally:
        with suppress(OSError):
            draft.unlink()


def write_whole(path: Path, data: bytes) -> None:
    with draft_of(path) as draft:
        draft.write_bytes(data)
        draft.replace(path)


# JSON documents.

# JSON requires escaping only the control characters below the space, but these can also control a terminal.
STEERING = re.compile(r"[\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")


def to_json(value: object) -> bytes:
    if isinstance(value, Result) and value.anonymous:
        value = msgspec.structs.replace(value, folder=shown_folder(value))
    with _as_utf8():
        text = msgspec.json.format(msgspec.json.encode(value)).decode()
    return STEERING.sub(lambda found: f"\\u{ord(found[0]):04x}", text).encode() + b"\n"


def to_lines(values: Iterable[object]) -> bytes:
    with _as_utf8():
        return msgspec.json.Encoder().encode_lines(values)


@contextmanager
def _as_utf8() -> Iterator[None]:
    try:
        yield
    except UnicodeEncodeError as error:
        problem = f"The name {error.object} is not UTF-8, so it cannot be stored."
        raise Refusal(problem, "Rename that file or folder.") from None


def nearby(folder: str) -> str:
    """Return a folder's path from the working folder, if it is inside that."""
    return str(Path(folder).relative_to(Path.cwd())) if Path(folder).is_relative_to(Path.cwd()) else folder


def shown_folder(result: Result) -> str:
    """Return the run's folder for display: relative to the working folder, if it is inside that.

    Otherwise an anonymous result shows only the folder's name.
    """
    folder = Path(result.folder)
    return folder.name if result.anonymous and not folder.is_relative_to(Path.cwd()) else nearby(str(folder))


# Arrays in .npz files.

Array = NDArray[Any]

# Deflate takes seconds for this many bytes. Larger data is compressed only if it shrinks to this fraction.
QUICKLY_COMPRESSED, WELL_COMPRESSED = 2**25, 0.05
PROBES, PROBED_VALUES = 16, 2**12
BUFFER_VALUES = 2**17


def write_arrays(
    path: Path, arrays: Mapping[str, Array] | Iterable[tuple[str, Array]], compressed: bool = True
) -> None:
    """Write arrays to a .npz file. Pairs are consumed one at a time, so they need not fit in memory together."""
    with _archive(path) as archive:
        for name, array in arrays.items() if isinstance(arrays, Mapping) else arrays:
            _add(archive, name, *_shape_and_dtype(_storable(array)), [array], compressed)


def write_samples(path: Path, samples: Sequence[Mapping[str, Array]]) -> None:
    """Store each output with the sample as a new first axis or, if its shape varies, as `name[0]` and so on."""
    with _archive(path) as archive:
        for name in samples[0]:
            shapes, dtypes = zip(*(_shape_and_dtype(_storable(each[name])) for each in samples), strict=True)
            compressed = _is_worth_compressing(_storable(samples[0][name]), len(samples))
            values = (_storable(each[name]) for each in samples)
            if len(set(shapes)) == 1:
                _add(archive, name, (len(samples), *shapes[0]), np.result_type(*dtypes), values, compressed)
            else:
                for number, value in enumerate(values):
                    _add(archive, f"{name}[{number}]", value.shape, value.dtype, [value], compressed)


def _storable(value: Array) -> Array:
    return value.astype(str) if value.dtype == object else value


def _shape_and_dtype(value: Array) -> tuple[tuple[int, ...], np.dtype[Any]]:
    return value.shape, value.dtype


def _is_worth_compressing(first: Array, count: int) -> bool:
    if first.nbytes * count <= QUICKLY_COMPRESSED:
        return True
    starts = range(0, first.size, 1 + first.size // PROBES)
    probe = b"".join(first.flat[start : start + PROBED_VALUES].tobytes() for start in starts)
    return len(zlib.compress(probe, 1)) < WELL_COMPRESSED * len(probe)


@contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    # Not np.savez, whose own argument names, such as "file", could be a tensor's name.
    with draft_of(path) as draft:
        with draft.open("wb") as file, zipfile.ZipFile(file, "w", compresslevel=1) as archive:
            yield archive
        draft.replace(path)


def _add(
    archive: zipfile.ZipFile,
    name: str,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    parts: Iterable[Array],
    compressed: bool,
) -> None:
    """Write one array, given as consecutive parts."""
    archive.compression = zipfile.ZIP_DEFLATED if compressed else zipfile.ZIP_STORED
    with archive.open(name + ".npy", "w", force_zip64=True) as member:
        header = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(member, header)
        for part in parts:
            values = part.astype(dtype, copy=False).ravel()
            for start in range(0, values.size, BUFFER_VALUES):
                member.write(values[start : start + BUFFER_VALUES].tobytes())
            del part, values  # Free them before the next part is produced.
