"""The Edge TPU, as the core sees it."""

import shlex
import shutil
from pathlib import Path

from edgeproof.devices.twins import TwinTarget
from edgeproof.formats.base import Shapes
from edgeproof.formats.description import Model
from edgeproof.progress import Progress
from edgeproof.schema.values import Recipe


class EdgeTpu(TwinTarget):
    name, key, route = "Edge TPU", "edgetpu", "litert:edgetpu"
    operator, ending = "edgetpu-custom-op", "_edgetpu"
    fix = "Give the model that edgetpu_compiler was run on, usually the same name without _edgetpu."
    idle_fix = "Compile the file with edgetpu_compiler; `edgeproof inspect MODEL --for edgetpu` says what would map."
    example_file = "MODEL_edgetpu.tflite"
    made_from = Recipe("int8-full", to="tflite")

    def describe(self, source: str, model: Model, progress: Progress) -> Model:
        from edgeproof.devices.edgetpu.compiled import describe

        return describe(model, self.plain_model(source, model, [], progress))

    def predict(self, model: Model, shapes: Shapes) -> Model:
        from edgeproof.devices.edgetpu.rules import predict

        return model if model.compiled_for else predict(model)

    def outlook(self, model: Model) -> list[str]:
        from edgeproof.devices.edgetpu.compiler import outlook

        return outlook(model)

    def lacks_compiler(self, file: str) -> str | None:
        from edgeproof.devices.edgetpu.compiler import COMPILER

        advice = f"The compiler is not installed here. On x86-64 Linux, run `{COMPILER} {shlex.quote(file)}`."
        return None if shutil.which(COMPILER) else advice

    def compile(self, plain: Path, compiled: Path) -> None:
        from edgeproof.devices.edgetpu.compiler import compile_alone

        compile_alone(plain, compiled)

    def facts(self, model: Model) -> list[tuple[str, str]]:
        if (package := model.edgetpu) is None:
            return []
        return [
            ("parameters cached on the chip", f"{package.cached_bytes:,} bytes"),
            ("parameters streamed per inference", f"{package.streamed_bytes:,} bytes"),
            ("input and output per inference", f"{package.input_bytes:,} and {package.output_bytes:,} bytes"),
            ("instructions per inference", f"{package.instruction_bytes:,} bytes"),
            ("needs runtime version", str(package.runtime_version)),
        ]


TARGET = EdgeTpu()
