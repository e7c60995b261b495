"""How far `inspect --device` lies from `run`, on the corpus's models. Give it the folder of a fresh `micro` run."""

import argparse
import statistics
from pathlib import Path

from common import CORPUS, run_edgeproof

import edgeproof

MODELS = {
    **{
        f"tflite/{name}_{precision}.tflite": {}
        for name in ("ad", "kws", "resnet", "vww")
        for precision in ("fp32", "int8")
    },
    "tflite/mobilenet_v1_0.25_224_fp32.tflite": {},
    "tflite/mobilenet_v1_0.25_128_quant.tflite": {},
    "tflite/mobilenet_v2_1.0_224_quant.tflite": {},
    "tflite/tf2_mobilenet_v2_1.0_224_ptq.tflite": {},
    "tflite/ssd_mobilenet_v1_coco_postprocess.tflite": {},
    "tflite/deeplabv3_mnv2_dm05_pascal_quant.tflite": {},
    "tflite/movenet_single_pose_lightning_ptq.tflite": {},
    "tflite/ultraface_slim320.tflite": {},
    "onnx/mnist-8.onnx": {},
    "onnx/ultraface_slim320.onnx": {},
    "onnx/super_resolution.onnx": {},
    "onnx/yunet_n_dynamic.onnx": {"input": (1, 3, 320, 320)},
    **{str(path.relative_to(CORPUS)): {} for path in sorted(CORPUS.glob("onnx/*/*.onnx"))},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("profile", type=Path)
    parser.add_argument("--budget", type=float, default=1.5, help="seconds of timing for each model")
    flags = parser.parse_args()
    errors: dict[str, list[tuple[float, bool]]] = {}
    print("| Model | Route | Measured ms | Estimated ms | Error | In its band | Not counted |\n" + "|---" * 7 + "|")
    for name, shapes in MODELS.items():
        try:
            estimates = edgeproof.inspect(CORPUS / name, shapes=shapes, device=flags.profile).estimates
        except edgeproof.Refusal as refusal:
            print(f"| {name} | {refusal.problem} |")
            continue
        words = [f"--on={each.route}" for each in estimates]
        words += [f"--shape={key}={'x'.join(map(str, sizes))}" for key, sizes in shapes.items()]
        result, _ = run_edgeproof(CORPUS / name, *words, "--budget", flags.budget)
        for estimate, row in zip(estimates, result["rows"], strict=True):
            if not (estimate.ms and (measured := row["latency_ms"]["p50"])):
                print(f"| {name} | {estimate.route} | {row['status']} |")
                continue
            error, inside = estimate.ms / measured - 1, (estimate.low_ms or 0) <= measured <= (estimate.high_ms or 0)
            band = "with a band" if estimate.high_ms else "with no upper bound"
            for key in (f"{estimate.route} {estimate.precision}, {band}", f"all, {band}", "all"):
                errors.setdefault(key, []).append((abs(error), inside))
            cells = [name, estimate.route, f"{measured:.3g}", f"{estimate.ms:.3g}", f"{error:+.0%}"]
            print("|", " | ".join([*cells, "yes" if inside else "no", str(sum(estimate.uncounted.values()))]), "|")
    print("\n| Route | Models | Median error | Worst | In the band |\n" + "|---" * 5 + "|")
    for key, each in sorted(errors.items()):
        sizes, inside_count = [size for size, _ in each], sum(inside for _, inside in each)
        print(f"| {key} | {len(each)} | {statistics.median(sizes):.0%} | {max(sizes):.0%} | {inside_count} |")


if __name__ == "__main__":
    main()
