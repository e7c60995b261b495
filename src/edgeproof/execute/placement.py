"""Turn what a worker saw into a row's placement, and an engine's counters into an event."""

from collections.abc import Collection, Sequence
from functools import cache, partial

import msgspec

from edgeproof.analysis.profiles import summed
from edgeproof.checks.placement import Step, summarize, with_merged
from edgeproof.execute.group import PreparedGroup
from edgeproof.formats.compiled import target_on
from edgeproof.planning import routes
from edgeproof.schema.performance import EngineLayer, HostWork, Placement
from edgeproof.schema.plan import Route
from edgeproof.schema.record import Counted
from edgeproof.worker.messages import Counters, OutputsEvent

GPU_FIX = "GPUs take float models best."


def placement_of(group: PreparedGroup, variant: int, route: Route, reply: OutputsEvent) -> Placement:
    fields = reply["device"] | reply["placement"]
    if unproven := fields.get("unproven"):
        fields = {"device": fields["device"], "kernels": fields.get("kernels", {}), "reason": unproven}
    if fields.get("kernels_from_options") and not _accounts_for(fields["kernels"], group.models[variant].precision):
        fields["kernels"] = {}
    before, after = (None if used is None else used / 1e6 for used in reply["device_bytes"])
    fields |= {
        "accelerator": routes.device_of(route).accelerator and fields.get("accelerator") is not False,
        "precision": "+".join(fields.get("kernels", ())) or None,
        **({"memory_before_mb": before, "memory_after_mb": after} if after else {}),
    }
    if reply.get("emulated"):
        fields |= {"emulated": True, "software": True}
    placement, nodes = msgspec.convert(fields, Placement), cache(partial(group.nodes, variant))
    if "steps" in fields:
        placement = summarize(placement, msgspec.convert(fields["steps"], list[Step]), lambda: nodes(False))
    if variant in group.compiled and (completed := group.compiled[variant].placement(placement, nodes)):
        return completed
    if "steps" in fields and placement.ops_on_device and fields.get("merged"):
        rest = len(nodes(False)) - sum(placement.left_over.values())
        return with_merged(placement, fields.get("ops_on_device") or max(rest, 1))
    return placement


def _accounts_for(kernels: Collection[str], stored: str) -> bool:
    """Return whether the precisions in a compiler's options cover the whole file.

    They tell what becomes of fp32. Narrower parts of the file may stay as they are, or not.
    """
    return set(stored.split("+")) <= {"fp32", "fp16-weights", *kernels}


def runtime_of(reply: OutputsEvent) -> str:
    return str(reply["device"].get("runtime") or reply["runtime"])


def why_idle(route: Route, placement: Placement) -> str | None:
    """Return the reason for not timing an accelerator that did none of the work, or None."""
    if not placement.accelerator or placement.ops_on_device != 0:
        return None
    text = f"{placement.short_device} took none of the operators, so a time would be the CPU's."
    if target := target_on(route):
        return f"{text} {target.idle_fix}"
    return f"{text} {GPU_FIX}" if route.device == "gpu" else text


DEFAULT_CLOCK_MHZ = 100


def declined_in(call: Counters) -> list[str]:
    return [f"The engine declines operator {index} ({kind}): {why}." for index, kind, why in call["declined"]]


def counted(row: int, route: Route, calls: Sequence[Counters]) -> Counted:
    """Return the event that sums an engine's counters over these inferences."""
    layers = summed(msgspec.convert([layer for call in calls for layer in call["layers"]], list[EngineLayer]))
    clock = float(route.options.get("clock", DEFAULT_CLOCK_MHZ)) if routes.device_of(route).simulated else None
    host = HostWork(*(sum(call["host"][name] for call in calls) for name in HostWork.__struct_fields__))
    return Counted(row, len(calls), calls[0]["macs"], clock, layers, declined_in(calls[0]), host)
