"""Classifiers agree when they pick the same class."""

import re
from statistics import fmean

import numpy as np

from edgeproof.analysis.difference import Array
from edgeproof.models.description import Model

NAMED_AS_SCORES = re.compile(r"logit|prob|class|softmax|predict", re.I)
USUAL_CLASS_COUNTS = (10, 100, 1000, 1001)
DENSE = re.compile(r"gemm|matmul|fully|add|conv", re.I)
# A changed answer is excused when the reference itself found the new class at least half as likely.
NEAR_TIE = 0.5


def recognize(model: Model, value: Array) -> bool:
    """Only where it is safe: an embedding is one row of numbers too, and its top-1 means nothing."""
    (output, *others) = model.outputs
    if others or np.squeeze(value).ndim != 1 or value.dtype.kind != "f":
        return False
    maker = output.made_by or ""
    usual = value.size in USUAL_CLASS_COUNTS and DENSE.search(maker)
    return bool("softmax" in maker.lower() or NAMED_AS_SCORES.search(output.name) or usual)


def observe(reference: Array, output: Array, step: float) -> dict[str, list[float]]:
    expected, found = (np.nan_to_num(v.astype(np.float64).ravel()) for v in (reference, output))
    if expected.size != found.size or not found.size:
        return {"top1": [0.0], "decisive": [1.0]}
    chosen = expected[found.argmax()]
    probabilities = expected.min() >= 0 and expected.max() <= 1.001
    odds = chosen / max(expected.max(), 1e-30) if probabilities else np.exp(chosen - expected.max())
    # Compared by the reference's scores, since quantized scores often tie.
    same = chosen == expected.max()
    seen = {"top1": [float(same)], "decisive": [float(not same and odds < NEAR_TIE)]}
    if expected.size > 5:
        top = np.argsort(-found, kind="stable")[:5]
        # Scores within a step of the fifth are as good as tied with it.
        fifth = np.sort(expected)[-5] - max(step, 1e-6)
        seen["top5"] = [float(np.mean(expected[top] >= fifth))]
    return seen


def figures(seen: dict[str, list[float]]) -> tuple[dict[str, float], str]:
    found = {f"{name}_agreement": fmean(seen[name]) for name in ("top1", "top5") if name in seen}
    same, count, decisive = int(sum(seen["top1"])), len(seen["top1"]), int(sum(seen["decisive"]))
    text = f"top-1 {same}/{count}"
    if ties := count - same - decisive:
        text += f" ({ties} near-tie{'s' * (ties > 1)})"
    if "top5" in seen:
        text += f", top-5 {found['top5_agreement']:.0%}"
    return found | {"decisive_changes": decisive}, text
