"""The tasks with a row of scores for each position: CTC, language models and token classification."""

import math
import re
from statistics import fmean
from typing import ClassVar, Self

import numpy as np
from rapidfuzz.distance import Levenshtein

from edgeproof.checks.pieces import best_of_rows, row_pieces
from edgeproof.checks.tasks.base import (
    Evidence,
    Limit,
    Sample,
    Scale,
    Seen,
    Task,
    TaskMetric,
    Total,
    are_sure_logits,
    class_rows,
    is_unit,
    named_as_scores,
    numbers,
    price_choice,
    priced,
    scored_output,
    sums_to_one,
)
from edgeproof.checks.values import Array, Outputs
from edgeproof.formats.description import Tensor
from edgeproof.schema.plan import Checking

# Enough rows to tell what kind of scores they are.
VALUES_FITTED = 2_000_000


class Positions(Task):
    """The base of the tasks with a row of scores for each position."""

    needs = "one output with a row of scores for each position"
    classes: int
    # The classes' axis, counted from the end.
    axis: int
    scale: Scale
    # The class that most positions have: a CTC model's blank, or a tagger's "no entity".
    usual: int

    @classmethod
    def fit(cls, evidence: Evidence) -> Self | None:
        tensor = scored_output(evidence)
        if tensor is None or len(shape := evidence.shape(tensor)) < 2 or shape[-1] < 2:
            return None
        if not (fixed := evidence.fixed_axes(tensor)):
            return None
        task = cls(evidence, [tensor])
        task.classes, task.axis = shape[fixed[-1]], fixed[-1] - len(shape)
        if evidence.guessing and not task.may_be(evidence, tensor):
            return None
        most = max(1, VALUES_FITTED // (task.classes * len(evidence.samples)))
        rows = numbers(np.concatenate([_at_most(task.rows(each), most) for each in evidence.samples]))
        task.scale = Scale.fit(rows, is_unit(rows) and "logit" not in tensor.name.lower())
        task.usual = int(np.bincount(task.best_classes(evidence), minlength=1).argmax())
        task.reading = f"{task.classes} classes for each position in {tensor.name}"
        # Softmax ignores what a row's logits have in common. GPT-2's mean of -60 would add 25 dB to the SNR.
        task.centred = [] if task.scale.probabilities or task.axis != -1 else [tensor.name]
        return task if task.settle(evidence, rows) else None

    def may_be(self, evidence: Evidence, tensor: Tensor) -> bool:
        """Return whether the inputs and this output's name and shape allow a guess of the task."""
        raise NotImplementedError

    def settle(self, evidence: Evidence, rows: Array) -> bool:
        """Finish the fit from some rows of scores. Return False if their values speak against a guess."""
        return True

    def rows(self, outputs: Outputs) -> Array:
        """Return a row for each position, or none where the output has another number of classes."""
        return class_rows(outputs[self.outputs[0]], self.axis, self.classes)

    def best_classes(self, evidence: Evidence) -> Array:
        """Return the best class at every position of every sample."""
        return np.concatenate([best_of_rows(self.rows(each), 1) for each in evidence.samples])


def _at_most(table: Array, most: int) -> Array:
    return table[:: -(-len(table) // most) or 1].copy()


# Text and speech recognizers agree when they read the same text, by greedy CTC decoding.

FEWEST_FRAMES = 8
# CTC gives a symbol as a short spike between blanks. Longer runs are a class for each frame, whose timing matters.
FEWEST_BLANKS, LONGEST_RUN = 0.25, 3
# Exporters often number their outputs. Such logits must hold the digits at least, and peak as no spectrum does.
FEWEST_UNNAMED_CLASSES, UNNAMED_CONFIDENCE = 11, 0.9


class Ctc(Positions):
    name = "ctc"
    counts = "characters"
    cost = "cer"
    limits: ClassVar = {"cer": Limit(False, 0.03, 0.0, share=True, replaced_by="exact"), "exact": Limit(True)}

    def may_be(self, evidence: Evidence, tensor: Tensor) -> bool:
        frames = [size for size in np.delete(evidence.shape(tensor), self.axis).tolist() if size != 1]
        return not evidence.tokens and len(evidence.tensors) == 1 and len(frames) == 1 and frames[0] >= FEWEST_FRAMES

    def settle(self, evidence: Evidence, rows: Array) -> bool:
        scores = named_as_scores(evidence.tensors[0]) or sums_to_one(rows)
        scores = scores or (self.classes >= FEWEST_UNNAMED_CLASSES and are_sure_logits(rows, UNNAMED_CONFIDENCE))
        if evidence.guessing and not scores:
            return False
        path = self.best_classes(evidence)
        ends = (0, self.classes - 1)
        if evidence.stated.blank is not None and evidence.stated.classes == self.classes:
            self.usual = evidence.stated.blank
        elif np.mean(path == self.usual) < FEWEST_BLANKS:
            # Dense text can have a letter more often than a blank, which exporters put first or last.
            self.usual = max(ends, key=lambda end: np.count_nonzero(path == end))
        self.reading += f"; the blank is class {self.usual}"
        symbols = sum(len(self.decode(each)) for each in evidence.samples)
        spiky = 0 < np.count_nonzero(path != self.usual) <= LONGEST_RUN * symbols
        blanks = self.usual in ends and np.mean(path == self.usual) >= FEWEST_BLANKS
        return not evidence.guessing or bool(blanks and spiky)

    def decode(self, outputs: Outputs) -> list[int]:
        """Return the symbols: each frame's best class, without repeats and blanks."""
        path = self.rows(outputs).argmax(1)
        return list(path[(path != self.usual) & (np.diff(path, prepend=-1) != 0)].tolist())

    def change(self, reference: Outputs, output: Outputs, sample: Sample) -> float:
        return Levenshtein.distance(self.decode(reference), self.decode(output))

    def observe(self, reference: Outputs, output: Outputs, sample: Sample) -> Seen:
        expected, found = self.rows(reference), self.rows(output)
        edits, length = int(self.change(reference, output, sample)), len(self.decode(reference))
        seen = {"edits": [float(edits)]}
        if expected.shape != found.shape:
            return seen | priced(edits, worth=length)
        losses, risk = [], 0.0
        for before, after in zip(row_pieces(expected), row_pieces(found), strict=True):
            frames = (before.argmax(1) != self.usual) | (after.argmax(1) != self.usual)
            prices = price_choice(self.scale.logits(before[frames]), self.scale.logits(after[frames]))
            losses.append(prices.loss)
            risk += prices.risk.sum()
        # A spike that only moves to the next frame changes no text, so only as many frames count as edits.
        ranked = np.sort(np.concatenate(losses))[::-1]
        return seen | priced(ranked[:edits].sum(), worth=length, risk=risk / max(len(ranked), 1))

    @staticmethod
    def metrics(seen: Seen, checking: Checking) -> list[TaskMetric]:
        count, same, edits = len(seen["edits"]), seen["edits"].count(0), int(sum(seen["edits"]))
        length = int(max(sum(seen["worth"]), edits))
        differ = f"{edits} of {length} characters differ" if length else "no text"
        return [
            TaskMetric("exact", same / count, count if length else 0, f"{same}/{count} texts the same"),
            TaskMetric("cer", edits / max(length, 1), length, differ, independent=count),
        ]


# Language models agree when they give the same distribution over the next token, at each position.

CACHE = re.compile(r"present|past|cache", re.I)
# No set of tags is this large.
SMALLEST_VOCABULARY = 1000
# In nats: what a token costs that one side rules out altogether.
HIGHEST_SURPRISE = 100.0


class LanguageModel(Positions):
    name = "language-model"
    counts = "tokens"
    decisive = True
    limits: ClassVar = {
        "kl": Limit(False, 0.1, 1e-4, replaced_by="same_token"),
        "kl_p99": Limit(False),
        "same_token": Limit(True),
        # Only for a model with a cache.
        "runtime_kl": Limit(False),
    }

    def may_be(self, evidence: Evidence, tensor: Tensor) -> bool:
        if evidence.tokens is None:
            return False
        shape, ids = evidence.shape(tensor), evidence.tokens.valid_range
        if ids and ids[1] + 1 == self.classes:
            return named_as_scores(tensor) or self.classes >= SMALLEST_VOCABULARY
        return named_as_scores(tensor) and len(shape) == 3 and self.classes >= SMALLEST_VOCABULARY

    def settle(self, evidence: Evidence, rows: Array) -> bool:
        self.scale = Scale(self.scale.probabilities)
        self.reading = f"a vocabulary of {self.classes} in {self.outputs[0]}"
        # The cache that an inference hands on is what its logits were computed from.
        self.outputs += [t.name for t in evidence.tensors if CACHE.search(t.name) and t.name not in self.outputs]
        return True

    def decode(self, outputs: Outputs) -> Array:
        """Return the likeliest next token at each position."""
        return np.asarray(self.rows(outputs).argmax(1))

    def observe(self, reference: Outputs, output: Outputs, sample: Sample) -> Seen:
        expected, found = self.rows(reference), self.rows(output)
        if expected.shape != found.shape:
            return {"kl": [HIGHEST_SURPRISE], "same": [0.0]}
        # Only an inference that scores every position shows what it made of the tokens that really came next.
        tokens = [] if sample.tokens is None else sample.tokens.tolist()
        following = tokens[1:] if len(tokens) == len(expected) else []
        seen: Seen = {"kl": [], "same": [], "surprise": []}
        for position, rows in enumerate(zip(expected, found, strict=True)):
            p, q = map(self._log_probabilities, rows)
            seen["kl"].append(max(0.0, float(np.exp(p) @ (p - q))))
            seen["same"].append(float(p[q.argmax()] == p.max()))
            if position < len(following) and 0 <= (token := int(following[position])) < self.classes:
                seen["surprise"].append(float(p[token] - q[token]))
        return seen

    def _log_probabilities(self, row: Array) -> Array:
        logits = self.scale.logits(row)
        shifted = (logits - logits.max()).clip(-HIGHEST_SURPRISE)
        return np.asarray(shifted - np.log(np.exp(shifted).sum()))

    @staticmethod
    def metrics(seen: Seen, checking: Checking) -> list[TaskMetric]:
        if not (count := len(seen["kl"])):
            return [TaskMetric("kl", 0, 0, "no tokens")]
        mean, tail, same = fmean(seen["kl"]), float(np.percentile(seen["kl"], 99)), int(sum(seen["same"]))
        found = [
            TaskMetric("kl", mean, count, f"KL {mean:.2g}"),
            TaskMetric("kl_p99", tail, count, f"p99 {tail:.2g}"),
            TaskMetric("same_token", same / count, count, f"{same}/{count} next tokens the same"),
        ]
        if seen.get("surprise"):
            ratio = math.exp(fmean(seen["surprise"]))
            found.append(
                TaskMetric("perplexity_ratio", ratio, len(seen["surprise"]), f"{ratio:.3g} times the perplexity")
            )
        return found


# Taggers agree when they give each token the same class. Tokens that both find no entity in prove nothing.


class TokenClassification(Positions):
    name = "token-classification"
    counts = "tagged tokens"
    cost = "f1"
    limits: ClassVar = {"same_tag": Limit(True, 0.8, 0.99, share=True)}

    def may_be(self, evidence: Evidence, tensor: Tensor) -> bool:
        return bool(evidence.tokens) and len(evidence.shape(tensor)) == 3 and named_as_scores(tensor)

    def decode(self, outputs: Outputs) -> Array:
        """Return each token's class."""
        return np.asarray(self.rows(outputs).argmax(1))

    def observe(self, reference: Outputs, output: Outputs, sample: Sample) -> Seen:
        expected, found = self.rows(reference), self.rows(output)
        if expected.shape != found.shape or not expected.size:
            worth = int(np.count_nonzero(expected.argmax(1) != self.usual))
            return {"tagged": [float(worth)], "retagged": [float(worth)]} | priced(worth, worth=worth)
        total, worth, tagged, retagged = Total(), 0, 0, 0
        for prices, before, after in self.scale.choices(expected, found):
            total.add(prices)
            worth += int(np.count_nonzero(before != self.usual))
            tagged += int(np.count_nonzero((before != self.usual) | (after != self.usual)))
            retagged += int(np.count_nonzero(before != after))
        seen = {"tagged": [float(tagged)], "retagged": [float(retagged)]}
        return seen | priced(total.loss, total.smooth, worth, total.mean_risk)

    @staticmethod
    def metrics(seen: Seen, checking: Checking) -> list[TaskMetric]:
        count = int(sum(seen["tagged"]))
        same, sentences = count - int(sum(seen["retagged"])), len(seen["tagged"])
        text = f"{same}/{count} tagged tokens the same"
        return [TaskMetric("same_tag", same / max(count, 1), count, text, independent=sentences)]
