"""XNNPACK, slowed by the share in SLOWED_BY. The route stays the same, as it does after a runtime's upgrade."""

import os
import time

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from edgeproof.worker.runtimes.base import Device

FORMATS = ("tflite",)
DEVICES = {"cpu": Device()}
LIBRARY = "ai_edge_litert"
INSTALL = "pip install ai-edge-litert"


def probe(device: str) -> str:
    return "slowed"


def open(spec: dict) -> "Session":
    return Session(spec)


class Session:
    def __init__(self, spec: dict) -> None:
        self.share = float(os.environ["SLOWED_BY"])
        self.interpreter = Interpreter(model_path=spec["path"], num_threads=spec["threads"])
        self.interpreter.allocate_tensors()
        self.inputs = [each["index"] for each in self.interpreter.get_input_details()]
        self.outputs = [each["index"] for each in self.interpreter.get_output_details()]

    def submit(self, inputs: list[np.ndarray]) -> None:
        started = time.perf_counter()
        for index, value in zip(self.inputs, inputs, strict=True):
            self.interpreter.set_tensor(index, value)
        self.interpreter.invoke()
        self.answers = [self.interpreter.get_tensor(index) for index in self.outputs]
        until = started + (time.perf_counter() - started) * (1 + self.share)
        while time.perf_counter() < until:
            pass

    def read(self) -> list[np.ndarray]:
        return self.answers

    def reset(self) -> None:
        pass

    def placement(self, inputs: list[np.ndarray]) -> dict:
        return {"evidence": "unknown"}
