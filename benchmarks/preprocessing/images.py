"""Compares edgeproof's image tensors with those of Transformers, timm, Ultralytics and RapidOCR, on photographs.

BUILD_PYTHON benchmarks/preprocessing/images.py build FOLDER
python benchmarks/preprocessing/images.py compare FOLDER
python benchmarks/preprocessing/images.py accuracy FOLDER

BUILD_PYTHON has verdicts/requirements.txt, and also timm, torchvision, ultralytics and rapidocr_onnxruntime.
"""

import argparse
import importlib.util
import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from PIL import Image, ImageDraw, ImageFont

sys.path.insert(0, str(Path(__file__).parents[1]))
from verdicts import sources

RESNET, VIT, DETR = "microsoft/resnet-50", "google/vit-base-patch16-224", "facebook/detr-resnet-50"
TIMM = "timm/resnet18.a1_in1k"
sources.REVISIONS[RESNET] = "34c2154c194f829b11125337b98c8f5f9965ff19"
sources.REVISIONS[VIT] = "3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3"
sources.REVISIONS[DETR] = "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b"
sources.REVISIONS[TIMM] = "491b427b45c94c7fb0e78b5474cc919aff584bbf"
DYNAMIC = ["batch_size", "num_channels", "height", "width"]
CLASSES = (
    "Beit Bit Blip ChineseCLIP CLIP ConditionalDetr ConvNext DeformableDetr DeiT Detr DINOv3ViT DPT EfficientNet GLPN "
    "GroundingDino Levit Mask2Former MaskFormer MobileNetV1 MobileNetV2 MobileViT OwlViT PoolFormer RTDetr Sam "
    "Segformer Siglip ViT Yolos"
)
# Each class with no key at all, and then the forms that published files have.
PROCESSORS = {name.lower(): (name, {}) for name in CLASSES.split()} | {
    "clip-integers": ("CLIP", {"size": 224, "crop_size": 224}),
    "deit-integers": ("DeiT", {"size": 256, "crop_size": 224}),
    "detr-integers": ("Detr", {"size": 512, "max_size": 864}),
    "yolos-integers": ("Yolos", {"size": 512, "max_size": 864}),
    "mobilevit-integers": ("MobileViT", {"size": 288, "crop_size": 256, "resample": 2}),
    "segformer-integers": ("Segformer", {"size": 512}),
    "bit-256": ("Bit", {"size": {"shortest_edge": 256}}),
    "depth-anything": ("DPT", {"size": 518, "keep_aspect_ratio": True, "ensure_multiple_of": 14}),
    "dpt-padded": ("DPT", {"do_resize": False, "do_pad": True, "size_divisor": 14, "do_rescale": False}),
    "efficientnet-offset": ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5, "resample": 0}),
    "rtdetr-padded": (
        "RTDetr",
        {"size": {"max_height": 640, "max_width": 640}, "do_pad": True, "pad_size": {"height": 640, "width": 640}},
    ),
}
TIMM_CHANGES = {
    "timm": {},
    "timm-squash": {"crop_mode": "squash"},
    "timm-border": {"crop_mode": "border", "crop_pct": 1.0},
    "timm-oblong": {"input_size": [3, 192, 256], "interpolation": "bilinear"},
}
WORDS = "the quick brown fox jumps over a lazy dog while Invoice 2048 lists Total 19.95 for March and London"


def save_case(folder, shape, tensors, files=None, metadata=None, inputs="photos"):
    """Save a model that returns its input, its side files, and the tensors that the publisher makes."""
    import onnx
    from onnx.helper import make_graph, make_model, make_node, make_tensor_value_info

    folder.mkdir(parents=True, exist_ok=True)
    ends = [[make_tensor_value_info(name, 1, sizes)] for name, sizes in (("x", shape), ("y", shape))]
    model = make_model(make_graph([make_node("Identity", ["x"], ["y"])], "identity", *ends))
    onnx.helper.set_model_props(model, {key: str(value) for key, value in (metadata or {}).items()})
    onnx.save(model, folder / "model.onnx")
    for name, settings in (files or {}).items():
        (folder / name).write_text(json.dumps(settings))
    np.savez(folder / f"{inputs}.npz", *(np.asarray(each, np.float32) for each in tensors))


