import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from builders import scaled
from helpers import checked, notes, outputs, refusal, saved, verdicts

from edgeproof import example
from edgeproof.formats.graph import Node
from edgeproof.formats.read import read_model
from edgeproof.progress import no_progress
from edgeproof.schema.values import Portion, Recipe, read_recipe
from edgeproof.variants.converter import Converter, NotMade
from edgeproof.variants.maker import Maker, operators_in


@pytest.fixture(scope="module")
def pictures():
    with example.image_folder(20) as (folder, labels):
        yield folder, labels


def precisions(result):
    return [variant.precision for variant in result.groups[0].variants]


def test_variants_are_made_checked_on_other_samples_and_cached(pictures, monkeypatch):
    folder, labels = pictures
    Path("labels.csv").write_text("".join(f"{k}.png,{label}\n" for k, label in enumerate(labels)))
    before = Path(shutil.copy(example.ONNX, "mine.onnx")).read_bytes()
    given = {"on": "ort:cpu", "inputs": folder, "labels": "labels.csv", "precision": "fp16,int8-7bit:except=head"}
    result = checked("mine.onnx", **given, out="first")
    assert precisions(result) == ["fp32", "fp16", "int8+fp32"] and verdicts(result) == ["pass"] * 3
    assert result.groups[0].data == "16 of 20 images" and "calibrated on 4" in notes(result.groups[0])["calibration"]
    assert result.rows[0].accuracy.samples == 16 and result.rows[0].accuracy.top1 > 0.9
    assert len({tuple(variant.inputs) for variant in result.groups[0].variants}) == 1
    assert Path("mine.onnx").read_bytes() == before and not list(Path().glob("mine_*"))
    made = Path(result.rows[2].model)
    recipe = json.loads(made.with_name("recipe.json").read_text())
    assert recipe["hashes"][made.name] == hashlib.sha256(made.read_bytes()).hexdigest()

    Path("mine.onnx").rename("renamed.onnx")
    with monkeypatch.context() as patched:
        patched.setattr(Converter, "call", lambda *_, **__: pytest.fail("It was made again."))
        again = checked("renamed.onnx", **given)
    assert [v.sha256 for v in again.groups[0].variants] == [v.sha256 for v in result.groups[0].variants]
    made.write_bytes(b"corrupt")
    assert verdicts(checked("renamed.onnx", **given)) == ["pass"] * 3


def test_a_plan_makes_tflite_variants_with_calibration_data_of_their_own(quantizer, pictures):
    shutil.copytree(pictures[0], "plan/all")
    shutil.copy(example.TFLITE, "plan/m.tflite")
    Path("plan/p.toml").write_text(
        'on = "litert:cpu"\n[[model]]\nvariants = ["m.tflite"]\nprecision = ["int8", "int8-dynamic:0-50%"]\n'
        f'calibration = "all"\ninputs = {[f"all/{k}.png" for k in range(9)]}'
    )
    result = checked("plan/p.toml")
    assert precisions(result)[1] == "int8" and set(precisions(result)[2].split("+")) == {"fp32", "int8-weights"}
    assert verdicts(result) == ["pass"] * 3 and "calibrated on 11" in notes(result.groups[0])["calibration"]


def test_a_repair_passes_on_one_sample(corpus):
    model = corpus / "onnx/ultraface_slim320.onnx"
    result = checked(model, on="ort:cpu", precision="repaired", inputs=corpus / "images/face.jpg")
    assert verdicts(result) == ["pass", "pass"] and "weights off the input list" in result.groups[0].variants[1].recipe
    assert ["weights-as-inputs" in notes(row) for row in result.rows] == [True, False]


@pytest.mark.parametrize(
    ("model", "given", "words"),
    [
        (example.ONNX, {"precision": "int8"}, "--calibrate-generated"),
        (example.ONNX, {"precision": "in8"}, "Did you mean int8"),
        (example.ONNX, {"precision": "fp16:neck"}, "No operator"),
        (example.TFLITE_INT8, {"precision": "fp16"}, "int8 already"),
        (example.ONNX, {"portion": "3/2"}, "1/4"),
    ],
)
def test_refusals(model, given, words):
    assert words in refusal(checked, model, **given)


def test_calibrating_on_the_judging_samples_is_refused(pictures):
    given = {"inputs": pictures[0], "calibration": pictures[0], "precision": "int8"}
    assert "must not be those that judge" in refusal(checked, example.ONNX, **given)


def test_a_copy_of_a_judging_sample_does_not_calibrate(pictures):
    given = {"inputs": pictures[0], "calibration": shutil.copytree(pictures[0], "copies"), "precision": "int8"}
    assert "must not be those that judge" in refusal(checked, example.ONNX, **given)


def test_folders_name_the_classes_also_where_a_portion_lacks_one():
    for k in range(8):
        Path(f"all/class{k}").mkdir(parents=True)
        saved(f"all/class{k}/x.npy", np.eye(8, dtype=np.float32)[k : k + 1])
    row = checked(scaled("m.onnx", 2), on="ort:cpu", inputs="all", labels="folders", portion="2/2").rows[0]
    assert (row.accuracy.samples, row.accuracy.top1) == (4, 1)


def test_generated_calibration_gives_a_time_but_no_pass():
    result = checked(example.ONNX, on="ort:cpu", precision="int8", calibrate_generated=True)
    assert precisions(result)[1] == "int8" and verdicts(result)[1] != "pass"


