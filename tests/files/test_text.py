"""Text as people save it, the tokens that it becomes, and the labels beside it."""

import json
import subprocess
import sys
from pathlib import Path

import builders
import numpy as np
import pytest
from helpers import checked, feed, notes, refusal, saved, verdicts
from PIL import Image

from edgeproof.execute.lab.packing import Finder, Packing
from edgeproof.inputs.labels import read_labels
from edgeproof.inputs.labels.names import read_vocabulary
from edgeproof.inputs.labels.texts import read_label_sets
from edgeproof.inputs.text_files import read_text_file
from edgeproof.progress import no_progress
from edgeproof.schema.plan import Checking, GroupPlan, Inputs, Plan

PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "good", "bad", "film", "##s", "par", "##is", "ann", ","]
CLS, SEP, GOOD, BAD, FILM, PLURAL = range(2, 8)


def written(name, content):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return name


def classifier(name="m.onnx", length="n"):
    """Positive where "good" is commoner than "bad"."""
    written("vocab.txt", "\n".join(PIECES) + "\n")
    table = np.zeros((len(PIECES), 2), np.float32)
    table[BAD, 0], table[GOOD, 1], table[CLS, 0] = 2, 2, 1
    inputs = ", ".join(f"int64[1,{length}] {each}" for each in ("input_ids", "attention_mask", "token_type_ids"))
    text = f"""({inputs}) => (float[1,2] logits) {{
        each = Gather(table, input_ids)
        logits = ReduceSum<keepdims = 0>(each, axis)
    }}"""
    return builders.onnx_model(name, text, table=table, axis=np.int64([1]))


def tagger():
    written("vocab.txt", "\n".join(PIECES))
    written("config.json", {"id2label": {0: "O", 1: "B-LOC", 2: "B-PER"}})
    tags = [{"par": 1, "ann": 2}.get(piece, 0) for piece in PIECES]
    text = "(int64[1,n] input_ids) => (float[1,n,3] logits) { logits = Gather(table, input_ids) }"
    return builders.onnx_model("tagger.onnx", text, table=np.float32(np.eye(3)[tags] * 9))


def parts(fed, position=0):
    return [fed.sample(k)[0][position][0].tolist() for k in range(fed.count)]


def test_each_sentence_has_its_own_length():
    fed = feed(classifier(), paths=written("s.txt", "Good\nbad FILMS\n"))
    assert parts(fed) == [[CLS, GOOD, SEP], [CLS, BAD, FILM, PLURAL, SEP]]
    assert parts(fed, 1) == [[1] * 3, [1] * 5]
    assert fed.slots[0].baseline.varying == {1: (3, 5)}


def test_a_fixed_variant_or_a_shape_pads_them_all():
    path = written("s.txt", "good\nbad films\n")
    fixed = feed(classifier(), classifier("fixed.onnx", 4), paths=path)
    for fed in (fixed, feed(classifier(), paths=path, shapes={"input_ids": (1, 4)})):
        assert parts(fed) == [[CLS, GOOD, SEP, 0], [CLS, BAD, FILM, SEP]]
        assert "1 of 2 texts was cut to 4 tokens" in notes(fed)["inputs-cut"]


@pytest.mark.parametrize(
    ("settings", "model", "limit"),
    [
        ({}, {}, 512),
        ({"model_max_length": 6}, {"max_position_embeddings": 8}, 6),
        ({"max_len": 7}, {}, 7),
        ({"model_max_length": 1e30}, {"max_position_embeddings": 550}, 550),
        ({"tokenizer_class": "BertTokenizer"}, {"max_position_embeddings": 10, "model_type": "roberta"}, 8),
    ],
)
def test_a_long_text_is_cut_at_the_models_limit(settings, model, limit):
    written("tokenizer_config.json", settings)
    written("config.json", model)
    fed = feed(classifier(), paths=written("s.txt", "good " * 600))
    assert parts(fed) == [[CLS, *[GOOD] * (limit - 2), SEP]]
    assert f"cut to {limit} tokens" in notes(fed)["inputs-cut"]


