"""What is done with a loaded model. The checks, the timing and the load patterns all run the same episodes.

An episode is what one sample asks of the model: a single inference, or one step of a stream. A step is timed as a
single inference, with the state that it had when it was checked.
"""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from .messages import Array, Carry, Spec, Tensors
from .runtimes.base import Session

# Called with a phase's name, as that phase ends.
Mark = Callable[[str], None]
SUBMIT = "submit"


def unmarked(phase: str) -> None:
    """Do nothing. This is the mark for an episode whose phases are not timed."""


class Workload:
    """One stream's work on its session. It never reads a clock."""

    def __init__(self, session: Session, spec: Spec) -> None:
        self.session, self.spec = session, spec

    def episode(self, inputs: Tensors, mark: Mark) -> list[Any]:
        """Run one sample, and return its outputs in host memory.

        A phase lasts from the previous mark to its own, and may occur many times. What follows the last has no name.
        """
        raise NotImplementedError


class SingleInference(Workload):
    def episode(self, inputs: Tensors, mark: Mark) -> list[Any]:
        session = self.session
        session.submit(inputs)
        if session.reads_back:
            mark(SUBMIT)
        return session.read()


class StreamStep(Workload):
    """One step of a recording. Its state comes from the step before, or from the inputs after a `reset`."""

    def __init__(self, session: Session, spec: Spec) -> None:
        super().__init__(session, spec)
        self.started = False
        # The outputs of the step before, and the state that the latest step got.
        self.before: list[Any] | None = None
        self.state: Tensors = []

    def reset(self) -> None:
        self.started, self.before = True, None

    def resume(self, outputs: Tensors) -> None:
        """Go on after a step with these outputs. Only variables inside the model need it to have run here."""
        if self.spec["stateful"] and not self.started:
            raise RuntimeError("the model's variables were lost with its worker, in the middle of a recording.")
        self.before = outputs

    def lead(self, steps: list[Array | None], inputs: Tensors) -> None:
        """Run steps whose outputs nobody reads. `inputs` has the state to start from, after a reset."""
        for k in range(max(len(each) for each in steps if each is not None)):
            self.episode([own if each is None else each[k, ...] for each, own in zip(steps, inputs)], unmarked)

    def episode(self, inputs: Tensors, mark: Mark) -> list[Any]:
        inputs, carried = list(inputs), self.spec["carried"]
        if self.before is not None:
            for each in carried:
                inputs[each["input"]] = _as_input(np.asarray(self.before[each["output"]]), inputs[each["input"]], each)
        self.state = [inputs[each["input"]] for each in carried]
        self.session.submit(inputs)
        self.before = self.session.read()
        return self.before


def _as_input(value: Array, first: Array, carry: Carry) -> Array:
    """Return an output as its input takes it. A converter may give the two different scales or types."""
    source, target = carry["from_quantized"], carry["to_quantized"]
    if source != target:
        value = (value.astype(np.float32) - source[1]) * source[0] if source else value
        if target:
            limits = np.iinfo(first.dtype)
            value = np.clip(np.rint(value / target[0]) + target[1], limits.min, limits.max)
    return np.asarray(value, first.dtype, order="C")


# By `spec["workload"]`.
WORKLOADS: dict[str, type[Workload]] = {"single": SingleInference, "stream": StreamStep}
