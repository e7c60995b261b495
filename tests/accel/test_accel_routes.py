"""The routes accel:exact, accel:python and accel:custom, and the guide to them."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import builders
import numpy as np
import pytest
import quantized
from helpers import checked, cli, notes, outputs, quick, verdicts

import edgeproof
from edgeproof import example
from edgeproof.devices.accel import target
from edgeproof.devices.accel.runtime import ROUNDINGS, build
from edgeproof.formats.base import Reference, Route

pytestmark = pytest.mark.usefixtures("delegate")
GUIDE = Path(__file__).parents[2] / "docs/guides/accelerator.md"
BACKEND = """
#include <string.h>
#include "edgeproof_backend.h"

static int declines(void *self, const EpLayer *l) { return l->kind == EP_CONV; }
static int run(void *self, const EpLayer *l, void *prepared, const void *input, void *output, char *error) { return 1; }
static int copy(void *self, const EpLayer *l, void *prepared, const void *const *inputs, void *output, char *error) {
  return !memcpy(output, inputs[1], l->out_h * l->out_w * l->out_c);
}
const EpBackend *edgeproof_backend(void) {
  static const EpBackend backend = {EP_BACKEND_VERSION, .declines = declines, .run = run, .kinds = KINDS, copy};
  return &backend;
}
"""
FUNCTIONS = """
def right(layer, x):
    return layer.reference(x)

def off_by_one(layer, x):
    y = layer.reference(x)
    if layer.number == 1:
        y[0, 2, 3, 5] ^= 1
    return y

def pools(layer, x):
    if layer.kind != "MAX_POOL_2D":
        return layer.reference(x)
    return x.min(axis=(1, 2), keepdims=True)

pools.edgeproof_kinds = ["MAX_POOL_2D"]

def raises(layer, x):
    return 1 // 0

def floats(layer, x):
    return layer.reference(x) * 1.0

def unclamped(layer, x):
    return layer.reference(x).astype(int) + 300