def test_stored_padding_and_truncation_are_ignored():
    model = {"type": "WordLevel", "vocab": {piece: k for k, piece in enumerate(PIECES)}, "unk_token": "[UNK]"}
    padding = {"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "[PAD]"}
    stored = {"padding": padding, "truncation": {"max_length": 1, "strategy": "LongestFirst", "stride": 0}}
    written("tokenizer.json", {"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": model, **stored})
    assert parts(feed(classifier(), paths=written("s.txt", "good film"))) == [[GOOD, FILM]]


def test_a_word_list_follows_its_settings():
    model, path = classifier(), written("s.txt", "Good good")
    written("tokenizer_config.json", {"do_lower_case": False})
    assert parts(feed(model, paths=path)) == [[CLS, 1, GOOD, SEP]]
    written("tokenizer_config.json", {"tokenizer_class": "BertJapaneseTokenizer"})
    assert "plain WordPiece" in refusal(feed, model, paths=path)


@pytest.mark.parametrize("header", ["hypothesis,premise", "Sentence 2,Sentence 1", "context,question", "passage,query"])
def test_a_pair_gets_the_template_and_its_type_ids(header):
    fed = feed(classifier(), paths=written("s.csv", f"{header}\nbad film,good\n"))
    assert (parts(fed), parts(fed, 2)) == ([[CLS, GOOD, SEP, BAD, FILM, SEP]], [[0, 0, 0, 1, 1, 1]])
    assert "pair of `{1}` and `{0}`".format(*header.split(",")) in notes(fed)["text"]


TEXTS = ['a good, "good" film', "good/bad m.onnx", "# bad film", "# bad film"]
QUOTED = '"a good, ""good"" film"'
ROWS = [QUOTED, *TEXTS[1:]]


def table(header, row, texts=ROWS, labels="1001"):
    return header + "".join(row.format(k=k, text=t, label=labels[k]) + "\n" for k, t in enumerate(texts))


FORMS = {
    "plain.csv": table("text,label\n", "{text},{label}"),
    "bare.csv": table("", "{text},{label}"),
    "first.csv": table("", "{label},{text}"),
    "excel.csv": table("\ufeffsep=;\r\nMy data;\r\n;\r\nLabel;Review\r\n", "{label};{text}\r"),
    "german.csv": table("Kommentar;Wert\n", "{text};{label}"),
    "pandas.csv": table(",sentence,label\n", "{k},{text},{label}.0"),
    "unnamed.csv": table(",0,1\n", "{k},{text},{label}"),
    "more.csv": table("id,author,text,label_text,label\n", "{k},A. N. Other,{text},whatever,{label}"),
    "glue.tsv": table("sentence\tlabel\n", "{text} \t{label}", TEXTS),
    "quoted.tsv": table("", "{text}\t{label}"),
    "tabs.txt": table("", "{text}\t{label}", TEXTS),
    "lines.jsonl": "\n".join(json.dumps({"label": int(y), "text": x}) for x, y in zip(TEXTS, "1001", strict=True)),
    "list.json": [{"idx": k, "sentence": x, "label": k in (0, 3)} for k, x in enumerate(TEXTS)],
    "columns.json": {"text": dict(enumerate(TEXTS)), "label": dict(enumerate([1, 0, 0, 1]))},
}


@pytest.mark.parametrize("name", FORMS)
def test_a_table_gives_its_texts_and_their_labels(name):
    file = read_text_file(written(name, FORMS[name]))
    assert [file.texts(row) for row in file.rows] == [(text,) for text in TEXTS]
    assert read_labels(Checking(labels=name), TEXTS, []).numbered(2)[0] == [1, 0, 0, 1]


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("s.csv", 'text,label\n"good\r\n\r\nfilm",1\n,0\nbad,0\n', ["good\n\nfilm", "bad"]),
        ("s.csv", "text\ngood, good\nbad, bad\n", ["good, good", "bad, bad"]),
        ("s.csv", 'a good review\n"bad, bad"\nso, so\n', ["a good review", "bad, bad", "so, so"]),
        ("s.tsv", '"good film\t1\nbad film"\t0\n', ['"good film', 'bad film"']),
        ("s.txt", "text\ngood,1\n", ["text", "good,1"]),
    ],
)
def test_quotes_and_commas_stay_in_the_text(name, content, texts):
    fed = feed(classifier(), paths=written(name, content))
    assert list(map(fed.name, range(fed.count))) == texts


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("left,right,label\nthis is a good film,this is a bad film,1\n", "could be `left`, `right`"),
        ("text,label\ngood, very good,1\n", "line 2 has 3 cells"),
        ("good, very good,1\nbad film,0\nbad films,0\n", "line 1 has 3 cells"),
        ('text,label\nbad,0\n"good,1\n', "line 3 has a quote"),
        ("1,2\n3,4\n", "only numbers"),
        ("text,first,second\ngood,3,1\nbad,4,0\n", "labels of s.csv could be `first`, `second`"),
        ("text\ngood\n", "no labels beside them"),
    ],
)
def test_an_unclear_table_is_refused(content, words):
    assert words in refusal(checked, classifier(), inputs=written("s.csv", content), labels="s.csv")


