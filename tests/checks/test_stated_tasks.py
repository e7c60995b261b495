"""The task and the classes that a model's own files state, and the outputs of a stream."""

import json
import wave
from pathlib import Path

import builders
import numpy as np
import onnx
import pytest
from helpers import checked, notes, refusal, saved, verdicts

RNG = np.random.default_rng(0)
NAMES = {"0": "cat", "1": "dog", "2": "eel"}
CLASSIFIER = {"architectures": ["BertForSequenceClassification"], "id2label": NAMES}


def run(values, config=None, **arguments):
    if config:
        Path("config.json").write_text(json.dumps(config))
    model = builders.identity("m.onnx", ",".join(map(str, values.shape[1:])))
    return checked(model, inputs=saved("x.npy", np.float32(values)), on="ort:cpu", **arguments)


@pytest.mark.parametrize(
    ("config", "shape", "task"),
    [
        (CLASSIFIER, (1, 3), "classification"),
        (CLASSIFIER | {"problem_type": "multi_label_classification"}, (1, 3), "multilabel"),
        (CLASSIFIER | {"problem_type": "regression"}, (1, 3), "regression"),
        ({"architectures": ["ViTForImageClassification"]}, (1, 2), "classification"),
        ({"architecture": "resnet18", "num_classes": 7}, (1, 7), "classification"),
        ({"architectures": ["Wav2Vec2ForCTC"], "vocab_size": 6, "pad_token_id": 4}, (1, 9, 6), "ctc"),
    ],
)
def test_a_config_names_the_task(config, shape, task):
    (group,) = run(RNG.normal(size=(9, *shape)), config).groups
    assert (group.task, group.task_note.split(";")[0]) == (task, "from config.json")
    assert task != "ctc" or group.task_note.endswith("the blank is class 4")


@pytest.mark.parametrize(
    ("config", "shape"),
    [
        (CLASSIFIER, (1, 8)),
        (CLASSIFIER, (1, 5, 3)),
        ({"architectures": ["Wav2Vec2ForCTC"], "vocab_size": 6}, (1, 9, 16)),
        ({"architectures": ["DetrForObjectDetection"], "id2label": NAMES}, (1, 3)),
        ({"architectures": 5, "id2label": {"a": None}, "problem_type": [], "num_classes": "many"}, (1, 3)),
    ],
)
def test_a_config_yields_to_outputs_that_do_not_fit_it(config, shape):
    (group,) = run(RNG.normal(size=(9, *shape)), config).groups
    assert (group.task, group.task_note) == ("tensor", "guessed")


def test_a_config_yields_to_the_user():
    (group,) = run(RNG.normal(size=(9, 1, 3)), CLASSIFIER, task="embedding").groups
    assert (group.task, group.task_note) == ("embedding", "as given")


@pytest.mark.parametrize(
    "config", [CLASSIFIER, {"architecture": "x", "num_classes": 3, "label_names": [*NAMES.values()]}]
)
def test_labels_may_be_the_configs_names(config):
    Path("labels.txt").write_text("cat\ndog\ndog\neel\n")
    assert run(np.eye(3)[[0, 1, 2, 2], None] * 3, config, labels="labels.txt").rows[0].accuracy.top1 == 0.75


def test_labels_that_all_differ_are_no_list_of_the_classes():
    Path("labels.txt").write_text("eel\ncat\ndog\n")
    assert run(np.eye(3)[[2, 0, 1], None] * 3, CLASSIFIER, labels="labels.txt").rows[0].accuracy.top1 == 1


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize(
    ("metadata", "columns", "reading"),
    [
        ({"task": "detect"}, 0, "a YOLO grid in 0..1, counted"),
        ({"task": "obb"}, 1, "with angles"),
        ({"task": "pose", "kpt_shape": [3, 2]}, 6, "with 3 keypoints"),
    ],
)
def test_ultralytics_metadata_says_what_follows_the_scores(metadata, columns, reading, inside):
    """So few anchors, all within 0..1, show neither that this is a detector nor where its scores end."""
    table = RNG.uniform(0.1, 0.9, (1, 6 + columns, 20)).astype(np.float32)
    text = f"""(float[1,3,32,32] x) => (float{list(table.shape)} y)
        {{ one = ReduceMean<keepdims = 0>(x) y = Mul(table, one) }}"""
    file, metadata = builders.onnx_model("m.onnx", text, table=table), metadata | {"names": {0: "no", 1: "yes"}}
    if inside:
        model = onnx.load(file)
        onnx.helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
        onnx.save(model, file)
    else:
        Path("metadata.yaml").write_text("".join(f"{key}: {value}\n" for key, value in metadata.items()))
    (group,) = checked(file, inputs=saved("x.npy", np.ones((2, 1, 3, 32, 32), np.float32)), on="ort:cpu").groups
    source = "the model's metadata" if inside else "metadata.yaml"
    assert (group.task, group.task_note.split(";")[0]) == ("detection", f"from {source}")
    assert reading in group.task_note


def detector(name, gain=40, state="Add(state, level)"):
    """Finds loud windows. Its state has no bearing on that."""
    text = f"""(float[1,512] x, float[1,1] state) => (float[1,1] output, float[1,1] stateN) {{
        size = Abs(x)
        level = ReduceMean<axes = [1]>(size)
        raised = Mul(level, gain)
        logit = Sub(raised, bias)
        score = Sigmoid(logit)
        output = ReduceMean<axes = [1]>(score)
        stateN = {state}
    }}"""
    return builders.onnx_model(name, text, gain=np.float32(gain), bias=np.float32(5))


def recording(levels):
    with wave.open("a.wav", "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(np.repeat(np.int16(np.array(levels) * 32767), 512).tobytes())
    return "a.wav"


def test_a_streams_score_is_judged_and_its_state_is_not():
    files = detector("a.onnx"), detector("other_state.onnx", state="Sub(state, level)"), detector("deaf.onnx", gain=4)
    result = checked(*files, inputs=recording([0] * 20 + [0.4] * 12), on="ort:cpu")
    assert (result.groups[0].task, verdicts(result)) == ("multilabel", ["pass", "pass", "fail"])
    assert "found in 12 of 32 windows" in result.rows[1].checks.precision.summary
    assert "found in 0 of 32 windows (was 12)" in result.rows[2].checks.precision.summary
    assert [error.output for error in result.rows[1].checks.precision.errors] == ["output"]
    assert [error.output for error in result.rows[1].checks.runtime.errors] == ["output", "stateN"]
    assert "only carries state" in refusal(checked, files[0], inputs="a.wav", on="ort:cpu", outputs="stateN")


def test_a_recording_in_which_nothing_is_found_passes_no_changed_file():
    quiet = recording(RNG.uniform(0, 0.01, 40))
    result = checked(detector("a.onnx"), detector("deaf.onnx", gain=4), inputs=quiet, on="ort:cpu")
    assert verdicts(result) == ["pass", "unchecked"]
    assert "finds nothing" in notes(result.groups[0])["thin-evidence"]
