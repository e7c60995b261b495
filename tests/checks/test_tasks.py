"""Checks that fit the task. Each model here hands its inputs on, through a change that the test chooses."""

from pathlib import Path

import builders
import numpy as np
import pytest
from helpers import checked, notes, quick, refusal, saved, verdicts

from edgeproof.checks.comparison import Comparison
from edgeproof.checks.tasks import TASKS
from edgeproof.checks.tasks.base import Evidence, Sample
from edgeproof.checks.unknown_task import find_readings
from edgeproof.checks.values import Tolerance, differences, merge
from edgeproof.formats.description import Tensor
from edgeproof.schema.plan import Checking
from edgeproof.schema.record import Observations, Tasked

RNG = np.random.default_rng(0)


def fitted(samples, task=None, picture=(100, 100, 3), made_by=None, **settings):
    tensors = [Tensor(name, name, value.dtype.name, value.shape, made_by=made_by) for name, value in samples[0].items()]
    evidence = Evidence(tensors, samples, picture, Checking(**settings), guessing=task is None)
    return next(filter(None, (kind.fit(evidence) for kind in ([TASKS[task]] if task else TASKS.values()))))


def judged(samples, change, task=None, picture=(100, 100, 3), made_by=None, **settings):
    """The check of a lower-precision variant whose outputs are `change` of the reference's."""
    found = fitted(samples, task, picture, made_by, **settings)
    tolerances = dict.fromkeys(samples[0], Tolerance())
    changed = [sample | change({name: value.copy() for name, value in sample.items()}) for sample in samples]
    seen = merge(
        Observations([k], differences([a], [b], tolerances), found.observe(a, b, Sample()))
        for k, (a, b) in enumerate(zip(samples, changed, strict=True))
    )
    tasked = Tasked(0, 0, found.name, found.outputs, found.jumps)
    return Comparison(seen, tasked, Checking(**settings), "").variant(lossy=True)


def test_a_node_that_is_forced_to_the_cpu_must_exist():
    (row,) = checked(builders.three_products(), on="ort:gpu,forceCpuNodeNames=first+midle").rows
    assert "'midle', but the file has no such node. Did you mean middle?" in notes(row)["unsupported"]


def poses(count=10):
    joints = RNG.uniform(0.2, 0.8, (count, 1, 1, 17, 3)).astype(np.float32)
    joints[..., 2] = [0.9] * 15 + [0.2] * 2
    return [{"y": each} for each in joints]


def moved(joints, by):
    def change(outputs):
        outputs["y"][..., joints, :] += np.float32(by)
        return outputs

    return change


def test_keypoints():
    assert judged(poses(), moved(slice(None), [0.003, 0.004, 0])).figures["distance_px"] == pytest.approx(0.5, abs=1e-3)
    assert judged(poses(), moved([15, 16], [0.5, 0.5, 0])).verdict == "pass"
    assert judged(poses(), moved(slice(None), [0, 0.03, 0])).verdict == "fail"
    assert judged(poses(), moved(slice(0, 8), [0, 0, -0.7])).missed == ["lost"]


def test_a_named_group_of_joints_is_judged_alone():
    gate = {"joints": {"face": (0, 1, 2), "hips": (11, 12)}, "limits": {"distance_px": 3}}
    check = judged(poses(), moved([12], [0, 0.04, 0]), **gate)
    assert (check.verdict, "hips.distance_px" in check.missed, check.figures["face.distance_px"]) == ("fail", True, 0)
    assert judged(poses(), moved([0], [0, 0.001, 0]), joints={"face": (0,), "unseen": (15, 16)}).verdict == "unchecked"


def blazepose():
    rows = RNG.uniform(40, 200, (39, 5)).astype(np.float32)
    rows[:, 3] = [0.2] * 33 + [-20] * 6
    return {"flag": np.float32([[1]]), "y": rows.reshape(1, 195), "maps": np.ones((1, 8, 8, 39), np.float32)}


