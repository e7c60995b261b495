"""Accelerators: whether a row proved its offload, and how it compares with the CPU."""

from collections.abc import Callable, Mapping

from edgeproof.analysis.ledger import Ledger
from edgeproof.errors import listing
from edgeproof.result.checks import Check
from edgeproof.result.placement import Placement, VersusCpu
from edgeproof.result.run import Row
from edgeproof.result.speed import Speedup


def counted(types: Mapping[str, int], limit: int = 8) -> str:
    return listing((f"{kind} x{count}" if count > 1 else kind for kind, count in types.items()), limit)


def share(value: float) -> str:
    """Never rounded to all or nothing."""
    return ">99.9%" if 0.9995 <= value < 1 else "<0.1%" if 0 < value < 0.0005 else f"{value:.1%}".replace(".0%", "%")


def describe(placement: Placement, took: str = "took", most_types: int = 8) -> str:
    work = "" if placement.mac_share is None else f" and {share(placement.mac_share)} of the MACs"
    parts = f"{placement.partitions} partition{'s' * (placement.partitions != 1)}"
    text = f"{placement.short_device} {took} {placement.ops_on_device} of {placement.ops} operators{work}"
    text += f", in {parts}." if placement.ops_on_device else "."
    if left := counted(placement.left_over, most_types):
        text += f" Left to the {'CPU' if placement.accelerator else 'builtin kernels'}: {left}."
    if placement.split_by:
        text += f" The graph splits at {listing(map(str, placement.split_by), 3)}."
    return text


def check_offload(ledger: Ledger, row: int, placement: Placement) -> Check | None:
    """A CPU route beside an accelerator is its baseline, and is not held to this."""
    group = ledger.header.candidates[row].group
    beside = any(ledger.header.candidates[other].accelerator for other in ledger.rows_of(group))
    if not ledger.header.plan.groups[group].checking.require_offload or (beside and not placement.accelerator):
        return None
    if placement.evidence != "observed":
        return Check("fail", "--require-offload", 0, "its placement is unknown")
    if placement.left_over:
        return Check("fail", "--require-offload", 0, f"fell back for {counted(placement.left_over)}")
    return Check("pass", "--require-offload", 0, f"every operator ran on {placement.short_device}")


def versus_cpu(
    ledger: Ledger, number: int, rows: Mapping[int, Row], compare: Callable[[int, int], Speedup]
) -> VersusCpu | None:
    """Against the fastest CPU row that did not fail: of the same file or its plain twin, if there is one."""
    row = rows[number]
    timed = [k for k, other in rows.items() if other.speedup.value and not other.placement.accelerator]
    if not row.placement.accelerator or not row.speedup.value or not timed:
        return None
    variants = ledger.header.groups[row.group].variants
    plain = variants[row.variant or 0].plain_sha256

    def merit(k: int) -> tuple[bool, bool, float]:
        same = rows[k].variant == row.variant or plain in variants[rows[k].variant or 0].hashes.values()
        return rows[k].verdict != "fail", same, rows[k].speedup.value or 0

    cpu = max(timed, key=merit)
    ours, theirs = ledger.answers(row.group, number), ledger.answers(row.group, cpu)
    both = [(ours[sample], theirs[sample]) for sample in ours.keys() & theirs.keys()]
    if not both:
        return VersusCpu(cpu, compare(cpu, number))
    top1, top5 = sum(a[:1] == b[:1] for a, b in both), sum(set(a) == set(b) for a, b in both)
    return VersusCpu(cpu, compare(cpu, number), len(both), top1, top5)
