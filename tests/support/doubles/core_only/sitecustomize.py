"""Hides the extras' packages and the Vulkan loader, from the command and from its workers."""

import ctypes
import sys

for name in (
    "av",
    "cloudpickle",
    "distributed",
    "ncnn",
    "onnxruntime_ep_webgpu",
    "openvino",
    "starlette",
    "tokenizers",
    "uvicorn",
):
    sys.modules[name] = None


class WithoutVulkan(ctypes.CDLL):
    def __init__(self, name, *arguments, **keywords):
        if "vulkan" in str(name):
            raise OSError(f"{name}: cannot open shared object file")
        super().__init__(name, *arguments, **keywords)


ctypes.CDLL = WithoutVulkan
