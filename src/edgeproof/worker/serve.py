"""The worker: one process that holds one model on one runtime, and does as the agent asks."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import platform
import re
import time
from functools import partial
from statistics import median
from typing import Any

from . import driving, protocol, system
from .lanes import time_lanes
from .protocol import Message
from .runtimes.base import Array, Session, Unavailable, as_array

OUT_OF_MEMORY = re.compile(r"bad_alloc|out of memory|(failed|unable) to allocate|cannot allocate memory", re.I)


class Worker:
    """Each public method is one request. It reads the clock, so that no runtime has to."""

    runtime: Any
    session: Session
    inputs: list[Array]

    def start(self, module: str, device: str) -> Message:
        self.runtime = importlib.import_module(module, __package__)
        return {"runtime": self.runtime.probe(device), "python": platform.python_version()}

    def present(self) -> Message:
        return {"devices": getattr(self.runtime, "present", dict)()}

    def device_memory(self, spec: Message) -> Message:
        """It opens the driver, so a process that is timed never asks."""
        with contextlib.suppress(Exception):
            return {"bytes": self.runtime.memory_in_use(spec)}
        return {"bytes": {}}

    def load(self, spec: Message, inputs: list[Array], cores: list[int]) -> Message:
        system.pin_to(cores)
        self.inputs, self.keys = inputs, [output["keys"] for output in spec["outputs"]]
        before = system.peak_memory()
        started = time.perf_counter_ns()
        self.session = self.runtime.open(spec)
        load_ns = getattr(self.session, "load_ns", time.perf_counter_ns() - started)
        self.streams = [self.session]
        own_streams = hasattr(self.session, "lanes") or hasattr(self.session, "drive")
        for _ in range(1, 1 if spec["checking"] or own_streams else spec.get("streams", 1)):
            self.streams.append(self.session.another() or self.runtime.open(spec))
        return {"load_ns": load_ns, "bytes_before": before}

    def unload(self) -> Message:
        """So that the next load is not timed with the freeing of this one."""
        for name in ("session", "streams"):
            vars(self).pop(name, None)
        gc.collect()
        return {}

    def infer(self, inputs: list[Array], reset: bool) -> Message:
        if reset:
            self.session.reset()
        self.session.submit(inputs)
        outputs = list(map(as_array, self.session.read(), self.keys))
        if hasattr(self.session, "verify"):
            self.session.verify(inputs, outputs)
        return {"outputs": outputs, **{name: getattr(self.session, name, dict)() for name in ("faults", "counted")}}

    def use(self, method: str, arguments: Message) -> Message:
        """What only some runtimes have: a method of the session or, before a load, a function of the module."""
        return dict(getattr(getattr(self, "session", self.runtime), method)(**arguments))

    def block(self, calls: int, rewarm: bool) -> Message:
        """Time single calls, each from handing over the input to having the output in host memory."""
        if hasattr(self.session, "time_block"):
            return dict(self.session.time_block(self.inputs, calls, rewarm))
        if hasattr(self.session, "lanes"):
            return time_lanes(self.session.lanes, calls, rewarm)
        if len(self.streams) > 1:
            return time_lanes([partial(_call, each, self.inputs) for each in self.streams], calls, rewarm)
        submit, read, inputs = self.session.submit, self.session.read, self.inputs
        clock = time.perf_counter_ns
        times, submits = [0] * calls, [0] * calls if getattr(self.session, "reads_back", False) else []
        gc.disable()
        awake = time.process_time_ns()
        if rewarm:
            submit(inputs)
            read()
        counted = time.process_time_ns()
        for call in range(calls):
            started = clock()
            submit(inputs)
            if submits:
                submits[call] = clock() - started
            read()
            times[call] = clock() - started
        ended = time.process_time_ns()
        gc.enable()
        return {"times_ns": times, "submit_ns": submits, "cpu_ns": ended - counted, "awake_cpu_ns": ended - awake}

    def drive(self, seconds: float, rate: float | None) -> Message:
        """Calls without a pause on every stream or, with a rate, at that pace on one."""
        session = self.session
        if hasattr(session, "drive"):
            return dict(session.drive(self.inputs, seconds, rate))
        lanes = getattr(session, "lanes", None) or [partial(_call, each, self.inputs) for each in self.streams]
        if rate:
            found = driving.pace(lanes[0], rate, seconds)
        elif len(lanes) > 1 and hasattr(session, "keep_busy"):
            found = driving.saturate_queue(session, self.inputs, len(lanes), seconds)
        else:
            found = driving.saturate(lanes, seconds)
        kibibytes = system.read_field("/proc/self/status", "VmRSS")
        return dict(found, memory_bytes=kibibytes and 1024 * kibibytes)

    def memory(self) -> Message:
        return {"peak_bytes": getattr(self.session, "peak_memory", system.peak_memory)()}

    def device(self) -> Message:
        return {"device": getattr(self.session, "device", dict)()}

    def profile(self, calls: int) -> Message:
        """Each kernel's median time. Calls that ran other kernels than most did are left out."""
        try:
            runs = self.session.profile(self.inputs, calls)
        except Exception as error:
            return {"failure": "failed", "message": _summary(error)}
        lengths = [len(run) for run in runs]
        alike = [run for run in runs if len(run) == max(lengths, key=lengths.count)]
        return {"kernels": [dict(same[0], us=median(each["us"] for each in same)) for same in zip(*alike)]}

    def placement(self) -> Message:
        try:
            return {"placement": self.session.placement(self.inputs)}
        except Exception as error:  # Placement rests on private APIs, and must not cost the row.
            return {"placement": {"evidence": "unknown", "reason": _summary(error)}}


def _call(session: Session, inputs: list[Array]) -> None:
    session.submit(inputs)
    session.read()


def _summary(error: BaseException) -> str:
    """The cause, without the source locations that native runtimes wrap it in."""
    text = re.sub(r"(Exception from|Check '.*?' failed at) \S+:\d+:", " ", str(error))
    text = re.sub(r"\S+\.(cc|cpp|h):\d+ (\S+ )?\S*::.*?\)( const)? ", "", text)
    text = re.sub(r"(└ )?ERROR: \[\S+:\d+\]|└", " ", text)
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : |FrontEnd API failed with \w+:", "", text)
    text = " ".join(text.split()) or type(error).__name__
    return text if len(text) <= 400 else text[:400] + "..."


def _failure(request: str, error: Exception) -> Message:
    if isinstance(error, MemoryError) or OUT_OF_MEMORY.search(str(error)):
        return {"failure": "failed", "message": "Ran out of memory: " + _summary(error)}
    if request == "start" or isinstance(error, Unavailable):
        return {"failure": "unavailable", "message": _summary(error)}
    if isinstance(error, ConnectionError):
        return {"failure": "crashed", "message": _summary(error)}
    if request == "load":
        return {"failure": "unsupported", "message": "The runtime refused the model: " + _summary(error)}
    return {"failure": "failed", "message": "The call failed: " + _summary(error)}


def main() -> None:
    incoming, outgoing = protocol.take_standard_streams()
    system.become_expendable()
    worker = Worker()
    try:
        while True:
            arguments = protocol.receive(incoming)
            request = arguments.pop("request")
            try:
                reply = getattr(worker, request)(**arguments)
            except Exception as error:
                reply = _failure(request, error)
            protocol.send(outgoing, reply)
    except protocol.Closed:
        os._exit(0)
