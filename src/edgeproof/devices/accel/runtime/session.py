"""A model in LiteRT's interpreter with our delegate, and single layers on a back end."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import io
import os
import re
from dataclasses import replace
from typing import Any, Callable

import numpy as np

from ....worker.messages import Counters, Kernel, Spec
from ....worker.runtimes.base import Array, Fields, Unavailable, kernel
from ....worker.runtimes.litert import interpreter
from . import DEVICES, binding, counters
from .binding import KINDS, WEIGHTED, Input, Layer, addresses_of, from_c, input_at, to_c, view
from .options import ENGINES, options_of

RESTS = {"reference": "reference", "builtin": "builtin", "xnnpack": "cpu"}
OBSERVER = "edgeproof_observer_address"


def _address(watch: Callable[..., None]) -> tuple[Any, str]:
    """Wrap a function as a C observer. Return the observer, which must be kept alive, and its address as text."""
    observer = binding.Observer(watch)
    return observer, str(ctypes.cast(observer, ctypes.c_void_p).value)


class WithDelegate(interpreter.InterpreterSession):
    def __init__(self, spec: Spec, **more: str) -> None:
        self.more = more
        if spec["options"].get("check") == "1" and spec["checking"]:  # Never while it is timed.
            self.more["check"] = "note"
        self.unverified = spec["device"] == "exact" and spec["options"].get("verify") == "1"
        try:
            super().__init__({**spec, "kernels": RESTS[spec["options"].get("rest", "reference")]})
        except RuntimeError as error:
            # The reference kernels lack some custom operators, such as a detector's last.
            if "rest" in spec["options"] or self.unverified or "unresolved custom op" not in str(error):
                raise
        else:
            return
        super().__init__({**spec, "kernels": "builtin"})  # Outside the handler, so that the first delegate is freed.

    def new_delegate(self) -> tuple[Any, Fields]:
        library, options, device = binding.library(), options_of(self.spec), self.spec["device"]
        self.backend = options.get("backend", "")
        if DEVICES[device].exclusive:  # The earlier delegate must release the device first.
            self.delegates, self.interpreter = [], None
            gc.collect()
        try:
            delegate = interpreter.library()[0].load_delegate(library._name, {**options, **self.more})
        except ValueError as error:
            raise Unavailable(str(error).partition("\n")[2].strip()) from None
        made = library.ep_delegate_engine(delegate._get_native_delegate_pointer())
        backend = library.ep_engine_backend(made)
        name = (backend[0].name or b"custom").decode("utf-8", "replace") if backend else "exact"
        how = device if backend else library.ep_engine_kernels(made).decode()
        rest = self.spec["kernels"].replace("cpu", "XNNPACK")
        return delegate, {
            "device": name,
            "api": f"edgeproof's delegate ({how}), the rest on {rest} kernels",
            "software": bool(backend) and not backend[0].is_hardware,
            "simulated": DEVICES[device].simulated,
        }

    def explained(self, error: RuntimeError) -> RuntimeError:
        """Return the error with the delegate's own message, without the runtime's text about its node."""
        ours = re.match(r"edgeproof: (.*)\nNode number", str(error), re.S)
        return RuntimeError(ours[1]) if ours else error

    def _engine(self) -> int:
        return int(binding.library().ep_delegate_engine(self.delegates[0]._get_native_delegate_pointer()))

    def counted(self) -> Counters | None:
        return counters.take(self.backend, self._engine()) if self.spec["device"] in ENGINES else None

    def faults(self) -> dict[str, str]:
        found = binding.library().ep_engine_mismatch(self._engine()).decode("utf-8", "replace")
        alone = "`edgeproof accel dump` and `replay` try every layer on its own."
        return {"lockstep-mismatch": f"{found} {alone}"} if found else {}

    def verify(self, inputs: list[Array], outputs: list[Array]) -> None:
        """With verify=1, require that the first inference equals LiteRT's reference kernels bit for bit."""
        if self.unverified:
            self.unverified = False
            plain = interpreter.open_plain({**self.spec, "device": "reference", "kernels": "reference"})
            plain.submit(inputs)
            if not all(ours.tobytes() == theirs.tobytes() for ours, theirs in zip(outputs, plain.read())):
                raise RuntimeError("The delegate does not equal this version's reference kernels.")

    def placement(self, inputs: list[Array]) -> Fields:
        placement = super().placement(inputs)
        taken = [step["type"] for step in placement["steps"] if step["partition"] is not None]
        return dict(placement, kernels={"int8": sum(kind in WEIGHTED for kind in taken) or len(taken)})

    def layers(self, inputs: list[Array], numbers: list[int] | None, kinds: list[str]) -> Fields:
        """Run one inference. Return the wanted layers with their inputs and outputs, and each layer's kind.

        Without `numbers`, those of these `kinds` are wanted.
        """
        found: dict[int, Fields] = {}
        seen: dict[int, str] = {}

        def watch(c_layer: Any, sources: int, target: int, nanoseconds: int) -> None:
            number, kind = c_layer[0].number, KINDS[c_layer[0].kind]
            seen[number] = kind
            if number not in found and (kind in kinds if numbers is None else number in numbers):
                layer = from_c(c_layer[0])
                output = view(target, layer.filter.dtype, layer.output_shape).copy()
                found[number] = {"layer": vars(layer), "input": input_at(layer, sources), "output": output}

        observer, address = _address(watch)
        type(self)(self.spec, **{OBSERVER: address}).submit(inputs)
        del observer
        return {"layers": [found[number] for number in sorted(found)], "kinds": sorted(seen.items())}

    def profile(self, inputs: list[Array], calls: int) -> list[list[Kernel]]:
        """Profile the model, with the delegate's own times per layer in place of LiteRT's for whole partitions."""
        times: list[Kernel] = []

        def watch(c_layer: Any, source: int, target: int, nanoseconds: int) -> None:
            layer = c_layer[0]
            code = f"layer {layer.number}"
            if KINDS[layer.kind] in WEIGHTED:
                code += f", {layer.kernel_h}x{layer.kernel_w}, {layer.in_c} to {layer.out_c} channels"
            times.append(kernel(KINDS[layer.kind], code, True, nanoseconds / 1000, layer.op_index))

        self.observer, self.more[OBSERVER] = _address(watch)
        copy = self.copy(profiled=True)
        runs = interpreter.profile(copy, inputs, calls)
        sizes = [len(node.operators) for node in copy.plan if node.delegate == "edgeproof"]
        # A layer with an empty output does not run, and the times could not be told apart then.
        if copy.body_plans or len(times) != sum(sizes) * (calls + 1):
            return runs
        own = iter(times[sum(sizes) :])  # After the warm-up inference.
        merged = []
        for run in runs:
            left = iter(sizes)
            parts = [[next(own) for _ in range(next(left))] if each["on_device"] else [each] for each in run]
            merged.append([each for part in parts for each in part])
        return merged


