"""Which routes a variant runs on."""

from collections.abc import Callable
from functools import cache

from edgeproof import routes
from edgeproof.hosts.local import LocalHost
from edgeproof.models.description import Model
from edgeproof.models.diagnosis import FORMAT_NAMES
from edgeproof.plan import GroupPlan, Route
from edgeproof.result import Note

EDGE_TPU = "litert:edgetpu"
SURVEY_SECONDS = 30

# For a runtime's name, the host's real accelerators, each with "" or with what is missing to use it.
Survey = Callable[[str], dict[str, str]]


def survey_of(host: LocalHost) -> Survey:
    @cache
    def survey(runtime: str) -> dict[str, str]:
        job = {"module": routes.runtimes()[runtime].module, "timeout": SURVEY_SECONDS, "spec": {"device": "cpu"}}
        (reply,) = host.request("accelerators", job=job)
        return dict(reply["devices"])

    return survey


def named_routes(plan: GroupPlan) -> list[Route]:
    return [route for text in plan.routes for route in routes.parse_route(text, plan.threads)]


def is_edge_tpu(route: Route) -> bool:
    return f"{route.runtime}:{route.device}" == EDGE_TPU


def default_routes(plan: GroupPlan, model: Model, survey: Survey, notes: list[Note]) -> list[Route]:
    """The tuned routes, and then the real accelerators. A software device runs only when it is named."""
    if model.compiled_for and model.format == "tflite":
        return routes.parse_route(EDGE_TPU, plan.threads)
    tuned = routes.tuned_routes(model.format)
    # With none installed they all stay, and their rows say how to get them.
    chosen = [name for name, runtime in tuned if runtime.installed] or [name for name, _ in tuned]
    for name, runtime in tuned:
        if name not in chosen:
            message = f"{name} also reads {FORMAT_NAMES[model.format]}, but is not installed: {runtime.install}"
            notes.append(Note("route-missing", message))
    found = [route for name in chosen for route in routes.parse_route(name, plan.threads)]
    for name, runtime in routes.runtimes().items():
        readable = model.format in runtime.formats and runtime.installed
        for device, missing in survey(name).items() if readable else ():
            if missing:
                notes.append(Note("route-missing", f"This host has a device for {name}:{device}. To use it: {missing}"))
            elif not runtime.devices[device].compiled:
                found += routes.parse_route(f"{name}:{device}", plan.threads[:1])
    return found
