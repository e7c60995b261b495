"""Recognizes a language model with a cache by its inputs, and works out how it is fed."""

import re
from pathlib import Path
from typing import Any

from edgeproof.errors import Refusal
from edgeproof.formats.description import Model, Tensor
from edgeproof.inputs.shipped import Shipped
from edgeproof.worker.messages import Cache, DecoderSpec

ROLES = {
    "input_ids": "tokens",
    "attention_mask": "mask",
    "position_ids": "positions",
    "cache_position": "positions",
    "token_type_ids": "segments",
    "use_cache_branch": "branch",
    "beam_idx": "zero",
    "num_logits_to_keep": "zero",
    "logits_to_keep": "zero",
}
PAST = re.compile(r"past(_key_values)?(?=[._])")
CONTEXT_KEYS = ("context_length", "max_position_embeddings", "n_positions")
GENAI, CONFIG = "genai_config.json", "config.json"
LARGEST_SIZE = 2**31 - 1


def is_decoder(model: Model) -> bool:
    """Return whether a model takes only tokens and their cache, by Optimum's or onnxruntime-genai's names."""
    if model.gguf:
        return True
    others = [tensor for tensor in model.inputs if tensor.name not in ROLES]
    names = {tensor.name for tensor in model.inputs}
    grows = all(_present(tensor, model) and None in (tensor.shape or ())[1:] for tensor in others)
    return "input_ids" in names and bool(logits_of(model)) and grows and bool(others or model.stateful)


def logits_of(model: Model) -> Tensor | None:
    return next((tensor for tensor in model.outputs if tensor.name == "logits"), None)


def _present(past: Tensor, model: Model) -> Tensor | None:
    names = [PAST.sub(word, past.name, count=1) for word in ("present", r"present\1")] if PAST.match(past.name) else []
    return next((tensor for tensor in model.outputs if tensor.name in names), None)


def gives_only_last(model: Model) -> bool:
    """Return whether a prefill gives logits for its last token alone."""
    logits = logits_of(model)
    return bool(logits and logits.shape and logits.shape[-2] == 1)


def vocabulary_size(model: Model) -> int | None:
    logits, tokens = logits_of(model), next(t for t in model.inputs if t.name in ("input_ids", "tokens"))
    return tokens.valid_range[1] + 1 if tokens.valid_range else (logits and logits.shape and logits.shape[-1]) or None


def _stated_size(shipped: Shipped, *keys: str) -> int | None:
    """Return the first of these sizes that the side files give. That of genai_config.json overrules config.json's."""
    genai = _section(shipped.config(GENAI), "model")
    places = ((GENAI, _section(genai, "decoder")), (GENAI, genai), (CONFIG, shipped.config(CONFIG)))
    for key in keys:
        for name, settings in places:
            size = settings.get(key)
            # Models without a limit write 0 or -1.
            if size in (None, 0, -1):
                continue
            if type(size) is not int or not 0 < size <= LARGEST_SIZE:
                raise Refusal(
                    f"{shipped.file(name)} gives {key} as {size!r:.40}, which is no size.",
                    "Correct it, or download the file again.",
                )
            return size
    return None


def _section(settings: dict[str, Any], key: str) -> dict[str, Any]:
    found = settings.get(key)
    return found if isinstance(found, dict) else {}


def context_length(model: Model, shipped: Shipped) -> int | None:
    if model.gguf:
        return model.gguf.context_length
    return _stated_size(shipped, *CONTEXT_KEYS)


def decoder_spec(model: Model, shipped: Shipped) -> DecoderSpec:
    if model.gguf:
        if not model.gguf.generates:
            problem = f"{Path(model.path).name} is of the kind {model.gguf.architecture}, which predicts no next token."
            raise Refusal(problem, "Give a language model, or an ONNX export of this one.")
        return {"precision": model.precision}
    caches = [_cache(tensor, model, shipped) for tensor in model.inputs if tensor.name not in ROLES]
    attentions = sum(each.count for each in model.operators if each.type == "GroupQueryAttention")
    return {
        "inputs": [
            {"tensor": t.tensor, "role": ROLES[t.name], "dtype": t.dtype, "rank": len(t.shape or ())}
            for t in model.inputs
            if t.name in ROLES
        ],
        "caches": caches,
        "cache_type": caches[0]["dtype"].replace("float", "f") if caches else None,
        "logits": next(tensor.tensor for tensor in model.outputs if tensor.name == "logits"),
        "in_place": len(caches) == 2 * attentions,
        "precision": model.precision,
    }


def _cache(past: Tensor, model: Model, shipped: Shipped) -> Cache:
    present, shape = _present(past, model), list(past.shape or ())
    assert present is not None
    names = past.axis_names or ("",) * len(shape)
    dynamic = [axis for axis, size in enumerate(shape) if size is None]
    named = [axis for axis in dynamic if re.search("seq|past|len", names[axis], re.I)]
    axis = next(iter(named), len(shape) - 2 if len(shape) - 2 in dynamic else dynamic[-1])
    # Another axis before the heads is the batch, and one after them the size of a head.
    sizes = [size or (1 if k <= max(axis, 1) else _head_size(past, model, shipped)) for k, size in enumerate(shape)]
    return {"past": past.tensor, "present": present.tensor, "dtype": past.dtype, "shape": sizes, "axis": axis}


def _head_size(past: Tensor, model: Model, shipped: Shipped) -> int:
    size = _stated_size(shipped, "head_size", "head_dim")
    if not size and (heads := _stated_size(shipped, "num_attention_heads")):
        size = (_stated_size(shipped, "hidden_size") or 0) // heads
    if not size:
        problem = f"{Path(model.path).name} does not say how large a head of {past.name} is."
        raise Refusal(problem, "Put its genai_config.json or config.json beside it.")
    return size
