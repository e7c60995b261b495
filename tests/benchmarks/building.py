"""Runs the benchmarks' build steps in the interpreter that has PyTorch, into the working folder.

Tiny random models and made-up data stand in for every download. The argument is edgeproof's site-packages, which has
ONNX Runtime, LiteRT, SciPy and the rest.
"""

import importlib
import shutil
import sys
from pathlib import Path
from unittest import mock

sys.path.extend([sys.argv[1], str(Path(__file__).parents[2] / "benchmarks")])

import huggingface_hub
import numpy as np
import onnx
import onnx.parser
import torch
import transformers
from PIL import Image
from scipy.io import wavfile

WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] a fine dull film the quick brown fox word".split()  # noqa: SIM905
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
RANDOM = np.random.default_rng(0)


def script(name):
    return importlib.import_module(name.removesuffix(".py").replace("/", "."))


def run(module, *words, **constants):
    with mock.patch.multiple(module, __doc__=module.__doc__, **constants), mock.patch("sys.argv", ["", *words]):
        module.main()


def downloaded(folder, repository, path):
    """Return the place at which `Sources.git` finds a file without asking GitHub."""
    (file := Path(folder, "cache/files", repository, path)).parent.mkdir(parents=True, exist_ok=True)
    return file


def sentences(count):
    return [" ".join(RANDOM.choice(WORDS[5:], RANDOM.integers(2, 9))) for _ in range(count)]


def bert(repository, kind, *labels):
    """Save a model in a folder of its repository's name, where transformers looks before it asks the hub."""
    config = transformers.BertConfig(vocab_size=len(WORDS), initializer_range=0.5, **SIZES)
    if labels:
        config.id2label = dict(enumerate(labels))
    kind(config).save_pretrained(repository)
    vocabulary = {word: k for k, word in enumerate(WORDS)}
    transformers.BertTokenizer(vocabulary, model_max_length=512).save_pretrained(repository)


def text():
    text = script("preprocessing/text.py")
    bert(text.SST2, transformers.BertForSequenceClassification, "NEGATIVE", "POSITIVE")
    bert(text.NER, transformers.BertForTokenClassification, "O", "B-PER", "B-LOC")
    rated = "".join(f"{each}\t{k % 2}\n" for k, each in enumerate(sentences(7)))
    downloaded("text", "clairett/pytorch-sentiment-classification", "data/SST2/dev.tsv").write_text(rated)
    blocks = ("".join(f"{word} {RANDOM.choice(['O', 'B-PER'])}\n" for word in each.split()) for each in sentences(9))
    downloaded("text", "ZhixiuYe/HSCRF-pytorch", "data/eng.testb").write_text("\n".join(blocks))
    run(text, "build", "text", TOKENIZERS=(text.SST2, text.NER))


def audio():
    audio = script("preprocessing/audio.py")
    for part, listed in (("cards", "cards.transcription"), ("librivox", "transcription")):
        downloaded("audio", audio.SPEECH, f"test/data/{part}/{listed}").write_text(f"<s> ab a </s> ({part})\n")
        samples = RANDOM.integers(-3000, 3000, 16000 + 200 * len(part), np.int16)
        wavfile.write(downloaded("audio", audio.SPEECH, f"test/data/{part}/{part}.wav"), audio.RATE, samples)
    sides = {f"{side}_{key}": 1 for side in ("encoder", "decoder") for key in ("layers", "attention_heads", "ffn_dim")}
    transformers.WhisperModel(transformers.WhisperConfig(d_model=4, **sides)).save_pretrained(audio.WHISPER)
    processor = transformers.WhisperProcessor(transformers.WhisperFeatureExtractor(), transformers.WhisperTokenizer())
    processor.save_pretrained(audio.WHISPER)
    front = {"conv_dim": [4], "conv_stride": [640], "conv_kernel": [640], "num_conv_pos_embeddings": 4}
    config = transformers.Wav2Vec2Config(vocab_size=7, **front, **SIZES)
    model = transformers.Wav2Vec2ForCTC(config)
    model.lm_head.bias.data[1:5] = -9  # A trained model gives no special tokens, and no runs of spaces.
    model.save_pretrained(audio.WAV2VEC2)
    Path("vocab.json").write_text('{"<pad>": 0, "<s>": 1, "</s>": 2, "<unk>": 3, "|": 4, "A": 5, "B": 6}')
    parts = transformers.Wav2Vec2FeatureExtractor(), transformers.Wav2Vec2CTCTokenizer("vocab.json")
    transformers.Wav2Vec2Processor(*parts).save_pretrained(audio.WAV2VEC2)
    run(audio, "build", "audio")


