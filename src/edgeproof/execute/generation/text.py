"""Turns the user's text into the same token ids for every variant, and compares the variants' own tokenizers."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from edgeproof import example
from edgeproof.checks.generation import LIMITS
from edgeproof.errors import Refusal, listing
from edgeproof.execute.route_selection import llama_route
from edgeproof.formats.description import Model, Tensor
from edgeproof.inputs import decoders, passages
from edgeproof.inputs.feed import Feed
from edgeproof.inputs.passages import Passages
from edgeproof.inputs.shipped import Shipped
from edgeproof.inputs.slots import UNRELATED
from edgeproof.inputs.tokenizing import Tokenizer, find_tokenizer
from edgeproof.notes import Note
from edgeproof.progress import no_progress
from edgeproof.schema.plan import GroupPlan, Inputs, Loads
from edgeproof.variants.converter import NotMade
from edgeproof.variants.llama import Llama

PROMPT_TOKENS, NEW_TOKENS, CHECK_TOKENS = 128, 32, 640
COMPARED_CHARACTERS = 20_000
# What the workload takes and gives, in place of a file's own inputs and outputs.
TOKENS = Tensor("tokens", "tokens", "int32", (1, None))
OUTPUTS = [Tensor("logits", "logits", "float32", None), Tensor("greedy", "greedy", "int32", None)]


def generates(plan: GroupPlan, model: Model) -> bool:
    """Return whether a model runs as a language model. Shapes, states or arrays for its inputs mean single steps."""
    given = plan.inputs
    by_hand = given.shapes or given.state or given.preprocess or passages.text_files(given.paths) is None
    return bool(model.gguf) or (decoders.is_decoder(model) and not by_hand)


class Encoded(NamedTuple):
    # The special tokens that the tokenizer puts first.
    start: list[int]
    ids: list[int]


@dataclass(frozen=True)
class Vocabulary:
    """A model's tokenizer: the one that the user named, the one inside a GGUF file, or the one beside the model."""

    plan: GroupPlan
    model: Model
    shipped: Shipped

    @property
    def inside(self) -> bool:
        return bool(self.model.gguf and not self.plan.inputs.tokenizer)

    @property
    def exists(self) -> bool:
        with suppress(Refusal):
            return self.inside or bool(find_tokenizer(self.plan.inputs.tokenizer, self.shipped))
        return False

    def encode(self, text: str) -> Encoded:
        if self.inside:
            special, plain = self._ask_llama("tokenize", text=text)
        else:
            tokenizer = Tokenizer(self.plan.inputs.tokenizer, self.shipped)
            special, plain = tokenizer.ids(text), tokenizer.ids(text, special=False)
        added = range(len(special) - len(plain) + 1)
        return Encoded(special[: next((k for k in added if special[k : k + len(plain)] == plain), 0)], plain)

    def decode(self, rows: Sequence[Sequence[int]]) -> list[str]:
        if self.inside:
            return list(self._ask_llama("detokenize", rows=rows))
        if not self.exists:
            return [" ".join(map(str, ids)) for ids in rows]
        return list(map(Tokenizer(self.plan.inputs.tokenizer, self.shipped).text, rows))

    def _ask_llama(self, function: str, **arguments: object) -> Any:
        name = Path(self.model.path).name
        with Llama(llama_route(self.plan), no_progress) as llama:
            try:
                return llama.call("", function, None, path=self.model.path, **arguments)
            except NotMade as reason:
                raise Refusal(f"The tokenizer of {name} cannot be used. {reason}", "Give --tokenizer.") from None


class Difference(NamedTuple):
    """How a variant's own tokenizer differs from the baseline's."""

    tokens: int
    changed: int
    start: list[int]
    baseline_start: list[int]


