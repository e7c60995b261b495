"""Labels, accuracy, and expected outputs."""

from pathlib import Path

import builders
import numpy as np
import onnx
import pytest
from helpers import checked, notes, quick, refusal, saved, verdicts
from PIL import Image

import edgeproof
from edgeproof import example
from edgeproof.checks import accuracy
from edgeproof.example.images import CLASSES, draw_images
from edgeproof.inputs.labels import read_labels
from edgeproof.schema.plan import Checking

SAMPLES = ["photos/a 1.jpg", "photos/Bär.PNG", "photos/c.jpg"]
NAMES = "tench, Tinca tinca\ngold fish\ncat\n"


def numbered(content, name="labels.csv", samples=SAMPLES, classes=3, names=NAMES):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    Path("names.txt").write_text(names)
    return read_labels(Checking(labels=name, label_names="names.txt"), samples, []).numbered(classes)[0]


@pytest.mark.parametrize(
    "content",
    [
        "a 1.jpg,2\nBär.PNG,0\nc.jpg,1\n",
        "file,label\nc.jpg,1\na 1.jpg,2\nbär.png,0",
        "\ufeffDatei;Klasse\r\n;\r\na 1.jpg;2,0\r\n\r\nBär.PNG;0\r\nc.jpg;1\r\n;\r\n",
        "sep=;\nMy labels;;\nlabel;file;\n2;a 1.jpg;\n0;Bär.PNG;\n1;c.jpg;\n",
        "file\tlabel\na 1.jpg\t2\nBär.PNG\t0\nc.jpg\t1\n".encode("utf-16"),
        "a 1.jpg,2\nBär.PNG,0\nc.jpg,1\n".encode("cp1252"),
        ',file,label\n0,"C:\\data\\photos\\a 1.jpg", 2\n1,photos/Bär.PNG,0\n2,c,1\n3,gone.jpg,1\n',
        "0,a 1.jpg,2\n1,Bär.PNG,0\n2,c.jpg,1\n",
        'a 1.jpg,Cat\nBär.PNG,"tench, Tinca tinca"\nc.jpg,gold_fish\n',
        "a 1.jpg cat\nBär.PNG tench\nc.jpg gold fish\n",
        "2\n0\n1\n",
        "label\r2\r0\r1\r",
        "2,0,1",
        "2.000000000000000000e+00\n0.000000000000000000e+00\n1.000000000000000000e+00\n",
        "cat\ntench\ngold fish\n",
    ],
)
def test_label_files_as_people_save_them(content):
    assert numbered(content) == [2, 0, 1]


@pytest.mark.parametrize(
    "values", [[2, 0, 1], [[2.0], [0.0], [1.0]], np.eye(3)[[2, 0, 1]], ["cat", "tench", "gold fish"]]
)
def test_labels_in_an_array(values):
    assert numbered(Path(saved("l.npy", values)).read_bytes(), "labels.npy") == [2, 0, 1]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("2\n0\n", "no labels for the 3 samples"),
        ("a 1.jpg,2\nBär.PNG,0\nc.jpg,3\n", "has 3 classes"),
        ("a 1.jpg,cta\nBär.PNG,cat\nc.jpg,cat\n", "Did you mean cat?"),
        ("a 1.jpg,2\nBär.PNG,0\nc.jpg,1\nc.jpg,2\n", "line 4"),
        ("a 1.jpg,2,1\nBär.PNG,0,1\nc.jpg,1,1\n", "which column"),
        ("file,label\na 1.jpg,\nBär.PNG,\nc.jpg,\n", "is empty"),
        ("file,label,fold\na 1.jpg,,1\nBär.PNG,,0\nc.jpg,,1\n", "is empty"),
        (b"PK\x03\x04\0\0", "Save the sheet as CSV"),
    ],
)
def test_bad_label_files(content, words):
    assert words in refusal(numbered, content)


def test_a_name_that_two_samples_share_needs_its_folder():
    samples = ["cats/1.jpg", "dogs/1.jpg"]
    assert "could be" in refusal(numbered, "1.jpg,0\n1.jpg,1\n", samples=samples)
    assert numbered("dogs/1.jpg,1\ncats/1.jpg,0\n", samples=samples) == [0, 1]


