"""A model for which a search must keep some layers in float."""

import numpy as np
from builders import onnx_model
from helpers import saved


def with_a_touchy_layer():
    """Its second layer takes the difference of two large, nearly equal values, which 8 bits cannot hold."""
    dice = np.random.default_rng(0)
    mixing = [dice.normal(size=(64, 64)).astype(np.float32) / 8 for _ in range(4)]
    spread = np.concatenate([np.eye(64), np.zeros((64, 1))], axis=1).astype(np.float32)
    text = """(float[n,64] x) => (float[n,64] y) {
        a = Gemm(x, spread, offset)  b = Gemm(a, gather)
        c = Gemm(b, w0)  d = Gemm(c, w1)  e = Gemm(d, w2)  y = Gemm(e, w3)
    }"""
    gather = np.concatenate([np.eye(64), -np.ones((1, 64))]).astype(np.float32)
    weights = {"spread": spread, "gather": gather, "offset": np.full(65, 512, np.float32)}
    # Without tails, so that four samples calibrate it.
    saved("x.npy", dice.uniform(-1, 1, (20, 64)).astype(np.float32))
    return onnx_model("my model.onnx", text, **weights, **{f"w{k}": each for k, each in enumerate(mixing)})
