"""The worker: one process that holds one model on one runtime, and does as the agent asks."""

from __future__ import annotations

import contextlib
import gc
import importlib
import math
import os
import platform
import re
import time
from functools import partial
from statistics import median
from typing import TYPE_CHECKING, Any, Sequence

from . import exhaustion, messages, protocol, shapes, streams, system, verifying
from .generation import Generation, time_steps
from .machine import is_emulated
from .messages import Spec, Tensors
from .protocol import Message
from .runtimes.base import (
    Array,
    LaneSession,
    PlugInSession,
    QueueSession,
    Refused,
    SelfTimedSession,
    Session,
    Unavailable,
    as_array,
)
from .streams import Lane, time_lanes
from .workloads import SUBMIT, WORKLOADS, SingleInference, StreamStep, Workload, unmarked

if TYPE_CHECKING:
    from typing import Literal

# While checking, sessions for other shapes are kept up to about this many bytes of model files, and this many at most.
KEPT_MODEL_BYTES, MOST_SESSIONS = 2 * 10**8, 16


class Worker:
    """The worker's request handlers, one public method per request. It reads the clock, so that no runtime has to."""

    runtime: Any
    session: Session
    inputs: Tensors
    streams: list[Workload]

    def __init__(self) -> None:
        self.samples: list[Tensors] = []
        self.digests: list[int | None] = []

    def start(self, *, module: str, device: str) -> messages.Started:
        self.runtime = importlib.import_module(module, __package__)
        return {"runtime": self.runtime.probe(device), "python": platform.python_version(), "emulated": is_emulated()}

    def build(self, *, spec: Spec, inputs: Tensors | None) -> None:
        """Compile the model into the cache, so that no load is timed with that."""
        self.runtime.build(spec, self.samples[0] if inputs is None else inputs)

    def present(self) -> messages.Accelerators:
        return {"devices": getattr(self.runtime, "present", dict)()}

    def device_memory(self, *, spec: Spec) -> dict[Literal["bytes"], dict[str, int]]:
        """Return the bytes in use on each device. It opens the driver, so a process that is timed never asks."""
        with contextlib.suppress(Exception):
            return {"bytes": self.runtime.memory_in_use(spec)}
        return {"bytes": {}}

    def hold(self, *, inputs: Tensors, digest: int | None) -> None:
        """Store one sample to be timed, with the digest of its checked outputs. Samples come before `load`."""
        self.samples.append(inputs)
        self.digests.append(digest)

    def load(self, *, spec: Spec, cores: list[int], inputs: Tensors | None = None) -> messages.Loaded:
        system.pin_to(cores)
        self.inputs = self.samples[0] if inputs is None else inputs
        spec = self.spec = shapes.for_inputs(spec, self.inputs)
        self.keys = [output["keys"] for output in spec["outputs"]]
        self.verifier, self.staged, self.called = verifying.Verifier(self.digests, self.keys), False, False
        before = self._peak_memory()
        started = time.perf_counter_ns()
        opened = self.runtime.open_decoder(spec) if "decoder" in spec else self.runtime.open(spec)
        load_ns = time.perf_counter_ns() - started
        if "decoder" in spec:
            self.session, self.streams, self.per_shape = opened, [Generation(opened, spec)], False
            return {"load_ns": load_ns, "bytes_before": before}
        self.session = _as_session(opened)
        sessions, workload = [self.session], WORKLOADS[spec.get("workload", "single")]
        if isinstance(self.session, (SelfTimedSession, LaneSession)):
            if workload is not SingleInference and not spec["checking"]:
                raise ValueError("this route times only single inferences.")
        elif not spec["checking"]:
            for _ in range(1, spec.get("streams", 1)):
                sessions.append(self.session.another() or _as_session(self.runtime.open(spec)))
        if isinstance(self.session, SelfTimedSession):
            load_ns = self.session.load_ns
        self.per_shape = not all(map(self.session.takes, _extreme_shapes(spec)))
        if isinstance(self.session, (SelfTimedSession, LaneSession)):
            if self.per_shape:
                raise ValueError("this route runs one shape, and the samples have several. Choose one with --shape.")
        elif spec["checking"]:
            fitting = KEPT_MODEL_BYTES // (os.path.getsize(spec["path"]) + 1) if "path" in spec else 1
            sessions = [self._for_any_shape(self.session, min(max(fitting, 1), MOST_SESSIONS))]
        elif not all(self._takes(each) for each in self.samples):
            sessions = [self._for_any_shape(each, len(self.samples)) for each in sessions]
            for sample in self.samples:  # So that no timed inference loads or warms up its session.
                for session in sessions:
                    session.submit(sample)
                    session.read()
        self.streams = [workload(session, spec) for session in sessions]
        return {"load_ns": load_ns, "bytes_before": before}

    def _takes(self, inputs: Tensors) -> bool:
        found = shapes.shapes_of(inputs)
        return found == shapes.shapes_of(self.inputs) or self.session.takes(found)

    def _for_any_shape(self, session: Session, most: int) -> Session:
        def open_session(spec: Spec) -> Session:
            return _as_session(self.runtime.open(spec))

        return shapes.SessionPerShape(session, self.inputs, self.spec, open_session, most)

    def unload(self) -> None:
        """Free the model now, so that the next load is not timed with that."""
        for name in ("session", "streams", "verifier"):
            vars(self).pop(name, None)
        self.samples, self.digests = [], []
        gc.collect()

    def infer(
        self, *, inputs: Tensors, reset: bool, lead: list[Array | None] | None = None, after: Tensors | None = None
    ) -> messages.Inferred:
        """Run one sample. The outputs of a stream's step are followed by the state that it got."""
        workload = self.streams[0]
        session, stream = workload.session, workload if isinstance(workload, StreamStep) else None
        if reset:
            session.reset()
        if stream and reset:
            stream.reset()
        if stream and after is not None:
            stream.resume(after)
        if stream and lead:
            stream.lead(lead, inputs)
        outputs = list(map(as_array, workload.episode(inputs, unmarked), self.keys))
        session = session.current if isinstance(session, shapes.SessionPerShape) else session
        session.verify(inputs, outputs)
        return {
            "outputs": outputs + (stream.state if stream else []),
            "faults": session.faults(),
            "counted": session.counted(),
            "per_shape": self.per_shape,
        }

    def use(self, *, method: str, arguments: messages.Opaque) -> messages.UsedEvent:
        """Call what only some runtimes have: a method of the session or, before a load, a function of the module."""
        return {"event": "used", "result": getattr(getattr(self, "session", self.runtime), method)(**arguments)}

    def block(self, *, calls: int, rewarm: bool, first: int = 0, most_ns: float | None = None) -> messages.Times:
        """Time episodes, each from handing over the input to having the output in host memory.

        They take the samples in turn, from `first` on. With `most_ns`, they end early once they have taken that long.
        """
        limit, count = math.inf if most_ns is None else most_ns, len(self.samples)
        if isinstance(self.streams[0], Generation):
            return time_steps(self.streams[0], self.samples[0], calls)
        if isinstance(self.session, SelfTimedSession):
            return self.session.time_block(self.samples, self.verifier, calls, rewarm, first, most_ns)
        if isinstance(self.session, LaneSession) or len(self.streams) > 1:
            lanes = self._lanes(stage=self.called)  # Staging runs inferences, so the first one goes without.
            self.called = True
            self.verifier.allow(verifying.UNDER_LOAD if len(lanes) > 1 else verifying.ALONE)
            return time_lanes(lanes, self.verifier.verify, count, calls, rewarm, first, limit)
        episode, verify, clock = self.streams[0].episode, self.verifier.verify, time.perf_counter_ns
        marks: list[tuple[str, int]] = []
        phases: dict[str, list[int]] = {}

        def mark(phase: str) -> None:
            marks.append((phase, clock()))

        order = [(first + call) % count for call in range(calls)]
        times, verifying_ns = [], 0
        gc.disable()
        awake = time.process_time_ns()
        if rewarm:
            verify((first - 1) % count, _call(self.streams[0], self.samples, (first - 1) % count))
        counted = time.process_time_ns()
        for sample in order:
            inputs = self.samples[sample]
            started = clock()
            outputs = episode(inputs, mark)
            took = clock() - started
            times.append(took)
            for phase, ended in marks:
                phases.setdefault(phase, []).append(ended - started)
                started = ended
            marks.clear()
            verifying_ns += verify(sample, outputs, took)
            del outputs  # Or the next inference could not reuse their memory.
            limit -= took
            if limit < 0:
                break
        ended = time.process_time_ns()
        gc.enable()
        return {
            "times_ns": times,
            "submit_ns": phases.pop(SUBMIT, []),
            "phases_ns": phases,
            "samples": order[: len(times)],
            "cpu_ns": max(ended - counted - verifying_ns, 0),
            "awake_cpu_ns": ended - awake,
        }

    def drive(self, *, seconds: float, rate: float | None, first: int = 0, timed: bool = True) -> messages.Throughput:
        """Run inferences without a pause on every stream or, with a rate, at that pace on one.

        If they are not `timed`, all of them are verified.
        """
        session, verify, count = self.session, self.verifier.verify, len(self.samples)
        self.verifier.allow(verifying.UNDER_LOAD if timed else verifying.EVERY_CALL)
        if isinstance(session, SelfTimedSession):
            return session.drive(self.samples, self.verifier, seconds, rate, first)
        lanes = self._lanes(stage=True)
        plain = isinstance(self.streams[0], SingleInference) and self.streams[0].session is session
        if rate:
            found = streams.pace(lanes[0], verify, count, rate, seconds)
        elif len(lanes) > 1 and isinstance(session, QueueSession) and plain:
            found = streams.saturate_queue(session, verify, self.samples, len(lanes), seconds, first)
        else:
            found = streams.saturate(lanes, verify, count, seconds, first)
        kibibytes = system.read_field("/proc/self/status", "VmRSS")
        return {**found, "memory_bytes": kibibytes and max(1024 * kibibytes - self._spare_bytes(), 0)}

    def verified(self) -> messages.Verified:
        """Return how many inferences were run and verified, and the outputs that differed from the checked ones."""
        return self.verifier.report()

    def memory(self) -> dict[Literal["peak_bytes"], int | None]:
        # Another program's memory is mixed with that program's own.
        peak = None if isinstance(self.session, SelfTimedSession) else self._peak_memory()
        return {"peak_bytes": peak and self.verifier.without_own(peak)}

    def _lanes(self, stage: bool) -> Sequence[Lane]:
        if not isinstance(self.session, LaneSession):
            return [partial(_call, each, self.samples) for each in self.streams]
        if stage and not self.staged:
            self.staged = True
            self.session.stage(self.samples)
        return self.session.lanes

    def _peak_memory(self) -> int | None:
        peak = system.peak_memory()
        return peak and max(peak - self._spare_bytes(), 0)

    def _spare_bytes(self) -> int:
        """Return the size of all samples but one. A user's program holds one, so the rest is not the model's memory."""
        return sum(value.nbytes for sample in self.samples[1:] for value in sample)

    def device(self) -> dict[Literal["device"], messages.PlacementFields]:
        return {"device": self.session.device()}

    def profile(self, *, calls: int) -> messages.ProfileEvent:
        """Return each kernel's median time. Inferences that ran other kernels than most did are left out."""
        runs = self.session.profile(self.inputs, calls)
        lengths = [len(run) for run in runs]
        alike = [run for run in runs if len(run) == max(lengths, key=lengths.count)]
        for kernel, same in zip(alike[0] if alike else (), zip(*alike)):
            kernel["us"] = median(each["us"] for each in same)
        return {"event": "profile", "kernels": alike[0] if alike else []}

    def placement(self) -> dict[Literal["placement"], messages.PlacementFields]:
        try:
            return {"placement": self.session.placement(self.inputs)}
        except Exception as error:  # Placement relies on private APIs, and its failure must not fail the row.
            return {"placement": {"evidence": "unknown", "reason": _summary(error)}}


