"""The delegate as a library: its bits, its builds, and the places where it loads."""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import flatbuffers
import numpy as np
import pytest
import quantized
from ai_edge_litert import interpreter as litert
from ai_edge_litert import schema_py_generated as schema
from helpers import COMMAND, cli, feed

import edgeproof
from edgeproof.devices.accel.runtime import build, session
from edgeproof.devices.accel.runtime.binding import Layer
from edgeproof.formats.tflite import FORMAT

HERE = Path(__file__).parent
SOURCES = sorted(build.SOURCES.glob("*.c"))
STRICT = [*build.FLAGS, "-g", "-Wall", "-Wextra", "-Werror", f"-I{build.SOURCES}"]
SANITIZED = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
REFERENCE = {"experimental_op_resolver_type": litert.OpResolverType.BUILTIN_REF}


def run(*words, **arguments):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, check=False, **arguments)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout.strip()


def sanitizing():
    preloaded = " ".join(run("cc", f"-print-file-name={name}") for name in ("libasan.so", "libstdc++.so.6"))
    return os.environ | {"LD_PRELOAD": preloaded, "ASAN_OPTIONS": "detect_leaks=0:alloc_dealloc_mismatch=0"}


def stock_script(python, library, rounding, models, env=os.environ, whole=False, **options):
    env = env | {"OPTIONS": json.dumps(options, default=str)} | ({"WHOLE": "1"} if whole else {})
    assert run(*python, HERE / "stock_script.py", library, rounding, *models, env=env) == f"{len(models)} models equal"


