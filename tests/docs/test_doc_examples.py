"""The commands, Python and TOML in the pages' code blocks are run, page by page."""

from contextlib import ExitStack

import pytest
from doc_pages import PAGES, Block, examples
from doc_reader import Reader
from doc_scenes import SCENES, Stage

RUN_ELSEWHERE = {"guides/accelerator": "tests/accel/test_accel_routes.py", "install": "scripts/check_install.py"}


@pytest.fixture
def stage(request):
    with ExitStack() as stack:
        yield Stage(Reader(request), stack)


@pytest.mark.parametrize("page", [name for name in PAGES if examples(PAGES[name]) and name not in RUN_ELSEWHERE])
def test_a_reader_can_follow(page, stage):
    for scene in SCENES.get(page, ()):
        scene(stage)
    stage.reader.follow(examples(PAGES[page]))


@pytest.mark.parametrize(
    ("example", "words"),
    [
        ("edgeproof run unheard-of.onnx", "add that to FILES"),
        ("edgeproof run model.tflite --on litert:cpu --on vart:dpu", "Nothing ran on vart:dpu"),
        ("edgeproof run model.tflite --on litert:cpu --on litert:cpu,python=absent/python", "add a scene"),
        ("edgeproof --version  # exits with 1", "It exits with 0"),
        ("edgeproof --version || edgeproof doctor", "Not every command was reached"),
        ("edgeproof run https://models.invalid/model.onnx", "a stand-in on loopback"),
    ],
)
def test_an_example_that_does_not_hold_fails(stage, example, words):
    with pytest.raises(AssertionError, match=words):
        stage.reader.follow([Block("page.md:1", "sh", None, example)])


def test_blocks_are_read_in_every_form(tmp_path):
    (page := tmp_path / "page.md").write_text(
        "    edgeproof run a \\\n      --strict\n\nOr\n\n    net,ms\n\n"
        "```console\n$ edgeproof demo\nedgeproof prints this\n```\n\n**mine.py**\n\n```python\npass\n```\n"
    )
    found = [(block.name, [line.split() for line in block.commands]) for block in examples(page)]
    assert found == [(None, [["edgeproof", "run", "a", "--strict"]]), (None, [["edgeproof", "demo"]]), ("mine.py", [])]
