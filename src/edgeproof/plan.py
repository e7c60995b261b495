"""What to measure. A plan is inert data: the command line and the Python API both build one."""

from typing import Literal

from msgspec import Struct, field

Format = Literal["tflite", "onnx", "openvino"]


class Route(Struct, frozen=True):
    runtime: str
    device: str
    threads: int = 1
    python: str | None = None
    options: dict[str, str] = {}

    def __str__(self) -> str:
        settings = {"threads": self.threads, **self.options, **({"python": self.python} if self.python else {})}
        return ",".join([f"{self.runtime}:{self.device}", *(f"{k}={v}" for k, v in settings.items())])


class Timing(Struct, frozen=True, forbid_unknown_fields=True):
    budget: float | None = None
    runs: int | None = None
    warmup: int | None = None
    timeout: float = 120.0


class Inputs(Struct, frozen=True, forbid_unknown_fields=True):
    paths: tuple[str, ...] = ()
    shapes: dict[str, tuple[int, ...]] = {}
    normalize: str | None = None
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    bgr: bool = False


class GroupPlan(Struct, frozen=True):
    """One model's variants. The first is the baseline."""

    variants: tuple[str, ...]
    routes: tuple[str, ...] = ()
    threads: tuple[int, ...] = (1,)
    inputs: Inputs = field(default_factory=Inputs)
    signature: str | None = None
    name: str | None = None


class Plan(Struct, frozen=True):
    groups: tuple[GroupPlan, ...]
    timing: Timing = field(default_factory=Timing)
    seed: int = 0
