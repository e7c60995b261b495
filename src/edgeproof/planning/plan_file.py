"""Read a plan file: settings for all models at the top, and a [[model]] table for each."""

import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from edgeproof.errors import Refusal, require_version, suggest
from edgeproof.formats.downloads.cache import is_remote
from edgeproof.inputs import normalization
from edgeproof.planning import routes
from edgeproof.planning.settings import Settings, layered, read_settings
from edgeproof.schema import values
from edgeproof.schema.plan import EACH_VARIANT, SETTINGS, VariantInputs
from edgeproof.schema.setting import PathKind
from edgeproof.textfile import read_text

# TOML as people write it, for plans and hosts files.

MOST_MIB = 1
FORM = "Write key = value, with text in quotes."
QUOTED = r"#[^\n]*|'[^'\n]*'|\"[^\"\n]*\""
# Python parses a key of many parts in quadratic time, and cannot print a number of thousands of digits.
BEYOND_REASON = re.compile(r"(?:\.[\w \t-]++){32}|(?<!\w)\w{400}")


def parse_toml(path: str) -> dict[str, object]:
    text = re.sub(QUOTED, _with_literal_backslashes, read_text(path, MOST_MIB))
    if BEYOND_REASON.search(re.sub(QUOTED, "q", text)):
        raise Refusal(f"{path} has a key or a number that is far too long.", FORM)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        place = re.search(r"line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1].strip()[:80] if place else ""
        fix = "Use straight quotes." if re.search("[\u201c\u201d\u2018\u2019]", line) else FORM
        raise Refusal(f"{path} is not valid TOML: {error}{': ' if line else ''}{line}", fix) from None


def _with_literal_backslashes(quoted: re.Match[str]) -> str:
    """Escape the backslashes of a pasted Windows path, which TOML would refuse or read as control characters."""
    text = quoted[0]
    pasted = text[0] == '"' and re.search(r'\\(?!"|u[0-9a-fA-F]{4})', text.replace("\\\\", ""))
    return text.replace("\\", "\\\\") if pasted else text


VERSION = 1
MOST_MODELS = 1000
OTHER_NAMES = {each.flag[2:].replace("-", "_"): name for name, each in SETTINGS.items()}
OTHER_NAMES |= {"routes": "on", "models": "model", "tags": "tag"}
MODEL_KEYS = ("name", "variants", "catalog")
EXAMPLE = 'Add a table [[model]] with variants = ["model.onnx"] for each model.'


@dataclass(frozen=True)
class PlannedModel:
    name: str | None
    # Files or, with catalogs, ids.
    variants: tuple[str, ...]
    catalogs: tuple[str, ...]
    settings: Settings


def read_plan(path: str) -> list[PlannedModel]:
    top = _keys(parse_toml(path), ("version", "model", "catalog"), path)
    require_version(path, top.pop("version", VERSION), VERSION)
    given = top.pop("model", [])
    tables = [given] if isinstance(given, dict) else given
    if not isinstance(tables, list) or not tables or not all(isinstance(table, dict) for table in tables):
        raise Refusal(f"{path} has no models.", EXAMPLE)
    if len(tables) > MOST_MODELS:
        raise Refusal(f"{path} has {len(tables):,} models; the limit is {MOST_MODELS:,}.", "Split it.")
    catalogs, folder = top.pop("catalog", ()), Path(path).parent
    shared = _settings(top, folder, path)
    return [_model(table, catalogs, shared, folder, f"{path}, model {k}") for k, table in enumerate(tables, 1)]


def _keys(table: Mapping[str, object], own: tuple[str, ...], place: str) -> dict[str, object]:
    found: dict[str, object] = {}
    for written, value in table.items():
        key = written.strip().lower().replace("-", "_")
        key = OTHER_NAMES.get(key, key)
        if key not in (*own, *SETTINGS):
            fix = "It belongs in a [[model]] table." if key in MODEL_KEYS else suggest(key, (*own, *SETTINGS), 12)
            raise Refusal(f"{place} has the unknown key {written!r}.", fix)
        if key in found:
            raise Refusal(f"{place} gives {key} twice.", "Keep one.")
        found[key] = value
    return found


def _settings(table: Mapping[str, object], folder: Path, place: str) -> Settings:
    try:
        settings = read_settings(table, called=str)
    except Refusal as refusal:
        raise Refusal(f"{place}: {refusal.problem}", refusal.fix) from None
    if "on" in settings:
        settings["on"] = tuple(routes.rebased(text, folder) for text in settings["on"])
    return rebased(settings, folder)


def rebased(settings: Settings, folder: Path) -> Settings:
    """Return the settings with their relative paths starting from `folder`."""
    moved = dict(settings)
    for key, value in settings.items():
        if value and (kind := SETTINGS[key].path):
            several = not isinstance(value, str)
            moved[key] = (
                tuple(located(each, folder, kind) for each in value) if several else located(value, folder, kind)
            )
    return moved


def located(value: str, folder: Path, kind: PathKind = "file") -> str:
    """Return a path of a plan, which starts from the plan's own folder."""
    if is_remote(value) or (kind == "labels" and value == "folders"):
        return value
    value = value.replace("\\", "/")
    if kind == "function":
        home, _, name = value.rpartition(":")
        file = folder / (home.removesuffix(".py") + ".py")
        return f"{file}:{name}" if home.endswith(".py") or os.path.isfile(file) else value
    name, equals, rest = value.partition("=")
    if kind == "samples" and equals and not os.path.exists(folder / value):
        return f"{name}={folder / os.path.expanduser(rest)}"
    return str(folder / os.path.expanduser(value))


def _model(given: Mapping[str, object], catalogs: object, shared: Settings, folder: Path, place: str) -> PlannedModel:
    table = _keys(given, MODEL_KEYS, place)
    files, own = _variants(table.pop("variants", ()), place)
    try:
        name = values.text(table.pop("name")) if "name" in table else None
        variants, sources = values.texts(files), values.texts(table.pop("catalog", catalogs))
    except values.Unreadable as error:
        raise Refusal(f"{place} has a name, variants or a catalog that is not text.", str(error)) from None
    if not variants:
        raise Refusal(f"{place} has no variants.", EXAMPLE)
    if own and sources:
        raise Refusal(f"{place} sets the preprocessing of a catalog's id.", "Name the variants' files instead.")
    return PlannedModel(
        name,
        variants if sources else tuple(located(each, folder) for each in variants),
        tuple(located(each, folder) for each in sources),
        layered(shared, _settings(table, folder, place), {EACH_VARIANT: own} if own else {}),
    )


def _variants(given: object, place: str) -> tuple[object, dict[int, VariantInputs]]:
    """Return the variants' files and, by their index, the settings of those that are written as tables."""
    listed = [given] if isinstance(given, dict) else given
    if not isinstance(listed, list):
        return given, {}
    files, own = [], {}
    for index, entry in enumerate(listed):
        if isinstance(entry, dict):
            where = f"{place}, variant {index + 1}"
            table = _keys(entry, ("file",), where)
            if not isinstance(entry := table.pop("file", None), str):
                raise Refusal(f"{where} has no file.", 'Write it as { file = "model.xml", normalize = "raw" }.')
            own[index] = _variant_inputs(table, where)
        files.append(entry)
    return files, own


def _variant_inputs(table: Mapping[str, object], place: str) -> VariantInputs:
    allowed = VariantInputs.__struct_fields__
    if other := next((key for key in table if key not in allowed), None):
        raise Refusal(f"{place} cannot set {other} for itself.", f"A variant can set {', '.join(allowed)}.")
    try:
        settings = read_settings(table, called=str)
        if "normalize" in settings:
            settings["normalize"] = normalization.preset_named(settings["normalize"])
        own = VariantInputs(**settings)
        normalization.from_flags(own)
    except Refusal as refusal:
        raise Refusal(f"{place}: {refusal.problem}", refusal.fix) from None
    return own
