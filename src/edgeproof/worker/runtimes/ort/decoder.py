"""A language model on ONNX Runtime. Its cache stays on the device, and is bound from one step to the next."""

from __future__ import annotations

from typing import Any, Sequence

from ...messages import Spec
from ..base import Array, Fields
from ..decoding import Decoder, chosen_rows, empty, example_inputs, step_inputs
from . import providers
from .session import OrtSession


class OrtDecoder(Decoder):
    def __init__(self, spec: Spec, plain: OrtSession) -> None:
        from onnxruntime import OrtValue

        if plain.provider.replays:
            raise ValueError("a CUDA graph cannot replay a cache that grows. Leave that option out.")
        self.plain, self.decoder, provider = plain, spec["decoder"], plain.provider
        self.where = provider.memory or "cpu", provider.number if provider.memory else 0
        # GroupQueryAttention appends in place, if its past and its present are one buffer of the full length.
        self.in_place = self.decoder["in_place"] and provider.name in (providers.CPU, providers.CUDA)
        length, home = (self.decoder["context"], self.where) if self.in_place else (0, ("cpu", 0))
        self.first = [OrtValue.ortvalue_from_numpy(empty(each, length), *home) for each in self.decoder["caches"]]
        self.binding = plain.session.io_binding()
        self.reset()

    def reset(self) -> None:
        self.past = 0
        self._bind_past(self.first)
        self.binding.bind_output(self.decoder["logits"])
        for cache, value in zip(self.decoder["caches"], self.first) if self.in_place else ():
            self.binding.bind_ortvalue_output(cache["present"], value)

    def _bind_past(self, values: Sequence[Any]) -> None:
        for cache, value in zip(self.decoder["caches"], values):
            self.binding.bind_ortvalue_input(cache["past"], value)

    def forward(self, tokens: Array, rows: Sequence[int]) -> Array:
        binding, inputs = self.binding, step_inputs(self.decoder, tokens, self.past)
        for name, value in inputs.items():
            binding.bind_cpu_input(name, value)
        # Bound anew, since their sizes change.
        binding.bind_output(self.decoder["logits"])
        for cache in () if self.in_place else self.decoder["caches"]:
            binding.bind_output(cache["present"], *self.where)
        self.plain.session.run_with_iobinding(binding)
        self.outputs = binding.get_outputs()
        if not self.in_place:
            self._bind_past(self.outputs[1:])
        self.past += len(tokens)
        return chosen_rows(self.outputs[0].numpy(), len(tokens), rows)

    def device(self) -> Fields:
        return self.plain.device()

    def placement(self, inputs: list[Array]) -> Fields:
        return {**self.plain.placement(example_inputs(self.decoder)), "cache": self.decoder["cache_type"]}
