"""Notes on a measurement: what disturbed it, what it lacks, and where it was not what the route's name says."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from edgeproof.analysis.advice import PLAN, milliseconds
from edgeproof.analysis.speed import CALLS_NEEDED, MIN_SETS, RowTimes
from edgeproof.checks.placement import counted, describe
from edgeproof.errors import listing, sample_title
from edgeproof.notes import Note
from edgeproof.schema.performance import Placement
from edgeproof.schema.plan import Route, Timing
from edgeproof.schema.record import Conditions, Sampled, SetEnded
from edgeproof.schema.result import Machine, Row

BUSY_SHARE = 0.25
STOLEN_SHARE = 0.05
# The system counts CPU time in hundredths of a second, so shorter spans say nothing.
SHORTEST_SPAN = 0.1
USB3_MBPS = 5000
TF32_FIXES = {
    "cuda": "For true fp32, add use_tf32=0 to the route.",
    "tensorrt": "For true fp32, set NVIDIA_TF32_OVERRIDE=0 on the host.",
}
PRECISION_OPTIONS = {"f32": "fp32", "f16": "fp16", "bf16": "bf16"}


def on_conditions(spans: Sequence[Conditions], machine: Machine) -> Iterator[Note]:
    seconds = sum(span.seconds for span in spans)
    if seconds >= SHORTEST_SPAN:
        others = sum(span.others_seconds for span in spans) / seconds
        stolen = sum(span.stolen_seconds for span in spans) / seconds / machine.cores
        if others > BUSY_SHARE * machine.cores:
            message = (
                f"The machine was busy: other programs kept {others:.1f} of its {machine.cores} cores at work. "
                "Times may be too high; close those programs and run again."
            )
            yield Note("machine-busy", message)
        elif stolen > STOLEN_SHARE:
            yield Note("machine-busy", f"The machine was busy: its hypervisor took {stolen:.0%} of the CPU time.")
    causes = dict.fromkeys(cause for span in spans for cause in span.throttled)
    if causes:
        yield Note("throttled", f"The machine was throttled: {listing(causes)}. Times may be too high.")


def on_timing(rows: Sequence[Row], sets: Sequence[SetEnded], timing: Timing, tuned: bool = False) -> Iterator[Note]:
    timed = [row for row in rows if row.status == "ok" and not row.placement.simulated and timing.runs != 0]
    if timing.survey:
        message = (
            "A survey: one set in a reused worker, so there is no interval or memory peak, and the load and the "
            "first inference find the runtime warm. --thorough uses the full method."
        )
        yield from ([Note("survey", message)] if timed else [])
        return
    if len(timed) > 1 and len(sets) < MIN_SETS:
        fix = "Raise --budget." if timing.runs is None or timing.runs >= 10 * MIN_SETS else "Use --runs 60 or more."
        fix = f"Use --rounds {MIN_SETS} or more." if timing.rounds else fix
        yield Note("no-interval", f"An interval needs {MIN_SETS} sets of fresh processes, not {len(sets)}. {fix}")
    if any(row.latency_ms.p95 is None and not row.generation for row in timed):
        needed = CALLS_NEEDED[95]
        fix = f"`edgeproof run {PLAN} --runs {needed}`" if tuned else f"--runs {needed}"
        yield Note("few-calls", f"p95 is left out where there are fewer than {needed} inferences; {fix} gives it.")
    if not all(each.together for each in sets):
        cause = "Only one process can hold the device" if sets[0].contended else "They did not fit in memory together"
        yield Note("one-at-a-time", f"{cause}, so the candidates ran one at a time, which is noisier.")


def on_samples(times: RowTimes, sampled: Sampled | None) -> Iterator[Note]:
    if not times.depends_on_input:
        return
    medians, names = times.medians, sampled.names if sampled else {}
    quickest, slowest = (
        f"{milliseconds(medians[k] / 1e6)} for {sample_title(names[k]) if k in names else f'sample {k + 1}'}"
        for k in (min(medians, key=medians.__getitem__), max(medians, key=medians.__getitem__))
    )
    mean = milliseconds(fmean(medians.values()) / 1e6)
    message = (
        f"Its time depends on the input: from {quickest} to {slowest}, and {mean} "
        f"on average over the {len(medians)} timed samples. p50 is over all inferences, and speed-ups compare "
        "the time for all of those samples. Give data like that of production."
    )
    yield Note("time-depends-on-input", message)


def on_placement(route: Route, placement: Placement, stored: str, machine: Machine) -> Iterator[Note]:
    if placement.left_over:
        yield Note("partial-offload", describe(placement))
    if placement.untimed:
        parts = "subgraph alone" if placement.partitions == 1 else f"{placement.partitions} subgraphs, back to back"
        message = (
            f"The time is that of the DPU's {parts}. Not timed, since the compiler left them to the CPU: "
            f"{counted(placement.untimed)}. The whole model takes longer."
        )
        yield Note("cpu-part-untimed", message)
    if route.runtime == "web" and route.options.get("browser") == "link":
        message = f"It ran in the browser that opened the link ({placement.browser}), which may be on another machine."
        yield Note("linked-browser", message)
    if placement.imitation == "emulated":
        message = "qemu emulated its processor. Its answers count, but its time and memory are no device's."
        yield Note("emulated", message)
    elif placement.imitation == "software":
        message = f"{placement.short_device} is software on the CPU. Its answers count, but its time is no device's."
        yield Note("software-device", message)
    if placement.accelerator and placement.evidence != "observed":
        message = (
            f"Nothing proves that the device did the work, so this row is never the best. {placement.reason or ''}"
        )
        yield Note("placement-unknown", message.strip())
    # A count alone would mislead, since one kernel may stand for a whole partition.
    several = len(placement.kernels) > 1
    ran = listing(
        f"in {name}" + (f" ({count} of them)" if several else "") for name, count in placement.kernels.items()
    )
    asked = PRECISION_OPTIONS.get(route.options.get("precision", ""))
    expected = {"fp32" if part == "fp16-weights" else part for part in stored.split("+")}
    if any(part.startswith("int") and "-" in part for part in expected):
        expected |= {"int8", "fp32", "packed-weights"}
    # The option governs the floats, of which an int8 file may have none.
    all_int8 = "int8" in stored.split("+") and set(placement.kernels) == {"int8"}
    if asked and placement.kernels and asked not in placement.kernels and not all_int8:
        yield Note("precision-differs", f"It was asked for {asked}, but its kernels ran {ran}.")
    elif not asked and set(placement.kernels) - expected and expected & {"fp32", "fp16", "int8"}:
        fix = TF32_FIXES.get(route.device, "") if "tf32" in placement.kernels else ""
        yield Note("precision-differs", f"The file is {stored}, but its kernels ran {ran}. {fix}".strip())
    if placement.threads and placement.threads != route.threads:
        yield Note("threads-differ", f"The runtime used {placement.threads} threads, not {route.threads}.")
    elif route.threads > machine.cores:
        yield Note("threads-differ", f"Its {route.threads} threads had to share {machine.cores} cores.")
    yield from _on_device(route, placement)
    if not placement.accelerator:
        yield from _on_cores(route.threads * route.streams, machine)


def _on_device(route: Route, placement: Placement) -> Iterator[Note]:
    if seconds := placement.build_seconds:
        took = f"{seconds / 60:.1f} minutes" if seconds >= 120 else f"{seconds:.3g} s"
        message = f"Building its engine took {took}, once. The load time is that of the engine from the cache."
        yield Note("engine-built", message)
    on_usb = route.device == "edgetpu" and "(USB" in (placement.device or "")
    if on_usb and route.options.get("Performance", "Max") == "Max" and placement.performance != "Max":
        ran = "It ran" if placement.performance else "It may have run"
        message = (
            f"{ran} at Performance=High, half the clock of Max: libedgetpu's standard build allows no more on USB. "
            "The package libedgetpu1-max does, and makes the device hot."
        )
        yield Note("clock-lowered", message)
    if placement.link_mbps and placement.link_mbps < USB3_MBPS:
        message = f"Its USB link runs at {placement.link_mbps:g} Mbit/s, which slows it. Use a USB 3 port and cable."
        yield Note("slow-link", message)


def _on_cores(threads: int, machine: Machine) -> Iterator[Note]:
    fast, used = machine.core_kinds.get("performance", 0), min(threads, machine.cores)
    if machine.core_kinds and not fast:
        yield Note("slow-cores", "It ran on the CPU's slower cores, since edgeproof was confined to them.")
    elif len(machine.core_kinds) > 1 and used > fast:
        yield Note(
            "slow-cores", f"The CPU has {fast} performance cores, so some of its {used} threads ran on slower ones."
        )
