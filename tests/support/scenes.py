"""Folders of sound files that belong together, such as a model with its side files, inputs and labels.

Each builder writes into the working folder, and returns the files to mutate and the commands that read them.
`python tests/support/scenes.py` stores the runs in tests/drills/stored/ anew, after a change of the record's format.
"""

import contextlib
import json
import os
import shutil
import tempfile
import zipfile
from pathlib import Path

import av
import builders
import language_models
import numpy as np
import onnxruntime
import quantized
import yaml
from helpers import checked, saved
from ncnn_models import ncnn_model, plain, tagged
from originals import STORED
from PIL import Image
from scipy.io import wavfile

import edgeproof
from edgeproof.schema import store

RUNS = ("generated", "streamed", "scored", "converted", "tuned")
CHECK = ["--on", "ort:cpu", "--runs", "0"]
TOKENS = ["--prompt-tokens", "6", "--new-tokens", "4", "--check-tokens", "20"]
# The others need their converters' environments.
TARGETS = ("openvino", *(["ncnn", "tflite"] if "EDGEPROOF_PNNX_PYTHON" in os.environ else []))
PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "good", "bad", "film", "##s", "par", "##is", "ann"]


def written(name, content):
    Path(name).parent.mkdir(exist_ok=True)
    dump = yaml.safe_dump if name.endswith((".yaml", ".yml")) else json.dumps
    Path(name).write_text(content if isinstance(content, str) else dump(content), "utf-8")
    return name


def json_lines(name, *records):
    return written(name, "".join(json.dumps(each) + "\n" for each in records))


def photos(folder="images"):
    Path(folder).mkdir(exist_ok=True)
    for name, shape in (("a", (20, 30, 3)), ("b", (24, 16, 3))):
        Image.fromarray(np.random.default_rng(0).integers(0, 256, shape, np.uint8)).save(f"{folder}/{name}.png")
    return folder


def tone(name, count=2400):
    samples = np.int16(8000 * np.sin(np.arange(count) / 5))
    if name.endswith(".wav"):
        wavfile.write(name, 16000, samples)
        return name
    with av.open(name, "w") as file:
        stream = file.add_stream({"flac": "flac", "mp3": "mp3", "m4a": "aac"}[name.split(".")[-1]], 16000)
        frame = av.AudioFrame.from_ndarray(samples[None], layout="mono")
        frame.sample_rate = 16000
        file.mux([*stream.encode(frame), *stream.encode()])
    return name


def on_model(file, route, *more):
    return [["inspect", file], ["inspect", file, "--json"], ["run", file, "--on", route, "--runs", "0", *more]]


# Models.


def as_ort(source, name):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = name
    onnxruntime.InferenceSession(source, options)
    return name


def ort():
    text = """(float[n,1,4,4] x) => (float[n,2] y) {
        c = Conv<pads = [1, 1, 1, 1]>(x, k) r = Relu(c) p = MaxPool<kernel_shape = [3, 3]>(r)
        f = Reshape(p, flat) y = Gemm<transB = 1>(f, w)
    }"""
    weights = {"k": np.ones((1, 1, 3, 3), "f"), "flat": np.int64([-1, 4]), "w": np.ones((2, 4), "f")}
    return [as_ort(builders.onnx_model("m.onnx", text, **weights), "m.ort")], on_model("m.ort", "ort:cpu")


def ncnn():
    layers = (
        "Input in0 0 1 in0 0=4 1=4 2=3",
        "Convolution conv 1 1 in0 a 0=2 1=3 3=1 4=1 5=1 6=54 9=2 -23310=1,0.1",
        "Split split 1 2 a b c",
        "ConvolutionDepthWise depthwise 1 1 b d 0=2 1=1 6=2 7=2",
        "BinaryOp add 2 1 c d e 0=0",
        "Interp zoom 1 1 e f 0=1 1=2.0 2=2.0",
        "Pooling pool 1 1 f g 0=0 1=4 2=4",
        "Permute turn 1 1 g h 0=1",
        "Reshape flat 1 1 h i 0=-1",
        "InnerProduct dense 1 1 i j 0=3 2=24",
        "Softmax softmax 1 1 j out0 0=0 1=1",
    )
    weights = tagged(np.ones(54), "float16") + plain([0, 0]) + tagged([1, 2]) + tagged(np.arange(24) / 99)
    return [*[ncnn_model("m.param", *layers, weights=weights)] * 4, "m.bin"], on_model("m.param", "ncnn:cpu")