def test_blazepose_is_guessed_with_logits_for_scores_and_a_depth_in_pixels():
    samples, picture = [blazepose() for _ in range(10)], (256, 256, 3)
    check = judged(samples, lambda o: {"y": o["y"] + np.tile(np.float32([0.3, 0.4, 2, 0, 0]), 39)}, picture=picture)
    assert (check.verdict, check.summary[:20]) == ("pass", "0/330 keypoints lost")
    assert (check.figures["median_px"], check.figures["depth"]) == pytest.approx((0.5, 2 / 256), rel=1e-3)
    deeper = judged(samples, lambda o: {"y": o["y"] + np.tile(np.float32([0, 0, 20, 0, 0]), 39)}, picture=picture)
    assert deeper.missed == ["depth"]
    # Its joint 23, the left hip, is COCO's 11.
    (hip,) = (
        m for m in fitted(samples, picture=picture).marks(samples[0], Sample()) if (m.kind, m.number) == ("body", 11)
    )
    assert [hip.x, hip.y] == pytest.approx(samples[0]["y"][0, 115:117] / 2.56, abs=0.06)


def test_a_pass_that_rests_on_rounding_noise_says_so():
    samples = poses()

    def seen(change):
        task, changed = fitted(samples), [change({"y": each["y"].copy()}) for each in samples]
        tasks = (Observations(task=task.observe(a, b, Sample())) for a, b in zip(samples, changed, strict=True))
        return Observations(list(range(10)), differences(samples, changed, {"y": Tolerance()}), merge(tasks).task)

    comparison = Comparison(
        seen(moved([0, 1, 2], [0, 0, -0.7])), Tasked(0, 0, "keypoints", ["y"], True), Checking(), ""
    )
    check = comparison.runtime(seen(moved([3, 4], [0, 0, -0.7])), Observations(), "int")
    assert check.verdict == "pass" and check.summary.startswith(
        "30/150 keypoints lost (rounding alone: 13%), median 0 px,"
    )


def test_heatmaps_in_either_layout():
    maps = np.zeros((1, 5, 16, 12), np.float32)
    maps[0, :, 4, 9] = 0.8
    for layout in (maps, maps.transpose(0, 2, 3, 1)):
        joints = fitted([{"y": layout}], "keypoints", picture=(64, 48, 3)).reader.read({"y": layout}, (48, 64))
        assert (joints["x"].tolist(), joints["y"].tolist()) == ([36] * 5, [16] * 5)


def masks(side):
    mask = np.zeros((1, 100, 100), np.int64)
    mask[:, 40 : 40 + side, 40 : 40 + side] = 3
    return [{"y": mask}] * 10


@pytest.mark.parametrize("rows", [(1,), (1, 12)])
@pytest.mark.parametrize("made_by", ["SOFTMAX", "LOGISTIC", None])
def test_quantized_probabilities_are_never_taken_for_boxes_or_joints(rows, made_by):
    for classes in range(2, 100):
        for best in {0, 2 % classes, 3 % classes, classes - 1}:
            scores = np.zeros((*rows, classes), np.float32)
            scores[..., best], scores[..., 4 % classes] = 0.75, 0.25 + 0.75 * (best == 4 % classes)
            assert fitted([{"y": scores}] * 4, made_by=made_by).name not in ("detection", "keypoints"), classes


