"""Find the fastest way to run a neural network, and prove that the answers are still right."""

from importlib import import_module
from typing import TYPE_CHECKING

from edgeproof.errors import Refusal
from edgeproof.version import __version__

if TYPE_CHECKING:
    from edgeproof.accel.api import accel_dump, accel_library, accel_replay, accel_synth
    from edgeproof.analysis.regression.comparison import Comparison
    from edgeproof.api.compare import compare, export_comparison
    from edgeproof.api.run import Interrupted, demo, doctor, export, fit_device, inspect, read_compiler_log, report, run
    from edgeproof.dpu.api import dpu_check, dpu_config, dpu_fingerprint, dpu_load, dpu_package
    from edgeproof.dpu.planner.api import dpu_calibrate, dpu_plan
    from edgeproof.microbench.api import micro, micro_export
    from edgeproof.models.description import Model
    from edgeproof.result.health import Health
    from edgeproof.result.run import Result, Row
    from edgeproof.tuning.api import tune
    from edgeproof.web.serve import serve

__all__ = [
    "Comparison",
    "Health",
    "Interrupted",
    "Model",
    "Refusal",
    "Result",
    "Row",
    "__version__",
    "accel_dump",
    "accel_library",
    "accel_replay",
    "accel_synth",
    "compare",
    "demo",
    "doctor",
    "dpu_calibrate",
    "dpu_check",
    "dpu_config",
    "dpu_fingerprint",
    "dpu_load",
    "dpu_package",
    "dpu_plan",
    "export",
    "export_comparison",
    "fit_device",
    "inspect",
    "micro",
    "micro_export",
    "read_compiler_log",
    "report",
    "run",
    "serve",
    "tune",
]

_HOMES = {
    "Model": "models.description",
    "Health": "result.health",
    "Result": "result.run",
    "Row": "result.run",
    "serve": "web.serve",
}
_HOMES |= dict.fromkeys(("accel_dump", "accel_library", "accel_replay", "accel_synth"), "accel.api")
_HOMES |= dict.fromkeys(("dpu_check", "dpu_config", "dpu_fingerprint", "dpu_load", "dpu_package"), "dpu.api")
_HOMES |= dict.fromkeys(("dpu_calibrate", "dpu_plan"), "dpu.planner.api")
_HOMES |= dict.fromkeys(("micro", "micro_export"), "microbench.api")
_HOMES |= dict.fromkeys(("compare", "export_comparison"), "api.compare")
_HOMES["Comparison"] = "analysis.regression.comparison"
_HOMES["tune"] = "tuning.api"

if not TYPE_CHECKING:
    # Imported on first use, so that `edgeproof --help` does not wait for NumPy.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'edgeproof' has no attribute {name!r}")
        return getattr(import_module(f"edgeproof.{_HOMES.get(name, 'api.run')}"), name)

    def __dir__() -> list[str]:
        return __all__
