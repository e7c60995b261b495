"""ONNX Runtime."""

from __future__ import annotations

import importlib.util
from pathlib import Path

from ... import missing
from ...drivers import cuda, vulkan
from ...messages import Spec
from ..base import NATIVE, SWITCH, Array, Unavailable
from ..decoding import Decoder, as_plain_model, example_inputs
from . import engines, providers
from .decoder import OrtDecoder
from .providers import computes_on_cpu as computes_on_cpu
from .session import LEVELS, BoundSession, OrtSession, ReplayedSession

GENERAL = {"optimize": tuple(LEVELS), "safe_int8": SWITCH}
CACHE_MODES = ("disabled", "lazyRelease", "simple", "bucket")
# This provider ignores options that it does not know, so they are listed.
WEBGPU = {
    "preferredLayout": ("NHWC", "NCHW"),
    "powerPreference": ("high-performance", "low-power"),
    "forceCpuNodeNames": (),
    "enableInt64": SWITCH,
    "enableRobustness": SWITCH,
    "validationMode": ("disabled", "wgpuOnly", "basic", "full"),
    "dawnBackendType": ("Vulkan", "D3D12"),
    "maxNumPendingDispatches": (),
    "maxStorageBufferBindingSize": (),
    "storageBufferCacheMode": CACHE_MODES,
    "uniformBufferCacheMode": CACHE_MODES,
}

FORMATS = ("onnx",)
OTHER_DEVICES = NATIVE._replace(options=GENERAL, passes_options=True, accelerator=True)
DEVICES = {
    "cpu": NATIVE._replace(options=GENERAL, tuned=True),
    "gpu": NATIVE._replace(options={**GENERAL, **WEBGPU}, accelerator=True),
    "cuda": OTHER_DEVICES._replace(options={**GENERAL, "use_tf32": ()}),
    "tensorrt": OTHER_DEVICES._replace(build_seconds=3600),
    "plugin": OTHER_DEVICES._replace(options={**GENERAL, "library": (), "index": ()}, required=("library",)),
}
LIBRARY = "onnxruntime"
INSTALL = missing.pip_command("onnxruntime")


def probe(device: str) -> str:
    try:
        import onnxruntime
    except ImportError as error:
        raise Unavailable(f"ONNX Runtime cannot be imported ({error}). {missing.advice(INSTALL)}") from None
    # Versions that know nothing of ORT_DISABLE_TELEMETRY have only this switch.
    onnxruntime.disable_telemetry_events()
    return f"onnxruntime {onnxruntime.__version__}" + (providers.register_webgpu() if device == "gpu" else "")


def _provider(spec: Spec) -> providers.Provider:
    options = {key: value for key, value in spec["options"].items() if key not in GENERAL}
    return engines.with_profile(providers.find(spec["device"], options), spec)


def build(spec: Spec, inputs: list[Array]) -> None:
    if "decoder" in spec:
        spec, inputs = as_plain_model(spec), example_inputs(spec["decoder"])
    provider = _provider(spec)

    def run_in(folder: Path) -> None:
        # With a dynamic dimension, the engine is built by the first inference.
        OrtSession(spec, engines.cached_in(folder, provider.without_replay())).submit(inputs)

    if engines.is_ours(provider):
        engines.build(engines.folder_for(spec, provider), run_in, try_kept=spec["checking"])


def open(spec: Spec) -> OrtSession:
    provider, facts = _provider(spec), {}
    if engines.is_ours(provider):
        folder = engines.folder_for(spec, provider)
        provider, facts = engines.cached_in(folder, provider), {"build_seconds": engines.build_seconds(folder)}
    kind = ReplayedSession if provider.replays else BoundSession if provider.memory else OrtSession
    session = kind(spec, provider)
    session.facts = facts
    return session


def open_decoder(spec: Spec) -> Decoder:
    return OrtDecoder(spec, open(as_plain_model(spec)))


def present() -> dict[str, str]:
    found = {}
    if vulkan.has_real_gpu():
        found["gpu"] = "" if importlib.util.find_spec(providers.WEBGPU_PACKAGE) else providers.INSTALL_WEBGPU
    if cuda.describe(0):
        found["cuda"] = "" if providers.CUDA in providers.installed() else providers.INSTALL_CUDA
    return found


def memory_in_use(spec: Spec) -> dict[str, int]:
    if spec["device"] in ("cuda", "tensorrt"):
        return cuda.memory_in_use(int(spec["options"].get("device_id", 0)))
    return vulkan.memory_in_use() if spec["device"] == "gpu" else {}
