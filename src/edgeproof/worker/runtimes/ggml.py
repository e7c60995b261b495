"""llama.cpp, on the CPU and on a GPU."""

from __future__ import annotations

import ctypes
import os
import re
from ctypes import c_int, c_void_p
from typing import Mapping, Sequence

import numpy as np

from ..drivers import llama, vulkan
from ..messages import Spec
from .base import SWITCH, Array, Device, Fields, Session, Span, Unavailable
from .decoding import Decoder

OPTIONS: Mapping[str, tuple[str, ...] | Span] = {
    "library": (),
    "cache": tuple(llama.TYPES),
    "flash_attention": SWITCH,
    "repack": SWITCH,
}
FORMATS = ("gguf",)
DEVICES = {
    "cpu": Device(options=OPTIONS, tuned=True, on_request=True),
    "gpu": Device(options={**OPTIONS, "index": (), "layers": Span(1, 9999)}, accelerator=True, on_request=True),
}
LIBRARY = llama.PACKAGE
INSTALL = llama.INSTALL
ALL_LAYERS = 9999
# With all layers on a GPU, the CPU still looks up the tokens.
LEAST_SPLITS = 2


def is_installed() -> bool:
    return llama.find(None) is not None


def probe(device: str) -> str:
    return "llama.cpp"  # A route may name its own library, so only a session knows the version.


def describe() -> dict[str, str]:
    library = library_for("cpu", {})
    return {"runtime": library.version, "device": " ".join(library.features)}


def present() -> dict[str, str]:
    return {"gpu": ""} if vulkan.has_real_gpu() and llama.library(None).gpus() else {}


def memory_in_use(spec: Spec) -> dict[str, int]:
    return vulkan.memory_in_use() if spec["device"] == "gpu" else {}


def library_for(device: str, options: Mapping[str, str]) -> llama.Library:
    if device == "cpu":
        os.environ["GGML_DISABLE_VULKAN"] = "1"
    elif vulkan.devices() and not vulkan.has_real_gpu():  # It leaves out a software device unless that is named.
        os.environ.setdefault("GGML_VK_VISIBLE_DEVICES", "0")
    return llama.library(options.get("library"))


def open(spec: Spec) -> Session:
    raise ValueError("a GGUF file runs only beside other language models with a cache.")


def open_decoder(spec: Spec) -> Decoder:
    return GgmlDecoder(spec)


def _gpu(library: llama.Library, index: str) -> llama.Gpu:
    gpus = library.gpus()
    if not gpus:
        cause = "It may be built without Vulkan (-DGGML_VULKAN=ON)." if vulkan.devices() else vulkan.why_no_device()
        raise Unavailable(f"{library.path} finds no GPU, and would have run on the CPU. {cause}")
    if not index.isdecimal() or int(index) >= len(gpus):
        raise Unavailable(f"llama.cpp has no GPU with index={index}: it finds {len(gpus)}, counted from 0.")
    return gpus[int(index)]


class GgmlDecoder(Decoder):
    def __init__(self, spec: Spec) -> None:
        options, context = spec["options"], spec["decoder"]["context"]
        library = self.library = library_for(spec["device"], options)
        self.gpu = _gpu(library, options.get("index", "0")) if spec["device"] == "gpu" else None
        layers = int(options.get("layers", ALL_LAYERS)) if self.gpu else 0
        repacks = options.get("repack") != "0"
        model = library.load(spec["path"], self.gpu, n_gpu_layers=layers, use_extra_bufts=repacks)
        settings = library.parameters("context")
        settings.n_ctx, settings.n_batch = context, max(context, settings.n_batch)
        settings.n_threads = settings.n_threads_batch = spec["threads"]
        settings.type_k = settings.type_v = llama.TYPES[options.get("cache", "f16")]
        settings.flash_attn_type = int(options.get("flash_attention", settings.flash_attn_type))
        self.context = library.call("llama_init_from_model", c_void_p, model, settings)
        if not self.context:
            raise library.failure("make its cache")
        self.log, self.weights = "".join(library.lines), spec["decoder"]["precision"]
        self.threads = library.call("llama_n_threads", c_int, self.context)
        vocabulary = library.call("llama_model_get_vocab", c_void_p, model)
        self.classes = library.call("llama_vocab_n_tokens", c_int, vocabulary)
        self.tokens, self.wanted = np.zeros(context, np.int32), np.zeros(context, np.int8)
        # Without positions, it goes on from the end of its cache.
        self.batch = library.struct("llama_batch")(token=self.tokens.ctypes.data, logits=self.wanted.ctypes.data)
        self.decode, self.logits = library.function("llama_decode", c_int), library.logits()

    def reset(self) -> None:
        memory = self.library.call("llama_get_memory", c_void_p, self.context)
        self.library.call("llama_memory_clear", None, memory, ctypes.c_bool(False))

    def forward(self, tokens: Array, rows: Sequence[int]) -> Array:
        count = self.batch.n_tokens = len(tokens)
        self.tokens[:count], self.wanted[:count] = tokens, 0
        self.wanted[rows] = 1
        if self.decode(self.context, self.batch):
            raise self.library.failure("run the tokens")
        return np.ctypeslib.as_array(self.logits(self.context), (len(rows), self.classes))

    def device(self) -> Fields:
        found = {"runtime": self.library.version, "build_features": self.library.features}
        if self.gpu is None:
            return {**found, "device": "CPU", "threads": self.threads}
        software = bool(vulkan.SOFTWARE.search(self.gpu.name))
        return {**found, "device": self.gpu.name, "api": self.gpu.api, "software": software}

    def placement(self, inputs: list[Array]) -> Fields:
        """Return what the library logged as it loaded. Its operators are layers here."""
        cache = sorted(set(re.findall(r"\b[KV] \((\w+)\):", self.log)))
        found = {"evidence": "observed", "kernels": {self._arithmetic(): 1}, "cache": "+".join(cache) or None}
        if self.gpu is None:
            return found
        layers = re.search(r"offloaded (\d+)/(\d+) layers", self.log)
        # The last number is that for one token.
        splits = re.search(r"graph splits\s*=.*?(\d+)(?: \(with bs=1\))?\s*$", self.log, re.M)
        if not layers or not splits:
            return {**found, "evidence": "unknown", "reason": "This build does not log its layers and splits."}
        there, count, parts = int(layers.group(1)), int(layers.group(2)), int(splits.group(1))
        left = {"layer": count - there} if there < count else {"graph split": parts - LEAST_SPLITS}
        left = {name: number for name, number in left.items() if number > 0}
        return {**found, "ops": count, "ops_on_device": there, "partitions": parts, "left_over": left}

    def _arithmetic(self) -> str:
        """Return what its matrix products compute in. On a CPU they round their input to suit the weights."""
        if "q" in self.weights:
            return "fp16" if self.gpu else "int8"
        if "bf16" in self.weights:
            return "bf16"
        return "fp16" if self.gpu or ("fp16" in self.weights and "FP16_VA" in self.library.features) else "fp32"
