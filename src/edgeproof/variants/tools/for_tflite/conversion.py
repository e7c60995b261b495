"""Converts a TFLite model to a lower precision, and ranks its layers by their sensitivity."""

import math
import os
import time
from collections.abc import Collection
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_quantizer import model_modifier, params_generator, qtyping, recipe_manager
from numpy.typing import NDArray

from ..ranges import Seen
from . import planning
from .graphs import Network, Runner, inputs_of, key, readers_of, restore_names, samples_of, use_keys, write
from .planning import FULL, MOVING, STATIC, balance, calibrate, convertible, has_one_scale, ranges, worth_it


def convert(
    model: dict[str, Any],
    out: str,
    precision: str,
    layers: list[str] | None,
    calibration: str | None,
    clipped: bool = False,
    smoothed: bool = False,
) -> list[str]:
    source = Source(model, precision, calibration, clipped, smoothed)
    chosen = source.layers
    if layers is not None:
        if unknown := sorted(set(layers) - set(source.names)):
            raise ValueError(f"it has no layer {unknown[0]}")
        wanted = set(layers)
        chosen = [k for k in chosen if source.names[k] in wanted]
    content, remarks = source.converted(chosen), []
    if precision == FULL:
        network = Network(content, source.subgraph)
        floats = _with_integer_ends(network)
        content, remarks = network.serialized(), [f"still in float: {', '.join(floats)}"] * bool(floats)
    write(out, content, source.content)
    return remarks


def _with_integer_ends(network: Network) -> list[str]:
    """Drop each input's QUANTIZE and each output's DEQUANTIZE. Return the kinds of operator that still take floats."""
    graph = network.graph
    for operator in list(graph.operators):
        kind, source, result = network.kind(operator), operator.inputs[0], operator.outputs[0]
        if kind == "QUANTIZE" and source in graph.inputs and len(readers_of(graph.operators, source)) == 1:
            end, inner = source, result
        elif kind == "DEQUANTIZE" and result in graph.outputs and not readers_of(graph.operators, result):
            end, inner = result, source
        else:
            continue
        if inner not in (*graph.inputs, *graph.outputs):
            # The end keeps its place and its name, to which the signature refers.
            network.tensors[end].type = network.tensors[inner].type
            network.tensors[end].quantization = network.tensors[inner].quantization
            graph.operators.remove(operator)
            for other in graph.operators:
                other.inputs, other.outputs = (
                    [end if k == inner else k for k in ks] for ks in (other.inputs, other.outputs)
                )
    floats = (op for op in graph.operators if any(network.dtype(k) == "float32" for k in inputs_of(op)))
    return sorted({network.kind(op) for op in floats} - {"QUANTIZE"})


class Source:
    """A float file to be converted to one precision. A layer is identified by the index of its first output."""

    def __init__(
        self, model: dict[str, Any], precision: str, calibration: str | None, clipped: bool, smoothed: bool
    ) -> None:
        if smoothed:
            raise ValueError("only ONNX files can be smoothed. In a TFLite file, int8 evens out the channels it can")
        self.content, self.subgraph = Path(model["path"]).read_bytes(), model.get("subgraph") or 0
        self.precision, self.clipped = precision, clipped
        self.network = Network(self.content, self.subgraph)
        self.names = self.network.names()
        self.layers = convertible(self.network, precision)
        self.seen: dict[int, Seen] = {}
        if not self.layers:
            raise ValueError(f"it has no convolution or matrix product that is still to be converted to {precision}")
        if precision in STATIC:
            if calibration is None:
                raise ValueError(f"{precision} needs samples to calibrate on")
            stat = os.stat(calibration)
            self.seen = calibrate(self.content, self.subgraph, calibration, (stat.st_mtime_ns, stat.st_size))
            unmeasured = self._unmeasured()
            self.layers = [k for k in self.layers if k not in unmeasured]

    def _unmeasured(self) -> set[int]:
        """Return the layers with a tensor that has no range, such as an attention mask that holds infinities."""
        network = self.network
        known = {*self.seen, *(op.outputs[0] for op in network.graph.operators if network.unpacks(op))}
        return {
            operator.outputs[0]
            for operator in network.graph.operators
            for k in (*inputs_of(operator), *(operator.outputs or []))
            if operator.outputs
            and network.dtype(k) == "float32"
            and k not in known
            and not (network.is_constant(k) and np.isfinite(network.values(k)).all())
        }

    def converted(self, layers: Collection[int]) -> bytes:
        network = Network(self.content, self.subgraph)
        chosen = set(layers)
        everything = [op for op in network.graph.operators if op.outputs and op.outputs[0] in chosen]
        operators = everything if self.precision == FULL else worth_it(network, chosen)
        if not operators:
            raise ValueError(f"none of the chosen layers would gain by {self.precision}")
        planning.unpack(network, operators)
        use_keys(network)
        statistics: dict[str, dict[str, Any]] = {}
        scaled: list[int] = []
        if self.precision in STATIC:
            seen = dict(self.seen)
            scaled = balance(network, {op.outputs[0] for op in operators}, seen)
            spans = ranges(network, operators, seen, self.precision, self.clipped)
            statistics = {key(self.subgraph, k): {"min": low, "max": high} for k, (low, high) in spans.items()}
        # The two steps of the quantizer's Quantizer class, which itself insists on a signature.
        generator = params_generator.ParamsGenerator(network.model)
        parameters = generator.generate_quantization_parameters(self._recipe(network, operators), statistics, False)
        content = model_modifier.ModelModifier(network.model).modify_model(parameters, None, False)
        result = Network(bytes(content), self.subgraph)
        if [tensor.type for tensor in result.tensors] == [tensor.type for tensor in network.tensors]:
            raise ValueError(f"the quantizer can convert none of the chosen layers to {self.precision}")
        restore_names(result, self.network, scaled)
        return result.serialized()

    def _recipe(self, network: Network, operators: list[Any]) -> Any:
        # The quantizer calls an operator by its outputs' names, each followed by a semicolon.
        pattern = f"^({'|'.join(key(self.subgraph, op.outputs[0]) for op in operators)});"
        recipe = recipe_manager.RecipeManager()
        for kind in {network.kind(op).replace("TRANSPOSE_CONV", "CONV_2D_TRANSPOSE") for op in operators}:
            if self.precision in STATIC:
                grain = "TENSORWISE" if has_one_scale(kind, self.precision) else "CHANNELWISE"
                recipe.add_static_config(pattern, kind, 8, 8, qtyping.QuantGranularity[grain])
            elif self.precision == "fp16":
                recipe.add_weight_only_config(pattern, kind, 16, algorithm_key="float_casting")
            else:
                recipe.add_dynamic_config(pattern, kind, 8)
        return recipe


