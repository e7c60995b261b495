"""The checks of a language model with a cache: of its runtime, its file, its tokenizer and its timed steps."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from statistics import fmean

import numpy as np
from msgspec.structs import replace

from edgeproof.checks import values
from edgeproof.checks.event_index import EventIndex
from edgeproof.schema.performance import Placement
from edgeproof.schema.record import Block, Forced, Prompted, Referenced, Tokenized
from edgeproof.schema.result import Check, Checks, Language, Verdict

# What --limit can set. The first three are for a row against the baseline.
LIMITS = ("kl", "kl_p99", "same_token", "runtime_kl")
# All are means in nats. Sound float routes stay below 1e-6, and positions that slip by one give 3e-4.
FLOAT_KL = 1e-4
# fp16 weights beside fp32 ones round 64 times less than Q8_0 does.
HALF_KL = 2e-4
# Sound int8 activations give 0.0024, with a p99 of 0.009. A model may be more sensitive, so only far more fails.
ROUNDED_KL, TAIL_FACTOR, RUINED_KL = 0.006, 5, 0.05
# K-quants round their input in blocks of 256, not 32.
K_QUANT_KL = 0.015
# An fp16 cache alone costs most models 1e-7, but Pythia 0.003. The limits grow by this multiple of what it costs.
NOISE_FACTOR = 4
# What a quantized file may cost.
FILE_KL = 0.1
# A lossy pass needs this many tokens.
FEWEST_TOKENS = 100
# llama.cpp and Hugging Face's tokenizers split rare characters differently.
RETOKENIZED = 0.01


@dataclass(frozen=True)
class Tokens:
    """The compared tokens of all passages. `decoded` tells those that came one by one from those of a prefill."""

    kl: Sequence[float]
    same: Sequence[bool]
    decoded: Sequence[bool]
    surprise: Sequence[float]
    fault: str
    passages: int

    def phase(self, decoded: bool) -> list[float]:
        return [kl for kl, each in zip(self.kl, self.decoded, strict=True) if each == decoded]

    @property
    def language(self) -> Language:
        ratio = math.exp(min(fmean(self.surprise), 700)) if self.surprise else None
        return Language(fmean(self.kl), float(np.percentile(self.kl, 99)), fmean(self.same), ratio)

    @property
    def figures(self) -> dict[str, float]:
        found = self.language
        phases = {f"kl_{name}": fmean(own) for name, k in (("prefill", 0), ("decode", 1)) if (own := self.phase(k > 0))}
        return {"kl": found.kl, "kl_p99": found.kl_p99, "same_token": found.same_token, **phases}

    def summary(self, by_phase: bool) -> str:
        found, figures = self.language, self.figures
        phases = f" (prefill {figures['kl_prefill']:.2g}, decode {figures['kl_decode']:.2g})" if by_phase else ""
        return (
            f"KL {found.kl:.2g}{phases}, p99 {found.kl_p99:.2g}, {sum(self.same)}/{len(self.same)} next tokens the same"
        )


class Judge:
    def __init__(self, event_index: EventIndex, row: int, prompted: Prompted, placement: Placement) -> None:
        self.events, self.row, self.prompted = event_index, row, prompted
        candidate = event_index.header.candidates[row]
        self.group, self.variant = candidate.group, candidate.variant
        self.record = event_index.header.groups[self.group]
        self.limits: Mapping[str, float] = event_index.header.plan.groups[self.group].checking.limits
        self.stored = [self.record.variants[k].precision for k in (0, self.variant)]
        self.baseline = PurePath(self.record.variants[0].path).name
        # Whether the runtime rounds more than float sums do. Where it hides its kernels, the file has to tell.
        kernels = values.coarsest(*placement.kernels) != "fp32" if placement.kernels else _is_quantized(self.stored[1])
        self.cache = placement.cache
        self.rounds = kernels or "dynamic" in self.stored[1] or self.cache not in (None, "f32", "f16")

    def checks(self) -> Checks:
        if not self.variant:
            return Checks(self._runtime(), overall=self._overall() if self._has_budget else None, timed=self._timed())
        runtime, file, overall = self._runtime(), self._file(), self._overall()
        # Two steps that each keep the limit can break it together. Otherwise this would only repeat the file's check.
        broken_together = file.verdict == "pass" and overall.verdict != "pass"
        together = overall if broken_together or runtime.rule == "rounding-within-the-limit" else None
        return Checks(runtime, file, together, timed=self._timed(), tokenizer=self._tokenizer())

    def language(self) -> Language | None:
        seen = self._end_to_end()
        return seen.language if seen.kl and not seen.fault else None

    @property
    def _has_budget(self) -> bool:
        return bool(self.limits.keys() & LIMITS[:3])

    def _tokens(self, kind: str, subject: int) -> Tokens:
        events = self.events.all(Forced, group=self.group, kind=kind, subject=subject)
        return Tokens(
            [kl for each in events for kl in each.kl],
            [same for each in events for same in each.same],
            [place >= self.prompted.prompt_tokens for each in events for place in each.places],
            [surprise for each in events for surprise in each.surprise],
            next(filter(None, (each.fault for each in events)), ""),
            sum(bool(each.kl) for each in events),
        )

    def _end_to_end(self) -> Tokens:
        return self._tokens("overall" if self.variant else "runtime", self.row)

    def _incomplete(self, seen: Tokens, against: str) -> Check | None:
        if seen.fault:
            return Check("fail", against, seen.passages, "", rule="no-distribution", reason=seen.fault)
        if seen.passages < self.record.samples:
            return Check("unchecked", against, 0, "no reference could run it")
        return None

    def _runtime(self) -> Check:
        reference = self.events.last(Referenced, group=self.group, variant=self.variant)
        against, seen = f"the same file on {reference.kernels if reference else ''}", self._tokens("runtime", self.row)
        if incomplete := self._incomplete(seen, against if reference and reference.route else "nothing"):
            return incomplete
        # A fault of the cache shows only in the steps, and would drown in a long prompt.
        worst = max(fmean(own) for own in (seen.phase(False), seen.phase(True)) if own)
        tail = seen.language.kl_p99 / TAIL_FACTOR if self.rounds else 0
        verdict, rule, reason = self._on_runtime(max(worst, tail))
        return Check(verdict, against, seen.passages, seen.summary(True), [], seen.figures, [], rule, reason)

    @cached_property
    def _runtime_limit(self) -> float:
        if "runtime_kl" in self.limits:
            return self.limits["runtime_kl"]
        coarse = re.search(r"_k\b|iq|tq", self.stored[1])
        limit = (K_QUANT_KL if coarse else ROUNDED_KL) if self.rounds else FLOAT_KL
        probes = self.events.all(Forced, group=self.group, kind="rounding")
        noise = [kl for each in probes for kl in each.kl] if self.rounds or self.cache != "f32" else []
        return min(limit + NOISE_FACTOR * fmean(noise or [0]), RUINED_KL)

    def _on_runtime(self, kl: float) -> tuple[Verdict, str, str]:
        limit = self._runtime_limit
        if kl <= limit:
            return "pass", "same-distribution", ""
        beyond = f"The runtime strays from the file's own distribution by more than a KL of {limit:.2g}"
        if self.rounds and kl <= RUINED_KL and "runtime_kl" not in self.limits:
            if self._minds_rounding(kl) and self._overall().verdict == "pass":
                return "pass", "rounding-within-the-limit", ""
            fix = f"That may be this model's rounding, or a fault: --limit runtime_kl={1.2 * kl:.2g} accepts it."
            return "unchecked", "runtime-kl-unclear", f"{beyond}. {fix}"
        return "fail", "runtime-kl", f"{beyond}."

    def _minds_rounding(self, kl: float) -> bool:
        """Return whether rounding the weights costs this model so much that rounding their inputs may cost this KL."""
        file = self._tokens("precision", self.variant).kl if self.variant and not _is_quantized(self.stored[0]) else []
        return bool(file) and kl <= NOISE_FACTOR * fmean(file)

    def _file(self) -> Check:
        seen = self._tokens("precision", self.variant)
        if incomplete := self._incomplete(seen, self.baseline):
            return incomplete
        if self._has_budget or any(map(_is_quantized, self.stored)):
            return self._within_budget(seen, False)
        kinds = {values.coarsest(each) for each in self.stored}
        limit = FLOAT_KL if len(kinds) == 1 else ROUNDED_KL if "bf16" in kinds else HALF_KL
        found = Check("pass", self.baseline, seen.passages, seen.summary(False), [], seen.figures, [], "same-function")
        if seen.language.kl <= limit:
            return found
        reason = (
            f"Both files are in float, yet their KL is above {limit:g}, so they are not the same model. "
            "If that is meant, set --limit kl."
        )
        return replace(found, verdict="fail", missed=["kl"], rule="float-files-differ", reason=reason)

    def _overall(self) -> Check:
        seen = self._end_to_end()
        return self._incomplete(seen, self.baseline) or self._within_budget(seen, True)

    def _within_budget(self, seen: Tokens, by_phase: bool) -> Check:
        figures, limits = seen.figures, {name: self.limits[name] for name in LIMITS[:3] if name in self.limits}
        limits = limits if limits.keys() & {"kl", "same_token"} else {"kl": FILE_KL, **limits}
        missed = [n for n, limit in limits.items() if (figures[n] < limit if n == "same_token" else figures[n] > limit)]
        summary = f"{seen.summary(by_phase)}, {seen.language.perplexity_ratio or 1:.3f} times the perplexity"
        found = Check("pass", self.baseline, seen.passages, summary, [], figures, missed, "within-the-limit")
        if missed:
            needs = " and ".join(f"{name} {'>=' if name == 'same_token' else '<='} {limits[name]:g}" for name in missed)
            fix = f" --limit kl={1.2 * figures['kl']:.2g} accepts it." if missed == ["kl"] else ""
            return replace(found, verdict="fail", rule="beyond-the-limit", reason=f"It needs {needs}.{fix}")
        if figures["kl"] > FLOAT_KL and (self.record.generated or len(seen.kl) < FEWEST_TOKENS):
            reason = f"The distributions differ. That takes at least {FEWEST_TOKENS} tokens of real text to judge."
            return replace(found, verdict="unchecked", rule="too-few-tokens", reason=reason)
        return found

    def _tokenizer(self) -> Check | None:
        if (found := self.events.last(Tokenized, group=self.group, variant=self.variant)) is None:
            return None
        summary = f"{found.tokens - min(found.changed, found.tokens):,}/{found.tokens:,} tokens the same"
        check = Check("pass", f"that of {self.baseline}", found.tokens, summary, rule="same-tokens")
        if found.start != found.baseline_start:
            what = f"starts a text with the tokens {found.start}, and the baseline's with {found.baseline_start}"
        elif found.changed > RETOKENIZED * found.tokens:
            what = "splits the text differently"
        else:
            return check
        reason = f"Its own tokenizer {what}, so in production it gets other inputs than here. Convert it again."
        return replace(check, verdict="fail", rule="tokenizer-differs", reason=reason)

    def _timed(self) -> Check | None:
        sets: dict[int, list[float]] = {}
        for block in self.events.all(Block, row=self.row):
            sets.setdefault(block.set, []).extend(block.kl)
        if not (means := [fmean(each) for each in sets.values() if each]):
            return None
        steps, limit = sum(map(len, sets.values())), self._runtime_limit
        verdict: Verdict = "pass" if max(means) <= limit else "fail"
        summary = f"KL {max(means):.2g} in the worst process, over {steps:,} steps"
        if verdict == "pass":
            return Check(verdict, "its checked outputs", steps, summary, rule="timed-outputs-agree")
        reason = "While it was timed, it gave other distributions than when it was checked."
        return Check(verdict, "its checked outputs", steps, summary, rule="timed-outputs-differ", reason=reason)


def _is_quantized(precision: str) -> bool:
    return not set(precision.replace("-weights", "").split("+")) <= {"fp32", "fp16", "bf16"}
