"""Preprocessing belongs to the variant: what is built into an IR, and what a plan sets for each."""

from pathlib import Path

import builders
import numpy as np
import pytest
from helpers import checked, feed, notes, refusal, verdicts
from PIL import Image

MEAN, STD = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]
KERNEL = np.random.default_rng(0).normal(size=(4, 3, 2, 2)).astype(np.float32)


@pytest.fixture
def network():
    Image.fromarray(np.random.default_rng(1).integers(0, 256, (16, 16, 3), np.uint8)).save("a.png")
    return builders.onnx_model("net.onnx", "(float[1,3,16,16] x) => (float[1,4,15,15] y) { y = Conv(x, k) }", k=KERNEL)


def converted(name, mean=None, std=None, reverse=False, record=None):
    openvino = pytest.importorskip("openvino")
    steps = openvino.preprocess.PrePostProcessor(openvino.Core().read_model("net.onnx"))
    steps.input().tensor().set_layout(openvino.Layout("NCHW"))
    if reverse:
        steps.input().preprocess().reverse_channels()
    if mean:
        steps.input().preprocess().mean(mean)
    if std:
        steps.input().preprocess().scale(std)
    model = steps.build()
    for key, value in (record or {}).items():
        model.set_rt_info(value, ["conversion_parameters", key])
    openvino.save_model(model, name, compress_to_fp16=False)
    return name


def agrees(ir, **settings):
    """Return whether the IR, run on what it is fed, gives what the network gives on what that is fed."""
    openvino = pytest.importorskip("openvino")
    names, options = ("net.onnx", ir), {"INFERENCE_PRECISION_HINT": "f32"}
    tensors = feed(*names, paths="a.png", **settings).sample(0)
    first, second = (
        openvino.compile_model(name, "CPU", options)(fed)[0] for name, fed in zip(names, tensors, strict=True)
    )
    return np.allclose(first, second, atol=1e-3)


RECORD = {"mean_values": "x[100,110,120]", "scale_values": "x[50,60,70]", "reverse_input_channels": "True"}


@pytest.mark.parametrize(
    ("steps", "flags"),
    [
        ({"mean": MEAN, "std": STD}, {"normalize": "imagenet"}),
        ({"mean": MEAN, "std": STD, "reverse": True}, {"normalize": "imagenet"}),
        ({"std": 255.0}, {"normalize": "unit"}),
        ({"std": 255.0, "reverse": True}, {"normalize": "unit", "bgr": True}),
        ({"reverse": True}, {"normalize": "imagenet"}),
        (
            {"mean": [100, 110, 120], "std": [50, 60, 70], "reverse": True, "record": RECORD},
            {"mean": (100, 110, 120), "std": (50, 60, 70)},
        ),
    ],
)
def test_what_is_built_in_is_not_done_twice(network, steps, flags):
    ir = converted("net.xml", **steps)
    assert agrees(ir) and agrees(ir, **flags)


def test_a_wrong_conversion_still_differs(network):
    assert not agrees(converted("signed.xml", 127.5, 127.5), normalize="imagenet")
    assert not agrees(converted("needless.xml", std=255.0), normalize="raw")
    assert not agrees(converted("untrue.xml", [100, 110, 120], [50, 60, 70], reverse=False, record=RECORD))


def test_values_that_are_taken_from_the_conversion_count_as_a_guess(network):
    ir = converted("net.xml", [100, 110, 120], [50, 60, 70], True, RECORD)
    assert "as built into net.xml" in notes(feed(network, ir, paths="a.png"))["normalization-guessed"]


def test_flags_reach_a_lone_file(network):
    ir, pixels = converted("net.xml", MEAN, STD), np.asarray(Image.open("a.png")).transpose(2, 0, 1)
    np.testing.assert_array_equal(feed(ir, paths="a.png").sample(0)[0][0][0], pixels)
    flagged = feed(ir, paths="a.png", normalize="unit", bgr=True)
    np.testing.assert_allclose(flagged.sample(0)[0][0][0], pixels[::-1] / 255, atol=1e-6)
    assert "the model normalizes them too" in flagged.describe_inputs(0)[0]


def plan(variants, more=""):
    Path("plan.toml").write_text(f'inputs = "a.png"\non = "ort:cpu"\n{more}\n[[model]]\nvariants = {variants}\n')
    return "plan.toml"


def test_a_plan_sets_each_variants_own(network):
    text = "(float[1,3,16,16] x) => (float[1,4,15,15] y) { y = Conv(x, k) }"
    builders.onnx_model("raw.onnx", text, k=KERNEL[:, ::-1] / 255)
    variants = '["net.onnx", "missing.onnx", { file = "raw.onnx", normalize = "0-255", bgr = true, resize = "crop" }]'
    result = checked(plan(variants, 'normalize = "unit"'))
    assert sorted(verdicts(result)) == ["pass", "pass", "unavailable"]
    assert result.groups[0].variants[1].inputs == ["x 1x3x16x16 float32, NCHW BGR, 0..255 (as given), cropped"]


def test_a_made_variant_has_the_baselines_own(network):
    result = checked(plan('[{ file = "net.onnx", normalize = "signed" }]', 'normalize = "raw"\nprecision = "fp16"'))
    assert ["-1..1 (as given)" in variant.inputs[0] for variant in result.groups[0].variants] == [True, True]


@pytest.mark.parametrize(
    ("table", "problem"),
    [
        ('{ normalize = "raw" }', "variant 1 has no file"),
        ('{ file = "net.onnx", roi = "0,0,9,9" }', "cannot set roi for itself"),
        ('{ file = "net.onnx", normalise = "raw" }', "unknown key 'normalise'"),
        ('{ file = "net.onnx", std = 0 }', "must be above 0"),
    ],
)
def test_a_mistake_in_a_variants_table_is_refused(table, problem):
    assert problem in refusal(checked, plan(f"[{table}]"))
