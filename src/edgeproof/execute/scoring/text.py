"""Score recognizers, taggers and language models against their labels."""

import re
import string
import unicodedata
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from rapidfuzz.distance import Prefix

from edgeproof.checks.tasks.sequences import Ctc, LanguageModel, TokenClassification
from edgeproof.checks.values import Array, Outputs, Padding, token_input
from edgeproof.errors import Refusal, listing, suggest
from edgeproof.execute.context import Context
from edgeproof.execute.scoring.base import (
    NOTHING,
    Metrics,
    Scorer,
    Words,
    adopt_names,
    batch_size,
    f1_metrics,
    first_sequence,
    input_vocabulary,
    vocabularies,
)
from edgeproof.inputs.labels.names import Spelling, ctc_symbols, paddle_characters, read_vocabulary
from edgeproof.inputs.labels.texts import first_tokens, read_texts, read_word_tags
from edgeproof.inputs.shipped import Shipped
from edgeproof.inputs.tables import whole_number
from edgeproof.inputs.text import Sentences
from edgeproof.notes import Note

# Character and word error rates of a recognizer.

# A guessed vocabulary is confirmed when the baseline's CER with it is at most this.
CONFIRMING_CER = 0.2
CHARACTERS_OF_CONTEXT = 60
FIX = "Give the model's dictionary with --label-names: one symbol a line, in the model's order, or its vocab.json."


class CtcScorer(Scorer[str, list[int]]):
    metric = "cer"
    nothing = "no text"
    has_words = True

    def __init__(self, context: Context, task: Ctc, first: list[Outputs]) -> None:
        super().__init__(context)
        self._task, self._batch = task, batch_size(self.group)
        self._symbols: list[str] | None = None
        for entries in _dictionaries(context):
            if symbols := ctc_symbols(entries, task.classes, task.usual):
                self._symbols = symbols
                break
            if given := self.group.plan.checking.label_names:
                raise Refusal(f"{given} has {len(entries)} symbols, but the model has {task.classes} classes.", FIX)
        if self.labels.form:
            texts = [text if text is None else _tidy(text) for text in read_texts(self.labels)]
            if not texts:
                raise Refusal(f"{self.labels.source} holds numbers, and the task is ctc.", "Give each sample's text.")
            self.take(texts)
            self._symbols = self._symbols or self._confirmed(sorted(set("".join(filter(None, texts)))), first)
            self._match_case(self._symbols)

    def _confirmed(self, characters: list[str], first: list[Outputs]) -> list[str]:
        """Return an obvious vocabulary with which the baseline reads the first samples as they are labelled."""
        task, digits = self._task, string.digits
        answers = {k: self.answer(outputs, Padding()) for k, outputs in enumerate(first) if k in self.truth}
        for guess in (characters, digits, digits + string.ascii_lowercase, digits + string.ascii_uppercase):
            symbols = ctc_symbols(guess, task.classes, task.usual) if len(guess) == task.classes - 1 else None
            if symbols is None:
                continue
            counts = [_counts(self.truth[k], _text(answer, symbols)) for k, answer in answers.items()]
            edits, length = (sum(each[k] for each in counts) for k in (0, 1))
            if length and edits <= CONFIRMING_CER * length:
                message = (
                    f"The model has no vocabulary, so it is taken to be {''.join(guess)!r}, with which the baseline "
                    f"misreads {edits} of the first {length} characters. --label-names gives another."
                )
                self.labels.notes.append(Note("labels", message))
                return symbols
        raise Refusal(f"The texts in {self.labels.source} need the vocabulary of the {task.classes} classes.", FIX)

    def _match_case(self, symbols: list[str]) -> None:
        """Convert the labels to the vocabulary's case, if it has only one. Such a model cannot be wrong about case."""
        letters = "".join(symbol for symbol in symbols if not symbol.startswith(("<", "[")))
        if letters.isupper() or letters.islower():
            folded = {k: text.upper() if letters.isupper() else text.lower() for k, text in self.truth.items()}
            if folded != self.truth:
                self.labels.notes.append(Note("labels", "The vocabulary has only one case, so case is ignored."))
            self.truth = folded

    def answer(self, outputs: Outputs, padding: Padding) -> list[int]:
        return self._task.decode(first_sequence(outputs, self._batch))

    def in_words(self, sample: int, before: list[int], after: list[int], padding: Padding) -> Words:
        old, new = _text(before, self._symbols), _text(after, self._symbols)
        # Of a long text, the part where the two begin to differ.
        start = max(0, Prefix.similarity(old, new) - CHARACTERS_OF_CONTEXT)

        def shown(text: str) -> str:
            return f"...{text[start:]}" if start else text or NOTHING

        return shown(old), shown(new), shown(self.truth[sample]) if sample in self.truth else None

    def tally(self, sample: int, answer: list[int], padding: Padding) -> Sequence[float]:
        return _counts(self.truth[sample], _text(answer, self._symbols))

    def metrics(self, total: Array) -> Metrics | None:
        edits, characters, word_edits, words, exact, samples = total
        return {"cer": edits / characters, "wer": word_edits / words, "exact": exact / samples} if words else None

    def loss(self, row: int, without: int | None, before: Metrics, after: Metrics) -> float:
        return after["cer"] - before["cer"]

    def step(self) -> float:
        return 1 / sum(map(len, self.truth.values()))


