"""What the engine's driver has counted."""

from __future__ import annotations

import ctypes
import json

from ....worker.messages import Counters
from ....worker.runtimes.base import Fields
from . import binding
from .binding import KINDS, POOLINGS, WEIGHTED

BEAT = 16


def take(library: str, engine: int) -> Counters:
    """Return the engine's MAC count, the layers that ran since the last reading, and those that were declined."""
    report = ctypes.CDLL(library).edgeproof_engine_report
    report.restype, report.argtypes = ctypes.c_char_p, [ctypes.c_void_p]
    found = json.loads(report(binding.library().ep_engine_self(engine)))
    return {
        "macs": found["macs"],
        "host": {key: found[key] for key in ("jobs", "bytes_flushed", "bytes_invalidated")},
        "layers": [_layer(each) for each in found["layers"] if each["runs"]],
        "declined": [
            (each["operator"], KINDS[each["kind"]], each["declined"]) for each in found["layers"] if each["declined"]
        ],
    }


def _layer(account: Fields) -> Fields:
    (batch, height, width, channels), (rows, columns) = account["output"], account["kernel"]
    kind = KINDS[account["kind"]]
    depth = rows * columns * (1 if kind == "DEPTHWISE_CONV_2D" else account["channels"])
    shape = f"{channels} at {height}x{width}"
    if kind in WEIGHTED:
        shape = f"{rows}x{columns} {account['channels']}->{shape}"
    elif kind in POOLINGS:
        shape = f"{rows}x{columns} {shape}"
    cycles, computing, load_wait, store_wait, read, written = account["counters"]
    return {
        "layer": account["number"],
        "operator": account["operator"],
        "type": kind,
        "shape": shape,
        "macs": account["runs"] * batch * height * width * channels * depth if kind in WEIGHTED else 0,
        "cycles": cycles,
        "computing": computing,
        "load_wait": load_wait,
        "store_wait": store_wait,
        "bytes_read": BEAT * read,
        "bytes_written": BEAT * written,
    }
