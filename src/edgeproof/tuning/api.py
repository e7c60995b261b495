"""The function behind `edgeproof tune`."""

import contextlib
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from edgeproof.analysis.analyze import analyze
from edgeproof.errors import Refusal, suggest
from edgeproof.planning.hosts import one_place
from edgeproof.planning.settings import Settings, group_plan, read_arguments, require_keywords, require_readable
from edgeproof.plugins import Function, is_from_python
from edgeproof.progress import Progress, no_progress
from edgeproof.results import conclude
from edgeproof.schema import store
from edgeproof.schema.plan import FUNCTION_SETTINGS, SETTINGS, Plan
from edgeproof.schema.result import Result
from edgeproof.schema.values import PathLike
from edgeproof.tuning.job import Job
from edgeproof.tuning.journal import Journal, Request, State, require_unchanged
from edgeproof.worker import scratch

GOALS = ("latency", "throughput", "size")


def tune(
    model: PathLike | None = None,
    *,
    goal: str | None = None,
    budget: float | None = None,
    out: PathLike | None = None,
    resume: PathLike | None = None,
    progress: Progress | None = None,
    fix_shapes: bool = False,
    **settings: Any,
) -> Result:
    """Find the best passing file and route for a goal, confirm them in a fresh run, and write them into `out`.

    The goal is "latency" unless it is given, and the budget is chosen from the model's cost. `fix_shapes` allows a
    winner that takes only the samples' shape. `settings` are the arguments of `run` for routes, inputs, precisions and
    checks. In the result, the first row is the default and `best` is the winner. Ctrl-C raises `Interrupted` with the
    best so far. `resume` is the folder of a search that is not `complete`, or whose budget ran out.
    """
    # A hosts file and a tag can pick the one host too, though the command has no flags for them.
    require_keywords(
        "tune", settings, [name for name, each in SETTINGS.items() if each.tune or each.section == "hosts"]
    )
    if goal is not None and goal not in GOALS:
        raise Refusal(f"There is no goal {goal!r}.", suggest(goal, GOALS))
    given, functions = read_arguments({**settings, "budget": budget})
    progress = progress or no_progress
    if resume is not None:
        if model or goal or out or fix_shapes or given.keys() - {"budget", "timeout", *FUNCTION_SETTINGS}:
            raise Refusal(
                "--resume finishes a search as it was planned.",
                "Leave out the model, --out and all settings but --budget and --timeout.",
            )
        return _resume(Path(resume), given, functions, progress)
    if model is None:
        raise Refusal("`tune` needs a model.", "Name one, or finish an earlier search with --resume RUN.")
    plan = replace(group_plan([os.fspath(model)], given), host=one_place(given, "tune"))
    store.require_unused(folder := Path(out) if out else None)
    return _begin(Job(plan, goal or GOALS[0], bool(fix_shapes), functions, progress), folder, given)


def _begin(job: Job, out: Path | None, given: Settings) -> Result:
    request = Request(
        directory=str(Path.cwd()),
        plan=job.plan,
        goal=job.goal,
        budget=given.get("budget"),
        fix_shapes=job.fix_shapes,
        settings={key: value for key, value in given.items() if key != "frames"},  # The plan has those.
        machine=job.header.machine,
        sources=job.sources,
    )
    store.to_json(request)  # A name that cannot be stored is refused before there is a folder.
    with store.holding(folder := store.claim(job.header, out, f"{job.header.groups[0].name}-tuned")):
        (journal := Journal(folder, request, State())).write_all()
        return _conclude(folder, job.carry_out(journal, resumed=False))


def _resume(run: Path, given: Settings, functions: Mapping[str, Function], progress: Progress) -> Result:
    with store.holding(folder := Path(store.read_record(run).folder)):
        result = analyze(store.read_record(folder))
        if result.tuning and result.tuning.confirmed and _is_over(result):
            scratch.sweep()  # The kill may have come at the very end.
            return _conclude(folder, interrupted=False)
        if not Journal.is_in(folder):
            if result.tuning:
                raise Refusal(f"{run} does not hold the trials of its search.", "Tune again.")
            raise Refusal(f"{run} is no search of `tune`.", f"Finish it with: edgeproof run --resume {run}")
        journal = Journal.read(folder)
        require_readable(Plan((journal.request.plan,)), run)
        _require_same_functions(journal.request, given)
        _amend(journal, given, result.complete)
        request = journal.request
        with contextlib.chdir(request.directory if Path(request.directory).is_dir() else Path.cwd()):
            job = Job(request.plan, request.goal, request.fix_shapes, functions, progress)
            require_unchanged(request, job.sources, job.header.machine)
            journal.write_all()
            interrupted = job.carry_out(journal, resumed=True)
        return _conclude(folder, interrupted)


def _require_same_functions(request: Request, given: Settings) -> None:
    for key in FUNCTION_SETTINGS:
        before = request.settings.get(key)
        from_python = is_from_python(before)
        if given.get(key, None if from_python else before) != before:
            if before is None:
                raise Refusal(f"The search began without a {key} function.", "Leave it out, or tune again.")
            fix = f"From Python, give it again: tune(resume=..., {key}=...)." if from_python else "Leave this one out."
            raise Refusal(f"The search began with {before}.", fix)


def _amend(journal: Journal, given: Settings, ran_out: bool) -> None:
    """Apply a new budget or time-out to a resumed search. One whose budget ran out chooses a new one by default."""
    request = journal.request
    if "timeout" in given:
        plan = replace(request.plan, timing=replace(request.plan.timing, timeout=given["timeout"]))
        request = replace(request, plan=plan, settings=request.settings | {"timeout": given["timeout"]})
    if "budget" in given or ran_out:
        more = ran_out or given["budget"] > (journal.state.budget or 0)
        journal.state = replace(journal.state, budget=None, explored=journal.state.explored and not more)
        request = replace(request, budget=given.get("budget"))
    journal.request = request


def _is_over(result: Result) -> bool:
    return result.complete and not (result.tuning and result.tuning.search.untried)


def _conclude(folder: Path, interrupted: bool) -> Result:
    result = conclude(folder, interrupted)
    if _is_over(result):
        shutil.rmtree(folder / store.SEARCH, ignore_errors=True)
    return result
