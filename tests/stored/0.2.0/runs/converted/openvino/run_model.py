"""Runs the model. `load()` gives a function from a dict of inputs to a dict of outputs."""

# The inputs, as they were prepared for the checks:
#   x 1x8 float32
# Another processor may get other kernels, and other answers. There, check them with: edgeproof run SOURCE FILE --inputs PATH

import os
from pathlib import Path

import numpy as np

from functools import cache

os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
import openvino as ov


@cache
def compiled(shapes):
    core = ov.Core()
    model = core.read_model(MODEL)
    return core.compile_model(model, 'CPU', {'PERFORMANCE_HINT': 'LATENCY', 'INFERENCE_NUM_THREADS': 1, 'INFERENCE_PRECISION_HINT': 'f32', 'KV_CACHE_PRECISION': 'f32'})


HERE = Path(__file__).parent
MODEL = str(HERE / 'twice.xml')


def load():
    inputs, outputs = ['x'], ['y']
    measured = ((1, 8),)  # -1 takes any size.
    request_for = cache(lambda shapes: compiled(shapes).create_infer_request())
    request_for(measured)

    def run(values):
        arrays = [values[name] for name in inputs]
        # Other shapes than the measured ones are compiled on first use.
        sizes = (zip(own, np.shape(array)) for own, array in zip(measured, arrays))
        shapes = tuple(tuple(-1 if own == -1 else size for own, size in each) for each in sizes)
        return dict(zip(outputs, request_for(shapes).infer(arrays).to_tuple()))

    return run


if __name__ == "__main__":
    sample = dict(np.load(HERE / 'sample.npz'))
    outputs = load()(sample)
    for name, value in outputs.items():
        print(repr(name), np.shape(value))
