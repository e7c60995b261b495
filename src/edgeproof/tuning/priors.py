"""What is worth trying, and in which order, by what is known of the model and the CPU before anything runs."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from edgeproof.formats.description import Model
from edgeproof.formats.graph import Node
from edgeproof.planning import routes
from edgeproof.schema.plan import Route
from edgeproof.schema.result import Machine
from edgeproof.schema.values import MAX_STREAMS, STATIC, Recipe

# Beside each route's defaults. ONNX Runtime's last level reorders channels, which can cost more than it gains.
OPTIONS = {
    "ort:cpu": [("optimize", "extended")],
    "ort:gpu": [("preferredLayout", "NCHW")],
    "ort:tensorrt": [("trt_fp16_enable", "1")],
    "ggml:cpu": [("flash_attention", "0"), ("cache", "q8_0")],
    "ggml:gpu": [("flash_attention", "0")],
    "openvino:cpu": [("precision", "f32"), ("precision", "bf16")],
}
SAFE_INT8 = ("safe_int8", "1")
EXACT_OPTIONS = [SAFE_INT8, ("precision", "f32"), ("use_tf32", "0")]
KERNELS = {"f32": "fp32", "bf16": "bf16"}
SEVEN_BITS = {"int8": "int8-7bit", "int8-dynamic": "int8-dynamic-7bit"}
EIGHT_BITS = {seven: eight for eight, seven in SEVEN_BITS.items()}
# As Linux names them, on x86 and on Arm.
DOT_PRODUCT = {"avx512_vnni", "avx_vnni", "amx_int8", "asimddp"}
BF16 = {"avx512_bf16", "amx_bf16", "bf16"}
FP16 = {"avx512_fp16", "asimdhp"}
DATA_DEPENDENT = re.compile(r"^(if|loop|while|non_?zero|where|compress|unique)$|non_?max|detection_?post", re.I)
# A kind of layer gets a recipe of its own from this share of the work.
NOTABLE_SHARE = 0.25
# A runtime folds a file's constants by itself, so a large file gains from a repair only if it has a known fault.
SMALL_BYTES = 20 * 10**6


def convolution_share(nodes: Sequence[Node]) -> float:
    """Return the convolutions' share of the MACs or, where those are unknown, of the layers with weights."""
    heavy = [node for node in nodes if node.precision]
    known = all(node.macs for node in heavy)
    work = [(node.macs or 0) if known else 1 for node in heavy]
    convolving = (each for node, each in zip(heavy, work, strict=True) if re.search("conv", node.type, re.I))
    return sum(convolving) / sum(work) if heavy else 0


def thread_counts(cores: int) -> tuple[int, ...]:
    return tuple(dict.fromkeys([*(2**power for power in range(cores.bit_length())), cores]))


def with_option(route: Route, key: str, value: str) -> Route:
    return replace(route, options={**route.options, key: value})


def may_saturate(recipe: Recipe | None, route: Route) -> bool:
    """Return whether a file's sums can overflow on this route, on an x86 CPU without VNNI."""
    return bool(recipe and recipe.precision in SEVEN_BITS and SAFE_INT8[0] in routes.device_of(route).options)


