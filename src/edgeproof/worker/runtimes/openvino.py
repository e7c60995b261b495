"""OpenVINO, which also reads TFLite and ONNX files."""

from __future__ import annotations

import copy
import os
import shutil
import sys
import tempfile
import time
from functools import lru_cache
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import numpy as np

from .. import missing
from ..drivers.vulkan import SOFTWARE
from ..messages import InputSpec, Kernel, OutputSpec, Spec
from .base import NATIVE, SWITCH, Array, Fields, QueueSession, Session, Unavailable, kernel, observed, step
from .decoding import Decoder, as_plain_model, chosen_rows, empty, example_inputs, step_inputs

FORMATS = ("openvino", "tflite", "onnx")
DEVICES = {
    "cpu": NATIVE._replace(options={"precision": ("f32", "f16", "bf16"), "safe_int8": SWITCH}, tuned=True),
    "gpu": NATIVE._replace(options={"precision": ("f32", "f16"), "index": ()}, accelerator=True),
    "npu": NATIVE._replace(options={"index": ()}, accelerator=True),
}
LIBRARY = "openvino"
INSTALL = missing.pip_command("openvino")

HEAVY = (
    "convolution",
    "deconvolution",
    "fullyconnected",
    "matmul",
    "gemm",
    "rnnseq",
    "rnncell",
    # The GPU's names for the last two.
    "lstmseq",
    "lstmcell",
    "gruseq",
    "scaleddotproductattention",
)
# Without a heavy kernel, these tell the precision.
LIGHT = ("MaxPool", "AvgPool", "Pooling", "Eltwise")
NOT_WORK = ("Const", "Input", "Output", "Result", "Parameter", "input_layout", "data")
MOST_PROFILED_SESSIONS, PROFILING_SECONDS = 5, 2.0
NODE_KEYS = ("layerType", "primitiveType", "originalLayersNames")
DRIVERS = {"GPU": "Intel's OpenCL runtime (intel-opencl-icd)", "NPU": "Intel's NPU driver"}
APIS = {"GPU": "OpenVINO on OpenCL", "NPU": "OpenVINO on Level Zero"}
PRECISIONS = {"f32": "fp32", "f16": "fp16", "bf16": "bf16", "i8": "int8", "u8": "int8"}
DYNAMIC = -1
INTEGER_WEIGHTS = ("i8", "u8", "i4", "u4")


def probe(device: str) -> str:
    # The converter is what loads the telemetry module, and it doubles the time of the import.
    sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
    try:
        import openvino
    except ImportError as error:
        raise Unavailable(f"OpenVINO cannot be imported ({error}). {missing.advice(INSTALL)}") from None
    return "openvino " + str(openvino.__version__).split("-")[0]


def open(spec: Spec) -> Session:
    if spec["subgraph"]:
        raise ValueError("OpenVINO runs only the first signature of a TFLite file.")
    return OpenVinoSession(spec)


def open_decoder(spec: Spec) -> Decoder:
    if spec["device"] == "npu":
        raise ValueError("the NPU compiles for fixed shapes, and so cannot carry a cache that grows.")
    return OpenVinoDecoder(spec)


def present() -> dict[str, str]:
    # Its GPU plugin also lists other makers' cards, for which it is not tuned.
    core = _core()
    names = [name for name in core.available_devices if name[:3] in DRIVERS]
    return {n[:3].lower(): "" for n in names if "intel" in core.get_property(n, "FULL_DEVICE_NAME").lower()}


def memory_in_use(spec: Spec) -> dict[str, int]:
    core, name = _core(), _device_name(spec)
    if name.startswith("GPU"):
        used = sum(core.get_property(name, "GPU_MEMORY_STATISTICS").values())
    else:
        used = core.get_property(name, "NPU_DEVICE_ALLOC_MEM_SIZE")
    return {core.get_property(name, "FULL_DEVICE_NAME"): int(used)}


@lru_cache(maxsize=None)
def _core() -> Any:
    import openvino

    return openvino.Core()


def _device_name(spec: Spec) -> str:
    kind: str = spec["device"].upper()
    if kind == "CPU":
        return kind
    names, index = (
        [name for name in _core().available_devices if name.startswith(kind)],
        spec["options"].get("index", "0"),
    )
    if not names:
        raise Unavailable(f"OpenVINO finds no {kind}. It needs Intel's hardware, and {DRIVERS[kind]}.")
    if not index.isdigit() or int(index) >= len(names):
        raise Unavailable(f"OpenVINO has no {kind} with index={index}: it finds {len(names)}, counted from 0.")
    return str(names[int(index)])