def regions(classes=6):
    """Logits for 32 x 32 pixels, in four stripes of one class each."""
    return np.float32(8 * np.eye(classes)[np.tile(np.arange(32) // 8 % classes, (1, 32, 1))] - 2)


@pytest.mark.parametrize(
    ("output", "guessed"),
    [
        (regions(), True),
        (regions().transpose(0, 3, 1, 2), True),
        (regions(2), False),  # As a flow field.
        (regions() / 8 - 2, False),  # Sure of nothing.
        (regions() + 2, False),  # As features after a ReLU.
        (regions() * 50, False),  # As coordinates.
        (RNG.permuted(regions(), axis=3), False),  # No regions.
    ],
)
def test_unnamed_logits_are_a_segmentation_if_they_form_sure_regions(output, guessed):
    assert (fitted([{"y": output}] * 4).name == "segmentation") == guessed


def test_a_mask_for_each_object_is_a_plain_tensor():
    assert fitted([{"masks": np.zeros((count, 32, 32), np.float32)} for count in (3, 5, 1)]).name == "tensor"


@pytest.mark.parametrize(("logits", "readings"), [(regions(), ["thresholds y"]), (np.maximum(regions(), 0.1), [])])
def test_a_guessed_map_of_mostly_negative_logits_may_be_meant_for_a_sigmoid(logits, readings):
    logits = logits.copy()
    logits[0, 0, 0, 5] = -2
    evidence = Evidence([Tensor("y", "y", "float32", logits.shape)], [{"y": logits}], (32, 32, 3), Checking(), True)
    assert list(find_readings(evidence, TASKS["segmentation"].fit(evidence))) == readings


def test_segmentation():
    check = judged(masks(40), lambda o: {"y": np.roll(o["y"], 1, 2)}, made_by="ArgMax")
    assert (check.verdict, check.figures["iou"]) == ("pass", pytest.approx((39 / 41 + 8360 / 8440) / 2))
    assert judged(masks(40), lambda o: {"y": np.roll(o["y"], 8, 2)}, made_by="ArgMax").verdict == "fail"
    # Missing every small object leaves 99.75 % of the pixels right.
    assert judged(masks(5), lambda o: {"y": o["y"] * 0}, made_by="ArgMax").verdict == "fail"


def test_a_mask_is_drawn_as_its_outline():
    mask = np.zeros((1, 20, 40), np.int64)
    mask[:, 5:15, 4:] = 3
    task = fitted([{"y": mask}], made_by="ArgMax")
    lines = {(m.x, m.y, m.width, m.height) for m in task.marks({"y": mask}, Sample())}
    assert lines == {(10, 25, 90, 0), (10, 75, 90, 0), (10, 25, 0, 50)}
    assert [task.change({"y": mask}, {"y": other}, Sample()) for other in (mask, mask * 0)] == [0, 0.45]
    assert 0 < len(task.marks({"y": np.random.default_rng(0).integers(0, 9, (1, 500, 500))}, Sample())) <= 400


def test_embedding_goes_by_direction():
    vectors = [{"embedding": RNG.normal(size=(1, 64))} for _ in range(10)]
    assert judged(vectors, lambda o: {"embedding": o["embedding"] * 1.2}).figures["cosine"] == pytest.approx(1)
    assert judged(vectors, lambda o: {"embedding": o["embedding"] + RNG.normal(0, 0.4, 64)}).verdict == "fail"


@pytest.mark.parametrize(("error", "verdict"), [(0.01, "pass"), (0.1, "fail")])
def test_image(error, verdict):
    pictures = [{"y": RNG.uniform(size=(1, 3, 32, 32))} for _ in range(8)]
    check = judged(pictures, lambda o: {"y": o["y"] + error}, picture=(16, 16, 3))
    assert (check.verdict, check.figures["psnr"]) == (verdict, pytest.approx(-20 * np.log10(error)))


def test_a_near_tie_is_excused_unless_the_user_sets_top1():
    scores = [{"probabilities": np.float32([[0.46, 0.44, 0.1]])}] * 10

    def swap(outputs):
        return {"probabilities": outputs["probabilities"][:, [1, 0, 2]]}

    assert judged(scores, swap).verdict == "pass"
    assert judged(scores, swap, limits={"top1": 0.9}).missed == ["top1"]


@pytest.mark.parametrize(
    ("outputs", "made_by", "task"),
    [
        ({"y": np.ones((1, 512))}, "Gemm", "tensor"),
        ({"y": np.full((1, 200), 1 / 200)}, "Div", "classification"),
        ({"y": np.full((1, 200), 1 / 190)}, "Div", "tensor"),
        ({"y": np.ones((1, 1000, 1, 1))}, "Conv", "classification"),
        ({"scores": np.ones((1, 90, 2)), "boxes": np.ones((1, 90, 4))}, None, "tensor"),
        ({"last_hidden_state": np.ones((1, 9, 32))}, None, "embedding"),
        ({"y": np.ones((1, 7, 400)) * np.c_[[90] * 4 + [0.5] * 3]}, None, "detection"),
        ({"y": np.ones((1, 17, 3))}, None, "keypoints"),
        ({"y": np.ones((1, 17, 64, 48))}, "Conv", "tensor"),
    ],
)
def test_only_safe_guesses(outputs, made_by, task):
    assert fitted([outputs], made_by=made_by).name == task


def test_a_limit_with_nothing_to_measure_never_passes():
    scores = [{"probabilities": np.float32([[0.7, 0.2, 0.1]])}] * 10
    check = judged(scores, lambda o: {"probabilities": o["probabilities"] * 0.9}, limits={"top5": 0.9})
    assert (check.verdict, "nothing to measure top5 on" in check.summary) == ("unchecked", True)


def test_a_task_that_does_not_fit_is_refused():
    assert "needs boxes" in refusal(quick, builders.double(), task="detection")
    assert "The task tensor has no limit psnr" in refusal(quick, builders.double(), limits={"psnr": 40})


def test_limits_can_be_loosened_and_tightened():
    files = builders.scaled("a.onnx", 2), builders.scaled("b.onnx", 2.1), builders.scaled("c.onnx", 2.00001)
    assert verdicts(checked(*files, on="ort:cpu", limits={"snr_db": 20})) == ["pass"] * 3
    assert verdicts(checked(*files, on="ort:cpu", limits={"max_error": 0})) == ["pass", "fail", "fail"]


def test_two_small_steps_can_break_a_limit_together(faulty):
    # The route computes 2.02 x whatever the file says.
    files = builders.scaled("a.onnx", 2.0), builders.scaled("b.onnx", 2.01)
    data = saved("x.npy", np.ones((8, 8)))
    checks = checked(*files, on="faulty:cpu,fault=slightly", inputs=data, limits={"max_error": 0.015}).rows[1].checks
    assert [check.verdict for check in (checks.runtime, checks.precision, checks.overall)] == ["pass", "pass", "fail"]


def test_a_metric_of_the_users_own():
    Path("mine.py").write_text("def gap(reference, output):\n    return abs(reference['y'] - output['y']).max()\n")
    files = builders.scaled("a.onnx", 2), builders.scaled("b.onnx", 2.5), builders.scaled("c.onnx", 4)
    data = saved("x.npy", np.ones((8, 8)))
    result = checked(*files, on="ort:cpu", inputs=data, metric="mine.py:gap", limits={"metric_max": 1})
    assert verdicts(result) == ["pass", "pass", "fail"]
    assert result.rows[1].checks.precision.figures["metric_mean"] == 0.5
    assert "KeyError: 'z'" in refusal(checked, files[0], metric=lambda a, b: a["z"], limits={"metric_min": 0})
    assert "Did you mean gap?" in refusal(checked, files[0], metric="mine:gaps", limits={"metric_min": 0})


POSE_GATE = """
task = "keypoints"
depth_scale = 4.349
on = "ort:cpu"
runs = 2

[limits]
score = 0.3
observations = 1
distance_px = 3
depth = 0.05
lost = 0

[joints]
body = "0-22"
hips = "11-12"
knees = "13-14"
ankles = "15-16"
feet = "17-22"

[[model]]
variants = ["same.onnx", "near.onnx", "foot.onnx", "deep.onnx", "unsure.onnx"]
inputs = "frames.npy"
"""


def test_a_plan_states_a_whole_pose_gate_on_simcc_outputs():
    def model(name, x=0, z=0, score=0.9, joint=20):
        rows = {axis: np.zeros((1, 133, bins), np.float32) for axis, bins in (("x", 96), ("y", 128), ("z", 96))}
        for axis, shift in (("x", x), ("y", 0), ("z", z)):
            rows[axis][0, :, 40] = 0.9
            rows[axis][0, joint] = np.roll(rows[axis][0, joint], shift) * score / 0.9
        text = """(float[1,3,64,48] picture) => (float[1,133,96] a, float[1,133,128] b, float[1,133,96] c) {
            one = ReduceMean<keepdims = 0>(picture)
            a = Mul(x, one) b = Mul(y, one) c = Mul(z, one)
        }"""
        builders.onnx_model(name + ".onnx", text, **rows)

    model("same"), model("near", x=2, z=1), model("foot", x=10), model("deep", z=2), model("unsure", score=0.25)
    saved("frames.npy", np.ones((3, 3, 64, 48), np.float32))
    Path("gate.toml").write_text(POSE_GATE)
    result = checked("gate.toml")
    assert verdicts(result) == ["pass", "pass", "fail", "fail", "fail"]
    assert [row.checks.precision.missed[-1] for row in result.rows[2:]] == [
        "feet.distance_px",
        "feet.depth",
        "feet.lost",
    ]
    assert result.rows[2].checks.precision.figures["feet.distance_px"] == 5
    assert not notes(result.groups[0]).keys() & {"limits-unused"}
