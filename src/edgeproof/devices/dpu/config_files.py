"""Reads, writes and edits dpu_conf.vh and arch.json."""

import codecs
import json
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import asdict, astuple

from edgeproof.devices.dpu.fingerprint import ALU_WIDTHS, SIZES, Banks, Core, Release
from edgeproof.errors import Refusal, listing
from edgeproof.notes import Note
from edgeproof.schema.store import writing
from edgeproof.textfile import read_text

# Parsing the macros of a Verilog header, with their places in its text.

COMMENT = re.compile(r"//[^\r\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
DIRECTIVE = re.compile(
    r"`(?:define[ \t]+(?P<name>\w+)[ \t]*(?P<value>[^\s`]*)"
    r"|(?P<verb>ifdef|ifndef|elsif|undef)[ \t]+(?P<subject>\w+)|(?P<bare>else|endif|include|define)\b)"
)


class Define(NamedTuple):
    value: str
    start: int
    name_at: tuple[int, int]
    value_at: tuple[int, int]


def without_comments(text: str) -> str:
    """Return the text with its comments blanked out. The length stays, so that offsets remain valid."""
    return COMMENT.sub(lambda comment: " " * len(comment[0]), text)


def defines(text: str) -> dict[str, Define]:
    """Return the macros that the header leaves defined. Raise ValueError, with the cause, if that cannot be known."""
    if any(each.startswith("/*") and not each[2:].endswith("*/") for each in COMMENT.findall(text)):
        raise ValueError("it ends inside a comment")
    found: dict[str, Define] = {}
    active = True
    # For each open `ifdef: whether the text around it counts, and whether one of its branches was taken.
    blocks: list[tuple[bool, bool]] = []
    for directive in DIRECTIVE.finditer(without_comments(text)):
        verb, subject = directive["verb"] or directive["bare"], directive["subject"]
        if verb in ("ifdef", "ifndef"):
            blocks.append((active, (subject in found) == (verb == "ifdef")))
            active = all(blocks[-1])
        elif verb in ("elsif", "else", "endif"):
            if not blocks:
                raise ValueError(f"it has an `{verb} without an `ifdef")
            around, taken = blocks.pop()
            active = around and (verb == "endif" or (not taken and (verb == "else" or subject in found)))
            if verb != "endif":
                blocks.append((around, taken or active))
        elif not active:
            continue
        elif verb == "undef":
            found.pop(subject, None)
        elif verb:
            raise ValueError("it takes macros from an `include" if verb == "include" else "a `define has no name")
        else:
            places = directive.start(), directive.span("name"), directive.span("value")
            found[directive["name"]] = Define(directive["value"], *places)
    if blocks:
        raise ValueError("it ends inside an `ifdef")
    return found


# Text files that are edited in place: whatever is not changed keeps its bytes.

ENCODINGS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
    (b"", "utf-8"),
)


@dataclass
class Document:
    """A text file that is being edited. `text` has the file's own line endings. `before` is None for a new file."""

    path: Path
    text: str = ""
    before: str | None = None
    mark: bytes = b""
    encoding: str = "utf-8"
    end: str = ""

    @property
    def state(self) -> str:
        return "written" if self.before is None else "unchanged" if self.text == self.before else "edited"

    def encoded(self) -> bytes:
        return self.mark + (self.text + self.end).encode(self.encoding, _errors(self.encoding))


def _errors(encoding: str) -> str:
    return "surrogateescape" if encoding == "utf-8" else "replace"


def open_document(path: Path) -> Document:
    with writing(path):
        if not path.exists():
            return Document(path)
        read_text(path, 1)  # Refuses what is unreadable, huge or binary.
        data = path.read_bytes()
    mark, encoding = next(pair for pair in ENCODINGS if data.startswith(pair[0]))
    whole = data[len(mark) :].decode(encoding, _errors(encoding))
    text = whole.rstrip("\x1a")
    return Document(path, text, text, mark, encoding, whole[len(text) :])


def newline_of(text: str) -> str:
    found = re.search(r"\r\n|\r|\n", text)
    return found[0] if found else "\n"


def save(documents: Sequence[Document]) -> None:
    """Save the changed documents. None is replaced until all drafts are written, so a full disk changes nothing."""
    changed = [(each, Path(os.path.realpath(each.path))) for each in documents if each.state != "unchanged"]
    drafts = [target.with_name(f".{target.name}.{os.getpid()}") for _, target in changed]
    try:
        for (document, target), draft in zip(changed, drafts, strict=True):
            with writing(document.path):
                target.parent.mkdir(parents=True, exist_ok=True)
                draft.write_bytes(document.encoded())
                if target.exists():
                    shutil.copymode(target, draft)
        for (document, target), draft in zip(changed, drafts, strict=True):
            with writing(document.path):
                draft.replace(target)
    finally:
        for draft in drafts:
            with suppress(OSError):
                draft.unlink()


