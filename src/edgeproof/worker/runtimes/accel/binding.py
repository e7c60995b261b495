"""The delegate's C structures and functions, for ctypes."""

from __future__ import annotations

import ctypes
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p
from functools import lru_cache

from . import build

ERROR_SIZE = 512
BACKEND_VERSION = 1
NUMBERS = (
    *("number", "op_index", "kind", "is_unsigned", "rounding"),
    *("batch", "in_h", "in_w", "in_c", "out_h", "out_w", "out_c"),
    *("kernel_h", "kernel_w", "stride_h", "stride_w", "dilation_h", "dilation_w", "pad_top", "pad_left"),
    *("depth_multiplier", "input_zero", "filter_zero", "output_zero", "act_min", "act_max"),
)
ARRAYS = ("filter", "bias", "multiplier", "shift", "scale")


class CLayer(ctypes.Structure):
    _fields_ = (*((name, c_int32) for name in NUMBERS), *((name, c_void_p) for name in ARRAYS))


Run = CFUNCTYPE(c_int, c_void_p, POINTER(CLayer), c_void_p, c_void_p, c_void_p, c_void_p)
Observer = CFUNCTYPE(None, POINTER(CLayer), c_void_p, c_void_p, c_int64)


class CBackend(ctypes.Structure):
    _fields_ = (
        ("version", c_int32),
        ("is_hardware", c_int32),
        ("name", c_char_p),
        *((name, c_void_p) for name in ("open", "declines", "prepare")),
        ("run", Run),
        *((name, c_void_p) for name in ("release", "close", "allocate", "deallocate")),
    )


SIGNATURES = {
    "ep_reference": (None, POINTER(CLayer), c_void_p, c_void_p),
    "ep_requantize_all": (None, POINTER(CLayer), c_void_p, c_void_p, c_size_t),
    "ep_difference_hint": (c_char_p, POINTER(CLayer), c_void_p, c_void_p),
    "ep_delegate_engine": (c_void_p, c_void_p),
    "ep_engine_open": (c_void_p, c_void_p, c_void_p, c_size_t, c_char_p),
    "ep_engine_close": (None, c_void_p),
    "ep_engine_declines": (c_bool, c_void_p, POINTER(CLayer)),
    "ep_engine_prepare": (c_void_p, c_void_p, POINTER(CLayer), c_int, c_char_p),
    "ep_engine_run": (c_int, c_void_p, c_void_p, c_void_p, c_void_p, c_char_p),
    "ep_engine_release": (None, c_void_p, c_void_p),
    "ep_engine_self": (c_void_p, c_void_p),
    "ep_engine_backend": (POINTER(CBackend), c_void_p),
    "ep_engine_kernels": (c_char_p, c_void_p),
    "ep_engine_mismatch": (c_char_p, c_void_p),
}


@lru_cache(maxsize=None)
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(build.built()))
    for name, (result, *arguments) in SIGNATURES.items():
        getattr(loaded, name).restype, getattr(loaded, name).argtypes = result, arguments
    return loaded
