"""ncnn, on the CPU and on Vulkan."""

from __future__ import annotations

import os
import platform
from pathlib import Path
from typing import Any, Mapping, Sequence

import numpy as np

from .. import missing, ncnn_param
from ..drivers import native_log, vulkan
from ..messages import Spec
from .base import Array, Device, Fields, Session, Unavailable, observed, step

PRECISIONS = ("f32", "f16", "bf16")

FORMATS = ("ncnn",)
# Neither has streams: the binding holds Python's lock through an inference, so they would only take turns.
DEVICES = {
    "cpu": Device(options={"precision": PRECISIONS, "optimize": ("all", "none")}, tuned=True, reusable=True),
    "gpu": Device(options={"precision": PRECISIONS, "index": ()}, accelerator=True),
}
LIBRARY = "ncnn"
INSTALL = missing.pip_command("ncnn")

FAST_PATHS = ("use_winograd_convolution", "use_sgemm_convolution", "use_packing_layout")
NOT_WORK = ("Input", "Split", "Noop", "MemoryData")
SOFTWARE_TYPE = 3
# A layer's parameter 31 has a bit for each feature that it must not use.
FEATURE_MASK, NO_FP16, NO_BF16 = 31, 2, 4


def probe(device: str) -> str:
    try:
        import ncnn
    except ImportError as error:
        raise Unavailable(f"ncnn cannot be imported ({error}). {missing.advice(INSTALL)}") from None
    if device == "gpu" and not hasattr(ncnn, "get_gpu_count"):
        raise Unavailable("This build of ncnn has no Vulkan.")
    return f"ncnn {ncnn.__version__}"


def open(spec: Spec) -> Session:
    return NcnnSession(spec)


def present() -> dict[str, str]:
    import ncnn

    count = ncnn.get_gpu_count() if hasattr(ncnn, "get_gpu_count") and vulkan.has_real_gpu() else 0
    return {"gpu": ""} if count and not _is_software(ncnn.get_gpu_info(ncnn.get_default_gpu_index())) else {}


def memory_in_use(spec: Spec) -> dict[str, int]:
    return vulkan.memory_in_use() if spec["device"] == "gpu" else {}


def chosen_precision(options: Mapping[str, str]) -> str | None:
    """Return the precision that a route's options ask for, or None if the device decides."""
    return options.get("precision", "f32" if options.get("optimize") == "none" else None)


def switches(device: str, options: Mapping[str, str], precision: str) -> dict[str, bool]:
    """Return the fields of ncnn's Option that a route sets."""
    found = dict.fromkeys(("use_fp16_packed", "use_fp16_storage", "use_fp16_arithmetic"), precision == "f16")
    found["use_bf16_storage"] = precision == "bf16"
    if device == "gpu":
        found["use_vulkan_compute"] = True
        if precision == "bf16":
            found["use_bf16_packed"] = True
    if options.get("optimize") == "none":
        found.update(dict.fromkeys(FAST_PATHS, False))
    return found


def _is_software(gpu: Any) -> bool:
    return gpu.type() == SOFTWARE_TYPE or bool(vulkan.SOFTWARE.search(gpu.device_name()))


def _gpu_index(options: Mapping[str, str]) -> int:
    import ncnn

    count = ncnn.get_gpu_count()
    if not count:
        listed = ", ".join(each.name for each in vulkan.devices())
        raise Unavailable(f"ncnn cannot use any Vulkan device ({listed})." if listed else vulkan.why_no_device())
    index = options.get("index", str(ncnn.get_default_gpu_index()))
    if not index.isdecimal() or int(index) >= count:
        raise Unavailable(f"ncnn has no GPU with index={index}: it finds {count}, counted from 0.")
    return int(index)


def _require(status: int, doing: str) -> None:
    """Raise for a failed call. ncnn only returns a number, and prints the cause."""
    if status:
        said = " ".join(native_log.so_far().splitlines()[-2:])[-300:]
        raise ValueError(f"ncnn could not {doing} (error {status}). {said}".strip())


def _copy(mat: Any) -> Array:
    if mat.empty():  # A detection layer found no objects. It would give six numbers for each.
        return np.empty((1, 0, 6), np.float32)
    if getattr(mat, "n", 1) > 1:  # A reshape can move an axis into the batch.
        return np.array(mat.numpy(batch_index=0))
    return np.array(mat)[None]


def float_precision(layer: Any, options: Any, mask: int, x86: bool, converts_fp16: bool) -> str:
    """Return the precision in which a loaded layer holds its floats, by the rules of ncnn's `convert_layout`.

    A CPU that only `converts_fp16` keeps an InnerProduct's weights in it. On x86, no blob is ever in fp16.
    """
    fp16, bf16 = not mask & NO_FP16, not mask & NO_BF16
    if options.use_vulkan_compute and layer.support_vulkan:
        if bf16 and (options.use_bf16_storage or getattr(options, "use_bf16_packed", False)):
            return "bf16"
        return "fp16" if fp16 and (options.use_fp16_storage or options.use_fp16_packed) else "fp32"
    if bf16 and options.use_bf16_storage and layer.support_bf16_storage:
        return "bf16"
    able = (layer.support_fp16_storage and not x86) or (converts_fp16 and layer.type == "InnerProduct")
    return "fp16" if fp16 and options.use_fp16_storage and able else "fp32"


