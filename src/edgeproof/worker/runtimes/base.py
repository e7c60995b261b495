"""The contract of a runtime's module. Importing the module must not import the runtime.

Outside packages may rely on these, which later releases keep:

FORMATS        the model formats that it reads, such as tflite, onnx or openvino
DEVICES        each device's name, with its `Device`
LIBRARY        the top-level Python module that it needs
INSTALL        the command that installs that
probe(device)  imports what the device needs and returns the runtime's name and version, or raises Unavailable
open(spec)     loads the model and returns a Session

- `spec` has path, format, device, options and threads, and lists of inputs (name, tensor, dtype, shape) and of
  outputs (name, tensor, dtype). Arrays come and go in their order.
- Of `Device`, by keyword: options, required, passes_options, tuned, accelerator, exclusive and on_crash. `Span`.
- Of `Session`: submit, read, reset, device, placement and profile. `Unavailable`, `step`, `observed` and `kernel`.

All else serves the built-in runtimes, and may change. That includes `spec`'s other keys, and these of a module:

OTHER_DEVICES        the `Device` for any name that DEVICES lacks
OTHER_LIBRARIES      modules that serve in place of LIBRARY
open_decoder(spec)   loads a language model with a cache, as `decoding.py` describes
is_installed()       whether it is there, for one that can do without LIBRARY
describe()           the `device` and the `runtime`, for one that has no probe model
present()            the real accelerators of this host, each with "" or with the command that installs what it lacks
memory_in_use(spec)  the bytes in use on each device, by its name
build(spec, inputs)  compiles the model into the cache unless it is there, for a device with `build_seconds`
computes_on_cpu(device, options)  whether these options turn an accelerator into the CPU
"""

from __future__ import annotations

from collections import Counter
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, Callable, Iterable, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from ..messages import Array as Array
from ..messages import Counters, Kernel, PlacementFields, Step, Tensors, Throughput, Times
from ..messages import Spec as Spec

if TYPE_CHECKING:
    from ..streams import Lane
    from ..verifying import Verifier

Fields = PlacementFields
SWITCH = ("0", "1")


class Span(NamedTuple):
    """The numbers that an option takes."""

    low: float
    high: float
    whole: bool = True


class Streams(Enum):
    """How a device runs several inferences at once."""

    NONE = auto()
    # One session per stream. Only such a route takes streams=N; --streams applies to the next two as well.
    SESSIONS = auto()
    # A single session keeps them all in flight.
    INSIDE = auto()
    # Each of its threads is a stream.
    THREADS = auto()


class Device(NamedTuple):
    """What a runtime declares about one of its devices: its options, and how to run and time it."""

    # Each option's name, with its allowed values; none means any.
    options: Mapping[str, tuple[str, ...] | Span] = {}
    required: tuple[str, ...] = ()
    # Whether options of other names go to the device as they are.
    passes_options: bool = False
    # Whether it runs when the user names no route.
    tuned: bool = False
    # An accelerator has to prove that it did the work.
    accelerator: bool = False
    # Whether only one process can hold it.
    exclusive: bool = False
    # The targets whose compiled files it runs.
    compiled: tuple[str, ...] = ()
    # The likely cause of a crash.
    on_crash: str = ""
    # Whether it is so costly to set up that even `doctor` tries it only when it is named.
    on_request: bool = False
    # Whether it is pinned to the same cores as the others. By default all but an accelerator, whose driver has threads.
    pinned: bool | None = None
    # The target length of one turn of the timing, and the shortest warm-up.
    turn_ms: float = 3
    warm_ms: float = 0
    # Whether it counts cycles in place of being timed, and runs each sample only once.
    simulated: bool = False
    streams: Streams = Streams.NONE
    # Whether it frees an unloaded model, so that one process can load many.
    reusable: bool = False
    # Other causes of a crash, each by a pattern for what the worker printed last.
    crash_causes: Mapping[str, str] = {}
    # The time allowed for the module's `build`, which then comes before each load.
    build_seconds: float = 0
    # Whether `doctor` should try it with an int8 model.
    prefers_int8: bool = False


# What the devices of LiteRT, ONNX Runtime and OpenVINO have in common.
NATIVE = Device(streams=Streams.SESSIONS, reusable=True)


class Unavailable(Exception):
    """The runtime or the device is not on this host."""


class Refused(ValueError):
    """The model cannot run here. `facts` give the cause as values, for whoever explains it."""

    def __init__(self, message: str, **facts: str) -> None:
        super().__init__(message)
        self.facts = facts


