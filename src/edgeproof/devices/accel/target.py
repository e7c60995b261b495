"""Our delegate, as the core sees it. It has no compiled files."""

from collections.abc import Sequence

from edgeproof.formats.base import Reference, Route, Shapes
from edgeproof.formats.compiled import Target
from edgeproof.formats.description import Model

# It must match LiteRT bit for bit on the first sample of each process, or the plain kernels take over.
SPED_UP = Reference(
    Route("accel", "exact", options={"verify": "1"}), "LiteRT's reference kernels, sped up by accel:exact"
)
# It must save more than its build or, once it is built, more than opening the model twice.
REFERENCE_MACS_A_SECOND, BUILD_SECONDS, OPENING_SECONDS = 2e9, 4, 0.2


class Accel(Target):
    name = key = "accel"
    shipped = tuple(f"devices/accel/{each}" for each in ("runtime", "c", "driver", "rtl", "simulator"))

    def __init__(self) -> None:
        self.runtimes = {"accel": "..devices.accel.runtime"}

    def predict(self, model: Model, shapes: Shapes) -> Model:
        from edgeproof.devices.accel.predict import predict

        return predict(model)

    def faster_reference(self, model: Model, inferences: int, on_trial: Sequence[Route]) -> Reference | None:
        """Return accel:exact as the reference for a slow int8 model, unless the delegate is itself being tested."""
        from edgeproof.devices.accel.runtime import build

        if model.format != "tflite" or "int8" not in model.precision.split("+"):
            return None
        if any(route.runtime == "accel" for route in on_trial):
            return None
        seconds = (model.macs or 0) * inferences / REFERENCE_MACS_A_SECOND
        return (
            SPED_UP if seconds > BUILD_SECONDS or (seconds > OPENING_SECONDS and build.cached() is not None) else None
        )


TARGET = Accel()
