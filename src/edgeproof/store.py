"""A run's folder: written as results come, never over an earlier run, and readable after a crash."""

import itertools
import os
import re
import shutil
import sys
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from edgeproof.errors import Refusal
from edgeproof.record import RECORD_SCHEMA, Event, Header, Loaded, Record
from edgeproof.result.run import Result

HEADER = "record.json"
EVENTS = "events.jsonl"
RESULT = "result.json"
TRACE = "profile.trace.json"
REPORT = "report.html"
OUTPUTS, PICTURES = "outputs", "pictures"
RUNS = "edgeproof-runs"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Refusal(
            f"Cannot write to {path}: {error.strerror}.", "Free some space, or choose another place with --out."
        ) from None


def to_json(value: object) -> bytes:
    if isinstance(value, Result) and value.anonymous:
        value = msgspec.structs.replace(value, folder=shown_folder(value))
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


def require_unused(folder: Path) -> None:
    with writing(folder):
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise _taken(folder)


def _taken(folder: Path) -> Refusal:
    return Refusal(
        f"{folder} already holds something, and a run never overwrites.",
        "Give --out a new or empty folder, or leave it out.",
    )


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    """Keeps --resume from a run that still goes on. The lock dies with its holder; some disks have none."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            try:
                descriptor = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Refusal(f"The run in {folder} still goes on.", "Wait for it, or end it with Ctrl-C.") from None
            except OSError:
                pass
        yield


def new_folder(home: Path, name: str) -> Path:
    stem = f"{datetime.now():%Y%m%d-%H%M%S}-{re.sub(r'[^-.0-9A-Za-z]+', '_', name)[:40]}"
    for attempt in itertools.count(1):
        folder = Path(home, stem if attempt == 1 else f"{stem}-{attempt}")
        home.mkdir(parents=True, exist_ok=True)
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        break
    return folder


def write_folder(folder: Path | None, name: str, files: Mapping[str, bytes]) -> Path:
    """For a command that measures nothing, and so has no record."""
    if folder:
        require_unused(folder)
    with writing(folder or Path(RUNS)):
        folder = folder or new_folder(Path(RUNS), name)
        folder.mkdir(parents=True, exist_ok=True)
        for file, data in files.items():
            (folder / file).write_bytes(data)
    return folder.absolute()


class RunWriter:
    def __init__(self, header: Header, folder: Path | None) -> None:
        self._timed = False
        self._header = header
        self._taken = 0
        with writing(folder or Path(RUNS)):
            self.folder = (folder or new_folder(Path(RUNS), header.groups[0].name)).absolute()
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                with (self.folder / HEADER).open("xb") as file:
                    file.write(to_json(header))
            except FileExistsError:
                raise _taken(self.folder) from None

    def discard_unless_timed(self) -> None:
        """After a refusal, so that the mended command can use the same folder."""
        if not self._timed:
            for name in (OUTPUTS, PICTURES):
                shutil.rmtree(self.folder / name, ignore_errors=True)
            with suppress(OSError):
                for name in (EVENTS, HEADER):
                    (self.folder / name).unlink(missing_ok=True)
                self.folder.rmdir()

    def take_recent(self) -> Record:
        """What was added since the last call. It is read back, so that it takes no memory until then."""
        with writing(self.folder), (self.folder / EVENTS).open("rb") as file:
            file.seek(self._taken)
            recent: list[Event] = msgspec.json.Decoder(Event).decode_lines(file.read())
            self._taken = file.tell()
        return Record(str(self.folder), self._header, recent)

    def add(self, *events: Event) -> None:
        self._timed = self._timed or any(isinstance(event, Loaded) for event in events)
        with writing(self.folder), (self.folder / EVENTS).open("ab") as file:
            file.write(msgspec.json.Encoder().encode_lines(events))

    def add_picture(self, group: int, sample: int, picture: Image.Image) -> None:
        with writing(self.folder):
            (self.folder / PICTURES).mkdir(exist_ok=True)
            picture.info.clear()
            picture.save(picture_file(self.folder, group, sample), quality=80)

    def add_outputs(self, row: int, samples: Sequence[Mapping[str, NDArray[Any]]]) -> str:
        """Store each output with the sample as a new first axis, and give the file's place in the folder."""
        place = f"{OUTPUTS}/{row}.npz"
        with writing(self.folder):
            (self.folder / place).parent.mkdir(exist_ok=True)
            write_arrays(self.folder / place, dict(stack_samples(samples)))
        return place