# Reads, writes and edits dpu_conf.vh.


def _switch(prefix: str, default: bool) -> dict[str, object]:
    return {f"{prefix}_{'ENABLE' if on else 'DISABLE'}": on for on in (default, not default)}


# A file defines one macro of each group. The default is first.
GROUPS: dict[str, dict[str, Any]] = {
    "arch": {arch: arch for arch in reversed(SIZES)},
    "uram_banks": _switch("URAM", False),
    "lutram_banks": _switch("DRAM", False),
    "ram_usage": {"RAM_USAGE_LOW": "low", "RAM_USAGE_HIGH": "high"},
    "channel_augmentation": _switch("CHANNEL_AUGMENTATION", True),
    "alu": {"ALU_PARALLEL_DEFAULT": None, **{f"ALU_PARALLEL_{width}": width for width in ALU_WIDTHS}},
    "conv_leaky_relu": {"CONV_RELU_LEAKYRELU_RELU6": True, "CONV_RELU_RELU6": False},
    "alu_leaky_relu": {"ALU_RELU_RELU6": False, "ALU_RELU_LEAKYRELU_RELU6": True},
    "argmax": _switch("SAVE_ARGMAX", True),
    "dsp_usage": {"DSP48_USAGE_HIGH": "high", "DSP48_USAGE_LOW": "low"},
    "low_power": _switch("LOWPOWER", False),
    "device": {"MPSOC": "mpsoc", "ZYNQ7000": "zynq7000"},
}
BANKS = {
    group: tuple(f"def_{letter}BANK_{kind}" for kind in ("IMG_N", "WGT_N", "BIAS"))
    for group, letter in (("uram_banks", "U"), ("lutram_banks", "D"))
}
IN_FINGERPRINT = ("ram_usage", "channel_augmentation", "alu", "conv_leaky_relu", "alu_leaky_relu")
# AMD's files for 2.5 still carry DWCV_ENABLE, which that IP ignores.
KNOWN = {"DWCV_ENABLE", *(macro for macros in (*GROUPS.values(), *BANKS.values()) for macro in macros)}
OLD = re.compile(r"RELU_(LEAKYRELU_)?RELU6|(POOL_AVG|ELEW_MULT)_(EN|DIS)ABLE")
REST_OF_LINE = re.compile(r"(?://[^\r\n]*|/\*.*?\*/|[^\r\n])*", re.DOTALL)
FRESH = "// The options of a DPUCZDX8G core. PG338 describes them.\n\n`define B4096\n"


class Conf(NamedTuple):
    """What a dpu_conf.vh says.

    `alu` is None where the file leaves the width to the size. `assumed` are the defaults of groups that it lacks.
    """

    core: Core
    release: Release
    alu: int | None
    assumed: list[str]
    notes: list[Note]


