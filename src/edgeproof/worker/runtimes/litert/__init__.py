"""LiteRT, or the older tflite-runtime."""

from __future__ import annotations

import contextlib
from typing import Any

from ...devices import edgetpu, vulkan
from ..base import Device, Session, Unavailable
from . import compiled, interpreter

FORMATS = ("tflite",)
DEVICES = {
    "cpu": Device(tuned=True),
    "builtin": Device(),
    "reference": Device(),
    "gpu": Device({"precision": ("f16", "f32")}, accelerator=True),
    "npu": Device({"compiler": (), "dispatch": ()}, accelerator=True),
    "edgetpu": Device(
        {
            "device": (),
            "library": (),
            "Performance": ("Low", "Medium", "High", "Max"),
            "Usb.AlwaysDfu": ("True", "False"),
            "Usb.MaxBulkInQueueLength": (),
        },
        accelerator=True,
        exclusive=True,
        compiled=("Edge TPU",),
        on_crash=edgetpu.MISMATCH,
    ),
    "delegate": Device(
        {"library": ()},
        required=("library",),
        passes_options=True,
        accelerator=True,
        compiled=("Edge TPU", "Ethos-U"),
        on_crash="The delegate may be built for another version of the runtime; python=PATH picks that one.",
    ),
}
LIBRARY = interpreter.PACKAGES[0]
INSTALL = interpreter.INSTALL


def probe(device: str) -> str:
    version = interpreter.library()[1]
    if device in compiled.HARDWARE:
        compiled.library()
    return version


def open(spec: dict[str, Any]) -> Session:
    if spec["device"] in compiled.HARDWARE:
        return compiled.CompiledSession(spec)
    return interpreter.open_plain(spec)


def present() -> dict[str, str]:
    found = {"gpu": ""} if vulkan.has_real_gpu() else {}
    with contextlib.suppress(Unavailable, AttributeError):
        found.update({"edgetpu": ""} if edgetpu.attached({}) else {})
    return found


def memory_in_use(spec: dict[str, Any]) -> dict[str, int]:
    return vulkan.memory_in_use() if spec["device"] == "gpu" else {}
