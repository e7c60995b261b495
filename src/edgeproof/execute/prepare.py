"""Reads and validates all that a plan names, so that a refusal comes before any work."""

import math
import os
from dataclasses import dataclass

from edgeproof import routes
from edgeproof.analysis.naming import group_name
from edgeproof.errors import Refusal
from edgeproof.inputs.feed import Feed
from edgeproof.models.description import Model
from edgeproof.models.diagnosis import FORMAT_NAMES, compiled_elsewhere
from edgeproof.models.read import read_model, require_signature
from edgeproof.plan import GroupPlan, Plan, Route, Timing
from edgeproof.record import Candidate, GroupRecord, VariantRecord
from edgeproof.result import Note
from edgeproof.worker.protocol import Message

MAX_RUNS = 10**7


@dataclass
class PreparedGroup:
    number: int
    name: str
    models: list[Model]
    feed: Feed
    # By row number, counted over the whole plan.
    candidates: dict[int, Candidate]
    notes: list[Note]
    timeout: float

    def record(self, host: str) -> GroupRecord:
        variants = [
            VariantRecord(m.path, m.format, m.precision, m.bytes, m.hashes, self.feed.describe_inputs(number))
            for number, m in enumerate(self.models)
        ]
        feed = self.feed
        return GroupRecord(self.name, host, variants, feed.describe(), feed.count, feed.generated, self.notes)

    def job(self, key: str, variant: int, route: Route) -> Message:
        """What the agent needs to open this variant on this route."""
        model = self.models[variant]
        inputs = [
            {"name": tensor.name, "tensor": tensor.tensor, "dtype": tensor.dtype, "shape": shape}
            for tensor, shape in zip(model.inputs, self.feed.shapes(variant), strict=True)
        ]
        return {
            "key": key,
            "module": routes.runtimes()[route.runtime].module,
            "python": route.python,
            "timeout": self.timeout,
            "threads": route.threads,
            "bytes": model.bytes,
            "spec": {
                "path": os.path.abspath(model.path),
                "format": model.format,
                "device": route.device,
                "options": route.options,
                "threads": route.threads,
                "signature": model.signature,
                "subgraph": model.subgraph,
                "stateful": model.stateful,
                "inputs": inputs,
                "outputs": [{"name": tensor.name, "tensor": tensor.tensor} for tensor in model.outputs],
            },
        }


def prepare(plan: Plan) -> list[PreparedGroup]:
    _validate(plan.timing)
    if plan.seed < 0:
        raise Refusal(f"--seed cannot be {plan.seed}.", "Give a whole number, 0 or above.")
    groups: list[PreparedGroup] = []
    for number, group in enumerate(plan.groups):
        groups.append(_prepare_group(plan, group, number, sum(len(each.candidates) for each in groups)))
    return groups


def _validate(timing: Timing) -> None:
    for flag, seconds in (("--budget", timing.budget), ("--timeout", timing.timeout)):
        if seconds is not None and not 0 < seconds < math.inf:
            raise Refusal(f"{flag} cannot be {seconds:g}.", "Give a number of seconds above 0.")
    for flag, count, least in (("--runs", timing.runs, 1), ("--warmup", timing.warmup, 0)):
        if count is not None and not least <= count <= MAX_RUNS:
            raise Refusal(f"{flag} cannot be {count}.", f"Give a count from {least} to {MAX_RUNS:,}.")


def _prepare_group(plan: Plan, group: GroupPlan, number: int, first_row: int) -> PreparedGroup:
    if not group.variants:
        raise Refusal("No model was given.", "Name a .tflite, .onnx or .xml file, or try `edgeproof demo`.")
    threads = routes.parse_threads(group.threads)
    named = [route for text in group.routes for route in routes.parse_route(text, threads)]
    models = [read_model(path, group.signature) for path in group.variants]
    require_signature(models, group.signature)
    for model in models:
        if model.compiled_for:
            raise compiled_elsewhere(model.path, model.compiled_for)
    feed = Feed(models, group.inputs, plan.seed)
    feed.sample(0)
    notes = list(feed.notes)
    candidates = [
        Candidate(number, variant, route)
        for variant, model in enumerate(models)
        for route in named or _default_routes(model, threads, notes)
    ]
    name = group.name or group_name(group.variants)
    rows = dict(enumerate(candidates, first_row))
    return PreparedGroup(number, name, models, feed, rows, list(dict.fromkeys(notes)), plan.timing.timeout)


def _default_routes(model: Model, threads: tuple[int, ...], notes: list[Note]) -> list[Route]:
    tuned = routes.tuned_routes(model.format)
    # With none installed they all stay, and their rows say how to get them.
    chosen = [(name, runtime) for name, runtime in tuned if runtime.installed] or tuned
    for name, runtime in tuned:
        if (name, runtime) not in chosen:
            message = f"{name} also reads {FORMAT_NAMES[model.format]}, but is not installed: {runtime.install}"
            notes.append(Note("route-missing", message))
    return [route for name, _ in chosen for route in routes.parse_route(name, threads)]