def whole_networks(count):
    return [
        *map(quantized.random_network, range(count)),
        *map(quantized.every_value, range(count // 4)),
        *map(quantized.gated, range(count // 3)),
        *map(quantized.padded, range(count // 3)),
        quantized.float_input(),
    ]


def instructions_here():
    flags = Path("/proc/cpuinfo").read_text().split()
    found = {"avx2": "avx2", "vnni": "avx512_vnni", "neon": "asimd", "dotprod": "asimddp"}
    return [name for name, flag in found.items() if flag in flags]


@pytest.fixture(scope="module")
def sanitized_objects(accel_cache, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sanitized")
    run("cc", *STRICT, *SANITIZED, "-c", *SOURCES, cwd=folder)
    return sorted(folder.glob("*.o"))


def test_the_fast_kernels_equal_the_specification_under_sanitizers(sanitized_objects):
    run("cc", *STRICT, *SANITIZED, "-o", "layers", HERE / "random_layers.c", *sanitized_objects, *build.LIBRARIES)
    assert instructions_here()
    for name in instructions_here():
        assert run("./layers", 1, 1800, name).startswith("1800 layers equal")


def test_random_models_equal_the_reference_kernels_under_sanitizers(sanitized_objects):
    run("cc", *STRICT, *SANITIZED, "-shared", "-o", "sanitized.so", *sanitized_objects, *build.LIBRARIES)
    models = [quantized.random_model(seed) for seed in range(200)]
    models += quantized.rounding_edges()
    stock_script([sys.executable], "./sanitized.so", "reference", models, env=sanitizing())
    networks = whole_networks(120)
    for options in ({"kernels": "scalar"}, *({"edgeproof_instructions": name} for name in instructions_here())):
        stock_script([sys.executable], "./sanitized.so", "reference", networks, sanitizing(), whole=True, **options)


def test_estimated_outputs_are_exact_at_every_step_of_the_rounding(delegate):
    """Sums at and around each place where the output steps, where an estimate in float32 is most likely to be wrong."""
    rng = np.random.default_rng(0)
    for seed, name in itertools.product(range(6), instructions_here()):
        channels, signed = 20_000, seed % 2
        shift = rng.integers(-22, 1, channels).astype(np.int32)
        multiplier = rng.integers(2**30, 2**31, channels).astype(np.int32)
        scale, zero = np.ldexp(multiplier.astype(float), shift - 31), (-128, 127, 3)[seed % 3]
        edges = np.rint((rng.integers(-128, 127, channels) - zero + 0.5) / scale).astype(np.int32)
        layer = Layer(
            *(0, 0, ("CONV_2D", "FULLY_CONNECTED")[signed], "reference", (9, 1, 1, 1), (9, 1, 1, channels)),
            *((1, 1), (1, 1), (0, 0), 0, 0, zero, -128, 127),
            *(np.ones((channels, 1, 1, 1), np.int8), edges, multiplier, shift, scale),
        )
        value = np.int8([-100, -30, -2, -1, 0, 1, 2, 30, 100]).reshape(layer.input_shape)
        spec = {"device": "exact", "options": {"edgeproof_instructions": name}, "threads": 1}
        expected = layer.reference(value)
        np.testing.assert_array_equal(session.run(spec, vars(layer), value, expected)["output"], expected)


def test_tensors_that_are_empty_in_one_inference(delegate):
    net = quantized.Net(0, (-1, 6))
    joined = net.concatenate([net.activate("LOGISTIC", net.start)] * 2, 0)
    model = net.save("m.tflite", net.combine("ADD", joined, net.constant((6,))))
    ours = litert.Interpreter(model, experimental_delegates=[litert.load_delegate(str(delegate))], **REFERENCE)
    for rows in (2, 0, 3):
        ours.resize_tensor_input(net.start[0], (rows, 6))
        ours.allocate_tensors()
        ours.invoke()
        assert ours.get_output_details()[0]["shape"].tolist() == [2 * rows, 6]


def test_the_engines_driver_under_sanitizers(delegate, verilator):
    """Its own copy of the driver, on the board that the simulator exports."""
    driver = [build.SOURCES / "layer.c", *(set(build.HOME.glob("driver/*.c")) - {build.HOME / "driver/uio.c"})]
    words = [*STRICT, *SANITIZED, "-DBOARD_IS_HARDWARE=0", "-shared", "-Wl,-Bsymbolic", "-o", "driver.so"]
    run("cc", *words, *driver, build.simulator("256"), "-lm")
    models = [*map(quantized.random_model, range(20)), *map(quantized.random_network, range(10))]
    stock_script([sys.executable], delegate, "reference", models, sanitizing(), backend="./driver.so")


def test_in_tflite_runtime_2_14_whose_dense_layers_round_twice(delegate, other_runtimes, corpus):
    models = [quantized.random_model(seed, old_runtime=True) for seed in range(40)]
    models += [*quantized.rounding_edges(per_channel_dense=False), *map(quantized.every_value, range(10))]
    models += [corpus / "tflite/tf2_mobilenet_v2_1.0_224_ptq.tflite"]
    stock_script(other_runtimes["2.14"], delegate, "double", [*models, corpus / "tflite/vww_int8.tflite"])


def test_on_aarch64(delegate, other_runtimes, corpus):
    compiler = "aarch64-linux-gnu-gcc"
    run(compiler, *STRICT, "-o", "layers", HERE / "random_layers.c", *SOURCES, *build.LIBRARIES)
    qemu = other_runtimes["qemu"]
    assert run(*qemu, "./layers", 2, 1000, "neon") == "1000 layers equal on NEON"
    assert run(*qemu, "-cpu", "cortex-a76", "./layers", 2, 1000, "dotprod") == "1000 layers equal on NEON dot product"
    refused = subprocess.run([*qemu, "./layers", "2", "1", "dotprod"], capture_output=True, text=True, check=False)
    assert "cannot be 'dotprod' on this CPU" in refused.stdout
    models = [*map(quantized.random_model, range(24)), *quantized.rounding_edges(), corpus / "tflite/vww_int8.tflite"]
    models += whole_networks(24)
    library = cli("accel", "library", "--cc", compiler).stdout.strip()
    stock_script(other_runtimes["aarch64"], library, "reference", models)
    root = other_runtimes["aarch64"][0].parent
    newer = [*qemu, "-cpu", "cortex-a76", "-E", f"PYTHONHOME={root / 'usr'}", root / "usr/bin/python3.11"]
    stock_script(newer, library, "reference", models[-52:], edgeproof_instructions="dotprod")


def test_a_cross_compiler_in_cc_does_not_spoil_the_cache(other_runtimes, monkeypatch):
    monkeypatch.setenv("CC", "aarch64-linux-gnu-gcc")
    assert "builds for another processor" in cli("accel", "library", "--fpga").stderr
    assert not list(Path("cache").rglob("*.so"))
    assert "no closing quotation" in cli("accel", "library", "--cc", '"cc').stderr


def without_its_custom_operator(file):
    """The reference kernels lack the detector's last operator, so its inputs become the outputs."""
    model = schema.ModelT.InitFromPackedBuf(file.read_bytes())
    graph = model.subgraphs[0]
    last = graph.operators.pop()
    graph.outputs, model.metadata = last.inputs[:2], None
    model.operatorCodes[last.opcodeIndex] = model.operatorCodes[0]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    Path("headless.tflite").write_bytes(builder.Output())
    return Path("headless.tflite")


def test_every_layer_and_output_of_the_corpus_equals_the_reference_kernels(delegate, corpus):
    compared = 0
    for file in sorted(corpus.glob("tflite/*.tflite")):
        model = edgeproof.inspect(file)
        if model.compiled_for or model.precision != "int8" or not model.macs:
            continue
        file = without_its_custom_operator(file) if "ssd" in file.name else file
        picture = model.inputs[0].shape[-1] == 3
        inputs = feed(file, paths=[str(corpus / "images/grace_hopper.bmp")] * picture).sample(0)[0]
        Path("exposed").mkdir(exist_ok=True)
        # As it is, most layers stay inside a partition; exposed, each is an output.
        FORMAT.expose(edgeproof.inspect(file), Path("exposed", file.name))
        for path in (str(file), f"exposed/{file.name}"):
            results = []
            for delegates in ([], [litert.load_delegate(str(delegate))]):
                interpreter = litert.Interpreter(path, experimental_delegates=delegates, **REFERENCE)
                interpreter.allocate_tensors()
                interpreter.set_tensor(interpreter.get_input_details()[0]["index"], inputs[0])
                interpreter.invoke()
                results.append([interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()])
            assert all(map(np.array_equal, *results)), file.name
            assert any(op["op_name"] == "DELEGATE" for op in interpreter._get_ops_details())
        compared += 1
    assert compared >= 12


def test_errors_reach_python_as_text(delegate):
    for options, words in (
        ({"rounding": "nearest"}, "Choose from reference|double"),
        ({"thread": 2}, "no option 'thread'"),
        ({"threads": "0"}, "from 1 to"),
        ({"backend": "./absent.so"}, "absent.so"),
        ({"backend": "libm.so.6"}, "edgeproof_backend"),
    ):
        with pytest.raises(ValueError, match=re.escape(words)):
            litert.load_delegate(str(delegate), options)
    net = quantized.Net(0, (1, -1, -1, 2))
    model = net.save("m.tflite", net.convolve(net.start, 4, same=False))
    interpreter = litert.Interpreter(model, experimental_delegates=[litert.load_delegate(str(delegate))])
    with pytest.raises(RuntimeError, match=r"Operator 0 \(CONV_2D\): its input is smaller than its kernel"):
        interpreter.allocate_tensors()


def test_it_keeps_no_state_of_its_own_and_imports_nothing_from_the_runtime(delegate):
    symbols = [line.split()[-2:] for line in run("nm", delegate).splitlines()]
    harmless = re.compile(r"_|completed\.|ep_\w+_kernels")
    writable = [name for kind, name in symbols if kind in "bBdD" and not harmless.match(name)]
    assert writable == [] and not [name for _, name in symbols if "TfLite" in name or "LiteRt" in name]


def test_a_runtime_with_tensors_of_another_size_is_refused(accel_cache):
    shutil.copytree(build.SOURCES, "c")
    header = Path("c/tflite_abi.h")
    header.write_text(header.read_text().replace("} TflTensor;", "  void *later;\n} TflTensor;"))
    run("cc", *build.FLAGS, "-O0", "-shared", "-o", "older.so", *Path("c").glob("*.c"), *build.LIBRARIES)
    with pytest.raises((RuntimeError, ValueError), match="not laid out as the delegate expects"):
        litert.Interpreter(quantized.small_model(), experimental_delegates=[litert.load_delegate("./older.so")])


def test_first_use_by_several_at_once_without_a_compiler_and_with_a_damaged_cache(accel_cache, monkeypatch):
    monkeypatch.setenv("CC", "absent-cc")
    missing = cli("accel", "library")
    assert missing.returncode == 2 and "no C compiler (absent-cc)" in missing.stderr
    Path("hasty").write_text('exec cc "$@" -O0')
    hasty = f"sh '{Path('hasty').absolute()}'"
    monkeypatch.setenv("CC", hasty)
    builders = [subprocess.Popen([*COMMAND, "accel", "library"], stdout=subprocess.PIPE, text=True) for _ in range(2)]
    (path,) = {Path(each.communicate()[0].strip()) for each in builders}
    assert list(path.parent.iterdir()) == [path]
    whole = path.read_bytes()
    monkeypatch.setenv("CC", "absent-cc")
    assert edgeproof.accel_library() == path
    path.write_bytes(whole[:1000])
    monkeypatch.setenv("CC", hasty)
    assert edgeproof.accel_library().read_bytes() == whole
