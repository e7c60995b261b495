"""One `tune` from start to end: its budget, its steps in order, the confirmation, and its best so far."""

import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from edgeproof.analysis import speed
from edgeproof.checks import values
from edgeproof.errors import Refusal, in_one_line, listing
from edgeproof.execute.making import FeedOf, calibration_feed, on_fixed_shapes
from edgeproof.formats.base import format_of
from edgeproof.inputs.feed import Feed
from edgeproof.inputs.slots import shapes_text
from edgeproof.notes import Note
from edgeproof.progress import Announcement, Progress, no_progress
from edgeproof.schema.plan import GroupPlan
from edgeproof.schema.record import Event, Noted, Tuned
from edgeproof.schema.result import Result
from edgeproof.schema.result import Search as Summary
from edgeproof.schema.values import Portion, Recipe
from edgeproof.tuning import findings
from edgeproof.tuning.candidates import Candidate
from edgeproof.tuning.priors import SMALL_BYTES, Priors, thread_counts
from edgeproof.tuning.samples import MOST_SEARCHED, Shares, needed_for_int8, share_out
from edgeproof.tuning.search import Search, in_order
from edgeproof.tuning.trials import TRIAL_SECONDS, Crash, Trials
from edgeproof.variants.conversion import FIXED
from edgeproof.variants.maker import why_not_convertible
from edgeproof.variants.workshop import Workshop

MOST_CONFIRMATIONS = 3
# As shares of a given budget: what a check of the search and that of the confirmation may take, and what mending
# leaves for options and threads.
SEARCH_SHARE, CONFIRM_SHARE, VARYING_SHARE = 0.12, 0.25, 0.08
# Without a budget or labels, slow samples are thinned out to these seconds, within these counts.
SEARCH_SECONDS, SEARCHED = 40, (32, MOST_SEARCHED)
CONFIRM_SECONDS, CONFIRMING = 120, (64, 400)
# A chosen budget has room for this many timings, checks and confirmations. Most searches need a third of it.
TIMINGS, CHECKS, CONFIRMATIONS, LEAST_BUDGET = 16, 7, 2, 60
# Candidates in the first trial, for each second of the budget. Nothing shows yet what one costs.
FIRST_LOOK = 0.15
# Checking a sample costs about this many inferences of the default: its own, the reference's, and one more of the
# reference for its rounding noise. LiteRT's reference kernels are many times slower than its default ones.
CALLS_A_SAMPLE, SLOW_CALLS_A_SAMPLE, READING_SECONDS = 3, 20, 0.01
CALLS_A_SET = 10
# A passage costs about this many decode steps.
PASSAGE_STEPS = 40
ENOUGH_FOR_LOSSLESS = 16
CLOSING_SECONDS = 2
# The samples that candidates are timed on: more where their shapes differ, and where their values may matter.
TIMED_SAMPLES, TIMED_SHAPES, TIMED_VALUES = 2, 4, 8


