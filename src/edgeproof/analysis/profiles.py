"""Where a row's time went: its profile by operator, or an engine's counters."""

import re
from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import astuple, replace

from edgeproof.notes import Note
from edgeproof.schema.performance import Engine, EngineLayer, HostWork, Profile, ProfiledOperator
from edgeproof.schema.record import Counted, Profiled
from edgeproof.schema.result import Row

# A row's profile by operator and by family, so that runtimes with their own words can stand side by side.

# The first that matches the type, in lower case and without spaces or underscores. Depthwise convolutions count as
# convolutions, because ONNX has one type for both.
FAMILIES = {
    "Conversion": r"^(de|dynamic)?quantize(linear|anddequantize)?$|^fakequantize$|^convert|^cast",
    "Convolution": r"conv|winograd",
    "Matrix product": r"gemm|matmul|fullyconnected|matrixmultiply|einsum",
    "Recurrent": r"lstm|gru|rnn|svdf",
    "Attention": r"attention",
    "Pooling, reduction": r"pool|^reduce|^mean|^sum$|^argm",
    "Softmax": r"softmax",
    "Normalization": r"norm|^mvn|^lrn",
    "Resize": r"resize|upsample|interpolate",
    "Waiting, transfer": r"memcpy",
    "Layout, copy": r"reorder|transpose|reshape|squeeze|flatten|concat|split|slice|pad|copy|gather|pack|tile|expand"
    r"|tospace|todepth|shuffle|shape|identity",
    "Elementwise": r"^(qlinear)?(add|sub|mul|div|pow|sqrt|rsqrt|exp|erf|abs|neg|floor|square|max|min|where|select)"
    r"|relu|gelu|elu$|clamp|clip|sigmoid|logistic|tanh|swish|eltwise|elementwise|^subgraph$",
}


def family(kind: str) -> str:
    plain = re.sub(r"[ _]", "", kind.lower())
    return next((name for name, pattern in FAMILIES.items() if re.search(pattern, plain)), kind)


def profile(event: Profiled) -> Profile:
    operators = [
        ProfiledOperator(k.type, family(k.type), k.name, k.index, k.device, k.kernel, k.us / 1000, k.queued)
        for k in event.kernels
    ]

    def sums(key: str) -> dict[str, float]:
        found: dict[str, float] = defaultdict(float)
        for operator in operators:
            found[getattr(operator, key)] += operator.ms
        return dict(sorted(found.items(), key=lambda item: -item[1]))

    queued = any(operator.queued for operator in operators)
    return Profile(sum(operator.ms for operator in operators), queued, sums("type"), sums("family"), operators)


# From an engine's counters to a row's metrics for one inference.

SUMMED = ("macs", "cycles", "computing", "load_wait", "store_wait", "bytes_read", "bytes_written")


def summed(layers: Sequence[EngineLayer], samples: int = 1) -> list[EngineLayer]:
    """Return one entry for each layer, with its counters summed and divided by `samples`."""
    runs = defaultdict(list)
    for layer in layers:
        runs[layer.layer].append(layer)
    return [
        replace(same[0], **{name: round(sum(getattr(each, name) for each in same) / samples) for name in SUMMED})
        for _, same in sorted(runs.items())
    ]


def with_counters(row: Row, events: Sequence[Counted]) -> Row:
    samples = sum(event.samples for event in events)
    layers = summed([layer for event in events for layer in event.layers], samples)
    cycles = sum(layer.cycles for layer in layers)
    if not cycles:
        return row
    first = events[0]
    layers = [replace(layer, utilization=layer.macs / (first.macs * max(layer.cycles, 1))) for layer in layers]
    by_event = [astuple(event.host) for event in events if event.host]
    host = HostWork(*(round(sum(each) / samples) for each in zip(*by_event, strict=True))) if by_event else None
    notes = [Note("layer-declined", text) for text in first.declined]
    if first.clock_mhz:
        message = (
            "Its cycles are simulated, with a model of the memory. Its time assumes that the design reaches "
            f"{first.clock_mhz:g} MHz, and leaves out the host and the operators on the CPU."
        )
        notes.append(Note("simulated", message))
    return replace(
        row,
        cycles=cycles,
        utilization=sum(layer.macs for layer in layers) / (first.macs * cycles),
        offloaded_macs=row.placement.mac_share,
        bytes_read=sum(layer.bytes_read for layer in layers),
        bytes_written=sum(layer.bytes_written for layer in layers),
        simulated_ms=cycles / first.clock_mhz / 1000 if first.clock_mhz else None,
        engine=Engine(first.macs, first.clock_mhz, layers, host),
        notes=[*row.notes, *notes],
    )
