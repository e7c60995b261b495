"""What every route must do, on every format that it reads."""

import builders
import numpy as np
import pytest
from helpers import checked, notes, outputs, quick, saved, verdicts
from ncnn_models import ncnn_model

from edgeproof.planning import routes
from edgeproof.worker.runtimes.openvino import Node, kernel_precisions

# Our own delegate takes no float model, and has tests of its own.
ON_VULKAN = ("litert:gpu", "ort:gpu", "ncnn:gpu")


def model_in(model_format):
    """Two outputs, not in alphabetical order, and an open batch."""
    if model_format == "tflite":
        return builders.tflite_model("m.TFLITE", builders.multiplier({"z": 2, "a": 3}, shape=(-1, 4)))
    if model_format == "ncnn":
        products = "BinaryOp two 1 1 1 z 0=2 1=1 2=2.0", "BinaryOp three 1 1 2 a 0=2 1=1 2=3.0"
        return ncnn_model("m.PARAM", "Input x 0 1 x 0=4 1=-1", "Split both 1 2 x 1 2", *products)
    text = "(float[n,4] x) => (float[n,4] z, float[n,4] a) { z = Mul(x, two) a = Mul(x, three) }"
    model = builders.onnx_model("m.ONNX", text, two=np.float32(2), three=np.float32(3))
    return model if model_format == "onnx" else builders.openvino_ir("m.xml", model)


@pytest.mark.parametrize("model_format", ["tflite", "onnx", "openvino", "ncnn"])
@pytest.mark.parametrize("batch", [1, 3])
def test_outputs_placement_and_times(model_format, batch, lavapipe):
    able = [
        f"{name}:{device}"
        for name, runtime in routes.runtimes().items()
        for device, declared in runtime.devices.items()
        if model_format in runtime.formats
        and not declared.on_request
        and (not declared.accelerator or f"{name}:{device}" in ON_VULKAN)
    ]
    data = np.arange(24, dtype=np.float32).reshape(-1, batch, 4)
    shapes = {"x": (batch, 4)} if batch > 1 else None
    if model_format == "ncnn":  # Its batch axis is always 1, so the next axis is the open one.
        data, shapes = data[:, None], {"x": (1, batch, 4)}
    result = quick(model_in(model_format), on=able, inputs=saved("x.npy", data), shapes=shapes)
    assert verdicts(result) == ["pass"] * len(able)
    for number, row in enumerate(result.rows):
        np.testing.assert_array_equal(outputs(result, number)["z"], data * 2)
        np.testing.assert_array_equal(outputs(result, number)["a"], data * 3)
        assert (row.placement.evidence, row.placement.software) == ("observed", ":gpu" in row.route)
        assert 0 < row.placement.ops_on_device <= row.placement.ops
        assert min(row.load_ms, row.first_ms, row.latency_ms.p50, row.memory_mb) > 0


def test_openvino_tells_the_precision_of_fused_attention():
    dense = Node("FullyConnected", "brgemm_avx512_f32", "query")
    attention = Node("Subgraph", "jit_avx512_bf16", "scores,softmax,mixing")
    gelu = Node("Subgraph", "jit_avx512_bf16", "erf,mul")
    assert kernel_precisions([dense, attention, gelu], lambda: {"query", "scores", "mixing"}) == ["fp32", "bf16"]
    assert kernel_precisions([dense, gelu], lambda: {"query"}) == ["fp32"]


@pytest.mark.parametrize(
    ("kind", "code", "precision"),
    [
        # The GPU plugin's names, as its graph.cpp and program.cpp make them.
        ("Convolution", "convolution_gpu_bfyx_f16__f32", "fp32"),
        ("FullyConnected", "jit:gemm:any__u8", "int8"),
        ("LSTM_Seq", "lstm_cell_and_seq_ref__f16", "fp16"),
        ("Pooling", "pooling_gpu_ref__i8", "int8"),
        # As the aarch64 wheel gave them on an emulated Cortex-A76, where fp16 is the default.
        ("Convolution", "gemm_acl_f16", "fp16"),
        ("FullyConnected", "acl_f32", "fp32"),
    ],
)
def test_openvino_tells_the_precision_on_a_gpu_and_on_arm(kind, code, precision):
    conversion = Node("Subgraph", "jit_f32", "input")
    assert kernel_precisions([conversion, Node(kind, code, "layer")], set) == [precision]


def test_openvinos_dynamic_quantization_is_labelled_int8():
    random = np.random.default_rng(0)
    weights, x = random.integers(-127, 128, (64, 32), np.int8), random.normal(size=(4, 64)).astype(np.float32)
    text = "(float[1,64] x) => (float[1,32] y) { w = DequantizeLinear(q, s) y = MatMul(x, w) }"
    model = builders.onnx_model("m.onnx", text, q=weights, s=np.float32(0.01))
    on = ["openvino:cpu,precision=f32", "openvino:cpu,precision=f32,safe_int8=1"]
    result = checked(model, inputs=saved("x.npy", x), on=on)
    # Only a CPU with VNNI rounds the inputs.
    rounded = not np.allclose(outputs(result, 0)["y"].reshape(4, 32), x @ (weights * 0.01), atol=1e-3)
    assert [row.placement.precision for row in result.rows] == ["int8" if rounded else "fp32", "fp32"]
    assert ("precision-differs" in notes(result.rows[0])) == rounded
