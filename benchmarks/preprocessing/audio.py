"""Compares edgeproof's audio inputs with the feature extractors of transformers, on recorded speech.

BUILD_PYTHON benchmarks/preprocessing/audio.py build FOLDER    (the environment of verdicts/requirements.txt)
python benchmarks/preprocessing/audio.py compare FOLDER
python benchmarks/preprocessing/audio.py memory FOLDER
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
import wave
from pathlib import Path

import numpy as np
from scipy.io import wavfile

sys.path.insert(0, str(Path(__file__).parents[1]))
from verdicts import sources

SPEECH = "cmusphinx/pocketsphinx"
WHISPER, WAV2VEC2 = "openai/whisper-tiny", "facebook/wav2vec2-base-960h"
sources.COMMITS[SPEECH] = "511126b492dcb267cf30d49d631946d7b61a9530"
sources.REVISIONS[WHISPER] = "169d4a4341b33bc18d8881c4b69c2e104e1cc0af"
sources.REVISIONS[WAV2VEC2] = "22aad52d435eb6dbaf354bdad9b0da84ce7d6156"
RATE = 16000
MINUTES = (1, 60)
# Each extractor's class and arguments, and the shape of an export's input.
EXTRACTORS = {
    "whisper-80": ("Whisper", {}, ["batch", "bins", "frames"]),
    "whisper-128": ("Whisper", {"feature_size": 128}, [1, 128, 3000]),
    "ast": ("AST", {}, ["batch", 1024, 128]),
    "speech2text": ("Speech2Text", {}, ["batch", "frames", 80]),
    "seamless": ("SeamlessM4T", {"padding_value": 1.0}, ["batch", "frames", 160]),
    "wav2vec2-features": ("Wav2Vec2", {}, ["batch", "samples"]),
}


def get_speech(origin: sources.Sources, folder: Path) -> dict[str, str]:
    """Copy ten recordings of 1 to 7 s, and return their transcripts by file name."""
    (folder / "speech").mkdir(exist_ok=True)
    texts = {}
    for part, listed in (("cards", "cards.transcription"), ("librivox", "transcription")):
        source = origin.git(SPEECH, f"test/data/{part}")
        for line in (source / listed).read_text().splitlines():
            _, *words, _, stem = line.split()
            name = stem.strip("()") + ".wav"
            shutil.copy(source / name, folder / "speech")
            texts[name] = " ".join(words)
    (folder / "transcripts.tsv").write_text("".join(f"{name}\t{text}\n" for name, text in texts.items()))
    return texts


def save_features(folder: Path, clips: list[np.ndarray]) -> None:
    """Save what each extractor makes of the clips, beside its settings and a model that returns its inputs."""
    import onnx
    import transformers
    from onnx.helper import make_graph, make_model, make_node, make_tensor_value_info

    for name, (kind, arguments, shape) in EXTRACTORS.items():
        extractor = getattr(transformers, f"{kind}FeatureExtractor")(**arguments)
        extractor.save_pretrained(folder / name)
        made = [extractor(clip, sampling_rate=RATE, return_attention_mask=True, return_tensors="np") for clip in clips]
        tensors = {extractor.model_input_names[0]: (onnx.TensorProto.FLOAT, shape)}
        if "attention_mask" in made[0]:
            tensors["attention_mask"] = onnx.TensorProto.INT64, ["batch", "frames"]
        graph = make_graph(
            [make_node("Identity", [key], [f"y{k}"]) for k, key in enumerate(tensors)],
            name,
            [make_tensor_value_info(key, *described) for key, described in tensors.items()],
            [make_tensor_value_info(f"y{k}", *described) for k, described in enumerate(tensors.values())],
        )
        onnx.save(make_model(graph), folder / name / "model.onnx")
        np.savez(folder / name / "expected.npz", *(each[key] for each in made for key in tensors))


def build(folder: Path, mirrors: Path | None) -> None:
    import jiwer
    import torch
    import transformers

    torch.set_grad_enabled(False)
    (folder / "cache").mkdir(parents=True, exist_ok=True)
    origin = sources.Sources(folder / "cache", mirrors)
    texts = get_speech(origin, folder)
    clips = [wavfile.read(folder / "speech" / name)[1].astype(np.float32) / 32768 for name in texts]
    save_features(folder, clips)

    def export(model, processor, name, inputs, output, axes):
        processor.save_pretrained(folder / name)
        model.config.save_pretrained(folder / name)
        example = (processor(audio=clips[0], sampling_rate=RATE, return_tensors="pt")[inputs],)
        names = {"input_names": [inputs], "output_names": [output], "dynamic_axes": axes}
        torch.onnx.export(model, example, folder / name / "model.onnx", dynamo=False, **names)

    processor = origin.hub(transformers.WhisperProcessor, WHISPER)
    encoder = origin.hub(transformers.WhisperModel, WHISPER).encoder
    features = [processor(audio=clip, sampling_rate=RATE, return_tensors="pt").input_features for clip in clips]
    np.save(folder / "whisper-hidden.npy", [encoder(each).last_hidden_state.numpy() for each in features])
    export(encoder, processor, "whisper-tiny", "input_features", "last_hidden_state", {"input_features": {0: "batch"}})

    processor = origin.hub(transformers.Wav2Vec2Processor, WAV2VEC2)
    model = origin.hub(transformers.Wav2Vec2ForCTC, WAV2VEC2)
    logits = (model(**processor(audio=clip, sampling_rate=RATE, return_tensors="pt")).logits for clip in clips)
    heard = [processor.batch_decode(each.argmax(-1))[0] for each in logits]
    said = [text.upper() for text in texts.values()]
    (folder / "rates.json").write_text(json.dumps({"cer": jiwer.cer(said, heard), "wer": jiwer.wer(said, heard)}))
    axes = {"input_values": {0: "batch", 1: "samples"}, "logits": {0: "batch", 1: "frames"}}
    export(model, processor, "wav2vec2", "input_values", "logits", axes)


def fed(model: Path, audio: Path, **settings):
    from edgeproof.formats.read import read_model
    from edgeproof.inputs.feed import Feed
    from edgeproof.schema.plan import Inputs

    return Feed([read_model(str(model))], Inputs((str(audio),), **settings), 0)


def compare(folder: Path) -> None:
    import edgeproof

    speech = folder / "speech"
    for name in EXTRACTORS:
        feed = fed(folder / name / "model.onnx", speech)
        ours = [tensor for index in range(feed.count) for tensor in feed.sample(index)[0]]
        theirs = list(np.load(folder / name / "expected.npz").values())
        assert [each.shape for each in ours] == [each.shape for each in theirs], name
        print(f"{name}: largest difference {max(np.abs(a - b).max() for a, b in zip(ours, theirs, strict=True)):.1e}")

    result = edgeproof.run(folder / "whisper-tiny/model.onnx", inputs=speech, on="ort:cpu", runs=0)
    (ours,) = np.load(Path(result.folder, result.rows[0].outputs)).values()
    theirs = np.load(folder / "whisper-hidden.npy")[: len(ours)]
    error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
    print(f"whisper-tiny's encoder: {result.rows[0].verdict}, relative error {error:.1e} on {len(ours)} clips")

    labels = folder / "transcripts.tsv"
    (row,) = edgeproof.run(folder / "wav2vec2/model.onnx", inputs=speech, labels=labels, on="ort:cpu", runs=0).rows
    for metric, expected in json.loads((folder / "rates.json").read_text()).items():
        print(f"wav2vec2, {row.verdict}: {metric} {getattr(row.accuracy, metric):.6f}; transformers: {expected:.6f}")


def read_windows(model: Path, audio: Path) -> None:
    import resource

    feed = fed(model, audio, window="512", context="64")
    (source,) = feed.slots[0].column.sources
    start = time.process_time()
    for index in range(source.count):
        source.read(index)
    each, peak = (time.process_time() - start) / source.count, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"{audio.name}: {source.count:,} windows, {each * 1e6:.0f} us of CPU each, peak memory {peak / 1024:.0f} MiB")


def memory(folder: Path) -> None:
    """Read a minute and an hour of 44.1 kHz stereo as windows at 16 kHz, each in a process of its own."""
    import av

    second = np.random.default_rng(0).integers(-3000, 3000, (1, 2 * 44100), np.int16)
    for minutes in MINUTES:
        plain, lossy = folder / f"{minutes}min.wav", folder / f"{minutes}min.mp3"
        with wave.open(str(plain), "wb") as file, av.open(lossy, "w") as container:
            file.setparams((2, 2, 44100, 0, "NONE", ""))
            stream = container.add_stream("libmp3lame", 44100, options={"compression_level": "9"})
            for _ in range(round(60 * minutes)):
                file.writeframesraw(second.tobytes())
                frame = av.AudioFrame.from_ndarray(second, layout="stereo")
                frame.sample_rate = 44100
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
        for audio in (plain, lossy):
            subprocess.run([sys.executable, __file__, "windows", folder, "--audio", audio], check=True)
            audio.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=("build", "compare", "memory", "windows"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--mirrors", type=Path, help="a folder with git directories at OWNER/NAME")
    parser.add_argument("--audio", type=Path, help="the file that the step `windows` reads")
    given = parser.parse_args()
    if given.step == "build":
        build(given.folder, given.mirrors)
    elif given.step == "windows":
        read_windows(given.folder / "wav2vec2-features/model.onnx", given.audio)
    else:
        {"compare": compare, "memory": memory}[given.step](given.folder)


if __name__ == "__main__":
    main()
