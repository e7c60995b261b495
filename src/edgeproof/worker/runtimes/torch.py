"""PyTorch, in eager mode. Its "file" is the description that `formats/torch.py` reads."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Sequence

from .. import missing
from ..messages import Kernel, Opaque, Spec
from .base import Array, Device, Fields, Session, Unavailable, kernel, observed, step
from .decoding import Decoder, chosen_rows, empty, example_inputs, step_inputs

FORMATS = ("torch",)
# `doctor` leaves it out: the interpreter that has PyTorch is only looked for once a source is named.
DEVICES = {"cpu": Device(options={"kernels": ("default", "plain")}, tuned=True, on_request=True, build_seconds=300)}
LIBRARY = "torch"
INSTALL = missing.pip_command("torch")


def probe(device: str) -> str:
    try:
        import torch
    except ImportError as error:
        raise Unavailable(f"PyTorch cannot be imported ({error}). {missing.advice(INSTALL)}") from None
    return f"torch {torch.__version__}"


def _description(spec: Spec) -> Opaque:
    return dict(json.loads(Path(spec["path"]).read_bytes()))


def build(spec: Spec, inputs: list[Array]) -> None:
    """Import the source's libraries, which takes seconds that are no part of loading a model."""
    from .torch_modules import import_libraries

    import_libraries(_description(spec)["source"])


def open(spec: Spec) -> Session:
    return TorchSession(spec)


def open_decoder(spec: Spec) -> Decoder:
    return TorchDecoder(spec)


class TorchSession(Session):
    def __init__(self, spec: Spec) -> None:
        import torch

        from . import torch_modules

        self._torch, self._modules = torch, torch_modules
        description = _description(spec)
        self._flat = torch_modules.load(description["source"])
        if spec["checking"]:  # A timed session is held to the outputs of a checked one.
            torch_modules.require_weights(self._flat, description["weights"])
        # The user's module may return a buffer that it writes again.
        self._copies = description["source"]["kind"] in ("script", "pt2")
        # After the load, since a script may set these too.
        torch.set_num_threads(spec["threads"])
        if spec["options"].get("kernels") == "plain":
            torch.backends.mkldnn.enabled = False
            torch.backends.nnpack.set_flags(False)
            torch.backends.mha.set_fastpath_enabled(False)
            torch.backends.cuda.enable_flash_sdp(False)  # Despite its name, it also governs the CPU's fused attention.

    def takes(self, shapes: Sequence[Sequence[int]]) -> bool:
        return True

    def submit(self, inputs: list[Array]) -> None:
        self._results = self.run(self._modules.as_tensors(inputs))

    def run(self, tensors: Sequence[Any]) -> Any:
        with self._torch.inference_mode():
            return self._flat(*tensors)

    def read(self) -> list[Any]:
        arrays = map(self._modules.as_array, self._results)
        return [each.copy() if self._copies else each for each in arrays]

    def device(self) -> Fields:
        return {"device": "CPU"}

    def placement(self, inputs: list[Array]) -> Fields:
        seen = self._modules.Observed(self._flat, self._modules.as_tensors(inputs))
        return observed([step(name, 0) for name in seen.operators], seen.kernels)

    def profile(self, inputs: list[Array], calls: int) -> list[list[Kernel]]:
        self.submit(inputs)
        return [self._profiled(inputs) for _ in range(calls)]

    def _profiled(self, inputs: list[Array]) -> list[Kernel]:
        tensors = self._modules.as_tensors(inputs)
        with self._torch.inference_mode(), self._torch.autograd.profiler.profile() as profiler:
            self._flat(*tensors)
        outermost = [each for each in profiler.function_events if each.cpu_parent is None]
        return [kernel(each.name.rpartition(":")[2], each.name, True, each.cpu_time_total) for each in outermost]


class TorchDecoder(Decoder):
    """A model of transformers, which takes and gives its cache last."""

    def __init__(self, spec: Spec) -> None:
        from . import torch_modules

        self.plain, self.decoder, self._modules = TorchSession(spec), spec["decoder"], torch_modules
        self.reset()

    def reset(self) -> None:
        self.past, self.cached = 0, self._modules.as_tensors(list(map(empty, self.decoder["caches"])))

    def forward(self, tokens: Array, rows: Sequence[int]) -> Array:
        given = self._modules.as_tensors(list(step_inputs(self.decoder, tokens, self.past).values()))
        logits, *self.cached = self.plain.run([*given, *self.cached])
        self.past += len(tokens)
        return chosen_rows(self._modules.as_array(logits), len(tokens), rows)

    def device(self) -> Fields:
        return self.plain.device()

    def placement(self, inputs: list[Array]) -> Fields:
        return {**self.plain.placement(example_inputs(self.decoder)), "cache": self.decoder["cache_type"]}