def _dictionaries(context: Context) -> Iterator[list[str]]:
    """Yield what may be a recognizer's symbols."""
    yield from vocabularies(context)
    if file := Shipped(context.group.sources[0][1].source, context.progress).file("inference.yml"):
        yield paddle_characters(file)


def _tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def _text(answer: list[int], symbols: list[str] | None) -> str:
    return " ".join(map(str, answer)) if symbols is None else _tidy("".join(symbols[number] for number in answer))


def _counts(truth: str, text: str) -> list[int]:
    """Return the edits and the length in characters, the same in words, whether it is exact, and 1 for the sample."""
    import jiwer

    errors = jiwer.process_characters(truth, text), jiwer.process_words(truth, text)
    characters, words = (each.substitutions + each.deletions + each.insertions for each in errors)
    return [characters, len(truth), words, len(truth.split()), truth == text, 1]


# A language model's first changed next token, after a little of its context.

TOKENS_OF_CONTEXT = 6


class LanguageScorer(Scorer[None, list[int]]):
    has_words = True

    def __init__(self, context: Context, task: LanguageModel, first: list[Outputs]) -> None:
        super().__init__(context)
        self._task = task
        # A model's table is often padded to a round size, so it may have a few more rows than the vocabulary.
        fitting = (entries for entries in vocabularies(context) if abs(len(entries) / task.classes - 1) <= 0.1)
        self._spelling = Spelling(next(fitting, []))

    def answer(self, outputs: Outputs, padding: Padding) -> list[int]:
        return list(self._task.decode(padding.cut(outputs)).tolist())

    def in_words(self, sample: int, before: list[int], after: list[int], padding: Padding) -> Words:
        place = next((k for k, pair in enumerate(zip(before, after, strict=False)) if pair[0] != pair[1]), 0)
        tokens = [] if padding.tokens is None else padding.tokens.ravel().tolist()
        # A model that scores only its last positions has seen the tokens before them.
        end = max(0, len(tokens) - len(before) + place + 1)
        start = max(0, end - TOKENS_OF_CONTEXT)
        context = ("..." if start else "") + self._spelling.text(tokens[start:end]).lstrip()
        old, new = (self._spelling.text(answer[place : place + 1]) or NOTHING for answer in (before, after))
        return f"{context}[{old}]", f"[{new}]", None


# Entity F1 of a tagger: an entity counts only with the right type, start and end.

IGNORED = -100
PREFIXED = re.compile(r"([BIESLU])-(.+)")
# Each tag that counts, with its token's place in the padded input.
Tags = list[tuple[int, str]]


def entities(tags: Sequence[str], spans: bool = True) -> set[tuple[str, int, int]]:
    """Return each entity's type, first and last place, as conlleval reads them. Without `spans`, each tag is one."""
    found: list[tuple[str, int, int]] = []
    unfinished = None
    for place, tag in enumerate(tags):
        prefix, kind = _parts(tag)
        if spans and kind == unfinished and prefix in "IEL":
            found[-1] = (kind, found[-1][1], place)
        elif tag != "O":
            found.append((kind, place, place))
        unfinished = kind if tag != "O" and prefix in "BI" else None
    return set(found)


def _parts(tag: str) -> tuple[str, str]:
    return (match[1], match[2]) if (match := PREFIXED.fullmatch(tag)) else ("I", tag)


