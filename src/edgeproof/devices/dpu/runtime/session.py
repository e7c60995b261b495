"""Runs an .xmodel's DPU subgraphs. The CPU's operators are computed for the checks, and never timed."""

from __future__ import annotations

from functools import partial, reduce
from typing import Any, Callable, NamedTuple

import numpy as np

from ....worker.messages import Spec
from ....worker.runtimes.base import Array, Fields, LaneSession
from ....worker.verifying import digest
from . import tools

# The light operators that the compiler commonly leaves to the CPU, on real values.

ATTRIBUTES = ("axis", "order")


def _softmax(x: Array, axis: int) -> Any:
    raised = np.exp(x - x.max(axis, keepdims=True))
    return raised / raised.sum(axis, keepdims=True)


# These operators only give their input the shape and the scale of their output.
MOVES = ("fix", "fix2float", "float2fix", "identity", "reshape", "flatten", "squeeze")
# Each takes its step, and its inputs.
FUNCTIONS: dict[str, Callable[[Fields, list[Array]], Any]] = {
    **dict.fromkeys(MOVES, lambda step, x: x[0]),
    "transpose": lambda step, x: x[0].transpose(step["order"]),
    "concat": lambda step, x: np.concatenate(x, step["axis"]),
    "add": lambda step, x: reduce(np.add, x),
    "mul": lambda step, x: reduce(np.multiply, x),
    "relu": lambda step, x: np.maximum(x[0], 0),
    "relu6": lambda step, x: np.clip(x[0], 0, 6),
    "tanh": lambda step, x: np.tanh(x[0]),
    "sigmoid": lambda step, x: np.exp(-np.logaddexp(0, -x[0])),
    "softmax": lambda step, x: _softmax(x[0], step.get("axis", -1)),
    "hard-sigmoid": lambda step, x: np.clip(x[0] + 3, 0, 6) / 6,
    "hard-swish": lambda step, x: x[0] * np.clip(x[0] + 3, 0, 6) / 6,
}


def compute(step: Fields, values: dict[str, Array]) -> Array:
    inputs = [values[each["tensor"]].astype(np.float32) * (each["scale"] or 1) for each in step["inputs"]]
    result = FUNCTIONS[step["type"]](step, inputs).reshape(step["shape"])
    if step["scale"]:
        # The DPU rounds halves up.
        limit = 2 ** (step["bits"] - 1)
        result = np.floor(result / step["scale"] + 0.5).clip(-limit, limit - 1)
        result = result * step["scale"] if "float" in step["dtype"] else result
    return np.ascontiguousarray(result, step["dtype"])


class Runner:
    """A VART runner for one subgraph, with its buffers. Only one thread may use it at a time."""

    def __init__(self, subgraph: Any) -> None:
        import vart

        self._runner = vart.Runner.create_runner(subgraph, "run")
        # In the runner's own order, by which it takes its arrays.
        self.inputs = _buffers(self._runner.get_input_tensors())
        self.outputs = _buffers(self._runner.get_output_tensors())
        self._arrays = list(self.inputs.values()), list(self.outputs.values())

    def call(self, inputs: list[Array] | None = None) -> None:
        """Run the subgraph once, on `inputs` or else on its own input buffers."""
        status = self._runner.wait(self._runner.execute_async(inputs or self._arrays[0], self._arrays[1]))
        if status != 0:
            raise RuntimeError(f"VART's runner gave the status {status}.")


def _buffers(tensors: list[Any]) -> dict[str, Array]:
    """Return an array per tensor. VART takes only its address, so it must be writable, in C order, and full size."""
    return {tensor.name: np.zeros(tuple(tensor.dims), tensor.dtype.lstrip("x")) for tensor in tensors}


class Staged(NamedTuple):
    """One sample, ready to be timed: what each subgraph takes, a digest of what they give, and the model's outputs."""

    inputs: list[list[Array]]
    digest: int
    outputs: list[Array]


