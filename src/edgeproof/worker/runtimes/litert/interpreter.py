"""LiteRT's Interpreter API, for the CPU and external delegates, and the placement and profile of a model's copy."""

from __future__ import annotations

import ctypes
import importlib
import os
import re
from functools import lru_cache
from typing import Any, Sequence

import numpy as np

from ... import missing
from ...drivers import edgetpu
from ...messages import InputSpec, Kernel, OutputSpec, Spec, Step
from ..base import Array, Fields, Session, Unavailable, kernel, observed, step
from . import capi
from .capi import Copy, Event, PlannedNode

# From a copy's execution plan to placement steps, and from its events to a profile.

# For each heavy operator, where its activation and its weights stand among its inputs.
HEAVY = {
    "CONV_2D": (0, 1),
    "CONV_3D": (0, 1),
    "DEPTHWISE_CONV_2D": (0, 1),
    "TRANSPOSE_CONV": (2, 1),
    "FULLY_CONNECTED": (0, 1),
    "BATCH_MATMUL": (0, 1),
    "LSTM": (0, 2),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": (0, 2),
}
XNNPACK = "TfLiteXNNPackDelegate"
XNNPACK_HEAVY = re.compile(r"(Dynamic )?(Convolution|Deconvolution|Fully Connected|Batch Matrix)")


def _on_device(node: PlannedNode, device: str) -> bool:
    if device in ("builtin", "reference"):
        return True
    return node.delegate is not None and (node.delegate == XNNPACK) == (device == "cpu")


def planned_steps(copy: Copy) -> list[Step]:
    """Return the steps of the copy's execution plan. Those inside loops and branches come last, once each."""
    found: list[Step] = []
    for plan in (copy.plan, *copy.body_plans):
        for node in plan:
            partition = (len(found) if node.delegate else 0) if _on_device(node, copy.spec["device"]) else None
            own = plan is copy.plan
            found += [step(kind, partition, k if own else None, heavy=kind in HEAVY) for k, kind in node.operators]
    return found


def profile(copy: Copy, inputs: list[Array], calls: int) -> list[list[Kernel]]:
    if copy.body_plans and copy.spec["device"] == "gpu":
        raise RuntimeError("On the GPU, LiteRT's profiler gives wrong times for loops and branches.")
    copy.bind()
    copy.run(inputs)
    return [_kernels(copy, copy.run(inputs)) for _ in range(calls)]


def _kernels(copy: Copy, events: list[Event]) -> list[Kernel]:
    """Turn the profiler's events of one inference into kernels.

    A delegate's inner kernels count from 0 in each partition, and XNNPACK's partitions have no event.
    """
    device, plan = copy.spec["device"], {node.index: node for node in copy.plan}
    silent = [node for node in copy.plan if node.delegate == XNNPACK]
    parts: list[tuple[PlannedNode, Event | None, list[Event]]] = []
    # The events of a branch or a loop lie within the time of the operator that called it.
    for event in [each for each in events if each.subgraph == copy.spec["subgraph"]]:
        if not event.inner:
            if event.node in plan:
                parts.append((plan[event.node], event, []))
            continue
        node, _, inner = parts[-1] if parts else (None, None, [])
        by_xnnpack = bool(re.search(r" \(N[A-Z]*[,)]", event.name))
        within = node and node.delegate and (node.delegate == XNNPACK) == by_xnnpack
        if within and not (by_xnnpack and inner and event.node <= inner[-1].node):
            inner.append(event)
        elif by_xnnpack and silent:
            parts.append((silent.pop(0), None, [event]))
    found = []
    for node, whole, inner in parts:
        if inner:
            found += _inner_kernels(node, inner, _on_device(node, device))
        elif whole:
            index, kind = node.operators[0] if len(node.operators) == 1 else (None, "PARTITION")
            code = node.delegate or ("reference" if copy.spec.get("kernels") == "reference" else "builtin")
            found.append(kernel(kind, code, _on_device(node, device), whole.duration_us, index))
    return found


def _inner_kernels(node: PlannedNode, events: list[Event], on_device: bool) -> list[Kernel]:
    """Return the kernels inside a delegate's partition, matched to the file's heavy operators where possible.

    XNNPACK runs a 1x1 convolution as "Fully Connected", but keeps the order, which tells what each one is.
    """
    heavy = [operator for operator in node.operators if operator[1] in HEAVY]
    kernels = [k for k, event in enumerate(events) if node.delegate == XNNPACK and XNNPACK_HEAVY.match(event.name)]
    known = dict(zip(kernels, heavy)) if len(kernels) == len(heavy) else {}
    found = []
    for k, event in enumerate(events):
        index, kind = known.get(k, (None, re.split(r" ?\(| ->", event.name)[0]))
        found.append(kernel(kind, event.name, on_device, event.duration_us, index))
    return found