def test_portions_share_the_samples_out_evenly_and_follow_no_pattern():
    parts = [Portion(k, k, 4).indices(42) for k in (1, 2, 3, 4)]
    assert sorted(k for part in parts for k in part) == list(range(42)) and list(map(len, parts)) == [11, 11, 10, 10]
    assert all({k % 2 for k in part} == {0, 1} for part in parts)


def test_expected_outputs_follow_their_samples():
    values = np.arange(80, dtype=np.float32).reshape(10, 8)
    given = {"inputs": saved("x.npy", values), "expected": saved("y.npy", 2 * values), "on": "ort:cpu"}
    result = checked(scaled("double.onnx", 2), **given, portion="2/2")
    assert verdicts(result) == ["pass"]
    assert np.array_equal(next(iter(outputs(result).values()))[:, 0], 2 * values[Portion(2, 2, 2).indices(10)])


def node(kind, inputs, output, name=""):
    return Node(kind, inputs.split(), [output], precision="fp32" if kind == "Conv" else None, name=name)


DETECTOR = [
    *(node("Conv", "x", "a"), node("Relu", "a", "b"), node("Conv", "b", "c", "/stage.2/conv")),
    *(node("Resize", "c", "d"), node("Conv", "d b", "e")),
    *(node("Conv", "e", "f"), node("Conv", "f", "boxes"), node("Conv", "e", "g"), node("Sigmoid", "g", "scores")),
]


@pytest.mark.parametrize(
    ("part", "expected"),
    [
        ("backbone", [0, 1, 2]),
        ("neck", [3, 4]),
        ("head", [5, 6, 7, 8]),
        ("except=head+relu", [0, 2, 3, 4]),
        ("0-50%", [0, 1, 2, 3, 4]),
        ("stage.2", [2]),
        ("s*s", [8]),
    ],
)
def test_parts(part, expected):
    assert sorted(operators_in(part, DETECTOR)) == expected


def test_a_classifier_s_head_is_its_last_layer_unless_its_names_say_otherwise():
    chain = [node("Conv", "x", "a"), node("Conv", "a", "b"), node("Conv", "b", "c"), node("Softmax", "c", "y")]
    assert operators_in("head", chain) == {2, 3}
    chain[1] = node("Conv", "a", "b", "/head/conv")
    assert operators_in("head", chain) == {1}


class Samples:
    """As much of a feed as a maker uses."""

    generates = False

    def __init__(self, *lengths):
        self._tokens = [np.random.default_rng(k).integers(0, 1024, (1, n)) for k, n in enumerate(lengths)]
        self.count, self.shapes_vary = len(lengths), len(set(lengths)) > 1

    def shapes(self, variant):
        return [self._tokens[0].shape]

    def sample(self, index):
        return [[self._tokens[index]]]


@pytest.fixture
def text_model():
    random = np.random.default_rng(0)
    shapes = {"table": (1024, 64), "scale": (64,), "matrix": (64, 1024)}
    weights = [onnx.numpy_helper.from_array(random.normal(size=s).astype(np.float32), n) for n, s in shapes.items()]
    nodes = [
        onnx.helper.make_node("Gather", ["table", "ids"], ["a"]),
        onnx.helper.make_node("LayerNormalization", ["a", "scale"], ["b"]),
        onnx.helper.make_node("MatMul", ["b", "matrix"], ["y"]),
    ]
    takes = onnx.helper.make_tensor_value_info("ids", onnx.TensorProto.INT64, [1, "tokens"])
    gives = onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [1, "tokens", 1024])
    graph = onnx.helper.make_graph(nodes, "text", [takes], [gives], weights)
    onnx.save(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=8), "t.onnx")
    return read_model("t.onnx")


def test_a_variant_takes_a_length_that_calibration_never_saw(text_model):
    ids = {"ids": np.arange(41)[None]}
    right = onnxruntime.InferenceSession(text_model.path).run(None, ids)[0]
    with Maker(text_model, Samples(9), True, no_progress) as maker:
        maker.calibration = Samples(9, 30, 17, 25)
        for text in ("fp16", "int8-7bit", "int8-7bit-clipped-smoothed", "int8-dynamic-7bit-smoothed"):
            path = maker.make(read_recipe(text)).path
            found = onnxruntime.InferenceSession(path).run(None, ids)[0]
            assert np.linalg.norm(found - right) < 0.1 * np.linalg.norm(right)
            assert Path(path).stat().st_size < text_model.bytes * (0.55 if text == "fp16" else 0.3)
        assert maker.most_sensitive(Recipe("int8-dynamic-7bit", smoothed=True), 5) == ["y", "a"]


def test_only_a_fixed_recipe_fixes_the_length_and_only_if_the_samples_share_one(text_model):
    with Maker(text_model, Samples(9, 9), False, no_progress) as maker:
        for precision in ("repaired", "int8-dynamic"):
            assert read_model(maker.make(Recipe(precision, fixed=True)).path).inputs[0].shape == (1, 9)
        assert read_model(maker.make(Recipe("int8-dynamic")).path).inputs[0].shape == (1, None)
    with Maker(text_model, Samples(9, 5), True, no_progress) as maker, pytest.raises(NotMade, match="differ in shape"):
        maker.make(Recipe("int8-dynamic", fixed=True))
