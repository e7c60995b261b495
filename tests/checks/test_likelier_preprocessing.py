"""A better preprocessing than the guess is suggested, and only a clearly better one."""

from pathlib import Path

import builders
import numpy as np
import pytest
from helpers import checked, notes
from PIL import Image

import edgeproof
from edgeproof.execute.checking.likelier_preprocessing import Answers, best_other, is_clearly_better

COLOURS = np.random.default_rng(3).integers(0, 256, (10, 3))


def nearest_colour(expected):
    """Write a classifier of ten colours, given as the values that it expects for them, and an image of each."""
    text = """(float[1,3,4,4] x) => (float[1,10] logits) {
        colour = ReduceMean<axes = [2, 3], keepdims = 0>(x)
        logits = Gemm(colour, w, b)
    }"""
    for number, colour in enumerate(COLOURS):
        Path(f"p/{number}").mkdir(parents=True)
        Image.new("RGB", (4, 4), tuple(colour)).save(f"p/{number}/a.png")
    sharpness = 30 / expected.var()
    w, b = np.float32(2 * sharpness * expected.T), np.float32(-sharpness * (expected**2).sum(1))
    return builders.onnx_model("m.onnx", text, w=w, b=b)


@pytest.mark.parametrize(
    ("expected", "flags"),
    [(COLOURS[:, ::-1] / 127.5 - 1, "--normalize signed --bgr:"), (COLOURS / 255, None)],
)
def test_the_labels_name_the_flags(expected, flags):
    result = checked(nearest_colour(expected), inputs="p", labels="folders", on="ort:cpu")
    found = notes(result.groups[0]).get("preprocessing-likelier")
    assert (flags in found and "10 of 10" in found) if flags else found is None


def test_tune_names_the_flags_too():
    model = nearest_colour(COLOURS[:, ::-1] / 127.5 - 1)
    # The confirmation gets only a part of the samples, and no copies.
    for number, colour in enumerate(COLOURS):
        for change in (1, 2, 3):
            Image.new("RGB", (4, 4), tuple(colour ^ change)).save(f"p/{number}/{change}.png")
    result = edgeproof.tune(model, inputs="p", labels="folders", on="ort:cpu", threads=1, precision="fp16")
    assert "The model does better with --normalize signed --bgr:" in result.groups[0].advice


def test_confidence_counts_only_with_varied_answers():
    unsure, varied = Answers(np.eye(10) * 0.3 + 0.07, None), Answers(np.eye(10) * 0.9 + 0.01, None)
    always_the_same = Answers(np.eye(10)[[4] * 10], None)
    assert best_other(unsure, [always_the_same, varied]) == 1
    assert is_clearly_better(varied, unsure) and not is_clearly_better(always_the_same, unsure)


def test_one_answer_for_all_is_not_favoured_by_labels_of_one_class():
    truth = np.full(10, 4)
    assert not is_clearly_better(Answers(np.eye(10)[truth], truth), Answers(np.full((10, 10), 0.1), truth))
