import json
import os
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from builders import onnx_model
from helpers import checked, cli, notes, refusal, saved, verdicts
from onnx import numpy_helper

import edgeproof
from edgeproof import example
from edgeproof.formats.read import read_model
from edgeproof.variants import conversion
from edgeproof.variants.tools.for_onnx import equivalents, portable

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(1, 3, 10, 12)).astype("f")
WEIGHTS = {
    "w": RANDOM.normal(size=(4, 3, 3, 3)).astype("f"),
    "k": RANDOM.normal(size=(5, 4, 3, 3)).astype("f"),
    "dense": RANDOM.normal(size=(7, 480)).astype("f"),
    "bias": RANDOM.normal(size=7).astype("f"),
    "sizes": np.array([1, 4, 15, 17]),
    "pads": np.array([0, 0, 1, 0, 0, 3, 2, 1]),
    "last": np.array([-1]),
    "before": np.array([-100]),
    "order": np.array([2, 0, 1]),
    "repeats": np.array([1, 2, 1, 2]),
    "two": np.array(2),
}
POOL = "y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1, count_include_pad=1>(c)"
RESIZE = 'y = Resize<mode="%s", coordinate_transformation_mode="%s">(c, , , sizes)'


def after_a_convolution(body, opset=17):
    used = {name: value for name, value in WEIGHTS.items() if name == "w" or f" {name}" in body}
    text = f"g (float[1,3,10,12] x) => (y) {{ c = Conv<pads=[1,1,1,1]>(x, w) {body} }}"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in used.items())
    onnx.save(onnx.shape_inference.infer_shapes(model), "m.onnx")
    return "m.onnx"


def truth(path, x=X):
    return onnxruntime.InferenceSession(str(path)).run(None, {"x": x})[0]


def as_a_user_would(folder, x=X):
    """Run a kept file by its script and its interface.json alone."""
    interface = json.loads(Path(folder, "interface.json").read_text())
    (given,), (made,) = interface["inputs"], interface["outputs"]
    x = x.transpose(np.argsort(given.get("to_source_axes", range(4))))
    found = runpy.run_path(str(Path(folder, "run_model.py")))["load"]()({given["name"]: np.ascontiguousarray(x)})
    return found[made["name"]].transpose(made.get("to_source_axes", range(found[made["name"]].ndim)))


@pytest.fixture
def samples():
    return saved("samples.npy", RANDOM.normal(size=(3, 3, 10, 12)).astype("f"))


@pytest.fixture(scope="module")
def pictures():
    with example.image_folder(20) as (folder, _):
        yield folder


@pytest.mark.parametrize(
    ("body", "forms"),
    [
        (POOL, 1),
        ('y = AveragePool<kernel_shape=[2,2], auto_pad="SAME_LOWER">(c)', 1),
        ("y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[0,1,2,0]>(c)", 1),
        ('y = Conv<auto_pad="SAME_LOWER", strides=[2,2]>(c, k)', 1),
        (RESIZE % ("nearest", "half_pixel"), 2),
        (RESIZE % ("linear", "asymmetric"), 1),
        (RESIZE % ("cubic", "align_corners"), 1),
        ("y = Pad(c, pads)", 2),
        ('y = Pad<mode="edge">(c, pads)', 2),
        ("y = Slice(c, last, before, last, last)", 2),
        ("y = Gather<axis=1>(c, order)", 1),
        ("y = Tile(c, repeats)", 2),
        ("y = CumSum(c, two)", 1),
        ("y = SpaceToDepth<blocksize=2>(c)", 1),
        ("y = DepthToSpace<blocksize=2>(c)", 1),
        ("y = LogSoftmax<axis=1>(c)", 2),
        ("y = LpNormalization<axis=1>(c)", 1),
        ("f = Flatten(c) y = Gemm<transB=1, alpha=0.5, beta=2.0>(f, dense, bias)", 1),
        ("y = Celu<alpha=2.0>(c)", 1),
        ("y = Sin(c)", 0),
    ],
)
def test_every_other_form_of_an_operator_gives_its_values(body, forms):
    portable.store(onnx.load(after_a_convolution(body)), "hub.onnx")
    np.savez("sample.npz", **{"0/0": X})
    tried = []
    while change := equivalents.rewrite("hub.onnx", "y", tried, "sample.npz", "other.onnx"):
        tried.append(change["rule"])
        assert onnx.load("other.onnx").graph.node != onnx.load("hub.onnx").graph.node
        np.testing.assert_allclose(truth("other.onnx", -X), truth("m.onnx", -X), atol=1e-4)
    assert len(tried) >= forms and bool(tried) == bool(forms)


