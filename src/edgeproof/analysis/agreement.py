"""The two comparisons, each ending in a verdict and a line of evidence."""

from collections.abc import Iterable

from edgeproof.analysis import closeness
from edgeproof.analysis.tasks import classification
from edgeproof.record import Observations
from edgeproof.result import Check, OutputError, Verdict

# How near a variant must stay to its baseline, in dB.
SAME_PRECISION_DB = 40.0
LOSSY_DB = {"tensor": 20.0, "classification": 12.0}
MIN_TOP1 = 0.9
STALE_FOR_SURE = 3


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=["pass", "unchecked", "fail"].index, default="unchecked")


def is_stale(seen: Observations, verdict: Verdict) -> bool:
    """Coarse outputs can repeat by chance, so once or twice is not enough for a candidate that otherwise passes."""
    return 0 < seen.moved == seen.stale and (verdict != "pass" or seen.moved >= STALE_FOR_SURE)


def check_runtime(seen: Observations, spread: Observations, aimed: Observations, precision: str, against: str) -> Check:
    """A candidate against the same file on trusted kernels: a difference is the runtime's doing."""
    judged = []
    for name, difference in seen.outputs.items():
        rounding = closeness.rounding_db(name, seen, spread, aimed)
        verdict, limit = closeness.judge_same_file(difference, precision, rounding)
        judged.append((verdict, closeness.output_error(name, difference, limit, rounding)))
    verdict = worst(verdict for verdict, _ in judged)
    if seen.faults or is_stale(seen, verdict):
        verdict = "fail"
    return _check(verdict, against, seen, judged)


def check_variant(seen: Observations, task: str, lossy: bool, generated: bool, against: str) -> Check:
    """A variant against the baseline, both on trusted kernels: a difference is the file's doing."""
    thin = generated or len(seen.samples) < closeness.FEW_SAMPLES
    limit = LOSSY_DB[task] if lossy else SAME_PRECISION_DB
    judged = [
        (closeness.judge_variant(difference, limit, lossy, thin), closeness.output_error(name, difference, limit, None))
        for name, difference in seen.outputs.items()
    ]
    verdicts = [verdict for verdict, _ in judged]
    if "decisive" in seen.task and not thin and not _all_close(seen):
        verdicts.append(_judge_share(int(sum(seen.task["decisive"])), len(seen.task["decisive"]), 1 - MIN_TOP1))
    return _check("fail" if seen.faults else worst(verdicts), against, seen, judged)


def _judge_share(bad: int, count: int, allowed: float) -> Verdict:
    """Above the allowed share fails only where chance does not explain it."""
    from scipy.special import bdtrc

    if bad <= allowed * count + 1e-9:
        return "pass"
    return "fail" if count >= closeness.MANY_SAMPLES or bdtrc(bad - 1, count, allowed) < 0.05 else "unchecked"


def _all_close(seen: Observations) -> bool:
    return all(all(difference.close) for difference in seen.outputs.values())


def _check(verdict: Verdict, against: str, seen: Observations, judged: list[tuple[Verdict, OutputError]]) -> Check:
    figures, words = classification.figures(seen.task) if seen.task else ({}, "")
    if seen.faults:
        summary = ", ".join(dict.fromkeys(note.code.replace("-", " ") for note in seen.faults))
    else:
        deciding = worst(verdict for verdict, _ in judged)
        errors = [error for verdict, error in judged if verdict == deciding]
        error = min(errors, key=lambda e: (e.max_abs == 0, e.snr_db or 0))
        summary = ", ".join(filter(None, [words, _describe(error, _all_close(seen), named=len(judged) > 1)]))
    return Check(verdict, against, len(seen.samples), summary, [error for _, error in judged], figures)


def _describe(error: OutputError, close: bool, named: bool) -> str:
    if error.max_abs == 0:
        return "identical"
    text = f"max error {error.max_abs:.2g}" + (f" in {error.output}" if named else "")
    if close or error.snr_db is None:
        return text
    return f"{text}, SNR {error.snr_db:.1f} dB" + (f" (needs {error.limit_db:.1f})" if error.limit_db else "")