class Lane:
    """What one thread runs: a runner for each DPU subgraph."""

    def __init__(self, steps: list[Fields], runners: dict[str, Runner]) -> None:
        self._steps, self.runners = steps, runners
        self.staged: list[Staged] = []

    def run(self, values: dict[str, Array], batch: int) -> dict[str, Array]:
        """Compute all tensors that follow from these. A subgraph behind an unknown operator is fed zeros."""
        for step in self._steps:
            if "subgraph" not in step:
                values[step["tensor"]] = compute(step, values)
                continue
            runner = self.runners[step["subgraph"]]
            for name in runner.inputs.keys() & values.keys():
                np.copyto(runner.inputs[name], values[name], casting="no")
            runner.call()
            # A DPU that works on batches has repeated the sample.
            values.update({name: array[:batch].copy() for name, array in runner.outputs.items()})
        return values

    def digest(self) -> int:
        return digest([array for runner in self.runners.values() for array in runner.outputs.values()])

    def call(self, sample: int) -> Callable[[], list[Array]] | None:
        """Run only the DPU's part, and return a function that verifies it and returns the outputs.

        A process's first inference comes before the staging, so it runs on zeros and returns None.
        """
        if not self.staged:
            for runner in self.runners.values():
                runner.call()
            return None
        for runner, inputs in zip(self.runners.values(), self.staged[sample].inputs):
            runner.call(inputs)
        return partial(self._outputs, self.staged[sample])

    def _outputs(self, staged: Staged) -> list[Array]:
        if self.digest() != staged.digest:
            raise RuntimeError("The DPU gave other outputs for the same input while it was timed.")
        return staged.outputs


class VartSession(LaneSession):
    def __init__(self, spec: Spec) -> None:
        import xir

        self._spec = spec
        # Runners point into the graph without keeping it alive.
        self._graph = xir.Graph.deserialize(spec["path"])
        subgraphs = {each.get_name(): each for each in self._graph.get_root_subgraph().toposort_child_subgraph()}
        steps, count = spec["compiled"]["steps"], spec["threads"] * spec.get("streams", 1)
        # VART assigns runners to its cores in the order in which they are made. Made lane by lane, all runners of one
        # subgraph could share a core.
        names = [step["subgraph"] for step in steps if "subgraph" in step]
        runners = {name: [Runner(subgraphs[name]) for _ in range(count)] for name in names}
        self._lanes = [Lane(steps, {name: runners[name][k] for name in names}) for k in range(count)]
        self.lanes = [lane.call for lane in self._lanes]
        self._calls = 0

    def submit(self, inputs: list[Array]) -> None:
        """Run one inference on the next lane. They take turns, so that each runner, and so each core, is checked."""
        lane = self._lanes[self._calls % len(self._lanes)]
        self._calls += 1
        given = {tensor["tensor"]: value for tensor, value in zip(self._spec["inputs"], inputs)}
        self._values = lane.run(given, self._spec["compiled"]["batch"])

    def stage(self, samples: list[list[Array]]) -> None:
        """Compute what the CPU's operators hand to the DPU, so that the timed inferences run on the samples."""
        staged = []
        for inputs in samples:
            lane = self._lanes[self._calls % len(self._lanes)]
            self.submit(inputs)
            taken = [[array.copy() for array in runner.inputs.values()] for runner in lane.runners.values()]
            staged.append(Staged(taken, lane.digest(), self.read()))
        for lane in self._lanes:
            lane.staged = staged

    def read(self) -> list[Any]:
        return [self._values[tensor["tensor"]] for tensor in self._spec["outputs"]]

    def device(self) -> Fields:
        runner = next(iter(self._lanes[0].runners.values()))
        batch = len(next(iter(runner.outputs.values())))
        api = "VART" + (f", {batch} samples per inference" if batch != self._spec["compiled"]["batch"] else "")
        return dict(tools.describe(), api=api)

    def placement(self, inputs: list[Array]) -> Fields:
        """Return only the kind of evidence. A DPU runner has no fallback, so the file says the rest."""
        return {"evidence": "observed"}
