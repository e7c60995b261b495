"""The one hook for devices with compilers: a device declares a `TARGET` in its `target.py`.

Every command imports that module, so it imports the rest of the device only when that is needed.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from edgeproof.errors import Refusal
from edgeproof.formats.base import Reference, Shapes
from edgeproof.formats.description import Model
from edgeproof.formats.graph import Node
from edgeproof.plugins import declared_in
from edgeproof.progress import Progress
from edgeproof.schema import plan
from edgeproof.schema.performance import Placement
from edgeproof.schema.values import Recipe
from edgeproof.worker.messages import FailedEvent, Opaque

# Returns a variant's operators or, given True, those of its plain model.
Nodes = Callable[[bool], Sequence[Node]]


@dataclass(frozen=True)
class Compiled:
    """A compiled file, ready to be run."""

    # The model with what the compiler hid filled in, and with the outputs that the route can give.
    model: Model
    # The model that it was compiled from, which replaces it on other routes, including the reference's.
    plain: Model | None = None

    def spec(self) -> Opaque | None:
        """Return what its runtime gets as `spec["compiled"]`."""
        return None

    def why_unchecked(self) -> str | None:
        """Return why the route cannot give the model's own outputs, or None if it can."""
        return None

    def placement(self, seen: Placement, nodes: Nodes) -> Placement | None:
        """Complete the placement that the runtime observed, or return None to keep it as it is."""
        return None

    def why_unsupported(self, failed: FailedEvent) -> str | None:
        """Explain a failure that means that the file was compiled for another device."""
        return None


class Target:
    """A device that runs compiled files: how to recognize, prepare and describe them, and to predict placement."""

    # The name used in `Model.compiled_for` and `Device.compiled`.
    name: str
    # The advice on what to give instead of a compiled file.
    fix = ""
    # Its name in `inspect --for`, if it can predict.
    key: str | None = None
    # The route that its files run on by default, in place of their format's.
    route: str | None = None
    # How `--to` makes the file that its compiler takes, if it can.
    made_from: Recipe | None = None
    # What to do when that route takes none of a file's operators, and a file that it would run.
    idle_fix = example_file = ""
    # The custom operator that marks a TFLite file as its own.
    operator: str | None = None
    # The runtimes that it brings, each with its module, relative to `edgeproof.worker`.
    runtimes: Mapping[str, str] = {}
    # The folders that a board needs for those, relative to `edgeproof`. They must run on the worker's oldest Python.
    shipped: tuple[str, ...] = ()
    # The sections that it adds to `doctor --report`, each with the module whose `facts` gives it.
    report_sections: Mapping[str, str] = {}

    def owns(self, model: Model) -> bool:
        return model.compiled_for == self.name

    def serves(self, route: plan.Route) -> bool:
        return f"{route.runtime}:{route.device}" == self.route

    def require_runnable(self, source: str, model: Model, has_route: bool) -> None:
        """Refuse one of its files that cannot be run. `has_route` is whether a named route takes such files."""
        if not (has_route or self.route):
            fix = f"{self.fix} Or, on the device, use --on litert:delegate,library=PATH."
            raise Refusal(f"{source} is compiled for an {self.name}, which only its own delegate runs.", fix)

    def prepare(self, source: str, model: Model, others: Sequence[Model], progress: Progress) -> Compiled:
        """Make one of its files ready to run. `others` are the group's variants."""
        return Compiled(model)

    def compiled_name(self, source: str) -> str | None:
        """Return the file that its compiler would leave beside this plain one."""
        return None

    def plain_name(self, source: str) -> str | None:
        """Return the file that this one was compiled from, going by its name."""
        return None

    def was_made_from(self, compiled: Model, plain: Model) -> bool:
        return False

    def faster_reference(self, model: Model, inferences: int, on_trial: Sequence[plan.Route]) -> Reference | None:
        """Return faster kernels that are bit-exact with the trusted ones, if that pays off for this many inferences."""
        return None

    def describe(self, source: str, model: Model, progress: Progress) -> Model:
        """Add what the compiler made of one of its files, for `inspect`."""
        return model

    def outlook(self, model: Model) -> list[str]:
        """Return sentences on what it would take of a file that was made for it."""
        return []

    def lacks_compiler(self, file: str) -> str | None:
        """Return the advice on compiling this file elsewhere, or None if its compiler is installed."""
        raise NotImplementedError

    def compile(self, plain: Path, compiled: Path) -> None:
        """Write the compiled file, under its `compiled_name`, or raise ValueError with the compiler's words."""
        raise NotImplementedError

    def facts(self, model: Model) -> list[tuple[str, str]]:
        """Return what `describe` found, as lines for people."""
        return []

    def predict(self, model: Model, shapes: Shapes) -> Model:
        """Add what the device would take of a model, for `inspect --for`."""
        raise NotImplementedError


@cache
def targets() -> dict[str, Target]:
    return {each.name: each for each in declared_in("edgeproof.devices", "TARGET", "target")}


def target_of(model: Model) -> Target | None:
    return next((each for each in targets().values() if each.owns(model)), None)


def target_of_operator(kind: str) -> str | None:
    return next((each.name for each in targets().values() if each.operator == kind), None)


def target_on(route: plan.Route) -> Target | None:
    """Return the target whose own route this is."""
    return next((each for each in targets().values() if each.serves(route)), None)


def already_compiled(source: str, target: str) -> Refusal:
    return Refusal(f"{source} is already compiled for an {target}.", targets()[target].fix)
