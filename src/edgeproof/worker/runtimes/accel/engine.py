"""From a route to the delegate's options, and running one layer without a model."""

from __future__ import annotations

import ctypes
import os
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from ..base import Array, Fields, Unavailable
from . import binding, hardware
from .hardware import counters
from .layer import Layer, to_c
from .python_backend import PythonBackend

ROUTE_ONLY = ("rest", "function", "library", "check", "verify", "macs", "rtl", "clock")
ENGINES = ("rtl", "fpga")

_python_backend = lru_cache(maxsize=None)(PythonBackend)


def options_of(spec: dict[str, Any]) -> dict[str, str]:
    chosen = spec["options"]
    options = {key: value for key, value in chosen.items() if key not in ROUTE_ONLY}
    options["threads"] = str(spec["threads"])
    if spec["device"] == "python":
        options["backend_address"] = str(_python_backend(chosen["function"]).address)
    elif spec["device"] == "custom":
        options["backend"] = os.path.abspath(chosen["library"]) if chosen["library"] == "exact" else chosen["library"]
    elif spec["device"] == "rtl":
        options["backend"] = str(hardware.simulator(chosen.get("macs"), chosen.get("rtl"), "waveform" in chosen))
    elif spec["device"] == "fpga":
        options["backend"] = str(hardware.board_driver())
    return options


def run_alone(spec: dict[str, Any], fields: Fields, value: Array) -> Fields:
    library, options = binding.library(), options_of(spec)
    layer = replace(Layer(**fields), rounding=options.get("rounding", "reference"))
    keys, values = ((ctypes.c_char_p * len(options))(*map(os.fsencode, texts)) for texts in (options, options.values()))
    error, c_layer = ctypes.create_string_buffer(binding.ERROR_SIZE), to_c(layer)
    engine = library.ep_engine_open(keys, values, len(options), error)
    if not engine:
        raise Unavailable(error.value.decode("utf-8", "replace"))
    given, output, prepared = np.ascontiguousarray(value), np.zeros(layer.output_shape, layer.filter.dtype), None
    try:
        if library.ep_engine_declines(engine, c_layer):
            declined = counters.take(options["backend"], engine)["declined"] if spec["device"] in ENGINES else []
            raise RuntimeError("The back end declines this layer" + "".join(f": {why}" for *_, why in declined) + ".")
        prepared = library.ep_engine_prepare(engine, c_layer, 1, error)
        if not prepared or library.ep_engine_run(engine, prepared, given.ctypes.data, output.ctypes.data, error):
            raise RuntimeError(error.value.decode("utf-8", "replace"))
        counted = counters.take(options["backend"], engine)["layers"] if spec["device"] in ENGINES else []
    finally:
        library.ep_engine_release(engine, prepared)
        library.ep_engine_close(engine)
    return {"output": output, "cycles": counted[0]["cycles"] if counted else None}