def _read(core: Any, spec: Spec) -> Any:
    if spec["format"] != "tflite" or spec["path"].endswith(".tflite"):
        return core.read_model(spec["path"])
    # Its TFLite reader goes by the exact extension.
    with tempfile.TemporaryDirectory() as folder:
        return core.read_model(shutil.copy(spec["path"], os.path.join(folder, "model.tflite")))


def properties_of(spec: Spec) -> dict[str, Any]:
    properties: dict[str, Any] = {"PERFORMANCE_HINT": "LATENCY"}
    streams = 1 if spec["checking"] else spec.get("streams", 1)
    if streams > 1:
        properties = {"PERFORMANCE_HINT": "THROUGHPUT"}
        properties["PERFORMANCE_HINT_NUM_REQUESTS" if spec["device"] == "npu" else "NUM_STREAMS"] = str(streams)
    if spec["device"] == "cpu":
        properties["INFERENCE_NUM_THREADS"] = spec["threads"] * streams
        if spec["threads"] * streams > 1:  # Or it would use fewer threads than the other routes, on sibling cores.
            properties["ENABLE_HYPER_THREADING"] = True
    if "precision" in spec["options"]:
        properties["INFERENCE_PRECISION_HINT"] = spec["options"]["precision"]
    if spec["device"] == "cpu" and spec["options"].get("precision") == "f32":
        properties["KV_CACHE_PRECISION"] = "f32"  # Or attention would keep its keys and values in 8 bits.
    if spec["options"].get("safe_int8") == "1":
        properties.update(LP_TRANSFORMS_MODE=False, DYNAMIC_QUANTIZATION_GROUP_SIZE=0)
    return properties


def _positions(ports: list[Any], tensors: Sequence[InputSpec | OutputSpec]) -> list[int]:
    """Find each tensor's port by name. Where the names were lost, it is the same file, so in the same order."""
    by_name = {name: position for position, port in enumerate(ports) for name in port.get_names()}
    found = [by_name.get(tensor["tensor"], -1) for tensor in tensors]
    if -1 not in found and len(set(found)) == len(found):
        return found
    if len(ports) != len(tensors):
        raise ValueError(f"OpenVINO sees {len(ports)} inputs or outputs where the file has {len(tensors)}.")
    return list(range(len(ports)))


def _compiled_shape(tensor: InputSpec, dynamic: bool) -> list[int]:
    varying = [axis for axis, _, _ in tensor.get("varying", ())] if dynamic else []
    return [DYNAMIC if axis in varying else size for axis, size in enumerate(tensor["shape"])]


class Node(NamedTuple):
    kind: str
    code: str
    originals: str
    operands: tuple[str, ...] = ()
    rounds_input: bool = False

    @property
    def precision(self) -> str:
        """The precision that the kernel computes in, from the end of its name. runtimePrecision is only its input's."""
        return "int8" if self.rounds_input else PRECISIONS.get(self.code.rsplit("_", 1)[-1].lower(), "")

    @property
    def may_round_input(self) -> bool:
        """Whether dynamic quantization can apply. The kernel's name then still ends in a float type."""
        integer_weights = len(self.operands) > 1 and self.operands[1] in INTEGER_WEIGHTS
        return self.kind == "FullyConnected" and integer_weights and self.precision != "int8"


def _node(op: Any) -> Node:
    kind, code, originals = (op.get_rt_info()[key].astype(str) for key in NODE_KEYS)
    return Node(kind, code, originals, tuple(port.get_element_type().get_type_name() for port in op.inputs()))


def kernel_precisions(nodes: list[Node], matrix_products: Callable[[], set[str]]) -> list[str]:
    """Return the precision of each heavy kernel, or of each light one if there are none.

    Attention counts too: it is fused into a Subgraph, which can be in bf16 while all other products stay in fp32.
    """
    heavy = [node for node in nodes if node.kind.lower().replace("_", "") in HEAVY]
    known = {node.precision for node in heavy}
    fused = [node for node in nodes if node.kind == "Subgraph" and node.precision not in known]
    if fused:
        products = matrix_products()
        heavy += [node for node in fused if products.intersection(node.originals.split(","))]
    heavy = heavy or [node for node in nodes if node.kind in LIGHT]
    return [node.precision for node in heavy if node.precision]