def test_labels_are_the_names_in_the_config():
    written("config.json", {"id2label": {0: "NEGATIVE", 1: "POSITIVE"}})
    path = written(
        "s.csv", table("text,label\n", "{text},{label}", labels=["POSITIVE", "negative", "Negative", "positive"])
    )
    result = checked(classifier(), inputs=path, labels=path, on="ort:cpu")
    assert (verdicts(result), result.rows[0].accuracy.top1) == (["pass"], 0.75)
    assert notes(result.groups[0])["text"] == "The text is `text` of s.csv."


def test_labels_find_their_sentences_in_any_order():
    path = written("l.csv", "text,label\nbad film,0\nother,0\ngood film,1\n")
    assert read_labels(Checking(labels=path), ["good film", "new", "bad film"], []).numbered(2)[0] == [1, None, 0]


def test_columns_of_flags_are_several_labels():
    path = written("l.csv", "id,comment_text,rude,long\na7,bad film,1,1\nb9,good,0,0\n")
    labels = read_labels(Checking(labels=path), ["bad film", "good"], [])
    assert (labels.tasks[0], labels.grid.headings) == ("multilabel", ["rude", "long"])
    assert np.array(labels.grid.rows).tolist() == [[1, 1], [0, 0]]


def test_a_table_beside_other_inputs_is_not_read_as_text():
    written("texts/labels.csv", "label\n1\n")
    written("texts/s.txt", "good")
    assert parts(feed(classifier(), paths="texts")) == [[CLS, GOOD, SEP]]
    written("photos/labels.csv", "text,label\nphotos/a.png,1\n")
    Image.new("RGB", (4, 4)).save("photos/a.png")
    fed = feed(builders.identity("i.onnx", "1,3,8,8"), paths="photos")
    assert (fed.count, fed.name(0)) == (1, str(Path("photos/a.png")))


WORDS, TAGS = [["Paris", ",", "Ann"], ["good", "Ann"]], [["B-LOC", "O", "B-LOC"], ["O", "B-PER"]]
CONLL = "-DOCSTART- -X- O\n\nParis NNP B-LOC\n, , O\nAnn NNP B-LOC\n\ngood JJ O\nAnn NNP I-PER\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("s.conll", CONLL),
        ("s.txt", CONLL.replace(" ", "\t")),
        (
            "s.jsonl",
            "\n".join(
                json.dumps({"tokens": w, "ner_tags": t}) for w, t in zip(WORDS, [[1, 0, 1], [0, 2]], strict=True)
            ),
        ),
        ("s.csv", "tokens,ner_tags\n" + "".join(f'"{w}","{np.array(t)}"\n' for w, t in zip(WORDS, TAGS, strict=True))),
    ],
)
def test_a_tagger_takes_words_and_tags_from_one_file(name, content):
    accuracy = checked(tagger(), inputs=written(name, content), labels=name, on="ort:cpu").rows[0].accuracy
    assert (accuracy.f1, accuracy.exact) == (pytest.approx(2 / 3), 0.5)


