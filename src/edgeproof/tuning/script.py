"""Generates a short Python script that runs a file with a route's settings, and needs no edgeproof."""

from collections.abc import Collection, Sequence
from pathlib import Path

from msgspec.structs import replace

from edgeproof.analysis.advice import PLAN
from edgeproof.formats.description import Model
from edgeproof.schema.plan import Route
from edgeproof.worker import ncnn_param
from edgeproof.worker.drivers import llama
from edgeproof.worker.messages import DecoderSpec, Spec
from edgeproof.worker.runtimes import decoding, ncnn, openvino
from edgeproof.worker.runtimes.litert.interpreter import RESOLVERS
from edgeproof.worker.runtimes.ort import GENERAL, providers
from edgeproof.worker.runtimes.ort.providers import spelled
from edgeproof.worker.runtimes.ort.session import LEVELS

SAMPLE = "sample.npz"
PROVIDERS = {"cpu": providers.CPU, "gpu": providers.WEBGPU, "cuda": providers.CUDA, "tensorrt": providers.TENSORRT}
DEVICES = {
    "ort": tuple(PROVIDERS),
    "openvino": ("cpu", "gpu", "npu"),
    "litert": ("cpu", "builtin", "reference", "gpu"),
    "ncnn": ("cpu", "gpu"),
    "ggml": ("cpu", "gpu"),
}
FRAME = '''"""Runs the model. `load()` gives a function from a dict of inputs to a dict of outputs."""

# The inputs, as they were prepared for the checks:
{inputs}
# Another processor may get other kernels, and other answers. There, check them with: edgeproof run {again}

import os
from pathlib import Path

import numpy as np

{imports}

HERE = Path(__file__).parent
MODEL = str(HERE / {file!r})


def load():
{body}


if __name__ == "__main__":
    sample = dict(np.load(HERE / {sample!r}))
{main}
    for name, value in outputs.items():
        print(repr(name), np.shape(value))
'''
ONE_CALL = "    outputs = load()(sample)"
STREAMS = """    from concurrent.futures import ThreadPoolExecutor

    streams = {loading}  # Keep each busy from a thread of its own.
    with ThreadPoolExecutor(len(streams)) as pool:
        outputs, *_ = pool.map(lambda run: run(sample), streams)"""
CUDA_GRAPH = """# A CUDA graph replays the addresses of its first call, so each input is copied into the same buffer.
binding, buffers = session.io_binding(), {{}}
for name in names:
    binding.bind_output(name, "cuda", {number})

def run(inputs):
    for name, value in inputs.items():
        if name not in buffers:
            buffers[name] = ort.OrtValue.ortvalue_from_numpy(value.copy(), "cuda", {number})
            binding.bind_ortvalue_input(name, buffers[name])
        buffers[name].update_inplace(np.require(value, requirements="C"))
    session.run_with_iobinding(binding)
    return dict(zip(names, binding.copy_outputs_to_cpu()))

return run"""

GREEDY = """
def run(values, count=16):
    tokens, past, found = values["tokens"][0], 0, []
    cache = {{name: np.zeros(shape, dtype) for name, _, dtype, shape in caches}}
    for _ in range(count):
        total = past + len(tokens)
        roles = dict(tokens=tokens, positions=np.arange(past, total), mask=np.ones(total), segments=0 * tokens)
        roles.update(branch=past > 0, zero=0)
        outputs = step({{name: np.array(roles[role], dtype, ndmin=rank) for name, role, dtype, rank in fed}} | cache)
        cache = {{name: outputs[present] for name, present, _, _ in caches}}
        tokens, past = outputs[{logits!r}][0, -1:].argmax(-1), total
        found += tokens.tolist()
    return {{"tokens": np.array(found)}}

return run"""

NCNN_HELPERS = """import ncnn


def check(error, doing):
    if error:
        raise RuntimeError(f"ncnn could not {doing}")


def extract(extractor, name):
    mat = ncnn.Mat()
    check(extractor.extract(name, mat), "compute an output")
    if mat.empty():  # A detector found no objects.
        return np.empty((1, 0, 6), np.float32)
    return np.array(mat.numpy(batch_index=0)) if getattr(mat, "n", 1) > 1 else np.array(mat)[None]

"""