@pytest.mark.parametrize(
    "content", [",id,label\n0,2,1\n1,0,2\n2,1,0\n", "label,id\n1,2\n2,0\n0,1\n", "2,1\n0,2\n1,0\n"]
)
def test_files_named_by_numbers(content):
    assert numbered(content, samples=["0.png", "1.png", "2.png"]) == [2, 0, 1]


def test_classes_named_by_numbers():
    assert numbered("1\n10\n2\n", names="1\n10\n2\n") == [0, 1, 2]


@pytest.mark.parametrize(
    ("graph", "labels"),
    [
        ("(float[1,3] features, float[1,2] logits) { features = Neg(x) logits = MatMul(x, pair) }", [0, 1]),
        ("(float[1,1] y) { y = MatMul(x, gap) }", [0, 1]),
        (
            '(seq(map(string, float)) y) { y = ai.onnx.ml.ZipMap<classlabels_strings = ["low", "mid", "high"]>(x) }',
            ["low", "mid"],
        ),
    ],
    ids=["several outputs", "one logit", "a map"],
)
def test_the_scores_are_found_and_read_rightly(graph, labels):
    weights = {"pair": np.eye(3, 2, dtype=np.float32), "gap": np.float32([[-1], [1], [0]])}
    model = onnx.load(builders.onnx_model("m.onnx", f"(float[1,3] x) => {graph}", **weights))
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    onnx.save(model, "m.onnx")
    data = saved("x.npy", [[0.6, 0.3, 0.1], [0.3, 0.6, 0.1]])
    assert checked("m.onnx", on="ort:cpu", inputs=data, labels=saved("y.npy", labels)).rows[0].accuracy.top1 == 1


def test_a_mistyped_key_among_expected_outputs():
    model = builders.onnx_model(
        "m.onnx", "(float[1] x) => (float[1] a, float[1] logits) { a = Neg(x) logits = Abs(x) }"
    )
    expected = saved("y.npz", a=[-1.0], logit=[0.0])
    assert "Did you mean logits?" in refusal(quick, model, inputs=saved("x.npy", [1.0]), expected=expected)