def test_outputs_are_matched_by_value_in_any_layout_and_a_wrong_one_matches_nothing():
    a, b = RANDOM.normal(size=(2, 1, 4, 4, 4))
    found = {"first": b.transpose(0, 2, 3, 1), "second": a}
    matches = conversion._matched([{"a": a, "b": b}], [found], 60)
    assert matches == {"second": conversion.Match("a", (0, 1, 2, 3)), "first": conversion.Match("b", (0, 3, 1, 2))}
    for wrong in (a * 1.01, np.ones_like(a), np.full_like(a, np.nan), a[..., :3]):
        assert conversion._matched([{"a": a}], [{"a": wrong}], 60) is None


def test_a_model_reaches_every_format_with_all_that_runs_it(converters, pictures):
    before = Path(shutil.copy(example.ONNX, "mine.onnx")).read_bytes()
    done = cli("convert", "mine.onnx", "--to", "tflite,ncnn,openvino", "--inputs", pictures, "--out", "files")
    assert done.returncode == 0 and "mine.tflite, mine.param, mine.xml pass" in " ".join(done.stdout.split())
    assert Path("mine.onnx").read_bytes() == before and sorted(os.listdir()) == ["cache", "files", "mine.onnx"]
    shutil.rmtree("cache")
    result = edgeproof.report("files")
    assert [variant.label for variant in result.groups[0].variants] == ["onnx", "tflite", "ncnn", "openvino"]
    (x,) = np.load("files/ncnn/sample.npz").values()
    session = onnxruntime.InferenceSession("mine.onnx")
    for word, (file,) in result.converted.items():
        assert Path(file).parent == Path("files", word).absolute()
        (expected,) = session.run(None, {session.get_inputs()[0].name: x})
        np.testing.assert_allclose(as_a_user_would(Path(file).parent, x), expected, atol=1e-4)
    (described,) = json.loads(Path("files/tflite/interface.json").read_text())["inputs"]
    assert described["layout"] == "NHWC" and "RGB" in described["preprocessing"]


@pytest.mark.parametrize(
    ("body", "opset", "to", "step"),
    [
        (POOL, 17, "tflite,ncnn", "rewrote AveragePool (y)"),
        ("y = Softmax<axis=1>(c)", 11, "tflite,ncnn", "raised from opset 11"),
        # Its first form, with Gather, is wrong there too.
        (RESIZE % ("nearest", "half_pixel"), 17, "ncnn", "rewrote Resize (y)"),
    ],
    ids=["pool", "softmax", "resize"],
)
def test_what_a_converter_gets_silently_wrong_is_mended(converters, samples, body, opset, to, step):
    result = edgeproof.convert(after_a_convolution(body, opset), to=to, inputs=samples, out="files")
    assert all(step in each.recipe and "Gather" not in each.recipe for each in result.groups[0].variants[1:])
    for word in to.split(","):
        np.testing.assert_allclose(as_a_user_would(f"files/{word}"), truth("m.onnx"), atol=1e-4)


def test_an_operator_without_another_form_is_named_and_leaves_no_file(converters, samples):
    model = after_a_convolution("r = Relu(c) odd = Hardmax<axis=1>(r) y = Add(odd, c)")
    done = cli("convert", model, "--to", "ncnn,openvino", "--inputs", samples, "--out", "files")
    result = edgeproof.report("files")
    assert done.returncode == 1 and verdicts(result) == ["pass", "failed", "pass"]
    assert "at fault is Hardmax (odd)" in notes(result.rows[1])["not-converted"]
    assert result.converted["ncnn"] == [] and not Path("files/ncnn").exists()
    assert "There is no file for ncnn." in result.groups[0].advice


