"""Quantizes GGUF files, and uses their tokenizers, with llama.cpp's library. `library` is a route's option."""

import ctypes
import os
from ctypes import c_bool, c_int, c_uint, c_void_p
from functools import lru_cache
from typing import Any

from ...worker.runtimes.ggml import library_for

FILE_TYPES = {"fp32": "ALL_F32", "fp16": "MOSTLY_F16"}
LONGEST_TOKEN = 256


def _library(named: str | None) -> Any:
    return library_for("cpu", {"library": named} if named else {})


def version(library: str | None) -> str:
    return str(_library(library).version)


def convert(path: str, out: str, precision: str, library: str | None) -> None:
    """Write the file in another precision. To a float one, that undoes a quantization exactly."""
    llama = _library(library)
    settings = llama.parameters("model_quantize")
    settings.ftype = llama.constant("LLAMA_FTYPE_" + FILE_TYPES.get(precision, f"MOSTLY_{precision.upper()}"))
    settings.allow_requantize = precision in FILE_TYPES
    if llama.call("llama_model_quantize", c_uint, os.fsencode(path), os.fsencode(out), ctypes.byref(settings)):
        raise llama.failure("quantize the file")


@lru_cache
def _vocabulary(path: str, library: str | None) -> Any:
    llama = _library(library)
    return llama.call("llama_model_get_vocab", c_void_p, llama.load(path, vocab_only=True))


def tokenize(path: str, text: str, library: str | None) -> list[list[int]]:
    """Return the ids of a text with the special tokens that the file adds, and without them."""
    data, found = text.encode(), []
    # A byte is at most a token, and SentencePiece's space has three.
    ids = (c_int * (3 * len(data) + 16))()
    for special in (True, False):
        words = (_vocabulary(path, library), data, len(data), ids, len(ids), c_bool(special), c_bool(True))
        found.append(ids[: _library(library).call("llama_tokenize", c_int, *words)])
    return found


def detokenize(path: str, rows: list[list[int]], library: str | None) -> list[str]:
    return [_text(path, ids, library) for ids in rows]


def _text(path: str, ids: list[int], library: str | None) -> str:
    text = ctypes.create_string_buffer(LONGEST_TOKEN * len(ids) + 1)
    words = (_vocabulary(path, library), (c_int * len(ids))(*ids), len(ids), text, len(text), c_bool(False))
    length = _library(library).call("llama_detokenize", c_int, *words, c_bool(True))
    return text.raw[: max(length, 0)].decode(errors="replace")