def build_processors(origin, cases, photos):
    import timm
    import transformers
    from huggingface_hub import hf_hub_download

    def published(repository, name):
        file = hf_hub_download(repository, name, revision=sources.REVISIONS[repository], cache_dir=origin.cache / "hub")
        return json.loads(Path(file).read_text())

    every = {
        name: (kind, keys | {"image_processor_type": f"{kind}ImageProcessor"})
        for name, (kind, keys) in PROCESSORS.items()
    }
    for kind, repository in (("ConvNext", RESNET), ("ViT", VIT), ("Detr", DETR)):
        every[repository.split("/")[1]] = kind, published(repository, "preprocessor_config.json")
    for name, (kind, keys) in every.items():
        made_by = getattr(transformers, f"{kind}ImageProcessorPil", None) or getattr(
            transformers, f"{kind}ImageProcessor"
        )
        processor = made_by.from_dict(dict(keys))
        tensors = [processor(images=photo, return_tensors="pt")["pixel_values"] for photo in photos]
        files = {"preprocessor_config.json": keys, "config.json": {"model_type": kind.lower()}}
        save_case(cases / name, DYNAMIC, tensors, files)
    for name, changes in TIMM_CHANGES.items():
        config = published(TIMM, "config.json")
        config["pretrained_cfg"] |= changes
        transform = timm.data.create_transform(**timm.data.resolve_data_config({}, config["pretrained_cfg"]))
        save_case(cases / name, DYNAMIC, [transform(photo)[None] for photo in photos], {"config.json": config})


def build_ultralytics(cases, photos):
    from ultralytics.data.augment import LetterBox, classify_transforms

    for name, size, shape, options, head in (
        ("yolo", [640, 640], [1, 3, 640, 640], {}, "Detect"),
        ("yolo-small", [192, 320], [1, 3, 192, 320], {}, "Detect"),
        ("yolo-dynamic", [640, 640], ["batch", 3, "height", "width"], {"auto": True}, "Detect"),
        ("ultralytics-rtdetr", [640, 640], [1, 3, 640, 640], {"scale_fill": True}, "RTDETRDecoder"),
    ):
        tensors = [LetterBox(size, **options)(image=np.array(photo)).transpose(2, 0, 1)[None] / 255 for photo in photos]
        save_case(cases / name, shape, tensors, metadata={"imgsz": size, "stride": 32, "task": "detect", "head": head})
    tensors = [classify_transforms([224, 224])(photo)[None] for photo in photos]
    metadata = {"imgsz": [224, 224], "stride": 1, "task": "classify"}
    save_case(cases / "yolo-classify", [1, 3, 224, 224], tensors, {"metadata.yaml": metadata})


def build_lines(origin, folder):
    """Render lines of 1 to 12 words, and save RapidOCR's tensors for them and its share of exact readings."""
    import onnxruntime

    # The package itself imports what only its detector needs.
    sys.modules["rapidocr_onnxruntime"] = importlib.util.module_from_spec(
        importlib.util.find_spec("rapidocr_onnxruntime")
    )
    sys.modules["rapidocr_onnxruntime.utils"] = SimpleNamespace(OrtInferSession=None, read_yaml=None)
    from rapidocr_onnxruntime.ch_ppocr_rec.text_recognize import TextRecognizer
    from rapidocr_onnxruntime.ch_ppocr_rec.utils import CTCLabelDecode

    case = folder / "cases" / "pp-ocrv4"
    for each in (case, folder / "lines"):
        each.mkdir(parents=True, exist_ok=True)
    model = shutil.copy(origin.wheel("rapidocr_onnxruntime", "models/ch_PP-OCRv4_rec_infer.onnx"), case / "model.onnx")
    session, random = onnxruntime.InferenceSession(model), np.random.default_rng(0)
    decode = CTCLabelDecode(character=session.get_modelmeta().custom_metadata_map["character"].splitlines())
    texts, tensors, exact = {}, [], 0
    for number in range(100):
        text = texts[f"{number:03}.png"] = " ".join(random.choice(WORDS.split(), random.integers(1, 13)))
        font = ImageFont.load_default(int(random.integers(16, 48)))
        line = Image.new("RGB", (round(font.getlength(text)) + 8, round(font.size * 1.5)), (250, 240, 220))
        ImageDraw.Draw(line).text((4, line.height / 2), text, (20, 30, 90), font, anchor="lm")
        line.save(folder / "lines" / f"{number:03}.png")
        recognizer, ratio = SimpleNamespace(rec_image_shape=[3, 48, 320]), max(320 / 48, line.width / line.height)
        tensors.append(TextRecognizer.resize_norm_img(recognizer, np.array(line)[..., ::-1].copy(), ratio)[None])
        exact += decode(session.run(None, {"x": tensors[-1]})[0])[0][0].strip() == text
    np.savez(case / "lines.npz", *tensors)
    (folder / "lines.tsv").write_text("".join(f"{name}\t{text}\n" for name, text in texts.items()))
    return exact / len(texts)


def build_resnet(origin, folder, files):
    """Export ResNet-50 beside its two files, and return its accuracy with its own processor."""
    import onnxruntime
    import torch
    import transformers
    from huggingface_hub import hf_hub_download

    (model := folder / "resnet-50" / "model.onnx").parent.mkdir(exist_ok=True)
    if not model.exists():
        network = origin.hub(transformers.AutoModelForImageClassification, RESNET).eval()
        names = {"input_names": ["pixel_values"], "output_names": ["logits"]}
        axes = {"pixel_values": dict(enumerate(DYNAMIC)), "logits": {0: DYNAMIC[0]}}
        torch.onnx.export(network, (torch.zeros(1, 3, 224, 224),), model, dynamic_axes=axes, dynamo=False, **names)
        for name in ("config.json", "preprocessor_config.json"):
            shutil.copyfile(hf_hub_download(RESNET, name, revision=sources.REVISIONS[RESNET]), model.with_name(name))
    processor = transformers.AutoImageProcessor.from_pretrained(model.parent)
    session, right = onnxruntime.InferenceSession(model), 0
    for label, file in enumerate(files):
        pixels = processor(images=Image.open(file).convert("RGB"), return_tensors="pt")["pixel_values"].numpy()
        right += int(session.run(None, {"pixel_values": pixels})[0].argmax() == label)
    return right / len(files)


def build(folder, mirrors):
    (folder / "cache").mkdir(parents=True, exist_ok=True)
    origin = sources.Sources(folder / "cache", mirrors)
    if not (folder / "imagenet").exists():
        everything = origin.git("EliSchwartz/imagenet-sample-images")
        shutil.copytree(everything, folder / "imagenet", ignore=lambda _, names: [n for n in names if "JPEG" not in n])
    # There is one image of each class, and the classes are numbered in the order of their ids.
    files = sorted((folder / "imagenet").glob("*.JPEG"))
    (folder / "imagenet.csv").write_text("".join(f'"{file.name}",{k}\n' for k, file in enumerate(files)))
    photos = [Image.open(file).convert("RGB") for file in files[::125]]
    photos += [photos[0].resize(size) for size in ((1601, 1203), (97, 333), (1280, 1280), (1280, 720))]
    (folder / "photos").mkdir(exist_ok=True)
    for number, photo in enumerate(photos):
        photo.save(folder / "photos" / f"{number:02}.png")
    build_processors(origin, folder / "cases", photos)
    build_ultralytics(folder / "cases", photos)
    figures = {"pp-ocrv4": build_lines(origin, folder), "resnet-50": build_resnet(origin, folder, files)}
    (folder / "publishers.json").write_text(json.dumps(figures))


def compare(folder):
    from edgeproof.formats.read import read_model
    from edgeproof.inputs.feed import Feed
    from edgeproof.schema.plan import Inputs

    print(f"{'case':22} largest difference, in 8-bit steps")
    for saved in sorted((folder / "cases").glob("*/*.npz")):
        feed = Feed([read_model(saved.with_name("model.onnx"))], Inputs((str(folder / saved.stem),)), 0)
        worst = 0.0
        with np.load(saved) as archive:
            # Some image has both black and white in each channel.
            step = np.max([np.ptp(each, (0, 2, 3)) for each in archive.values()], 0).min() / 255
            for sample, expected in enumerate(archive.values()):
                ((ours,),) = feed.sample(sample)
                worst = max(worst, np.abs(ours - expected).max() / step if ours.shape == expected.shape else np.inf)
        print(f"{saved.parent.name:22} {worst:.2f}", *(note.code for note in feed.notes))


def accuracy(folder):
    import edgeproof

    theirs = json.loads((folder / "publishers.json").read_text())
    for name, model, inputs, labels, metric in (
        ("pp-ocrv4", "cases/pp-ocrv4/model.onnx", "lines", "lines.tsv", "exact"),
        ("resnet-50", "resnet-50/model.onnx", "imagenet", "imagenet.csv", "top1"),
    ):
        result = edgeproof.run(folder / model, inputs=folder / inputs, labels=folder / labels, on="ort:cpu", runs=0)
        print(f"{name}: {metric} {getattr(result.rows[0].accuracy, metric):.3f}, by its publisher {theirs[name]:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("step", choices=["build", "compare", "accuracy"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--mirrors", type=Path, help="git directories that stand in for GitHub, as OWNER/NAME")
    arguments = parser.parse_args()
    if arguments.step == "build":
        build(arguments.folder, arguments.mirrors)
    else:
        {"compare": compare, "accuracy": accuracy}[arguments.step](arguments.folder)


if __name__ == "__main__":
    main()