def test_a_text_model_comes_with_its_tokenizer():
    text = "(int64[1,n] input_ids) => (float[1,n,2] y) { y = Gather(words, input_ids) }"
    model = onnx_model("words.onnx", text, words=RANDOM.normal(size=(6, 2)).astype("f"))
    Path("vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\nyes\nno\n")
    Path("lines.txt").write_text("yes no\nno\n")
    edgeproof.convert(model, to="openvino", inputs="lines.txt", out="files")
    assert Path("files/openvino/vocab.txt").read_text() == Path("vocab.txt").read_text()
    assert "from text by vocab.txt" in Path("files/openvino/interface.json").read_text()


def test_a_file_that_fails_its_check_is_not_kept(pictures):
    given = {"to": "openvino", "precision": "fp16", "inputs": pictures, "task": "tensor", "limits": {"snr_db": 150}}
    result = edgeproof.convert(example.ONNX, **given, out="files")
    assert verdicts(result)[1] == "fail" and result.converted == {"openvino": []}
    assert not list(Path("files").rglob("*.xml"))


def test_the_edge_tpu_gets_a_file_of_integers_and_its_compiler(converters, pictures, monkeypatch):
    program, double = Path("bin/edgetpu_compiler").absolute(), Path(__file__).parents[1] / "support/doubles"
    program.parent.mkdir()
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.defpath}")
    monkeypatch.setenv("DOUBLE_COMPILER_LOG", os.path.abspath("compiler.log"))
    result = edgeproof.convert(example.ONNX, to="edgetpu", inputs=pictures, out="plain")
    (file,) = result.converted["edgetpu"]
    assert {tensor.dtype for tensor in (*read_model(file).inputs, *read_model(file).outputs)} == {"int8"}
    assert "the Edge TPU takes" in result.groups[0].advice and "run `edgetpu_compiler " in result.groups[0].advice
    # Its input's scale came from our own preprocessing, and is no evidence for that.
    assert not any("input scale" in words for variant in result.groups[0].variants for words in variant.inputs)
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{double / "edgetpu_compiler.py"}" "$@"\n')
    program.chmod(0o755)
    result = edgeproof.convert(example.ONNX, to="edgetpu", inputs=pictures, out="compiled")
    assert len(list(Path("compiled").glob("edgetpu*/*_edgetpu.tflite"))) == 1
    assert "has not run" in result.groups[0].advice


def test_run_puts_the_formats_in_one_table_and_says_which_shape_is_fixed(converters, monkeypatch):
    monkeypatch.setattr("edgeproof.execute.group.SLOW_REFERENCE_MACS", 0)
    text = "(float[1,3,height,width] x) => (float[1,4,height,width] y) { y = Conv<pads=[1,1,1,1]>(x, w) }"
    model = onnx_model("open.onnx", text, w=WEIGHTS["w"])
    inputs = saved("x.npy", np.concatenate([X, -X]))
    result = checked(model, to="tflite", inputs=inputs, on=["ort:cpu", "litert:cpu"])
    assert [row.route.partition(":")[0] for row in result.rows] == ["ort", "litert"]
    assert verdicts(result) == ["pass", "pass"] and "only 1x3x10x12" in notes(result.groups[0])["shapes-fixed"]
    assert result.rows[1].checks.runtime is None and result.rows[1].checks.precision.samples == 2


def test_tune_hands_back_the_format_that_was_asked_for(converters, pictures):
    result = edgeproof.tune(example.ONNX, on="ncnn:cpu", threads=1, inputs=pictures, budget=10, out="tuned")
    assert result.tuning.file.endswith(".param") and result.rows[result.best].route.startswith("ncnn:cpu")
    assert Path("tuned", result.tuning.file).with_suffix(".bin").exists()
    assert set(verdicts(checked("tuned/plan.toml"))) <= {"pass", "unsupported"}


def test_what_cannot_be_converted_is_refused():
    assert "ONNX or PyTorch source" in refusal(edgeproof.convert, example.TFLITE, to="ncnn")
    assert "tflite" in refusal(edgeproof.convert, example.ONNX, to="tflit")
    assert "--to tflite" in refusal(edgeproof.convert, example.ONNX, to=[])