def pinned(route: Route, kernels: Collection[str]) -> Route:
    """Return the route with the precision that it was checked in, which another processor's default might lower."""
    if route.runtime == "ncnn" and "fp32" in kernels and not {"bf16", "fp16"} & set(kernels):
        return replace(route, options={"precision": "f32", **route.options})
    if (route.runtime, route.device) != ("openvino", "cpu") or {"bf16", "fp16"} & set(kernels):
        return route
    return replace(route, options={"precision": "f32", **route.options})


def script_text(
    model: Model,
    file: str,
    route: Route,
    shapes: list[tuple[int, ...]],
    inputs: Sequence[str],
    again: str = PLAN,
    decoder: DecoderSpec | None = None,
) -> str:
    """Return the script's source. `shapes` has -1 where samples differ, and `inputs` says how each is prepared.

    `again` is what to give `edgeproof run` to check the file elsewhere.
    """
    generators = {"ort": _ort, "openvino": _openvino, "litert": _litert, "ncnn": _ncnn}
    imports, body = generators[route.runtime](model, route, shapes) if route.runtime != "ggml" else _ggml(route)
    if decoder and not model.gguf:
        body = _with_cache(body, decoder)
    main = ONE_CALL if route.streams == 1 else STREAMS.format(loading=f"[load() for _ in range({route.streams})]")
    # Escaped, since a line break in a tensor's name would end the comment.
    comments = "\n".join(f"#   {each.encode('unicode_escape').decode()}" for each in inputs)
    code = "    " + "\n    ".join(body)
    text = FRAME.format(inputs=comments, again=again, imports=imports, file=file, sample=SAMPLE, main=main, body=code)
    return (text if "os." in imports else text.replace("import os\n", "", 1)).replace("\n    \n", "\n\n")


def _ggml(route: Route) -> tuple[str, list[str]]:
    """Return lines for llama-cpp-python, with the flags that mean the same to llama.cpp's own programs."""
    layers = int(route.options.get("layers", 999)) if route.device == "gpu" else 0
    cache, attention = route.options.get("cache", "f16"), route.options.get("flash_attention") != "0"
    flags = f"-t {route.threads} {f'-ngl {layers}' if layers else '-dev none'} -ctk {cache} -ctv {cache}"
    settings = f"n_threads={route.threads}, n_threads_batch={route.threads}, n_gpu_layers={layers}"
    kinds = f"type_k={llama.TYPES[cache]}, type_v={llama.TYPES[cache]}"
    return "from llama_cpp import Llama", [
        f"# For llama-cli or llama-server: {flags} -fa {'on' if attention else 'off'}",
        f"settings = dict({settings}, flash_attn={attention}, {kinds})",
        "model = Llama(MODEL, n_ctx=2048, verbose=False, **settings)",
        "",
        "def run(values, count=16):",
        "    tokens = model.generate(values['tokens'][0].tolist(), top_k=1)",
        "    return {'tokens': np.array([next(tokens) for _ in range(count)])}",
        "",
        "return run",
    ]


def _with_cache(body: list[str], decoder: DecoderSpec) -> list[str]:
    """Return lines that continue a prompt greedily, around those that give a function for one step."""
    inputs = [(each["tensor"], each["role"], each["dtype"], each["rank"]) for each in decoder["inputs"]]
    caches = [(c["past"], c["present"], c["dtype"], decoding.empty(c).shape) for c in decoder["caches"]]
    return [
        "def load_step():",
        *(f"    {line}" if line else "" for line in body),
        "",
        f"step, fed = load_step(), {inputs!r}",
        f"caches = {caches!r}",
        *GREEDY.format(logits=decoder["logits"]).splitlines(),
    ]


