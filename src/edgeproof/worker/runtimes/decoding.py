"""The contract of a language model that keeps a cache, and the inputs that exporters give such a model.

A runtime that can carry a cache has `open_decoder(spec)`, which returns a Decoder.
"""

from __future__ import annotations

from typing import Sequence

import numpy as np

from ..messages import Cache, DecoderSpec, InputSpec, Spec
from .base import Array, Session


class Decoder(Session):
    def reset(self) -> None:
        """Empty the cache."""
        raise NotImplementedError

    def forward(self, tokens: Array, rows: Sequence[int]) -> Array:
        """Append tokens to the cache. Return the logits after those at these places, valid until the next call."""
        raise NotImplementedError


def step_inputs(decoder: DecoderSpec, tokens: Array, past: int) -> dict[str, Array]:
    """Return every input but the cache, for tokens that follow `past` others."""
    total = past + len(tokens)
    found = {}
    for each in decoder["inputs"]:
        role, dtype = each["role"], each["dtype"]
        if role == "tokens":
            value = tokens
        elif role == "positions":
            value = np.arange(past, total)
        elif role == "mask":
            value = np.ones(total, dtype)
        elif role == "segments":
            value = np.zeros(len(tokens), dtype)
        else:  # One number: whether there is a cache yet, the beam, or how many logits to leave out.
            value = np.array([role == "branch" and past > 0])
        found[each["tensor"]] = value.astype(dtype).reshape([1] * (each["rank"] - 1) + [-1] * (each["rank"] > 0))
    return found


def empty(cache: Cache, length: int = 0) -> Array:
    shape = list(cache["shape"])
    shape[cache["axis"]] = length
    return np.zeros(shape, cache["dtype"])


def chosen_rows(logits: Array, count: int, rows: Sequence[int]) -> Array:
    """Return some rows of the logits of `count` tokens. A file may give only the last."""
    table = logits.reshape(-1, logits.shape[-1])
    if len(rows) == 1 and rows[0] == count - 1:
        return table[-1:]
    return np.asarray(table[np.asarray(rows, int) - (count - len(table))])


def example_inputs(decoder: DecoderSpec) -> list[Array]:
    """Return the inputs of one step that follows one token, in the order of `as_plain_model`."""
    return [*step_inputs(decoder, np.zeros(1, int), 1).values(), *(empty(each, 1) for each in decoder["caches"])]


def as_plain_model(spec: Spec) -> Spec:
    """Return the spec with the file's own inputs and outputs, and the range of each size that varies."""
    decoder = spec["decoder"]
    named = [(each["tensor"], each["rank"] - 1, each["role"]) for each in decoder["inputs"]]
    named += [(each["past"], each["axis"], "cache") for each in decoder["caches"]]
    inputs: list[InputSpec] = []
    for (name, axis, role), value in zip(named, example_inputs(decoder)):
        inputs.append({"name": name, "tensor": name, "dtype": value.dtype.name, "shape": value.shape})
        if role in ("tokens", "positions", "mask", "segments", "cache"):
            inputs[-1]["varying"] = [(axis, int(role != "cache"), decoder["context"])]
    outputs = [decoder["logits"], *(each["present"] for each in decoder["caches"])]
    return {
        **spec,
        "inputs": inputs,
        "outputs": [{"name": name, "tensor": name, "dtype": "float32", "keys": ()} for name in outputs],
    }
