"""surface.txt lists what has been promised. Names may be added to it, and never taken out."""

import inspect
from pathlib import Path

import pytest
from note_codes import Escapes, note_codes
from surface import MODULES, arguments, surface

import edgeproof
from edgeproof.checks.tasks import TASKS
from edgeproof.cli.parser import COMMANDS, parser_of
from edgeproof.notes import CODES
from edgeproof.schema.plan import SETTINGS, TASK_NAMES

LINES = Path(__file__).with_name("surface.txt").read_text("utf-8").splitlines()
PROMISED = {subject: names.split() for subject, _, names in (line.partition(": ") for line in LINES)}
# They only choose what is printed, the exit code, or which function is called.
ONLY_FLAGS = {"help", "json", "strict", "format", "header", "list", "export", "measured", "verbose"}
# Samples or a DPU's constants; one format or a list; a folder or a file; Vivado's report or a bug report.
TWO_KINDS = {"--calibration", "--format", "--out", "--report"}


def lacking(wanted, found):
    return [
        f"{subject}: {name}" for subject in wanted for name in wanted[subject] if name not in found.get(subject, ())
    ]


def test_all_that_was_promised_is_still_there():
    # An argument that has become optional still serves each call that gives it.
    found = {subject: [*names, *(f"{name}!" for name in names)] for subject, names in surface().items()}
    assert not lacking(PROMISED, found)


def test_nothing_is_public_by_accident():
    assert not lacking(surface(), PROMISED), "Make these private, or add them to surface.txt for good."


@pytest.mark.parametrize(
    "source",
    [
        "Note('a', m); run.Note(message=m, code='b')",
        "Note('a' if x else 'b', m)",
        "A = 'a'\ndef f():\n b = 'b'\n return Note(A, m), Note(b, m)",
        "code, m = ('a', 1) if x else ('b', 2)\nNote(code, m)",
        "from codes import B\nNote('a', m); Note(B, m)",
        "replace(Note('a', m), code='b')",
        "def more():\n d = {'a': m}\n d['b'] = m\n return d\n[Note(*each) for each in x.more().items()]",
    ],
)
def test_a_note_code_is_found_however_it_is_written(source):
    assert note_codes({"here": source, "codes": "B = 'b'"}) == {"a", "b"}


@pytest.mark.parametrize(
    "source",
    [
        "Note(f'no-{thing}', m)",
        "Note(CODES[k], m)",
        "Note(**fields)",
        "Note(*pair)",
        "code = 'a'\ndef f(code):\n return Note(code, m)",
        "from other import CODE\nNote(CODE, m)",
        "for code in codes:\n Note(code, m)",
        "code = 'a'\ncode += '-b'\nNote(code, m)",
        "starmap(Note, pairs)",
        "Remark = Note",
        "class Remark(Note): pass",
        "from run import Note as Remark",
        "def more():\n d = {}\n d.update(x)\n return d\n[Note(*each) for each in x.more().items()]",
    ],
)
def test_a_note_code_that_cannot_be_found_is_noticed(source):
    with pytest.raises(Escapes, match=r"here:\d"):
        note_codes({"here": source})


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_is_a_function_with_an_argument_for_each_flag(command):
    function = getattr(edgeproof, command.replace(" ", "_"))
    named = {word.rpartition(":")[2].rstrip("!") for word in arguments(function)}
    flags = {action.dest for action in parser_of(command)._actions if action.option_strings}
    assert flags - ONLY_FLAGS <= named
    assert named - flags <= {
        "*",
        "model",
        "source",
        "progress",
        "on_link",
        *(action.dest for action in parser_of(command)._actions),
    }
    assert function.__doc__


def test_a_flag_takes_the_same_kind_of_value_in_every_command():
    kinds = {}
    for command in COMMANDS:
        for action in parser_of(command)._actions:
            kinds.setdefault(next(iter(action.option_strings), None), set()).add((action.dest, action.metavar))
    assert {flag for flag, kind in kinds.items() if flag and len(kind) > 1} == TWO_KINDS


def test_the_registry_has_exactly_the_note_codes_that_the_source_uses():
    assert note_codes(MODULES) == CODES.keys()


def test_run_takes_every_setting():
    assert SETTINGS.keys() <= inspect.signature(edgeproof.run).parameters.keys()


def test_the_flag_offers_every_task():
    assert set(TASK_NAMES) == set(TASKS)
