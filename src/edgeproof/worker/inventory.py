"""What the host's files say of its system, CPU, sensors and devices, for `doctor --report`.

A worker reads them, since a driver can hang. Only the files named here are read, and none of them identifies a machine.
"""

from __future__ import annotations

import errno
import glob
import os
import platform
import re
import stat
import sys
from typing import Any, Callable, Dict, Sequence

from . import identity, machine, meters, system
from .protocol import Message

# For each thing, such as a sensor's folder or a package, its values by name.
Facts = Dict[str, Dict[str, str]]

MOST_BYTES = 2048
SYSTEM_FILES = ("/etc/nv_tegra_release", "/etc/vart.conf", "/proc/device-tree/compatible", "/proc/loadavg")
VARIABLES = re.compile(
    r"LD_(LIBRARY_PATH|PRELOAD)|VK_(ICD_FILENAMES|DRIVER_FILES)|CUDA_(VISIBLE_DEVICES|DEVICE_ORDER|MODULE_LOADING)"
    r"|NVIDIA_TF32_OVERRIDE|OMP_NUM_THREADS|XLNX_(VART_FIRMWARE|ENABLE_FINGERPRINT_CHECK)|ADSP_LIBRARY_PATH"
)
PYTHON_PACKAGES = re.compile(
    r"numpy|protobuf|ai_edge_litert|tflite_runtime|tensorflow(_cpu|_aarch64)?|pycoral|ncnn|openvino|tensorrt(_cu\d+)?|pynq(_dpu)?"
    r"|onnxruntime(_(gpu|directml|openvino|qnn|rocm|migraphx|vitisai|ep_webgpu))?|nvidia_(cudnn|cublas|cuda_runtime)(_cu\d+)?"
)
SYSTEM_PACKAGES = re.compile(
    r"libedgetpu1-\w+|gasket-dkms|nvidia-(l4t-core|jetpack|driver(-\d+)?)|libnvinfer\d+|libcudnn\d+(-cuda-\d+)?"
    r"|cuda-cudart-[\d-]+|libvulkan1|mesa-vulkan-drivers|intel-(opencl-icd|level-zero-npu|driver-compiler-npu)|libze1"
    r"|xrt|dfx-mgr|libvart|vitis-ai-runtime|libstdc\+\+6"
)
CPU_FIELDS = re.compile(
    r"vendor_id|cpu family|model|model name|stepping|microcode|CPU (implementer|part|variant)|uarch"
)
CPU_FILES = {
    "devices/system/cpu": ("online", "isolated", "smt/active", "intel_pstate/no_turbo", "cpufreq/boost"),
    "devices/cpu_*": ("cpus",),
    "devices/system/cpu/cpu[0-9]*": (
        *("cpu_capacity", "topology/physical_package_id", "topology/cluster_id", "topology/thread_siblings_list"),
        *("cpufreq/cpuinfo_max_freq", "cpufreq/scaling_max_freq", "cpufreq/scaling_cur_freq"),
        *("cpufreq/scaling_driver", "cpufreq/scaling_governor", "thermal_throttle/core_throttle_count"),
    ),
    "fs/cgroup": ("cpu.max", "memory.max"),
}
SENSOR_FILES = {
    "class/thermal/thermal_zone*": ("type", "temp"),
    "class/hwmon/hwmon*": ("name", "*_label", "*_input", "*_average", "*_enable", "*_lcrit_alarm"),
    "class/powercap/*:*": ("name", "energy_uj", "max_energy_range_uj"),
    "bus/i2c/drivers/ina3221x/*/iio:device*": ("rail_name_*", "in_power*_input"),
    "devices/platform/*/*firmware": ("get_throttled",),
    "devices/platform/*firmware": ("get_throttled",),
}
DEVICE_FILES = {
    "class/devfreq/*": ("governor", "cur_freq", "max_freq"),
    "class/uio/uio*": ("name",),
    "class/fpga_manager/*": ("name", "state"),
    "class/u-dma-buf/*": ("size",),
    **{f"module/{name}": ("initstate", "version") for name in ("nvidia", "nvgpu", "apex", "gasket", "zocl", "rknpu")},
}
PCI_FILES = ("class", "vendor", "device", "current_link_speed", "current_link_width")
# Displays, accelerators, coprocessors, and the two classes that a Coral card gives.
PCI_CLASSES = ("0x03", "0x12", "0x0b40", "0x0880", "0x0000")
# Coral's two, and Movidius. What else is plugged in is its owner's business.
USB_VENDORS = (*system.CORAL_VENDORS, "03e7")
DEVICE_NODES = (*system.ACCELERATOR_NODES, "nvidiactl", "kfd", "dpu", "uio*", "udmabuf*", "fastrpc*", "hailo*")


def probe(device: str) -> str:
    """Return a placeholder version, so that a worker can start this module as it would a runtime."""
    return "inventory"


def secrets() -> Message:
    return identity.secrets()


def facts(section: str) -> Message:
    return {"facts": SECTIONS[section]()}


def error_text(error: BaseException) -> str:
    if isinstance(error, OSError) and error.errno and error.errno in errno.errorcode:
        return f"error: {errno.errorcode[error.errno]} ({error.strerror})"
    return f"error: {type(error).__name__}: {error}"


def _read(path: str) -> str:
    """Return the file's text, or the error that its driver gives."""
    try:
        descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0))
        try:
            return os.read(descriptor, MOST_BYTES).decode("utf-8", "replace").replace("\0", " ").strip()
        finally:
            os.close(descriptor)
    except OSError as error:
        return error_text(error)


