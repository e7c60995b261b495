"""The function behind `edgeproof tune`."""

import os
import time
from functools import partial
from pathlib import Path
from typing import Unpack

from msgspec.structs import replace

from edgeproof import routes, store
from edgeproof.analysis.naming import group_name
from edgeproof.api.concluding import conclude
from edgeproof.api.settings import PathLike, TuneSettings
from edgeproof.errors import Refusal, listing, suggest
from edgeproof.execute import choosing
from edgeproof.execute.browsers import print_link
from edgeproof.execute.making import JUDGING, calibration_feed
from edgeproof.execute.prepare import find_tokenizer
from edgeproof.execute.run import execute
from edgeproof.functions import load_function
from edgeproof.hosts.opening import open_host, refusing_if_lost
from edgeproof.inputs.feed import Feed
from edgeproof.models.description import Model
from edgeproof.models.read import read_model, require_signature
from edgeproof.plan import GroupPlan, Loads, Making, Plan, Route
from edgeproof.planning.hosts import one_place
from edgeproof.planning.settings import READERS, group_plan, read_arguments
from edgeproof.progress import Progress, no_progress
from edgeproof.record import Noted
from edgeproof.result.run import Note, Result
from edgeproof.sources.download import fetch_model
from edgeproof.tuning import script
from edgeproof.tuning.handover import hand_over
from edgeproof.tuning.session import Session
from edgeproof.tuning.trials import Candidate, File, Trials
from edgeproof.variants.maker import Maker, why_not_convertible
from edgeproof.variants.recipe import read_recipe
from edgeproof.worker import scratch

GOALS = ("latency", "throughput", "size")
ONLY_FOR_RUN = ("runs", "warmup", "profile", "locate", "portion", "save_inputs", *Loads.__struct_fields__)
# Three shares of the samples are needed, so a video gives more than it does to `run`.
FRAMES = 60


def tune(
    model: PathLike,
    *,
    goal: str = "latency",
    budget: float = 120,
    out: PathLike | None = None,
    progress: Progress | None = None,
    **settings: Unpack[TuneSettings],
) -> Result:
    """Find the best file and route for a goal that still pass, confirm them afresh, and write them into `out`.

    `settings` are the arguments of `run` for routes, inputs, precisions and checks. In the result, the first row is
    the default and `best` is the winner. Ctrl-C raises `Interrupted` with the best so far, if there is one.
    """
    for key in settings.keys() - (READERS.keys() - set(ONLY_FOR_RUN)):
        raise TypeError(f"tune() got an unexpected keyword argument {key!r}")
    if goal not in GOALS:
        raise Refusal(f"There is no goal {goal!r}.", suggest(goal, GOALS))
    given, functions = read_arguments({**settings, "budget": budget})
    plan, progress = group_plan([os.fspath(model)], given), progress or no_progress
    plan = replace(plan, host=one_place(given, "tune"))
    place = Path(out) if out else None
    store.require_unused(place)
    fetched = fetch_model(plan.variants[0], progress)
    started, original = time.monotonic(), _read(fetched.path, plan)
    preprocess, tokenizer = (
        load_function(plan.inputs.preprocess, functions),
        partial(find_tokenizer, plan, fetched, progress),
    )
    feed_of = partial(Feed, [original], seed=plan.seed, preprocess=preprocess, tokenizer=tokenizer)
    if (feed := feed_of(plan.inputs)).has_video and plan.inputs.frames is None:
        plan = replace(plan, inputs=replace(plan.inputs, frames=FRAMES))
        feed = feed_of(plan.inputs)
    if feed.generated and any(read_recipe(text).calibrated for text in plan.making.precision):
        calibration_feed(plan, feed, feed_of, None if plan.making.calibration else JUDGING)
    default, chosen, cores = _routes(plan, original, progress)
    if goal != "throughput" and (streamed := [route for route in chosen if route.streams > 1]):
        raise Refusal(
            f"{streamed[0]} has streams, which make no call quicker.", "Add --goal throughput, or leave them out."
        )

    def report(doing: str, share: float) -> None:
        progress(doing, min((time.monotonic() - started) / given["budget"], 1))

    def run(trial: Plan, folder: Path, watching: Progress) -> tuple[Path, bool]:
        return execute(trial, folder, functions, watching, print_link)

    with scratch.folder() as trials, Maker(original, feed, True, report) as maker:
        first = Candidate(File(plan.variants[0], original.bytes), default)
        bare = replace(plan, making=Making(), routes=(), name=group_name(plan.variants))
        session = Session(plan, Trials(bare, first, Path(trials), run, report), maker, feed, goal, given["budget"])
        started = session.begin(started)
        try:
            session.explore(chosen, given.get("threads"), feed_of, cores)
            (trial, events), interrupted = session.confirm(), False
        except (KeyboardInterrupt, Refusal) as ending:  # Such as for a board that is gone.
            if (kept := session.best_so_far()) is None:
                raise
            (trial, events), interrupted = kept, isinstance(ending, KeyboardInterrupt)
            events += [] if interrupted else [Noted(0, None, Note("search-failed", str(ending)))]
        folder = store.claim(store.read_record(trial).header, place, f"{bare.name}-tuned").absolute()
        hand_over(trial, events, folder, original, feed, given)
    return conclude(folder, interrupted)


def _read(path: Path, plan: GroupPlan) -> Model:
    model = read_model(path, plan.signature)
    require_signature([model], plan.signature)
    if model.compiled_for or model.format == "xmodel":
        raise Refusal(
            f"{plan.variants[0]} is compiled, which leaves nothing to tune.", "Measure it with `edgeproof run`."
        )
    if set(plan.making.precision) - {"repaired"} and (refusal := why_not_convertible(model)):
        raise refusal
    return model


def _routes(plan: GroupPlan, model: Model, progress: Progress) -> tuple[Route, list[Route], int]:
    """The model's own runtime, the routes to try, and the host's cores."""
    first = replace(plan, threads=plan.threads[:1])
    named = choosing.named_routes(first)
    with open_host(plan.host, named, progress) as host, refusing_if_lost(host):
        chosen = named or choosing.default_routes(first, model, choosing.Survey(host), [])
        cores = int(host.ask("describe")["cores"])
    for route in named:
        if route.device not in script.DEVICES.get(route.runtime, ()):
            known = [f"{runtime}:{device}" for runtime, devices in script.DEVICES.items() for device in devices]
            raise Refusal(
                f"`tune` does not search {route.runtime}:{route.device}.", f"Choose from: {listing(known, 12)}."
            )
    (default,) = routes.parse_route(routes.tuned_routes(model.format)[0][0], first.threads)
    default = replace(default, python=next((each.python for each in named if each.runtime == default.runtime), None))
    return default, [route for route in chosen if route.device in script.DEVICES.get(route.runtime, ())], cores
