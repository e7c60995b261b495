"""How fast a row is, alone and under each load pattern."""

from typing import Literal

from msgspec import Struct

Change = Literal["baseline", "faster", "slower", "equivalent", "inconclusive"]


class Latency(Struct, frozen=True):
    p50: float | None = None
    p90: float | None = None
    p95: float | None = None
    p99: float | None = None
    mean: float | None = None
    min: float | None = None
    max: float | None = None
    sd: float | None = None


class Speedup(Struct, frozen=True):
    value: float | None = None
    low: float | None = None
    high: float | None = None
    verdict: Change | None = None


class Streamed(Struct, frozen=True):
    streams: int
    fps: float
    stream_fps: list[float]
    latency_ms: Latency


class Batched(Struct, frozen=True):
    """`fps` counts samples. `agrees` is whether they get the answers that they get alone."""

    batch: int
    fps: float
    latency_ms: Latency
    agrees: bool | None


class Paced(Struct, frozen=True):
    rate: float
    frames: int
    missed: int
    fps: float
    latency_ms: Latency


class Window(Struct, frozen=True):
    """`seconds` is its end."""

    seconds: float
    fps: float
    p50_ms: float | None
    p95_ms: float | None
    celsius: float | None
    mhz: float | None
    memory_mb: float | None


class Sustained(Struct, frozen=True):
    """`slowdown` is the p50 of the last quarter over that of the start. `throttled` has what the sensors show."""

    seconds: float
    fps: float
    latency_ms: Latency
    slowdown: float | None
    throttled: list[str]
    growth_mb_a_minute: float | None
    windows: list[Window]


class Energy(Struct, frozen=True):
    """Millijoules a call, net of idle."""

    mj: float
    meter: str
    idle_w: float
    busy_w: float
    mj_by_meter: dict[str, float]


class Load(Struct, frozen=True):
    streams: list[Streamed]
    batches: list[Batched]
    paced: list[Paced]
    sustained: Sustained | None
    energy: Energy | None
