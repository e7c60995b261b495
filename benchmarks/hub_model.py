"""MiniLM from Hugging Face, as fp32 and quantized, on a dozen sentences. It downloads 115 MB."""

from pathlib import Path

from common import MINILM, SENTENCES, run_edgeproof


def main() -> None:
    result, _ = run_edgeproof(MINILM, MINILM.replace("model.onnx", "model_quantized.onnx"), "--inputs", SENTENCES)
    for row in result["rows"]:
        gain, checks = row["speedup"], [each["summary"] for each in row["checks"].values() if each]
        interval = f" ({gain['low']:.2f}-{gain['high']:.2f})" if gain["low"] else ""
        print(f"{Path(row['model']).name} on {row['route']}, in {row['placement']['precision']}: {row['verdict']}")
        print(f"  {row['latency_ms']['p50']:.3g} ms, {gain['value']:.2f} times{interval}; {' '.join(checks)}")


if __name__ == "__main__":
    main()