@dataclass(frozen=True)
class Priors:
    model: Model
    convolution_share: float
    machine: Machine
    routes: Sequence[Route]
    goal: str
    # The precisions that the user named.
    named: Sequence[Recipe] = ()
    # The formats that the winner may have, as a recipe names them. `model` is the ONNX export of a PyTorch source.
    formats: Sequence[str] = ("",)
    # Whether it is a language model with a cache.
    generates: bool = False

    def _format(self, recipe: Recipe | None) -> str:
        return (recipe and recipe.to) or self.model.format

    def _has(self, features: set[str]) -> bool:
        return bool(features & set(self.machine.cpu_features))

    @property
    def _convolves(self) -> bool:
        return self.convolution_share >= NOTABLE_SHARE

    @property
    def _multiplies(self) -> bool:
        return self.convolution_share <= 1 - NOTABLE_SHARE

    @property
    def time_may_vary(self) -> bool:
        """Whether the model's work can depend on the values of its input."""
        return any(DATA_DEPENDENT.search(operator.type) for operator in self.model.operators)

    @property
    def repair_may_gain(self) -> bool:
        faulty = any(note.code == "weights-as-inputs" for note in self.model.notes)
        return faulty or self.model.bytes < SMALL_BYTES or self.goal == "size" or Recipe("repaired") in self.named

    def recipes(self, can_calibrate: bool = True) -> list[Recipe]:
        """Return the lossy recipes that may win, the likeliest first.

        Where sums can overflow, they have 7-bit weights, which are as fast as 8 and right on every CPU.
        """
        found = (replace(each, to=to) for to in self.formats for each in self._precisions(to, can_calibrate))
        return list(filter(self.routes_for, found))

    def _precisions(self, to: str, can_calibrate: bool) -> list[Recipe]:
        if self.named:
            return [recipe for recipe in self.named if recipe.lossy]
        if self.generates:  # Decoding is bound by the bytes of the weights.
            return list(
                map(Recipe, ("q4_0", "q4_k_m", "q6_k", "q8_0") if self.model.gguf else ("int4", "int8-weights"))
            )
        readers = self._readers(to or self.model.format)
        accelerated = any(routes.device_of(route).accelerator for route in readers)
        # A CPU widens fp16 weights as it loads them, and a GPU narrows fp32 ones.
        halved = [Recipe("fp16")] * (self.goal == "size")
        if to == "ncnn":
            return halved
        if (to or self.model.format) != "onnx" and to != "openvino":
            return [Recipe("int8"), Recipe("int8-7bit"), Recipe("int8-dynamic"), *halved]
        found = []
        if self._convolves:
            found.append(Recipe("int8-7bit"))
        # Dynamic int8 makes convolutions several times slower. Smoothing costs no speed, and often saves the mending.
        if (self.convolution_share < 0.5 or self.goal == "size") and to != "openvino":
            found.append(Recipe("int8-dynamic-7bit", smoothed=can_calibrate and self._multiplies))
        # For matrix products, calibrated ranges gain over dynamic ones only where the products themselves are quick.
        only_static = not any(route.runtime == "ort" for route in readers)
        if not self._convolves and can_calibrate and (self._has(DOT_PRODUCT) or only_static):
            found.append(Recipe("int8-7bit", smoothed=True))
        if self.goal == "size" or accelerated or self._has(FP16):
            found.append(Recipe("fp16"))
        return found

    def routes_for(self, recipe: Recipe | None) -> list[Route]:
        """Return the routes on which a recipe may gain."""
        readers = self._readers(self._format(recipe))
        if recipe and "dynamic" in recipe.precision:  # OpenVINO computes it in float.
            return [route for route in readers if route.runtime != "openvino"] or readers
        if recipe and recipe.precision in STATIC and self._format(recipe) == "tflite" and not self.named:
            # LiteRT's sums cannot overflow, so it takes the more exact 8 bits.
            return [r for r in readers if may_saturate(Recipe("int8"), r) == (recipe.precision in EIGHT_BITS)]
        return readers

    def _readers(self, model_format: str) -> list[Route]:
        return [route for route in self.routes if model_format in routes.runtimes()[route.runtime].formats]

    def cures(self, recipe: Recipe | None, route: Route, in_int8: bool) -> Iterator[tuple[Recipe | None, Route]]:
        """Yield what may mend a runtime that gets a correct file wrong: 7-bit weights, and its more exact options."""
        has_seven_bits = recipe and (recipe.precision == "int8" or self._format(recipe) != "tflite")
        if recipe and has_seven_bits and may_saturate(recipe, route) and not route.options:
            yield replace(recipe, precision=SEVEN_BITS[recipe.precision]), route
        for key, value in EXACT_OPTIONS:
            if key in routes.device_of(route).options and key not in route.options and in_int8 == (key == SAFE_INT8[0]):
                yield recipe, with_option(route, key, value)

    def more_exact(self, recipe: Recipe, route: Route) -> Iterator[tuple[Recipe, Route]]:
        """Yield the versions of a recipe that may lose less at about the same speed, the likeliest first."""
        if "int8" not in recipe.precision or self.generates:
            return
        if self._format(recipe) != "tflite" and self._multiplies and not recipe.smoothed:
            yield (recipe := replace(recipe, smoothed=True)), route
        if recipe.precision in STATIC and not recipe.clipped:
            yield replace(recipe, clipped=True), route
        if recipe.precision in EIGHT_BITS and not self.named:
            wider = replace(recipe, precision=EIGHT_BITS[recipe.precision])
            unsafe = self.machine.saturates_int8 and may_saturate(wider, route)
            yield wider, with_option(route, *SAFE_INT8) if unsafe else route

    def other_options(self, route: Route, kernels: set[str]) -> Iterator[Route]:
        """Yield the route with each option that may speed up a candidate that runs on these kernels."""
        for key, value in OPTIONS.get(f"{route.runtime}:{route.device}", ()):
            if key == "precision":
                idle = (kernels and kernels <= {"int8", KERNELS[value]}) or (value == "bf16" and not self._has(BF16))
            else:
                idle = key == "optimize" and ("int8" in kernels or not self._convolves)
            if key not in route.options and not idle:
                yield with_option(route, key, value)

    def other_counts(self, route: Route, threads: Sequence[int]) -> Iterator[Route]:
        on_cpu = not routes.device_of(route).accelerator
        for count in threads if on_cpu else threads[:1]:
            yield replace(route, threads=count)
            if self.goal == "throughput" and routes.takes_streams(route):
                streams = [min(self.machine.cores // count, MAX_STREAMS)] if on_cpu else [2, 4]
                yield from (replace(route, threads=count, streams=each) for each in streams if each > 1)
