"""Vulkan's devices, through the system's loader."""

from __future__ import annotations

import ctypes
import re
import struct
import sys
from ctypes import byref, c_char_p, c_uint32, c_void_p
from typing import Any, NamedTuple

from .. import missing
from . import native_log

CPU_TYPE = 4
VERSION_1_1 = 1 << 22 | 1 << 12
MEMORY_PROPERTIES_2, MEMORY_BUDGET = 1000059006, 1000237000
MOST_HEAPS, DEVICE_LOCAL = 16, 1
EXTENSION_BYTES = 260
SOFTWARE = re.compile(r"llvmpipe|lavapipe|swiftshader|software|basic render", re.I)


class Device(NamedTuple):
    name: str
    version: str
    software: bool
    used_bytes: int | None


class _Application(ctypes.Structure):
    _fields_ = (
        ("type", c_uint32),
        ("next", c_void_p),
        ("name", c_char_p),
        ("version", c_uint32),
        ("engine", c_char_p),
        ("engine_version", c_uint32),
        ("api", c_uint32),
    )


class _Instance(ctypes.Structure):
    _fields_ = (
        ("type", c_uint32),
        ("next", c_void_p),
        ("flags", c_uint32),
        ("application", ctypes.POINTER(_Application)),
        ("no_layers_or_extensions", c_void_p * 4),
    )


class _Budget(ctypes.Structure):
    _fields_ = (
        ("type", c_uint32),
        ("next", c_void_p),
        ("budget", ctypes.c_uint64 * MOST_HEAPS),
        ("usage", ctypes.c_uint64 * MOST_HEAPS),
    )


class _Memory(ctypes.Structure):
    # A heap is its size, and then its flags.
    _fields_ = (
        ("type", c_uint32),
        ("next", ctypes.POINTER(_Budget)),
        ("types", c_uint32 * 65),
        ("heap_count", c_uint32),
        ("heaps", ctypes.c_uint64 * 2 * MOST_HEAPS),
    )


def _loader() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("vulkan-1.dll" if sys.platform == "win32" else "libvulkan.so.1")
    except OSError:
        return None


def devices() -> list[Device]:
    loader, instance, count = _loader(), c_void_p(), c_uint32()
    request = _Instance(type=1, application=ctypes.pointer(_Application(api=VERSION_1_1)))
    if loader is None or loader.vkCreateInstance(byref(request), None, byref(instance)):
        return []
    try:
        loader.vkEnumeratePhysicalDevices(instance, byref(count), None)
        handles = (c_void_p * count.value)()
        loader.vkEnumeratePhysicalDevices(instance, byref(count), handles)
        return [_describe(loader, c_void_p(handle)) for handle in handles[: count.value]]
    finally:
        loader.vkDestroyInstance(instance, None)


def _describe(loader: ctypes.CDLL, handle: c_void_p) -> Device:
    properties = ctypes.create_string_buffer(2048)
    loader.vkGetPhysicalDeviceProperties(handle, properties)
    version, _, _, _, kind, raw_name = struct.unpack_from("5I256s", properties.raw)
    name = raw_name.split(b"\0")[0].decode("utf-8", "replace")
    used = _used_bytes(loader, handle) if version >= VERSION_1_1 else None
    return Device(
        name, f"{version >> 22 & 127}.{version >> 12 & 1023}", kind == CPU_TYPE or bool(SOFTWARE.search(name)), used
    )


def _used_bytes(loader: ctypes.CDLL, handle: c_void_p) -> int | None:
    count = c_uint32()
    loader.vkEnumerateDeviceExtensionProperties(handle, None, byref(count), None)
    names = ctypes.create_string_buffer(EXTENSION_BYTES * count.value + 1)
    loader.vkEnumerateDeviceExtensionProperties(handle, None, byref(count), names)
    if b"VK_EXT_memory_budget\0" not in names.raw:
        return None
    budget = _Budget(type=MEMORY_BUDGET)
    memory = _Memory(type=MEMORY_PROPERTIES_2, next=ctypes.pointer(budget))
    loader.vkGetPhysicalDeviceMemoryProperties2(handle, byref(memory))
    return sum(budget.usage[k] for k in range(memory.heap_count) if memory.heaps[k][1] & DEVICE_LOCAL)


def memory_in_use() -> dict[str, int]:
    """Return the bytes in use on each device, by name. Cards with the same name are left out, being ambiguous."""
    found = devices()
    names = [device.name for device in found]
    return {d.name: d.used_bytes for d in found if d.used_bytes is not None and names.count(d.name) == 1}


def has_real_gpu() -> bool:
    return sys.platform == "darwin" or any(not device.software for device in devices())


def opened() -> dict[str, Any] | None:
    """Return the device that WebGPU opened in this process, as placement fields, or None if that is unknown."""
    log = native_log.so_far()
    said = re.findall(r"Selected adapter: (.*), arch=.*backend=(\w+), adapterType=(.*)", log)
    if said and said[-1][1] != "Vulkan":
        name, backend, kind = said[-1]
        return {"device": name, "api": f"WebGPU on {backend}", "software": bool(SOFTWARE.search(f"{name} {kind}"))}
    # With VK_LOADER_DEBUG=driver, the loader names each device as it is opened.
    names = [each[0] for each in said] or re.findall(r'Using "(.*)" with driver: "', log)
    found = devices() if names or sys.platform == "linux" else []
    chosen = [device for device in found if device.name == names[-1]] if names else found
    if len({device.name for device in chosen}) != 1:
        return None
    return {"device": chosen[0].name, "api": f"WebGPU on Vulkan {chosen[0].version}", "software": chosen[0].software}


def why_no_device() -> str:
    if _loader() is None:
        return (
            f"There is no Vulkan loader, which is needed beside your GPU's Vulkan driver. {missing.programs('vulkan')}"
        )
    return "Vulkan lists no device. Install your GPU's Vulkan driver, and check the access to /dev/dri."


def why_no_adapter() -> str:
    if sys.platform != "linux":
        return "WebGPU found no usable GPU. Update the graphics driver."
    found = ", ".join(device.name for device in devices())
    if not found:
        return why_no_device()
    return f"WebGPU refused every Vulkan device ({found}). Most often the driver is too old."