class NcnnSession(Session):
    def __init__(self, spec: Spec) -> None:
        import ncnn

        if not self.takes([tensor["shape"] for tensor in spec["inputs"]]):
            raise ValueError(
                "ncnn runs one sample at a time: each input needs a batch axis of 1 and then one to four axes, "
                "such as 1x3x224x224."
            )
        self.net, self.new_mat, self.gpu = ncnn.Net(), ncnn.Mat, None
        # ncnn's own default is fp16 everywhere. Without fp16 arithmetic, that only rounds dense layers' weights.
        has_fp16 = ncnn.cpu_support_arm_asimdhp()
        if spec["device"] == "gpu":
            index = _gpu_index(spec["options"])
            self.gpu = ncnn.get_gpu_info(index)
            self.net.set_vulkan_device(index)
            has_fp16 = not _is_software(self.gpu)
        precision = chosen_precision(spec["options"]) or ("f16" if has_fp16 else "f32")
        for name, value in switches(spec["device"], spec["options"], precision).items():
            setattr(self.net.opt, name, value)
        if self.gpu is not None and _is_software(self.gpu):
            self.net.opt.use_fp16_storage = False  # It hangs on lavapipe. Packed fp16 rounds the same values.
        self.net.opt.num_threads = spec["threads"]
        self._load(spec["path"])
        if self.gpu is not None and not self.net.opt.use_vulkan_compute:
            raise Unavailable(f"ncnn could not open {self.gpu.device_name()}, and would have run on the CPU.")
        self.inputs = [(tensor["tensor"], np.dtype(tensor["dtype"])) for tensor in spec["inputs"]]
        self.outputs = [tensor["tensor"] for tensor in spec["outputs"]]

    def _load(self, path: str) -> None:
        data = Path(path).read_bytes()
        self.text = ncnn_param.text_of(data)
        # From memory only if need be, since that parser's time grows with the square of the file's size.
        plain = self.text.encode() == data
        _require(self.net.load_param(path) if plain else self.net.load_param_mem(self.text), "load the layers")
        # A model without weights needs this call too. If it has some, the empty file makes it fail.
        weights = ncnn_param.weights_path(path)
        _require(self.net.load_model(weights if os.path.exists(weights) else os.devnull), "load the weights")

    def takes(self, shapes: Sequence[Sequence[int]]) -> bool:
        return all(2 <= len(shape) <= 5 and shape[0] == 1 for shape in shapes)

    def submit(self, inputs: list[Array]) -> None:
        self.results = []
        with self.net.create_extractor() as extractor:
            for (name, dtype), value in zip(self.inputs, inputs):
                # A Mat ignores strides and types. Its clone has aligned channels, and layers may overwrite it.
                sample = np.ascontiguousarray(value[0], dtype)
                _require(extractor.input(name, self.new_mat(sample).clone()), "take an input")
            for name in self.outputs:
                mat = self.new_mat()
                _require(extractor.extract(name, mat), "compute an output")
                self.results.append(_copy(mat))

    def read(self) -> list[Any]:
        return self.results

    def device(self) -> Fields:
        if self.gpu is None:
            return {"device": "CPU", "threads": self.net.opt.num_threads}
        version = self.gpu.api_version()
        api = f"Vulkan {version >> 22 & 127}.{version >> 12 & 1023}"
        return {"device": self.gpu.device_name(), "api": api, "software": _is_software(self.gpu)}

    def placement(self, inputs: list[Array]) -> Fields:
        """Return the placement. After loading, ncnn sends a layer to the GPU exactly if it has `support_vulkan`."""
        import ncnn

        x86 = platform.machine().lower() in ("x86_64", "amd64", "i686", "i386", "x86")
        converts_fp16 = bool(ncnn.cpu_support_x86_avx2() or ncnn.cpu_support_arm_vfpv4())
        layers = [each for each in zip(ncnn_param.layers_in(self.text), self.net.layers()) if each[0].type != "Input"]
        steps, heavy, light = [], [], []
        partition, was_there = -1, False
        for index, (written, loaded) in enumerate(layers):
            if written.type in NOT_WORK:
                continue
            there = self.gpu is None or loaded.support_vulkan
            if there and not was_there:
                partition += 1
            was_there = there
            steps.append(step(written.type, partition if there else None, index, written.name, written.heavy))
            precision = float_precision(loaded, self.net.opt, written.number(FEATURE_MASK), x86, converts_fp16)
            if written.heavy:
                heavy.append("int8" if written.computes_in_int8 else precision)
            else:
                light.append(precision)
        # Blobs that are narrowed between fp32 kernels limit the precision all the same.
        if set(heavy) <= {"fp32"}:
            heavy += [precision for precision in light if precision != "fp32"]
        return observed(steps, heavy or light)