def test_tags_by_token_are_filled_up_to_the_longest_sentence():
    model, path = tagger(), written("s.txt", "Paris Ann\nAnn\n")
    labels = saved("l.npy", [[-100, 1, -100, 1, -100], [-100, 2, -100, -100, -100]])
    assert checked(model, inputs=path, labels=labels, on="ort:cpu").rows[0].accuracy.f1 == pytest.approx(2 / 3)
    labels = saved("l.npy", [[-100, 1, -100, 1, -100], [-100, 2, -100, 1, -100]])
    assert "each of the 3 tokens" in refusal(checked, model, inputs=path, labels=labels, on="ort:cpu")


def test_a_recognizer_reads_its_characters_from_inference_yml():
    written(
        "inference.yml", "PostProcess:\n  name: CTCLabelDecode\n  character_dict:\n  - '0'\n  - ~\n  - \u3000\n  - n\n"
    )
    assert read_vocabulary("inference.yml") == ["0", "~", "\u3000", "n"]
    steps = saved("x.npy", np.float32(np.eye(6)[[[1, 0, 2, 5, 4, 4, 0, 0]]]))
    model = builders.identity("m.onnx", "1,8,6")
    result = checked(model, inputs=steps, labels=written("l.txt", "0~ 0\n"), task="ctc", on="ort:cpu")
    assert result.rows[0].accuracy.cer == 0.25


def test_a_job_for_a_cluster_takes_the_tokenizer_with_its_settings():
    model = classifier("export/m.onnx")
    written("tokenizer_config.json", {"do_lower_case": False})
    group = GroupPlan(variants=(model,), inputs=Inputs((written("s.csv", "text\ngood\n"),)))
    places = {place for parcel in Packing(Plan((group,)), Finder(no_progress)).parcels for place, _ in parcel}
    assert places >= {str(Path("export", name).absolute()) for name in ("vocab.txt", "tokenizer_config.json")}


def test_scores_beside_pairs_are_a_regression():
    path = written("s.csv", "sentence1;sentence2;score\ngood;film;2,5\nbad;film;0,5\nbad film;bad;1\n")
    labels = read_labels(Checking(labels=path), ["good | film", "bad | film", "bad film | bad"], [])
    assert (labels.tasks, np.ravel(labels.grid.rows).tolist()) == (("regression",), [2.5, 0.5, 1])


def test_a_list_in_each_record_is_several_labels():
    records = [{"text": "good", "labels": [1]}, {"text": "good bad", "labels": [0, 1]}, {"text": "bad", "labels": []}]
    path = written("s.jsonl", "\n".join(map(json.dumps, records)))
    sets, _ = read_label_sets(read_labels(Checking(labels=path), ["good", "good bad", "bad"], []), 2)
    assert np.array(sets).tolist() == [[False, True], [True, True], [False, False]]


def test_json_records_are_text_but_the_index_of_saved_inputs_is_not():
    model = classifier(length=4)
    checked(model, inputs=written("s.json", [{"text": "good"}]), on="ort:cpu", save_inputs="fed")
    assert parts(feed(model, paths="fed")) == [[CLS, GOOD, SEP, 0]]


@pytest.mark.parametrize("place", ["vocabulary", "added"])
def test_an_id_that_would_end_the_process_is_refused(place):
    model = classifier()
    if place == "added":
        written("added_tokens.json", {"new": 2**31 - 1})
    else:
        vocabulary = {"type": "WordLevel", "vocab": {"[UNK]": 0, "good": 2**31 - 1}, "unk_token": "[UNK]"}
        written("tokenizer.json", {"version": "1.0", "model": vocabulary})
    assert "the id 2147483647" in refusal(feed, model, paths=written("s.txt", "good"))


def test_these_tests_hold_with_the_tokenizers_that_transformers_requires(torch_python, monkeypatch):
    (theirs,) = Path(torch_python).parents[1].glob("lib/*/site-packages/tokenizers")
    Path("site").mkdir()
    Path("site/tokenizers").symlink_to(theirs)
    monkeypatch.setenv("PYTHONPATH", str(Path("site").absolute()))
    asked = [sys.executable, "-c", "import tokenizers; assert not hasattr(tokenizers, 'CompiledTokenizer')"]
    subprocess.run(asked, check=True)
    again = [sys.executable, "-m", "pytest", __file__, "-q", "--basetemp=again", "-k", "not transformers_requires"]
    done = subprocess.run([*again, "-p", "no:cacheprovider"], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout
