"""Below our adapters, makes the real runtimes claim devices that the CPU then plays. DOUBLE says which."""

import ctypes
import json
import os
import sys
from pathlib import Path

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")
CUDA, TENSORRT = "CUDAExecutionProvider", "TensorrtExecutionProvider"


def claim_nvidia(starts):
    import onnxruntime

    onnxruntime.get_available_providers = lambda: [TENSORRT, CUDA, "CPUExecutionProvider"]
    if not starts:
        return

    class Session(onnxruntime.InferenceSession):
        def __init__(self, path, options, providers, **others):
            self.claimed = [name for name, _ in providers]
            Path("provider-options.json").write_text(json.dumps(providers)) if len(providers) > 1 else None
            super().__init__(path, options, providers=["CPUExecutionProvider"])

        def get_providers(self):
            return self.claimed

        def io_binding(self):
            binding = super().io_binding()
            bind = binding.bind_output
            binding.bind_output = lambda name, memory, number: bind(name, {"cuda": "cpu"}[memory], number)
            return binding

        def end_profiling(self):
            file = Path(super().end_profiling())
            file.write_text(file.read_text().replace("CPUExecutionProvider", self.claimed[0]))
            return str(file)

    onnxruntime.InferenceSession = Session


def claim_intel():
    sys.modules["openvino.tools.ovc"] = None
    import openvino

    class Compiled:
        def __init__(self, real, device):
            self.real, self.device = real, device

        def __getattr__(self, name):
            return getattr(self.real, name)

        def get_property(self, name):
            # The NPU's plugin gives one name, and the others a list.
            there = self.device if self.device == "NPU" else [self.device]
            return there if name == "EXECUTION_DEVICES" else self.real.get_property(name)

    class Core(openvino.Core):
        available_devices = ("CPU", "GPU.0", "GPU.1", "NPU")
        used = 0

        def get_property(self, device, name):
            return {
                "FULL_DEVICE_NAME": f"Intel(R) Double {device}",
                "GPU_MEMORY_STATISTICS": {"usm_device": self.used, "cl_mem": self.used},
                "NPU_DEVICE_ALLOC_MEM_SIZE": self.used,
            }[name]

        def compile_model(self, model, device, properties):
            assert device == "CPU" or "INFERENCE_NUM_THREADS" not in properties
            self.used += 10**6
            return Compiled(super().compile_model(model, "CPU", properties), device)

    openvino.Core = Core


def claim_npu():
    """XNNPACK computes. The copy that shows the placement goes through Intel's real compiler, aimed at the CPU."""
    from ai_edge_litert.options import HardwareAccelerator, Options

    flatten = Options._as_flat_kwargs
    Options._as_flat_kwargs = lambda self: flatten(self) | {"hardware_accel": int(HardwareAccelerator.CPU)}
    leave_alone = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda payload: None)

    class Library(ctypes.CDLL):
        def LiteRtSetOptionsHardwareAccelerators(self, options, hardware):
            opaque = ctypes.c_void_p()
            self.LiteRtCreateOpaqueOptions(
                b"intel_openvino", b"graph.0.graph_backend = 0\n", leave_alone, ctypes.byref(opaque)
            )
            self.LiteRtAddOpaqueOptions(options, opaque)
            return self["LiteRtSetOptionsHardwareAccelerators"](options, hardware)

    ctypes.CDLL = Library


def claim_newer_litert():
    import ai_edge_litert

    ai_edge_litert.__version__ = "9.0.0"


if sys.argv[-1:] == ["serve"]:
    {
        "nvidia": lambda: claim_nvidia(starts=True),
        "nvidia-broken": lambda: claim_nvidia(starts=False),
        "intel": claim_intel,
        "npu": claim_npu,
        "newer-litert": claim_newer_litert,
    }[os.environ["DOUBLE"]]()