# Ranking the layers by what converting each one alone does to the outputs.

MOST_SAMPLES = 32
FEWEST_SAMPLES = 3


def sensitivity(
    model: dict[str, Any],
    precision: str,
    calibration: str | None,
    seconds: float,
    clipped: bool = False,
    smoothed: bool = False,
) -> list[tuple[str, float]]:
    """Rank the layers by the harm that converting each alone does, the worst first.

    The harm is the outputs' noise power over their signal power. When time is short, neighbours share one trial.
    """
    deadline = time.monotonic() + seconds
    if calibration is None:
        raise ValueError("ranking its layers needs samples")
    source = Source(model, precision, calibration, clipped, smoothed)
    # What only moves values follows the layer that it moves them to.
    moving = {op.outputs[0] for op in source.network.graph.operators if source.network.kind(op) in MOVING}
    layers, followers = [k for k in source.layers if k not in moving], [k for k in source.layers if k in moving]
    if not layers:
        return []
    trials = _Trials(source, calibration, (deadline - time.monotonic()) / len(layers) / 2)
    harms = dict.fromkeys(layers, 0.0)

    def measure(group: list[int]) -> None:
        harms.update(dict.fromkeys(group, trials.harm(group + followers) / len(group)))

    measure(layers[:1])
    rest = layers[1:]
    affordable = max((deadline - time.monotonic()) / trials.seconds, 1)
    # Half of the time goes to a look at everything, and half to a closer look at the worst.
    size = 1 if affordable >= len(rest) else math.ceil(2 * len(rest) / affordable)
    groups = [rest[start : start + size] for start in range(0, len(rest), size)]
    for number, group in enumerate(groups):
        if time.monotonic() + trials.seconds > deadline:
            groups[number:] = [rest[number * size :]]
            measure(groups[-1])
            break
        measure(group)
    while (groups := [g for g in groups if len(g) > 1]) and time.monotonic() + 2 * trials.seconds < deadline:
        worst = max(groups, key=lambda group: harms[group[0]] * len(group))
        groups.remove(worst)
        for half in (worst[: len(worst) // 2], worst[len(worst) // 2 :]):
            measure(half)
            groups.append(half)
    return [(source.names[k], harms[k]) for k in sorted(harms, key=lambda k: -harms[k])]


class _Trials:
    def __init__(self, source: Source, calibration: str, seconds_each: float) -> None:
        self._source, self._graph = source, source.network.graph
        self._spent: list[float] = []
        with np.load(calibration, allow_pickle=False) as archive:
            count = len(archive.files) // len(self._graph.inputs)
        spread = list(islice(samples_of(source.network, calibration), 0, None, math.ceil(count / MOST_SAMPLES)))
        runner = Runner(source.content, source.subgraph)
        self._outputs(runner, spread[0])
        start = time.monotonic()
        self._outputs(runner, spread[0])
        wanted = max(int(seconds_each / max(time.monotonic() - start, 1e-6)), FEWEST_SAMPLES)
        self._samples = spread[:: math.ceil(len(spread) / wanted)]
        self._right = [self._outputs(runner, sample) for sample in self._samples]

    @property
    def seconds(self) -> float:
        """The mean duration of one trial."""
        return max(sum(self._spent) / len(self._spent), 1e-6)

    def harm(self, layers: list[int]) -> float:
        start = time.monotonic()
        runner = Runner(self._source.converted(layers), self._source.subgraph)
        noise, signal = np.zeros((2, len(self._graph.outputs)))
        for sample, answers in zip(self._samples, self._right, strict=True):
            for k, (found, right) in enumerate(zip(self._outputs(runner, sample), answers, strict=True)):
                signal[k] += np.square(right).sum()
                noise[k] += np.square(found - right if found.shape == right.shape else right).sum()
        self._spent.append(time.monotonic() - start)
        return float(np.mean(noise / np.where(signal > 0, signal, 1)))

    def _outputs(self, runner: Runner, sample: Any) -> list[NDArray[np.float64]]:
        runner.run(self._graph.inputs, sample)
        return [np.nan_to_num(runner.read(k).astype(np.float32)).astype(np.float64) for k in self._graph.outputs]
