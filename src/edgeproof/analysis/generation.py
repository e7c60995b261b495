"""A language model's speed, its greedy continuation, and what its build lacks."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import median

from msgspec.structs import replace

from edgeproof.analysis import speed
from edgeproof.checks.event_index import EventIndex
from edgeproof.notes import Note
from edgeproof.schema.performance import Depth, Generation, Placement
from edgeproof.schema.record import Block, Continued, Deepened, Prompted
from edgeproof.schema.result import Continuation, Error, Machine, Row
from edgeproof.worker.generation import PREFILL

# The CPU features without which llama.cpp is several times slower: Linux's name, and its own.
VITAL = {"avx2": "AVX2", "asimddp": "DOTPROD"}


def with_generation(row: Row, number: int, prompted: Prompted, event_index: EventIndex) -> Row:
    deepened = event_index.last(Deepened, row=number)
    machine = event_index.header.machine_of(row.group)
    return replace(
        row,
        generation=_generation(event_index.all(Block, row=number), prompted, deepened),
        continuation=continuation(event_index, row.group, number),
        error=Error(row.language.kl, "KL, nats") if row.language else None,
        notes=[*row.notes, *_on_build(row.placement, machine)],
    )


def continuation(event_index: EventIndex, group: int, row: int | None) -> Continuation | None:
    found = event_index.last(Continued, group=group, row=row)
    return Continuation(found.prompt, found.text, found.first_difference, found.shared_characters) if found else None


def _generation(blocks: Sequence[Block], prompted: Prompted, deepened: Deepened | None) -> Generation:
    steps, prefills = defaultdict[int, list[int]](list), defaultdict[int, list[int]](list)
    for block in blocks:
        steps[block.set] += block.times_ns
        prefills[block.set] += block.phases_ns.get(PREFILL, ())
    ttft, ttft_interval = _seconds(prefills)
    step, step_interval = _seconds(steps)
    depths = deepened.times_ns.items() if deepened else ()
    return Generation(
        prompt_tokens=prompted.prompt_tokens,
        new_tokens=prompted.new_tokens,
        ttft_ms=ttft and 1000 * ttft,
        prefill_tps=ttft and prompted.prompt_tokens / ttft,
        decode_tps=step and 1 / step,
        ttft_ms_interval=ttft_interval and (1000 * ttft_interval[0], 1000 * ttft_interval[1]),
        prefill_tps_interval=ttft_interval and _rates(prompted.prompt_tokens, ttft_interval),
        decode_tps_interval=step_interval and _rates(1, step_interval),
        by_depth=[Depth(depth, 1e9 / max(median(times), 1)) for depth, times in sorted(depths) if times],
    )


def _seconds(sets: Mapping[int, Sequence[int]]) -> tuple[float | None, tuple[float, float] | None]:
    """Return the median of all times, and its interval by how the sets' own medians scatter."""
    logarithms = [math.log(max(median(times), 1)) for times in sets.values() if times]
    if not logarithms:
        return None, None
    centre = max(median(ns for times in sets.values() for ns in times), 1) / 1e9
    if len(logarithms) < speed.MIN_SETS:
        return centre, None
    reach = math.exp(speed.half_width(logarithms))
    return centre, (centre / reach, centre * reach)


def _rates(tokens: int, seconds: tuple[float, float]) -> tuple[float, float]:
    return tokens / seconds[1], tokens / seconds[0]


def _on_build(placement: Placement, machine: Machine) -> Iterator[Note]:
    built = placement.build_features
    lacking = [own for name, own in VITAL.items() if name in machine.cpu_features and own not in (built or ())]
    if built is not None and lacking and (placement.left_over or not placement.accelerator):
        message = (
            f"This llama.cpp was built without {lacking[0]}, which the CPU has. It may be several times slower than a "
            "native build, so its speed ranks nothing. Build it with -DGGML_NATIVE=ON."
        )
        yield Note("slow-build", message)
