"""Choose the routes that a variant runs on."""

from functools import cache

from edgeproof.errors import Refusal
from edgeproof.formats.base import format_of
from edgeproof.formats.compiled import target_of
from edgeproof.formats.description import Model
from edgeproof.hosts.base import Host
from edgeproof.notes import Note
from edgeproof.planning import routes
from edgeproof.schema.plan import GroupPlan, Route
from edgeproof.worker import missing
from edgeproof.worker.messages import Job

ASKING_SECONDS = 30


class HostInventory:
    """What a host has. Each question is asked once. Without a host, it is this machine's CPU alone."""

    def __init__(self, host: Host | None) -> None:
        self._host = host
        self.accelerators, self.lacking = cache(self._accelerators), cache(self._lacking)

    def _accelerators(self, runtime: str) -> dict[str, str]:
        """Return the host's hardware accelerators, each with "" or with the command that installs its package."""
        job: Job = {"module": routes.runtimes()[runtime].module, "timeout": ASKING_SECONDS, "spec": {"device": "cpu"}}
        found = self._host.agent.accelerators(job=job)["devices"] if self._host else {}
        return {name: str(found[name]) for name in routes.runtimes()[runtime].devices if name in found}

    def installed(self, runtime: str) -> bool:
        return self.lacking(runtime) is None

    def _lacking(self, name: str) -> str | None:
        """Return the command that installs a runtime, or None if the host has it."""
        runtime = routes.runtimes()[name]
        if self._host is None or not self._host.remote:
            return None if runtime.installed else runtime.install
        reply = self._host.agent.installed(module=runtime.module, library=runtime.library)
        return None if reply["found"] else str(reply["install"])


def named_routes(plan: GroupPlan) -> list[Route]:
    return [route for text in plan.routes for route in routes.parse_route(text, plan.threads)]


def all_named_routes(plan: GroupPlan) -> list[Route]:
    return [*named_routes(plan), *(route for _, route in plan.candidates)]


def llama_route(plan: GroupPlan) -> Route:
    """Return ggml:cpu with the library and the interpreter of the plan's first ggml route, unless that is a board's."""
    named = (route for route in all_named_routes(plan) if route.runtime == "ggml" and not plan.host)
    first = next(named, Route("ggml", "cpu"))
    options = {key: value for key, value in first.options.items() if key == "library"}
    return Route("ggml", "cpu", python=first.python, options=options)


def default_routes(plan: GroupPlan, model: Model, inventory: HostInventory, notes: list[Note]) -> list[Route]:
    """Return the tuned routes, and then the hardware accelerators. A software device runs only when it is named."""
    if (target := target_of(model)) and target.route:
        return routes.parse_route(target.route, plan.threads)
    tuned = routes.tuned_routes(model.format)
    # With none installed they all stay, and their rows say how to get them.
    chosen = [name for name, _ in tuned if inventory.installed(name.partition(":")[0])] or [name for name, _ in tuned]
    for name, _ in tuned:
        if name not in chosen:
            advice = missing.advice(inventory.lacking(name.partition(":")[0]) or "")
            message = f"{name} also reads {format_of(model).title}, but is not installed. {advice}"
            notes.append(Note("route-missing", message))
    notes += routes.plug_in_notes()
    found = [route for name in chosen for route in routes.parse_route(name, plan.threads)]
    for name, runtime in routes.runtimes().items():
        readable = model.format in runtime.formats and inventory.installed(name)
        for device, command in inventory.accelerators(name).items() if readable else ():
            if command:
                message = f"This host has a device for {name}:{device}, but not its package. {missing.advice(command)}"
                notes.append(Note("route-missing", message))
            elif not runtime.devices[device].compiled:
                found += routes.parse_route(f"{name}:{device}", plan.threads[:1])
    if not found:
        fix = " ".join(note.message for note in routes.plug_in_notes()) or "Name one with --on."
        raise Refusal(f"No route runs {format_of(model).title} files by default.", fix)
    return found
