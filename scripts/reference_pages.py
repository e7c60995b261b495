"""Write the reference pages that list what the registries hold: flags, plan keys, routes and note codes."""

import argparse
import tomllib
from collections import defaultdict
from pathlib import Path

from edgeproof.cli.parser import COMMANDS, parser_of
from edgeproof.formats.base import format_named
from edgeproof.notes import BY_SUBJECT
from edgeproof.planning.routes import route_names, runtimes
from edgeproof.schema.plan import SETTINGS
from edgeproof.worker.runtimes.base import Span, Streams

PAGES = Path(__file__).resolve().parents[1] / "docs/reference"
# What the runtimes cannot say of themselves: how far each route has been tried, and what its options mean.
ROUTES = tomllib.loads(Path(__file__).with_name("reference_routes.toml").read_text("utf-8"))
MADE = "<!-- Written by scripts/reference_pages.py. -->"
TOPICS = {
    "hosts": "[boards](../hardware/boards.md) and [labs](../hardware/lab.md)",
    "inputs": "[inputs](inputs.md), [images](images.md), [audio](audio.md) and [text](text.md)",
    "making variants of the baseline": "[variants](variants.md) and [converting](convert.md)",
    "checks": "[tasks](tasks.md), [labels](labels.md) and [checks](checks.md)",
    "timing": "[timing](timing.md)",
    "load patterns, each a pass of its own": "[load patterns](load.md)",
}


def table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return ["", *("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)]


def sentence(text):
    return text[:1].upper() + text[1:]


def flag_row(action):
    """Return a flag with its value, and its help."""
    value = action.metavar or ("|".join(map(str, action.choices)) if action.choices else action.dest.upper())
    value = "" if action.nargs == 0 else value + ("..." if action.nargs in ("+", "*") else "")
    text = (action.help or "") % {"default": action.default}
    return f"`{' '.join([', '.join(action.option_strings), value]).strip()}`", text


def flag_groups(command):
    """Return a command's rows by the heading of its help, less the flags that every command has."""
    groups = defaultdict(list)
    for group in parser_of(command)._action_groups:
        title = "" if group.title in ("positional arguments", "options") else group.title
        for action in group._group_actions:
            if action.dest not in ("help", "json") and action.help != argparse.SUPPRESS:
                groups[title].append(flag_row(action))
    return groups


def flags_page():
    lines = [
        "# Flags",
        MADE,
        "",
        "Every command also takes `--json`, which prints one JSON document and nothing else, and `--help`.",
        "[Commands](commands.md) has the exit codes and the Python API.",
    ]
    of_run = {row for title, rows in flag_groups("run").items() if title for row in rows}
    for command, (_, purpose) in COMMANDS.items():
        lines += ["", f"## {command}", "", f"{sentence(purpose)}."]
        groups = flag_groups(command)
        if command == "run":
            for title, rows in groups.items():
                lines += ["", f"### {sentence(title)}", "", f"See {TOPICS[title]}."] if title else []
                lines += table(["Flag", "Meaning"], rows)
            continue
        rows = [row for each in groups.values() for row in each]
        if own := [row for row in rows if row not in of_run]:
            lines += table(["Flag", "Meaning"], own)
        if shared := [f"`{flag.strip('`').split()[0]}`" for flag, text in rows if (flag, text) in of_run]:
            lines += ["", f"As for [run](#run): {', '.join(shared)}."]
    return lines


def plan_keys_page():
    lines = [
        "# Plan keys",
        MADE,
        "",
        "Each is a key of a [plan file](plans.md), at its top or in a `[[model]]` table, and an argument of",
        "`edgeproof.run`. Both also take `catalog`; a model takes `name` and `variants`, and the top `version`.",
    ]
    rows = [
        (f"`{name}`", f"`{each.flag}`", each.help.replace("%%", "%"), "yes" if each.tune else "no")
        for name, each in SETTINGS.items()
    ]
    return lines + table(["Key", "Flag", "Meaning", "`tune` takes it"], rows)


def allowed(values):
    if isinstance(values, Span):
        return f"{values.low:g} to {values.high:g}"
    return ", ".join(f"`{value}`" for value in values)


def options_of(runtime):
    """Return a row for each of a runtime's options: its name, its values, the devices that take it, its meaning."""
    found = defaultdict(list)
    for name, device in runtime.devices.items():
        for option, values in device.options.items():
            found[option, allowed(values)].append(name)
    return [
        (option, values, "all" if len(names) == len(runtime.devices) else ", ".join(names))
        for (option, values), names in found.items()
    ]


def routes_page():
    lines = ["# Routes", MADE, "", ROUTES["opening"].strip()]
    rows = []
    for route in [*route_names(), "ort:NAME"]:
        runtime = runtimes()[route.split(":")[0]]
        device = runtime.devices.get(route.split(":")[1], runtime.other_devices)
        needs = "".join(f",{option}=..." for option in device.required)
        reads = ", ".join(format_named(name).title for name in runtime.formats)
        rows.append((f"`{route}{needs}`", reads, *ROUTES["routes"][route]))
    lines += table(["Route", "Reads", "Runs on", "Has been run"], rows)
    with_streams = [
        name for name, each in runtimes().items() if any(d.streams is Streams.SESSIONS for d in each.devices.values())
    ]
    lines += ["", ROUTES["options_of_all"].strip().format(with_streams=", ".join(f"`{name}`" for name in with_streams))]
    for name, runtime in runtimes().items():
        about = ROUTES["options"].get(name, {})
        rows = [(f"`{key}`", values, devices, about[key]) for key, values, devices in options_of(runtime)]
        if rows:
            lines += ["", f"### {name}", *table(["Option", "Values", "Devices", "Meaning"], rows)]
        if "others" in about:
            lines += ["", about["others"]]
    return [*lines, "", ROUTES["closing"].strip()]


def notes_page():
    lines = [
        "# Note codes",
        MADE,
        "",
        "Each note in a [result](results.md) has one of these codes, which later releases keep. A code in bold may",
        "change what you should do, so the terminal shows it by default. `--verbose` and the report show all.",
    ]
    for subject, codes in BY_SUBJECT.items():
        rows = [
            (f"**`{name}`**" if code.weight == "act" else f"`{name}`", code.meaning) for name, code in codes.items()
        ]
        lines += ["", f"## {subject}", *table(["Code", "Meaning"], rows)]
    return lines


def pages():
    made = {"flags": flags_page(), "plan-keys": plan_keys_page(), "routes": routes_page(), "notes": notes_page()}
    return {PAGES / f"{name}.md": "\n".join(lines) + "\n" for name, lines in made.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")
