"""Finds the files given with --inputs, and assigns each to the model input that it is for."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from edgeproof.errors import Refusal, listing, suggest
from edgeproof.inputs import arrays, audio, images, text, video
from edgeproof.inputs.arrays import ArraySource, Division, Expected, StoredArray, divide, list_arrays
from edgeproof.inputs.files import files_in
from edgeproof.inputs.generated import STATE
from edgeproof.inputs.preprocessed import AnyFile, Preprocessor
from edgeproof.inputs.slots import Column, Slot, find_slot, shape_text
from edgeproof.inputs.streams import NONE, VARIABLES, Carried, Stream, carried_states, start_from_zeros, unpaired_note
from edgeproof.notes import Note
from edgeproof.plugins import UserFunction
from edgeproof.schema.plan import Inputs

SUFFIXES = {
    **dict.fromkeys(images.SUFFIXES | video.SUFFIXES, "image"),
    **dict.fromkeys([".npy", ".npz", ".pb"], "array"),
    **dict.fromkeys(arrays.RAW_SUFFIXES, "raw"),
    **dict.fromkeys(audio.SUFFIXES, "sound"),
    **dict.fromkeys(text.SUFFIXES, "text"),
}
READABLE = (
    "Inputs can be images, videos, audio, text (.txt, .csv, .jsonl), arrays (.npy, .npz, .pb, .bin, .f32), or folders "
    "of them."
)


class Gatherer:
    """Fills the slots' columns, and fixes the dynamic dimensions that the data decides."""

    def __init__(self, slots: list[Slot], inputs: Inputs, expected: Expected) -> None:
        self.slots, self.inputs, self.expected = slots, inputs, expected
        self.stream: Stream | None = None
        self.notes: dict[str, Note] = {}
        self.kinds: set[str] = set()
        self._skipped: list[str] = []
        self._texts: list[str] = []
        self._audio: dict[str, list[str]] = defaultdict(list)

    def gather(self, preprocess: UserFunction | None) -> list[Note]:
        if self.inputs.paths and not self.slots:
            raise Refusal("The model has no inputs.", "Leave out --inputs.")
        if preprocess and not self.inputs.paths:
            raise Refusal("--preprocess has nothing to work on.", "Give --inputs too.")
        raw = Column()
        adders = {
            "image": self._add_image,
            "array": self._add_array,
            "raw": self._add_raw,
            "sound": self._add_audio,
            "text": self._add_text,
        }
        found = [
            (named, file, kind)
            for named, place in map(self._target, self.inputs.paths)
            for file, kind in self._files(place, anything=preprocess is not None)
        ]
        for named, file, kind in found:
            if preprocess is None and self._is_soundtrack(file, [named] if named else self.slots):
                self._add_audio(file, [named] if named else self.slots)
            elif preprocess is None:
                adders[kind](file, [named] if named else self.slots)
            else:
                raw.add(self._image(file) if kind == "image" else AnyFile(file))
        if preprocess:
            self._note(*Preprocessor(preprocess, raw, self.slots).attach())
        if self._texts:
            self._note(*text.add_sentences(self._texts, self.slots, self.inputs))
        fed = [slot for slot in self.slots if slot.column.count or slot.name in self._audio]
        carried, variables = self._state(fed)
        for slot in self.slots:
            if slot.name in self._audio:
                streamed = bool(carried or variables)
                self._note(*audio.add_recordings(self._audio[slot.name], slot, self.slots, self.inputs, streamed))
        if carried or variables:
            self._start_stream(carried, variables)
        elif self._audio and NONE not in self.inputs.state:
            self._note(*unpaired_note(self.slots))
        sized = bool(self.inputs.paths) or audio.size_for_known_model(self.slots)
        for slot in self.slots if sized else ():
            # Once the data has a size, a state input's only dynamic dimension must be the batch.
            if STATE.search(slot.name) and "past" not in slot.name and (slot.baseline.shape or ()).count(None) == 1:
                slot.settle(1)
        if self._skipped:
            self._note(Note("files-skipped", f"Left out, as they are not inputs: {listing(self._skipped)}."))
        return list(self.notes.values())

    def _state(self, fed: list[Slot]) -> tuple[list[Carried], bool]:
        """Return the state to carry, and whether the model's own variables are kept between steps too."""
        asked = [each for each in self.inputs.state if each != NONE]
        if asked and not fed:
            raise Refusal("--state carries state along a recording, and none was given.", "Give one with --inputs.")
        has_variables = any(port.model.stateful for slot in self.slots for port in slot.ports)
        if VARIABLES in asked and not has_variables:
            raise Refusal("The model has no variables inside it.", "Name an output and an input: --state OUTPUT=INPUT.")
        # Images and sentences are unrelated to each other, unless the user says otherwise.
        steps = (source.count > 1 and source.kind == "array" for slot in fed for source in slot.column.sources)
        if NONE in self.inputs.state or not (asked or self._audio or "video" in self.kinds or any(steps)):
            return [], False
        return carried_states(self.slots, asked, fed), has_variables and bool(asked or self._audio)

    def _start_stream(self, carried: list[Carried], variables: bool) -> None:
        others = [slot.column for slot in self.slots if all(slot is not each.slot for each in carried)]
        if not any(column.count for column in others):
            raise Refusal("--state leaves no input for the recording.", "Give the data of another input with --inputs.")
        for each in carried:
            start_from_zeros(each.slot)
        self.stream = Stream(max(others, key=lambda column: column.count), carried, variables)
        self._note(self.stream.note(), *unpaired_note(self.slots))

    def _note(self, *notes: Note) -> None:
        self.notes |= {note.code: note for note in notes}

    def _target(self, path: str) -> tuple[Slot | None, Path]:
        """Split NAME=PATH into a slot and a path, unless a file really has that name."""
        name, equals, rest = path.partition("=")
        if equals and not os.path.exists(path) and os.path.exists(os.path.expanduser(rest)):
            slot = find_slot(self.slots, name)
            if slot is None:
                raise Refusal(f"The model has no input {name!r}.", suggest(name, (slot.name for slot in self.slots)))
            return slot, Path(rest).expanduser()
        if not os.path.exists(path):
            raise Refusal(f"The input {path} does not exist.", "Check the path.")
        return None, Path(path)

    def _files(self, place: Path, anything: bool) -> list[tuple[str, str]]:
        """Return the input files at `place`, each with its kind.

        A folder counts as holding one kind of input, so label files and the like beside images are skipped.
        """
        kinds = {file: SUFFIXES.get(os.path.splitext(file)[1].lower(), "other") for file in files_in(place)}
        first = ["image"] if anything or self._image_slots(self.slots) else []
        texts = ["text"] if text.takes_text(self.slots) else []
        # Beside other inputs, a table holds their labels, and a JSON file describes them.
        has_lines = any(file.lower().endswith(".txt") for file in kinds)
        likeliest = [*first, "array", *(texts if has_lines else []), "sound", "raw", *texts, "image"]
        present = set(kinds.values())
        if anything and "image" not in present:
            wanted = present
        elif place.is_dir():
            wanted = {next((kind for kind in likeliest if kind in present), "")}
        else:
            wanted = present - {"other"}
        chosen = [(file, kind) for file, kind in kinds.items() if kind in wanted and not self._is_stray(file, place)]
        if not chosen:
            problem = "holds no inputs" if place.is_dir() else "is not a kind of input that edgeproof reads"
            raise Refusal(f"{place} {problem}.", READABLE)
        self._skipped += map(os.path.basename, sorted(kinds.keys() - dict(chosen).keys()))
        return chosen

    def _is_stray(self, file: str, place: Path) -> bool:
        """Return whether a file in a folder has an image's extension but is no image, such as a failed download."""
        try:
            if os.path.splitext(file)[1].lower() in images.SUFFIXES:
                images.read_header(file)
        except images.NotAnImage:
            if not place.is_dir():
                raise
            return True
        return False

    def _image(self, file: str) -> images.ImageFile | video.VideoFile:
        is_video = os.path.splitext(file)[1].lower() in video.SUFFIXES
        self.kinds.add("video" if is_video else "image")
        return video.VideoFile(file, self.inputs.frames) if is_video else images.ImageFile(file)

    def _is_soundtrack(self, file: str, choices: list[Slot]) -> bool:
        """Return whether a file is a video, given to a model that takes audio and no images."""
        if os.path.splitext(file)[1].lower() not in video.SUFFIXES:
            return False
        # A spectrogram has the shape of a gray image.
        return audio.takes_audio(choices) and all(
            audio.takes_audio([slot]) for slot in self._image_slots(choices) if not STATE.search(slot.name)
        )

    def _image_slots(self, slots: Sequence[Slot]) -> list[Slot]:
        return [s for s in slots if all(p.layout and p.tensor.dtype not in ("bool", "string") for p in s.ports)]

    def _takes_none(self, file: str, what: str, slots: Sequence[Slot]) -> Refusal:
        return Refusal(
            f"{file} is {what}, and the model takes none: {_described(slots)}.",
            "Give .npy or .npz data, or a function of your own with --preprocess, or no --inputs for generated data.",
        )

    def _add_image(self, file: str, choices: list[Slot]) -> None:
        takers = self._image_slots(choices)
        if not takers:
            raise self._takes_none(file, "an image", choices)
        slot, source = max(takers, key=lambda slot: len(slot.baseline.shape or ())), self._image(file)
        slot.column.add(source)

    def _add_audio(self, file: str, choices: list[Slot]) -> None:
        slot = audio.taker(file, choices)
        if slot is None:
            raise self._takes_none(file, "a waveform", choices)
        self._audio[slot.name].append(file)
        self.kinds.add("sound")

    def _add_text(self, file: str, choices: list[Slot]) -> None:
        if not text.takes_text(self.slots):
            raise self._takes_none(file, "text", self.slots)
        self._texts.append(file)
        self.kinds.add("text")

    def _add_raw(self, file: str, choices: list[Slot]) -> None:
        stem = Path(file).stem
        named = find_slot(choices, stem) or find_slot(choices, re.sub(r"^\d+[_-]", "", stem))
        if named is None and len(choices) > 1:
            raise self._unnamed(file)
        array = arrays.raw_array(file, named or choices[0])
        self._add_to(named or choices[0], array)
        self._note(Note("raw-data", f"Raw files were read as little-endian {array.dtype}."))

    def _add_array(self, file: str, choices: list[Slot]) -> None:
        path = Path(file)
        every: Sequence[StoredArray] = [arrays.proto_array(file)] if path.suffix.lower() == ".pb" else list_arrays(file)
        numbered = re.fullmatch(r"input_(\d+)\.pb", path.name, re.I)
        given: dict[str, tuple[Slot, StoredArray]] = {}
        unused, shapes = [], {array.key: array for array in every if (array.key or "").endswith(arrays.OWN_SHAPES)}
        for array in (array for array in every if array.key not in shapes):
            slot = find_slot(choices, array.key or path.stem)
            slot = slot or (choices[int(numbered[1])] if numbered and int(numbered[1]) < len(choices) else None)
            if slot is not None and not path.name.lower().startswith("output_"):
                given[slot.name] = slot, array
            elif not self.expected.take(array):
                unused.append(array)
        if not given and len(choices) == 1:
            fitting = unused if len(unused) == 1 else [array for array in unused if _division(array, choices[0])]
            if len(fitting) == 1:
                given[choices[0].name] = choices[0], unused.pop(unused.index(fitting[0]))
        if unused and unused[0].key is None:
            raise self._unnamed(file)
        keys = [array.key or "" for array in unused]
        if not every or (unused and len(given) < len(choices)):
            raise Refusal(
                f"{file} has the keys {listing(keys) or '(none)'}, which name no input of the model.",
                suggest(keys[0] if keys else "", (slot.name for slot in choices)),
            )
        for slot, array in given.values():
            self._add_to(slot, array, shapes.get(f"{array.key}{arrays.OWN_SHAPES}"))
        if keys:
            self._note(Note("keys-skipped", f"Keys that name no input were left out: {listing(keys)}."))

    def _unnamed(self, file: str) -> Refusal:
        return Refusal(
            f"The model has several inputs, and {file} does not say which it is for: {_described(self.slots)}.",
            f"Write --inputs {self.slots[0].name}={file}, or save one .npz file whose keys name the inputs.",
        )

    def _add_to(self, slot: Slot, array: StoredArray, shapes: StoredArray | None = None) -> None:
        port = slot.baseline
        if 0 in array.shape:
            raise Refusal(f"{array} is empty: its shape is {shape_text(array.shape)}.", "Save at least one sample.")
        division = _division(array, slot)
        if division is None:
            wanted = shape_text(slot.wanted or ())
            raise Refusal(
                f"{array} is {shape_text(array.shape)}, which does not fit the input {slot.name} of {port.model.path}.",
                f"Save it as {wanted}, or as Nx{wanted} for N samples.",
            )
        slot.take_shape(division.shape, str(array))
        own = arrays.own_shapes(shapes, division) if shapes else []
        for shape in set(own):
            slot.vary(shape, str(array))
        slot.column.add(ArraySource(array, division, own))


def _described(slots: Sequence[Slot]) -> str:
    return listing(f"{slot.name} {slot.baseline.tensor.shape_text}" for slot in slots)


def _division(array: StoredArray, slot: Slot) -> Division | None:
    # An input whose only axis is dynamic is a sequence, not a batch of scalars.
    tensor = slot.baseline.tensor
    lone_axis = tensor.shape == (None,) and slot.wanted == (1,) and "batch" not in str(tensor.axis_names)
    return divide(array.shape, (None,) if lone_axis else slot.wanted)
