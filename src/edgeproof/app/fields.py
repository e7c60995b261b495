"""The settings that the page offers, and its names for them. None of them names code."""

import re
from typing import Literal

from msgspec import Struct

from edgeproof.schema.plan import CONVERT_SETTINGS, SETTINGS, TASK_NAMES
from edgeproof.schema.values import CONVERTIBLE, PRECISIONS

Command = Literal["run", "tune", "convert"]
COMMANDS: tuple[Command, ...] = ("run", "tune", "convert")
# The flags that are no settings of a plan, with the one command that takes each.
OWN_FLAGS: dict[str, Command] = {"goal": "tune", "fix_shapes": "tune", "each": "run", "keep_inputs": "run"}
BY_FOLDER = "folders"


class Field(Struct, frozen=True):
    name: str
    label: str
    # Where on the page it stands.
    place: str
    # "several" is a comma-separated choice, and a "file" is the id of a document.
    control: Literal["text", "switch", "choice", "several", "file", "region"] = "text"
    # What holds when it is left empty, or an example.
    hint: str = ""
    # By value, what the page calls it.
    options: dict[str, str] = {}

    @property
    def setting(self) -> str:
        return "shapes" if self.name == "shape" else self.name

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-") if self.name in OWN_FLAGS else SETTINGS[self.setting].flag

    @property
    def commands(self) -> list[Command]:
        if self.name in OWN_FLAGS:
            return [OWN_FLAGS[self.name]]
        takes = {"run": True, "tune": SETTINGS[self.setting].tune, "convert": self.setting in CONVERT_SETTINGS}
        return [command for command in COMMANDS if takes[command]]


def _same(*words: str) -> dict[str, str]:
    return {word: word for word in words}


PIXELS = {"unit": "0 to 1", "signed": "-1 to 1", "raw": "0 to 255", "imagenet": "ImageNet"}
FIELDS = {
    field.name: field
    for field in (
        Field("goal", "Goal", "job", "choice", "latency", _same("throughput", "size")),
        Field("to", "Formats", "job", "several", options=_same(*CONVERTIBLE)),
        Field("precision", "Precisions", "job", "several", options=_same(*PRECISIONS)),
        Field("roi", "Region", "preview", "region"),
        Field("frames", "Frames", "video", hint="16"),
        Field("labels", "Labels", "labels", "file", "none", {BY_FOLDER: "by folder name"}),
        Field("label_names", "Class names", "labels", "file", "its own, if any"),
        Field("normalize", "Pixel values", "Images", "choice", "stated, or else guessed", PIXELS),
        Field(
            "resize", "Resizing", "Images", "choice", "stated, or else stretch", _same("stretch", "crop", "letterbox")
        ),
        Field("mean", "Mean", "Images", hint="such as 123.7,116.3,103.5"),
        Field("std", "Standard deviation", "Images", hint="such as 58.4,57.1,57.4"),
        Field("bgr", "BGR order", "Images", "switch"),
        Field("sample_rate", "Sample rate", "Audio", hint="in Hz"),
        Field("window", "Window", "Audio", hint="such as 512 or 32ms"),
        Field("hop", "Hop", "Audio", hint="the window"),
        Field("context", "Context", "Audio", hint="earlier audio, such as 64"),
        Field("state", "State", "Audio", hint="OUTPUT=INPUT, or none"),
        Field("tokenizer", "Tokenizer", "Text", "file", "its own"),
        Field("prompt_tokens", "Prompt tokens", "Text", hint="128"),
        Field("new_tokens", "New tokens", "Text", hint="32"),
        Field("shape", "Shapes", "Model", hint="such as x=1x3x224x224"),
        Field("signature", "Signature", "Model", hint="of a TFLite file"),
        Field("each", "The files are unrelated models", "Model", "switch"),
        Field("fix_shapes", "Allow fixed shapes", "Model", "switch"),
        Field("calibrate_generated", "Allow calibrating on generated data", "Model", "switch"),
        Field("task", "Task", "Checks", "choice", "guessed", _same(*TASK_NAMES)),
        Field("limits", "Limits", "Checks", hint="such as accuracy_drop=2%"),
        Field("outputs", "Outputs", "Checks", hint="those that the task reads"),
        Field("columns", "Keypoint columns", "Checks", hint="such as y,x,score"),
        Field("locate", "Find the layer at fault", "Checks", "switch"),
        Field("require_offload", "Fail a row that leaves work to the CPU", "Checks", "switch"),
        Field("keep_inputs", "Keep the prepared inputs", "Checks", "switch"),
        Field("threads", "Threads", "Timing", hint="such as 1,2"),
        Field("budget", "Time budget", "Timing", hint="in seconds"),
        Field("runs", "Inferences", "Timing", hint="to time; 0 only checks"),
        Field("timeout", "Time-out", "Timing", hint="120 seconds"),
        Field("profile", "Time each operator", "Timing", "switch"),
    )
}
BY_FLAG = {field.flag: field for field in FIELDS.values()}
LABELS = {flag: field.label for flag, field in BY_FLAG.items()} | {"--inputs": "Inputs", "--on": "Routes"}
FLAG = r"(?<![^\s(])--[a-z]+(?:-[a-z]+)*(?![\w=-]|\.\w)"
# A whole command is for a terminal, so its flags stay.
WHOLE_COMMAND = r"`[^`]*`|\bedgeproof (?:run|tune|convert|report|serve) --\S+"


def in_page_terms(message: str) -> str:
    """Return a message with each flag as the quoted label of its field, which the page turns into a link."""
    lacking = []

    def replaced(found: re.Match[str]) -> str:
        if not found["flag"]:
            return found[0]
        if found["flag"] not in LABELS:
            lacking.append(found["flag"])
            return found[0]
        field, value = BY_FLAG.get(found["flag"]), found["value"] or ""
        if field and value.strip() in field.options:
            value = " " + field.options[value.strip()]
        return f"“{LABELS[found['flag']]}”{value}"

    text = re.sub(rf"{WHOLE_COMMAND}|(?P<flag>{FLAG})(?P<value> [a-z]+\b)?", replaced, message)
    if lacking:
        return f"{text} (Only the command line has {' and '.join(dict.fromkeys(lacking))}.)"
    return text
