"""Runs the model. `load()` gives a function from a dict of inputs to a dict of outputs."""

# The inputs, as they were prepared for the checks:
#   x 1x8 float32
# Another processor may get other kernels, and other answers. There, check them with: edgeproof run plan.toml

import os
from pathlib import Path

import numpy as np

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime as ort

HERE = Path(__file__).parent
MODEL = str(HERE / 'twice.onnx')


def load():
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(MODEL, options, [('CPUExecutionProvider', {})])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, inputs)))


if __name__ == "__main__":
    sample = dict(np.load(HERE / 'sample.npz'))
    outputs = load()(sample)
    for name, value in outputs.items():
        print(repr(name), np.shape(value))
