"""The engine in Verilator: its bits, its bus, and the route accel:rtl."""

import json
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import quantized
from ai_edge_litert import interpreter as litert
from helpers import checked, cli, notes, quick

import edgeproof
from edgeproof.devices.accel import synth
from edgeproof.devices.accel.runtime import build, session
from edgeproof.devices.accel.runtime.binding import WEIGHTED, Layer
from edgeproof.devices.fpga import BOARDS
from edgeproof.worker.runtimes.base import Unavailable

pytestmark = pytest.mark.usefixtures("verilator")
REFERENCE = {"experimental_op_resolver_type": litert.OpResolverType.BUILTIN_REF}
SMALL_BUFFERS = {"INPUT_BUFFER = 65536,  ": "INPUT_BUFFER = 4096,", "WEIGHT_BUFFER = 262144 ": "WEIGHT_BUFFER = 16384 "}


def changed(changes):
    """A copy of the design, with each text replaced in the one place where it is."""
    shutil.copytree(build.RTL, "my design")
    for old, new in changes.items():
        (file,) = (file for file in Path("my design").iterdir() if old in file.read_text())
        file.write_text(file.read_text().replace(old, new))
    return "my design"


def random_layer(seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    kind, dtype = pick(*WEIGHTED, *WEIGHTED[:2]), pick(np.int8, np.int8, np.uint8)
    low, dense, depthwise = np.iinfo(dtype).min, kind == WEIGHTED[2], kind == WEIGHTED[1]

    def pair(*choices):
        return (1, 1) if dense else (pick(*choices), pick(*choices))

    def values(*shape):
        extremes = rng.choice([0, 255], shape) if seed % 7 == 0 else rng.integers(0, 256, shape)
        return (low + extremes).astype(dtype)

    sides, stride, dilation = pair(*range(1, 24)), pair(1, 1, 2, 3, 4), pair(1, 1, 1, 2, 3)
    kernel = pair(3) if seed % 3 == 0 else pair(1, 1, 2, 3, 5, 7)
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
    padding = tuple(int(rng.integers(max(0, span - n), span)) for span, n in zip(spans, sides, strict=True))
    out = [(n + pick(1, 2) * p - span) // s + 1 for n, p, span, s in zip(sides, padding, spans, stride, strict=True)]
    batch, depth = pick(1, 1, 2, 40 if dense else 3), pick(1, 3, 8, 16, 24, 32, 37, 64)
    channels = depth * pick(1, 1, 1, 2) if depthwise else pick(1, 8, 16, 19, 24, 32, 70)
    weights = values(1, *kernel, channels) if depthwise else values(channels, *kernel, depth)
    usual = -7 - int(np.log2(weights.size / channels) / 2)
    shift = np.int32([pick(usual, usual, usual, usual - 1, -31, 0, 2) for _ in range(channels)])
    scale = np.ldexp(rng.uniform(0.5, 1, channels) if seed % 5 else np.full(channels, 0.5), shift)
    multiplier = np.rint(np.ldexp(scale, 31 - shift)).astype(np.int32)
    zeros = [low + pick(0, 255, *rng.integers(100, 156, 5).tolist()) for _ in range(3)]
    layer = Layer(
        *(0, 0, kind, pick("reference", "reference", "double", "single", "truncate16")),
        *((batch, *sides, depth), (batch, *out, channels), stride, dilation, padding, *zeros),
        *(low + pick(0, 0, 90), low + pick(255, 255, 200), weights),
        *(rng.integers(-9000, 9000, channels).astype(np.int32), multiplier, shift, scale),
    )
    return layer, values(*layer.input_shape)


def simulate(layer, value, **options):
    options = {key: str(each) for key, each in options.items()} | {"rounding": layer.rounding}
    return session.run({"device": "rtl", "options": options, "threads": 1}, vars(layer), value, layer.reference(value))


@pytest.mark.parametrize("macs", ["64", "128", "256"])
def test_it_is_lint_clean(macs):
    words = ["verilator", "--lint-only", "-Wall", f"-GMACS={macs}", "--top-module", "engine"]
    done = subprocess.run([*words, *build.RTL.glob("*.sv")], cwd=build.RTL, capture_output=True, check=False)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize(("macs", "small"), [(256, False), (64, True)])
def test_random_layers_equal_the_reference_under_stalls(macs, small):
    design, declined = {"rtl": changed(SMALL_BUFFERS)} if small else {}, 0
    for seed in range(200):
        layer, value = random_layer(seed)
        memory = {"stalls": (0, 0.2, 0.7)[seed % 3], "latency": (30, 1, 7, 90)[seed % 4], "duplex": seed // 4 % 2}
        try:
            found = simulate(layer, value, macs=macs, seed=seed, **memory, **design)["output"]
        except RuntimeError as error:
            assert small and "exceed" in str(error), seed
            declined += 1
        else:
            np.testing.assert_array_equal(found, layer.reference(value), str(seed))
    assert declined < 30


def run_network(model, delegate=None, **options):
    """Return the outputs of two inferences, and the number of partitions."""
    delegates = [litert.load_delegate(str(delegate), options)] if delegate else []
    interpreter = litert.Interpreter(model, experimental_delegates=delegates, **REFERENCE)
    interpreter.allocate_tensors()
    (detail,), found = interpreter.get_input_details(), []
    for seed in range(2):  # The second finds the first one's tensors in memory, and uses the chain again.
        noise = np.random.default_rng(seed).integers(0, 256, detail["shape"], np.uint8)
        interpreter.set_tensor(detail["index"], noise.view(detail["dtype"]))
        interpreter.invoke()
        found += [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]
    return found, sum(op["op_name"] == "DELEGATE" for op in interpreter._get_ops_details())


@pytest.mark.parametrize(("macs", "small", "count"), [("256", False, 40), ("64", True, 20)])
def test_random_networks_in_chains_equal_the_reference_at_any_speed_of_the_memory(delegate, macs, small, count):
    backend, whole = build.simulator(macs, changed(SMALL_BUFFERS) if small else None), 0
    for seed in range(count):
        model = quantized.random_network(seed, on_engine=True)
        memory = {"stalls": (0, 0.2, 0.6)[seed % 3], "latency": (30, 1, 7, 150)[seed % 4], "duplex": seed // 4 % 2}
        found, partitions = run_network(model, delegate, backend=backend, seed=seed, **memory)
        assert all(map(np.array_equal, found, run_network(model)[0])), seed
        whole += partitions == 1
    assert whole >= count * (0.5 if small else 0.9)


def test_windows_behind_pads_equal_the_reference(delegate):
    for seed in range(24):
        model = quantized.padded(seed)
        found, _ = run_network(model, delegate, backend=build.simulator("256"))
        assert all(map(np.array_equal, found, run_network(model)[0])), seed


def test_a_pad_before_a_convolution_costs_no_cycles_except_in_lockstep():
    net = quantized.Net(0, (1, 16, 16, 8))
    wider = net.pad(net.start, [(0, 0), (1, 1), (1, 1), (0, 0)])
    model = net.save("m.tflite", net.convolve(wider, 16, stride=(2, 2), same=False))
    rows = checked(model, on=["accel:rtl", "accel:rtl,check=1"]).rows
    assert [{layer.type for layer in row.engine.layers} for row in rows] == [{"CONV_2D"}, {"PAD", "CONV_2D"}]
    assert all(row.verdict == "pass" and row.placement.ops_on_device == 2 for row in rows)


def test_a_chain_that_ignores_what_it_must_wait_for_is_wrong(delegate):
    backend = build.simulator("64", changed({"if (!chained || written >=": "if (1 || written >="}))
    model = quantized.small_model()
    assert not all(map(np.array_equal, run_network(model, delegate, backend=backend)[0], run_network(model)[0]))


def test_add_on_every_pair_of_values(delegate):
    for seed in range(6):
        net = quantized.Net(seed, (1, 256, 256, 1), (np.int8, np.uint8)[seed % 2])
        scale, zero = net.levels(0.02 * (1, 0.01, 30)[seed % 3])
        others = np.arange(256).astype(net.dtype).repeat(256).reshape(1, 256, 256, 1)
        other = net.graph.constant("all", others, scale=scale, zero_point=zero), others.shape, scale, zero
        model = net.save("m.tflite", net.combine("ADD", net.start, other))
        found, partitions = run_network(model, delegate, backend=build.simulator("256"))
        assert partitions == 1 and all(map(np.array_equal, found, run_network(model)[0]))


def test_the_first_engine_gets_only_its_own_layers_and_is_as_fast_as_it_was(corpus):
    """And this engine, with its features hidden, still runs the jobs that a driver of that time writes."""
    hidden = changed({"FEATURES = 32'h45500001": "FEATURES = 32'hdeadbeef"})
    on = [f"accel:rtl,rtl={Path(__file__).with_name('first_engine')}", f"accel:rtl,rtl={hidden},macs=64,stalls=0.3"]
    first, ours = quick(corpus / "tflite/resnet_int8.tflite", on=on, inputs=corpus / "images/grace_hopper.bmp").rows
    assert first.cycles == pytest.approx(55_524, rel=0.002)  # Bursts depend a little on the tensors' addresses.
    for row in (first, ours):
        assert "identical" in row.checks.runtime.summary and "layer-declined" not in notes(row)
        assert [layer.layer for layer in row.engine.layers] == list(range(10))
        assert (row.placement.ops_on_device, row.placement.partitions, row.engine.host.jobs) == (10, 4, 10)


def test_what_it_declines_of_the_other_kinds_stays_on_the_cpu():
    net = quantized.Net(0, (1, -1, -1, 4))
    features = net.convolve(net.start, 4)
    gated = net.combine("ADD", features, net.mean(features, [1, 2]))
    model = net.save("m.tflite", net.pad(gated, [(0, 0), (0, 0), (0, 0), (1, 1)]))
    (row,) = checked(model, on="accel:rtl", shapes={"t1": (1, 60, 60, 4)}).rows
    said = " ".join(note.message for note in row.notes)
    assert row.verdict == "pass" and row.placement.left_over == {"MEAN": 1, "ADD": 1, "PAD": 1}
    assert all(words in said for words in ("window is too large", "repeats one of its inputs", "pads the channels"))


def test_sums_at_the_edges_of_rounding_and_layers_larger_than_the_buffers(delegate):
    net = quantized.Net(3, (1, 5, 300, 70))
    wide = net.convolve(net.convolve(net.start, 70, dilation=(2, 5), depthwise=True), 20, stride=(1, 2))
    many = net.convolve(net.convolve(wide, 1100, (1, 1), (2, 9)), 1100, depthwise=True)
    taken = 0
    for model in (net.save("large.tflite", net.dense(many, 150)), *quantized.rounding_edges()):
        ours = litert.load_delegate(str(delegate), {"backend": build.simulator("256"), "check": 1})
        interpreter = litert.Interpreter(model, experimental_delegates=[ours])
        taken += any(op["op_name"] == "DELEGATE" for op in interpreter._get_ops_details())
        interpreter.allocate_tensors()
        (detail,) = interpreter.get_input_details()
        noise = np.random.default_rng(0).integers(0, 256, detail["shape"], np.uint8)
        interpreter.set_tensor(detail["index"], noise.view(detail["dtype"]))
        interpreter.invoke()
    assert taken >= 7  # The dense ones may be declined: no multiplier need equal their float64 scale.


@pytest.mark.parametrize(
    ("name", "least"),
    [("vww_int8", 0.6), ("kws_int8", 0), ("ad_int8", 0), ("resnet_int8", 0.85), ("tf2_mobilenet_v2_1.0_224_ptq", 0.8)],
)
def test_whole_models(corpus, name, least):
    model = corpus / f"tflite/{name}.tflite"
    inputs = None if name in ("kws_int8", "ad_int8") else corpus / "images/grace_hopper.bmp"
    result = quick(model, on="accel:rtl,macs=256,clock=250", inputs=inputs)
    (row,) = result.rows
    assert row.verdict == "pass" and "identical" in row.checks.runtime.summary and row.offloaded_macs == 1
    assert least < row.utilization == pytest.approx(edgeproof.inspect(model).macs / 256 / row.cycles)
    assert row.simulated_ms == pytest.approx(row.cycles / 2.5e5) and "simulated" in notes(row)
    assert (row.calls, row.latency_ms.p50, result.best) == (0, None, None)
    assert row.bytes_read > edgeproof.inspect(model).parameters and row.bytes_written
    assert (row.placement.partitions, row.engine.host.jobs) == (1, 1)
    assert set(row.placement.left_over) <= {"QUANTIZE", "SOFTMAX"}
    assert 0 <= row.engine.host.bytes_flushed - np.prod(edgeproof.inspect(model).inputs[0].shape[1:]) < 128
    # The layers' shares come from the log and the descriptors. A miscount would be charged to the last layer.
    for layer in row.engine.layers:
        assert 0 <= layer.cycles - layer.computing - layer.load_wait - layer.store_wait <= 0.02 * layer.cycles + 4


def test_the_memory_counts_and_samples_do_not():
    model, settings = quantized.small_model(), ("", ",latency=200", ",port=8", ",stalls=0.5")
    result = quick(model, on=["litert:cpu", *(f"accel:rtl{each}" for each in settings)])
    _, plain, *slower = result.rows
    assert all(row.verdict == "pass" and row.cycles > plain.cycles for row in slower) and result.best == 0
    with pytest.raises(Unavailable, match="latency must be a whole number from 1"):  # As a user's script meets it.
        simulate(*random_layer(1), latency=0)
    for count in (1, 20):  # With a decoy; and in two batches.
        np.save("x.npy", np.random.default_rng(0).integers(-128, 128, (count, 8, 8, 3), np.int8))
        assert quick(model, on="accel:rtl", inputs="x.npy").rows[0].cycles == plain.cycles
    for kind in ("markdown", "html", "csv"):
        assert str(plain.cycles) in edgeproof.export(result, kind).replace(",", "" if kind != "csv" else ",")


def test_a_layer_that_it_cannot_take_is_declined_with_the_reason():
    net = quantized.Net(0, (1, 9000))
    (row,) = checked(net.save("deep.tflite", net.dense(net.dense(net.start, 8), 8)), on="accel:rtl").rows
    assert row.verdict == "pass" and row.offloaded_macs == pytest.approx(64 / 72064)
    assert any("declines operator 0 (FULLY_CONNECTED): the weights" in note.message for note in row.notes)
    with pytest.raises(RuntimeError, match="no float multiplier"):
        simulate(replace(random_layer(1)[0], rounding="float"), random_layer(1)[1])


@pytest.mark.parametrize(
    ("fault", "words"),
    [("reset_at", "was reset"), ("read_error_at", "bus error on a read"), ("write_error_at", "bus error on a write")],
)
def test_it_recovers_from_a_reset_and_from_bus_errors_at_any_time(delegate, fault, words):
    net = quantized.Net(0, (1, 12, 12, 19))
    model = net.save("m.tflite", net.convolve(net.start, 40))
    for cycle in range(70, 3000, 97):
        options = {"backend": build.simulator("256"), "check": 1, "stalls": 0.3, fault: cycle}
        interpreter = litert.Interpreter(model, experimental_delegates=[litert.load_delegate(str(delegate), options)])
        interpreter.allocate_tensors()
        with pytest.raises(RuntimeError, match=words):
            for _ in range(2):  # The first call may have made its last read by then.
                interpreter.invoke()
        interpreter.invoke()


def test_lockstep_finds_a_planted_fault_in_its_layer_and_the_bus_check_a_broken_rule():
    design = changed(
        {
            "k < TAPS ? window": "k < TAPS && (k != 1 || n != 5) ? window",
            "{3'd4, 2'b01, 4'b0011, 3'b010};\n  assign {m_axi_rready": (
                "{3'd4, m_axi_awlen > 9 ? 2'b10 : 2'b01, 4'b0011, 3'b010};\n  assign {m_axi_rready"
            ),
        }
    )
    route = f"accel:rtl,macs=64,rtl={design},check=1"
    (row,) = checked(quantized.small_model(), on=route).rows
    said = next(note.message for note in row.notes if note.code == "lockstep-mismatch")
    assert row.verdict == "fail" and re.search(r"Layer 1 .* first at \[0, \d, \d, 5\]", said)
    net = quantized.Net(0, (1, 40, 40, 3))
    (row,) = checked(net.save("long.tflite", net.convolve(net.start, 16)), on=route).rows
    assert "broke the AXI protocol" in row.notes[0].message


def test_a_design_that_does_not_build():
    (row,) = checked(quantized.small_model(), on=f"accel:rtl,rtl={changed({'module lane': 'modul lane'})}").rows
    assert row.status == "unavailable" and "lane.sv" in row.notes[0].message


def test_real_vectors_replay_with_a_waveform(corpus):
    files = sorted((corpus.parent / "vectors").rglob("*.in"), key=lambda file: file.stat().st_size)
    replayed = edgeproof.accel_replay(*files, on="accel:rtl,rounding=truncate16")
    assert (replayed.layers, replayed.mismatches) == (7, 0) and all(row.cycles for row in replayed.files)
    edgeproof.accel_dump(quantized.small_model(), out="vectors")
    assert cli("accel", "replay", "vectors", "--on", "accel:rtl", "--waveform", "w.vcd").returncode == 2
    done = cli("accel", "replay", "vectors/layer-002.npz", "--on", "accel:rtl,macs=64", "--waveform", "w.vcd", "--json")
    waveform = Path("w.vcd").read_text()
    assert "m_axi_wvalid" in waveform and waveform.count("\n#") > 2 * json.loads(done.stdout)["files"][0]["cycles"]


def test_64_macs_fit_the_ultra96():
    if not shutil.which("yosys"):
        pytest.skip("needs yosys")
    found = json.loads(cli("accel", "synth", "--macs", "64", "--board", "ultra96v2", "--json").stdout)
    assert 3 < found["longest_path"]["estimated_ns"] <= 5 and "long-path" not in str(found["notes"])
    assert found["fits"] and found["resources"]["DSP"]["used"] >= 64 and found["resources"]["BRAM"]["used"] > 64


def test_a_path_through_two_multipliers_is_named_as_too_long():
    if not shutil.which("yosys"):
        pytest.skip("needs yosys")
    Path("slow").mkdir()
    Path("slow/engine.sv").write_text(
        "module engine(input logic aclk, input logic [15:0] a, b, output logic [15:0] cube);\n"
        "logic [15:0] held, other; wire [15:0] square = held * other;\n"
        "always_ff @(posedge aclk) {held, other, cube} <= {a, b, 16'(square * held)};\nendmodule\n"
    )
    found = edgeproof.accel_synth(board="kv260", rtl="slow")
    assert (found.longest_path.end, found.longest_path.cells) == ("cube", {"DSP": 2})
    assert "long-path" in [note.code for note in found.notes]


def test_cells_are_counted_against_the_board():
    cells = synth.cells_in("   Number of cells:   9\n     LUT6    3\n     RAM64M8    2\n     RAMB18E2  301\n")
    assert cells == synth.cells_in("  9 wires\n  306 cells\n   3   LUT6\n   2   RAM64M8\n   301   RAMB18E2\n")
    found = synth.against_board(cells, BOARDS["kv260"], 64, "yosys")
    assert (found.resources["LUT"].used, found.resources["BRAM"].used, found.fits) == (19, 150.5, False)
    assert synth.against_board(cells, BOARDS["ultra96v2"], 64, "yosys").fits
    assert synth.against_board({"MYSTERY": 1}, BOARDS["kv260"], 64, "yosys").fits is None
