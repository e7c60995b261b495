"""Makes a file of lower precision."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_quantizer import model_modifier, params_generator, recipe_manager

from . import weights
from .calibrating import Seen, calibrate
from .choosing import STATIC, WEIGHTED, convertible
from .naming import key, restore_names, use_keys
from .network import Network, write


def convert(model: dict[str, Any], out: str, precision: str, layers: list[str] | None, calibration: str | None) -> None:
    source = Source(model, precision, calibration)
    chosen = source.layers
    if layers is not None:
        if unknown := sorted(set(layers) - set(source.names)):
            raise ValueError(f"it has no layer {unknown[0]}")
        wanted = set(layers)
        chosen = [k for k in chosen if source.names[k] in wanted]
    if not chosen:
        raise ValueError(f"none of the chosen layers can be converted to {precision} with any gain")
    write(out, source.converted(chosen), source.content)


class Source:
    """A float file on its way to one precision. Layers go by the index of their first output."""

    def __init__(self, model: dict[str, Any], precision: str, calibration: str | None) -> None:
        self.content, self.subgraph = Path(model["path"]).read_bytes(), model.get("subgraph") or 0
        self.precision = precision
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

    def converted(self, layers: Collection[int]) -> bytes:
        network, chosen = Network(self.content, self.subgraph), set(layers)
        operators = [op for op in network.graph.operators if op.outputs and op.outputs[0] in chosen]
        weights.unpack(network, operators)
        use_keys(network)
        ranges = self._ranges(network, operators) if self.precision in STATIC else None
        generator = params_generator.ParamsGenerator(network.model)
        parameters = generator.generate_quantization_parameters(self._recipe(chosen), ranges, False)
        content = model_modifier.ModelModifier(network.model).modify_model(parameters, None, False)
        result = Network(bytes(content), self.subgraph)
        if all(result.dtype(k) == network.dtype(k) for k in range(len(network.tensors))) and len(result.tensors) == len(
            network.tensors
        ):
            raise ValueError(f"the quantizer can convert none of the chosen layers to {self.precision}")
        restore_names(result, self.network)
        return result.serialized()

    def _recipe(self, layers: Collection[int]) -> Any:
        # The quantizer calls an operator by its outputs' names, each followed by a semicolon.
        pattern = f"^({'|'.join(key(self.subgraph, k) for k in layers)});"
        recipe = recipe_manager.RecipeManager()
        for kind in ["CONV_2D_TRANSPOSE" if k == "TRANSPOSE_CONV" else k for k in self._kinds(layers)]:
            if self.precision in STATIC:
                recipe.add_static_config(pattern, kind, 8, 8)
            elif self.precision == "fp16":
                recipe.add_weight_only_config(pattern, kind, 16, algorithm_key="float_casting")
            else:
                recipe.add_dynamic_config(pattern, kind, 8)
        return recipe

    def _kinds(self, layers: Collection[int]) -> set[str]:
        return {self.network.kind(op) for op in self.network.graph.operators if op.outputs and op.outputs[0] in layers}

    def _ranges(self, network: Network, operators: list[Any]) -> dict[str, dict[str, Any]]:
        spans: dict[int, tuple[Any, Any]] = {
            k: (np.array([seen.low], np.float32), np.array([seen.high], np.float32)) for k, seen in self.seen.items()
        }
        for operator in operators:
            if network.kind(operator) in WEIGHTED and network.is_constant(operator.inputs[1]):
                limit = weights.limits(network, operator, 63 if self.precision == "int8-7bit" else 127)
                spans[operator.inputs[1]] = -limit, limit
        return {key(self.subgraph, k): {"min": low, "max": high} for k, (low, high) in spans.items()}
