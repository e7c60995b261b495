"""A row's cost against the baseline, measured on labels or estimated without, and the check of that cost."""

import math
from dataclasses import dataclass

from msgspec.structs import replace

from edgeproof.checks import cost, values
from edgeproof.checks.accuracy import Z, describe
from edgeproof.checks.cost import ALLOWED_DROP, Estimate, bound
from edgeproof.checks.event_index import EventIndex
from edgeproof.checks.limits import GENERAL
from edgeproof.checks.rules import Rule, decide
from edgeproof.checks.tasks import TASKS
from edgeproof.schema.record import Observations
from edgeproof.schema.result import Accuracy, AccuracyCost, Check, Language

# The verdict on what a row costs in accuracy, as an ordered list of rules.

# An overconfident baseline makes the estimate about this many times too high, so only more than that fails a row.
OVERESTIMATE = 3
# A pass needs the interval to end within this many times the limit. Labels that reach further leave it to the estimate.
WIDEST_ESTIMATE, WIDEST_MEASURED = 10, 2
# A file that a search fitted to the limit is known to lie near it, so its interval must end sooner.
WIDEST_FITTED = 4
# Typically, four answers change for each one that is lost.
CHANGED_PER_LOST = 4
SLACK = 1e-12


@dataclass(frozen=True)
class Costs:
    """What is known of one row's cost."""

    measured: AccuracyCost | None
    estimated: Estimate | None
    # The samples with labels.
    labelled: int = 0
    # Whether the labels show a loss that chance does not explain.
    significant: bool = False
    # The user's accuracy_drop.
    own_limit: float | None = None
    # Whether --labels can measure this metric.
    measurable: bool = True
    widest: float = WIDEST_ESTIMATE

    @property
    def limit(self) -> float:
        return ALLOWED_DROP if self.own_limit is None else self.own_limit

    @property
    def allowed(self) -> str:
        return (
            "the 1 point that is allowed"
            if self.limit == ALLOWED_DROP
            else f"the {100 * self.limit:g} points that you allow"
        )

    def over(self, value: float, times: float = 1) -> bool:
        return value > times * self.limit + SLACK


def _samples(now: int, reach: float, room: float) -> str:
    """Return about how many samples would shrink an interval's reach to the room that there is."""
    needed = max(2 * now, now * (reach / max(room, 1e-4)) ** 2)
    step = 10 ** (len(str(int(needed))) - 1)
    return f"{math.ceil(needed / step) * step:,}"


def labels_show_a_loss(costs: Costs) -> str | None:
    """Fail a measured loss above the limit. With the default limit, the loss must also be beyond chance."""
    if costs.measured and costs.over(costs.measured.value) and (costs.significant or costs.own_limit is not None):
        return f"By the labels it loses more than {costs.allowed}. To accept that, raise --limit accuracy_drop."
    return None


def too_few_labels(costs: Costs) -> str | None:
    if not (costs.measured and costs.over(costs.measured.value)):
        return None
    needed = _samples(costs.labelled, costs.measured.value - costs.measured.low, costs.measured.value)
    return (
        f"It loses more than {costs.allowed}, but on {costs.labelled:,} samples that may be chance. "
        f"About {needed} labelled samples would settle it."
    )


def labels_clear_it(costs: Costs) -> str | None:
    if costs.measured and (costs.estimated is None or not costs.over(costs.measured.high, WIDEST_MEASURED)):
        return f"By the labels it loses no more than {costs.allowed}."
    return None


def estimate_shows_a_loss(costs: Costs) -> str | None:
    """Fail an estimated loss far above the limit.

    Scores that move without changing an answer raise the estimate, so the answers that changed must show it too.
    """
    found = costs.estimated
    if found and not costs.measured and costs.over(min(found.low, found.changed), OVERESTIMATE):
        fix = "Measure that with --labels, or accept it" if costs.measurable else "To accept that, raise the limit"
        return f"By the estimate it loses well over {costs.allowed}. {fix} with --limit accuracy_drop."
    return None


