"""What the pages name exists, and what exists is named."""

import inspect
import re
from urllib.parse import unquote

import pytest
import reference_pages
from doc_pages import PAGES, ROOT, anchors, blocks, code_spans, links

import edgeproof
from edgeproof.cli.parser import COMMANDS, parser_of
from edgeproof.planning import routes
from edgeproof.variants.converter import ENVIRONMENTS

FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")
# The prose also speaks of the flags of the scripts, and of other programs' options.
SCRIPTS = [path for folder in ("benchmarks", "scripts") for path in (ROOT / folder).rglob("*.py")]
FOREIGN_FLAGS = {flag for path in SCRIPTS for flag in re.findall(r'add_argument\(\s*"(--[\w-]+)', path.read_text())}
FOREIGN_OPTIONS = {"keep_initializers_as_inputs", "id"}
# These go to ONNX Runtime's providers as they are.
FOREIGN_OPTIONS |= {"backend_type", "enable_cuda_graph", "trt_cuda_graph_enable", "trt_engine_cache_enable"}
# Settings that are not a route's: of --precision, --reserve and --limit.
OTHER_KEYS = {"except", "lut", "metric_min", "metric_max"}


FLAGS = {command: set(FLAG.findall(" ".join(parser_of(command)._option_string_actions))) for command in COMMANDS}
ALL_FLAGS = {"--version"}.union(*FLAGS.values())
DEVICES = {name: routes.runtimes()[name.split(":")[0]].devices[name.split(":")[1]] for name in routes.route_names()}
OPTIONS = {"threads", "python", "streams"}.union(*(device.options for device in DEVICES.values()))
SPANS = [(page, span) for page, path in PAGES.items() for span in code_spans(path)]
ALL_CODE = "\n".join([*(span for _, span in SPANS), *(block.text for path in PAGES.values() for block in blocks(path))])


def test_each_flag_exists_and_belongs_to_the_command_before_it():
    wrong = []
    for page, span in SPANS:
        command = next((name for name in COMMANDS if span.removeprefix("edgeproof ").startswith(f"{name} ")), None)
        if command or span.startswith(("-", "edgeproof ")):
            wrong += [
                (page, span) for flag in FLAG.findall(span) if flag not in FLAGS.get(command, ALL_FLAGS | FOREIGN_FLAGS)
            ]
    assert not wrong


def test_each_command_exists():
    named = [(page, re.match(r"edgeproof ((?:accel |dpu )?)([a-z\\|]+)", span)) for page, span in SPANS]
    known = {*COMMANDS, "accel", "dpu"}
    assert not [(page, m[0]) for page, m in named if m and not {m[1] + word for word in m[2].split("|")} <= known]


def test_each_route_exists_with_the_options_that_it_is_given():
    wrong = []
    for page, span in SPANS:
        for name, settings in re.findall(rf"\b((?:{'|'.join(routes.runtimes())}):[a-z]+)(,\S+)?", span):
            device = DEVICES.get(name) or routes.runtimes()[name.split(":")[0]].other_devices
            given = set(re.findall(r",([\w.]+)=", settings)) - {"threads", "python", "streams"}
            if device is None or not (device.passes_options or given <= set(device.options)):
                wrong.append((page, span))
    assert not wrong


def test_each_option_exists_with_the_values_that_it_is_given():
    functions = filter(inspect.isfunction, (getattr(edgeproof, name) for name in edgeproof.__all__))
    others = FOREIGN_OPTIONS.union(OTHER_KEYS, *(inspect.signature(each).parameters for each in functions))
    wrong = []
    for page, span in SPANS:
        if not (setting := re.fullmatch(r"([A-Za-z][a-z][\w.]*)=(\S*)", span)):
            continue
        key, values = setting[1], set(re.findall(r"(?:^|\|)([A-Z]?[a-z0-9][\w.-]*)", setting[2]))
        allowed = [device.options[key] for device in DEVICES.values() if key in device.options]
        if allowed and all(type(each) is tuple and each for each in allowed):
            wrong += [(page, span)] * (not values <= set().union(*allowed))
        elif key not in OPTIONS | others:
            wrong.append((page, span))
    assert not wrong


def test_each_setting_and_each_path_of_the_repository_exists():
    source = "".join(path.read_text() for folder in ("src", "tests") for path in (ROOT / folder).glob("**/*.py"))
    source += "".join(f'"{each.setting}"' for each in ENVIRONMENTS.values())
    missing = [name for name in re.findall(r"\bEDGEPROOF_[A-Z0-9_]+", ALL_CODE) if f'"{name}"' not in source]
    paths = re.findall(r"(?<![\w/.-])(?:src|tests|scripts|benchmarks|docs)/[\w./-]*", ALL_CODE)
    # A part in capitals stands for any name.
    missing += [path for path in paths if not any(ROOT.glob(re.sub(r"(?<=/)[A-Z]+\b", "*", path)))]
    assert not missing


def test_every_command_flag_route_and_option_is_in_some_page():
    named = {word for pattern in (FLAG, r"\w+:\w+", r"[\w.]+") for word in re.findall(pattern, ALL_CODE)}
    named |= {name for name in COMMANDS if re.search(r"\b" + name.replace(" ", r" (\w+\|)*") + r"\b", ALL_CODE)}
    the_providers_own = DEVICES["ort:gpu"].options
    missing = sorted({*COMMANDS, *ALL_FLAGS, *DEVICES, *OPTIONS} - named - {"--help", *the_providers_own})
    assert not missing


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    broken = []
    for link in links(PAGES[page]):
        file, _, anchor = unquote(link).partition("#")
        target = PAGES[page].parent / file if file else PAGES[page]
        if "://" not in link and (not target.exists() or (anchor and anchor not in anchors(target))):
            broken.append(link)
    assert not broken


def test_the_reference_pages_are_up_to_date():
    stale = [path.name for path, text in reference_pages.pages().items() if path.read_text("utf-8") != text]
    assert not stale, "Run scripts/reference_pages.py."


def test_the_readme_leads_to_every_page():
    reached, waiting = set(), [PAGES["README"]]
    while waiting:
        reached.add(page := waiting.pop())
        linked = {(page.parent / link.partition("#")[0]).resolve() for link in links(page)}
        waiting += (linked & set(PAGES.values())) - reached
    unreached = [name for name, path in PAGES.items() if path not in reached]
    assert not unreached