class OpenVinoSession(QueueSession):
    def __init__(self, spec: Spec, **properties: Any) -> None:
        import openvino

        core, self.spec, self.name = _core(), spec, _device_name(spec)
        model = _read(core, spec)
        self.inputs = _positions(model.inputs, spec["inputs"])
        self.outputs = _positions(model.outputs, spec["outputs"])
        # Dynamic dimensions take slower kernels, so only those stay that the samples need. The NPU compiles for none.
        self.shapes = [_compiled_shape(tensor, spec["device"] != "npu") for tensor in spec["inputs"]]
        self.dynamic = any(DYNAMIC in shape for shape in self.shapes)
        if any(port.partial_shape.is_dynamic for port in model.inputs):
            model.reshape({k: openvino.PartialShape(shape) for k, shape in zip(self.inputs, self.shapes)})
        self.compiled = core.compile_model(model, self.name, {**properties_of(spec), **properties})
        if any(tensor["dtype"] == "string" for tensor in spec["inputs"]):
            raise ValueError("this route does not take string inputs.")
        self._new_request()

    def takes(self, shapes: Sequence[Sequence[int]]) -> bool:
        return all(own in (DYNAMIC, size) for pair in zip(self.shapes, shapes) for own, size in zip(*pair))

    def another(self) -> Session:
        twin = copy.copy(self)
        twin._new_request()
        return twin

    def keep_busy(
        self, samples: list[list[Array]], starting: Callable[[int], int | None], ended: Callable[[int], None]
    ) -> Iterator[tuple[int, int, list[Array]]]:
        """Yield each inference's stream, sample and outputs, once that stream is at work again."""
        import openvino

        queue = openvino.AsyncInferQueue(self.compiled, self.spec["streams"])
        requests = list(queue)
        under_way: dict[int, int] = {}
        # Shared and not copied: a stream would stand idle during the copy.
        tensors = [[openvino.Tensor(value, shared_memory=True) for value in inputs] for inputs in samples]

        def collect(stream: int) -> tuple[int, int, list[Array]]:
            results = requests[stream].output_tensors
            outputs = [results[position].data.copy() for position in self.outputs]
            ended(stream)
            return stream, under_way.pop(stream), outputs

        # Without a callback, whose wait for Python's lock costs a fifth of the rate.
        while True:
            stream = queue.get_idle_request_id()
            done = [collect(stream)] if stream in under_way else []
            sample = starting(stream)
            if sample is not None:
                for position, tensor in zip(self.inputs, tensors[sample]):
                    requests[stream].set_input_tensor(position, tensor)
                under_way[stream] = sample
                queue.start_async()
            yield from done
            if sample is None:
                break
        for stream in list(under_way):
            requests[stream].wait()
            yield collect(stream)

    def _new_request(self) -> None:
        import openvino

        self.request = self.compiled.create_infer_request()
        self.input_tensors = [self.request.get_input_tensor(position) for position in self.inputs]
        for tensor, described in zip(self.input_tensors, self.spec["inputs"]) if self.dynamic else ():
            tensor.shape = described["shape"]
        # Here, before any stream's thread starts: two threads in a process's first use of `data` can deadlock.
        self.buffers = [tensor.data for tensor in self.input_tensors]
        # The public infer() spends tens of microseconds on dispatching its arguments.
        self.infer = super(openvino.InferRequest, self.request).infer  # type: ignore[misc]

    def submit(self, inputs: list[Array]) -> None:
        if self.dynamic:
            for k, (tensor, value) in enumerate(zip(self.input_tensors, inputs)):
                if self.buffers[k].shape != value.shape:
                    tensor.shape = value.shape
                    self.buffers[k] = tensor.data
        for buffer, value in zip(self.buffers, inputs):
            np.copyto(buffer, value)
        self.results = self.infer({}, share_outputs=False, decode_strings=True)

    def read(self) -> list[Any]:
        values = list(self.results.values())
        return [values[position] for position in self.outputs]

    def reset(self) -> None:
        for state in self.request.query_state():
            state.reset()

    def device(self) -> Fields:
        if self.name == "CPU":
            return {"device": "CPU", "threads": int(self.compiled.get_property("INFERENCE_NUM_THREADS"))}
        name = _core().get_property(self.name, "FULL_DEVICE_NAME")
        return {"device": name, "api": APIS[self.name[:3]], "software": bool(SOFTWARE.search(name))}

    def placement(self, inputs: list[Array]) -> Fields:
        """Return the placement, which is all or nothing: a model is compiled for one device as a whole."""
        used = self.compiled.get_property("EXECUTION_DEVICES")
        there = all(name.startswith(self.name[:3]) for name in ([used] if isinstance(used, str) else used))
        hint = PRECISIONS.get(self.compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name(), "")
        if self.name.startswith("NPU"):  # Its compiled graph is opaque, and the hint holds only for a float file.
            found = observed([step("PARTITION", 0 if there else None)], filter(None, [hint]))
            return dict(found, merged=True, kernels_from_options=True)
        nodes = list(map(_node, self.compiled.get_runtime_model().get_ordered_ops()))
        nodes = [node for node in nodes if node.kind not in NOT_WORK]
        if self.name == "CPU" and any(node.may_round_input for node in nodes) and self._quantizes_dynamically(inputs):
            nodes = [node._replace(rounds_input=node.may_round_input) for node in nodes]
        kernels = kernel_precisions(nodes, self._matrix_products)
        return observed([step(node.kind, 0 if there else None) for node in nodes], filter(None, kernels or [hint]))

    def _quantizes_dynamically(self, inputs: list[Array]) -> bool:
        """Return whether dynamic quantization is in effect, by comparing with a copy that has it switched off.

        It depends on the CPU and the weights, and OpenVINO does not tell.
        """
        if not self.compiled.get_property("DYNAMIC_QUANTIZATION_GROUP_SIZE"):
            return False
        # Both have a fresh state.
        sessions = self.another(), OpenVinoSession(self.spec, DYNAMIC_QUANTIZATION_GROUP_SIZE=0)
        for session in sessions:
            session.submit(inputs)
        return any(own.tobytes() != exact.tobytes() for own, exact in zip(*(each.read() for each in sessions)))

    def _matrix_products(self) -> set[str]:
        return {op.get_friendly_name() for op in _read(_core(), self.spec).get_ops() if op.get_type_name() == "MatMul"}

    def profile(self, inputs: list[Array], calls: int) -> list[list[Kernel]]:
        """Return the kernels with their mean times, once for each of several sessions.

        OpenVINO keeps only the mean since compiling, where one preemption can outweigh all the work of a small model.
        """
        deadline = time.monotonic() + PROFILING_SECONDS
        sessions = [self._counters(inputs, calls)]
        while len(sessions) < MOST_PROFILED_SESSIONS and time.monotonic() < deadline:
            sessions.append(self._counters(inputs, calls))
        # A kernel whose mean is under 1 µs counts as not run, and that varies by session.
        ran = {each.node_name for counters in sessions for each in counters if each.status.name == "EXECUTED"}
        return [
            [
                kernel(each.node_type, each.exec_type, True, each.real_time.total_seconds() * 1e6, name=each.node_name)
                for each in counters
                if each.node_name in ran and each.node_type not in NOT_WORK
            ]
            for counters in sessions
        ]

    def _counters(self, inputs: list[Array], calls: int) -> list[Any]:
        counted = OpenVinoSession(self.spec, PERF_COUNT=True)
        # The extra inferences outweigh the cold first one.
        for _ in range(3 * calls):
            counted.submit(inputs)
        return list(counted.request.profiling_info)