def estimate_above_limit(costs: Costs) -> str | None:
    found = costs.estimated
    if not (found and costs.over(found.value)):
        return None
    if costs.measured:
        needed = _samples(costs.labelled, costs.measured.high - costs.measured.value, costs.limit)
        return (
            f"So few labels can hide a loss, and the baseline's confidence suggests more than {costs.allowed}. "
            f"About {needed} labelled samples would settle it."
        )
    problem = f"By the estimate it loses more than {costs.allowed}."
    if costs.over(found.value, OVERESTIMATE + 1):
        needed = _samples(found.samples, found.value - found.low, found.value - OVERESTIMATE * costs.limit)
        return f"{problem} About {needed} samples would settle it."
    if not costs.measurable:
        return f"{problem} That estimate can be too high: judge it with --metric, or raise --limit accuracy_drop."
    reach = Z * math.sqrt(CHANGED_PER_LOST * found.value / found.answers)
    needed = _samples(found.samples, reach, max(found.value / 2, costs.limit))
    settle = f"That estimate can be too high: about {needed} samples with --labels would settle it"
    return f"{problem} {settle}{'' if costs.over(found.low) else ', and more without labels may'}."


def estimate_too_rough(costs: Costs) -> str | None:
    found = costs.estimated
    if not (found and costs.over(found.high, costs.widest)):
        return None
    needed = _samples(found.samples, found.high - found.value, costs.widest * costs.limit - found.value)
    return f"On these samples it could lose up to {bound(found.high)} points. About {needed} samples would settle it."


def cost_within_limit(costs: Costs) -> str:
    return f"It loses no more than {costs.allowed}."


def no_proven_loss(costs: Costs) -> str:
    return "The labels prove no loss beyond the limit."


COST_RULES: list[Rule[Costs]] = [
    Rule("fail", labels_show_a_loss),
    Rule("unchecked", too_few_labels),
    Rule("pass", labels_clear_it),
    Rule("fail", estimate_shows_a_loss),
    Rule("unchecked", estimate_above_limit),
    Rule("unchecked", estimate_too_rough),
    Rule("pass", cost_within_limit),
]
# For runs that release 0.1.0 stored.
FIRST_COST_RULES: list[Rule[Costs]] = [Rule("fail", labels_show_a_loss), Rule("pass", no_proven_loss)]


ESTIMATED = "the baseline's answers"
WITHOUT_LABELS = ("oks", "ssim")
SIGNIFICANCE = 0.05
# On fewer samples, an interval can be narrow by luck.
FEWEST_TO_OVERRULE = 30


