"""Find the fastest way to run a neural network, and prove that the answers are still right."""

from importlib import import_module
from typing import TYPE_CHECKING

from edgeproof.errors import Refusal
from edgeproof.version import __version__

if TYPE_CHECKING:
    from edgeproof.api import compare, demo, doctor, export, inspect, report, run
    from edgeproof.app.serve import serve
    from edgeproof.converting.api import convert
    from edgeproof.devices.accel.api import accel_dump, accel_library, accel_replay, accel_sources, accel_synth
    from edgeproof.devices.dpu.api import dpu_check, dpu_config, dpu_fingerprint, dpu_load, dpu_package
    from edgeproof.devices.dpu.planner.api import dpu_calibrate, dpu_plan
    from edgeproof.devices.edgetpu.compiled import inspect_log
    from edgeproof.formats.description import Model
    from edgeproof.microbench.api import micro, micro_export, micro_fit
    from edgeproof.results import Interrupted
    from edgeproof.schema.comparison import Comparison
    from edgeproof.schema.result import Health, Result, Row
    from edgeproof.tuning.api import tune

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
    "accel_sources",
    "accel_synth",
    "compare",
    "convert",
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
    "inspect",
    "inspect_log",
    "micro",
    "micro_export",
    "micro_fit",
    "report",
    "run",
    "serve",
    "tune",
]

_HOMES = {
    "api": ("compare", "demo", "doctor", "export", "inspect", "report", "run"),
    "app.serve": ("serve",),
    "converting.api": ("convert",),
    "devices.accel.api": ("accel_dump", "accel_library", "accel_replay", "accel_sources", "accel_synth"),
    "devices.dpu.api": ("dpu_check", "dpu_config", "dpu_fingerprint", "dpu_load", "dpu_package"),
    "devices.dpu.planner.api": ("dpu_calibrate", "dpu_plan"),
    "devices.edgetpu.compiled": ("inspect_log",),
    "formats.description": ("Model",),
    "microbench.api": ("micro", "micro_export", "micro_fit"),
    "results": ("Interrupted",),
    "schema.comparison": ("Comparison",),
    "schema.result": ("Health", "Result", "Row"),
    "tuning.api": ("tune",),
}

if not TYPE_CHECKING:
    # Imported on first use, so that `edgeproof --help` does not wait for NumPy.
    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"edgeproof.{home}"), name)
        raise AttributeError(f"module 'edgeproof' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
