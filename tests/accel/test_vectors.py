"""`accel dump` and `accel replay`, and the files between them."""

import io
import json
import re
from dataclasses import replace
from pathlib import Path

import builders
import numpy as np
import pytest
import quantized
from helpers import cli, refusal

import edgeproof
from edgeproof.devices.accel import vectors
from edgeproof.devices.accel.replay import read_vector
from edgeproof.devices.accel.runtime.binding import KINDS, POOLINGS
from edgeproof.devices.accel.vectors import Vector

pytestmark = pytest.mark.usefixtures("delegate")
EXTREMES = [0, -1, 1, 2, 7, 8, 255, 2**31 - 1, -(2**31), 2**31, 9999999999]


def test_tfaccs_own_vectors_replay_and_are_written_back_byte_for_byte(corpus):
    files = sorted(corpus.parent.glob("vectors/*.in"))
    done = cli("accel", "replay", *files, "--on", "accel:exact,rounding=truncate16", "--json")
    assert (done.returncode, json.loads(done.stdout)["layers"], json.loads(done.stdout)["mismatches"]) == (0, 7, 0)
    other = cli("accel", "replay", *files)
    assert other.returncode == 1 and "by up to 1;" in other.stdout and "rounding=truncate16" in other.stdout
    for file in files:
        assert vectors.write_tdump(read_vector(file)) == {file.name: file.read_bytes()}


@pytest.mark.parametrize(("kind", "rounding"), [("npz", "reference"), ("npz", "float"), ("tdump", "truncate16")])
def test_a_dump_replays_and_one_changed_value_is_found(kind, rounding):
    written = edgeproof.accel_dump(quantized.small_model(), out="v", format=kind, rounding=rounding, samples=2)
    assert (written.layers, len(written.files)) == (3, 6)
    first, second = (read_vector(Path("v", name)) for name in written.files[:2])
    assert np.array_equal(first.output, second.input)
    on = f"accel:exact,rounding={rounding},kernels=scalar"
    assert (edgeproof.accel_replay("v", on=on).layers, edgeproof.accel_replay("v", on=on).mismatches) == (6, 0)
    output = second.output.copy()
    output[0, 1, 2, 3] ^= 4
    Path("changed").write_bytes(
        *{"npz": vectors.write_npz, "tdump": vectors.write_tdump}[kind](replace(second, output=output)).values()
    )
    (row,) = edgeproof.accel_replay("changed", on=on).files
    assert (row.mismatches, row.largest, row.first.place) == (1, 4, [0, 1, 2, 3])