class MainGraph(WithDelegate, interpreter.MainGraph):
    pass


class OtherSignature(WithDelegate, interpreter.OtherSignature):
    pass


# One layer on a back end, without a model.

MOST_PRINTED = 4000
OPT_IN = {"python": "Name it in the function's edgeproof_kinds.", "custom": "Name it in its `kinds`."}


def replay(spec: Spec, fields: Fields, value: Input, expected: Array) -> Fields:
    """Run one layer, and return its output with a hint at how it differs, or a failure's status and message.

    Either way the reply has what a Python back end printed.
    """
    expected, printed = np.ascontiguousarray(expected), io.StringIO()
    try:
        with contextlib.redirect_stdout(printed):
            reply = run(spec, fields, value, expected)
        addresses = expected.ctypes.data, reply["output"].ctypes.data
        reply["hint"] = binding.library().ep_difference_hint(to_c(Layer(**fields)), *addresses).decode()
    except RuntimeError as error:
        reply = {"status": "failed", "message": str(error)}
    return dict(reply, printed=printed.getvalue()[-MOST_PRINTED:])


def run(spec: Spec, fields: Fields, value: Input, expected: Array) -> Fields:
    """Run one layer, and return its output and cycles.

    As in the lockstep check, the output buffer starts out different from `expected` everywhere.
    """
    library, options = binding.library(), options_of(spec)
    layer = replace(Layer(**fields), rounding=options.get("rounding", "reference"))
    keys, values = ((ctypes.c_char_p * len(options))(*map(os.fsencode, texts)) for texts in (options, options.values()))
    error, c_layer = ctypes.create_string_buffer(binding.ERROR_SIZE), to_c(layer)
    engine = library.ep_engine_open(keys, values, len(options), error)
    if not engine:
        raise Unavailable(error.value.decode("utf-8", "replace"))
    given, output, prepared = addresses_of(layer, value), ~expected, None
    try:
        if not library.ep_engine_knows(engine, c_layer.kind):
            raise RuntimeError(
                f"The back end has not opted in to {layer.kind}. {OPT_IN.get(spec['device'], '')}".strip()
            )
        if library.ep_engine_declines(engine, c_layer):
            declined = counters.take(options["backend"], engine)["declined"] if spec["device"] in ENGINES else []
            raise RuntimeError("The back end declines this layer" + "".join(f": {why}" for *_, why in declined) + ".")
        prepared = library.ep_engine_prepare(engine, c_layer, 1, error)
        if not prepared or library.ep_engine_run(engine, prepared, given, output.ctypes.data, error):
            raise RuntimeError(error.value.decode("utf-8", "replace"))
        counted = counters.take(options["backend"], engine)["layers"] if spec["device"] in ENGINES else []
    finally:
        library.ep_engine_release(engine, prepared)
        library.ep_engine_close(engine)
    return {"output": output, "cycles": counted[0]["cycles"] if counted else None}
