"""A row's checks, and the notes that explain them."""

from collections.abc import Iterator
from pathlib import PurePath

from msgspec.structs import replace

from edgeproof.analysis import agreement, closeness
from edgeproof.analysis.ledger import Ledger
from edgeproof.plan import Route
from edgeproof.record import Checked, Opened, Referenced, Tasked
from edgeproof.result import Check, Checks, Machine, Note, Verdict


def judge_row(ledger: Ledger, row: int) -> tuple[Verdict, Checks, list[Note]]:
    candidate, opened = ledger.header.candidates[row], ledger.last(Opened, row=row)
    if opened is None or not ledger.all(Checked, group=candidate.group):
        return "unchecked", Checks(), []
    notes: list[Note] = []
    runtime = _runtime_check(ledger, row, opened, notes)
    precision = _precision_check(ledger, candidate.group, candidate.variant, notes) if candidate.variant else None
    verdict = agreement.worst(check.verdict for check in (runtime, precision) if check)
    return verdict, Checks(runtime, precision), list(dict.fromkeys(notes))


def _runtime_check(ledger: Ledger, row: int, opened: Opened, notes: list[Note]) -> Check:
    candidate = ledger.header.candidates[row]
    group, variant, route = candidate.group, candidate.variant, candidate.route
    seen = ledger.observations(group, "runtime", row)
    reference = ledger.last(Referenced, group=group, variant=variant)
    notes += seen.faults
    if reference is None or reference.route is None:
        return Check("fail" if seen.faults else "unchecked", "nothing", 0, "no reference could run this file")
    stored = ledger.header.groups[group].variants[variant].precision
    # Narrow float weights are widened exactly, so they do not loosen the limit.
    precision = closeness.coarsest(stored.replace("fp16-weights", ""), opened.placement.precision)
    spread, aimed = (ledger.observations(group, kind, variant) for kind in ("rounding", "rounding-aimed"))
    check = agreement.check_runtime(seen, spread, aimed, precision, reference.kernels)
    if check.verdict == "fail" and agreement.is_stale(seen, "fail"):
        notes.append(Note("stale-output", "The outputs do not follow the inputs: they repeat an earlier call's."))
    elif check.verdict == "fail" and not seen.faults and "int8" in opened.placement.kernels:
        notes += _saturation(ledger.header.machine, route)
    same_kernels = (route.runtime, route.device) == (reference.route.runtime, reference.route.device)
    if not reference.trusted and same_kernels and check.verdict == "pass":
        return replace(check, verdict="unchecked", summary="no other kernels could run this file")
    if check.verdict == "unchecked":
        message = "It differs from its reference, and these samples cannot tell rounding from a fault. Give more."
        notes.append(Note("too-few-samples", message))
    return check


def _saturation(machine: Machine, route: Route) -> Iterator[Note]:
    prone = route.runtime in ("ort", "openvino") and route.device == "cpu" and route.options.get("safe_int8") != "1"
    if prone and machine.saturates_int8:
        yield Note(
            "int8-saturation",
            "The likely cause is int8 saturation: on a CPU without VNNI, this runtime's sums overflow 16 bits. "
            f"Try --on {route.runtime}:cpu,safe_int8=1, or quantize the weights to 7 bits.",
        )


def _precision_check(ledger: Ledger, group: int, variant: int, notes: list[Note]) -> Check:
    record = ledger.header.groups[group]
    against = PurePath(record.variants[0].path).name
    seen, tasked = ledger.observations(group, "precision", variant), ledger.last(Tasked, group=group)
    notes += seen.faults
    if not seen.faults and (tasked is None or len(seen.samples) < record.samples):
        return Check("unchecked", against, 0, "no reference could run both files")
    lossy = closeness.coarsest(record.variants[0].precision, record.variants[variant].precision) != "fp32"
    task = tasked.task if tasked else "tensor"
    check = agreement.check_variant(seen, task, lossy, record.generated, against)
    if check.verdict == "unchecked":
        if record.generated:
            need = "Generated data cannot tell what that costs: give real samples with --inputs."
        else:
            wanted = closeness.FEW_SAMPLES if record.samples < closeness.FEW_SAMPLES else closeness.MANY_SAMPLES
            need = f"That takes at least {wanted} samples to judge, not {record.samples}."
        notes.append(Note("too-few-samples", f"Its answers differ from the baseline's. {need}"))
    return check