class Session:
    """`budget` is None for one that is chosen from the model's measured cost."""

    def __init__(
        self, plan: GroupPlan, trials: Trials, maker: Workshop, feed: Feed, priors: Priors, budget: float | None
    ) -> None:
        self.plan, self.trials, self.maker, self.feed, self.priors = plan, trials, maker, feed, priors
        self.started, self.budget, self.chooses_budget = time.monotonic(), budget or math.inf, budget is None
        self.progress: Progress = no_progress
        self.fewest = int(plan.checking.limits.get("observations", values.FEW_SAMPLES))
        self.count = len(feed.distinct)
        self.needed = 2 * self.fewest if plan.making.calibration else needed_for_int8(self.fewest)
        self.enough = plan.making.calibrate_generated if feed.generated else self.count >= self.needed
        self.enough = self.enough and not feed.generates
        self.recipes = [] if why_not_convertible(priors.model) else priors.recipes(self.enough)
        self.calibrates = bool(self.recipes) and self.enough and not plan.making.calibration
        shares = self._shares(self.count, self.count)
        timed = TIMED_SHAPES if feed.shapes_vary else TIMED_VALUES if priors.time_may_vary else TIMED_SAMPLES
        self.search = Search(trials, maker, priors, shares, shares.few(timed))
        # Whether the split is fitted to the budget, and whether the search has ended with nothing to try again.
        self.fitted = self.explored = False

    def _shares(self, most_searched: int, most_confirming: int) -> Shares:
        return share_out(self.count, self.fewest, self.calibrates, most_searched, most_confirming)

    @property
    def _converted(self) -> list[Recipe]:
        """The float file of each other format that was asked for."""
        return [Recipe("repaired", to=to) for to in self.priors.formats if to]

    @property
    def spent(self) -> float:
        """The seconds that count if the search is resumed: none for crashed trials."""
        return max(0, time.monotonic() - self.started - self.trials.lost_seconds)

    def begin(self, started: float, feed_of: FeedOf) -> None:
        """Install the quantizer, start the clock and choose the calibration samples.

        The budget excludes the install.
        """
        before = time.monotonic()
        self.maker.install(self._converted)
        if self.recipes:
            try:
                self.maker.install(self.recipes)
            except Refusal as refusal:
                self.search.notes.append(Note("variant-not-made", in_one_line(refusal)))
                self.recipes, self.maker.may_repair, self.maker.may_fix = [], False, False
        self.begin_at(before - started)
        if self.recipes and self.enough:
            self.maker.calibration = calibration_feed(self.plan, self.feed, feed_of, self.search.shares.judging)

    def begin_at(self, spent: float) -> None:
        self.started = time.monotonic() - spent
        self.search.deadline = self.started + 0.6 * self.budget

    def find(self, threads: Sequence[int] | None) -> tuple[Path, list[Event]]:
        """Search and confirm until a winner holds up. Return the folder of the last trial, and the search's events."""
        search, finalists, result = self.search, list[Candidate](), None
        for _ in range(MOST_CONFIRMATIONS):
            if not self.explored:
                self._explore(threads or thread_counts(self.priors.machine.cores))
                self.explored = not self.trials.crashes
            best, default = search.finalists(), self.trials.default
            if not best and not default.judged and default.ran and not search.converting:
                # Should even the default fail, what is slower or more exact comes into play.
                finalists, result = [], self._measure_default()
                if result.complete and not default.passes:
                    self.explored = False
                    continue
            if not best or (result and best[0].check.afresh and best[0] in finalists):
                break
            if result and self._checking(best) > self._left:
                search.untried[f"a confirmation of {best[0].file.label}"] = None
                break
            finalists, result = self._confirm(best)
            if finalists[0].passes or not result.complete:
                break
            self.explored = False
        if result and result.complete and finalists[1:] and finalists[1].passes and not result.rows[2].sets:
            finalists, result = self._confirm(finalists[1:])  # It was not timed beside a leader that failed.
        if result is None or (finalists and result.complete and not any(each.passes for each in finalists)):
            finalists, result = [], self._measure_default()
        return Path(result.folder), self._events(finalists, in_order(result.rows, search.goal), True)

    # The search.

    def _explore(self, threads: Sequence[int]) -> None:
        search = self.search
        search.retry()
        own = [None, *[Recipe("repaired")] * (self.maker.may_repair and self.priors.repair_may_gain)]
        lossless = [*own * (not search.converting), *self._converted]
        # Before the first trial, since a later refusal only ends the search. No budget is too small for one file.
        if search.converting and not any(search.file(each, needed=True) for each in self._converted):
            reasons = " ".join(search.refused.values()) or "The converter did not finish."
            raise NoRoute(f"The model cannot be converted. {reasons}", "")
        for recipe in self.recipes:
            self.maker.require_part(recipe, None if self.chooses_budget else self.budget)
        lossy = [each for each in self.recipes if self.enough or not each.calibrated]
        lossy = [each for each in lossy if not each.to or search.file(Recipe("repaired", to=each.to))]
        if not self.trials.log:
            # A small file's variants take less time to make than a trial of their own.
            early = [*lossless, *lossy * (self.chooses_budget and self.maker.model.bytes < SMALL_BYTES)]
            first = search.candidates((recipe, route) for recipe in early for route in self.priors.routes_for(recipe))
            self.trials.time(first[: max(1, int(min(FIRST_LOOK * self.budget, len(first))))], search.timed)
        self._require_a_route()
        if not self.fitted:
            self._fit_to_budget()
        search.deadline, self.trials.cut_off = self._deadline(), self._end - self._checking([self.trials.default])
        search.screen([*lossy, *lossless])
        search.settle()
        search.deadline = self._deadline() - VARYING_SHARE * self.budget
        search.mend()
        search.deadline = self._deadline()
        search.vary(threads)
        if self.maker.may_fix and (search.fix_shapes or self._has_dynamic_sizes):
            search.fix_the_shapes()
        self.trials.cut_off = math.inf

    @property
    def _has_dynamic_sizes(self) -> bool:
        """Whether more than the batch size is dynamic, which alone costs next to nothing."""
        return any(tensor.shape is None or None in tensor.shape[1:] for tensor in self.maker.model.inputs)

    def _require_a_route(self) -> None:
        """Refuse routes that the user named if none of them can run the model."""
        rows = [each.row for each in self.trials.candidates if each.route in self.priors.routes]
        unable = [row for row in rows if row and row.status in ("unavailable", "unsupported", "failed")]
        if self.plan.routes and unable and len(unable) == len(rows):
            raise NoRoute(f"{unable[0].route} cannot run the model. {unable[0].notes[0].message}", "Change --on.")

    # The budget.

    def _fit_to_budget(self) -> None:
        """Thin the samples out to a given budget, or else choose the samples and then a budget for them."""
        trials, search = self.trials, self.search
        if not any(each.judged for each in trials.candidates):
            rows = (each.row for each in trials.candidates if each.row and each.row.latency_ms.p50)
            inference = next((row.latency_ms.p50 or 0 for row in rows), 0) / 1000
            calls = SLOW_CALLS_A_SAMPLE if format_of(self.maker.model).slow_reference else CALLS_A_SAMPLE
            calls *= PASSAGE_STEPS if self.feed.generates else 1
            trials.sample_seconds = READING_SECONDS + calls * inference / min(2, self.priors.machine.cores)

        def affordable(seconds: float) -> int:
            return int(seconds / (2 * trials.sample_seconds))

        most = self.count if self.plan.checking.labels else CONFIRMING[1]
        if not self.chooses_budget:
            confirming = min(most, affordable(CONFIRM_SHARE * self.budget))
            search.shares = self._shares(affordable(SEARCH_SHARE * self.budget), confirming)
        else:
            confirming = min(most, max(CONFIRMING[0], affordable(CONFIRM_SECONDS)))
            searched = max(SEARCHED[0], affordable(SEARCH_SECONDS))
            search.shares = self._shares(searched, self.count if self.plan.checking.labels else confirming)
            self._choose_budget()
        self.fitted = True

    def _choose_budget(self) -> None:
        trials, pair = self.trials, [self.trials.default] * 2
        checks = CHECKS * trials.seconds(1, self.search.shares.size(self.search.shares.search))
        confirmations = CONFIRMATIONS * (self._checking(pair[1:]) + self._timing(pair))
        needed = trials.seconds(TIMINGS) + checks + confirmations
        self.budget = 30 * math.ceil((self.spent + max(LEAST_BUDGET, needed)) / 30)
        message = f"By what this model costs, the search may take {self.budget:g} s. It ends sooner if it can."
        self.progress(Announcement(message), 0)

    @property
    def _end(self) -> float:
        return self.started + self.budget - CLOSING_SECONDS

    @property
    def _left(self) -> float:
        return self._end - time.monotonic()

    def _checking(self, finalists: Sequence[Candidate]) -> float:
        """Return the seconds that a confirmation takes before any timing."""
        return 1.2 * self.trials.seconds(len(finalists), self.search.shares.size(self._unseen_by(finalists)))

    def _timing(self, rows: Sequence[Candidate]) -> float:
        """Return the seconds that the minimum number of sets takes. A set's process costs about half a trial."""
        seen = [each.row for each in rows if each.row]
        calls = 2 * PASSAGE_STEPS if self.feed.generates else CALLS_A_SET
        milliseconds = sum((row.load_ms or 0) + calls * (row.latency_ms.p50 or 0) for row in seen)
        return speed.MIN_SETS * (0.5 * max(1, self.trials.fixed_seconds) * len(rows) + milliseconds / 1000)

    def _deadline(self) -> float:
        pair = [self.trials.default, next(iter(self.search.hopeful), self.trials.default)]
        checking = self._checking(pair[:1])
        return self._end - max(min(checking + self._timing(pair), self.budget / 2), checking)

    # The confirmation.

    def _unseen_by(self, finalists: Sequence[Candidate]) -> Portion | None:
        """Return the samples that went into neither the choice nor the making of the finalists."""
        recipes = (each.file.recipe for each in finalists)
        calibrated = any(recipe and (recipe.calibrated or recipe.in_float) for recipe in recipes)
        shares = self.search.shares
        # The default stands for a finalist that is not known yet.
        lossless = all(each.trusted and each is not self.trials.default for each in finalists)
        if lossless and not self.plan.checking.labels:
            return self._shares(0, min(ENOUGH_FOR_LOSSLESS, shares.size(shares.confirm))).confirm
        return shares.confirm if calibrated else shares.uncalibrated or shares.confirm

    def _confirm(self, finalists: list[Candidate]) -> tuple[list[Candidate], Result]:
        """Measure the finalists that there is time for in a fresh trial. Return them, and its result."""
        default = self.search.default_beside(finalists[0])
        if earlier := self.trials.earlier_confirmation([default, *finalists]):
            return finalists, earlier
        if self._checking(finalists) > self._left - self._timing([default, *finalists]) / 2:
            finalists = finalists[:1]
        rows, portion = [default, *finalists], self._unseen_by(finalists)

        def left() -> float:
            return self._left - self._checking(finalists)

        needed = self._timing(rows)
        seconds = None if left() > 2 * needed else max(1, min(left(), 1.5 * needed))
        result = self.trials.confirm(rows, portion, seconds)
        # On a slow host a set takes longer than was assumed. Only the count of sets decides, never the outcome.
        if seconds and 0 < (sets := max(row.sets for row in result.rows)) < speed.MIN_SETS and left() > 2 * seconds:
            result = self.trials.confirm(rows, portion, min(left(), 1.2 * seconds * speed.MIN_SETS / sets))
        return finalists, result

    def _measure_default(self) -> Result:
        """Run the default alone, at its best thread count, for the record of a search that found nothing better."""
        search, default = self.search, self.trials.default
        rows = [next(iter(search.ranked(c for c in self.trials.candidates if c.check is default.check)), default)]
        portion = search.shares.search if self.plan.checking.labels else self._shares(2 * self.fewest, 0).search
        return self.trials.earlier_confirmation(rows) or self.trials.confirm(rows, portion, TRIAL_SECONDS)

    # What is stored.

    def best_so_far(self) -> tuple[Path | None, list[Event]]:
        """Return the folder of the trial that checked the best candidate, or None if none has, and the events."""
        best = next((each for each in self.search.accepted if each.passes), self.trials.default)
        trial, row = best.check.place or (None, 0)
        return trial, self._events([best] if row else [], [row] if row else [], False)

    def _events(self, finalists: Sequence[Candidate], rows: list[int], confirmed: bool) -> list[Event]:
        """`finalists` are in the order of their rows, and `rows` has those by preference."""
        search, ran = self.search, [each for each in self.trials.candidates if each.row]
        calibrated = any(each.file.recipe and each.file.recipe.calibrated for each in ran)
        summary = Summary(
            seconds=time.monotonic() - self.started,
            budget=self.budget if self.budget < math.inf else LEAST_BUDGET,
            calibration_samples=self.maker.calibration.count if self.maker.calibration and calibrated else 0,
            search_samples=search.shares.size(search.shares.search)
            * any(t.purpose == "checking" for t in self.trials.log),
            held_out=confirmed and bool(finalists) and search.shares.confirm is not None,
            tried=findings.tried(search, confirmed),
            chosen_budget=self.chooses_budget,
            untried=list(search.untried),
            offers=findings.offers(search),
        )
        shapes = shapes_text(self.feed.shapes(0))
        remarks = {k: findings.remarks(search, each, shapes) for k, each in zip(sorted(rows), finalists, strict=True)}
        for k, each in zip(sorted(rows), finalists, strict=True):
            if each.file.to in FIXED:
                remarks[k] += on_fixed_shapes([each.file.to], self.maker.model, self.feed)
        tuned = Tuned(
            *(search.goal, rows, confirmed, summary, len(self.trials.crashes)),
            remarks=remarks,
            setbacks=findings.setbacks(search, finalists),
            converting=search.converting,
        )
        notes = [*search.notes, *(Note(*each) for each in self._caveats(finalists).items())]
        return [*(Noted(0, None, note) for note in notes), tuned]

    def _caveats(self, finalists: Sequence[Candidate] = ()) -> Mapping[str, str]:
        found, shares = {}, self.search.shares
        if refusal := why_not_convertible(self.priors.model):
            found["no-precisions"] = f"{refusal.problem} No lower precision was tried."
        elif not self.enough and not self.feed.generates and (lacks := self._lacks()):
            given = "Generated data cannot serve" if self.feed.generated else f"There are {self.count}"
            found["too-few-samples"] = (
                f"{lacks} {given}; give more with --inputs{' or --frames' if self.feed.has_video else ''}."
            )
        if copies := self.feed.count - self.count:
            found["copies"] = f"{copies} of the {self.feed.count} samples are copies of others, and were left out."
        whole = self._shares(self.count, self.count)
        if finalists and self.plan.checking.labels and shares.size(shares.confirm) < whole.size(whole.confirm):
            found["labels-unused"] = (
                f"The budget left time to confirm on only {shares.size(self._unseen_by(finalists)):,} samples. "
                "Without --budget, all labels are used."
            )
        if time.monotonic() > self.started + self.budget:
            found["over-budget"] = "This took longer than its budget: a first look and a confirmation always run."
        if self.search.untried:
            found["search-cut"] = f"The budget left no time for {listing(self.search.untried, 12)}."
        if self.trials.crashes:
            found["search-crashed"] = f"These did not finish. {_in_short(self.trials.crashes)}"
        if self.trials.earlier_crashes:
            earlier = _in_short(self.trials.earlier_crashes)
            found["retried"] = f"Before the search was resumed, these did not finish. {earlier}"
        return found

    def _lacks(self) -> str:
        sentences = []
        if calibrated := [str(recipe) for recipe in self.recipes if recipe.calibrated]:
            sentences.append(
                f"{calibrated[0]} was not tried: calibrating, searching and confirming need {self.needed} real samples "
                "in all."
            )
        others = [str(recipe) for recipe in self.recipes if not recipe.calibrated]
        if others and (self.feed.generated or self.count < 2 * self.fewest):
            sentences.append(f"Judging {' and '.join(others)} needs {2 * self.fewest} real samples.")
        return " ".join(sentences)


class NoRoute(Refusal):
    """None of the routes that the user named runs the model, so there is nothing to resume."""


def _in_short(crashes: Sequence[Crash]) -> str:
    """Summarize crashes, naming each reason once, since one death of the agent ends many candidates."""
    by_reason: dict[str, list[str]] = {}
    for what, reason in dict.fromkeys(crashes):
        by_reason.setdefault(reason, []).append(what)
    return " ".join(f"{listing(names)}: {reason}" for reason, names in by_reason.items())