def test_wilson_and_mcnemar():
    assert accuracy.wilson(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert accuracy.mcnemar(1, 9) == pytest.approx(2 * 11 / 1024)
    assert (accuracy.mcnemar(0, 0), accuracy.mcnemar(3, 3)) == (1, 1)


def test_accuracy_its_change_and_the_answers_that_changed():
    # The second file adds 0.2 to class 0, which turns 8 narrow answers of 100.
    text = "(float[1,3] x) => (float[1,3] logits) { logits = Add(x, bias) }"
    files = [builders.onnx_model(f"{k}.onnx", text, bias=np.float32([bias, 0, 0])) for k, bias in enumerate((0, 0.2))]
    data = np.float32([[0.9, 1, -30]] * 8 + [[0, 30, 0]] * 82 + [[0, 0, 30]] * 10)
    Path("names.txt").write_text(NAMES)
    result = quick(
        *files, on="ort:cpu", inputs=saved("x.npy", data), labels=saved("y.npy", [1] * 100), label_names="names.txt"
    )
    first, second = (row.accuracy for row in result.rows)
    assert (first.top1, first.change, second.top1, second.lost, second.gained) == (0.9, 0, 0.82, 8, 0)
    assert (second.p_value, second.change) == (pytest.approx(2 / 256), pytest.approx(-0.08))
    assert second.low < 0.82 < second.high
    assert second.change_low < -0.08 < second.change_high < 0
    assert (result.rows[1].checks.precision.missed, result.rows[1].checks.accuracy.verdict) == ([], "fail")
    assert [change.sample for change in result.rows[1].changed] == list(range(8))
    assert "x.npy[0]  gold fish -> tench, Tinca tinca (label: gold fish)" in edgeproof.export(result)


def test_one_folder_a_class():
    for number, (picture, label) in enumerate(zip(*draw_images(30, seed=1), strict=True)):
        Path("shapes", CLASSES[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(f"shapes/{CLASSES[label]}/{number}.png")
    Path("names.txt").write_text("".join(f"{k} {name}\n" for k, name in enumerate(CLASSES)))
    result = checked(example.ONNX, on="ort:cpu", inputs="shapes", labels="shapes", label_names="names.txt")
    assert (result.rows[0].accuracy.top1, result.rows[0].accuracy.samples) == (1, 30)
    alphabetical = checked(example.ONNX, on="ort:cpu", inputs="shapes", labels="folders")
    assert "alphabetical order" in notes(alphabetical.groups[0])["labels"]


def test_labels_that_are_off_by_one_are_noticed():
    model = builders.identity("m.onnx", "1,10")
    result = checked(model, on="ort:cpu", inputs=saved("x.npy", np.eye(10)[1:]), labels=saved("y.npy", range(9)))
    assert "label +1 on 9 of 9" in notes(result.rows[0])["labels-shifted"]


def test_names_come_from_the_model_or_from_a_list_given_as_labels(corpus):
    files = [corpus / f"tflite/mobilenet_v1_0.25_224_{precision}.tflite" for precision in ("fp32", "uint8")]
    Path("l.csv").write_text("parrot.jpg,macaw\nhot_dog.jpg,hotdog\nowl.jpg,tench\n")
    result = checked(*files, on="litert:cpu", inputs=corpus / "images", labels="l.csv")
    assert result.rows[0].accuracy.samples == 3
    assert "7 samples have no label" in notes(result.groups[0])["labels-missing"]
    listed = checked(*files, on="litert:cpu", inputs=corpus / "images", labels=corpus / "data/imagenet_labels.txt")
    assert listed.rows[0].accuracy is None
    assert listed.rows[1].changed
    assert not any(change.answer.startswith("class ") for change in listed.rows[1].changed)


@pytest.mark.parametrize(("factor", "verdict"), [(2, "pass"), (3, "fail")])
@pytest.mark.parametrize("form", ["folders", "one file", "own file"])
def test_expected_outputs_are_the_reference(form, factor, verdict):
    x = np.float32([[[1, 2]], [[3, 4]]])
    if form == "folders":
        for number, sample in enumerate(x):
            Path(f"data/test_data_set_{number}").mkdir(parents=True)
            for name, value in (("input_0", sample), ("output_0", sample * factor)):
                onnx.save_tensor(onnx.numpy_helper.from_array(value), f"data/test_data_set_{number}/{name}.pb")
        given = {"inputs": "data"}
    elif form == "one file":
        given = {"inputs": saved("both.npz", x=x, y=x * factor)}
    else:
        given = {"inputs": saved("x.npy", x), "expected": saved("answers.npz", y=x[:, 0] * factor)}
    result = checked(builders.double(), on="ort:cpu", **given)
    assert (verdicts(result), result.rows[0].checks.runtime.against) == ([verdict], "the expected outputs")
    assert ("expected-differs" in notes(result.groups[0])) == (verdict == "fail")


def test_expected_outputs_that_do_not_belong():
    model, data = builders.double(), saved("x.npy", np.ones((2, 2)))
    assert "does not fit 2 samples" in refusal(quick, model, inputs=data, expected=saved("y.npy", np.ones((3, 2))))
    assert "the model gives 1x2" in refusal(quick, model, inputs=data, expected=saved("y.npy", np.ones((2, 5))))


def test_a_no_break_space_names_a_file_and_an_empty_list_of_names_is_refused():
    Path("labels.csv").write_text("a\xa0b.jpg,1\nc.jpg,0\n", "utf-8")
    for name in ("c.jpg", "a b.jpg"):
        Path(name).touch()
    assert read_labels(Checking(labels="labels.csv"), ["c.jpg", "a b.jpg"], []).written == ["0", "1"]
    Path("names.txt").touch()
    assert "holds no names" in refusal(read_labels, Checking(label_names="names.txt"), [], [])