def test_hex_holds_the_same_numbers():
    model = quantized.small_model()
    for kind in ("hex", "npz"):
        assert cli("accel", "dump", model, "--layers", "1", "--format", kind, "--out", kind).returncode == 0
    with np.load("npz/layer-001.npz") as arrays:
        for name in ("input", "filter", "bias", "multiplier", "shift", "output"):
            lines, bits = Path(f"hex/layer-001.{name}.hex").read_text().split(), 8 * arrays[name].itemsize
            assert all(len(line) == bits // 4 for line in lines)
            assert [int(line, 16) for line in lines] == [value % 2**bits for value in arrays[name].ravel().tolist()]
        assert json.loads(Path("hex/layer-001.json").read_text())["padding"] == arrays["padding"].tolist() == [1, 1]


def test_what_cannot_be_dumped_is_refused_and_leaves_nothing():
    def refused(model, **arguments):
        return refusal(edgeproof.accel_dump, model, out="v", **arguments)

    for words, shape, dtype, more in (
        ("uint8", (1, 4, 4, 2), np.uint8, {}),
        ("a batch", (2, 4, 4, 2), np.int8, {}),
        ("dilation above 7", (1, 4, 4, 2), np.int8, {"dilation": (8, 8)}),
    ):
        net = quantized.Net(0, shape, dtype)
        assert words in refused(
            net.save("m.tflite", net.convolve(net.convolve(net.start, 2), 2, **more)), format="tdump"
        )
    model = quantized.small_model()
    assert "full multiplier" in refused(model, format="tdump", rounding="double")
    assert "layers 0-3" in refused(model, layers="0-65") and "such as 0-3,7" in refused(model, layers="3-1")
    assert "--for accel" in refused(builders.split_by_cumsum()) and "TFLite" in refused(builders.double())
    assert not [path for path in Path().iterdir() if path.is_dir()]


def test_the_other_kinds_are_written_on_request_and_keep_the_weighted_layers_numbers():
    model = quantized.random_network(1)
    plain, whole = edgeproof.accel_dump(model, out="plain"), edgeproof.accel_dump(model, out="all", kinds="all")
    assert "--kinds all" in plain.notes[-1].message and whole.files[: plain.layers] == plain.files
    assert all(Path("plain", name).read_bytes() == Path("all", name).read_bytes() for name in plain.files)
    assert str(np.load(f"all/{whole.files[-1]}")["schema"]) == "edgeproof.layer/2"
    assert edgeproof.accel_dump(model, out="some", kinds=" reshape").files == whole.files[-1:]
    assert "no kind 'POOL'" in refusal(edgeproof.accel_dump, model, out="v", kinds="POOL")
    assert "tdump cannot hold" in refusal(edgeproof.accel_dump, model, out="v", kinds="MEAN", format="tdump")

    Path("mine.py").write_text("def f(layer, x): return layer.reference(x)")
    old = edgeproof.accel_replay("all", on="accel:python,function=mine:f")
    assert (old.layers, old.mismatches) == (plain.layers, 0) and "edgeproof_kinds" in old.files[-1].message


def dump_every_kind(**arguments):
    models = [quantized.every_value(0), quantized.float_input(), *map(quantized.random_network, (1, 3, 4, 8))]
    for model in models:
        edgeproof.accel_dump(model, out=f"v/{model}", kinds="all", **arguments)


def test_every_kind_replays_in_python_and_on_the_engine(verilator):
    dump_every_kind()
    Path("mine.py").write_text("def f(layer, x): return layer.reference(x)\nf.edgeproof_kinds = 'all'")
    for on in ("accel:exact", "accel:python,function=mine:f"):
        replayed = edgeproof.accel_replay("v", on=on)
        assert (replayed.failed, replayed.mismatches) == (0, 0) and {row.kind for row in replayed.files} == set(KINDS)
    replayed = edgeproof.accel_replay("v", on="accel:rtl")
    assert replayed.mismatches == 0 and {row.kind for row in replayed.files if row.cycles} >= {"ADD", *POOLINGS}


def test_hex_has_each_input_and_the_table():
    edgeproof.accel_dump(quantized.every_value(0), out="v", kinds="ADD,TANH", format="hex")
    tanh, add = (file.with_suffix("") for file in sorted(Path("v").glob("*.json")))

    def numbers(stem, name):
        return np.array([int(line, 16) for line in Path(f"{stem}.{name}.hex").read_text().split()])

    assert np.array_equal(numbers(tanh, "table")[numbers(tanh, "input")] % 256, numbers(tanh, "output"))
    assert numbers(add, "input_1").tolist() == list(range(256))
    assert json.loads(Path(f"{add}.json").read_text())["input_shapes"] == [[1, 1, 2000, 1], [1, 1, 1, 256]]


def test_damaged_files_of_the_other_kinds_are_refused_or_safe_to_run():
    dump_every_kind()
    by_kind = {
        read_vector(file).layer.kind: file for file in sorted(Path("v").rglob("*.npz"), key=lambda f: -f.stat().st_size)
    }
    rng, refused = np.random.default_rng(0), 0
    Path("accepted").mkdir()
    for kind in KINDS[3:14]:
        arrays = dict(np.load(by_kind[kind]))
        for number in range(90):
            file = Path(f"accepted/{kind}-{number}.npz")
            changed = changed_array(arrays, rng) if number % 6 else {"kind": np.array(rng.choice(KINDS))}
            np.savez(file, **arrays | changed)
            try:
                read_vector(file)
            except edgeproof.Refusal:
                refused += 1
                file.unlink()
    replayed = edgeproof.accel_replay("accepted", on="accel:exact,check=1")
    assert refused > 600 and replayed.layers > 50 and [row for row in replayed.files if row.status != "ok"] == []


def test_a_back_end_that_crashes_costs_one_layer():
    edgeproof.accel_dump(quantized.small_model(), out="v")
    Path("mine.py").write_text(
        "import os\ndef f(layer, x): return os.abort() if layer.number == 1 else layer.reference(x)"
    )
    replayed = edgeproof.accel_replay("v", on="accel:python,function=mine:f")
    assert [row.status for row in replayed.files] == ["ok", "crashed", "ok"] and replayed.failed == 1


def changed_array(arrays, rng):
    name = rng.choice(list(arrays))
    old = arrays[name]
    numeric = np.full(old.shape, rng.choice([*EXTREMES, np.nan] if name == "scale" else EXTREMES))
    options = [
        numeric,
        old.ravel(),
        old[..., None],
        old.T,
        np.zeros(0),
        np.array("text"),
        np.array([None]),
        old.astype("S4"),
    ]
    options += [old[..., :-1], np.concatenate([old, old]), np.concatenate([old, old], -1)] if old.ndim else []
    return {name: options[rng.integers(len(options))]}


def mutations(vector, rng):
    """Damaged bytes of both formats, and whole archives whose arrays disagree."""
    (archive,), (text,) = vectors.write_npz(vector).values(), vectors.write_tdump(vector).values()
    arrays = dict(np.load(io.BytesIO(archive)))
    for _ in range(200):
        for whole in (archive, text):
            yield whole[: rng.integers(len(whole))]
            changed = bytearray(whole)
            changed[rng.integers(len(whole))] = rng.integers(256)
            yield bytes(changed)
        number = rng.choice(list(re.finditer(rb"-?\d+(?=\n)", text[: text.index(b"output") + 12])))
        yield text[: number.start()] + b"%d" % rng.choice(EXTREMES) + text[number.end() :]
        data = io.BytesIO()
        np.savez(data, **arrays | changed_array(arrays, rng))
        yield data.getvalue()


def test_damaged_files_are_refused_or_safe_to_run():
    edgeproof.accel_dump(quantized.small_model(), out="v", rounding="truncate16")
    rng, refused = np.random.default_rng(0), 0
    Path("accepted").mkdir()
    for layer in (0, 1):
        for number, data in enumerate(mutations(read_vector(Path(f"v/layer-00{layer}.npz")), rng)):
            file = Path(f"accepted/{layer}-{number}.npz")
            file.write_bytes(data)
            try:
                assert isinstance(read_vector(file), Vector)
            except edgeproof.Refusal:
                refused += 1
                file.unlink()
    replayed = edgeproof.accel_replay("accepted", on="accel:exact,check=1")
    assert refused > 1600 and replayed.layers > 200 and replayed.failed == 0
