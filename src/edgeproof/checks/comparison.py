"""The runtime, variant and overall comparisons. Each gathers the evidence, and the rules give the verdict."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from edgeproof.checks import cost
from edgeproof.checks.limits import ROUNDING_FACTOR, Limits, general_metrics
from edgeproof.checks.rules import RULES, Facts, Harm, RandomNoise, decide
from edgeproof.checks.tasks import TASKS
from edgeproof.checks.tasks.base import TaskMetric
from edgeproof.checks.unknown_task import MEANINGS
from edgeproof.checks.values import (
    FEW_SAMPLES,
    GROSS_DB,
    SAME_FILE_DB,
    drowns_variation,
    judge_same_file,
    judge_variant,
    output_error,
    rounding_db,
    rounding_noise,
    snr_db,
)
from edgeproof.errors import listing
from edgeproof.schema.plan import Checking
from edgeproof.schema.record import Difference, Observations, Tasked
from edgeproof.schema.result import Check, OutputError, Verdict

# How near a variant's values must stay to its baseline's, in dB. Other tasks rely on their own metrics.
SAME_PRECISION_DB = 40.0
LOSSY_DB = {"tensor": 20.0, "classification": 12.0, "embedding": 8.0}
# Correct files can be this noisy on some tasks, so an SNR above it proves no harm where the task is unknown.
NOISIEST_SOUND_DB = 10.0
# Where all values agree tightly, only a reading that is ruined counts: its column or its scores are that small.
RUINED = 0.25
SMALL_SCORE = 0.1


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=["pass", "unchecked", "fail"].index, default="unchecked")


@dataclass
class Comparison:
    """The observations of one comparison, and the settings by which they are judged."""

    seen: Observations
    tasked: Tasked
    checking: Checking
    against: str
    generated: bool = False
    random: RandomNoise | None = None
    as_good: bool = False
    # By output, what the check of its values says.
    values: dict[str, tuple[Verdict, OutputError]] = field(default_factory=dict)

    @property
    def tight(self) -> bool:
        """Whether every value is within its tolerance."""
        return all(all(difference.close) for difference in self.seen.outputs.values())

    @property
    def lowest_snr(self) -> float:
        return min(map(snr_db, self.seen.outputs.values()), default=0)

    @property
    def same_function(self) -> bool:
        return self.tasked.edition > 1 and self.lowest_snr >= SAME_FILE_DB["fp32"]

    @property
    def fewest(self) -> int:
        return self._limits(lossy=True).fewest

    @property
    def thin(self) -> bool:
        """Whether the samples are generated, or too few to judge answers by."""
        return self.generated or len(self.seen.samples) < self.fewest

    def runtime(self, spread: Observations, aimed: Observations, precision: str) -> Check:
        """Check a candidate against the same file on trusted kernels. A difference is the runtime's fault."""
        unexplained = False
        for name, difference in self.seen.outputs.items():
            rounding = rounding_noise(name, self.seen.samples, spread, aimed)
            verdict, limit = judge_same_file(difference, precision, rounding)
            error = output_error(name, difference, limit, rounding_db(difference, rounding))
            self.values[name] = verdict, error
            unexplained |= verdict == "unchecked" and rounding is None
        by_task = self._task_decides(precision, unexplained)
        overruled = set(self.tasked.outputs) if by_task else set()
        # Even values that jump can lie far beyond how much they jump by rounding alone.
        if spread.samples and len(self.seen.samples) >= FEW_SAMPLES:
            overruled -= {name for name, (verdict, _) in self.values.items() if verdict == "fail"}
        limits = self._limits(precision != "fp32", defaults=by_task)
        return self._conclude(limits, overruled, spread)

    def _task_decides(self, precision: str, unexplained: bool) -> bool:
        """Return whether the task's metrics overrule the check of the values.

        The values show smaller faults than the metrics do, unless they jump or their rounding noise is unknown.
        """
        if TASKS[self.tasked.task].decisive and precision != "fp32":
            return True
        full = SAME_FILE_DB[precision]
        plainly_right = all(verdict == "pass" and error.limit_db == full for verdict, error in self.values.values())
        return bool(self.tasked.outputs) and (self.tasked.jumps or unexplained) and not plainly_right

    def variant(self, lossy: bool) -> Check:
        """Check a file against the baseline or the expected outputs. A difference is the file's fault."""
        # A limit on the task's own metrics says how much difference is fine, whatever the values do.
        own_gate = bool(TASKS[self.tasked.task].limits.keys() & self.checking.limits.keys())
        for name, difference in self.seen.outputs.items():
            task = self.tasked.task if name in self.tasked.outputs else "tensor"
            limit = LOSSY_DB.get(task) if lossy else SAME_PRECISION_DB
            # Without a limit of their own, the values must only not be grossly off.
            verdict = judge_variant(difference, limit or GROSS_DB, lossy, self.thin and bool(limit))
            if task == "tensor":
                verdict = self._as_plain_tensor(difference, verdict, lossy)
            elif verdict == "fail" and lossy and self._finds_nothing(difference):
                verdict = "unchecked"
            self.values[name] = verdict, output_error(name, difference, limit, None)
        limits = self._limits(lossy or own_gate, lenient=lossy)
        overruled = set(self.tasked.outputs) if self.tasked.jumps or own_gate else set()
        return self._conclude(limits, overruled, Observations(), lossy)

    def _finds_nothing(self, difference: Difference) -> bool:
        """Return whether scores with a threshold stay near zero on both sides, where their SNR means nothing."""
        quiet = self.tasked.task == "multilabel" and max(difference.largest) < SMALL_SCORE
        return quiet and not any(metric.count for metric in self._task_metrics(self.seen))

    def _as_plain_tensor(self, difference: Difference, verdict: Verdict, lossy: bool) -> Verdict:
        """Adjust the verdict on an output that no task reads.

        A high SNR may rest on a constant, and a middling one need not mean a wrong answer.
        """
        if verdict == "pass" and drowns_variation(difference):
            return "unchecked"
        middling = snr_db(difference) >= (NOISIEST_SOUND_DB if lossy else LOSSY_DB["tensor"])
        return "unchecked" if verdict == "fail" and middling and self.tasked.edition > 1 and not self.thin else verdict

    def overall(self) -> Check:
        """Check a candidate against the baseline's reference.

        Two steps that each keep a limit can break it together.
        """
        for name, difference in self.seen.outputs.items():
            self.values[name] = "pass", output_error(name, difference, None, None)
        limits = self._limits(lossy=True, defaults=TASKS[self.tasked.task].decisive)
        return self._conclude(limits, set(self.values), Observations(), lossy=limits.defaults)

    def _limits(self, lossy: bool, defaults: bool = True, lenient: bool = False) -> Limits:
        return Limits(self.tasked.task, self.checking.limits, lossy, defaults, lenient and self.tasked.edition > 1)

    def _task_metrics(self, seen: Observations) -> list[TaskMetric]:
        observed = set(seen.task) - {"metric"}
        return TASKS[self.tasked.task].metrics(seen.task, self.checking) if observed else []

    def _conclude(self, limits: Limits, overruled: set[str], rounding: Observations, lossy: bool = False) -> Check:
        """Gather the facts and apply the rules. The values of the `overruled` outputs do not count."""
        # The user's own measure of the values replaces ours.
        if {"snr_db", "max_error"} & set(limits.given) or (self.checking.metric and not self.checking.task):
            overruled = set(self.values)
        task, samples = TASKS[limits.task], len(self.seen.samples)
        own = [] if self.seen.faults else self._task_metrics(self.seen)
        metrics = [] if self.seen.faults else own + general_metrics(self.seen, limits.given)
        noise = {each.name: each for each in self._task_metrics(rounding)}
        measured = {metric.limit_name for metric in metrics}
        facts = Facts(
            seen=self.seen,
            tight=self.tight,
            values={name: verdict for name, (verdict, _) in self.values.items() if name not in overruled},
            figures=[limits.judged(metric, noise.get(metric.name)) for metric in metrics],
            unmeasured=[name for name in limits.given if name in task.limits and name not in measured],
            harms=[harm for harm in self._harms(rounding) if harm.output not in overruled],
            defaults=limits.defaults,
            generated=self.generated,
            lossy=lossy,
            same_function=self.same_function and not limits.lossy,
            claimed=self.tasked.outputs,
            counts=task.counts,
            observed=samples if task.counts == "samples" else min((metric.count for metric in own), default=0),
            fewest=limits.fewest,
            random=self.random,
            as_good=self.as_good,
        )
        verdict, rule, reason = decide(RULES, facts)
        return Check(
            verdict=verdict,
            against=self.against,
            samples=samples,
            summary=self._summary(facts, bool(overruled)) + (f". {reason}" if rule == "labels-settle-it" else ""),
            errors=[error for _, error in self.values.values()],
            figures={metric.name: metric.value for metric in metrics if metric.count},
            missed=[each.figure.name for each in facts.figures if each.needs],
            rule=rule,
            reason=reason,
        )

    def _harms(self, rounding: Observations) -> Iterator[Harm]:
        """Yield the readings that lose more than is allowed, and more than the file's rounding noise explains."""
        for key, columns in self.seen.readings.items():
            kind, _, output = key.partition(" ")
            allowed = self.checking.limits.get("accuracy_drop", cost.ALLOWED_DROP)
            if own := key in rounding.readings and cost.estimate(rounding.readings[key], FEW_SAMPLES):
                allowed = max(allowed, ROUNDING_FACTOR**2 * own.high)
            if self.tight:
                allowed = max(allowed, RUINED if len(self.seen.samples) >= FEW_SAMPLES else 1)
            if (found := cost.estimate(columns, FEW_SAMPLES)) and found.value > allowed:
                yield Harm(output, MEANINGS[kind], found.value)

    def _summary(self, facts: Facts, some_overruled: bool) -> str:
        """Return the line of evidence that is shown beside the verdict."""
        if self.seen.faults:
            return ", ".join(dict.fromkeys(note.code.replace("-", " ") for note in self.seen.faults))
        words = [each.text for each in facts.figures]
        if facts.unmeasured:
            words.append(f"nothing to measure {listing(facts.unmeasured)} on")
        deciding = worst(facts.values.values())
        if facts.values and not (some_overruled and deciding == "pass"):
            words.append(self._describe([self.values[name][1] for name in facts.outputs(deciding)], deciding))
        return ", ".join(filter(None, words))

    def _describe(self, errors: list[OutputError], verdict: Verdict) -> str:
        error = min(errors, key=lambda each: (each.max_abs == 0, each.snr_db or 0))
        if error.max_abs == 0:
            return "identical"
        text = f"max error {error.max_abs:.2g}" + (f" in {error.output}" if len(self.values) > 1 else "")
        if all(self.seen.outputs[error.output].close) or error.snr_db is None:
            return text
        if verdict == "unchecked" and drowns_variation(self.seen.outputs[error.output]):
            return f"{text}, as large as what sets one sample apart from the next"
        return f"{text}, SNR {error.snr_db:.1f} dB" + (f" (needs {error.limit_db:.1f})" if error.limit_db else "")