class TextFeed(Feed):
    """Passages of one length: `prompt` tokens for the prefill, and `new` ones that follow one by one."""

    generates = True

    def __init__(self, plan: GroupPlan, models: Sequence[Model], inputs: Inputs, shipped: Sequence[Shipped]) -> None:
        if others := [model.path for model in models if not decoders.is_decoder(model)]:
            raise Refusal(f"{others[0]} is no language model with a cache, as {models[0].path} is.", UNRELATED)
        if (files := passages.text_files(inputs.paths)) is None or inputs.shapes or inputs.state or inputs.preprocess:
            fix = "Give text with --inputs, and lengths with --prompt-tokens and --new-tokens."
            raise Refusal(f"{Path(models[0].path).name} takes only tokens.", fix)
        pairs = list(zip(models, shipped, strict=True))
        self.decoders = [decoders.decoder_spec(*each) for each in pairs]
        self.vocabularies = [Vocabulary(plan, *each) for each in pairs]
        self.longest = min(filter(None, (decoders.context_length(*each) for each in pairs)), default=None)
        self.prompt, self.new = _lengths(inputs, self.longest)
        wanted = inputs.check_tokens or CHECK_TOKENS
        self.text, (start, ids), notes = self._encoded(files, wanted)
        self._require_known(models, ids, files)
        if len(ids) < self.prompt + self.new - len(start):
            message = f"The text has only {len(ids)} tokens, so it was repeated. A model finds that easy: give more."
            notes.append(Note("text-repeated", message))
        self.passages: Passages = passages.cut(start[: self.prompt - 1], ids, self.prompt + self.new, wanted)
        self.models = [replace(model, inputs=[TOKENS], outputs=OUTPUTS) for model in models]
        super().__init__(self.models, Inputs(), plan.seed, shipped=shipped, ready=self.passages)
        self.generated = not files and not self.text
        self.notes += notes

    def _encoded(self, files: Sequence[str], wanted: int) -> tuple[str, Encoded, list[Note]]:
        first = self.vocabularies[0]
        if any(Path(file).suffix.lower() == passages.IDS for file in files):
            return "", Encoded([], passages.read_ids(files)), []
        if not files and not first.exists:
            classes = decoders.vocabulary_size(first.model) or 2
            ids = np.random.default_rng(first.plan.seed).integers(classes, size=max(wanted, self.prompt + self.new))
            message = "No tokenizer lies beside the model, so it got random tokens. Give --tokenizer and --inputs."
            return "", Encoded([], ids.tolist()), [Note("generated-data", message)]
        text = passages.read_prose(files or [str(example.TEXT)], wanted)
        message = "It was checked on a short English text of edgeproof's. Give text like your own with --inputs."
        return text, first.encode(text), [] if files else [Note("own-text", message)]

    @staticmethod
    def _require_known(models: Sequence[Model], ids: Sequence[int], files: Sequence[str]) -> None:
        if not ids:
            raise Refusal(f"There is no text in {listing(files)}.", "Give a few paragraphs.")
        for model in models:
            if (classes := decoders.vocabulary_size(model)) and not 0 <= min(ids) <= max(ids) < classes:
                problem = f"The text has token ids from {min(ids)} to {max(ids)}, and {model.path} knows {classes:,}."
                raise Refusal(problem, "Give files of one model, with its own tokenizer.")

    def describe(self) -> str:
        return f"{self.count * (self.prompt + self.new):,} {'random ' * self.generated}tokens"

    def describe_inputs(self, variant: int) -> list[str]:
        return []

    def tokenizer_differences(self) -> dict[int, Difference]:
        """Return the differences of each other variant that has a tokenizer of its own."""
        first, text, found = self.vocabularies[0], self.text[:COMPARED_CHARACTERS], {}
        own = {k: each for k, each in enumerate(self.vocabularies) if each.shipped is not first.shipped and each.exists}
        if not text or not own or first.plan.inputs.tokenizer:
            return {}
        with ThreadPoolExecutor(2) as pool:
            encoded = {k: pool.submit(each.encode, text) for k, each in {0: first, **own}.items()}
        expected = encoded.pop(0).result()
        for variant, each in encoded.items():
            with suppress(Refusal):  # Its rows say why it cannot be loaded.
                start, ids = each.result()
                blocks = SequenceMatcher(None, expected.ids, ids, autojunk=False).get_matching_blocks
                same = len(ids) if ids == expected.ids else sum(block.size for block in blocks())
                changed = max(len(ids), len(expected.ids)) - same
                found[variant] = Difference(len(expected.ids), changed, start, expected.start)
        return found


def _lengths(inputs: Inputs, longest: int | None) -> tuple[int, int]:
    """Return the prompt's tokens and the new ones. The defaults shrink to fit a short context."""
    room = longest or 2**31
    new = inputs.new_tokens or max(min(NEW_TOKENS, room // 5, room - (inputs.prompt_tokens or 0)), 1)
    prompt = inputs.prompt_tokens or max(min(PROMPT_TOKENS, room - new), 1)
    if prompt + new > room:
        problem = f"{prompt:,} prompt tokens and {new:,} new ones do not fit the model's context of {room:,}."
        raise Refusal(problem, "Lower --prompt-tokens or --new-tokens.")
    return prompt, new


def require_fitting(plan: GroupPlan) -> None:
    """Refuse the settings that mean nothing for a language model."""
    checking = plan.checking
    given = {
        "--labels": checking.labels,
        "--expected": checking.expected,
        "--metric": checking.metric,
        "--outputs": checking.outputs,
        "--locate": checking.locate,
        f"--task {checking.task}": checking.task not in (None, "language-model"),
        "--profile": plan.timing.profile,
        "--save-inputs": plan.save_inputs,
        "a load pattern": plan.loads != Loads(duration=plan.loads.duration),
    }
    unknown = [f"--limit {name}" for name in checking.limits if name not in LIMITS]
    if flags := [*(flag for flag, value in given.items() if value), *unknown]:
        raise Refusal(
            f"A language model with a cache does not take {listing(flags)}.",
            f"Leave that out. Its limits are {listing(LIMITS)}. With --shape for each input, one step is measured.",
        )