def _ort(model: Model, route: Route, shapes: list[tuple[int, ...]]) -> tuple[str, list[str]]:
    imports = 'os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")\nimport onnxruntime as ort'
    own = {key: value for key, value in route.options.items() if key not in GENERAL}
    provider = providers.Provider(PROVIDERS[route.device], spelled(route.device, own))
    lines = ["options = ort.SessionOptions()", f"options.intra_op_num_threads = {route.threads}"]
    if level := route.options.get("optimize"):
        lines.append(f"options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_{LEVELS[level]}")
    if route.options.get("safe_int8") == "1":
        lines.append('options.add_session_config_entry("session.x64quantprecision", "1")')
    if route.device == "gpu":
        imports += f"\nimport {providers.WEBGPU_PACKAGE} as webgpu"
        imports += '\n\nort.register_execution_provider_library("webgpu", webgpu.get_library_path())'
        lines.append(f"devices = [each for each in ort.get_ep_devices() if each.ep_name == {providers.WEBGPU!r}]")
        lines += [
            f"options.add_provider_for_devices(devices[:1], {own!r})",
            "session = ort.InferenceSession(MODEL, options)",
        ]
    else:
        lines.append(f"session = ort.InferenceSession(MODEL, options, {provider.in_order!r})")
    lines.append("names = [output.name for output in session.get_outputs()]")
    if provider.replays:
        return imports, [*lines, *CUDA_GRAPH.format(number=provider.number).splitlines()]
    return imports, [*lines, "return lambda inputs: dict(zip(names, session.run(names, inputs)))"]


def _openvino(model: Model, route: Route, shapes: list[tuple[int, ...]]) -> tuple[str, list[str]]:
    spec: Spec = {"device": route.device, "threads": route.threads, "streams": route.streams, "options": route.options}
    device = route.device.upper() + (f".{route.options['index']}" if "index" in route.options else "")
    properties = openvino.properties_of(spec | {"checking": False})
    imports = 'os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")\nimport openvino as ov'
    lines = ["core = ov.Core()", "model = core.read_model(MODEL)"]
    if any(tensor.shape is None or None in tensor.shape for tensor in model.inputs):
        lines.append(f"model.reshape(dict(zip({[t.tensor for t in model.inputs]!r}, map(list, shapes))))")
    if route.streams > 1:
        lines.append("ov.Tensor(ov.Type.f32, [1]).data  # Two threads that both do this for the first time deadlock.")
    lines.append(f"return core.compile_model(model, {device!r}, {properties!r})")
    compiling = "\n    ".join(["@cache\ndef compiled(shapes):", *lines])
    return f"from functools import cache\n\n{imports}\n\n\n{compiling}\n", [
        f"inputs, outputs = {[t.name for t in model.inputs]!r}, {[t.name for t in model.outputs]!r}",
        f"measured = {tuple(shapes)!r}  # -1 takes any size.",
        "request_for = cache(lambda shapes: compiled(shapes).create_infer_request())",
        "request_for(measured)",
        "",
        "def run(values):",
        "    arrays = [values[name] for name in inputs]",
        "    # Other shapes than the measured ones are compiled on first use.",
        "    sizes = (zip(own, np.shape(array)) for own, array in zip(measured, arrays))",
        "    shapes = tuple(tuple(-1 if own == -1 else size for own, size in each) for each in sizes)",
        "    return dict(zip(outputs, request_for(shapes).infer(arrays).to_tuple()))",
        "",
        "return run",
    ]


def _litert(model: Model, route: Route, shapes: list[tuple[int, ...]]) -> tuple[str, list[str]]:
    if route.device == "gpu":
        return _litert_gpu(model, route)
    kernels = f", experimental_op_resolver_type=litert.OpResolverType.{RESOLVERS.get(route.device)}"
    if route.device == "cpu":
        kernels = ""
    lines = [f"interpreter = litert.Interpreter(MODEL, num_threads={route.threads}{kernels})"]
    imports = "from ai_edge_litert import interpreter as litert"
    if model.signature is not None:
        return imports, [
            *lines,
            f"runner = interpreter.get_signature_runner({model.signature!r})",
            "return lambda inputs: runner(**inputs)",
        ]
    resizing = [
        "    now = interpreter.get_input_details()",
        "    if any(tuple(tensor['shape']) != values[name].shape for name, tensor in zip(inputs, now)):",
        "        for name, tensor in inputs.items():",
        "            interpreter.resize_tensor_input(tensor['index'], values[name].shape)",
        "        interpreter.allocate_tensors()",
    ]
    dynamic = any(tensor.shape != shape for tensor, shape in zip(model.inputs, shapes, strict=True))
    return imports, [
        *lines,
        "interpreter.allocate_tensors()",
        f"inputs = dict(zip({[t.name for t in model.inputs]!r}, interpreter.get_input_details()))",
        f"outputs = dict(zip({[t.name for t in model.outputs]!r}, interpreter.get_output_details()))",
        "",
        "def run(values):",
        *(resizing if dynamic else []),
        "    for name, tensor in inputs.items():",
        "        interpreter.set_tensor(tensor['index'], values[name])",
        "    interpreter.invoke()",
        "    return {name: interpreter.get_tensor(tensor['index']) for name, tensor in outputs.items()}",
        "",
        "return run",
    ]


