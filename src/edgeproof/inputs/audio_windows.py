"""How a recording is cut into samples: the window, the hop and the context, from the flags and from the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from edgeproof.errors import Refusal, listing
from edgeproof.inputs.slots import MAX_ELEMENTS, Slot, find_slot
from edgeproof.schema.plan import Inputs

SPEECH_RATE, PHONE_RATE = 16000, 8000
# Attention needs memory by the square of the length, and speech models are trained on clips up to about this long.
LONGEST_SECONDS = 30


@dataclass(frozen=True)
class Windows:
    """Window k is the audio from k * hop - context to k * hop + window, in samples."""

    window: int
    hop: int
    context: int
    # Whether a window that the recording does not fill is shorter, instead of being padded with zeros.
    own_length: bool
    keeps_tail: bool
    # Where the lengths came from, for the note.
    reason: str

    def count(self, length: int) -> int:
        beyond_first = max(0, length - self.window)
        if not self.keeps_tail:
            return 1 + beyond_first // self.hop
        return min(1 + -(-beyond_first // self.hop), -(-length // self.hop))

    def end(self, index: int, length: int) -> int:
        """Return where a window's audio ends in a recording of this length."""
        return min(length, index * self.hop + self.window)

    def new_samples(self, index: int, length: int) -> int:
        before = self.end(index - 1, length) if index else 0
        return self.end(index, length) - max(before, index * self.hop)

    def describe(self, rate: int) -> str:
        def length(samples: int) -> str:
            time = f"{samples / rate:.4g} s" if samples >= rate else f"{1000 * samples / rate:.4g} ms"
            return f"{samples:,} samples ({time})"

        words = f"windows of {'at most ' if self.own_length else ''}{length(self.window)}"
        if self.hop != self.window:
            words += f", one every {length(self.hop)}"
        if self.context:
            words += f", each after {self.context:,} samples of context"
        return f"{words}, {self.reason}"


@dataclass(frozen=True)
class Silero:
    """Silero VAD, which states neither its window nor its context, and hears nothing without the right ones."""

    has_context: bool
    rates: tuple[int, ...]

    def window(self, rate: int) -> int:
        return 512 * rate // SPEECH_RATE

    def context(self, rate: int) -> int:
        return self.window(rate) // 8 if self.has_context else 0

    def length(self, rate: int) -> int:
        return self.context(rate) + self.window(rate)

    def rate(self, stated: int | None, length: int | None) -> int:
        if stated and stated not in self.rates:
            raise Refusal(
                f"This export of Silero VAD takes audio at {' or '.join(map(str, self.rates))} Hz, not at {stated} Hz.",
                "Leave out --sample-rate: the files are resampled.",
            )
        fitting = (rate for rate in self.rates if self.length(rate) == length)
        return stated or next(fitting, self.rates[0])


def silero(slot: Slot, slots: Sequence[Slot]) -> Silero | None:
    """Recognize Silero VAD by its inputs and outputs."""

    def ends(name: str) -> tuple[int | None, ...]:
        found = find_slot(slots, name)
        shape = found.baseline.tensor.shape if found else None
        return (shape[0], shape[-1]) if shape and len(shape) == 3 else ()

    outputs, length = slot.baseline.model.outputs, (slot.baseline.tensor.shape or (None,))[-1]
    rate_input = find_slot(slots, "sr")
    states = len(slots) - 1 - bool(rate_input)
    if len(outputs) != 1 + states or not (slot.answers_to("input") or slot.answers_to("x")):
        return None
    version_4 = states == 2 and ends("h") == ends("c") == (2, 64)
    version_5 = states == 1 and ends("state") == (2, 128)
    split_state = states == 2 and ends("h") == ends("c") == (1, 128) and length == 576
    if not (version_4 or version_5 or split_state):
        return None
    # Some exports keep the input `sr` and ignore it. Those that have both networks compare it with a rate.
    if rate_input and any(port.tensor.valid_range for port in rate_input.ports):
        return Silero(not version_4, (SPEECH_RATE, PHONE_RATE))
    return Silero(not version_4, (PHONE_RATE if length == 288 else SPEECH_RATE,))


def in_samples(flag: str, length: str | None, rate: int) -> int | None:
    """Convert the value of a flag, such as 512 or 32ms."""
    if length is None:
        return None
    unit = Fraction(rate, 1000) if length.endswith("ms") else rate if length.endswith("s") else 1
    samples, least = round(Fraction(length.rstrip("ms")) * unit), 0 if flag == "--context" else 1
    if not least <= samples <= MAX_ELEMENTS:
        raise Refusal(
            f"{flag} {length} is {samples:,} samples at {rate} Hz.", f"Give from {least} to {MAX_ELEMENTS:,} samples."
        )
    return samples


def choose_windows(
    slot: Slot, length: int | None, rate: int, inputs: Inputs, streamed: bool, known: Silero | None, padded: bool
) -> Windows:
    """Settle the windows. `length` is how many samples the input holds, or None if that is dynamic.

    A `padded` model is used to audio that does not fill its input.
    """
    window = in_samples("--window", inputs.window, rate)
    hop = in_samples("--hop", inputs.hop, rate)
    context = in_samples("--context", inputs.context, rate)
    by_shape = any(slot.answers_to(name) or not name for name in inputs.shapes)
    reason = "as --window says" if window else "as --shape says" if by_shape else "to fill the input"
    if known and window is None and context is None and length in (None, known.length(rate)):
        window, context, reason = known.window(rate), known.context(rate), "as Silero VAD expects"
    elif known and known.has_context and context is None:
        if length and window is None and all(None in (port.tensor.shape or (None,))[-1:] for port in slot.ports):
            raise Refusal(
                f"At {rate} Hz, Silero VAD takes {known.length(rate)} samples, not {length}: a window of "
                f"{known.window(rate)}, after {known.context(rate)} of the audio before it.",
                f"Leave out --shape, or give --shape {slot.name}=1x{known.length(rate)}. "
                f"For {length} samples all the same, add --context 0.",
            )
        context = None if length else known.context(rate)
    elif known and window is None and length is None:
        window, reason = known.window(rate), "as Silero VAD expects"

    own_length = length is None and not streamed and not known
    if length is not None:
        if padded and window and window + (context or 0) <= length:
            length = window + (context or 0)
        window, context = _fitted(slot, length, window, context, inputs)
    elif window is None and streamed:
        raise Refusal(
            f"The model carries state from window to window, and its input {slot.name} does not say how long one is.",
            "Give the length that your program feeds it, such as --window 512 or --window 32ms.",
        )
    elif window is None:
        window, reason = LONGEST_SECONDS * rate, "which --window changes"
    return Windows(window, hop or window, context or 0, own_length, streamed or own_length, reason)


def _fitted(slot: Slot, length: int, window: int | None, context: int | None, inputs: Inputs) -> tuple[int, int]:
    """Return a window and a context that together fill an input of this length."""
    window = window or length - (context or 0)
    context = length - window if context is None else context
    if window < 1 or context < 0 or window + context != length:
        flags = (("--window", inputs.window), ("--context", inputs.context))
        given = [f"{flag} {value}" for flag, value in flags if value is not None]
        raise Refusal(
            f"The input {slot.name} holds {length:,} samples, which does not fit {listing(given)}.",
            f"The window and the context must add up to {length:,}. Give one of them, and the other follows.",
        )
    return window, context