def read_conf(text: str, name: str) -> Conf:
    found = _defines(text, name)
    chosen = {group: _chosen(found, group, name) for group in GROUPS}
    if not chosen["arch"]:
        raise Refusal(f"{name} defines no DPU size.", "A dpu_conf.vh has a line such as `define B4096.")
    if any(map(OLD.fullmatch, found)) and not chosen["alu"]:
        raise Refusal(
            f"{name} is for Vitis AI 2.0 or earlier, whose DPU has other options.",
            "Use the arch.json of its build, or write a file for 2.5 or 3.0 into another folder with `dpu config`.",
        )
    values = {group: macros[chosen[group] or next(iter(macros))] for group, macros in GROUPS.items()}
    for group, macros in BANKS.items():
        values[group] = Banks(*(_count(found, macro, name) for macro in macros)) if values[group] else Banks()
    del values["device"]
    pixels, alu = SIZES[values["arch"]].pixels, values["alu"]
    values |= {"alu": min(alu or pixels // 2, pixels), "argmax": bool(chosen["argmax"]) and values["argmax"]}
    unknown = [macro for macro in found if macro not in KNOWN and not macro.strip("_").endswith(("_VH", "_H"))]
    message = f"{name} also defines {listing(unknown)}, which we do not know, and took to have no effect."
    notes = [Note("unknown-macros", message)] if unknown else []
    assumed = [next(iter(GROUPS[group])) for group in IN_FINGERPRINT if not chosen[group]]
    return Conf(Core(**values), "3.0" if chosen["argmax"] else "2.5", alu, assumed, notes)


def _defines(text: str, name: str) -> dict[str, Define]:
    try:
        return defines(text)
    except ValueError as error:
        raise Refusal(f"Cannot read {name} as a dpu_conf.vh: {error}.", "Fix it, or copy it again.") from None


def _chosen(found: Mapping[str, Define], group: str, name: str) -> str | None:
    macros = [macro for macro in GROUPS[group] if macro in found]
    if len(macros) > 1:
        raise Refusal(f"{name} defines both {macros[0]} and {macros[1]}.", "Keep one of the two.")
    return macros[0] if macros else None


def _count(found: Mapping[str, Define], macro: str, name: str) -> int:
    value = found[macro].value if macro in found else "0"
    if not (number := re.fullmatch(r"(?:[0-9]*'[dD])?([0-9]{1,4})", value)):
        raise Refusal(f"{name} defines {macro} as {value[:20]!r}.", "Give it a plain number of banks.")
    return int(number[1])


def edit_conf(text: str, name: str, core: Core, release: Release) -> str:
    """Return the text edited to describe the core, changing only the words that must change.

    An empty text gives a new file.
    """
    text = text if without_comments(text).strip() else text + FRESH.replace("\n", newline_of(text))
    wanted = asdict(core) | {group: bool(getattr(core, group).total) for group in BANKS}
    previous = "arch"
    for group, macros in GROUPS.items():
        found = _defines(text, name)
        present = _chosen(found, group, name)
        if group == "argmax" and release == "2.5":
            text = _replaced(text, (found[present].start,) * 2, "// ") if present else text
            continue
        fitting = [macro for macro, value in macros.items() if _means(group, value, core) == wanted.get(group, value)]
        if not present:
            text = _added(text, found.get(_chosen(found, previous, name) or ""), fitting[0])
        elif present not in fitting:
            text = _replaced(text, found[present].name_at, fitting[0])
        previous = group
    for group, counters in BANKS.items():
        for macro, count in reversed(list(zip(counters, astuple(getattr(core, group)), strict=True))):
            found = _defines(text, name)
            if macro not in found:
                text = _added(text, found.get(_chosen(found, group, name) or ""), f"{macro} {count}")
            elif _count(found, macro, name) != count:
                text = _replaced(text, found[macro].value_at, str(count))
    if read_conf(text, name).core != core:
        raise Refusal(f"The conditions in {name} undo the edit.", "Write a new file into another folder with --out.")
    return text


def _means(group: str, value: Any, core: Core) -> Any:
    return min(value or core.size.pixels // 2, core.size.pixels) if group == "alu" else value


def _replaced(text: str, span: tuple[int, int], new: str) -> str:
    return text[: span[0]] + new + text[span[1] :]


def _added(text: str, after: Define | None, definition: str) -> str:
    rest_of_line = REST_OF_LINE.match(text, after.name_at[1] if after else len(text))
    assert rest_of_line
    return _replaced(text, (rest_of_line.end(),) * 2, f"{newline_of(text)}`define {definition}")


# Reads and edits arch.json, which tells the compiler what DPU to compile for.

KEYS = ("fingerprint", "target")
EXAMPLE = 'An arch.json is one line, such as {"fingerprint":"0x101000056010407"}.'


def read_arch_json(text: str, name: str) -> str:
    """Return the fingerprint or the DPU's name in an arch.json, as it is written."""
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        raise Refusal(f"{name} is damaged or cut short: it is not valid JSON.", EXAMPLE) from None
    for key in KEYS:
        if isinstance(fields, dict) and isinstance(fields.get(key), str | int):
            return str(fields[key])
    raise Refusal(f"{name} has neither a fingerprint nor a target.", EXAMPLE)


def edit_arch_json(text: str, name: str, fingerprint: int) -> str:
    """Return the text with this fingerprint. It replaces a target, since a name means another DPU in each release."""
    if not text.strip():
        return f'{{"fingerprint":"{fingerprint:#x}"}}\n'
    read_arch_json(text, name)
    fields = json.loads(text)
    if sum(key in fields for key in KEYS) == 1:
        pair = r'"(?:fingerprint|target)"(\s*:\s*)(?:"[^"\\]*"|[0-9]+(?=[\s,}]))'
        edited, count = re.subn(pair, rf'"fingerprint"\1"{fingerprint:#x}"', text)
        if count == 1:
            return edited
    fields.pop("target", None)
    return json.dumps(fields | {"fingerprint": hex(fingerprint)}) + "\n"
