"""Tasks, readings and pairing where each sample has a shape of its own."""

from pathlib import Path

import builders
import numpy as np
import pytest
from helpers import checked, notes, refusal, saved, verdicts

from edgeproof.checks.tasks import TASKS
from edgeproof.checks.tasks.base import Evidence, Sample
from edgeproof.checks.tasks.detection.units import size_in_box_units, unpadded_part
from edgeproof.checks.tasks.regression import column_axis
from edgeproof.checks.values import Tolerance, differences, find_padding, padding_ids
from edgeproof.formats.description import Tensor
from edgeproof.schema.plan import Checking

RNG = np.random.default_rng(0)


def evidence(samples, images=(), guessing=True, made_by=None, **more):
    tensors = [Tensor(name, name, value.dtype.name, None, made_by=made_by) for name, value in samples[0].items()]
    return Evidence(tensors, samples, images[0] if images else None, Checking(), guessing, images=images, **more)


def guessed(*arguments, **keywords):
    found = evidence(*arguments, **keywords)
    return next(filter(None, (kind.fit(found) for kind in TASKS.values())))


def arrays(values, dtype=np.float32):
    Path("arrays").mkdir()
    for k, value in enumerate(values):
        saved(f"arrays/{k:03}.npy", np.asarray(value, dtype))
    return "arrays"


def passing_on(name, shape, output="y", body="Identity(x)", out_shape=None, **weights):
    text = f"(float[{shape}] x) => (float[{out_shape or shape}] {output}) {{ {output} = {body} }}"
    return builders.onnx_model(name, text, **weights)


def yunet(height, width):
    """One face, at the second cell of the second row of stride 16."""
    sample = {}
    for stride in (8, 16, 32):
        for name, columns, value in (("cls", 1, 0.64), ("obj", 1, 0.01), ("bbox", 4, 0.5), ("kps", 10, 0.5)):
            cells = (height // stride) * (width // stride)
            sample[f"{name}_{stride}"] = np.full((1, cells, columns), value, np.float32)
    sample["obj_16"][0, width // 16 + 1] = 1
    return sample


@pytest.mark.parametrize(("height", "width"), [(64, 160), (160, 64), (32, 32), (66, 98)])
def test_anchors_follow_each_samples_size(height, width):
    task = guessed([yunet(128, 128), yunet(64, 96)], [(128, 128, 3), (64, 96, 3)])
    corners, _, _ = task.decode(yunet(height, width), 0.5, Sample(image=(height, width, 3)))
    half = 8 * np.exp(0.5)
    assert corners[0] * [width, height, width, height] == pytest.approx([24 - half, 24 - half, 24 + half, 24 + half])


def test_a_size_at_which_the_anchors_are_unknown_passes_only_equal_values():
    task, sample = guessed([yunet(64, 64)], [(64, 64, 3)]), yunet(64, 96)
    other = sample | {"obj_16": sample["obj_16"] / 2}
    assert [task.observe(sample, each, Sample(image=(64, 200, 3)))["missed"] for each in (sample, other)] == [[0], [1]]


GRID = """(float[1,3,h,w] x) => (float[1,5,n] y) {{
    cells = AveragePool<kernel_shape = [4, 4], strides = [4, 4]>(x)
    rows = Reshape(cells, flat)
    picked = Gather<axis = 1>(rows, columns)
    pixels = Add(picked, sizes)
    shape = Shape(x)
    sides = Gather(shape, axes)
    divisors = Cast<to = 1>(sides)
    y = {last}
}}"""


def test_boxes_in_shares_are_converted_by_each_samples_size():
    """The images hold each cell's x, y and score, from which the models make a YOLO grid."""
    images = []
    for height, width in [(64, 64), *4 * RNG.integers(12, 30, (11, 2))]:
        y, x = np.indices((height, width))
        images.append([[x, y, np.where((x // 4 == 5) & (y // 4 == 7), 0.9, 0.001)]])
    weights = {"flat": [1, 3, -1], "columns": [0, 1, 2, 2, 2], "sizes": np.float32([[0], [0], [9], [9], [0]])}
    lasts = {"pixels": "Identity(pixels)", "shares": "Div(pixels, divisors)"}
    files = [
        builders.onnx_model(f"{name}.onnx", GRID.format(last=lasts[last]), axes=np.int64(axes)[:, None], **weights)
        for name, last, axes in (
            ("pixels", "pixels", [0] * 5),
            ("shares", "shares", [3, 2, 3, 2, 0]),
            ("turned", "shares", [2, 3, 2, 3, 0]),
        )
    ]
    result = checked(*files, inputs=arrays(images), on="ort:cpu")
    assert (result.groups[0].task, verdicts(result)) == ("detection", ["pass", "pass", "fail"])
    assert result.rows[1].checks.precision.figures["box_iou"] == pytest.approx(1, abs=1e-5)
    assert "box-units" in notes(result.rows[1])


@pytest.mark.parametrize(
    "inputs",
    [
        {"orig_target_sizes": [[400, 100]]},
        {"target_sizes": [[100, 400]]},
        {"scale_factor": [[0.5, 0.2]]},
        {"scale_factor": [[0.2, 0.5, 0.2, 0.5]]},
        {"scale_factor": [[1, 1]], "im_shape": [[100, 400]]},
    ],
)
def test_boxes_in_the_original_images_pixels(inputs):
    outputs = {"labels": np.array([[2]]), "boxes": np.float32([[[40, 10, 200, 80]]]), "scores": np.float32([[0.9]])}
    size = size_in_box_units({name: np.array(value) for name, value in inputs.items()}, (50, 80, 3))
    corners, _, _ = guessed([outputs], [(50, 80, 3)]).decode(outputs, 0.5, Sample(box_size=size))
    assert corners[0] == pytest.approx([0.1, 0.1, 0.5, 0.8])


def test_detrs_boxes_are_shares_of_what_its_mask_leaves():
    logits, boxes = np.tile(np.float32([0, 0, 5]), (1, 9, 1)), np.full((1, 9, 4), 0.5, np.float32)
    logits[0, 0], mask = [9, 0, 0], np.zeros((1, 10, 10), int)
    mask[:, :4] = 1
    outputs, sample = {"logits": logits, "pred_boxes": boxes}, Sample(unpadded=unpadded_part({"pixel_mask": mask}))
    corners, _, _ = guessed([outputs], [(10, 10, 3)]).decode(outputs, 0.5, sample)
    assert corners[0] == pytest.approx([0.25, 0.1, 0.75, 0.3])


def test_keypoints_count_against_their_own_images_side():
    before = {"y": np.tile(np.float32([0.5, 0.5, 0.9]), (1, 1, 17, 1))}
    after, task = {"y": before["y"] + np.float32([0, 0.02, 0])}, guessed([before], [(100, 100, 3)])
    samples = [Sample(image=(side, side, 3)) for side in (100, 1000, 1000)]
    seen = task.observe_all([before] * 3, [after] * 3, samples)
    found = {each.name: each for each in task.metrics(seen, Checking())}
    assert (found["median_px"].value, found["astray"].value) == (pytest.approx(20, abs=1e-3), 0)
    assert found["median_px"].value / found["median_px"].unit == pytest.approx(0.02, abs=1e-6)


@pytest.mark.parametrize(("order", "axis"), [((0, 1, 2, 3), 0), ((0, 2, 3, 1), 2)])
def test_a_square_image_with_as_many_cells_as_classes_does_not_settle_the_layout(order, axis):
    sizes = [(21, 21), (16, 20), (1, 18)]
    samples = [{"mask": RNG.normal(size=(1, 21, *size)).transpose(order)} for size in sizes]
    task = guessed(samples, [(*size, 3) for size in sizes])
    assert (task.name, task.class_axis) == ("segmentation", axis)
    assert [task.decode(each).shape for each in samples] == sizes


def test_an_axis_that_varies_holds_neither_classes_nor_columns():
    by_frame = evidence([{"y": np.zeros((1, frames, 40))} for frames in (9, 3)])
    assert column_axis(by_frame, by_frame.tensors[0]) == 2
    rows = [{"logits": RNG.normal(size=(1, length))} for length in (10, 7)]
    assert guessed(rows).name == "tensor"
    assert TASKS["classification"].fit(evidence(rows, guessing=False)) is None


def spikes(frames):
    path = np.where(np.arange(frames) % 2, RNG.integers(1, 12, frames), 0)
    return 9 * np.eye(12)[path][None]


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)])
def test_a_recognizer_is_guessed_whatever_comes_first(order):
    lines = [spikes(frames).transpose(order) for frames in (1, 12, 30, 8, 17, 24, 9, 14)]
    model = passing_on("m.onnx", ",".join(["1", "t", "12"][axis] for axis in order), "logits")
    result = checked(model, inputs=arrays(lines), on="ort:cpu")
    assert (result.groups[0].task, verdicts(result)) == ("ctc", ["pass"])
    assert "0 of 56 characters differ" in result.rows[0].checks.runtime.summary


def test_a_length_that_only_the_first_samples_share_fails_no_sound_file():
    rows = [RNG.normal(size=(1, length)) for length in [10] * 16 + [7, 13, 20]]
    files = [passing_on(f"{k}.onnx", "1,t", "logits", "Mul(x, w)", w=np.float32(k)) for k in (1, 1.001, -1)]
    folder = arrays(rows)
    for task in (None, "regression"):
        assert verdicts(checked(*files, inputs=folder, on="ort:cpu", task=task)) == ["pass", "pass", "fail"]


def test_a_transposed_output_is_paired_though_the_first_samples_are_square():
    values = [RNG.normal(size=(1, length, 4)) for length in [4] * 5 + [1, 9, 6]]
    turned = passing_on("turned.onnx", "1,t,4", "z", "Transpose<perm = [0, 2, 1]>(x)", "1,4,t")
    result = checked(passing_on("m.onnx", "1,t,4"), turned, inputs=arrays(values), on="ort:cpu")
    assert verdicts(result) == ["pass", "pass"]
    assert "transposed" in notes(result.rows[1])["outputs-paired"]


def test_a_wrong_shape_on_one_sample_fails_a_lossy_file():
    text = """(float[1,t,4] x) => (float[1,u,4] y) {
        half = Cast<to = 10>(x)
        product = Mul(half, one)
        full = Cast<to = 1>(product)
        y = Slice(full, start, end, axis)
    }"""
    cut = builders.onnx_model("cut.onnx", text, one=np.ones(4, np.float16), start=[0], end=[9], axis=[1])
    values = [RNG.normal(size=(1, 10 if k in (5, 200) else 8 + k % 2, 4)) for k in range(300)]
    row = checked(passing_on("m.onnx", "1,t,4"), cut, inputs=arrays(values), on="ort:cpu").rows[1]
    assert row.verdict == "fail"
    (message,) = (note.message for note in row.notes if "has the shape" in note.message)
    assert message == "On sample 6 (1x10x4), the output y has the shape 1x9x4, and the baseline gives 1x10x4."


def test_a_constant_is_no_variation_between_samples_of_different_sizes():
    samples = [{"y": 100 + RNG.normal(size=(1, length))} for length in (2000, 3000)]
    found = differences(samples, samples, {"y": Tolerance()})["y"]
    assert found.variation == pytest.approx([2000, 3000], rel=0.1)


def test_the_distance_between_embeddings_is_measured_across_lengths():
    vectors = np.array([[1, 0.1], [1, -0.1]])
    samples = [{"embeddings": np.tile(vector, (length, 1))} for vector, length in zip(vectors, (5, 3), strict=True)]
    assert guessed(samples).apart == pytest.approx(1 - 0.99 / 1.01)


def test_a_label_that_any_frame_has_is_found():
    samples = [{"y": np.full((1, frames, 3), 0.01)} for frames in (5, 3)]
    samples[0]["y"][0, 4, 1] = 0.9
    task = guessed(samples, made_by="Sigmoid")
    assert (task.name, task.decode(samples[0]).tolist()) == ("multilabel", [False, True, False])


def test_repeated_tokens_of_an_unpadded_sentence_are_real():
    def kept(rows):
        ids, tensor = [np.array([row]) for row in rows], Tensor("input_ids", "input_ids", "int64", (1, None))
        return [find_padding([tensor], [each], padding_ids(ids)).tokens.tolist() for each in ids]

    plain = [[5, 0, 0, 0], [7, 7, 7, 4, 2], [3], [1, 2]]
    assert kept(plain) == plain
    assert kept([[5, 0, 0, 0], [7, 7, 7, 4, 2, 0, 0, 0], [1, 2]]) == [[5, 0], [7, 7, 7, 4, 2, 0], [1, 2]]


def test_targets_of_one_size_do_not_fit_outputs_of_many():
    folder, targets = arrays([RNG.normal(size=(1, length)) for length in (4, 4, 6)]), RNG.normal(size=(3, 4))
    message = refusal(checked, passing_on("m.onnx", "1,t"), inputs=folder, labels=saved("y.npy", targets), on="ort:cpu")
    assert "has 4 targets for each sample, but the model gives 6 values" in message