def _as_session(opened: object) -> Session:
    return opened if isinstance(opened, Session) else PlugInSession(opened)


def _extreme_shapes(spec: Spec) -> list[list[list[int]]]:
    """Return the inputs' smallest shapes and their largest, or nothing if all samples have the same."""
    inputs = spec.get("inputs", [])
    if not any(each.get("varying") for each in inputs):
        return []
    return [[shapes.at_extreme(each, largest) for each in inputs] for largest in (False, True)]


def _call(workload: Workload, samples: list[list[Array]], sample: int) -> list[Any]:
    return workload.episode(samples[sample], unmarked)


def _summary(error: BaseException) -> str:
    """Return the error's message, without the source locations that native runtimes wrap it in."""
    text = re.sub(r"(Exception from|Check '.*?' failed at) \S+:\d+:", " ", str(error))
    text = re.sub(r"\S+\.(cc|cpp|h):\d+ (\S+ )?\S*::.*?\)( const)? ", "", text)
    text = re.sub(r"(└ )?ERROR: \[\S+:\d+\]|└", " ", text)
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : |FrontEnd API failed with \w+:", "", text)
    text = " ".join(text.split()) or type(error).__name__
    return text if len(text) <= 400 else text[:400] + "..."


def _failure(request: str, error: Exception) -> Message:
    if exhaustion.is_cause_of(error):
        return {"failure": "failed", "message": f"Ran out of memory ({_summary(error)}). {exhaustion.advice()}"}
    if request == "start" or isinstance(error, Unavailable):
        return {"failure": "unavailable", "message": _summary(error)}
    if isinstance(error, ConnectionError):
        return {"failure": "crashed", "message": _summary(error)}
    if request in ("build", "load"):
        facts = error.facts if isinstance(error, Refused) else {}
        return {
            "failure": "unsupported",
            "message": "The runtime refused the model: " + _summary(error),
            "facts": facts,
        }
    if request == "profile":
        return {"failure": "failed", "message": _summary(error)}
    return {"failure": "failed", "message": "The inference failed: " + _summary(error)}


def answer(worker: Worker, request: str, arguments: Message) -> Message:
    try:
        return getattr(worker, request)(**arguments) or {}
    except Exception as error:
        return _failure(request, error)


def main() -> None:
    incoming, outgoing = protocol.take_standard_streams()
    system.become_expendable()
    worker = Worker()
    try:
        while True:
            arguments = protocol.receive(incoming)
            protocol.send(outgoing, answer(worker, arguments.pop("request"), arguments))
    except protocol.Closed:
        os._exit(0)
    except MemoryError:
        os._exit(exhaustion.EXIT_CODE)