class OpenVinoDecoder(Decoder):
    """A stateful IR holds its cache. For another file two requests take turns, each reading the other's outputs."""

    def __init__(self, spec: Spec) -> None:
        self.plain, self.decoder = OpenVinoSession(as_plain_model(spec)), spec["decoder"]
        self.requests = [self.plain.compiled.create_infer_request() for _ in range(1 + bool(self.decoder["caches"]))]
        self.reset()

    def reset(self) -> None:
        import openvino

        self.past, self.cached = 0, [openvino.Tensor(empty(each)) for each in self.decoder["caches"]]
        self.requests[0].reset_state()

    def forward(self, tokens: Array, rows: Sequence[int]) -> Array:
        import openvino

        self.requests.reverse()
        request, given = self.requests[0], step_inputs(self.decoder, tokens, self.past).values()
        for position, tensor in zip(self.plain.inputs, [*map(openvino.Tensor, given), *self.cached]):
            request.set_input_tensor(position, tensor)
        # Not `infer`, which would copy or wrap every output.
        request.start_async()
        request.wait()
        logits, *self.cached = map(request.get_output_tensor, self.plain.outputs)
        self.past += len(tokens)
        return chosen_rows(logits.data, len(tokens), rows)

    def device(self) -> Fields:
        return self.plain.device()

    def placement(self, inputs: list[Array]) -> Fields:
        inputs, cache = example_inputs(self.decoder), self.decoder["cache_type"]
        if not self.decoder["caches"]:
            inputs = list(step_inputs(self.decoder, np.zeros(1, int), 0).values())
            cache = self.plain.compiled.get_property("KV_CACHE_PRECISION").get_type_name()
        return {**self.plain.placement(inputs), "cache": cache}