@dataclass
class Pricing:
    """Work out one row's cost in accuracy, and check it against the limit."""

    event_index: EventIndex
    row: int
    # Whether the row's file or its runtime computes in less than fp32.
    lossy: bool

    def __post_init__(self) -> None:
        candidate, header = self.event_index.header.candidates[self.row], self.event_index.header
        self.group, self.variant = header.groups[candidate.group], candidate.variant
        self.checking = header.plan.groups[candidate.group].checking
        self.fitted = candidate.variant in header.plan.groups[candidate.group].fitted
        self.limits = self.checking.limits
        self.tasked = self.event_index.tasked(candidate.group, 0)
        self.task = TASKS[self.tasked.task]
        kind = "overall" if self.variant else "runtime"
        self.seen = self.event_index.observations(candidate.group, kind, self.row)
        if self.seen.faults or not self.checking.across_variants:
            self.seen = Observations()

    def language(self) -> Language | None:
        if self.task.name != "language-model" or not self.seen.task.get("kl"):
            return None
        found = {metric.name: metric.value for metric in self.task.metrics(self.seen.task, self.checking)}
        return Language(found["kl"], found["kl_p99"], found["same_token"], found.get("perplexity_ratio"))

    def check(
        self, accuracy: Accuracy | None, measured: AccuracyCost | None
    ) -> tuple[AccuracyCost | None, Check | None]:
        """Return the cost, and its check. The arguments are what the labels gave, if there are any."""
        estimated = self._estimate()
        if measured and not measured.value and self.seen.outputs and self._same_function:
            measured = replace(measured, low=0.0, high=0.0)  # However few the labels.
        shown = measured or (estimated.as_cost(self.task.cost) if estimated else None)
        costs = Costs(
            measured=measured,
            estimated=estimated if self._estimate_binds(estimated) else None,
            labelled=accuracy.samples if accuracy else 0,
            significant=bool(accuracy and measured and _is_significant(accuracy, measured)),
            own_limit=self.limits.get("accuracy_drop"),
            measurable=self.task.cost not in WITHOUT_LABELS,
            widest=WIDEST_FITTED if self.fitted else WIDEST_ESTIMATE,
        )
        if not (accuracy or costs.estimated):
            return shown, None
        verdict, rule, reason = decide(COST_RULES if self.tasked.edition > 1 else FIRST_COST_RULES, costs)
        if accuracy:
            return shown, Check(verdict, "the labels", accuracy.samples, describe(accuracy), rule=rule, reason=reason)
        assert shown is not None
        return shown, Check(verdict, ESTIMATED, len(self.seen.samples), cost.in_words(shown), rule=rule, reason=reason)

    def is_as_good(self, accuracy: Accuracy | None, found: AccuracyCost | None) -> bool:
        """Return whether labels on every sample keep the cost's whole interval within the limit."""
        # mAP goes by the order of the scores, and misses objects that fall below the threshold.
        if not (accuracy and found and found.source == "labels") or found.metric == "map" or self.tasked.edition == 1:
            return False
        enough = accuracy.samples >= max(self.group.samples, FEWEST_TO_OVERRULE) and not self.group.generated
        return enough and found.high <= self.limits.get("accuracy_drop", cost.ALLOWED_DROP)

    @property
    def _tight(self) -> bool:
        return all(all(difference.close) for difference in self.seen.outputs.values())

    @property
    def _same_function(self) -> bool:
        lowest = min(map(values.snr_db, self.seen.outputs.values()))
        return not self.lossy and (self._tight or lowest >= values.SAME_FILE_DB["fp32"])

    def _estimate(self) -> cost.Estimate | None:
        if self.tasked.edition == 1 or not (self.task.cost and self.seen.task.keys() - {"metric"}):
            return None
        if self.group.generated or (self._tight and not (self.lossy and self.variant) and not self._is_ruined()):
            return None
        # Two correct int8 kernels round differently, and neither is the truth. The runtime check judges that.
        rounds = {"int8", "int16"} & set(self.group.variants[0].precision.split("+"))
        return None if rounds and not self.variant else cost.estimate(self.task.losses(self.seen.task))

    def _is_ruined(self) -> bool:
        """Return whether a regression's small column is ruined within the tolerance of its large ones."""
        found = cost.estimate(self.seen.task) if self.task.name == "regression" else None
        return bool(found and found.samples >= values.FEW_SAMPLES and found.changed > cost.ALLOWED_DROP)

    def _estimate_binds(self, estimated: cost.Estimate | None) -> bool:
        """Return whether the estimate counts towards the verdict.

        It does not where the user's limits for the task say what may be lost, or where a few samples agree tightly.
        """
        if estimated is None or (self._tight and estimated.samples < values.FEW_SAMPLES):
            return False
        return "accuracy_drop" in self.limits or not self.limits.keys() & {*self.task.limits, *GENERAL}


def _is_significant(accuracy: Accuracy, measured: AccuracyCost) -> bool:
    return measured.low > 0 if accuracy.p_value is None else accuracy.p_value < SIGNIFICANCE