def _folder(folder: str, names: Sequence[str]) -> dict[str, str]:
    paths = [path for name in names for path in sorted(glob.glob(os.path.join(glob.escape(folder), name)))]
    return {os.path.relpath(path, folder): _read(path) for path in paths}


def _in_sysfs(folder: str) -> str:
    return os.path.relpath(folder, system.in_sysfs(""))


def _folders(patterns: dict[str, Any]) -> Facts:
    found = {
        _in_sysfs(folder): _folder(folder, names)
        for pattern, names in patterns.items()
        for folder in system.sysfs_files(pattern)
    }
    return {folder: values for folder, values in found.items() if values}


def _system() -> Facts:
    release = re.search(r'^PRETTY_NAME="?(.*?)"?$', system.read_text("/etc/os-release"), re.M)
    found = {
        "kernel": {"name": platform.system(), "version": platform.release(), "machine": platform.machine()},
        "distribution": {"version": release[1] if release else platform.mac_ver()[0] or platform.win32_ver()[1]},
        "libc": dict(zip(("name", "version"), platform.libc_ver())),
        "process": {
            "superuser": str(hasattr(os, "geteuid") and os.geteuid() == 0),
            "container": str(any(map(os.path.exists, ("/.dockerenv", "/run/.containerenv")))),
            "emulated": str(machine.is_emulated()),
            "available bytes": str(system.available_memory()),
        },
        "environment": {name: value for name, value in sorted(os.environ.items()) if VARIABLES.fullmatch(name)},
        "files": {path: _read(path) for path in SYSTEM_FILES if os.path.exists(path)},
    }
    for entry in system.read_text("/var/lib/dpkg/status").split("\n\n"):
        package = re.match(r"Package: (\S+)\n(?:.*\n)*?Status: .* installed\n(?:.*\n)*?Version: (\S+)", entry)
        if package and SYSTEM_PACKAGES.fullmatch(package[1]):
            found[package[1]] = {"version": package[2]}
    return found


def _packages() -> Facts:
    """Return the versions of Python and the relevant packages, from folder names: 3.7 has no importlib.metadata."""
    found = {"python": {"version": platform.python_version(), "bits": str(sys.maxsize.bit_length() + 1)}}
    for folder in sys.path:
        for path in sorted(glob.glob(os.path.join(glob.escape(folder), "*-*-info"))):
            name, version = os.path.basename(path).rpartition(".")[0].partition("-")[::2]
            if PYTHON_PACKAGES.fullmatch(name.lower()):
                found.setdefault(name, {"version": version})
    return found


def _cpu() -> Facts:
    found = _folders(CPU_FILES)
    alike: dict[tuple[tuple[str, str], ...], list[str]] = {}
    for entry in system.read_text("/proc/cpuinfo").split("\n\n"):
        fields = dict(re.findall(r"^(.*?)\s*: ?(.*)$", entry, re.M))
        if "processor" in fields:
            kept = tuple((name, value) for name, value in fields.items() if CPU_FIELDS.fullmatch(name))
            alike.setdefault(kept, []).append(fields["processor"])
    found.update({"cpuinfo " + ",".join(cores): dict(kept) for kept, cores in alike.items()})
    found["pinning"] = {
        "usable": str(system.usable_cores()),
        "order": str(machine.rank_cores()),
        "kinds": str(machine.core_kinds()),
    }
    return found


def _meters() -> Facts:
    """Return the sensors' readings as edgeproof interprets them."""
    readable, unreadable = meters.sensors()
    found = {"temperature": {"celsius": str(meters.celsius())}, "clock": {"mhz": str(meters.megahertz([]))}}
    for number, sensor in enumerate(readable, 1):
        unit = "microjoules" if sensor.wraps_at else "microwatts"
        found[f"meter {number}"] = {"name": sensor.meter, unit: str(sensor.read())}
    found["unreadable"] = {_in_sysfs(path): _read(path) for path in unreadable}
    return found


def _driver(folder: str) -> dict[str, str]:
    link = os.path.join(folder, "driver")
    return {"driver": os.path.basename(os.readlink(link)) if os.path.islink(link) else "none"}


def _node(path: str) -> dict[str, str]:
    try:
        mode = stat.filemode(os.stat(path).st_mode)
    except OSError as error:
        mode = error_text(error)
    return {"mode": mode, "accessible": str(os.access(path, os.R_OK | os.W_OK))}


def _devices() -> Facts:
    found = _folders(DEVICE_FILES)
    for folder in system.sysfs_files("bus/pci/devices/*"):
        if _read(folder + "/class").startswith(PCI_CLASSES):
            found[_in_sysfs(folder)] = {**_folder(folder, PCI_FILES), **_driver(folder)}
    for folder in system.sysfs_files("bus/usb/devices/*"):
        if _read(folder + "/idVendor") in USB_VENDORS:
            values = found[_in_sysfs(folder)] = _folder(folder, ("idVendor", "idProduct", "speed", "bMaxPower"))
            numbers = [system.read_number(f"{folder}/{name}") or 0 for name in ("busnum", "devnum")]
            values.update(_node("/dev/bus/usb/{:03}/{:03}".format(*numbers)))
    for pattern in ("class/drm/renderD*", "class/accel/*", "class/apex/*"):
        found.update({_in_sysfs(folder): _driver(folder + "/device") for folder in system.sysfs_files(pattern)})
    found.update({path: _node(path) for pattern in DEVICE_NODES for path in sorted(glob.glob("/dev/" + pattern))})
    return found


SECTIONS: dict[str, Callable[[], Facts]] = {
    "system": _system,
    "cpu": _cpu,
    "sensors": lambda: _folders(SENSOR_FILES),
    "meters": _meters,
    "devices": _devices,
    "packages": _packages,
}