"""


def test_exact_is_identical_and_profiled_by_layer(old_python):
    on = [
        "litert:reference",
        "accel:exact",
        "accel:exact,kernels=scalar,threads=2",
        f"accel:exact,rounding=double,python={old_python}",
    ]
    result = checked(quantized.small_model(), on=on, profile=True)
    assert verdicts(result) == ["pass"] * 4
    for row in (1, 2):
        assert all(map(np.array_equal, outputs(result, 0).values(), outputs(result, row).values()))
    placement = result.rows[1].placement
    assert (placement.ops, placement.ops_on_device, placement.partitions, placement.mac_share) == (4, 4, 1, 1)
    assert not placement.software and "scalar" in result.rows[2].placement.api
    ran = [(op.index, op.device) for op in result.rows[1].profile.operators]
    assert ran == [(0, "exact"), (1, "exact"), (2, "exact"), (3, "exact")]


def test_each_rounding_is_the_one_that_it_is_named_after(corpus):
    """XNNPACK rounds in float, and this model is dense layers alone."""
    result = checked(
        corpus / "tflite/ad_int8.tflite", on=["litert:cpu", *(f"accel:exact,rounding={each}" for each in ROUNDINGS)]
    )
    xnnpack, *ours = (next(iter(outputs(result, row).values())) for row in range(6))
    found = dict(zip(ROUNDINGS, ours, strict=True))
    assert np.array_equal(found["float"], xnnpack) and np.array_equal(found["single"], found["reference"])
    assert len({found[name].tobytes() for name in ("reference", "double", "truncate16")}) == 3


def test_lockstep_names_the_first_differing_layer_and_element():
    Path("mine.py").write_text(FUNCTIONS)
    names = ("mine:right", "mine.py:off_by_one", "mine:raises", "mine:floats", "mine:unclamped", "mine:absent")
    result = quick(quantized.small_model(), on=[f"accel:python,function={name},check=1" for name in names])
    assert verdicts(result) == ["pass", "fail", "failed", "failed", "failed", "unavailable"]
    assert result.best is None and result.rows[0].placement.software
    mismatch = notes(result.rows[1])["lockstep-mismatch"]
    assert re.match(
        r"Layer 1 \(operator 1, DEPTHWISE_CONV_2D\).* at \[0, 2, 3, 5\] of 1x4x4x8 .* 1 of 128 values differ", mismatch
    )
    said = [row.notes[0].message for row in result.rows[2:]]
    assert "ZeroDivisionError" in said[0] and said[0].endswith("(mine.py, line 19).")
    assert "float64, not integers" in said[1] and "int8 cannot hold" in said[2] and "absent" in said[3]


def test_a_function_gets_the_kinds_that_it_names_and_no_others():
    Path("mine.py").write_text(FUNCTIONS)
    on = [f"accel:python,function=mine:{name},check=1" for name in ("right", "pools")]
    old, new, limited = checked(quantized.small_model(), on=[*on, "accel:exact,edgeproof_kinds=weighted"]).rows
    assert old.placement.left_over == limited.placement.left_over == {"MAX_POOL_2D": 1} and old.verdict == "pass"
    assert notes(new)["lockstep-mismatch"].startswith("Layer 3 (operator 2, MAX_POOL_2D)") and new.verdict == "fail"


def test_a_c_back_end_opts_in_and_one_that_is_merely_built_again_does_not():
    Path("mine.c").write_text(BACKEND)
    for name, kinds in (("again", "0"), ("adding", "EP_KIND(EP_ADD)")):
        subprocess.run(
            ["cc", "-shared", "-fPIC", f"-I{build.SOURCES}", f"-DKINDS={kinds}", "-o", name, "mine.c"], check=True
        )
    net = quantized.Net(0, (1, 6, 6, 4))
    model = net.save("m.tflite", net.combine("ADD", net.start, net.convolve(net.start, 4)))
    again, adding = checked(model, on=[f"accel:custom,library=./{name},check=1" for name in ("again", "adding")]).rows
    assert again.status == "unsupported" and "took none of the operators" in again.notes[0].message
    assert notes(adding)["lockstep-mismatch"].startswith("Layer 0 (operator 1, ADD)")


def test_what_is_left_out_is_predicted_with_its_reason(corpus):
    net = quantized.Net(0, (1, 6, 6, 4))
    taken = net.convolve(net.start, 4)
    grouped = net.convolve(taken, 4, groups=2)
    ends = net.convolve(grouped, 4), net.convolve(taken, 4, activation=4)
    odd = net.save("odd.tflite", *ends)
    odder = net.save("odder.tflite", *ends, net.convolve(taken, 4, zero_point=3))  # which LiteRT refuses too
    assert [each.rule for each in edgeproof.inspect(odder, target="accel").refused] == [
        "one-group",
        "clamping-activation",
        "symmetric-weights",
    ]
    net = quantized.Net(0, (1, 6, 6, 4))
    five = net.plain("RESHAPE", [net.start], (1, 6, 6, 2, 2), constants=[[1, 6, 6, 2, 2]])
    ends = net.mean(net.start, [1, 3]), net.pad(net.start, [(1, 0), *[(0, 0)] * 3]), net.combine("ADD", five, five)
    others = net.save("others.tflite", *ends, net.activate("TANH", net.constant((3,))))
    rules = [each.rule for each in edgeproof.inspect(others, target="accel").refused]
    assert rules == ["neighbouring-axes", "unpadded-batch", "known-rank", "computed-input"]
    real = ("resnet_int8", "keras_lstm_mnist_ptq", "movenet_single_pose_lightning_ptq")
    for file in (odd, others, *(corpus / f"tflite/{name}.tflite" for name in real)):
        predicted, (row,) = edgeproof.inspect(file, target="accel").placement, checked(file, on="accel:exact").rows
        for name in ("ops", "ops_on_device", "left_over", "partitions", "mac_share"):
            assert getattr(predicted, name) == getattr(row.placement, name), (file, name)
    floats = builders.split_by_normalization()
    assert (
        json.loads(cli("inspect", floats, "--for", "accel", "--json").stdout)["refused"][0]["rule"]
        == "eight-bit-tensors"
    )
    assert verdicts(checked(floats, on="accel:exact")) == ["unsupported"]


def test_it_speeds_up_the_reference_only_where_it_is_exact_and_not_on_trial(monkeypatch):
    model = quantized.small_model()
    plain = checked(model, on="litert:cpu").rows[0].checks.runtime
    monkeypatch.setattr(target, "BUILD_SECONDS", 0)
    sped_up = checked(model, on="litert:cpu").rows[0].checks.runtime
    assert "sped up" in sped_up.against and sped_up.errors == plain.errors
    assert checked(model, on="accel:exact").rows[0].checks.runtime.against == plain.against
    inexact = Route("accel", "exact", options={"verify": "1", "rounding": "truncate16"})
    monkeypatch.setattr(target, "SPED_UP", Reference(inexact, "wrong"))
    (row,) = checked(example.TFLITE_INT8, on="litert:cpu").rows
    assert (row.verdict, row.checks.runtime.against) == ("pass", plain.against) and "reference-fallback" not in notes(
        row
    )


def test_the_guide(corpus, verilator):
    """A block after a file's name in bold is saved. In the others, what follows a command must be in its output."""
    shutil.copy(corpus / "tflite/vww_int8.tflite", "model.tflite")
    shutil.copytree(corpus / "images", "photos")
    environment, ran = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}, 0
    for name, body in re.findall(r"(?:\*\*([\w.]+)\*\*\n\n)?```\w+\n(.*?)```", GUIDE.read_text(), re.S):
        if name:
            Path(name).write_text(body)
        for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", body, re.M):
            done = subprocess.run(["bash", "-c", command], capture_output=True, text=True, env=environment, check=False)
            assert done.returncode == ("# exits with 1" in command), done.stdout + done.stderr
            printed, ran = " ".join(done.stdout.split()), ran + 1
            assert all(" ".join(line.split()) in printed for line in shown.splitlines()), printed
    assert ran >= 10