def images():
    images = script("preprocessing/images.py")
    for k in range(3):
        file = downloaded("images", "EliSchwartz/imagenet-sample-images", f"all/n{k}.JPEG")
        Image.fromarray(RANDOM.integers(0, 2, (5, 6, 3), np.uint8) * 255).resize((60, 50), Image.NEAREST).save(file)
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], num_labels=3)
    transformers.ResNetForImageClassification(config).save_pretrained(images.RESNET)
    for repository, kind, size in ((images.RESNET, "ConvNext", 32), (images.VIT, "ViT", 32), (images.DETR, "Detr", 32)):
        getattr(transformers, f"{kind}ImageProcessorPil")(size=size).save_pretrained(repository)

    def lines(origin, folder):
        """A recognizer that reads "a" in every image."""
        graph = "g (float[1,3,48,w] x) => (float[1,8,3] y) { y = Identity(scores) }"
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}')
        scores = np.eye(3, dtype="f")[None, [1] + [0] * 7]
        model.graph.initializer.append(onnx.numpy_helper.from_array(scores, "scores"))
        model.metadata_props.add(key="character", value="a")
        (folder / "cases/pp-ocrv4").mkdir()
        onnx.save(model, folder / "cases/pp-ocrv4/model.onnx")
        shutil.copytree(folder / "imagenet", folder / "lines")
        (folder / "lines.tsv").write_text("".join(f"n{k}.JPEG\ta\n" for k in range(3)))
        return 1.0

    few = {"PROCESSORS": {"clip": images.PROCESSORS["clip-integers"]}, "TIMM_CHANGES": {}}
    run(images, "build", "images", build_ultralytics=mock.DEFAULT, build_lines=lines, **few)


def tuning():
    bert("sentence-transformers/all-MiniLM-L6-v2", transformers.BertModel)
    rows = "".join(f"{a},{b},{k}\n" for k, (a, b) in enumerate(zip(sentences(40), sentences(40), strict=True)))
    downloaded("tuning", "PhilipMay/stsb-multi-mt", "data/stsb-en-test.csv").write_text(rows)
    run(script("tuning/build.py"), "tuning", "minilm")


def mixed_shapes():
    mixed_shapes = script("preprocessing/mixed_shapes.py")
    shutil.copytree("tuning/minilm", f"{mixed_shapes.MINILM}/onnx")
    shutil.copy("tuning/minilm/tokenizer.json", mixed_shapes.MINILM)
    run(mixed_shapes, "build", "mixed", "--only", "minilm")


def verdicts():
    from verdicts import case, metrics

    build = script("verdicts/build.py")
    graph = "g (float[n,16] x) => (float[n,10] logits) { h = MatMul(x, v) r = Relu(h) logits = MatMul(r, w) }"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}')
    x, v, w = (RANDOM.normal(size=shape).astype("f") for shape in ((132, 16), (16, 128), (128, 10)))
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (v, w), "vw"))
    onnx.save(model, "dense.onnx")
    given = {"inputs": {"x": x}, "truths": (np.maximum(x @ v, 0) @ w).argmax(1), "variants": case.ONNX_VARIANTS}
    tiny = case.Case(model=Path("dense.onnx"), data="noise", decode=np.argmax, metric=metrics.TOP1, **given)
    with mock.patch.object(metrics, "RESAMPLES", 5):
        run(build, "--cache", "verdicts-cache", "--only", "ppocr-angle", CASES={"ppocr-angle": lambda _: tiny})


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    huggingface_hub.hf_hub_download = lambda repository, name, **_: f"{repository}/{name}"
    huggingface_hub.snapshot_download = lambda name, local_dir, **_: shutil.copytree(
        name, local_dir, dirs_exist_ok=True
    )
    text()
    audio()
    # These are imported, and serve only the parts that are left out.
    sys.modules |= {name: mock.MagicMock() for name in ("cv2", "timm", "ai_edge_quantizer")}
    sys.modules |= dict.fromkeys(("font_roboto", "font_source_serif_pro"), sys.modules["json"])
    images()
    tuning()
    mixed_shapes()
    verdicts()


if __name__ == "__main__":
    main()