def _litert_gpu(model: Model, route: Route) -> tuple[str, list[str]]:
    return "from ai_edge_litert import compiled_model as litert", [
        "options = litert.Options(",
        "    litert.HardwareAccelerator.GPU | litert.HardwareAccelerator.CPU,",
        f"    cpu_options=litert.CpuOptions(num_threads={route.threads}),",
        f"    gpu_options=litert.GpuOptions(enforce_f32={route.options.get('precision') == 'f32'}),",
        ")",
        "model = litert.CompiledModel.from_file(MODEL, options=options)",
        f"number = {f'model.get_signature_index({model.signature!r})' if model.signature else 0}",
        "names = model.get_signature_by_index(number)",
        "inputs, outputs = model.create_input_buffers(number), model.create_output_buffers(number)",
        "",
        "def read(buffer):",
        "    details = buffer.get_tensor_details()",
        "    values = buffer.read(int(np.prod(details['shape'])), np.dtype(details['dtype']).type)",
        "    return values.reshape(details['shape'])",
        "",
        "def run(values):",
        "    for name, buffer in zip(names['inputs'], inputs):",
        "        buffer.write(values[name])",
        "    model.run_by_index(number, inputs, outputs)",
        "    return dict(zip(names['outputs'], map(read, outputs)))",
        "",
        "return run",
    ]


def _ncnn(model: Model, route: Route, shapes: list[tuple[int, ...]]) -> tuple[str, list[str]]:
    lines, on_gpu = ["net = ncnn.Net()", f"net.opt.num_threads = {route.threads}"], route.device == "gpu"
    if on_gpu:
        lines += [
            f"index = {int(route.options['index']) if 'index' in route.options else 'ncnn.get_default_gpu_index()'}",
            "check(not 0 <= index < ncnn.get_gpu_count(), 'find the GPU')",
            "net.set_vulkan_device(index)",
        ]
    precision = ncnn.chosen_precision(route.options)
    real_gpu = f"ncnn.get_gpu_info(index).type() != {ncnn.SOFTWARE_TYPE}"
    if precision is None:
        lines.append(f"has_fp16 = {real_gpu if on_gpu else 'bool(ncnn.cpu_support_arm_asimdhp())'}")
    for name, value in ncnn.switches(route.device, route.options, precision or "f32").items():
        lines.append(f"net.opt.{name} = {'has_fp16' if precision is None and 'fp16' in name else value}")
    if on_gpu and precision == "f16":
        lines.append(f"net.opt.use_fp16_storage = {real_gpu}  # It hangs on Vulkan in software.")
    encoding = ncnn_param.encoding_of(Path(model.path).read_bytes())
    lines.append(f"check(net.load_param_mem(Path(MODEL).read_text({encoding!r}, 'replace')), 'load the layers')")
    weights = "str(Path(MODEL).with_suffix('.bin'))" if len(model.hashes) > 1 else "ncnn.DataReaderFromEmpty()"
    lines.append(f"check(net.load_model({weights}), 'load the weights')")
    if on_gpu:
        lines.append("check(not net.opt.use_vulkan_compute, 'open the GPU')")
    return NCNN_HELPERS, [
        *lines,
        f"inputs, outputs = { {t.name: t.dtype for t in model.inputs}!r}, {[t.name for t in model.outputs]!r}",
        "",
        "def run(values):",
        "    with net.create_extractor() as extractor:",
        "        for name, dtype in inputs.items():",
        "            (sample,) = np.ascontiguousarray(values[name], dtype)  # ncnn has no batch axis.",
        "            check(extractor.input(name, ncnn.Mat(sample).clone()), 'take an input')",
        "        return {name: extract(extractor, name) for name in outputs}",
        "",
        "return run",
    ]
