"""A table of times that were measured elsewhere, as samples for a fit."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path

from edgeproof.errors import Refusal, suggest
from edgeproof.inputs.label_files import Line, read_table
from edgeproof.result.device_profile import DeviceProfile
from edgeproof.roofline.fit import Survey, fit
from edgeproof.roofline.networks import NETWORKS
from edgeproof.roofline.surveys import sample_of

SUFFIX = "_median_ms"
NAMES = ("net", "network")
MOST_DEVICES = 32
MISSING = ("", "-", "na", "n/a", "#n/a", "nan", "null", "none")
YES, NO = ("1", "1.0", "1.00", "1,0", "1,00", "true", "yes"), ("0", "0.0", "0.00", "0,0", "0,00", "false", "no")
PRECISIONS = ("fp32", "fp16", "int8")
GROUPED = r"[1-9][0-9]{0,2}([,.][0-9]{3})+"


@dataclass(frozen=True)
class _Entry:
    """One network's line."""

    place: str
    cells: Mapping[str, str]
    # Whether some time in the table can only be read with its comma as the decimal mark.
    decimal_comma: bool

    def number(self, column: str) -> float | None:
        cell = self.cells.get(column, "")
        text = re.sub(r"['\s]|(?<=[0-9\s])ms$", "", cell)
        if text in MISSING:
            return None
        if re.fullmatch(GROUPED, text) and column.endswith("_bytes"):
            text = re.sub("[,.]", "", text)
        elif self.decimal_comma and "," in text:
            text = text.replace(".", "").replace(",", ".")
        elif re.fullmatch(r"[0-9]{1,3}(,[0-9]{3})+\.[0-9]*", text):
            text = text.replace(",", "")
        least = 0 if column.endswith("_bytes") else 1e-6
        if not re.fullmatch(r"\+?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?", text) or not least <= float(text) < 1e12:
            fix = "Give a number above 0, such as 1234.5, or leave the cell empty."
            raise Refusal(f"{self.place}: {column} cannot be {cell[:40]!r}.", fix)
        return float(text)

    def why_left_out(self, chip: str) -> str:
        counts = re.findall(r":\s*([0-9]{1,6})", self.cells.get("source_ops", ""))
        if counts and sum(map(int, counts)) < NETWORKS[self.cells["net"]].depth:
            return "folded"
        there = self.cells.get(f"on_{chip}", "1")
        if there not in (*YES, *NO, *MISSING):
            raise Refusal(f"{self.place}: on_{chip} cannot be {there[:40]!r}.", "Give 1 or 0.")
        return "" if there in YES else "not on the device" if there in NO else "placement unknown"

    def transfer_bytes(self, chip: str) -> float | None:
        sent, fetched = self.number(f"{chip}_input_bytes"), self.number(f"{chip}_output_bytes")
        return None if sent is None or fetched is None else sent + fetched + (self.number("streamed_bytes") or 0)


def measured_profile(path: Path) -> DeviceProfile:
    """Each column NAME_median_ms is a device. The first word of NAME finds the other columns about it."""
    entries = _read(path)
    devices, assumed = [], []
    for column in (heading for heading in entries[0].cells if heading.endswith(SUFFIX)):
        name = column.removesuffix(SUFFIX)
        words = name.split("_")
        chip, is_tpu = words[0], words[0] in ("tpu", "edgetpu")
        stated = next((word for word in words if word in PRECISIONS), "int8" if is_tpu else None)
        assumed += [name] * (stated is None)
        survey = Survey(name, stated or "fp32", ["tflite"] if is_tpu else ["tflite", "onnx"], chip != "cpu")
        for entry in entries:
            network, ms = NETWORKS[entry.cells["net"]], entry.number(column)
            if reason := entry.why_left_out(chip) or "not timed" * (ms is None):
                survey.left_out[network.name] = reason
            elif ms:
                survey.samples.append(sample_of(network, survey.precision, ms, entry.transfer_bytes(chip)))
        devices.append(fit(survey))
    note = f"Bytes are counted as fp32 for {', '.join(assumed)}. To change that, put int8 or fp16 in the column's name."
    return DeviceProfile(source=path.name, devices=devices, notes={"precision-assumed": note} if assumed else {})


def _read(path: Path) -> list[_Entry]:
    def headings_of(line: Line) -> list[str]:
        plain = (re.sub(r"[\W_]+", "_", cell.lower()).strip("_") for cell in line.cells)
        return ["net" if heading in NAMES else heading for heading in plain]

    below_title = dropwhile(lambda line: "net" not in headings_of(line), read_table(str(path)))
    header, *lines = list(below_title) or [Line(0, [])]
    headings = headings_of(header)
    times = [heading for heading in headings if heading.endswith(SUFFIX)]
    if not times or not lines:
        fix = f"Its first line names the columns, as in: net,npu{SUFFIX},cpu{SUFFIX}"
        raise Refusal(f"{path} needs the columns net and DEVICE{SUFFIX}, and a line for each network.", fix)
    if len(times) > MOST_DEVICES or len(set(times)) < len(times):
        raise Refusal(f"{path} has too many columns of times, or one twice.", f"Give up to {MOST_DEVICES}, each once.")
    found: dict[str, tuple[str, dict[str, str]]] = {}
    for line in lines:
        place = f"Line {line.number} of {path}"
        if headings_of(line) == headings:
            continue
        if any(line.cells[len(headings) :]):
            raise Refusal(f"{place} has more cells than there are columns.", "Put a cell that holds a comma in quotes.")
        cells = dict.fromkeys(headings, "") | dict(zip(headings, map(str.lower, line.cells), strict=False))
        if (name := cells["net"]) not in NETWORKS:
            raise Refusal(f"{place}: the suite has no network {name[:60]!r}.", suggest(name[:60], NETWORKS))
        if name in found:
            raise Refusal(f"{place} repeats {name}.", "Keep one line for each network.")
        found[name] = place, cells
    written = (cells[column] for _, cells in found.values() for column in times)
    comma = any(re.search(",[0-9]+$", cell) and not re.fullmatch(GROUPED, cell) for cell in written)
    return [_Entry(place, cells, comma) for place, cells in found.values()]
