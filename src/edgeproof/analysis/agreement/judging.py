"""The comparisons, each ending in a verdict and a line of evidence: from the values, and from the task."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from edgeproof.analysis.agreement import closeness
from edgeproof.analysis.agreement.limits import Rules, general_figures
from edgeproof.analysis.agreement.tasks import TASKS
from edgeproof.analysis.agreement.tasks.base import Figure
from edgeproof.errors import listing
from edgeproof.plan import Checking
from edgeproof.record import Observations, Tasked
from edgeproof.result.checks import Check, OutputError, Verdict

# How near a variant's values must stay to its baseline's, in dB. Other tasks rely on their own figures.
SAME_PRECISION_DB = 40.0
LOSSY_DB = {"tensor": 20.0, "classification": 12.0, "embedding": 8.0}
STALE_FOR_SURE = 3


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=["pass", "unchecked", "fail"].index, default="unchecked")


def is_stale(seen: Observations, verdict: Verdict) -> bool:
    """Coarse outputs can repeat by chance, so once or twice is not enough for a candidate that otherwise passes."""
    return 0 < seen.moved == seen.stale and (verdict != "pass" or seen.moved >= STALE_FOR_SURE)


@dataclass
class Comparison:
    seen: Observations
    tasked: Tasked
    checking: Checking
    against: str
    # By output, what the check of its values says.
    values: dict[str, tuple[Verdict, OutputError]] = field(default_factory=dict)

    @property
    def close(self) -> bool:
        return all(all(difference.close) for difference in self.seen.outputs.values())

    @property
    def observed(self) -> int:
        """How many boxes or joints the task's figures rest on; of several groups, the smallest."""
        return min((figure.count for figure in self._figures(self.seen)), default=0)

    def runtime(self, spread: Observations, aimed: Observations, precision: str) -> Check:
        """A candidate against the same file on trusted kernels: a difference is the runtime's doing."""
        unexplained = False
        for name, difference in self.seen.outputs.items():
            rounding = closeness.rounding_noise(name, self.seen.samples, spread, aimed)
            verdict, limit = closeness.judge_same_file(difference, precision, rounding)
            self.values[name] = (
                verdict,
                closeness.output_error(name, difference, limit, closeness.rounding_db(difference, rounding)),
            )
            unexplained |= verdict == "unchecked" and rounding is None
        # The values say more than the task's figures do, unless they jump or there is no yardstick for them.
        by_task = bool(self.tasked.outputs) and (self.tasked.jumps or unexplained)
        by_task &= not all(
            v == "pass" and e.limit_db == closeness.SAME_FILE_DB[precision] for v, e in self.values.values()
        )
        rules = Rules(self.tasked.task, self.checking.limits, precision != "fp32", defaults=by_task)
        overruled = set(self.tasked.outputs) if by_task else set()
        # Even values that jump can lie far beyond how much they jump by rounding alone.
        if spread.samples and len(self.seen.samples) >= closeness.FEW_SAMPLES:
            overruled -= {name for name, (verdict, _) in self.values.items() if verdict == "fail"}
        return self._conclude(rules, overruled, self._figures(spread), thin=False)

    def variant(self, lossy: bool, generated: bool) -> Check:
        """A file against other outputs than its own on trusted kernels: a difference is the file's doing."""
        # Who limits a task's own figures has said how much difference is fine, whatever the values do.
        own_gate = bool(TASKS[self.tasked.task].limits.keys() & self.checking.limits.keys())
        rules = Rules(self.tasked.task, self.checking.limits, lossy or own_gate)
        thin = generated or len(self.seen.samples) < rules.fewest
        for name, difference in self.seen.outputs.items():
            task = self.tasked.task if name in self.tasked.outputs else "tensor"
            limit = LOSSY_DB.get(task) if lossy else SAME_PRECISION_DB
            # Without a limit of their own, the values must only not be grossly off.
            verdict = closeness.judge_variant(difference, limit or closeness.GROSS_DB, lossy, thin and bool(limit))
            # A task's own figures are not fooled by a constant.
            if verdict == "pass" and task == "tensor" and closeness.drowns_variation(difference):
                verdict = "unchecked"
            self.values[name] = verdict, closeness.output_error(name, difference, limit, None)
        return self._conclude(
            rules, set(self.tasked.outputs) if self.tasked.jumps or own_gate else set(), [], lossy and generated
        )

    def overall(self) -> Check:
        """A candidate against the baseline's reference, by the user's own limits alone."""
        for name, difference in self.seen.outputs.items():
            self.values[name] = "pass", closeness.output_error(name, difference, None, None)
        return self._conclude(Rules(self.tasked.task, self.checking.limits, True, False), set(self.values), [], False)

    def _figures(self, seen: Observations) -> list[Figure]:
        observed = set(seen.task) - {"metric"}
        return TASKS[self.tasked.task].figures(seen.task, self.checking) if observed else []

    def _conclude(self, rules: Rules, overruled: set[str], rounding: list[Figure], thin: bool) -> Check:
        """The values of the `overruled` outputs do not count. On `thin` data the task's figures prove nothing."""
        errors = [error for _, error in self.values.values()]
        if self.seen.faults:
            summary = ", ".join(dict.fromkeys(note.code.replace("-", " ") for note in self.seen.faults))
            return Check("fail", self.against, len(self.seen.samples), summary, errors)
        # The user's own measure of the values replaces ours.
        if {"snr_db", "max_error"} & set(rules.given) or (self.checking.metric and not self.checking.task):
            overruled = set(self.values)
        counted = [judged for name, judged in self.values.items() if name not in overruled]
        verdicts, words = [verdict for verdict, _ in counted], []
        missed: list[str] = []
        figures = self._figures(self.seen) + general_figures(self.seen, rules.given)
        for figure in figures:
            noise = next((each for each in rounding if each.name == figure.name), None)
            verdict, text = rules.judge(figure, noise)
            if text:
                words.append(f"{figure.text} (needs {text})")
                missed.append(figure.name)
            elif noise and figure.text and rules.judge(figure, None)[1]:  # It would miss the plain default.
                words.append(f"{figure.text} (rounding alone: {rules.shown(noise)})")
            else:
                words.append(figure.text)
            by_user = figure.limit_name in rules.given
            if verdict is not None and not (verdict == "fail" and (by_user or not thin)):
                verdict = "pass" if self.close else "unchecked" if thin else verdict
            verdicts += [verdict] if verdict else []
        measured = {figure.limit_name for figure in figures}
        if idle := [name for name in rules.given if name in TASKS[rules.task].limits and name not in measured]:
            verdicts.append("pass" if self.close else "unchecked")
            words.append(f"nothing to measure {listing(idle)} on")
        if counted and not (overruled and all(verdict == "pass" for verdict, _ in counted)):
            words.append(self._describe(counted))
        verdict = worst(verdicts) if verdicts else "pass" if self.close or not rules.defaults else "unchecked"
        numbers = {figure.name: figure.value for figure in figures if figure.count}
        verdict = "fail" if is_stale(self.seen, verdict) else verdict
        return Check(
            verdict, self.against, len(self.seen.samples), ", ".join(filter(None, words)), errors, numbers, missed
        )

    def _describe(self, counted: list[tuple[Verdict, OutputError]]) -> str:
        deciding = worst(verdict for verdict, _ in counted)
        error = min((e for verdict, e in counted if verdict == deciding), key=lambda e: (e.max_abs == 0, e.snr_db or 0))
        if error.max_abs == 0:
            return "identical"
        text = f"max error {error.max_abs:.2g}" + (f" in {error.output}" if len(self.values) > 1 else "")
        if all(self.seen.outputs[error.output].close) or error.snr_db is None:
            return text
        if deciding == "unchecked" and closeness.drowns_variation(self.seen.outputs[error.output]):
            return f"{text}, as large as what sets one sample apart from the next"
        return f"{text}, SNR {error.snr_db:.1f} dB" + (f" (needs {error.limit_db:.1f})" if error.limit_db else "")
