"""One `tune` from start to end: its steps in order, the confirmation, and what is kept on Ctrl-C."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from edgeproof.analysis import speed
from edgeproof.analysis.agreement import closeness
from edgeproof.analysis.tuning import SMALLER
from edgeproof.errors import Refusal
from edgeproof.execute.making import FeedOf, calibration_feed
from edgeproof.inputs.feed import Feed
from edgeproof.plan import GroupPlan, Route
from edgeproof.record import Event, Noted, Tuned
from edgeproof.result.run import Note
from edgeproof.result.tuning import Search as Summary
from edgeproof.tuning import settings
from edgeproof.tuning.samples import needed_for_int8, share_out
from edgeproof.tuning.search import Search
from edgeproof.tuning.trials import Candidate, Trials
from edgeproof.variants.maker import Maker, why_not_convertible
from edgeproof.variants.recipe import Recipe, read_recipe

PRECISIONS = ("int8", "int8-dynamic", "fp16")
FINALISTS = 3
# Of the budget: what one candidate's check may take, and what mending leaves for options and threads.
CHECK_SHARE, VARYING_SHARE = 0.025, 0.12
# A sample costs about this many calls: on trusted kernels, on those again for the rounding noise, and its own.
CALLS_A_SAMPLE = 6
CALLS_A_SET = 10
CLOSING_SECONDS = 2


class Session:
    def __init__(self, plan: GroupPlan, trials: Trials, maker: Maker, feed: Feed, goal: str, budget: float) -> None:
        self.plan, self.trials, self.maker, self.feed, self.goal, self.budget = plan, trials, maker, feed, goal, budget
        self.started, self.cores = time.monotonic(), 1
        self.fewest = int(plan.checking.limits.get("observations", closeness.FEW_SAMPLES))
        lossy = [r for r in map(read_recipe, plan.making.precision or PRECISIONS) if r.precision != "repaired"]
        self.recipes = [] if why_not_convertible(maker.model) else lossy
        self.needed = 2 * self.fewest if plan.making.calibration else needed_for_int8(self.fewest)
        self.enough = plan.making.calibrate_generated if feed.generated else feed.count >= self.needed
        self.calibrates = bool(self.recipes) and self.enough and not plan.making.calibration
        shares = share_out(feed.count, self.fewest, self.calibrates, feed.count)
        self.search = Search(trials, maker, shares, goal, self.started)

    def begin(self, started: float) -> float:
        """Gives the start of the budget, which does not pay for installing a quantizer."""
        before = time.monotonic()
        if self.recipes or self.maker.may_repair:
            try:
                self.maker.tool.install()
            except Refusal as refusal:
                self.search.notes.append(Note("variant-not-made", f"{refusal.problem} {refusal.fix}"))
                self.recipes, self.maker.may_repair = [], False
        self.started = started + time.monotonic() - before
        self.search.deadline = self.started + 0.6 * self.budget
        return self.started

    def explore(self, routes: Sequence[Route], threads: Sequence[int] | None, feed_of: FeedOf, cores: int) -> None:
        search, original = self.search, self.trials.default.file
        repaired = search.file(Recipe("repaired")) if self.maker.may_repair else None
        self.cores = cores
        # Before the first trial, since a later refusal only ends the search.
        for recipe in self.recipes:
            self.maker.require_part(recipe, self.budget)
        if self.recipes and self.enough:
            self.maker.calibration = calibration_feed(self.plan, self.feed, feed_of, search.shares.judging)
        search.screen([repaired, original], routes, at_least=1)
        self._fit_to_budget()
        search.settle()
        for recipe in self.recipes:
            if self.enough or not recipe.calibrated:
                search.screen([search.file(recipe)], routes)
        search.settle()
        search.deadline = self._deadline() - VARYING_SHARE * self.budget
        search.mend()
        search.insure()
        search.deadline = self._deadline()
        search.vary(threads or settings.thread_counts(cores), cores)

    def confirm(self) -> tuple[Path, list[Event]]:
        """The default gets as many cores as the winner, so that no gain comes from them."""
        finalists, default = self._finalists(), self.trials.default
        route = finalists[0].route if finalists else default.route
        threads = max(route.threads, min(route.threads * route.streams, self.cores))
        same = self.trials.candidate(default.file, replace(default.route, threads=threads))
        finalists = [each for each in finalists if each is not same]
        wrong = self.search.ranked(c for c in self.trials.candidates if c.judged and not c.passes and c.file.lossy)
        # The fastest wrong one is there to be seen in the report. It cannot win.
        shown = [Candidate(c.file, replace(c.route, threads=route.threads, streams=route.streams)) for c in wrong[:1]]
        rows, samples = [same, *finalists, *shown], self.search.shares.size(self.search.shares.confirm)

        def left() -> float:
            checking = 1.2 * self.trials.seconds(len(rows) - 1, samples)
            return self.started + self.budget - time.monotonic() - CLOSING_SECONDS - checking

        if left() < self._timing(len(rows)):
            del rows[1 + len(finalists) :]
        seconds = max(1, min(left(), 1.2 * self._timing(len(rows))))
        result = self.trials.run(rows, self.search.shares.confirm, seconds)
        # On a slow host a set takes longer than was assumed. Only the count of sets decides, never the outcome.
        if finalists and 0 < (sets := max(row.sets for row in result.rows)) < speed.MIN_SETS and left() > 2 * seconds:
            seconds = min(left(), 1.2 * seconds * speed.MIN_SETS / sets)
            result = self.trials.run(rows, self.search.shares.confirm, seconds)
        return Path(result.folder), self._events(list(range(1, len(finalists) + 1)), True)

    def best_so_far(self) -> tuple[Path, list[Event]] | None:
        best = next(iter(self.search.passing), self.trials.default)
        return best.judged and (best.judged[0], self._events([best.judged[1]] * bool(best.judged[1]), False))

    def _timing(self, rows: int) -> float:
        """What six sets take."""
        default, best = self.trials.default, next(iter(self.search.ranked(self.trials.candidates)), None)
        seen = [each.row for each in (default, *[best] * (rows - 1)) if each and each.row]
        milliseconds = sum((row.load_ms or 0) + CALLS_A_SET * (row.latency_ms.p50 or 0) for row in seen)
        return speed.MIN_SETS * (0.5 * rows + milliseconds / 1000)

    def _deadline(self) -> float:
        checks = self.trials.seconds(FINALISTS - 1, self.search.shares.size(self.search.shares.confirm))
        return (
            self.started + self.budget - min(1.2 * checks + self._timing(FINALISTS), self.budget / 2) - CLOSING_SECONDS
        )

    def _fit_to_budget(self) -> None:
        row = self.trials.default.row
        self.trials.sample_seconds += CALLS_A_SAMPLE * ((row and row.latency_ms.p50) or 0) / 1000
        affordable = int(CHECK_SHARE * self.budget / self.trials.sample_seconds)
        self.search.shares = share_out(self.feed.count, self.fewest, self.calibrates, affordable)
        self.search.deadline = self._deadline()

    def _finalists(self) -> list[Candidate]:
        """The best; should it fail on new samples, a more exact one; and the best that changes no value."""
        search, default = self.search, self.trials.default
        # With a budget too short to check any, the confirmation is their check.
        unjudged = [c for c in search.ranked(self.trials.candidates) if not c.judged and search.leads(c)]
        passing = search.ranked([*search.passing, *unjudged[:1]])
        ahead = [c for c in passing if not default.passes or c.cost(self.goal) < SMALLER * default.cost(self.goal)]
        if not ahead:
            return []
        best, counts = ahead[0], {"threads": ahead[0].route.threads, "streams": ahead[0].route.streams}
        lossless = [each for each in ahead if not each.file.lossy]
        safer = [c for c in ahead if c.file.lossy and _error(c) < 0.9 * _error(best)]
        spares = [*safer[:1], *lossless[:1]] if best.file.lossy or not best.passes else []
        return list(dict.fromkeys([best, *(self.trials.candidate(c.file, replace(c.route, **counts)) for c in spares)]))

    def _events(self, finalists: list[int], confirmed: bool) -> list[Event]:
        search, tried = self.search, [each for each in self.trials.candidates if each.row]
        calibrated = any(each.file.recipe and each.file.recipe.calibrated for each in tried)
        summary = Summary(
            seconds=time.monotonic() - self.started,
            budget=self.budget,
            calibration_samples=self.maker.calibration.count if self.maker.calibration and calibrated else 0,
            search_samples=search.shares.size(search.shares.search) * any(each.judged for each in tried),
            held_out=confirmed and search.shares.confirm is not None,
            tried=[each.summary(search.leads(each)) for each in sorted(tried, key=lambda each: each.cost(self.goal))],
        )
        notes = [*search.notes, *(Note(*each) for each in self._caveats().items())]
        return [*(Noted(0, None, note) for note in notes), Tuned(self.goal, finalists, confirmed, summary)]

    def _caveats(self) -> Mapping[str, str]:
        found = {}
        if refusal := why_not_convertible(self.maker.model):
            found["no-precisions"] = f"{refusal.problem} No lower precision was tried."
        elif not self.enough and (lacks := self._lacks()):
            given = "Generated data cannot serve" if self.feed.generated else f"There are {self.feed.count}"
            found["too-few-samples"] = f"{lacks} {given}; give more with --inputs."
        if self.search.cut:
            found["search-cut"] = "The budget ended before all candidates were tried. Raise --budget to try the rest."
        return found

    def _lacks(self) -> str:
        sentences = []
        if any(recipe.calibrated for recipe in self.recipes):
            sentences.append(
                f"int8 was not tried: calibrating, searching and confirming need {self.needed} real samples in all."
            )
        others = [str(recipe) for recipe in self.recipes if not recipe.calibrated]
        if others and (self.feed.generated or self.feed.count < 2 * self.fewest):
            sentences.append(f"Judging {' and '.join(others)} needs {2 * self.fewest} real samples.")
        return " ".join(sentences)


def _error(candidate: Candidate) -> float:
    return candidate.row.error.value if candidate.row and candidate.row.error else 0
