"""Detectors: each layout's objects, what counts as lost or added, units, and the estimated cost."""

import builders
import numpy as np
import pytest
from helpers import checked, notes, saved, verdicts
from test_tasks import fitted, judged

from edgeproof.checks.tasks.base import Sample
from edgeproof.checks.tasks.detection import Detection
from edgeproof.schema.plan import Checking

SIDE = 64
IMAGE = (SIDE, SIDE, 3)


def detections(count=5, scores=(0.9, 0.7, 0.41, 0.1)):
    boxes = np.float32([[[0, 0, 0.2, 0.2], [0.3, 0.3, 0.5, 0.5], [0.6, 0.6, 0.8, 0.8], [0.1, 0.7, 0.2, 0.9]]])
    return [{"s": np.float32([scores]), "b": boxes, "n": np.float32([4]), "c": np.float32([[3, 3, 7, 1]])}] * count


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        (lambda o: {key: o[key][:, ::-1] for key in "sbc"}, "pass"),
        (lambda o: {"s": o["s"] - 0.02}, "pass"),
        (lambda o: {"s": o["s"] - np.float32([0, 0, 0.12, 0])}, "fail"),
        (lambda o: {"b": o["b"] + np.float32([0, 0.04, 0, 0.04])}, "fail"),
        (lambda o: {"c": o["c"] + 1}, "fail"),
        (lambda o: {"s": o["s"] + np.float32([0, 0, 0, 0.8])}, "fail"),
        (lambda o: {key: value * 0 for key, value in o.items()}, "fail"),
    ],
    ids=["reordered", "slipped under the threshold", "faded", "shifted", "other classes", "extra boxes", "zeros"],
)
def test_detection(change, verdict):
    assert judged(detections(10), change).verdict == verdict


def test_detection_figures():
    check = judged(detections(), lambda o: {"b": o["b"] + np.float32([0, 0.05, 0, 0.05])})
    assert check.figures == pytest.approx({"matched": 1, "kept": 1, "box_iou": 0.6, "score_change": 0}, abs=1e-5)


def test_objects_that_only_slipped_are_counted_and_named():
    check = judged(detections(), lambda o: {"s": o["s"] - np.float32([0, 0.6, 0.02, 0])})
    assert check.summary.startswith("10 of 15 objects lost (5 only slipped under the threshold), 0 added")


def test_observations_of_the_first_release_keep_their_figures():
    seen = {"iou": [1.0, 0.8, 0.9], "score_change": [0.0] * 3, "missed": [1.0], "extra": [0.0]}
    texts = [figure.text for figure in Detection.metrics(seen, Checking())]
    assert texts == ["3/4 boxes matched (1 missed, 0 extra)", "IoU 0.900", "score change 0.000"]


def test_without_objects_equal_outputs_pass_and_others_are_unchecked():
    nothing = detections(20, scores=(0.2, 0.1, 0.1, 0.05))
    assert judged(nothing, lambda o: o).verdict == "pass"
    assert judged(nothing, lambda o: {"s": o["s"] * 0.9}).verdict == "unchecked"
    assert judged(nothing, lambda o: {"s": o["s"] * 0.99}, limits={"score": 0.15}).verdict == "pass"
    assert judged(detections(1), lambda o: {"s": o["s"] * 0.99}).verdict == "unchecked"


def anchors(values, rest=0.01):
    """Two confident anchors among twenty, where `values` has the rows of those two."""
    table = np.full((20, len(values[0])), rest, np.float32)
    table[:2] = values
    return table[None]


LAYOUTS = {
    "DetectionOutput": {"y": np.float32([[[[0, 1, 0.9, 1, 1, 3, 3], [0, 0, 0.8, 5, 5, 9, 9], [-1] + [0] * 6]]])},
    "corners, score, class": {"y": np.float32([[[1, 1, 3, 3, 0.9, 1], [5, 5, 9, 9, 0.8, 0]]])},
    "five columns": {"dets": np.float32([[[1, 1, 3, 3, 0.9], [5, 5, 9, 9, 0.8]]]), "labels": np.int64([[1, 0]])},
    "YOLOv8": {"y": anchors([[2, 2, 2, 2, 0.1, 0.9], [7, 7, 4, 4, 0.8, 0.1]], 0).swapaxes(1, 2)},
    "YOLOv5": {"y": anchors([[2, 2, 2, 2, 0.9, 0.1, 1], [7, 7, 4, 4, 0.8, 1, 0.1]], 0)},
    "anchors": {
        "scores": anchors([[0.05, 0.9], [0.8, 0.1]]),
        "boxes": anchors([[1, 1, 3, 3], [5, 5, 9, 9]], [20, 20, 30, 30]),
    },
    "DETR with a softmax": {
        "logits": np.log(anchors([[0.05, 0.9, 0.05], [0.8, 0.1, 0.1]], [0.01, 0.01, 0.98])) + 3,
        "pred_boxes": anchors([[2, 2, 2, 2], [7, 7, 4, 4]]) / 100,
    },
    "DETR with sigmoids and a mask": {
        "logits": anchors([[-np.inf, np.log(9)], [np.log(4), -np.inf]], -5),
        "pred_boxes": anchors([[2, 2, 2, 2], [7, 7, 4, 4]]) / 100,
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_of_boxes(layout):
    corners, scores, classes = fitted([LAYOUTS[layout]], "detection").decode(LAYOUTS[layout], 0.5)
    assert 100 * corners == pytest.approx(np.array([[1, 1, 3, 3], [5, 5, 9, 9]]), abs=1e-4)
    assert (scores.tolist(), classes.tolist()) == (pytest.approx([0.9, 0.8]), [1, 0])


def test_pixels_without_an_image_have_no_place():
    with pytest.raises(ValueError, match="no image input"):
        fitted([LAYOUTS["YOLOv8"]], "detection", picture=None).decode(LAYOUTS["YOLOv8"], 0.5)


def yolo(kind="", unit=1):
    """Ultralytics' outputs on 16 x 16 anchors, in pixels over `unit`. Two neighbours see the one object."""
    rng = np.random.default_rng(0)
    y, x = np.indices((16, 16)).reshape(2, -1) * 4.0 + 2
    score = np.full(256, 0.001)
    score[[119, 120]] = 0.9, 0.88
    rows, outputs = [x / unit, y / unit, np.full(256, 30 / unit), np.full(256, 16 / unit), score], {}
    if kind == "keypoints":
        for offset in (-1, 0, 1):
            rows += [(x + offset) / unit, (y - offset) / unit, np.full(256, 0.9)]
    elif kind == "masks":
        rows += list(rng.normal(size=(8, 256)))
        outputs["prototypes"] = rng.normal(size=(1, 8, 16, 16)).astype(np.float32)
    elif kind == "angles":
        rows.append(np.full(256, 0.3))
    return {"y": np.float32([rows]), **outputs}


def end_to_end(kind, unit):
    outputs = yolo(kind, unit)
    table = np.insert(outputs["y"][0].T[[119, 0, 255]], 5, 0, axis=1)
    if kind != "angles":
        table[:, :4] = np.hstack([table[:, :2] - table[:, 2:4] / 2, table[:, :2] + table[:, 2:4] / 2])
    return outputs | {"y": table[None]}


@pytest.mark.parametrize("unit", [1, SIDE])
@pytest.mark.parametrize("export", [yolo, end_to_end])
@pytest.mark.parametrize(
    ("kind", "figure"), [("keypoints", "keypoint_oks"), ("masks", "mask_iou"), ("angles", "box_iou")]
)
def test_right_boxes_do_not_excuse_what_travels_with_them(kind, figure, export, unit):
    samples = [export(kind, unit)] * 10

    def scaled(factor):
        def change(outputs):
            extras = outputs["y"][:, 5:] if export is yolo else outputs["y"][..., 6:]
            extras *= factor
            return outputs

        return judged(samples, change, picture=IMAGE)

    assert kind in fitted(samples, picture=IMAGE).reading
    assert (scaled(1.002).verdict, scaled(1.002).summary[:20]) == ("pass", "0 of 10 objects lost")
    ruined = scaled(-0.2)
    assert ruined.verdict == "fail" and figure in ruined.missed


def test_the_cost_prices_a_lost_object_and_a_shift_but_no_tie_between_anchors():
    before = yolo()
    task = fitted([before], picture=IMAGE)

    def loss(row, values):
        after = {"y": before["y"].copy()}
        after["y"][0, row, 119:121] = values
        seen = task.observe(before, after, Sample())
        return seen["loss"][0] / seen["worth"][0]

    assert loss(4, [0.88, 0.9]) == 0
    assert 0.4 < loss(4, [0.1, 0.1]) < 0.5
    assert 0.02 < loss(2, [27, 27]) < 0.1


def test_mediapipe_anchors_follow_from_the_size_and_their_count():
    sample = {"a": np.zeros((1, 896, 16), np.float32), "b": np.full((1, 896, 1), -9, np.float32)}
    # The second cell of stride 16 has its centre at 24, 8.
    sample["a"][0, 518, :4], sample["b"][0, 518] = [8, 24, 32, 16], 3
    corners, _, _ = fitted([sample], picture=(128, 128, 3)).decode(sample, 0.5)
    assert (128 * corners).tolist() == [[16, 24, 48, 40]]
    moved = judged([sample] * 10, lambda o: {"a": o["a"] + np.float32([0] * 4 + [3] * 12)}, picture=(128, 128, 3))
    assert "keypoint_oks" in moved.missed
    assert fitted([sample], picture=(160, 160, 3)).name == "tensor"


def strides(objectness=0.01):
    """As YuNet's: the class scores are high everywhere, and another output says where there is an object."""
    sample = {}
    for stride in (8, 16, 32):
        for name, width, value in (("cls", 1, 0.64), ("obj", 1, objectness), ("bbox", 4, 0.5), ("kps", 10, 0.5)):
            sample[f"{name}_{stride}"] = np.full((1, (SIDE // stride) ** 2, width), value, np.float32)
    sample["obj_16"][0, 5] = 1
    return sample


def test_every_stride_and_its_object_scores_are_read():
    task = fitted([strides()], picture=IMAGE)
    corners, scores, _ = task.decode(strides(), 0.5)
    assert (SIDE * corners[0], scores) == (pytest.approx([10.81, 10.81, 37.19, 37.19], abs=0.01), pytest.approx([0.8]))
    assert "matched" in judged([strides()] * 10, lambda o: {"obj_16": o["obj_16"] / 50}, picture=IMAGE).missed
    assert ["obj_8", "obj_16", "obj_32"] in task.wholes
    assert fitted([strides(objectness=1)], picture=IMAGE).name == "tensor"


def constant_detector(name, table):
    text = f"""(float[1,3,{SIDE},{SIDE}] image) => (float{list(table.shape)} y)
        {{ one = ReduceMean<keepdims = 0>(image) y = Mul(table, one) }}"""
    return builders.onnx_model(name, text, table=table)


def images():
    return saved("x.npy", np.ones((8, 3, SIDE, SIDE), np.float32))


def test_units_are_reconciled_and_other_scales_fail():
    files = [constant_detector(f"{unit}.onnx", yolo("keypoints", unit)["y"]) for unit in (1, SIDE, 58, 32)]
    result = checked(*files, on="ort:cpu", inputs=images())
    assert verdicts(result) == ["pass", "pass", "fail", "fail"]
    assert "coordinates in fractions of the input" in notes(result.rows[1])["box-units"]


def test_a_raw_head_is_compared_as_a_tensor():
    head = np.random.default_rng(0).normal(size=(1, 18, 8, 8)).astype(np.float32)
    files = constant_detector("a.onnx", head), constant_detector("b.onnx", -head)
    result = checked(*files, on="ort:cpu", inputs=images(), task="detection", limits={"score": 0.7})
    assert (result.groups[0].task, verdicts(result)) == ("tensor", ["pass", "fail"])
    assert "--metric" in notes(result.groups[0])["raw-head"]
