"""Gives a language model of transformers the inputs and outputs of an export with a cache, by Optimum's names."""

from __future__ import annotations

import inspect
from typing import Any, Callable

import torch

NEW, PAST, TOTAL = "sequence_length", "past_sequence_length", "total_sequence_length"
PARTS = ("key", "value")
PAST_TOKENS, NEW_TOKENS = 5, 4


def wrapped(model: Any) -> tuple[Callable[..., dict[str, Any]], dict[str, Any], dict[str, dict[int, str]]] | None:
    """Return the call, its example inputs and their dynamic axes. None if its cache is more than keys and values."""
    from transformers import DynamicCache

    parameters = inspect.signature(model.forward).parameters
    keyword = next((name for name in ("past_key_values", "cache") if name in parameters), None)
    if keyword is None or "position_ids" not in parameters:
        return None

    def call(module: Any, tokens: Any, mask: Any, positions: Any, *past: Any) -> dict[str, Any]:
        cache = DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        given = {"input_ids": tokens, "attention_mask": mask, "position_ids": positions, keyword: cache}
        found = {"logits": module(**given, use_cache=True, return_dict=True).logits}
        for number, layer in enumerate(cache.layers):
            found.update({f"present.{number}.key": layer.keys, f"present.{number}.value": layer.values})
        return found

    count, classes = PAST_TOKENS + NEW_TOKENS, model.get_input_embeddings().num_embeddings
    tokens = torch.randint(classes // 4, classes * 3 // 4, (1, count), generator=torch.Generator().manual_seed(0))
    mask, positions = torch.ones_like(tokens), torch.arange(count)[None]
    try:
        with torch.no_grad():
            _, *past = call(model, tokens[:, :PAST_TOKENS], mask[:, :PAST_TOKENS], positions[:, :PAST_TOKENS]).values()
    except Exception:  # A recurrent or hybrid model refuses this cache in a way of its own.
        return None
    if not past or not all(isinstance(each, torch.Tensor) and each.shape[2:3] == (PAST_TOKENS,) for each in past):
        return None
    example = {"input_ids": tokens[:, PAST_TOKENS:], "attention_mask": mask, "position_ids": positions[:, PAST_TOKENS:]}
    axes = {"input_ids": {1: NEW}, "attention_mask": {1: TOTAL}, "position_ids": {1: NEW}}
    for k, value in enumerate(past):
        name = f"past_key_values.{k // 2}.{PARTS[k % 2]}"
        example[name], axes[name] = value.contiguous(), {2: PAST}
    return call, {name: value.clone() for name, value in example.items()}, axes