class TokenScorer(Scorer[Tags, Array]):
    metric = "f1"
    nothing = "no entity"
    has_words = True

    def __init__(self, context: Context, task: TokenClassification, first: list[Outputs]) -> None:
        super().__init__(context)
        self._task, self._batch = task, batch_size(self.group)
        sources = (source for slot in self.group.feed.slots for source in slot.column.sources)
        self._sentences = next((source for source in sources if isinstance(source, Sentences)), None)
        tokenizer = self._sentences.tokenizer if self._sentences else None
        entries = input_vocabulary(context)
        self._spelling = Spelling(read_vocabulary(str(tokenizer.file)) if tokenizer and not entries else entries)
        adopt_names(context, task.classes)
        names = self.labels.names_for(task.classes)
        self._names = names or [f"tag {number}" for number in range(task.classes)]
        # Parts of speech form no spans.
        self._spans = any(name == "O" or PREFIXED.fullmatch(name) for name in names)
        self._entities: dict[int, int] = {}
        if not self.labels.form:
            return
        if not names:
            raise Refusal(
                f"The tags in {self.labels.source} need the names of the model's {task.classes} classes.",
                "Give them in the model's order, as O, B-PER, I-PER..., or its config.json, with --label-names.",
            )
        grid = self.labels.grid
        if grid and (self.labels.form == "an array" or any(IGNORED in row for row in grid.given)):
            self.take([None if row is None else self._of_tokens(k, row) or None for k, row in enumerate(grid.rows)])
        else:
            self.take(self._of_words())

    def _length(self, sample: int) -> int | None:
        """Return how many tokens the model gets for one of the samples that were given, if it takes tokens."""
        feed, inputs = self.group.feed, self.group.models[0].inputs
        if (ids := token_input(inputs)) is None:
            return None
        shapes = [value.shape for value in feed.tensors(sample)[0]] if feed.shapes_vary else feed.shapes(0)
        return int(shapes[inputs.index(ids)][-1])

    def _of_tokens(self, sample: int, row: Array) -> Tags:
        length = self._length(sample)
        # One array holds rows of one length, so those of shorter samples are filled up.
        if row.ndim == 1 and length and self.group.feed.shapes_vary and (row[length:] == IGNORED).all():
            row = row[:length]
        if row.ndim != 1 or (length and len(row) != length) or (row != np.rint(row)).any():
            raise Refusal(
                f"{self.labels.source} does not hold a tag for each of the {length or 'input'} tokens of a sample.",
                f"Save a class's number for each token, with {IGNORED} for padding and for tokens that do not count.",
            )
        return [(place, self._named(int(number))) for place, number in enumerate(row) if number != IGNORED]

    def _named(self, number: int) -> str:
        self.labels.require_class(number, self._task.classes)
        return self._names[number]

    def _of_words(self) -> list[Tags | None]:
        """Return each sentence's tags, with each word's at its first token. Words that were cut off do not count."""
        labels, sentences = self.labels, self._sentences
        if sentences is None or (tokenizer := sentences.tokenizer) is None:
            raise Refusal(
                f"{labels.source} is read as a tag for each word, but the samples are no sentences with a tokenizer.",
                f"Give text with --inputs, or an array with a tag for each token and {IGNORED} for the rest.",
            )
        tagged = labels.tags or read_word_tags(labels.source, labels.samples)
        if all(word.tag not in self._names and word.tag.isdecimal() for words in tagged for word in words):
            message = (
                f"The tags are numbers, and are read in the model's order: {listing(self._names, 12)}. "
                "If the data set numbers them otherwise, write their names instead."
            )
            labels.notes.append(Note("labels", message))
        encode = partial(tokenizer.ids, special=False)
        truth: list[Tags | None] = []
        for (sentence, *_), words in zip(sentences.texts, tagged, strict=True):
            bare, whole = encode(sentence), tokenizer.ids(sentence)
            added = len(whole) - len(bare)
            before = next((k for k in range(added) if whole[k : k + len(bare)] == bare), added)
            kept = min(len(bare), sentences.limit - added)
            lost = len(bare) - kept if tokenizer.cuts_start else 0
            starts = (start - lost for start in first_tokens(sentence, words, encode))
            tags = [(start, self._known(word.tag)) for start, word in zip(starts, words, strict=True)]
            truth.append([(before + start, tag) for start, tag in tags if 0 <= start < kept] or None)
        return truth

    def _known(self, tag: str) -> str:
        if (number := whole_number(tag)) is not None and tag not in self._names:
            return self._named(number)
        if tag not in self._names and all(_parts(tag)[1] != _parts(name)[1] for name in self._names):
            raise Refusal(
                f"{self.labels.source} has the tag {tag!r}, which the model lacks.", suggest(tag, self._names)
            )
        return tag

    def answer(self, outputs: Outputs, padding: Padding) -> Array:
        """Return the class of each token of the padded input, with -1 for the padding."""
        classes = self._task.decode(first_sequence(outputs, self._batch))
        if padding.real is None:
            return classes
        return np.where(padding.real[0], classes, -1) if len(classes) == padding.real.shape[1] else classes

    def _tag(self, answer: Array, place: int) -> str:
        return self._names[answer[place]] if place < len(answer) and answer[place] >= 0 else NOTHING

    def in_words(self, sample: int, before: Array, after: Array, padding: Padding) -> Words:
        tokens = [] if padding.ids is None else padding.ids[0].tolist()
        places = [k for k in range(len(before)) if self._tag(before, k) != self._tag(after, k)]
        words = {k: self._spelling.word_at(tokens, k) if k < len(tokens) else f"token {k}" for k in places}

        def shown(tags: dict[int, str]) -> str:
            return " ".join(dict.fromkeys(f"{words[k]}/{tags[k]}" for k in places if k in tags))

        old, new = (shown({k: self._tag(answer, k) for k in places}) for answer in (before, after))
        return old, new, shown(dict(self.truth.get(sample, []))) or None

    def tally(self, sample: int, answer: Array, padding: Padding) -> Sequence[float]:
        real = None if padding.real is None else padding.real[0]
        counted = [(place, tag) for place, tag in self.truth[sample] if real is None or real[place : place + 1].any()]
        true = entities([tag for _, tag in counted], self._spans)
        found = entities([self._tag(answer, place) for place, _ in counted], self._spans)
        self._entities[sample] = len(true)
        return [len(true & found), len(true), len(found), true == found, 1]

    def metrics(self, total: Array) -> Metrics | None:
        return f1_metrics(total)

    def step(self) -> float:
        return 1 / sum(self._entities.values())