PACKAGES = ("ai_edge_litert", "tflite_runtime")
INSTALL = missing.pip_command("ai-edge-litert")
RESOLVERS = {"builtin": "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "reference": "BUILTIN_REF"}
PRECISIONS = {"float32": "fp32", "float16": "fp16", "int8": "int8", "uint8": "int8", "int16": "int16"}


@lru_cache(maxsize=None)
def library() -> tuple[Any, str]:
    """Import the interpreter's module, and return it with its package's name and version."""
    problems = []
    for package in PACKAGES:
        try:
            module = importlib.import_module(package + ".interpreter")
        except ImportError as error:
            problems.append(str(error))
        else:
            version = getattr(importlib.import_module(package), "__version__", "")
            return module, f"{package.replace('_', '-')} {version}"
    raise Unavailable(f"LiteRT cannot be imported ({'; '.join(problems)}). {missing.advice(INSTALL)}")


def _load_delegate(spec: Spec) -> tuple[Any, Fields, edgetpu.Attached | None]:
    """Return the delegate, its device as placement fields, and where an Edge TPU is attached."""
    options = {key: value for key, value in spec["options"].items() if key != "library"}
    path = spec["options"].get("library", "")
    facts = {"device": os.path.basename(path), "api": "external delegate"}
    attached = None
    if spec["device"] == "edgetpu":
        path, (options, facts, attached) = edgetpu.library_name(spec["options"]), edgetpu.choose(spec["options"])
    try:
        ctypes.CDLL(path).tflite_plugin_create_delegate  # noqa: B018
    except OSError as error:
        raise Unavailable(f"The delegate cannot be loaded: {error}.") from None
    except AttributeError:
        raise Unavailable(f"{path} is no external delegate: it lacks tflite_plugin_create_delegate.") from None
    try:
        return library()[0].load_delegate(path, options), facts, attached
    except ValueError as error:
        said = str(error).partition("\n")[2].strip()
        if spec["device"] == "edgetpu":
            said = said or edgetpu.why_not_opened(attached)
        said = said or "It gave no reason; its device may be absent or in use."
        raise Unavailable(f"{facts['device']} could not be opened. {said}") from None


def open_plain(spec: Spec) -> Session:
    """Open the model with the Interpreter API, on the main graph or on the signature that the spec names."""
    if spec["subgraph"]:
        return OtherSignature(spec)
    varying = any(tensor.get("varying") for tensor in spec["inputs"])
    return ResizedGraph(spec) if varying and spec["device"] in ("cpu", *RESOLVERS) else MainGraph(spec)


class InterpreterSession(Session):
    def __init__(self, spec: Spec) -> None:
        # Its `kernels` are those for what no external delegate takes: cpu, builtin or reference.
        self.spec: Spec = {"kernels": spec["device"] if spec["device"] in RESOLVERS else "cpu", **spec}
        self.delegated = spec["device"] not in ("cpu", *RESOLVERS)
        self.facts: Fields = {"device": "XNNPACK" if spec["device"] == "cpu" else spec["device"]}
        self.delegates: list[Any] = []
        self.attached: edgetpu.Attached | None = None
        self.load()

    def load(self) -> None:
        module, spec = library()[0], self.spec
        if self.delegated:
            delegate, self.facts = self.new_delegate()
            self.delegates = [delegate]
        self.interpreter = module.Interpreter(
            model_path=spec["path"],
            num_threads=spec["threads"],
            experimental_delegates=self.delegates,
            experimental_op_resolver_type=getattr(module.OpResolverType, RESOLVERS.get(spec["kernels"], "AUTO")),
        )

    def new_delegate(self) -> tuple[Any, Fields]:
        delegate, facts, self.attached = _load_delegate(self.spec)
        return delegate, facts

    def reset(self) -> None:
        # reset_all_variables() leaves resource variables as they are, and knows only the main graph.
        if self.spec["stateful"]:
            self.load()

    def explained(self, error: RuntimeError) -> RuntimeError:
        mismatch = self.spec["device"] == "edgetpu" and edgetpu.MISMATCH_SIGNS.search(str(error))
        return RuntimeError(f"{mismatch[0]}. {edgetpu.MISMATCH}") if mismatch else error

    def device(self) -> Fields:
        if self.attached:
            return {**self.facts, **edgetpu.as_opened(self.attached, self.spec["options"])}
        return self.facts

    def profile(self, inputs: list[Array], calls: int) -> list[list[Kernel]]:
        return profile(self.copy(profiled=True), inputs, calls)

    def copy(self, profiled: bool = False) -> capi.Copy:
        # A delegate may keep state for the one graph that it serves.
        delegate = self.new_delegate()[0] if self.delegates else None
        return capi.Copy(self.spec, capi.CPU, profiled, delegate=delegate)


class MainGraph(InterpreterSession):
    def load(self) -> None:
        super().load()
        interpreter, spec = self.interpreter, self.spec
        # Until tensors are allocated, XNNPACK has added no partitions beside the external delegate's.
        self.nodes_before = len(_nodes(interpreter)) if self.delegates else None
        details = _in_order(interpreter.get_input_details(), spec["inputs"])
        for detail, wanted in zip(details, spec["inputs"]):
            if list(detail["shape"]) != wanted["shape"]:
                interpreter.resize_tensor_input(detail["index"], wanted["shape"])
        try:
            interpreter.allocate_tensors()
        except RuntimeError as error:
            raise self.explained(error) from None
        self.input_indices = [detail["index"] for detail in details]
        self.output_indices = [each["index"] for each in _in_order(interpreter.get_output_details(), spec["outputs"])]

    def submit(self, inputs: list[Array]) -> None:
        interpreter = self.interpreter
        for index, value in zip(self.input_indices, inputs):
            interpreter.set_tensor(index, value)
        try:
            interpreter.invoke()
        except RuntimeError as error:
            raise self.explained(error) from None

    def read(self) -> list[Any]:
        return list(map(self.interpreter.get_tensor, self.output_indices))

    def placement(self, inputs: list[Array]) -> Fields:
        # The list keeps the replaced operators, and adds one DELEGATE node a partition.
        nodes = self.interpreter._get_ops_details()
        operators = [node for node in nodes if node["op_name"] != "DELEGATE"]
        if self.spec["device"] not in RESOLVERS and any(node["op_name"] in ("WHILE", "IF") for node in operators):
            return observed(planned_steps(self.copy()), [])  # The list leaves out their bodies.
        if self.spec["device"] in RESOLVERS:
            taken = {node["index"]: 0 for node in operators}
        else:
            taken = _delegated(operators, nodes[len(operators) : self.nodes_before])
        steps = [step(node["op_name"], taken.get(node["index"]), node["index"]) for node in operators]
        # The types of its tensors do not tell what a delegate computes in.
        return observed(steps, [] if self.spec["device"] == "delegate" else self._kernels(operators))

    def _kernels(self, operators: list[dict[str, Any]]) -> list[str]:
        types = {t["index"]: np.dtype(t["dtype"]).name for t in self.interpreter.get_tensor_details()}
        kernels = ["int8" for node in operators if node["op_name"] == "edgetpu-custom-op"]
        for node in operators:
            if node["op_name"] in HEAVY:
                data, weights = (PRECISIONS.get(types.get(node["inputs"][k], ""), "") for k in HEAVY[node["op_name"]])
                kernels.append("int8-weights" if (data, weights) == ("fp32", "int8") else data)
        if not kernels:
            kernels = [PRECISIONS.get(types.get(t, ""), "") for node in operators for t in node["outputs"][:1]]
        return [kernel for kernel in kernels if kernel]


class ResizedGraph(MainGraph):
    """A graph whose inputs are resized to each sample, within the inference's time, as a program has to do it."""

    def load(self) -> None:
        super().load()
        self.shapes = [tuple(tensor["shape"]) for tensor in self.spec["inputs"]]

    def takes(self, shapes: Sequence[Sequence[int]]) -> bool:
        return True

    def submit(self, inputs: list[Array]) -> None:
        shapes = [value.shape for value in inputs]
        if shapes != self.shapes:
            for index, shape in zip(self.input_indices, shapes):
                self.interpreter.resize_tensor_input(index, shape)
            self.interpreter.allocate_tensors()
            self.shapes = shapes
        super().submit(inputs)


def _nodes(interpreter: Any) -> range:
    """Return a range over the nodes, or an empty one where this private API is gone. It is quick: loading is timed."""
    count = getattr(interpreter._interpreter, "NumNodes", int)
    return range(count())


def _in_order(details: list[dict[str, Any]], tensors: Sequence[InputSpec | OutputSpec]) -> list[dict[str, Any]]:
    """Return the details in the order of `tensors`. A compiled file may order them unlike its plain twin."""
    by_name = {detail["name"]: detail for detail in details}
    names = [tensor["tensor"] for tensor in tensors]
    return [by_name[name] for name in names] if sorted(names) == sorted(by_name) else details


def _delegated(operators: list[dict[str, Any]], partitions: list[dict[str, Any]]) -> dict[int, int]:
    """Return each delegated operator's partition, by walking back from the partition's outputs to its inputs."""
    producers = {tensor: node for node in operators for tensor in node["outputs"]}
    taken: dict[int, int] = {}
    for number, partition in enumerate(partitions):
        boundary, pending = set(partition["inputs"]), list(partition["outputs"])
        while pending:
            node = producers.get(pending.pop())
            if node is not None and node["index"] not in taken:
                taken[node["index"]] = number
                pending.extend(tensor for tensor in node["inputs"] if tensor not in boundary)
    return taken


class OtherSignature(InterpreterSession):
    def load(self) -> None:
        super().load()
        self.runner = self.interpreter.get_signature_runner(self.spec["signature"])
        self.names = [tensor["name"] for tensor in self.spec["inputs"]]

    def takes(self, shapes: Sequence[Sequence[int]]) -> bool:
        return not self.delegated  # The runner resizes the inputs itself.

    def submit(self, inputs: list[Array]) -> None:
        self.results = self.runner(**dict(zip(self.names, inputs)))

    def read(self) -> list[Any]:
        return [self.results[tensor["name"]] for tensor in self.spec["outputs"]]

    def placement(self, inputs: list[Array]) -> Fields:
        """Read the placement from a copy, since this API lists only the main graph's operators."""
        return observed(planned_steps(self.copy()), [])