def conversions():
    text = "(float[1,1,4,4] x) => (float[1,8] y) { c = Conv<pads = [0, 0, 0, 0]>(x, k) r = Relu(c) y = Flatten(r) }"
    model = builders.onnx_model("m.onnx", text, k=np.ones((2, 1, 3, 3), "f"))

    def commands(rng, _):
        command = rng.choice([["convert"], ["run", "--runs", "0"]])
        return [[command[0], model, *command[1:], "--to", rng.choice(TARGETS)]]

    return [model], commands


def gguf():
    return [language_models.gguf_file("m.gguf", half=True)], on_model("m.gguf", "ggml:cpu", *TOKENS)


def pytorch():
    """Only what is read before PyTorch starts, which takes seconds."""
    header = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()
    written("hub/config.json", {"architectures": ["ViTModel"], "model_type": "vit", "dtype": "float16"})
    written("hub/model.safetensors.index.json", {"weight_map": {"w": "part.safetensors"}})
    Path("hub/part.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))
    with zipfile.ZipFile("net.pt2", "w", zipfile.ZIP_DEFLATED) as archive:
        for name in ("net/archive_format", "net/models/model.json"):
            archive.writestr(zipfile.ZipInfo(name), "pt2")
    shutil.copy("net.pt2", "weights.pth")
    files = ["hub/config.json", "hub/model.safetensors.index.json", "hub/part.safetensors", "net.pt2", "weights.pth"]
    return files, lambda _, file: [["inspect", Path(file).parts[0]]]


# Side files.

IMAGE_CONFIGS = {
    "clip/preprocessor_config.json": {
        "image_processor_type": "CLIPImageProcessor",
        "size": {"shortest_edge": 18},
        "resample": 3,
        "crop_size": {"height": 16, "width": 16},
        "do_center_crop": True,
        "rescale_factor": 1 / 255,
        "image_mean": [0.5, 0.4, 0.3],
        "image_std": [0.2, 0.2, 0.2],
    },
    "detr/processor_config.json": {
        "image_processor": {
            "image_processor_type": "DetrImageProcessor",
            "size": {"shortest_edge": 16, "longest_edge": 24},
            "do_pad": True,
            "pad_size": {"height": 32, "width": 32},
            "size_divisor": 8,
        }
    },
    "timm/config.json": {
        "architecture": "resnet18",
        "num_classes": 3,
        "label_names": ["a", "b", "c"],
        "pretrained_cfg": {
            "input_size": [3, 16, 16],
            "crop_pct": 0.9,
            "crop_mode": "center",
            "interpolation": "bicubic",
            "mean": [0.5, 0.4, 0.3],
            "std": [0.2, 0.2, 0.2],
        },
    },
    "yolo/metadata.yaml": {"imgsz": [16, 16], "stride": 8, "task": "classify", "names": {0: "a", 1: "b", 2: "c"}},
    "paddle/inference.yml": {
        "PreProcess": {
            "transform_ops": [
                {"DecodeImage": {"img_mode": "BGR"}},
                {"DetResizeForTest": {"resize_long": 32}},
                {"NormalizeImage": {"mean": [0.5, 0.4, 0.3], "std": [0.2, 0.2, 0.2], "scale": "1./255."}},
            ]
        }
    },
}
MEANS = "(float[1,3,h,w] x) => (float[1,3] logits) { logits = ReduceMean<axes = [2, 3], keepdims = 0>(x) }"


def image_configs():
    for name, settings in IMAGE_CONFIGS.items():
        builders.onnx_model(Path(written(name, settings)).with_name("m.onnx"), MEANS)
    config = {"architectures": ["ViTForImageClassification"], "id2label": dict(enumerate("abc")), "model_type": "vit"}
    given = ["--inputs", photos(), "--labels", written("labels.csv", "a.png,0\nb.png,2\n"), *CHECK]
    files = [*IMAGE_CONFIGS, written("clip/config.json", config)]
    return files, lambda _, file: [["run", f"{os.path.dirname(file)}/m.onnx", *given]]


def text_model(name, body, output, classes, **constants):
    inputs = ", ".join(f"int64[1,n] {each}" for each in ("input_ids", "attention_mask", "token_type_ids"))
    table = np.random.default_rng(0).normal(size=(len(PIECES), classes)).astype("f")
    return builders.onnx_model(name, f"({inputs}) => (float[{output}] logits) {{ {body} }}", table=table, **constants)


def sentiment(name="m.onnx"):
    return text_model(name, "e = Gather(table, input_ids) logits = ReduceMean<axes = [1], keepdims = 0>(e)", "1,2", 2)


def tokenizer(name="tokenizer.json"):
    model = {"type": "WordPiece", "vocab": {piece: k for k, piece in enumerate(PIECES)}, "unk_token": "[UNK]"}
    model |= {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    ends = {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]}
    steps = {"pre_tokenizer": {"type": "Whitespace"}, "post_processor": ends}
    return written(name, {"version": "1.0", "added_tokens": [], "model": model, **steps})


ADDED = {"id": 0, "content": "<s>", "special": True} | dict.fromkeys(
    ("single_word", "lstrip", "rstrip", "normalized"), False
)
START, FIRST = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
OTHER_TOKENIZERS = {
    "bpe": {
        "added_tokens": [ADDED],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [START, FIRST],
            "pair": [START, FIRST, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
        },
        "model": {
            "type": "BPE",
            "vocab": {"<s>": 0, "a": 1, "d": 2, "ad": 3},
            "merges": [["a", "d"]],
            "unk_token": "<s>",
        },
    },
    "unigram": {
        "added_tokens": [ADDED],
        "normalizer": {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "},
        "pre_tokenizer": {"type": "Metaspace", "replacement": "_", "prepend_scheme": "always", "split": True},
        "model": {"type": "Unigram", "unk_id": 0, "vocab": [["<s>", 0.0], ["_bad", -1.0], ["a", -2.5]]},
    },
}


def tokenizers():
    settings = {"do_lower_case": True, "model_max_length": 8, "pad_token": "[PAD]", "truncation_side": "left"}
    settings |= {"tokenizer_class": "BertTokenizer", "added_tokens_decoder": {"10": {"content": "ann"}}}
    config = {"architectures": ["BertForSequenceClassification"], "id2label": {0: "bad", 1: "good"}}
    config |= {"model_type": "bert", "max_position_embeddings": 16, "pad_token_id": 0}
    files = [*[tokenizer("json/tokenizer.json")] * 2, written("list/vocab.txt", "\n".join(PIECES))]
    files.append(written("list/added_tokens.json", {"ann": 10}))
    for folder, description in OTHER_TOKENIZERS.items():
        files += [written(f"{folder}/tokenizer.json", {"version": "1.0", **description})] * 2
        sentiment(f"{folder}/m.onnx")
    for folder in ("json", "list"):
        sentiment(f"{folder}/m.onnx")
        files += [written(f"{folder}/tokenizer_config.json", settings), written(f"{folder}/config.json", config)]
    given = ["--inputs", written("s.txt", "Good films\nbad ann\n"), "--labels", written("l.txt", "good\nbad\n")]
    return files, lambda _, file: [["run", f"{os.path.dirname(file)}/m.onnx", *given, *CHECK]]


def token_ids():
    return saved("ids.npy", np.random.default_rng(0).integers(3, language_models.CLASSES, 20))


def decoder_configs():
    language_models.onnx_file("genai/m.onnx", fused=True), language_models.onnx_file("hub/m.onnx", fused=True)
    genai = {"model": {"context_length": 96, "decoder": {"head_size": 64, "hidden_size": 256}}}
    config = {"hidden_size": 256, "num_attention_heads": 4, "max_position_embeddings": 96, "model_type": "llama"}
    files = [written("genai/genai_config.json", genai), written("hub/config.json", config)]
    given = ["--inputs", token_ids(), *TOKENS, *CHECK]
    return files, lambda _, file: [["run", f"{os.path.dirname(file)}/m.onnx", *given]]


def audio_configs():
    kinds = {
        "Whisper": ("1,a,b", {"chunk_length": 1, "feature_size": 8, "n_fft": 400, "hop_length": 160}),
        "AST": ("1,a,b", {"max_length": 20, "num_mel_bins": 8, "mean": -4.0, "std": 4.0}),
        "SeamlessM4T": ("1,t,16", {"num_mel_bins": 8, "feature_size": 8, "stride": 2}),
        "Wav2Vec2": ("1,t", {"do_normalize": True, "padding_value": 0.0}),
    }
    files, clip = [], tone("a.wav")
    for kind, (shape, keys) in kinds.items():
        builders.identity(f"{kind}/m.onnx", shape)
        keys |= {"feature_extractor_type": f"{kind}FeatureExtractor", "sampling_rate": 16000}
        files.append(written(f"{kind}/preprocessor_config.json", keys))
    return files, lambda _, file: [["run", f"{os.path.dirname(file)}/m.onnx", "--inputs", clip, *CHECK]]


# Inputs and labels.


def with_state(name="state.onnx", keep=0.5):
    text = "(float[1,800] x, float[1,800] h) => (float[1,800] y, float[1,800] g) { y = Add(x, h) g = Mul(y, keep) }"
    return builders.onnx_model(name, text, keep=np.float32(keep))


def audio():
    whole, streamed = [builders.identity("m.onnx", "1,t")], [with_state(), "--state", "g=h"]
    files = [tone(name) for name in ("a.wav", "a.wav", "a.flac", "a.mp3", "a.m4a")]
    return files, lambda rng, file: [["run", *rng.choice([whole, streamed]), "--inputs", file, *CHECK]]


def texts():
    sentiment("pairs/m.onnx"), text_model("tags/m.onnx", "logits = Gather(table, input_ids)", "1,n,3", 3)
    tokenizer("pairs/tokenizer.json"), tokenizer("tags/tokenizer.json")
    written("tags/config.json", {"id2label": dict(enumerate(["O", "B-LOC", "B-PER"]))})
    pairs = [{"sentence1": "good", "sentence2": "bad film", "label": k} for k in (0, 1)]
    words = [{"tokens": ["paris", "ann"], "ner_tags": [1, 2]}, {"tokens": ["good"], "ner_tags": [0]}]
    files = [
        *(json_lines("pairs/s.jsonl", *pairs), written("pairs/s.json", {"data": pairs})),
        written("pairs/s.csv", 'sentence1,sentence2,label\ngood,"bad, film",0\nbad,films,1\n'),
        *(json_lines("tags/s.jsonl", *words), written("tags/s.conll", "paris B-LOC\nann B-PER\n\ngood O\n")),
    ]
    return files, lambda _, f: [["run", f"{os.path.dirname(f)}/m.onnx", "--inputs", f, "--labels", f, *CHECK]]


def boxes():
    text = """(float[1,3,32,32] x) => (float[1,1,4] boxes, float[1,1] classes, float[1,1] scores) {
        boxes = Identity(b) classes = Identity(c) scores = Identity(s)
    }"""
    builders.onnx_model(
        "m.onnx", text, b=np.float32([[[0, 0.2, 0.5, 0.7]]]), c=np.float32([[1]]), s=np.ones((1, 1), "f")
    )
    coco = {
        "images": [{"id": k, "file_name": f"{name}.png", "width": 30, "height": 20} for k, name in enumerate("ab")],
        "annotations": [{"image_id": k, "category_id": 1, "bbox": [0, 1.5, 9, 9], "iscrowd": 0} for k in (0, 1)],
        "categories": [{"id": 0, "name": "ant"}, {"id": 1, "name": "bee"}],
    }
    written("yolo/b.txt", "0 0.5 0.5 0.2 0.2\n")
    files = [*[written("coco.json", coco)] * 2, written("yolo/a.txt", "1 0.2 0.5 0.3 0.9\n0 0.5 0.5 0.1 0.1\n")]
    given = ["run", "m.onnx", "--inputs", photos(), *CHECK]
    return files, lambda _, file: [[*given, "--labels", Path(file).parts[0]]]


def masks():
    builders.onnx_model("m.onnx", "(float[1,3,16,16] x) => (float[1,3,16,16] segments) { segments = Relu(x) }")
    Path("masks").mkdir()
    for name, mode in (("a.png", "P"), ("b.tif", "L")):
        size = Image.open(f"{photos()}/{name[0]}.png").size
        Image.fromarray(np.uint8(np.indices(size[::-1]).sum(0) % 3)).convert(mode).save(f"masks/{name}")
    words = ["run", "m.onnx", "--inputs", "images", "--labels", "masks", "--task", "segmentation", *CHECK]
    return ["masks/a.png", "masks/b.tif"], [words]


def tables():
    scores, frames = builders.identity("m.onnx", "1,3"), builders.identity("ctc.onnx", "1,8,4")
    random = np.random.default_rng(0)
    (
        saved("x.npy", random.normal(size=(3, 3)).astype("f")),
        saved("frames.npy", random.normal(size=(3, 8, 4)).astype("f")),
    )
    names = written("names.json", {"0": "ant", "1": "bee", "2": "cat"})
    classes = written("classes.json", ["ant", "cat", "bee"])
    read = [frames, "--inputs", "frames.npy", "--task", "ctc", "--labels", written("texts.txt", "ab\nb a\na\n")]

    def scored(task, labels, *more):
        return [scores, "--inputs", "x.npy", "--task", task, "--labels", labels, *more]

    cases = {
        names: scored("classification", classes, "--label-names", names),
        classes: scored("classification", classes, "--label-names", names),
        written("data.yaml", {"names": ["ant", "bee", "cat"]}): scored(
            "classification", classes, "--label-names", "data.yaml"
        ),
        written("sets.csv", "ant,bee,cat\n1,0,1\n0,1,0\n0,0,0\n"): scored("multilabel", "sets.csv"),
        written("values.csv", "0.5,1,2\n1.5,0,3\n2,2,1\n"): scored("regression", "values.csv"),
        saved("values.npy", random.normal(size=(3, 3))): scored("regression", "values.npy"),
        "texts.txt": read,
        written("vocab.json", {"<pad>": 0, "a": 1, "b": 2, "|": 3}): read,
    }
    return list(cases), lambda _, file: [["run", *cases[file], *CHECK]]


# What edgeproof stores.


def runs():
    for name in RUNS:
        shutil.copytree(STORED / name, name)

    def commands(rng, file):
        folder, formats = os.path.dirname(file), ("text", "json", "html", "markdown", "csv", "calls")
        reports = [["report", folder, "--format", each] for each in rng.sample(formats, 2)]
        others = [["compare", folder, str(STORED / folder)], ["report", folder, "--anonymous", "--format", "html"]]
        return [*reports, rng.choice([*others, ["report", folder, "--verbose"]])]

    return [f"{name}/{file}" for name in RUNS for file in (store.HEADER, store.EVENTS, store.EVENTS)], commands


def small_search(**more):
    samples = saved("x.npy", np.random.default_rng(0).normal(size=(16, 8)).astype("f"))
    given = {"on": "ort:cpu", "threads": 1, "precision": "fp16", "goal": "size", "budget": 600}
    return edgeproof.tune(builders.scaled("m.onnx", 2), inputs=samples, **given, **more)


def search():
    def stop(doing, share):
        if doing.startswith("Measuring"):
            raise KeyboardInterrupt

    with contextlib.suppress(edgeproof.Interrupted):
        small_search(out="run", progress=stop)
    files = [f"run/{store.SEARCH}/{name}" for name in ("request.json", "state.json", "state.json", "1/events.jsonl")]
    return files, [["report", "run"], ["tune", "--resume", "run"]]


def layers():
    files = []
    for number, model in enumerate([quantized.every_value(0), *map(quantized.random_network, (1, 3, 4, 8))]):
        files += [f"{number}/{name}" for name in edgeproof.accel_dump(model, out=str(number), kinds="all").files]
    newer = [file for file in files if str(np.load(file)["schema"]).endswith("/2")]
    return newer, lambda _, file: [["accel", "replay", file]]


def store_runs():
    """A run's times differ from one to the next, and the mutants must not."""
    short = {"on": "ort:cpu", "runs": 8, "warmup": 0}
    decoders = language_models.onnx_file(), language_models.onnx_file("slips.onnx", slip_from=8)
    lengths = {"prompt_tokens": 6, "new_tokens": 4, "check_tokens": 20}
    edgeproof.run(*decoders, inputs=token_ids(), **lengths, **short, out="generated")
    edgeproof.run(
        with_state(), with_state("leaks.onnx", 0.6), inputs=tone("a.wav"), state="g=h", **short, out="streamed"
    )
    scores = [builders.scaled(f"by{k}.onnx", k, "1,3") for k in (1, -1)]
    data = {"inputs": saved("rows.npy", np.float32(np.eye(3) * 8 - 4)), "labels": saved("l.npy", np.eye(3, dtype=int))}
    checked(*scores, **data, task="multilabel", on="ort:cpu", out="scored")
    edgeproof.convert(scores[0], to="openvino", inputs="rows.npy", out="converted")
    small_search(out="tuned")
    for name in RUNS:
        (STORED / name).mkdir(exist_ok=True)
        for file in (store.HEADER, store.EVENTS):
            (STORED / name / file).write_text(Path(name, file).read_text().replace(os.getcwd(), "/models"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["EDGEPROOF_CACHE"] = f"{folder}/cache"
        store_runs()