def picture_file(folder: Path, group: int, sample: int) -> Path:
    return folder / PICTURES / f"{group}-{sample}.jpg"


def replace_with_anonymous(record: Record) -> None:
    shutil.rmtree(Path(record.folder, PICTURES), ignore_errors=True)
    rewrite(record)


def rewrite(record: Record) -> None:
    folder = Path(record.folder)
    with writing(folder):
        for name, data in (
            (EVENTS, msgspec.json.Encoder().encode_lines(record.events)),
            (HEADER, to_json(record.header)),
        ):
            (folder / f".{name}").write_bytes(data)
            (folder / f".{name}").replace(folder / name)


def shown_folder(result: Result) -> str:
    """Relative to the working folder where it lies inside that. Elsewhere, an anonymous result has only its name."""
    folder, here = Path(result.folder), Path.cwd()
    return (
        str(folder.relative_to(here))
        if folder.is_relative_to(here)
        else folder.name
        if result.anonymous
        else str(folder)
    )


def stack_samples(samples: Sequence[Mapping[str, NDArray[Any]]]) -> Iterator[tuple[str, NDArray[Any]]]:
    for name in samples[0]:
        values = [s[name].astype(str) if s[name].dtype == object else s[name] for s in samples]
        if len({value.shape for value in values}) == 1:
            yield name, np.stack(values)
        else:
            yield from ((f"{name}[{number}]", value) for number, value in enumerate(values))


def write_arrays(path: Path, arrays: Mapping[str, NDArray[Any]]) -> None:
    # Not np.savez, whose own argument names, such as "file", could be a tensor's name.
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, array in arrays.items():
            with archive.open(name + ".npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def write_result(result: Result, exports: Mapping[str, str]) -> None:
    """`exports` has further files' text, by their names."""
    with writing(Path(result.folder)):
        for name, text in exports.items():
            Path(result.folder, name).write_text(text, "utf-8")
        Path(result.folder, RESULT).write_bytes(to_json(result))


class _Versioned(msgspec.Struct):
    schema: str


def read_record(run: Path) -> Record:
    folder = run.parent if run.name in (HEADER, EVENTS, RESULT, REPORT) else run
    try:
        text = (folder / HEADER).read_bytes()
        lines = (folder / EVENTS).read_bytes().split(b"\n") if (folder / EVENTS).exists() else [b""]
    except OSError as error:
        inside = sorted(folder.glob(f"*/{HEADER}"))
        fix = f"The newest run in it is {inside[-1].parent}." if inside else "Give the folder that `run` printed."
        raise Refusal(f"{run} is not a run's folder ({HEADER}: {error.strerror}).", fix) from None
    try:
        schema = msgspec.json.decode(text, type=_Versioned).schema
        if schema != RECORD_SCHEMA:
            raise Refusal(f"{run} has the format {schema}, which this version cannot read.", "Upgrade edgeproof.")
        header = msgspec.json.decode(text, type=Header)
        decoder: msgspec.json.Decoder[Event] = msgspec.json.Decoder(Event)
        # What follows the last line break is a write that a crash cut short.
        events = [decoder.decode(line) for line in lines[:-1] if line.strip()]
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Refusal(f"The record in {run} is damaged: {error}.", "Restore it, or run again.") from None
    return Record(str(folder.absolute()), header, events)
