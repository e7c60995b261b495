"""The slips that a designer makes in a model of a layer, and what is said about each."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import quantized
from helpers import checked, cli

import edgeproof
from edgeproof.devices.accel.replay import read_vector
from edgeproof.devices.accel.runtime import session

pytestmark = pytest.mark.usefixtures("delegate")


def padded_with_zeros(layer, x):
    wider = np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    return replace(layer, input_shape=wider.shape, padding=(0, 0)).reference(wider)


def one_lane(layer, x):
    return replace(layer, bias=layer.bias + np.int32(np.arange(8) == 5) * 99_999).reference(x)


def unclamped(layer, x):
    return replace(layer, act_min=int(np.iinfo(x.dtype).min)).reference(x)


SLIPS = {
    "read padding": padded_with_zeros,
    "one channel": one_lane,
    "the clamp": unclamped,
    "output_zero": lambda layer, x: replace(layer, output_zero=layer.output_zero + 1).reference(x),
    "the rounding": lambda layer, x: replace(layer, rounding="single").reference(x) ^ (layer.reference(x) % 7 == 3),
    "the layout": lambda layer, x: layer.reference(x).transpose(0, 3, 1, 2).reshape(layer.output_shape),
    "never written": lambda layer, x: ~layer.reference(x),
}
FAILURES = {
    "which is NHWC": lambda layer, x: layer.reference(x).transpose(0, 3, 1, 2),
    "Cast to layer.filter.dtype": lambda layer, x: np.full(
        layer.output_shape, 200 if x.dtype == np.int8 else -1
    ).astype(np.uint8 if x.dtype == np.int8 else np.int8),
    "Clamp to act_min": lambda layer, x: layer.reference(x).astype(int) + 300,
    "return layer.reference(input)": lambda layer, x: NotImplemented,
    "It has number, operator, kind": lambda layer, x: layer.weights,
    "whole numbers": lambda layer, x: layer.requantize(np.full(layer.output_shape, 0.5)),
}
CHOSEN = []


def chosen(layer, x):
    return CHOSEN[-1](layer, x)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_each_slip_is_named(dtype):
    net = quantized.Net(0, (1, 12, 12, 4), dtype)
    edgeproof.accel_dump(net.save("m.tflite", net.convolve(net.start, 8)), out="v")
    vector, low = read_vector(Path("v/layer-000.npz")), int(np.iinfo(dtype).min)
    layer = replace(vector.layer, input_zero=low + 100, output_zero=low + 128, act_min=low + 128, act_max=low + 255)
    spec = {"device": "python", "options": {"function": f"{__name__}:chosen"}, "threads": 1}

    def said(function):
        CHOSEN.append(function)
        return session.replay(spec, vars(layer), vector.input, layer.reference(vector.input))

    for words, function in SLIPS.items():
        assert words in said(function)["hint"]
    for words, function in FAILURES.items():
        assert words in said(function)["message"]
    assert said(lambda layer, x: layer.reference(x))["hint"] == said(lambda layer, x: layer.reference(~x))["hint"] == ""


def test_replay_shows_what_the_function_prints_and_counts_each_outcome():
    edgeproof.accel_dump(quantized.small_model(), out="v")
    Path("mine.py").write_text(
        "def f(layer, x):\n    print('at', layer.number)\n"
        "    return [layer.reference(x), ~layer.reference(x), None][layer.number]"
    )
    printed = " ".join(cli("accel", "replay", "v", "--on", "accel:python,function=mine:f").stdout.split())
    assert (
        "layer-002.npz at 2" in printed
        and "1 passed; 1 differed, in 128 values (places are NHWC); 1 did not" in printed
    )


def test_a_crash_after_a_wrong_layer_still_names_it():
    Path("mine.py").write_text(
        "import os\ndef f(layer, x): return os.abort() if layer.number == 2 else layer.reference(x) ^ layer.number"
    )
    (row,) = checked(quantized.small_model(), on="accel:python,function=mine:f,check=1").rows
    assert row.status == "crashed" and "Layer 1 (operator 1, DEPTHWISE_CONV_2D) had differed" in row.notes[0].message
