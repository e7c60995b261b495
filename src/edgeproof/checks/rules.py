"""The verdict on one comparison, as an ordered list of rules, and the allowance for random operators.

The first rule that applies decides, and says why.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from msgspec.structs import replace

from edgeproof.checks import cost, values
from edgeproof.checks.event_index import EventIndex
from edgeproof.checks.limits import JudgedMetric
from edgeproof.checks.unknown_task import Meaning
from edgeproof.errors import listing
from edgeproof.schema.record import Observations, Randomized
from edgeproof.schema.result import Check, Verdict

# Whether a model's random operators explain a difference, judged by how far the reference differs from itself.

# A difference may be this many times the reference's own, plus this many of its largest draw, for few samples.
TIMES_OWN, TIMES_LARGEST = 3, 2
# A class that is seldom sampled can be missing from all of the reference's draws.
RARE_LABELS = 3
TIMES_FAR_BEYOND = 10


class RandomNoise(NamedTuple):
    operators: list[str]
    # The outputs that differ, by no more than the noise explains.
    outputs: list[str]

    @property
    def reason(self) -> str:
        return (
            f"The outputs differ by no more than the noise of {listing(self.operators)} explains, which could hide a "
            "fault. To settle it, give inputs that zero the noise, or export the model without it."
        )

    def unchecked(self, check: Check) -> Check:
        return replace(check, verdict="unchecked", rule="random-operator", reason=self.reason)


def random_noise(event_index: EventIndex, row: int, kind: str, seen: Observations) -> RandomNoise | None:
    """Return what noise explains in one of a row's comparisons, or None if both sides had the same noise."""
    candidate = event_index.header.candidates[row]
    group, variant = candidate.group, candidate.variant if kind == "runtime" else 0
    # Only the reference's noise sets the allowance: noise that a variant adds is its fault.
    yardstick = event_index.last(Randomized, group=group, variant=variant)
    own = event_index.last(Randomized, group=group, variant=candidate.variant)
    given = event_index.header.groups[group].expected and variant == 0
    shared = own and (own.fixed if kind == "runtime" else own.like_baseline) and not given
    if yardstick is None or shared:
        return None
    draws = event_index.observations(group, "redrawn", variant)
    spread, aimed = (event_index.observations(group, each, variant) for each in ("rounding", "rounding-aimed"))
    outputs = []
    for name, difference in seen.outputs.items():
        typical = values.rounding_noise(name, seen.samples, draws, Observations())
        if typical is None or all(difference.close):
            continue
        allowed = TIMES_OWN * sum(typical) + TIMES_LARGEST * max(draws.outputs[name].noise)
        if allowed and kind == "runtime" and not yardstick.fixed:
            # The rounding probes measured the random noise too, so the limit that they set must pass nothing.
            rounding = values.rounding_noise(name, seen.samples, spread, aimed) or []
            allowed = max(allowed, sum(rounding) * 10 ** (values.ROUNDING_MARGIN_DB / 10))
        if sum(difference.noise) <= allowed + (RARE_LABELS if difference.labels else 0):
            outputs.append(name)
    return RandomNoise(yardstick.operators, outputs) if outputs else None


def far_beyond_noise(real: Observations, draws: Observations, fixed: Observations) -> list[str]:
    """Return the outputs that are, in most inferences of the real file, far further off than any reference draw.

    `fixed` is the candidate's error with fixed noise, which its precision causes and the other checks judge.
    """
    far = []
    for name, difference in real.outputs.items():
        if name not in draws.outputs:
            continue
        largest: dict[int, float] = defaultdict(float)
        for each in (draws, fixed):
            for sample, noise in zip(each.samples, each.outputs[name].noise, strict=True):
                largest[sample] = max(largest[sample], noise)
        inferences = zip(real.samples, difference.noise, difference.close, strict=True)
        beyond = sum(noise > TIMES_FAR_BEYOND * largest[sample] and not close for sample, noise, close in inferences)
        if beyond > len(real.samples) / 2:
            far.append(name)
    return far


F = TypeVar("F")
STALE_FOR_SURE = 3
MORE_DATA = "give more samples, or set a --limit of your own."


class Decision(NamedTuple):
    verdict: Verdict
    rule: str
    reason: str


@dataclass(frozen=True)
class Rule(Generic[F]):
    verdict: Verdict
    # Returns the sentence for the user, or None where the rule does not apply.
    applies: Callable[[F], str | None]

    @property
    def name(self) -> str:
        return self.applies.__name__.replace("_", "-")


def decide(rules: Sequence[Rule[F]], facts: F) -> Decision:
    """Return the decision of the first rule that applies. The last rule of a list must always apply."""
    return next(Decision(rule.verdict, rule.name, reason) for rule in rules if (reason := rule.applies(facts)))


@dataclass(frozen=True)
class Harm:
    """What one plausible reading of an output would lose."""

    output: str
    meaning: Meaning
    loss: float


