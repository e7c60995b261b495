"""Compares edgeproof's token ids, accuracy and entity F1 with those that transformers gives by itself.

BUILD_PYTHON benchmarks/preprocessing/text.py build FOLDER    (the environment of verdicts/requirements.txt)
python benchmarks/preprocessing/text.py compare FOLDER
"""

import argparse
import csv
import json
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from verdicts import sources

SST2, NER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "dslim/bert-base-NER"
TOKENIZERS = (
    SST2,
    NER,
    "distilbert/distilgpt2",
    "facebook/bart-large-mnli",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "google-bert/bert-base-multilingual-cased",
    "google-t5/t5-small",
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
)
ODD_TEXTS = [
    "Café naïve ÅNGSTRÖM 中文 한국어 😀 a/b.jpg [MASK] <mask> x\ny\tz",
    "Isn't  it\u00a0so ?",
    "word " * 1100 + "end",
]
TAGGED_SENTENCES = 500
FUNCTION = """from transformers import AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained({folder!r})


def encode(text):
    return tokenizer(text, truncation=True, return_tensors="pt")
"""


def home_of(folder: Path, repository: str) -> Path:
    return folder / {SST2: "sst2", NER: "ner"}.get(repository, repository.split("/")[1])


def export(model, tokenizer, path: Path, by_token: bool) -> None:
    import torch

    names = ["input_ids", "attention_mask", *(["token_type_ids"] if by_token else [])]

    class Logits(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *tensors):
            return self.model(**dict(zip(names, tensors, strict=True))).logits

    example = tokenizer(["Short.", "A somewhat longer sentence."], padding=True, return_tensors="pt")
    axes = {name: {0: "batch_size", 1: "sequence_length"} for name in names}
    axes["logits"] = axes["input_ids"] if by_token else {0: "batch_size"}
    options = {"input_names": names, "output_names": ["logits"], "dynamic_axes": axes}
    torch.onnx.export(Logits().eval(), tuple(map(example.get, names)), path, opset_version=17, dynamo=False, **options)


def build(folder: Path, mirrors: Path | None) -> None:
    import torch
    import transformers
    from huggingface_hub import snapshot_download
    from verdicts import metrics

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    (folder / "cache").mkdir(parents=True, exist_ok=True)
    origin = sources.Sources(folder / "cache", mirrors)
    lines = origin.git("clairett/pytorch-sentiment-classification", "data/SST2/dev.tsv").read_text("utf-8")
    rows = [line.split("\t") for line in lines.splitlines()]
    with (folder / "sst2.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("sentence", "label"), *((x, ("NEGATIVE", "POSITIVE")[int(y)]) for x, y in rows)])
    blocks = origin.git("ZhixiuYe/HSCRF-pytorch", "data/eng.testb").read_text().strip().split("\n\n")
    blocks = [block for block in blocks if not block.startswith("-DOCSTART-")][:TAGGED_SENTENCES]
    (folder / "ner.conll").write_text("\n\n".join(blocks) + "\n")

    texts = [text for text, _ in rows[:100]] + ODD_TEXTS
    samples = [[text] for text in texts] + [list(pair) for pair in zip(texts, reversed(texts), strict=True)]
    expected, tokenizers = {"python": sys.executable, "samples": samples, "tokens": {}}, {}
    for repository in TOKENIZERS:
        home, files = home_of(folder, repository), {"allow_patterns": ["*.json", "*.txt"], "ignore_patterns": ["*/*"]}
        snapshot_download(repository, revision=sources.REVISIONS.get(repository), local_dir=home, **files)
        tokenizer = tokenizers[repository] = transformers.AutoTokenizer.from_pretrained(home)
        encoded = (tokenizer(*sample, truncation=True, return_token_type_ids=True) for sample in samples)
        expected["tokens"][repository] = [[each["input_ids"], each["token_type_ids"]] for each in encoded]

    def load(repository: str, loader):
        model = origin.hub(loader, repository, attn_implementation="eager", use_safetensors=True).eval()
        if not (path := home_of(folder, repository) / "model.onnx").exists():
            export(model, tokenizers[repository], path, repository == NER)
        return model, tokenizers[repository]

    model, tokenizer = load(SST2, transformers.AutoModelForSequenceClassification)
    right = [model(**tokenizer(x, return_tensors="pt")).logits.argmax().item() == int(y) for x, y in rows]
    expected["top1"] = sum(right) / len(right)
    (model, tokenizer), counts = load(NER, transformers.AutoModelForTokenClassification), []
    for block in blocks:
        words, tags = zip(*((line.split()[0], line.split()[-1]) for line in block.splitlines()), strict=True)
        encoded = tokenizer(list(words), is_split_into_words=True, return_tensors="pt")
        found = [model.config.id2label[k] for k in model(**encoded).logits[0].argmax(-1).tolist()]
        first_tokens = [encoded.word_ids().index(word) for word in range(len(words))]
        counts.append(metrics._entity_counts(found, (first_tokens, tags)))
    expected["f1"] = float(metrics._f1(counts))
    (folder / "encode.py").write_text(FUNCTION.format(folder=str(home_of(folder, SST2).absolute())))
    (folder / "expected.json").write_text(json.dumps(expected))


def compare(folder: Path) -> None:
    import edgeproof
    from edgeproof.inputs.shipped import Shipped
    from edgeproof.inputs.tokenizing import Tokenizer

    expected = json.loads((folder / "expected.json").read_text())
    for repository, theirs in expected["tokens"].items():
        tokenizer = Tokenizer(None, Shipped(str(home_of(folder, repository) / "model.onnx")))
        ours = (tokenizer.fitted(each, min(tokenizer.limit, len(tokenizer.ids(*each)))) for each in expected["samples"])
        same = sum([a["ids"].tolist(), a["type_ids"].tolist()] == b for a, b in zip(ours, theirs, strict=True))
        print(f"{repository} ({tokenizer.file.name}): {same} of {len(theirs)} texts and pairs have the same ids")
    own = {"preprocess": f"{folder / 'encode.py'}:encode", "function_python": expected["python"]}
    for title, repository, data, metric, settings in (
        ("SST-2", SST2, "sst2.csv", "top1", {}),
        ("SST-2 through --preprocess", SST2, "sst2.csv", "top1", own),
        ("CoNLL-2003", NER, "ner.conll", "f1", {}),
    ):
        with tempfile.TemporaryDirectory() as out:
            given = {
                "inputs": folder / data,
                "labels": folder / data,
                "on": "ort:cpu",
                "runs": 0,
                "out": Path(out, "run"),
            }
            (row,) = edgeproof.run(home_of(folder, repository) / "model.onnx", **given, **settings).rows
        print(
            f"{title}: {row.verdict}, {metric} {getattr(row.accuracy, metric):.4%}; transformers {expected[metric]:.4%}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=("build", "compare"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--mirrors", type=Path, help="a folder with git directories at OWNER/NAME")
    arguments = parser.parse_args()
    if arguments.step == "build":
        build(arguments.folder, arguments.mirrors)
    else:
        compare(arguments.folder)


if __name__ == "__main__":
    main()
