"""libedgetpu: finding it and its devices, and explaining its failures."""

from __future__ import annotations

import ctypes
import re
import sys
from typing import Any

from ..runtimes.base import Unavailable

LIBRARIES = {"linux": "libedgetpu.so.1", "darwin": "libedgetpu.1.dylib", "win32": "edgetpu.dll"}
BUSES = ("pci", "usb")
MISMATCH = (
    "Most likely libedgetpu was built for another version of TensorFlow than this runtime. Give the route a matching "
    "interpreter with python=PATH: Google's 2021 library needs tflite-runtime 2.5, and later builds name their version."
)
MISMATCH_SIGNS = re.compile(r"Unsupported data type in custom op handler|undefined symbol")


class _Device(ctypes.Structure):
    _fields_ = (("bus", ctypes.c_int), ("path", ctypes.c_char_p))


def library_name(options: dict[str, str], platform: str = sys.platform) -> str:
    return options.get("library") or LIBRARIES.get(platform, LIBRARIES["linux"])


def _load(options: dict[str, str]) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(library_name(options))
    except OSError as error:
        fix = "Install Coral's Edge TPU runtime, or name its library with library=PATH."
        raise Unavailable(
            f"libedgetpu cannot be loaded ({error}). {MISMATCH if MISMATCH_SIGNS.search(str(error)) else fix}"
        ) from None


def attached(options: dict[str, str]) -> list[tuple[str, str]]:
    """Each device's bus and path, in the library's order."""
    library, count = _load(options), ctypes.c_size_t()
    library.edgetpu_list_devices.restype = ctypes.POINTER(_Device)
    found = library.edgetpu_list_devices(ctypes.byref(count))
    listed = [(BUSES[found[k].bus], found[k].path.decode("utf-8", "replace")) for k in range(count.value)]
    if found:
        library.edgetpu_free_devices(found)
    return listed


def choose(options: dict[str, str]) -> tuple[dict[str, str], dict[str, Any]]:
    """The delegate's options, and the device as placement fields."""
    library, asked = _load(options), options.get("device", "")
    passed = {key: value for key, value in options.items() if key != "library"}
    if not hasattr(library, "edgetpu_list_devices"):  # A build with only the delegate's interface.
        indexed = asked if ":" in asked else f"{asked}:0"
        return dict(passed, device=indexed), {"device": "Edge TPU", "api": "libedgetpu"}
    devices = attached(options)
    if not devices:
        raise Unavailable(
            "libedgetpu finds no Edge TPU. Check the cable, and your access to the device (plugdev, apex)."
        )
    match = re.fullmatch(r"(usb|pci)?(?::?(\d+))?", asked.lower())
    bus, index = (match[1] or "", int(match[2] or 0)) if match else ("", len(devices))
    fitting = [device for device in devices if bus in ("", device[0])]
    if index >= len(fitting):
        buses = [each for each, _ in devices]
        names = ", ".join(f"{each}:{buses[:k].count(each)}" for k, each in enumerate(buses))
        raise Unavailable(f"There is no Edge TPU {asked}. Choose from: {names}.")
    library.edgetpu_version.restype = ctypes.c_char_p
    version = re.search(rb"RuntimeVersion\((\d+)\)", library.edgetpu_version() or b"")
    facts = {
        "device": f"Edge TPU ({fitting[index][0].upper()}, {fitting[index][1]})",
        "api": "libedgetpu" + (f", runtime version {int(version[1])}" if version else ""),
    }
    # Without an index, the library ignores every other option.
    return dict(passed, device=f"{bus}:{index}"), facts
