"""The short runs of a search, and what is learnt from each."""

import math
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from edgeproof.analysis.analyze import analyze
from edgeproof.analysis.completion import RETRIED
from edgeproof.errors import Refusal, listing
from edgeproof.hosts.base import HostLost, LinkLost
from edgeproof.progress import Progress, no_progress
from edgeproof.schema import store
from edgeproof.schema.plan import Checking, GroupPlan, Plan, Purpose, Route
from edgeproof.schema.result import Result
from edgeproof.schema.values import Portion
from edgeproof.tuning.candidates import Candidate, Check, File, without_counts
from edgeproof.tuning.journal import Trial

# The timing that a trial gives each candidate: enough for one set.
TRIAL_SECONDS = 0.5

Execute = Callable[[Plan, Path, Progress], tuple[Path, bool]]


class OutOfTime(BaseException):
    """Ends a trial that runs into the confirmation's time. Like Ctrl-C, it is no candidate's fault."""


class Crash(NamedTuple):
    what: str
    reason: str


class HostGone(Refusal):
    """The link to the board broke, or the agent died between two trials. No input is at fault."""


class Trials:
    """Runs trials, and keeps what they show of each candidate.

    Every trial has the default as its first row. Only ratios within one trial are used, and never its times.
    """

    def __init__(
        self, plan: GroupPlan, default: Candidate, scratch: Path, execute: Execute, progress: Progress = no_progress
    ) -> None:
        self.plan, self.default, self._scratch, self._execute = plan, default, scratch, execute
        self.candidates = [default]
        # On the monotonic clock.
        self.cut_off = math.inf
        self.doing, self._progress = "", progress
        self.log: list[Trial] = []
        # Called whenever there is something new to keep.
        self.save: Callable[[], None] = lambda: None
        # What crashed or timed out: since the search was last resumed, and before.
        self.crashes: list[Crash] = []
        self.earlier_crashes: list[Crash] = []
        # The seconds spent in trials with a crash, which a resumed search gets back.
        self.lost_seconds = 0.0
        # The candidates that a crash before the search was resumed left without a result.
        self.to_retry: list[Candidate] = []
        # The seconds that a candidate adds to a trial: to time it, and to check it on each sample.
        self.fixed_seconds, self.sample_seconds = 1.0, 0.02

    def candidate(self, file: File, route: Route) -> Candidate:
        twins = [c for c in self.candidates if (c.file, without_counts(c.route)) == (file, without_counts(route))]
        if (found := next((each for each in twins if each.route == route), None)) is None:
            self.candidates.append(found := Candidate(file, route, check=twins[0].check if twins else Check()))
        return found

    @property
    def rejected(self) -> list[Candidate]:
        """The finalists that did not pass their confirmation, each at one thread count."""
        failed = (c for c in self.candidates if c.check.afresh and not c.passes and c.check is not self.default.check)
        return list({each.check: each for each in failed if each.row}.values())

    def seconds(self, candidates: int, samples: int = 0) -> float:
        """Estimate the seconds of a trial that times this many candidates beside the default, and checks them."""
        return (candidates + 1) * (self.fixed_seconds + samples * self.sample_seconds)

    def time(self, candidates: Sequence[Candidate], portion: Portion | None) -> None:
        self._try_out("timing", candidates, portion)

    def check(self, candidates: Sequence[Candidate], portion: Portion | None) -> None:
        self._try_out("checking", candidates, portion)

    def confirm(self, candidates: Sequence[Candidate], portion: Portion | None, budget: float | None) -> Result:
        """Measure the default, which comes first, and the finalists. Without a budget they take the full method."""
        self.doing = f"Confirming {candidates[1].file.label} afresh" if candidates[1:] else "Measuring the default"
        result = self._logged("confirming", candidates, portion, budget)
        self._learn("confirming", candidates, result)
        self.save()
        return result

    def _try_out(self, purpose: Purpose, candidates: Sequence[Candidate], portion: Portion | None) -> None:
        everyone = list(dict.fromkeys([self.default, *candidates]))
        self.doing = f"Searching, {purpose} {listing(dict.fromkeys(c.file.label for c in everyone[1:] or everyone))}"
        if not any(each.ran for each in everyone):  # The default cannot run, so one that is known stands in for it.
            everyone += [each for each in self.candidates if each.ran][:1]
        result = self._logged(purpose, everyone, portion, TRIAL_SECONDS * len(everyone))
        if not _crashes(everyone, result):
            seconds = self.log[-1].seconds / len(everyone)
            if purpose == "timing":
                self.fixed_seconds = seconds
            elif seconds > self.fixed_seconds and len(everyone) > 1:
                self.sample_seconds = (seconds - self.fixed_seconds) / result.groups[0].samples
        self._learn(purpose, everyone, result)
        self.save()

    def _logged(
        self, purpose: Purpose, candidates: Sequence[Candidate], portion: Portion | None, budget: float | None
    ) -> Result:
        number = max((each.number for each in self.log), default=0) + 1
        self.log.append(trial := Trial(number, purpose, [each.key for each in candidates]))
        self.save()
        started = time.monotonic()
        try:
            result = self.run(candidates, portion, budget)
        except OutOfTime:
            self.log.pop()
            shutil.rmtree(self._folder(trial), ignore_errors=True)
            raise
        trial.seconds = time.monotonic() - started
        if crashes := _crashes(candidates, result):
            self.crashes += crashes
            self.lost_seconds += trial.seconds
        return result

    def run(self, candidates: Sequence[Candidate], portion: Portion | None, budget: float | None) -> Result:
        """Run the latest logged trial, and return its result. Raises KeyboardInterrupt on Ctrl-C, and OutOfTime."""
        trial = self.log[-1]
        files = list(dict.fromkeys([self.default.file, *(each.file for each in candidates)]))
        # Once a confirmation has rejected a file, its samples have helped to choose the next one.
        again = any(each.lossy for each in self.rejected)
        fitted = [k for k, file in enumerate(files) if file.fitted or (file.lossy and again)]
        group = replace(
            self.plan,
            variants=tuple(file.path for file in files),
            recipes={file.path: file.words for file in files if file.words},
            candidates=tuple((files.index(each.file), each.route) for each in candidates),
            inputs=replace(self.plan.inputs, portion=portion),
            checking=Checking() if trial.purpose == "timing" else self.plan.checking,
            timing=replace(self.plan.timing, budget=budget),
            trial=trial.purpose,
            fitted=tuple(fitted) if trial.purpose == "confirming" else (),
        )
        try:
            folder, interrupted = self._execute(Plan((group,)), self._folder(trial), self._report)
        except Refusal as refusal:
            if isinstance(refusal.__context__, HostLost | LinkLost):  # Before the trial had a record.
                raise HostGone(refusal.problem) from None
            raise
        if interrupted:
            raise KeyboardInterrupt
        result = analyze(store.read_record(folder))
        if result.cut_short:
            lost = (note.message for note in result.groups[0].notes if note.code == "link-lost")
            raise HostGone(next(lost, "A trial did not end."))
        return result

    def _folder(self, trial: Trial) -> Path:
        return self._scratch / str(trial.number)

    def _result(self, trial: Trial) -> Result | None:
        """Return a trial's result, or None if it was cut short or its record is damaged."""
        with suppress(Refusal):
            result = analyze(store.read_record(self._folder(trial)))
            if not result.cut_short and len(result.rows) == len(trial.candidates):
                return result
        return None

    def _report(self, step: str, share: float) -> None:
        """Report the search's own step, since a trial's steps would only repeat. Raise OutOfTime after the cut-off."""
        if time.monotonic() > self.cut_off:
            raise OutOfTime
        self._progress(self.doing, share)

    def earlier_confirmation(self, candidates: Sequence[Candidate]) -> Result | None:
        """Return an earlier confirmation of exactly these candidates that ended without a crash."""
        for trial in reversed(self.log):
            alike = trial.purpose == "confirming" and trial.candidates == [each.key for each in candidates]
            if alike and (result := self._result(trial)) and result.complete:
                return result
        return None

    def take_over(self, trial: Trial, entries: Sequence[tuple[File, Route]]) -> bool:
        """Learn from a trial from before the search was resumed. Return whether it had ended."""
        if (result := self._result(trial)) is None:
            return False
        self.log.append(trial)
        everyone = [self.candidate(file, route) for file, route in entries]
        self.earlier_crashes += _crashes(everyone, result)
        self._learn_speeds(everyone, result)
        for number, (candidate, row) in enumerate(zip(everyone, result.rows, strict=True)):
            if row.status in RETRIED or (row.status == "ok" and not candidate.speedups and trial.purpose == "timing"):
                self.to_retry.append(candidate)
            else:
                self._learn_row(trial.purpose, candidate, result, number)
        return True

    def _learn(self, purpose: Purpose, everyone: Sequence[Candidate], result: Result) -> None:
        self._learn_speeds(everyone, result)
        for number, candidate in enumerate(everyone):
            self._learn_row(purpose, candidate, result, number)

    def _learn_speeds(self, everyone: Sequence[Candidate], result: Result) -> None:
        """Add a trial's speedups to its candidates.

        The default links a trial's ratios to the other trials', or else a known candidate does. Without one, none
        count.
        """
        timed = [(c, row.speedup.value) for c, row in zip(everyone, result.rows, strict=True) if row.speedup.value]
        is_first = not any(each.speedups for each in self.candidates)
        if scale := next((known / value for c, value in timed if (known := c.speedup)), 1.0 if is_first else None):
            for candidate, value in timed:
                candidate.speedups.append(value * scale)
        if unit := self.default.speedup:  # It is not 1 if the default has run for the first time, after a stand-in.
            for candidate in self.candidates:
                candidate.speedups = [value / unit for value in candidate.speedups]

    @staticmethod
    def _learn_row(purpose: Purpose, candidate: Candidate, result: Result, number: int) -> None:
        row, check = result.rows[number], candidate.check
        if row.status in RETRIED and candidate.judged:
            return
        if row.status != "ok" or row.speedup.value or not candidate.row:
            candidate.row = row
        # The default is in every trial, and its first check stands.
        if purpose != "timing" and (number or not candidate.judged):
            check.row, check.place, check.afresh = row, (Path(result.folder), number), purpose == "confirming"


def _crashes(candidates: Sequence[Candidate], result: Result) -> list[Crash]:
    pairs = zip(candidates, result.rows, strict=True)
    return [Crash(candidate.name, row.notes[0].message) for candidate, row in pairs if row.status in RETRIED]
