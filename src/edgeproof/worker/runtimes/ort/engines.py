"""TensorRT's engines, built once and kept in the cache.

A build takes minutes, and picks its kernels by timing them, so two builds differ. With one engine for all processes,
the one that is timed is the one that was checked.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import shutil
import tempfile
import time
from functools import lru_cache
from pathlib import Path
from typing import Callable, Iterator

from ... import system
from ...drivers import cuda
from ...messages import Spec
from ...shapes import at_extreme
from ..base import Unavailable
from . import providers
from .providers import TENSORRT, Provider

FOLDER, ENABLE, TABLE = "trt_engine_cache_path", "trt_engine_cache_enable", "trt_int8_calibration_table_name"
SECONDS_FILE = "build_seconds"
# How protobuf stores the name of a tensor's external file: the key, then the value's length and the value.
LOCATION = re.compile(rb"\n\x08location\x12([\x80-\xff]?[\x00-\x7f])")
LONGEST_ENTRY = 8192


def is_ours(provider: Provider) -> bool:
    """Return whether edgeproof caches this provider's engines. A user may name a folder, or switch the cache off."""
    given = provider.options
    return provider.name == TENSORRT and FOLDER not in given and providers.is_on(given, ENABLE, default=True)


def with_profile(provider: Provider, spec: Spec) -> Provider:
    """Tell TensorRT the range of the samples' shapes. It would otherwise build its engine again as the range grows."""
    given = any(key.startswith("trt_profile_") for key in provider.options)
    if provider.name != TENSORRT or given or not any(each.get("varying") for each in spec["inputs"]):
        return provider

    def listed(largest: bool) -> str:
        sized = (each for each in spec["inputs"] if each["shape"])
        return ",".join(f"{each['tensor']}:{'x'.join(map(str, at_extreme(each, largest)))}" for each in sized)

    profile = {f"trt_profile_{kind}_shapes": listed(kind != "min") for kind in ("min", "opt", "max")}
    return provider._replace(options={**provider.options, **profile})


def folder_for(spec: Spec, provider: Provider) -> Path:
    """Return the cache folder of this engine. The provider's own name for it omits the weights and most options."""
    import onnxruntime

    files = [spec["path"], *_weight_files(spec["path"], spec.get("data_folder") or os.path.dirname(spec["path"]))]
    files += [provider.options[TABLE]] if TABLE in provider.options else []
    facts = [
        [(os.path.basename(file), _digest(file, os.stat(file).st_mtime_ns)) for file in files],
        [at_extreme(tensor, largest=True) for tensor in spec["inputs"]],
        {**spec["options"], **provider.options},
        [onnxruntime.__version__, cuda.describe(provider.number), cuda.allows_tf32(provider.number)],
    ]
    key = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]
    return Path(system.cache_folder(), "tensorrt", key)


def cached_in(folder: Path, provider: Provider) -> Provider:
    """Return the provider with options that keep its engine in this folder."""
    given = dict(provider.options, **{ENABLE: "True", FOLDER: str(folder)})
    if TABLE in given:  # It would be looked for in the cache's folder.
        given[TABLE] = os.path.abspath(given[TABLE])
    return provider._replace(options=given)


def build(folder: Path, run_in: Callable[[Path], None], try_kept: bool) -> None:
    """Fill the folder, unless that was done. `run_in` loads the model with its cache in a folder, and runs it once.

    With `try_kept`, a kept engine is run too: the provider then replaces one that another TensorRT built.
    """
    if build_seconds(folder) is not None:
        try:
            if try_kept:
                run_in(folder)
            return
        except Exception as error:
            if "deserialize" not in str(error):
                raise
    shutil.rmtree(folder, ignore_errors=True)
    # In the worker's own temporary folder, so that a build that is killed leaves nothing.
    with tempfile.TemporaryDirectory() as scratch:
        started = time.monotonic()
        run_in(Path(scratch))
        Path(scratch, SECONDS_FILE).write_text(f"{time.monotonic() - started:.3f}")
        _publish(scratch, folder)


def _publish(scratch: str, folder: Path) -> None:
    """Copy the built engine into the cache atomically. If another run was quicker, its engine stays."""
    beside = f"{folder}.{os.getpid()}"
    try:
        shutil.copytree(scratch, beside)
        os.rename(beside, folder)
    except OSError as error:
        shutil.rmtree(beside, ignore_errors=True)
        if build_seconds(folder) is None:
            fix = "Free some space, or set EDGEPROOF_CACHE to another folder."
            raise Unavailable(f"TensorRT's engine cannot be kept in {folder.parent} ({error}). {fix}") from None


def build_seconds(folder: Path) -> float | None:
    with contextlib.suppress(ValueError):
        return float(system.read_text(str(folder / SECONDS_FILE)))
    return None


@lru_cache(maxsize=None)
def _digest(path: str, changed_ns: int) -> str:
    """Return the file's SHA-256. It is cached, so that the load that follows a build is not timed with it."""
    digest = hashlib.sha256()
    for piece in _pieces(path):
        digest.update(piece)
    return digest.hexdigest()


def _weight_files(path: str, folder: str) -> list[str]:
    files = [os.path.join(folder, name) for name in _locations(path, os.stat(path).st_mtime_ns)]
    return list(filter(os.path.isfile, files))


@lru_cache(maxsize=None)
def _locations(path: str, changed_ns: int) -> list[str]:
    names, data = set(), b""
    for piece in _pieces(path):
        data = data[-LONGEST_ENTRY:] + piece
        for found in LOCATION.finditer(data):
            size = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(found[1]))
            names.add(data[found.end() : found.end() + size].decode("utf-8", "replace"))
    return sorted(names)


def _pieces(path: str) -> Iterator[bytes]:
    """Yield the file in small pieces, so that it does not raise the peak memory from which the model's is counted."""
    with open(path, "rb") as file:
        yield from iter(lambda: file.read(1 << 18), b"")
