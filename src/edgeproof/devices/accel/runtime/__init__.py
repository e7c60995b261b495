"""Our own delegate for LiteRT, with a choice of back ends."""

from __future__ import annotations

from typing import Any

from ....worker.messages import Spec
from ....worker.runtimes.base import SWITCH, Device, Fields, Session, Span
from ....worker.runtimes.litert import interpreter

ROUNDINGS = ("reference", "double", "single", "float", "truncate16")
SHARED = {
    "rounding": ROUNDINGS,
    "check": SWITCH,
    "rest": ("reference", "builtin", "xnnpack"),
    "edgeproof_kinds": ("all", "weighted"),
}
INSTRUCTIONS = ("avx2", "vnni", "neon", "dotprod")
MACS = ("64", "128", "256")
SIMULATION: dict[str, tuple[str, ...] | Span] = {
    "macs": MACS,
    "rtl": (),
    "clock": Span(1, 10_000, whole=False),
    "latency": Span(1, 10_000),
    "port": ("8", "16", "32", "64", "128"),
    "duplex": SWITCH,
    "stalls": Span(0, 0.9, whole=False),
    "seed": Span(0, 10**9),
    # Faults, for trying a design.
    **dict.fromkeys(("reset_at", "read_error_at", "write_error_at"), Span(0, 10**15)),
}

FORMATS = ("tflite",)
INT8 = Device(accelerator=True, prefers_int8=True)
DEVICES = {
    "exact": INT8._replace(
        options={**SHARED, "kernels": ("fast", "scalar"), "edgeproof_instructions": INSTRUCTIONS}, pinned=True
    ),
    "python": INT8._replace(options={**SHARED, "function": ()}, required=("function",), pinned=True),
    "custom": INT8._replace(options={**SHARED, "library": ()}, required=("library",), passes_options=True),
    "rtl": INT8._replace(options={**SHARED, **SIMULATION}, on_request=True, simulated=True),
    "fpga": INT8._replace(options={**SHARED, "uio": (), "buffer": (), "root": ()}, on_request=True, exclusive=True),
}
LIBRARY = interpreter.PACKAGES[0]
INSTALL = interpreter.INSTALL


def probe(device: str) -> str:
    from . import binding

    binding.library()
    return interpreter.library()[1]


def open(spec: Spec) -> Session:
    from . import session

    return session.OtherSignature(spec) if spec["subgraph"] else session.MainGraph(spec)


def replay(spec: Spec, layer: Fields, value: Any, expected: Any) -> Fields:
    """Run one layer on the route's back end, without a model."""
    from . import session

    return session.replay(spec, layer, value, expected)