class Session:
    """A loaded model. It never reads a clock: the worker times it, unless it is one of the kinds below."""

    # Whether `read` is a transfer of its own, to be timed apart from `submit` too.
    reads_back = False

    def submit(self, inputs: list[Array]) -> None:
        """Hand over the inputs and start the work."""
        raise NotImplementedError

    def read(self) -> list[Any]:
        """Wait for the work, and return outputs in host memory that later inferences do not overwrite."""
        raise NotImplementedError

    def takes(self, shapes: Sequence[Sequence[int]]) -> bool:
        """Return whether it runs inputs of these shapes too. If not, another session is opened for them."""
        return False

    def another(self) -> Session | None:
        """Return a session for a further stream that shares this one's model, or None to have it loaded again."""
        return None

    def reset(self) -> None:
        """Forget any state that earlier inferences left."""

    def device(self) -> Fields:
        """Return the fields of a row's `placement` that hold even where `placement` fails: device, api, software.

        They may include `runtime`, the name and version, where `probe` could not know them.
        """
        return {}

    def verify(self, inputs: list[Array], outputs: list[Array]) -> None:
        """Run the session's own checks after each checked inference. It may raise."""

    def faults(self) -> dict[str, str]:
        """Return what the session found wrong with its inferences so far, by note code."""
        return {}

    def counted(self) -> Counters | None:
        """Return the counters of the last inference, or None on a device that has none."""
        return None

    def placement(self, inputs: list[Array]) -> Fields:
        """Return where the operators ran: the result of `observed`, or the fields of a row's `placement`."""
        return {"evidence": "unknown"}

    def profile(self, inputs: list[Array], calls: int) -> list[list[Kernel]]:
        """Profile about this many warm inferences, and return each one's `kernel`s in the order in which they ran."""
        raise NotImplementedError("this runtime has no profiler.")


class SelfTimedSession(Session):
    """A session that runs in another program, which times it: a round trip there takes longer than an inference."""

    load_ns: int

    def time_block(
        self, samples: list[Tensors], verifier: Verifier, calls: int, rewarm: bool, first: int, most_ns: float | None
    ) -> Times:
        raise NotImplementedError

    def drive(
        self, samples: list[Tensors], verifier: Verifier, seconds: float, rate: float | None, first: int
    ) -> Throughput:
        raise NotImplementedError


class LaneSession(Session):
    """A session that serves several threads (lanes) at once. Only a part of each inference is timed."""

    # For each thread, the function to time. It takes a sample's number.
    lanes: Sequence[Lane]

    def stage(self, samples: list[Tensors]) -> None:
        """Prepare the samples for the lanes."""
        raise NotImplementedError


class QueueSession(Session):
    """A session with a queue of its own, which keeps several streams busy under load."""

    def keep_busy(
        self, samples: list[Tensors], starting: Callable[[int], int | None], ended: Callable[[int], None]
    ) -> Iterator[tuple[int, int, Tensors]]:
        """Yield each inference's stream, sample and outputs. `starting` gives a stream its next sample, or None."""
        raise NotImplementedError


class PlugInSession(Session):
    """A plug-in's session, which need not derive from `Session`, with the defaults for what it lacks."""

    def __init__(self, session: Any) -> None:
        self._another = getattr(session, "another", super().another)
        for name in vars(Session):
            if not name.startswith("_") and name != "another" and hasattr(session, name):
                setattr(self, name, getattr(session, name))

    def another(self) -> Session | None:
        further = self._another()
        return None if further is None else PlugInSession(further)


def step(kind: str, partition: int | None, index: int | None = None, name: str = "", heavy: bool = False) -> Step:
    """Describe an operator as it ran: in a partition of the device or, with None, on the CPU. `index` is the file's."""
    return {"type": kind, "partition": partition, "index": index, "name": name, "heavy": heavy}


def observed(steps: list[Step], kernels: Iterable[str]) -> Fields:
    """Return the placement fields for steps that were observed, given in the order in which they ran.

    `kernels` has the precision of each convolution or matrix product.
    """
    return {"evidence": "observed", "steps": steps, "kernels": dict(Counter(kernels).most_common())}


def kernel(
    kind: str,
    code: str,
    on_device: bool,
    microseconds: float,
    index: int | None = None,
    name: str = "",
    queued: bool = False,
) -> Kernel:
    """Return one line of a profile. `code` is the kernel's own name. A `queued` time covers only the queueing."""
    return {
        "type": kind,
        "kernel": code,
        "on_device": on_device,
        "us": microseconds,
        "index": index,
        "name": name,
        "queued": queued,
    }


def as_array(value: Any, keys: Sequence[Any] = ()) -> Array:
    """Convert any output to one array: a map's values in the order of `keys`, or a sequence stacked or joined."""
    if isinstance(value, dict):
        return np.array([value[key] for key in keys or sorted(value)])
    if isinstance(value, (list, tuple)):
        parts = [as_array(part, keys) for part in value]
        if len({part.shape for part in parts}) > 1:
            return np.concatenate([part.ravel() for part in parts])
        return np.array(parts)
    return np.empty(0, np.float32) if value is None else np.asarray(value)
