"""What a run was asked to do, in the command line's words."""

import os
import re
import shlex
import subprocess
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from edgeproof.app.fields import Command
from edgeproof.schema.plan import SETTINGS, GroupPlan, settings_of
from edgeproof.schema.record import Header
from edgeproof.schema.values import Position

UNITS = {"percent": "%", "seconds": "s", "frames": ""}
# The settings whose values may have commas, so that each needs a flag of its own.
ONE_A_FLAG = ("shapes", "limits", "outputs", "joints", "state", "calibration", "expected")


class Request(Struct, frozen=True):
    command: Command
    models: list[str]
    routes: list[str]
    inputs: list[str]
    # By the name of a setting or flag: its value, its values, or True for a switch.
    settings: dict[str, str | list[str] | bool]
    # What the paths are relative to.
    directory: str
    catalog: str | None = None

    def words(self) -> list[str]:
        words = [self.command, *self.models]
        if self.catalog:
            words += ["--catalog", self.catalog]
        for route in self.routes:
            words += ["--on", route]
        if self.inputs:
            words += ["--inputs", *self.inputs]
        switches = []
        for name, value in self.settings.items():
            flag = SETTINGS[name].flag if name in SETTINGS else "--" + name.replace("_", "-")
            if isinstance(value, bool):
                switches.append(flag)
            else:
                words += [f"{flag}={each}" for each in ([value] if isinstance(value, str) else value)]
        return words + switches

    def __str__(self) -> str:
        return (subprocess.list2cmdline if os.name == "nt" else shlex.join)(["edgeproof", *self.words()])


def typed(name: str, value: Any) -> str | list[str] | bool:
    """Return a setting's value as it would be typed."""
    if isinstance(value, bool):
        return value
    if isinstance(value, Mapping):
        between = "x" if name == "shapes" else ","
        return [f"{key}={_text(each, between)}" for key, each in value.items()]
    if name not in ONE_A_FLAG:
        return _text(value).strip()
    if isinstance(value, str):
        return [word.rstrip(",") for word in re.sub(r"\s*=\s*", "=", value).split()]
    return [_text(each) for each in value] if isinstance(value, list | tuple) else [_text(value)]


def _text(value: Any, between: str = ",") -> str:
    if isinstance(value, list | tuple):
        return between.join(map(_text, value))
    if isinstance(value, Position):
        return _text(value.value) + UNITS[value.unit]
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def from_plan(header: Header) -> Request | None:
    """Return the request that gives a record's plan, or None where no command without a plan file does."""
    first, *others = groups = header.plan.groups
    if header.anonymous or header.plan.micro or any(group.trial or group.variant_inputs for group in groups):
        return None
    if others and any(len(g.variants) > 1 or g.host or _changed(g) != _changed(first) for g in groups):
        return None
    changed = _changed(first)
    routes, inputs = list(changed.pop("on", ())), list(changed.pop("inputs", ()))
    frames = changed.get("frames")
    if isinstance(frames, tuple) and len(frames) == 1 and frames[0].unit == "frames":
        return None  # As a flag, one frame's number would be a count.
    settings = {name: typed(name, value) for name, value in changed.items()}
    if first.converting:
        settings.pop("runs", None)
    if first.host:
        settings["host"] = first.host.address
    if first.host and first.host.python:
        settings["host_python"] = first.host.python
    if others:
        settings["each"] = True
    models = [variant for group in groups for variant in group.variants]
    return Request("convert" if first.converting else "run", models, routes, inputs, settings, header.directory or "")


def _changed(group: GroupPlan) -> dict[str, Any]:
    defaults = settings_of(GroupPlan(())) | {"save_inputs": group.save_inputs}
    return {name: value for name, value in settings_of(group).items() if value != defaults[name]}
