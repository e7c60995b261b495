"""A model's tokenizer, from its tokenizer.json or its vocab.txt, with the settings that transformers would apply."""

import json
import os
import re
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from edgeproof.errors import Refusal
from edgeproof.formats.downloads.cache import Absent, Unreachable, beside, hub_file
from edgeproof.formats.downloads.download import fetch
from edgeproof.inputs.shipped import Shipped
from edgeproof.inputs.slots import Array
from edgeproof.plugins import require_extra
from edgeproof.textfile import read_text

MOST_MIB = 256
DESCRIPTIONS = ("tokenizer.json", "vocab.txt")
SETTINGS, MODEL_SETTINGS, ADDED = "tokenizer_config.json", "config.json", "added_tokens.json"
USUAL_LIMIT = 512
LARGEST_ID = 2**23
# transformers writes 1e30 for a limit that it does not know.
NO_LIMIT = 10**9
# These number their positions from the one after the padding token's id.
OFFSET_POSITIONS = re.compile(r"roberta|camembert|mpnet|longformer|data2vec-text|xmod|luke|ibert")
# Other tokenizers have a vocab.txt too, but split words in their own way, such as those for Japanese and Vietnamese.
WORD_PIECE = re.compile(
    r"(distil|mobile|squeeze|conv|megatron-?)?bert|electra|ernie|mpnet|layoutlm|lxmert|dpr\w*", re.I
)
BERT_TOKENS = {"unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "pad": "[PAD]", "mask": "[MASK]"}
MPNET_TOKENS = {"unk": "[UNK]", "cls": "<s>", "sep": "</s>", "pad": "<pad>", "mask": "<mask>"}
NORMALIZER_KEYS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
Settings = dict[str, Any]


def _locate(named: str | None, shipped: Shipped) -> tuple[str, Path]:
    """Return the tokenizer's source and its file."""
    if named and not os.path.isdir(named):
        return named, fetch(named, shipped.progress).path
    if named:
        places = [os.path.join(named, name) for name in DESCRIPTIONS]
    else:
        # Nothing lies above a repository.
        folders = ("",) if (hub := hub_file(shipped.source)) and "/" not in hub.path else ("", "../")
        places = [beside(shipped.source, folder + name) for folder in folders for name in DESCRIPTIONS]
    for place in places:
        with suppress(Absent, Unreachable):
            if (file := fetch(place, shipped.progress).path).is_file():
                return place, file
    where = f"in {named}" if named else f"beside {shipped.source}"
    raise Refusal(f"Text needs a tokenizer, and none lies {where}.", "Give --tokenizer tokenizer.json, or vocab.txt.")


def find_tokenizer(named: str | None, shipped: Shipped) -> Path:
    """Return the tokenizer that was named, or the one that exporters leave beside the model or a folder above it."""
    return _locate(named, shipped)[1]


def tokenizer_files(named: str | None, shipped: Shipped) -> list[Path]:
    """Return the tokenizer's file, and then the files of settings that lie beside it."""
    source, file = _locate(named, shipped)
    own = Shipped(source, shipped.progress)
    return [file, *filter(None, (own.file(SETTINGS), own.file(MODEL_SETTINGS), _added_file(own, file)))]


def _added_file(own: Shipped, tokenizer: Path) -> Path | None:
    with suppress(Refusal):
        if _is_word_list(tokenizer) and (file := fetch(beside(own.source, ADDED), own.progress).path).is_file():
            return file
    return None


def _is_word_list(file: Path) -> bool:
    return file.suffix.lower() == ".txt"


class _Fit(NamedTuple):
    length: int
    pad_id: int
    # The end at which a longer text is cut.
    direction: str


class _Encoder:
    def __init__(self, library: Any, description: str) -> None:
        self._library, self.tokenizer = library, library.Tokenizer.from_str(description).compile()

    def encode(self, texts: Sequence[str], special: bool, fit: _Fit | None) -> Any:
        return self.tokenizer.encode(
            texts[0] if len(texts) == 1 else tuple(texts),
            add_special_tokens=special,
            padding=fit and self._library.Padding(length=fit.length, pad_id=fit.pad_id),
            truncation=fit and self._library.Truncation(fit.length, direction=fit.direction),
        )


class _EncoderBeforeVersion1:
    """For the versions of tokenizers that transformers requires. They keep padding and truncation as state."""

    def __init__(self, library: Any, description: str) -> None:
        self.tokenizer, self._lock = library.Tokenizer.from_str(description), threading.Lock()

    def encode(self, texts: Sequence[str], special: bool, fit: _Fit | None) -> Any:
        with self._lock:
            self.tokenizer.no_padding()
            self.tokenizer.no_truncation()
            if fit and fit.length >= self.tokenizer.num_special_tokens_to_add(len(texts) > 1):
                self.tokenizer.enable_padding(length=fit.length, pad_id=fit.pad_id)
                self.tokenizer.enable_truncation(fit.length, direction=fit.direction)
            return self.tokenizer.encode(*texts, add_special_tokens=special)


class Tokenizer:
    """Turns a text, or a pair of texts, into what the model takes. It pads and truncates only when asked to."""

    def __init__(self, named: str | None, shipped: Shipped) -> None:
        source, self.file = _locate(named, shipped)
        library = require_extra("tokenizers", "text", "Reading text")
        own = Shipped(source, shipped.progress)
        settings, model = own.config(SETTINGS), shipped.config(MODEL_SETTINGS) or own.config(MODEL_SETTINGS)
        self.first_position = _first_position(model)
        self.limit, self.limit_reason = _limit(settings, model)
        self.cuts_start = settings.get("truncation_side") == "left"
        text = _read(self.file)
        try:
            if _is_word_list(self.file):
                added = json.loads(_read(file)) if (file := _added_file(own, self.file)) else {}
                description = _word_piece(self.file, text, settings, model, added)
            else:
                description = json.loads(text)
            _require_small_ids(description)
            _apply(settings, description)
            kind = _Encoder if hasattr(library, "CompiledTokenizer") else _EncoderBeforeVersion1
            self._encoder = kind(library, json.dumps(description))
        except Refusal:
            raise
        except Exception as error:  # The library raises nothing narrower.
            raise self._refusal(error) from None
        fillers = (_token(settings.get("pad_token")), "<pad>", "[PAD]", _token(settings.get("eos_token")))
        known = (self._encoder.tokenizer.token_to_id(each) for each in fillers if each)
        stated = (description.get("padding") or {}).get("pad_id")
        self._pad = next((k for k in (stated, *known) if k is not None), 0)

    def _refusal(self, error: Exception) -> Refusal:
        return Refusal(f"{self.file} is not a tokenizer for this text: {error}.", "Give the model's tokenizer.json.")

    def _encode(self, texts: Sequence[str], special: bool, fit: _Fit | None) -> Any:
        try:
            return self._encoder.encode(texts, special, fit)
        except Exception as error:
            raise self._refusal(error) from None

    def ids(self, *texts: str, special: bool = True) -> list[int]:
        return list(self._encode(texts, special, None).ids)

    def text(self, ids: Sequence[int]) -> str:
        return str(self._encoder.tokenizer.decode(list(ids), skip_special_tokens=False))

    def fitted(self, texts: Sequence[str], length: int) -> dict[str, Array]:
        """Return each part of the encoding, padded or truncated to this length."""
        encoding = self._encode(texts, True, _Fit(length, self._pad, "left" if self.cuts_start else "right"))
        parts = {part: np.array(getattr(encoding, part)) for part in ("ids", "attention_mask", "type_ids")}
        if len(parts["ids"]) != length:
            raise Refusal(f"{length} tokens leave no room for text beside the special ones.", "Check --shape.")
        return parts | {"positions": self.first_position + np.arange(length)}


def _read(file: Path) -> str:
    """Return a tokenizer's text. Carriage returns and byte order marks can be among its tokens, so they stay."""
    with suppress(OSError, UnicodeDecodeError):
        if file.stat().st_size <= MOST_MIB * 2**20:
            return file.read_bytes().decode("utf-8-sig")
    return read_text(file, MOST_MIB)


def _token(value: object) -> str | None:
    """Return a special token, which settings give as a string or as an object."""
    content = value.get("content") if isinstance(value, dict) else value
    return content if isinstance(content, str) else None


def _first_position(model: Settings) -> int:
    if not OFFSET_POSITIONS.search(str(model.get("model_type"))):
        return 0
    pad = model.get("pad_token_id")
    return (pad if isinstance(pad, int) else 1) + 1


def _limit(settings: Settings, model: Settings) -> tuple[int, str]:
    """Return the most tokens that the model takes, and where that comes from."""
    if isinstance(model.get("text_config"), dict):  # Such as CLIP's.
        model = model["text_config"]
    stated = [
        (settings.get("model_max_length", settings.get("max_len")), 0, SETTINGS),
        (model.get("max_position_embeddings", model.get("n_positions")), _first_position(model), MODEL_SETTINGS),
    ]
    limits = [
        (int(size) - offset, f"the limit in {file}")
        for size, offset, file in stated
        if isinstance(size, int | float) and offset < size < NO_LIMIT
    ]
    return min(limits, key=lambda each: each[0], default=(USUAL_LIMIT, "the usual limit, as the model states none"))


def _require_small_ids(description: Settings) -> None:
    """The library makes a table as long as the largest id, and ends the whole process if that does not fit."""
    vocabulary = description["model"].get("vocab") if isinstance(description.get("model"), dict) else None
    ids = list(vocabulary.values()) if isinstance(vocabulary, dict) else []
    ids += [token.get("id") for token in description.get("added_tokens") or ()]
    largest = max((each for each in ids if isinstance(each, int)), default=0)
    if largest > LARGEST_ID:
        raise ValueError(f"it gives a token the id {largest}, which is beyond any vocabulary")


def _apply(settings: Settings, description: Settings) -> None:
    """Let tokenizer_config.json overrule the description, as it does in transformers."""
    normalizer, splitter = description.get("normalizer") or {}, description.get("pre_tokenizer") or {}
    if normalizer.get("type") == "BertNormalizer":
        normalizer |= {ours: settings[theirs] for theirs, ours in NORMALIZER_KEYS.items() if theirs in settings}
    if splitter.get("type") == "ByteLevel" and isinstance(settings.get("add_prefix_space"), bool):
        splitter["add_prefix_space"] = settings["add_prefix_space"]


def _word_piece(file: Path, text: str, settings: Settings, model: Settings, added: dict[str, int]) -> Settings:
    """Return the tokenizer.json that BERT's list of word pieces stands for."""
    stated = settings.get("tokenizer_class") or model.get("tokenizer_class") or model.get("model_type") or "bert"
    kind = re.sub(r"Tokenizer(Fast)?$", "", stated).lower()
    vocabulary = {piece: number for number, piece in enumerate(re.split(r"\r?\n", text.rstrip("\r\n")))}
    usual = MPNET_TOKENS if kind == "mpnet" else BERT_TOKENS
    tokens = {role: _token(settings.get(f"{role}_token")) or token for role, token in usual.items()}
    is_plain = (
        WORD_PIECE.fullmatch(kind) and settings.get("do_basic_tokenize", True) and not settings.get("never_split")
    )
    if not is_plain or any(tokens[role] not in vocabulary for role in ("unk", "cls", "sep")):
        raise Refusal(
            f"{file} is not the vocabulary of a plain WordPiece tokenizer, such as BERT's.",
            "Give the model's tokenizer.json with --tokenizer, or tokenize with --preprocess.",
        )
    special = {token: vocabulary[token] for token in tokens.values() if token in vocabulary}
    flags = {"single_word": False, "lstrip": False, "rstrip": False}
    extra = {
        number: {"content": token, "normalized": token not in special, "special": token in special, **flags}
        for token, number in (added | special).items()
    }
    for number, token in (settings.get("added_tokens_decoder") or {}).items():
        extra[int(number)] = {"normalized": False, "special": False, **flags, **token}
    ends = {role: [tokens[role], vocabulary[tokens[role]]] for role in ("cls", "sep")}
    # Without any settings, only the vocabulary shows whether the model knows capitals.
    lowercase = bool(settings) or not any(piece.istitle() and piece.isascii() for piece in vocabulary)
    return {
        "version": "1.0",
        "added_tokens": [token | {"id": number} for number, token in sorted(extra.items())],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": None,
            "lowercase": lowercase,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": (
            {"type": "RobertaProcessing", "trim_offsets": True, "add_prefix_space": False, **ends}
            if kind == "mpnet"
            else {"type": "BertProcessing", **ends}
        ),
        "model": {
            "type": "WordPiece",
            "vocab": vocabulary,
            "unk_token": tokens["unk"],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
    }
