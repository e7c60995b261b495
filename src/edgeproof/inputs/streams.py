"""Streams: which outputs go back into which inputs, and which samples are the steps of one recording."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Literal

import numpy as np

from edgeproof.errors import Refusal, listing, suggest
from edgeproof.formats.description import Model, Tensor
from edgeproof.inputs.slots import Array, Audible, Column, Port, Slot, find_slot, matches, plain_name
from edgeproof.notes import Note

# Pairing outputs with inputs.

VARIABLES, NONE = "variables", "none"
NAMED_AS_STATE = re.compile(r"state|cache|hidden|cell|memory|(^|[^a-z])([hc]|r\d)[inotx\d]?($|[^a-z])", re.I)
# An output's length or mask is named after the input's, and is no state.
BESIDE_THE_DATA = re.compile(r"mask|len|size", re.I)
# What exporters add to a state's name on the way in, and on the way out.
SIDE_WORDS = {"in", "input", "inputs", "old", "prev", "previous", "init", "initial", "cached"}
SIDE_WORDS |= {"out", "output", "outputs", "new", "next", "final", "updated"}


def _stem(name: str) -> tuple[str, ...]:
    """Return a name's words without the side that it is on, so that h0, hn, h_in and new_h are all the same."""
    name = re.sub(r"^([hc])[0nt]$|^(r\d)[io]$", lambda found: found[1] or found[2], plain_name(name))
    words = (word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", name))
    found = [word for word in words if word not in SIDE_WORDS]
    return tuple(found[:-1] if found[-1:] in (["n"], ["t"]) or found in (["h", "0"], ["c", "0"]) else found)


def _fits(output: Tensor, port: Port) -> bool:
    return output.shape is None or matches(output.shape, port.tensor.shape)


def _plain_output(port: Port, taken: Sequence[Tensor]) -> Tensor | None:
    """Return the output that plainly continues this input: by its name, or as the only state of that shape."""
    name = port.tensor.name
    if BESIDE_THE_DATA.search(name) and not NAMED_AS_STATE.search(name):
        return None
    fitting = [output for output in port.model.outputs if output not in taken and _fits(output, port)]
    named = [output for output in fitting if _stem(name) and _stem(output.name) == _stem(name)]
    if not named and NAMED_AS_STATE.search(name):
        rivals = [t for t in port.model.inputs if NAMED_AS_STATE.search(t.name) and t.shape == port.tensor.shape]
        sized = [output for output in fitting if output.shape and any(output.shape)]
        stateful = [output for output in fitting if NAMED_AS_STATE.search(output.name)]
        named = (stateful or (sized if len(port.model.outputs) > 1 else [])) if len(rivals) == 1 else []
    return named[0] if len(named) == 1 else None


def _named_output(model: Model, name: str) -> Tensor | None:
    exact = [output for output in model.outputs if name in (output.name, output.tensor)]
    alike = [output for output in model.outputs if plain_name(name) in map(plain_name, (output.name, output.tensor))]
    return next(iter(exact or alike), None)


@dataclass(frozen=True)
class Carried:
    """An input that takes state, and in each variant the output that gives it."""

    slot: Slot
    outputs: list[Tensor]

    def __str__(self) -> str:
        return f"{self.outputs[0].name} into {self.slot.name}"


def _is_numbered(pair: Carried) -> bool:
    """Return whether the input is named as state, and the output has only a name that a converter made up."""
    made_up = re.fullmatch(r"(Identity|\w*PartitionedCall|output)?[_:]?\d+", pair.outputs[0].name)
    return bool(made_up and NAMED_AS_STATE.search(pair.slot.name))


def _in_every_variant(slot: Slot, output: Tensor, earlier: Sequence[Carried], given: Sequence[str]) -> Carried:
    """Find the baseline's output in each variant. A pair in `given` may name a variant's own output for the slot."""
    outputs = [output]
    for variant, port in enumerate(slot.ports[1:], 1):
        taken = [each.outputs[variant] for each in earlier]
        sized = [each for each in port.model.outputs if each not in taken and each.shape and _fits(each, port)]
        named = (_named_output(port.model, name) for name in (*given, output.name))
        found = next((each for each in named if each and _fits(each, port)), None) or _plain_output(port, taken)
        if found is None and len(sized) != 1:
            raise Refusal(
                f"Cannot tell which output of {port.model.path} goes back into its input {port.tensor.name}.",
                f"Add --state OUTPUT={port.tensor.name} with one of: {listing(t.name for t in port.model.outputs)}.",
            )
        outputs.append(found or sized[0])
    return Carried(slot, outputs)


def _given_pairs(slots: Sequence[Slot], pairs: Sequence[str]) -> list[Carried]:
    names: dict[str, list[str]] = {}
    for output, _, name in (pair.partition("=") for pair in pairs):
        slot = find_slot(slots, name)
        if slot is None:
            turned = f"The output comes first: --state {name}={output}." if find_slot(slots, output) else None
            problem = f"--state names {name!r}, which is no input of the model."
            raise Refusal(problem, turned or suggest(name, (each.name for each in slots)))
        if not any(_named_output(port.model, output) for port in slot.ports):
            outputs = (tensor.name for tensor in slot.baseline.model.outputs)
            raise Refusal(f"--state names {output!r}, which is no output of the model.", suggest(output, outputs))
        names.setdefault(slot.name, []).append(output)
    found: list[Carried] = []
    for slot in (slot for slot in slots if slot.name in names):
        port = slot.baseline
        own = next(filter(None, (_named_output(port.model, name) for name in names[slot.name])), None)
        if (own := own or _plain_output(port, [])) is None or not _fits(own, port):
            gives = f"{own.name} {own.shape_text}" if own else "no output of that name"
            raise Refusal(
                f"{Path(port.model.path).name} gives {gives}, and its input {slot.name} is {port.tensor.shape_text}.",
                "Give --state an output and an input of the same shape.",
            )
        found.append(_in_every_variant(slot, own, found, names[slot.name]))
    return found


def carried_states(slots: Sequence[Slot], state: Sequence[str], fed: Sequence[Slot]) -> list[Carried]:
    """Return the pairs of --state, and the plain ones among the inputs that are not `fed` with data."""
    if NONE in state:
        return []
    found = _given_pairs(slots, [each for each in state if each != VARIABLES])
    for slot in slots:
        # A language model's cache belongs to its prompt, and not to a recording.
        if "past" in slot.name or any(slot is each for each in (*fed, *(pair.slot for pair in found))):
            continue
        if output := _plain_output(slot.baseline, [pair.outputs[0] for pair in found]):
            found.append(_in_every_variant(slot, output, found, ()))
    return found


@dataclass(frozen=True)
class ZeroState:
    """The state with which a recording starts."""

    shape: tuple[int, ...]
    count = 1
    kind = "state"

    def name(self, index: int) -> str:
        return "the first state"

    def read(self, index: int) -> Array:
        return np.zeros(self.shape, np.float32)


def start_from_zeros(slot: Slot) -> None:
    if not slot.column.count:
        slot.settle(1)
        slot.column.add(ZeroState(slot.baseline.sizes))


# The steps of the recordings.

# Of more steps, all are run and this many are compared, so that the record and the memory do not grow with the length.
MOST_COMPARED = 2000


class Stream:
    """The samples as steps of recordings. Steps are counted as all samples are, whether they are in use or not."""

    def __init__(self, column: Column, carried: list[Carried], variables: bool) -> None:
        self.column, self.carried, self.variables = column, carried, variables
        counts = [source.count for source in column.sources]
        # Files with one step each, such as the frames in a folder, make up one recording.
        single = max(counts) == 1 and not isinstance(column.sources[0], Audible)
        self._starts = [0] if single else [0, *accumulate(counts[:-1])]

    def start_of(self, step: int) -> int:
        """Return the first step of the same recording."""
        return self._starts[bisect_right(self._starts, step) - 1]

    @property
    def unit(self) -> Literal["seconds", "steps"]:
        return "seconds" if isinstance(self.column.sources[0], Audible) else "steps"

    def place(self, step: int) -> float:
        """Return how far into its recording a step begins, in `unit`."""
        source, index = self.column.locate(step)
        return index * source.seconds(0) if isinstance(source, Audible) else step - self.start_of(step)

    def state_outputs(self, variant: int) -> set[str]:
        """Return the outputs that only carry state. One that is fed back may also be the answer, as a frame is."""
        names = {
            each.outputs[variant].name
            for each in self.carried
            if NAMED_AS_STATE.search(each.outputs[0].name) or _is_numbered(each)
        }
        model = self.carried[0].slot.ports[variant].model if self.carried else None
        return names if model and len(names) < len(model.outputs) else set()

    def note(self) -> Note:
        what = [*map(str, self.carried), *(["the variables inside the model"] if self.variables else [])]
        recordings = f"each of the {len(self._starts):,} recordings" if len(self._starts) > 1 else "the recording"
        message = (
            f"State is carried from each step to the next ({listing(what)}), and reset at the start of {recordings}. "
            "Times are for one step. --state none turns that off."
        )
        return Note("streamed", message)


def compared_steps(steps: Sequence[int]) -> Sequence[int]:
    """Return the steps to compare: all, or one from each of many equal stretches, at no fixed period."""
    if len(steps) <= MOST_COMPARED:
        return steps
    edges = np.linspace(0, len(steps), MOST_COMPARED + 1).astype(int)
    return [steps[k] for k in np.random.default_rng(0).integers(edges[:-1], edges[1:]).tolist()]


def unpaired_note(slots: Sequence[Slot]) -> list[Note]:
    """Return a note on the inputs that look like state, and got none."""
    names = [slot.name for slot in slots if not slot.column.count and NAMED_AS_STATE.search(slot.name)]
    if not names or any("past" in name for name in names):
        return []
    message = (
        f"Nothing is carried into {listing(names)}, so the model never remembers an earlier step. If it should, name "
        f"each output that goes back in: --state OUTPUT={names[0]}."
    )
    return [Note("state-not-carried", message)]
