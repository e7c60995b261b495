"""Makes a file of lower precision."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_quantizer import model_modifier, params_generator, recipe_manager

from . import weights
from .balancing import balance
from .calibrating import Seen, calibrate
from .choosing import STATIC, convertible, worth_it
from .naming import key, restore_names, use_keys
from .network import Network, inputs_of, write
from .ranges import ranges


def convert(model: dict[str, Any], out: str, precision: str, layers: list[str] | None, calibration: str | None) -> None:
    source = Source(model, precision, calibration)
    chosen = source.layers
    if layers is not None:
        if unknown := sorted(set(layers) - set(source.names)):
            raise ValueError(f"it has no layer {unknown[0]}")
        wanted = set(layers)
        chosen = [k for k in chosen if source.names[k] in wanted]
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
            unmeasured = self._unmeasured()
            self.layers = [k for k in self.layers if k not in unmeasured]

    def _unmeasured(self) -> set[int]:
        """The layers with a tensor that has no range, such as an attention mask that holds infinities."""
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
        operators = worth_it(network, set(layers))
        if not operators:
            raise ValueError(f"none of the chosen layers would gain by {self.precision}")
        weights.unpack(network, operators)
        use_keys(network)
        statistics: dict[str, dict[str, Any]] = {}
        scaled: list[int] = []
        if self.precision in STATIC:
            seen = dict(self.seen)
            scaled = balance(network, {op.outputs[0] for op in operators}, seen)
            spans = ranges(network, operators, seen, 63 if self.precision == "int8-7bit" else 127)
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
                recipe.add_static_config(pattern, kind, 8, 8)
            elif self.precision == "fp16":
                recipe.add_weight_only_config(pattern, kind, 16, algorithm_key="float_casting")
            else:
                recipe.add_dynamic_config(pattern, kind, 8)
        return recipe
