"""Embeddings agree when they point the same way."""

import re
from collections.abc import Collection
from itertools import combinations
from statistics import fmean
from typing import ClassVar, Self

import numpy as np

from edgeproof.checks.pieces import Derived, flat_pieces, row_pieces
from edgeproof.checks.tasks.base import Evidence, Limit, Sample, Seen, Task, TaskMetric, numbers
from edgeproof.checks.values import Array, Outputs
from edgeproof.formats.description import Tensor
from edgeproof.schema.plan import Checking

NAMED_AS_EMBEDDING = re.compile(r"embed|hidden_state|pooler", re.I)
# Samples that are no further apart than this are copies.
ALIKE = 1e-9


class Embedding(Task):
    name = "embedding"
    needs = "an output of floats"
    limits: ClassVar = {
        "cosine": Limit(True, 0.98, 0.9999, harmful=0.9),
        "worst_cosine": Limit(True, 0.95, 0.999, replaced_by="cosine", harmful=0.6),
        # Samples that are all alike make it low too, so it never fails a file by default.
        "centred_cosine": Limit(True, 0.95, replaced_by="cosine", harmful=-1),
    }
    # The mean cosine distance between two different samples. Some models put all their vectors in a narrow cone.
    apart: float
    # By output, the axis along which a vector lies.
    axes: dict[str, int]

    @classmethod
    def fit(cls, evidence: Evidence) -> Self | None:
        floats = evidence.floats()
        named = [tensor for tensor in floats if NAMED_AS_EMBEDDING.search(tensor.name)]
        if not floats or (evidence.guessing and named != floats):
            return None
        chosen = named or floats
        pooled = any(len(evidence.shape(tensor)) == 3 for tensor in chosen)
        task = cls(evidence, chosen, "the mean over the tokens" if pooled else "")
        task.axes = {t.name: _vector_axis(evidence, t) for t in chosen}
        ragged = {tensor.name for tensor in chosen if evidence.varying(tensor)}
        pairs = combinations((task._pooled(sample, ragged) for sample in evidence.samples), 2)
        alike = (pair for pair in pairs if all(pair[0][name].size == pair[1][name].size for name in task.outputs))
        task.apart = fmean([1 - task._cosine(*pair) for pair in alike] or [0])
        return task

    def _pooled(self, outputs: Outputs, ragged: Collection[str] = ()) -> Outputs:
        """Return the outputs with per-token vectors pooled, as sentence encoders do. The padding has been cut off.

        The `ragged` ones are pooled whatever their shape, so that samples of different sizes can be compared.
        """
        sums = {}
        for name in self.outputs:
            value, axis = outputs[name], self.axes[name]
            if value.ndim == 3 and axis != 0:
                sums[name] = _over_tokens(np.moveaxis(value, axis, -1))
            elif name in ragged and value.ndim > max(axis, 0):
                sums[name] = _over_tokens(np.moveaxis(value, axis, -1)[None])
        return Derived(self.outputs, lambda name: sums[name] if name in sums else outputs[name])

    def _cosine(self, reference: Outputs, output: Outputs) -> float:
        """Return the lowest cosine of any pooled output."""
        cosines = []
        for name in self.outputs:
            sums = np.zeros(3)
            for pair in zip(flat_pieces(reference[name].ravel()), flat_pieces(output[name].ravel()), strict=True):
                a, b = map(numbers, pair)
                sums += (a @ b, a @ a, b @ b)
            lengths = np.sqrt(sums[1:]).prod()
            cosines.append(float(sums[0] / lengths) if lengths else float(not sums.any()))
        return min(1.0, *cosines)

    def observe(self, reference: Outputs, output: Outputs, sample: Sample) -> Seen:
        if any(reference[name].size != output[name].size for name in self.outputs):
            return {"cosine": [0.0]}
        shapes = {name: reference[name].shape for name in self.outputs}
        aligned = Derived(shapes, lambda name: output[name].reshape(shapes[name]))
        cosine = self._cosine(self._pooled(reference), self._pooled(aligned))
        centred = [max(0.0, 1 - (1 - cosine) / self.apart)] if self.apart > ALIKE else []
        return {"cosine": [cosine], "centred": centred}

    @staticmethod
    def metrics(seen: Seen, checking: Checking) -> list[TaskMetric]:
        mean, worst, count = fmean(seen["cosine"]), min(seen["cosine"]), len(seen["cosine"])
        found = [
            TaskMetric("cosine", mean, count, f"cosine {mean:.4f}"),
            TaskMetric("worst_cosine", worst, count, f"worst {worst:.4f}"),
        ]
        if centred := seen.get("centred"):
            found.append(TaskMetric("centred_cosine", fmean(centred), count, f"centred {fmean(centred):.4f}"))
        return found


def _vector_axis(evidence: Evidence, tensor: Tensor) -> int:
    """Return the last axis or, where that is time or space, the last that keeps its size."""
    fixed = evidence.fixed_axes(tensor)
    return fixed[-1] if fixed and len(evidence.shape(tensor)) - 1 in evidence.varying(tensor) else -1


def _over_tokens(values: Array) -> Array:
    return np.array([sum(numbers(piece).sum(0) for piece in row_pieces(sequence)) for sequence in values])