@dataclass(frozen=True)
class Facts:
    """What is known of one comparison."""

    seen: Observations
    # Whether every value is within its tolerance.
    tight: bool
    # By output, what its SNR says. Outputs that the task or the user's limits judge are left out.
    values: dict[str, Verdict]
    figures: list[JudgedMetric]
    # The user's limits that nothing in the data could be measured for.
    unmeasured: list[str]
    harms: list[Harm]
    # Whether any default limit applies, beside the user's.
    defaults: bool = True
    generated: bool = False
    # Whether a lower precision is on trial, which generated data cannot judge.
    lossy: bool = False
    # Whether two fp32 files agree as well as two fp32 runtimes must.
    same_function: bool = False
    # The outputs that the task reads.
    claimed: Sequence[str] = ()
    # What the task counts, how many of those it saw, and how many a pass needs.
    counts: str = "samples"
    observed: int = 0
    fewest: int = 0
    random: RandomNoise | None = None
    # Whether labels show that the answers, however many changed, are as good as the baseline's.
    as_good: bool = False

    def outputs(self, verdict: Verdict) -> list[str]:
        return [name for name, each in self.values.items() if each == verdict]

    def judged(self, verdict: Verdict) -> list[JudgedMetric]:
        return [each for each in self.figures if each.verdict == verdict]

    @property
    def need(self) -> str:
        """The sentence that says which data would settle an unchecked verdict."""
        if self.generated:
            return "Generated data cannot tell whether that matters: give real samples with --inputs."
        if self.observed >= self.fewest:
            return f"These data cannot tell whether that matters: {MORE_DATA}"
        too_few = f"That takes at least {self.fewest} {self.counts} to judge, not {self.observed}"
        if self.counts == "samples":
            return f"{too_few}."
        frames = "" if "token" in self.counts else " (of a video, with --frames)"
        return f"{too_few}: give more samples that show some{frames}, or set a --limit of your own."


def broken_output(facts: Facts) -> str | None:
    return facts.seen.faults[0].message if facts.seen.faults else None


def random_operator(facts: Facts) -> str | None:
    """Leave unchecked what random noise explains. An output that it does not explain can still fail."""
    if facts.random is None or set(facts.outputs("fail")) - set(facts.random.outputs):
        return None
    return facts.random.reason


def stale_output(facts: Facts) -> str | None:
    """Fail outputs that repeat an earlier inference's.

    Coarse outputs can repeat by chance, so once or twice is not enough for a candidate that otherwise passes.
    """
    if not 0 < facts.seen.moved == facts.seen.stale:
        return None
    if facts.seen.moved < STALE_FOR_SURE and decide(ON_THE_ANSWERS, facts).verdict == "pass":
        return None
    return "The outputs do not follow the inputs: they repeat an earlier inference's."


def your_limit_missed(facts: Facts) -> str | None:
    missed = [each.needs for each in facts.judged("fail") if each.by_user]
    return f"It misses your limit {listing(missed)}." if missed else None


def answers_differ(facts: Facts) -> str | None:
    if not facts.judged("fail") or facts.as_good or (facts.lossy and facts.generated):
        return None
    return "Its answers differ by more than the task allows."


def values_far_off(facts: Facts) -> str | None:
    if outputs := facts.outputs("fail"):
        return f"The values of {listing(outputs)} are further off than its precision explains."
    return None


def a_reading_shows_harm(facts: Facts) -> str | None:
    if not facts.harms or (facts.generated and facts.outputs("unchecked")):
        return None
    harm = max(facts.harms, key=lambda each: each.loss)
    loss = f"it loses about {cost.points(harm.loss)} points of {harm.meaning.metric}"
    if facts.claimed and harm.output not in facts.claimed:
        fix = "The task does not read that output: judge it with --metric, or by --limit snr_db."
    else:
        fix = f"Say what it holds with --task, such as {harm.meaning.tasks}, or judge it with --metric."
    return f"If {harm.output} holds {harm.meaning.read_as}, {loss}. {fix}"


def values_in_doubt(facts: Facts) -> str | None:
    outputs = facts.outputs("unchecked")
    return f"The values of {listing(outputs)} differ. {facts.need}" if outputs else None


def values_agree(facts: Facts) -> str | None:
    return "Every value agrees within rounding." if facts.tight else None


def same_function(facts: Facts) -> str | None:
    if facts.same_function and not facts.unmeasured and not any(each.needs for each in facts.figures):
        return "The values agree as well as two fp32 runtimes do."
    return None


def limit_unmeasured(facts: Facts) -> str | None:
    if facts.unmeasured:
        return f"The outputs differ, and these data hold nothing to measure your limit {listing(facts.unmeasured)} on."
    return None


def labels_settle_it(facts: Facts) -> str | None:
    doubted = facts.judged("fail") + facts.judged("unchecked")
    if facts.as_good and doubted and all(each.needs for each in doubted):
        return "Many answers changed, but by the labels they are as good as the baseline's."
    return None


def too_little_data(facts: Facts) -> str | None:
    limited = [each for each in facts.figures if each.verdict]
    unjudged = facts.defaults and not limited and not facts.values
    if facts.judged("unchecked") or (limited and facts.lossy and facts.generated) or unjudged:
        return f"The outputs differ. {facts.need}"
    return None


def within_limits(facts: Facts) -> str:
    return "The outputs differ, within every limit."


ON_THE_ANSWERS: list[Rule[Facts]] = [
    Rule("fail", your_limit_missed),
    Rule("fail", answers_differ),
    Rule("fail", values_far_off),
    Rule("unchecked", a_reading_shows_harm),
    Rule("unchecked", values_in_doubt),
    Rule("pass", values_agree),
    Rule("pass", same_function),
    Rule("unchecked", limit_unmeasured),
    Rule("pass", labels_settle_it),
    Rule("unchecked", too_little_data),
    Rule("pass", within_limits),
]
RULES: list[Rule[Facts]] = [
    Rule("fail", broken_output),
    Rule("unchecked", random_operator),
    Rule("fail", stale_output),
    *ON_THE_ANSWERS,
]
